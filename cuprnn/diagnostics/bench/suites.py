"""The suites of shapes, options and streaming, and what all suites share.

A suite yields a case and its contenders' outcomes as soon as it has them.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from cuprnn.backends.cudnn.descriptors import Algorithm
from cuprnn.diagnostics.bench import direct, own, pytorch, torch_loop
from cuprnn.diagnostics.bench.measure import Contender, Effort, Outcome, failed, measure, time_in_turn
from cuprnn.diagnostics.bench.report import Case
from cuprnn.diagnostics.bench.shapes import Floor, Shape
from cuprnn.diagnostics.bench.workload import Workload

Measured = Iterator[tuple[Case, dict[str, Outcome]]]

# The likeliest winners go first, so that the rest can be cut short.
CONTENDERS: dict[str, Contender] = {
    "graph": direct.replayed,
    "static": partial(direct.called, Algorithm.PERSIST_STATIC),
    "small_h": partial(direct.called, Algorithm.PERSIST_STATIC_SMALL_H),
    "standard": partial(direct.called, Algorithm.STANDARD),
    **{backend: partial(own.functional, backend) for backend in ("auto", "fused", "cudnn", "reference")},
    **{package: partial(pytorch.module, package) for package in ("torch.nn", "cuprnn.torch")},
    "inline": pytorch.inline,
}
DIRECT = ("standard", "static", "small_h")
CUDNN_PEERS = (*DIRECT, "graph")
ON_CPU = ("auto", "reference", "torch.nn", "cuprnn.torch")

# What each option sets, and the cells that it is limited to.
OPTIONS: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "mask": ({"mask": True}, ()),
    "reset": ({"reset": True}, ()),
    "recurrent_dropout": ({"recurrent_dropout": 0.25}, ()),
    "zoneout": ({"zoneout": 0.125}, ()),
    "learned_state": ({"learned_state": True}, ()),
    "activation": ({"activation": "softsign"}, ()),
    "gate_activation": ({"gate_activation": "hard_sigmoid_6"}, ("lstm", "gru")),
    "peephole": ({"peephole": True}, ("lstm",)),
    "cell_clip": ({"cell_clip": 0.5}, ("lstm",)),
    "early_reset": ({"reset_after": False}, ("gru",)),
    "layer_norm": ({"layer_norm": True}, ()),
}
_RANDOM_OPTIONS = ("recurrent_dropout", "zoneout")  # their masks are drawn in training only
OPTION_SHAPES = ("rl-policy", "hydrology", "speaker", "bonito")
STREAM_SHAPE = Shape("stream", "lstm", layers=3, input=192, hidden=160, batch=1, steps=200)
STREAM_MODES = ("queued", "awaited")

LOOP_STEPS = 24
# A normalised LSTM magnifies rounding so quickly that after 24 steps no bfloat16 result can be judged.
NORM_CHECK_STEPS = 3
_MOST_REFERENCE_STEPS = 64


@dataclass
class Settings:
    """`contenders` is empty for the usual ones, and `only` for all of a suite's rows."""

    device: str
    shapes: Sequence[Shape]
    precisions: Sequence[str]
    modes: Sequence[str]
    factors: Sequence[float] = (1.0,)
    contenders: Sequence[str] = ()
    without: Sequence[str] = ()
    options: Sequence[str] = tuple(OPTIONS)
    seconds: float = Effort().seconds
    floor: Floor = Floor()  # noqa: RUF009
    only: Sequence[str] = ()
    threads: Sequence[int] = (1, 2)

    def chosen(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self.only or name in self.only]

    def fitted(self, shape: Shape) -> Shape:
        """One of a suite's own shapes, which are sized for a GPU."""
        return shape.shrunk() if self.device == "cpu" else shape

    def sizes(self) -> Iterator[tuple[str, float, Shape]]:
        for precision, factor, shape in itertools.product(self.precisions, self.factors, self.shapes):
            yield precision, factor, shape.stretched(factor)


def shapes(settings: Settings, suite: str = "shapes") -> Measured:
    """Every contender on every shape."""
    on_gpu = settings.device != "cpu"
    wanted = settings.contenders or (CONTENDERS if on_gpu else ON_CPU)
    names = [name for name in CONTENDERS if name in wanted and name not in settings.without]
    for precision, factor, shape in settings.sizes():
        workload = _workload(settings, shape, precision)
        for mode in settings.modes:
            outcomes: dict[str, Outcome] = {}
            for name in names:
                long = shape.steps * shape.layers * shape.directions > _MOST_REFERENCE_STEPS
                if name == "reference" and on_gpu and long and not settings.contenders:
                    outcomes[name] = Outcome("skipped", "it is slow on long sequences; --contender runs it")
                    continue
                to_beat = min(
                    (outcome.seconds or math.inf for outcome in outcomes.values()), default=math.inf
                )
                outcomes[name] = outcome_of(
                    CONTENDERS[name], workload, mode, Effort(settings.seconds, to_beat)
                )
            floor = settings.floor.seconds(shape, precision, mode == "train") if on_gpu else None
            yield Case(suite, shape, precision, mode, factor, floor_seconds=floor), outcomes
        del workload


def options(settings: Settings) -> Measured:
    """Each option against the plain layer and a PyTorch loop.

    Only the slow reference can check an option, so the check and the loop run on a few steps. The loop
    costs the same for every step, and its time is scaled to all of them.
    """
    ours = partial(own.functional, "auto" if settings.device == "cpu" else "fused")
    effort = Effort(settings.seconds)
    for (precision, factor, shape), mode in itertools.product(settings.sizes(), settings.modes):
        without = _workload(settings, shape, precision)
        plain = outcome_of(ours, without, mode, effort)
        few = shape._replace(steps=min(shape.steps, LOOP_STEPS))
        for option in settings.options:
            variant, cells = OPTIONS[option]
            if (cells and shape.cell not in cells) or (mode == "infer" and option in _RANDOM_OPTIONS):
                continue
            short = _workload(settings, few, precision, **variant)
            full = _workload(settings, shape, precision, exact=False, **variant)
            check, fewer = short, few._replace(steps=min(few.steps, NORM_CHECK_STEPS))
            if option == "layer_norm":
                check = _workload(settings, fewer, precision, **variant)
            loop = outcome_of(torch_loop.loop, short, mode, effort._replace(to_beat=0), check)
            if loop.seconds is not None:
                loop = loop._replace(seconds=loop.seconds * shape.steps / few.steps, peak_bytes=None)
            with_option = outcome_of(ours, full, mode, effort, check)
            outcomes = {"plain": plain, "cuprnn": with_option, "loop": loop}
            if plain.seconds and with_option.seconds:
                outcomes |= _retimed(ours, {"plain": without, "cuprnn": full}, outcomes, mode, effort)
            yield Case("options", shape, precision, mode, factor, option), outcomes


def stream(settings: Settings) -> Measured:
    """One step at a time. Times are for all the steps."""
    for precision, factor, shape in settings.sizes():
        if shape.directions == 2 or shape.ragged:
            raise ValueError(f"--stream needs one direction and equal lengths, which {shape.name} has not")
        workload = _workload(settings, shape, precision)
        contenders: dict[str, Contender] = {"Stream": own.stream, "torch.nn": pytorch.stepped}
        for mode in STREAM_MODES:
            effort = Effort(settings.seconds)
            outcomes = {name: outcome_of(each, workload, mode, effort) for name, each in contenders.items()}
            yield Case("stream", shape, precision, mode, factor), outcomes


def _retimed(
    contender: Contender, workloads: dict[str, Any], outcomes: dict[str, Outcome], mode: str, effort: Effort
) -> dict[str, Outcome]:
    try:
        times = time_in_turn(contender, list(workloads.values()), mode, effort)
    except Exception as failure:  # both are in memory now, which may be too much
        return dict.fromkeys(workloads, failed(failure))
    return {
        name: outcomes[name]._replace(seconds=statistics.median(taken), repeats=len(taken))
        for name, taken in zip(workloads, times, strict=True)
    }


def _workload(
    settings: Settings, shape: Shape, precision: str, exact: bool = True, **variant: Any
) -> Workload | Outcome:
    backward = "train" in settings.modes
    return prepared(lambda: Workload(shape, precision, settings.device, backward, **variant), exact)


def prepared(make: Callable[[], Workload], exact: bool = True) -> Workload | Outcome:
    """A workload, with its exact results worked out, or the failure that all its contenders share."""
    try:
        workload = make()
        if exact:
            _ = workload.exact
    except Exception as failure:
        outcome = failed(failure)
        return outcome._replace(note=f"preparing the data and its exact results: {outcome.note}")
    return workload


def outcome_of(
    contender: Contender,
    workload: Workload | Outcome,
    mode: str,
    effort: Effort,
    check_on: Workload | Outcome | None = None,
) -> Outcome:
    if isinstance(workload, Outcome):
        return workload
    return check_on if isinstance(check_on, Outcome) else measure(contender, workload, mode, effort, check_on)
