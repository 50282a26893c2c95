"""A model of how long a tiling takes."""

from cuprnn.backends.fused.tiling import Tiling


def visit_time(tiling: Tiling, blocks: int) -> float:
    """µs for one step of one tile, with `blocks` blocks at work on the GPU."""
    t, variant = tiling, tiling.variant
    warps, n_tiles = t.threads // 32, t.rows // 8
    fragments = 2 * t.m_tiles * warps
    mma = fragments * t.chunks * n_tiles * 1.6
    if variant.precision == "float32":
        mma = 2 * mma + fragments * t.chunks * 2.5
    shared = 4 * fragments * t.shared_chunks + (t.route != "l2") * 4 * warps * t.chunks * n_tiles
    product = max(mma, shared) + 0.3 * min(mma, shared) + fragments * t.streamed_chunks * 24
    sums = t.warps_k * t.rows * t.split * t.own_sums / 16 * (t.split == 1 or t.warps_k > 1)
    cell = 250 + t.width * 20 * (variant.cell.gates + 1) * max(1, t.rows * t.row_lanes / 200)
    exchange = 0.0
    if t.route == "cluster":
        exchange = 350 + t.slice_bytes / 20
    if t.route == "l2":
        exchange = (300 if t.interleaved else 750) + t.slice_bytes * t.warps_m / 60
        exchange += 100 * (-(-t.chunks // t.window) - 1)
    if t.split > 1:
        exchange += 350 + t.split * t.rows * t.own_sums * 4 / 14
    return (variant.cell.products * (product + sums + exchange) + cell + warps * 4) / 1750
