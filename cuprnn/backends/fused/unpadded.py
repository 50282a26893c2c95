"""A layer's GEMMs on x and on the weights where they lie, without padded copies.

Only the tape is padded, so a GEMM with a run of it is one GEMM for each of the run's spans.
"""

import itertools
import math
from typing import NamedTuple

from cuprnn._compiler import graph, step
from cuprnn._compiler.graph import ROWS, Name, Node, Size
from cuprnn._compiler.stages import View
from cuprnn.backends.fused.loops.interface import Arrays, Run
from cuprnn.backends.fused.loops.persistent import Persistent
from cuprnn.backends.fused.plan import GemmProblem
from cuprnn.backends.interface import Task


class Spanned(NamedTuple):
    """A matrix for each span: the first, and the elements from each to the next."""

    view: View
    step: int = 0

    @property
    def transposed(self) -> "Spanned":
        return self._replace(view=self.view.transposed)


class Gemm(NamedTuple):
    """c = a · b for each span. Spans that share their c add up."""

    a: Spanned
    b: Spanned
    c: Spanned
    shape: tuple[Size, Size, Size]
    spans: int

    def problem(self, task: Task, rows: int) -> GemmProblem:
        directions = task.spec.directions
        terms = (1 if self.c.step else self.spans) * (directions if self.c.view.buffer == "dx" else 1)
        m, n, k = (rows if size == ROWS else size for size in self.shape)
        a, b = (math.gcd(16, task.dtype.itemsize * max(each.view.strides)) for each in (self.a, self.b))
        return GemmProblem(m, n, k, task.members * directions * self.spans // terms, terms, (a, b))


class Unpadded(NamedTuple):
    """
    Attributes:
        matrices: The parameters whose whole gradient `dw` gives.
        product: The recurrent GEMM of a first step, if that is of h itself.
        dh: What its gradient adds to that of h.
    """

    feed: Gemm
    dx: Gemm | None
    dw: list[Gemm]
    matrices: set[Name]
    product: Gemm | None
    dh: list[Gemm]


class _NotInPlace(Exception):
    pass


def unpadded_of(time_loop: Persistent, arrays: Arrays) -> Unpadded | None:
    """`None` unless the cell has one input GEMM, and all its matrices are parts of parameters, used once."""
    try:
        return _Builder(time_loop, arrays).build()
    except _NotInPlace:
        return None


class _Builder:
    def __init__(self, time_loop: Persistent, arrays: Arrays) -> None:
        self._time_loop, self._loop = time_loop, time_loop.blocks.loop
        self._parameters = arrays.lowering({p: arrays.known[p] for p in self._loop.parameters}, "derived")
        self._inputs = self._loop.cell.inputs
        self._x = Spanned(View("x", 0, (self._inputs, 1), wide=False))

    def build(self) -> Unpadded:
        time_loop, loop, feeds = self._time_loop, self._loop, list(self._loop.feeds.values())
        if len(feeds) != 1 or feeds[0].op != "matmul" or feeds[0].args[0] is not step.x(self._inputs):
            raise _NotInPlace
        w = self._in_place(feeds[0].args[1])
        feed, (product, dh) = _forward(self._x, self._inputs, w, time_loop.feeds[0]), self._first_step()
        if not loop.switches.training:
            return Unpadded(feed, None, [], set(), product, [])
        if loop.skips_gaps:
            raise _NotInPlace

        found = time_loop.gradient_views()
        dw = [_to_matrix(self._x, self._inputs, w, found.dfeeds[0])]
        for matrix, operands, dproducts in found.products:
            for operand, dproduct in itertools.product(operands, dproducts):
                view, starts = self._in_place(matrix), range(0, operand.width, operand.pitch)
                for (start, stop), column in zip(_merged(operand), starts, strict=False):
                    rows = Spanned(operand.view.moved(1, column))
                    dw.append(_to_matrix(rows, stop - start, view.moved(0, start), dproduct))
        dx = _to_rows(Spanned(self._x.view._replace(buffer="dx")), self._inputs, w, found.dfeeds[0])
        return Unpadded(feed, dx, dw, self._covered(dw), product, dh)

    def _in_place(self, matrix: Node) -> View:
        view = self._parameters.in_place(matrix)
        if view is None:
            raise _NotInPlace
        return view

    def _first_step(self) -> tuple[Gemm | None, list[Gemm]]:
        time_loop, products = self._time_loop, self._loop.products
        if len(products) != 1 or not time_loop.codes[0].operand_is_h:
            return None, []
        width, matrix = products[0].args[0].width, self._in_place(self._loop.matrices[products[0].args[1]])
        first, last = (Spanned(View((end, 0), 0, (width, 1), wide=False)) for end in ("first", "last"))
        spans = time_loop.product_spans
        sums = Run(spans, time_loop.pitch, View("products", 0, (len(spans) * time_loop.pitch, 1)))
        runs = time_loop.gradient_views().products[0][2] if self._loop.switches.training else []
        return _forward(first, width, matrix, sums), [_to_rows(last, width, matrix, run) for run in runs]

    def _covered(self, dw: list[Gemm]) -> set[Name]:
        """The parameters that they write to. Each of their elements must get exactly one gradient."""
        leaves: dict[Name, Node] = {("dw", *leaf.attribute): leaf for leaf in self._loop.parameters}
        in_vectors, covered = graph.walk(self._loop.vectors.values()), set[Name]()
        for name in {gemm.c.view.buffer for gemm in dw}:
            leaf = leaves[name]
            boxes = [box for gemm in dw if gemm.c.view.buffer == name for box in _boxes(gemm, leaf.width)]
            overlap = any(all(map(_meet, *pair)) for pair in itertools.combinations(boxes, 2))
            area = sum(len(rows) * len(columns) for rows, columns in boxes)
            if overlap or area != math.prod(leaf.shape) or leaf in in_vectors:
                raise _NotInPlace
            covered.add(leaf.attribute)
        return covered


def _merged(run: Run) -> list[tuple[int, int]]:
    return [(run.spans[0][0], run.spans[-1][1])] if run.is_dense else run.spans


def _spans(matrix: View, run: Run) -> tuple[Spanned, Spanned, int, int]:
    """The matrix's columns and the run's, their width, and how many spans there are."""
    spans = _merged(run)
    if len(widths := {stop - start for start, stop in spans}) > 1:
        raise _NotInPlace
    columns = Spanned(matrix.moved(1, spans[0][0]), min(widths) * matrix.strides[1])
    return columns, Spanned(run.view, run.pitch), min(widths), len(spans)


def _forward(rows: Spanned, depth: int, matrix: View, run: Run) -> Gemm:
    columns, target, width, count = _spans(matrix, run)
    return Gemm(rows, columns, target, (ROWS, width, depth), count)


def _to_rows(target: Spanned, depth: int, matrix: View, gradient: Run) -> Gemm:
    columns, source, width, count = _spans(matrix, gradient)
    return Gemm(source, columns.transposed, target, (ROWS, depth, width), count)


def _to_matrix(rows: Spanned, depth: int, matrix: View, gradient: Run) -> Gemm:
    columns, source, width, count = _spans(matrix._replace(buffer=("dw", *matrix.buffer)), gradient)
    return Gemm(source.transposed, rows, columns.transposed, (width, depth, ROWS), count)


def _boxes(gemm: Gemm, width: int) -> list[tuple[range, range]]:
    """The rows and columns of its parameter that each span writes."""
    (view, step), (m, n, _) = gemm.c, gemm.shape
    found = []
    for first in range(view.offset, view.offset + gemm.spans * step, step):
        last = first + (m - 1) * view.strides[0] + (n - 1) * view.strides[1]
        found.append((range(first // width, last // width + 1), range(first % width, last % width + 1)))
    return found


def _meet(ours: range, theirs: range) -> bool:
    return max(ours.start, theirs.start) < min(ours.stop, theirs.stop)
