"""`Sums`: what a backward kernel adds up over the rows, and the way from there to dw."""

import functools
from typing import Any

import numpy as np

from cuprnn._compiler import graph
from cuprnn._compiler.evaluate import Evaluator
from cuprnn._compiler.graph import Node
from cuprnn.backends import stack
from cuprnn.backends.cpu.launch import Launch, Word, parameter_views
from cuprnn.backends.cpu.program import Program
from cuprnn.backends.cpu.runtime import Scratch
from cuprnn.backends.problem import Cotangents, Problem

_MOST_ROWS = 1 << 13  # after so many, a float32 sum moves into a float64 one


class Sums:
    """Each share has its own. They are added in order, so timing does not matter."""

    def __init__(self, launch: Launch, memory: Scratch, dw: Any) -> None:
        program, division = launch.kernel.program, launch.division
        self._program, self._dtype = program, np.dtype(f"f{program.form.itemsize}")
        self._directions = [share.direction for share in division.shares]
        self._rows, self._rows_in_turn = 0, division.turn * division.group

        def matrix_at(place: Word, rows: int, columns: int) -> np.ndarray:
            buffer, shape = dw if place.base == "dw" else memory.words, (rows, program.form.padded(columns))
            return np.ndarray(shape, self._dtype, buffer, place.offset)[:, :columns]

        self._by_share, self._earlier = [], list[np.ndarray]()
        for places in launch.places:
            vectors = np.ndarray(
                (1, program.dvectors_width), np.float64, memory.words, places["dvectors"].offset
            )
            vectors.fill(0)
            gradients = enumerate(program.matrix_gradients)
            self._by_share.append(
                [vectors, *(matrix_at(places["dmatrix", i], *g.value.shape) for i, g in gradients)]
            )

    def after_turn(self, more_follow: bool) -> None:
        self._rows += self._rows_in_turn
        matrices = [matrix for own in self._by_share for matrix in own[1:]]
        if more_follow and self._rows >= _MOST_ROWS:
            self._rows, self._earlier = 0, self._earlier or [np.zeros(each.shape) for each in matrices]
            for total, matrix in zip(self._earlier, matrices, strict=True):
                total += matrix
                matrix.fill(0)
        elif self._earlier and not more_follow:
            for total, matrix in zip(self._earlier, matrices, strict=True):
                matrix += total

    def totals(self, direction: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The matrices' gradients and the vectors', after `Launch.add_up`."""
        first, *others = (
            own for own, each in zip(self._by_share, self._directions, strict=True) if each == direction
        )
        vectors = sum((other[0] for other in others), first[0]).astype(self._dtype)
        return first[1:], [
            vectors[:, each.column : each.column + each.width] for each in self._program.vector_gradients
        ]

    def store(self, problem: Problem, layer: int, direction: int, cotangents: Cotangents) -> None:
        leaves, evaluator, own = _to_parameters(self._program)
        matrices, vectors = self.totals(direction)
        values = dict(zip(leaves, matrices + vectors, strict=True))
        gradients = evaluator(values | parameter_views(problem.w, own, layer, direction))
        targets = parameter_views(cotangents.dw, self._program.loop.parameters, layer, direction)
        for target, gradient in zip(targets.values(), gradients, strict=True):
            stack.store_gradient(cotangents, target, gradient)


@functools.lru_cache(maxsize=256)
def _to_parameters(program: Program) -> tuple[list[Node], Evaluator, list[Node]]:
    """Leaves for the sums, what gives the parameters' gradients, and the parameters that it reads."""
    values = [*(each.value for each in program.matrix_gradients), *program.loop.vectors.values()]
    leaves = [graph.leaf(("sum", index), value.shape) for index, value in enumerate(values)]
    found = program.loop.outer_gradients(zip(values, leaves, strict=True))
    evaluator = Evaluator([found[leaf] for leaf in program.loop.parameters], np, f"f{program.form.itemsize}")
    return leaves, evaluator, [leaf for leaf in evaluator.leaves if leaf not in leaves]
