"""`ArrayMemory`: the operator's `Memory` for NumPy and CuPy arrays."""

import ctypes
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array, DType

_BYTE, _new_tuple = np.dtype("uint8"), tuple.__new__
_address_on_gpu = operator.attrgetter("data.ptr")
_addressof, _view = ctypes.addressof, ctypes.c_char.from_buffer


def address_of(array: Array) -> int:
    try:
        return _addressof(_view(array))  # the quickest way, by far
    except (TypeError, ValueError):
        return array.ctypes.data


Form = tuple[tuple[int, ...], DType, int]
"""An array's shape, type and bytes."""


class _Reserved(NamedTuple):
    """A buffer on a GPU. CuPy takes three times as long to make an array as to allocate its memory."""

    shape: tuple[int, ...] | int
    dtype: DType
    data: Any
    nbytes: int


class ArrayMemory:
    """It allocates from CuPy's current allocator, and runs on its current stream."""

    def __init__(self, device: str) -> None:
        self._on_host, self.xp = device == "cpu", _arrays.namespace_on(device)
        self.empty: Callable[..., Array] = self.xp.ndarray
        self.address: Callable[[Array], int] = address_of if self._on_host else _address_on_gpu
        self._alloc = None if self._on_host else self.xp.cuda.alloc

    def allocate(self, nbytes: int) -> Array:
        if self._alloc is None:
            return self.empty(nbytes, _BYTE)
        return _new_tuple(_Reserved, (nbytes, _BYTE, self._alloc(nbytes), nbytes))

    def reserve(self, forms: Sequence[Form]) -> list[Array]:
        """Buffers for results. `arrays` can then make arrays of them while the GPU is at work."""
        if (alloc := self._alloc) is None:
            return [self.empty(shape, dtype) for shape, dtype, _ in forms]
        return [_new_tuple(_Reserved, (shape, dtype, alloc(size), size)) for shape, dtype, size in forms]

    def arrays(self, reserved: list[Array]) -> list[Array]:
        if self._on_host:
            return reserved
        return [self.empty(shape, dtype, data) for shape, dtype, data, _ in reserved]

    def stream(self) -> int:
        return 0 if self._on_host else self.xp.cuda.get_current_stream().ptr

    def call(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return work(*arguments)

    def array(self, buffer: Array) -> Array:
        return self.empty(*buffer[:3]) if type(buffer) is _Reserved else buffer

    def adopt(self, array: Array) -> Array:
        return array


def form_of(shape: tuple[int, ...], dtype: DType) -> Form:
    return shape, dtype, math.prod(shape) * dtype.itemsize


memory_on = functools.cache(ArrayMemory)
