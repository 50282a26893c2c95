"""The step kernel against the float64 reference on the whole sequence."""

import numpy as np
import pytest

import cuprnn
from cuprnn import cells
from cuprnn.backends.fused.stepper import StepKernel
from tests.support import CPU, assert_results_close, host, infer, named, random_case, widened


@pytest.mark.parametrize(
    ("cell", "precision", "settings"),
    [
        ("lstm", "float32", {"peephole": True, "cell_clip": 0.7, "input_size": 70}),
        ("gru", "float16", {"bias": "recurrent", "num_layers": 1}),
        ("gru", "float32", {"reset_after": False, "zoneout": 0.2}),
        ("rnn_relu", "bfloat16", {"skip_input": True, "input_size": 37, "num_layers": 2}),
        ("lstm", "float32", {"proj_size": 9}),
        (cells.CoRNN(), "float32", {"num_layers": 2}),
        (cells.LeakyRNN(), "float32", {"num_layers": 2}),
    ],
)
def test_steps_equal_the_whole_sequence(target, cell, precision, settings):
    case = random_case(
        cell, precision=precision, steps=3, size=4, hidden_size=37, **{"num_layers": 3} | settings
    )
    expected, moved = named(*infer(widened(case).to(CPU))), case.to(target)
    options = {"zoneout": settings.get("zoneout", 0.0), "seed": case.options["seed"]}
    stream = cuprnn.layers.Stream(moved.w, 4, state=moved.state, backend="stepper", **options)
    y = np.stack([host(stream(x_t)) for x_t in moved.x])
    assert stream.backend == "stepper"
    assert_results_close(named(y, stream.state), expected, case)


@pytest.mark.parametrize("has_state", [False, True])
def test_a_call_of_one_step_takes_it(target, has_state):
    case = random_case(precision="float16", steps=1, num_layers=2)
    case = case if has_state else case.but(state=None)
    assert_results_close(named(*infer(case.to(target))), named(*infer(widened(case).to(CPU))), case)


@pytest.mark.parametrize(
    ("settings", "batch_size", "reason"),
    [
        ({"layer_norm": True}, 1, "layer norm"),
        ({"ensemble": 2}, 1, "ensembles"),
        ({}, 10**7, "small batches"),
    ],
)
def test_refusals(program_on, settings, batch_size, reason):
    program = program_on(cuprnn.Spec("lstm", 4, 4, **settings), "float32", mode="infer")
    assert reason in StepKernel(program).stream_refusal(batch_size)
