"""How a layer's work is divided: among threads, and within a thread into groups, chunks and turns."""

import itertools
from typing import NamedTuple

import numpy as np

from cuprnn.backends.batch import Batch

_LEAST_SHARE = 4 << 20  # multiply-adds, about 0.1 ms: what it takes to wake a thread
_TURN = 1 << 30  # multiply-adds between two looks at Python's signals
_CACHED_BYTES = 256 << 10  # matrices up to this size stay in a core's own cache
_CHUNK_BYTES = 192 << 10
_LEAST_TEAM_BYTES = 96 << 10


class Cost(NamedTuple):
    """Of a program."""

    row: int  # in multiply-adds, or their like
    loop_bytes: int  # of the matrices that every step reads
    chunk_matrix_bytes: int  # of those that every chunk reads or writes
    chunk_row_bytes: int


class Share(NamedTuple):
    """One thread's work. `spans` are as `native.kernel` takes them."""

    direction: int
    spans: np.ndarray


class Division(NamedTuple):
    """Attributes:
    threads: How many take part.
    by_units: They divide each GEMM's columns, and not the shares.
    group: The most sequences that go through the steps together.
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
    threads = max(1, min(allowed, directions * rows * cost.row // _LEAST_SHARE))
    # A thread that streams the matrices from afar needs several sequences to use them on.
    parts = max(1, min(threads // directions, size // (1 if cost.loop_bytes <= _CACHED_BYTES else 6)))
    matrix_bytes = cost.loop_bytes or cost.chunk_matrix_bytes
    team = min(threads, 2 * matrix_bytes // _LEAST_TEAM_BYTES)
    if 2 * team > 3 * parts * directions:
        return team, 1, True
    return min(threads, parts * directions), parts, False


def divide(cost: Cost, batch: Batch, backwards: tuple[bool, ...], allowed: int) -> Division:
    """`backwards` says of each direction whether it starts at the last step."""
    size = int(np.count_nonzero(batch.lengths))
    threads, parts, by_units = threads_for(cost, size, batch.rows, len(backwards), allowed)
    most = 24 if cost.loop_bytes <= _CACHED_BYTES else 96
    # Parts have about as many rows each.
    middles = np.cumsum(batch.lengths[:size]) - batch.lengths[:size] / 2
    cuts = sorted(set(np.searchsorted(middles, np.linspace(0, batch.rows, parts + 1)).tolist()))
    tables = [_spans(batch, first, last, most) for first, last in itertools.pairwise(cuts)]
    shares = tuple(
        Share(direction, np.ascontiguousarray(table[::-1] if reverse else table))
        for direction, reverse in enumerate(backwards)
        for table in tables
    )
    group = max(int(table[0, 2]) for table in tables)
    fitting = 256 if cost.chunk_matrix_bytes > _CACHED_BYTES else _CHUNK_BYTES // cost.chunk_row_bytes
    chunk_rows = min(max(group, min(fitting, 256), 48), batch.rows)
    per_chunk = chunk_rows // group
    turn = per_chunk * min(max(1, _TURN // (cost.row * chunk_rows)), 64)
    turn = min(turn, max(1, 8 * _TURN // (cost.row * max(group, 8))))  # even a chunk may take too long
    return Division(shares, threads, by_units, group, chunk_rows, turn)


def _spans(batch: Batch, first: int, last: int, most: int) -> np.ndarray:
    """Those of these sequences, group after group."""
    group = -(-(last - first) // -(-(last - first) // most))
    group += -group % 6 if group < last - first else 0  # whole tiles
    tables = []
    for start in range(first, last, group):
        steps = int(batch.lengths[start])
        table = np.empty((steps, 4), np.int64)
        table[:, 0], table[:, 1], table[:, 3] = batch.offsets[:steps] + start, start, np.arange(steps)
        table[:, 2] = np.minimum(batch.batch_sizes[:steps], min(start + group, last)) - start
        tables.append(table)
    return np.concatenate(tables)
