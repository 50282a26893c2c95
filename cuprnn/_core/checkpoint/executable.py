"""`Checkpointed`: what a prepared call runs for `checkpoint=`."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from cuprnn import backends
from cuprnn._cache import cached
from cuprnn._compiler import precision
from cuprnn._core.checkpoint.calls import Calls, Prepare
from cuprnn._core.checkpoint.runs import Runs
from cuprnn._core.checkpoint.spacing import pieces_of, spacing_for, state_bytes
from cuprnn._core.checkpoint.sweeps import Sweeps, sweeps_of
from cuprnn._steps import step_of
from cuprnn.backends import seal
from cuprnn.backends.batch import Batch, Bucket, full_batch
from cuprnn.backends.interface import Executable, Memory, Saved, Scalars, Signature, Storage, Task
from cuprnn.backends.passes import place


class Checkpointed:
    """An `Executable`. Its tape is the same on every back end."""

    def __init__(
        self, backend: str, task: Task, signature: Signature, bucket: Bucket, prepare: Prepare
    ) -> None:
        self.backend, self._task, self._signature, self._bucket = backend, task, signature, bucket
        self._calls = Calls(task, signature, prepare, _shares_gpu(backend, task, signature, bucket))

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
        again += "beside the next one's forward, " * self._calls.task.shares_gpu
        return f"for each piece between checkpoints, {again}{self._example().listing()}"

    def tape_bytes(self, batch: Batch) -> int:
        return len(self._pieces(batch)) * state_bytes(self._task, batch.size)

    def workspace_bytes(self, batch: Batch) -> int:
        return sum(size + place.ALIGNMENT for sizes in self._piece_bytes(batch) for size in sizes)

    def other_bytes(self, batch: Batch) -> int:
        task, pieces, forms = self._task, self._pieces(batch), self._calls.forms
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
        tapes, workspaces = (
            [memory.array(memory.allocate(size)) for size in sizes] for sizes in self._piece_bytes(batch)
        )
        runs = Runs(calls, tapes, workspaces)
        sweeps = Sweeps(task, signature, calls, runs, arrays, batch, scalars, memory.array(tape))
        try:
            (sweeps.backward if signature.backward else sweeps.forward)()
        finally:
            runs.wait()  # before their memory is given back
        if "seal" in arrays and seal.is_in_pass(self.backend, batch):  # as its own launches would
            seal.launch(signature, task, [*arrays.values()], True, memory.stream())

    @cached(16)
    def _piece_bytes(self, batch: Batch) -> tuple[list[int], list[int]]:
        """Of the tapes and workspaces for `Runs`. The first piece has the largest tape."""
        pieces = [piece for _, piece in self._pieces(batch)]
        first, kinds = pieces[0], {piece.bucket: piece for piece in reversed(pieces)}.values()
        backend = backends.get(self._executables(first)[0].backend if first.rows else "reference")
        tape = backend.tape_bytes(self._calls.task, first.size, first.steps, first.rows)
        sizes = ([each.workspace_bytes(piece) for each in self._executables(piece)] for piece in kinds)
        workspaces = [*map(max, zip(*sizes, strict=True))]
        return ([tape] * 2, workspaces) if self._calls.task.shares_gpu else ([tape], [max(workspaces)])

    def _pieces(self, batch: Batch) -> list[tuple[int, Batch]]:
        return pieces_of(batch, self._signature.checkpoint, self._task.dtype)

    def _executables(self, piece: Batch) -> list[Executable]:
        signatures = [self._calls.forward, *[self._calls.backward] * self._signature.backward]
        return [self._calls.on(each, piece) for each in signatures]

    def _example(self) -> Executable:
        whole = full_batch(self._bucket.steps, self._bucket.size)
        return self._executables(self._pieces(whole)[0][1])[-1]


def _shares_gpu(backend: str, task: Task, signature: Signature, bucket: Bucket) -> bool:
    """Whether backward runs each piece's forward beside the backward of the piece before."""
    # An ensemble's inputs, and the states from which a truncated piece goes on, are held for one at a time.
    if backend != "fused" or not signature.backward or signature.truncates or task.members > 1:
        return False
    steps = spacing_for(signature.checkpoint, bucket.steps, task.dtype)
    if not bucket.size or steps >= bucket.steps:
        return False
    # On half the GPU, forward rounds otherwise than it did the first time.
    if not all(precision.is_continuous(step_of(task.spec, n)) for n in {0, task.spec.num_layers - 1}):
        return False
    return bool(cast(Any, backends.get(backend)).gains_by_sharing(task, bucket.size, steps))
