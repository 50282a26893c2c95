"""A report as tables of text."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from cuprnn.diagnostics.bench.measure import Outcome
from cuprnn.diagnostics.bench.report import Case, Report
from cuprnn.diagnostics.bench.suites import CUDNN_PEERS, DIRECT, LOOP_STEPS, NORM_CHECK_STEPS

Outcomes = dict[str, Outcome]
Cases = dict[Case, Outcomes]
Key = TypeVar("Key", bound=Hashable)

_COLUMNS = ("auto", "fused", "cudnn", "reference", "cuprnn.torch", "inline", "torch.nn", *CUDNN_PEERS)
_MODES = {"train": "training", "infer": "inference"}
_ABSENT = "–"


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
    return _ratio(fastest(outcomes, over), fastest(outcomes, [name]))


_COMPARISONS: dict[str, Callable[[Case, Outcomes], float | None]] = {
    "auto / best": lambda _, outcomes: speed_up(outcomes, "auto", CUDNN_PEERS),
    "fused / best": lambda _, outcomes: speed_up(outcomes, "fused", CUDNN_PEERS),
    "cudnn / direct": lambda _, outcomes: speed_up(outcomes, "cudnn", DIRECT),
    "auto / torch.nn": lambda _, outcomes: speed_up(outcomes, "auto", ["torch.nn"]),
    "cuprnn.torch / auto": lambda _, outcomes: speed_up(outcomes, "cuprnn.torch", ["auto"]),
    "inline / auto": lambda _, outcomes: speed_up(outcomes, "inline", ["auto"]),
    "auto, in floors": lambda case, outcomes: _ratio(fastest(outcomes, ["auto"]), case.floor_seconds),
}
_COMPARISONS_CAPTION = (
    "a / b is how many times as fast a is as b. direct is the fastest of cuDNN's algorithms called directly; "
    "best also admits STANDARD replayed from a CUDA graph. A floor is the least time that the GPU could take."
)


def tables(report: Report) -> Iterator[Table]:
    groups = by_setting(report, "shapes")
    for title, cases in groups.items():
        yield _by_contender(f"{title}: milliseconds", cases, _milliseconds)
        yield _by_contender(f"{title}: peak MiB", cases, _mebibytes)
        if comparisons := _comparisons(cases):
            yield _speed(title, cases, comparisons)
    if len(groups) > 1:
        yield _summary(groups)
    yield from _growth(report)
    for title, cases in by_setting(report, "options").items():
        yield _options(title, cases)
    if stream := {case: outcomes for case, outcomes in report.cases.items() if case.suite == "stream"}:
        yield _stream(stream)
    yield from _notes(report)


def by_setting(report: Report, suite: str) -> dict[str, Cases]:
    """The suite's cases, under the name of their mode, precision and factor."""
    return _grouped({case: each for case, each in report.cases.items() if case.suite == suite}, _setting)


def _setting(case: Case) -> str:
    stretch = "" if case.factor == 1 else f", {case.factor:g} times the steps"
    return f"{case.precision} {_MODES.get(case.mode, case.mode)}{stretch}"


def _by_contender(title: str, cases: Cases, cell: Callable[[Outcome | None], str]) -> Table:
    names = [name for name in _COLUMNS if any(name in outcomes for outcomes in cases.values())]
    rows = [[case.shape.name, *(cell(each.get(name)) for name in names)] for case, each in cases.items()]
    rough = any(text.endswith("†") for row in rows for text in row)
    return Table(
        title, ["shape", *names], rows, "† Right, but less exact than the tolerance." if rough else ""
    )


def _comparisons(cases: Cases) -> dict[str, list[float | None]]:
    """Each comparison that could be made, with its value for every case."""
    columns = {name: [compare(*item) for item in cases.items()] for name, compare in _COMPARISONS.items()}
    return {name: values for name, values in columns.items() if any(values)}


def _speed(title: str, cases: Cases, comparisons: dict[str, list[float | None]]) -> Table:
    def best(outcomes: Outcomes) -> str:
        seconds = fastest(outcomes, CUDNN_PEERS)
        names = [name for name in CUDNN_PEERS if seconds and fastest(outcomes, [name]) == seconds]
        return f"{_milliseconds(outcomes[names[0]])} {names[0]}" if names else _ABSENT

    rows = [
        [case.shape.name, best(outcomes), *(_number(values[row]) for values in comparisons.values())]
        for row, (case, outcomes) in enumerate(cases.items())
    ]
    rows.append(["geometric mean", "", *map(_mean, comparisons.values())])
    return Table(f"{title}: speed", ["shape", "cuDNN's best, ms", *comparisons], rows, _COMPARISONS_CAPTION)


def _summary(groups: dict[str, Cases]) -> Table:
    found = {title: _comparisons(cases) for title, cases in groups.items()}
    names = [name for name in _COMPARISONS if any(name in each for each in found.values())]
    rows = [[title, *(_mean(each.get(name, [])) for name in names)] for title, each in found.items()]
    return Table("Geometric means", ["", *names], rows)


def _growth(report: Report) -> Iterator[Table]:
    shapes = {case: outcomes for case, outcomes in report.cases.items() if case.suite == "shapes"}
    rows = []
    for cases in _grouped(shapes, lambda case: (case.shape.name, case.precision, case.mode)).values():
        base, *longer = sorted(cases, key=lambda case: case.shape.steps)
        for case in longer:
            for name in ("auto", "fused", "cudnn"):
                short, long = cases[base].get(name), cases[case].get(name)
                if short and long and short.seconds and long.seconds:
                    ratios = long.seconds / short.seconds, _ratio(long.peak_bytes, short.peak_bytes)
                    labels = [case.shape.name, _setting(base._replace(factor=1)), name]
                    rows.append([*labels, *map(_number, (case.shape.steps / base.shape.steps, *ratios))])
    if rows:
        header = ["shape", "setting", "contender", "steps ×", "time ×", "memory ×"]
        yield Table("Growth with the steps", header, rows, labels=3)


def _options(title: str, cases: Cases) -> Table:
    rows = [
        [
            *(case.shape.name, case.option),
            *(_milliseconds(outcomes[name]) for name in ("plain", "cuprnn", "loop")),
            _number(speed_up(outcomes, "plain", ["cuprnn"])),
            _number(speed_up(outcomes, "cuprnn", ["loop"])),
        ]
        for case, outcomes in cases.items()
    ]
    header = ["shape", "option", "plain, ms", "with it, ms", "PyTorch loop, ms", "cost ×", "speed-up ×"]
    caption = (
        "The plain layer and the option are timed in turn. "
        f"The loop runs at most {LOOP_STEPS} steps, and its time is scaled to the shape's. Results are "
        f"checked on as many, or on {NORM_CHECK_STEPS} with layer_norm, which magnifies rounding."
    )
    return Table(f"Options, {title}", header, rows, caption, labels=2)


def _stream(cases: Cases) -> Table:
    rows = [
        [
            *(case.shape.name, case.precision, case.mode),
            *(_time(outcomes[name], 1e6 / case.shape.steps) for name in ("Stream", "torch.nn")),
            _number(speed_up(outcomes, "Stream", ["torch.nn"])),
        ]
        for case, outcomes in cases.items()
    ]
    header = ["shape", "precision", "steps are", "Stream", "torch.nn", "speed-up ×"]
    caption = "Queued steps are waited for once, at the end; awaited ones each finish before the next."
    return Table("Streaming: microseconds a step", header, rows, caption, labels=3)


def _notes(report: Report) -> Iterator[Table]:
    places: dict[tuple[str, str, str], dict[str, None]] = defaultdict(dict)
    for case, outcomes in report.cases.items():
        for name, outcome in outcomes.items():
            if outcome.status != "ok":
                detail = f" ({_setting(case)})" if outcome.status == "failed" else ""
                places[outcome.status, name, outcome.note][
                    f"{case.shape.name} {case.option}".strip() + detail
                ] = None
    if places:
        rows = [[*key, ", ".join(where)] for key, where in sorted(places.items())]
        yield Table("Not timed", ["status", "contender", "why", "where"], rows, labels=4)


def _grouped(cases: Cases, key: Callable[[Case], Key]) -> dict[Key, Cases]:
    groups: dict[Key, Cases] = defaultdict(dict)
    for case, outcomes in cases.items():
        groups[key(case)][case] = outcomes
    return groups


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def _mean(values: Sequence[float | None]) -> str:
    """The geometric mean, which says so if it leaves cases out."""
    known = [value for value in values if value]
    if not known:
        return _ABSENT
    share = "" if len(known) == len(values) else f" ({len(known)} of {len(values)})"
    return _number(statistics.geometric_mean(known)) + share


def _number(value: float | None) -> str:
    return _ABSENT if value is None else f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def _time(outcome: Outcome | None, scale: float) -> str:
    if outcome is None or outcome.seconds is None:
        return "failed" if outcome and outcome.status == "failed" else _ABSENT
    return _number(outcome.seconds * scale) + "†" * outcome.rough


def _milliseconds(outcome: Outcome | None) -> str:
    return _time(outcome, 1e3)


def _mebibytes(outcome: Outcome | None) -> str:
    return _number(_ratio(outcome.peak_bytes, 2**20) if outcome else None)
