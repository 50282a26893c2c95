"""`Layer`: all the code of one layer and direction, in buffers that have names but no addresses yet.

    derive     once a pass         what the loop and the GEMMs need of the parameters
    feed       before the loop     the input GEMMs, into the tape
    (the time loop)
    dx, dw     after its backward  the gradients of `feed` and `derive`, and of the recurrent matrices

cuBLAS sees widths padded to multiples of 8. The padding is part of the graph, so its gradient comes with it.
A layer's `unpadded` GEMMs, if it has them, can stand in for `pads`, `feed`, `dx`, and `dw` but for `dw_rest`.
"""

import functools
import itertools
from collections.abc import Container, Sequence

from cuprnn._cache import cached
from cuprnn._compiler import graph, step
from cuprnn._compiler.gradient import if_live
from cuprnn._compiler.graph import ROWS, Name, Node, kind_of
from cuprnn._compiler.loop import Loop
from cuprnn._compiler.options import LIVE
from cuprnn._compiler.stages import Lowering, Store, View, without_variance
from cuprnn.backends.fused.codegen.feeds import Feeds, feeds_of
from cuprnn.backends.fused.codegen.stores import PARTIALS, SEQUENCES, Stage
from cuprnn.backends.fused.loops.interface import Arrays, Run
from cuprnn.backends.fused.loops.persistent import Persistent
from cuprnn.backends.fused.plan import padded
from cuprnn.backends.fused.unpadded import Gemm, unpadded_of

_LARGE_BYTES = 8 << 20

Work = list[Stage | Store]
"""In order. A `Store` is a GEMM."""


class Layer:
    """Args:
        loop: With a mask, which also stands for the steps that a short sequence lacks.
        masked: The call has a mask, so some rows may give NaN.
        learned, narrow_states: As in `Task`.
        wide_tape: As `Blocks` has `wide_states`.

    Attributes:
        derived: Where each array that the loop needs of the parameters starts, among `derived_bytes` in all.
        padding: The arrays that only the padded GEMMs need.

    Raises:
        Misaligned: The persistent loop cannot run it.
    """

    def __init__(
        self,
        loop: Loop,
        precision: str,
        masked: bool,
        learned: tuple[bool, ...],
        narrow_states: bool,
        wide_tape: bool,
    ) -> None:
        self.loop, self.arrays = loop, Arrays(loop, precision)
        self._live, self._learned, self._narrow_states = LIVE if masked else None, learned, narrow_states
        self._x = graph.leaf(("x", "padded"), (ROWS, padded(loop.cell.inputs)))
        known = self.arrays.known | {self._x: View("x", 0, (self._x.width, 1), wide=False)}
        derive = self.arrays.lowering(known, "derived")
        self.persistent = Persistent(loop, self.arrays, derive, masked, wide_tape)

        self._feeds = [
            self._padded_feed(*each) for each in zip(loop.feeds.values(), self.persistent.feeds, strict=True)
        ]
        self.unpadded = unpadded_of(self.persistent, self.arrays)
        for index, state in self._learned_states():
            first = graph.broadcast(step.learned(index, state.width), (SEQUENCES, state.width))
            derive.store(first, self._state_view("first", index))
        trains, self._known = loop.switches.training, derive.known
        self.dw_rest = self._gradients(self.unpadded.matrices)[1] if trains and self.unpadded else []

        before = set(self.arrays.by_name)
        pads = self.arrays.lowering(self._known, "derived") if self.unpadded else derive
        for feed in without_variance(self._feeds):
            if feed.op == "matmul":
                pads.factor(feed.args[1])
        self._known = pads.known
        self.derive, self.pads = self._work(derive), self._work(pads) if self.unpadded else []
        self.feed = self._lowered(
            list(zip(self._feeds, (run.view for run in self.persistent.feeds), strict=True))
        )
        self.dx, self.dw = self._gradients() if trains else ([], [])
        self.padding = set(self.arrays.by_name) - before
        derived = (name for name, each in self.arrays.by_name.items() if each.life == "derived")
        own = {name: padded(self.arrays.by_name[name].row_bytes, 256) for name in derived if name in before}
        *starts, self.derived_bytes = itertools.accumulate(own.values(), initial=0)
        self.derived = dict(zip(own, starts, strict=True))

    def gemms_for(self, kind: str) -> list[Gemm]:
        """The `unpadded` ones, for an operation of that kind."""
        own = self.unpadded
        assert own is not None
        found: dict[str, Sequence[Gemm | None]] = {
            "input_gemm": [own.feed],
            "recurrent_gemm": [own.product],
            "dx_gemm": [own.dx],
            "dw_gemm": own.dw,
            "dh_gemm": own.dh,
        }
        return [gemm for gemm in found[kind] if gemm]

    @functools.cached_property
    def feeds_inside(self) -> Feeds | None:
        """How a loop could multiply x itself."""
        time_loop, gemm = self.persistent, self.feed[0] if len(self.feed) == 1 else None
        if not (len(time_loop.feeds) == 1 and isinstance(gemm, Store)):
            return None
        (x, matrix), spans = (gemm.sources[arg] for arg in gemm.node.args), time_loop.feeds[0].spans
        if self.unpadded:
            starts = [start for start, _ in spans]
            return feeds_of(time_loop.codes[0], self.unpadded.feed.b.view, self.loop.cell.inputs, starts)
        if x.buffer != "x" or gemm.target.buffer != "slots":
            return None
        starts = [slot * time_loop.pitch for slot in range(len(spans))]
        return feeds_of(time_loop.codes[0], matrix, gemm.node.args[0].width, starts)

    def _padded_feed(self, value: Node, run: Run) -> Node:
        exact = step.x(self.loop.cell.inputs)
        if value.op != "matmul":
            return _spread(graph.rewrite([value], {exact: graph.cut(self._x, 0, exact.width)})[0], run)
        operand, matrix = value.args
        (operand,) = graph.rewrite(
            [operand], {exact: self._x if operand is exact else graph.cut(self._x, 0, exact.width)}
        )
        depth = Run([(0, matrix.shape[0])], run.pitch, run.view)
        return graph.matmul(graph.pad(operand, depth.width), _spread_matrix(matrix, depth, run))

    def _gradients(self, done: Container[Name] = ()) -> tuple[Work, Work]:
        """dx and dw. Where some parameters are `done`, only the others' dw."""
        found, known = self.persistent.gradient_views(), dict[Node, View]()

        def read(view: View, width: int, rows: str = ROWS) -> Node:
            leaf = graph.leaf(("stored", view), (rows, width))
            known[leaf] = known[if_live(leaf, self._live)] = view  # the loop has masked it
            return leaf

        def total(view: View | None, width: int, rows: str) -> Node:
            if view is None:
                return graph.constant(0, (1, width))
            return graph.reduce("sum", read(view, width, rows), 0)

        seeds = [
            (feed, read(run.view, run.width)) for feed, run in zip(self._feeds, found.dfeeds, strict=True)
        ]
        for value, parts in zip(self.loop.vectors.values(), found.dvectors, strict=True):
            seeds.append((value, graph.concatenate(total(*part, PARTIALS) for part in parts)))
        for matrix, operands, dproducts in found.products:
            for operand in operands:
                for dproduct in dproducts:
                    left = graph.transpose(read(operand.view, operand.width))
                    dmatrix = graph.matmul(left, read(dproduct.view, dproduct.width))
                    seeds.append((_spread_matrix(matrix, operand, dproduct), dmatrix))
        for index, state in self._learned_states():
            dstate = total(self._state_view("last", index), state.width, SEQUENCES)
            seeds.append((step.learned(index, state.width), dstate))

        dx, *dparameters = self.loop.outer_gradients(seeds, self._x, masked=self._live is not None).values()
        known[if_live(self._x, self._live)] = self._known[self._x]
        dw = [
            (node, View(("dw", *leaf.attribute), 0, (leaf.width, 1), wide=False))
            for node, leaf in zip(dparameters, self.loop.parameters, strict=True)
            if leaf.attribute not in done
        ]
        to_dx = [] if done else [(dx, View("dx", 0, (self._x.width, 1), wide=False))]
        return self._lowered(to_dx, known), self._lowered(dw, known)

    def _learned_states(self) -> list[tuple[int, Node]]:
        return [(index, self.loop.states[index]) for index, starts in enumerate(self._learned) if starts]

    def _state_view(self, end: str, index: int) -> View:
        return View(
            (end, index), 0, (self.loop.states[index].width, 1), index > 0 and not self._narrow_states
        )

    def _lowered(self, stores: Sequence[tuple[Node, View]], known: dict[Node, View] = {}) -> Work:  # noqa: B006
        lowering = self.arrays.lowering(self._known | known, "temporary")
        for node, (_, target) in zip(without_variance(node for node, _ in stores), stores, strict=True):
            lowering.store(node, target)
        return self._work(lowering)

    def _work(self, lowering: Lowering) -> Work:
        work: Work = []
        stages = lowering.stages
        for stores in stages[:-1]:  # nothing waits for a gradient, so all that are not GEMMs share a launch
            stages[-1] += [store for store in stores if _is_gradient(store)]
            stores[:] = [store for store in stores if not _is_gradient(store)]
        for stores in stages:
            for gemm in (store for store in stores if store.kind == "matmul"):
                # A large one's result is used up at once: it is still in L2, and the next can take its room.
                is_large = self._bytes_of(gemm.target) >= _LARGE_BYTES and stores is not stages[-1]
                gradients = filter(_is_gradient, stages[-1] if is_large else ())
                own = [store for store in gradients if _buffers(store) == {gemm.target.buffer}]
                stages[-1][:] = [store for store in stages[-1] if store not in own]
                work += [gemm, *([Stage(own, self.arrays.arithmetic)] if own else [])]
            others = [store for store in stores if store.kind != "matmul"]
            # A launch that writes dx is repeated for each direction.
            for group in (
                [s for s in others if (s.target.buffer == "dx") == is_dx] for is_dx in (False, True)
            ):
                work += [Stage(group, self.arrays.arithmetic)] if group else []
        return work

    def _bytes_of(self, view: View) -> int:
        array = self.arrays.by_name.get(view.buffer)
        return array.row_bytes if array and array.rows == 1 else 0


layer_of = cached()(Layer)


def _spread(node: Node, columns: Run, rows: tuple[int, int] | None = None) -> Node:
    """The run's spans of `node`, or of some of its rows, each padded to its place."""
    parts = (graph.cut(node, *span) for span in columns.spans)
    parts = (part if rows is None else graph.cut(part, *rows, axis=0) for part in parts)
    return graph.concatenate(map(graph.pad, parts, columns.sizes))


def _spread_matrix(matrix: Node, rows: Run, columns: Run) -> Node:
    if matrix.op == "transpose":  # a copy then reads and writes along the same axis
        return graph.transpose(_spread_matrix(matrix.args[0], columns, rows))
    if columns.is_dense:
        matrix = graph.cut(matrix, columns.spans[0][0], columns.spans[-1][1])
        parts = [graph.cut(matrix, *span, axis=0) for span in rows.spans]
    else:
        parts = [_spread(matrix, columns, span) for span in rows.spans]
    return graph.concatenate(
        (graph.pad(part, size, 0) for part, size in zip(parts, rows.sizes, strict=True)), 0
    )


def _buffers(store: Store) -> set[Name]:
    return {view.buffer for view in store.sources.values()}


def _is_gradient(store: Store) -> bool:
    return store.kind != "matmul" and kind_of(store.target.buffer) == "dw"


def is_plain_gemm(work: Work, operand: Name) -> bool:
    """Whether it is GEMMs alone, each straight from the rows in `operand`."""
    return all(isinstance(each, Store) and each.sources[each.node.args[0]].buffer == operand for each in work)
