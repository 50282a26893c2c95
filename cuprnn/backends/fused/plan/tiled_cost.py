"""How long a step of the tiled loop takes, and whether that beats the persistent loop."""

from typing import NamedTuple

from cuprnn.backends.fused.plan.spread import Plan
from cuprnn.backends.fused.plan.tiled import CACHED_BYTES, Product, Tile, tiles_for
from cuprnn.backends.fused.plan.workload import Limits

# On an H100, from `tools/fit_tiled_model.py`. They are µs for each unit of what they multiply, or shares.
RATES = {
    "mma": 1.15e-05,
    "copy": 0.000796,
    "chunk": 0.0353,
    "l2": 0.00187,
    "cell_start": 1.23,
    "cell": 0.0111,
    "cell_bytes": 0.00221,
    "unhidden_cell": 0.578,
    "unhidden_x": 0.482,
    "dram": 4.26e-07,
    "norm": 3.51,
    "feed_mma": 1.46e-09,
    "reread": 0.845,
    "hidden_bytes": 11500000.0,
    "eviction": 5.91e-07,
    "persistent_start": 0.319,
    "persistent": 1.26,
    "interleaved": 1.07,
    "persistent_forward": 1.08e-07,
    "persistent_backward": 8.18e-08,
}
# As a ragged batch thins out, the persistent loop gets faster and this one hardly does.
_LEAST_GAIN, _LEAST_RAGGED_GAIN = 1.08, 1.35


class TiledPlan(NamedTuple):
    """`step_time` is as a `Plan`'s, so the input GEMM that it saves is taken off."""

    product: Product
    tile: Tile
    step_time: float


def best_tiled_plan(
    products: tuple[Product, ...], sequences: int, directions: int, dense: bool, limits: Limits, rival: Plan
) -> TiledPlan | None:
    """`None` unless it should beat the persistent loop's plan. `products` are the ways to compute a step."""
    rows, plans = sequences * directions, []
    for product in products:
        for tile in tiles_for(product, limits):
            time = step_time(product, tile, sequences, directions, limits) - feed_time(product, rows)
            plans.append(TiledPlan(product, tile, time))
    best, feed = min(plans, key=lambda plan: plan.step_time, default=None), feed_time(products[-1], rows)
    to_beat = (persistent_time(products[0], rival, rows) + feed) / (
        _LEAST_GAIN if dense else _LEAST_RAGGED_GAIN
    )
    return best if best and best.step_time + feed < to_beat else None


def step_time(product: Product, tile: Tile, sequences: int, directions: int, limits: Limits) -> float:
    """About the longest of three: an SM's work, the chain from one step to the next, and DRAM's."""
    workload, columns = product.workload, tile.units * product.blocks
    rounds = (
        directions * tile.bands(sequences) * tile.column_tiles(product) / limits.resident_blocks(tile.cluster)
    )
    chunk = max(
        RATES["mma"] * tile.rows * columns,
        RATES["chunk"] + RATES["copy"] * (tile.rows + columns),
        RATES["l2"] * min(1, rounds) * (tile.rows / tile.across + columns / tile.down),
    )
    unit_bytes = tile.team_groups * product.moved * workload.itemsize
    cell = RATES["cell_start"] + tile.stack * tile.units * (
        RATES["cell"] * workload.gates + RATES["cell_bytes"] * unit_bytes
    )
    gemm, of_x = product.chunks * chunk, (product.chunks - product.operand_chunks) * chunk
    busy = rounds * max(gemm + RATES["unhidden_cell"] * cell, (gemm + cell) / tile.teams)
    chain = gemm - (1 - RATES["unhidden_x"]) * of_x + cell
    reads = 1 + RATES["reread"] * (tile.bands(sequences) > tile.down)
    uncached = reads * max(0, directions * tile.matrix_bytes(product) - CACHED_BYTES)
    dram = RATES["dram"] * (_moved_bytes(product, sequences * directions) + uncached)
    return float(sum(bound ** RATES["norm"] for bound in (busy, chain, dram)) ** (1 / RATES["norm"]))


def feed_time(product: Product, rows: int) -> float:
    """What its input GEMM would take outside the loop."""
    workload = product.workload
    written = rows * workload.staged_blocks * workload.pitch * workload.itemsize
    return written * max(RATES["feed_mma"] * product.inputs, RATES["dram"]) if product.inputs else 0


def persistent_time(product: Product, plan: Plan, rows: int) -> float:
    """A plan's own estimate is fitted to layers whose tape and matrix L2 can hide."""
    tiling = plan.tiling
    streamed = plan.side_by_side * tiling.group_blocks * tiling.streamed_chunks * tiling.chunk_bytes
    moved = _moved_bytes(product, rows)
    evicting = tiling.interleaved * max(0, moved - RATES["hidden_bytes"])  # the parked states then leave L2
    in_loop = (
        RATES["interleaved" if tiling.interleaved else "persistent"] * plan.step_time
        + RATES["persistent_start"]
        + RATES["persistent_backward" if product.workload.backward else "persistent_forward"] * moved
        + RATES["eviction"] * evicting
    )
    return max(in_loop, RATES["dram"] * plan.visits * (streamed - CACHED_BYTES))


def _moved_bytes(product: Product, rows: int) -> int:
    return rows * product.moved * product.workload.pitch * product.workload.itemsize
