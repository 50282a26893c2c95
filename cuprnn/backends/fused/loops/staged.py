"""The staged time loop, which runs any cell in any type on any card: its generated stores."""

import itertools
from typing import NamedTuple

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, Name, Node, kind_of
from cuprnn._compiler.loop import Loop
from cuprnn._compiler.options import LIVE
from cuprnn._compiler.stages import Lowering, View, without_variance
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.codegen import scalar
from cuprnn.backends.fused.codegen.stores import SEQUENCES, SHARED_BYTES, StoreWriter
from cuprnn.backends.fused.loops.interface import Array, Arrays, GradientViews, Life, Run
from cuprnn.backends.fused.plan import Limits, padded
from cuprnn.backends.fused.runtime.compiler import Source


class StagedCode(NamedTuple):
    source: Source
    buffers: list[Name]
    stages: int


class Staged:
    """A `TimeLoop`. Its tape holds the feeds, the old states and the products."""

    def __init__(self, loop: Loop, arrays: Arrays, derive: Lowering, masked: bool, wide_tape: bool) -> None:
        self._loop, self._arrays, trains = loop, arrays, loop.switches.training
        outside = loop.vectors | loop.matrices
        self._known = dict(zip(outside, map(derive.view, without_variance(outside.values())), strict=True))
        self.feeds = [self._run(feed.width, "tape") for feed in loop.feeds]
        self._known |= {feed: run.view for feed, run in zip(loop.feeds, self.feeds, strict=True)}
        self._taped = [
            arrays.add("tape", node.shape, True) for node in (*loop.states, *loop.products) if trains
        ]
        for index, state in enumerate(loop.states):
            arrays.by_name["state", index] = Array(
                SEQUENCES, 2 * state.width * arrays.itemsize(True), "temporary"
            )
        self._traced = list(itertools.accumulate((node.width for node in loop.shown), initial=0))
        self.widest = max(node.width for node in (*loop.states, *loop.products, *loop.feeds))
        self.codes = {(False, masked): self._forward(masked)}
        if trains:
            self._dfeeds = [self._run(feed.width, "gradient") for feed in loop.feeds]
            self._factors = [
                [self._run(node.width, "gradient") for node in (p.args[0], p)] for p in loop.products
            ]
            self._dvectors = list(itertools.accumulate((vector.width for vector in loop.vectors), initial=0))
            self.partial_width = self._dvectors[-1]
            # Truncation masks the steps before its window.
            self.codes |= {(True, each): self._backward(each) for each in {masked, True}}

    def gradient_views(self) -> GradientViews:
        dvectors = [
            [(self._partial("partials", i), vector.width)] for i, vector in enumerate(self._loop.vectors)
        ]
        matrices = (self._loop.matrices[product.args[1]] for product in self._loop.products)
        products = [
            (matrix, [operand], [dproduct])
            for matrix, (operand, dproduct) in zip(matrices, self._factors, strict=True)
        ]
        return GradientViews(self._dfeeds, dvectors, products)

    def step_microseconds(self, size: int, chains: int, limits: Limits) -> float:
        """An estimate of the slower pass, for a card that drives a display."""
        loop = self._loop
        nodes = [node for node in graph.walk([*loop.new_states, *loop.shown]) if node.shape[0] == ROWS]
        products = sum(product.args[0].width * product.width for product in loop.products)
        stages, elements = max(code.stages for code in self.codes.values()), sum(node.width for node in nodes)
        return planning.staged_step_time(
            stages, products, elements, size * chains, chains, self._arrays.precision, limits
        )

    def traced(self) -> list[list[tuple[int, int]]]:
        return [[(start, stop - start)] for start, stop in itertools.pairwise(self._traced)]

    def _forward(self, masked: bool) -> StagedCode:
        loop, y = self._loop, graph.pad(self._loop.shown[0], padded(self._loop.shown[0].width))
        taped = self._taped[len(loop.states) :] + self._taped[: len(loop.states)]
        stores = [*zip([*loop.products, *loop.states], taped, strict=False)]
        stores += zip(loop.new_states, self._states("new"), strict=True)
        stores.append((y, View("y", 0, (0, 1), wide=False)))
        if loop.switches.taps:
            traced = self._arrays.add("traced", (ROWS, self._traced[-1]), True, "traced")
            stores += [
                (node, traced.moved(1, start)) for node, start in zip(loop.shown, self._traced, strict=False)
            ]
        return self._code(stores, dict(zip(loop.states, self._states("old"), strict=True)), False, masked)

    def _backward(self, masked: bool) -> StagedCode:
        loop, found = self._loop, self._loop.backward
        known = dict(zip([*loop.states, *loop.products], self._taped, strict=True))
        known |= dict(zip(loop.dnew_states, self._states("old"), strict=True)) | {
            loop.dy: View("y", 0, (0, 1), wide=False)
        }
        runs = [*self._dfeeds, *(pair[0] for pair in self._factors), *(pair[1] for pair in self._factors)]
        values = [*found.dfeeds, *found.operands, *found.dproducts]
        stores = [(graph.pad(node, run.width), run.view) for node, run in zip(values, runs, strict=True)]
        stores += zip(found.dstates, self._states("new"), strict=True)
        stores += [(node, self._partial(("dvector",), i)) for i, node in enumerate(found.dvectors)]
        return self._code(stores, known, True, masked)

    def _code(
        self, stores: list[tuple[Node, View]], known: dict[Node, View], backward: bool, masked: bool
    ) -> StagedCode:
        arrays, nodes = self._arrays, [*(node for node, _ in stores), *known]
        nodes = without_variance(
            graph.rewrite(nodes, {} if masked else {LIVE: graph.constant(1, LIVE.shape)})
        )
        known = self._known | dict(zip(nodes[len(stores) :], known.values(), strict=True))
        lowering = Lowering(known, lambda shape, wide: arrays.add("temporary", (SEQUENCES, shape[1]), True))
        for node, (_, target) in zip(nodes, stores, strict=False):
            lowering.store(node, target, reuse=target in self._taped)
        writer = StoreWriter(self._origin)
        for index in range(len(self._loop.states)):
            writer.index(("state", index))
        for stage in lowering.stages:
            writer.add_stage(stage)
        header = [
            *scalar.constants(BACKWARD=backward, STATES=len(self._loop.states)),
            *scalar.table("Width", "state_width", [[state.width] for state in self._loop.states]),
            writer.header(),
        ]
        settings: dict[str, int | str] = {
            "precision": arrays.arithmetic,
            "shared_bytes": SHARED_BYTES,
            "per_thread": 1,
        }
        return StagedCode(
            Source.of("staged.cu", settings, "\n".join(header)), writer.buffers, len(lowering.stages)
        )

    def _origin(self, view: View, row: str) -> str | None:
        if view.buffer == "y":  # its pitch depends on the directions
            return f"(io.first_row + {row}) * io.args.directions * {padded(self._loop.states[0].width)}"
        if kind_of(view.buffer) in ("old", "new"):
            return f"io.{view.buffer[0]}_row * {view.strides[0]}"
        array = self._arrays.by_name.get(view.buffer)
        return f"Index(io.first_row) * {view.strides[0]}" if array and array.rows == ROWS else None

    def _states(self, half: str) -> list[View]:
        return [View((half, index), 0, (state.width, 1)) for index, state in enumerate(self._loop.states)]

    def _partial(self, buffer: Name, index: int) -> View:
        return View(buffer, self._dvectors[index], (self.partial_width, 1))

    def _run(self, width: int, life: Life) -> Run:
        return Run([(0, width)], padded(width), self._arrays.add(life, (ROWS, width), False))
