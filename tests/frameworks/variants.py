"""Settings for `random_case` that between them use every field of `Spec` and every option."""

import numpy as np
import pytest

from cuprnn import cells
from tests import support

VARIANTS = {
    "plain": {"cell": "lstm"},
    "deep": {"cell": "lstm", "num_layers": 3, "bidirectional": True, "lengths": [3, 7, 0, 1, 5]},
    "flags": {"cell": "gru", "mask": True, "reset": True, "batch_first": True, "learned_state": True},
    "noise": {"cell": "lstm", "num_layers": 2, "dropout": 0.3, "recurrent_dropout": 0.2, "zoneout": 0.2},
    "last": {"cell": "gru", "output": "last", "bidirectional": True, "merge": "mul", "reset_after": False},
    "norm": {"cell": "lstm", "layer_norm": True, "peephole": True, "proj_size": 8, "bias": "input"},
    "clip": {"cell": "lstm", "cell_clip": 0.5, "activation": "softsign", "gate_activation": "hard_sigmoid_5"},
    "skip": {"cell": "rnn_tanh", "skip_input": True, "input_size": 24, "reverse": True},
}

BEYOND_BUILT_IN = {
    "own": {
        "cell": cells.SLSTM(),
        "num_layers": 2,
        "bidirectional": True,
        "learned_state": True,
        "reset": True,
    },
    "noisy": {"cell": cells.LeakyRNN(), "lengths": [3, 7, 0, 1, 5], "first_step": 3},
    "ensemble": {"cell": "lstm", "ensemble": 3, "num_layers": 2, "dropout": 0.3, "output": "last"},
    "apart": {"cell": cells.MGU(), "ensemble": 2, "shared": False, "mask": True, "batch_first": True},
}

over_variants = pytest.mark.parametrize("settings", VARIANTS.values(), ids=list(VARIANTS))


def _standardised(w, x, h):
    return np.tanh(_drive(w, (x - x.mean(axis=-1, keepdims=True)) / x.std(axis=-1, keepdims=True), h))


def _drive(w, x, h):
    return x @ w["W"].T + h @ w["R"].T


def _of_drive(function):
    return lambda w, x, h: np.tanh(function(_drive(w, x, h)))


# Steps in which a gradient of zero meets a slope that is not finite.
def _with_an_empty_row(w, x, h):
    rows = abs(w["R"]) * np.tri(6, k=-1)
    total = rows.sum(axis=1)
    return np.tanh(_drive(w, x, h) + np.where(total > 0, h @ (rows / total[:, None]).T, 0))


HAZARDS = {
    "masked 0 / 0": _standardised,
    "masked log": lambda w, x, h: np.tanh(_drive(w, np.log(np.abs(x * (x - 1))) / 8, h)),
    "root": _of_drive(lambda a: np.where(a > 1, np.sqrt(a), 1)),
    "elu": _of_drive(lambda a: np.where(a > 0, a, np.exp(a + 200 * (a > 0)) - 1)),
    "saturated": _of_drive(lambda a: np.exp(-np.exp(a + 200 * (a > 0)))),
    "root of zero": _of_drive(lambda a: np.sqrt((a + 1) * (a > 0))),
    "0 / 0 in a matrix": _with_an_empty_row,
    "gaps": lambda w, x, h: np.where(np.isnan(x[:, :1]), h, np.tanh(_drive(w, x, h))),
}


def hazardous_case(name):
    class Hazardous(cells.Cell):
        def parameters(self, inputs, hidden):
            return {"W": (hidden, inputs), "R": (hidden, hidden)}

        def step(self, w, x, h):
            return HAZARDS[name](w, x, h)

    sizes = {"steps": 3, "size": 4, "input_size": 5, "hidden_size": 6}
    mask = {"mask": True} if name.startswith("masked") else {}
    case = support.random_case(Hazardous(), precision="float32", **sizes, **mask)
    if name == "gaps":
        case.x[1, :2] = np.nan
    return case
