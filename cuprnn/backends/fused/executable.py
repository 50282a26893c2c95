"""`Launches`: a lowered pass with its memory, and the call that runs it.

T, B, the rows, the lengths, every address, the seed, the rates and `scale` are variables of its command lists.
"""

import ctypes
import functools
import itertools
import math
import operator
import struct
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._cache import cached
from cuprnn._errors import Unavailable, format_bytes
from cuprnn.backends import noise
from cuprnn.backends.affine import Number, constant_of, evaluated, terms_of, variable
from cuprnn.backends.batch import Batch, most_rows
from cuprnn.backends.commands import CommandList, Recorder, address_of
from cuprnn.backends.fused.lower import float32_gemm, grouped, moves
from cuprnn.backends.fused.lower.operations import Lowering
from cuprnn.backends.fused.lower.persistent import PersistentLaunches
from cuprnn.backends.fused.lower.scope import NOISE, SIZES, TAPE, Scope
from cuprnn.backends.fused.planner import Planner
from cuprnn.backends.fused.runtime import structs
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.launches import GemmLaunch, KernelLaunch, Launch, variables_in
from cuprnn.backends.fused.schedule import ALIGNED, Alignment, Shape, schedule_of
from cuprnn.backends.interface import Memory, Rates, Saved, Scalars, Signature, Storage, state_names
from cuprnn.backends.passes import place
from cuprnn.backends.passes.ir import lines_of
from cuprnn.backends.passes.rewrites.wavefront import waves

_NOTHING_SAVED, _new_tuple = Saved("fused", ()), tuple.__new__
_BACKWARD = ("scale_32", "scale_64", "truncate")


class Launches:
    """An `Executable`. One for other alignments stands in where the caller's addresses call for that.

    Args:
        may_fuse: Whether GEMMs may move into the time loops.
    """

    backend = "fused"

    def __init__(
        self,
        planner: Planner,
        signature: Signature,
        shape: Shape,
        alignment: Alignment,
        may_fuse: bool = True,
    ) -> None:
        self._planner, self._signature, self._shape, self._alignment = planner, signature, shape, alignment
        self._scope = scope = Scope(planner, schedule_of(planner, signature, shape, alignment, may_fuse))
        self._lowering, self._lowered, uses = Lowering(scope), [], list[list[Hashable]]()
        layers, self._wavefront = planner.task.spec.num_layers, None
        for ops, launches in self._lowering.each(scope.described.ops):
            uses += [list(variables_in(each)) for each in launches]
            wave = []
            if ops[0].kind == "wavefront":  # a wave in which all layers run uses all its buffers
                self._wavefront, wave = ops[0], self._lowering.wave(ops[0], layers - 1, -1, 0, True)
                uses.append(list(variables_in(wave)))
            self._lowered.append((ops, launches, wave))
        self._workspace = place.by_lifetimes(uses, scope.sizes, shape.most_rows)

        self._trains, self._has_tables = planner.task.mode == "train", shape.ragged or not shape.in_order
        self._has_tape, self._is_backward, self._draws = (
            planner.task.mode != "infer",
            signature.backward,
            planner.draws,
        )
        self._room, self._tape_room = (_line(each.end) for each in (self._workspace, scope.tape))
        start = variable("workspace")
        self._known = {name: start + offset for name, offset in self._workspace.offsets.items()}
        self._known["tables"] = TAPE + scope.tape.end if self._trains else start + self._workspace.end
        own = *(NOISE if self._draws else ()), *(_BACKWARD if signature.backward else ())
        self._variables = *SIZES, "stream", "workspace", "tape", *own, *signature.buffers
        # The wave is one more part, between those before and after it.
        cut = next((index + 1 for index, (*_, wave) in enumerate(self._lowered) if wave), len(self._lowered))
        parts = self._lowered[:cut], self._lowered[cut:]
        self._before, self._after = (
            self._list([each for _, own, _ in part for each in own]) for part in parts
        )
        self._waves: dict[tuple[int, ...], CommandList] = {}
        self._watched = operator.itemgetter(
            *(i for i, name in enumerate(signature.buffers) if Alignment.watches(name, shape))
        )
        self._enter, self._has_run = planner.gpu.enter, False

    def run(
        self, memory: Memory, batch: Batch, buffers: Sequence[Storage], scalars: Scalars, saved: Saved | None
    ) -> Saved:
        addresses = [*map(memory.address, buffers)]
        if self._alignment is ALIGNED and math.gcd(16, *self._watched(addresses)) != 16:
            alignment = Alignment.of(dict(zip(self._signature.buffers, addresses, strict=True)), self._shape)
            return launches_for(self._planner, self._signature, self._shape, alignment).run(
                memory, batch, buffers, scalars, saved
            )
        rows, steps, size = batch.rows, batch.steps, batch.size
        capacity, tables = rows + -rows % place.ROW_MULTIPLE, 4 * (2 * size + steps + 1) * self._has_tables
        tape_end, room = (
            self._tape_room[0] + self._tape_room[1] * capacity,
            self._room[0] + self._room[1] * capacity,
        )
        if not self._has_tape:
            saved = _NOTHING_SAVED
        elif saved is None or not self._is_backward:
            saved = _new_tuple(
                Saved, ("fused", saved.buffers if saved else (memory.allocate(tape_end + tables),), None)
            )
        tape = memory.address(saved.buffers[0]) if self._has_tape else 0
        needed = room if self._trains else room + tables
        start = memory.address(workspace := memory.allocate(needed)) if needed else 0  # noqa: F841 (it must outlive the launches)
        stream = memory.stream()
        values = [
            0,
            rows,
            steps,
            batch.padded_steps,
            capacity,
            size,
            batch.padded_steps * size,
            stream,
            start,
            tape,
        ]
        if self._draws:
            values += noise_words(scalars, memory)
        if self._is_backward:
            values += *_scale_words(scalars.scale), scalars.truncate
        values += addresses

        self._enter()
        if tables and not self._is_backward:
            _upload(
                self._planner,
                batch.joined_tables(),
                tape + tape_end if self._trains else start + room,
                stream,
            )
        if not self._has_run:
            self._run_first(values, steps, memory, buffers)
        elif self._wavefront:
            self._run(values, steps)
        else:
            self._before.run(values)
        return (
            saved
            if self._trains or not self._has_tape
            else Saved("fused", (), memory.call(self._traced, memory, saved, batch))
        )

    def describe(self) -> str:
        loops = self._scope.loops
        return loops[max(loops)].describe() if loops else "one step, in one launch for each layer"

    def listing(self) -> str:
        lines, values = [self._scope.described.title()], {"capacity": self._shape.most_rows}
        for ops, launches, wave in self._lowered:
            lines += [line for op in ops for line in lines_of(op, with_buffers=False)]
            lines += [*(f"      {each}" for each in launches), *(f"      each wave: {each}" for each in wave)]
        tape, workspace = (
            format_bytes(evaluated(each.end, values)) for each in (self._scope.tape, self._workspace)
        )
        return "\n".join(
            [*lines, f"  for N up to {self._shape.most_rows:,}: tape {tape}, workspace {workspace}"]
        )

    def tape_bytes(self, batch: Batch) -> int:
        return evaluated(self._scope.tape.end, {"capacity": place.capacity_for(batch.rows)}) + table_bytes(
            batch.size, batch.steps
        )

    def workspace_bytes(self, batch: Batch) -> int:
        tables = 0 if self._trains else table_bytes(batch.size, batch.steps)
        return evaluated(self._workspace.end, {"capacity": place.capacity_for(batch.rows)}) + tables

    def other_bytes(self, batch: Batch) -> int:
        return 0

    @property
    def launches(self) -> list[Launch]:
        """Of a wavefront, those of one wave."""
        return [launch for _, own, wave in self._lowered for launch in (*own, *wave)]

    def sources(self) -> Iterator[Source]:
        for launch in self.launches:
            if isinstance(launch, KernelLaunch):
                yield launch.kernel.source
            elif isinstance(launch, GemmLaunch) and (
                source := float32_gemm.source_for(launch.form, self._planner.gpu)
            ):
                yield source  # a larger N would take it

    def _run(self, values: list[int], steps: int) -> None:
        self._before.run(values)
        if (op := self._wavefront) is None:
            return
        last_rows = most_rows(((steps - 1) % op.chunk + 1) * self._shape.size)
        for values[0], started, ending in waves(steps, op.chunk, self._planner.task.spec.num_layers):
            key = started, ending, last_rows * (ending >= 0), values[0] == 0
            if key not in self._waves:
                self._waves[key] = self._list(self._lowering.wave(op, *key))
            self._waves[key].run(values)
        self._after.run(values)

    def _run_first(self, values: list[int], steps: int, memory: Memory, buffers: Sequence[Storage]) -> None:
        self._planner.gpu.compile(self.sources(), self._likely_sources)
        self._planner.has_compiled = True
        # The driver may refuse a kernel at its first launch, when the layers above have added to dw.
        dw = buffers[self._signature.buffers.index("dw")] if self._signature.accumulate else None
        before = None if dw is None else memory.call(lambda: memory.array(dw).copy())
        try:
            self._run(values, steps)
        except Unavailable:
            if dw is not None:
                memory.call(lambda: memory.array(dw).__setitem__(..., before))
            raise
        self._has_run = True

    def _likely_sources(self) -> list[Source]:
        """Backward follows. Another T may move GEMMs out of the loop. And once B has changed, it will again."""
        planner, signatures = self._planner, [self._signature]
        if self._trains and not self._is_backward:
            inputs = [name for name in self._signature.buffers if not name.startswith(("y", "final"))]
            names = *inputs, "dy", "dw", "dx", *state_names("dinitial", planner.task.states)
            signatures.append(self._signature._replace(buffers=names, backward=True))
        fused, plain = (
            [Launches(planner, each, self._shape, self._alignment, may) for each in signatures]
            for may in (True, False)
        )
        loops = [
            loop
            for each in (*plain, *fused)
            for loop in each._scope.loops.values()
            if isinstance(loop, PersistentLaunches)
        ]
        distinct = {loop.source_for(loop.plan.tiling): loop for loop in loops}
        others = [loop.other_sources()[::-1] for loop in distinct.values() if planner.has_compiled]
        in_turn = [source for sources in itertools.zip_longest(*others) for source in sources if source]
        rows, own_gemms = (
            moves.kernel_of(planner.precision, "").source,
            [grouped.source_of(planner.precision)] * bool(loops),
        )
        return [
            *(source for each in fused for source in each.sources()),
            rows,
            *own_gemms,
            *distinct,
            *in_turn,
        ]

    def _list(self, launches: list[Launch]) -> CommandList:
        return CommandList(
            self._variables, functools.partial(self._planner.gpu.record, launches), self._known
        )

    def _traced(self, memory: Memory, saved: Saved, batch: Batch) -> list[list[list[Array]]]:
        task, capacity = self._planner.task, place.capacity_for(batch.rows)
        join, found = (
            _arrays.namespace_on(task.device).concatenate,
            [list[list[Array]]() for _ in range(task.members)],
        )
        for number, layer in enumerate(self._planner.layers):
            buffer = self._scope.arrays["traced", number]
            start, shape = (
                evaluated(self._scope.tape.offsets[buffer], {"capacity": capacity}),
                (task.members, buffer.copies, capacity),
            )
            whole = memory.array(saved.buffers[0])[start : start + math.prod(shape) * buffer.row_bytes]
            for member, direction in np.ndindex(shape[:2]):
                values = whole.view(task.wide_dtype).reshape(*shape, -1)[member, direction, : batch.rows]
                found[member].append(
                    [
                        join([values[:, a : a + n] for a, n in each], axis=1)
                        for each in layer.time_loop.traced()
                    ]
                )
        return found


launches_for = cached(2048)(Launches)


def table_bytes(size: int, steps: int) -> int:
    return 4 * (2 * size + steps + 1)


def noise_words(scalars: Scalars, memory: Memory) -> tuple[int, ...]:
    """The values of `NOISE`."""
    seed = (0, scalars.seed) if isinstance(scalars.seed, int) else (memory.address(scalars.seed), 0)
    return *seed, scalars.first_step, *_rate_words(scalars.rates)


@cached(64)
def _rate_words(rates: Rates) -> tuple[int, ...]:
    doubles = struct.pack("3d", 1 / (1 - rates.dropout), 1 / (1 - rates.recurrent_dropout), rates.zoneout)
    return *map(noise.threshold, rates), *struct.unpack("3Q", doubles)


@cached(4)
def _scale_words(scale: float) -> tuple[int, int]:
    return struct.unpack("=IQ", struct.pack("=fd", min(max(scale, -3.4e38), 3.4e38), scale))


def _line(size: Number) -> tuple[int, int]:
    return constant_of(size), terms_of(size).get("capacity", 0)


def _upload(planner: Planner, tables: np.ndarray, target: int, stream: int) -> None:
    source, commands = ctypes.addressof(ctypes.c_char.from_buffer(tables)), _uploader(planner)
    for first in range(0, len(tables), moves.UPLOAD_WORDS):
        commands.run(
            (source + 4 * first, target + 4 * first, min(len(tables) - first, moves.UPLOAD_WORDS), stream)
        )


@cached()
def _uploader(planner: Planner) -> CommandList:
    source, target, count = map(variable, names := ("source", "target", "count"))

    def record(recorder: Recorder) -> None:
        kind = structs.struct(moves.FILE, "Upload", UPLOAD_WORDS=moves.UPLOAD_WORDS)
        arguments = recorder.struct(kind, target=target, count=count)
        recorder.call(address_of(ctypes.memmove), ctypes.addressof(arguments.words), source, count * 4)
        planner.gpu.function(moves.kernel_of(planner.precision, "upload")).record(recorder, 1, arguments)

    return CommandList((*names, "stream"), record)
