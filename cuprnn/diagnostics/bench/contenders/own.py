"""Contenders that go through this package's public calls, host cost and allocation included."""

from typing import Any

import cuprnn
from cuprnn._arrays import Array
from cuprnn.diagnostics.bench.harness import Runner, waiter
from cuprnn.diagnostics.bench.workload import Results, Workload


def functional(backend: str, workload: Workload) -> Runner:
    w, x = workload.w, workload.packed(workload.x)
    options: dict[str, Any] = workload.options | {"backend": backend}
    dy = workload.packed(workload.dy) if workload.train else None

    def train() -> tuple[object, ...]:
        y, state, tape = cuprnn.forward(w, x, **options)
        return y, state, *cuprnn.backward(tape, dy)

    return workload.runner(train if workload.train else lambda: cuprnn.infer(w, x, **options), results_of)


def kernels(workload: Workload) -> Runner:
    """The package's own kernels, even where `auto` would take cuDNN."""
    return functional("auto" if workload.device == "cpu" else "fused", workload)


def stream(workload: Workload) -> Runner:
    """All the steps through a `Stream`. In the mode `"awaited"` each one finishes before the next."""
    stepper = cuprnn.layers.Stream(workload.w, workload.shape.batch, tf32=workload.tf32)
    steps, wait = list(workload.x), waiter(workload.device)

    def run() -> list[Array]:
        ys = []
        for x_t in steps:
            ys.append(stepper(x_t))
            if workload.mode == "awaited":
                wait()
        return ys

    return workload.runner(run, lambda ys: {"y": workload.xp.concatenate(ys)})


def results_of(returned: tuple[Any, ...]) -> Results:
    """From y and the state, and then whatever `backward` gave."""
    y, state, *gradients = returned
    results = {"y": _rows(y), "h": state[0]}
    return results | {"dw": gradients[0].flat, "dx": _rows(gradients[1])} if gradients else results


def _rows(value: Array | cuprnn.PackedSequence) -> Array:
    return value.data if isinstance(value, cuprnn.PackedSequence) else value
