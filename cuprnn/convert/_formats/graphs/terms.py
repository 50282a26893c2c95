"""A graph's values as terms over the few operators that matter to a recurrent layer.

| op | args | detail |
|---|---|---|
| `constant` | | a `Constant` |
| `input`; `state`, which a loop carries | | |
| `output` | | the `Run` that gives it, and the output's index |
| `add`, `sub`, `mul`, `div`, `min`, `max`, `matmul`, `select`, `not`, `cast`, the activations | operands | |
| `slice` | one | the axis, and a function from its length to a `slice` |
| `transpose`, `squeeze`, `unsqueeze` | one | the axes |
| `flip`, `concat`, `gather` | one; any; values and index | the axis |
| `reshape`; `repeat`, which broadcasts or tiles | one | |
| `each`, any other function that treats all steps alike | one | |
| `other` | whatever it depends on | |
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cuprnn.convert._guards import check_depth

ACTIVATIONS = ("tanh", "sigmoid", "relu", "softsign")
RESHAPES = ("reshape", "squeeze", "unsqueeze")
_FOLDED: dict[str, Callable[[np.ndarray, Any], np.ndarray]] = {
    "transpose": np.transpose,
    "squeeze": np.squeeze,
    "unsqueeze": np.expand_dims,
    "slice": lambda a, cut: np.moveaxis(np.moveaxis(a, cut[0], 0)[cut[1](a.shape[cut[0]])], 0, cut[0]),
}
_ENDLESS = 2**31 - 1


class Constant:
    """An array in the file. `claim` says that a layer has taken it."""

    def __init__(
        self, read: Callable[[], np.ndarray], claim: Callable[[], Any] = tuple, is_quantised: bool = False
    ) -> None:
        self.read, self.claim, self.is_quantised = functools.cache(read), claim, is_quantised


class Term:
    __match_args__ = ("op", "args", "detail")

    def __init__(self, op: str, *args: "Term", detail: Any = None) -> None:
        self.op, self.detail = op, detail
        self.args: tuple[Term, ...] = args
        self.varies: bool = op == "state" or any(arg.varies for arg in args)
        self.constant: Constant | None = _constant_in(op, args, detail)
        """The array that this term is, perhaps rearranged."""

    def value(self, depth: int = 0) -> np.ndarray:
        """The value of a term that has a `constant`."""
        check_depth(depth)
        if self.op == "constant":
            return np.asarray(self.detail.read())
        return _FOLDED[self.op](self.args[0].value(depth + 1), self.detail)

    def number(self) -> float | None:
        """The value, if it is constant and the same throughout."""
        values = self.value().ravel() if self.constant else np.empty(0)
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


def _constant_in(op: str, args: Sequence[Term], detail: Any) -> Constant | None:
    return args[0].constant if op in _FOLDED else detail if op == "constant" else None


def literal(value: Any) -> Term:
    return Term("constant", detail=Constant(lambda: np.asarray(value)))


def clamped(x: Term, low: Term, high: Term) -> Term:
    return Term("min", Term("max", x, low), high)


def sliced(x: Term, axis: int, start: int, stop: int, step: int = 1) -> Term:
    if step == -1 and (start == -1 or start >= _ENDLESS) and stop <= -_ENDLESS:
        return Term("flip", x, detail=axis)
    if step != 1:
        return Term("other", x)
    is_whole = start == 0 and stop >= _ENDLESS
    return x if is_whole else Term("slice", x, detail=(axis, lambda _: slice(start, stop)))


def pieces(x: Term, axis: int, count: int, sizes: Sequence[int] = ()) -> list[Term]:
    """`x` split into `count` pieces, which are equal unless `sizes` says otherwise. One size may be -1."""

    def cut(index: int, length: int) -> slice:
        own = [length - sum(sizes) - 1 if size < 0 else size for size in sizes] or [
            -(-length // count)
        ] * count
        return slice(sum(own[:index]), sum(own[: index + 1]))

    return [Term("slice", x, detail=(axis, functools.partial(cut, index))) for index in range(count)]
