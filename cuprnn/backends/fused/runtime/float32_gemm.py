"""True float32 GEMMs on the tensor cores, where that beats cuBLAS's on the plain ones."""

import functools
from typing import TYPE_CHECKING

from cuprnn.backends.fused.plan import ceil_div
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.cublas import Extent, Signature
from cuprnn.backends.fused.runtime.structs import struct

if TYPE_CHECKING:
    from cuprnn.backends.fused.runtime.gpu import Gemm, Gpu

_FILE = "float32_gemm.cu"
_THREADS, _TILE, _DEPTH = 256, 128, 32
_SHARED_BYTES = 3 * 2 * _TILE * _DEPTH * 4
# Elsewhere TF32 is hardly quicker than plain float32, and this takes two MMAs for each product.
_ARCHITECTURES = (80, 90)
# Costs, counted in the time that a block takes for one stage.
_JOB_COST, _LAUNCH_COST, _PARTIAL_TILE_COST, _CUBLAS_STAGE_COST = 1, 3, 0.04, 2


def source_for(signature: Signature, architecture: int) -> Source | None:
    """`None` if it never serves such GEMMs."""
    if signature.precision != "float32" or architecture not in _ARCHITECTURES or any(p % 4 for p in signature.pitches):
        return None
    return Source.of(_FILE, {"a_along_k": not signature.a_transposed, "b_along_k": signature.b_transposed})


class Float32Gemm:
    """Called as `cublas.Gemm`, to which it leaves what is small, thin or not aligned."""

    def __init__(self, gpu: "Gpu", source: Source, signature: Signature, library: "Gemm") -> None:
        self._gpu, self._source, self._signature, self._library = gpu, source, signature, library

    def __call__(
        self, extent: Extent, a: int, b: int, c: int, scale: float, accumulate: bool, workspace: int, stream: int
    ) -> None:
        (m, n, k), bucket, count, strides, workspace_bytes = extent
        gpu, sms = self._gpu, self._gpu.limits.sms
        parts = best_split(*bucket, count, sms, workspace_bytes)
        widths = (m if self._signature.a_transposed else k) | n | self._signature.b_transposed * k
        if not parts or (a | b | c | strides[0] | strides[1] | strides[2] | 4 * widths) % 16:
            self._library(extent, a, b, c, scale, accumulate, workspace, stream)
            return
        depth = ceil_div(ceil_div(k, _DEPTH), parts) * _DEPTH
        parts = ceil_div(k, depth)
        distances = [(pitch, stride // 4) for pitch, stride in zip(self._signature.pitches, strides, strict=True)]
        arguments = struct(_FILE)(*distances, m, n, k, count, parts, depth, accumulate, scale, a, b, c, workspace)
        multiply = gpu.kernel(self._source, "multiply", _THREADS, _SHARED_BYTES)
        multiply(min(sms, parts * _tiles(m, n, count)), arguments, stream)
        if parts > 1:
            gpu.kernel(self._source, "add_parts", _THREADS)(ceil_div(count * m * n, 4 * _THREADS), arguments, stream)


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
