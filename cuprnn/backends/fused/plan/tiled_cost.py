"""How long a step of the tiled loop takes, and whether that beats the persistent loop."""

from typing import NamedTuple

from cuprnn.backends.fused.plan.spread import Plan
from cuprnn.backends.fused.plan.tiled import Product, Tile, tiles_for
from cuprnn.backends.fused.plan.workload import CACHED_BYTES, Limits

# On an H100, from `tools/fit_tiled_model.py`. They are µs for each unit of what they multiply, or shares.
RATES = {
    "mma": 1.12e-05,
    "copy": 0.000776,
    "chunk": 0.0332,
    "l2": 0.00178,
    "cell_start": 1.31,
    "cell": 0.011,
    "cell_bytes": 0.00205,
    "unhidden_cell": 0.581,
    "unhidden_x": 0.517,
    "dram": 4.67e-07,
    "norm": 3.17,
    "feed_mma": 1.48e-09,
    "reread": 0.842,
    "hidden_bytes": 12300000.0,
    "eviction": 5.52e-07,
    "persistent_start": 0.475,
    "persistent_forward": 1.04,
    "persistent_backward": 1.09,
    "persistent_dram": 1.28e-07,
}
_LEAST_GAIN = 1.1  # as a ragged batch thins out, only the persistent loop gets faster


class TiledPlan(NamedTuple):
    """`step_time` is as a `Plan`'s, so the input GEMM that it saves is taken off."""

    product: Product
    tile: Tile
    step_time: float


def best_plan(
    products: tuple[Product, ...], sequences: int, directions: int, limits: Limits, rival: Plan
) -> TiledPlan | None:
    """`None` unless it should beat the persistent loop's plan. `products` are the ways to compute a step."""
    rows, plans = sequences * directions, []
    for product in products:
        for tile in tiles_for(product, limits):
            time = step_time(product, tile, sequences, directions, limits) - feed_time(product, rows)
            plans.append(TiledPlan(product, tile, time))
    best, feed = min(plans, key=lambda plan: plan.step_time, default=None), feed_time(products[-1], rows)
    to_beat = (persistent_time(products[0], rival, rows) + feed) / _LEAST_GAIN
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
        RATES["persistent_start"]
        + RATES["persistent_backward" if product.workload.backward else "persistent_forward"] * plan.step_time
        + RATES["persistent_dram"] * moved
        + RATES["eviction"] * evicting
    )
    return max(in_loop, RATES["dram"] * plan.visits * (streamed - CACHED_BYTES))


def _moved_bytes(product: Product, rows: int) -> int:
    return rows * product.moved * product.workload.pitch * product.workload.itemsize
