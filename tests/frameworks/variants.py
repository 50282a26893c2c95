"""Settings for `random_case` that between them use every field of `Spec` and every option."""

import pytest

from cuprnn import cells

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
