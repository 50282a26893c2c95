"""`ArrayMemory`: the operator's `Memory` for NumPy and CuPy arrays."""

import ctypes
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array

_BYTE = np.dtype("uint8")
_addressof, _view = ctypes.addressof, ctypes.c_char.from_buffer


def address_of(array: np.ndarray) -> int:
    try:
        return _addressof(_view(array))  # the quickest way, by far
    except (TypeError, ValueError):
        return array.ctypes.data


class _GpuBytes:
    """A tape or a workspace. CuPy takes three times as long to make an array as to allocate its memory."""

    __slots__ = ("data", "nbytes")

    def __init__(self, data: Any, nbytes: int) -> None:
        self.data, self.nbytes = data, nbytes


class ArrayMemory:
    """It allocates from CuPy's current allocator, and runs on its current stream."""

    def __init__(self, device: str) -> None:
        self._on_host, self.xp = device == "cpu", _arrays.namespace_on(device)
        self.empty: Callable[..., Array] = self.xp.ndarray
        self.address: Any = address_of if self._on_host else operator.attrgetter("data.ptr")

    def allocate(self, nbytes: int) -> Array:
        return self.empty(nbytes, _BYTE) if self._on_host else _GpuBytes(self.xp.cuda.alloc(nbytes), nbytes)

    def stream(self) -> int:
        return 0 if self._on_host else self.xp.cuda.get_current_stream().ptr

    def call(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return work(*arguments)

    def array(self, buffer: Array) -> Array:
        return self.xp.ndarray(buffer.nbytes, _BYTE, buffer.data) if type(buffer) is _GpuBytes else buffer

    def adopt(self, array: Array) -> Array:
        return array


memory_on = functools.cache(ArrayMemory)
