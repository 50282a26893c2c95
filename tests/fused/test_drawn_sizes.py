"""Stacks of all sizes, run as the planner sees fit, against the float64 reference on the same GPU."""

import numpy as np
import pytest

from cuprnn import cells
from tests.support import FUSED, GPU_REFERENCE, assert_results_close, infer, named, random_case, run, widened

pytestmark = pytest.mark.gpu


def drawn_case(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def size(most):
        return int(np.exp(rng.uniform(0, np.log(most + 1))))

    steps, sequences = pick((1, size(300)), (size(30), size(2000)), (size(150), size(40)), (40, size(600)))
    settings = {
        "input_size": pick(size(300), 8 * size(40)),
        # With fewer, a gradient is a few sums that cancel, and the reference's own rounding nears the bound.
        "hidden_size": max(4, pick(size(300), 8 * size(40))),
        "num_layers": pick(1, 2, 3, 4),
        "bidirectional": pick(False, True),
        "precision": pick("float16", "bfloat16", "tf32", "float32"),
    }
    lengths = {"lengths": rng.integers(0, steps + 1, sequences)}
    options = {"mask": True}, {"reset": True}, {"ensemble": 2}, {"learned_state": True}, {"zoneout": 0.2}
    settings |= pick({}, {}, lengths) | pick({}, {}, {}, *options)
    cell = pick("lstm", "lstm", "gru", "gru", "rnn_tanh", cells.MGU(), cells.MinGRU())
    case = random_case(cell, steps=steps, size=sequences, data_seed=seed, **settings)
    return pick(case, case, case.but(state=None))


@pytest.mark.parametrize("seed", range(120))
def test_training_and_inference(seed):
    case = drawn_case(seed)
    exact = widened(case)
    assert_results_close(run(case, FUSED), run(exact, GPU_REFERENCE), case)
    assert_results_close(named(*infer(case.to(FUSED))), named(*infer(exact.to(GPU_REFERENCE))), case)
