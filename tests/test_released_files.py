"""What earlier releases saved still opens. The files stand for those that users hold: never write them again.

Weight files of each version are in `convert/test_save.py`.
"""

import importlib
import json
import operator
import pickle
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import cuprnn
from cuprnn.cli import main
from tests import released
from tests.support import COMPILED_CPU, CPU, assert_close, on

DATA = Path(__file__).parent / "data"
INTERFACE = json.loads((DATA / "interface_0.1.json").read_text())
X = np.ones((3, 1, 2), "float32")


@pytest.fixture
def w():
    """The weights that every file holds."""
    w = cuprnn.Weights.zeros(cuprnn.Spec("lstm", 2, 3, peephole=True))
    w.flat = np.sin(np.arange(w.flat.size))
    return w


def test_pickles_go_on_from_their_second_step(w):
    saved = pickle.loads((DATA / "objects_0.1.pickle").read_bytes())
    assert saved["weights"].spec == w.spec
    assert_close(saved["weights"].flat, w.flat, "float32")

    y, _, tape = cuprnn.forward(w, X[:2])
    assert_close(saved["layer"].grad.flat, cuprnn.backward(tape, np.ones_like(y))[0].flat, "float32")
    third = cuprnn.infer(w, X)[0][2]
    assert_close(saved["layer"](X[2:])[0][0], third, "float32")
    assert_close(saved["stream"](X[2]), third, "float32")


def test_a_whole_pytorch_module(w):
    torch = pytest.importorskip("torch")
    module = torch.load(DATA / "module_0.1.pt", weights_only=False)
    y, _ = module(torch.ones(1, 3, 2))
    assert_close(y.detach().numpy()[0], cuprnn.infer(w, X)[0][:, 0], "float32")


def test_a_report_of_the_benchmark():
    path = DATA / "bench_version_1.json"
    result = CliRunner().invoke(main, ["bench", "--from", str(path), "--json"], catch_exceptions=False)
    assert json.loads(result.stdout) == json.loads(path.read_text())


@pytest.mark.parametrize("name", ["cuprnn", "cuprnn.layers", "cuprnn.packing", "cuprnn.torch", "cuprnn.jax"])
def test_pickles_name_public_classes_by_a_public_module(name):
    if name.endswith(("torch", "jax")):
        pytest.importorskip(name.partition(".")[2])
    package = importlib.import_module(name)
    classes = [value for each in package.__all__ if isinstance(value := getattr(package, each), type)]
    assert classes
    for each in classes:
        assert "._" not in each.__module__
        assert pickle.loads(pickle.dumps(each)) is each


def test_pickles_of_plain_values(w):
    saved = pickle.loads((DATA / "values_0.1.pickle").read_bytes())
    assert {w.spec: "found"}[saved["spec"]] == "found"
    assert vars(saved["spec"]) == vars(w.spec)
    assert saved["half"].flat.tobytes() == w.to(dtype="bfloat16").flat.tobytes()
    for part, expected in zip(cuprnn.infer(w, saved["packed"])[1], saved["state"], strict=True):
        assert_close(part, expected, "float32")


@pytest.mark.parametrize("name", ["own", "catalogue"])
def test_pickles_of_own_cells(name):
    w, expected = pickle.loads((DATA / "cells_0.1.pickle").read_bytes())[name]
    assert isinstance(w.spec.cell, cuprnn.cells.LeakyRNN) == (name == "catalogue")
    assert_close(released.results_of(w), expected, "float64")


@pytest.mark.parametrize("overrides", [{}, {"cell": released.Own()}], ids=["trace", "class"])
def test_a_stored_trace(overrides):
    saved, expected = pickle.loads((DATA / "cells_0.1.pickle").read_bytes())["own"]
    w = cuprnn.load(DATA / "cell_0.1.safetensors", **overrides)
    assert w.spec == saved.spec and isinstance(w.spec.cell, released.Own) == bool(overrides)
    assert_close(released.results_of(w), expected, "float64")


def test_a_pickle_of_jax_parameters(w):
    jax = pytest.importorskip("jax")
    params = pickle.loads((DATA / "params_0.1.pickle").read_bytes())
    assert_close(jax.jit(cuprnn.jax.apply)(params, X)[0], cuprnn.infer(w, X)[0], "float32")


@on(CPU, COMPILED_CPU)
def test_a_seed_keeps_its_weights_and_masks(target):
    found = released.seeded(backend=target.backend)
    with np.load(DATA / "seeded_0.1.npz") as saved:
        assert found.keys() == set(saved)
        for name, expected in saved.items():
            if name.endswith(" w"):
                np.testing.assert_array_equal(found[name], expected)
            assert_close(found[name], expected, "float64", name)


@pytest.mark.parametrize("module", released.MODULES)
def test_every_call_that_worked_still_does(module):
    if module in (".torch", ".jax"):
        pytest.importorskip(module[1:])
    package = importlib.import_module(f"cuprnn{module}")
    for name, old in INTERFACE["modules"][module].items():
        new = released.parameters_of(operator.attrgetter(name)(package))
        assert old is None or not _lost(old, new), f"{name} has lost {_lost(old, new)}"


def _lost(old, new):
    """The parameters that moved or changed their default, and new ones that a call must pass."""
    kinds, defaults = ({each[0]: each[field] for each in new} for field in (1, 2))
    lost = [name for name, kind, default in new if kind[0] != "V" and default is None]
    lost = [name for name in lost if name not in [each[0] for each in old]]
    for place, (name, kind, default) in enumerate(old):
        if kind[0] == "V":
            is_kept = kind in kinds.values()
        else:
            in_place = kind == "KEYWORD_ONLY" or [each[0] for each in new[place : place + 1]] == [name]
            is_kept = in_place and kinds.get(name) in (kind, "POSITIONAL_OR_KEYWORD")
            is_kept = is_kept and default in (None, defaults[name])
        lost += [] if is_kept else [name]
    return lost


def test_the_check_of_signatures_sees_a_break():
    old = released.parameters_of(lambda a, b=1, *, c=2: None)
    assert not _lost(old, released.parameters_of(lambda a, b=1, d=0, *, e=0, c=2: None))
    for broken in (
        lambda a, d=0, b=1, *, c=2: 0,
        lambda a, b=1, *, c=3: 0,
        lambda a, b=1, *, c=2, e: 0,
        lambda a: 0,
    ):
        assert _lost(old, released.parameters_of(broken))


def test_every_flag_of_the_command_is_still_there():
    found = released.flags()
    for command, flags in INTERFACE["flags"].items():
        assert set(flags) <= set(found[command])
