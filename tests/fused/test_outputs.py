"""Outputs and given values in the persistent loop against the reference, on the host and on a GPU."""

import numpy as np
import pytest

from tests.cells.outputs import Conditioned, Styled, Tapped
from tests.core.tensor_cells import Generator
from tests.fused.conftest import on_gpu
from tests.fused.families import FAMILIES
from tests.fused.test_generated import checked_obstacle
from tests.fused.test_kernels import EVERY_OPTION, RAGGED
from tests.support import CPU, assert_results_close, named, random_case, run, train, widened

LSTM = {"output": ("c", "gates", "h")}


@pytest.mark.parametrize(
    ("family", "cell", "precision", "settings"),
    [
        on_gpu("cluster-specialised", "lstm", "float16", LSTM | {"hidden_size": 45, "bidirectional": True}),
        on_gpu("interleaved", "lstm", "float32", LSTM | EVERY_OPTION),
        on_gpu("l2", "lstm", "bfloat16", LSTM | {"bidirectional": True, "merge": "mul", "ensemble": 2}),
        ("block", Tapped(), "float16", {"output": Tapped.taps, "mask": True}),
    ],
)
def test_each_route(target, force, family, cell, precision, settings):
    force(FAMILIES[family])
    case = random_case(cell, precision=precision, **{"hidden_size": 48} | RAGGED | settings)
    assert checked_obstacle(case, target) is None


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [1, 40])
def test_in_the_callers_arrays(target, steps):
    """Nothing is packed, so no copy stands between. One gradient is missing, and one is misaligned."""
    settings = {"input_size": 8, "hidden_size": 13, "steps": steps, "size": 3, "bidirectional": steps == 1}
    case = random_case(precision="float16", **settings, **LSTM)
    assert checked_obstacle(case, target) is None

    case.dy[0] = np.zeros_like(case.dy[0])
    placed = case.to(target)
    shifted = target.put(np.empty(case.dy[1].size + 1, "float16"))[1:].reshape(case.dy[1].shape)
    shifted[...] = placed.dy[1]
    results = named(*train(placed.but(dy=[None, shifted, placed.dy[2]])))
    assert_results_close(results, run(widened(case), CPU), case)


DEEP = RAGGED | {"num_layers": 2, "bidirectional": True, "mask": True, "dropout": 0.2, "ensemble": 2}


@pytest.mark.parametrize(
    ("cell", "precision", "settings"),
    [
        on_gpu(Conditioned(), "float32", DEEP | {"without_batch": ("film",)}),
        on_gpu(Conditioned(), "float16", {"input_size": 0, "hidden_size": 37, "without_batch": ("gain",)}),
        (Styled(), "bfloat16", RAGGED | {"bidirectional": True}),
        on_gpu(
            Generator(), "float32", RAGGED | {"input_size": 0, "output": ("sample", "mean"), "mask": True}
        ),
        on_gpu(Generator(), "float16", {"input_size": 0, "num_layers": 2}),
    ],
)
def test_given_values_and_no_input(target, cell, precision, settings):
    assert checked_obstacle(random_case(cell, precision=precision, **settings), target) is None


@pytest.mark.gpu
def test_a_nan_in_an_idle_sequences_given_value_reaches_no_gradient(target):
    mask = np.ones((7, 5), bool) & [True, False, True, True, True]
    case = random_case(Styled(), precision="float32", mask=mask)
    expected = run(widened(case), CPU)
    case.options["given"]["style"][1] = np.nan
    assert_results_close(run(case, target), expected, case)
