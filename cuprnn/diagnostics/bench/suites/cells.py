"""Own cells: the catalogue against built-in cells and `lax.scan`, bandwidth, ensembles and first calls."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from cuprnn import _arrays
from cuprnn._cache import cached
from cuprnn._compiler import graph
from cuprnn._compiler.loop import loop_of
from cuprnn._compiler.options import Switches
from cuprnn._steps import step_of
from cuprnn.cells import CATALOGUE
from cuprnn.diagnostics.bench import processes
from cuprnn.diagnostics.bench.contenders import jitted, own
from cuprnn.diagnostics.bench.harness import Entry, Runner
from cuprnn.diagnostics.bench.recurrences import MODELS
from cuprnn.diagnostics.bench.report import Case, Outcomes, Report
from cuprnn.diagnostics.bench.shapes import CELL_SHAPES, Shape
from cuprnn.diagnostics.bench.suites import recurrences
from cuprnn.diagnostics.bench.suites.suite import Measured, Settings, Suite
from cuprnn.diagnostics.bench.table import Figures, Row, Table, View, grouped, mean, ratio, rows_of, table
from cuprnn.diagnostics.bench.workload import CHECKED_STEPS, Contender, Workload
from cuprnn.spec import GATE_LETTERS

_PARTS = ("built-in", "scan", "bandwidth", "ensemble", "first-call", "recurrences", "checkpoint")
MATRIX_CELLS = [name for name in CATALOGUE if name not in MODELS]
"""The catalogue's that resemble a built-in cell. The others are among the research recurrences."""
_CELLS = [*MATRIX_CELLS, *MODELS]
MEMBERS = 64
ENSEMBLE_SHAPE = Shape("100x32x128", input=128, hidden=128, batch=32, steps=100)
_PEERS = ("rnn_tanh", "gru", "lstm")
_USUAL_CELL = "LiGRU"
_BANDWIDTH_SHAPE = Shape("128x1024x1024", input=64, hidden=1024, batch=1024, steps=128)
BUILT_IN_CAPTION = "The built-in cell has as many gates, or the next larger number."
_SCAN_CAPTION = (
    f"{BUILT_IN_CAPTION} lax.scan runs the cell's own equations under jax.jit, unrolled by "
    f"{jitted.UNROLL}, with the input GEMMs outside."
)
_BANDWIDTH_CAPTION = (
    "A whole inference call with a narrow x: it writes the input GEMM's result, reads it, and writes y."
)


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


@cached()
def structure_of(shape: Shape) -> Structure | None:
    """`None` for a cell that refuses these sizes, or that only a saved report knows."""
    try:
        loop = loop_of(step_of(shape.spec(), 0), Switches())
    except Exception:
        return None
    # GEMMs that do not wait for each other count as one.
    depth: dict[graph.Node, int] = {}
    for node in graph.walk(loop.new_states):
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.op == "matmul")
    gates = sum(matrix.shape[0] * matrix.shape[1] for matrix in loop.matrices) / shape.hidden**2
    feeds = sum(feed.width for feed in loop.feeds.values() if feed.op == "matmul") / shape.hidden
    return Structure(max(depth.values()), gates, feeds, any(node.op in graph.REDUCTIONS for node in depth))


# Only the slow reference can check own cells and ensembles.
entries_of = partial(Workload.entries, checked=CHECKED_STEPS)


def with_cell(case: Case, cell: str) -> Case:
    return case._replace(shape=case.shape._replace(cell=cell), option=cell)


def peer_of(case: Case) -> list[str]:
    """The built-in cell that it is timed against, if there is one."""
    return [structure.built_in] if (structure := structure_of(case.shape)) else []


def _run(settings: Settings) -> Measured:
    """`only` may name parts and cells. Where it names none of one sort, all of that sort run."""
    parts, chosen = settings.chosen(_PARTS) or _PARTS, settings.chosen(_CELLS) or _CELLS
    names = [name for name in chosen if name not in MODELS]
    if "first-call" in parts and names:
        case = Case("first-call", settings.shapes[0], settings.precisions[0], "train")
        case = with_cell(case, _USUAL_CELL if _USUAL_CELL in names else names[0])
        yield case, processes.first_calls(case, settings.device)
    for case in settings.cases("cells") if names and {"built-in", "scan"} & set(parts) else ():
        yield from _catalogue(settings, [with_cell(case, name) for name in names], parts)
    for precision in settings.precisions:
        for name in names if "bandwidth" in parts else ():
            case = with_cell(Case("bandwidth", settings.fitted(_BANDWIDTH_SHAPE), precision, "infer"), name)
            if (structure := structure_of(case.shape)) and not structure.gemms:
                yield _bandwidth(settings, case, structure.feeds)
        for mode in settings.modes if "ensemble" in parts else ():
            yield _ensemble(settings, precision, mode)
    if "recurrences" in parts:
        yield from recurrences.recurrences(
            settings, [name for name in chosen if name in MODELS], "first-call" in parts
        )
    if "checkpoint" in parts:
        yield from recurrences.checkpoint(settings)


def _catalogue(settings: Settings, cases: list[Case], parts: Sequence[str]) -> Measured:
    contenders = {"cuprnn": own.kernels} | ({"lax.scan": jitted.scanned} if "scan" in parts else {})
    peers = {case: peer_of(case) if "built-in" in parts else [] for case in cases}
    # Compiling takes far longer than timing, and both compilers release the GIL.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled, names = partial(_compiled, settings.device), set().union(*peers.values())
        built_in = {
            name: pool.submit(compiled, with_cell(cases[0], name), {name: own.kernels}) for name in names
        }
        ours = {case: pool.submit(compiled, case, contenders) for case in cases}
    for case in cases:
        peer = {name: built_in[name].result()[name] for name in peers[case]}
        yield case, settings.measure(ours[case].result() | peer)


def _compiled(device: str, case: Case, contenders: dict[str, Contender]) -> dict[str, Entry]:
    """Entries that have run once. What fails here is reported when it fails again."""
    with _arrays.on_device(device):
        entries = entries_of(case, device, contenders)
        for name, entry in entries.items():
            with contextlib.suppress(Exception):
                runner = entry()
                runner.run()
                entries[name] = partial(Runner, *runner)
    return entries


def _bandwidth(settings: Settings, case: Case, feeds: float) -> tuple[Case, Outcomes]:
    """For a cell with no recurrent GEMM. The feeds are written once and read once, and y is written."""
    shape, itemsize = case.shape, 2 if case.precision.endswith("16") else 4
    moved = round((2 * feeds + 1) * shape.steps * shape.batch * shape.hidden * itemsize)

    def copy(workload: Workload) -> Runner:
        source, target = workload.xp.ones((2, moved // 2), "uint8")
        return Runner(partial(workload.xp.copyto, target, source))

    entries = entries_of(case, settings.device, {"cuprnn": own.kernels, "copy": copy})
    return case._replace(moved_bytes=moved), settings.measure(entries)


def _ensemble(settings: Settings, precision: str, mode: str) -> tuple[Case, Outcomes]:
    shape, device = settings.fitted(ENSEMBLE_SHAPE), settings.device
    case = Case("comparisons", shape, precision, mode, option=f"{MEMBERS} LSTMs")
    as_batch = case._replace(shape=shape._replace(batch=MEMBERS * shape.batch))
    entries = entries_of(case, device, {"ensemble": own.kernels}, ensemble=MEMBERS)
    return case, settings.measure(entries | entries_of(as_batch, device, {"one batch": own.kernels}))


def _by_kind(report: Report) -> Iterator[Table]:
    for setting, rows in grouped(rows_of(report, "cells"), lambda row: row.setting).items():
        lines = [
            {"cells with": kind} | {name: mean([row.figures(GAINS)[name] for row in alike]) for name in GAINS}
            for kind, alike in grouped(rows, _kind).items()
        ]
        yield table(f"Own cells, {setting}: geometric means", lines)


def _kind(row: Row) -> str:
    return structure.kind if (structure := structure_of(row.case.shape)) else "unknown"


def _rate(name: str, row: Row) -> float | None:
    return ratio(ratio(row.case.moved_bytes, 1e9), row.seconds(name))


GAINS: Figures = {
    "cost ×": lambda row: ratio(row.seconds("cuprnn"), row.seconds(*GATE_LETTERS)),
    "speed-up ×": ("cuprnn", "lax.scan"),
}
_RATES: Figures = {
    "GB/s": partial(_rate, "cuprnn"),
    "a copy's GB/s": partial(_rate, "copy"),
    "share": ("cuprnn", "copy"),
}
_VIEWS: list[Callable[[Report], Iterator[Table]]] = [
    View("cells", "Own cells, {setting}", GAINS, _SCAN_CAPTION, option="cell"),
    _by_kind,
    View("bandwidth", "Cells with no recurrent matrix", _RATES, _BANDWIDTH_CAPTION, option="cell"),
    View("first-call", "First calls", {}, option="what", unit="s"),
    *recurrences.VIEWS,
]
SUITE = Suite(_run, _VIEWS, [*CELL_SHAPES.values()], ["bfloat16", "tf32"], rows=[*_PARTS, *_CELLS])
