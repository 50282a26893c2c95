import json
import os

import numpy as np
import pytest
from click.testing import CliRunner

import cuprnn
from cuprnn.cli import main
from cuprnn.convert._formats import own

X = np.random.default_rng(0).standard_normal((4, 4, 3))


def command(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def refusal(line):
    result = command(line)
    assert result.exit_code == 1 and len(result.stderr.splitlines()) == 1, result.output
    return result.stderr


@pytest.fixture(autouse=True)
def layers(tmp_path, monkeypatch, random_weights):
    monkeypatch.chdir(tmp_path)
    layers = {"a": random_weights("gru"), "b": random_weights("gru", 5), "c": random_weights("rnn_tanh", 5)}
    np.savez("model.npz", head=np.eye(2), **{f"{k}.{n}": w[n] for k, w in layers.items() for n in w})
    np.save("x.npy", X)
    return layers


def test_inspect():
    lines = command("inspect model.npz").stdout.splitlines()
    assert lines[:2] == [
        "model.npz: npz file, 3 recurrent layers, 1 other array",
        "0  a  gru 3 -> 5, float64",
    ]
    assert "assumed cell=rnn_tanh" in lines[-1]
    report = json.loads(command("inspect model.npz --json").stdout)
    assert cuprnn.Spec(**report["layers"][1]["spec"]) == cuprnn.Spec("gru", 5, 5)
    assert list(report["layers"][2]["assumed"]) == ["cell"] and report["tensors"] == ["head"]


@pytest.mark.parametrize(
    "line", ["inspect bad", "convert bad out", "run bad --input x.npy", "run model.npz --layer a --input bad"]
)
@pytest.mark.parametrize("content", [None, b"", b"PK\x03\x04 and no more", b"\x93NUMPY\x01"])
def test_a_bad_file_is_one_line(tmp_path, line, content):
    if content is not None:
        (tmp_path / "bad").write_bytes(content)
    assert refusal(line).startswith("Error: bad: ")


@pytest.mark.parametrize("name", ["out.safetensors", "out.npz", "out.onnx"])
def test_convert(name, layers):
    if name.endswith("onnx"):
        pytest.importorskip("onnx")
    result = command(f"convert model.npz {name} --layer a --layer 1 --dtype float32")
    assert result.exit_code == 0 and "same function" in result.stdout
    w = cuprnn.load(name, list(range(len(cuprnn.inspect(name)))))
    np.testing.assert_array_equal(w["weight_hh_l1"], layers["b"]["weight_hh_l0"].astype("float32"))


def test_convert_overwrites_only_with_force_and_never_its_source(tmp_path):
    (tmp_path / "out").write_bytes(b"old")
    assert "--force" in refusal("convert model.npz out --layer a")
    assert "reset_after" in refusal(
        "convert model.npz out --layer a --force --format npz --set reset_after=false"
    )
    assert "0: 'a', 1: 'b'" in refusal("convert model.npz out --force")
    assert "also an input" in refusal("convert model.npz ./model.npz --layer a --force")
    assert (tmp_path / "out").read_bytes() == b"old"
    assert "rnn_relu" in refusal("convert model.npz out --layer c --force")
    command("convert model.npz out --layer c --set cell=rnn_tanh --force")
    assert cuprnn.load("out").spec.cell == "rnn_tanh"


def test_convert_keeps_nothing_that_reads_back_differently(monkeypatch):
    write = own.write
    monkeypatch.setattr(own, "write", lambda w, *rest: write(cuprnn.Weights(w.spec, w.flat * 1.01), *rest))
    assert "not written" in refusal("convert model.npz out --layer a")
    assert sorted(os.listdir()) == ["model.npz", "x.npy"]


def test_run_takes_layers_that_differ(layers):
    expected = cuprnn.infer(layers["c"], cuprnn.infer(layers["a"], X)[0])[0]
    assert (
        command("run model.npz --layer a,c --set cell=rnn_tanh --input x.npy --output y.npy").exit_code == 0
    )
    np.testing.assert_array_equal(np.load("y.npy"), expected)
    np.savez("one.npz", x=X[:, 0].astype("float32"), y=expected[:, 0])
    assert (
        "y matches"
        in command("run model.npz --layer 0,2 --set cell=rnn_tanh --input one.npz --expect one.npz").stdout
    )


@pytest.mark.parametrize(
    ("spec", "transform", "verdict"),
    [
        ({"reset_after": False}, lambda f: f(X), "fits: the other reset: --set reset_after=false\n"),
        ({"gate_activation": "hard_sigmoid_6"}, lambda f: f(X), "--set gate_activation=hard_sigmoid_6\n"),
        ({"reverse": True}, lambda f: f(X), "--set reverse=true"),
        ({}, lambda f: f(X[::-1]), "go_backwards"),
        ({}, lambda f: f(X, batch_first=True), "fits: batch first"),
        ({"reset_after": False}, lambda f: f(X, batch_first=True), "reset_after=false; and batch first"),
        ({}, lambda f: f(X) + 0.01, "0.01. None of the usual"),
        ({}, lambda f: f(X) * np.nan, "NaN"),
        ({}, lambda f: f(X)[-1], "has shape (4, 5)"),
    ],
)
def test_run_names_the_suspect_that_fits(layers, spec, transform, verdict):
    w = cuprnn.Weights(cuprnn.Spec("gru", 3, 5, **spec), layers["a"].flat)
    np.save("y.npy", transform(lambda x, **options: cuprnn.infer(w, x, **options)[0]))
    assert verdict in refusal("run model.npz --layer a --input x.npy --expect y.npy")


@pytest.mark.filterwarnings("error")
def test_run_tells_rounding_from_a_mistake_and_tries_suspects_quietly(random_weights):
    w = random_weights("lstm", hidden_size=32, dtype="float32")
    w.flat *= 8  # large enough to magnify rounding, and to overflow under ReLU
    x = np.random.default_rng(0).standard_normal((25, 4, 3)).astype("float32")
    y = cuprnn.infer(w.to(dtype="float64"), x.astype("float64"))[0]
    cuprnn.save(w, "large")
    np.save("x.npy", x)
    for expected, verdict in ((y, "What fits: rounding"), (y + 0.5, "None of the usual")):
        np.save("y.npy", expected)
        assert verdict in refusal("run large --input x.npy --expect y.npy --tolerance 1e-7")


def test_run_refuses_what_does_not_fit():
    assert "(T, B, 5)" in refusal("run model.npz --layer b --input x.npy")
    assert "takes 3 inputs" in refusal("run model.npz --layer a,a --input x.npy")
    assert "also an input" in refusal("run model.npz --layer a --input x.npy --output x.npy")
    assert command("run model.npz --layer a --input x.npy --set reverse").exit_code == 2


@pytest.mark.parametrize("flag", ["", "--batch-first"])
def test_run_takes_a_batch_of_one_with_or_without_its_axis(layers, flag):
    x, y, axis = X[:, 0], cuprnn.infer(layers["a"], X)[0][:, 0], 0 if flag else 1
    line = f"run model.npz --layer a --input x.npy --expect y.npy {flag}"
    for given, expected in ((x, np.expand_dims(y, axis)), (np.expand_dims(x, axis), y)):
        np.save("x.npy", given)
        np.save("y.npy", expected)
        assert "y matches" in command(line).stdout
        np.save("y.npy", expected + 0.25)
        assert "is 0.25. None of the usual" in refusal(line)


@pytest.mark.parametrize("name", ["y.npz", "Y.NPZ"])
def test_run_writes_npz_where_the_name_says_so(layers, name):
    assert "(npz)" in command(f"run model.npz --layer a --input x.npy --output {name}").stdout
    with np.load(name) as written:
        np.testing.assert_array_equal(written["y"], cuprnn.infer(layers["a"], X)[0])


@pytest.mark.parametrize("name", ["new/", "new/."])
def test_a_folders_name_never_becomes_a_file(layers, name):
    assert "is a folder" in refusal(f"convert model.npz {name} --layer a")
    assert "is a folder" in refusal(f"run model.npz --layer a --input x.npy --output {name}")
    with pytest.raises(IsADirectoryError):
        cuprnn.save(layers["a"], name)
    assert sorted(os.listdir()) == ["model.npz", "x.npy"]


def test_a_file_without_layers_gets_a_cause_and_a_next_step():
    np.savez("dense.npz", head=np.eye(2))
    for text in (
        command("inspect dense.npz").stdout,
        json.loads(command("inspect dense.npz --json").stdout)["cause"],
        refusal("convert dense.npz out"),
        refusal("run dense.npz --input x.npy"),
    ):
        assert "No array has a name like" in text and "pass them to from_arrays" in text
