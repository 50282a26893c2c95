"""The one-launch step against the float64 reference on the whole sequence."""

import numpy as np
import pytest

import cuprnn
from cuprnn.backends.fused import stepper
from tests.support import CPU, assert_results_close, host, infer, named, random_case, widened


@pytest.mark.parametrize(
    ("cell", "precision", "settings"),
    [
        ("lstm", "float32", {"peephole": True, "cell_clip": 0.7, "input_size": 70}),
        ("gru", "float16", {"bias": "recurrent", "num_layers": 1}),
        ("gru", "float32", {"reset_after": False}),
        ("rnn_relu", "bfloat16", {"skip_input": True, "input_size": 37, "num_layers": 2}),
    ],
)
def test_steps_equal_the_whole_sequence(target, cell, precision, settings):
    case = random_case(
        cell, precision=precision, steps=3, size=4, hidden_size=37, **{"num_layers": 3} | settings
    )
    expected = named(*infer(widened(case).to(CPU)))
    moved = case.to(target)
    assert stepper.refusal(moved.w, 4) is None
    step = stepper.Stepper(moved.w, *moved.state)
    y = np.stack([host(step(x_t)) for x_t in moved.x])
    assert_results_close(named(y, moved.state), expected, case)


@pytest.mark.parametrize(
    ("settings", "batch_size", "reason"),
    [
        ({"layer_norm": True}, 1, "layer norm"),
        ({"proj_size": 2}, 1, "projection"),
        ({}, 10**7, "small batches"),
    ],
)
def test_refusals(settings, batch_size, reason):
    assert reason in stepper.refusal(cuprnn.init("lstm", 4, 4, **settings), batch_size)
