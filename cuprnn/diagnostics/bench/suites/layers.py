"""Whole layers through every back end, against cuDNN and `torch.nn`: the sixteen shapes, and the extremes."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

from cuprnn.backends.cudnn.descriptors import Algorithm
from cuprnn.diagnostics.bench import shapes
from cuprnn.diagnostics.bench.contenders import direct, own, pytorch
from cuprnn.diagnostics.bench.harness import Method, measure
from cuprnn.diagnostics.bench.report import Outcome, Outcomes, Report
from cuprnn.diagnostics.bench.suites.suite import Measured, Settings, Suite
from cuprnn.diagnostics.bench.table import Figures, Line, Row, Table, grouped, mean, ratio, rows_of, table
from cuprnn.diagnostics.bench.workload import Contender, Workload

# The likeliest winners go first, so that the rest can be cut short.
CONTENDERS: dict[str, Contender] = {
    "graph": partial(direct.called, Algorithm.STANDARD, from_graph=True),
    "static": partial(direct.called, Algorithm.PERSIST_STATIC),
    "small_h": partial(direct.called, Algorithm.PERSIST_STATIC_SMALL_H),
    "standard": partial(direct.called, Algorithm.STANDARD),
    **{backend: partial(own.functional, backend) for backend in ("auto", "fused", "cudnn", "reference")},
    **{package: partial(pytorch.module, package) for package in ("torch.nn", "cuprnn.torch")},
    "inline": pytorch.inline,
}
_DIRECT = ("standard", "static", "small_h")
CUDNN_PEERS = (*_DIRECT, "graph")
ON_CPU = ("auto", "reference", "torch.nn", "cuprnn.torch")
_COLUMNS = ("auto", "fused", "cudnn", "reference", "cuprnn.torch", "inline", "torch.nn", *CUDNN_PEERS)
_MOST_REFERENCE_STEPS = 64
_GAINS: Figures = {
    "auto / best": ("auto", *CUDNN_PEERS),
    "fused / best": ("fused", *CUDNN_PEERS),
    "cudnn / direct": ("cudnn", *_DIRECT),
    "auto / torch.nn": ("auto", "torch.nn"),
    "cuprnn.torch / auto": ("cuprnn.torch", "auto"),
    "inline / auto": ("inline", "auto"),
    "auto, in floors": lambda row: ratio(row.seconds("auto"), row.case.floor_seconds),
}
_SPEED_CAPTION = (
    "a / b is how many times as fast a is as b. direct is the fastest of cuDNN's algorithms called directly; "
    "best also admits STANDARD replayed from a CUDA graph. A floor is the least time that the GPU could take."
)


def _run(suite: str, settings: Settings) -> Measured:
    device, on_gpu = settings.device, settings.device != "cpu"
    wanted = set(settings.contenders or (CONTENDERS if on_gpu else ON_CPU)) - set(settings.without)
    contenders = {name: contender for name, contender in CONTENDERS.items() if name in wanted}
    for case in settings.cases(suite):
        shape, outcomes = case.shape, Outcomes()
        long = shape.steps * shape.layers * shape.directions > _MOST_REFERENCE_STEPS
        entries = Workload.entries(case, device, contenders)
        for name in contenders:
            if name == "reference" and on_gpu and long and not settings.contenders:
                outcomes[name] = Outcome("skipped", "it is slow on long sequences; --contender runs it")
            else:
                best = Row(case, outcomes).seconds(*outcomes) or math.inf
                outcomes |= measure({name: entries[name]}, device, Method(settings.seconds, to_beat=best))
        del entries  # before the next workload is drawn
        floor = shapes.Floor(*settings.floor).seconds(shape, case.precision, case.mode == "train")
        yield case._replace(floor_seconds=floor if on_gpu else None), outcomes


def _tables(suite: str, report: Report) -> Iterator[Table]:
    prefix, means = "Extremes, " * (suite == "extremes"), []
    for title, rows in grouped(rows_of(report, suite), lambda row: prefix + row.setting).items():
        yield table(f"{title}: milliseconds", _by_contender(rows, Row.time))
        yield table(f"{title}: peak MiB", _by_contender(rows, Row.mebibytes))
        lines = [{"shape": row.case.shape.name, **_best(row), **row.figures(_GAINS)} for row in rows]
        yield table(f"{title}: speed", lines, _SPEED_CAPTION, means=_GAINS)
        means.append({"": title} | {name: mean([line[name] for line in lines]) for name in _GAINS})
    if len(means) > 1:
        yield table("Extremes: geometric means" if prefix else "Geometric means", means)
    yield table("Growth with the steps", _growth(rows_of(report, suite)), labels=3)


def _by_contender(rows: list[Row], figure: Callable[[Row, str], str | float | None]) -> list[Line]:
    return [{"shape": row.case.shape.name} | {name: figure(row, name) for name in _COLUMNS} for row in rows]


def _best(row: Row) -> Line:
    name = min(CUDNN_PEERS, key=lambda peer: row.seconds(peer) or math.inf)
    return {"cuDNN's best, ms": f"{row.time(name)} {name}" if row.seconds(name) else None}


def _growth(rows: list[Row]) -> Iterator[Line]:
    for alike in grouped(rows, lambda row: (row.case.shape.name, row.case.precision, row.case.mode)).values():
        short, *longer = sorted(alike, key=lambda row: row.case.shape.steps)
        for long, name in itertools.product(longer, ("auto", "fused", "cudnn")):
            if time := ratio(long.seconds(name), short.seconds(name)):
                yield {
                    "shape": long.case.shape.name,
                    "setting": Row(short.case._replace(factor=1), {}).setting,
                    "contender": name,
                    "steps ×": long.case.shape.steps / short.case.shape.steps,
                    "time ×": time,
                    "memory ×": ratio(long.outcomes[name].peak_bytes, short.outcomes[name].peak_bytes),
                }


def _suite(name: str, usual: dict[str, shapes.Shape], precision: str) -> Suite:
    return Suite(
        partial(_run, name), [partial(_tables, name)], [*usual.values()], [precision], ["infer", "train"]
    )


SHAPES = _suite("shapes", shapes.shipped(), "float16")
EXTREMES = _suite("extremes", shapes.EXTREMES, "bfloat16")._replace(
    on_cpu=[shape.shrunk() for shape in shapes.EXTREMES.values()]
)
