"""The suites of jobs, small and changing calls, cells, frameworks and the CPU, at tiny sizes."""

import json
import os

import pytest

import cuprnn
from cuprnn.diagnostics.bench import registry, shapes
from cuprnn.diagnostics.bench.contenders import job_loops
from cuprnn.diagnostics.bench.report import Case, Outcome, Report
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.diagnostics.bench.suites import cells, changing, frameworks, jobs
from cuprnn.diagnostics.bench.workload import CHECKED_STEPS
from tests.bench.running import TINY, all_ok, bench, cases, statuses

QUICK = "--device cpu --seconds 0.0001"


def shown(found, tmp_path):
    """The Markdown of these cases, after they have been saved."""
    (path := tmp_path / "report.json").write_text(json.dumps({"format": 1, "machine": {}, "cases": found}))
    return bench("--markdown --from", path).stdout


def timed(**milliseconds):
    return {name: Outcome("ok", seconds=value / 1e3) for name, value in milliseconds.items()}


@pytest.mark.parametrize(
    ("file", "ours"), [("extremes.json", shapes.EXTREMES), ("cpu.json", shapes.CPU_SHAPES)]
)
def test_the_sizes_are_the_published_ones(shared, file, ours):
    published = json.loads((shared / "bench" / file).read_text())
    assert [shape[:-1] for shape in ours.values()] == [Shape(**fields)[:-1] for fields in published]


def test_the_extremes_have_tables_of_their_own(tmp_path):
    found = cases(f"{QUICK} --extremes -c reference -m infer")
    assert (len(found), statuses(found)) == (10, all_ok("reference"))
    assert "### Extremes, float32 inference: milliseconds" in shown(found, tmp_path)
    assert cases(f"{QUICK} -s sentences -c reference -m infer")[0]["shape"]["hidden"] == 100


@pytest.mark.slow
def test_every_job_runs_around_every_layer(monkeypatch, tmp_path):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # on many CPUs its LSTM fails under autocast
    cache = os.environ.get("CUPRNN_CACHE_DIR")
    found = cases(f"{QUICK} --jobs")
    assert (len(found), statuses(found)) == (10, all_ok("idle", "torch.nn", "cuprnn"))
    assert all(case["contenders"]["cuprnn"]["first_seconds"] > 0 for case in found)
    assert all(0 < case["contenders"]["cuprnn"]["error"] < 0.1 for case in found)
    assert "| geometric mean |" in shown(found, tmp_path)
    assert os.environ.get("CUPRNN_CACHE_DIR") == cache


def test_a_job_around_a_wrong_layer_has_no_time(monkeypatch):
    torch = pytest.importorskip("torch")

    def forward(self, x, state=None):
        y, state = torch.nn.LSTM.forward(self, x, state)
        return 1.01 * y, state

    monkeypatch.setattr(
        job_loops, "LSTM", type("LSTM", (torch.nn.LSTM,), {"forward": forward}), raising=False
    )
    monkeypatch.setitem(jobs.PACKAGES, "cuprnn", job_loops.__name__)
    (case,) = cases(f"{QUICK} --jobs --only forecast", status=1)
    assert statuses([case]) == all_ok("idle", "torch.nn") | {("cuprnn", "failed")}
    assert "wrong y" in case["contenders"]["cuprnn"]["note"]


@pytest.mark.parametrize(
    "interface", ["infer", "new-lengths", "step", "Stream", "forward-backward", "cuprnn.torch"]
)
def test_a_small_call_through_each_interface(interface):
    peers = [pytest.importorskip("torch").nn.__name__] if interface == "cuprnn.torch" else []
    found = cases(f"{QUICK} --calls --only {interface}" + " -m infer" * bool(peers))
    assert statuses(found) == all_ok("cuprnn", *peers) | {("launch", "skipped")}
    assert all(0 < case["contenders"]["cuprnn"]["error"] < 1e-5 for case in found)


def test_a_small_call_is_counted_in_launches():
    case = Case("calls", Shape("a"), "float32", "infer", option="step")
    (table,) = registry.tables(Report({}, {case: timed(cuprnn=0.012, launch=0.003)}))
    assert table.header[-3:] == ["cuprnn, µs", "launch, µs", "in launches"]
    assert table.rows == [["step", "a", "float32 inference", "12.0", "3.00", "4.00"]]


def test_changing_calls_are_new_before_they_are_repeated(monkeypatch, tmp_path):
    calls, backward, forward = [], cuprnn.backward, cuprnn.forward

    def recorded(w, x, **options):
        calls.append((len(x), str(options["lengths"])))
        return forward(w, x, **options)

    def scaled(tape, dy, scale=1.0):
        calls[-1] += (scale,)
        return backward(tape, dy, scale=scale)

    monkeypatch.setattr(cuprnn, "forward", recorded)
    monkeypatch.setattr(cuprnn, "backward", scaled)
    found = cases(f"{TINY} --changing --batch 12 --steps 12")
    assert [case["option"] or case["suite"] for case in found] == changing.SUITE.rows
    assert statuses(found) == all_ok("new", "repeated", "cold", "new batch")
    counts = [calls.count(call) for call in set(calls) if call[0] != CHECKED_STEPS]
    assert counts.count(1 + changing.REPEATS) == sum(
        case["contenders"]["new"]["repeats"] for case in found[:3]
    )
    assert "### Planning" in shown(found, tmp_path)


def test_an_ignored_scale_fails_its_row_only(monkeypatch):
    backward = cuprnn.backward
    monkeypatch.setattr(cuprnn, "backward", lambda tape, dy, **_: backward(tape, dy))
    found = cases(f"{TINY} --changing --only steps --only scale", status=1)
    assert [case["contenders"]["new"]["status"] for case in found] == ["ok", "failed"]


@pytest.mark.slow
def test_own_cells_against_built_in_ones_and_a_scan(on_reference, tmp_path):
    pytest.importorskip("jax")
    names = "SRU", "LeakyRNN", "AdaptiveLIF", "LEM"
    parts = "first-call", "built-in", "scan", "bandwidth", "ensemble"
    found = cases(f"{TINY} --cells " + " ".join(f"--only {name}" for name in (*names, *parts)))
    assert [case["suite"] for case in found] == ["first-call", *["cells"] * 4, "bandwidth", "comparisons"]
    assert {status for _, status in statuses(found)} == {"ok"}
    assert all(set(case["contenders"]) > {"cuprnn", "lax.scan"} for case in found[1:5])
    assert "| 2 GEMMs |" in shown(found, tmp_path)


@pytest.mark.parametrize(
    ("cell", "kind", "built_in"),
    [
        ("MinGRU", "no GEMM", "gru"),
        ("LeakyRNN", "one GEMM", "rnn_tanh"),
        ("SLiGRU", "one GEMM, a row reduction", "gru"),
        ("ProjectedLSTM", "2 GEMMs", "lstm"),
    ],
)
def test_a_cell_meets_the_built_in_one_with_as_many_gates(cell, kind, built_in):
    structure = cells.structure_of(Shape("", cell))
    assert (structure.kind, structure.built_in) == (kind, built_in)


def test_a_cell_that_refuses_the_sizes_fails_its_row_only(on_reference):
    found = cases(f"{TINY} --hidden 7 --cells --only built-in --only BlockGRU --only LiGRU", status=1)
    assert {case["option"]: statuses([case]) for case in found} == {
        "BlockGRU": {("cuprnn", "failed")},
        "LiGRU": all_ok("cuprnn", "gru"),
    }


@pytest.mark.slow
def test_the_frameworks_contenders_agree_with_float64(monkeypatch, tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("jax")
    monkeypatch.setattr(
        frameworks.Settings, "fitted", lambda _, shape: shape._replace(input=6, hidden=8, batch=3, steps=6)
    )
    found = cases(f"{QUICK} --frameworks")
    assert {case["option"] for case in found} == set(frameworks.COMPARISONS)
    assert {status for _, status in statuses(found)} == {"ok"}
    assert "| reset=, ms | torch.nn loop, ms | cost × | more, µs |" in shown(found, tmp_path)


@pytest.mark.slow
def test_the_cpu_back_end_against_its_peers(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("onnxruntime")
    parts = "--only shapes --only stream --only LiGRU --only first-call"
    found = cases(f"{TINY} --cpu --threads 2 -m infer --batch 1 --layers 2 {parts}")
    assert [case["suite"] for case in found] == ["cpu", "cpu-stream", "cpu-cells", "first-call"]
    assert statuses(found[:2]) == all_ok("cuprnn", "ONNX Runtime", "torch.nn")
    assert statuses(found[2:]) == all_ok("cuprnn", "gru", "empty cache", "later process")
    assert "### CPU, float32 inference, 2 threads" in shown(found, tmp_path)


def test_the_cpus_speed_is_against_the_faster_peer():
    outcomes = [
        {"cuprnn": 1, "ONNX Runtime": 2, "torch.nn": 9},
        {"cuprnn": 1, "ONNX Runtime": 20, "torch.nn": 8},
    ]
    found = {
        Case("cpu", Shape(name), "float32", "infer", option="1 thread"): timed(**each)
        for name, each in zip("ab", outcomes, strict=True)
    }
    (table,) = registry.tables(Report({}, found))
    assert [row[-1] for row in table.rows] == ["2.00", "8.00", "4.00"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--jobs --only tager", "tagger"),
        ("--only tagger", "takes --shape"),
        ("--jobs --hidden 8", "sizes of its own"),
        ("--cells -c auto", "do not apply to --cells"),
        ("--cpu --jobs", "by itself"),
        ("--threads 2", "--cpu only"),
    ],
)
def test_a_filter_that_would_do_nothing_is_refused(arguments, message):
    assert message in bench(f"--device cpu {arguments}", status=2).stderr


def test_each_suite_lists_what_it_takes():
    assert "| band_split |" in bench("--list --jobs --markdown").stdout
    assert "| world-model |" in bench("--list --extremes --markdown").stdout
