"""`Plan`: a batch spread over the GPU with one tiling."""

import math
from typing import NamedTuple, cast

import numpy as np

from cuprnn.backends.fused.plan.arithmetic import ceil_div, maximum, minimum, where
from cuprnn.backends.fused.plan.cost import Cost
from cuprnn.backends.fused.plan.tiling import SM_REGISTERS, Tiling
from cuprnn.backends.fused.plan.workload import Limits

_SM_THREADS, _SM_BLOCKS = 1536, 16  # the least of any GPU from sm_80 on
_RESERVED_BYTES = 1024  # the shared memory that the driver takes for each block
_NOTHING_TO_OVERLAP = 1.3  # an interleaved tiling has one stage, so a tile that is alone waits for its inputs


class Plan(NamedTuple):
    """A strand is a direction of an ensemble's member, or a layer in a wavefront. Each has its own matrix.

    Attributes:
        tiling: What the kernel is compiled for.
        groups: Groups of blocks for each strand: one for each tile, unless tiles are interleaved.
        side_by_side: Strands in one launch.
        visits: Visits that one step of the whole batch takes, one after the other.
        busy_blocks: Blocks that run at once.
        step_time: An estimate of a step of all strands, in µs on an H100; infinite if it cannot run.
    """

    tiling: Tiling
    groups: int
    side_by_side: int
    visits: int
    busy_blocks: int
    step_time: float


def spread(tiling: Tiling, cost: Cost, sequences: int, strands: int, limits: Limits) -> Plan:
    """The plan for a batch. A table of tilings and a column of batch sizes give a plan for each pair."""
    tiles, room = ceil_div(sequences, tiling.tile_sequences), _resident_groups(tiling, limits)
    if tiling.route != "l2":
        # These groups wait for nobody outside their cluster, so the GPU may run them in waves.
        visits, busy_blocks = (
            ceil_div(tiles * strands, room),
            minimum(room, tiles * strands) * tiling.group_blocks,
        )
        return Plan(tiling, tiles, strands, visits, busy_blocks, cost.step_time(visits, busy_blocks))
    side_by_side = minimum(strands, room)
    turns = ceil_div(tiles, room // side_by_side)
    groups = ceil_div(tiles, turns)
    visits, busy_blocks = turns * ceil_div(strands, side_by_side), groups * side_by_side * tiling.group_blocks
    time = cost.step_time(turns, busy_blocks) * ceil_div(strands, side_by_side)
    if tiling.interleaved:
        time = where(turns > 1, time, _NOTHING_TO_OVERLAP * time)
    else:
        time = where(turns > 1, math.inf, time)
    return Plan(tiling, groups, side_by_side, visits, busy_blocks, time)


def _resident_groups(tiling: Tiling, limits: Limits) -> int:
    by_cluster = [limits.resident_blocks(size) for size in range(1, len(limits.clusters) + 2)]
    found = np.take(by_cluster, tiling.cluster - 1)
    blocks = cast(int, found if found.ndim else found.item())
    return maximum(1, blocks * _blocks_per_sm(tiling, limits) // tiling.group_blocks)


def _blocks_per_sm(tiling: Tiling, limits: Limits) -> int:
    """A matrix takes the whole SM, and a cooperative launch must not count on an estimate of registers."""
    if tiling.workload.gemms or tiling.route == "l2":
        return 1
    by_threads = minimum(_SM_THREADS, SM_REGISTERS // tiling.cell_demand) // tiling.block_threads
    by_memory = (limits.shared_bytes + _RESERVED_BYTES) // (tiling.shared_bytes + _RESERVED_BYTES)
    return minimum(_SM_BLOCKS, minimum(by_threads, by_memory))
