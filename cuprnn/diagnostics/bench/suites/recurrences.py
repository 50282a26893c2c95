"""Two parts of `--cells`: research recurrences against `lax.scan`, and `checkpoint=True`."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cuprnn
from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.diagnostics.bench import processes
from cuprnn.diagnostics.bench.contenders import jitted, research
from cuprnn.diagnostics.bench.harness import Entrant, Entry, Method, Runner, Verdict, in_turn, judge
from cuprnn.diagnostics.bench.recurrences import MODELS, Model
from cuprnn.diagnostics.bench.report import Case, Outcomes
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.diagnostics.bench.suites.suite import Measured, Settings
from cuprnn.diagnostics.bench.table import Figures, Row, View, ratio
from cuprnn.diagnostics.bench.workload import TOLERANCES, Workload, relative_error

SCANS = {
    "scan": partial(research.scanned, 1, False),
    "unrolled": partial(research.scanned, jitted.UNROLL, False),
    "rematerialised": partial(research.scanned, 1, True),
}
_BY_HAND = {"DeltaNet": {"fla": research.recurrent_delta_rule}}
LONG_SHAPES = (
    Shape("4000x64x256", input=64, hidden=256, batch=64, steps=4000),
    Shape("4000x8x64", input=16, hidden=64, batch=8, steps=4000),
)
"""For a GPU and for the CPU."""


def recurrences(settings: Settings, names: Sequence[str], first_calls: bool) -> Measured:
    """A half type runs only if no other is asked for: these models are trained in float32."""
    precisions = [each for each in settings.precisions if each.endswith("32")] or settings.precisions
    for name in names:
        model = MODELS[name][settings.device == "cpu"]
        sizes = model.input, model.hidden, model.batch, model.steps
        shape = Shape(f"{model.steps}x{model.batch}x{model.hidden}", name, 1, 1, *sizes)
        for case in settings._replace(shapes=[shape], precisions=precisions).cases("recurrences"):
            yield case._replace(option=name), _measured(case, model, settings, first_calls)


def _measured(case: Case, model: Model, settings: Settings, first_call: bool) -> Outcomes:
    device, started = settings.device, time.perf_counter()
    with contextlib.suppress(Exception):  # it is reported when it fails again
        case.shape.spec(cell=model.cell)
    tracing = time.perf_counter() - started
    contenders: dict[str, Callable[[research.Research], Runner]] = {"cuprnn": research.own, **SCANS}
    contenders |= _BY_HAND.get(case.shape.cell, {})
    entries = research.Research.entries(case, device, contenders, model=model)

    def entrant(entry: Entry) -> Entrant:
        with _arrays.on_device(device):
            return Entrant(entry, device)

    with processes.empty_disk_cache() if first_call else contextlib.nullcontext():
        ours = entrant(entries.pop("cuprnn"))
    with ThreadPoolExecutor() as pool:  # compiling takes far longer than timing
        peers = dict(zip(entries, pool.map(entrant, entries.values()), strict=True))
    outcomes = Outcomes()
    for name, each in {"cuprnn": ours, **peers}.items():
        outcomes |= in_turn({name: each}, Method(settings.seconds))
    if first_call and ours.ok:
        outcomes["cuprnn"] = outcomes["cuprnn"]._replace(first_seconds=tracing + ours.first_seconds)
    return outcomes


def checkpoint(settings: Settings) -> Measured:
    contenders = {"plain": partial(_last, None), "checkpoint": partial(_last, True)}
    for case in settings._replace(shapes=[LONG_SHAPES[settings.device == "cpu"]]).cases(
        "checkpoint", ["train"]
    ):
        yield case, settings.measure(Workload.entries(case, settings.device, contenders, checked=0))


def _last(checkpoint: bool | None, workload: Workload) -> Runner:
    """A loss on the last step. The plain call's gradients are the ones to match."""
    w, x, dy = workload.w, workload.x, workload.dy[-1]

    def gradients(checkpoint: bool | None) -> dict[str, Array]:
        tape = cuprnn.forward(w, x, output="last", checkpoint=checkpoint, **workload.options)[2]
        dw, dx, _ = cuprnn.backward(tape, dy)
        return {"dw": dw.flat, "dx": dx}

    def check(found: dict[str, Array]) -> Verdict:
        workload.judge(found)
        plain = gradients(None) if checkpoint else {}
        errors = {name: relative_error(found[name], each.astype("float32")) for name, each in plain.items()}
        return judge(errors, lambda _: TOLERANCES[workload.precision])

    return Runner(partial(gradients, checkpoint), check, 0)


_GAINS: Figures = {
    "speed-up ×": ("cuprnn", *SCANS),
    "against fla ×": ("cuprnn", "fla"),
    "first call, s": lambda row: row.first_seconds("cuprnn"),
}
_SAVINGS: Figures = {
    "time ×": ("plain", "checkpoint"),
    **{f"{name}, MiB": partial(Row.mebibytes, name=name) for name in ("plain", "checkpoint")},
    "less memory ×": lambda row: ratio(row.mebibytes("plain"), row.mebibytes("checkpoint")),
}
_CAPTION = (
    "The speed-up is over the fastest of three forms of lax.scan under jax.jit, which run the same step: "
    f"plain, unrolled by {jitted.UNROLL}, and rematerialised. "
    "fla is flash-linear-attention's recurrent kernel. "
    "A first call traces and compiles, with an empty cache on disk."
)
_CHECKPOINT_CAPTION = (
    'An LSTM with output="last". The memory is what forward and backward hold beyond x and w.'
)
VIEWS = [
    View("recurrences", "Research recurrences, {setting}", _GAINS, _CAPTION, ["speed-up ×"], option="cell"),
    View("checkpoint", "Checkpoints", _SAVINGS, _CHECKPOINT_CAPTION),
]
