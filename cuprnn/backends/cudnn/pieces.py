"""Cutting sequences in time: where they are too long for one call, and for a truncated gradient.

Only a net of one direction can be cut.
"""

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.backends.batch import Batch
from cuprnn.backends.cudnn import batch_cache, call
from cuprnn.backends.cudnn.descriptors import Net
from cuprnn.backends.cudnn.plan import StatePair

Saved = list[call.Saved]


def forward(
    net: Net, weights: Array, batch: Batch, x: Array, state: StatePair, train: bool
) -> tuple[Array, StatePair, Saved]:
    """`call.forward` for any number of steps."""
    ys, saved = [], []
    for piece, rows in divide(net, batch):
        y, state, kept = call.forward(net, weights, piece, _rows(x, rows), state, train)
        ys.append(y)
        saved.append(kept)
    return _joined(ys), state, saved


def backward(
    weights: Array,
    batch: Batch,
    saved: Saved,
    dy: Array,
    dstate: StatePair,
    dweights: Array | None,
    retain: bool,
) -> tuple[Array, StatePair]:
    """`call.backward` for any number of steps."""
    dxs = []
    for (piece, rows), kept in zip(divide(saved[0].plan.net, batch)[::-1], saved[::-1], strict=True):
        dx, dstate = call.backward(weights, piece, kept, _rows(dy, rows), dstate, dweights, retain)
        dxs.append(dx)
    return _joined(dxs[::-1]), dstate


def truncated_backward(
    net: Net, weights: Array, batch: Batch, x: Array, start: StatePair,
    dy: Array, dstate: StatePair, dweights: Array | None, steps: int,
) -> tuple[Array, StatePair]:  # fmt: skip
    """The gradient through each sequence's last `steps` steps, which the longest exceeds.

    cuDNN cannot stop early, so the steps before are run again for their state, and the rest for a tape.
    """
    device = _arrays.device_of(x)
    head, tail = batch_cache.get(batch, ("last", steps), lambda: head_and_tail(batch, steps))
    x_head = _arrays.take_rows(x, rows_within(batch, head, None, device))
    _, state, _ = forward(net, weights, head, x_head, start, train=False)
    window = rows_within(batch, tail, head, device)
    _, _, kept = forward(net, weights, tail, _arrays.take_rows(x, window), state, train=True)
    dx_tail, dstate = backward(weights, tail, kept, _arrays.take_rows(dy, window), dstate, dweights, False)
    return _arrays.take_rows(dx_tail, rows_of_tail(batch, head, tail, device)), dstate


def divide(net: Net, batch: Batch) -> list[tuple[Batch, slice | None]]:
    """Stretches of time that each fit one call, with their rows. `None` is all rows."""
    most = net.most_steps(batch.size)
    if batch.steps <= most:
        return [(batch, None)]
    return batch_cache.get(batch, ("every", most), lambda: stretches(batch, most))


def stretches(batch: Batch, steps: int) -> list[tuple[Batch, slice | None]]:
    found: list[tuple[Batch, slice | None]] = []
    for start in range(0, batch.steps, steps):
        piece, first = _batch_of((batch.lengths - start).clip(0, steps)), int(batch.offsets[start])
        found.append((piece, slice(first, first + piece.rows)))
    return found


def head_and_tail(batch: Batch, steps: int) -> tuple[Batch, Batch]:
    """All but each sequence's last `steps` steps, and those. Both keep the order of the sequences."""
    tail = np.minimum(batch.lengths, steps)
    return _batch_of(batch.lengths - tail), _batch_of(tail)


def rows_within(batch: Batch, piece: Batch, before: Batch | None, device: str) -> Array:
    """The row in `batch` of each row of `piece`, whose sequences continue those of `before`."""
    steps, ranks = piece.table("row_steps", device), piece.table("row_ranks", device)
    if before is not None:
        steps = steps + before.table("lengths", device)[ranks]
    return batch.table("offsets", device)[steps] + ranks


def rows_of_tail(batch: Batch, head: Batch, tail: Batch, device: str) -> Array:
    """The row in `tail` of each row of `batch`, or -1 for a row of `head`."""
    ranks = batch.table("row_ranks", device)
    steps = batch.table("row_steps", device) - head.table("lengths", device)[ranks]
    xp = _arrays.namespace(ranks)
    return xp.where(steps < 0, -1, tail.table("offsets", device)[xp.maximum(steps, 0)] + ranks)


def flip(batch: Batch, rows: Array) -> Array:
    """`rows` with each sequence back to front."""
    device = _arrays.device_of(rows)
    ranks = batch.table("row_ranks", device)
    steps = batch.table("lengths", device)[ranks] - 1 - batch.table("row_steps", device)
    return _arrays.take_rows(rows, batch.table("offsets", device)[steps] + ranks)


def _batch_of(lengths: np.ndarray) -> Batch:
    return Batch(lengths, None, int(lengths[0]))


def _rows(array: Array, rows: slice | None) -> Array:
    return array if rows is None else array[rows]


def _joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else _arrays.cupy().concatenate(arrays)
