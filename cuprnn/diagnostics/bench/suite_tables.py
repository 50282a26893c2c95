"""The tables of the suites of jobs, changing calls, cells, frameworks and the CPU."""

from collections.abc import Callable, Iterable, Iterator

from cuprnn.diagnostics.bench import cells, changing, cpu, jitted, jobs
from cuprnn.diagnostics.bench.report import Case
from cuprnn.diagnostics.bench.table import (
    ABSENT,
    Cases,
    Outcomes,
    Table,
    fastest,
    grouped,
    mean_text,
    milliseconds,
    number_text,
    ratio,
    setting_of,
    speed_up,
    time_text,
)
from cuprnn.spec import GATE_LETTERS


def _jobs(cases: Cases) -> Iterator[Table]:
    def first_pass(outcomes: Outcomes, name: str) -> str:
        return number_text(outcomes[name].first_seconds if name in outcomes else None)

    gains = [[speed_up(each, name, ["torch.nn"]) for name in ("cuprnn", "idle")] for each in cases.values()]
    rows = [
        [
            case.shape.name,
            *_times(outcomes, jobs.PACKAGES),
            *map(number_text, gain),
            *(first_pass(outcomes, name) for name in ("torch.nn", "cuprnn")),
        ]
        for (case, outcomes), gain in zip(cases.items(), gains, strict=True)
    ]
    rows.append(["geometric mean", "", "", "", *map(mean_text, zip(*gains, strict=True)), "", ""])
    header = ["job", *(f"{name}, ms" for name in jobs.PACKAGES), "speed-up ×", "idle's ×"]
    header += ["first pass, torch.nn, s", "first pass, cuprnn, s"]
    caption = (
        f"Times are for a step of the job: the median of {jobs.LATER_PASSES} passes over new batches. "
        "idle has a layer that computes nothing, and so bounds the speed-up. "
        "The first job starts with an empty cache."
    )
    yield Table("Whole jobs", header, rows, caption)


def _changing(cases: Cases) -> Iterator[Table]:
    rows = [
        [
            *(case.shape.name, case.precision, case.option, *_times(outcomes, ("new", "repeated"))),
            *_excess(outcomes, "new", "repeated"),
        ]
        for case, outcomes in cases.items()
    ]
    header = ["shape", "precision", "what is new", "new, ms", "repeated, ms", "cost ×", "more, µs"]
    caption = (
        f"The mean training call when it is first made, and when it is made {changing.REPEATS} more times."
    )
    yield Table("Changing calls", header, rows, caption, labels=3)


def _planning(cases: Cases) -> Iterator[Table]:
    rows = [
        [case.shape.name, case.precision, *_times(outcomes, ("cold", "new batch"))]
        for case, outcomes in cases.items()
    ]
    caption = "Forward and backward, with the choice of a wavefront, for an H100. It runs on the host alone."
    yield Table("Planning", ["shape", "precision", "cold, ms", "a further B, ms"], rows, caption, labels=2)


def _cells(cases: Cases) -> Iterator[Table]:
    for title, group in grouped(cases, setting_of).items():
        gains = {case: speed_up(outcomes, "cuprnn", ["lax.scan"]) for case, outcomes in group.items()}
        rows = [
            [
                *(case.shape.cell, case.shape.name, *_with_built_in(outcomes)),
                *(milliseconds(outcomes.get("lax.scan")), number_text(gains[case])),
            ]
            for case, outcomes in sorted(group.items(), key=lambda item: item[0].shape.cell)
        ]
        header = ["cell", "T × B × H", *_BUILT_IN_HEADER, "lax.scan, ms", "speed-up ×"]
        caption = (
            f"{_BUILT_IN_CAPTION} lax.scan runs the cell's own equations under jax.jit, unrolled by "
            f"{jitted.UNROLL}, with the input GEMMs outside."
        )
        yield Table(f"Own cells, {title}", header, rows, caption, labels=3)
        rows = [
            [
                kind,
                mean_text([_cost(each) for each in alike.values()]),
                mean_text([gains[case] for case in alike]),
            ]
            for kind, alike in grouped(group, _kind).items()
        ]
        yield Table(f"Own cells, {title}: geometric means", ["cells with", "cost ×", "speed-up ×"], rows)


def _kind(case: Case) -> str:
    try:
        return cells.structure_of(case.shape).kind
    except Exception:  # a saved report may name a cell that this version does not have
        return "unknown"


_BUILT_IN_HEADER = ["built-in", "its ms", "own cell, ms", "cost ×"]
_BUILT_IN_CAPTION = "The built-in cell has as many gates, or the next larger number."


def _with_built_in(outcomes: Outcomes) -> list[str]:
    name = next((name for name in outcomes if name in GATE_LETTERS), ABSENT)
    return [name, *_times(outcomes, (name, "cuprnn")), number_text(_cost(outcomes))]


def _cost(outcomes: Outcomes) -> float | None:
    return ratio(fastest(outcomes, ["cuprnn"]), fastest(outcomes, GATE_LETTERS))


def _bandwidth(cases: Cases) -> Iterator[Table]:
    rows = [
        [
            *(case.shape.cell, case.shape.name, case.precision, milliseconds(outcomes.get("cuprnn"))),
            *(
                number_text(ratio((case.moved_bytes or 0) / 1e9, fastest(outcomes, [n])))
                for n in ("cuprnn", "copy")
            ),
            number_text(speed_up(outcomes, "cuprnn", ["copy"])),
        ]
        for case, outcomes in cases.items()
    ]
    header = ["cell", "T × B × H", "precision", "ms", "GB/s", "a copy's GB/s", "share"]
    caption = (
        "A whole inference call with a narrow x: it writes the input GEMM's result, reads it, and writes y."
    )
    yield Table("Cells with no recurrent matrix", header, rows, caption, labels=3)


def _comparisons(cases: Cases) -> Iterator[Table]:
    rows = [
        [
            *(case.option, case.shape.name, setting_of(case), " against ".join(outcomes)),
            *(*_times(outcomes, outcomes), *_excess(outcomes, *outcomes)),
        ]
        for case, outcomes in cases.items()
        if len(outcomes) == 2
    ]
    header = ["what", "T × B × H", "setting", "contenders", "first, ms", "second, ms", "cost ×", "more, µs"]
    yield Table("Ensembles and frameworks", header, rows, labels=4)


def _first_calls(cases: Cases) -> Iterator[Table]:
    rows = [
        [
            case.option,
            case.shape.name,
            setting_of(case),
            *_times(outcomes, ("empty cache", "later process"), 1),
        ]
        for case, outcomes in cases.items()
    ]
    header = ["what", "shape", "setting", "with an empty cache, s", "in a later process, s"]
    yield Table("First calls", header, rows, labels=3)


def _cpu(cases: Cases) -> Iterator[Table]:
    for title, group in grouped(cases, lambda case: f"{setting_of(case)}, {case.option}").items():
        yield _against_cpu_peers(f"CPU, {title}: milliseconds", group, lambda case: 1e3)


def _cpu_stream(cases: Cases) -> Iterator[Table]:
    for title, group in grouped(cases, lambda case: f"{case.precision}, {case.option}").items():
        yield _against_cpu_peers(
            f"CPU, {title}: microseconds a Stream step", group, lambda c: 1e6 / c.shape.steps
        )


def _against_cpu_peers(title: str, cases: Cases, scale: Callable[[Case], float]) -> Table:
    names = [name for name in ("cuprnn", *cpu.PEERS) if any(name in outcomes for outcomes in cases.values())]
    gains = [speed_up(outcomes, "cuprnn", cpu.PEERS) for outcomes in cases.values()]
    rows = [
        [case.shape.name, *_times(outcomes, names, scale(case)), number_text(gain)]
        for (case, outcomes), gain in zip(cases.items(), gains, strict=True)
    ]
    rows.append(["geometric mean", *[""] * len(names), mean_text(gains)])
    return Table(title, ["shape", *names, "speed-up over the fastest ×"], rows)


def _cpu_cells(cases: Cases) -> Iterator[Table]:
    for title, group in grouped(cases, lambda case: f"{setting_of(case)}, {case.shape.name}").items():
        rows = [[case.option, *_with_built_in(outcomes)] for case, outcomes in group.items()]
        yield Table(
            f"CPU, own cells, {title}", ["cell", *_BUILT_IN_HEADER], rows, _BUILT_IN_CAPTION, labels=2
        )


def _times(outcomes: Outcomes, names: Iterable[str], scale: float = 1e3) -> list[str]:
    return [time_text(outcomes.get(name), scale) for name in names]


def _excess(outcomes: Outcomes, name: str, other: str) -> list[str]:
    """How many times as long the one takes, and how many µs longer."""
    first, second = fastest(outcomes, [name]), fastest(outcomes, [other])
    return (
        [number_text(first / second), f"{(first - second) * 1e6:.0f}"] if first and second else [ABSENT] * 2
    )


TABLES: dict[str, Callable[[Cases], Iterator[Table]]] = {
    "jobs": _jobs,
    "changing": _changing,
    "planning": _planning,
    "cells": _cells,
    "bandwidth": _bandwidth,
    "comparisons": _comparisons,
    "cpu": _cpu,
    "cpu-stream": _cpu_stream,
    "cpu-cells": _cpu_cells,
    "first-call": _first_calls,
}
