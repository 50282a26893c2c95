"""Cutting sequences in time: where they are too long for one call, and for a truncated gradient.

Only a net of one direction can be cut.
"""

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._cache import cached
from cuprnn.backends.batch import Batch
from cuprnn.backends.cudnn import call
from cuprnn.backends.cudnn.descriptors import Net
from cuprnn.backends.cudnn.plan import StatePair


def forward(
    net: Net, weights: Array, batch: Batch, x: Array, state: StatePair, y: Array, train: bool
) -> tuple[StatePair, list[call.Saved]]:
    """`call.forward` for any number of steps."""
    saved = []
    for piece, rows in divide(batch, net.most_steps(batch.size)):
        state, kept = call.forward(net, weights, piece, x[rows], state, y[rows], train)
        saved.append(kept)
    return state, saved


def backward(
    weights: Array, batch: Batch, saved: list[call.Saved], dy: Array, dstate: StatePair,
    dx: Array, dweights: Array | None, retain: bool,
) -> StatePair:  # fmt: skip
    """`call.backward` for any number of steps."""
    stretches = divide(batch, saved[0].plan.net.most_steps(batch.size))
    for (piece, rows), kept in zip(stretches[::-1], saved[::-1], strict=True):
        dstate = call.backward(weights, piece, kept, dy[rows], dstate, dx[rows], dweights, retain)
    return dstate


def truncated_backward(
    weights: Array, batch: Batch, saved: list[call.Saved], dy: Array, dstate: StatePair,
    dweights: Array | None, steps: int,
) -> tuple[Array, StatePair]:  # fmt: skip
    """dx and the state's gradient through each sequence's last `steps` steps, which the longest exceeds.

    cuDNN cannot stop early, so the steps before are run again for their state, and the rest for a tape.
    """
    first = saved[0]
    x = first.x if len(saved) == 1 else _arrays.cupy().concatenate([each.x for each in saved])
    net, (head, tail) = first.plan.net, head_and_tail(batch, steps)

    def run(piece: Selection, state: StatePair, train: bool) -> tuple[StatePair, list[call.Saved]]:
        y = net.empty_rows(piece.rows, net.output_size)
        return forward(net, weights, piece, piece.taken(x), state, y, train)

    _, kept = run(tail, run(head, (first.h, first.c), train=False)[0], train=True)
    dx = net.empty_rows(tail.rows, net.input_size)
    dstate = backward(weights, tail, kept, tail.taken(dy), dstate, dx, dweights, retain=False)
    return tail.put_back(dx), dstate


def divide(batch: Batch, steps: int) -> list[tuple[Batch, slice]]:
    """Stretches of time of up to so many steps, with their rows."""
    if batch.steps <= steps:
        return [(batch, slice(None))]
    found = []
    for start in range(0, batch.steps, steps):
        piece, first = batch.piece(start, min(start + steps, batch.steps)), int(batch.offsets[start])
        found.append((piece, slice(first, first + piece.rows)))
    return found


class Selection(Batch):
    """`lengths` steps of each sequence of `whole`, from its step `first` on, in the same order."""

    def __init__(self, whole: Batch, lengths: np.ndarray, first: np.ndarray, stride: int = 1) -> None:
        super().__init__(lengths, None, int(lengths[0]))
        self.sources = whole.offsets[first[self.row_ranks] + stride * self.row_steps] + self.row_ranks
        self.places = np.full(whole.rows, -1)
        self.places[self.sources] = np.arange(self.rows)

    def taken(self, rows: Array) -> Array:
        return _arrays.take_rows(rows, self.table("sources", _arrays.device_of(rows)))

    def put_back(self, rows: Array) -> Array:
        """The rows of `whole`, with zeros for the other steps."""
        return _arrays.take_rows(rows, self.table("places", _arrays.device_of(rows)))


@cached(4)
def head_and_tail(batch: Batch, steps: int) -> tuple[Selection, Selection]:
    """All but each sequence's last `steps` steps, and those."""
    head = np.maximum(batch.lengths - steps, 0)
    return Selection(batch, head, 0 * head), Selection(batch, batch.lengths - head, head)


@cached(4)
def flipped(batch: Batch) -> Selection:
    """Each sequence back to front."""
    return Selection(batch, batch.lengths, batch.lengths - 1, stride=-1)
