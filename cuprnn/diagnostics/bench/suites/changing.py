"""Training calls whose T, lengths or `scale` are new each time, against the same calls repeated."""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

import cuprnn
from cuprnn.diagnostics.bench.harness import Method, Runner, Verdict, in_turn, start
from cuprnn.diagnostics.bench.report import Case
from cuprnn.diagnostics.bench.shapes import Shape, shipped
from cuprnn.diagnostics.bench.suites.suite import Measured, Settings, Suite
from cuprnn.diagnostics.bench.table import Figures, View, excess
from cuprnn.diagnostics.bench.workload import CHECKED_STEPS, Results, Workload

REPEATS = 3
_LEAST_CALLS, _MOST_CALLS = 8, 100
_CAPTION = f"The mean training call when it is first made, and when it is made {REPEATS} more times."
_PLANNING_CAPTION = (
    "Forward and backward, with the choice of a wavefront, for an H100. It runs on the host alone."
)


class Call(NamedTuple):
    steps: int
    lengths: np.ndarray | None = None
    scale: float = 1.0


def _new_steps(shape: Shape, random: "np.random.Generator") -> list[Call]:
    """The longest and the shortest come first, for the warm-up."""
    shortest, *between, longest = range(max(1, shape.steps // 2), 3 * shape.steps // 2 + 3)
    return [Call(int(steps)) for steps in (longest, shortest, *random.permutation(between))]


def _new_lengths(shape: Shape, random: "np.random.Generator") -> list[Call]:
    drawn = random.integers(max(1, shape.steps // 2), shape.steps, (_MOST_CALLS, shape.batch), endpoint=True)
    return [Call(shape.steps, lengths) for lengths in drawn]


def _new_scale(shape: Shape, random: "np.random.Generator") -> list[Call]:
    return [Call(shape.steps, scale=float(scale)) for scale in random.uniform(0.1, 0.9, _MOST_CALLS)]


_CHANGES = {"steps": _new_steps, "lengths": _new_lengths, "scale": _new_scale}


def _run(settings: Settings) -> Measured:
    for case, change in itertools.product(settings.cases("changing", ["train"]), settings.chosen(_CHANGES)):
        calls = _CHANGES[change](case.shape, np.random.default_rng(0))[:_MOST_CALLS]
        longest = case._replace(shape=case.shape._replace(steps=calls[0].steps, ragged=False))
        contenders = {"new": partial(_in_order, calls, 0), "repeated": partial(_in_order, calls, REPEATS - 1)}
        entrants = start(Workload.entries(longest, settings.device, contenders, checked=0), settings.device)
        # The mean, so that a stall in one call of many counts.
        method = Method(
            settings.seconds, _LEAST_CALLS, len(calls) - 2, warms_up=False, average=statistics.mean
        )
        yield case._replace(option=change), in_turn(entrants, method)
    for case in settings.cases("planning", ["train"]) if settings.chosen(["planning"]) else ():
        from cuprnn.diagnostics.bench.contenders.planning import planned  # it loads the fused back end

        entries = {
            name: partial(planned, case.shape, case.precision, name == "cold")
            for name in ("cold", "new batch")
        }
        yield case, in_turn(start(entries, "cpu"), Method(most=REPEATS, warms_up=False))


def _in_order(calls: list[Call], untimed: int, workload: Workload) -> Runner:
    """Each run makes the next call, after `untimed` of the same. The first two calls are the warm-up."""
    verdict, coming, ready = _check(workload, calls[0]), iter(calls[1:]), [_trainer(workload, calls[0])]
    for call in calls[:2] * REPEATS:
        _trainer(workload, call)()

    @contextlib.contextmanager
    def next_call() -> Iterator[None]:
        ready[:] = [_trainer(workload, next(coming))]
        for _ in range(untimed):
            ready[0]()
        yield

    return Runner(lambda: ready[0](), lambda _: verdict, around=next_call)


def _trainer(workload: Workload, call: Call) -> Callable[[], Results]:
    x, dy = workload.x[: call.steps], workload.dy[: call.steps]

    def train() -> Results:
        y, _, tape = cuprnn.forward(workload.w, x, lengths=call.lengths, tf32=workload.tf32)
        dw, dx, _ = cuprnn.backward(tape, dy, scale=call.scale)
        return {"y": y, "dx": dx, "dw": dw.flat}

    return train


def _check(like: Workload, call: Call) -> Verdict:
    """On a few steps, with lengths that still differ."""
    variant = {} if call.lengths is None else {"lengths": 1 + call.lengths % CHECKED_STEPS}
    case = Case("changing", like.shape._replace(steps=CHECKED_STEPS), like.precision, "train")
    short = Workload(case, like.device, None, **variant)
    short.exact["dw"] *= call.scale
    return short.judge(_trainer(short, Call(CHECKED_STEPS, variant.get("lengths"), call.scale))())


_FIGURES: Figures = {"cost ×": ("repeated", "new"), "more, µs": excess}
_VIEWS = [
    View("changing", "Changing calls", _FIGURES, _CAPTION, option="what is new"),
    View("planning", "Planning", {}, _PLANNING_CAPTION),
]
_SHAPES = [shipped()[name] for name in ("rl-policy", "crnn", "hydrology", "cudnn-sample")]
SUITE = Suite(_run, _VIEWS, _SHAPES, rows=[*_CHANGES, "planning"])
