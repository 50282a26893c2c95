"""A pass over the whole stack: its launches in order, from the addresses of one call."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from cuprnn.backends import noise
from cuprnn.backends.batch import Batch
from cuprnn.backends.fused import outer, rows
from cuprnn.backends.fused.frame import ROW_MULTIPLE, Binding, Frame, Span
from cuprnn.backends.fused.layout import Form, Layout, Placed
from cuprnn.backends.fused.loops.interface import Launch
from cuprnn.backends.fused.loops.persistent import PersistentLaunch
from cuprnn.backends.fused.loops.staged import StagedLaunch
from cuprnn.backends.fused.plan import ceil_div, padded, tilings_over_batches
from cuprnn.backends.fused.program import Program
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.structs import struct
from cuprnn.backends.interface import Buffer, Inputs, Memory, Rates

_MOST_SIZES = 1024
_LEAST_WORKSPACE, _MOST_WORKSPACE = 1 << 18, 32 << 20  # for GEMMs


def pass_of(program: Program, *fields: Any) -> Any:
    """A `Forward` or a `Backward`. It takes the fields of a `Form`, since a plain tuple is quicker to make."""
    found = program.passes.get(fields)
    if found is None:
        form = Form(*fields)
        found = program.passes[fields] = (Backward if form.backward else Forward)(program, form)
    return found


def table_bytes(size: int, steps: int) -> int:
    return 4 * (2 * size + steps + 1)


class Pass:
    """What `Forward` and `Backward` share. One serves every T, B and set of lengths, on any thread."""

    def __init__(self, program: Program, form: Form) -> None:
        self.program, self.form, self.layout = program, form, Layout(program, form)
        task = program.task
        self._masked, self._trains = task.mask or form.truncates, task.mode == "train"
        self._launches: dict[int, tuple[list[Launch], int]] = {}
        self._batch, self._noise = struct("batch.cuh", "Batch"), struct("hash.cuh", "Noise")
        self._states = struct("states.cuh", "States", STATES=len(task.state_sizes))
        self._draws = task.dropout or task.recurrent_dropout or task.zoneout or task.loop(0).cell.draws
        self._no_noise, self._depth = self._noise(), task.spec.num_layers * task.spec.directions
        self._links = [self._link(placed) if placed.is_linked else None for placed in self.layout.layers]
        arrays = program.layers[0].storage.arrays.values()
        self._tape_row_bytes = task.spec.directions * sum(a.row_bytes for a in arrays if a.life == "tape")
        self._work: list[outer.Gemm | outer.Stores] = []

    def workspace_bytes(self, size: int, steps: int, row_count: int, span: int) -> int:
        frame = self._sized_frame(size, row_count, span)
        frame.bases = {"workspace": 0}
        scratch = max(launch.scratch_bytes for launch in self.launches_for(size))
        return frame.at(self.layout.workspace.end) + scratch + frame.workspace_bytes + table_bytes(size, steps)

    def sources(self, launches: Sequence[Launch]) -> list[Source]:
        gemms = (self.program.gpu.gemm_source(each.signature) for each in self._work if isinstance(each, outer.Gemm))
        stores = (layer.source for layer in self.program.layers)
        found = [*(source for launch in launches for source in launch.sources), self.program.rows_source]
        return found + [source for source in (*gemms, *stores) if source is not None]

    def _sized_frame(self, size: int, row_count: int, span: int) -> Frame:
        frame = Frame()
        frame.size, frame.span, frame.capacity = size, span, row_count + -row_count % ROW_MULTIPLE
        frame.window = padded(span * size, ROW_MULTIPLE) if span else frame.capacity
        # A deep GEMM wants room to split its depth. The size must follow the bucket, or it would choose too.
        wanted = outer.bucket(row_count if self.form.backward else frame.window) * self._tape_row_bytes
        share = 1 if self.form.backward and self.program.precision == "float32" else 8
        frame.workspace_bytes = min(max(wanted // share & -256, _LEAST_WORKSPACE), _MOST_WORKSPACE)
        return frame

    def _frame(
        self, rates: Rates, memory: Memory, inputs: Inputs, bases: dict[Any, int], span: int, launches_size: int
    ) -> tuple[Frame, Buffer]:
        """With the workspace, which must live until the last launch."""
        batch, address, task = inputs.batch, memory.address, self.program.task
        self.program.gpu.enter()
        frame = self._sized_frame(batch.size, batch.rows, span)
        frame.bases, frame.stream = bases, memory.stream()
        bases[None] = bases["workspace"] = 0
        own_bytes = frame.at(self.layout.workspace.end)
        room = own_bytes + launches_size + frame.workspace_bytes
        workspace = memory.allocate(room + table_bytes(batch.size, batch.steps))
        bases["workspace"], bases["weights"], bases["x"] = address(workspace), address(inputs.weights), address(inputs.x)
        frame.scratch = bases["workspace"] + own_bytes
        frame.workspace = frame.scratch + launches_size
        if task.members > 1:
            count = (batch.rows if inputs.packed else batch.padded_steps * batch.size) * task.dtype.itemsize
            bases["x", "member"] = bases["dx", "member"] = count * task.spec.input_size
            bases["y", "member"] = count * task.spec.output_size
        else:
            bases["x", "member"] = bases["dx", "member"] = bases["y", "member"] = 0
        frame.batch = self._batch(batch.size, batch.steps, frame.capacity)
        if batch.ragged or batch.order is not None:
            self._set_tables(frame, batch, frame.at(self.layout.tape.end) if self._trains else bases["workspace"] + room)
        frame.noise = self._noise_of(rates, memory, inputs) if self._draws else self._no_noise
        frame.flags, frame.partial_rows = frame.at(self.layout.flags.place), 0
        frame.needs_dw = frame.wide_dw = frame.accumulate = False
        frame.scale = 1.0
        return frame, workspace

    def _set_tables(self, frame: Frame, batch: Batch, address: int) -> None:
        if not self.form.backward:
            rows.upload(self.program, batch.joined_tables, address, frame.stream)
        if batch.ragged:
            frame.batch.lengths, frame.batch.offsets = address, address + 8 * batch.size
        if batch.order is not None:
            frame.batch.callers = address + 4 * batch.size

    def _noise_of(self, rates: Rates, memory: Memory, inputs: Inputs) -> Any:
        seed = inputs.seed
        words = (0, seed & noise.WORD, seed >> 32) if isinstance(seed, int) else (memory.address(seed), 0, 0)
        scales = 1 / (1 - rates.dropout), 1 / (1 - rates.recurrent_dropout)
        return self._noise(*words, inputs.first_step, *map(noise.threshold, rates), *scales, rates.zoneout)

    def _set_states(self, frame: Frame, first: list[int], last: list[int]) -> None:
        """The pass's own stand in for a learned state: forward the first, and backward the last."""
        own = last if self.form.backward else first
        for index, binding in self.layout.own_states.items():
            own[index] = frame.at(binding.place)
        if self.program.task.learned:
            frame.bases |= {("state", index): address for index, address in enumerate(own)}
        frame.states = self._states(tuple(first), tuple(last), self._depth, self.program.task.narrow_states)

    def launches_for(self, size: int) -> list[Launch]:
        """One for each layer, or one for a wavefront. They are planned, but not compiled."""
        program, layers, backward = self.program, self.layout.layers, self.form.backward
        if program.obstacle:
            return [StagedLaunch(program, placed, size, backward, self._masked) for placed in layers]
        launches: list[Launch] = []
        for group in [layers] if self.form.wavefront else [[placed] for placed in layers]:
            plan = program.plan(group[0].number, backward, self._masked, size, len(group) * self.form.wavefront)
            assert plan is not None
            launches.append(PersistentLaunch(program, group, plan, size, self._masked))
        return launches

    def _ready(self, size: int) -> tuple[list[Launch], int]:
        """The compiled launches, and the scratch that serves any of them."""
        found = self._launches.get(size)
        if found is None:
            launches = self.launches_for(size)
            self._compile(launches, size)
            if len(self._launches) >= _MOST_SIZES:
                self._launches.clear()
            found = self._launches[size] = launches, max(launch.scratch_bytes for launch in launches)
        return found

    def _compile(self, launches: list[Launch], size: int) -> None:
        self.program.gpu.compile(self.sources(launches))

    def _other_sources(self, launch: Launch) -> Iterator[Source]:
        """Those that other batch sizes would take."""
        if isinstance(launch, PersistentLaunch):
            program, spec = self.program, self.program.task.spec
            strands = spec.num_layers if self.form.wavefront else program.task.members * spec.directions
            workload = program.workload(0, self.form.backward, self._masked)
            yield from map(launch.source_for, tilings_over_batches(workload, strands, program.gpu.limits))

    def _bound(self, name: str) -> list[list[Any]]:
        """Each layer's work of that name."""
        wide_dw = self.form.dw_itemsize > self.program.task.dtype.itemsize
        found = [outer.bound(self.program, each, getattr(each.layer, name), wide_dw) for each in self.layout.layers]
        self._work += [work for own in found for work in own]
        return found

    def _link(self, placed: Placed) -> rows.Move:
        task, spec, backward = self.program.task, self.program.task.spec, self.form.backward
        ends = (placed.bindings["y"], placed.output)[:: -1 if backward else 1]
        return rows.Move(
            self.program, *ends, task.state_sizes[0], spec.layer_merge(placed.number),
            placed.factors if backward else Binding(), backward=backward, directions=spec.directions,
            drops=task.dropout and placed.number < spec.num_layers - 1, layer=placed.number,
        )  # fmt: skip

    def _waves(self, batch: Batch, span: int) -> list[list[Span]]:
        """Each one's spans, lowest layer first."""
        spec, backward = self.program.task.spec, self.form.backward
        return waves_of(spec.num_layers, batch.steps, batch.size, batch.rows, span, backward, spec.reverse)

    def _run_link(self, frame: Frame, span: Span, inputs: Inputs) -> None:
        link = self._links[span.layer]
        if link is not None:
            is_padded = span.layer == len(self._links) - 1 and not inputs.packed
            link.run(frame, _with_padding(span, inputs.batch) if is_padded else span, is_padded)

    @staticmethod
    def _run_each(frame: Frame, work: list[list[Any]], spans: list[Span]) -> None:
        if len(spans) == 1:
            for each in work[spans[0].layer]:
                each.run(frame, spans[0])
        elif spans:
            for gemms in zip(*(work[span.layer] for span in spans), strict=True):
                outer.run_wave(frame, list(gemms), spans)


class Forward(Pass):
    def __init__(self, program: Program, form: Form) -> None:
        super().__init__(program, form)
        task, layout = program.task, self.layout
        self._derive, self._feed, self._gather = self._bound("derive"), self._bound("feed"), None
        if form.gathers_x or task.reset:
            source, target = layout.given("x", task.spec.input_size, form.shared_x), layout.x if form.gathers_x else Binding()
            fields = {"flag_directions": task.spec.directions, "reversed": task.spec.reverse}
            self._gather = rows.Move(program, source, target, task.spec.input_size if form.gathers_x else 1, **fields)

    def run(self, rates: Rates, memory: Memory, inputs: Inputs, y: int, final: list[int], tape: int, span: int) -> Frame:
        batch, address = inputs.batch, memory.address
        launches, scratch_bytes = self._ready(batch.size)
        frame, _workspace = self._frame(rates, memory, inputs, {"y": y, "tape": tape}, span, scratch_bytes)
        self._set_states(frame, [0 if state is None else address(state) for state in inputs.states], final)
        whole = Span(0, 0, batch.steps, 0, batch.rows)
        if self._gather is not None:
            args = self._gather.arguments(frame, whole, not inputs.packed)
            args.flags, flag_count = frame.flags, batch.padded_steps * batch.size
            if inputs.mask is not None:
                args.mask, args.mask_stride = address(inputs.mask), 0 if inputs.shared[1] else flag_count
            if inputs.reset is not None:
                args.reset, args.reset_stride = address(inputs.reset), 0 if inputs.shared[2] else flag_count
            self._gather.launch(frame, args)
        for work in self._derive:
            for each in work:
                each.run(frame, whole)
        for wave, spans in enumerate(self._waves(batch, span)):
            self._run_each(frame, self._feed, spans)
            launches[0 if span else wave].run(frame, spans, wave)
            for each in spans:
                self._run_link(frame, each, inputs)
        return frame

    def _compile(self, launches: list[Launch], size: int) -> None:
        """Backward's kernels come now too: side by side they take no longer, and `auto` learns of a failure."""
        passes: list[tuple[Pass, list[Launch]]] = [(self, launches)]
        if self._trains:
            itemsize = self.program.task.dtype.itemsize
            usual = self.form._replace(backward=True, copies_dx=True, dw_itemsize=itemsize)
            backward = pass_of(self.program, *usual)
            passes.append((backward, backward.launches_for(size)))

        def likely() -> list[Source]:
            """Once B has changed, it will again."""
            others = [list(each._other_sources(own[0]))[::-1] for each, own in passes if self._launches]
            return [source for sources in itertools.zip_longest(*others) for source in sources if source]

        self.program.gpu.compile([source for each, own in passes for source in each.sources(own)], likely)


class Backward(Pass):
    def __init__(self, program: Program, form: Form) -> None:
        super().__init__(program, form)
        task, first = program.task, self.layout.layers[0]
        self._dx, self._dw, self._scatter = self._bound("dx"), self._bound("dw") if form.dw_itemsize else None, None
        if form.copies_dx:
            members = {"members": 1, "summed": task.members} if form.shared_x else {}
            target = self.layout.given("dx", task.spec.input_size)
            self._scatter = rows.Move(program, first.bindings["dx"], target, task.spec.input_size, **members)

    def start(
        self, rates: Rates, memory: Memory, inputs: Inputs, bases: dict[Any, int], span: int
    ) -> tuple[Frame, Buffer]:
        return self._frame(rates, memory, inputs, bases, span, self._ready(inputs.batch.size)[1])

    def run(self, frame: Frame, inputs: Inputs, dfinal: list[int], dstates: list[int], whole: int) -> None:
        batch, span, bases, top = inputs.batch, frame.span, frame.bases, len(self._links) - 1
        launches, directions = self._ready(batch.size)[0], self.program.task.spec.directions
        self._set_states(frame, dfinal, dstates)
        frame.states.whole = whole
        for wave, spans in enumerate(self._waves(batch, span)):
            launch = launches[0 if span else spans[0].layer]
            frame.partial_rows, size = launch.partial_rows, launch.partial_bytes
            bases["partials", "first"] = frame.scratch
            bases["partials", "direction"], bases["partials", "member"] = size, directions * size
            for each in spans:
                if each.layer < top or self.form.has_y:
                    self._run_link(frame, each, inputs)
                elif self._links[top] is not None:
                    self._clear_dy(frame, each)
            launch.run(frame, spans, wave)
            for each in spans:
                if each.is_last and self._dw is not None:
                    bases["partials", "first"] = frame.scratch + (each.layer * size if span else 0)
                    self._run_each(frame, self._dw, [Span(each.layer, 0, batch.steps, 0, batch.rows)])
            self._run_each(frame, self._dx, spans[1:] if not spans[0].layer and self.form.copies_dx is None else spans)
            if self._scatter is not None and not spans[0].layer:
                self._scatter.run(frame, spans[0] if inputs.packed else _with_padding(spans[0], batch), not inputs.packed)

    def _clear_dy(self, frame: Frame, span: Span) -> None:
        dy = self.layout.layers[-1].bindings["y"]
        self.program.gpu.clear(frame.at(dy.place), self.program.task.members * frame.at(dy.member), frame.stream)


def _with_padding(span: Span, batch: Batch) -> Span:
    """The caller's array may go on after the longest sequence. A wavefront's never does."""
    return span if batch.steps == batch.padded_steps else span._replace(steps=batch.padded_steps)


@functools.lru_cache(maxsize=64)
def waves_of(count: int, steps: int, size: int, row_count: int, span: int, backward: bool, reverse: bool) -> list[list[Span]]:
    layers = range(count)[:: -1 if backward else 1]
    if not span:
        return [[Span(layer, 0, steps, 0, row_count)] for layer in layers]
    waves: list[list[Span]] = [[] for _ in range(ceil_div(steps, span) + count - 1)]
    for number, done in enumerate(range(0, steps, span)):
        own = min(span, steps - done)
        first = steps - done - own if reverse != backward else done
        for layer in range(count):
            waves[number + layers[layer]].append(Span(layer, first, own, first * size, own * size, done + own == steps))
    return list(map(sorted, waves))
