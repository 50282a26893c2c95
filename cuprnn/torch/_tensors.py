"""Tensors as NumPy or CuPy arrays and back, without copies, and CuPy on PyTorch's stream and memory."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from cuprnn import _arrays, _foreign
from cuprnn._arrays import Array
from cuprnn._errors import OutOfMemory

Result = TypeVar("Result")

FLOAT_DTYPES = {getattr(torch, name): _arrays.as_dtype(name) for name in _arrays.DTYPE_NAMES}
_ARRAY_DTYPES = FLOAT_DTYPES | {torch.bool: "bool"}
_TENSOR_DTYPES = {theirs: ours for ours, theirs in FLOAT_DTYPES.items()}
_BFLOAT16 = FLOAT_DTYPES[torch.bfloat16]


def call_on(device: torch.device, work: Callable[..., Result], *arguments: Any) -> Result:
    """Call `work` with CuPy on PyTorch's current stream of `device`, and drawing on PyTorch's allocator."""
    if device.type == "cpu":
        return work(*arguments)
    index = device.index
    refusals: list[str] = []
    with (
        torch.cuda.device(index),
        _foreign.stream_on(index, torch._C._cuda_getCurrentRawStream(index)),
        _arrays.cupy().cuda.using_allocator(functools.partial(_allocate, device, refusals)),
    ):
        try:
            return work(*arguments)
        except OutOfMemory:
            if not refusals:
                raise
    raise torch.OutOfMemoryError(refusals[-1])  # what PyTorch programs catch


def to_array(tensor: Tensor | None) -> Array:
    """An array over the tensor's memory.

    It holds the memory but not the tensor, so a tape and the graph that owns it form no cycle.
    """
    if tensor is None:
        return None
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    if tensor.is_cuda:
        return _to_cupy(tensor, tensor.get_device())
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(_BFLOAT16)
    return tensor.detach().numpy()


def to_tensor(array: Array, device: torch.device) -> Any:
    """A tensor over the memory of an array that `call_on` made on `device`, or `None` for `None`."""
    if array is None:
        return None
    if device.type != "cpu":
        return _from_cupy(array, device)
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def tf32_allowed() -> bool:
    """The switch that `torch.nn.LSTM` follows."""
    # From PyTorch 2.9 on, reading allow_tf32 raises once convolutions and RNNs are set apart.
    if hasattr(torch._C, "_get_fp32_precision_getter"):
        return torch._C._get_fp32_precision_getter("cuda", "rnn") == "tf32"
    return torch.backends.cudnn.allow_tf32


def _allocate(device: torch.device, refusals: list[str], size: int) -> Any:
    try:
        storage = torch.UntypedStorage(size, device=device)
    except torch.OutOfMemoryError as error:
        refusals.append(str(error))
        raise MemoryError(refusals[-1]) from None  # what a back end catches, if it can do with less
    return _pointer_into(storage, 0, device.index)


def _pointer_into(storage: torch.UntypedStorage, offset: int, index: int) -> Any:
    cuda = _arrays.cupy().cuda
    memory = cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), storage, index)
    return cuda.MemoryPointer(memory, offset)


def _to_cupy(tensor: Tensor, index: int) -> Array:
    size = tensor.element_size()
    offset = int(tensor.storage_offset()) * size if tensor.numel() else 0
    pointer = _pointer_into(tensor.untyped_storage(), offset, index)
    strides = None if tensor.is_contiguous() else tuple(stride * size for stride in tensor.stride())
    return _arrays.cupy().ndarray(tuple(tensor.shape), _ARRAY_DTYPES[tensor.dtype], pointer, strides)


def _from_cupy(array: Array, device: torch.device) -> Tensor:
    dtype, size, memory = _TENSOR_DTYPES[array.dtype], array.itemsize, array.data.mem
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device=device)
    storage = getattr(memory, "_owner", None)
    if not isinstance(storage, torch.UntypedStorage):
        return torch.from_dlpack(array)
    # Unlike DLPack, this gives a tensor that the allocator knows, so `record_stream` protects it.
    offset, strides = (array.data.ptr - memory.ptr) // size, [stride // size for stride in array.strides]
    return torch.empty(0, dtype=dtype, device=device).set_(storage, offset, array.shape, strides)
