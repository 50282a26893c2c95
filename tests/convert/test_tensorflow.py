"""SavedModels, and checkpoints of TensorFlow 2 and 1."""

import gzip

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import AssumptionWarning, FileError, tensors
from tests.convert import equations
from tests.convert import tensorflow_writer as tf
from tests.convert.archive_writers import tar_bytes, write_folder, zip_bytes
from tests.convert.equations import assert_computes, draw, keras_arrays, relu, scan, sigmoid
from tests.convert.keras_writers import layer_config

pytest_plugins = ["tests.convert.model_file"]
pytestmark = pytest.mark.filterwarnings("ignore::cuprnn.convert.AssumptionWarning")

LSTM, FORWARD, BACKWARD = keras_arrays(4), keras_arrays(3, 1, biases=[2]), keras_arrays(3, 2, biases=[2])
HEAD = np.eye(2, dtype="float32")
BOTH = {"name": "both", "layer": layer_config("GRU", "gru", reset_after=True), "merge_mode": "concat"}
MODEL = {
    "layer_with_weights-0": {
        "config": {"class_name": "Sequential", "config": {"name": "inner"}},
        "layer-0": tf.layer("lstm", LSTM, config=layer_config("LSTM", "lstm", activation="relu")),
    },
    "layer_with_weights-1": {
        "config": {"class_name": "Bidirectional", "config": BOTH},
        "backward_layer": tf.layer("both/backward_gru", BACKWARD),
        "forward_layer": tf.layer("both/forward_gru", FORWARD),
    },
    "layer_with_weights-2": {"kernel": ("dense/kernel", HEAD)},
    "opt": {"_iterations": ("iteration", 3), "_momentums": tf.layer("own/m/lstm", LSTM)},
}
FILES = tf.saved_model(MODEL)
SHARD = "variables/variables.data-00000-of-00001"


def assert_is_the_model(path):
    assert [(info.name, info.assumed) for info in cuprnn.inspect(path)] == [("inner/lstm", {}), ("both", {})]
    assert_computes(cuprnn.load(path, "lstm"), lambda x: equations.keras(LSTM, x, relu))
    assert_computes(cuprnn.load(path, "both"), lambda x: equations.keras_both_ways(FORWARD, BACKWARD, x))
    np.testing.assert_equal(tensors(path), {"dense/kernel": HEAD})


@pytest.mark.parametrize("given", ["", "..", "variables", "variables/variables", "fingerprint.pb", *FILES])
def test_a_saved_model_by_its_folder_or_any_file(tmp_path, given):
    assert_is_the_model(write_folder(tmp_path / "1", FILES | {"fingerprint.pb": b"\x08\x7f"}) / given)


def test_a_saved_model_that_holds_its_own_configuration(tmp_path, monkeypatch):
    monkeypatch.chdir(write_folder(tmp_path, tf.saved_model(MODEL, separate_metadata=False)) / "variables")
    assert_is_the_model("variables.index")


@pytest.mark.parametrize(
    "data",
    [
        zip_bytes(FILES),
        zip_bytes(FILES | {"scaler.npy": b""}, "content/model/"),
        zip_bytes({f"m/{name}": data for name, data in FILES.items()} | {"__MACOSX/m/._a": b"", "a.md": b""}),
        zip_bytes({f"m/{name}".replace("/", "\\"): data for name, data in FILES.items()}),
        gzip.compress(tar_bytes(FILES, "./")),
    ],
    ids=["zip", "nested", "macOS", "Windows", "tar.gz"],
)
def test_a_saved_model_in_an_archive(as_file, data):
    assert_is_the_model(as_file(data))


def test_a_custom_cell_is_named(tmp_path):
    own = layer_config("RNN", "own", cell={"class_name": "MyCell", "config": {}})
    write_folder(tmp_path, tf.saved_model({"a": tf.layer("own", LSTM, config=own)}))
    with pytest.raises(FileError, match="'own' cannot be read as a layer: its cell is not Keras's own"):
        cuprnn.load(tmp_path)


def test_a_saved_model_of_keras_3_has_only_named_variables(tmp_path):
    sides = {"forward": FORWARD, "backward": BACKWARD}
    listed = [v for side, a in sides.items() for v in tf.layer(f"net/bi/{side}_gru", a)["cell"].values()]
    write_folder(tmp_path, tf.saved_model({"variables": {str(n): v for n, v in enumerate(listed)}}))
    with pytest.warns(AssumptionWarning, match="'net/bi'"):
        w = cuprnn.load(tmp_path, merge="concat")
    assert_computes(w, lambda x: equations.keras_both_ways(FORWARD, BACKWARD, x))


@pytest.mark.parametrize(
    "given", ["", "checkpoint", "é-2", "é-2.index", "é-2.meta", "é-2.data-00001-of-00002"]
)
@pytest.mark.parametrize("state", ['"\\303\\251-2"\n', '"C:\\\\runs\\\\é-2"\r\n', '"../../é-2"'])
def test_a_checkpoint_by_its_folder_its_prefix_or_any_file(tmp_path, given, state):
    older = tf.bundle("é-1", tf.tracked({"gru": tf.layer("gru", FORWARD)})[0])
    text = f'model_checkpoint_path: {state} all_model_checkpoint_paths: "é-1"'.encode("utf-8-sig")
    files = older | tf.bundle("é-2", tf.tracked(MODEL)[0], 2) | {"checkpoint": text, "é-2.meta": b"\x0a"}
    path = write_folder(tmp_path, files) / given
    assert [(info.name, set(info.assumed)) for info in cuprnn.inspect(path)] == [
        ("lstm", {"activation", "gate_activation", "reverse"}),
        ("both", {"activation", "gate_activation", "merge"}),
    ]
    assert_computes(cuprnn.load(path, "layer-0", activation="relu"), lambda x: equations.keras(LSTM, x, relu))


def test_stacked_cells_and_a_cell_with_more_than_keras_has(tmp_path):
    upper = keras_arrays(4, 1, inputs=5)
    cells = {"0": tf.layer("rnn", LSTM)["cell"], "1": tf.layer("rnn", upper)["cell"]}
    normed = tf.layer("own", LSTM)["cell"] | {"norm": {"gamma": ("own/gamma", HEAD)}}
    write_folder(tmp_path, tf.bundle("w", tf.tracked({"a": {"cell": {"cells": cells}}, "b": normed})[0]))
    assert_computes(cuprnn.load(tmp_path, "rnn"), equations.chained(equations.keras, [LSTM, upper]))
    assert ["cell" in info.assumed for info in cuprnn.inspect(tmp_path)] == [False, True]


def rnn_cell(a, x):
    """The cells of `tf.nn.rnn_cell`, with their default forget_bias."""

    def step(x_t, h, c):
        both = np.concatenate([x_t, h], 1)
        if "gates/kernel" in a:
            r, u = np.split(sigmoid(both @ a["gates/kernel"] + a["gates/bias"]), 2, 1)
            n = np.tanh(np.concatenate([x_t, r * h], 1) @ a["candidate/kernel"] + a["candidate/bias"])
            return u * h + (1 - u) * n, c
        if len(a["bias"]) == 4:
            return np.tanh(both @ a["kernel"] + a["bias"]), c
        i, j, f, o = np.split(both @ a["kernel"] + a["bias"], 4, 1)
        c = c[:, :1] + np.zeros(4) if c.shape[1] < 4 else c
        c = sigmoid(f + 1 + a.get("w_f_diag", 0) * c) * c + sigmoid(i + a.get("w_i_diag", 0) * c) * np.tanh(j)
        return (sigmoid(o + a.get("w_o_diag", 0) * c) * np.tanh(c)) @ a.get("projection/kernel", np.eye(4)), c

    return scan(step, x, 2 if "projection/kernel" in a else 4)


CELLS = {
    "basic_lstm_cell": {"kernel": (7, 16), "bias": 16},
    "lstm_cell": {"kernel": (5, 16), "bias": 16, "projection/kernel": (4, 2)}
    | {f"w_{g}_diag": 4 for g in "ifo"},
    "gru_cell": {"gates/kernel": (7, 8), "gates/bias": 8, "candidate/kernel": (7, 4), "candidate/bias": 4},
    "basic_rnn_cell": {"kernel": (7, 4), "bias": 4},
}


@pytest.mark.parametrize("cell", CELLS)
def test_the_cells_of_tensorflow_1(tmp_path, cell):
    sides = {side: draw(seed, **CELLS[cell]) for seed, side in enumerate(("fw", "bw"))}
    values = {f"bi/{side}/{cell}/{role}": a for side, held in sides.items() for role, a in held.items()}
    values |= {f"{name}/Adam_1": a for name, a in values.items()} | {"out/w": HEAD}
    write_folder(tmp_path, tf.bundle("model.ckpt", values))
    assert_computes(
        cuprnn.load(tmp_path, "bi", activation="tanh", bias="input"),
        lambda x: np.concatenate([rnn_cell(sides["fw"], x), rnn_cell(sides["bw"], x[::-1])[::-1]], -1),
    )
    assert ("bias" in cuprnn.inspect(tmp_path)[0].assumed) == ("lstm" in cell)
    assert cuprnn.inspect(tmp_path)[0].wiring.axes == "BTI"
    assert list(tensors(tmp_path)) == ["out/w"]


def test_keras_layers_in_a_checkpoint_of_tensorflow_1(tmp_path):
    layers = [tf.layer("bi/forward_gru", FORWARD), tf.layer("bi/backward_gru", BACKWARD)]
    write_folder(tmp_path, tf.bundle("w", dict(pair for one in layers for pair in one["cell"].values())))
    assert_computes(
        cuprnn.load(tmp_path, merge="concat"), lambda x: equations.keras_both_ways(FORWARD, BACKWARD, x)
    )


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"saved_model.pb": FILES["saved_model.pb"]}, "lacks variables/variables.index"),
        (
            {name: data for name, data in FILES.items() if name != SHARD},
            "data-00000-of-00001', which is missing",
        ),
        (FILES | {SHARD: FILES[SHARD][:-1]}, "truncated"),
        (FILES | {SHARD: FILES[SHARD].replace(LSTM[2].tobytes(), bytes(80))}, "checksum of variables/"),
        (tf.bundle("a", {"w": HEAD}) | tf.bundle("b", {"w": HEAD}), "holds a.index, b.index; name the file"),
        (tf.bundle("a", {"w": HEAD}), "No variable is named as a recurrent cell's"),
        (tf.bundle("a", {"cudnn_lstm/opaque_kernel": HEAD}), "cuDNN's opaque vector"),
        (tf.bundle("a", {"rnn/layer_norm_basic_lstm_cell/state/gamma": HEAD}), "not those of a plain cell"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_is_named(tmp_path, files, cause):
    with pytest.raises(FileError, match=cause):
        cuprnn.load(write_folder(tmp_path, files), 0)


@pytest.mark.parametrize("name", [SHARD, "variables", "keras_metadata.pb"])
def test_no_link_leads_outside_the_folder(tmp_path, name):
    folder = write_folder(tmp_path / "model", FILES)
    (folder / name).rename(tmp_path / "outside")
    (folder / name).symlink_to(tmp_path / "outside")
    with pytest.raises(FileError, match="outside its folder"):
        cuprnn.load(folder, 0)


@pytest.mark.parametrize("name", ["keras_metadata.pb", "variables/variables.index", SHARD])
def test_mutated_files(tmp_path, survives_mutation, name):
    survives_mutation(FILES[name], count=40, file=tmp_path / name, path=write_folder(tmp_path, FILES))


def test_mutations_behind_the_checksums(tmp_path, survives_mutation):
    values = tf.tracked(MODEL)[0]
    index = write_folder(tmp_path, tf.bundle("w", values)) / "w.index"
    entries = tf.block(tf.entries_and_shards(values)[0])
    survives_mutation(entries, count=60, wrap=lambda data: tf.table({b"~": data}), file=index)
    key = "_CHECKPOINTABLE_OBJECT_GRAPH"
    survives_mutation(
        values[key], count=60, wrap=lambda data: zip_bytes(tf.bundle("w", values | {key: data}))
    )
