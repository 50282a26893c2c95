"""`Sums`: what a backward kernel adds up over the rows, and the way from there to dw."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from cuprnn._cache import cached
from cuprnn._compiler import graph, step
from cuprnn._compiler.graph import Node
from cuprnn.backends.affine import Number
from cuprnn.backends.cpu.builder import Builder, Matrix, Run, base_of, view_of
from cuprnn.backends.cpu.division import MOST_SUMMED_ROWS
from cuprnn.backends.cpu.loop_nest import LoopNest
from cuprnn.backends.cpu.native.moves import ADD, WRITE
from cuprnn.backends.passes.ir import Buffer, Op


class Sums:
    """Those of one share. The vectors' are in float64.

    Args:
        dw: Where a matrix's may be made in place.
        where: The member, layer and direction.
        has_rows: 1, or 0 if the share is empty and so has written nothing.
    """

    def __init__(
        self, b: Builder, nest: LoopNest, dw: Buffer | None, where: tuple[int, int, int], has_rows: Number
    ) -> None:
        self._b, self._nest, self._where, self.has_rows = b, nest, where, has_rows
        size = b.wide.itemsize
        self.matrices: list[Matrix] = []
        self.arguments: dict[Hashable, Number] = {}
        for index, (_, _, value) in enumerate(nest.matrix_gradients):
            if dw and dw.dtype == b.wide and not b.scale and value in nest.whole_gradients:
                matrix, adds = b.parameter(dw, value, *where), b.described.signature.accumulate
            else:
                matrix, adds = b.room(value.shape[0], nest.layout.padded(value.width)), False
            self.matrices.append(matrix.cut(1, 0, value.width))
            self.arguments |= {("dmatrix", index): matrix.address, ("adds", index): adds}
        self.vectors = b.room(1, nest.dvectors_width, np.dtype("float64"))
        # Cleared in the arithmetic's type, which saves compiling a routine.
        b.move(None, Matrix(self.vectors.address, b.wide, (1, 8 * nest.dvectors_width // size), (0, size)))
        self.arguments["dvectors"] = self.vectors.address

    def store(self, op: Op) -> None:
        b, nest, (member, _, direction) = self._b, self._nest, self._where
        vectors = [self.vectors.cut(1, each.column, each.width) for each in nest.vector_gradients]
        if nest.uses_blas:
            for index, vector in enumerate(vectors):
                b.move(vector, b.matrix(op.writes["dvector", index], *self._where))
            return
        dw_gemm = next(each for each in op.inner if each.kind == "dw_gemm")
        leaves, gradients = _parameters_gradients(nest, b.task.learned)
        sums, others = dict(zip(leaves, self.matrices + vectors, strict=True)), {}
        combine = ADD if b.described.signature.accumulate else WRITE
        for parameter, gradient in gradients.items():
            parts = list(_parts(gradient, b.parameter(dw_gemm.writes["dw"], parameter, *self._where)))
            if not all(base_of(part) in sums or graph.is_constant(part, 0) for part, _ in parts):
                others[parameter], parts = gradient, []
            for part, target in parts:
                source = view_of(part, sums[base_of(part)]) if base_of(part) in sums else None
                if source != target:
                    b.move(source, target, factor=b.scale, combine=combine)

        def store_others(run: Run) -> None:
            own = run.operands(dw_gemm, member)
            lasts = {leaf: leaf.attribute for leaf in read if step.kind_of(leaf) == "last"}
            known = {leaf: run.array(sums[leaf]) for leaf in read if leaf in sums}
            for parameter, gradient in zip(
                others, own.evaluate(others.values(), direction, lasts, known), strict=True
            ):
                own.store_gradient(own.parameter(parameter, direction, "dw"), gradient)

        read = [node for node in graph.walk(others.values()) if node.op == "input"]
        if others:
            b.python(store_others)


def add_up(b: Builder, shares: list[Sums]) -> None:
    """Into the first share's. They are added in order, so timing does not matter."""
    first, *others = shares
    if others:
        b.moves([(other.vectors, first.vectors, {"combine": ADD}) for other in others])
        for index, total in enumerate(first.matrices):
            b.moves(
                [(each.matrices[index], total, {"combine": ADD, "steps": each.has_rows}) for each in others]
            )


@contextlib.contextmanager
def in_float64(sums: list[np.ndarray], rows_in_turn: int) -> Iterator[Callable[[], None]]:
    """Call what it gives after each turn. Before a sum has too many terms, it moves into a wider one."""
    totals, turns = list[np.ndarray](), itertools.count(1)

    @np.errstate(all="ignore")
    def after_turn() -> None:
        if next(turns) % -(-MOST_SUMMED_ROWS // rows_in_turn) == 0:
            totals[:] = totals or [np.zeros(each.shape) for each in sums]
            for total, each in zip(totals, sums, strict=True):
                total += each
                each.fill(0)

    yield after_turn
    with np.errstate(all="ignore"):
        for total, each in zip(totals, sums, strict=False):
            each += total


@cached()
def _parameters_gradients(nest: LoopNest, learned: tuple[bool, ...]) -> tuple[list[Node], dict[Node, Node]]:
    """Leaves for the sums, and the parameters' gradients. Those may read parameters and "last" states too."""
    loop = nest.loop
    values = [*(each.value for each in nest.matrix_gradients), *loop.vectors.values()]
    leaves = [graph.leaf(("sum", index), value.shape) for index, value in enumerate(values)]
    states = {i: step.learned(i, loop.states[i].width) for i, starts in enumerate(learned) if starts}
    seeds = [(state, graph.leaf(("last", index), state.shape)) for index, state in states.items()]
    found = loop.outer_gradients([*zip(values, leaves, strict=True), *seeds])
    return leaves, {parameter: found[parameter] for parameter in loop.parameters}


def _parts(node: Node, target: Matrix) -> Iterator[tuple[Node, Matrix]]:
    """What it is joined from, each with its place."""
    if node.op == "transpose":
        yield from _parts(node.args[0], target.transposed)
    elif node.op == "concatenate":
        for start, part in graph.parts_of(node):
            yield from _parts(part, target.cut(node.attribute, start, part.shape[node.attribute]))
    else:
        yield node, target
