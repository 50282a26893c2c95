"""GEMMs through cuBLASLt, whose one handle serves every thread and stream.

CuPy's `matmul` has no per-call TF32 switch, cannot write float32 from half factors, and refuses to run under
graph capture. Plain cuBLAS searches anew at every new row count, which takes longer than a small layer.
"""

import ctypes
import functools
import math
import operator
import os
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, TypeVar

from cuprnn._errors import Error, Unavailable
from cuprnn.backends.affine import Number
from cuprnn.backends.commands import Recorder, address_of
from cuprnn.backends.fused.runtime.launches import SCALE_32, SCALE_64, STREAM, GemmForm, GemmLaunch

_TYPES = {"float32": 0, "tf32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # cudaDataType
_COMPUTE_32F, _COMPUTE_32F_PEDANTIC, _COMPUTE_64F, _COMPUTE_TF32 = 68, 69, 70, 77
_TRANSPOSE_A, _TRANSPOSE_B = 3, 4  # of a matmul
_ROWS, _COLUMNS, _BATCH_COUNT, _BATCH_STRIDE = 2, 3, 5, 6  # of a layout
_MOST_WORKSPACE, _REDUCTION_SCHEMES, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)  # of a preference
_REDUCE_IN_COMPUTE_TYPE, _REDUCE_ANYHOW = 2, 7
_ALLOCATION_FAILED, _INVALID_VALUE, _NOT_SUPPORTED = 3, 7, 15
_Opaque = c_uint64 * 128  # room for any descriptor

Size = TypeVar("Size", bound=Number)


class Gemm:
    """On the current GPU."""

    def __init__(self, handle: c_void_p, form: GemmForm) -> None:
        self._handle, self._form, precision = handle, form, form.precision
        compute = {"tf32": _COMPUTE_TF32, "float64": _COMPUTE_64F}.get(precision, _COMPUTE_32F)
        if precision == "float32" and os.environ.get("NVIDIA_TF32_OVERRIDE") == "1":
            compute = _COMPUTE_32F_PEDANTIC  # or that variable would turn it into TF32
        self._number: Any
        self._number, self._scale = (c_double, SCALE_64) if precision == "float64" else (c_float, SCALE_32)
        self._operation = _made("MatmulDesc", c_int(compute), c_int(precision == "float64"))
        # cuBLAS is column-major, so it computes cᵀ = bᵀ·aᵀ.
        _set("MatmulDesc", self._operation, _TRANSPOSE_A, c_int(form.b_transposed))
        _set("MatmulDesc", self._operation, _TRANSPOSE_B, c_int(form.a_transposed))
        self._algorithm = functools.cache(self._best_algorithm)

    def record(self, recorder: Recorder, launch: GemmLaunch) -> None:
        form, count, library = self._form, launch.matrices, _library()
        alignment = math.gcd(launch.alignment, *map(operator.mul, form.pitches, form.itemsizes))
        strided = tuple(map(bool, launch.strides))
        algorithm = self._algorithm(launch.bucket, count, strided, launch.workspace_bytes, alignment)
        of_a, of_b, of_c = layouts = list(map(recorder.keep, self._layouts(launch.bucket, count, strided)))
        setter = address_of(library.cublasLtMatrixLayoutSetAttribute)
        matrices = zip(layouts, self._stored(launch.shape), launch.strides, form.itemsizes, strict=True)
        for layout, (rows, columns), stride, itemsize in matrices:
            attributes = {_ROWS: columns, _COLUMNS: rows} | (
                {_BATCH_STRIDE: stride // itemsize} if count > 1 else {}
            )
            for attribute, value in attributes.items():
                if isinstance(value, int):
                    _set("MatrixLayout", c_void_p(layout), attribute, c_int64(value))
                else:
                    recorder.call(
                        setter,
                        layout,
                        attribute,
                        recorder.array(value),
                        8,
                        fail=lambda status, _: _check(status),
                    )
        alpha = recorder.array(self._scale) if launch.is_scaled else recorder.keep(self._number(1))
        (a, b, c), beta = launch.starts, recorder.keep(self._number(launch.accumulate))
        head = (
            self._handle.value or 0,
            recorder.keep(self._operation),
            alpha,
            b,
            of_b,
            a,
            of_a,
            beta,
            c,
            of_c,
            c,
            of_c,
        )
        tail = recorder.keep(algorithm), launch.workspace, launch.workspace_bytes, STREAM

        def fail(status: int, arguments: list[int]) -> None:
            """Where the bucket's kernel cannot take this shape, cuBLASLt chooses for itself."""
            arguments[len(head)], is_refusal = 0, status in (_INVALID_VALUE, _NOT_SUPPORTED)
            _check(library.cublasLtMatmul(*map(c_void_p, arguments)) if is_refusal else status)

        recorder.call(address_of(library.cublasLtMatmul), *head, *tail, fail=fail)

    def _best_algorithm(
        self,
        shape: tuple[int, ...],
        count: int,
        strided: tuple[bool, ...],
        workspace_bytes: int,
        alignment: int,
    ) -> Any:
        of_a, of_b, of_c = self._layouts(shape, count, strided)
        # Split-K may add its parts up in c itself, unless that would round them to a half type.
        schemes = _REDUCE_IN_COMPUTE_TYPE if self._form.itemsizes[2] == 2 else _REDUCE_ANYHOW
        preference, result, found = _made("MatmulPreference"), _Opaque(), c_int()
        _set("MatmulPreference", preference, _MOST_WORKSPACE, c_uint64(workspace_bytes))
        _set("MatmulPreference", preference, _REDUCTION_SCHEMES, c_uint32(schemes))
        for attribute in _ALIGNMENTS:
            _set("MatmulPreference", preference, attribute, c_uint32(alignment))
        search = _library().cublasLtMatmulAlgoGetHeuristic
        _check(
            search(self._handle, self._operation, of_b, of_a, of_c, of_c, preference, 1, result, byref(found))
        )
        if not found.value:
            _check(_NOT_SUPPORTED)
        return result  # it starts with the algorithm

    def _stored(self, shape: tuple[Size, ...]) -> list[tuple[Size, Size]]:
        """The rows and columns of a, b and c as they lie in memory."""
        m, n, k = shape
        return [
            (k, m) if self._form.a_transposed else (m, k),
            (n, k) if self._form.b_transposed else (k, n),
            (m, n),
        ]

    def _layouts(self, shape: tuple[int, ...], count: int, strided: tuple[bool, ...]) -> list[Any]:
        form, layouts = self._form, []
        kinds = [_TYPES[form.precision]] * 3
        if form.wide_result and form.itemsizes[0] == 2:
            kinds[2] = _TYPES["float32"]
        for (rows, columns), kind, pitch, has_stride in zip(
            self._stored(shape), kinds, form.pitches, strided, strict=True
        ):
            layouts.append(
                _made("MatrixLayout", c_int(kind), c_uint64(columns), c_uint64(rows), c_int64(pitch))
            )
            if count > 1:
                _set("MatrixLayout", layouts[-1], _BATCH_COUNT, c_int(count))
                _set("MatrixLayout", layouts[-1], _BATCH_STRIDE, c_int64(has_stride * rows * pitch))
        return layouts


def new_handle() -> c_void_p:
    """It is never destroyed, since that would wait for the whole device."""
    handle = c_void_p()
    _check(_library().cublasLtCreate(byref(handle)))
    return handle


def _made(kind: str, *arguments: Any) -> Any:
    """A descriptor in memory of our own, which needs no destructor."""
    descriptor = _Opaque()
    _check(
        getattr(_library(), f"cublasLt{kind}Init_internal")(
            descriptor, c_size_t(ctypes.sizeof(_Opaque)), *arguments
        )
    )
    return descriptor


def _set(kind: str, descriptor: Any, attribute: int, value: Any) -> None:
    setter = getattr(_library(), f"cublasLt{kind}SetAttribute")
    _check(setter(descriptor, attribute, byref(value), c_size_t(ctypes.sizeof(value))))


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        library = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (DynamicLibNotFoundError, OSError) as error:
        raise Unavailable(f"cuBLASLt did not load: {error}") from error
    library.cublasLtGetStatusName.restype = ctypes.c_char_p
    return library


def _check(status: int) -> None:
    if status:
        kind = {_ALLOCATION_FAILED: MemoryError, _NOT_SUPPORTED: Unavailable}.get(status, Error)
        raise kind(f"cuBLASLt reports {_library().cublasLtGetStatusName(status).decode()}")
