"""Nothing is timed before it is checked, and the arithmetic of shapes and tables."""

import contextlib
import gc
import json
import math

import numpy as np
import pytest

import cuprnn
from cuprnn.diagnostics.bench import own, shapes, tables
from cuprnn.diagnostics.bench.measure import Effort, Outcome, measure
from cuprnn.diagnostics.bench.report import Case, Report
from cuprnn.diagnostics.bench.shapes import Floor, Shape
from cuprnn.diagnostics.bench.workload import Workload

TINY = Shape("tiny", input=5, hidden=6, batch=3, steps=4)
QUICK = Effort(seconds=0)


def spoiled(name, spoil):
    """The reference, with `spoil` of one of its results."""

    @contextlib.contextmanager
    def contender(workload, mode):
        with own.functional("reference", workload, mode) as runner:

            def results(returned):
                found = runner.results(returned)
                return found | {name: spoil(found[name])}

            yield runner._replace(results=results)

    return contender


def with_one_nan(array):
    array.flat[-1] = np.nan
    return array


@pytest.fixture(scope="module")
def workload():
    return Workload(TINY, "float32", "cpu", backward=True)


@pytest.mark.parametrize("name", ["y", "h", "dx", "dw"])
@pytest.mark.parametrize("spoil", [with_one_nan, np.zeros_like, lambda a: a * 1.001, lambda a: a[1:]])
def test_a_wrong_result_is_not_timed(workload, name, spoil):
    outcome = measure(spoiled(name, spoil), workload, "train", QUICK)
    assert (outcome.status, outcome.seconds) == ("failed", None)
    assert f"wrong {name}" in outcome.note


def test_a_slightly_inexact_result_is_timed_and_marked(workload):
    right, rough = (
        measure(spoiled("y", lambda y, k=k: y * k), workload, "train", QUICK) for k in (1, 1.00002)
    )
    assert (right.status, right.rough, rough.status, rough.rough) == ("ok", False, "ok", True)
    assert right.seconds > 0
    assert right.peak_bytes > workload.w.flat.nbytes


def test_a_nan_in_the_long_run_fails_though_the_short_one_is_checked(workload):
    contender = spoiled("y", lambda y: with_one_nan(y) if len(y) > TINY.steps else y)
    long = Workload(TINY.stretched(2), "float32", "cpu", backward=True)
    assert "not finite" in measure(contender, long, "train", QUICK, check_on=workload).note


def test_a_refusal_is_a_skip_and_an_error_a_failure(workload):
    def raising(error):
        def contender(*_):
            raise error

        return measure(contender, workload, "infer", QUICK)

    assert raising(cuprnn.Unsupported("not this")) == Outcome("skipped", "not this")
    assert raising(RuntimeError("broke")) == Outcome("failed", "RuntimeError: broke")


def test_no_garbage_is_collected_while_memory_is_counted(workload):
    collections = []

    def contender(workload, mode):
        before = gc.get_stats()
        _ = [[] for _ in range(10 * gc.get_threshold()[0])]
        collections.append(gc.get_stats() != before)
        return own.functional("reference", workload, mode)

    assert measure(contender, workload, "infer", QUICK).status == "ok"
    assert collections == [False]
    contender(workload, "infer")
    assert collections == [False, True]


def test_repeats_adapt():
    assert not Effort(0.03, math.inf).is_enough([0.5])
    assert Effort(0.03, 0.1).is_enough([0.5])
    assert not Effort(0.03, 1e-4).is_enough([1e-3] * 10)
    assert Effort(0.03, 1e-4).is_enough([1e-3] * 31)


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
    titled = {table.title: table for table in tables.tables(Report({}, cases))}
    assert titled["float16 training: speed"].rows == [
        ["a", "2.00 graph", "2.00", "2.00"],
        ["b", "16.0 static", "8.00", "2.00"],
        ["c", "1.00 graph", "–", "–"],
        ["geometric mean", "", "4.00 (2 of 3)", "2.00 (2 of 3)"],
    ]
    assert titled["Not timed"].rows == [["failed", "auto", "NaN", "c (float16 training)"]]
