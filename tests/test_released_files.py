"""What earlier releases saved still opens. The files stand for those that users hold: never write them again.

Weight files of each version are in `convert/test_save.py`.
"""

import importlib
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import cuprnn
from cuprnn.cli import main
from tests.support import assert_close

DATA = Path(__file__).parent / "data"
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
