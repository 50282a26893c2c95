"""`Stack`: layers that differ in size, cell or direction, and run in turn."""

import difflib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self, final

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn.spec import Spec
from cuprnn.weights import Weights, size_of

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

__all__ = ["Stack", "StackSpec"]


class StackSpec(tuple[Spec, ...]):
    """A stack's spec: a tuple of its parts' specs, with the fields that hold for the whole."""

    __slots__ = ()

    def __new__(cls, specs: Iterable[Spec]) -> Self:
        self = super().__new__(cls, specs)
        if not self:
            raise ValueError("a Stack needs at least one part")
        for index, (below, above) in enumerate(itertools.pairwise(self)):
            if below.output_size != above.input_size:
                raise ValueError(
                    f"part {index} gives {below.output_size} features, but part {index + 1} takes "
                    f"{above.input_size}. Each input_size must be the output_size of the part before"
                )
            if below.ensemble != above.ensemble:
                raise ValueError(
                    f"the parts must have one ensemble size; part {index} has {below.ensemble}, "
                    f"and part {index + 1} has {above.ensemble}"
                )
        return self

    @property
    def input_size(self) -> int:
        """Width of x."""
        return self[0].input_size

    @property
    def output_size(self) -> int:
        """Width of y."""
        return self[-1].output_size

    @property
    def num_layers(self) -> int:
        """Layers in all parts together."""
        return sum(spec.num_layers for spec in self)

    @property
    def ensemble(self) -> int:
        """E, which the parts share."""
        return self[0].ensemble

    @property
    def bidirectional(self) -> bool:
        """Whether any part is."""
        return any(spec.bidirectional for spec in self)

    @property
    def reverse(self) -> bool:
        """Whether any part is."""
        return any(spec.reverse for spec in self)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(
                f"a Stack's spec has no {name!r}. It is a tuple of its parts' specs: use w.spec[0], "
                "or Stack.zeros(w.spec) for zeros"
            )


@final
class Stack(Mapping[str, Array]):
    """Weights that run in turn, each on the y of the one before. Use it wherever `Weights` go.

    It maps `"0.weight_ih_l0"`, `"1.weight_ih_l0"` and so on to writable views into one vector. Its state is a
    tuple of its parts' states. Equality and hash go by identity.

    Args:
        parts: `Weights` of one type on one device. They are copied. A `Stack` stands for its parts.
    """

    __slots__ = ("__weakref__", "_flat", "_names", "_parts", "_spec")

    def __init__(self, parts: Iterable["Weights | Stack"]) -> None:
        if isinstance(parts, Mapping) or not isinstance(parts, Iterable):
            raise TypeError(f"Stack takes a list, as in Stack([w0, w1]); got {type(parts).__name__}")
        given = [part for each in parts for part in parts_in(each, "each part")]
        spec, first = StackSpec(part.spec for part in given), given[0]
        for index, part in enumerate(given):
            if (part.dtype, part.device) != (first.dtype, first.device):
                raise TypeError(
                    f"part {index} is {part.dtype} on {part.device}, but part 0 is {first.dtype} on "
                    f"{first.device}. Use .to({first.device!r}, {first.dtype.name!r})"
                )
        with _arrays.on_device(first.device):
            self.__setstate__(
                (spec, _arrays.namespace(first.flat).concatenate([part.flat for part in given]))
            )

    @classmethod
    def zeros(cls, spec: Iterable[Spec], *, dtype: "DTypeLike" = "float32", device: str = "cpu") -> "Stack":
        """All zeros, for a stack's `spec` or a list of specs."""
        return cls(Weights.zeros(each, dtype=dtype, device=device) for each in spec)

    @property
    def parts(self) -> tuple[Weights, ...]:
        """The parts in the order in which they run, as views."""
        return self._parts

    @property
    def spec(self) -> StackSpec:
        """The parts' specs."""
        return self._spec

    @property
    def dtype(self) -> DType:
        """The type of every parameter."""
        return self._parts[0].dtype

    @property
    def device(self) -> str:
        """`"cpu"` or `"cuda:N"`."""
        return self._parts[0].device

    @property
    def flat(self) -> Array:
        """The parts' vectors, one after the other. Assigning to it copies in place."""
        return self._flat

    @flat.setter
    def flat(self, values: "ArrayLike") -> None:
        if values is not self._flat:
            self._parts[0]._copy_in("flat", self._flat, values)

    def gate(self, name: str, gate: str) -> Array:
        """The view of one gate's rows, as in `w.gate("0.bias_ih_l0", "f")`."""
        part, own_name = self._find(name)
        return part.gate(own_name, gate)

    def to(self, device: str | None = None, dtype: "DTypeLike | None" = None) -> "Stack":
        """A copy on `device` in `dtype`. What is not named stays as it is."""
        return Stack(part.to(device, dtype) for part in self._parts)

    def copy(self) -> "Stack":
        """An independent copy on the same device."""
        return Stack(self._parts)

    def __getitem__(self, name: str) -> Array:
        part, own_name = self._find(name)
        return part[own_name]

    def __setitem__(self, name: str, values: "ArrayLike") -> None:
        part, own_name = self._find(name)
        part[own_name] = values

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        specs = "".join(f"    {spec},\n" for spec in self._spec)
        return f"Stack(\n{specs}    {self._flat.size:,} {self.dtype.name} values on {self.device},\n)"

    def __getstate__(self) -> tuple[Any, ...]:
        # The very array, so that an optimiser that is copied along with the stack still holds its weights.
        views = [part._views for part in self._parts]
        return tuple(self._spec), self._flat, *views * any(each.held() for each in views)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._spec, self._flat = StackSpec(state[0]), state[1]
        self._parts = tuple(map(Weights, self._spec, _pieces(self._flat, map(size_of, self._spec))))
        self._names = {f"{index}.{name}": (index, name) for index, w in enumerate(self._parts) for name in w}
        for part, views in zip(self._parts, state[2:], strict=False):
            part.__setstate__(views)

    def _like(self, flat: Array) -> "Stack":
        """Other values in the same layout, without the constructor's checks."""
        twin, pieces = object.__new__(Stack), _pieces(flat, [part.flat.size for part in self._parts])
        twin._spec, twin._names, twin._flat = self._spec, self._names, flat
        twin._parts = tuple(map(Weights._like, self._parts, pieces))
        return twin

    def _find(self, name: str) -> tuple[Weights, str]:
        if name not in self._names:
            nearest = ", ".join(difflib.get_close_matches(str(name), self._names, cutoff=0))
            raise KeyError(f"no parameter {name!r}; the nearest names are {nearest}. For a part use w.parts")
        index, own_name = self._names[name]
        return self._parts[index], own_name


def parts_in(w: object, name: str = "w") -> tuple[Weights, ...]:
    """A stack's parts. Plain weights are their own only part. `name` is the argument, for the error."""
    if type(w) is Stack:
        return w.parts
    if not isinstance(w, Weights):
        raise TypeError(
            f"{name} must be cuprnn.Weights or a Stack, from init or load; got {type(w).__name__}"
        )
    return (w,)


def refuse_stack(w: object, function: str) -> None:
    """For a `function` that takes only plain weights."""
    if isinstance(w, Stack):
        raise TypeError(
            f"{function} takes one part of a Stack at a time. Write [{function}(part) for part in w.parts], "
            "and run each on the y of the one before"
        )


def _pieces(flat: Array, sizes: Iterable[int]) -> list[Array]:
    return [flat[start:stop] for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
