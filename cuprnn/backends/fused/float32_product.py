"""True float32 matrix products on the tensor cores, where that beats cuBLAS's on the plain ones."""

import functools
import struct
from typing import NamedTuple

from cuprnn.backends.fused.cublas import Product
from cuprnn.backends.fused.gpu import Gpu
from cuprnn.backends.fused.script import NOWHERE, Kernel, Script
from cuprnn.backends.fused.variant import ceil_div

_THREADS, _TILE, _DEPTH = 256, 128, 32
_SHARED_BYTES = 3 * 2 * _TILE * _DEPTH * 4
_FIXED = struct.Struct("13qf4x")  # `Arguments` in float32_product.cu, up to the addresses
# Elsewhere TF32 is hardly quicker than plain float32, and this takes two mma for each product.
_ARCHITECTURES = (80, 90)
# Costs, counted in the time that a block takes for one stage.
_JOB_COST, _LAUNCH_COST, _PARTIAL_TILE_COST, _CUBLAS_STAGE_COST = 1, 3, 0.04, 2
_MOST_PARTIAL_TILES = 512


class Cut(NamedTuple):
    """How k is divided."""

    parts: int
    depth: int


def try_add(script: Script, gpu: Gpu, product: Product) -> bool:
    """Add the product of aligned matrices, unless cuBLAS would do better. Returns whether it was added."""
    (m, n, k), count, processors = product.shape, product.matrices, gpu.limits.processors
    cut = best_cut(m, n, k, count, processors) if gpu.limits.architecture in _ARCHITECTURES else None
    matrices = product.a, product.b, product.c
    if cut is None or any((matrix.place.offset // 4 | matrix.stride) % 4 for matrix in matrices):
        return False
    multiply, add_parts = _kernels(gpu, not product.a.transposed, product.b.transposed)
    launches, partials = [(multiply, min(processors, cut.parts * _tiles(m, n, count)))], NOWHERE
    if cut.parts > 1:
        launches.append((add_parts, ceil_div(count * m * n, 4 * _THREADS)))
        partials = script.scratch.take(4 * count * cut.parts * m * n)
    strides = (distance for matrix in matrices for distance in (matrix.pitch, matrix.stride))
    fixed = _FIXED.pack(*strides, m, n, k, count, *cut, product.accumulate, product.scale)
    script.launch(launches, fixed, [*(matrix.place for matrix in matrices), partials])
    return True


@functools.lru_cache(maxsize=256)
def best_cut(m: int, n: int, k: int, count: int, processors: int) -> Cut | None:
    """The quickest cut, or `None` if the product is too small or thin to gain."""
    tiles, stages = _tiles(m, n, count), ceil_div(k, _DEPTH)

    def cost(cut: Cut) -> float:
        adding = _LAUNCH_COST + _PARTIAL_TILE_COST * cut.parts * tiles if cut.parts > 1 else 0
        return ceil_div(cut.parts * tiles, processors) * (cut.depth // _DEPTH + _JOB_COST) + adding

    depths = {ceil_div(stages, parts) for parts in range(1, max(1, _MOST_PARTIAL_TILES // tiles) + 1)}
    best = min((Cut(ceil_div(stages, depth), depth * _DEPTH) for depth in sorted(depths)), key=cost)
    cublas = 1 + _CUBLAS_STAGE_COST * count * m * n * k / (_TILE * _TILE * _DEPTH * processors)
    return best if cost(best) < cublas else None


def _tiles(m: int, n: int, count: int) -> int:
    return count * ceil_div(m, _TILE) * ceil_div(n, _TILE)


@functools.cache
def _kernels(gpu: Gpu, a_along_k: bool, b_along_k: bool) -> tuple[Kernel, ...]:
    kernel = functools.partial(
        gpu.kernel, "float32_product.cu", {"a_along_k": a_along_k, "b_along_k": b_along_k}
    )
    return kernel("multiply", _THREADS, _SHARED_BYTES), kernel("add_parts", _THREADS)
