"""A cell's graph as array code on NumPy or CuPy, with a Python loop over the steps. It defines the result."""

from typing import Any

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._compiler import graph
from cuprnn.backends import stack
from cuprnn.backends.batch import Batch
from cuprnn.backends.interface import Task
from cuprnn.backends.problem import Cotangents, Gradients, Problem, Results, TapeLayout
from cuprnn.backends.reference.direction import Direction, working_dtype
from cuprnn.backends.rows import RowBackend


class Reference(RowBackend):
    """Its tape holds each layer's x and old states. Backward computes every step again from those."""

    name = "reference"

    def refusal(self, task: Task, size: int, steps: int) -> None:
        return None

    def describe(self, task: Task, batch: Batch) -> str:
        return "array code, with a Python loop over the steps"

    def working_bytes(self, task: Task, batch: Batch) -> int:
        loop = task.loop(0)
        rows = [*loop.feeds, *loop.shown, *(loop.products if task.mode == "train" else ())]
        widths = sum(node.width for node in rows if node.shape[0] == graph.ROWS)
        return 2 * batch.rows * widths * working_dtype(task).itemsize

    def layer_tape(self, task: Task, layer: int) -> TapeLayout:
        layout: TapeLayout = {("x", layer): (task.spec.layer_input_size(layer), task.dtype)} if layer else {}
        for direction in range(task.spec.directions):
            for index, width in enumerate(task.state_sizes):
                layout["state", layer, direction, index] = width, task.wide_dtype
        return layout

    def run_forward(self, problem: Problem) -> Results:
        with np.errstate(all="ignore"):  # as on the other back ends, only the results show a NaN
            y, states, traced = stack.forward(problem, _layer_forward)
        return Results(y, states, [each for layer in traced for each in layer] or None)

    def run_backward(self, problem: Problem, saved: Any, cotangents: Cotangents) -> Gradients:
        with np.errstate(all="ignore"):
            return stack.backward(problem, None, cotangents, _layer_backward)


BACKEND = Reference()


def _directions(problem: Problem, layer: int, x: Array) -> list[Direction]:
    return [Direction(problem, layer, index, x) for index in range(problem.w.spec.directions)]


def _layer_forward(problem: Problem, layer: int, x: Array, states: list[Array]) -> tuple[Array, Any]:
    if ("x", layer) in problem.tape:
        problem.tape["x", layer][...] = x
    shown = [direction.forward(states) for direction in _directions(problem, layer, x)]
    y = _arrays.namespace(x).concatenate([each[0] for each in shown], axis=1)
    return y.astype(problem.w.dtype, copy=False), shown if problem.task.mode == "trace" else []


def _layer_backward(
    problem: Problem, layer: int, saved: None, cotangents: Cotangents, dy: Array | None, dstates: list[Array]
) -> Array | None:
    total, width = None, problem.w.spec.state_size
    for index, direction in enumerate(_directions(problem, layer, problem.tape.get(("x", layer), problem.x))):
        own_dy = None if dy is None else dy[:, index * width : (index + 1) * width]
        dx = direction.backward(cotangents, own_dy, dstates)
        total = dx if total is None else total + dx
    return None if total is None else total.astype(problem.w.dtype)
