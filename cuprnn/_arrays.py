"""Devices, dtypes and the few array operations that differ between NumPy and CuPy."""

import contextlib
import functools
import os
import re
import sys
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np

from cuprnn._errors import OutOfMemory, Unsupported, format_bytes

Array: TypeAlias = Any
"""A NumPy or a CuPy array. CuPy is optional and ships no types."""

DType: TypeAlias = np.dtype[Any]

FLOAT32 = np.dtype("float32")
DTYPE_NAMES = ("float16", "bfloat16", "float32", "float64")
_DLPACK_GPU_KINDS = (2, 13)  # device and managed memory
_HOST_TYPES = (np.ndarray, np.generic)
_STAY = contextlib.nullcontext()


def as_dtype(dtype: Any) -> DType:
    """One of the four float types, from a name or a type."""
    if dtype is FLOAT32:  # a dtype's name takes microseconds
        return FLOAT32
    if isinstance(dtype, str) and dtype == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    try:
        found = None if dtype is None else np.dtype(dtype)
    except TypeError:
        found = None
    if found is None or found.name not in DTYPE_NAMES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPE_NAMES)}; got {dtype!r}")
    return found.newbyteorder("=") if not found.isnative else found


def accumulator(dtype: DType) -> DType:
    """The type that sums and the LSTM's c are kept in: float32 for the half types."""
    return FLOAT32 if dtype.itemsize == 2 else dtype


@functools.cache
def cupy() -> Any:
    """The CuPy module, imported on first use."""
    try:
        import cupy
    except ImportError as error:
        raise Unsupported(
            'the GPU needs CuPy, which did not import. Run `pip install ".[cuda12]"` in the cuprnn '
            "checkout (cuda13 for CUDA 13), then `cuprnn check`"
        ) from error
    return cupy


def as_device(device: Any) -> str:
    """`"cpu"` or `"cuda:N"`, checked to exist. Plain `"cuda"` is the current GPU."""
    if device == "cpu":
        return "cpu"
    if not isinstance(device, str) or not re.fullmatch(r"cuda(:\d+)?", device):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N'; got {device!r}")
    runtime = cupy().cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except RuntimeError as error:
        raise Unsupported(f"no usable GPU ({error}). `cuprnn check` finds the cause") from error
    index = runtime.getDevice() if device == "cuda" else int(device[5:])
    if index >= count:
        raise ValueError(f"device is {device!r}, but the GPUs are cuda:0 to cuda:{count - 1}")
    return f"cuda:{index}"


def device_of(array: Array) -> str:
    """`"cpu"` or `"cuda:N"`."""
    return "cpu" if isinstance(array, _HOST_TYPES) else f"cuda:{array.data.device_id}"


def is_like(value: Any, array: Array, dtype: DType) -> bool:
    """Whether `value` is of `dtype`, and of the same class and on the same device as `array`."""
    if type(value) is not type(array) or value.dtype != dtype:
        return False
    return type(array) is np.ndarray or value.data.device_id == array.data.device_id


def namespace(array: Array) -> Any:
    """The module, NumPy or CuPy, that an array belongs to."""
    return np if isinstance(array, _HOST_TYPES) else cupy()


def namespace_on(device: str) -> Any:
    """The module of the arrays on `device`."""
    return np if device == "cpu" else cupy()


def on_device(device: str) -> AbstractContextManager[Any]:
    """A context in which `device` is current."""
    if device == "cpu":
        return _STAY
    cuda, index = cupy().cuda, int(device[5:])
    return _STAY if cuda.runtime.getDevice() == index else cuda.Device(index)


def as_array(value: Any, name: str) -> Array:
    """`value` as a NumPy or CuPy array, without a copy. `name` is the argument, for the error."""
    if isinstance(value, np.ndarray):
        return value if type(value) is np.ndarray else _plain(value, name)
    loaded = sys.modules.get("cupy")
    if loaded is not None and isinstance(value, loaded.ndarray):
        return value
    if hasattr(value, "__dlpack_device__"):
        on_gpu = value.__dlpack_device__()[0] in _DLPACK_GPU_KINDS
        try:
            return cupy().from_dlpack(value) if on_gpu else np.from_dlpack(value)
        except (BufferError, RuntimeError) as error:
            raise TypeError(f"{name} could not be taken through DLPack: {error}") from error
    raise TypeError(
        f"{name} must be a NumPy or CuPy array; got {type(value).__name__}. "
        "Use numpy.asarray, or cuprnn.pad_sequence for a list of sequences"
    )


def _plain(value: np.ndarray, name: str) -> np.ndarray:
    if has_masked_entries(value):
        raise ValueError(
            f"{name} is a numpy.ma array with masked entries. Fill them, as with .filled(0). To skip steps, "
            "pass mask= to the call: bool, true where a step counts"
        )
    return np.asarray(value)


def has_masked_entries(value: Any) -> bool:
    return "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)


def without_masked_steps(x: Any, mask: Any) -> tuple[Any, Any]:
    """x and the mask, where the masked steps of a `numpy.ma` x have moved into the mask."""
    if not has_masked_entries(x):
        return x, mask
    missing = x.mask.all(axis=-1)
    if (partly := x.mask.any(axis=-1) != missing).any():
        raise ValueError(
            f"only some features of x{np.argwhere(partly)[0].tolist()} are masked in the numpy.ma array. "
            "Fill them, as with x.filled(0), or mask the whole step"
        )
    if mask is None:
        return x.data, ~missing
    mask = as_array(mask, "mask")
    fits = isinstance(mask, np.ndarray) and mask.dtype == bool and mask.shape[-2:] == missing.shape[-2:]
    return x.data, mask & ~missing if fits else mask  # the call says what is wrong with it


def contiguous(array: Array) -> Array:
    return array if array.flags.c_contiguous else namespace(array).ascontiguousarray(array)


def to_host(array: Array) -> np.ndarray:
    """A NumPy array with the same values. Waits for the GPU if the array is on one."""
    return np.asarray(array) if namespace(array) is np else array.get()


def to_device(array: Array, device: str) -> Array:
    """The array itself if it is on `device` already, else a copy there."""
    if device == "cpu":
        return to_host(array)
    with on_device(device):
        return cupy().asarray(array)


def require_memory(nbytes: int, device: str, what: str) -> None:
    """Raise `OutOfMemory` if `nbytes` exceeds all the memory of `device`."""
    total = _total_memory(device)
    if nbytes > total:
        raise OutOfMemory(f"{what} need {format_bytes(nbytes)}, but {device} has {format_bytes(total)}")


@functools.cache
def _total_memory(device: str) -> int:
    if device != "cpu":
        with on_device(device):
            return int(cupy().cuda.runtime.memGetInfo()[1])
    limits = [sys.maxsize]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    # A container that passes its limit is killed without a message.
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as file:
        limits.append(int(file.read()))
    return min(limit for limit in limits if limit > 0)


def exact_sum(array: Array, axis: int | tuple[int, ...]) -> Array:
    """In the `accumulator`'s type, with the axes kept. A float32 sum over a large batch would drift."""
    wide = accumulator(array.dtype)
    return array.astype(wide, copy=False).sum(axis, "float64", keepdims=True).astype(wide, copy=False)


def refined(rounded: Array, exact: Array) -> Array:
    """`rounded` in the type of `exact`, whose value stands in wherever it rounds to the same."""
    wide = rounded.astype(exact.dtype)
    return namespace(wide).where(exact.astype(rounded.dtype).astype(exact.dtype) == wide, exact, wide)


def keep_where(flags: Array, values: Array) -> Array:
    """`values` where `flags` is true, and zeros elsewhere even if they hold NaN."""
    if isinstance(values, np.ndarray):
        return np.where(flags, values, values.dtype.type(0))
    return _keep_kernel()(flags, values)


@functools.cache
def _keep_kernel() -> Any:
    """`cupy.where` would widen bfloat16 to float32."""
    return cupy().ElementwiseKernel(
        "bool keep, T value", "T kept", "kept = keep ? value : T(0.0f);", "cuprnn_keep_where"
    )


def take_rows(source: Array, index: Array, out: Array | None = None) -> Array:
    """`source[index]` for a matrix, with zeros wherever the index is negative. `out` is contiguous."""
    xp = namespace(source)
    taken = xp.empty((len(index), source.shape[1]), source.dtype) if out is None else out
    if not (source.size and index.size):
        taken[...] = xp.zeros((), source.dtype)
        return taken
    if xp is np:
        source.take(index, axis=0, out=taken, mode="clip")
        taken[index < 0] = 0
        return taken
    source = xp.ascontiguousarray(source)
    # Copying in the widest words that divide a row is several times faster than by element.
    row_bytes = source.shape[1] * source.itemsize
    alignment = row_bytes | source.data.ptr | taken.data.ptr | 16
    word = alignment & -alignment
    source_words = xp.ndarray((source.nbytes // word,), _WORDS[word], source.data)
    taken_words = xp.ndarray((taken.nbytes // word,), _WORDS[word], taken.data)
    _take_kernel()(source_words, index, row_bytes // word, taken_words)
    return taken


_WORDS = {dtype.itemsize: dtype for dtype in map(np.dtype, ("complex128", "u8", "u4", "u2", "u1"))}


@functools.cache
def _take_kernel() -> Any:
    return cupy().ElementwiseKernel(
        "raw T source, raw int64 index, int64 width",
        "T word",
        "const long long row = index[i / width];"
        "word = row < 0 ? T(0) : (&source[0])[row * width + i % width];",
        "cuprnn_take_rows",
    )


_UPLOAD_COUNT = 500
_UPLOAD_CHUNK = np.dtype([("values", np.int64, _UPLOAD_COUNT)])


def upload_in_graph(table: np.ndarray) -> Array:
    """Integers as int64 on the current GPU. They travel as kernel arguments, of which a graph has copies."""
    target, chunk = cupy().empty(len(table), np.int64), np.zeros(1, _UPLOAD_CHUNK)
    for start in range(0, len(table), _UPLOAD_COUNT):
        part = table[start : start + _UPLOAD_COUNT]
        chunk["values"][0, : len(part)] = part
        _upload_kernel()((1,), (len(part),), (target[start:], chunk))
    return target


@functools.cache
def _upload_kernel() -> Any:
    source = f"""struct Chunk {{ long long values[{_UPLOAD_COUNT}]; }};
    extern "C" __global__ void cuprnn_upload(long long* target, Chunk chunk) {{
        target[threadIdx.x] = chunk.values[threadIdx.x];
    }}"""
    return cupy().RawKernel(source, "cuprnn_upload")
