"""Whole jobs: each loop around `cuprnn.torch`, `torch.nn`, and a layer that computes nothing.

PyTorch's defaults stay as they are. The first pass compiles, starting from an empty cache on disk. Then the
layer is checked, and the contenders take turns in further passes over new batches, whose median counts.
"""

import contextlib
import importlib
import itertools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from cuprnn.diagnostics.bench import processes
from cuprnn.diagnostics.bench.contenders.job_loops import JOBS, Bench, Job
from cuprnn.diagnostics.bench.contenders.pytorch import Layer, Tensor, h_of, results_of, torch_for
from cuprnn.diagnostics.bench.harness import Failed, Method, Runner, Verdict, in_turn, judge, start
from cuprnn.diagnostics.bench.report import Case, Outcomes
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.diagnostics.bench.suites.suite import Measured, Settings, Suite
from cuprnn.diagnostics.bench.table import Figures, Row, View
from cuprnn.diagnostics.bench.workload import TOLERANCES, Results, relative_error

PACKAGES = {
    "idle": "cuprnn.diagnostics.bench.contenders.idle",
    "torch.nn": "torch.nn",
    "cuprnn": "cuprnn.torch",
}
_LATER_PASSES, _LEAST_STEPS, _CHECKED_STEPS = 3, 5, 3
_CAPTION = (
    f"Times are for a step of the job: the median of {_LATER_PASSES} passes over new batches. "
    "idle has a layer that computes nothing, and so bounds the speed-up. "
    "The first job starts with an empty cache."
)


@dataclass
class _Pass:
    """The contenders share it, so that all take the same batches."""

    steps: int = 0


def _run(settings: Settings) -> Measured:
    with processes.empty_disk_cache():
        for name in settings.chosen(JOBS):
            with warnings.catch_warnings(action="ignore"):
                outcomes = _measured(name, settings)
            shape = Shape(f"{name} (shrunk)" if settings.device == "cpu" else name)
            yield Case("jobs", shape, "default", "step"), outcomes


def _measured(name: str, settings: Settings) -> Outcomes:
    """`seconds` bounds each later pass of `torch.nn`."""
    device, each_pass = settings.device, _Pass()
    entrants = start({label: partial(_job, name, label, device, each_pass) for label in PACKAGES}, device)
    pace = entrants["torch.nn"].first_seconds or entrants["cuprnn"].first_seconds
    if pace > settings.seconds:
        fewer = math.ceil(each_pass.steps * settings.seconds / pace)
        each_pass.steps = min(each_pass.steps, max(fewer, _LEAST_STEPS))
    outcomes = in_turn(entrants, Method(least=_LATER_PASSES, most=_LATER_PASSES, warms_up=False))
    for label, outcome in outcomes.items():
        if outcome.seconds:
            first = entrants[label].first_seconds
            outcomes[label] = outcome._replace(seconds=outcome.seconds / each_pass.steps, first_seconds=first)
    return outcomes


def _job(name: str, label: str, device: str, each_pass: _Pass) -> Runner:
    torch, computes = torch_for(device), label != "idle"
    torch.manual_seed(0)
    bench, seeds = Bench(torch, importlib.import_module(PACKAGES[label]), device), itertools.count()
    job = JOBS[name](bench)
    each_pass.steps = bench.n(job.steps)
    fresh = {name: value.clone() for name, value in job.layer.state_dict().items()}

    def run() -> None:
        for _ in range(each_pass.steps):
            job.step()

    def check(_: None) -> Verdict:
        job.layer.load_state_dict(fresh)  # training drives y to zero, where a relative error says nothing
        return _check(bench, job) if computes else Verdict()

    @contextlib.contextmanager
    def new_batches() -> Iterator[None]:
        bench.sizes.seed(next(seeds))
        yield
        if computes and not all(each.isfinite().all() for each in job.layer.parameters()):
            raise Failed("the trained weights are not finite")

    return Runner(run, check, around=new_batches)


def _check(bench: Bench, job: Job) -> Verdict:
    """The job's layer against `torch.nn`'s in float64 on the CPU."""
    torch, layer = bench.torch, job.layer
    names = "num_layers", "bidirectional", "batch_first", *["proj_size"] * (layer.mode == "LSTM")
    options = {name: getattr(layer, name) for name in names}
    exact = getattr(torch.nn, layer.mode)(layer.input_size, layer.hidden_size, dtype=torch.float64, **options)
    exact.load_state_dict(layer.state_dict())
    sizes = (job.batch, _CHECKED_STEPS) if layer.batch_first else (_CHECKED_STEPS, job.batch)
    x = torch.randn(*sizes, layer.input_size)
    dy = torch.randn(*sizes, (1 + layer.bidirectional) * (layer.proj_size or layer.hidden_size))

    def results(module: Layer, x: Tensor, autocast: bool) -> Results:
        with torch.set_grad_enabled(job.trains):
            with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
                y, state = module(x.requires_grad_(job.trains))
            gradients = torch.autograd.grad(y, [x, *module.parameters()], dy.to(y)) if job.trains else None
        return results_of((y.cpu(), h_of(state).cpu(), gradients and [each.cpu() for each in gradients]))

    expected, dropout = results(exact, x.double(), False), layer.dropout
    layer.dropout = 0.0
    found = results(layer, x.to(bench.device), job.autocast)
    layer.dropout = dropout
    tolerance = TOLERANCES["bfloat16" if job.autocast else "float32" if bench.device == "cpu" else "tf32"]
    return judge({name: relative_error(found[name], expected[name]) for name in found}, lambda _: tolerance)


_GAINS: Figures = {"speed-up ×": ("cuprnn", "torch.nn"), "idle's ×": ("idle", "torch.nn")}
_FIRST = {f"first pass, {name}, s": partial(Row.first_seconds, name=name) for name in ("torch.nn", "cuprnn")}
_VIEW = View("jobs", "Whole jobs", {**_GAINS, **_FIRST}, _CAPTION, list(_GAINS), settings=False)
SUITE = Suite(_run, [_VIEW], seconds=math.inf, rows=list(JOBS))
