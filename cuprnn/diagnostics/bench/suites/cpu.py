"""The compiled CPU back end against ONNX Runtime and `torch.nn`.

Libraries read their number of threads when they start, so each number gets a process of its own.
"""

import itertools
from collections.abc import Iterator
from functools import partial

from cuprnn.diagnostics.bench import processes
from cuprnn.diagnostics.bench.contenders import onnx_runtime, own, pytorch
from cuprnn.diagnostics.bench.harness import Method, measure
from cuprnn.diagnostics.bench.report import Case, Outcomes
from cuprnn.diagnostics.bench.shapes import CPU_SHAPES, Shape
from cuprnn.diagnostics.bench.suites import cells
from cuprnn.diagnostics.bench.suites.suite import Measured, Settings, Suite
from cuprnn.diagnostics.bench.table import View
from cuprnn.diagnostics.bench.workload import Contender, Workload
from cuprnn.diagnostics.check.isolation import Child

_PARTS = ("shapes", "stream", "cells", "first-call")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_STREAM_STEPS = 200
_CELL_SHAPE = Shape("64x16x128", input=128, hidden=128, batch=16, steps=64)


def _run(settings: Settings) -> Measured:
    one_shape = next((shape for shape in settings.shapes if shape.name == "own"), _CELL_SHAPE)
    for threads in settings.threads:
        with processes.environment(**dict.fromkeys(_THREAD_VARIABLES, str(threads))), Child(900) as child:
            for case in _cases(settings, threads, one_shape):
                yield case, processes.in_child(child, _measured, case, threads, settings.seconds)
    for mode in settings.modes if settings.chosen(["first-call"]) else ():
        case = Case("first-call", one_shape, settings.precisions[0], mode, option="backend cpu")
        yield case, processes.first_calls(case, "cpu")


def _cases(settings: Settings, threads: int, one_shape: Shape) -> Iterator[Case]:
    parts, option = settings.chosen(_PARTS), f"{threads} thread{'s' * (threads > 1)}"
    for case in settings.cases("cpu") if "shapes" in parts else ():
        yield case._replace(option=option)
    for case in settings.cases("cpu-stream", ["infer"]) if "stream" in parts else ():
        if (case.shape.batch, case.shape.directions) == (1, 1):
            shape = case.shape._replace(steps=min(case.shape.steps, _STREAM_STEPS))
            yield case._replace(shape=shape, option=option)
    if threads == settings.threads[0]:
        names = settings.chosen(cells.MATRIX_CELLS) or (cells.MATRIX_CELLS if "cells" in parts else ())
        for precision, mode, name in itertools.product(settings.precisions, settings.modes, names):
            shape = one_shape._replace(cell=name)
            yield Case("cpu-cells", shape, precision, mode, option=f"{name}, {option}")


def _measured(case: Case, threads: int, seconds: float) -> Outcomes:
    """Runs in the child."""
    ours = partial(own.functional, "cpu")
    if case.suite == "cpu-cells":
        entries = cells.entries_of(case, "cpu", {"cuprnn": ours})
        for peer in cells.peer_of(case):
            entries |= cells.entries_of(cells.with_cell(case, peer), "cpu", {peer: ours})
        return measure(entries, "cpu", Method(seconds))
    contenders: dict[str, Contender] = {"cuprnn": ours, "torch.nn": partial(pytorch.module, "torch.nn")}
    if case.suite == "cpu-stream":
        contenders = {"cuprnn": own.stream, "torch.nn": pytorch.stepped}
        contenders["ONNX Runtime"] = partial(onnx_runtime.stepped, threads)
    elif case.mode == "infer":
        contenders["ONNX Runtime"] = partial(onnx_runtime.whole, threads)
    return measure(Workload.entries(case, "cpu", contenders), "cpu", Method(seconds))


_GAINS = {"speed-up over the fastest ×": ("cuprnn", "ONNX Runtime", "torch.nn")}
_VIEWS = [
    View("cpu", "CPU, {setting}, {option}", _GAINS, means=list(_GAINS)),
    View("cpu-stream", "CPU, a Stream step, {option}", _GAINS, means=list(_GAINS), unit="µs a step"),
    View("cpu-cells", "CPU, own cells, {setting}", cells.GAINS, cells.BUILT_IN_CAPTION, option="cell"),
]
_SHAPES = [*CPU_SHAPES.values()]
SUITE = Suite(
    _run,
    _VIEWS,
    _SHAPES,
    modes=["infer", "train"],
    seconds=0.2,
    rows=[*_PARTS, *cells.MATRIX_CELLS],
    on_cpu=_SHAPES,
)
