"""The step kernel against the float64 reference on the whole sequence."""

import numpy as np
import pytest

import cuprnn
from cuprnn import cells
from cuprnn.backends.fused import step
from cuprnn.backends.fused.runtime import gpu as gpus
from cuprnn.backends.fused.step import StepKernel
from tests.support import CPU, assert_results_close, host, infer, named, random_case, widened


@pytest.mark.parametrize(
    ("cell", "precision", "settings"),
    [
        ("lstm", "float32", {"peephole": True, "cell_clip": 0.7, "input_size": 70}),
        pytest.param("gru", "float16", {"bias": "recurrent", "num_layers": 1}, marks=pytest.mark.sample),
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


@pytest.fixture
def files_launched(monkeypatch, target):
    gpu, files = gpus.named("cuda:0"), []
    function = gpu.function
    cuprnn.clear_cache()
    monkeypatch.setattr(gpu, "function", lambda kernel: files.append(kernel.source.file) or function(kernel))
    return files


def misaligned(array, target):
    return target.put(np.concatenate([array.ravel()[:1], array.ravel()]))[1:].reshape(array.shape)


def check_one_step(case, moved):
    assert_results_close(named(*infer(moved)), named(*infer(widened(case).to(CPU))), case)


@pytest.mark.parametrize("has_state", [False, True])
def test_a_call_of_one_step_takes_it(target, files_launched, has_state):
    case = random_case(precision="float16", steps=1, num_layers=2)
    case = case if has_state else case.but(state=None)
    check_one_step(case, case.to(target))
    assert set(files_launched) == {"step.cu"}


@pytest.mark.parametrize(
    ("cell", "precision", "settings"),
    [
        pytest.param("lstm", "bfloat16", {"input_size": 136, "hidden_size": 24}, marks=pytest.mark.sample),
        ("gru", "float16", {"input_size": 7, "hidden_size": 19, "zoneout": 0.2}),
        ("lstm", "tf32", {"input_size": 70, "hidden_size": 20, "peephole": True}),
        ("rnn_relu", "tf32", {"input_size": 12, "hidden_size": 12, "skip_input": True}),
        (cells.MinGRU(), "float16", {"input_size": 16, "hidden_size": 16}),
    ],
)
def test_a_larger_batch_takes_the_tensor_cores(
    target, files_launched, monkeypatch, cell, precision, settings
):
    if not gpus.named("cuda:0").limits.has_mma:
        pytest.skip("this GPU has no MMA")
    monkeypatch.setattr(step, "_MOST_CALL_READS", 0)
    case = random_case(cell, precision=precision, steps=1, size=19, num_layers=2, **settings)
    check_one_step(case, case.to(target))
    moved = case.but(state=None).to(target)
    check_one_step(case.but(state=None), moved.but(x=misaligned(case.x, target)))
    assert set(files_launched) == {"step_mma.cu"}


@pytest.mark.parametrize(
    ("settings", "batch_size", "reason"),
    [
        ({"layer_norm": True}, 1, "layer norm"),
        ({"ensemble": 2}, 1, "ensembles"),
        ({}, 10**7, "small batches"),
    ],
)
def test_refusals(planner_on, settings, batch_size, reason):
    planner = planner_on(cuprnn.Spec("lstm", 4, 4, **settings), "float32", mode="infer")
    assert reason in StepKernel(planner).stream_refusal(batch_size)
