"""The guard, which finds a call that has passed its checks by the forms of its arguments.

A form is an array's class, type, shape, strides and device. The checks depend on nothing else.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from cuprnn._arrays import Array
from cuprnn._cache import cached
from cuprnn._core.given import Values
from cuprnn.packing._packed import PackedSequence

SEQUENCES = tuple, list
_SCALARS = float, int, np.generic
_HOST_KEY = operator.attrgetter("__class__", "dtype", "shape", "strides")
_GPU_KEY = operator.attrgetter("__class__", "dtype", "shape", "strides", "data.device_id")


@cached(4096, typed=True)
def slot_for(*key: object) -> list[Any]:
    """Empty until a call with that key has passed its checks."""
    return []


def keys_of(arrays: Sequence[Array | None], device: str, found: list[Array]) -> list[object]:
    """What the guard compares of each. Those that are not `None` are added to `found`."""
    key_of = _HOST_KEY if device == "cpu" else _GPU_KEY
    keys: list[object] = []
    for array in arrays:
        if array is not None:
            found.append(array)
            array = key_of(array)
        keys.append(array)
    return keys


def keys_beside(
    x: PackedSequence, axis: int, values: Sequence[Any], device: str, found: list[Array]
) -> list[object]:
    """As `keys_of`. Of a value that is packed as x is, the N along `axis` does not count."""
    keys: list[object] = []
    for value in values:
        if not isinstance(value, PackedSequence):
            keys += keys_of((value,), device, found)
            continue
        found.append(data := value.data)
        kind, dtype, shape, _, *place = (_HOST_KEY if device == "cpu" else _GPU_KEY)(data)
        is_alike = shape[axis] == x.data.shape[-2] and all(map(operator.is_, value[1:], x[1:]))
        others = shape[:axis], shape[axis + 1 :]
        keys.append((is_alike, kind, dtype, others, data.flags.c_contiguous, *place))
    return keys


def keys_of_given(given: Values, device: str, found: list[Array]) -> list[object]:
    """As `keys_of`, with their names. Of a number only the class counts."""
    key_of = _HOST_KEY if device == "cpu" else _GPU_KEY
    keys: list[object] = []
    for name, value in given.items():
        found.append(value)
        keys += name, type(value) if isinstance(value, _SCALARS) else key_of(value)
    return keys


def as_passed(state: object, parts: Sequence[Array | None]) -> Sequence[Array | None]:
    """As many of its checked parts as the caller wrote, so that the guard meets the same key again."""
    return () if state is None else [*parts, None][: len(state) if isinstance(state, SEQUENCES) else 1]
