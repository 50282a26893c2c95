"""A report as tables of text."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from cuprnn.diagnostics.bench.measure import Outcome
from cuprnn.diagnostics.bench.report import Case, Report
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.diagnostics.bench.suite_tables import TABLES
from cuprnn.diagnostics.bench.suites import CUDNN_PEERS, DIRECT, LOOP_STEPS, NORM_CHECK_STEPS
from cuprnn.diagnostics.bench.table import (
    ABSENT,
    Cases,
    Outcomes,
    Table,
    by_setting,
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

_COLUMNS = ("auto", "fused", "cudnn", "reference", "cuprnn.torch", "inline", "torch.nn", *CUDNN_PEERS)

_COMPARISONS: dict[str, Callable[[Case, Outcomes], float | None]] = {
    "auto / best": lambda _, outcomes: speed_up(outcomes, "auto", CUDNN_PEERS),
    "fused / best": lambda _, outcomes: speed_up(outcomes, "fused", CUDNN_PEERS),
    "cudnn / direct": lambda _, outcomes: speed_up(outcomes, "cudnn", DIRECT),
    "auto / torch.nn": lambda _, outcomes: speed_up(outcomes, "auto", ["torch.nn"]),
    "cuprnn.torch / auto": lambda _, outcomes: speed_up(outcomes, "cuprnn.torch", ["auto"]),
    "inline / auto": lambda _, outcomes: speed_up(outcomes, "inline", ["auto"]),
    "auto, in floors": lambda case, outcomes: ratio(fastest(outcomes, ["auto"]), case.floor_seconds),
}
_COMPARISONS_CAPTION = (
    "a / b is how many times as fast a is as b. direct is the fastest of cuDNN's algorithms called directly; "
    "best also admits STANDARD replayed from a CUDA graph. A floor is the least time that the GPU could take."
)


def tables(report: Report) -> Iterator[Table]:
    yield from _shapes(by_setting(report, "shapes"), "Geometric means")
    extremes = {f"Extremes, {title}": cases for title, cases in by_setting(report, "extremes").items()}
    yield from _shapes(extremes, "Extremes: geometric means")
    yield from _growth(report)
    for title, cases in by_setting(report, "options").items():
        yield _options(title, cases)
    for suite, table in ({"stream": _stream} | TABLES).items():
        if cases := {case: outcomes for case, outcomes in report.cases.items() if case.suite == suite}:
            yield from table(cases)
    yield from _notes(report)


def listing(shapes: Sequence[Shape], names: Sequence[str]) -> Iterator[Table]:
    """What a suite can be told to run."""
    if shapes:
        rows = [[shape.name, shape.source, *map(str, shape[1:-1])] for shape in shapes]
        yield Table("Shapes", ["name", "source", *Shape._fields[1:-1]], rows, labels=3)
    if names:
        yield Table("Names for --only", ["name"], [[name] for name in names])


def _shapes(groups: dict[str, Cases], summary: str) -> Iterator[Table]:
    for title, cases in groups.items():
        yield _by_contender(f"{title}: milliseconds", cases, milliseconds)
        yield _by_contender(f"{title}: peak MiB", cases, _mebibytes)
        if comparisons := _comparisons(cases):
            yield _speed(title, cases, comparisons)
    if len(groups) > 1:
        yield _summary(summary, groups)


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
        return f"{milliseconds(outcomes[names[0]])} {names[0]}" if names else ABSENT

    rows = [
        [case.shape.name, best(outcomes), *(number_text(values[row]) for values in comparisons.values())]
        for row, (case, outcomes) in enumerate(cases.items())
    ]
    rows.append(["geometric mean", "", *map(mean_text, comparisons.values())])
    return Table(f"{title}: speed", ["shape", "cuDNN's best, ms", *comparisons], rows, _COMPARISONS_CAPTION)


def _summary(heading: str, groups: dict[str, Cases]) -> Table:
    found = {title: _comparisons(cases) for title, cases in groups.items()}
    names = [name for name in _COMPARISONS if any(name in each for each in found.values())]
    rows = [[title, *(mean_text(each.get(name, [])) for name in names)] for title, each in found.items()]
    return Table(heading, ["", *names], rows)


def _growth(report: Report) -> Iterator[Table]:
    shapes = {
        case: outcomes for case, outcomes in report.cases.items() if case.suite in ("shapes", "extremes")
    }
    rows = []
    for cases in grouped(shapes, lambda case: (case.shape.name, case.precision, case.mode)).values():
        base, *longer = sorted(cases, key=lambda case: case.shape.steps)
        for case in longer:
            for name in ("auto", "fused", "cudnn"):
                short, long = cases[base].get(name), cases[case].get(name)
                if short and long and short.seconds and long.seconds:
                    ratios = long.seconds / short.seconds, ratio(long.peak_bytes, short.peak_bytes)
                    labels = [case.shape.name, setting_of(base._replace(factor=1)), name]
                    rows.append([*labels, *map(number_text, (case.shape.steps / base.shape.steps, *ratios))])
    if rows:
        header = ["shape", "setting", "contender", "steps ×", "time ×", "memory ×"]
        yield Table("Growth with the steps", header, rows, labels=3)


def _options(title: str, cases: Cases) -> Table:
    rows = [
        [
            *(case.shape.name, case.option),
            *(milliseconds(outcomes[name]) for name in ("plain", "cuprnn", "loop")),
            number_text(speed_up(outcomes, "plain", ["cuprnn"])),
            number_text(speed_up(outcomes, "cuprnn", ["loop"])),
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


def _stream(cases: Cases) -> Iterator[Table]:
    rows = [
        [
            *(case.shape.name, case.precision, case.mode),
            *(time_text(outcomes[name], 1e6 / case.shape.steps) for name in ("Stream", "torch.nn")),
            number_text(speed_up(outcomes, "Stream", ["torch.nn"])),
        ]
        for case, outcomes in cases.items()
    ]
    header = ["shape", "precision", "steps are", "Stream", "torch.nn", "speed-up ×"]
    caption = "Queued steps are waited for once, at the end; awaited ones each finish before the next."
    yield Table("Streaming: microseconds a step", header, rows, caption, labels=3)


def _notes(report: Report) -> Iterator[Table]:
    places: dict[tuple[str, str, str], dict[str, None]] = defaultdict(dict)
    for case, outcomes in report.cases.items():
        for name, outcome in outcomes.items():
            if outcome.status != "ok":
                detail = f" ({setting_of(case)})" if outcome.status == "failed" else ""
                places[outcome.status, name, outcome.note][
                    f"{case.shape.name} {case.option}".strip() + detail
                ] = None
    if places:
        rows = [[*key, ", ".join(where)] for key, where in sorted(places.items())]
        yield Table("Not timed", ["status", "contender", "why", "where"], rows, labels=4)


def _mebibytes(outcome: Outcome | None) -> str:
    return number_text(ratio(outcome.peak_bytes, 2**20) if outcome else None)
