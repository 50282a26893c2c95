"""How a launch of grouped.cu is cut up and how long it takes, beside the same work on cuBLAS."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from cuprnn.backends.fused.plan.arithmetic import ceil_div, padded
from cuprnn.backends.fused.plan.workload import Limits

LINE = 128  # bytes of the depth in a stage
STAGES = {64: 4, 128: 3}  # for each tile
_MOST_PARTS = 64

# µs on an H100: for a block's stage at full load and alone, and for its start and its results.
_STAGE_TIME, _STAGE_LATENCY, _TILE_TIME = {64: 0.45, 128: 1.0}, {64: 0.5, 128: 1.1}, {64: 1.2, 128: 3}
_NARROW_COPIES = {16: 0.0, 8: 0.08, 4: 0.25, 2: 1.0}  # what a factor adds to a stage, by its alignment
_PLAIN_CORES = 4  # times as long in float32
LAUNCH_TIME, _LIBRARY_LAUNCH_TIME, _BYTES, _COPIED_BYTES = 3, 7, 2.5e6, 1.2e6
_LIBRARY_OPERATIONS = {"float16": 4.5e6, "bfloat16": 4.5e6, "tf32": 2.3e6, "float32": 0.6e6}  # of an SM


class Problem(NamedTuple):
    """So many `results` (m, n), each the sum of `terms` products of depth k.

    Attributes:
        alignments: Of the factors' lines, in bytes up to 16.
    """

    m: int
    n: int
    k: int
    results: int
    terms: int
    alignments: tuple[int, int]

    def tiles(self, tile: int) -> int:
        return self.results * ceil_div(self.m, tile) * ceil_div(self.n, tile)

    def stages(self, itemsize: int) -> int:
        return self.terms * ceil_div(self.k * itemsize, LINE)

    def moved_bytes(self, itemsize: int) -> int:
        return self.results * itemsize * (self.terms * self.k * (self.m + self.n) + self.m * self.n)

    @property
    def part_bytes(self) -> int:
        return 4 * self.results * self.m * padded(self.n)


class Cut(NamedTuple):
    """`parts` is each problem's split-K."""

    tile: int
    parts: tuple[int, ...]
    time: float


def shared_bytes(tile: int) -> int:
    return STAGES[tile] * 2 * tile * LINE


@functools.lru_cache(maxsize=1024)
def best_cut(problems: tuple[Problem, ...], precision: str, room: int, limits: Limits) -> Cut:
    """`room` is the bytes that partial products may take."""
    cuts, itemsize = [], _itemsize(precision)
    stages = [problem.stages(itemsize) for problem in problems]
    deepest = max(stages, default=1)
    depths = {max(4, ceil_div(deepest, 1 << power)) for power in range(_MOST_PARTS.bit_length())}
    for tile in STAGES:
        for parts in {tuple(ceil_div(own, depth) for own in stages) for depth in depths}:
            spilled = sum(count * p.part_bytes for p, count in zip(problems, parts, strict=True) if count > 1)
            is_usable = shared_bytes(tile) <= limits.shared_bytes and (tile == 64 or precision != "float32")
            if spilled <= room and is_usable:
                adding = LAUNCH_TIME + 2 * spilled / _BYTES if spilled else 0
                cuts.append(Cut(tile, parts, _time(problems, parts, tile, precision, limits) + adding))
    return min(cuts, key=lambda cut: (cut.time, cut.parts))


def library_time(problems: Iterable[Problem], calls: int, precision: str, limits: Limits) -> float:
    """On cuBLAS. A call's time includes some of the host's."""
    rate, itemsize = _LIBRARY_OPERATIONS[precision] * limits.sms, _itemsize(precision)
    return calls * _LIBRARY_LAUNCH_TIME + sum(
        max(2 * p.results * p.terms * p.m * p.n * p.k / rate, p.moved_bytes(itemsize) / _BYTES)
        for p in problems
    )


def copy_time(nbytes: int) -> float:
    return LAUNCH_TIME + 2 * nbytes / _COPIED_BYTES


def _time(
    problems: tuple[Problem, ...], parts: tuple[int, ...], tile: int, precision: str, limits: Limits
) -> float:
    """About the longest of three: the SMs' work, one block's, and DRAM's."""
    work, chain, moved, itemsize = 0.0, 0.0, 0, _itemsize(precision)
    for problem, count in zip(problems, parts, strict=True):
        slowdown = 1 + sum(map(_NARROW_COPIES.__getitem__, problem.alignments))
        stages = ceil_div(problem.stages(itemsize), count) * (
            _PLAIN_CORES if precision == "float32" else slowdown
        )
        work += count * problem.tiles(tile) * (stages * _STAGE_TIME[tile] + _TILE_TIME[tile])
        chain = max(chain, stages * _STAGE_LATENCY[tile] + _TILE_TIME[tile])
        moved += problem.moved_bytes(itemsize)
    return LAUNCH_TIME + float((work / limits.sms) ** 3 + chain**3 + (moved / _BYTES) ** 3) ** (1 / 3)


def _itemsize(precision: str) -> int:
    return 2 if precision.endswith("16") else 4
