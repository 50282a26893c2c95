"""The suites by their flags, and a whole report as tables."""

from collections import defaultdict
from collections.abc import Iterator

from cuprnn.diagnostics.bench.report import Report
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.diagnostics.bench.suites import (
    calls,
    cells,
    changing,
    cpu,
    frameworks,
    jobs,
    layers,
    options,
    stream,
)
from cuprnn.diagnostics.bench.suites.suite import Suite
from cuprnn.diagnostics.bench.table import Row, Table, table

SUITES = {
    "shapes": layers.SHAPES,
    "jobs": jobs.SUITE,  # before the others, which would compile its kernels for it
    "extremes": layers.EXTREMES,
    "options": options.SUITE,
    "stream": stream.SUITE,
    "calls": calls.SUITE,
    "changing": changing.SUITE,
    "cells": cells.SUITE,
    "frameworks": frameworks.SUITE,
    "cpu": cpu.SUITE,
}


def tables(report: Report) -> list[Table]:
    """Those that have any figure, and what was not timed."""
    found = [each for suite in SUITES.values() for view in suite.views for each in view(report)]
    return [each for each in found if len(each.header) > each.labels] + list(_not_timed(report))


def listing(suite: Suite) -> Iterator[Table]:
    """What a suite can be told to run."""
    if shapes := suite.shapes:
        fields = "name", "source", *Shape._fields[1:-1]
        yield table(
            "Shapes", [{name: str(getattr(each, name)) for name in fields} for each in shapes], labels=3
        )
    if names := suite.rows:
        yield table("Names for --only", [{"name": name} for name in names])


def _not_timed(report: Report) -> Iterator[Table]:
    places: dict[tuple[str, str, str], dict[str, None]] = defaultdict(dict)
    for case, outcomes in report.cases.items():
        for name, outcome in outcomes.items():
            if outcome.status != "ok":
                detail = f" ({Row(case, outcomes).setting})" if outcome.status == "failed" else ""
                place = f"{case.shape.name} {case.option}".strip() + detail
                places[outcome.status, name, outcome.note][place] = None
    if places:
        rows = [[*key, ", ".join(where)] for key, where in sorted(places.items())]
        yield Table("Not timed", ["status", "contender", "why", "where"], rows, "", labels=4)
