"""Matrix products through cuBLAS, with a handle of our own.

CuPy's `matmul` has no per-call TF32 switch, cannot write float32 from half factors, and refuses to
run under graph capture.
"""

import ctypes
import functools
import os
import weakref
from ctypes import byref, c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import NamedTuple

from cuprnn._errors import Error

_TYPES = {"float32": 0, "tf32": 0, "float16": 2, "bfloat16": 14}  # cudaDataType
_COMPUTE_32F, _COMPUTE_32F_PEDANTIC, _COMPUTE_TF32 = 68, 69, 77
_NO_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1
_ALLOCATION_FAILED = 3


class Strided(NamedTuple):
    """Row-major matrices in GPU memory. Distances count elements."""

    address: int
    pitch: int  # from row to row
    stride: int = 0  # from matrix to matrix
    transposed: bool = False


class Product(NamedTuple):
    """c (m, n) = or += scale · a (m, k) · b (k, n), for that many `matrices`."""

    precision: str
    shape: tuple[int, int, int]  # m, n, k
    a: Strided
    b: Strided
    c: Strided
    matrices: int = 1
    scale: float = 1.0
    accumulate: bool = False
    to_float32: bool = False


class Blas:
    """A handle for one thread on the current GPU."""

    def __init__(self) -> None:
        self._library, self._handle, self.stream = _library(), c_void_p(), 0
        _check(self._library.cublasCreate_v2(byref(self._handle)))
        weakref.finalize(self, self._library.cublasDestroy_v2, self._handle).atexit = False
        _check(self._library.cublasSetMathMode(self._handle, _NO_REDUCED_PRECISION_REDUCTION))
        # That variable would turn plain float32 into TF32.
        exact = _COMPUTE_32F_PEDANTIC if os.environ.get("NVIDIA_TF32_OVERRIDE") == "1" else _COMPUTE_32F
        self._compute = dict.fromkeys(_TYPES, _COMPUTE_32F) | {"float32": exact, "tf32": _COMPUTE_TF32}

    def work_in(self, stream: int, workspace: int, nbytes: int) -> None:
        """Where the next products run. The workspace is the call's own, so streams share nothing."""
        if stream != self.stream:
            _check(self._library.cublasSetStream_v2(self._handle, stream))
            self.stream = stream
        _check(self._library.cublasSetWorkspace_v2(self._handle, workspace, nbytes))

    def multiply(self, product: Product) -> None:
        precision, (m, n, k), a, b, c, count, scale, accumulate, to_float32 = product
        kind = _TYPES[precision]
        alpha, beta, c_kind = _scalar(scale), _scalar(accumulate), 0 if to_float32 else kind
        # cuBLAS is column-major, so it computes cᵀ = bᵀ·aᵀ.
        if count == 1:
            status = self._library.cublasGemmEx(
                self._handle, b.transposed, a.transposed, n, m, k,
                alpha, b.address, kind, b.pitch, a.address, kind, a.pitch,
                beta, c.address, c_kind, c.pitch, self._compute[precision], _DEFAULT_ALGORITHM,
            )  # fmt: skip
        else:
            status = self._library.cublasGemmStridedBatchedEx(
                self._handle, b.transposed, a.transposed, n, m, k,
                alpha, b.address, kind, b.pitch, b.stride, a.address, kind, a.pitch, a.stride,
                beta, c.address, c_kind, c.pitch, c.stride, count, self._compute[precision], _DEFAULT_ALGORITHM,
            )  # fmt: skip
        _check(status)


@functools.lru_cache(maxsize=16)
def _scalar(value: float) -> bytes:
    return bytes(c_float(value))


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    head, matrix = [c_void_p, *[c_int] * 5, c_void_p], [c_void_p, c_int, c_int]
    strided = [*matrix, c_longlong]
    library.cublasSetStream_v2.argtypes = [c_void_p, c_void_p]
    library.cublasSetWorkspace_v2.argtypes = [c_void_p, c_void_p, c_size_t]
    library.cublasGemmEx.argtypes = [*head, *matrix, *matrix, c_void_p, *matrix, c_int, c_int]
    library.cublasGemmStridedBatchedEx.argtypes = [*head, *strided, *strided, c_void_p, *strided, *[c_int] * 3]
    library.cublasGetStatusName.restype = ctypes.c_char_p
    return library


def _check(status: int) -> None:
    if status:
        kind = MemoryError if status == _ALLOCATION_FAILED else Error
        raise kind(f"cuBLAS reports {_library().cublasGetStatusName(status).decode()}")
