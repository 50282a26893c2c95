"""`InSlices`: a large ensemble, some members at a time.

Each member has commands of its own, which take far more memory than a small member does. So those of one
slice serve all the others.
"""

from collections.abc import Sequence

import numpy as np

from cuprnn._arrays import Array
from cuprnn.backends.batch import Batch, Bucket
from cuprnn.backends.cpu.executable import executable_for
from cuprnn.backends.interface import Memory, Saved, Scalars, Signature, Storage, Task
from cuprnn.backends.memory import memory_on
from cuprnn.spec import with_ensemble

MOST_MEMBERS = 256


def sliced(task: Task) -> tuple[int, Task]:
    """How many slices there are, and the task of the first. Only the last may be smaller."""
    count = -(-task.members // MOST_MEMBERS)
    return count, _with_members(task, -(-task.members // count)) if count > 1 else task


class InSlices:
    """An `interface.Executable`. The slices' tapes lie one after the other."""

    backend = "cpu"

    def __init__(self, task: Task, signature: Signature, bucket: Bucket) -> None:
        self._task, self._names = task, signature.buffers
        self._count, first = sliced(task)
        self._firsts = range(0, task.members, first.members)
        last = _with_members(task, task.members - self._firsts[-1])
        self._whole, self._last = (executable_for(each, signature, bucket) for each in (first, last))
        self._shared = {"x", "mask", "reset"} - set(signature.own) | {"seal"}
        self._shared |= {each.buffer for each in task.given}
        self._sums_dx = "x" in self._shared and "dx" in self._names
        self.describe, self.listing = self._whole.describe, self._whole.listing
        self.workspace_bytes, self.other_bytes = self._whole.workspace_bytes, self._whole.other_bytes

    def tape_bytes(self, batch: Batch) -> int:
        return self._count * self._whole.tape_bytes(batch)

    def run(
        self, memory: Memory, batch: Batch, buffers: Sequence[Storage], scalars: Scalars, saved: Saved | None
    ) -> Saved:
        trains = self._task.mode == "train"
        tape = saved.buffers if saved else [memory.allocate(self.tape_bytes(batch))] * trains
        with np.errstate(all="ignore"):  # only the results show a NaN
            return Saved("cpu", tape, memory.call(self._run, memory, batch, buffers, scalars, tape))

    def _run(
        self,
        memory: Memory,
        batch: Batch,
        buffers: Sequence[Storage],
        scalars: Scalars,
        tape: Sequence[Storage],
    ) -> list[object]:
        """Returns what was traced."""
        members, traced = self._task.members, list[object]()
        arrays = dict(zip(self._names, map(memory.array, buffers), strict=True))
        if not isinstance(scalars.seed, int):
            scalars = scalars._replace(seed=memory.array(scalars.seed))
        total = np.zeros(arrays["dx"].shape, self._task.wide_dtype) if self._sums_dx else None

        def part(name: str, first: int) -> Array:
            if name in self._shared or (name == "dx" and self._sums_dx):
                return arrays[name]
            return arrays[name].reshape(members, arrays[name].size // members)[first:]

        for index, first in enumerate(self._firsts):
            own = self._last if first == self._firsts[-1] else self._whole
            start = index * self._whole.tape_bytes(batch)
            saved = Saved("cpu", [memory.array(tape[0])[start:]]) if tape else None
            parts = [part(name, first) for name in self._names]
            now = scalars._replace(first_member=first)
            traced += own.run(memory_on("cpu"), batch, parts, now, saved).note or ()
            if total is not None:
                total += arrays["dx"].astype(total.dtype, copy=False)
        if total is not None:
            arrays["dx"][...] = total
        return traced


def _with_members(task: Task, count: int) -> Task:
    return task._replace(spec=with_ensemble(task.spec, count))
