"""The tilings that a GPU can run, for the planner to choose from."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from cuprnn.backends.fused.tiling import (
    CHUNK_WORDS,
    MAX_REGISTERS,
    REGISTERS,
    Limits,
    Tiling,
    registers_of,
    row_lanes,
    working_registers,
)
from cuprnn.backends.fused.variant import Variant, ceil_div, padded


def tilings(variant: Variant, limits: Limits) -> Iterator[Tiling]:
    """Every sensible tiling that the GPU can run."""
    teams = [(4, 0), (8, 0), (12, 0)]
    if variant.cell.products == 1:
        # More warps than these would have too few registers, unless they can trade them.
        teams += [(4, 4), (8, 4), (8, 8)] if limits.architecture == 90 else [(4, 4)]
    for (route, members, units, split), rows, (warps, cell_warps) in itertools.product(
        _groups(variant, limits), (8, 16, 24, 32), teams
    ):
        width = _width(variant, rows, units, 32 * (cell_warps or warps))
        if width is None or (cell_warps == 8 and _width(variant, rows, units, 128) == width):
            continue
        for warps_m in (1, 2, 4) if route == "l2" else (1, 2, 3, 4, 6, 8, 12):
            bare = Tiling(
                variant,
                route,
                members,
                units,
                split,
                rows,
                warps_m,
                warps // warps_m,
                width,
                cell_warps=cell_warps,
            )
            if warps % warps_m or not _is_even(bare):
                continue
            for each in (bare, replace(bare, interleaved=True)) if route == "l2" else (bare,):
                if placed := with_matrix_placed(each, limits):
                    yield placed


def with_matrix_placed(tiling: Tiling, limits: Limits) -> Tiling | None:
    """The tiling with its matrix in registers and shared memory, or as much of it as there is room for."""
    # Short visits need their inputs several ahead and a long ring; long ones need the memory.
    stages = 1 if tiling.interleaved else 4 if tiling.stage_bytes <= 6000 else 2
    ring_slots = 16 if tiling.rows == 8 and not tiling.interleaved else 8
    windows = [_window(tiling, vectors) for vectors in (12, 8)]
    placed = None
    for window, stages_left in dict.fromkeys((window, count) for count in (stages, 1) for window in windows):
        placed = _filled(replace(tiling, window=window, stages=stages_left, ring_slots=ring_slots), limits)
        if placed is not None and not placed.streamed_chunks:
            return placed
    if placed is None or tiling.route != "l2" or tiling.threads != 256 or tiling.cell_warps == 8:
        return None
    return replace(placed, register_chunks=0, window=min(placed.window, 4))


def _window(tiling: Tiling, vectors: int) -> int:
    """The chunks that fit in so many 16-byte registers, evened out over the operand."""
    if tiling.route != "l2":
        return 1
    return ceil_div(tiling.chunks, ceil_div(tiling.chunks, vectors // (tiling.rows // 8)))


def _filled(tiling: Tiling, limits: Limits) -> Tiling | None:
    registers = registers_of(tiling).product - working_registers(tiling)
    if limits.architecture < 90:
        # Code for sm_80 needs more, above all while a tall operand streams through its window.
        registers -= 12 + tiling.rows * (tiling.route == "l2" and tiling.window < tiling.chunks)
    shared_bytes = limits.shared_bytes - tiling.shared_bytes
    if registers < 0 or shared_bytes < 0 or registers_of(tiling).cell > MAX_REGISTERS:
        return None
    in_registers = min(tiling.chunks, registers // (8 * tiling.m_tiles))
    in_shared = min(tiling.chunks - in_registers, shared_bytes // tiling.chunk_bytes)
    return replace(tiling, register_chunks=in_registers, shared_chunks=in_shared)


def _groups(variant: Variant, limits: Limits) -> Iterator[tuple[str, int, int, int]]:
    """Route, members, units and split."""
    pitch = variant.pitch
    # Much more than a processor can hold is only worth a look if the GPU has no more processors to offer.
    resident_units = (limits.shared_bytes + 3 * REGISTERS) // (variant.cell.gates * pitch * variant.itemsize)
    most_units = min(pitch, 256, padded(max(resident_units, 2 * ceil_div(pitch, limits.processors))))
    fewest_units = {ceil_div(pitch, units): units for units in range(most_units, 0, -8)}
    for members, units in fewest_units.items():
        if members <= limits.resident_blocks(members):
            yield "block", members, units, members
            if members > 1:
                yield "cluster", members, units, 1
        for split in (1, 2, 4) if variant.backward else (1, 2):
            if 2 * split <= padded(members, split) <= limits.resident_blocks(split):
                yield "l2", padded(members, split), units, split


def _width(variant: Variant, rows: int, units: int, threads: int) -> int | None:
    """The fewest units to a thread with which `threads` cover a tile."""
    for width in (2, 4, 8):
        lanes = row_lanes(variant, units, width)
        if rows * lanes <= threads and (lanes <= 32 or not variant.layer_norm):
            return width
    return None


def _is_even(tiling: Tiling) -> bool:
    """Whether every warp has work, and no more than its accumulators can hold."""
    has_sums = (tiling.warps_m - 1) * tiling.m_tiles * 16 < tiling.split * tiling.own_sums
    words = tiling.members // tiling.split * tiling.own_words
    has_operand = (tiling.warps_k - 1) * tiling.chunks * CHUNK_WORDS < words or tiling.threads == 128
    return has_sums and has_operand and tiling.m_tiles * tiling.rows <= 192
