import numpy as np
import pytest

from cuprnn.convert import reorder_gates
from tests.support import host, on_both_devices


def spelled(letters):
    return np.repeat([ord(letter) for letter in letters], 5)


@pytest.mark.parametrize(
    ("layout", "letters"),
    [("cudnn", "ifgo"), ("keras", "ifgo"), ("onnx", "iofg"), ("dl4j", "gfoi"), ("torch-rnn", "ifog")],
)
def test_lstm_orders(layout, letters):
    np.testing.assert_array_equal(reorder_gates(spelled("ifgo"), "torch", layout), spelled(letters))
    np.testing.assert_array_equal(reorder_gates(spelled(letters), layout, "ofig"), spelled("ofig"))


def test_a_gru_is_told_by_its_letters_its_length_or_cell():
    np.testing.assert_array_equal(reorder_gates(spelled("zrn"), "onnx", "torch"), spelled("rzn"))
    swapped = np.r_[4:8, 0:4, 8:12]
    np.testing.assert_array_equal(reorder_gates(np.arange(12), "keras", "rzn"), swapped)
    np.testing.assert_array_equal(reorder_gates(np.arange(12), "keras", "torch", cell="gru"), swapped)


@on_both_devices
def test_any_axis_and_a_copy(target):
    a = target.put(np.arange(16.0).reshape(2, 8))
    moved = reorder_gates(a, "dl4j", "cudnn", axis=-1)
    assert type(moved) is type(a)
    np.testing.assert_array_equal(host(moved), host(a)[:, [6, 7, 2, 3, 0, 1, 4, 5]])
    reorder_gates(a, "torch", "torch", axis=1)[...] = 0
    assert host(a).sum() == 120


@pytest.mark.parametrize(
    ("size", "src", "dst", "options", "message"),
    [
        (8, "IFOG", "torch", {}, "gfoi"),
        (8, "iffo", "torch", {}, "src must be"),
        (8, "ifgo", "rzn", {}, "not both orders"),
        (7, "torch", "onnx", {}, "equal blocks"),
        (8, "torch", "onnx", {"axis": 1}, "axis must be"),
        (9, "dl4j", "torch", {"cell": "gru"}, "not both orders"),
    ],
)
def test_bad_arguments(size, src, dst, options, message):
    with pytest.raises(ValueError, match=message):
        reorder_gates(np.zeros(size), src, dst, **options)
