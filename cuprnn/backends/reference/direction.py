"""The time loop of one layer in one direction."""

import itertools
import os
from collections.abc import Callable, Sequence

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn._compiler import graph, options
from cuprnn._compiler.graph import Node
from cuprnn.backends import noise
from cuprnn.backends.interface import Task
from cuprnn.backends.outer import LoopGradients, Outer, evaluator_of
from cuprnn.backends.problem import Cotangents, Problem


def working_dtype(task: Task) -> DType:
    # CUPY_TF32 would cost every float32 GEMM its accuracy, and has no per-call switch.
    if task.device != "cpu" and not task.tf32 and os.environ.get("CUPY_TF32", "0") != "0":
        return np.dtype("float64")
    return task.wide_dtype


class Direction:
    """x is the layer's input."""

    def __init__(self, problem: Problem, layer: int, direction: int, x: Array) -> None:
        spec = problem.w.spec
        self._problem, self._layer, self._direction = problem, layer, direction
        self._index = layer * spec.directions + direction
        self._xp, self._dtype = _arrays.namespace(x), working_dtype(problem.task)
        self._loop = problem.task.loop(layer, mask=problem.mask is not None)
        self._outer = Outer(problem, self._loop, layer, direction, x, self._dtype)
        self._taped = [problem.tape.get(("state", layer, direction, i)) for i in range(len(problem.states))]
        self._steps = list(itertools.starmap(slice, itertools.pairwise(problem.batch.offsets.tolist())))
        if spec.reverse or direction:
            self._steps.reverse()

    def forward(self, final: list[Array]) -> list[Array]:
        """Fill this direction's part of the final states, and return the rows of what the loop shows."""
        loop, states = self._loop, self._take(self._problem.states)
        run, shown = self._stepper([*loop.new_states, *loop.shown], {}), self._empty_rows(loop.shown)
        for rows in self._steps:
            old = [state[: rows.stop - rows.start] for state in states]
            if self._problem.tape:
                _write(self._taped, rows, old)
            results = run(rows, {leaf: state.copy() for leaf, state in zip(loop.states, old, strict=True)})
            _write(old, slice(None), results[: len(old)])
            _write(shown, rows, results[len(old) :])
        _write(final, self._index, states)
        return shown

    def backward(self, cotangents: Cotangents, dy: Array | None, dinitial: list[Array]) -> Array | None:
        """Fill this direction's part of the initial states' gradient and of dw, and return dx."""
        loop, dstates = self._loop, self._take(cotangents.dstates)
        given = dict(zip(loop.states, self._taped, strict=True))
        given[loop.dy] = self._empty_rows([loop.dy])[0] if dy is None else dy
        run = self._stepper([node for group in loop.backward for node in group], given)
        groups = [self._empty_rows(group) for group in loop.backward[1:]]
        for rows in reversed(self._steps):
            dnew = [dstate[: rows.stop - rows.start] for dstate in dstates]
            results = run(rows, {leaf: d.copy() for leaf, d in zip(loop.dnew_states, dnew, strict=True)})
            _write(dnew, slice(None), results[: len(dnew)])
            _write([array for group in groups for array in group], rows, results[len(dnew) :])
        _write(dinitial, self._index, dstates)
        dfeeds, dvectors, operands, dproducts = groups
        dvectors = [_arrays.exact_sum(each, 0) for each in dvectors]
        found = LoopGradients(dfeeds, dvectors, operands, dproducts)
        return self._outer.backward(found, cotangents, self._layer > 0 or cotangents.need_x)

    def _stepper(
        self, roots: list[Node], given: dict[Node, Array]
    ) -> Callable[[slice, dict[Node, Array]], list[Array]]:
        """`(rows, carried) -> roots` for one step. `given` has a row for each of the batch's."""
        problem, loop = self._problem, self._loop
        evaluator = evaluator_of(tuple(roots), problem.task.device, self._dtype)
        by_row = given | self._outer.values(loop.feeds)
        for leaf in evaluator.leaves:
            if leaf.op in graph.DRAWS:
                by_row[leaf] = noise.drawn(problem, leaf, self._layer, self._direction)
        if problem.mask is not None:
            by_row[options.LIVE] = problem.mask[:, None]
        if problem.restart is not None:
            by_row[options.RESTART] = problem.restart[self._direction, :, None]
        by_row = {leaf: array.astype(self._dtype, copy=False) for leaf, array in by_row.items()}
        fixed = self._outer.values(loop.vectors | loop.matrices)
        fixed[options.DROPOUT_SCALE] = self._xp.full(
            (1, 1), 1 / (1 - problem.rates.recurrent_dropout), self._dtype
        )
        fixed[options.ZONEOUT] = self._xp.full((1, 1), problem.rates.zoneout, self._dtype)

        def run(rows: slice, carried: dict[Node, Array]) -> list[Array]:
            own = {leaf: array[rows] for leaf, array in by_row.items()}
            return evaluator(fixed | own | carried, rows.stop - rows.start)

        return run

    def _take(self, states: list[Array | None]) -> list[Array]:
        """Writable copies of this direction's part of the states, or of their gradients."""
        size = self._problem.batch.size
        return [
            self._xp.zeros((size, width), self._dtype)
            if state is None
            else state[self._index].astype(self._dtype)
            for state, width in zip(states, self._problem.task.state_sizes, strict=True)
        ]

    def _empty_rows(self, nodes: list[Node]) -> list[Array]:
        return [self._xp.zeros((self._problem.batch.rows, node.width), self._dtype) for node in nodes]


def _write(targets: Sequence[Array], where: slice | int, values: Sequence[Array]) -> None:
    for target, value in zip(targets, values, strict=True):
        target[where] = value.astype(target.dtype, copy=False)
