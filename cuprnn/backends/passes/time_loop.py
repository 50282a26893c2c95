"""`TimeLoop`: one layer's loop in one direction, as array code with a Python loop over the steps.

It keeps only the old states on the tape. Backward computes every step again from those and from x.
"""

import itertools
from collections.abc import Iterator, Sequence

from cuprnn._arrays import Array, DType, exact_sum
from cuprnn._compiler import graph, options
from cuprnn._compiler.graph import Node, kind_of
from cuprnn.backends.batch import RESTARTS, UNMASKED
from cuprnn.backends.interface import Task
from cuprnn.backends.passes import outer
from cuprnn.backends.passes.operands import Operands


def saved_row(task: Task) -> tuple[int, DType]:
    return sum(task.state_sizes), task.wide_dtype


class TimeLoop:
    """It carries the states, or their gradients, from one chunk of a wavefront to the next."""

    def __init__(self, own: Operands, direction: int) -> None:
        self._loop, self._direction, self._sums = own.loop, direction, dict[object, Array]()
        self._is_reversed = own.task.spec.reverse or direction > 0
        self._carried = [own.xp.zeros((own.batch.size, width), own.dtype) for width in own.task.state_sizes]
        for index, carried in enumerate(self._carried):
            if (first := own.state("first", index, direction)) is not None:
                carried[...] = first.astype(own.dtype, copy=False)
        fixed = self._loop.vectors | self._loop.matrices
        self._fixed = dict(zip(fixed, own.evaluate(fixed.values(), direction), strict=True))
        rates = own.scalars.rates
        self._fixed[options.DROPOUT_SCALE] = own.xp.full((1, 1), 1 / (1 - rates.recurrent_dropout), own.dtype)
        self._fixed[options.ZONEOUT] = own.xp.full((1, 1), rates.zoneout, own.dtype)

    def forward(self, own: Operands) -> list[Array]:
        """Returns the rows of what the loop shows."""
        loop, direction = self._loop, self._direction
        by_row = {leaf: own.read(role, direction) for role, leaf in outer.feeds(loop).items()}
        if "product" in own:
            by_row[loop.products[0]] = own.read("product", direction)
        shown = [own.xp.zeros((own.count, node.width), own.dtype) for node in loop.shown]
        saved = self._saved(own) if "saved" in own else []
        roots = [*loop.new_states, *loop.shown, *loop.states[: len(saved)]]
        self._run(own, loop.states, roots, by_row, [*shown, *saved], self._is_reversed)
        width = loop.shown[0].width
        own.array(own.op.writes["y"])[:, direction * width : (direction + 1) * width] = shown[0]
        return shown

    def backward(self, own: Operands, leaves_product: bool) -> None:
        """With `leaves_product`, another operation adds what passes through the recurrent GEMM."""
        loop, direction, width = self._loop, self._direction, self._loop.dy.width
        by_row = dict(zip(loop.states, self._saved(own), strict=True))
        by_row |= zip(loop.feeds, own.evaluate(loop.feeds.values(), direction), strict=True)
        if "y" in own:
            by_row[loop.dy] = own.read("y")[:, direction * width : (direction + 1) * width]
        else:
            by_row[loop.dy] = own.xp.zeros((own.count, width), own.dtype)
        roots = [node for group in loop.backward for node in group]
        if leaves_product:
            gemms = [node for node in graph.walk(roots) if node.op == "matmul" and node not in loop.products]
            roots = graph.rewrite(roots, {node: graph.constant(0, node.shape) for node in gemms})
        leaves = outer.gradients(loop)
        summed = [role for role in leaves if kind_of(role) == "dvector"]
        rows = {role: own.xp.zeros((own.count, leaves[role].width), own.dtype) for role in summed}
        targets = [rows[role] if role in rows else own.read(role, direction) for role in leaves]
        self._run(own, loop.dnew_states, roots, by_row, targets, not self._is_reversed)
        for role in summed:
            self._sums[role] = exact_sum(rows[role], 0) + self._sums.get(role, 0)
            own.write(role, self._sums[role], direction)

    def _run(
        self, own: Operands, carried: Sequence[Node], roots: list[Node], by_row: dict[Node, Array],
        targets: list[Array], backwards: bool,
    ) -> None:  # fmt: skip
        """The first of `roots` are the new values of `carried`, and the others go to `targets`."""
        evaluator = own.evaluator(roots, [node for node in by_row if node.op != "input"])
        direction = self._direction
        for leaf in evaluator.leaves:
            if leaf.op in graph.DRAWS:
                by_row[leaf] = own.noise.drawn(leaf, own.op.layer, direction)[own.rows]
            elif leaf in (options.LIVE, options.RESTART):
                by_row[leaf] = own.has_flag(UNMASKED if leaf is options.LIVE else RESTARTS, direction)
        by_row = {leaf: array.astype(own.dtype, copy=False) for leaf, array in by_row.items()}
        for rows in _steps(own, backwards):
            count = rows.stop - rows.start
            old = {leaf: array[:count].copy() for leaf, array in zip(carried, self._carried, strict=True)}
            now = {leaf: array[rows] for leaf, array in by_row.items()}
            results = evaluator(self._fixed | now | old, count)
            places = [*(array[:count] for array in self._carried), *(array[rows] for array in targets)]
            for place, values in zip(places, results, strict=True):
                place[...] = values.astype(place.dtype, copy=False)
        for index, values in enumerate(self._carried):
            own.write_last(index, values, direction)

    def _saved(self, own: Operands) -> list[Array]:
        saved = own.read("saved", self._direction)
        edges = itertools.accumulate(own.task.state_sizes, initial=0)
        return [saved[:, start:stop] for start, stop in itertools.pairwise(edges)]


def _steps(own: Operands, backwards: bool) -> Iterator[slice]:
    """The rows of each, counted from the chunk's first."""
    edges = own.batch.offsets[own.steps.start : own.steps.stop + 1] - own.rows.start
    steps = list(itertools.starmap(slice, itertools.pairwise(edges.tolist())))
    return reversed(steps) if backwards else iter(steps)
