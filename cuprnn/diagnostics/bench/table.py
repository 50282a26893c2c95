"""`Table`, and how outcomes become its figures."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from cuprnn.diagnostics.bench.measure import Outcome
from cuprnn.diagnostics.bench.report import Case, Report

Outcomes = dict[str, Outcome]
Cases = dict[Case, Outcomes]
Key = TypeVar("Key", bound=Hashable)

ABSENT = "–"
_MODES = {"train": "training", "infer": "inference"}


class Table(NamedTuple):
    """The first `labels` columns are text, and the rest numbers."""

    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str = ""
    labels: int = 1

    def markdown(self) -> str:
        rule = ["---" if column < self.labels else "---:" for column in range(len(self.header))]
        lines = [
            f"| {' | '.join(cell.replace('|', '/') for cell in row)} |"
            for row in [self.header, rule, *self.rows]
        ]
        return "\n\n".join(filter(None, [f"### {self.title}", "\n".join(lines), self.caption]))


def fastest(outcomes: Outcomes, names: Iterable[str]) -> float | None:
    """The least time of those among `names` that ran."""
    return min(filter(None, (outcomes[name].seconds for name in names if name in outcomes)), default=None)


def speed_up(outcomes: Outcomes, name: str, over: Iterable[str]) -> float | None:
    return ratio(fastest(outcomes, over), fastest(outcomes, [name]))


def by_setting(report: Report, suite: str) -> dict[str, Cases]:
    """The suite's cases, under the name of their mode, precision and factor."""
    return grouped({case: each for case, each in report.cases.items() if case.suite == suite}, setting_of)


def setting_of(case: Case) -> str:
    stretch = "" if case.factor == 1 else f", {case.factor:g} times the steps"
    return f"{case.precision} {_MODES.get(case.mode, case.mode)}{stretch}"


def grouped(cases: Cases, key: Callable[[Case], Key]) -> dict[Key, Cases]:
    groups: dict[Key, Cases] = defaultdict(dict)
    for case, outcomes in cases.items():
        groups[key(case)][case] = outcomes
    return groups


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def mean_text(values: Sequence[float | None]) -> str:
    """The geometric mean, which says so if it leaves cases out."""
    known = [value for value in values if value]
    if not known:
        return ABSENT
    share = "" if len(known) == len(values) else f" ({len(known)} of {len(values)})"
    return number_text(statistics.geometric_mean(known)) + share


def number_text(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def time_text(outcome: Outcome | None, scale: float) -> str:
    if outcome is None or outcome.seconds is None:
        return "failed" if outcome and outcome.status == "failed" else ABSENT
    return number_text(outcome.seconds * scale) + "†" * outcome.rough


def milliseconds(outcome: Outcome | None) -> str:
    return time_text(outcome, 1e3)
