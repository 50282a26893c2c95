"""How outcomes become figures, and figures become tables of text."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from cuprnn.diagnostics.bench.report import Case, Outcomes, Report

Line = Mapping[str, str | float | None]
"""What a table shows for a row, by its columns' headings."""
Figures = Mapping[str, tuple[str, ...] | Callable[["Row"], str | float | None]]
"""For each heading a function, or names: how many times as fast the first is as the fastest other."""
Key = TypeVar("Key", bound=Hashable)

_ABSENT, _ROUGH = "–", "†"
_UNITS = {"s": 1, "ms": 1e3, "µs": 1e6}
_MODES = {"train": "training", "infer": "inference"}


class Row(NamedTuple):
    """A case's outcomes, and the figures that follow from them. One that cannot be had is `None`."""

    case: Case
    outcomes: Outcomes

    @property
    def setting(self) -> str:
        stretch = "" if self.case.factor == 1 else f", {self.case.factor:g} times the steps"
        return f"{self.case.precision} {_MODES.get(self.case.mode, self.case.mode)}{stretch}"

    def seconds(self, *names: str) -> float | None:
        """The least time of those that ran."""
        times = (self.outcomes[name].seconds for name in names if name in self.outcomes)
        return min(filter(None, times), default=None)

    def speed_up(self, name: str, *peers: str) -> float | None:
        return ratio(self.seconds(*peers), self.seconds(name))

    def first_seconds(self, name: str) -> float | None:
        return self.outcomes[name].first_seconds if name in self.outcomes else None

    def mebibytes(self, name: str) -> float | None:
        """Its peak memory."""
        return ratio(self.outcomes[name].peak_bytes, 2**20) if name in self.outcomes else None

    def figures(self, wanted: Figures) -> Line:
        return {name: each(self) if callable(each) else self.speed_up(*each) for name, each in wanted.items()}

    def time(self, name: str, scale: float = 1e3) -> str | None:
        """In milliseconds, unless there is another scale."""
        if (outcome := self.outcomes.get(name)) is None:
            return None
        if outcome.seconds is None:
            return "failed" if outcome.status == "failed" else _ABSENT
        return _text(outcome.seconds * scale) + _ROUGH * outcome.rough


class Table(NamedTuple):
    """The first `labels` columns are text, and the rest numbers."""

    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str
    labels: int

    def markdown(self) -> str:
        rule = ["---" if column < self.labels else "---:" for column in range(len(self.header))]
        lines = [
            f"| {' | '.join(cell.replace('|', '/') for cell in row)} |"
            for row in [self.header, rule, *self.rows]
        ]
        return "\n\n".join(filter(None, [f"### {self.title}", "\n".join(lines), self.caption]))


def table(
    title: str, lines: Iterable[Line], caption: str = "", labels: int = 1, means: Iterable[str] = ()
) -> Table:
    """A column with nothing in it is left out. A last row has the geometric means of those in `means`."""
    lines = list(lines)
    columns = {name: [line[name] for line in lines] for name in (lines[0] if lines else ())}
    header = [name for name, values in columns.items() if any(value is not None for value in values)]
    if averages := {name: mean(columns[name]) for name in means if name in header}:
        lines.append({**dict.fromkeys(header, ""), header[0]: "geometric mean", **averages})
    rows = [[_text(line[name]) for name in header] for line in lines]
    if any(text.endswith(_ROUGH) for row in rows for text in row[labels:]):
        caption = f"{caption} {_ROUGH} Right, but less exact than the tolerance.".lstrip()
    return Table(title, header, rows, caption, labels)


@dataclass
class View:
    """A suite's usual tables: a row for each case, with each contender's time and the figures that follow.

    Attributes:
        title: Cases share a table if they fill in its `{setting}` and `{option}` alike.
        means: The headings whose geometric means make a last row.
        option: The heading for a case's `option`, if it has a column.
        unit: Of the times. With " a step" they are divided by T.
        settings: Whether its cases have a precision and a mode to show.
    """

    suite: str
    title: str
    figures: Figures
    caption: str = ""
    means: Sequence[str] = ()
    option: str = ""
    unit: str = "ms"
    settings: bool = True

    def __call__(self, report: Report) -> Iterator[Table]:
        for title, rows in grouped(rows_of(report, self.suite), self._title).items():
            names = dict.fromkeys(name for row in rows for name in row.outcomes)
            lines = [self._line(row, names) for row in rows]
            yield table(title, lines, self.caption, len(self._labels(rows[0])), self.means)

    def _title(self, row: Row) -> str:
        return self.title.format(setting=row.setting, option=row.case.option)

    def _labels(self, row: Row) -> dict[str, str]:
        labels = ({self.option: row.case.option} if self.option else {}) | {"shape": row.case.shape.name}
        return (
            labels | {"setting": row.setting} if self.settings and "{setting}" not in self.title else labels
        )

    def _line(self, row: Row, names: Iterable[str]) -> Line:
        unit, per_step, _ = self.unit.partition(" a step")
        scale = _UNITS[unit] / (row.case.shape.steps if per_step else 1)
        times = {f"{name}, {unit}": row.time(name, scale) for name in names}
        return {**self._labels(row), **times, **row.figures(self.figures)}


def excess(row: Row) -> str | None:
    """How many µs longer the first of two contenders takes."""
    times = [outcome.seconds for outcome in row.outcomes.values() if outcome.seconds]
    return f"{(times[0] - times[1]) * 1e6:.0f}" if len(times) == 2 else None


def rows_of(report: Report, suite: str) -> list[Row]:
    return [Row(case, outcomes) for case, outcomes in report.cases.items() if case.suite == suite]


def grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def mean(values: Sequence[str | float | None]) -> str | None:
    """The geometric mean of the numbers, which says so if it leaves cases out."""
    known = [value for value in values if isinstance(value, float) and value > 0]
    share = "" if len(known) == len(values) else f" ({len(known)} of {len(values)})"
    return _text(statistics.geometric_mean(known)) + share if known else None


def _text(value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return _ABSENT if value is None else value
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
