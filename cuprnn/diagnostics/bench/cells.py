"""Own cells: the catalogue against built-in cells and `lax.scan`, bandwidth, ensembles and first calls."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import cuprnn
from cuprnn import _arrays
from cuprnn._compiler import graph
from cuprnn._compiler.loop import loop_of
from cuprnn._compiler.options import Switches
from cuprnn._steps import step_of
from cuprnn.cells import CATALOGUE
from cuprnn.diagnostics.bench import jitted, own, processes
from cuprnn.diagnostics.bench.measure import Contender, Effort, Outcome, Runner, failed
from cuprnn.diagnostics.bench.prefix import PrefixWorkload
from cuprnn.diagnostics.bench.report import Case
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.diagnostics.bench.suites import Measured, Settings, outcome_of, prepared
from cuprnn.diagnostics.bench.workload import Workload, cell_named
from cuprnn.spec import GATE_LETTERS

PARTS = ("built-in", "scan", "bandwidth", "ensemble", "first-call")
MEMBERS = 64
ENSEMBLE_SHAPE = Shape("100x32x128", input=128, hidden=128, batch=32, steps=100)
_PEERS = ("rnn_tanh", "gru", "lstm")
_USUAL_CELL = "LiGRU"
_BANDWIDTH_SHAPE = Shape("128x1024x1024", input=64, hidden=1024, batch=1024, steps=128)


class Structure(NamedTuple):
    """What a cell asks of the time loop. Gates and feeds are in blocks of H."""

    gemms: int
    gates: float  # the size of its recurrent matrices
    feeds: float  # the width of its input GEMMs
    reduces: bool

    @property
    def kind(self) -> str:
        gemms = {0: "no GEMM", 1: "one GEMM"}.get(self.gemms, f"{self.gemms} GEMMs")
        return gemms + ", a row reduction" * self.reduces

    @property
    def built_in(self) -> str:
        """The one with as many gates, or the next larger."""
        gates = max(self.gates, self.feeds)
        return next((name for name in _PEERS if len(GATE_LETTERS[name]) >= gates), _PEERS[-1])


@functools.cache
def structure_of(shape: Shape) -> Structure:
    loop = loop_of(step_of(cuprnn.Spec(cell_named(shape.cell), shape.input, shape.hidden), 0), Switches())
    # GEMMs that do not wait for each other count as one.
    depth: dict[graph.Node, int] = {}
    for node in graph.walk(loop.new_states):
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.op == "matmul")
    gates = sum(matrix.shape[0] * matrix.shape[1] for matrix in loop.matrices) / shape.hidden**2
    feeds = sum(feed.width for feed in loop.feeds.values() if feed.op == "matmul") / shape.hidden
    return Structure(max(depth.values()), gates, feeds, any(node.op in graph.REDUCTIONS for node in depth))


def suite(settings: Settings) -> Measured:
    """`only` may name parts and cells. Where it names none of one sort, all of that sort run."""
    parts, names = settings.chosen(PARTS) or PARTS, settings.chosen(CATALOGUE) or list(CATALOGUE)
    if "first-call" in parts:
        name = _USUAL_CELL if _USUAL_CELL in names else names[0]
        shape, precision = settings.shapes[0]._replace(cell=name), settings.precisions[0]
        case = Case("first-call", shape, precision, "train", option=name)
        yield case, processes.first_calls(shape, precision, settings.device, "train")
    if {"built-in", "scan"} & set(parts):
        yield from _catalogue(settings, names, parts)
    for precision in settings.precisions:
        for name in names if "bandwidth" in parts else ():
            yield from _bandwidth(settings, settings.fitted(_BANDWIDTH_SHAPE)._replace(cell=name), precision)
        for mode in settings.modes if "ensemble" in parts else ():
            yield _ensemble(settings, precision, mode)


def against_built_in(ours: Contender, case: Case, device: str, effort: Effort) -> dict[str, Outcome]:
    """The cell's outcome, and that of its built-in peer under its own name."""
    try:
        peer = structure_of(case.shape).built_in
    except Exception as failure:
        return {"cuprnn": failed(failure)}
    shapes = {"cuprnn": case.shape, peer: case.shape._replace(cell=peer)}
    return {
        name: outcome_of(ours, _workload(case._replace(shape=shape), device), case.mode, effort)
        for name, shape in shapes.items()
    }


def _catalogue(settings: Settings, names: Sequence[str], parts: Sequence[str]) -> Measured:
    device, effort, ours = settings.device, Effort(settings.seconds), _ours(settings)
    for (precision, factor, shape), mode in itertools.product(settings.sizes(), settings.modes):
        cases = [Case("cells", shape._replace(cell=name), precision, mode, factor, name) for name in names]
        # Compiling takes far longer than timing, and both compilers release the GIL.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for peer in _PEERS if "built-in" in parts and len(names) > 1 else ():
                pool.submit(
                    _compiled, ours, device, False, cases[0]._replace(shape=shape._replace(cell=peer))
                )
            compiled = list(pool.map(partial(_compiled, ours, device, "scan" in parts), cases))
        for case, (workload, scan) in zip(cases, compiled, strict=True):
            if "built-in" in parts:
                outcomes = against_built_in(ours, case, device, effort)
            else:
                outcomes = {"cuprnn": outcome_of(ours, workload, mode, effort)}
            yield case, outcomes | ({"lax.scan": outcome_of(scan, workload, mode, effort)} if scan else {})


def _compiled(
    ours: Contender, device: str, with_scan: bool, case: Case
) -> tuple[Workload | Outcome, Contender | None]:
    """The case's workload, and a scan for it. What fails here is reported when it fails again."""
    scan: Contender = jitted.scanned
    with _arrays.on_device(device):
        workload = _workload(case, device)
        if isinstance(workload, Workload):
            with contextlib.suppress(Exception), ours(workload, case.mode) as runner:
                runner.run()
            if with_scan:
                with contextlib.suppress(Exception), scan(workload, case.mode) as ready:
                    scan = lambda *_: contextlib.nullcontext(ready)  # noqa: E731
    return workload, scan if with_scan else None


def _bandwidth(settings: Settings, shape: Shape, precision: str) -> Measured:
    """For a cell with no recurrent GEMM. The feeds are written once and read once, and y is written."""
    case, effort = Case("bandwidth", shape, precision, "infer", option=shape.cell), Effort(settings.seconds)
    try:
        if (structure := structure_of(shape)).gemms:
            return
    except Exception as failure:
        yield case, {"cuprnn": failed(failure)}
        return
    workload, itemsize = _workload(case, settings.device), 2 if precision.endswith("16") else 4
    moved = round((2 * structure.feeds + 1) * shape.steps * shape.batch * shape.hidden * itemsize)
    contenders: dict[str, Contender] = {"cuprnn": _ours(settings), "copy": partial(_copy, moved // 2)}
    outcomes = {
        name: outcome_of(contender, workload, "infer", effort) for name, contender in contenders.items()
    }
    yield case._replace(moved_bytes=moved), outcomes


@contextlib.contextmanager
def _copy(nbytes: int, workload: Workload, mode: str) -> Iterator[Runner]:
    source, target = workload.xp.ones((2, nbytes), "uint8")
    yield Runner(partial(workload.xp.copyto, target, source), lambda _: {})


def _ensemble(settings: Settings, precision: str, mode: str) -> tuple[Case, dict[str, Outcome]]:
    shape, effort = settings.fitted(ENSEMBLE_SHAPE), Effort(settings.seconds)
    case = Case("comparisons", shape, precision, mode, option=f"{MEMBERS} LSTMs")
    as_batch = case._replace(shape=shape._replace(batch=MEMBERS * shape.batch))
    return case, {
        "ensemble": outcome_of(
            _ours(settings), _workload(case, settings.device, ensemble=MEMBERS), mode, effort
        ),
        "one batch": outcome_of(_ours(settings), _workload(as_batch, settings.device), mode, effort),
    }


def _ours(settings: Settings) -> Contender:
    return partial(own.functional, "auto" if settings.device == "cpu" else "fused")


def _workload(case: Case, device: str, **variant: int) -> Workload | Outcome:
    return prepared(
        lambda: PrefixWorkload(case.shape, case.precision, device, case.mode == "train", **variant)
    )
