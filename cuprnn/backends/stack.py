"""The layer-by-layer driver: merging directions and dropout, for any back end that runs one layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.backends import noise
from cuprnn.backends.problem import Gradients, Outputs, Problem, Request

LayerForward = Callable[[Problem, int, Array, Array, Array | None], tuple[Array, Any]]
"""`(problem, layer, x, h, c) -> y, saved`. y is (N, D·P). It fills its part of the final h and c."""

LayerBackward = Callable[[Problem, int, Any, Request, Array | None, Array, Array | None], Array | None]
"""`(problem, layer, saved, request, dy, dh0, dc0) -> dx`. It fills its part of dh0, dc0 and dw."""


class SavedLayer(NamedTuple):
    inner: Any
    factors: Array | None  # the unmerged y, kept where the directions are multiplied


def forward(problem: Problem, run_layer: LayerForward) -> Outputs:
    spec = problem.w.spec
    h, c = empty_state(problem)
    x, saved = problem.x, []
    for layer in range(spec.num_layers):
        if layer and problem.dropout:
            x = noise.drop_between_layers(problem, layer - 1, x)
        x, inner = run_layer(problem, layer, x, h, c)
        how = spec.layer_merge(layer)
        if problem.mode == "train":
            saved.append(SavedLayer(inner, x if how == "mul" else None))
        elif problem.mode == "trace":
            saved.append(inner)
        x = merge(x, how)
    return Outputs(x, h, c, saved)


def backward(
    problem: Problem, saved: list[SavedLayer], request: Request, run_layer: LayerBackward
) -> Gradients:
    spec = problem.w.spec
    dh0, dc0 = empty_state(problem)
    dy = request.dy
    for layer in reversed(range(spec.num_layers)):
        # A spent layer goes at once, so that the layers below reuse its memory.
        inner, factors = saved[layer] if request.retain else saved.pop()
        if dy is not None:
            dy = unmerge(dy, spec.layer_merge(layer), factors)
        dy = run_layer(problem, layer, inner, request, dy, dh0, dc0)
        if layer and problem.dropout:
            dy = noise.drop_between_layers(problem, layer - 1, dy)
    return Gradients(dy, dh0, dc0)


def empty_state(problem: Problem) -> tuple[Array, Array | None]:
    """Uninitialised h and c for the whole stack."""
    spec, dtype, xp = problem.w.spec, problem.w.dtype, _arrays.namespace(problem.x)
    leading = spec.num_layers * spec.directions, problem.batch.size
    h = xp.empty((*leading, spec.state_size), dtype)
    if spec.cell != "lstm":
        return h, None
    return h, xp.empty((*leading, spec.hidden_size), _arrays.accumulator(dtype))


def merge(both: Array, how: str) -> Array:
    """Join directions that lie side by side in (N, D·P)."""
    if how == "concat":
        return both
    first, second = both[:, : both.shape[1] // 2], both[:, both.shape[1] // 2 :]
    if how == "mean":
        half = both.dtype.type(0.5)
        return first * half + second * half
    return first * second if how == "mul" else first + second


def unmerge(dy: Array, how: str, both: Array | None) -> Array:
    """The gradient of `merge`. Only `"mul"` needs `both`, its input."""
    if how == "concat":
        return dy
    if how == "mul":
        assert both is not None
        halves = [dy * both[:, dy.shape[1] :], dy * both[:, : dy.shape[1]]]
    else:
        halves = [dy * dy.dtype.type(0.5) if how == "mean" else dy] * 2
    return _arrays.namespace(dy).concatenate(halves, axis=1)


def store_gradient(request: Request, target: Array, gradient: Array) -> None:
    """Write or add `request.scale` times `gradient` to `target`, a part of `request.dw`."""
    wide = _arrays.accumulator(max(target.dtype, gradient.dtype, key=lambda dtype: dtype.itemsize))
    total = gradient.astype(wide, copy=False)
    if request.scale != 1:
        total = total * request.scale
    if request.accumulate:
        total = total + target.astype(wide, copy=False)
    target[...] = total.astype(target.dtype, copy=False)
