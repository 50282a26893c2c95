"""`State`, and the way between a caller's state and the operator's."""

import collections
import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn._steps import state_names, state_shapes
from cuprnn.spec import Spec, is_built_in
from cuprnn.weights import Weights

Shape: TypeAlias = tuple[int, ...]
Parts: TypeAlias = tuple[Array | None, ...]
"""A `State`, or an own cell's named tuple."""

_EXACT: dict[int, tuple[Array, object]] = {}  # by the id of an h; CuPy's arrays take no attribute


class State(NamedTuple):
    """A built-in cell's state, or its gradient. An own cell's is a named tuple with that cell's names.

    In a half type, the h that a call returns also remembers the digits that it was rounded by. So a slow unit
    moves in many short calls as it does in a long one.

    Attributes:
        h: (L·D, B, H), or P wide with a projection.
        c: (L·D, B, H) for an LSTM, else `None`. float32 when the weights are a half type.
    """

    h: Array
    c: Array | None = None

    def __getstate__(self) -> list[Array] | None:
        return None if (exact_h := exact_h_of(self)) is None else [exact_h]

    def __setstate__(self, kept: list[Array]) -> None:
        remember(self[0], *kept)


def state_type(spec: Spec) -> Any:
    """The named tuple that a call returns."""
    return State if is_built_in(spec) else _named_type("State", state_names(spec))


def as_state(spec: Spec, parts: Sequence[Array], exact_h: Array | None = None) -> Any:
    remember(parts[0], exact_h)
    return state_type(spec)(*parts)


def remember(h: Array, exact_h: Array | None) -> None:
    """For as long as `h` lives. The digits count only where they round to it, since it may be written to."""
    if exact_h is not None:
        _EXACT[id(h)] = exact_h, weakref.ref(h, functools.partial(_EXACT.pop, id(h)))


def exact_h_of(state: Any) -> Array | None:
    """What the h of a caller's state remembers. So does a view of all of it, such as `h[0]`."""
    h = state[0] if isinstance(state, tuple | list) and state else state
    found = _EXACT.get(id(h)) or _EXACT.get(id(getattr(h, "base", None)))
    return found[0] if found and found[0].size == h.size else None


def named_tuple(title: str, names: Sequence[str], parts: Sequence[Any]) -> Any:
    # Pickles name this function.
    return _named_type(title, tuple(names))(*parts)


@functools.cache
def _named_type(title: str, names: tuple[str, ...]) -> Any:
    made: Any = collections.namedtuple(title, names)  # type: ignore[misc]
    members = {
        "__reduce__": lambda self: (named_tuple, (title, names, tuple(self)), State.__getstate__(self)),
        "__setstate__": State.__setstate__,
    }
    return type(title, (made,), members | {"__slots__": (), "__module__": "cuprnn"})


def checked_array(value: object, name: str, w: Weights, dtype: DType) -> Array:
    """`value` as an array, which must be of `dtype` and beside the weights."""
    if _arrays.is_like(value, w.flat, dtype):
        return value
    array = _arrays.as_array(value, name)
    if _arrays.device_of(array) != w.device:
        mover = "cupy.asnumpy" if w.device == "cpu" else "cupy.asarray"
        raise TypeError(
            f"{name} is on {_arrays.device_of(array)}, but the weights are on {w.device}. "
            f"Move it with {mover}, or the weights with w.to(device)"
        )
    if array.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}; got {array.dtype}. Cast it with .astype('{dtype}')")
    return array


def parts_of(state: object, name: str, spec: Spec) -> list[Array | None]:
    """One entry for each of the cell's states, `None` where it was not given."""
    names = state_names(spec)
    if state is None:
        return [None] * len(names)
    parts = list(state) if isinstance(state, tuple | list) else [state]
    if not is_built_in(spec):
        if not 1 <= len(parts) <= len(names):
            raise ValueError(f"{name} must be ({', '.join(names)}); got {len(parts)} parts")
    elif not 1 <= len(parts) <= 2:
        raise ValueError(f"{name} must be h or (h, c); got {len(parts)} parts")
    elif len(parts) > len(names) and parts.pop() is not None:
        raise ValueError(
            f"{name} has a c, but only an LSTM has one and the cell is {spec.cell!r}; pass h alone"
        )
    return parts + [None] * (len(names) - len(parts))


def checked_state(
    state: object, name: str, w: Weights, size: int, broadcast: bool = True
) -> list[Array | None]:
    """The parts of a caller's state or state gradient, checked, in the shapes that they were given."""
    spec = w.spec
    parts = parts_of(state, name, spec)
    if state is None:
        return parts
    for index, part in enumerate(parts):
        if part is not None:
            label = f"{name}.{state_names(spec)[index]}"
            part = _arrays.as_array(part, label)
            dtype = _arrays.accumulator(w.dtype) if index and part.dtype != w.dtype else w.dtype
            parts[index] = checked_array(part, label, w, dtype)
            check_state_shape(part.shape, label, spec, size, state_shapes(spec)[index], broadcast)
    return parts


def check_state_shape(shape: Shape, name: str, spec: Spec, size: int, own: Shape, broadcast: bool) -> None:
    depth = spec.num_layers * spec.directions
    members = (spec.ensemble,) * (spec.ensemble > 0)
    if shape == (*members, depth, size, *own):
        return
    allowed: list[Shape] = [(size, *own)] if depth == 1 and not members else []
    if broadcast:
        allowed += [(*members, depth, 1, *own), (depth, 1, *own), (depth, size, *own)]
        allowed += [(1, *own), own] * (depth == 1)
    if shape not in allowed:
        hint = "; batch_first never applies to a state" if shape == (*members, size, depth, *own) else ""
        axes = f"({'E, ' * len(members)}layers·directions, B, {'width' if len(own) == 1 else '*shape'})"
        raise ValueError(f"{name} must be {axes} = {(*members, depth, size, *own)}; got {shape}{hint}")


def full_size(parts: Sequence[Array | None], shapes: Sequence[Shape], dtypes: Sequence[DType]) -> list[Array]:
    """Checked parts as the operator takes them."""
    forms = zip(parts, shapes, dtypes, strict=True)
    return [part if part is None else _full_size(part, shape, dtype) for part, shape, dtype in forms]


def _full_size(part: Array, shape: Shape, dtype: DType) -> Array:
    if part.shape != shape:
        part = _arrays.namespace(part).broadcast_to(part, shape)
    return part if part.dtype == dtype and part.flags.c_contiguous else part.astype(dtype, order="C")


def summed_to(gradient: Array, shape: Shape | None) -> Array:
    """A part's gradient in the shape that the part was given, if it was."""
    if shape is None or shape == gradient.shape:
        return gradient
    if math.prod(shape) != gradient.size:
        sizes = (1,) * (gradient.ndim - len(shape)) + shape
        spread = tuple(axis for axis, size in enumerate(sizes) if size != gradient.shape[axis])
        gradient = _arrays.exact_sum(gradient, spread).astype(gradient.dtype, copy=False)
    return gradient.reshape(shape)
