"""True float32 GEMMs on the tensor cores, where that beats cuBLAS's on the plain ones."""

import functools
from typing import TYPE_CHECKING

from cuprnn.backends.fused.plan import ceil_div
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.cublas import Gemm, Problem, Signature
from cuprnn.backends.fused.runtime.script import SCALE_64, Script
from cuprnn.backends.fused.runtime.structs import struct

if TYPE_CHECKING:
    from cuprnn.backends.fused.runtime.gpu import Gpu

_FILE = "float32_gemm.cu"
_THREADS, _TILE, _DEPTH = 256, 128, 32
_SHARED_BYTES = 3 * 2 * _TILE * _DEPTH * 4
# Elsewhere TF32 is hardly quicker than plain float32, and this takes two MMAs for each product.
_ARCHITECTURES = (80, 90)
# Costs, counted in the time that a block takes for one stage.
_JOB_COST, _LAUNCH_COST, _PARTIAL_TILE_COST, _CUBLAS_STAGE_COST = 1, 3, 0.04, 2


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
        parts = best_split(*problem.bucket, count, gpu.limits.sms, problem.workspace_bytes)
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
        blocks = min(gpu.limits.sms, parts * _tiles(rows, columns, count))
        gpu.kernel(self._source, "multiply", _THREADS, _SHARED_BYTES).record(script, blocks, arguments)
        if parts > 1:
            blocks = ceil_div(count * rows * columns, 4 * _THREADS)
            gpu.kernel(self._source, "add_parts", _THREADS).record(script, blocks, arguments)


@functools.lru_cache(maxsize=1024)
def best_split(m: int, n: int, k: int, count: int, sms: int, workspace_bytes: int) -> int:
    """The quickest split-K, or 0 if cuBLAS should be quicker."""
    tiles, stages = _tiles(m, n, count), ceil_div(k, _DEPTH)

    def cost(parts: int) -> float:
        adding = _LAUNCH_COST + _PARTIAL_TILE_COST * parts * tiles if parts > 1 else 0
        return ceil_div(parts * tiles, sms) * (ceil_div(stages, parts) + _JOB_COST) + adding

    most = min(stages, workspace_bytes // (4 * count * m * n), 4 * sms // tiles)
    best = min(range(1, max(1, most) + 1), key=cost)
    cublas = 1 + _CUBLAS_STAGE_COST * count * m * n * k / (_TILE * _TILE * _DEPTH * sms)
    return best if cost(best) < cublas else 0


def _tiles(m: int, n: int, count: int) -> int:
    return count * ceil_div(m, _TILE) * ceil_div(n, _TILE)
