"""The time that the planner takes. It needs no GPU, so it always plans for an H100."""

import statistics
import time

from cuprnn.backends.fused import plan
from cuprnn.backends.fused.plan import choice
from cuprnn.backends.fused.plan.workload import H100
from cuprnn.diagnostics.bench.measure import Outcome, failed
from cuprnn.diagnostics.bench.report import Case
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.diagnostics.bench.suites import Measured, Settings
from cuprnn.spec import GATE_LETTERS

_REPEATS = 3


def suite(settings: Settings) -> Measured:
    for precision, factor, shape in settings.sizes():
        try:
            outcomes = _timed(shape, _workloads(shape, precision))
        except Exception as failure:
            outcomes = dict.fromkeys(("cold", "new batch"), failed(failure))
        yield Case("planning", shape, precision, "train", factor), outcomes


def _workloads(shape: Shape, precision: str) -> list[plan.Workload]:
    gates, states = len(GATE_LETTERS[shape.cell]), 1 + (shape.cell == "lstm")
    rest = 1, states, gates, 2 * gates + 3
    return [
        plan.Workload(False, precision, shape.hidden, 1, 1, gates, gates, *rest),
        plan.Workload(True, precision, shape.hidden, 1, gates, 1, gates + 2, *rest),
    ]


def _timed(shape: Shape, workloads: list[plan.Workload]) -> dict[str, Outcome]:
    times: dict[str, list[float]] = {"cold": [], "new batch": []}
    for _ in range(_REPEATS):
        choice.clear_cache()
        for taken, batch in zip(times.values(), (shape.batch, shape.batch + 1), strict=True):
            start = time.perf_counter()
            for workload in workloads:
                _plan(shape._replace(batch=batch), workload)
            taken.append(time.perf_counter() - start)
    return {
        name: Outcome("ok", seconds=statistics.median(each), repeats=_REPEATS) for name, each in times.items()
    }


def _plan(shape: Shape, workload: plan.Workload) -> None:
    alone = plan.best_plan(workload, shape.batch, shape.directions, H100)
    if alone is not None and shape.directions == 1 < shape.layers:
        together = plan.best_plan(workload, shape.batch, shape.layers, H100)
        plan.wavefront_span(alone, together or alone, shape.layers, shape.steps, drops=False)
