"""`GpuMemory`: the operator's `Memory` over XLA's buffers and stream."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cuprnn import _arrays, _foreign
from cuprnn._arrays import Array, DType

ALIGNMENT = 256
_BYTE = np.dtype("uint8")
_CUDA_OUT_OF_MEMORY = 2


class GpuBuffer(NamedTuple):
    """It costs the host far less than a CuPy array does."""

    address: int
    shape: tuple[int, ...]
    dtype: DType
    owner: object = None


class GpuMemory:
    """For one callback. XLA orders its buffers' uses on `stream`, so nothing waits."""

    def __init__(self, index: int, stream: int, workspace: GpuBuffer) -> None:
        self._index, self._stream = index, stream
        self._cupy_stream = _foreign.stream_on(index, stream)
        self._free, self._end = workspace.address, workspace.address + workspace.shape[0]
        self._borrowed: list[Any] = []

    def address(self, buffer: GpuBuffer) -> int:
        return buffer.address

    def allocate(self, nbytes: int) -> GpuBuffer:
        start = self._free + -self._free % ALIGNMENT
        if start + nbytes <= self._end:
            self._free = start + nbytes
        else:
            self._borrowed.append(_allocator(self._index, self._stream)(nbytes))
            start = self._borrowed[-1].ptr
        return GpuBuffer(start, (nbytes,), _BYTE)

    def stream(self) -> int:
        return self._stream

    def call(self, work: Callable[..., Any], *arguments: Any) -> Any:
        # Not from the workspace: array code may cache what it allocates.
        with self._cupy_stream, _arrays.cupy().cuda.using_allocator(_allocator(self._index, self._stream)):
            return work(*arguments)

    def array(self, buffer: GpuBuffer) -> Array:
        cupy, nbytes = _arrays.cupy(), math.prod(buffer.shape) * buffer.dtype.itemsize
        if not nbytes:
            return cupy.empty(buffer.shape, buffer.dtype)
        memory = cupy.cuda.UnownedMemory(buffer.address, nbytes, buffer.owner, self._index)
        return cupy.ndarray(buffer.shape, buffer.dtype, cupy.cuda.MemoryPointer(memory, 0))

    def adopt(self, array: Array) -> GpuBuffer:
        return GpuBuffer(array.data.ptr, array.shape, array.dtype, array)


@functools.cache
def _allocator(index: int, stream: int) -> Callable[[int], Any]:
    """A CuPy allocator that hands memory back to the driver, in the order of `stream`."""
    cuda = _arrays.cupy().cuda
    runtime, is_finalizing = cuda.runtime, sys.is_finalizing
    is_ordered = runtime.deviceGetAttribute(runtime.cudaDevAttrMemoryPoolsSupported, index)

    def allocate(nbytes: int, device: int) -> int:
        try:
            return int(runtime.mallocAsync(nbytes, stream) if is_ordered else runtime.malloc(nbytes))
        except runtime.CUDARuntimeError as error:
            if error.status != _CUDA_OUT_OF_MEMORY:
                raise
        raise MemoryError(
            f"this back end needs {nbytes:,} bytes beside JAX's own. Lower XLA_PYTHON_CLIENT_MEM_FRACTION"
        )

    def free(address: int, device: int) -> None:
        if is_finalizing():  # XLA has destroyed its streams
            return
        if is_ordered:
            runtime.freeAsync(address, stream)
        else:
            runtime.free(address)

    allocator: Callable[[int], Any] = cuda.PythonFunctionAllocator(allocate, free).malloc
    return allocator
