"""`PreparedCall`: forward or backward, for a task and a signature. Every front end runs through one."""

import functools
from collections.abc import Sequence

from cuprnn import _arrays, backends
from cuprnn._cache import cached
from cuprnn._core import choice
from cuprnn._errors import Unavailable
from cuprnn.backends.batch import Batch, Bucket
from cuprnn.backends.interface import (
    INPUTS,
    Executable,
    Memory,
    Saved,
    Scalars,
    Signature,
    Storage,
    Task,
    output_buffers,
    state_buffers,
)


class PreparedCall:
    """Threads may share it. Once a back end has been chosen and compiled, nothing waits for the device.

    Args:
        wanted: A back end's name, or `"auto"`.
        deterministic: `auto` goes by its estimate alone, and times nothing.
    """

    def __init__(self, task: Task, signature: Signature, wanted: str, deterministic: bool) -> None:
        self.task, self.signature, self._wanted, self._deterministic = task, signature, wanted, deterministic

    def forward(
        self,
        memory: Memory,
        batch: Batch,
        buffers: Sequence[Storage],
        scalars: Scalars,
        tape: Storage | None = None,
    ) -> Saved:
        """In training it fills `tape`, or else allocates one that is just large enough.

        A caller that can keep only `tape` passes `Saved("", [tape])` to `backward`.
        """
        executable = _by_estimate(self, batch.bucket) or self.executable(memory, batch.bucket)
        saved = None if tape is None else Saved("", [tape])
        try:
            return executable.run(memory, batch, buffers, scalars, saved)
        except Unavailable as error:
            self._rule_out(executable, error)
        return self.forward(memory, batch, buffers, scalars, tape)

    def backward(
        self, memory: Memory, batch: Batch, buffers: Sequence[Storage], scalars: Scalars, saved: Saved
    ) -> str:
        """Returns the back end that ran, or "" if another had to take over, and so read all inputs again."""
        # A tape without a name may be from a back end that has been ruled out since.
        if self._wanted != "auto" or not choice.is_ruled_out(self.task, saved.backend):
            if saved.backend:
                executable = _on(self, batch.bucket, saved.backend)
            else:
                executable = _by_estimate(self, batch.bucket) or self.executable(memory, batch.bucket)
            try:
                executable.run(memory, batch, buffers, scalars, saved)
                return executable.backend
            except Unavailable as error:
                self._rule_out(executable, error)
        self.backward(memory, batch, buffers, scalars, self._forward_again(memory, batch, buffers, scalars))
        return ""

    def executable(self, memory: Memory | None, bucket: Bucket, quietly: bool = False) -> Executable:
        """What runs such batches. Where that takes a timing, it is the favourite unless there is `memory`."""
        timed_in = None if self._deterministic else memory
        return _on(self, bucket, choice.choose(self.task, bucket, self._wanted, timed_in, quietly))

    def on(self, backend: str, bucket: Bucket) -> Executable:
        return _on(self, bucket, backend)

    def _rule_out(self, executable: Executable, error: Unavailable) -> None:
        if self._wanted != "auto":
            raise error
        choice.rule_out(executable.backend, self.task, error)
        _by_estimate.cache_clear()  # type: ignore[attr-defined]

    def _forward_again(
        self, memory: Memory, batch: Batch, buffers: Sequence[Storage], scalars: Scalars
    ) -> Saved:
        task, signature = self.task, self.signature
        named = zip(signature.buffers, buffers, strict=True)
        inputs = {name: each for name, each in named if name.startswith(INPUTS)}
        names = *inputs, "y", *state_buffers("final", task.states), *output_buffers(task)
        forward = Signature(names, signature.packed, signature.own, signature.wide_w)
        forward = forward._replace(checkpoint=signature.checkpoint)
        again = prepared_for(task, forward, self._wanted, self._deterministic)
        shapes = task.shapes(batch.padded_steps, batch.size, batch.rows if signature.packed else None)
        dtypes = task.dtype, *(dtype for _, dtype in task.states), *[task.dtype] * len(task.outputs)
        forms = zip((shapes.y, *shapes.states, *shapes.outputs), dtypes, strict=True)
        xp = _arrays.namespace_on(task.device)
        results = memory.call(lambda: [memory.adopt(xp.empty(*form)) for form in forms])
        return again.forward(memory, batch, [*inputs.values(), *results], scalars)


prepared_for = cached(1024)(PreparedCall)


@cached(4096)
def _by_estimate(call: PreparedCall, bucket: Bucket) -> Executable | None:
    """`None` if only a timing can tell."""
    return None if choice.estimate(call.task, bucket, call._wanted)[1] else call.executable(None, bucket)


@cached(4096)
def _on(call: PreparedCall, bucket: Bucket, name: str) -> Executable:
    if call.signature.checkpoint:
        from cuprnn._core.checkpoint.executable import Checkpointed  # `import cuprnn` need not wait for it

        return Checkpointed(name, call.task, call.signature, bucket, functools.partial(_for_piece, name))
    if bucket.size and bucket.steps:
        return backends.get(name).prepare(call.task, call.signature, bucket)
    without_steps = backends.get("reference").prepare(call.task, call.signature, bucket)
    without_steps.backend = name
    return without_steps


@cached(4096)
def _for_piece(name: str, task: Task, signature: Signature, bucket: Bucket) -> Executable:
    if choice.refusal(name, task, bucket):  # a truncated gradient takes a mask, which cuDNN lacks
        name = choice.choose(task, bucket, "auto", None)
    return _on(prepared_for(task, signature, name, True), bucket, name)
