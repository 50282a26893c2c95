"""What the back end works out on the host: refusals, cuts in time, the weights' map, the choice."""

import numpy as np
import pytest

import cuprnn
from cuprnn.backends.batch import Batch
from cuprnn.backends.cudnn import BACKEND, pieces, tuning, unfit_card
from cuprnn.backends.cudnn.descriptors import Algorithm, Net
from cuprnn.backends.cudnn.weight_space import Block, WeightSpace
from tests.support import random_case, task_of

LENGTHS = np.array([9, 7, 7, 3, 1, 0])
RAGGED = Batch(LENGTHS, None, 9)


def refusal(mode="train", cell="lstm", sequences=5, **settings):
    return BACKEND.refusal(task_of(random_case(cell, **settings), mode), sequences, 7)


def sequences(batch, rows):
    padded = batch.pad(rows.reshape(-1, 1))
    return [padded[:length, rank, 0].tolist() for rank, length in enumerate(batch.lengths)]


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({"mode": "trace"}, "each step"),
        ({"mask": True}, "mask"),
        ({"reset": True}, "reset"),
        ({"zoneout": 0.1}, "zoneout"),
        ({"recurrent_dropout": 0.1}, "recurrent_dropout"),
        ({"peephole": True}, "peephole"),
        ({"layer_norm": True}, "layer_norm"),
        ({"cell_clip": 1.0}, "cell_clip"),
        ({"activation": "relu"}, "activation='relu'"),
        ({"gate_activation": "hard_sigmoid_5"}, "gate_activation"),
        ({"cell": "gru", "reset_after": False}, "reset_after"),
    ],
)
def test_what_cudnn_lacks_is_refused_by_name(settings, word):
    assert word in refusal(**settings)


def test_what_can_be_mended_is_accepted(cudnn):
    settings = {"num_layers": 2, "bidirectional": True, "merge": "mul", "bias": "input", "proj_size": 5}
    assert refusal(learned_state=True, dropout=0.5, **settings) is None
    assert "at most 11,184,810 sequences" in refusal(sequences=12_000_000, **settings)


def test_newer_cudnns_have_dropped_volta():
    assert "9.10 is the last" in unfit_card(np.dtype("float32"), (9, 11, 0), 70)
    assert unfit_card(np.dtype("float32"), (9, 10, 2), 70) is None
    assert unfit_card(np.dtype("float32"), (9, 19, 0), 75) is None


def test_a_call_stays_within_32_bits():
    net = Net("lstm", 8, 1024, 1024, 1, 2, np.dtype("float16"), False)
    assert net.most_steps(1) == 65_535
    assert net.most_steps(256) == 1023  # 1,024 steps would be exactly 2**31 gates


def test_flip_reverses_each_sequence():
    rows = np.arange(RAGGED.rows)[:, None]
    assert sequences(RAGGED, pieces.flipped(RAGGED).taken(rows)) == [
        each[::-1] for each in sequences(RAGGED, rows)
    ]


@pytest.mark.parametrize("steps", [1, 3, 4, 8])
def test_stretches_hold_each_sequence_in_order(steps):
    rows, joined = np.arange(RAGGED.rows), [[] for _ in LENGTHS]
    for piece, span in pieces.divide(RAGGED, steps):
        assert piece.steps <= steps
        for whole, more in zip(joined, sequences(piece, rows[span]), strict=True):
            whole += more
    assert joined == sequences(RAGGED, rows)


@pytest.mark.parametrize("steps", [1, 3, 7, 8])
def test_the_tail_is_each_sequences_last_steps(steps):
    head, tail = pieces.head_and_tail(RAGGED, steps)
    rows = np.arange(1, RAGGED.rows + 1)[:, None]
    whole = sequences(RAGGED, rows)
    assert sequences(head, head.taken(rows)) == [each[:-steps] for each in whole]
    assert sequences(tail, tail.taken(rows)) == [each[-steps:] for each in whole]
    back = sequences(RAGGED, tail.put_back(tail.taken(rows)))
    assert back == [[0] * len(each[:-steps]) + each[-steps:] for each in whole]


def gru_space(order, **spec):
    """A GRU 2 → 2 whose four parameters lie in this order."""
    blocks, offset = [], 0
    for kind in order:
        for gate in range(3):
            blocks.append(Block(0, kind, gate, offset, 4 if "weight" in kind else 2))
            offset += blocks[-1].size
    w = cuprnn.init("gru", 2, 2, seed=0, **spec)
    return w, WeightSpace(w.spec, [(0, 0)], blocks, offset)


def test_weights_are_shared_only_where_the_layouts_agree():
    assert gru_space(["weight_ih", "weight_hh", "bias_ih", "bias_hh"])[1].shared
    order = ["weight_ih", "bias_ih", "weight_hh", "bias_hh"]
    w, space = gru_space(order)
    assert not space.shared
    assert (
        space.weights(w.flat, w.dtype).tolist()
        == np.concatenate([w[f"{kind}_l0"].ravel() for kind in order]).tolist()
    )


def test_a_missing_bias_is_zero_and_a_skipped_input_the_identity():
    w, space = gru_space(["weight_ih", "weight_hh", "bias_ih", "bias_hh"], skip_input=True, bias="recurrent")
    expected = [*[1, 0, 0, 1] * 3, *w["weight_hh_l0"].ravel(), *[0] * 6, *w["bias_hh_l0"]]
    assert space.weights(w.flat, w.dtype).tolist() == expected


def test_near_batch_sizes_share_a_timing():
    sizes = [1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 17, 64, 65, 252]
    assert list(map(tuning.size_class, sizes)) == [1, 2, 3, 4, 6, 6, 8, 12, 12, 16, 24, 64, 96, 256]


def test_one_timing_serves_every_length():
    known = {
        Algorithm.STANDARD: tuning.Cost.through(short=8 * 15, long=72 * 15),
        Algorithm.PERSIST_STATIC: tuning.Cost.through(short=130 + 8 * 2, long=130 + 72 * 2),
    }
    assert tuning.cheapest(known, 9) is Algorithm.STANDARD  # the lines cross at 10
    assert tuning.cheapest(known, 11) is Algorithm.PERSIST_STATIC
