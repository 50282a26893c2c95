"""`Executable` and `Stepper`: they give a call's variables their values, and run its commands."""

import ctypes
import functools
from collections.abc import Callable, Hashable, Sequence

from cuprnn._arrays import Array
from cuprnn._cache import cached
from cuprnn.backends import jit
from cuprnn.backends.affine import Number, constant_of, terms_of, variable
from cuprnn.backends.batch import Batch, Bucket, full_batch
from cuprnn.backends.commands import CommandList, Recorder
from cuprnn.backends.cpu import division, kernels, runtime
from cuprnn.backends.cpu.builder import VARIABLES, Builder, Run
from cuprnn.backends.cpu.lowering import lower
from cuprnn.backends.cpu.rewrites import pass_of
from cuprnn.backends.cpu.runtime import Threads, Workspace
from cuprnn.backends.interface import Memory, Saved, Scalars, Signature, Storage, Task, state_names
from cuprnn.backends.memory import address_of
from cuprnn.backends.passes import place
from cuprnn.backends.passes.ir import buffers_of

_NOTHING_SAVED = Saved("cpu", ())


class Executable:
    """It keeps its own workspace from one call to the next. See `interface.Executable`."""

    backend = "cpu"

    def __init__(self, task: Task, signature: Signature, bucket: Bucket) -> None:
        self._described, self._bucket = pass_of(task, signature, bucket.dense), bucket
        self._tape = _bytes_for(place.tape_of(self._described)) if task.mode == "train" else None
        self._nests = [kernels.nest_for(self._described, layer) for layer in range(task.spec.num_layers)]
        self._may_share = any(
            division.most_threads(kernels.cost_of(each), bucket, task) > 1 for each in self._nests
        )
        self._lowered: dict[tuple[int, bool], _Lowered] = {}

    def run(
        self, memory: Memory, batch: Batch, buffers: Sequence[Storage], scalars: Scalars, saved: Saved | None
    ) -> Saved:
        key = runtime.allowed_threads() if self._may_share else 1, scalars.scale != 1
        lowered, address = self._lowered.get(key) or self._lower(*key), memory.address
        if not isinstance(scalars.seed, int):
            scalars = scalars._replace(seed=ctypes.c_uint64.from_address(address(scalars.seed)).value)
        if self._tape and not saved:
            saved = Saved("cpu", [memory.allocate(self._tape(batch.rows))])
        values = lowered.values(
            [*map(address, buffers), address(saved.buffers[0]) if saved else 0], batch, scalars
        )
        with Workspace.of(lowered.workspace_bytes(batch.rows)) as workspace:
            traced = lowered.run(lowered.commands, values, workspace, batch, scalars)
        if saved:
            return saved if saved.backend else saved._replace(backend="cpu")
        return Saved("cpu", (), traced) if traced else _NOTHING_SAVED

    def describe(self) -> str:
        first, task = self._nests[0], self._described.task
        where = division.divide(
            kernels.cost_of(first), self._bucket, task, runtime.allowed_threads(), False
        ).summary
        outside = "go to BLAS" if first.uses_blas else "run beside it, chunk by chunk"
        return f"a native time loop in {jit.host().instructions} on {where}; the GEMMs outside it {outside}"

    def listing(self) -> str:
        return str(self._described)

    def tape_bytes(self, batch: Batch) -> int:
        return self._tape(batch.rows) if self._tape else 0

    def workspace_bytes(self, batch: Batch) -> int:
        return 0

    def other_bytes(self, batch: Batch) -> int:
        key = runtime.allowed_threads() if self._may_share else 1, False
        return (self._lowered.get(key) or self._lower(*key)).workspace_bytes(batch.rows)

    def _lower(self, threads: int, scales: bool) -> "_Lowered":
        builder = Builder(self._described, self._bucket, threads, scales, repeats=False)
        return self._lowered.setdefault((threads, scales), _Lowered(builder))


executable_for = cached(1024)(Executable)


class Stepper:
    """It packs the weights once. See `interface.Stepper`."""

    def __init__(
        self, task: Task, scalars: Scalars, w: Array, states: Sequence[Array], exact_h: Array | None
    ) -> None:
        names = [name for end in ("initial", "final") for name in state_names(end, states, exact_h)]
        self._batch, self._scalars = full_batch(1, states[0].shape[-2]), scalars
        self._arrays = [w, *[each for each in (*states, exact_h) if each is not None] * 2]
        described = pass_of(task, Signature(("x", "y", "w", *names)), True)
        bucket = division.coarser(self._batch.bucket)
        self._lowered = lowered = _Lowered(
            Builder(described, bucket, runtime.allowed_threads(), False, repeats=True)
        )
        self._workspace = Workspace(lowered.workspace_bytes(self._batch.rows))
        self._values = lowered.values([0, 0, *map(address_of, self._arrays), 0], self._batch, scalars)
        self._clock = lowered.variables.index("first_step")
        lowered.run(lowered.setup, self._values, self._workspace, self._batch, scalars)
        lowered.commands.prepare()

    def __call__(self, x: int, y: int, time: int, stream: int) -> None:
        values, lowered = self._values, self._lowered
        values[0], values[1], values[self._clock] = x, y, time
        lowered.run(lowered.commands, values, self._workspace, self._batch, self._scalars)


class _Lowered:
    """A pass's command lists, with a place for every buffer."""

    def __init__(self, b: Builder) -> None:
        lower(b)
        described, members = b.described, b.task.members
        own = (each for each in buffers_of(described.ops) if each.home == "workspace")
        sizes: dict[Hashable, Number] = {each: place.bytes_of(each, members, b.bucket.size) for each in own}
        sizes |= enumerate(b.scratch)
        uses = [[index, *op.buffers] for index, op in enumerate(described.ops)]
        most_rows = place.capacity_for(b.bucket.most_rows)
        workspace = place.in_sequence(sizes) if b.repeats else place.by_lifetimes(uses, sizes, most_rows)
        homes = {"tape": place.tape_of(described), "workspace": workspace}
        self._known = {key: variable(home) + at for home in homes for key, at in homes[home].offsets.items()}
        self._builder, self.workspace_bytes = b, _bytes_for(workspace)
        self._computes = [compute for compute, _ in b.computed.values()]
        computed = [name for _, names in b.computed.values() for name in names]
        self.variables = [*described.arguments.values(), *VARIABLES, *computed, "workspace", "team"]
        self.setup, self.commands = (
            CommandList(self.variables, functools.partial(_record, each), self._known)
            for each in (b.setup, b.commands)
        )

    def values(self, addresses: list[int], batch: Batch, scalars: Scalars) -> list[int]:
        """Of the variables. `addresses` are those of the arguments and the tape."""
        rows, size, padded = batch.rows, batch.size, batch.padded_steps
        addresses += (
            place.capacity_for(rows),
            rows,
            batch.steps,
            padded,
            size,
            padded * size,
            scalars.first_step,
            0,
        )
        for compute in self._computes:
            addresses += compute(batch, scalars)
        addresses += 0, 0
        return addresses

    def run(
        self, commands: CommandList, values: list[int], workspace: Workspace, batch: Batch, scalars: Scalars
    ) -> list[list[list[Array]]] | None:
        """Returns what was traced."""
        b, values[-2] = self._builder, workspace.address
        if b.threads == 1 and not b.has_python:
            return commands.run(values)
        with Threads(runtime.library_for(b.wide.itemsize), b.threads) as threads:
            values[-1] = threads.team
            if not b.has_python:
                return commands.run(values)
            run = Run(b, dict(zip(self.variables, values, strict=True)), self._known, batch, scalars, threads)
            commands.run(values, run)
        return run.machine.traced


def _record(commands: list[Callable[[Recorder], None]], recorder: Recorder) -> None:
    for command in commands:
        command(recorder)


def _bytes_for(placement: place.Placement) -> Callable[[int], int]:
    """For so many rows."""
    fixed, slope = constant_of(placement.end), terms_of(placement.end).get("capacity", 0)
    return lambda rows: fixed + slope * place.capacity_for(rows)
