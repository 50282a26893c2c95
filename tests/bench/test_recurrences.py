"""The research recurrences and the checkpoint of `--cells`, at tiny sizes."""

import pytest

import cuprnn
from cuprnn.diagnostics.bench import registry
from cuprnn.diagnostics.bench.contenders import research
from cuprnn.diagnostics.bench.recurrences import MODELS
from cuprnn.diagnostics.bench.report import Case, Outcome, Report
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.diagnostics.bench.suites import recurrences
from tests.bench.running import all_ok, cases, statuses

QUICK = "--device cpu --seconds 0.0001 --cells"


@pytest.mark.parametrize("name", MODELS)
def test_a_model_has_sizes_that_fit_its_cell(name):
    for model in MODELS[name]:
        assert cuprnn.Spec(model.cell, model.input, model.hidden).cell is model.cell
        assert set(model.outputs) <= set(model.cell.states)


@pytest.mark.slow
def test_every_contender_agrees_with_float64(monkeypatch):
    pytest.importorskip("jax")
    name = "AttentionDecoder"
    tiny = MODELS[name][1]._replace(input=6, hidden=8, batch=3, steps=6, outputs=("y", "c"))
    monkeypatch.setitem(MODELS, name, (tiny, tiny))
    (case,) = cases(f"{QUICK} --only recurrences --only first-call --only {name}")
    assert statuses([case]) == all_ok("cuprnn", *recurrences.SCANS)
    assert all(0 < outcome["error"] < 1e-5 for outcome in case["contenders"].values())
    assert case["contenders"]["cuprnn"]["first_seconds"] > 0


def test_a_wrong_gradient_of_a_given_value_fails():
    model = MODELS["Catchment"][1]
    shape = Shape("", "Catchment", input=model.input, hidden=4, batch=3, steps=6)
    workload = research.Research(Case("recurrences", shape, "float32", "train"), "cpu", model)
    found = workload.through_cuprnn(workload.w, workload.x, workload.given, workload.dys, backend="reference")
    assert 0 < workload.judge(workload.results(found)).error < 1e-5
    found[1][-1] *= 2
    with pytest.raises(Exception, match="wrong dw"):
        workload.judge(workload.results(found))


def test_the_speed_up_is_over_the_fastest_scan():
    times = {"cuprnn": 1, "scan": 9, "unrolled": 4, "rematerialised": 6, "fla": 0.5}
    outcomes = {name: Outcome("ok", seconds=value) for name, value in times.items()}
    (table,) = registry.tables(Report({}, {Case("recurrences", Shape("a"), "tf32", "train"): outcomes}))
    assert dict(zip(table.header[-2:], table.rows[0][-2:], strict=True)) == {
        "speed-up ×": "4.00",
        "against fla ×": "0.500",
    }


def test_a_checkpoint_is_checked_and_weighed(monkeypatch):
    monkeypatch.setattr(recurrences, "LONG_SHAPES", [Shape("a", input=4, hidden=16, batch=2, steps=400)] * 2)
    (case,) = cases(f"{QUICK} --only checkpoint")
    plain, small = case["contenders"].values()
    assert small["error"] < 1e-5 and small["peak_bytes"] < plain["peak_bytes"] / 2
