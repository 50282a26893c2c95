"""Which warp takes which tile of a GEMM in a step. Times are in cycles."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from cuprnn._compiler import graph
from cuprnn._compiler.graph import Node
from cuprnn.backends.fused.plan import ceil_div, rates
from cuprnn.backends.nests import gemms


class Tiles(NamedTuple):
    """As `kernels/scan/gemm.cuh` describes them."""

    mmas_down: int
    mmas_across: int
    warps_down: int
    warps_across: int
    warps_deep: int
    unrolled: int
    blocks: int
    first_block: int = 0

    @property
    def rows(self) -> int:
        return 16 * self.mmas_down * self.warps_down

    @property
    def columns(self) -> int:
        return 8 * self.mmas_across * self.warps_across

    @property
    def shared_elements(self) -> int:
        return self.warps_deep * self.rows * (self.columns + 8) * (self.warps_deep > 1)


def multiply_adds(gemm: Node) -> int:
    """For one row."""
    return graph.elements(gemm.shape) * gemm.args[0].shape[-1]


def best_tiles(
    gemm: Node, rows: int, blocks: int, warps: int, uses_mma: bool, itemsize: int, room: int
) -> tuple[Tiles, float]:
    """With its time. `room` is the shared memory, in elements."""
    starred, groups, depth, width = gemms.sizes_of(gemm)
    height, stride = rows * graph.elements(tuple(starred)), 16 if uses_mma else 4

    def time(own: Tiles) -> float:
        waves = ceil_div(ceil_div(height, own.rows) * ceil_div(width, own.columns) * groups, blocks)
        rounds = ceil_div(depth, stride * own.unrolled * own.warps_deep)
        from_l2 = (min(own.rows, height) + min(own.columns, width)) * depth * itemsize / rates.SCAN_L2_BYTES
        loads = warps * rounds * own.unrolled * (2 * own.mmas_down + own.mmas_across * (2 - uses_mma))
        rate = rates.SCAN_MMA if uses_mma else rates.SCAN_FMA * 4 / itemsize
        busy = max(from_l2, loads * (8 if uses_mma else 6), own.rows * own.columns * depth / rate)
        joining = (2 * rates.SCAN_BLOCK_BARRIER + own.shared_elements / 16) * (own.warps_deep > 1)
        return waves * (busy + rounds * rates.SCAN_L2_LATENCY + joining)

    best = min(
        (own for own in _tilings(depth, blocks, warps, uses_mma, itemsize) if own.shared_elements <= room),
        key=time,
    )
    return best, time(best)


def _tilings(depth: int, blocks: int, warps: int, uses_mma: bool, itemsize: int) -> Iterator[Tiles]:
    sides = [1 << n for n in range(warps.bit_length())]
    for down, across, warps_down, warps_across in itertools.product((1, 2), (1, 2, 4), sides, sides):
        deep = warps // (warps_down * warps_across)
        # The registers that hold the sums, and the factors of one stride.
        sums, factors = down * across * itemsize, (2 * down + across * (2 - uses_mma)) * itemsize
        most = min(4, (96 - sums) // factors, ceil_div(depth, max(1, deep) * (16 if uses_mma else 4)))
        if deep and most > 0:
            yield Tiles(down, across, warps_down, warps_across, deep, 1 << most.bit_length() - 1, blocks)
