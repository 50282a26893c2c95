"""True float32 GEMMs on the tensor cores, where that beats cuBLAS's on the plain ones."""

from typing import TYPE_CHECKING

from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.plan import FLOAT32_DEPTH, FLOAT32_TILE, ceil_div
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.cublas import Gemm, Problem, Signature
from cuprnn.backends.fused.runtime.script import SCALE_64, Script
from cuprnn.backends.fused.runtime.structs import struct

if TYPE_CHECKING:
    from cuprnn.backends.fused.runtime.gpu import Gpu

_FILE = "float32_gemm.cu"
_THREADS = 256
_SHARED_BYTES = 3 * 2 * FLOAT32_TILE * FLOAT32_DEPTH * 4
# Elsewhere TF32 is hardly quicker than plain float32, and this takes two MMAs for each product.
_ARCHITECTURES = (80, 90)


def source_for(signature: Signature, architecture: int) -> Source | None:
    """`None` if it never serves such GEMMs."""
    if (
        signature.precision != "float32"
        or architecture not in _ARCHITECTURES
        or any(p % 4 for p in signature.pitches)
    ):
        return None
    return Source.of(_FILE, {"a_along_k": not signature.a_transposed, "b_along_k": signature.b_transposed})


class Float32Gemm:
    """Used as `cublas.Gemm`, to which it leaves what is small, thin or not aligned."""

    def __init__(self, gpu: "Gpu", source: Source, signature: Signature, library: Gemm) -> None:
        self._gpu, self._source, self._signature, self._library = gpu, source, signature, library

    def record(self, script: Script, problem: Problem) -> None:
        (m, n, k), (rows, columns, _), signature = problem.shape, problem.bucket, self._signature
        gpu, count = self._gpu, problem.matrices
        parts = planning.best_split(*problem.bucket, count, gpu.limits.sms, problem.workspace_bytes)
        widths = m if signature.a_transposed else k, k if signature.b_transposed else n, n
        if (
            not parts
            or script.alignment(*problem.starts, *problem.strides, *(4 * each for each in widths)) < 16
        ):
            self._library.record(script, problem)
            return
        of_a, of_b, of_c = (
            (pitch, stride // 4) for pitch, stride in zip(signature.pitches, problem.strides, strict=True)
        )
        arguments = script.struct(
            struct(_FILE), of_a=of_a, of_b=of_b, of_c=of_c, m=m, n=n, k=k, count=count, parts=parts,
            accumulate=problem.accumulate, scale=SCALE_64 if problem.is_scaled else 1.0,
            partials=problem.workspace, **dict(zip("abc", problem.starts, strict=True)),
        )  # fmt: skip
        tiles = count * ceil_div(rows, FLOAT32_TILE) * ceil_div(columns, FLOAT32_TILE)
        blocks = min(gpu.limits.sms, parts * tiles)
        gpu.kernel(self._source, "multiply", _THREADS, _SHARED_BYTES).record(script, blocks, arguments)
        if parts > 1:
            blocks = ceil_div(count * rows * columns, 4 * _THREADS)
            gpu.kernel(self._source, "add_parts", _THREADS).record(script, blocks, arguments)
