"""A graph's values as terms over the few operators that matter to a recurrent layer.

| op | args | detail |
|---|---|---|
| `constant` | | a `Constant` |
| `input`; `state`, which a loop carries | | |
| `output` | what the operator takes | the `Run` that gives it, and the output's index |
| `step`, a state within an unrolled layer | that step's x | the `Run`, the step's index, and H or C |
| `steps`, which stacks them time first | each step's x | |
| `add`, `sub`, `mul`, `div`, `min`, `max`, `matmul`, `select`, `not`, `cast`, the activations | operands | |
| `slice` | one | a `Cut` |
| `transpose`, `squeeze`, `unsqueeze` | one | the axes; for two that change places, a dict |
| `flip`, `concat`, `gather` | one, and any lengths; any; values and index | the axis |
| `reshape` | one, and the new shape | |
| `shape`; `repeat`, which broadcasts or tiles | one | |
| `update`, which writes a step into a sequence | the sequence and the step | |
| `either`, of which a branch gives one | any | |
| `each`, any other function that treats all steps alike | one | |
| `other` | whatever it depends on | |
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cuprnn.convert._found import Found
from cuprnn.convert._guards import check_depth
from cuprnn.convert._wiring import Mask, Other

ACTIVATIONS = ("tanh", "sigmoid", "relu", "softsign")
RESHAPES = ("reshape", "squeeze", "unsqueeze")
ENDLESS = 2**63
_FOLDED: dict[str, Callable[[np.ndarray, Any], np.ndarray]] = {
    "transpose": np.transpose,
    "squeeze": np.squeeze,
    "unsqueeze": np.expand_dims,
    "slice": lambda a, cut: a.swapaxes(cut.axis, 0)[cut.of(a.shape[cut.axis])].swapaxes(0, cut.axis),
}
_FAR = 2**31 - 1  # exporters write this or more for the end of an axis


class NotConstant(ValueError):
    """A value is known only when the model runs. The message names what it depends on."""


class Refused(Exception):
    """An operator looks recurrent, but no `Spec` covers it. The message says why."""


class Constant:
    """An array in the file. `claim` says that a layer has taken it."""

    def __init__(
        self, read: Callable[[], np.ndarray], claim: Callable[[], Any] = tuple, is_quantised: bool = False
    ) -> None:
        self.read, self.claim, self.is_quantised = functools.cache(read), claim, is_quantised


class Cut(NamedTuple):
    """Part of an axis. With `parts`, the bounds count pieces of an axis that is split into so many."""

    axis: int
    start: int
    stop: int
    parts: int = 0

    def of(self, length: int) -> slice:
        unit = -(-length // self.parts) if self.parts else 1
        return slice(self.start * unit, self.stop * unit)


class Term:
    """A value.

    Attributes:
        varies: It depends on a loop's state.
        constant: The array that it is, perhaps rearranged.
        label: What the file calls the operator or the input.
        shape: As the file states it, with 0 for a size that is left open. Empty if it states none.
    """

    __match_args__ = ("op", "args", "detail")

    def __init__(self, op: str, *args: "Term", detail: Any = None, label: Other | None = None) -> None:
        self.label = label
        self.shape: Sequence[int] = ()
        self.become(op, *args, detail=detail)

    def become(self, op: str, *args: "Term", detail: Any = None) -> None:
        """Stand for something else from now on, also in the terms that already use this one."""
        self.op, self.detail = op, detail
        self.args: tuple[Term, ...] = args
        self.varies: bool = op == "state" or (op != "shape" and any(arg.varies for arg in args))
        self.constant: Constant | None = _constant_in(op, args, detail)

    def value(self, depth: int = 0) -> np.ndarray:
        """The value of a term that has a `constant`."""
        check_depth(depth)
        if self.op == "constant":
            return np.asarray(self.detail.read())
        return _FOLDED[self.op](self.args[0].value(depth + 1), self.detail)

    def integers(self) -> list[int]:
        """The values of a term that gives an operator its axes or sizes."""
        if not self.constant:
            raise NotConstant(self.op)
        return [int(n) for n in self.value().ravel()]

    def number(self) -> float | None:
        """The value, if it is constant and the same throughout."""
        return self._number if self.constant else None

    @functools.cached_property
    def _number(self) -> float | None:
        values = self.value().ravel()
        return float(values[0]) if len(values) and np.all(values == values[0]) else None

    def behind(self, *ops: str) -> "Term":
        """The term to which only `ops` were applied to give this one."""
        term = self
        while term.op in ops:
            term = term.args[0]
        return term

    def operands(self, op: str) -> Iterator[tuple["Term", "Term"]]:
        """Both orders of the operands, if this is the operator `op`."""
        if self.op == op and len(self.args) == 2:
            yield self.args[0], self.args[1]
            yield self.args[1], self.args[0]


@dataclass(eq=False)
class Run:
    """An operator, a loop or a row of steps that runs layers over `x`, whose `axis` is time.

    Attributes:
        layers: Each feeds the next, unless they are the two `directions`.
        layouts: The axes of each output that is understood, such as `"T B DH"` or `"LD B C"`. The letters are
            time, batch, layer, direction, and the units of h or c. Without T, it is the final state.
        starts: The initial states that are not constant.
        mask: The term that says which steps to skip, and its description but for the origin.
        bounds: The numbers of steps at which a loop ends.
    """

    name: str
    layers: list[Found] = field(default_factory=list)
    x: Term | None = None
    axis: int = 0
    directions: int = 1
    layouts: Mapping[int, str] = field(default_factory=dict)
    starts: Sequence[Term] = ()
    mask: tuple[Term, Mask] | None = None
    bounds: Sequence[Term] = ()

    @property
    def inputs(self) -> list[Term]:
        return [*filter(None, [self.x, self.mask and self.mask[0]]), *self.starts]


def _constant_in(op: str, args: Sequence[Term], detail: Any) -> Constant | None:
    is_folded = op in _FOLDED and not isinstance(detail, dict)
    return args[0].constant if is_folded else detail if op == "constant" else None


def literal(value: ArrayLike) -> Term:
    return Term("constant", detail=Constant(lambda: np.asarray(value)))


def clamped(x: Term, low: Term, high: Term) -> Term:
    return Term("min", Term("max", x, low), high)


def sliced(x: Term, axis: int, start: int, stop: int, step: int = 1) -> Term:
    if step == -1 and (start == -1 or start >= _FAR) and stop <= -_FAR:
        return Term("flip", x, detail=axis)
    if step != 1:
        return Term("other", x)
    stop = ENDLESS if stop >= _FAR else stop
    return x if (start, stop) == (0, ENDLESS) else Term("slice", x, detail=Cut(axis, start, stop))


def squeezed(x: Term, axes: Sequence[int]) -> Term:
    """A piece that can be squeezed is one element, however long the axis is said to be."""
    if x.op == "slice" and x.detail.parts and x.detail.axis in axes:
        x = Term("slice", *x.args, detail=x.detail._replace(parts=0), label=x.label)
    return Term("squeeze", x, detail=tuple(axes) or None)


def pieces(x: Term, axis: int, count: int, sizes: Sequence[int] = ()) -> list[Term]:
    """`x` split into `count` pieces, which are equal unless `sizes` says otherwise. One size may be -1."""
    if not sizes:
        return [Term("slice", x, detail=Cut(axis, index, index + 1, count)) for index in range(count)]
    total, bounds = sum(sizes), [0]
    for size in sizes:  # after the -1, bounds count from the end
        bounds.append(bounds[-1] + size if size >= 0 else bounds[-1] - total - 1)
    bounds[-1] = ENDLESS
    return [Term("slice", x, detail=Cut(axis, *pair)) for pair in itertools.pairwise(bounds)]
