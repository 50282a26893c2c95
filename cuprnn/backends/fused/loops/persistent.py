"""The persistent time loop: its generated cell, the layout of its tape, and its launch."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cuprnn._compiler.graph import ROWS
from cuprnn._compiler.loop import Loop
from cuprnn._compiler.pieces import Misaligned
from cuprnn._compiler.stages import Lowering, View
from cuprnn.backends.fused.codegen import feeds as feeding
from cuprnn.backends.fused.codegen import scalar
from cuprnn.backends.fused.codegen.blocks import Blocks, is_zero
from cuprnn.backends.fused.codegen.cell import CellCode
from cuprnn.backends.fused.frame import Binding, Frame, Span
from cuprnn.backends.fused.loops.interface import GradientViews, Run, Storage
from cuprnn.backends.fused.plan import Limits, Plan, Tiling, Workload, ceil_div, padded, tilings_over_batches
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.script import Number
from cuprnn.backends.fused.runtime.structs import struct

if TYPE_CHECKING:
    from cuprnn.backends.fused.direct import Gemm
    from cuprnn.backends.fused.layout import Form, Placed
    from cuprnn.backends.fused.program import Program

MOST_LAYERS = 8  # in a wavefront
_MOST_GEMMS, _MOST_SLOTS, _MOST_SOURCES = 4, 32, 32
PREPARE_THREADS, _PREPARE_BLOCKS_PER_SM = 256, 8


def prepare_blocks(nbytes: int, limits: Limits) -> int:
    """For a `prepare` kernel whose largest array has that size."""
    return min(_PREPARE_BLOCKS_PER_SM * limits.sms, ceil_div(nbytes, 16 * PREPARE_THREADS))


class Persistent:
    """A `TimeLoop`.

    Raises:
        Misaligned: With what the cell does that this loop cannot.
    """

    def __init__(self, loop: Loop, storage: Storage, derive: Lowering, masked: bool, wide_tape: bool) -> None:
        self._loop, self._precision = loop, storage.precision
        self.blocks = blocks = Blocks(loop, storage.is_half, wide_tape)
        if any(start % 8 for start, _ in blocks.shown_spans[0]):
            raise Misaligned("its output is made of parts that do not start at multiples of 8")
        if blocks.slots > _MOST_SLOTS:
            raise Misaligned(f"a step needs {blocks.slots} vectors on the tape, and {_MOST_SLOTS} fit")
        self.codes = [
            CellCode(blocks, backward, derive) for backward in (False, True)[: 1 + loop.switches.training]
        ]
        if (gemms := len(self.codes[0].phases.operands)) > _MOST_GEMMS:
            raise Misaligned(f"a step has {gemms} GEMMs that wait for each other, and {_MOST_GEMMS} fit")
        if any(len(code.sources) > _MOST_SOURCES for code in self.codes):
            raise Misaligned(f"it reads more than {_MOST_SOURCES} parameters in the loop")
        self.pitch = padded(blocks.hidden)
        self._tape = storage.add("tape", (ROWS, blocks.slots * self.pitch), False, "slots")
        self._spent = self._tape._replace(buffer="spent")
        if blocks.scalars:
            storage.arrays["scalars"] = storage.arrays["slots"]._replace(row_bytes=4 * blocks.scalars)
        if loop.switches.taps:
            storage.add("traced", (ROWS, sum(map(len, blocks.shown)) * self.pitch), True, "traced")
        self.feeds = self._feed_runs(self._tape)

    def workload(self, backward: bool, masked: bool) -> Workload:
        return self.codes[backward].workload(self._precision, masked)

    def inside_workload(
        self, backward: bool, masked: bool, inputs: int, feeds: feeding.Feeds | None
    ) -> Workload | None:
        """With an x of so many columns: forward for `feeds`, and backward for the matrices' gradients."""
        plain, blocks = self.workload(backward, masked), self.blocks
        if not backward:
            return feeds and plain._replace(
                inputs=inputs, accumulator_blocks=len(feeds.columns), staged_blocks=0
            )
        if plain.gemms != 1 or self.codes[1].stores_late:
            return None
        columns = padded(inputs, 16) + padded(len(blocks.operand_slots) * self.pitch, 16)
        return plain._replace(inputs=inputs, summed_blocks=len(blocks.gradient_slots), summed_columns=columns)

    def header(self, workload: Workload, feeds: feeding.Feeds | None, one_step: bool) -> str:
        """The cell's, and what follows it."""
        code, blocks = self.codes[workload.backward], self.blocks
        is_fed = workload.inputs and not workload.backward
        starts = [start for start, _ in self.product_spans] if one_step else []
        products = (
            []
            if workload.backward or not one_step
            else sorted(code.phases.places, key=code.phases.places.__getitem__)
        )
        sizes = scalar.constants(
            SUMMED_SLOTS=workload.summed_blocks,
            FIRST_OPERAND_SLOT=min(blocks.operand_slots.values(), default=0),
            OPERAND_SLOTS=len(blocks.operand_slots) * (workload.summed_blocks > 0),
            PRODUCT_SPANS=len(starts),
        )
        return code.header + "\n".join([
            *feeding.header(code, feeds if is_fed else None, workload.inputs),
            *sizes,
            *scalar.table("int", "product_span", [[starts.index(piece.attribute[1])] for piece in products]),
            "",
        ])  # fmt: skip

    @property
    def product_spans(self) -> list[tuple[int, int]]:
        """Of the first recurrent GEMM."""
        return self.blocks.cutter.spans(self._loop.products[0])

    def gradient_views(self) -> GradientViews:
        blocks, spans = self.blocks, self.blocks.cutter.spans
        numbers = {piece: number for number, piece in enumerate(blocks.gradient_vectors)}
        partials = View("partials", 0, (len(numbers) * self.pitch, 1))
        dvectors = [
            [
                (None if is_zero(piece) else partials.moved(1, numbers[piece] * self.pitch), stop - start)
                for piece, (start, stop) in zip(pieces, spans(vector), strict=True)
            ]
            for vector, pieces in zip(self._loop.vectors, blocks.dvectors, strict=True)
        ]
        products = []
        for node, operands, dproducts in zip(blocks.products, blocks.operands, blocks.dproducts, strict=True):
            widths = [stop - start for start, stop in spans(node)]
            slots = [blocks.operand_slots[piece] for piece in operands]
            products.append((
                self._loop.matrices[node.args[1]],
                self._runs(blocks.cutter.operand_spans(node), slots, self._tape),
                self._runs(spans(node), list(map(blocks.gradient_slot, dproducts, widths)), self._spent),
            ))  # fmt: skip
        return GradientViews(self._feed_runs(self._spent), dvectors, products)

    def traced(self) -> list[list[tuple[int, int]]]:
        columns = itertools.count(0, self.pitch)
        return [[(next(columns), stop - start) for start, stop in spans] for spans in self.blocks.shown_spans]

    def _feed_runs(self, view: View) -> list[Run]:
        blocks = self.blocks
        return [
            self._runs(blocks.cutter.spans(feed), [blocks.feed_slots[piece] for piece in pieces], view)[0]
            for feed, pieces in zip(self._loop.feeds, blocks.feeds, strict=True)
        ]

    def _runs(self, spans: list[tuple[int, int]], slots: list[int], view: View) -> list[Run]:
        """Spans in neighbouring slots make one run, and so one GEMM."""
        groups = itertools.groupby(range(len(spans)), lambda index: slots[index] - index)
        members = (list(group) for _, group in groups)
        return [
            Run([spans[i] for i in own], self.pitch, view.moved(1, slots[own[0]] * self.pitch))
            for own in members
        ]


class PersistentLaunch:
    """A `Launch` of one layer, or in a wavefront of all."""

    def __init__(
        self,
        program: "Program",
        layers: Sequence["Placed"],
        plan: Plan,
        size: int,
        masked: bool,
        form: "Form",
    ) -> None:
        task, time_loop, wavefront = program.task, layers[0].layer.time_loop, form.wavefront
        assert isinstance(time_loop, Persistent)
        self._program, self.plan, self._layers, self._masked = program, plan, layers, masked
        self._form, workload = form, plan.tiling.workload
        self._header = time_loop.header(workload, layers[0].layer.feeds_inside, form.one_step)
        self._backward, self._wavefront = workload.backward, wavefront
        self._code, self._pitch = time_loop.codes[self._backward], time_loop.pitch
        self._directions = task.spec.directions
        self.strands = len(layers) if wavefront else task.members * self._directions
        self._listed = MOST_LAYERS if wavefront else 2
        self.sources = [self.source_for(plan.tiling)]

        self.partial_rows = plan.groups * plan.tiling.tile_sequences
        vectors = len(time_loop.blocks.gradient_vectors) if self._backward else 0
        self.partial_bytes = self.partial_rows * vectors * self._pitch * 4
        sizes = [
            padded(self.strands * each, 256)
            for each in (self.partial_bytes, *self._scratch(size, time_loop.blocks))
        ]
        *self._starts, self.scratch_bytes = itertools.accumulate(sizes)
        self._prepare_blocks = prepare_blocks(max(sizes[1:4]), program.gpu.limits)
        counts = {
            "STATES": len(task.state_sizes),
            "LISTED": self._listed,
            "SOURCES": max(1, len(self._code.sources)),
        }
        self._kind = struct("persistent/arguments.cuh", **counts)

    def source_for(self, tiling: Tiling) -> Source:
        task = self._program.task
        own = {
            "ensemble": task.members > 1,
            "mask": self._masked,
            "restart": task.reset,
            "listed": self._listed,
            "one_step": self._form.one_step,
            "y_pitch": task.state_sizes[0] if self._form.direct else padded(task.state_sizes[0]),
        }
        settings = replace(tiling, wavefront=self._wavefront).settings() | own
        return Source.of("persistent.cu", settings | {"precision": self._program.precision}, self._header)

    def other_sources(self) -> list[Source]:
        """Those that other batch sizes would take."""
        tilings = tilings_over_batches(self.plan.tiling.workload, self.strands, self._program.gpu.limits)
        return list(map(self.source_for, tilings))

    def record(self, frame: Frame, spans: list[Span], wave: Number, is_first: bool) -> None:
        plan, tiling, script = self.plan, self.plan.tiling, frame.script
        kernel = functools.partial(self._program.gpu.kernel, self.sources[0])
        arguments = functools.partial(script.struct, self._kind, **self._fields(frame, spans), wave=wave)
        time_loop = kernel(
            "time_loop", tiling.block_threads, tiling.shared_bytes, tiling.cluster, tiling.route == "l2"
        )
        first, end = (spans[0].layer, spans[-1].layer + 1) if self._wavefront else (0, self.strands)
        for start in range(first, end, plan.side_by_side):
            blocks = min(plan.side_by_side, end - start) * plan.groups * tiling.group_blocks
            own = arguments(first_strand=start)
            if self._prepare_blocks and is_first and start == first:
                kernel("prepare", PREPARE_THREADS).record(script, self._prepare_blocks, own)
            time_loop.record(script, blocks, own)

    def summed(self, frame: Frame, gemm: "Gemm") -> tuple[Any, ...]:
        """Where the loop has left one of `Direct.dw`: the fields of `grouped.Parts`."""
        workload, blocks = self.plan.tiling.workload, self._code.blocks
        columns, column = workload.summed_columns, 0
        if gemm.b.view.buffer != "x":
            first_operand = min(blocks.operand_slots.values()) * self._pitch
            column = padded(workload.inputs, 16) + gemm.b.view.offset - first_operand
        first = frame.scratch + self._starts[-1] + 4 * (gemm.a.view.offset * columns + column)
        strand = self.plan.groups * workload.sum_bytes
        strides = [self._directions * strand, strand, 4 * gemm.a.step * columns]
        return (first, strides, columns, 1), self.plan.groups, workload.sum_bytes

    def _fields(self, frame: Frame, spans: list[Span]) -> dict[str, Any]:
        task, first, at = self._program.task, self._layers[0], frame.at
        span_of = {span.layer: span for span in spans}
        entries = [(placed, direction) for placed in self._layers for direction in range(self._directions)]
        listed, sources = [], []
        for placed, direction in entries:
            feeds = placed.layer.feeds_inside if self.plan.tiling.workload.inputs else None
            own = [
                placed.bindings.get(name, Binding())
                for name in ("y", "slots", "spent", "scalars", "derived", "x", feeds and feeds.matrix.buffer)
            ]
            span = span_of.get(placed.number, spans[0])  # an idle layer's rows are not looked at
            listed.append(tuple(each.origin(frame, span) + direction * at(each.direction) for each in own))
            names = placed.layer.time_loop.codes[self._backward].sources  # type: ignore[attr-defined]
            sources.append([placed.offset_from_home(name, direction) for name in names])
        scratch = ("fragments", "operand_rings", "total_rings", "parked", "resting", "weight_sums")
        return {name: frame.scratch + start for name, start in zip(scratch, self._starts, strict=True)} | {
            "batch": frame.batch,
            "noise": frame.noise,
            "states": frame.states,
            "strands": self.strands,
            "directions": self._directions,
            "reversed": task.spec.reverse,
            "layer": first.number,
            "groups": self.plan.groups,
            "span": frame.span,
            "weights_stride": self._program.weights_bytes,
            "derived_stride": at(first.bindings["derived"].member),
            "y_stride": at(first.bindings["y"].member),
            "x_stride": at(first.bindings["x"].member),
            "products": at(first.bindings.get("products", Binding()).place),
            "weights": frame.bases["weights"],
            "flags": frame.flags,
            "traced": at(first.bindings.get("traced", Binding()).place),
            "partials": frame.scratch if frame.needs_dw else 0,
            "listed": listed,
            "sources": sources,
        }

    def _scratch(self, size: int, blocks: Blocks) -> list[int]:
        """Each strand's bytes of fragments, both rings, parked and resting states, and weights' sums."""
        tiling, workload = self.plan.tiling, self.plan.tiling.workload
        tiles, slots = ceil_div(size, tiling.tile_sequences), tiling.ring_slots * (tiling.route == "l2")
        return [
            tiling.group_blocks * tiling.matrix_chunks * tiling.chunk_bytes,
            tiles * slots * tiling.split_k * tiling.slice_bytes,
            (workload.reductions > 0)
            * self.plan.groups
            * slots
            * tiling.tile_sequences
            * tiling.group_blocks
            * 16,
            tiling.interleaved
            * tiles
            * tiling.group_blocks
            * workload.carried
            * tiling.cell_threads
            * tiling.width
            * 4,
            self._wavefront * size * len(blocks.states) * self._pitch * 4,
            self.plan.groups * workload.sum_bytes,
        ]
