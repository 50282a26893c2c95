"""`InPieces`: inference on a large ragged batch, cut in time so that only one piece's feeds are held.

A dense batch gets the same from a wavefront.
"""

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import cast

import numpy as np

from cuprnn.backends.batch import Batch, most_rows
from cuprnn.backends.fused.executable import Launches, launches_for
from cuprnn.backends.fused.planner import Planner
from cuprnn.backends.fused.schedule import ALIGNED, Shape
from cuprnn.backends.interface import Executable, Memory, Saved, Scalars, Signature, Storage, Task
from cuprnn.backends.passes.ir import POSITIONS, SEQUENCES

MOST_FEED_BYTES = 256 << 20  # large, since each further piece repeats every launch


def executable_for(planner: Planner, signature: Signature, shape: Shape) -> Executable:
    whole = launches_for(planner, signature, shape, ALIGNED)
    holds_feeds = len(whole.lowered.scope.schedule.inside) < len(planner.layers)
    if planner.obstacle or not (shape.ragged and holds_feeds and _can_be_cut(planner.task, signature)):
        return whole
    rows = MOST_FEED_BYTES // max(1, planner.layers[0].arrays.by_name["slots"].row_bytes)
    return InPieces(planner, signature, shape, whole, rows) if shape.most_rows > rows else whole


def _can_be_cut(task: Task, signature: Signature) -> bool:
    """Whether time runs forward, and the final states carry all that the next piece needs."""
    spec = task.spec
    if task.mode != "infer" or spec.bidirectional or spec.reverse or spec.ensemble or spec.learned_state:
        return False
    return not task.narrow_states and (not task.needs_exact_h or "final[exact]" in signature.buffers)


class InPieces:
    """An `Executable`. Each piece but the first starts from the final states, and moves them on in place."""

    backend = "fused"

    def __init__(
        self, planner: Planner, signature: Signature, shape: Shape, whole: Launches, rows: int
    ) -> None:
        self._planner, self._signature, self._shape, self._rows = planner, signature, shape, rows
        self._arguments = whole.lowered.scope.described.arguments
        self.describe, self.listing = whole.describe, whole.listing
        self.tape_bytes, self.other_bytes = whole.tape_bytes, whole.other_bytes

    def workspace_bytes(self, batch: Batch) -> int:
        pieces = (piece for _, piece in self._pieces(batch))
        return max(self._launches(self._signature, piece).workspace_bytes(piece) for piece in pieces)

    def run(
        self, memory: Memory, batch: Batch, buffers: Sequence[Storage], scalars: Scalars, saved: Saved | None
    ) -> Saved:
        addresses = dict(zip(self._signature.buffers, map(memory.address, buffers), strict=True))

        def address(buffer: Storage) -> int:
            return buffer if isinstance(buffer, int) else memory.address(buffer)

        own = SimpleNamespace(address=address, allocate=memory.allocate, stream=memory.stream)
        for start, piece in self._pieces(batch):
            moved = dict(addresses)
            for name, buffer in self._arguments.items():
                if buffer.rows not in (1, SEQUENCES):
                    row = start * batch.size if buffer.rows == POSITIONS else int(batch.offsets[start])
                    moved[name] += row * buffer.row_bytes
                elif start and name.startswith("final"):
                    moved[name.replace("final", "initial")] = moved[name]
            launches = self._launches(self._signature._replace(buffers=tuple(moved)), piece)
            now = scalars._replace(first_step=scalars.first_step + start)
            saved = launches.run(cast(Memory, own), piece, [*moved.values()], now, None)
        return cast(Saved, saved)

    def _launches(self, signature: Signature, piece: Batch) -> Launches:
        shape = self._shape._replace(most_rows=most_rows(piece.rows))
        return launches_for(self._planner, signature, shape, ALIGNED)

    def _pieces(self, batch: Batch) -> list[tuple[int, Batch]]:
        """With their first steps. They have about as many rows each, and the last has the padding."""
        count = -(-batch.rows // self._rows)
        first_rows = np.arange(count) * batch.rows // count
        starts = np.unique(batch.offsets.searchsorted(first_rows, "right") - 1).tolist()
        return [(a, batch.piece(a, b)) for a, b in itertools.pairwise([*starts, batch.padded_steps])]
