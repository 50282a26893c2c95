"""Nothing is timed before it is checked, and the arithmetic of shapes and tables."""

import gc
import json
from types import SimpleNamespace

import numpy as np
import pytest

import cuprnn
from cuprnn.diagnostics.bench import harness, memory, registry, shapes
from cuprnn.diagnostics.bench.contenders import own
from cuprnn.diagnostics.bench.harness import Method, Runner, checked_on, in_turn, measure, start
from cuprnn.diagnostics.bench.report import Case, Outcome, Report
from cuprnn.diagnostics.bench.shapes import Floor, Shape
from cuprnn.diagnostics.bench.workload import CHECKED_STEPS, Workload

TINY = Shape("tiny", input=5, hidden=6, batch=3, steps=4)
QUICK = Method(seconds=0)


def workload_of(shape, **more):
    return Workload(Case("", shape, "float32", "train"), "cpu", **more)


def outcome_of(entry):
    return measure({"": entry}, "cpu", QUICK)[""]


def spoiled(workload, name, spoil):
    """The reference, with `spoil` of one of its results."""

    def results(returned):
        found = own.results_of(returned)
        return found | {name: spoil(found[name])}

    return lambda: workload.runner(own.functional("reference", workload).run, results)


def with_one_nan(array):
    array.flat[-1] = np.nan
    return array


@pytest.fixture(scope="module")
def workload():
    return workload_of(TINY)


@pytest.mark.parametrize("name", ["y", "h", "dx", "dw"])
@pytest.mark.parametrize("spoil", [with_one_nan, np.zeros_like, lambda a: a * 1.001, lambda a: a[1:]])
def test_a_wrong_result_is_not_timed(workload, name, spoil):
    outcome = outcome_of(spoiled(workload, name, spoil))
    assert (outcome.status, outcome.seconds) == ("failed", None)
    assert f"wrong {name}" in outcome.note


def test_a_slightly_inexact_result_is_timed_and_marked(workload):
    right, rough = (outcome_of(spoiled(workload, "y", lambda y, k=k: y * k)) for k in (1, 1.00002))
    assert (right.status, right.rough, rough.status, rough.rough) == ("ok", False, "ok", True)
    assert right.seconds > 0
    assert right.peak_bytes > workload.w.flat.nbytes


def test_a_long_run_has_the_verdict_of_a_short_one_and_must_be_finite(workload):
    def outcome(spoil_short, spoil_long):
        long = workload_of(TINY.stretched(2), checked=0)
        return outcome_of(checked_on(spoiled(workload, "y", spoil_short), spoiled(long, "y", spoil_long)))

    assert 0 < outcome(np.copy, np.copy).error < 1e-6
    assert "not finite" in outcome(np.copy, with_one_nan).note
    assert "wrong y" in outcome(np.negative, np.copy).note


@pytest.mark.parametrize(
    ("name", "place", "value"), [("y", 0, 9.0), ("y", -1, np.nan), ("dx", 0, 9.0), ("dw", -1, 9.0)]
)
def test_a_long_call_is_checked_on_its_first_steps_and_for_nan(name, place, value):
    def spoil(array):
        array.flat[place] = value
        return array

    shape = TINY._replace(cell="LiGRU", steps=3 * CHECKED_STEPS)
    workload = workload_of(shape, checked=CHECKED_STEPS, ensemble=2)
    assert outcome_of(spoiled(workload, name, np.copy)).status == "ok"
    assert f"wrong {name}" in outcome_of(spoiled(workload, name, spoil)).note


def test_a_refusal_is_a_skip_and_an_error_a_failure():
    def raising(error):
        def entry():
            raise error

        return outcome_of(entry)

    assert raising(cuprnn.Unsupported("not this")) == Outcome("skipped", "not this")
    assert raising(RuntimeError("broke")) == Outcome("failed", "RuntimeError: broke")


def test_contenders_share_the_failure_of_their_data():
    case = Case("", TINY._replace(hidden=0), "float32", "infer")
    outcomes = measure(Workload.entries(case, "cpu", dict.fromkeys("ab", own.kernels)), "cpu", QUICK)
    assert [(each.status, each.note[:18]) for each in outcomes.values()] == [
        ("failed", "preparing the data")
    ] * 2


def test_contenders_take_turns_and_go_on_when_one_fails():
    order = []

    def entry(name, runs):
        left = iter(range(runs))
        return lambda: Runner(lambda: (next(left), order.append(name)))

    outcomes = in_turn(start({"a": entry("a", 3), "b": entry("b", 9)}, "cpu"), QUICK)
    assert "".join(order) == "abababbb"  # checked, watched, and then timed
    assert [(each.status, each.repeats) for each in outcomes.values()] == [("failed", 0), ("ok", 3)]


@pytest.mark.parametrize(("queued", "seconds"), [(0, 101), (50, 1)])
def test_the_hosts_time_leaves_out_the_wait_for_the_device(monkeypatch, queued, seconds):
    ticks = []
    monkeypatch.setattr(harness, "time", SimpleNamespace(perf_counter=lambda: sum(ticks)))
    monkeypatch.setattr(harness, "waiter", lambda _: lambda: ticks.append(100))
    outcomes = measure({"": lambda: Runner(lambda: ticks.append(1))}, "cpu", QUICK._replace(queued=queued))
    assert outcomes[""].seconds == seconds


def test_no_garbage_is_collected_while_memory_is_counted():
    def collects():
        before = gc.get_stats()
        _ = [[] for _ in range(10 * gc.get_threshold()[0])]
        return gc.get_stats() != before

    with memory.watched("cpu"):
        assert not collects()
    assert collects()


def test_repeats_adapt():
    assert not Method(0.03).is_enough([0.5])
    assert Method(0.03, to_beat=0.1).is_enough([0.5])
    assert not Method(0.03, to_beat=1e-4).is_enough([1e-3] * 10)
    assert Method(0.03, to_beat=1e-4).is_enough([1e-3] * 31)


def test_the_shipped_shapes_are_the_published_ones(shared):
    published = json.loads((shared / "bench" / "shapes.json").read_text())
    assert [shape._asdict() for shape in shapes.shipped().values()] == published


@pytest.mark.parametrize(
    ("name", "milliseconds"), [("flashrnn-768", 0.8), ("bonito", 4.7), ("deepspeech2", 5.2), ("rnnt", 8.2)]
)
def test_the_floor_of_float16_training(name, milliseconds):
    assert round(Floor().seconds(shapes.shipped()[name], "float16", train=True) * 1e3, 1) == milliseconds


def test_speed_is_against_the_least_of_cudnns_times():
    def timed(**milliseconds):
        return {name: Outcome("ok", seconds=value / 1e3) for name, value in milliseconds.items()}

    cases = {
        Case("shapes", Shape("a"), "float16", "train", floor_seconds=5e-4): timed(
            auto=1, standard=9, graph=2
        ),
        Case("shapes", Shape("b"), "float16", "train", floor_seconds=1e-3): timed(
            auto=2, static=16, graph=20
        ),
        Case("shapes", Shape("c"), "float16", "train"): timed(graph=1) | {"auto": Outcome("failed", "NaN")},
    }
    titled = {table.title: table for table in registry.tables(Report({}, cases))}
    assert titled["float16 training: speed"].rows == [
        ["a", "2.00 graph", "2.00", "2.00"],
        ["b", "16.0 static", "8.00", "2.00"],
        ["c", "1.00 graph", "–", "–"],
        ["geometric mean", "", "4.00 (2 of 3)", "2.00 (2 of 3)"],
    ]
    assert titled["Not timed"].rows == [["failed", "auto", "NaN", "c (float16 training)"]]
