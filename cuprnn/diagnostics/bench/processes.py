"""What cannot be timed in a process that has run before: first calls, and other numbers of threads."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import cuprnn
from cuprnn import _arrays
from cuprnn.diagnostics.bench import own
from cuprnn.diagnostics.bench.measure import Outcome, judge, waiter
from cuprnn.diagnostics.bench.prefix import PrefixWorkload
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.diagnostics.check.isolation import Child


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def empty_disk_cache() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        environment(CUPRNN_CACHE_DIR=folder),
    ):
        yield


def first_calls(shape: Shape, precision: str, device: str, mode: str) -> dict[str, Outcome]:
    """The first call of a process that has nothing on disk, and that of the next process."""
    outcomes = {}
    with empty_disk_cache():
        for name in ("empty cache", "later process"):
            with Child() as child:
                reply = child.call(first_call, shape, precision, device, mode)
            outcomes[name] = Outcome("failed", reply.summary()) if reply.error else Outcome(*reply.value)
    return outcomes


def first_call(shape: list[Any], precision: str, device: str, mode: str) -> Outcome:
    """Runs in the child. Tracing, planning and compiling count; starting CUDA and drawing the data do not."""
    with _arrays.on_device(device):
        workload = PrefixWorkload(Shape(*shape), precision, device, mode == "train")
        spec, wait = workload.w.spec, waiter(device)
        with own.functional("auto", workload, mode) as runner:
            wait()
            start = time.perf_counter()
            cuprnn.Spec(spec.cell, spec.input_size, spec.hidden_size)
            returned = runner.run()
            wait()
            seconds = time.perf_counter() - start
            error, rough = judge(workload.errors(runner.results(returned)), workload.tolerance)
    return Outcome("ok", seconds=seconds, repeats=1, error=error, rough=rough)
