"""The operator's `Memory` for tensors: PyTorch's allocator and current stream, and arrays without copies."""

import functools
import itertools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cuprnn import _arrays, _foreign
from cuprnn._arrays import Array, DType
from cuprnn.torch import _private

FLOAT_DTYPES = {getattr(torch, name): _arrays.as_dtype(name) for name in _arrays.DTYPE_NAMES}
_BFLOAT16 = FLOAT_DTYPES[torch.bfloat16]

Strided = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
"""The sizes, strides and type of a tensor that is to be allocated."""


class HostMemory:
    """For tensors on the CPU."""

    address = staticmethod(Tensor.data_ptr)
    empty = staticmethod(_private.empty_on_cpu)

    def allocate(self, nbytes: int) -> Tensor:
        return self.empty((nbytes,), (1,), torch.uint8)

    def stream(self) -> int:
        return 0

    def call(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return work(*arguments)

    def array(self, buffer: Tensor) -> Array:
        return to_numpy(buffer)

    def adopt(self, array: Array) -> Tensor:
        return from_numpy(array)


class GpuMemory(HostMemory):
    """For tensors on the current GPU."""

    empty = staticmethod(_private.empty_on_current_gpu)

    def __init__(self, index: int) -> None:
        self._index, self._device = index, torch.device("cuda", index)

    def stream(self) -> int:
        return _private.current_stream(self._index)

    def call(self, work: Callable[..., Any], *arguments: Any) -> Any:
        refusals: list[str] = []
        allocator = _arrays.cupy().cuda.using_allocator(functools.partial(self._for_cupy, refusals))
        with _foreign.stream_on(self._index, self.stream()), allocator:
            try:
                return work(*arguments)
            except MemoryError:
                if not refusals:
                    raise
        raise torch.OutOfMemoryError(refusals[-1])  # what PyTorch programs catch

    def array(self, buffer: Tensor) -> Array:
        # It holds the memory but not the tensor, and so no graph.
        offset = int(buffer.storage_offset()) * buffer.element_size() if buffer.numel() else 0
        pointer = self._pointer(buffer.untyped_storage(), offset)
        return _arrays.cupy().ndarray(tuple(buffer.shape), _array_dtype(buffer.dtype), pointer)

    def adopt(self, array: Array) -> Tensor:
        dtype, size, memory = getattr(torch, array.dtype.name), array.itemsize, array.data.mem
        if not array.size:
            return self.empty(*strided(array.shape, dtype))
        storage = getattr(memory, "_owner", None)
        if not isinstance(storage, torch.UntypedStorage):
            return torch.from_dlpack(array)
        # Unlike DLPack, this gives a tensor that the allocator knows, so `record_stream` protects it.
        offset, strides = (array.data.ptr - memory.ptr) // size, [stride // size for stride in array.strides]
        return self.empty((0,), (1,), dtype).set_(storage, offset, array.shape, strides)

    def _for_cupy(self, refusals: list[str], nbytes: int) -> Any:
        try:
            return self._pointer(torch.UntypedStorage(nbytes, device=self._device), 0)
        except torch.OutOfMemoryError as error:
            refusals.append(str(error))
            raise MemoryError(refusals[-1]) from None  # what a back end catches, if it can do with less

    def _pointer(self, storage: torch.UntypedStorage, offset: int) -> Any:
        cuda = _arrays.cupy().cuda
        memory = cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), storage, self._index)
        return cuda.MemoryPointer(memory, offset)


def strided(shape: Sequence[int], dtype: torch.dtype) -> Strided:
    return tuple(shape), strides_of(shape), dtype


def strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    """Those of a contiguous tensor."""
    return tuple(itertools.accumulate((size or 1 for size in reversed(shape)), operator.mul, initial=1))[
        -2::-1
    ]


def is_dense(tensor: Tensor) -> bool:
    """Whether its values lie in memory as those of a prepared call's buffer must."""
    return tensor.is_contiguous() and not (tensor.is_neg() or _private.has_no_storage(tensor))


def dense(tensor: Tensor) -> Tensor:
    return tensor if is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def to_numpy(tensor: Tensor) -> Array:
    """Of a dense tensor. After `Tensor.numpy`, its owner could not resize its storage, as FSDP does."""
    if not tensor.numel():
        return np.empty(tensor.shape, _array_dtype(tensor.dtype))
    form = {
        "shape": tuple(tensor.shape),
        "typestr": f"|V{tensor.element_size()}",
        "data": (tensor.data_ptr(), False),
    }
    holder = types.SimpleNamespace(
        __array_interface__=form | {"version": 3}, storage=tensor.untyped_storage()
    )
    return np.asarray(holder).view(_array_dtype(tensor.dtype))


def from_numpy(array: Array) -> Tensor:
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def _array_dtype(dtype: torch.dtype) -> DType | str:
    return FLOAT_DTYPES[dtype] if dtype in FLOAT_DTYPES else str(dtype).removeprefix("torch.")
