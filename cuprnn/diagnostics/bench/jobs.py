"""Whole jobs: each loop around `cuprnn.torch`, `torch.nn`, and a layer that computes nothing.

PyTorch's defaults stay as they are. The first pass compiles, starting from an empty cache on disk. Then the
layer is checked, and the contenders take turns in further passes over new batches, whose median counts.
"""

import importlib
import math
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

from cuprnn.diagnostics.bench import processes
from cuprnn.diagnostics.bench.job_loops import JOBS, Bench, Job
from cuprnn.diagnostics.bench.measure import Outcome, Wrong, failed, judge, waiter
from cuprnn.diagnostics.bench.pytorch import results_of, torch_for
from cuprnn.diagnostics.bench.report import Case
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.diagnostics.bench.suites import Measured, Settings
from cuprnn.diagnostics.bench.workload import TOLERANCES, relative_error

PACKAGES = {"idle": "cuprnn.diagnostics.bench.idle", "torch.nn": "torch.nn", "cuprnn": "cuprnn.torch"}
LATER_PASSES = 3
_LEAST_STEPS, _CHECKED_STEPS = 5, 3


class _Contestant:
    """One job around one package's layer."""

    def __init__(self, name: str, package: str, device: str) -> None:
        torch = torch_for(device)
        torch.manual_seed(0)
        self._bench = Bench(torch, importlib.import_module(package), device)
        self.job: Job = JOBS[name](self._bench)
        self.count = self._bench.n(self.job.steps)
        fresh = {name: value.clone() for name, value in self.job.layer.state_dict().items()}
        self.first_seconds = self.count * self._pass(self.count, seed=0)
        # Training drives y to zero, where a relative error says nothing.
        self.job.layer.load_state_dict(fresh)
        self._step_times: list[float] = []
        verdict: tuple[float | None, bool] = (
            (None, False) if package == PACKAGES["idle"] else _check(self._bench, self.job)
        )
        self._error, self._rough = verdict

    def run_pass(self, count: int) -> None:
        self._step_times.append(self._pass(count, seed=1 + len(self._step_times)))

    def outcome(self) -> Outcome:
        if self._error is not None and not all(each.isfinite().all() for each in self.job.layer.parameters()):
            raise Wrong("the trained weights are not finite")
        seconds = statistics.median(self._step_times)
        return Outcome(
            "ok", "", seconds, len(self._step_times), None, self._error, self._rough, self.first_seconds
        )

    def _pass(self, count: int, seed: int) -> float:
        """Seconds for a step."""
        wait = waiter(self._bench.device)
        self._bench.sizes.seed(seed)
        wait()
        start = time.perf_counter()
        for _ in range(count):
            self.job.step()
        wait()
        return (time.perf_counter() - start) / count


def suite(settings: Settings) -> Measured:
    """`seconds` bounds each later pass of `torch.nn`. The others take the same batches."""
    with processes.empty_disk_cache():
        for name in settings.chosen(JOBS):
            with warnings.catch_warnings(action="ignore"):
                outcomes = _contest(name, settings)
            yield (
                Case(
                    "jobs", Shape(f"{name} (shrunk)" if settings.device == "cpu" else name), "default", "step"
                ),
                outcomes,
            )


def _contest(name: str, settings: Settings) -> dict[str, Outcome]:
    running: dict[str, _Contestant] = {}
    outcomes: dict[str, Outcome] = {}

    def attempt(label: str, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as failure:
            running.pop(label, None)
            outcomes[label] = failed(failure)

    for label, package in PACKAGES.items():
        if contestant := attempt(label, _Contestant, name, package, settings.device):
            running[label] = contestant
    if running:
        pace = running.get("torch.nn") or next(iter(running.values()))
        count = math.ceil(pace.count * min(1, settings.seconds / pace.first_seconds))
        for _ in range(LATER_PASSES):
            for label, each in list(running.items()):
                attempt(label, each.run_pass, min(pace.count, max(count, _LEAST_STEPS)))
    for label, each in list(running.items()):
        outcomes[label] = attempt(label, each.outcome) or outcomes[label]
    return {label: outcomes[label] for label in PACKAGES}


def _check(bench: Bench, job: Job) -> tuple[float, bool]:
    """The job's layer against `torch.nn`'s in float64 on the CPU."""
    torch, layer = bench.torch, job.layer
    is_lstm = layer.mode == "LSTM"
    options = {name: getattr(layer, name) for name in ("num_layers", "bidirectional", "batch_first")}
    kind, options = (
        (torch.nn.LSTM, options | {"proj_size": layer.proj_size}) if is_lstm else (torch.nn.GRU, options)
    )
    exact = kind(layer.input_size, layer.hidden_size, dtype=torch.float64, **options)
    exact.load_state_dict(layer.state_dict())
    sizes = (job.batch, _CHECKED_STEPS) if layer.batch_first else (_CHECKED_STEPS, job.batch)
    x = torch.randn(*sizes, layer.input_size)
    dy = torch.randn(*sizes, (1 + layer.bidirectional) * (layer.proj_size or layer.hidden_size))

    def results(module: Any, x: Any, autocast: bool) -> dict[str, Any]:
        with torch.set_grad_enabled(job.trains):
            with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
                y, state = module(x.requires_grad_(job.trains))
            gradients = torch.autograd.grad(y, [x, *module.parameters()], dy.to(y)) if job.trains else None
        return results_of(
            y.cpu(), (state[0] if is_lstm else state).cpu(), gradients and [g.cpu() for g in gradients]
        )

    expected, dropout = results(exact, x.double(), False), layer.dropout
    layer.dropout = 0.0
    found = results(layer, x.to(bench.device), job.autocast)
    layer.dropout = dropout
    precision = "bfloat16" if job.autocast else "float32" if bench.device == "cpu" else "tf32"
    return judge(
        {name: relative_error(found[name], expected[name]) for name in found}, lambda _: TOLERANCES[precision]
    )
