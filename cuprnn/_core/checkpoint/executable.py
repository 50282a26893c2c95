"""`Checkpointed`: what a prepared call runs for `checkpoint=`, and the memory that its pieces share."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from cuprnn import backends
from cuprnn._arrays import Array
from cuprnn._cache import cached
from cuprnn._core.checkpoint.calls import Calls, Prepare
from cuprnn._core.checkpoint.spacing import pieces_of, state_bytes
from cuprnn._core.checkpoint.sweeps import Sweeps, sweeps_of
from cuprnn.backends import seal
from cuprnn.backends.batch import Batch, Bucket, full_batch
from cuprnn.backends.interface import Executable, Memory, Saved, Scalars, Signature, Storage, Task
from cuprnn.backends.memory import memory_on
from cuprnn.backends.passes import place


class Checkpointed:
    """An `Executable`. Its tape is the same on every back end."""

    def __init__(
        self, backend: str, task: Task, signature: Signature, bucket: Bucket, prepare: Prepare
    ) -> None:
        self.backend, self._task, self._signature, self._bucket = backend, task, signature, bucket
        self._calls = Calls(task, signature, prepare)

    def run(
        self, memory: Memory, batch: Batch, buffers: Sequence[Storage], scalars: Scalars, saved: Saved | None
    ) -> Saved:
        tape = saved.buffers[0] if saved else memory.allocate(self.tape_bytes(batch))
        with np.errstate(all="ignore"):  # only the results show a NaN
            memory.call(self._run, memory, batch, buffers, scalars, tape)
        return Saved(self.backend, [tape])

    def describe(self) -> str:
        return f"in pieces between checkpoints, each {self._example().describe()}"

    def listing(self) -> str:
        again = "forward again, and then " * self._signature.backward
        return f"for each piece between checkpoints, {again}{self._example().listing()}"

    def tape_bytes(self, batch: Batch) -> int:
        return len(pieces_of(batch, self._signature.checkpoint)) * state_bytes(self._task, batch.size)

    def workspace_bytes(self, batch: Batch) -> int:
        return sum(size + place.ALIGNMENT for size in self._piece_bytes(batch))

    def other_bytes(self, batch: Batch) -> int:
        task, pieces, forms = self._task, pieces_of(batch, self._signature.checkpoint), self._calls.forms
        largest, is_backward = pieces[0][1], self._signature.backward
        states = 2 + is_backward * (2 + (len(pieces) if sweeps_of(task, len(pieces)) > 1 else 2))
        shown = largest.steps * batch.size * sum(forms[name].row_bytes for name in self._calls.shown)
        dw = forms["dw"].width * task.wide_dtype.itemsize * ("dw" in self._signature.buffers)
        inner = max(each.other_bytes(largest) for each in self._executables(largest))
        return states * state_bytes(task, batch.size) + task.members * (shown + dw) + inner

    def _run(
        self, memory: Memory, batch: Batch, buffers: Sequence[Storage], scalars: Scalars, tape: Storage
    ) -> None:
        task, signature, calls = self._task, self._signature, self._calls
        arrays = dict(zip(signature.buffers, map(memory.array, buffers), strict=True))
        if not isinstance(scalars.seed, int):
            scalars = scalars._replace(seed=memory.array(scalars.seed))
        scratch, workspace = (memory.array(memory.allocate(size)) for size in self._piece_bytes(batch))
        reused = _Reused(memory_on(task.device), workspace)

        def run(
            own: Signature, piece: Batch, parts: Sequence[Array], now: Scalars, saved: Saved | None
        ) -> Saved:
            reused.is_free = True
            return calls.on(own, piece).run(
                cast(Memory, reused), piece, parts, now, saved or Saved("", [scratch])
            )

        sweeps = Sweeps(task, signature, calls, run, arrays, batch, scalars, memory.array(tape))
        (sweeps.backward if signature.backward else sweeps.forward)()
        if "seal" in arrays and seal.is_in_pass(self.backend, batch):  # as its own launches would
            seal.launch(signature, task, [*arrays.values()], True, memory.stream())

    @cached(16)
    def _piece_bytes(self, batch: Batch) -> tuple[int, int]:
        """Of a piece's tape and workspace. The first piece is the largest."""
        piece = pieces_of(batch, self._signature.checkpoint)[0][1]
        executables = self._executables(piece)
        backend = backends.get(executables[0].backend if piece.rows else "reference")
        tape = backend.tape_bytes(self._calls.task, piece.size, piece.steps, piece.rows)
        return tape, max(each.workspace_bytes(piece) for each in executables)

    def _executables(self, piece: Batch) -> list[Executable]:
        signatures = [self._calls.forward, *[self._calls.backward] * self._signature.backward]
        return [self._calls.on(each, piece) for each in signatures]

    def _example(self) -> Executable:
        whole = full_batch(self._bucket.steps, self._bucket.size)
        return self._executables(pieces_of(whole, self._signature.checkpoint)[0][1])[-1]


class _Reused:
    """A `Memory` that gives every piece the same workspace. A CUDA graph or XLA would keep each one's own."""

    def __init__(self, memory: Memory, workspace: Array) -> None:
        self._memory, self._workspace, self.is_free = memory, workspace, True

    def allocate(self, nbytes: int) -> Storage:
        if not self.is_free or nbytes > len(self._workspace):
            return self._memory.allocate(nbytes)
        self.is_free = False
        return self._workspace

    def __getattr__(self, name: str) -> Any:
        return getattr(self._memory, name)
