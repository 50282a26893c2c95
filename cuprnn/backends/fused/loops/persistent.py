"""The persistent time loop: its generated cell, the layout of its tape, and its launch."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cuprnn._compiler.graph import ROWS
from cuprnn._compiler.loop import Loop
from cuprnn._compiler.pieces import Misaligned
from cuprnn._compiler.stages import Lowering, View
from cuprnn.backends.fused.codegen.blocks import Blocks, is_zero
from cuprnn.backends.fused.codegen.cell import CellCode
from cuprnn.backends.fused.loops.interface import GradientViews, Run, Storage
from cuprnn.backends.fused.plan import Plan, Tiling, Workload, ceil_div, padded
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.structs import struct

if TYPE_CHECKING:
    from cuprnn.backends.fused.frame import Frame, Span
    from cuprnn.backends.fused.layout import Placed
    from cuprnn.backends.fused.program import Program

MOST_LAYERS = 8  # in a wavefront
_MOST_GEMMS, _MOST_SLOTS, _MOST_SOURCES = 4, 32, 32
_PREPARE_THREADS, _PREPARE_BLOCKS_PER_SM = 256, 8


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
        self.codes = [CellCode(blocks, backward, derive) for backward in (False, True)[: 1 + loop.switches.training]]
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
            products.append((
                self._loop.matrices[node.args[1]],
                self._runs(blocks.cutter.operand_spans(node), [blocks.operand_slots[p] for p in operands], self._tape),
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
        return [Run([spans[i] for i in own], self.pitch, view.moved(1, slots[own[0]] * self.pitch)) for own in members]


class PersistentLaunch:
    """A `Launch` of one layer, or in a wavefront of all."""

    def __init__(
        self, program: "Program", layers: Sequence["Placed"], plan: Plan, size: int, masked: bool
    ) -> None:
        task, time_loop, wavefront = program.task, layers[0].layer.time_loop, len(layers) > 1
        assert isinstance(time_loop, Persistent)
        self._program, self._plan, self._layers, self._masked = program, plan, layers, masked
        self._backward, self._wavefront = plan.tiling.workload.backward, wavefront
        self._code, self._pitch = time_loop.codes[self._backward], time_loop.pitch
        self._directions = task.spec.directions
        self._strands = len(layers) if wavefront else task.members * self._directions
        self._listed = MOST_LAYERS if wavefront else 2
        self.sources = [self.source_for(plan.tiling)]

        self.partial_rows = plan.groups * plan.tiling.tile_sequences
        vectors = len(time_loop.blocks.gradient_vectors) if self._backward else 0
        self.partial_bytes = self.partial_rows * vectors * self._pitch * 4
        sizes = [padded(self._strands * each, 256) for each in (self.partial_bytes, *self._scratch(size, time_loop.blocks))]
        *self._starts, self.scratch_bytes = itertools.accumulate(sizes)
        most = _PREPARE_BLOCKS_PER_SM * program.gpu.limits.sms
        self._prepare_blocks = min(most, ceil_div(max(sizes[1:4]), 16 * _PREPARE_THREADS))
        self._kernels: tuple[Any, Any] | None = None
        self._template = self._fixed_arguments()

    def source_for(self, tiling: Tiling) -> Source:
        task = self._program.task
        own = {"ensemble": task.members > 1, "mask": self._masked, "restart": task.reset, "listed": self._listed}
        settings = replace(tiling, wavefront=self._wavefront).settings() | own
        return Source.of("persistent.cu", settings | {"precision": self._program.precision}, self._code.header)

    def run(self, frame: "Frame", spans: list["Span"], wave: int) -> None:
        prepare, time_loop = self._kernels or self._load()
        args, at, scratch, plan = self._template.from_buffer_copy(self._fixed), frame.at, frame.scratch, self._plan
        args.batch, args.noise, args.states = frame.batch, frame.noise, frame.states
        args.weights, args.flags = frame.bases["weights"], frame.flags
        args.fragments, args.operand_rings, args.total_rings, args.parked, args.resting = [scratch + s for s in self._starts]
        if frame.needs_dw:
            args.partials = scratch
        for span in spans:
            placed = self._layers[span.layer if self._wavefront else 0]
            y, tape, spent, scalars, derived = placed.strand
            own = y.origin(frame, span), tape.origin(frame, span), spent.origin(frame, span), at(scalars.place), at(derived.place)
            args.listed[span.layer if self._wavefront else 0] = own
            if self._directions > 1:
                args.listed[1] = tuple([first and first + at(each.direction) for first, each in zip(own, placed.strand, strict=True)])
        if self._program.task.members > 1:
            args.y_stride = at(y.member)
        if placed.traced is not None:
            args.traced = at(placed.traced.place)
        first, end = 0, self._strands
        if self._wavefront:
            args.wave, args.span, first, end = wave, frame.span, spans[0].layer, spans[-1].layer + 1
        if self._prepare_blocks and not (self._wavefront and wave):
            for index, placed in enumerate(self._layers[1:], 1):  # all of a wavefront's matrices are laid out at once
                args.listed[index].derived = at(placed.strand[4].place)
            args.listed[0].derived = at(self._layers[0].strand[4].place)
            prepare(self._prepare_blocks, args, frame.stream)
        blocks = plan.groups * plan.tiling.group_blocks
        for args.first_strand in range(first, end, plan.side_by_side):
            time_loop(min(plan.side_by_side, end - args.first_strand) * blocks, args, frame.stream)

    def _load(self) -> tuple[Any, Any]:
        tiling, kernel = self._plan.tiling, self._program.gpu.kernel
        shape = tiling.block_threads, tiling.shared_bytes, tiling.cluster, tiling.route == "l2"
        self._kernels = kernel(self.sources[0], "prepare", _PREPARE_THREADS), kernel(self.sources[0], "time_loop", *shape)
        return self._kernels

    def _scratch(self, size: int, blocks: Blocks) -> list[int]:
        """Each strand's bytes of fragments, operand rings, total rings, parked and resting states."""
        tiling, workload = self._plan.tiling, self._plan.tiling.workload
        tiles, slots = ceil_div(size, tiling.tile_sequences), tiling.ring_slots * (tiling.route == "l2")
        return [
            tiling.group_blocks * tiling.chunks * tiling.chunk_bytes,
            tiles * slots * tiling.split_k * tiling.slice_bytes,
            (workload.reductions > 0) * self._plan.groups * slots * tiling.tile_sequences * tiling.group_blocks * 16,
            tiling.interleaved * tiles * tiling.group_blocks * workload.carried * tiling.cell_threads * tiling.width * 4,
            self._wavefront * size * len(blocks.states) * self._pitch * 4,
        ]

    def _fixed_arguments(self) -> Any:
        task, sources = self._program.task, self._code.sources
        sizes = {"STATES": len(task.state_sizes), "LISTED": self._listed, "SOURCES": max(1, len(sources))}
        kind = struct("persistent/arguments.cuh", **sizes)
        args = kind(
            strands=self._strands,
            directions=self._directions,
            reversed=task.spec.reverse,
            layer=self._layers[0].number,
            groups=self._plan.groups,
            weights_stride=self._program.weights_bytes,
            derived_stride=self._layers[0].strand[4].member.fixed,
        )
        entries = [(placed, direction) for placed in self._layers for direction in range(self._directions)]
        for entry, (placed, direction) in enumerate(entries):
            own = placed.layer.time_loop.codes[self._backward].sources  # type: ignore[attr-defined]
            args.sources[entry][: len(own)] = [placed.offset_from_home(name, direction) for name in own]
        self._fixed = bytes(args)
        return kind
