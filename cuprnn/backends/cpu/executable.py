"""`Executable` and `Stepper`: they give a call's variables their values, and run its commands."""

import ctypes
import functools
from collections.abc import Hashable, Iterable, Sequence

from cuprnn._arrays import Array
from cuprnn._cache import cached
from cuprnn.backends import jit
from cuprnn.backends.affine import Number, variable
from cuprnn.backends.batch import Batch, Bucket, full_batch
from cuprnn.backends.commands import CommandList
from cuprnn.backends.cpu import division, runtime
from cuprnn.backends.cpu.builder import Builder, Run, Variables
from cuprnn.backends.cpu.loop_nest import nest_for
from cuprnn.backends.cpu.lowering import lower
from cuprnn.backends.cpu.rewrites import pass_of
from cuprnn.backends.cpu.scan_plan import plan_for
from cuprnn.backends.interface import Memory, Saved, Scalars, Signature, Storage, Task, state_buffers
from cuprnn.backends.memory import address_of
from cuprnn.backends.passes import place
from cuprnn.backends.passes.interpreter import LazyDict
from cuprnn.backends.passes.ir import LOOPS, SCANS, Op, buffers_of

_NOTHING_SAVED = Saved("cpu", ())
_WORKSPACE, _MAILBOX, _FIRST_STEP, _TAPE, _ARGUMENTS = range(5)  # where a call's values start


class Executable:
    """An `interface.Executable`. It takes no workspace from the caller, since it keeps its own."""

    backend = "cpu"

    def __init__(self, task: Task, signature: Signature, bucket: Bucket) -> None:
        self._described = described = pass_of(task, signature, bucket.dense)
        self._bucket = bucket
        self._tape = place.line_of(place.tape_of(described).end)
        self._loops = [op for op in described.ops if op.kind in (*LOOPS, *SCANS)]
        self._trains = task.mode == "train"
        self._may_share = any(self._division(op, runtime.MOST_THREADS).threads > 1 for op in self._loops)
        self._lowered = LazyDict[tuple[int, bool], _Lowered](
            lambda key: _Lowered(Builder(described, bucket, *key, repeats=False))
        )

    def run(
        self, memory: Memory, batch: Batch, buffers: Sequence[Storage], scalars: Scalars, saved: Saved | None
    ) -> Saved:
        pool, allowed = runtime.helpers_for(buffers[0]) if self._may_share else (None, 1)
        lowered = self._lowered[allowed, scalars.scale != 1]
        if not isinstance(scalars.seed, int):
            scalars = scalars._replace(seed=ctypes.c_uint64.from_address(memory.address(scalars.seed)).value)
        if self._trains and not (saved and saved.backend):
            saved = Saved("cpu", saved.buffers if saved else [memory.allocate(self.tape_bytes(batch))])
        addresses = map(memory.address, buffers)
        values = lowered.values(memory.address(saved.buffers[0]) if saved else 0, addresses, batch, scalars)
        workspace = runtime.borrow(lowered.workspace_bytes(batch))
        values[_WORKSPACE] = workspace.address
        traced = lowered.run(lowered.commands, values, batch, scalars, pool)
        runtime.give_back(workspace)
        return saved or (Saved("cpu", (), traced) if traced else _NOTHING_SAVED)

    def describe(self) -> str:
        first = min(self._loops, key=lambda op: op.layer)
        where = self._division(first, runtime.allowed_threads()).summary
        if first.kind in SCANS:
            return f"a native scan in {jit.host().instructions} on {where}"
        uses_blas = nest_for(self._described, first.layer).uses_blas
        outside = "go to BLAS" if uses_blas else "run beside it, chunk by chunk"
        return f"a native time loop in {jit.host().instructions} on {where}; the GEMMs outside it {outside}"

    def listing(self) -> str:
        return str(self._described)

    def tape_bytes(self, batch: Batch) -> int:
        return self._tape[0] + self._tape[1] * place.capacity_for(batch.rows)

    def workspace_bytes(self, batch: Batch) -> int:
        return 0

    def other_bytes(self, batch: Batch) -> int:
        return self._lowered[runtime.allowed_threads(), False].workspace_bytes(batch)

    def _division(self, op: Op, allowed: int) -> division.Division:
        described = self._described
        if op.kind in SCANS:
            return division.divide_scan(plan_for(described, op), self._bucket, described.task, allowed, False)
        return division.divide(nest_for(described, op.layer), self._bucket, described.task, allowed, False)


executable_for = cached(1024)(Executable)


class Stepper:
    """An `interface.Stepper`. It packs the weights once."""

    def __init__(
        self, task: Task, scalars: Scalars, w: Array, states: Sequence[Array], exact_h: Array | None
    ) -> None:
        names = [name for end in ("initial", "final") for name in state_buffers(end, states, exact_h)]
        described = pass_of(task, Signature(("x", "y", "w", *names)), True)
        batch, threads = full_batch(1, states[0].shape[-2]), runtime.allowed_threads()
        lowered = _Lowered(Builder(described, division.coarser(batch.bucket), threads, False, repeats=True))
        arrays = [w, *[each for each in (*states, exact_h) if each is not None] * 2]
        workspace = runtime.Workspace(lowered.workspace_bytes(batch))
        self._values = values = lowered.values(0, [0, 0, *map(address_of, arrays)], batch, scalars)
        values[_WORKSPACE], self._held = workspace.address, (arrays, workspace)
        lowered.run(lowered.setup, values, batch, scalars)
        lowered.commands.prepare()
        self._step = functools.partial(lowered.run, lowered.commands, values, batch, scalars)

    def __call__(self, x: int, y: int, time: int, stream: int) -> None:
        self._values[_FIRST_STEP], self._values[_ARGUMENTS], self._values[_ARGUMENTS + 1] = time, x, y
        self._step()


class _Lowered:
    """A pass's command lists, with a place for every buffer."""

    def __init__(self, b: Builder) -> None:
        lower(b)
        described, members, most_rows = b.described, b.task.members, place.capacity_for(b.bucket.most_rows)
        own = (each for each in buffers_of(described.ops) if each.home == "workspace")
        sizes: dict[Hashable, Number] = {each: place.bytes_of(each, members, b.bucket.size) for each in own}
        sizes |= enumerate(b.scratch)
        uses = [[index, *op.buffers] for index, op in enumerate(described.ops)]
        workspace = place.in_sequence(sizes) if b.repeats else place.by_lifetimes(uses, sizes, most_rows)
        homes = {"tape": place.tape_of(described), "workspace": workspace}
        self._known = {key: variable(home) + at for home in homes for key, at in homes[home].offsets.items()}
        self._builder, self._workspace = b, place.line_of(workspace.end)
        first, computed = Variables._fields, [name for names, _ in b.computed.values() for name in names]
        self._names = [*first[:_ARGUMENTS], *described.arguments.values(), *first[_ARGUMENTS:], *computed]
        self.setup, self.commands = (
            CommandList(self._names, each.record, self._known) for each in (b.setup, b.commands)
        )

    def workspace_bytes(self, batch: Batch) -> int:
        return self._workspace[0] + self._workspace[1] * place.capacity_for(batch.rows)

    def values(self, tape: int, addresses: Iterable[int], batch: Batch, scalars: Scalars) -> list[int]:
        """Of the variables, but for the workspace and the mailbox."""
        rows, size, padded = batch.rows, batch.size, batch.padded_steps
        found = [0, 0, scalars.first_step, tape, *addresses]
        found += place.capacity_for(rows), rows, batch.steps, padded, size, padded * size, 0
        for _, compute in self._builder.computed.values():
            found += compute(batch, scalars)
        return found

    def run(
        self,
        commands: CommandList,
        values: list[int],
        batch: Batch,
        scalars: Scalars,
        helpers: runtime.Pool | None = None,
    ) -> object:
        """Returns what was traced. While another call has the helpers, it works alone."""
        b, pool, run = self._builder, None, None
        if b.threads > 1:
            pool = helpers = helpers or runtime.pool()
            while not pool.in_use.acquire(blocking=False):
                pool = runtime.Pool()
        try:
            if pool:
                values[_MAILBOX] = pool.address
                pool.grow(b.threads if pool is helpers else 1, b.library)
            if b.has_python:
                run = Run(b, dict(zip(self._names, values, strict=True)), self._known, batch, scalars)
            commands.run(values, run)
        finally:
            if pool:
                pool.in_use.release()
        return run and run.machine.traced
