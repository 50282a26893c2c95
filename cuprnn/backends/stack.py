"""The layer-by-layer driver: merging directions and dropout, for any back end that runs one layer."""

from collections.abc import Callable
from typing import Any

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.backends.interface import Task
from cuprnn.backends.merging import merge, unmerge
from cuprnn.backends.noise import Noise
from cuprnn.backends.problem import Cotangents, Gradients, Problem, Results, TapeLayout

LayerForward = Callable[[Problem, int, Array, list[Array]], tuple[Array, Any]]
"""`(problem, layer, x, states) -> y, saved`. y is (N, D·P). It fills its part of the final states."""

LayerBackward = Callable[[Problem, int, Any, Cotangents, Array | None, list[Array]], Array | None]
"""`(problem, layer, saved, cotangents, dy, dstates) -> dx`. It fills its part of dstates and dw."""

Drop = Callable[[Problem, int, Array], Array]
"""What stands for `noise.drop_between_layers`."""


def _drop(problem: Problem, layer: int, rows: Array) -> Array:
    return Noise(problem.batch, problem.task.device, problem.key, problem.first_step, problem.rates).dropped(
        layer, rows
    )


def layer_tape(task: Task, layer: int) -> TapeLayout:
    """The unmerged y, where the directions are multiplied."""
    multiplies = task.spec.layer_merge(layer) == "mul"
    return {("factors", layer): (2 * task.spec.state_size, task.dtype)} if multiplies else {}


def forward(problem: Problem, run_layer: LayerForward, drop: Drop = _drop) -> Results:
    spec, states = problem.w.spec, empty_states(problem)
    x, saved = problem.x, []
    for layer in range(spec.num_layers):
        if layer and problem.rates.dropout:
            x = drop(problem, layer - 1, x)
        x, inner = run_layer(problem, layer, x, states)
        saved.append(inner)
        if ("factors", layer) in problem.tape:
            problem.tape["factors", layer][...] = x
        x = merge(x, spec.layer_merge(layer))
    return Results(x, states, saved)


def backward(
    problem: Problem,
    saved: Any,
    cotangents: Cotangents,
    run_layer: LayerBackward,
    drop: Drop = _drop,
) -> Gradients:
    spec, dstates, dy = problem.w.spec, empty_states(problem), cotangents.dy
    for layer in reversed(range(spec.num_layers)):
        if dy is not None:
            dy = unmerge(dy, spec.layer_merge(layer), problem.tape.get(("factors", layer)))
        dy = run_layer(problem, layer, saved and saved[layer], cotangents, dy, dstates)
        if layer and problem.rates.dropout:
            dy = drop(problem, layer - 1, dy)
    return Gradients(dy, dstates)


def empty_states(problem: Problem) -> list[Array]:
    """Uninitialised, for the whole stack."""
    task, xp = problem.task, _arrays.namespace(problem.x)
    leading = task.spec.num_layers * task.spec.directions, problem.batch.size
    return [xp.empty((*leading, width), task.wide_dtype) for width in task.state_sizes]


def store_gradient(cotangents: Cotangents, target: Array, gradient: Array) -> None:
    """Write or add `scale` times `gradient` to `target`, a part of dw."""
    wide = _arrays.accumulator(max(target.dtype, gradient.dtype, key=lambda dtype: dtype.itemsize))
    total = gradient.astype(wide, copy=False)
    if cotangents.scale != 1:
        total = total * cotangents.scale
    if cotangents.accumulate:
        total = total + target.astype(wide, copy=False)
    target[...] = total.astype(target.dtype, copy=False)
