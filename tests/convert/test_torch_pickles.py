"""Pickles that today's PyTorch does not write: those of old versions, and those that mean harm."""

import pickle
import struct
from pathlib import Path

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import FileError, tensors


def value(plain):
    """The opcodes that push a plain value."""
    return pickle.dumps(plain, 2)[2:-1]


def python_2_text(text):
    return b"U" + bytes([len(text)]) + text.encode()


def tensor(offset, shape, strides, view=None):
    """As PyTorch 0.3 wrote one that lay on a GPU."""
    storage = python_2_text("storage") + b"ctorch.cuda\nFloatStorage\n" + python_2_text("17")
    storage = b"(" + storage + python_2_text("cuda:0") + value(8) + value(view) + b"tQ"
    return (
        b"ctorch._utils\n_rebuild_tensor\n(" + storage + value(offset) + value(shape) + value(strides) + b"tR"
    )


@pytest.fixture
def legacy(tmp_path):
    """A legacy file with these opcodes and the one storage 0, 1, ... 7."""

    def write(opcodes, count=8):
        pickles = [value(0x1950A86A20F9469CFC6C), value(1001), value({}), opcodes, value(["17"])]
        data = b"".join(b"\x80\x02" + one + b"." for one in pickles)
        (tmp_path / "old.pt").write_bytes(data + struct.pack("<q8f", count, *range(8)))
        return tmp_path / "old.pt"

    return write


def test_python_2_with_a_parameter_and_a_storage_view(legacy):
    parameter = b"ctorch.nn.parameter\nParameter\n)\x81(" + tensor(0, (2, 1), (1, 1)) + b"NN\x88\x89tb"
    pairs = {"weight_ih_l0": parameter, "weight_hh_l0": tensor(1, (2, 2), (2, 1), view=("18", 3, 5))}
    items = b"".join(b"](" + python_2_text(name) + opcodes + b"e" for name, opcodes in pairs.items())
    w = cuprnn.load(legacy(b"ccollections\nOrderedDict\n](" + items + b"e\x85R"), cell="rnn_tanh")
    assert w["weight_ih_l0"].tolist() == [[0], [1]] and w["weight_hh_l0"].tolist() == [[4, 5], [6, 7]]


@pytest.mark.parametrize(
    ("opcodes", "cause"),
    [
        (tensor(5, (4,), (1,)), "needs 16 bytes at offset 20"),
        (tensor(0, (3,), (4,)), "needs 36 bytes"),
        (tensor(-1, (2,), (1,)), "impossible"),
        (tensor(4, (2,), (-1,)), "impossible"),
        (tensor(0, (2, 2), (1,)), "2 axes but 1 strides"),
        (tensor(0, (10**6, 10**6), (0, 0)), "would expand"),
        (b"(" + tensor(0, (10**7,), (0,)) * 2 + b"l", "would expand"),
        (b"\x8e" + struct.pack("<Q", 2**40), "past the end"),
        (b"(" + tensor(0, (1,), (1,)) + b"]" * 5000 + b"a" * 4999 + b"l", "nest deeper"),
    ],
    ids=lambda argument: argument if isinstance(argument, str) else "",
)
def test_sizes_are_checked_against_the_file(legacy, opcodes, cause):
    with pytest.raises(FileError, match=cause):
        tensors(legacy(opcodes))


def test_a_storage_longer_than_the_file(legacy):
    with pytest.raises(FileError, match="storage 17 needs"):
        tensors(legacy(tensor(0, (1,), (1,)), count=9))


def test_nothing_is_called(tmp_path, random_weights):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    w = random_weights("gru")
    (tmp_path / "model").write_bytes(pickle.dumps({"trap": Trap(), Trap(): 1, "rnn": dict(w)}))
    np.testing.assert_array_equal(cuprnn.load(tmp_path / "model", "rnn").flat, w.flat)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_cycles_and_shared_values_are_visited_once(tmp_path, protocol):
    tree = [np.arange(3.0)]
    tree.append(tree)
    for _ in range(60):
        tree = (tree, tree)
    (tmp_path / "model").write_bytes(pickle.dumps(tree, protocol))
    assert [array.tolist() for array in tensors(tmp_path / "model").values()] == [[0, 1, 2]]
