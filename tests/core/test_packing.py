import numpy as np
import pytest

import cuprnn
from cuprnn import PackedSequence
from tests.support import assert_same_bits, dtype_of, host, on_both_devices

LENGTHS = [2, 0, 3, 2]


def sequences(target, trailing=(3,), dtype="float32", lengths=LENGTHS):
    rng = np.random.default_rng(0)
    return [target.put(rng.integers(1, 99, (n, *trailing)).astype(dtype_of(dtype))) for n in lengths]


@on_both_devices
def test_the_packed_order(target):
    p = cuprnn.pack_sequence([target.put(np.array(seq, int)) for seq in ([1, 2], [], [3, 4, 5], [6, 7])])
    assert p.data.tolist() == [3, 1, 6, 4, 2, 7, 5]
    assert [field.tolist() for field in p[1:]] == [[3, 3, 1], [2, 0, 3, 1], [1, 3, 0, 2]]


@on_both_devices
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    ("trailing", "dtype"),
    [
        ((), "int64"),
        ((3,), "bfloat16"),
        ((2, 4), "float32"),
        ((5,), "uint8"),
        ((3,), "int32"),
        ((0,), "float64"),
    ],
    ids=str,
)
@pytest.mark.parametrize("lengths", [LENGTHS, [0, 0], [1], [3, 0, 1] * 4], ids=str)
def test_round_trips(lengths, trailing, dtype, batch_first, target):
    seqs = sequences(target, trailing, dtype, lengths)
    expected = np.full((len(lengths), max(lengths), *trailing), 100.0)
    for row, seq in zip(expected, seqs, strict=True):
        row[: len(seq)] = host(seq)
    x, found = cuprnn.pad_sequence(iter(seqs), batch_first=batch_first, padding_value=100)
    assert (type(x), x.dtype, found.tolist()) == (type(seqs[0]), seqs[0].dtype, lengths)
    assert_same_bits(x, expected if batch_first else expected.swapaxes(0, 1))

    for seq, again in zip(seqs, cuprnn.unpad_sequence(x, lengths, batch_first=batch_first), strict=True):
        assert_same_bits(again, seq)
    p = cuprnn.pack_padded_sequence(x, lengths, batch_first=batch_first)
    assert_same_bits(p.data, cuprnn.pack_sequence(seqs).data)
    assert_same_bits(cuprnn.pad_packed_sequence(p, batch_first=batch_first, padding_value=100)[0], x)


@on_both_devices
def test_total_length_and_padding_with_nan(target):
    p = cuprnn.pack_sequence(sequences(target))
    x, lengths = cuprnn.pad_packed_sequence(p, total_length=5, padding_value=np.nan)
    assert (np.isnan(host(x)) == (np.arange(5)[:, None, None] >= lengths[:, None])).all()
    assert_same_bits(cuprnn.pack_padded_sequence(x, lengths).data, p.data)


def test_a_packed_sequence_made_by_hand():
    data, sizes = np.arange(1.0, 6.0), [3, 2]
    assert cuprnn.pad_packed_sequence(PackedSequence(data, sizes))[0].tolist() == [[1, 2, 3], [4, 5, 0]]
    # The two longest tie, and come in the opposite order to a stable sort's.
    for indices in ({"sorted_indices": [2, 0, 1]}, {"unsorted_indices": [1, 2, 0]}):
        x, lengths = cuprnn.pad_packed_sequence(PackedSequence(data, sizes, **indices))
        assert (x.tolist(), lengths.tolist()) == ([[2, 3, 1], [5, 0, 4]], [2, 1, 2])

    w = cuprnn.init("gru", 1, 3, dtype="float64", seed=0)
    p = PackedSequence(data[:, None], sizes, [2, 0, 1])
    y, state = cuprnn.infer(w, p)
    expected_y, expected_state = cuprnn.infer(w, x[..., None], lengths=lengths)
    np.testing.assert_allclose(cuprnn.pad_packed_sequence(y)[0], expected_y, atol=1e-12)
    np.testing.assert_allclose(state.h, expected_state.h, atol=1e-12)


def test_writing_to_results_does_not_change_later_ones():
    x = np.ones((3, 4, 1))
    p = cuprnn.pack_padded_sequence(x, LENGTHS)
    expected = [field.tolist() for field in p]
    cuprnn.pad_packed_sequence(p)[1].fill(0)
    for field in p:
        field.fill(0)
    again = cuprnn.pack_padded_sequence(x, LENGTHS)
    assert [field.tolist() for field in again] == expected
    assert cuprnn.pad_packed_sequence(again)[1].tolist() == LENGTHS


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (([2, 3],), "never rise"),
        (([5, 0],), "positive"),
        (([2, 2],), "add up to 4 rows"),
        (([3, 2], [0, 0, 1]), "permutation"),
        (([3, 2], [1, 0]), "at least 3"),
        (([3, 2], [1, 2, 0], [1, 2, 0]), "inverse"),
    ],
)
def test_an_impossible_packed_sequence(fields, message):
    p = PackedSequence(np.ones((5, 2), "float32"), *fields)
    with pytest.raises(ValueError, match=message):
        cuprnn.pad_packed_sequence(p)
    with pytest.raises(ValueError, match=message):
        cuprnn.infer(cuprnn.init("gru", 2, 3), p)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cuprnn.pad_sequence([]), ValueError, "at least one sequence"),
        (lambda: cuprnn.pad_sequence([[1, 2]]), TypeError, r"seqs\[0\] must be a NumPy or CuPy array"),
        (lambda: cuprnn.pad_sequence([np.ones((2, 3)), np.ones((2, 4))]), ValueError, r"\(length, 3\)"),
        (lambda: cuprnn.pack_sequence([np.ones(2), np.ones(2, "float32")]), TypeError, r"\[1\] is float32"),
        (lambda: cuprnn.pack_padded_sequence(np.ones(3), [1]), ValueError, "time and a batch axis"),
        (lambda: cuprnn.unpad_sequence(np.ones((3, 1)), [4]), ValueError, r"lengths\[0\] is 4"),
        (lambda: cuprnn.pad_packed_sequence(np.ones(3)), TypeError, "PackedSequence"),
        (lambda: cuprnn.pad_packed_sequence(PackedSequence(np.ones(2), [1, 1]), 1), ValueError, "at least 2"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
