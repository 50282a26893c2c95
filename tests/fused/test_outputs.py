"""Several outputs in the persistent loop against the float64 reference, on the host and on a GPU."""

import numpy as np
import pytest

from tests.cells.outputs import Tapped
from tests.fused.families import FAMILIES
from tests.fused.test_generated import Bottleneck, checked_obstacle
from tests.fused.test_kernels import EVERY_OPTION, RAGGED
from tests.support import CPU, assert_results_close, named, random_case, run, train, widened

LSTM = {"output": ("c", "gates", "h")}


@pytest.mark.parametrize(
    ("family", "cell", "precision", "settings"),
    [
        ("cluster-specialised", "lstm", "float16", LSTM | {"hidden_size": 45, "bidirectional": True}),
        ("interleaved", "lstm", "float32", LSTM | EVERY_OPTION | {"num_layers": 2}),
        ("l2", "lstm", "bfloat16", LSTM | {"bidirectional": True, "merge": "mul", "ensemble": 2}),
        ("block", Tapped(), "float16", {"output": Tapped.taps, "mask": True}),
        ("scatter", Bottleneck(), "tf32", {"output": ("z",), "hidden_size": 43}),
    ],
)
def test_each_route(target, force, family, cell, precision, settings):
    force(FAMILIES[family])
    case = random_case(cell, precision=precision, **{"hidden_size": 48} | RAGGED | settings)
    assert checked_obstacle(case, target) is None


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
