"""A pass over the whole stack: which launches it makes, and in which order."""

import functools
import itertools
from collections.abc import Container, Sequence
from typing import Any

from cuprnn.backends.fused import grouped, outer, rows
from cuprnn.backends.fused.direct import Direct, Gemm
from cuprnn.backends.fused.frame import Binding, Frame, Span
from cuprnn.backends.fused.layout import Form, Layout, Placed
from cuprnn.backends.fused.loops.interface import Launch
from cuprnn.backends.fused.loops.persistent import PersistentLaunch
from cuprnn.backends.fused.loops.staged import StagedLaunch
from cuprnn.backends.fused.loops.tiled import TiledLaunch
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
        self._masked = program.task.mask or form.truncates
        self._links = [self._link(placed) if placed.is_linked else None for placed in self.layout.layers]
        self._work: list[outer.Gemm | outer.Stores] = []
        self.launches_for = functools.lru_cache(maxsize=256)(self._launches_for)
        self.compile = functools.lru_cache(maxsize=256)(self._compile)

    def _launches_for(self, size: int, dense: bool = False) -> list[Launch]:
        """One for each layer, or one for a wavefront. They are planned, but not compiled."""
        program, layers, form = self.program, self.layout.layers, self.form
        if program.obstacle:
            return [StagedLaunch(program, placed, size, form.backward, self._masked) for placed in layers]
        if not form.wavefront:
            return [self._launch(placed, size, dense) for placed in layers]
        plan = program.wave_plan(form.backward, self._masked, size)
        assert plan is not None
        return [PersistentLaunch(program, layers, plan, size, self._masked, form)]

    def _launch(self, placed: Placed, size: int, dense: bool) -> Launch:
        program, form, is_inside = self.program, self.form, placed.number in self.form.inside
        problem = placed.number, form.backward, self._masked, size
        if not form.direct and (tiled := program.tiled_plan(*problem, dense, is_inside)):
            return TiledLaunch(program, placed, tiled, size, self._masked, dense)
        if is_inside:
            plan = program.inside_plan(*problem, form.direct)
        else:
            plan = (program.one_step_plan if form.one_step else program.plan)(*problem)
        assert plan is not None
        return PersistentLaunch(program, [placed], plan, size, self._masked, form)

    def _compile(self, size: int, dense: bool, backward: Form | None) -> None:
        """The kernels of the `backward` that may follow come with these: side by side they take no longer."""
        program = self.program
        both = [self, *([pass_of(program, backward)] if backward else [])]

        def likely() -> list[Source]:
            """Another T may move GEMMs out of the loop. And once B has changed, it will again."""
            plain = [pass_of(program, each.form._replace(inside=())) for each in both if each.form.inside]
            launches = [launch for each in (*plain, *both) for launch in each.launches_for(size, dense)]
            loops = {each.sources[0]: each for each in launches if isinstance(each, PersistentLaunch)}
            others = [each.other_sources()[::-1] for each in loops.values() if program.has_compiled]
            in_turn = [source for sources in itertools.zip_longest(*others) for source in sources if source]
            return [*[grouped.source_of(program.precision)] * bool(loops), *loops, *in_turn]

        program.gpu.compile(
            [s for each in both for s in each._sources(each.launches_for(size, dense))], likely
        )
        program.has_compiled = True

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
        if self.form.direct or (self.form.backward and self.form.inside):
            found.append(grouped.source_of(self.program.precision))
        return found + [source for source in (*gemms, *stores) if source is not None]

    def _bound(self, name: str, skipped: Container[int] = ()) -> list[list[Any]]:
        """Each layer's work of that name."""
        wide_dw = self.form.dw_itemsize > self.program.task.dtype.itemsize
        found = [
            []
            if each.number in skipped
            else outer.bound(self.program, each, getattr(each.layer, name), wide_dw)
            for each in self.layout.layers
        ]
        self._work += [work for own in found for work in own]
        return found

    def _direct(self, span: Span) -> Direct:
        direct = self.program.layers[span.layer].direct
        assert direct is not None
        return direct

    def _job(self, gemm: Gemm, frame: Frame, span: Span, as_it_is: bool = False) -> grouped.Job:
        return grouped.job_of(self.program, self.layout.layers[span.layer], gemm, frame, span, as_it_is)

    def _link(self, placed: Placed) -> rows.Move:
        task, spec, backward = self.program.task, self.program.task.spec, self.form.backward
        source, target = (placed.bindings["y"], placed.output)[:: -1 if backward else 1]
        return rows.Move(
            self.program, source, target, task.state_sizes[0], spec.layer_merge(placed.number),
            placed.factors if backward else Binding(), backward=backward, directions=spec.directions,
            split_pitch=self.layout.pitch(task.state_sizes[0]),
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
        unfed = range(len(program.layers)) if form.direct else form.inside
        unpadded = unfed if form.direct or program.task.mode != "train" else ()
        self._derive, self._pads = self._bound("derive"), self._bound("pads", unpadded)
        self._feed = self._bound("feed", unfed)
        # The tape has room for all of the first layer's feeds, so those need no launch in each wave.
        self._feeds_first = form.wavefront and program.task.mode == "train"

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
            for work in (self._derive, self._pads):
                self._record_each(frame, work, [whole._replace(layer=layer)])
        if self._feeds_first:
            self._record_feeds(frame, [whole])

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
        self._record_feeds(frame, [span for span in spans if span.layer or not self._feeds_first])
        launch.record(frame, spans, wave, is_first)
        for span in spans:
            self._record_link(frame, span, is_padded)

    def _record_feeds(self, frame: Frame, spans: list[Span]) -> None:
        if not self.form.direct:
            self._record_each(frame, self._feed, spans)
            return
        jobs = []
        for span in spans:
            direct = self._direct(span)
            if span.layer not in self.form.inside:
                jobs.append(self._job(direct.feed, frame, span))
            if self.form.one_step and direct.product:
                jobs.append(self._job(direct.product, frame, span))
        grouped.record(self.program, frame, jobs)


class Backward(Pass):
    def __init__(self, program: Program, form: Form) -> None:
        super().__init__(program, form)
        every = range(len(program.layers))
        own_dw = every if form.direct else form.inside
        self._dx = self._bound("dx", every if form.direct else ())
        self._dw = self._bound("dw", own_dw if form.dw_itemsize else every)
        self._dw_rest = self._bound("dw_rest", [n for n in every if not (form.dw_itemsize and n in own_dw)])
        # The caller's dx has room for all steps, so it needs no launch in each wave.
        self._dx_last = form.wavefront and form.copies_dx is False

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
        ended = [whole._replace(layer=span.layer) for span in spans if span.is_last]
        is_bottom, to_dx = spans[0].layer == 0, spans
        if is_bottom and (self.form.copies_dx is None or self._dx_last):
            to_dx = spans[1:] + [whole] * (self._dx_last and spans[0].is_last)
        self._record_grouped(frame, launch, ended, to_dx)
        for span in ended:
            bases["partials", "first"] = frame.scratch + (span.layer * size if frame.span else 0)
            for work in (self._dw, self._dw_rest):
                self._record_each(frame, work, [span])
        self._record_each(frame, self._dx, to_dx)
        if is_bottom and self.form.copies_dx:
            members = {"members": 1, "summed": task.members} if self.form.shared_x else {}
            ends = self.layout.layers[0].bindings["dx"], self.layout.given("dx", task.spec.input_size)
            scatter = rows.Move(self.program, *ends, task.spec.input_size, **members)  # type: ignore[arg-type]
            scatter.record(frame, _with_padding(frame, spans[0], is_padded), is_padded)

    def _record_grouped(self, frame: Frame, launch: Launch, ended: list[Span], to_dx: list[Span]) -> None:
        form, jobs, summed, dh = self.form, list[grouped.Job](), [], []
        for span in ended if form.dw_itemsize else ():
            if span.layer in form.inside:
                assert isinstance(launch, PersistentLaunch)
                for gemm in self._direct(span).dw:
                    parts = grouped.Parts(*launch.summed(frame, gemm))
                    summed.append((self._job(gemm, frame, span, as_it_is=True), parts))
            elif form.direct:
                jobs += [self._job(gemm, frame, span) for gemm in self._direct(span).dw]
        if form.direct:
            jobs += [self._job(dx, frame, span) for span in to_dx if (dx := self._direct(span).dx)]
        if form.one_step and (form.has_dstates or 0 in self.layout.own_states):
            dh = [self._job(gemm, frame, ended[0]) for gemm in self._direct(ended[0]).dh]
        grouped.record(self.program, frame, jobs + dh[:1], summed)
        for job in dh[1:]:  # each adds to the one before
            grouped.record(self.program, frame, [job])


def _with_padding(frame: Frame, span: Span, is_padded: bool) -> Span:
    """The caller's array may go on after the longest sequence. A wavefront's never does."""
    return span._replace(steps=PADDED_STEPS) if is_padded and not frame.span else span
