"""How a layer's work is divided: among threads, and within a thread into groups, chunks and turns."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from cuprnn.backends.batch import Batch
from cuprnn.backends.cpu.native.gemm import MOST_TILE_ROWS

_THREAD_COST = 3 << 19  # multiply-adds, about 0.05 ms: what each further thread costs the caller
_RUNS_IN_A_WAKING = 16
_TURN = 1 << 30  # multiply-adds between two looks at Python's signals
_CACHED_BYTES = 256 << 10  # matrices up to this size stay in a core's own cache
_CHUNK_BYTES, _CHUNK_ROWS = 192 << 10, 256
_LEAST_TEAM_BYTES = 48 << 10  # of a step's matrices for each thread, to pay for their meeting at every GEMM
# The rest are fitted to fifteen shapes on 2 to 16 cores of a Xeon.
# For matrices of up to so many bytes, fewer rows than these take as long, since reading them sets the time.
_STREAMING_ROWS = (_CACHED_BYTES, 1), (1 << 20, 3), (math.inf, 6)
_TRAVEL, _OWN_SUMS = 4, 16  # multiply-adds for a byte from another core, and for a weight's own gradient


class Cost(NamedTuple):
    """Of a program."""

    row: int  # in multiply-adds, or their like
    loop_bytes: int  # of the matrices that every step reads
    chunk_matrix_bytes: int  # of those that every chunk reads or writes
    chunk_row_bytes: int


class Share:
    """One thread's work: some sequences in one direction, group after group.

    Attributes:
        group: The most sequences that go through the steps together.
        length: The number of its spans.
    """

    def __init__(self, batch: Batch, sequences: range, most: int, direction: int, backwards: bool) -> None:
        self.direction, self._batch, self._backwards = direction, batch, backwards
        even = math.ceil(len(sequences) / math.ceil(len(sequences) / most))
        self.group = min(even + -even % MOST_TILE_ROWS, len(sequences))
        self._firsts = np.array(sequences[:: self.group])
        self._sizes = np.minimum(sequences.stop - self._firsts, self.group)
        steps = batch.lengths[self._firsts]
        self._starts, self.length = np.cumsum(steps) - steps, int(steps.sum())

    def spans(self, first: int, most: int) -> np.ndarray:
        """As `native.kernel` takes them. All of a long sequence's would outweigh the sequence."""
        batch, indices = self._batch, np.arange(first, min(first + most, self.length))
        indices = self.length - 1 - indices if self._backwards else indices
        groups = self._starts.searchsorted(indices, "right") - 1
        table = np.empty((len(indices), 4), np.int64)
        rows, sequences, sizes, times = table.T
        sequences[:], sizes[:], times[:] = (
            self._firsts[groups],
            self._sizes[groups],
            indices - self._starts[groups],
        )
        rows[:] = sequences + (batch.offsets[times] if batch.ragged else times * batch.size)
        if batch.ragged:
            np.minimum(sizes, batch.batch_sizes[times] - sequences, out=sizes)
        return table


class Division(NamedTuple):
    """Attributes:
    threads: How many take part.
    by_units: They divide each GEMM's columns, and not the shares.
    group: The largest of the shares'.
    turn: The most spans in one call of the kernel.
    """

    shares: tuple[Share, ...]
    threads: int
    by_units: bool
    group: int
    chunk_rows: int
    turn: int

    @property
    def gemm_shares(self) -> int:
        return self.threads if self.by_units else 1


def threads_for(cost: Cost, size: int, rows: int, directions: int, allowed: int) -> tuple[int, int, bool]:
    """The number of threads, the shares of each direction, and `by_units`."""
    threads = max(1, min(allowed, math.isqrt(directions * rows * cost.row // _THREAD_COST)))
    if threads == 1:
        return 1, 1, False
    in_loop, outside = cost.loop_bytes / 4, cost.chunk_matrix_bytes / 4
    least = next(count for most_bytes, count in _STREAMING_ROWS if cost.loop_bytes <= most_bytes)

    def step_time(parts: int) -> float:
        own, sums = size / parts, (parts > 1) * _OWN_SUMS * outside * size / rows
        return max(own, least) * in_loop + own * (cost.row - in_loop) + sums

    most_parts = max(1, min(threads // directions, size))
    parts = most_parts if step_time(most_parts) < step_time(1) else 1
    # A team's leader runs the cell alone, on sums that lie in the others' caches.
    team = min(threads, (cost.loop_bytes or cost.chunk_matrix_bytes) // _LEAST_TEAM_BYTES)
    alone = cost.row - in_loop - outside + _TRAVEL * cost.chunk_row_bytes
    if team > 1 and directions * size * ((in_loop + outside) / team + alone) < step_time(parts):
        return team, 1, True
    return min(threads, parts * directions), parts, False


def divide(cost: Cost, batch: Batch, backwards: tuple[bool, ...], allowed: int, repeats: bool) -> Division:
    """Args:
    backwards: Whether each direction starts at the last step.
    repeats: Runs follow each other closely, so that the helpers stay awake and less work pays for them.
    """
    size = int(np.count_nonzero(batch.lengths))
    rows = batch.rows * (_RUNS_IN_A_WAKING if repeats else 1)
    threads, parts, by_units = threads_for(cost, size, rows, len(backwards), allowed)
    most = 24 if cost.loop_bytes <= _CACHED_BYTES else 96
    cuts = [0, size]
    if parts > 1:  # they get about as many rows each
        middles = np.cumsum(batch.lengths[:size]) - batch.lengths[:size] / 2
        cuts = sorted(set(np.searchsorted(middles, np.linspace(0, batch.rows, parts + 1)).tolist()))
    shares = tuple(
        Share(batch, range(*ends), most, direction, reverse)
        for direction, reverse in enumerate(backwards)
        for ends in itertools.pairwise(cuts)
    )
    group = max(share.group for share in shares)
    # A chunk stays in the cache, unless it takes more rows to pay for fetching the matrices.
    fitting = _CHUNK_ROWS if cost.chunk_matrix_bytes > _CACHED_BYTES else _CHUNK_BYTES // cost.chunk_row_bytes
    chunk_rows = min(max(group, min(fitting, _CHUNK_ROWS), 48), batch.rows)
    per_chunk = chunk_rows // group
    turn = per_chunk * min(max(1, _TURN // (cost.row * chunk_rows)), 64)
    turn = min(turn, max(1, 8 * _TURN // (cost.row * max(group, 8))))  # even a chunk may take too long
    return Division(shares, threads, by_units, group, chunk_rows, turn)
