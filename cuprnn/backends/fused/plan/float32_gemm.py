"""The split-K of float32_gemm.cu."""

from cuprnn._cache import cached
from cuprnn.backends.fused.plan.arithmetic import ceil_div

FLOAT32_TILE, FLOAT32_DEPTH = 128, 32
# Costs, counted in the time that a block takes for one stage.
_JOB_COST, _LAUNCH_COST, _PARTIAL_TILE_COST, _CUBLAS_STAGE_COST = 1, 3, 0.04, 2


@cached(1024)
def best_split(m: int, n: int, k: int, count: int, sms: int, workspace_bytes: int) -> int:
    """The quickest split-K, or 0 if cuBLAS should be quicker."""
    tiles, stages = _tiles(m, n, count), ceil_div(k, FLOAT32_DEPTH)

    def cost(parts: int) -> float:
        adding = _LAUNCH_COST + _PARTIAL_TILE_COST * parts * tiles if parts > 1 else 0
        return ceil_div(parts * tiles, sms) * (ceil_div(stages, parts) + _JOB_COST) + adding

    most = min(stages, workspace_bytes // (4 * count * m * n), 4 * sms // tiles)
    best = min(range(1, max(1, most) + 1), key=cost)
    cublas = 1 + _CUBLAS_STAGE_COST * count * m * n * k / (FLOAT32_TILE * FLOAT32_TILE * FLOAT32_DEPTH * sms)
    return best if cost(best) < cublas else 0


def _tiles(m: int, n: int, count: int) -> int:
    return count * ceil_div(m, FLOAT32_TILE) * ceil_div(n, FLOAT32_TILE)
