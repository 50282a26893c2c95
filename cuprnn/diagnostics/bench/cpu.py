"""The compiled CPU back end against ONNX Runtime and `torch.nn`.

Libraries read their number of threads when they start, so each number gets a process of its own.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from cuprnn.cells import CATALOGUE
from cuprnn.diagnostics.bench import cells, onnx_runtime, own, processes, pytorch
from cuprnn.diagnostics.bench.measure import Contender, Effort, Outcome
from cuprnn.diagnostics.bench.report import Case
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.diagnostics.bench.suites import Measured, Settings, outcome_of, prepared
from cuprnn.diagnostics.bench.workload import Workload
from cuprnn.diagnostics.check.isolation import Child

PARTS = ("shapes", "stream", "cells", "first-call")
PEERS = ("ONNX Runtime", "torch.nn")

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_STREAM_STEPS = 200
_CELL_SHAPE = Shape("64x16x128", input=128, hidden=128, batch=16, steps=64)


def suite(settings: Settings) -> Measured:
    for threads in settings.threads:
        with processes.environment(**dict.fromkeys(_THREAD_VARIABLES, str(threads))), Child(900) as child:
            for case in _cases(settings, threads):
                reply = child.call(measured, case, threads, settings.seconds)
                if reply.error:
                    yield case, {"cuprnn": Outcome("failed", reply.summary())}
                else:
                    yield case, {name: Outcome(*fields) for name, fields in reply.value.items()}
    for mode in settings.modes if settings.chosen(["first-call"]) else ():
        case = Case("first-call", _one_shape(settings), settings.precisions[0], mode, option="backend cpu")
        yield case, processes.first_calls(case.shape, case.precision, "cpu", mode)


def measured(fields: list[Any], threads: int, seconds: float) -> dict[str, Outcome]:
    """Runs in the child."""
    case, effort = Case(fields[0], Shape(*fields[1]), *fields[2:]), Effort(seconds)
    ours: Contender = partial(own.functional, "cpu")
    if case.suite == "cpu-cells":
        return cells.against_built_in(ours, case, "cpu", effort)
    contenders: dict[str, Contender] = {"cuprnn": ours, "torch.nn": partial(pytorch.module, "torch.nn")}
    if case.suite == "cpu-stream":
        contenders = {"cuprnn": own.stream, "torch.nn": pytorch.stepped}
        contenders["ONNX Runtime"] = partial(onnx_runtime.stepped, threads)
    elif case.mode == "infer":
        contenders["ONNX Runtime"] = partial(onnx_runtime.whole, threads)
    workload = prepared(lambda: Workload(case.shape, case.precision, "cpu", case.mode == "train"))
    return {
        name: outcome_of(contender, workload, case.mode, effort) for name, contender in contenders.items()
    }


def _cases(settings: Settings, threads: int) -> Iterator[Case]:
    parts, option = settings.chosen(PARTS), f"{threads} thread{'s' * (threads > 1)}"
    for mode, (precision, factor, shape) in itertools.product(settings.modes, settings.sizes()):
        if "shapes" in parts:
            yield Case("cpu", shape, precision, mode, factor, option)
    for precision, factor, shape in settings.sizes():
        if "stream" in parts and (shape.batch, shape.directions) == (1, 1):
            steps = min(shape.steps, _STREAM_STEPS)
            yield Case("cpu-stream", shape._replace(steps=steps), precision, "infer", factor, option)
    if threads == settings.threads[0]:
        names = settings.chosen(CATALOGUE) or (CATALOGUE if "cells" in parts else ())
        for precision, mode, name in itertools.product(settings.precisions, settings.modes, names):
            yield Case(
                "cpu-cells",
                _one_shape(settings)._replace(cell=name),
                precision,
                mode,
                option=f"{name}, {option}",
            )


def _one_shape(settings: Settings) -> Shape:
    """For own cells and first calls."""
    return next((shape for shape in settings.shapes if shape.name == "own"), _CELL_SHAPE)
