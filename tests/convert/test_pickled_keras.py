"""Keras models in pickles and joblib files, as each version of Keras reduces them."""

import io
import json
import os
import pickle

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import FileError, tensors
from tests.convert import equations, tensorflow_writer
from tests.convert.archive_writers import tar_bytes, zip_bytes
from tests.convert.equations import assert_computes, keras_arrays, relu
from tests.convert.keras_writers import (
    archive_bytes,
    by_path_bytes,
    h5_bytes,
    layer_config,
    scoped,
    sequential_json,
)

joblib = pytest.importorskip("joblib")

pytest_plugins = ["tests.convert.model_file"]
pytestmark = pytest.mark.filterwarnings("error::cuprnn.convert.AssumptionWarning")

ARRAYS, CONFIG = keras_arrays(4), layer_config("LSTM", activation="relu")
JSON, WEIGHTS = sequential_json(CONFIG), by_path_bytes({"layers/lstm/cell": ARRAYS})
ARCHIVE = archive_bytes(WEIGHTS, JSON)
SAVED_MODEL = tensorflow_writer.saved_model(
    {"layer-0": tensorflow_writer.layer("rnn", ARRAYS, config=CONFIG)}
)


class Reduced:
    """Unpickling it would fail the test."""

    def __init__(self, *args, state=None):
        self.args, self.state = args, state

    def __reduce__(self):
        return pytest.fail, self.args, self.state


class Wrapper:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def keras_2_2():
    weights = {name: pickle.dumps(array) for name, array in scoped("rnn", ARRAYS).items()}
    group = weights | {"weight_names": [name.encode() for name in weights]}
    saved = {"layer_names": [b"rnn"], "keras_version": b"2.3.1", "rnn": group}
    return Reduced(state={"model_config": JSON, "model_weights": saved})


MODELS = {
    "3": Reduced(io.BytesIO(ARCHIVE)),
    "2.12": Reduced(ARCHIVE),
    "2.11": Reduced(zip_bytes({"variables.h5": WEIGHTS, "config.json": JSON})),
    "2.6": Reduced(np.frombuffer(tar_bytes(SAVED_MODEL), "uint8")),
    "2.2": keras_2_2(),
    "h5": Reduced(state={"model_str": h5_bytes({"rnn": scoped("rnn", ARRAYS)}, configs=[CONFIG])}),
    "unpack": Reduced(json.loads(JSON), None, [np.ones((3, 3)), *ARRAYS]),
    "to_json": {"config": JSON.decode(), "weights": ARRAYS},
    "get_config": (json.loads(JSON)["config"], ARRAYS),
}


def assert_is_the_layer(path, layer=None):
    assert_computes(cuprnn.load(path, layer), lambda x: equations.keras(ARRAYS, x, relu))


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("model", MODELS)
def test_each_way_in_which_a_model_is_pickled(as_file, model, protocol):
    assert_is_the_layer(as_file(pickle.dumps(MODELS[model], protocol)), "rnn")


@pytest.mark.parametrize("compress", [0, 3, "gzip", "bz2", "xz", "lzma"])
@pytest.mark.parametrize("model", ["3", "2.6"])
def test_joblib_with_arrays_of_every_kind_around_the_model(tmp_path, model, compress):
    scale = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    odd = [np.array(["ab", None]), np.array(["abc"]), np.zeros(2, "i4,f8"), np.zeros(1, "M8[s]"), np.zeros(0)]
    pipeline = Wrapper(
        steps=[("scaler", Wrapper(odd=odd, scale_=scale)), ("net", Wrapper(model_=MODELS[model]))]
    )
    joblib.dump({"pipeline": pipeline}, path := tmp_path / "model", compress)
    assert_is_the_layer(path)
    np.testing.assert_array_equal(tensors(path)["pipeline.steps.0.1.scale_"], scale)


def test_several_models_are_named_by_their_place(as_file):
    path = as_file(pickle.dumps({"open": MODELS["3"], "close": MODELS["2.12"]}))
    assert [info.name for info in cuprnn.inspect(path)] == ["open/rnn", "close/rnn"]
    assert_is_the_layer(path, "close/rnn")


def test_a_pickle_that_keras_itself_made(as_file):
    pytest.importorskip(os.environ.setdefault("KERAS_BACKEND", "torch"))
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((6, 3)), keras.layers.LSTM(5, activation="relu")])
    model.set_weights(ARRAYS)
    assert_is_the_layer(as_file(pickle.dumps(model)))


def test_a_state_dict_in_a_joblib_file(tmp_path, random_weights):
    w = random_weights("gru")
    joblib.dump(dict(w), tmp_path / "model")
    np.testing.assert_array_equal(cuprnn.load(tmp_path / "model").flat, w.flat)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (Wrapper(coef_=np.ones(2)), "It is a pickled .*Wrapper"),
        (Reduced(ARCHIVE[:-30]), "its Keras model: truncated"),
        (Reduced(tar_bytes({"saved_model.pb": SAVED_MODEL["saved_model.pb"]})), "on Windows, Keras 2.6"),
        ({"config": JSON.decode(), "weights": ARRAYS[:1]}, "holds no weights for it"),
    ],
)
def test_what_is_wrong_is_named(as_file, value, cause):
    with pytest.raises(FileError, match=cause):
        cuprnn.load(as_file(pickle.dumps(value)))


@pytest.mark.parametrize("model", ["3", "2.6", "2.2", "get_config"])
def test_mutated_files(survives_mutation, model):
    joblib.dump(MODELS[model], buffer := io.BytesIO())
    survives_mutation(buffer.getvalue(), count=40)
