"""Checking one contender and timing it."""

import contextlib
import functools
import gc
import math
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import cuprnn
from cuprnn import _arrays
from cuprnn.diagnostics.bench.workload import Results, Workload

# A peer that is merely less exact than this package promises is still worth timing; a wrong one is not.
_WRONG_BEYOND_TOLERANCES, _ALWAYS_WRONG = 5, 0.3
_LEAST_REPEATS, _MOST_REPEATS = 3, 200
_LONG_SECONDS, _FAR_SLOWER = 0.02, 2.0


class Runner(NamedTuple):
    """A contender that is ready to go.

    Attributes:
        run: What is timed. It may return before the GPU has finished.
        results: Turns what `run` returned into arrays to check.
        held_bytes: The buffers that it has set aside, and so will not allocate. `None` where
            its memory cannot be watched.
    """

    run: Callable[[], Any]
    results: Callable[[Any], Results]
    held_bytes: int | None = 0


Contender = Callable[[Workload, str], AbstractContextManager[Runner]]
"""`(workload, mode)`. It raises `cuprnn.Unsupported` for what it cannot run."""


class Outcome(NamedTuple):
    """How a contender did. Only `"ok"` has a time.

    Attributes:
        status: `"ok"`, `"skipped"` or `"failed"`.
        note: Why it was skipped or failed.
        seconds: The median time from the call until the device has finished.
        peak_bytes: The most memory that a call holds beyond its arguments.
        error: The largest relative error of its results.
        rough: An error is beyond the tolerance, though too small to be a wrong result.
        first_seconds: For a whole job, the time of its first pass, which compiles.
    """

    status: str
    note: str = ""
    seconds: float | None = None
    repeats: int = 0
    peak_bytes: int | None = None
    error: float | None = None
    rough: bool = False
    first_seconds: float | None = None


class Effort(NamedTuple):
    """How long to keep repeating.

    Attributes:
        seconds: The time to spend on a quick contender.
        to_beat: The best time so far. A long call that is far behind it is not repeated.
    """

    seconds: float = 0.03
    to_beat: float = math.inf

    def is_enough(self, times: list[float]) -> bool:
        if min(times) > max(_LONG_SECONDS, _FAR_SLOWER * self.to_beat, self.seconds):
            return True
        return len(times) > _MOST_REPEATS or (len(times) > _LEAST_REPEATS and sum(times) > self.seconds)


class Wrong(Exception):
    """A result that is not worth timing."""


@contextlib.contextmanager
def _garbage_kept() -> Iterator[None]:
    """An earlier contender's buffers, if they were collected now, would be taken off this one's memory."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@_garbage_kept()
def measure(
    contender: Contender, workload: Workload, mode: str, effort: Effort, check_on: Workload | None = None
) -> Outcome:
    """Check, then time. Whatever goes wrong is in the outcome.

    Args:
        check_on: A shorter workload to check on, where the exact results of this one would take too long.
    """
    try:
        _make_room(workload.device)
        if check_on is not None:
            with contender(check_on, mode) as runner:
                error, rough = _check(check_on, runner)
        with contender(workload, mode) as runner:
            if check_on is None:
                error, rough = _check(workload, runner)
            else:
                _require_finite(workload, _first_results(runner, workload.device))
            times, peak = _time(runner, workload.device, effort)
        return Outcome("ok", "", statistics.median(times), len(times), peak, error, rough)
    except Exception as failure:
        return failed(failure)


def time_in_turn(
    contender: Contender, workloads: Sequence[Workload], mode: str, effort: Effort
) -> list[list[float]]:
    """The times of each workload, which has been checked already.

    A host's speed drifts by more than a cheap option costs, so they take turns call by call.
    """
    wait = waiter(workloads[0].device)
    with contextlib.ExitStack() as stack:
        runners = [stack.enter_context(contender(workload, mode)) for workload in workloads]
        times = [[_seconds_of(runner, wait)] for runner in runners]
        while len(times[0]) == 1 or not effort.is_enough(times[0]):
            for runner, own in zip(runners, times, strict=True):
                own.append(_seconds_of(runner, wait))
    return [own[1:] for own in times]


def failed(failure: Exception) -> Outcome:
    """What an exception means for its row. A refusal is only a skip."""
    if isinstance(failure, cuprnn.Unsupported):
        return Outcome("skipped", str(failure))
    text = " ".join(str(failure).split())[:400]
    return Outcome("failed", text if isinstance(failure, Wrong) else f"{type(failure).__name__}: {text}")


def waiter(device: str) -> Callable[[], None]:
    """A function that waits for every stream of the device."""
    return (lambda: None) if device == "cpu" else _arrays.cupy().cuda.runtime.deviceSynchronize


def _first_results(runner: Runner, device: str) -> Results:
    wait = waiter(device)
    wait()
    returned = runner.run()
    wait()
    results = runner.results(returned)
    wait()
    return results


def judge(errors: dict[str, float], tolerance: Callable[[str], float]) -> tuple[float, bool]:
    """The largest error, and whether any is beyond its tolerance. Raises `Wrong` if one is far beyond."""
    for name, error in errors.items():
        bound = min(_WRONG_BEYOND_TOLERANCES * tolerance(name), _ALWAYS_WRONG)
        if error > bound:
            raise Wrong(f"wrong {name}: its relative error is {error:.2g}, and {bound:.2g} is allowed")
    return max(errors.values(), default=0.0), any(error > tolerance(name) for name, error in errors.items())


def _check(workload: Workload, runner: Runner) -> tuple[float, bool]:
    return judge(workload.errors(_first_results(runner, workload.device)), workload.tolerance)


def _require_finite(workload: Workload, results: Results) -> None:
    for name, found in results.items():
        if not workload.xp.isfinite(found.astype("float32", copy=False)).all():
            raise Wrong(f"wrong {name}: it is not finite")


def _seconds_of(runner: Runner, wait: Callable[[], None]) -> float:
    start = time.perf_counter()
    returned = runner.run()
    wait()
    seconds = time.perf_counter() - start
    del returned
    return seconds


def _time(runner: Runner, device: str, effort: Effort) -> tuple[list[float], int | None]:
    once = functools.partial(_seconds_of, runner, waiter(device))
    with _watch_host() if device == "cpu" else _watch_gpu() as peak:
        times = [once()]
    # The watch slows a call, by nothing that matters if it is a long one on a GPU.
    while not effort.is_enough(times) or (device == "cpu" and len(times) == 1):
        times.append(once())
    return times[1:] or times, None if runner.held_bytes is None else peak[0] + runner.held_bytes


@contextlib.contextmanager
def _watch_host() -> Iterator[list[int]]:
    """Yields a list whose one item becomes the peak. NumPy's arrays are seen; PyTorch's are not."""
    peak, traced = [0], tracemalloc.is_tracing()
    tracemalloc.start()
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    try:
        yield peak
        peak[0] = tracemalloc.get_traced_memory()[1] - before
    finally:
        if not traced:
            tracemalloc.stop()


@contextlib.contextmanager
def _watch_gpu() -> Iterator[list[int]]:
    """Yields a list whose one item becomes the sum of the peaks in CuPy's and PyTorch's pools."""
    peak = [0]
    live: dict[int, int] = {}

    class Watch(_arrays.cupy().cuda.MemoryHook):  # type: ignore[misc]
        name = "cuprnn-bench"

        def malloc_postprocess(self, *, mem_ptr: int, mem_size: int, **_: Any) -> None:
            live[mem_ptr] = mem_size
            peak[0] = max(peak[0], sum(live.values()))

        def free_postprocess(self, *, mem_ptr: int, **_: Any) -> None:
            live.pop(mem_ptr, None)

    torch_cuda = _torch_cuda()
    if torch_cuda is not None:
        torch_cuda.reset_peak_memory_stats()
        before = torch_cuda.memory_allocated()
    with Watch():
        yield peak
    if torch_cuda is not None:
        peak[0] += torch_cuda.max_memory_allocated() - before


def _make_room(device: str) -> None:
    """Keep one pool's idle memory from starving the other. Freeing is slow, so only when it is short."""
    if device == "cpu":
        return
    cupy = _arrays.cupy()
    free, total = cupy.cuda.runtime.memGetInfo()
    if free < total // 2:
        cupy.get_default_memory_pool().free_all_blocks()
        if (torch_cuda := _torch_cuda()) is not None:
            torch_cuda.empty_cache()


def _torch_cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch.cuda if torch is not None and torch.cuda.is_initialized() else None
