"""How long a visit takes: a sum of terms, with weights that `tools/fit_cost_model.py` measures."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cuprnn.backends.fused.plan.arithmetic import ceil_div, maximum, where
from cuprnn.backends.fused.plan.tiling import Tiling

# Nanoseconds on an H100. A term that is not here was fitted to zero.
NANOSECONDS: dict[str, float] = {
    "backward_cell": 6.29,
    "backward_cell_serial": 4.38,
    "block": 119.0,
    "broadcast": 37.8,
    "cluster": 81.9,
    "cluster_reductions": 132.0,
    "corrections": 7.79,
    "exact_forward_cell": 17.4,
    "forward_cell": 6.27,
    "l2": 540.0,
    "l2_interleaved": 563.0,
    "l2_operand": 6.01,
    "l2_posts": 29.7,
    "l2_ragged_sectors": 57.5,
    "l2_reductions": 429.0,
    "l2_senders": 3.46,
    "l2_windows": 60.2,
    "late_inputs": 303.0,
    "mma": 1.57,
    "mma_serial": 1.46,
    "overlapped_backward_cell": 12.8,
    "overlapped_exact_forward_cell": 8.85,
    "overlapped_exact_forward_cell_serial": 9.4,
    "overlapped_forward_cell": 9.91,
    "overlapped_l2_interleaved": 349.0,
    "overlapped_l2_ragged_sectors": 85.5,
    "partial_accumulators": 6.05,
    "peers": 14.4,
    "ragged_scatter": 15.4,
    "reduction_cell": 9.05,
    "reduction_cell_serial": 1.83,
    "reduction_lanes": 95.9,
    "reduction_peers": 10.9,
    "scatter": 32.4,
    "scatter_peers": 8.51,
    "shared_matrix": 1.37,
    "shared_operand": 1.09,
    "specialised_backward_cell": 8.42,
    "specialised_block": 71.5,
    "specialised_cluster": 72.7,
    "specialised_exact_forward_cell": 8.88,
    "specialised_exact_forward_cell_serial": 4.73,
    "specialised_forward_cell": 2.67,
    "specialised_forward_cell_serial": 0.78,
    "specialised_l2": 457.0,
    "specialised_l2_ragged_sectors": 90.2,
    "specialised_late_inputs": 998.0,
    "specialised_split_k": 86.9,
    "specialised_tape": 18.1,
    "split_k": 113.0,
    "streamed_crowding": 0.0507,
    "streamed_matrix": 6.25,
    "tape": 10.8,
    "tape_crowding": 0.129,
    "warps": 4.15,
}

# For loops without a GEMM. These are not fitted: they follow from latency, bandwidth and issue rate.
_ELEMENTWISE_NANOSECONDS = {"dram_latency": 700, "dram_crowding": 0.4, "issue_crowding": 0.0012}

# For the GEMMs that moved into the loop, and for heavy cells. These are from a smaller set of timings.
_FURTHER_NANOSECONDS = {
    "inside": 10,
    "inside_mma": 8.0,
    "specialised_inside_mma": 2.0,
    "inside_rows": 20,
    "inside_odd": 30,
    "heavy_cell": 2.5,
}

_PARTLY_HIDDEN = ("block", "cluster", "l2", "l2_interleaved", "split_k", "l2_posts", "l2_ragged_sectors")


class VisitTime(NamedTuple):
    """µs for one step of one tile."""

    alone: float  # on an idle GPU
    crowding: float  # more for each block that is at work

    def among(self, busy_blocks: int) -> float:
        return self.alone + self.crowding * busy_blocks


class Cost(NamedTuple):
    """However well the visits to several tiles overlap, a step takes as long as it would for one."""

    visit: VisitTime
    single_tile: VisitTime

    def step_time(self, visits: int, busy_blocks: int) -> float:
        return maximum(visits * self.visit.among(busy_blocks), self.single_tile.among(busy_blocks))

    def select(self, index: Any) -> "Cost":
        """Of a table's costs, those of some rows or of one."""
        parts = ([np.asarray(part)[index] for part in time] for time in self)
        return Cost(*(VisitTime(*(part if part.ndim else part.item() for part in time)) for time in parts))


def cost_of(tiling: Tiling) -> Cost:
    visit = _visit_time(tiling)
    return Cost(visit, _visit_time(for_single_tile(tiling)) if tiling.interleaved else visit)


def for_single_tile(tiling: Tiling) -> Tiling:
    """The tiling whose visit takes as long as an interleaved one does with nothing to overlap."""
    return replace(tiling, interleaved=False, stages=2)


def terms(tiling: Tiling) -> dict[str, float]:
    """How much of each thing a visit does. Sizes are in KiB; crowding is for each block at work."""
    workload = tiling.workload
    if not workload.gemms:
        return _cell_terms(tiling) | _reduction_terms(tiling) | _memory_terms(tiling)
    found = _mma_terms(tiling) | _operand_terms(tiling) | _accumulator_terms(tiling)
    if workload.gemms > 1:
        found = {name: workload.gemms * amount for name, amount in found.items()}
    # Specialised warps hide part of the cell's work and part of the wait, so these have weights of their own.
    hidden = {name: found.pop(name) for name in _PARTLY_HIDDEN if name in found} | _cell_terms(tiling)
    if workload.inputs:
        hidden["inside_mma"] = _inside_mmas(tiling)
        found |= _row_terms(tiling)
    found["heavy_cell"] = workload.heavy * tiling.width * ceil_div(tiling.cell_threads, 128)
    kind, is_specialised = (
        "overlapped" if tiling.interleaved else "specialised",
        1.0 * (tiling.cell_warps > 0),
    )
    for name, amount in hidden.items():
        found[f"{kind}_{name}"] = share = amount * is_specialised
        found[name] = amount - share
    return found | _reduction_terms(tiling)


def _visit_time(tiling: Tiling) -> VisitTime:
    weights, alone, crowding = NANOSECONDS | _ELEMENTWISE_NANOSECONDS | _FURTHER_NANOSECONDS, 0.0, 0.0
    for name, amount in terms(tiling).items():
        if name not in weights:
            continue
        if name.endswith("crowding"):
            crowding += weights[name] * amount
        else:
            alone += weights[name] * amount
    return VisitTime(alone / 1000, crowding / 1000)


def _mma_terms(tiling: Tiling) -> dict[str, float]:
    warps, corrected = tiling.warps_m * tiling.warps_k, tiling.workload.precision == "float32"
    per_scheduler, chunk_size = warps / 4, tiling.chunk_bytes / 1024
    mmas = 2 * (1 + corrected) * tiling.m_tiles * tiling.chunks * tiling.n_tiles
    streamed = tiling.streamed_chunks * chunk_size
    found = {
        "warps": warps,
        "mma": per_scheduler * mmas,
        "mma_serial": mmas,
        "chunks_serial": tiling.chunks,
        "shared_matrix": tiling.shared_chunks * chunk_size,
        "streamed_matrix": streamed,
        "streamed_crowding": streamed,
    }
    if corrected:
        found["corrections"] = per_scheduler * tiling.chunks * (2 * tiling.m_tiles + tiling.n_tiles)
    return found


def _inside_mmas(tiling: Tiling) -> float:
    """Those of a scheduler."""
    workload = tiling.workload
    deep = ceil_div(tiling.tile_sequences * workload.itemsize, 32)
    summing = tiling.summed_tiles * workload.summed_columns // 8 * deep
    return tiling.mma_threads / 128 * (2 * tiling.m_tiles * tiling.x_chunks * tiling.n_tiles + summing)


def _row_terms(tiling: Tiling) -> dict[str, float]:
    """The cell's threads copy the rows of x, and backward of the operand too. Odd ones are read piecemeal."""
    workload = tiling.workload
    row_bytes = workload.inputs * workload.itemsize
    is_odd = row_bytes % 4 > 0
    parts = row_bytes / (16 if is_odd else math.gcd(16, row_bytes))
    parts += workload.backward * workload.pitch * workload.itemsize / 16
    return {
        "inside": 1 + 3 * workload.backward,
        "inside_rows": tiling.tile_sequences * parts / tiling.cell_threads,
        "inside_odd": is_odd * tiling.n_tiles * ceil_div(workload.inputs, 32),
    }


def _operand_terms(tiling: Tiling) -> dict[str, float]:
    sent = tiling.slice_bytes / 1024
    read = sent * tiling.warps_m
    if tiling.route == "block":
        return {"block": 1, "shared_operand": read}
    if tiling.route == "cluster":
        return {"cluster": 1, "shared_operand": read, "broadcast": sent, "peers": tiling.group_blocks}
    # A block's part that ends in mid-sector is written in pieces.
    ends_in_sector = tiling.units * tiling.workload.itemsize % 32 > 0
    return {
        "l2_interleaved" if tiling.interleaved else "l2": 1,
        "l2_operand": read,
        "l2_windows": ceil_div(tiling.chunks, tiling.window) - 1,
        "l2_senders": 0 if tiling.interleaved else tiling.senders,
        "l2_posts": tiling.tile_sequences * tiling.own_words / 256,
        "l2_ragged_sectors": ends_in_sector * tiling.n_tiles,
    }


def _accumulator_terms(tiling: Tiling) -> dict[str, float]:
    size, is_split = (
        tiling.tile_sequences * tiling.split_k * tiling.own_accumulators / 256,
        tiling.split_k > 1,
    )
    sources = where(is_split, tiling.split_k, tiling.warps_k)
    # A store to a peer that does not fill a line of 128 bytes takes longer.
    is_ragged = (tiling.own_accumulators % 32 > 0) | ((tiling.m_tiles % 2 == 1) & (tiling.warps_k == 1))
    return {
        "partial_accumulators": tiling.reduces_in_block * tiling.warps_k * size,
        "accumulators_serial": sources * tiling.workload.accumulator_blocks * tiling.width,
        "split_k": is_split,
        "scatter": is_split * size,
        "ragged_scatter": (is_split & is_ragged) * size,
        "scatter_peers": is_split * tiling.split_k,
        "second_reduction": is_split & tiling.reduces_in_block,
    }


def _cell_terms(tiling: Tiling) -> dict[str, float]:
    workload = tiling.workload
    kind = "backward" if workload.backward else "forward" if workload.itemsize == 2 else "exact_forward"
    tape = tiling.tile_sequences * tiling.units * ((workload.gates + 1) * workload.itemsize / 1024)
    return _arithmetic_terms(kind, tiling) | {
        "tape": tape,
        "tape_crowding": tape,
        "late_inputs": 0 if tiling.interleaved else tiling.stages == 1,
    }


def _reduction_terms(tiling: Tiling) -> dict[str, float]:
    count = tiling.workload.reductions
    if not count:
        return {}
    return _arithmetic_terms("reduction", tiling) | {
        "reduction_lanes": count * tiling.tile_sequences * tiling.row_lanes / 128,
        "l2_reductions" if tiling.route == "l2" else "cluster_reductions": count * (tiling.group_blocks > 1),
        "reduction_peers": count * tiling.group_blocks,
    }


def _arithmetic_terms(kind: str, tiling: Tiling) -> dict[str, float]:
    """A thread's work: once for each warp on a scheduler, and once more as a chain of latencies."""
    work = tiling.width * (tiling.workload.gates + 1)
    return {f"{kind}_cell": work * ceil_div(tiling.cell_threads, 128), f"{kind}_cell_serial": work}


def _memory_terms(tiling: Tiling) -> dict[str, float]:
    """Without a GEMM, several blocks share an SM, and the loop waits for DRAM."""
    workload = tiling.workload
    row_bytes = tiling.units * workload.itemsize
    # A short piece of a row wastes part of the 64 bytes that DRAM moves at once.
    moved = (
        tiling.tile_sequences * (row_bytes + 32 * (tiling.group_blocks > 1)) * (workload.staged_blocks + 2)
    )
    instructions = 80 + 10 * tiling.width * (workload.gates + 1)
    return {
        "dram_latency": 1 / tiling.stages,
        "dram_crowding": moved / 1024,
        "issue_crowding": instructions * tiling.cell_threads / 32,
    }
