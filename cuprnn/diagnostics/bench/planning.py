"""The time that the planner takes. It needs no GPU, so it always plans for an H100."""

import statistics
import time

from cuprnn import _arrays, _cache
from cuprnn.backends.fused import plan
from cuprnn.backends.fused.layer import layer_of
from cuprnn.backends.fused.loops.persistent import Persistent
from cuprnn.backends.fused.plan import H100
from cuprnn.backends.interface import task_of
from cuprnn.diagnostics.bench.measure import Outcome, failed
from cuprnn.diagnostics.bench.report import Case
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.diagnostics.bench.suites import Measured, Settings
from cuprnn.spec import Spec

_REPEATS = 3


def suite(settings: Settings) -> Measured:
    for precision, factor, shape in settings.sizes():
        try:
            outcomes = _timed(shape, workloads_of(Spec(shape.cell, shape.input, shape.hidden), precision))
        except Exception as failure:
            outcomes = dict.fromkeys(("cold", "new batch"), failed(failure))
        yield Case("planning", shape, precision, "train", factor), outcomes


def workloads_of(spec: Spec, precision: str) -> list[plan.Workload]:
    """Forward and backward, for a built-in cell's first layer in a training call without options."""
    dtype = _arrays.as_dtype("float32" if precision == "tf32" else precision)
    loop = task_of(spec, dtype, "cpu", "train", precision == "tf32").loop(0, mask=True)
    time_loop = layer_of(loop, precision, True, False, (), False, False).time_loop
    assert isinstance(time_loop, Persistent)
    return [time_loop.workload(backward, masked=False) for backward in (False, True)]


def _timed(shape: Shape, workloads: list[plan.Workload]) -> dict[str, Outcome]:
    times: dict[str, list[float]] = {"cold": [], "new batch": []}
    for _ in range(_REPEATS):
        _cache.clear()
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
        wave = plan.wave_plan(alone, together, shape.layers)
        plan.wavefront_span([alone] * shape.layers, wave, shape.steps, drops=False)
