"""Which block and warp take which part of a GEMM in a step. Times are in cycles."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from cuprnn._cache import cached
from cuprnn._compiler import graph
from cuprnn._compiler.graph import Node
from cuprnn.backends.fused.plan import ceil_div, padded, rates
from cuprnn.backends.nests import gemms

MOST_STAGES, SPLITS, _PADDING = 6, (1, 2, 4, 8), 4


class Hardware(NamedTuple):
    """Of the `room` in shared memory, so many elements may go to the `ring`, and to a `resident` matrix."""

    warps: int
    uses_mma: bool
    itemsize: int
    room: int
    ring: int
    resident: int


class Problem(NamedTuple):
    rows: int
    groups: int
    depth: int
    width: int

    @classmethod
    def of(cls, gemm: Node, size: int) -> "Problem":
        starred, *others = gemms.sizes_of(gemm)
        return cls(size * graph.elements(tuple(starred)), *others)

    @property
    def multiply_adds(self) -> int:
        return self.rows * self.groups * self.depth * self.width


class Tiles(NamedTuple):
    """As `kernels/scan/gemm.cuh` describes them. `resident` is an offset in shared memory, or −1."""

    mmas_down: int
    mmas_across: int
    warps_down: int
    warps_across: int
    warps_deep: int
    chunk: int = 0
    stages: int = 0
    resident: int = -1
    blocks: int = 0
    first_block: int = 0

    @property
    def rows(self) -> int:
        return 16 * self.mmas_down * self.warps_down

    @property
    def columns(self) -> int:
        return 8 * self.mmas_across * self.warps_across

    @property
    def stage_elements(self) -> int:
        return (self.rows + self.columns * (self.resident < 0)) * (self.chunk + _PADDING)

    @property
    def ring_elements(self) -> int:
        """The warps' shares of the sums take the ring's place afterwards."""
        shares = self.warps_deep * self.rows * (self.columns + 8)
        return max(self.stages * self.stage_elements, shares)

    def resident_elements(self, depth: int) -> int:
        return self.columns * (padded(depth, self.chunk) + _PADDING) * (self.resident >= 0)


@cached(1024)
def best_tiles(problem: Problem, blocks: int, hardware: Hardware) -> tuple[Tiles, float]:
    """With its time. A matrix that stays has `resident` 0."""
    timed = ((own, _time(own, problem, hardware)) for own in _tilings(problem, blocks, hardware))
    return min(timed, key=lambda each: each[1])


def best_split(problem: Problem, blocks: int, hardware: Hardware, size: int) -> int:
    """Into how many parts along K. More blocks can then share it, but a nest has to add up the parts."""

    def time(count: int) -> float:
        parts = problem._replace(groups=problem.groups * count, depth=problem.depth // count)
        moved = problem.multiply_adds // problem.depth / min(size, blocks) * hardware.itemsize
        return best_tiles(parts, blocks, hardware)[1] + count * (
            moved / rates.SCAN_L2_BYTES + rates.SCAN_SPLIT
        )

    return min((count for count in SPLITS if count == 1 or problem.depth % (32 * count) == 0), key=time)


def _time(own: Tiles, problem: Problem, hardware: Hardware) -> float:
    rows, groups, depth, width = problem
    waves = ceil_div(ceil_div(rows, own.rows) * ceil_div(width, own.columns) * groups, own.blocks)
    chunks, uses_mma, words = ceil_div(depth, own.chunk), hardware.uses_mma, hardware.itemsize // 4
    lines = min(own.rows, rows) + min(own.columns, width) * (own.resident < 0)
    loading = lines * depth * hardware.itemsize / rates.SCAN_L2_BYTES
    reads = (2 * own.mmas_down + own.mmas_across * (2 - uses_mma)) * (4 if uses_mma else 8) * words
    strides = own.warps_down * own.warps_across * chunks * own.chunk / 16
    copying = chunks * own.stage_elements * words / 32
    rounded = 2 * own.mmas_down + own.mmas_across * (own.resident < 0)
    tiles = own.mmas_down * own.mmas_across
    issuing = strides * (2.25 * rounded + tiles if uses_mma else 20 * tiles * words)
    issuing += chunks * (hardware.warps * rates.SCAN_CHUNK_INSTRUCTIONS / 4 + rates.SCAN_BLOCK_BARRIER)
    working = max(strides * reads + copying, issuing, own.rows * own.columns * depth / rates.SCAN_MMA)
    waits = ceil_div(chunks, own.stages - (own.stages < chunks)) * rates.SCAN_L2_LATENCY
    joining = own.warps_deep * own.rows * own.columns * words / 16 + 2 * rates.SCAN_BLOCK_BARRIER
    overlapped = max(loading, working, waits) + min(loading, working) / chunks + rates.SCAN_L2_LATENCY
    return waves * (overlapped + joining + chunks * rates.SCAN_CHUNK * (own.stages < chunks))


def _tilings(problem: Problem, blocks: int, hardware: Hardware) -> Iterator[Tiles]:
    sides = [1 << n for n in range(hardware.warps.bit_length())]
    for down, across, warps_down, warps_across in itertools.product((1, 2, 4), (1, 2, 4), sides, sides):
        if not (deep := hardware.warps // (warps_down * warps_across)):
            continue
        plain = Tiles(down, across, warps_down, warps_across, deep, blocks=blocks)
        if plain.rows >= 2 * padded(problem.rows, 16) or down * across * hardware.itemsize > 64:
            continue
        panels = ceil_div(problem.width, plain.columns) * problem.groups
        staying = [plain._replace(resident=0, blocks=blocks // panels * panels)] * (panels <= blocks)
        for own, chunk in itertools.product([plain, *staying], (32, 64, 128, 256)):
            own, chunks = own._replace(chunk=chunk), ceil_div(problem.depth, chunk)
            kept = own.resident_elements(problem.depth)
            ring = min(hardware.ring, hardware.room - kept)
            own = own._replace(stages=min(chunks, MOST_STAGES, ring // own.stage_elements))
            fits = own.ring_elements <= ring and kept <= hardware.resident
            if fits and chunk >= 16 * deep and own.stages >= min(2, chunks):
                yield own
