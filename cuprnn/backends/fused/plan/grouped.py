"""How a launch of grouped.cu is cut up and how long it takes, beside the same work on cuBLAS."""

from collections.abc import Iterable
from typing import NamedTuple

from cuprnn._cache import cached
from cuprnn.backends.fused.plan.arithmetic import ceil_div, padded
from cuprnn.backends.fused.plan.workload import Limits

TILE, LINE = 64, 128  # a block's rows and columns, and the bytes of the depth in a stage
_LEAST_STAGES, _MOST_PARTS = 4, 64

# µs on an H200: for a block's stage at full load and alone, and for its start and its results.
_STAGE_TIME, _STAGE_LATENCY, _TILE_TIME = 0.37, 0.6, 0.92
_NARROW_COPIES = {16: 0.0, 8: 0.08, 4: 0.08, 2: 0.5}  # what a factor adds to a stage, by its alignment
_PLAIN_CORES = 3.5  # times as long in float32
LAUNCH_TIME, _LIBRARY_LAUNCH_TIME = 3, 7
# In a µs: bytes that a GEMM and a padded copy move, and the operations of an SM under cuBLAS.
_BYTES, _COPIED_BYTES = 2.5e6, 1.0e6
_LIBRARY_OPERATIONS = {"float16": 4.5e6, "bfloat16": 4.5e6, "tf32": 2.3e6, "float32": 0.5e6}


class GemmProblem(NamedTuple):
    """So many `results` (m, n), each the sum of `terms` products of depth k.

    Attributes:
        alignments: Of the factors' lines, in bytes up to 16.
    """

    m: int
    n: int
    k: int
    results: int = 1
    terms: int = 1
    alignments: tuple[int, int] = (16, 16)

    @property
    def tiles(self) -> int:
        return self.results * ceil_div(self.m, TILE) * ceil_div(self.n, TILE)

    @property
    def part_bytes(self) -> int:
        return 4 * self.results * self.m * padded(self.n)

    def stages(self, itemsize: int) -> int:
        return self.terms * ceil_div(self.k * itemsize, LINE)

    def moved_bytes(self, itemsize: int) -> int:
        return self.results * itemsize * (self.terms * self.k * (self.m + self.n) + self.m * self.n)


class Cut(NamedTuple):
    """`parts` is each problem's split-K."""

    time: float
    parts: tuple[int, ...]


@cached(1024)
def best_cut(problems: tuple[GemmProblem, ...], precision: str, room: int, limits: Limits) -> Cut:
    """`room` is the bytes that partial products may take."""
    cuts, stages = [], [problem.stages(_itemsize(precision)) for problem in problems]
    for power in range(_MOST_PARTS.bit_length()):
        depth = max(_LEAST_STAGES, ceil_div(max(stages, default=1), 1 << power))
        parts = tuple(ceil_div(own, depth) for own in stages)
        spilled = sum(count * p.part_bytes for p, count in zip(problems, parts, strict=True) if count > 1)
        if spilled <= room:
            adding = 2 * LAUNCH_TIME + 2 * spilled / _BYTES if spilled else 0
            cuts.append(Cut(_time(problems, parts, precision, limits) + adding, parts))
    return min(cuts)


def library_time(problems: Iterable[GemmProblem], calls: int, precision: str, limits: Limits) -> float:
    """On cuBLAS. A call's time includes some of the host's."""
    rate, itemsize = _LIBRARY_OPERATIONS[precision] * limits.sms, _itemsize(precision)
    return calls * _LIBRARY_LAUNCH_TIME + sum(
        max(2 * p.results * p.terms * p.m * p.n * p.k / rate, p.moved_bytes(itemsize) / _BYTES)
        for p in problems
    )


def copy_time(nbytes: int) -> float:
    return LAUNCH_TIME + 2 * nbytes / _COPIED_BYTES


def _time(problems: tuple[GemmProblem, ...], parts: tuple[int, ...], precision: str, limits: Limits) -> float:
    """About the longest of three: the SMs' work, one block's, and DRAM's."""
    work, chain, moved, itemsize = 0.0, 0.0, 0, _itemsize(precision)
    for problem, count in zip(problems, parts, strict=True):
        slowdown = 1 + sum(_NARROW_COPIES[alignment] for alignment in problem.alignments)
        stages = ceil_div(problem.stages(itemsize), count) * (
            _PLAIN_CORES if precision == "float32" else slowdown
        )
        work += count * problem.tiles * (stages * _STAGE_TIME + _TILE_TIME)
        chain = max(chain, stages * _STAGE_LATENCY + _TILE_TIME)
        moved += problem.moved_bytes(itemsize)
    return LAUNCH_TIME + float((work / limits.sms) ** 3 + chain**3 + (moved / _BYTES) ** 3) ** (1 / 3)


def _itemsize(precision: str) -> int:
    return 2 if precision.endswith("16") else 4
