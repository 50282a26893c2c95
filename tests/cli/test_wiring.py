"""`run`, `convert` and `inspect` follow how a file's model calls its layers."""

import json
import os

import numpy as np
import pytest
from click.testing import CliRunner

import cuprnn
from cuprnn.cli import main
from cuprnn.convert._formats import npz, own
from cuprnn.convert._wiring import Mask, Other, State, Wiring

rng = np.random.default_rng(0)
X = rng.standard_normal((5, 3, 2))  # T, B, I
REAL = np.array([[0, 1, 1, 0, 1], [1, 1, 1, 1, 1], [1, 1, 0, 0, 0]], bool).T
LSTM, GRU = (
    cuprnn.init("lstm", 2, 4, seed=0, dtype="float64"),
    cuprnn.init("gru", 4, 6, seed=1, dtype="float64"),
)
Y = cuprnn.infer(LSTM, X)[0]


def command(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def run(flags="", model="model.npz", status=0, **arrays):
    np.savez("in.npz", **arrays)
    output = command(f"run {model} --input in.npz --output y.npy --force {flags}", status)
    return output if status else np.load("y.npy")


def assert_close(y, expected):
    assert y.shape == expected.shape
    np.testing.assert_allclose(y, expected, rtol=0, atol=1e-12, equal_nan=False)


@pytest.fixture(autouse=True)
def wired(tmp_path, monkeypatch):
    """Writes model.npz, whose reader then reports these fields of `Wiring`, one dict for each layer."""
    monkeypatch.chdir(tmp_path)
    read = npz.read

    def write(*wirings):
        def with_wiring(source):
            contents = read(source)
            if source.path.name != "model.npz":
                return contents
            pairs = enumerate(zip(contents.layers, wirings, strict=True))
            return contents._replace(
                layers=[found.rewired(sources=(i - 1,) * i, **wiring) for i, (found, wiring) in pairs]
            )

        parts = zip("ab", (LSTM, GRU), wirings, strict=False)
        np.savez("model.npz", **{f"{key}.{name}": w[name] for key, w, _ in parts for name in w})
        monkeypatch.setattr(npz, "read", with_wiring)

    write({})
    return write


@pytest.mark.parametrize(("axes", "order"), [("", (0, 1, 2)), ("BTI", (1, 0, 2)), ("BIT", (1, 2, 0))])
def test_the_axes_are_the_files_unless_a_flag_says_otherwise(wired, axes, order):
    wired({"axes": axes})
    assert_close(run(x=X.transpose(order)), Y.transpose(order))
    assert_close(run("--time-first", x=X), Y)
    assert_close(run("--batch-first", x=X.swapaxes(0, 1)), Y.swapaxes(0, 1))
    assert_close(run(x=X[:, 0]), Y[:, 0])
    np.save("one.npy", X[:, :1].transpose(order))
    command("run model.npz --input one.npy --output y.csv")
    assert_close(np.loadtxt("y.csv", delimiter=",", skiprows=1), Y[:, 0])
    assert "y matches" in command("run model.npz --input one.npy --expect y.csv")


def test_the_output_is_the_files_unless_a_flag_says_otherwise(wired):
    np.save("last.npy", Y[-1])
    np.save("all.npy", Y)
    assert "pass --final-h" in run("--expect last.npy", x=X, status=1)
    assert_close(run("--final-h", x=X), Y[-1])
    wired({"last_only": True})
    assert_close(run("--expect last.npy", x=X), Y[-1])
    assert_close(run(x=X[:, 0]), Y[-1, 0])
    assert "pass --all-steps" in run("--expect all.npy", x=X, status=1)
    assert_close(run("--all-steps", x=X), Y)
    wired({"flips_y": True})
    assert_close(run(x=X), Y[::-1])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("skipped", ["zeros", "repeated", "reset"])
def test_masked_steps_are_skipped_as_the_file_says(wired, skipped, reverse):
    expected = np.zeros_like(Y)
    for b in range(X.shape[1]):
        state, y = None, 0
        for t in range(len(X))[:: -1 if reverse else 1]:
            if REAL[t, b]:
                y, state = cuprnn.step(LSTM, X[t, b][None], state)
            else:
                y, state = y if skipped == "repeated" else 0, None if skipped == "reset" else state
            expected[t, b] = y
    wired({"mask": Mask("Masking 'm'", -1.0, skipped=skipped), "axes": "BTI"})
    flags, padded = f"--set reverse={reverse}", np.where(REAL[..., None], X, -1)
    assert_close(run(f"{flags} --time-first", x=padded), expected)
    assert_close(run(flags, x=X.swapaxes(0, 1), mask=REAL.T.astype(int)), expected.swapaxes(0, 1))
    assert_close(run("--time-first --no-mask", x=padded), cuprnn.infer(LSTM, padded)[0])


def test_a_mask_or_state_that_the_model_computes_is_asked_for(wired):
    wired({"mask": Mask("Embedding 'e'")})
    assert "Embedding 'e'" in run(x=X, status=1)
    assert_close(run(x=X, lengths=[5, 0, 2]), cuprnn.infer(LSTM, X, lengths=[5, 0, 2])[0])
    wired({"state": State("Dense 'd'")})
    assert "Dense 'd', which is not run. Give an npz with x and h0, c0" in run(x=X, status=1)
    wired({"state": State("the input 'h0'", is_input=True)})
    assert_close(run(x=X), Y)


def test_states_are_placed_by_name(wired):
    (h, c), top = rng.standard_normal((2, 1, 3, 4)), rng.standard_normal((1, 3, 6))
    y = cuprnn.infer(LSTM, X, (h, c))[0]
    assert_close(run(x=X, h0=h, c0=c), y)
    assert_close(run(x=X[:, 1], h0=h[:, 1], c0=c[:, 1]), y[:, 1])
    wired({}, {})
    assert_close(run(x=X, **{"0.h0": h, "0.c0": c, "1.h0": top}), cuprnn.infer(GRU, y, top)[0])
    assert "no place for 'h0'; these layers take x, 0.h0, 0.c0, 1.h0," in run(x=X, h0=h, status=1)


class Leaky(cuprnn.Cell):
    states = ("h", "trace")

    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs)}

    def step(self, w, x, h, trace):
        return np.tanh(x @ w["W"].T + h + trace), 0.5 * trace + h


def test_an_own_cells_states_go_by_their_names():
    cuprnn.save(w := cuprnn.init(Leaky(), 2, 4, seed=0, dtype="float64"), "own")
    trace = rng.standard_normal((1, 3, 4))
    assert_close(run(model="own", x=X, trace0=trace), cuprnn.infer(w, X, (None, trace))[0])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"seq_len": [1, 2, 3]}, "no place for 'seq_len'"),
        ({"mask": REAL.T}, "mask must be (T, B) = (5, 3)"),
        ({"mask": REAL * 0.5}, "1 and 0"),
        ({"h0": np.zeros((1, 2, 4))}, "(1, 3, 4)"),
        ({"lengths": [9, 1, 1]}, "lengths[0] is 9"),
    ],
)
def test_an_array_that_does_not_fit_is_refused(arrays, cause):
    assert cause in run(x=X, status=1, **arrays)
    assert not os.path.exists("y.npy")


def test_tables_and_series_go_in_and_out():
    cuprnn.save(w := cuprnn.init("gru", 1, 1, seed=0, dtype="float64"), "mono")
    y = cuprnn.infer(w, X[:, :1, :1])[0][:, 0]
    assert_close(run(model="mono", x=X[:, 0, 0]), y)
    np.save("series.npy", y[:, 0])
    np.savetxt("x.csv", X[:, 0], delimiter=";", header="a;b", comments="")
    output = command("run mono --input x.csv --columns a --output Y.TSV --expect series.npy")
    assert "lines 2 to 6, columns 'a'" in output
    assert_close(np.loadtxt("Y.TSV", skiprows=1), y[:, 0])
    np.save("x.npy", X)
    assert "one sequence" in command("run model.npz --input x.npy --output y.csv", 1)
    assert "not written as .wav" in command("run model.npz --input x.npy --output y.wav", 1)


def test_what_lies_around_the_layers_is_named_and_stays_text(wired):
    conv, dense = Other("c\n\x1b[2J", "Conv1D"), Other("head", "Dense")
    wired(
        {"before": (conv,), "mask": Mask("Masking 'm'", 0.0)},
        {"after": (dense,), "mask": Mask("Masking 'm'", 0.0)},
    )
    np.save("x.npy", X)
    for line in ("run model.npz --input x.npy", "convert model.npz copy", "inspect model.npz"):
        output = command(line)
        assert "before: Conv1D 'c\\n\\x1b[2J'\n" in output and "after: Dense 'head'\n" in output
        assert "not the whole model" in output or "mask: from Masking 'm'" in output
    assert "before: 'a'" in command("run model.npz --layer b --input x.npy", 1)
    first, second = (layer["wiring"] for layer in json.loads(command("inspect model.npz --json"))["layers"])
    assert (first["mask"]["value"], second["sources"]) == (0, [0])
    assert second["after"] == [{"name": "head", "kind": "Dense"}]


def test_what_lies_between_the_layers_is_refused(wired):
    wired({}, {"before": (Other("norm", "BatchNormalization"),)})
    assert "between: BatchNormalization 'norm'" in command("inspect model.npz")
    for flags in ("", "--layer a,b"):
        assert "BatchNormalization" in run(flags, x=X, status=1)
        assert "BatchNormalization" in command(f"convert model.npz copy {flags}", 1)


@pytest.mark.parametrize("name", ["copy.safetensors", "copy.npz", "copy.onnx"])
def test_a_copy_keeps_the_wiring_unless_a_flag_changes_it(wired, name):
    if name.endswith("onnx"):
        pytest.importorskip("onnx")
    masked = {"axes": "BTI", "mask": Mask("Masking 'm'", 0.0)}
    wired(masked, masked | {"last_only": True})
    x, stack = X * REAL[..., None], cuprnn.Stack([LSTM, GRU])
    assert "it computes the same function:" in command(f"convert model.npz {name}")
    assert_close(run(model=name, x=x.swapaxes(0, 1)), cuprnn.infer(stack, x, mask=REAL, output="last")[0])
    command(f"convert model.npz {name} --force --time-first --all-steps --no-mask")
    assert_close(run(model=name, x=x), cuprnn.infer(stack, x)[0])


def test_a_copy_that_lost_the_wiring_is_not_kept(wired, monkeypatch):
    wired({"axes": "BTI"})
    write = own.write
    monkeypatch.setattr(own, "write", lambda w, path, called: write(w, path, Wiring()))
    assert "other axes" in command("convert model.npz copy", 1)
    assert not os.path.exists("copy")


def test_a_cast_is_compared_with_the_source_and_never_overflows():
    output = command("convert model.npz half --dtype float16")
    assert "from float64 to float16" in output and "same function" not in output
    assert 1e-6 < float(output.split("up to ")[1].split()[0]) < 1e-2
    assert "same function" in command("convert half single --dtype float32")
    (large := LSTM.copy()).flat[0] = 1e5
    cuprnn.save(large, "large")
    assert "float16" in command("convert large out --dtype float16", 1)
    assert not os.path.exists("out")


@pytest.mark.gpu
def test_run_on_a_gpu(wired):
    wired({"mask": Mask("Masking 'm'", 0.0, skipped="repeated")}, {"mask": Mask("Masking 'm'", 0.0)})
    arrays = {"x": X * REAL[..., None], "lengths": [5, 4, 2], "1.h0": rng.standard_normal((1, 3, 6))}
    np.testing.assert_allclose(run("--device cuda", **arrays), run(**arrays), atol=1e-9, equal_nan=False)
