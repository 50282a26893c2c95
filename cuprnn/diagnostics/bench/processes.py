"""What cannot be timed in a process that has run before: first calls, and other numbers of threads."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator

from cuprnn import _arrays
from cuprnn.diagnostics.bench.contenders import own
from cuprnn.diagnostics.bench.harness import Entrant, Runner
from cuprnn.diagnostics.bench.report import Case, Outcome, Outcomes
from cuprnn.diagnostics.bench.workload import CHECKED_STEPS, Workload
from cuprnn.diagnostics.check.isolation import Child


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def empty_disk_cache() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        environment(CUPRNN_CACHE_DIR=folder),
    ):
        yield


def in_child(child: Child, function: Callable[..., Outcomes], case: Case, *arguments: object) -> Outcomes:
    """If the child dies, that is cuprnn's failure."""
    reply = child.call(function, case, *arguments)
    return {"cuprnn": Outcome("failed", reply.summary())} if reply.error else reply.value


def first_calls(case: Case, device: str) -> Outcomes:
    """The first call of a process that has nothing on disk, and that of the next process."""
    outcomes = {}
    with empty_disk_cache():
        for name in ("empty cache", "later process"):
            with Child() as child:
                outcomes[name] = in_child(child, _first_call, case, device)["cuprnn"]
    return outcomes


def _first_call(case: Case, device: str) -> Outcomes:
    """Tracing, planning and compiling count; starting CUDA and drawing the data do not."""

    def entry() -> Runner:
        runner = own.functional("auto", Workload(case, device, CHECKED_STEPS))
        return runner._replace(run=lambda: (case.shape.spec(), runner.run())[1])  # a spec traces its cell

    with _arrays.on_device(device):
        first = Entrant(entry, device)
    timed = first.outcome._replace(seconds=first.first_seconds, repeats=1)
    return {"cuprnn": timed if first.ok else first.outcome}
