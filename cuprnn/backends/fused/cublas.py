"""Matrix products through cuBLAS, with a handle of our own.

CuPy's `matmul` has no per-call TF32 switch, cannot write float32 from half factors, and refuses to
run under graph capture.
"""

import ctypes
import functools
import os
import weakref
from collections.abc import Callable
from ctypes import byref, c_float, c_longlong, c_size_t, c_void_p
from typing import NamedTuple

from cuprnn._errors import Error
from cuprnn.backends.fused.script import Addresses, Place, Step

_TYPES = {"float32": 0, "tf32": 0, "float16": 2, "bfloat16": 14}  # cudaDataType
_COMPUTE_32F, _COMPUTE_32F_PEDANTIC, _COMPUTE_TF32 = 68, 69, 77
_NO_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1
_ALLOCATION_FAILED = 3


class Strided(NamedTuple):
    """Row-major matrices in GPU memory. Distances count elements."""

    place: Place
    pitch: int  # from row to row
    stride: int = 0  # from matrix to matrix
    transposed: bool = False

    def nth(self, index: int, itemsize: int) -> "Strided":
        return self._replace(place=self.place.plus(index * self.stride * itemsize))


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


class Handle:
    """For one thread on the current GPU."""

    def __init__(self) -> None:
        self._library, self._handle, self._stream, self._workspace = _library(), c_void_p(), 0, (0, 0)
        _check(self._library.cublasCreate_v2(byref(self._handle)))
        weakref.finalize(self, self._library.cublasDestroy_v2, self._handle).atexit = False
        _check(self._library.cublasSetMathMode(self._handle, _NO_REDUCED_PRECISION_REDUCTION))

    def working_in(self, stream: int, workspace: tuple[int, int]) -> c_void_p:
        """The handle, set to a stream and to an address and size. Streams must not share a workspace."""
        if stream != self._stream:
            _check(self._library.cublasSetStream_v2(self._handle, c_void_p(stream)))
            self._stream, self._workspace = stream, (0, 0)  # setting a stream drops the workspace
        if workspace != self._workspace:
            _check(
                self._library.cublasSetWorkspace_v2(
                    self._handle, c_void_p(workspace[0]), c_size_t(workspace[1])
                )
            )
            self._workspace = workspace
        return self._handle


def product_step(own_handle: Callable[[], Handle], product: Product, workspace: Place, nbytes: int) -> Step:
    precision, (m, n, k), a, b, c, matrices, scale, accumulate, to_float32 = product
    kind, batched = _TYPES[precision], matrices > 1
    compute = _COMPUTE_TF32 if precision == "tf32" else _COMPUTE_32F
    if precision == "float32" and os.environ.get("NVIDIA_TF32_OVERRIDE") == "1":
        compute = _COMPUTE_32F_PEDANTIC  # or that variable would turn it into TF32

    def described(matrix: Strided, kind: int) -> tuple[object, ...]:
        return (kind, matrix.pitch, c_longlong(matrix.stride))[: 2 + batched]

    # cuBLAS is column-major, so it computes cᵀ = bᵀ·aᵀ.
    function = _library().cublasGemmStridedBatchedEx if batched else _library().cublasGemmEx
    head = int(b.transposed), int(a.transposed), n, m, k, bytes(c_float(scale))
    after_b, after_a = described(b, kind), (*described(a, kind), bytes(c_float(accumulate)))
    tail = *described(c, 0 if to_float32 else kind), *[matrices] * batched, compute, _DEFAULT_ALGORITHM
    places = a.place, b.place, c.place, workspace

    def step(addresses: Addresses, stream: int) -> None:
        at_a, at_b, at_c, room = addresses.of(places)
        handle = own_handle().working_in(stream, (room, nbytes))
        if status := function(
            handle, *head, c_void_p(at_b), *after_b, c_void_p(at_a), *after_a, c_void_p(at_c), *tail
        ):
            _check(status)

    return step


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    library.cublasGetStatusName.restype = ctypes.c_char_p
    return library


def _check(status: int) -> None:
    if status:
        kind = MemoryError if status == _ALLOCATION_FAILED else Error
        raise kind(f"cuBLAS reports {_library().cublasGetStatusName(status).decode()}")
