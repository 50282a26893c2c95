"""Contenders that go through this package's public calls, host cost and allocation included."""

import contextlib
from collections.abc import Iterator
from typing import Any

import cuprnn
from cuprnn._arrays import Array
from cuprnn.diagnostics.bench.measure import Runner, waiter
from cuprnn.diagnostics.bench.workload import Results, Workload


@contextlib.contextmanager
def functional(backend: str, workload: Workload, mode: str) -> Iterator[Runner]:
    w, x = workload.w, workload.argument(workload.x)
    options: dict[str, Any] = workload.options | {"backend": backend}
    if mode == "infer":
        yield Runner(lambda: cuprnn.infer(w, x, **options), _results)
        return
    dy = workload.argument(workload.dy)

    def train() -> tuple[Any, ...]:
        y, state, tape = cuprnn.forward(w, x, **options)
        return y, state, *cuprnn.backward(tape, dy)

    yield Runner(train, _results)


@contextlib.contextmanager
def stream(workload: Workload, mode: str) -> Iterator[Runner]:
    """All the steps through a `Stream`. In the mode `"awaited"` each one finishes before the next."""
    from cuprnn.layers import Stream

    stepper = Stream(workload.w, workload.shape.batch, tf32=workload.options["tf32"])
    steps, wait = list(workload.argument(workload.x)), waiter(workload.device)

    def run() -> list[Array]:
        ys = []
        for x_t in steps:
            ys.append(stepper(x_t))
            if mode == "awaited":
                wait()
        return ys

    yield Runner(run, lambda ys: {"y": workload.xp.concatenate(ys)})


def _results(returned: tuple[Any, ...]) -> Results:
    y, state, *gradients = returned
    results = {"y": _rows(y), "h": state[0]}
    return results | {"dw": gradients[0].flat, "dx": _rows(gradients[1])} if gradients else results


def _rows(value: Any) -> Array:
    return value.data if isinstance(value, cuprnn.PackedSequence) else value
