import errno
import functools
import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import cuprnn
from cuprnn.convert._formats import own
from cuprnn.convert._save import write
from cuprnn.convert._wiring import Mask, State, Wiring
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
CALLED = {"axes": "BTI", "mask": Mask("Masking 'masking'", 0.5, skipped="repeated")}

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


@pytest.mark.parametrize(
    ("suffix", "spec"),
    [
        ("safetensors", EVERYTHING),
        (
            "onnx",
            {
                "num_layers": 2,
                "bidirectional": True,
                "merge": ("mul", "concat"),
                "peephole": True,
                "learned_state": True,
            },
        ),
    ],
)
def test_version_1_still_opens(suffix, spec):
    """The files stand for those that users hold: never write them again."""
    w = cuprnn.load(Path(__file__).parent / "data" / f"version_1.{suffix}")
    assert w.spec == cuprnn.Spec("lstm", 2, 3, **spec)
    for index, name in enumerate(sorted(w)):
        np.testing.assert_array_equal(w[name].ravel(), index + np.arange(w[name].size) / 64)


def counted_stack():
    """What the files of version 2 hold."""
    specs = [
        cuprnn.Spec("lstm", 2, 3, bidirectional=True, proj_size=2),
        cuprnn.Spec("gru", 4, 2, reset_after=False),
    ]
    w = cuprnn.Stack.zeros(specs)
    for index, name in enumerate(sorted(w)):
        w[name] = index + np.arange(w[name].size).reshape(w[name].shape) / 64
    return w


@pytest.mark.parametrize("suffix", ["safetensors", "onnx"])
def test_version_2_still_opens(suffix):
    """The files stand for those that users hold: never write them again."""
    path, expected = Path(__file__).parent / "data" / f"version_2.{suffix}", counted_stack()
    w = cuprnn.load(path)
    assert (w.spec, w.flat.tobytes()) == (expected.spec, expected.flat.tobytes())
    first, second = (layer.wiring for layer in cuprnn.inspect(path))
    assert first == Wiring(sources=(), state=State("the input 'h0'", is_input=True), **CALLED)
    assert second == Wiring(sources=(0,), last_only=True, axes="BTI", mask=first.mask._replace(value=None))


@pytest.mark.parametrize("count", [1, 2, 12])
@pytest.mark.parametrize("format", ["cuprnn", "safetensors", "npz"])
def test_a_stack_comes_back_as_its_parts_even_if_they_are_alike(path, format, count):
    w = cuprnn.Stack(cuprnn.init("rnn_relu", 3, 3, seed=seed) for seed in range(count))
    cuprnn.save(w, path, format)
    back = cuprnn.load(path)
    assert (back.spec, back.flat.tobytes()) == (w.spec, w.flat.tobytes())
    assert [layer.name for layer in cuprnn.inspect(path)] == list(map(str, range(count)))
    assert cuprnn.load(path, count - 1).flat.tobytes() == w.parts[-1].flat.tobytes()


class Table(cuprnn.Cell):
    def parameters(self, inputs, hidden):
        return {"b": (hidden,)}

    def step(self, w, x, h):
        return x @ np.arange(9.0).reshape(3, 3) + h + w["b"]


def test_a_stacks_parts_share_the_limit_on_constants(path, monkeypatch):
    part = cuprnn.init(Table(), 3, 3)
    cuprnn.save(cuprnn.Stack([part] * 3), path)
    monkeypatch.setattr(own, "Limits", functools.partial(own.Limits, constants=20))
    with pytest.raises(cuprnn.Error, match="limit"):
        cuprnn.load(path)
    with pytest.raises(cuprnn.Unsupported, match="too large"):
        cuprnn.save(cuprnn.Stack([part] * 3), path)
    cuprnn.save(cuprnn.Stack([part] * 2), path)
    assert len(cuprnn.load(path).parts) == 2


def test_a_stack_keeps_own_cells_and_ensembles(path):
    options = {"ensemble": 2, "dtype": "bfloat16", "learned_state": True}
    w = cuprnn.Stack([cuprnn.init(cuprnn.cells.MGU(), 3, 4, **options), cuprnn.init("gru", 4, 2, **options)])
    cuprnn.save(w, path)
    back = cuprnn.load(path)
    assert (back.spec, back.dtype, back.flat.tobytes()) == (w.spec, w.dtype, w.flat.tobytes())
    with pytest.raises(cuprnn.Unsupported, match="MGU"):
        cuprnn.save(w, path, "npz")


@pytest.mark.parametrize(
    ("called", "version"),
    [
        ({}, "1"),
        ({"axes": "TBI"}, "1"),
        (CALLED, "2"),
        ({"flips_y": True}, "2"),
        ({"state": State("a")}, "2"),
    ],
)
def test_the_call_is_kept_under_a_version_that_no_reader_misreads(path, called, version, random_weights):
    for format in ("npz", "cuprnn"):
        write(random_weights("gru"), path, format, Wiring(**called))
        assert cuprnn.inspect(path)[0].wiring == Wiring(**called)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["cuprnn_format_version"] == version


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("cuprnn_spec", lambda specs: specs[:1], "part '1'"),
        ("cuprnn_spec", lambda specs: specs[:1] * 2, "part 1 takes 2"),
        ("cuprnn_spec", lambda specs: specs * 1000, "2000 parts"),
        ("cuprnn_spec", lambda specs: [], "at least one"),
        ("cuprnn_call", lambda call: call | {"axes": "BBB"}, "damaged"),
        ("cuprnn_call", lambda call: call | {"mask": {"origin": "", "value": "0"}}, "damaged"),
        ("cuprnn_call", lambda call: call | {"telepathy": True}, "'telepathy'.*Upgrade"),
    ],
)
def test_metadata_of_version_2_that_is_wrong(path, key, change, message):
    write(counted_stack(), path, "cuprnn", Wiring(**CALLED))
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    metadata[key] = json.dumps(change(json.loads(metadata[key])))
    safetensors.numpy.save_file(dict(counted_stack()), path, metadata)
    with pytest.raises(cuprnn.Error, match=f"w.safetensors.*{message}"):
        cuprnn.load(path)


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
        ("3", {}, "version 3.*Upgrade"),
        ("1", {"telepathy": True}, "'telepathy'.*Upgrade"),
        ("one", {}, "lacks a format version"),
        ("1", {"hidden_size": 10**7}, "must have shape"),
        ("1", {"num_layers": 10**4}, "only 4 arrays"),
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
