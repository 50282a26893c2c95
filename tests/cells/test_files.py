"""Own cells and ensembles in files."""

import copy
import dataclasses
import json
import random

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from click.testing import CliRunner

import cuprnn
from cuprnn.cells import CATALOGUE, LiGRU
from cuprnn.cli import main
from cuprnn.convert import FileError
from cuprnn.convert._layouts import LAYOUTS
from tests.cells.zoo import ZOO, RandomCell, Written
from tests.oracle import verify
from tests.support import CPU, assert_close, assert_same_bits, random_case

CELLS = {name: cell() for name, cell in CATALOGUE.items()} | ZOO | {"random": RandomCell(2, 60, jumps=True)}
X = np.sin(np.arange(30, dtype="float32")).reshape(3, 2, 5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "w.safetensors"


def assert_survives(w, path):
    cuprnn.save(w, path)
    back = cuprnn.load(path)
    assert (back.spec, back.dtype, back.flat.tobytes()) == (w.spec, w.dtype, w.flat.tobytes())
    return back


@pytest.mark.parametrize("name", CELLS)
def test_every_cell_comes_back_without_its_class(name, path):
    w = cuprnn.init(CELLS[name], 5, 6, num_layers=2, dtype="bfloat16")
    assert not isinstance(assert_survives(w, path).spec.cell, type(CELLS[name]))


@pytest.mark.parametrize("cell", ["lstm", ZOO["one_wide_state"]], ids=str)
def test_an_ensemble_with_every_layout(cell, path):
    settings = {
        "num_layers": 3,
        "bidirectional": True,
        "merge": ("sum", "concat", "mul"),
        "learned_state": True,
    }
    assert_survives(assert_survives(random_case(cell, ensemble=2, **settings).w, path), path)


def test_infinite_constants(path):
    assert_survives(cuprnn.init(Written(lambda w, x, h: np.clip(h, -np.inf, [np.inf, np.nan])), 2, 2), path)


@pytest.mark.parametrize("name", ["noisy", "tapped", "derived_matrices", "states_without_memory"])
def test_the_loaded_cell_has_a_step(name, path):
    case = random_case(ZOO[name], input_size=5, hidden_size=6, steps=2)
    loaded = assert_survives(case.w, path).spec.cell

    class Wrapped(cuprnn.Cell):
        states, parameters, state_sizes, step = (
            loaded.states,
            loaded.parameters,
            loaded.state_sizes,
            loaded.step,
        )

    assert cuprnn.Spec(Wrapped(), 5, 6) == case.w.spec
    if name != "noisy":  # differences would see its `stop_gradient`
        verify(case.but(w=cuprnn.load(path)), CPU)
    with pytest.raises(cuprnn.TraceError, match="use the cell's own class"):
        cuprnn.init(loaded, 5, 7)


def test_overrides(path):
    w = cuprnn.init(LiGRU(), 5, 6)
    cuprnn.save(w, path)
    assert cuprnn.load(path, reverse=True).spec == dataclasses.replace(w.spec, reverse=True)
    assert cuprnn.load(path, cell=LiGRU()).spec.cell == LiGRU()
    assert_same_bits(cuprnn.load(path, learned_state=True)["R_l0"], w["R_l0"])
    for wrong in ({"ensemble": 2}, {"cell": "gru"}, {"peephole": True}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            cuprnn.load(path, **wrong)


@pytest.mark.parametrize(
    ("cell", "ensemble", "message"), [(LiGRU(), 0, "the cell LiGRU"), ("lstm", 2, "ensemble=2")]
)
def test_other_formats_refuse_by_name(cell, ensemble, message, path):
    w = cuprnn.init(cell, 6, 6, ensemble=ensemble)
    for layout in LAYOUTS:
        with pytest.raises(cuprnn.Unsupported, match=message):
            cuprnn.convert.to_arrays(w, layout)
    for format in ("safetensors", "npz", "onnx"):
        with pytest.raises(cuprnn.Unsupported, match=message):
            cuprnn.save(w, path, format)
    assert not path.exists()
    cuprnn.save(w, path)
    assert cuprnn.load(path, [0, 0]).spec == (w.spec, w.spec)


def test_what_could_not_be_loaded_is_not_saved(path):
    def step(w, x, h):
        for _ in range(10_001):
            h = np.tanh(h)
        return h

    with pytest.raises(cuprnn.Unsupported, match="too large"):
        cuprnn.save(cuprnn.init(Written(step), 2, 2), path)
    assert not path.exists()


@pytest.mark.parametrize(("cell", "ensemble"), [(ZOO["noisy"], 0), (LiGRU(), 2), ("gru", 2)], ids=str)
def test_the_commands(cell, ensemble, path, tmp_path):
    def command(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    w, name = cuprnn.init(cell, 5, 6, ensemble=ensemble), cell if cell == "gru" else type(cell).__name__
    cuprnn.save(w, path)
    assert f"{name} 5 -> 6" in command("inspect", path)
    (layer,) = json.loads(command("inspect", path, "--json"))["layers"]
    assert (layer["spec"]["cell"], layer["parameters"]) == (name, w.flat.size)

    x, y, expected = tmp_path / "x.npy", tmp_path / "y.npy", cuprnn.infer(w, X, seed=0)[0]
    np.save(x, X)
    command("run", path, "--input", x, "--output", y)
    assert_close(np.load(y), expected, "float32")
    np.save(y, expected + 1)
    assert "does not match" in command("run", path, "--input", x, "--expect", y, status=1)
    np.save(x, X[:, 0])
    command("run", path, "--input", x, "--output", y, "--force")
    assert_close(np.load(y), expected[..., 0, :], "float32")
    assert "nothing else differs" in command(
        "convert", path, tmp_path / "half.safetensors", "--dtype", "float16"
    )
    assert "cannot express" in command("convert", path, tmp_path / "w.onnx", status=1)


def stored(cell, path):
    w = cuprnn.init(cell, 5, 6)
    cuprnn.save(w, path)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()

    def write(fields):
        safetensors.numpy.save_file(dict(w), path, metadata | {"cuprnn_spec": json.dumps(fields)})

    fields = json.loads(metadata["cuprnn_spec"])
    del fields["traces"][0]["checksum"]  # as in the first files, so that the reader's own checks are reached
    return fields, write


# Node 0 of the cell's trace is x. The number n stands for the place of the first new node.
@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (lambda n: [["system", 0]], "no operation"),
        (lambda n: [["narrow", 0]], "no operation"),
        (lambda n: [["tanh", 0, 0]], "no operation"),
        (lambda n: [["tanh", n]], "integer from 0"),
        (lambda n: [["tanh", -1]], "integer from 0"),
        (lambda n: [["slice", 0, 1, "0); trap(", 2]], "integer"),
        (lambda n: [["slice", 0, 1, 0, 6]], "no part"),
        (lambda n: [["constant", "1; trap()", 1, 1]], "hexadecimal"),
        (lambda n: [["sum", 0, 0]], "across the batch"),
        (lambda n: [["transpose", 0]], "across the batch"),
        (lambda n: [["uniform", -64, 0, 6]], "integer from 0"),
        (lambda n: [["constant", "0x1", 1 << 20, 1 << 20]], "elements"),
        (lambda n: [["array", "", 1 << 14, 1 << 14]], "constant arrays"),
        (lambda n: [["array", "AAAA", 1, 2]], "decompress"),
        (lambda n: [["x"], *(["concatenate", n + i, n + i, 1] for i in range(40))], "parts"),
        (lambda n: [["tanh", 0]] * 10_000, "at most 10,000"),
    ],
)
def test_a_trace_that_is_wrong_or_too_large(nodes, message, path):
    fields, write = stored(LiGRU(), path)
    fields["traces"][0]["nodes"] += nodes(len(fields["traces"][0]["nodes"]))
    write(fields)
    with pytest.raises(FileError, match=f"w.safetensors.*{message}"):
        cuprnn.load(path)


@pytest.mark.parametrize("field", ["num_layers", "ensemble"])
@pytest.mark.parametrize("name", ["LiGRU", "no_parameters"])
def test_counts_that_the_arrays_do_not_bear_out(name, field, path):
    fields, write = stored(Written(lambda w, x, h: h) if name == "no_parameters" else LiGRU(), path)
    write(fields | {"input_size": 6, field: 10**9, "traces": [fields["traces"][0] | {"inputs": 6}]})
    with pytest.raises(FileError):
        cuprnn.load(path)


def test_a_damaged_trace_is_refused_or_runs(path):
    original, write = stored(ZOO["noisy"], path)
    chance, outcomes = random.Random(0), set()
    for _ in range(300):
        holder = fields = copy.deepcopy(original)
        while True:
            key = chance.choice(
                [*holder, *["traces", "nodes"] * 4] if isinstance(holder, dict) else range(len(holder))
            )
            if isinstance(holder, dict) and key not in holder:
                continue
            if not (isinstance(holder[key], list | dict) and holder[key] and chance.random() < 0.95):
                break
            holder = holder[key]
        holder[key] = chance.choice([0, 1, 2, 7, -1, 2**70, 0.5, True, None, "a b", "add", "max", [], {}])
        write(fields)
        try:
            w = cuprnn.load(path)
        except FileError:
            outcomes.add("refused")
        else:
            y, _, tape = cuprnn.forward(w, X, backend="reference")
            assert cuprnn.backward(tape, y)[1].shape == X.shape
            outcomes.add("ran")
    assert outcomes == {"refused", "ran"}
