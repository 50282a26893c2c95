"""Files in the manner of Keras 2, which cannot be installed beside Keras 3, and damaged ones."""

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import FileError, from_arrays, to_arrays
from tests.convert.keras_writers import (
    archive_bytes,
    by_path_bytes,
    h5_bytes,
    layer_config,
    scoped,
    sequential_json,
)

h5py = pytest.importorskip("h5py")

pytestmark = pytest.mark.filterwarnings("ignore::cuprnn.convert.AssumptionWarning")


@pytest.fixture
def written(tmp_path):
    def write(data):
        (tmp_path / "model.bin").write_bytes(data)
        return tmp_path / "model.bin"

    return write


@pytest.fixture
def lstm_arrays(random_weights):
    return to_arrays(random_weights("lstm"), "keras")


@pytest.mark.parametrize(("version", "slope"), [("2.1.5", 5), ("2.15.0", 5), ("0.1.7", 6), ("3.0.0", 6)])
def test_the_hard_sigmoid_is_that_of_the_writer_in_either_container(written, lstm_arrays, version, slope):
    config = layer_config("LSTM", recurrent_activation="hard_sigmoid")
    old = h5_bytes({"rnn": scoped("rnn", lstm_arrays)}, version, [config])
    new = archive_bytes(by_path_bytes({"layers/lstm/cell": lstm_arrays}), sequential_json(config), version)
    for data in (old, new):
        (info,) = cuprnn.inspect(written(data))
        assert (info.spec.gate_activation, info.assumed) == (f"hard_sigmoid_{slope}", {})


@pytest.mark.parametrize(
    ("version", "reset_after", "gates"),
    [
        ("2.2.4", True, "hard_sigmoid_5"),
        ("2.1.6-tf", False, "hard_sigmoid_5"),
        ("2.2.4-tf", False, "hard_sigmoid_5"),
        ("2.2.4-tf", True, None),
        ("2.3.1", False, None),
        ("2.10.0", True, None),
    ],
)
def test_weights_alone_get_the_defaults_of_their_version(
    written, random_weights, version, reset_after, gates
):
    arrays = to_arrays(random_weights("gru", reset_after=reset_after), "keras")
    (info,) = cuprnn.inspect(written(h5_bytes({"gru": scoped("gru", arrays)}, version)))
    assert (info.spec.gate_activation, info.spec.reset_after) == (gates, reset_after)
    assert set(info.assumed) == {"activation", "gate_activation", "reverse"}


@pytest.mark.parametrize(
    ("cell", "kind", "order"), [("lstm", "CuDNNLSTM", "ifgo"), ("gru", "CuDNNGRU", "zrn")]
)
@pytest.mark.parametrize("has_config", [False, True])
def test_cudnn_layers(written, random_weights, cell, kind, order, has_config):
    w = random_weights(cell, bidirectional=True)
    weights = {}
    for side, suffix in (("forward", "l0"), ("backward", "l0_reverse")):
        # These layers hand each block of columns to cuDNN flattened, and cuDNN reads it as (H, ·).
        arrays = [
            np.hstack([w.gate(f"weight_{part}_{suffix}", gate).reshape(-1, 5) for gate in order])
            for part in ("ih", "hh")
        ]
        bias = np.concatenate([w.gate(f"bias_{part}_{suffix}", g) for part in ("ih", "hh") for g in order])
        weights |= scoped(f"both_1/{side}_rnn", [*arrays, bias])
    config = {"class_name": "Bidirectional", "config": {"name": "both", "layer": layer_config(kind)}}
    path = written(h5_bytes({"both": weights}, configs=[config] if has_config else None))
    back = cuprnn.load(path, "both", **{} if has_config else {"merge": "concat"})
    assert back.spec == w.spec
    np.testing.assert_array_equal(back.flat, w.flat)


def test_peephole_cell(written, lstm_arrays):
    vectors = np.arange(15.0).reshape(3, 5)
    names = [f"rnn/{gate}_gate_peephole_weights:0" for gate in ("input", "forget", "output")]
    weights = scoped("rnn", lstm_arrays) | dict(zip(names, vectors, strict=True))
    w = cuprnn.load(written(h5_bytes({"rnn": weights})))
    np.testing.assert_array_equal(w["weight_ch_l0"], vectors.ravel())


def test_a_nested_model_whose_weights_were_renamed(written, random_weights, assert_same_function):
    ws = [random_weights("lstm", 5, seed=seed) for seed in (0, 1)]
    members = [layer_config("LSTM", "a", trainable=False), layer_config("LSTM", "b", activation="tanh")]
    inner = {"class_name": "Sequential", "name": "inner", "config": members}
    weights = scoped("b_1", to_arrays(ws[1], "keras")) | scoped("a_1", to_arrays(ws[0], "keras"))
    path = written(h5_bytes({"inner": weights}, configs=[inner]))
    for name, w in zip("ab", ws, strict=True):
        assert_same_function(cuprnn.load(path, name), w)


def test_a_custom_layer_with_the_same_weight_names_is_no_layer(written, lstm_arrays):
    config = {"class_name": "Attention", "config": {"name": "own"}}
    path = written(h5_bytes({"own": scoped("own", lstm_arrays)}, configs=[config]))
    with pytest.warns(UserWarning, match="no recurrent layer.*a cell of its own"):
        assert cuprnn.inspect(path) == []
    assert list(cuprnn.convert.tensors(path)) == ["own/kernel", "own/recurrent_kernel", "own/bias"]


def test_keras_1_is_refused(written, lstm_arrays):
    with pytest.raises(cuprnn.Unsupported, match=r"Keras 1\.2\.2"):
        cuprnn.inspect(written(h5_bytes({"rnn": scoped("rnn", lstm_arrays)}, "1.2.2")))


def test_a_list_of_names_in_pieces(written, lstm_arrays):
    path = written(h5_bytes({name: scoped(name, lstm_arrays) for name in "ba"}))
    with h5py.File(path, "r+") as file:
        file.attrs["layer_names0"], file.attrs["layer_names1"] = np.split(file.attrs.pop("layer_names"), 2)
    assert [info.name for info in cuprnn.inspect(path)] == ["b", "a"]


def test_keras_2_13_on_windows(written, random_weights, assert_same_function):
    ws = [random_weights("lstm", seed=seed) for seed in range(3)]
    groups = [f"_layer_checkpoint_dependencies/{group}/cell" for group in ("lstm", "lstm_2", "lstm_4")]
    weights = by_path_bytes({g: to_arrays(w, "keras") for g, w in zip(groups, ws, strict=True)}, "\\")
    path = written(archive_bytes(weights, sequential_json(*(layer_config("LSTM", name) for name in "cab"))))
    for name, w in zip("cab", ws, strict=True):
        assert_same_function(cuprnn.load(path, name), w)


@pytest.mark.parametrize("settings", [{"units": 6}, {"use_bias": False}])
def test_arrays_must_fit_the_configuration(written, lstm_arrays, settings):
    data = h5_bytes({"rnn": scoped("rnn", lstm_arrays)}, configs=[layer_config("LSTM", **settings)])
    with pytest.raises(FileError, match=r"model\.bin.*do not fit"):
        cuprnn.inspect(written(data))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("link", "not followed"),
        ("storage", "another file"),
        ("virtual", "another file"),
        ("huge", "limit"),
        ("hollow", "needs"),
        ("absent", "missing"),
    ],
)
def test_a_kernel_that_is_not_in_the_file(tmp_path, written, lstm_arrays, fault, cause):
    other, kernel = tmp_path / "other.h5", "rnn/rnn/kernel:0"
    other.write_bytes(h5_bytes({"rnn": scoped("rnn", lstm_arrays)}))
    path = written(other.read_bytes())
    with h5py.File(path, "r+") as file:
        del file[kernel]
        if fault == "link":
            file[kernel] = h5py.ExternalLink(other, kernel)
        elif fault == "storage":
            file.create_dataset(kernel, (3, 20), "f8", external=[(other, 0, 480)])
        elif fault == "virtual":
            layout = h5py.VirtualLayout((3, 20), "f8")
            layout[:] = h5py.VirtualSource(other, kernel, (3, 20))
            file.create_virtual_dataset(kernel, layout)
        elif fault != "absent":
            file.create_dataset(kernel, (10**10 if fault == "huge" else 3, 20), "f8")
    with pytest.raises(FileError, match=rf"model\.bin.*{cause}"):
        cuprnn.load(path)


def test_a_group_that_holds_itself(written, lstm_arrays):
    path = written(by_path_bytes({"layers/lstm/cell": lstm_arrays}))
    with h5py.File(path, "r+") as file:
        file["layers/lstm/again"] = file["layers"]
    assert [info.name for info in cuprnn.inspect(path)] == ["lstm"]


@pytest.mark.parametrize(
    ("intact", "damaged", "cause"),
    [
        (b"\x04" + bytes(7) + b"word", b"\x64" + bytes(7) + b"word", "heap"),
        (b"name\0\0\0\0\x19\x01", b"name\0\0\0\0\x19\x4c", "not text"),
    ],
)
def test_strings_on_which_hdf5_itself_hangs_or_crashes(written, lstm_arrays, intact, damaged, cause):
    path = written(by_path_bytes({"layers/lstm/cell": lstm_arrays, "layers/lstm": []}))
    with h5py.File(path, "r+") as file:
        file["layers/lstm/vars"].attrs["name"] = "word"
    assert cuprnn.inspect(path)[0].name == "word"
    with pytest.raises(FileError, match=rf"model\.bin.*{cause}"):
        cuprnn.inspect(written(path.read_bytes().replace(intact, damaged)))


@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_the_length_of_a_string_is_checked_before_hdf5_allocates_it(tmp_path, lstm_arrays, version):
    with h5py.File(path := tmp_path / "model.h5", "w", libver=version) as file:
        file.create_group("rnn").update(weights := scoped("rnn", lstm_arrays))
        file["rnn"].attrs["weight_names"] = list(weights)
        file.attrs["layer_names"] = ["rnn"]
    assert cuprnn.inspect(path)[0].name == "rnn"
    data = path.read_bytes()
    intact = len("rnn/bias:0").to_bytes(4, "little") + data.index(b"GCOL").to_bytes(8, "little")
    assert data.count(intact) == 1
    path.write_bytes(data.replace(intact, b"\xff" * 4 + intact[4:]))
    with pytest.raises(FileError, match=r"the text of the HDF5 attribute .* needs 4,294,967"):
        cuprnn.inspect(path)


def test_mutated_files(survives_mutation, lstm_arrays):
    config = layer_config("LSTM")
    survives_mutation(h5_bytes({"rnn": scoped("rnn", lstm_arrays)}, configs=[config]), count=50)
    weights, text = by_path_bytes({"layers/lstm/cell": lstm_arrays}), sequential_json(config)
    survives_mutation(weights, count=30, wrap=lambda data: archive_bytes(data, text))
    survives_mutation(text, count=30, wrap=lambda data: archive_bytes(weights, data))


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn_tanh"])
@pytest.mark.parametrize("spec", [{}, {"bidirectional": True}, {"num_layers": 3, "bias": "none"}])
@pytest.mark.parametrize("hidden_size", [2, 5])
def test_layout_round_trip(random_weights, assert_same_function, cell, spec, hidden_size):
    w = random_weights(cell, 3, hidden_size, **spec)
    arrays = to_arrays(w, "keras")
    unseen = {"cell": cell} | ({"bias": "none"} if spec.get("bias") else {})
    assert_same_function(from_arrays("keras", arrays, **unseen), w)
    assert_same_function(from_arrays("keras", *arrays, **unseen), w)


def test_layout_says_what_is_wrong(random_weights, lstm_arrays):
    with pytest.raises(ValueError, match="pass bidirectional"):
        from_arrays("keras", to_arrays(random_weights("lstm", 5, num_layers=2), "keras"))
    with pytest.raises(ValueError, match="recurrent kernel"):
        from_arrays("keras", [array.T for array in lstm_arrays])
    with pytest.raises(ValueError, match="reset_after=True"):
        from_arrays("keras", to_arrays(random_weights("gru"), "keras"), reset_after=False)


@pytest.mark.parametrize(
    "spec",
    [{"proj_size": 2}, {"peephole": True}, {"cell_clip": 1.0}, {"layer_norm": True}, {"learned_state": True}],
)
def test_what_keras_lacks_is_refused(random_weights, spec):
    with pytest.raises(cuprnn.Unsupported, match=next(iter(spec))):
        to_arrays(random_weights("lstm", **spec), "keras")


@pytest.mark.parametrize("scope", ["enc/lstm", "enc/lstm_2/lstm_cell", "model/enc/lstm/lstm_cell"])
def test_a_name_with_slashes_is_not_repeated(written, lstm_arrays, scope):
    path = written(
        h5_bytes({"enc/lstm": scoped(scope, lstm_arrays), "enc/out": scoped("enc/out", [np.eye(2)])})
    )
    assert [info.name for info in cuprnn.inspect(path)] == ["enc/lstm"]
    assert list(cuprnn.convert.tensors(path)) == ["enc/out/kernel"]


@pytest.mark.parametrize(
    ("layer", "activation"),
    [
        ({"class_name": "Activation", "config": {"activation": "softsign"}}, "softsign"),
        (
            {"class_name": "ReLU", "config": {"max_value": None, "negative_slope": 0.0, "threshold": 0.0}},
            "relu",
        ),
        ({"class_name": "ReLU", "config": {"max_value": 0.0}}, None),
        ({"class_name": "ReLU", "config": {"negative_slope": 0.1}}, None),
        ({"class_name": "ReLU", "config": {"threshold": 1.0}}, None),
        ({"class_name": "ReLU", "module": "mine", "config": {}}, None),
        ({"class_name": "Activation", "config": {"activation": "softmax"}}, None),
        ({"class_name": "ReLU", "config": {"max_value": 6.0}}, "relu6"),
        ({"class_name": "LeakyReLU", "config": {"alpha": 0.20000000298023224}}, "leaky_relu"),
        ({"class_name": "LeakyReLU", "config": {"negative_slope": 0.3}}, None),
        ({"class_name": "function", "config": "leaky_relu"}, None),
    ],
)
def test_a_layer_as_the_activation(written, lstm_arrays, layer, activation):
    config = layer_config("LSTM", activation=layer)
    (info,) = cuprnn.inspect(written(h5_bytes({"rnn": scoped("rnn", lstm_arrays)}, "2.15.0", [config])))
    assert info.spec.activation == activation and ("activation" in info.unsupported) == (activation is None)


def functional_h5(calls, lstm_arrays):
    """Keras 2's form. Each call is a layer's configuration and its one inbound node."""
    entries = [{"class_name": "InputLayer", "config": {"name": "x"}, "inbound_nodes": []}]
    entries += [config | {"inbound_nodes": [node]} for config, node in calls]
    names = [config["config"]["name"] for config, _ in calls if config["class_name"] == "LSTM"]
    square = [lstm_arrays[1], *lstm_arrays[1:]]
    model = {"layers": entries, "input_layers": [["x", 0, 0]], "output_layers": [[names[-1], 0, 0]]}
    return h5_bytes({name: scoped(name, square) for name in names}, "2.15.0", model)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ([["a", 0, 0, {}]], None),
        ([["a", 0, 0, {}], ["a", 0, 1, {}], ["a", 0, 2, {}]], "initial state from 'a'"),
        ([["a", 0, 0, {"initial_state": [["a", 0, 1], ["a", 0, 2]]}]], "initial state from 'a'"),
        ([["a", 0, 0, {"mask": ["op", 0, 0]}]], "a mask from TFOpLambda 'op'"),
        ([["op", 0, 0, {}]], "TFOpLambda 'op' between"),
    ],
)
def test_the_calls_of_a_functional_model_of_keras_2(written, lstm_arrays, node, cause):
    operator = {"class_name": "TFOpLambda", "config": {"name": "op"}}
    calls = [
        (layer_config("LSTM", "a"), [["x", 0, 0, {}]]),
        (operator, ["_CONSTANT_VALUE", -1, 2.0, {"y": ["a", 0, 0]}]),
        (layer_config("LSTM", "b"), node),
    ]
    path = written(functional_h5(calls, lstm_arrays))
    if cause is None:
        assert cuprnn.load(path).spec.num_layers == 2
    else:
        with pytest.raises(ValueError, match=cause):
            cuprnn.load(path)


def test_calls_in_a_circle_are_damage(written, lstm_arrays):
    calls = [(layer_config("LSTM", name), [[other, 0, 0, {}]]) for name, other in ("ab", "ba")]
    with pytest.raises(FileError, match="cycle"):
        cuprnn.inspect(written(functional_h5(calls, lstm_arrays)))


@pytest.mark.parametrize(("setting", "slope"), [("implementation", 5), ("seed", 6), ("unroll", None)])
def test_settings_tell_the_slope_where_the_file_omits_the_version(written, lstm_arrays, setting, slope):
    config = layer_config("LSTM", recurrent_activation="hard_sigmoid", **{setting: None})
    path = written(
        archive_bytes(by_path_bytes({"layers/lstm/cell": lstm_arrays}), sequential_json(config), None)
    )
    (info,) = cuprnn.inspect(path)
    assert info.spec.gate_activation == (slope and f"hard_sigmoid_{slope}")
    assert bool(info.unsupported) == (slope is None)
