"""`Arguments`: the caller's buffers as arrays, and a piece's share of them."""

import math
from collections.abc import Iterable, Mapping

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._compiler.graph import ROWS
from cuprnn._layout import layout_of, learned_key
from cuprnn._steps import state_names
from cuprnn.backends.batch import Batch
from cuprnn.backends.interface import Task
from cuprnn.backends.passes.ir import POSITIONS, Buffer

IN_TIME = ROWS, POSITIONS
"""The `Buffer.rows` of those that are cut into pieces."""


class Arguments:
    """An ensemble's piece is not contiguous, and so is copied.

    Args:
        forms: Of every buffer that a signature may name.

    Attributes:
        arrays: By their names. Those in time are (members or 1, rows, columns).
    """

    def __init__(
        self, task: Task, forms: Mapping[str, Buffer], arrays: Mapping[str, Array], batch: Batch
    ) -> None:
        self._task, self._forms, self._batch = task, forms, batch
        self._xp, self._spare = _arrays.namespace_on(task.device), dict[str, Array]()
        self.arrays = {
            name: array.reshape(self._shape(name, batch)) if forms[name].rows in IN_TIME else array
            for name, array in arrays.items()
        }

    def read(self, name: str, start: int, piece: Batch) -> Array:
        if self._forms[name].rows not in IN_TIME:
            return self.arrays[name]
        share = self.share(name, start, piece)
        if share.flags.c_contiguous:
            return share
        (copy := self.spare(name, piece))[...] = share
        return copy

    def target(self, name: str, start: int, piece: Batch) -> Array:
        """Where a piece is to write a result. `store` must follow."""
        if name in self.arrays and (share := self.share(name, start, piece)).flags.c_contiguous:
            return share
        return self.spare(name, piece)

    def store(self, name: str, start: int, piece: Batch) -> None:
        if name in self.arrays and not (share := self.share(name, start, piece)).flags.c_contiguous:
            share[...] = self.spare(name, piece)

    def share(self, name: str, start: int, piece: Batch) -> Array:
        """A view."""
        first = self._first_row(name, start)
        return self.arrays[name][:, first : first + self._shape(name, piece)[1]]

    def spare(self, name: str, piece: Batch) -> Array:
        """An array for a piece of that buffer. The next piece gets the same memory."""
        shape = self._shape(name, piece)
        if name not in self._spare or len(self._spare[name]) < math.prod(shape):
            self._spare[name] = self._xp.empty(math.prod(shape), self._forms[name].dtype)
        return self._spare[name][: math.prod(shape)].reshape(shape)

    def clear_padding(self, names: Iterable[str]) -> None:
        """Of results, after the longest sequence, where no piece is."""
        for name in names if self._batch.steps < self._batch.padded_steps else ():
            if name in self.arrays:
                self.arrays[name][:, self._first_row(name, self._batch.steps) :].fill(0)

    def flags(self, name: str) -> Array:
        """The mask or the resets as (members or 1, T, B)."""
        array = self.arrays[name]
        return array.reshape(len(array), self._batch.padded_steps, self._batch.size)

    def learned(self, index: int, flat: Array | None = None) -> Array:
        """A view (members, L, D, 1, ·) of a learned state in the weights, or in another flat vector."""
        task, layout = self._task, layout_of(self._task.spec)
        key = learned_key(state_names(task.spec)[index])
        if flat is None and "w" not in self.arrays:
            found = self.arrays[f"w.{key}"]
        else:
            whole = self.arrays["w"] if flat is None else flat
            found = whole.reshape(task.members, layout.size)[
                :, layout.slots[key].offset : layout.slots[key].end
            ]
        return found.reshape(task.members, task.spec.num_layers, task.spec.directions, 1, -1)

    def _shape(self, name: str, batch: Batch) -> tuple[int, int, int]:
        form = self._forms[name]
        rows = batch.rows if form.rows == ROWS else batch.padded_steps * batch.size
        return 1 if form.shared else self._task.members, rows, form.blocks * form.width

    def _first_row(self, name: str, step: int) -> int:
        return int(self._batch.offsets[step]) if self._forms[name].rows == ROWS else step * self._batch.size
