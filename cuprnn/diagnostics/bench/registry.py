"""The suites by their flags, and what each does unless it is told otherwise."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from cuprnn.cells import CATALOGUE
from cuprnn.diagnostics.bench import cells, changing, cpu, frameworks, jobs, suites
from cuprnn.diagnostics.bench.job_loops import JOBS
from cuprnn.diagnostics.bench.measure import Effort
from cuprnn.diagnostics.bench.shapes import CELL_SHAPES, CPU_SHAPES, EXTREMES, Shape, shipped


class Suite(NamedTuple):
    """The usual settings are those on a GPU.

    Attributes:
        shapes: The usual ones. If there are none, the suite has sizes of its own.
        rows: The names that `--only` takes.
        on_cpu: Its shapes on the CPU, where a GPU's would take too long.
    """

    run: Callable[[suites.Settings], suites.Measured]
    shapes: Sequence[Shape] = ()
    precisions: Sequence[str] = ("bfloat16",)
    modes: Sequence[str] = ("train",)
    seconds: float = Effort().seconds
    rows: Sequence[str] = ()
    on_cpu: Sequence[Shape] = (Shape("small"),)


def _shipped(*names: str) -> list[Shape]:
    return [shipped()[name] for name in names or shipped()]


_BOTH = ("infer", "train")
_EXTREMES, _CPU_SHAPES = list(EXTREMES.values()), list(CPU_SHAPES.values())

SUITES = {
    "shapes": Suite(suites.shapes, _shipped(), ["float16"], _BOTH),
    # Jobs come before the others, which would compile their kernels for them.
    "jobs": Suite(jobs.suite, seconds=math.inf, rows=list(JOBS)),
    "extremes": Suite(
        partial(suites.shapes, suite="extremes"),
        _EXTREMES,
        modes=_BOTH,
        on_cpu=[s.shrunk() for s in _EXTREMES],
    ),
    "options": Suite(suites.options, _shipped(*suites.OPTION_SHAPES)),
    "stream": Suite(
        suites.stream, [suites.STREAM_SHAPE], ["float16", "float32"], on_cpu=[suites.STREAM_SHAPE]
    ),
    "changing": Suite(changing.suite, _shipped(*changing.SHAPES), rows=changing.PARTS),
    "cells": Suite(
        cells.suite, list(CELL_SHAPES.values()), ["bfloat16", "tf32"], rows=[*cells.PARTS, *CATALOGUE]
    ),
    "frameworks": Suite(
        frameworks.suite, precisions=["tf32"], seconds=0.2, rows=list(frameworks.COMPARISONS)
    ),
    "cpu": Suite(
        cpu.suite, _CPU_SHAPES, modes=_BOTH, seconds=0.2, rows=[*cpu.PARTS, *CATALOGUE], on_cpu=_CPU_SHAPES
    ),
}
