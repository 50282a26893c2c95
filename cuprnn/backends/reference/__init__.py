"""The equations in array code that runs on NumPy and CuPy: every option, every dtype."""

from typing import Any

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.backends import stack
from cuprnn.backends.problem import Gradients, LayerTrace, Outputs, Problem, Request
from cuprnn.backends.reference.direction import Direction, tape_bytes

TAKES_LEARNED_STATE = False


def refusal(problem: Problem) -> None:
    return None


def memory(problem: Problem) -> int:
    spec = problem.w.spec
    return tape_bytes(problem) * (spec.num_layers * spec.directions + 1 if problem.mode == "train" else 1)


def forward(problem: Problem) -> Outputs:
    if problem.mode == "train":
        problem.mask, problem.restart = (
            None if own is None else own.copy() for own in (problem.mask, problem.restart)
        )
    return stack.forward(problem, _layer_forward)


def backward(problem: Problem, saved: Any, request: Request) -> Gradients:
    return stack.backward(problem, saved, request, _layer_backward)


def cache_entries() -> int:
    return 0


def clear_cache() -> None:
    """Nothing is cached."""


def _layer_forward(problem: Problem, layer: int, x: Array, h: Array, c: Array | None) -> tuple[Array, Any]:
    xp, dtype = _arrays.namespace(x), problem.w.dtype
    if layer == 0 and problem.mask is not None:
        x = _arrays.keep_where(problem.mask[:, None], x)  # NaN must not reach a GEMM
    directions = [Direction(problem, layer, index) for index in range(problem.w.spec.directions)]
    traces = []
    for direction in directions:
        trace, state = direction.forward(x)
        traces.append(trace)
        _store_state(direction.index, state, h, c)
    y = xp.stack([trace.h for trace in traces], axis=1).astype(dtype, copy=False)
    if problem.mode != "trace":
        return y.reshape(len(x), -1), directions
    cs = None if c is None else xp.stack([trace.c for trace in traces], axis=1).astype(c.dtype, copy=False)
    gates = xp.stack([trace.gates for trace in traces], axis=1).astype(dtype, copy=False)
    return y.reshape(len(x), -1), LayerTrace(y, cs, gates)


def _layer_backward(
    problem: Problem,
    layer: int,
    directions: list[Direction],
    request: Request,
    dy: Array | None,
    dh0: Array,
    dc0: Array | None,
) -> Array | None:
    total = None
    for index, direction in enumerate(directions):
        own_dy = None if dy is None else dy.reshape(len(dy), len(directions), -1)[:, index]
        dx, dstate = direction.backward(request, own_dy)
        _store_state(direction.index, dstate, dh0, dc0)
        total = dx if total is None else total + dx
    return None if total is None else total.astype(problem.w.dtype, copy=False)


def _store_state(index: int, parts: list[Array], h: Array, c: Array | None) -> None:
    h[index] = parts[0].astype(h.dtype, copy=False)
    if c is not None:
        c[index] = parts[1].astype(c.dtype, copy=False)
