"""The tilings that a GPU can run. A table is a `Tiling` whose integer fields are arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from cuprnn.backends.fused.plan.arithmetic import Table, ceil_div, minimum, padded, take, where
from cuprnn.backends.fused.plan.tiling import CHUNK_WORDS, SM_REGISTERS, THREAD_REGISTERS, Tiling
from cuprnn.backends.fused.plan.workload import Limits, Workload

_TILE_SEQUENCES = (8, 16, 24, 32)
_WIDTHS = (2, 4, 8)
_MOST_UNITS = 256
_BYTES_IN_FLIGHT = 48 * 1024  # for a block without a GEMM: about twice what hides an SM's latency to DRAM
_Group = tuple[int, int, int]
_FIELDS = [field.name for field in fields(Tiling)]


def tables(workload: Workload, limits: Limits) -> Iterator[Tiling]:
    """Every sensible tiling that the GPU can run: one table for each route, and one of interleaved tiles."""
    for route in ("block", "cluster", "l2") if limits.cooperative else ("block", "cluster"):
        if groups := list(_groups(workload, route, limits)):
            bare = (_gemm_blocks if workload.gemms else _elementwise_blocks)(workload, route, groups, limits)
            may_interleave = route == "l2" and not workload.inputs
            for table in (bare, replace(bare, interleaved=True)) if may_interleave else (bare,):
                fitting = (with_matrix if workload.gemms else with_pipeline)(table, limits)
                if np.size(fitting.units):
                    yield fitting


def select(table: Tiling, rows: Table | int) -> Tiling:
    """Some rows of a table, or one row in Python numbers."""
    return Tiling(*(take(getattr(table, name), rows) for name in _FIELDS))


def with_matrix(table: Tiling, limits: Limits) -> Tiling:
    """Those that can hold the matrix in registers and shared memory, or can stream the rest of it."""
    # Short iterations need their inputs several ahead and a long ring; long ones need the memory.
    deep = 1 if table.interleaved else where(table.stage_bytes <= 6000, 4, 2)
    ring_slots = 8 if table.interleaved else where(table.tile_sequences == 8, 16, 8)
    wide, narrow = _window(table, 12), _window(table, 8)
    beside_wide = _register_room(table, wide, limits)
    beside_narrow = _register_room(table, narrow, limits) if table.route == "l2" else beside_wide
    beside_deep, beside_one = (_shared_room(table, stages, limits) for stages in (deep, 1))

    def holds(in_registers: int, in_shared: int) -> Any:
        return (in_registers >= 0) & (in_shared >= 0) & (in_registers + in_shared >= table.matrix_chunks)

    # The window is given up before the pipeline.
    is_deep = holds(beside_wide, beside_deep) | holds(beside_narrow, beside_deep)
    shared_room = where(is_deep, beside_deep, beside_one)
    is_wide = holds(beside_wide, shared_room)
    register_room = where(is_wide, beside_wide, beside_narrow)
    is_resident = holds(register_room, shared_room)
    can_stream = (
        (table.route == "l2" and not table.workload.inputs)
        & (table.mma_threads == 256)
        & (table.cell_warps < 8)
    )
    in_registers = minimum(table.matrix_chunks, register_room)
    placed = replace(
        table,
        register_chunks=where(is_resident, in_registers, 0),  # a streamed matrix's loop is not unrolled
        shared_chunks=minimum(table.matrix_chunks - in_registers, shared_room),
        window=where(is_wide, wide, where(is_resident, narrow, minimum(narrow, 4))),
        stages=where(is_deep, deep, 1),
        ring_slots=ring_slots,
    )
    fits = (register_room >= 0) & (shared_room >= 0) & (table.cell_registers <= THREAD_REGISTERS)
    if table.workload.inputs:  # these are never the only way, so none need spill
        fits &= table.cell_demand <= table.cell_registers
    return select(placed, np.flatnonzero(fits & (is_resident | can_stream)))


def with_pipeline(table: Tiling, limits: Limits) -> Tiling:
    """Those without a GEMM that fit, each with stages enough to keep the memory busy."""
    stages = 1
    for deeper in () if table.interleaved else (2, 4, 8):
        stages = where(deeper * table.stage_bytes <= _BYTES_IN_FLIGHT, deeper, stages)
    staged = replace(table, stages=stages)
    fits = (staged.shared_bytes <= limits.shared_bytes) & (staged.cell_demand <= THREAD_REGISTERS)
    return select(staged, np.flatnonzero(fits))


def _groups(workload: Workload, route: str, limits: Limits) -> Iterator[_Group]:
    """The ways to share out the units: blocks in a group, units of each, and split-K."""
    pitch, most_units = workload.pitch, min(workload.pitch, _MOST_UNITS)
    if workload.gemms:
        # Much more than an SM can hold is only worth a look if the GPU has no more SMs to offer.
        held = (limits.shared_bytes + 3 * SM_REGISTERS) // (
            workload.matrix_blocks * pitch * workload.itemsize
        )
        most_units = min(most_units, padded(max(held, 2 * ceil_div(pitch, limits.sms))))
    feeds_inside = workload.inputs and not workload.backward
    splits = (1,) if feeds_inside or not workload.gemms else (1, 2, 4) if workload.backward else (1, 2)
    for blocks, units in {ceil_div(pitch, units): units for units in range(most_units, 0, -8)}.items():
        is_cluster = blocks <= limits.resident_blocks(blocks)
        if not (workload.gemms or workload.reductions):
            if route == "block":  # these blocks have nothing to tell each other
                yield blocks, units, 1
        elif route == "l2":
            for split in splits:
                if 2 * split <= padded(blocks, split) <= limits.resident_blocks(split):
                    yield padded(blocks, split), units, split
        elif route == "cluster" and is_cluster and blocks > 1:
            yield blocks, units, 1
        elif route == "block" and is_cluster and (blocks == 1 or (workload.gemms and not feeds_inside)):
            yield blocks, units, blocks


def _gemm_blocks(workload: Workload, route: str, groups: Sequence[_Group], limits: Limits) -> Tiling:
    """Each group with each tile and each team of warps that suits it."""
    teams = [(4, 0), (8, 0), (12, 0)]
    if workload.gemms == 1:
        # More warps than 4 and 4 have too few registers, unless they can trade them.
        teams += [(4, 4), (8, 4), (8, 8)] if limits.architecture == 90 else [(4, 4)]
    layouts = [
        (warps_m, warps // warps_m, cell_warps)
        for warps, cell_warps in teams
        for warps_m in ((1, 2, 4) if route == "l2" else (1, 2, 3, 4, 6, 8, 12))
        if warps % warps_m == 0
    ]
    blocks, units, split_k, sequences, warps_m, warps_k, cell_warps = _product(
        groups, _TILE_SEQUENCES, layouts
    )
    table = Tiling(
        workload, route, blocks, units, split_k, sequences, warps_m, warps_k, 0, cell_warps=cell_warps
    )

    # A thread takes the fewest units with which the cell's warps cover the tile.
    team, width, is_wasteful = where(cell_warps > 0, 32 * cell_warps, table.mma_threads), 0, 0
    for narrower in reversed(_WIDTHS):
        option = replace(table, width=narrower)
        covers = _covers(option, team)
        width = where(covers, narrower, width)
        is_wasteful = where(covers, (cell_warps == 8) & _covers(option, 128), is_wasteful)

    has_accumulators = (warps_m - 1) * table.m_tiles * 16 < split_k * table.own_accumulators
    has_operand = (warps_k - 1) * table.chunks * CHUNK_WORDS < table.senders * table.own_words
    keeps_warps_busy = has_accumulators & (has_operand | (table.mma_threads == 128))
    is_sensible = (
        (width > 0) & np.logical_not(is_wasteful) & keeps_warps_busy & (table.m_tiles * sequences <= 192)
    )
    return select(replace(table, width=width), np.flatnonzero(is_sensible))


def _elementwise_blocks(workload: Workload, route: str, groups: Sequence[_Group], limits: Limits) -> Tiling:
    """Each group with each tile and width that make a block of at most 8 warps."""
    blocks, units, split_k, sequences, width = _product(groups, _TILE_SEQUENCES, _WIDTHS)
    table = Tiling(workload, route, blocks, units, split_k, sequences, 1, 1, width)
    return select(table, _covers(table, 256))


def _product(*axes: Sequence[int | tuple[int, ...]]) -> list[Any]:
    """The columns of a Cartesian product. An axis is a list of numbers, or of tuples of them."""
    choices = np.indices([len(axis) for axis in axes]).reshape(len(axes), -1)
    return [
        column[chosen]
        for axis, chosen in zip(axes, choices, strict=True)
        for column in np.array(axis).reshape(len(axis), -1).T
    ]


def _covers(table: Tiling, threads: int) -> Any:
    """Whether so many threads can run the cell for a tile. A row reduction stays within a warp."""
    enough = table.tile_sequences * table.row_lanes <= threads
    return enough & (table.row_lanes <= 32) if table.workload.reductions else enough


def _window(table: Tiling, vectors: int) -> int:
    """The chunks that fit in so many 16-byte registers, evened out over the operand."""
    if table.route != "l2":
        return 1
    return ceil_div(table.chunks, ceil_div(table.chunks, vectors // table.n_tiles))


def _register_room(table: Tiling, window: int, limits: Limits) -> int:
    """Chunks of the matrix that fit in registers; negative if the rest does not fit."""
    free = table.mma_registers - table.mma_demand(window)
    if limits.architecture < 90:
        # Code for sm_80 needs more, above all while a tall operand streams through its window.
        free = free - 12 - table.tile_sequences * ((table.route == "l2") & (window < table.chunks))
    return free // (8 * table.m_tiles)


def _shared_room(table: Tiling, stages: int, limits: Limits) -> int:
    """Chunks of the matrix that fit in shared memory; negative if the rest does not fit."""
    free = limits.shared_bytes - table.shared_bytes - (stages - table.stages) * table.stage_bytes
    return free // table.chunk_bytes
