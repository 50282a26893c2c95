"""A pass over the whole stack: which launches it makes, and in which order."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from cuprnn.backends.fused import outer, rows
from cuprnn.backends.fused.frame import Binding, Frame, Span
from cuprnn.backends.fused.layout import Form, Layout, Placed
from cuprnn.backends.fused.loops.interface import Launch
from cuprnn.backends.fused.loops.persistent import PersistentLaunch
from cuprnn.backends.fused.loops.staged import StagedLaunch
from cuprnn.backends.fused.loops.tiled import TiledLaunch
from cuprnn.backends.fused.plan import tilings_over_batches
from cuprnn.backends.fused.program import Program
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.script import Number, variable

PADDED_STEPS = variable("padded_steps")


def pass_of(program: Program, form: Form) -> "Pass":
    if form not in program.passes:
        program.passes[form] = (Backward if form.backward else Forward)(program, form)
    found: Pass = program.passes[form]
    return found


class Pass:
    """What `Forward` and `Backward` share. One serves every T, B and set of lengths."""

    def __init__(self, program: Program, form: Form) -> None:
        self.program, self.form, self.layout = program, form, Layout(program, form)
        self._masked, self._has_compiled = program.task.mask or form.truncates, False
        self._links = [self._link(placed) if placed.is_linked else None for placed in self.layout.layers]
        self._work: list[outer.Gemm | outer.Stores] = []
        self.launches_for = functools.lru_cache(maxsize=256)(self._launches_for)
        self.compile = functools.lru_cache(maxsize=256)(self._compile)

    def _launches_for(self, size: int, dense: bool = False) -> list[Launch]:
        """One for each layer, or one for a wavefront. They are planned, but not compiled."""
        program, layers, backward = self.program, self.layout.layers, self.form.backward
        masked, wavefront = self._masked, self.form.wavefront
        if program.obstacle:
            return [StagedLaunch(program, placed, size, backward, masked) for placed in layers]
        launches: list[Launch] = []
        for group in [layers] if wavefront else [[placed] for placed in layers]:
            problem = group[0].number, backward, masked, size
            tiled = None if wavefront else program.tiled_plan(*problem, dense)
            if tiled and tiled.product.inputs and group[0].number not in self.form.feeds_inside:
                tiled = program.tiled_plan(*problem, dense, False)
            if tiled:
                launches.append(TiledLaunch(program, group[0], tiled, size, masked, dense))
                continue
            plan = program.plan(*problem, len(group) * wavefront)
            assert plan is not None
            launches.append(PersistentLaunch(program, group, plan, size, masked, wavefront))
        return launches

    def _compile(self, size: int, dense: bool) -> None:
        """Backward's kernels come with forward's: side by side they take no longer."""
        passes: list[tuple[Pass, list[Launch]]] = [(self, self.launches_for(size, dense))]
        if self.program.task.mode == "train" and not self.form.backward:
            usual = self.form._replace(
                backward=True, copies_dx=True, dw_itemsize=self.program.task.dtype.itemsize, feeds_inside=()
            )
            backward = pass_of(self.program, usual)
            passes.append((backward, backward.launches_for(size, dense)))

        def likely() -> list[Source]:
            """Once B has changed, it will again."""
            others = [list(each._other_sources(own[0]))[::-1] for each, own in passes if self._has_compiled]
            return [source for sources in itertools.zip_longest(*others) for source in sources if source]

        self.program.gpu.compile([source for each, own in passes for source in each._sources(own)], likely)
        self._has_compiled = True

    def record_start(self, frame: Frame, whole: Span, is_padded: bool, flags: dict[str, Number]) -> None:
        """What comes before the first wave. `flags` are the arguments of rows.cu about mask and reset."""

    def record_wave(
        self,
        frame: Frame,
        whole: Span,
        is_padded: bool,
        launch: Launch,
        spans: list[Span],
        wave: Number,
        is_first: bool,
    ) -> None:
        """Without a wavefront, a wave is one layer. `is_padded`: the caller's x and y are not packed."""
        raise NotImplementedError

    def _sources(self, launches: Sequence[Launch]) -> list[Source]:
        gemms = (
            self.program.gpu.gemm_source(each.signature)
            for each in self._work
            if isinstance(each, outer.Gemm)
        )
        stores = (layer.source for layer in self.program.layers)
        found = [*(source for launch in launches for source in launch.sources), self.program.rows_source]
        return found + [source for source in (*gemms, *stores) if source is not None]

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
        found = [
            outer.bound(self.program, each, getattr(each.layer, name), wide_dw) for each in self.layout.layers
        ]
        self._work += [work for own in found for work in own]
        return found

    def _link(self, placed: Placed) -> rows.Move:
        task, spec, backward = self.program.task, self.program.task.spec, self.form.backward
        source, target = (placed.bindings["y"], placed.output)[:: -1 if backward else 1]
        return rows.Move(
            self.program, source, target, task.state_sizes[0], spec.layer_merge(placed.number),
            placed.factors if backward else Binding(), backward=backward, directions=spec.directions,
            drops=task.dropout and placed.number < spec.num_layers - 1, layer=placed.number,
        )  # fmt: skip

    def _record_link(self, frame: Frame, span: Span, is_padded: bool) -> None:
        link, is_top = self._links[span.layer], span.layer == len(self._links) - 1
        if link is not None:
            link.record(frame, _with_padding(frame, span, is_top and is_padded), is_top and is_padded)

    @staticmethod
    def _record_each(frame: Frame, work: list[list[Any]], spans: list[Span]) -> None:
        if len(spans) == 1:
            for each in work[spans[0].layer]:
                each.record(frame, spans[0])
        elif spans:
            for gemms in zip(*(work[span.layer] for span in spans), strict=True):
                outer.record_wave(frame, list(gemms), spans)


class Forward(Pass):
    def __init__(self, program: Program, form: Form) -> None:
        super().__init__(program, form)
        self._derive, self._feed = self._bound("derive"), self._bound("feed")

    def record_start(self, frame: Frame, whole: Span, is_padded: bool, flags: dict[str, Number]) -> None:
        task, layout, gathers = self.program.task, self.layout, self.form.gathers_x
        if gathers or task.reset:
            source, target = (
                layout.given("x", task.spec.input_size, self.form.shared_x),
                layout.x if gathers else Binding(),
            )
            fields = {"flag_directions": task.spec.directions, "reversed": task.spec.reverse}
            gather = rows.Move(self.program, source, target, task.spec.input_size if gathers else 1, **fields)  # type: ignore[arg-type]
            gather.record(frame, whole, is_padded, flags=frame.flags, **flags)
        for layer in range(task.spec.num_layers):
            self._record_each(frame, self._derive, [whole._replace(layer=layer)])

    def record_wave(
        self,
        frame: Frame,
        whole: Span,
        is_padded: bool,
        launch: Launch,
        spans: list[Span],
        wave: Number,
        is_first: bool,
    ) -> None:
        if spans[0].layer not in self.form.feeds_inside:
            self._record_each(frame, self._feed, spans)
        launch.record(frame, spans, wave, is_first)
        for span in spans:
            self._record_link(frame, span, is_padded)


class Backward(Pass):
    def __init__(self, program: Program, form: Form) -> None:
        super().__init__(program, form)
        self._dx, self._dw = self._bound("dx"), self._bound("dw") if form.dw_itemsize else None

    def record_wave(
        self,
        frame: Frame,
        whole: Span,
        is_padded: bool,
        launch: Launch,
        spans: list[Span],
        wave: Number,
        is_first: bool,
    ) -> None:
        task, bases, size = self.program.task, frame.bases, launch.partial_bytes
        frame.partial_rows, bases["partials", "first"] = launch.partial_rows, frame.scratch
        bases["partials", "direction"], bases["partials", "member"] = size, task.spec.directions * size
        for span in spans:
            if span.layer < task.spec.num_layers - 1 or self.form.has_y:
                self._record_link(frame, span, is_padded)
            elif self.layout.layers[-1].is_linked:
                dy = self.layout.layers[-1].bindings["y"]
                self.program.gpu.record_clearing(
                    frame.script, frame.at(dy.place), task.members * frame.at(dy.member)
                )
        launch.record(frame, spans, wave, is_first)
        for span in spans:
            if span.is_last and self._dw is not None:
                bases["partials", "first"] = frame.scratch + (span.layer * size if frame.span else 0)
                self._record_each(frame, self._dw, [whole._replace(layer=span.layer)])
        is_bottom = spans[0].layer == 0
        self._record_each(frame, self._dx, spans[1:] if is_bottom and self.form.copies_dx is None else spans)
        if is_bottom and self.form.copies_dx:
            members = {"members": 1, "summed": task.members} if self.form.shared_x else {}
            ends = self.layout.layers[0].bindings["dx"], self.layout.given("dx", task.spec.input_size)
            scatter = rows.Move(self.program, *ends, task.spec.input_size, **members)  # type: ignore[arg-type]
            scatter.record(frame, _with_padding(frame, spans[0], is_padded), is_padded)


def _with_padding(frame: Frame, span: Span, is_padded: bool) -> Span:
    """The caller's array may go on after the longest sequence. A wavefront's never does."""
    return span._replace(steps=PADDED_STEPS) if is_padded and not frame.span else span
