import dataclasses

import numpy as np
import pytest

from cuprnn import Spec

BOTH = {"num_layers": 2, "bidirectional": True}


def spec(cell="lstm", input_size=3, hidden_size=4, **fields):
    return Spec(cell, input_size, hidden_size, **fields)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"bias": True}, {"bias": "both"}),
        ({"bias": False}, {"bias": "none"}),
        ({"activation": "tanh", "gate_activation": "sigmoid"}, {}),
        ({"cell": "rnn_tanh", "activation": "relu"}, {"cell": "rnn_relu"}),
        ({"cell": "rnn_relu", "activation": "tanh"}, {"cell": "rnn_tanh"}),
        ({"cell": "rnn_relu", "activation": "softsign"}, {"cell": "rnn_tanh", "activation": "softsign"}),
        ({"merge": "sum"}, {}),
        ({"merge": ["sum", "sum"], **BOTH}, {"merge": "sum", **BOTH}),
        ({"merge": ["sum", "mul"], **BOTH}, {"merge": ("sum", "mul"), **BOTH}),
        ({"layer_norm_eps": 0.1}, {}),
        (
            {"hidden_size": np.int32(4), "peephole": np.True_, "cell_clip": 2},
            {"peephole": True, "cell_clip": 2.0},
        ),
    ],
    ids=str,
)
def test_equal_functions_have_equal_specs(one, other):
    assert spec(**one) == spec(**other)
    assert hash(spec(**one)) == hash(spec(**other))
    assert repr(spec(**one)) == repr(spec(**other))


def test_a_spec_is_frozen_and_its_repr_rebuilds_it():
    made = spec(merge=["mul", "concat"], proj_size=2, layer_norm=True, layer_norm_eps=0.1, **BOTH)
    assert eval(repr(made)) == made
    assert repr(spec()) == "Spec(cell='lstm', input_size=3, hidden_size=4)"
    assert dataclasses.replace(made, proj_size=0) != made
    with pytest.raises(dataclasses.FrozenInstanceError):
        made.hidden_size = 5


def test_widths_follow_the_projection_and_each_layers_merge():
    made = spec(
        hidden_size=8, proj_size=5, num_layers=3, bidirectional=True, merge=("concat", "sum", "concat")
    )
    assert [made.layer_input_size(layer) for layer in range(3)] == [3, 10, 5]
    assert (made.output_size, made.state_size, made.directions, made.num_gates) == (10, 5, 2, 4)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"cell": "LSTM"}, ValueError, "cell must be one of 'lstm'.*got 'LSTM'"),
        ({"input_size": -1}, ValueError, "input_size must be at least 0"),
        ({"hidden_size": 4.0}, TypeError, "hidden_size must be an integer"),
        ({"num_layers": True}, TypeError, "num_layers must be an integer"),
        ({"bidirectional": "no"}, TypeError, "bidirectional must be True or False"),
        ({"bidirectional": True, "reverse": True}, ValueError, "single direction"),
        ({"merge": "ave"}, ValueError, "merge must be one of"),
        ({"merge": ["sum"], **BOTH}, ValueError, "one per layer"),
        ({"bias": None}, ValueError, "bias must be one of"),
        ({"proj_size": 4}, ValueError, "below hidden_size"),
        ({"cell": "gru", "proj_size": 2}, ValueError, "proj_size is for an LSTM"),
        ({"cell": "gru", "peephole": True}, ValueError, "peephole is for an LSTM"),
        ({"cell": "gru", "cell_clip": 1}, ValueError, "cell_clip is for an LSTM"),
        ({"reset_after": False}, ValueError, "is for a GRU"),
        ({"cell": "gru", "reset_after": False, "layer_norm": True}, ValueError, "needs reset_after"),
        ({"skip_input": True}, ValueError, "input_size must equal hidden_size"),
        ({"activation": "hard_sigmoid"}, ValueError, "'hard_sigmoid_5', 'hard_sigmoid_6'"),
        ({"cell": "rnn_tanh", "gate_activation": "relu"}, ValueError, "has no gates"),
        ({"cell_clip": 0}, ValueError, "cell_clip must be above 0"),
        ({"layer_norm_eps": float("nan")}, ValueError, "layer_norm_eps must be finite"),
    ],
    ids=str,
)
def test_bad_fields(fields, error, message):
    with pytest.raises(error, match=message):
        spec(**fields)
