"""The persistent time loop: its generated cell, and the layout of its tape."""

import itertools

from cuprnn._compiler.graph import ROWS
from cuprnn._compiler.loop import Loop
from cuprnn._compiler.pieces import Misaligned
from cuprnn._compiler.stages import Lowering, View
from cuprnn.backends.fused.codegen import feeds as feeding
from cuprnn.backends.fused.codegen import scalar
from cuprnn.backends.fused.codegen.blocks import Blocks, is_zero
from cuprnn.backends.fused.codegen.cell import CellCode
from cuprnn.backends.fused.loops.interface import Arrays, GradientViews, Run
from cuprnn.backends.fused.plan import Workload, padded

MOST_LAYERS = 8  # in a wavefront
_MOST_GEMMS, _MOST_SLOTS, _MOST_SOURCES = 8, 32, 32


class Persistent:
    """A `TimeLoop`.

    Raises:
        Misaligned: With what the cell does that this loop cannot.
    """

    def __init__(self, loop: Loop, arrays: Arrays, derive: Lowering, masked: bool, wide_tape: bool) -> None:
        self._loop, self._precision = loop, arrays.precision
        self.blocks = blocks = Blocks(loop, arrays.is_half, wide_tape)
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
        self._tape = arrays.add("tape", (ROWS, blocks.slots * self.pitch), False, "slots")
        self._dslots = self._tape._replace(buffer="dslots")
        if blocks.scalars:
            arrays.by_name["scalars"] = arrays.by_name["slots"]._replace(row_bytes=4 * blocks.scalars)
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
        multiplies_x = workload.inputs and not workload.backward
        starts = [start for start, _ in self.product_spans] if one_step else []
        places = code.phases.places if one_step and not workload.backward else {}
        products = sorted(places, key=places.__getitem__)
        sizes = scalar.constants(
            SUMMED_SLOTS=workload.summed_blocks,
            FIRST_OPERAND_SLOT=min(blocks.operand_slots.values(), default=0),
            OPERAND_SLOTS=len(blocks.operand_slots) * (workload.summed_blocks > 0),
            PRODUCT_SPANS=len(starts),
        )
        return code.header + "\n".join([
            *feeding.header(code, feeds if multiplies_x else None, workload.inputs),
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
                self._runs(spans(node), list(map(blocks.gradient_slot, dproducts, widths)), self._dslots),
            ))  # fmt: skip
        return GradientViews(self._feed_runs(self._dslots), dvectors, products)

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
