"""The planner alone. It needs no GPU, so it always plans for an H100."""

import contextlib
from collections.abc import Iterator

from cuprnn import _arrays, _cache
from cuprnn.backends.fused import plan
from cuprnn.backends.fused.layer import layer_of
from cuprnn.backends.fused.plan import H100
from cuprnn.backends.interface import Task
from cuprnn.diagnostics.bench.harness import Runner
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.spec import Spec


def planned(shape: Shape, precision: str, cold: bool) -> Runner:
    """From empty caches, or else for a further B after the shape's own."""
    workloads = workloads_of(Spec(shape.cell, shape.input, shape.hidden), precision)

    def run(batch: int) -> None:
        for workload in workloads:
            _plan(shape._replace(batch=batch), workload)

    @contextlib.contextmanager
    def emptied() -> Iterator[None]:
        _cache.clear()
        if not cold:
            run(shape.batch)
        yield

    return Runner(lambda: run(shape.batch if cold else shape.batch + 1), around=emptied)


def workloads_of(spec: Spec, precision: str) -> list[plan.Workload]:
    """Forward and backward, for a built-in cell's first layer in a training call without options."""
    dtype = _arrays.as_dtype("float32" if precision == "tf32" else precision)
    loop = Task(spec, dtype, "cpu", "train", precision == "tf32").loop(0, mask=True)
    time_loop = layer_of(loop, precision, False, (), False, False).persistent
    return [time_loop.workload(backward, masked=False) for backward in (False, True)]


def _plan(shape: Shape, workload: plan.Workload) -> None:
    alone = plan.best_plan(workload, shape.batch, shape.directions, H100)
    if alone is not None and shape.directions == 1 < shape.layers:
        together = plan.best_plan(workload, shape.batch, shape.layers, H100)
        wave = plan.wave_plan(alone, together, shape.layers)
        plan.wavefront_chunk([alone] * shape.layers, wave, shape.steps, drops=False)
