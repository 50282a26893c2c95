"""TensorFlow.js, and the JSON of audio plug-ins."""

import json

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import FileError, tensors
from tests.convert import equations
from tests.convert.archive_writers import write_folder, zip_bytes
from tests.convert.equations import assert_computes, draw, keras_arrays, relu, scan, sigmoid
from tests.convert.keras_writers import layer_config

pytest_plugins = ["tests.convert.model_file"]
pytestmark = pytest.mark.filterwarnings("error")

LSTM, OTHER, GRU = keras_arrays(4), keras_arrays(4, 1), keras_arrays(3, biases=[2])
ROLES = ("kernel", "recurrent_kernel", "bias")


def as_json(model):
    return json.dumps(model, default=np.ndarray.tolist).encode()


def named(scope, arrays, roles=ROLES):
    return {f"{scope}/{role}": array for role, array in zip(roles, arrays, strict=True)}


def tfjs(weights, configs, version="2.15.0", quantise=None):
    """The files of a model whose weights run through shards of 150 bytes."""
    entries, data = [], b""
    for name, array in weights.items():
        entries.append({"name": name, "shape": array.shape, "dtype": "float32"})
        if quantise:
            entries[-1]["quantization"], array = quantise(array)
        data += array.tobytes()
    shards = {f"group1-shard{at // 150}of9": data[at : at + 150] for at in range(0, len(data), 150)}
    topology = {"keras_version": version, "model_config": {"class_name": "Sequential", "config": configs}}
    manifest = [{"paths": list(shards), "weights": entries}]
    return shards | {"model.json": as_json({"modelTopology": topology, "weightsManifest": manifest})}


FILES = tfjs(named("rnn", LSTM) | {"dense/bias": GRU[2]}, [layer_config("LSTM")])


@pytest.mark.parametrize("given", ["", "model.json", "group1-shard1of9"])
def test_tfjs_by_its_folder_or_any_file(tmp_path, given):
    assert_computes(cuprnn.load(write_folder(tmp_path, FILES) / given), lambda x: equations.keras(LSTM, x))
    np.testing.assert_equal(tensors(tmp_path / given), {"dense/bias": GRU[2]})


def test_tfjs_zipped(as_file):
    assert_computes(cuprnn.load(as_file(zip_bytes(FILES, "web/"))), lambda x: equations.keras(LSTM, x))


@pytest.mark.parametrize(
    "weights",
    [
        named("a/lstm_cell", OTHER) | named("z/lstm_cell", LSTM),
        named("sequential/a/lstm_cell", OTHER) | named("sequential/z/lstm_cell", LSTM),
        named("layers/lstm_1/cell/vars", OTHER, "012") | named("layers/lstm/cell/vars", LSTM, "012"),
    ],
    ids=["Keras 2", "Keras 3", ".keras"],
)
def test_tfjs_weights_go_by_name_and_not_by_order(tmp_path, weights):
    write_folder(tmp_path, tfjs(weights, [layer_config("LSTM", "z"), layer_config("LSTM", "a")]))
    assert [info.name for info in cuprnn.inspect(tmp_path)] == ["z", "a"]
    assert_computes(cuprnn.load(tmp_path, "z"), lambda x: equations.keras(LSTM, x))


@pytest.mark.parametrize("prefix", ["both/", ""])
def test_tfjs_in_both_directions(tmp_path, prefix):
    sides = {"layer": layer_config("LSTM", "forward_a")}
    sides["backward_layer"] = layer_config("LSTM", "backward_a", go_backwards=True)
    configs = [{"class_name": "Bidirectional", "config": {"name": "both", **sides}}, layer_config("LSTM")]
    weights = named(f"{prefix}backward_a", OTHER) | named(f"{prefix}forward_a", LSTM) | named("rnn", LSTM)
    w = cuprnn.load(write_folder(tmp_path, tfjs(weights, configs)), "both")
    assert_computes(w, lambda x: equations.keras_both_ways(LSTM, OTHER, x))


@pytest.mark.parametrize(("version", "slope"), [("tfjs-layers 4.22.0", 5), ("2.1.5", 5), ("3.8.0", 6)])
def test_the_hard_sigmoid_of_tfjs(tmp_path, version, slope):
    files = tfjs(named("rnn", LSTM), [layer_config("LSTM", recurrent_activation="hard_sigmoid")], version)
    assert cuprnn.load(write_folder(tmp_path, files)).spec.gate_activation == f"hard_sigmoid_{slope}"


@pytest.mark.parametrize(("dtype", "step"), [("uint8", 2**-7), ("uint16", 2**-15), ("float16", 2**-10)])
def test_tfjs_quantised(tmp_path, dtype, step):
    def quantise(array):
        if dtype == "float16":
            return {"dtype": dtype, "original_dtype": "float32"}, array.astype(dtype)
        return {"dtype": dtype, "min": -1, "scale": step}, ((array + 1) / step).round().astype(dtype)

    rounded = [(array / step).round() * step for array in LSTM]
    write_folder(tmp_path, tfjs(named("rnn", rounded), [layer_config("LSTM")], quantise=quantise))
    np.testing.assert_array_equal(
        cuprnn.load(tmp_path).flat, cuprnn.convert.from_arrays("keras", rounded).flat
    )


@pytest.mark.parametrize("name", ["../outside", "..\\outside", "a/../../outside", "{}/outside", "link"])
def test_no_shard_lies_outside_the_folder(tmp_path, name):
    shard = FILES["group1-shard1of9"]
    text = FILES["model.json"].replace(b'"group1-shard1of9"', as_json(name.format(tmp_path)))
    folder = write_folder(write_folder(tmp_path, {"outside": shard}) / "model", FILES | {"model.json": text})
    (folder / "link").symlink_to(tmp_path / "outside")
    with pytest.raises(FileError, match="outside its folder"):
        cuprnn.load(folder)


@pytest.mark.parametrize("shard", [b"", b"version https://git-lfs.github.com/spec/v1\n", bytes(151)])
def test_a_shard_of_another_size_is_noticed(tmp_path, shard):
    with pytest.raises(FileError, match="its manifest calls for"):
        cuprnn.load(write_folder(tmp_path, FILES | {"group1-shard1of9": shard}))


def guitar_ml(w):
    arrays = {f"rec.{name}": array for name, array in w.items()} | {"lin.bias": [0.5]}
    return {"model_data": {"unit_type": "GRU", "skip": 1}, "state_dict": arrays}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_guitar_ml_in_any_encoding(as_file, random_weights, encoding):
    w = random_weights("gru", dtype="float32")
    text = "\r\n" + json.dumps(guitar_ml(w), indent=1, default=np.ndarray.tolist).replace("\n", "\r\n")
    path = as_file(text.encode(encoding))
    np.testing.assert_array_equal(cuprnn.load(path, "rec").flat, w.flat, strict=True)
    assert list(map(str, cuprnn.inspect(path)[0].wiring.after)) == ["'lin'", "a sum with the model's input"]
    assert list(tensors(path)) == ["lin.bias"]


def test_a_bare_state_dict(as_file, random_weights):
    w = random_weights("lstm", num_layers=2, bidirectional=True, dtype="float32")
    path = as_file(as_json(dict(w) | {"labels": ["a", "b"]}))
    np.testing.assert_array_equal(cuprnn.load(path).flat, w.flat, strict=True)


def rtneural(*layers):
    return {"layers": [dict(zip(("type", "activation", "weights"), layer, strict=True)) for layer in layers]}


def test_rtneural_layers_run_in_turn_unless_something_lies_between(as_file):
    arrays = list(draw(0, "float32", kernel=(4, 16), recurrent=(4, 16), bias=16).values())
    lstm = ("lstm", "", arrays)
    assert cuprnn.load(as_file(as_json(rtneural(lstm, lstm)))).spec.num_layers == 2
    with pytest.raises(ValueError, match="'activation_1' between"):
        cuprnn.load(as_file(as_json(rtneural(lstm, ("activation", "relu", []), lstm))), [0, 1])


def test_rtneural(as_file):
    layers = ("dense", "tanh", LSTM[::2]), ("gru", "", GRU), ("lstm", "tanh", LSTM), ("lstm", "relu", LSTM)
    path = as_file(as_json(rtneural(*layers)))
    assert_computes(cuprnn.load(path, "gru_1"), lambda x: equations.keras(GRU, x))
    assert_computes(cuprnn.load(path, "lstm_2"), lambda x: equations.keras(LSTM, x))
    with pytest.raises(cuprnn.Unsupported, match="RTNeural runs every recurrent layer with tanh"):
        cuprnn.load(path, "lstm_3")
    assert_computes(cuprnn.load(path, "lstm_3", activation="relu"), lambda x: equations.keras(LSTM, x, relu))
    np.testing.assert_equal(tensors(path), {"dense_0/0": LSTM[0], "dense_0/1": LSTM[2]})


AMP_LAYERS = [draw(n, "float32", w=(16, inputs + 4), b=16, h=4, c=4) for n, inputs in enumerate((2, 4))]
AMP = {
    "architecture": "LSTM",
    "config": {"input_size": 2, "hidden_size": 4.0, "num_layers": 2},
    "weights": np.concatenate([*(a.ravel() for layer in AMP_LAYERS for a in layer.values()), np.arange(5)]),
}


def amp_layer(layer, x):
    def step(x_t, h, c):
        i, f, g, o = np.split(np.concatenate([x_t, h], 1) @ layer["w"].T + layer["b"], 4, 1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(c), c

    return scan(step, x, 4, layer["h"], layer["c"])


def test_neural_amp_modeler_alone_and_in_a_container(as_file):
    container = {
        "architecture": "SlimmableContainer",
        "config": {"submodels": [{"model": AMP}]},
        "weights": [],
    }
    for model in (container, AMP):
        assert_computes(
            cuprnn.load(path := as_file(as_json(model))), equations.chained(amp_layer, AMP_LAYERS)
        )
    np.testing.assert_equal(tensors(path), {"head.weight": [[0, 1, 2, 3]], "head.bias": [4]})


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (AMP | {"architecture": "WaveNet"}, "is WaveNet, which is not recurrent"),
        (AMP | {"weights": [1, 2]}, "2 weights where its configuration calls for 277"),
        (AMP | {"config": {"hidden_size": 10**9, "num_layers": 10**9}}, "calls for"),
        (AMP | {"config": {"hidden_size": 1.5}}, "must be whole numbers"),
        (rtneural((None, "", LSTM)), "layer 0 has no type"),
        (rtneural(("gru", "", LSTM)), "not those of Keras's GRU"),
        (rtneural(("lstm", "elu", LSTM)), "activation: the file says 'elu'"),
        (rtneural(("unknown", "", LSTM)), "does not say which layer"),
        ({"weight_hh_l0": [[1, 2], [3]]}, "rows of weight_hh_l0 differ"),
        ({"weight_hh_l0": [[1, None]]}, "other than numbers"),
        ({"lstm": {"kernel:0": [1]}, "conv1d_stride": 12}, "SmartAmpPro leaves out"),
        ({"class_name": "Sequential", "config": {}}, "without its weights"),
        ({"weight_map": {}}, "index of a sharded checkpoint"),
        ({"format": "graph-model", "weightsManifest": []}, "graph model.*tfjs_layers_model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_is_named(as_file, model, cause):
    with pytest.raises(cuprnn.Error, match=rf"model\.bin: .*{cause}"):
        cuprnn.load(as_file(as_json(model)))


def test_mutated_files(tmp_path, survives_mutation, random_weights):
    survives_mutation(FILES["model.json"], count=80, file=write_folder(tmp_path, FILES) / "model.json")
    for model in (
        AMP,
        rtneural(("gru", "", keras_arrays(3, size=1))),
        guitar_ml(random_weights("gru", 1, 2)),
    ):
        survives_mutation(as_json(model), count=40)
