"""`Batch`: how the steps of B sequences are laid out as the N rows that back ends work on."""

import functools
from typing import NamedTuple

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._cache import cached

UNMASKED, RESTARTS = 1, 2  # the bits of a row's flags, as in batch.cuh
# An upload costs the host far more than these tables do.
_SENT_TOGETHER = ("lengths", "offsets", "callers", "ranks"), ("row_positions", "position_rows")


class Bucket(NamedTuple):
    """Batches that one prepared call serves alike.

    Attributes:
        steps: T if they are `dense`. Otherwise at least the longest length, and below twice that.
        most_rows: N, rounded up to a power of two. A finer bucket would have changing lengths prepare all the
            time.
        in_order: No sequence has moved.
    """

    size: int
    steps: int
    most_rows: int
    ragged: bool
    in_order: bool
    dense: bool


class Batch:
    """Rows go step by step, and within a step by sequence, longest first. Padding has no row.

    This is PyTorch's packed order. For sequences of equal length it is simply (T, B) flattened.
    Every table is on the host; `table` gives a copy on a device.

    Attributes:
        lengths: (B,) descending. Zeros are allowed.
        order: (B,) the caller's index of each sequence, or `None` where nothing moved.
        padded_steps: The T of the caller's arrays, which may exceed `steps`.
        steps: The longest length.
        size: B.
        rows: N, the sum of the lengths.
        ragged: Whether the lengths differ.
        dense: Whether the rows are exactly the caller's (T, B) flattened.
    """

    def __init__(self, lengths: np.ndarray, order: np.ndarray | None, padded_steps: int) -> None:
        self.lengths, self.order, self.padded_steps = lengths, order, padded_steps
        self.size = size = len(lengths)
        self.steps = steps = lengths.item(0) if size else 0
        self.rows = rows = np.add.reduce(lengths).item()
        self.ragged = rows != steps * size
        self.dense = dense = order is None and rows == padded_steps * size
        most = steps if dense else (1 << steps.bit_length()) - 1, most_rows(rows)
        self.bucket = tuple.__new__(Bucket, (size, *most, self.ragged, order is None, dense))
        self._tables: dict[tuple[str, str, int], Array] = {}

    @functools.cached_property
    def batch_sizes(self) -> np.ndarray:
        """(steps,) how many sequences reach each step."""
        return self.size - self.lengths[::-1].searchsorted(np.arange(self.steps), "right")

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """(steps + 1,) the first row of each step."""
        return np.concatenate([[0], np.cumsum(self.batch_sizes)])

    @functools.cached_property
    def callers(self) -> np.ndarray:
        """(B,) like `order`, but never `None`."""
        return np.arange(self.size) if self.order is None else self.order

    @functools.cached_property
    def ranks(self) -> np.ndarray:
        """(B,) the place of each of the caller's sequences: the inverse of `callers`."""
        return np.argsort(self.callers)

    @functools.cached_property
    def row_steps(self) -> np.ndarray:
        """(N,) the step of each row."""
        return np.repeat(np.arange(self.steps), self.batch_sizes)

    @functools.cached_property
    def row_ranks(self) -> np.ndarray:
        """(N,) the sequence of each row, in sorted order."""
        return np.arange(self.rows) - self.offsets[self.row_steps]

    @functools.cached_property
    def row_callers(self) -> np.ndarray:
        """(N,) the sequence of each row, in the caller's order."""
        return self.callers[self.row_ranks]

    @functools.cached_property
    def next_rows(self) -> np.ndarray:
        """(N,) the row of the same sequence one step later, or -1 at its end."""
        later = self.offsets[self.row_steps + 1] + self.row_ranks
        return np.where(self.row_steps + 1 < self.lengths[self.row_ranks], later, -1)

    @functools.cached_property
    def row_positions(self) -> np.ndarray:
        """(N,) where each row lies in the caller's (T, B) flattened."""
        return self.row_steps * self.size + self.row_callers

    @functools.cached_property
    def position_rows(self) -> np.ndarray:
        """(T·B,) the row at each of the caller's positions, or -1 in the padding."""
        rows = np.full(self.padded_steps * self.size, -1)
        rows[self.row_positions] = np.arange(self.rows)
        return rows

    def piece(self, start: int, stop: int) -> "Batch":
        """Those steps as a batch of their own. Its rows start at `offsets[start]`."""
        return Batch((self.lengths - start).clip(0, stop - start), self.order, stop - start)

    def lengths_and_order(self) -> np.ndarray:
        """One after the other, as int32. Where there is no `order`, any numbers stand in."""
        return np.concatenate(
            (self.lengths, self.lengths if self.order is None else self.order), dtype=np.int32
        )

    def table(self, name: str, device: str) -> Array:
        """The attribute `name` as an int64 array on `device`."""
        if device == "cpu":
            return getattr(self, name)
        cupy = _arrays.cupy()
        # The upload is asynchronous, so a copy is only safe on the stream that made it.
        stream = cupy.cuda.get_current_stream()
        key = name, device, stream.ptr
        if stream.ptr and stream.is_capturing():
            return _arrays.upload_in_graph(getattr(self, name))
        if key not in self._tables:
            names = next((group for group in _SENT_TOGETHER if name in group), (name,))
            tables = [getattr(self, each) for each in names]
            joined, start = cupy.asarray(np.concatenate(tables, dtype=np.int64)), 0
            for each, table in zip(names, tables, strict=True):
                self._tables[each, device, stream.ptr] = joined[start : (start := start + len(table))]
        return self._tables[key]

    def pack(self, padded: Array) -> Array:
        """(T, B, F) with any strides, in the caller's order, as contiguous rows (N, F)."""
        flattened = _arrays.contiguous(padded).reshape(self.padded_steps * self.size, padded.shape[2])
        if self.dense:
            return flattened
        return _arrays.take_rows(flattened, self.table("row_positions", _arrays.device_of(padded)))

    def pad(self, rows: Array) -> Array:
        """Rows (N, F) as (T, B, F) in the caller's order, with zeros in the padding."""
        if not self.dense:
            rows = _arrays.take_rows(rows, self.table("position_rows", _arrays.device_of(rows)))
        return rows.reshape(self.padded_steps, self.size, rows.shape[1])

    def sort(self, state: Array) -> Array:
        """A state (L·D, B, ·) in the caller's order as a contiguous one in sorted order."""
        if self.order is None:
            return _arrays.namespace(state).ascontiguousarray(state)
        return state.take(self.table("callers", _arrays.device_of(state)), axis=1)

    def last_steps(self, counted: Array, steps: int, reverse: bool) -> tuple[Array, Array]:
        """(N, 1) the rows within each sequence's last `steps` counted ones, and (B, 1) who has no more."""
        padded = self.pad(counted).astype(np.int32)
        remaining = padded.cumsum(axis=0) if reverse else padded[::-1].cumsum(axis=0)[::-1]
        return self.pack(remaining <= steps), self.sort(padded.sum(axis=0, keepdims=True) <= steps)[0]


@cached(16)
def full_batch(steps: int, size: int) -> Batch:
    """`size` sequences of `steps` steps each."""
    return Batch(np.full(size, steps, np.int64), None, steps)


def ragged_batch(lengths: np.ndarray, padded_steps: int) -> Batch:
    """Sequences of these lengths, in the caller's order."""
    return _ragged_batch(lengths.astype(np.int64, copy=False).tobytes(), padded_steps)


@cached(4)
def _ragged_batch(length_bytes: bytes, padded_steps: int) -> Batch:
    lengths = np.frombuffer(length_bytes, np.int64)
    order = (-lengths).argsort(kind="stable")
    return Batch(lengths[order], None if is_unmoved(order) else order, padded_steps)


def is_unmoved(order: np.ndarray) -> bool:
    return order.tobytes() == _unmoved(len(order))


@cached(4)
def _unmoved(size: int) -> bytes:
    return np.arange(size).tobytes()


def most_rows(rows: int) -> int:
    """The top of their bucket."""
    return 1 << (rows - 1).bit_length() if rows > 16 else 16


def size_class(size: int) -> int:
    """B rounded up to one of 1, 2, 3, 4, 6, 8, 12, 16, 24..., so that near sizes share a timing."""
    unit = 1 << max((size - 1).bit_length() - 2, 0)
    return -(-size // unit) * unit
