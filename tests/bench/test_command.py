"""`cuprnn bench` as a user runs it."""

import json

import pytest
from click.testing import CliRunner

from cuprnn.cli._bench import bench_command
from cuprnn.diagnostics.bench.suites import layers
from tests.bench.running import TINY, all_ok, bench, cases, statuses


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A saved report, and what its run printed."""
    path = tmp_path_factory.mktemp("bench") / "report.json"
    return path, bench(f"{TINY} -c auto -c torch.nn --steps-factor 1 --steps-factor 3 --save", path).stdout


def test_filters_choose_what_runs():
    found = cases(f"{TINY} -p float16 -p tf32 -m train -c reference -c static --steps-factor 2")
    assert [(case["precision"], case["mode"], case["shape"]["steps"]) for case in found] == [
        ("float16", "train", 10),
        ("tf32", "train", 10),
    ]
    assert statuses(found) == {("reference", "ok"), ("static", "skipped")}


@pytest.mark.parametrize("shape", ["--ragged --bidirectional --layers 2", "--cell gru", "--cell rnn_relu"])
@pytest.mark.slow
def test_every_contender_on_the_cpu_passes_its_check(shape):
    pytest.importorskip("torch")
    assert statuses(cases(f"{TINY} {shape} -p float32 -p bfloat16")) == all_ok(*layers.ON_CPU)


@pytest.mark.parametrize(("cell", "count"), [("lstm", 10), ("gru", 9), ("rnn_tanh", 7)])
def test_the_loop_computes_each_option(on_reference, cell, count):
    pytest.importorskip("torch")
    found = cases(f"{TINY} --options --layers 2 --cell {cell}")
    assert len(found) == count
    assert statuses(found) == all_ok("plain", "cuprnn", "loop")


@pytest.mark.slow
def test_a_normalised_lstm_can_be_checked_in_bfloat16(on_reference):
    pytest.importorskip("torch")
    found = cases(f"{TINY} --option layer_norm -p bfloat16 --hidden 128 --layers 3 --steps 24")
    assert statuses(found) == all_ok("plain", "cuprnn", "loop")


def test_streaming():
    pytest.importorskip("torch")
    assert statuses(cases(f"{TINY} --stream --layers 2")) == all_ok("Stream", "torch.nn")
    assert "Streaming, a step" in bench(f"{TINY} --stream").stdout


def test_one_failure_is_reported_and_the_rest_run(monkeypatch):
    monkeypatch.setitem(layers.CONTENDERS, "auto", lambda *_: 1 / 0)
    arguments = f"{TINY} -c auto -c reference"
    assert statuses(cases(arguments, status=1)) == {("auto", "failed"), ("reference", "ok")}
    assert "ZeroDivisionError" in bench(arguments, status=1).stdout


def test_a_saved_report_prints_as_its_run_did(saved):
    path, printed = saved
    assert "Growth with the steps" in printed
    assert bench("--from", path).stdout == printed
    assert json.loads(bench("--json --from", path, "--from", path).stdout) == json.loads(path.read_text())
    assert (
        "| shape | auto | torch.nn |\n| --- | ---: | ---: |\n| own | "
        in bench("--markdown --from", path).stdout
    )


@pytest.mark.slow
def test_a_plot(saved, tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    bench("--from", saved[0], "--plot", tmp_path / "speed.svg")
    assert "speed-up over torch.nn" in (tmp_path / "speed.svg").read_text()


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 1, "machine": {}, "cases": [{}]}'])
def test_another_file_is_refused_by_name(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    result = CliRunner().invoke(bench_command, ["--from", str(tmp_path / "other.json")])
    assert "other.json is not a report" in str(result.exception)


def test_the_shapes_are_listed():
    assert bench("--list --markdown").stdout.count("\n| ") == 2 + 16
    assert "bonito" in bench("--device cpu --shape bonitto", status=2).stderr


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["", "--ragged --bidirectional --cell gru"])
def test_cudnn_and_the_back_ends_pass_their_checks_on_the_gpu(shape):
    found = cases(f"--device cuda --hidden 128 --batch 8 --steps 6 --layers 2 --seconds 0.001 -p all {shape}")
    assert statuses(found) >= all_ok("graph", "standard", "auto", "cudnn", "reference")
    for case in found:
        timed = {name: each for name, each in case["contenders"].items() if each["status"] == "ok"}
        assert not [name for name, each in timed.items() if each["peak_bytes"] <= 0]
