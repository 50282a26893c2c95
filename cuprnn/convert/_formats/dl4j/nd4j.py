"""An ND4J vector as `Nd4j.write` stores it: a buffer that describes it, then a buffer of its values."""

import functools
import math
from typing import NamedTuple

import numpy as np

from cuprnn.convert._found import dtype_named
from cuprnn.convert._guards import Damaged, check_span, checked_shape, extent
from cuprnn.convert._source import Archive

_COUNT_BYTES = {"DIRECT": 4, "HEAP": 4, "JAVACPP": 4, "LONG_SHAPE": 8, "MIXED_DATA_TYPES": 8}
_INTEGERS = {"INT": "int32", "LONG": "int64"}
_FLOATS = {"FLOAT": "float32", "DOUBLE": "float64", "HALF": "float16", "BFLOAT16": "bfloat16"}
_HEAD = 1024  # holds the whole first buffer and the header of the second


class _Buffer(NamedTuple):
    dtype: np.dtype
    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length * self.dtype.itemsize

    def values(self, data: bytes) -> np.ndarray:
        """A view of the big-endian values as unsigned integers, since bfloat16 has no byte order."""
        return np.frombuffer(data, f">u{self.dtype.itemsize}", self.length, self.start)


class Vector:
    """A zip member that holds one vector. Its values are read when first asked for."""

    def __init__(self, archive: Archive, name: str) -> None:
        self._archive, self._name = archive, name
        head = archive.read_part(name, 0, min(archive.size(name), _HEAD))
        description = _buffer(head, 0, _INTEGERS, name)
        check_span(description.start, description.end - description.start, len(head), f"the shape in {name}")
        self._data = _buffer(head, description.end, _FLOATS, name)
        check_span(self._data.start, self._data.end - self._data.start, archive.size(name), name)

        rank, *numbers = description.values(head).tolist() or [0]
        shape, strides = checked_shape(numbers[:rank], name), numbers[rank : 2 * rank]
        self.size, self.dtype = math.prod(shape), self._data.dtype
        if len(shape) != rank or self.size not in shape:
            raise Damaged(f"{name} must hold a vector; it has shape {shape}")
        self._step = strides[shape.index(self.size)] if self.size > 1 and len(strides) == rank else 1
        if extent(shape, strides, name) > self._data.length or self._step == 0:
            raise Damaged(f"{name} has shape {shape} and strides {strides}, but {self._data.length:,} values")

    def take(self, start: int, count: int) -> np.ndarray:
        bits = self._bits[start : start + count]
        return bits.astype(bits.dtype.newbyteorder("=")).view(self.dtype)

    @functools.cached_property
    def _bits(self) -> np.ndarray:
        return self._data.values(self._archive.read(self._name))[:: self._step]


def _buffer(head: bytes, offset: int, types: dict[str, str], name: str) -> _Buffer:
    def take(count: int) -> bytes:
        nonlocal offset
        check_span(offset, count, len(head), f"a header in {name}")
        offset += count
        return head[offset - count : offset]

    def word() -> str:
        return take(int.from_bytes(take(2), "big")).decode("ascii", "replace")

    if (mode := word()) not in _COUNT_BYTES:
        raise Damaged(f"{name} is damaged, or older than Deeplearning4j 0.5: its allocation mode is {mode!r}")
    length = int.from_bytes(take(_COUNT_BYTES[mode]), "big")
    if (kind := word()) not in types:
        raise Damaged(f"{name} holds values of type {kind!r} where {' or '.join(types)} is needed")
    return _Buffer(dtype_named(types[kind]), offset, length)
