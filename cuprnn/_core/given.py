"""Given values: their checks, and the way between a caller's and the operator's."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn._cache import cached
from cuprnn._compiler.graph import Shape, Size
from cuprnn._core.state import checked_array
from cuprnn._steps import given_of
from cuprnn.backends.interface import Given
from cuprnn.spec import Spec, cell_name
from cuprnn.weights import Weights, narrowed

Values: TypeAlias = Mapping[str, Array | float]
"""`given=` of a call. A number stands for a scalar that all sequences share."""

_FITS_ALL = float(np.finfo(np.float16).max)


def is_number(value: object) -> bool:
    return isinstance(value, (float, int)) or (
        isinstance(value, np.generic) and np.can_cast(value, "float64")
    )


def check_names(given: object, wanted: Collection[str], owner: str) -> None:
    """That `given` has just the `wanted` names. `owner` is what takes them."""
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"given must be a dict of names and arrays; got {type(given).__name__}")
    if unknown := [name for name in given or () if name not in wanted]:
        takes = f"takes {', '.join(map(repr, wanted))}" if wanted else "takes none. Leave given out"
        raise ValueError(f"given has {unknown[0]!r}, but {owner} {takes}")
    if missing := [name for name in wanted if (given or {}).get(name) is None]:
        entries = ", ".join(f"{name!r}: ..." for name in wanted)
        raise ValueError(f"{owner} needs the given value {missing[0]!r}. Pass given={{{entries}}}")


def checked_given(spec: Spec, shapes: Mapping[str, Sequence[Size]], size: Size) -> tuple[Given, ...]:
    """What `Operator` takes, from the shapes that a call with `size` sequences passes."""
    declared, found = given_of(spec), []
    check_names(shapes, declared, cell_name(spec))
    settled: dict[str, tuple[Size, str]] = {}  # each named size, and who had it first
    for name, wanted in declared.items():
        label, shape = f"given[{name!r}]", tuple(shapes[name])
        is_shared = len(shape) == len(wanted)
        own = shape if is_shared else shape[1:]
        if not ((is_shared or shape[:1] == (size,)) and _fits(own, wanted)):
            hint = "; for one that all share, leave out the axis" * (shape[:1] == (1,) and _fits(own, wanted))
            raise ValueError(
                f"{label} must be {_text((f'B = {size}', *wanted))}, or {_text(wanted)} if all sequences "
                f"share it; got {shape}{hint}"
            )
        for axis, length in zip(wanted, own, strict=True):
            if not isinstance(axis, str):
                continue
            first, other = settled.setdefault(axis, (length, label))
            if length != first:
                raise ValueError(f"{label} has {axis} = {length}, but {other} has {axis} = {first}")
            if not length:
                raise ValueError(f"{label} has {axis} = 0, and a size must be at least 1; got {shape}")
        found.append(Given(name, own, is_shared))
    return tuple(found)


def checked_values(given: object, w: Weights) -> dict[str, Any]:
    """In the caller's order, each a number or a plain array beside the weights."""
    declared = given_of(w.spec)
    if given is None and not declared:
        return {}
    check_names(given, declared, cell_name(w.spec))
    assert given is None or isinstance(given, Mapping)
    return {
        name: value if is_number(value) else checked_array(value, f"given[{name!r}]", w, w.dtype)
        for name, value in (given or {}).items()
    }


def checked_for_batch(given: object, w: Weights, size: int) -> dict[str, Any]:
    """`checked_values`, with their shapes checked too."""
    values = checked_values(given, w)
    checked_given(w.spec, shapes_of(values), size)
    return values


def shapes_of(given: Values) -> dict[str, tuple[int, ...]]:
    return {name: getattr(value, "shape", ()) for name, value in given.items()}


def as_buffer(name: str, value: Array | float, dtype: DType, device: str) -> Array:
    """A checked value as the operator takes it. The device must be current."""
    if not is_number(value):
        return _arrays.contiguous(value)
    if abs(value) <= _FITS_ALL:
        rounded = np.array(value, dtype)
    else:
        rounded = narrowed(np.array(value, np.float64), dtype, f"given[{name!r}]")
    if isinstance(value, (int, np.integer)) and float(rounded) != value:  # it may be an index
        raise ValueError(
            f"given[{name!r}] is the integer {value}, which {dtype} would round to {float(rounded):.0f}. "
            f"Use wider weights, or pass {float(value)} if that will do"
        )
    if device == "cpu":
        return rounded
    stream = _arrays.cupy().cuda.get_current_stream()
    if stream.ptr and stream.is_capturing():  # the graph needs one of its own, which each replay fills
        return _filled(rounded)
    return _kept(rounded.tobytes(), dtype, device, stream.ptr)


def _filled(number: np.ndarray) -> Array:
    """A fill carries its value along, and so needs no copy from the host."""
    return _arrays.cupy().full((), number[()], number.dtype)


@cached()
def _kept(number: bytes, dtype: DType, device: str, stream: int) -> Array:
    """A fill costs the host as much as a small call. It is safe only on the stream that made it."""
    return _filled(np.frombuffer(number, dtype).reshape(()))


def summed(shares: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    """A "dgiven" buffer as the gradient of a value that was passed in that shape."""
    if shares.ndim == 4:  # the members of an ensemble may be many
        shares = _arrays.exact_sum(shares, (0, 1))
    total = shares.sum(0) if len(shares) > 1 else shares
    return total.astype(dtype, copy=False).reshape(shape)


def _fits(shape: Sequence[Size], wanted: Shape) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(isinstance(size, str) or own == size for own, size in pairs)


def _text(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"
