"""Choosing, overriding and stacking layers, finding them by name, and files that hold none."""

import gzip
import io
import pickle
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import cuprnn
from cuprnn.convert import FileError, tensors

pytestmark = pytest.mark.filterwarnings("error")


def under(prefix, w):
    return {prefix + name: array for name, array in w.items()}


@pytest.fixture
def npz(tmp_path):
    def write(arrays, save=np.savez):
        save(tmp_path / "model.npz", **arrays)
        return tmp_path / "model.npz"

    return write


@pytest.fixture
def layers(random_weights):
    return {
        "encoder.rnn": random_weights("gru", 3, 5),
        "decoder.rnn": random_weights("gru", 5, 5, bias=False, seed=1),
        "extra": random_weights("lstm", 5, 4),
    }


@pytest.fixture
def model(npz, layers):
    arrays = {name: a for prefix, w in layers.items() for name, a in under(f"{prefix}.", w).items()}
    return npz(arrays | {"head.weight": np.eye(2), "embedding": np.arange(3)})


def test_inspect_and_tensors_share_the_file(model, layers):
    assert [(info.name, info.spec) for info in cuprnn.inspect(model)] == [
        (n, w.spec) for n, w in layers.items()
    ]
    assert list(tensors(model)) == ["head.weight", "embedding"]
    (head,) = tensors(model, "head.").values()
    assert head.tolist() == [[1, 0], [0, 1]] and head.flags.writeable


@pytest.mark.parametrize("layer", ["extra", 2, -1, ["extra"], np.int64(2)])
def test_ways_to_name_a_layer(model, layers, layer):
    np.testing.assert_array_equal(cuprnn.load(model, layer).flat, layers["extra"].flat)


@pytest.mark.parametrize("layer", [None, "rnn", "encoder.rn", 3, []])
def test_a_wrong_choice_lists_the_candidates(model, layer):
    with pytest.raises(ValueError, match=r"model\.npz.*0: 'encoder\.rnn', 1: 'decoder\.rnn'"):
        cuprnn.load(model, layer)


def test_a_list_is_one_stack(model, layers):
    x = np.random.default_rng(0).standard_normal((4, 2, 3))
    expected = cuprnn.infer(layers["decoder.rnn"], cuprnn.infer(layers["encoder.rnn"], x)[0])[0]
    np.testing.assert_allclose(
        cuprnn.infer(cuprnn.load(model, [0, "decoder.rnn"]), x)[0], expected, atol=1e-14
    )
    assert [spec.cell for spec in cuprnn.load(model, [1, 2]).spec] == ["gru", "lstm"]
    with pytest.raises(ValueError, match="takes 3 inputs"):
        cuprnn.load(model, [1, 0])


def test_a_plain_rnn_is_refused_until_its_activation_is_named(npz, random_weights):
    path = npz(random_weights("rnn_relu"))
    assert list(cuprnn.inspect(path)[0].assumed) == ["cell"]
    with pytest.raises(cuprnn.Unsupported, match="Pass cell='rnn_tanh' or cell='rnn_relu'"):
        cuprnn.load(path)
    with pytest.raises(ValueError, match="Pass cell='rnn_tanh' or cell='rnn_relu'"):
        cuprnn.convert.from_arrays("torch", random_weights("rnn_relu"))
    assert cuprnn.load(path, cell="rnn_relu").spec.cell == "rnn_relu"
    assert cuprnn.load(path, activation="relu").spec.cell == "rnn_relu"


def test_overrides_go_to_the_layers_that_need_them(npz, random_weights):
    parts = [random_weights("rnn_relu"), random_weights("lstm", 5), random_weights("rnn_tanh", 5)]
    path = npz({f"{n}.{name}": array for n, w in enumerate(parts) for name, array in w.items()})
    assert list(cuprnn.load(path, [0, 1], activation="relu").spec) == [w.spec for w in parts[:2]]
    cells = [w.spec.cell for w in parts]
    assert list(cuprnn.load(path, [0, 1, 2], cell=cells).spec) == [w.spec for w in parts]
    with pytest.raises(ValueError, match="one value or 2"):
        cuprnn.load(path, [0, 1], cell=cells)


def test_an_override_does_not_swap_a_built_in_cell_and_an_own_one(tmp_path):
    class Plain(cuprnn.Cell):
        def parameters(self, inputs, hidden):
            return {"weight_ih": (hidden, inputs), "weight_hh": (hidden, hidden)}

        def step(self, w, x, h):
            return np.sin(x @ w["weight_ih"].T + h @ w["weight_hh"].T)

    own, built_in = cuprnn.init(Plain(), 3, 4), cuprnn.init("rnn_tanh", 3, 4, bias=False)
    for saved, other in [
        (own, {"cell": "rnn_tanh", "bias": False}),
        (built_in, {"cell": Plain(), "bias": True}),
    ]:
        cuprnn.save(saved, tmp_path / "w.safetensors")
        with pytest.raises(ValueError, match="would replace"):
            cuprnn.load(tmp_path / "w.safetensors", **other)


@pytest.mark.parametrize(
    ("names", "width", "is_between"),
    [
        ("net.0 net.1 net.2", 7, True),
        ("blocks.0.rnn blocks.1.norm blocks.1.rnn", 5, True),
        ("lstm1 norm lstm2", 5, True),
        ("lstm1 embedding lstm2", 7, False),
        ("net.0 net.3 net.2", 7, False),
        ("gru head lstm", 5, False),  # sorted, so the order says nothing
    ],
)
def test_a_state_dict_shows_some_of_what_lies_between(npz, random_weights, names, width, is_between):
    first, middle, last = names.split()
    w = random_weights("gru", 5)
    arrays = under(f"{first}.", w) | {f"{middle}.weight": np.ones(width)} | under(f"{last}.", w)
    path = npz(dict(sorted(arrays.items())) if first == "gru" else arrays)
    if is_between:
        with pytest.raises(ValueError, match=f"'{middle}' between"):
            cuprnn.load(path, [0, 1])
    else:
        assert cuprnn.load(path, [0, 1]).spec.num_layers == 2


def test_an_override_must_fit(model):
    assert not cuprnn.load(model, 0, reset_after=False).spec.reset_after
    with pytest.raises(ValueError, match="does not fit"):
        cuprnn.load(model, 0, cell="lstm")
    with pytest.raises(TypeError, match="'batch_first' is not a field"):
        cuprnn.load(model, 0, batch_first=True)


@pytest.mark.parametrize(
    "names",
    [
        "enc_w_ih enc_w_hh enc_b_ih enc_b_hh",
        "enc.W_ih enc.W_hh enc.b_ih enc.b_hh",
        "enc/weight_ih_0 enc/weight_hh_0 enc/bias_ih_0 enc/bias_hh_0",
        "enc_Wih enc_Whh enc_bih enc_bhh",
        "module._orig_mod.enc.weight_ih module._orig_mod.enc.weight_hh module._orig_mod.enc.bias_ih "
        "module._orig_mod.enc.bias_hh",
    ],
)
def test_other_names(npz, names, random_weights):
    w = random_weights("gru")
    path = npz(dict(zip(names.split(), w.values(), strict=True)))
    assert [info.name for info in cuprnn.inspect(path)] == ["enc"]
    np.testing.assert_array_equal(cuprnn.load(path).flat, w.flat)


def test_a_lone_bias_is_never_dropped_silently(npz, random_weights):
    w = random_weights("lstm", bias="input")
    path = npz(dict(zip(["w_ih", "w_hh", "b"], w.values(), strict=True)))
    with pytest.raises(cuprnn.Unsupported, match=r"gates may be in another order.*Pass cell='lstm'"):
        cuprnn.load(path)
    np.testing.assert_array_equal(cuprnn.load(path, cell="lstm").flat, w.flat)
    with pytest.raises(cuprnn.Unsupported, match="offset has the shape of a bias"):
        cuprnn.load(npz(dict(zip(["w_ih", "w_hh", "offset"], w.values(), strict=True))))


def test_a_custom_cell_is_doubted(npz, random_weights):
    path = npz(under("cell.", random_weights("lstm")) | {"cell.layernorm_i.weight": np.ones(20)})
    with pytest.raises(cuprnn.Unsupported, match=r"also holds cell\.layernorm_i\.weight"):
        cuprnn.load(path)


def test_cuprnn_parameters_are_known_without_metadata(npz, random_weights):
    w = random_weights(
        "lstm", num_layers=2, bidirectional=True, merge="mul", peephole=True, learned_state=True
    )
    path = npz(under("rnn.", w))
    assert list(cuprnn.inspect(path)[0].assumed) == ["merge"]
    back = cuprnn.load(path, merge="mul")
    assert back.spec == w.spec and back.flat.tobytes() == w.flat.tobytes()


def test_what_is_no_layer_is_named_and_blocks_no_other(npz, random_weights):
    convolution = {"conv.weight_hh": np.zeros((8, 2, 3, 3))}
    path = npz(under("rnn.", random_weights("gru")) | convolution)
    assert cuprnn.load(path, "rnn").spec.cell == "gru" and list(tensors(path)) == ["conv.weight_hh"]
    with pytest.raises(ValueError, match=r"pass layer.*'conv' cannot be read.*must be a matrix"):
        cuprnn.load(path)
    with pytest.raises(ValueError, match="must be a matrix"):
        cuprnn.load(path, "conv")
    with pytest.raises(FileError, match="must be a matrix"):
        cuprnn.inspect(npz(convolution))
    with pytest.raises(FileError, match=r"no recurrent layer.*'head'"):
        cuprnn.load(npz({"head": np.eye(2)}))


def test_arrays_under_the_names_of_keras_are_pointed_out(npz):
    path = npz({"lstm/cell/kernel": np.zeros((3, 8)), "lstm/cell/recurrent_kernel": np.zeros((2, 8))})
    with pytest.raises(FileError, match=r"'lstm/cell' cannot be read.*from_arrays\('keras'"):
        cuprnn.inspect(path)
    assert cuprnn.convert.from_arrays("keras", *tensors(path).values()).spec.cell == "lstm"


def test_npz_compressed_by_column_big_endian_and_with_objects(npz, random_weights):
    w = random_weights("lstm")
    arrays = {name: np.asfortranarray(array.astype(">f8")) for name, array in w.items()}
    path = npz(arrays | {"config": np.array({"a": 1})}, np.savez_compressed)
    np.testing.assert_array_equal(cuprnn.load(path).flat, w.flat, strict=True)
    assert tensors(path) == {}


def test_a_dictionary_that_numpy_saved_as_one_object(tmp_path, npz, random_weights, survives_mutation):
    w, head = random_weights("lstm"), np.eye(2)
    state = under("rnn.", w) | {"head": head, "epoch": 3}
    np.save(tmp_path / "model.npy", state)
    for path, prefix in ((tmp_path / "model.npy", ""), (npz({"model": state, "more": {"a": 1}}), "model.")):
        assert [info.name for info in cuprnn.inspect(path)] == ["rnn"]
        np.testing.assert_array_equal(cuprnn.load(path).flat, w.flat, strict=True)
        np.testing.assert_equal(tensors(path), {f"{prefix}head": head})
    survives_mutation((tmp_path / "model.npy").read_bytes())


def test_an_object_that_numpy_saved_is_not_run(tmp_path, capsys):
    class Loud:
        def __reduce__(self):
            return print, ("ran",)

    np.save(tmp_path / "model.npy", {"w": np.eye(2), "other": Loud()})
    assert list(tensors(tmp_path / "model.npy")) == ["w"] and not capsys.readouterr().out


def test_safetensors_layers_come_in_counting_order(tmp_path, random_weights):
    w = random_weights("gru", dtype="bfloat16")
    safetensors.numpy.save_file(under("rnn.10.", w) | under("rnn.2.", w), tmp_path / "model")
    assert [info.name for info in cuprnn.inspect(tmp_path / "model")] == ["rnn.2", "rnn.10"]
    assert cuprnn.load(tmp_path / "model", 1).flat.tobytes() == w.flat.tobytes()


def zipped(name, data):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(name, data)
    return buffer.getvalue()


def npy_header(shape):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return buffer.getvalue()


BAD_FILES = {
    "empty": lambda: b"",
    "unknown format": lambda: b"hello",
    "git lfs pull": lambda: b"version https://git-lfs.github.com/spec/v1\n",
    "web page": lambda: b"<!DOCTYPE html><html>",
    "unpack it": lambda: b"\x28\xb5\x2f\xfd" + bytes(20),
    "decompressed: unknown format": lambda: gzip.compress(b"weights"),
    "TensorFlow Lite": lambda: b"\x1c\x00\x00\x00TFL3" + bytes(20),
    "ONNX Runtime's own": lambda: b"\x14\x00\x00\x00ORTM" + bytes(20),
    "Core ML": lambda: b"\x08\x01\x12\x02\x0a\x00\xa2\x1f\x00",
    "SavedModel message": lambda: b"\x08\x01\x12\x82\x01\x0a" + bytes(129),
    "checksum of a block of the index": lambda: bytes(40) + bytes.fromhex("57fb808b247547db"),
    "protocol 0 or 1": lambda: pickle.dumps({"w": np.eye(2)}, 0),
    "protocol 2 or later": lambda: pickle.dumps({"w": np.eye(2)}, 1),
    "frozen TensorFlow graph": lambda: b"\x0a\x10\x0a\x01x\x12\x0bPlaceholder",
    "dcp_to_torch": lambda: zipped("archive/data.pkl", b"\x80\x02N.") * 2,
    "torch.distributed.checkpoint": lambda: (
        b"\x80\x02ctorch.distributed.checkpoint.metadata\nMetadata\n)\x81."
    ),
    "torch.package": lambda: zipped("model/.data/extern_modules", b""),
    "single NumPy array": lambda: npy_header((4,)) + bytes(16),
    "holds notes.txt": lambda: zipped("notes.txt", b""),
    "truncated": lambda: zipped("w.npy", npy_header((4,)))[:-9],
    "needs 4,000,000,000,000 bytes": lambda: zipped("w.npy", npy_header((10**6, 10**6))),
    "would expand": lambda: zipped("w.npy", npy_header((17 << 20,)) + bytes(68 << 20)),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_the_cause(tmp_path, cause):
    (tmp_path / "bad.pt").write_bytes(BAD_FILES[cause]())
    for read in (cuprnn.inspect, cuprnn.load, tensors):
        with pytest.raises(FileError, match=rf"bad\.pt: .*{cause}"):
            read(tmp_path / "bad.pt")


def test_paths_that_are_no_files(tmp_path):
    with pytest.raises(FileNotFoundError):
        cuprnn.load(tmp_path / "absent")
    with pytest.raises(FileError, match="is a folder"):
        cuprnn.load(tmp_path)
    with pytest.raises(TypeError, match="path must be"):
        cuprnn.load(3)


def test_a_missing_library_is_named_with_the_command_that_installs_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "msgpack", None)
    monkeypatch.delitem(sys.modules, "cuprnn.convert._formats.flax", raising=False)
    (tmp_path / "tree").write_bytes(b"\x81\xa1a\x80")
    with pytest.raises(cuprnn.Unsupported, match=r"reading a Flax file needs msgpack.*pip install"):
        cuprnn.inspect(tmp_path / "tree")
