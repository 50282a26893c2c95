"""The 44 sums that NVIDIA's RNN sample and cudnn.torch publish."""

import json

import numpy as np
import pytest

import cuprnn
from tests.support import CELLS, CPU, CUDNN, Case, on, run

PUBLISHED_NAMES = {"y": "y", "hy": "h", "cy": "c", "dx": "dx", "dhx": "dh", "dcx": "dc", "dw": "dw"}


@pytest.fixture(scope="module")
def sample(shared):
    found = json.loads((shared / "cudnn_sample_checksums.json").read_text())
    assert sum(len(case["published"]) for case in found["cases"]) == 44
    return found


@on(CPU, CUDNN)
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("cell", CELLS)
def test_published_sums(sample, cell, bidirectional, target):
    setup, wanted = sample["setup"], (cell.removeprefix("rnn_"), bidirectional)
    (published,) = (case for case in sample["cases"] if (case["cell"], case["bidirectional"]) == wanted)
    spec = cuprnn.Spec(
        cell, setup["input_size"], setup["hidden_size"], setup["num_layers"], bidirectional=bidirectional
    )
    w = cuprnn.Weights.zeros(spec, dtype="float64")
    assert w.flat.size == published["n_params"]
    for name in w:
        per_matrix = 1 if name.startswith("bias") else spec.num_gates / w[name].size
        w[name] = 1 / w.flat.size if published["init"] == "uniform" else per_matrix

    # All sequences are the same, so on the CPU one stands for the batch.
    steps, size = setup["seq_length"], 1 if target is CPU else setup["batch"]
    part = np.ones((spec.num_layers * spec.directions, size, spec.hidden_size))
    state = cuprnn.State(part, part if cell == "lstm" else None)
    x, dy = (np.ones((steps, size, width)) for width in (spec.input_size, spec.output_size))
    results = run(Case("float64", w, x, state, dy, state, {}), target)

    for name, expected in published["published"].items():
        total = sum(
            value.sum() for key, value in results.items() if key.split(".")[0] == PUBLISHED_NAMES[name]
        )
        assert total * setup["batch"] / size == pytest.approx(expected, rel=sample["rtol_float64"]), name
