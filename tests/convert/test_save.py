import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import cuprnn
from tests.support import CELLS, host, on_both_devices

EVERYTHING = {
    "num_layers": 2,
    "bidirectional": True,
    "merge": ("sum", "concat"),
    "bias": "input",
    "proj_size": 2,
    "learned_state": True,
    "activation": "softsign",
    "gate_activation": "hard_sigmoid_5",
    "peephole": True,
    "cell_clip": 1.5,
    "layer_norm": True,
    "layer_norm_eps": 1e-3,
}

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "w.safetensors"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    ("cell", "spec"),
    [
        ("lstm", EVERYTHING),
        ("gru", {"reset_after": False, "reverse": True}),
        ("rnn_relu", {"skip_input": True}),
    ],
)
def test_the_own_format_keeps_everything(path, cell, spec, dtype, random_weights):
    w = random_weights(cell, 5, 5, dtype=dtype, **spec)
    cuprnn.save(w, path)
    back = cuprnn.load(path)
    assert (back.spec, back.dtype, back.flat.tobytes()) == (w.spec, w.dtype, w.flat.tobytes())
    assert back.flat.flags.writeable and os.listdir(path.parent) == [path.name]


def test_version_1_still_opens():
    """The file stands for those that users hold: never write it again."""
    w = cuprnn.load(Path(__file__).parent / "data" / "version_1.safetensors")
    assert w.spec == cuprnn.Spec("lstm", 2, 3, **EVERYTHING)
    for index, name in enumerate(sorted(w)):
        np.testing.assert_array_equal(w[name].ravel(), index + np.arange(w[name].size) / 64)


@on_both_devices
def test_from_and_to_a_device(path, target, random_weights):
    w = target.put(random_weights("gru"))
    cuprnn.save(w, str(path))
    back = cuprnn.load(str(path), device=target.device, dtype="float32")
    assert (back.device, back.dtype) == (w.device, "float32")
    np.testing.assert_array_equal(host(back.flat), host(w.flat).astype("float32"))


@pytest.mark.parametrize(
    ("version", "fields", "message"),
    [
        ("2", {}, "version 2.*Upgrade"),
        ("1", {"telepathy": True}, "'telepathy'.*Upgrade"),
        ("one", {}, "lacks a format version"),
        ("1", {"hidden_size": 10**9}, "must have shape"),
        ("1", {"num_layers": 10**9}, "only 4 arrays"),
    ],
)
def test_metadata_that_is_newer_or_wrong(path, version, fields, message, random_weights):
    spec = json.dumps({"cell": "gru", "input_size": 3, "hidden_size": 5} | fields)
    metadata = {"cuprnn_format_version": version, "cuprnn_spec": spec}
    safetensors.numpy.save_file(dict(random_weights("gru")), path, metadata)
    with pytest.raises(cuprnn.Error, match=f"w.safetensors.*{message}"):
        cuprnn.load(path)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("format", ["safetensors", "npz"])
def test_pytorch_takes_the_state_dicts(path, cell, format, random_weights, assert_same_function):
    torch = pytest.importorskip("torch")
    w = random_weights(cell, num_layers=2, bidirectional=True, bias="input")
    cuprnn.save(w, path, format)
    assert_same_function(cuprnn.load(path), w)
    arrays = dict(np.load(path)) if format == "npz" else safetensors.numpy.load_file(path)
    module = torch.nn.RNNBase(cell.upper(), 3, 5, 2, bidirectional=True, dtype=torch.float64)
    module.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    assert_same_function(cuprnn.convert.from_torch(module), w)


def test_npz_by_its_suffix_widens_bfloat16(tmp_path, random_weights):
    w = random_weights("lstm", dtype="bfloat16")
    cuprnn.save(w, tmp_path / "w.npz")
    with np.load(tmp_path / "w.npz") as arrays:
        np.testing.assert_array_equal(arrays["bias_hh_l0"], w["bias_hh_l0"].astype("float32"), strict=True)


def test_a_refusal_leaves_the_old_file(path, random_weights):
    path.write_bytes(b"old")
    with pytest.raises(cuprnn.Unsupported, match="peephole=True"):
        cuprnn.save(random_weights("lstm", peephole=True), path, "npz")
    assert path.read_bytes() == b"old" and os.listdir(path.parent) == [path.name]


def test_a_full_disk_leaves_the_old_file(path, random_weights, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*w\.safetensors'"):
        cuprnn.save(random_weights("lstm"), path)
    assert path.read_bytes() == b"old" and os.listdir(path.parent) == [path.name]


def test_links_and_permissions_stay(path, random_weights):
    path.touch(0o640)
    link = path.with_name("latest")
    link.symlink_to(path)
    cuprnn.save(random_weights("gru"), link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert cuprnn.load(path).spec.cell == "gru"


def test_bad_arguments(tmp_path, path, random_weights):
    w = random_weights("gru")
    with pytest.raises(TypeError, match=r"save\(w, path\)"):
        cuprnn.save(path, w)
    with pytest.raises(ValueError, match="format must be"):
        cuprnn.save(w, path, "pickle")
    with pytest.raises(ValueError, match="read but not written"):
        cuprnn.save(w, tmp_path / "w.pt")
    with pytest.raises(IsADirectoryError):
        cuprnn.save(w, tmp_path)
    with pytest.raises(FileNotFoundError, match="nowhere/w'"):
        cuprnn.save(w, tmp_path / "nowhere" / "w")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("format", ["cuprnn", "npz"])
def test_mutations(path, format, random_weights, survives_mutation):
    cuprnn.save(random_weights("lstm", num_layers=2), path, format)
    survives_mutation(path.read_bytes())
