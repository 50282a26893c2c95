"""Training calls whose T, lengths or `scale` are new each time, against the same calls repeated."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import cuprnn
from cuprnn import _arrays
from cuprnn.diagnostics.bench.measure import Outcome, failed, judge, waiter
from cuprnn.diagnostics.bench.prefix import CHECKED_STEPS
from cuprnn.diagnostics.bench.report import Case
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.diagnostics.bench.suites import Measured, Settings
from cuprnn.diagnostics.bench.workload import Results, Workload, in_float64, relative_error

SHAPES = ("rl-policy", "crnn", "hydrology", "cudnn-sample")
REPEATS = 3
_LEAST_CALLS, _MOST_CALLS = 8, 100


class Call(NamedTuple):
    steps: int
    lengths: np.ndarray | None = None
    scale: float = 1.0


def _new_steps(shape: Shape, random: np.random.Generator) -> list[Call]:
    """The longest and the shortest come first, for the warm-up."""
    shortest, *between, longest = range(max(1, shape.steps // 2), 3 * shape.steps // 2 + 3)
    return [Call(int(steps)) for steps in (longest, shortest, *random.permutation(between))]


def _new_lengths(shape: Shape, random: np.random.Generator) -> list[Call]:
    drawn = random.integers(max(1, shape.steps // 2), shape.steps, (_MOST_CALLS, shape.batch), endpoint=True)
    return [Call(shape.steps, lengths) for lengths in drawn]


def _new_scale(shape: Shape, random: np.random.Generator) -> list[Call]:
    return [Call(shape.steps, scale=float(scale)) for scale in random.uniform(0.1, 0.9, _MOST_CALLS)]


CHANGES: dict[str, Callable[[Shape, np.random.Generator], list[Call]]] = {
    "steps": _new_steps,
    "lengths": _new_lengths,
    "scale": _new_scale,
}
PARTS = (*CHANGES, "planning")


def suite(settings: Settings) -> Measured:
    for precision, factor, shape in settings.sizes():
        for change in settings.chosen(CHANGES):
            calls = CHANGES[change](shape, np.random.default_rng(0))[:_MOST_CALLS]
            try:
                longest = shape._replace(steps=calls[0].steps, ragged=False)
                outcomes = _timed(
                    Workload(longest, precision, settings.device, True), calls, settings.seconds
                )
            except Exception as failure:
                outcomes = dict.fromkeys(("new", "repeated"), failed(failure))
            yield Case("changing", shape, precision, "train", factor, change), outcomes
    if settings.chosen(["planning"]):
        from cuprnn.diagnostics.bench import planning  # it loads the fused back end, which --help must not

        yield from planning.suite(settings)


def _timed(workload: Workload, calls: list[Call], seconds: float) -> dict[str, Outcome]:
    """Means, so that a stall in one call of many counts."""
    wait, x, dy = waiter(workload.device), workload.argument(workload.x), workload.argument(workload.dy)

    def once(call: Call) -> float:
        inputs = x[: call.steps], dy[: call.steps]
        start = time.perf_counter()
        _train(workload, call, *inputs)
        wait()
        return time.perf_counter() - start

    error, rough = _check(workload, calls[0], x, dy)
    for call in calls[:2] * REPEATS:
        once(call)
    new: list[float] = []
    repeated: list[float] = []
    for call in calls[2:]:
        new.append(once(call))
        repeated.append([once(call) for _ in range(REPEATS)][-1])
        if len(new) >= _LEAST_CALLS and sum(new) > seconds:
            break
    return {
        name: Outcome("ok", "", statistics.mean(times), len(times), None, error, rough)
        for name, times in {"new": new, "repeated": repeated}.items()
    }


def _train(workload: Workload, call: Call, x: Any, dy: Any) -> Results:
    y, _, tape = cuprnn.forward(workload.w, x, lengths=call.lengths, **workload.options)
    dw, dx, _ = cuprnn.backward(tape, dy, scale=call.scale)
    return {"y": y, "dx": dx, "dw": dw.flat}


def _check(workload: Workload, call: Call, x: Any, dy: Any) -> tuple[float, bool]:
    """On a few steps, with lengths that still differ."""
    x, dy = x[:CHECKED_STEPS], dy[:CHECKED_STEPS]
    call = call._replace(lengths=None if call.lengths is None else 1 + call.lengths % len(x))
    exact = in_float64(workload.w, x, dy, lengths=call.lengths)
    exact["dw"] *= call.scale
    found = {name: _arrays.to_host(value) for name, value in _train(workload, call, x, dy).items()}
    return judge({name: relative_error(found[name], exact[name]) for name in exact}, workload.tolerance)
