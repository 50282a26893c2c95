"""How a layer's work is divided: among threads, and within a thread into groups, chunks and turns."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from cuprnn._cache import cached
from cuprnn._compiler import graph
from cuprnn.backends.batch import Batch, Bucket, size_class
from cuprnn.backends.cpu.loop_nest import LoopNest
from cuprnn.backends.cpu.native.gemm import MOST_DOT_ROWS, MOST_TILE_ROWS
from cuprnn.backends.cpu.scan_plan import ScanPlan, domain_of, elements
from cuprnn.backends.cpu.schedule import Gemm, Map
from cuprnn.backends.interface import Scalars, Task
from cuprnn.backends.nests.fusion import Nest

MOST_SUMMED_ROWS = 1 << 13  # after so many, a float32 sum moves into a float64 one
_THREAD_COST = 3 << 19  # multiply-adds, about 0.05 ms: what each further thread costs the caller
_OPERATION_COST = 8  # an element-wise operation takes about as long as so many of a GEMM's multiply-adds
LEAST_SHARED_WORK = 1 << 16  # multiply-adds of a scan's nest for each thread of a team
_MEETING = 1 << 16  # what each doubling of a team loses at each nest
_NODE_COST = 3  # of a nest's graph, whose loads count too
_RUNS_IN_A_WAKING = 16
_MOVED_BY_A_THREAD = 1 << 13
_TURN = 1 << 30  # multiply-adds between two looks at Python's signals
_LOOPS_IN_A_ROW = 16  # about so many run between two such looks of a command list
_CACHED_BYTES = 256 << 10  # matrices up to this size stay in a core's own cache
_CHUNK_BYTES, _CHUNK_ROWS = 192 << 10, 256
_LEAST_TEAM_BYTES = 48 << 10  # of a step's matrices for each thread, to pay for their meeting at every GEMM
# The rest are fitted to fifteen shapes on 2 to 16 cores of a Xeon.
# For matrices of up to so many bytes, fewer rows than these take as long, since reading them sets the time.
_STREAMING_ROWS = (_CACHED_BYTES, 1), (1 << 20, 3), (math.inf, 6)
_TRAVEL, _OWN_SUMS = 4, 16  # multiply-adds for a byte from another core, and for a weight's own gradient


class Cost(NamedTuple):
    """Of a loop nest."""

    row: int  # in multiply-adds, or their like
    loop_bytes: int  # of the matrices that every step reads
    chunk_matrix_bytes: int  # of those that every chunk reads or writes
    chunk_row_bytes: int


class Division(NamedTuple):
    """A share is one thread's work: some sequences of one member in one direction.

    Attributes:
        threads: How many take part.
        members: How many of an ensemble's run at once.
        parts: The shares of each member and direction.
        team: The threads that work on each share. They divide each GEMM.
        shares_maps: They divide a step's rows for the element-wise work too.
        group: The most sequences that go through the steps together.
        is_cut: There may be more than one group.
        turn: The most chunks in one call of the kernel, if the loop `is_long`.
    """

    threads: int
    members: int
    parts: int
    team: int
    shares_maps: bool
    group: int
    is_cut: bool
    chunk_rows: int
    turn: int
    is_long: bool

    @property
    def summary(self) -> str:
        ways = {"units": self.team > 1, "sequences": self.parts > 1, "members": self.members > 1}
        over = next((way for way, applies in ways.items() if applies), "directions")
        return f"{self.threads} threads, over {over}" if self.threads > 1 else "1 thread"

    def shares(self, batch: Batch, _: Scalars) -> Iterator[int]:
        """For each part: its first sequence, where it stops, its group, and 1 unless it is empty."""
        cuts = [batch.size * part // self.parts for part in range(self.parts + 1)]
        if batch.ragged and self.parts > 1:  # they get about as many rows each
            middles = np.cumsum(batch.lengths) - batch.lengths / 2
            cuts = np.searchsorted(middles, np.arange(self.parts + 1) * batch.rows / self.parts).tolist()
        cuts = sorted(set(cuts))
        for first, stop in itertools.pairwise(cuts):
            even = math.ceil((stop - first) / math.ceil((stop - first) / self.group))
            yield from (first, stop, min(even + -even % MOST_TILE_ROWS, self.group), 1)
        yield from (0, 0, 0, 0) * (self.parts + 1 - len(cuts))


def coarser(bucket: Bucket) -> Bucket:
    """One that serves other sizes and numbers of steps too. Its `most_rows` is closer, where that matters."""
    size, steps, rows = size_class(bucket.size), bucket.steps, bucket.most_rows
    steps, rows = (
        (steps, min(size * steps, rows)) if steps == 1 or size * steps <= MOST_DOT_ROWS else (rows, rows)
    )
    return bucket._replace(size=size, steps=steps, most_rows=rows, ragged=not bucket.dense)


def threads_to_move(elements: int) -> int:
    return max(1, elements // _MOVED_BY_A_THREAD)


def divide(nest: LoopNest, bucket: Bucket, task: Task, allowed: int, repeats: bool) -> Division:
    """With `repeats`, runs follow each other closely, so the helpers stay awake and less work pays."""
    cost, directions, size, rows = _cost_of(nest), task.spec.directions, bucket.size, bucket.most_rows
    threads, rounds, members = _over_members(cost.row, bucket, task, allowed, repeats)
    parts, team, shares_maps = _over_threads(cost, size, _likely_rows(bucket), members * directions, threads)
    threads = min(threads, members * directions * parts * team)
    most = 24 if cost.loop_bytes <= _CACHED_BYTES else 96
    group = min(most, math.ceil(size / parts) if bucket.dense else size)
    # A chunk stays in the cache, unless it takes more rows to pay for fetching the matrices.
    fitting = _CHUNK_ROWS if cost.chunk_matrix_bytes > _CACHED_BYTES else _CHUNK_BYTES // cost.chunk_row_bytes
    steps = 8 * _TURN // (cost.row * max(group, 8))  # even a chunk may take too long
    chunk_rows = max(group, min(max(fitting, 48), _CHUNK_ROWS, rows, steps * group))
    turn = min(max(1, _TURN // (cost.row * chunk_rows)), 64)
    in_a_row = min(task.spec.num_layers * rounds, _LOOPS_IN_A_ROW)
    is_cut, is_long = group < size or parts > 1, in_a_row * rows * cost.row > _TURN or rows > MOST_SUMMED_ROWS
    return Division(threads, members, parts, team, shares_maps, group, is_cut, chunk_rows, turn, is_long)


def divide_scan(plan: ScanPlan, bucket: Bucket, task: Task, allowed: int, repeats: bool) -> Division:
    """Its chunk is one step of a group. Outside the loop, the threads of all its shares are one team."""
    sizes, size, itemsize, body = task.sizes, bucket.size, plan.itemsize, plan.phases["body"]

    def work(nests: Iterable[Nest]) -> int:
        own = (nest for nest in nests if nest.shape[0] == graph.ROWS or graph.ROWS in domain_of(nest))
        return sum(elements(domain_of(nest), sizes) * weight_of(nest) for nest in own) * itemsize // 4

    row, in_loop = work(itertools.chain(*plan.phases.values())), work(body) or 1
    threads, rounds, members = _over_members(row, bucket, task, allowed, repeats)
    # A matrix that each sequence uses many times in a step needs no further rows to pay for its reading.
    gemms = [nest for nest in body if nest.combine == "gemm" and elements(nest.shape[:-2], sizes) == 1]
    streamed, loops = work(gemms), members * task.spec.directions

    def step_time(parts: int, team: int) -> float:
        least = next(count for most_bytes, count in _STREAMING_ROWS if 4 * streamed / team <= most_bytes)
        own, meetings = math.ceil(size / parts), len(body) * _MEETING * math.log2(team)
        # The other nests gain less from a team, since their values travel between its caches.
        return max(own, least) * streamed / team + own * (in_loop - streamed) / math.sqrt(team) + meetings

    each = max(1, threads // loops)
    choices = [(parts, team) for parts in range(min(each, size), 0, -1) for team in (1, each // parts)]
    parts, team = min(choices, key=lambda choice: step_time(*choice))
    fitting = _CHUNK_BYTES // (itemsize * sum(elements(shape, sizes) for shape in plan.private.values()))
    most = 96 if 4 * streamed > _CACHED_BYTES else min(24, max(fitting, MOST_TILE_ROWS if gemms else 1))
    group = min(most, math.ceil(size / parts) if bucket.dense else size)
    is_long = min(task.spec.num_layers * rounds, _LOOPS_IN_A_ROW) * bucket.most_rows * in_loop > _TURN
    threads, turn = min(threads, loops * parts * team), max(1, _TURN // (in_loop * group))
    return Division(
        threads, members, parts, team, True, group, group < size or parts > 1, group, turn, is_long
    )


def weight_of(nest: Nest) -> int:
    """Of an element of its domain, in multiply-adds."""
    return 1 if nest.combine == "gemm" else _NODE_COST * _operations_in(*nest.terms)


@cached(4096)
def _operations_in(*terms: graph.Node) -> int:
    return sum(node.op not in graph.VIEWS for node in graph.walk(terms))


def _over_members(row: int, bucket: Bucket, task: Task, allowed: int, repeats: bool) -> tuple[int, int, int]:
    """The threads that so much work in a row pays for, the rounds of an ensemble, and the members in each."""
    rows = (_RUNS_IN_A_WAKING if repeats else 1) * task.members * task.spec.directions * _likely_rows(bucket)
    threads = max(1, min(allowed, math.isqrt(rows * row // _THREAD_COST)))
    rounds = math.ceil(task.members / max(1, threads // task.spec.directions))
    return threads, rounds, math.ceil(task.members / rounds)


@cached()
def _cost_of(nest: LoopNest) -> Cost:
    def size(matrices: list[graph.Node]) -> int:
        return sum(matrix.shape[0] * padded(matrix.width) for matrix in matrices)

    padded, itemsize = nest.layout.padded, nest.layout.itemsize
    in_loop = size([each.matrix for each in nest.loop_body if isinstance(each, Gemm)])
    outside = size([each.matrix for each in (*nest.ahead, *nest.behind)])
    outside += size([each.value for each in nest.matrix_gradients])
    operations = sum(
        padded(each.width) * len(graph.walk([store.value for store in each.stores], each.sources))
        for each in nest.loop_body
        if isinstance(each, Map)
    )
    row = (in_loop + outside + _OPERATION_COST * operations) * itemsize // 4
    return Cost(row, in_loop * itemsize, outside * itemsize, nest.chunk.width * itemsize)


def _likely_rows(bucket: Bucket) -> int:
    return bucket.most_rows if bucket.steps < bucket.most_rows else bucket.most_rows * 3 // 4 or 1


def _over_threads(cost: Cost, size: int, rows: int, loops: int, threads: int) -> tuple[int, int, bool]:
    """How many serve so many loops at once, the shares of each loop, and `by_units`."""
    in_loop, outside = cost.loop_bytes / 4, cost.chunk_matrix_bytes / 4
    least = next(count for most_bytes, count in _STREAMING_ROWS if cost.loop_bytes <= most_bytes)

    def step_time(parts: int) -> float:
        own, sums = size / parts, (parts > 1) * _OWN_SUMS * outside * size / rows
        return max(own, least) * in_loop + own * (cost.row - in_loop) + sums

    most_parts = max(1, min(threads // loops, size))
    parts = most_parts if step_time(most_parts) < step_time(1) else 1
    # A team's leader runs the cell alone, on sums that lie in the others' caches.
    team = min(threads // loops, (cost.loop_bytes or cost.chunk_matrix_bytes) // _LEAST_TEAM_BYTES)
    alone = cost.row - in_loop - outside + _TRAVEL * cost.chunk_row_bytes
    if team > 1 and size * ((in_loop + outside) / team + alone) < step_time(parts):
        return 1, team, size > 1
    return parts, 1, False
