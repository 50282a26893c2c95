"""Against the real Keras: on files that it writes here, and on its live layers."""

import warnings

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import AssumptionWarning, from_arrays, from_keras, to_arrays, to_keras
from cuprnn.spec import activations_of
from tests.convert.keras_support import (
    ALL,
    Doubler,
    X,
    assert_agree,
    keras,
    layers,
    output_of,
    randomised,
    saved,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::cuprnn.convert.AssumptionWarning"
)

LAYERS = {
    "lstm": lambda: layers.LSTM(4, **ALL),
    "no bias": lambda: layers.LSTM(4, use_bias=False, **ALL),
    "activations": lambda: layers.LSTM(4, activation="softsign", recurrent_activation="hard_sigmoid", **ALL),
    "gru": lambda: layers.GRU(4, **ALL),
    "reset before": lambda: layers.GRU(4, reset_after=False, **ALL),
    "reset before, no bias": lambda: layers.GRU(4, reset_after=False, use_bias=False, **ALL),
    "relu": lambda: layers.SimpleRNN(4, activation="relu", **ALL),
    "linear": lambda: layers.SimpleRNN(4, activation=None, **ALL),
    "backwards": lambda: layers.GRU(4, go_backwards=True, **ALL),
    "concat": lambda: layers.Bidirectional(layers.LSTM(4, **ALL)),
    "sum": lambda: layers.Bidirectional(layers.GRU(4, **ALL), merge_mode="sum"),
    "mul": lambda: layers.Bidirectional(layers.SimpleRNN(4, **ALL), merge_mode="mul"),
    "ave": lambda: layers.Bidirectional(layers.RNN(layers.GRUCell(4), **ALL), merge_mode="ave"),
    "stacked cells": lambda: layers.RNN([layers.LSTMCell(4), layers.LSTMCell(4)], **ALL),
}


class OwnCell(layers.SimpleRNNCell):
    pass


def sequential(*members):
    return randomised(keras.Sequential([keras.Input((None, 3)), *members]))


def run(w, x=X, **options):
    y = cuprnn.infer(w, x, batch_first=True, **options)[0]
    return y[:, ::-1] if w.spec.reverse else y


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    """Every kind of layer side by side in one model, and its files."""
    x, members = keras.Input((None, 3)), {kind: make() for kind, make in LAYERS.items()}
    model = randomised(keras.Model(x, [layer(x) for layer in members.values()]))
    folder = tmp_path_factory.mktemp("zoo")
    return members, {name: saved(model, folder / name) for name in ("m.keras", "m.h5", "m.weights.h5")}


@pytest.mark.parametrize("kind", LAYERS)
def test_layers_with_a_configuration_need_no_guess(zoo, kind):
    members, files = zoo
    layer = members[kind]
    with warnings.catch_warnings(action="error", category=AssumptionWarning):
        read = [cuprnn.load(files[name], layer.name) for name in ("m.keras", "m.h5")]
    for w in [*read, from_keras(layer)]:
        assert_agree(run(w), output_of(layer))


@pytest.mark.parametrize("kind", LAYERS)
def test_weights_alone_mark_every_field_that_may_be_wrong(zoo, kind):
    members, files = zoo
    layer, path = members[kind], files["m.weights.h5"]
    (info,) = [info for info in cuprnn.inspect(path) if info.name == layer.name]
    spec = from_keras(layer).spec
    known = vars(spec) | {"activation": activations_of(spec)[0]}
    truth = {field: known[field] for field in info.assumed}
    if spec.num_gates == 1 or truth.keys() & {"reset_after", "merge"}:
        with pytest.raises(cuprnn.Unsupported, match="is not known"):
            cuprnn.load(path, layer.name)
    else:
        with pytest.warns(AssumptionWarning) as caught:
            cuprnn.load(path, layer.name)
        assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error", category=AssumptionWarning):
        assert_agree(run(cuprnn.load(path, layer.name, **truth)), output_of(layer))


def test_every_activation_of_keras_is_the_same_function_or_mixes_units():
    refused = set()
    for name in keras.src.activations.ALL_OBJECTS_DICT.keys() - {"threshold", "glu"}:  # those two cannot run
        layer = layers.SimpleRNN(4, activation=name, **ALL)
        x = X[:, :1] * 2
        model = sequential(layer)
        try:
            assert_agree(run(from_keras(layer), x), output_of(model, x))
        except cuprnn.Unsupported:
            refused.add(name)
    assert refused == {"softmax", "log_softmax", "sparsemax"}


def test_every_container_lists_layers_in_the_models_order(zoo):
    members, files = zoo
    for path in files.values():
        assert [info.name for info in cuprnn.inspect(path)] == [layer.name for layer in members.values()]


def test_weights_alone_keep_the_order_of_large_and_small_layers(tmp_path):
    kinds = [layers.SimpleRNN, layers.LSTM, layers.GRU] * 2
    model = sequential(*(kind(units, **ALL) for kind, units in zip(kinds, (2, 40, 2, 1, 20, 1), strict=True)))
    infos = cuprnn.inspect(saved(model, tmp_path / "m.weights.h5"))
    assert [info.name for info in infos] == [layer.name for layer in model.layers]


@pytest.mark.parametrize("file", ["m.keras", "m.h5", "m.weights.h5"])
def test_nested_models_custom_layers_and_other_arrays(tmp_path, file):
    frozen, second = layers.GRU(3, name="frozen", trainable=False, **ALL), layers.GRU(3, name="second", **ALL)
    inner = keras.Sequential([keras.Input((None, 3)), frozen, second], name="inner")
    model = sequential(
        Doubler(name="doubler"), inner, layers.GRU(3, name="top"), layers.Dense(2, name="head")
    )
    path = saved(model, tmp_path / file)
    assert [info.name for info in cuprnn.inspect(path)] == ["inner/frozen", "inner/second", "top"]
    arrays = cuprnn.convert.tensors(path)
    names = (
        ["doubler/gain", "head/kernel", "head/bias"] if file == "m.h5" else ["doubler/0", "head/0", "head/1"]
    )
    assert sorted(arrays) == sorted(names)
    gain, kernel, bias = (arrays[name] for name in names)
    y = run(cuprnn.load(path, ["frozen", "second", "top"]), 2 * gain * X, output="last")
    assert_agree(y @ kernel + bias, output_of(model))


@pytest.mark.parametrize("file", ["m.keras", "m.h5"])
def test_unlike_directions_and_unlike_cells_come_apart(tmp_path, file):
    backward = layers.GRU(2, go_backwards=True, **ALL)
    both = layers.Bidirectional(layers.LSTM(4, **ALL), backward_layer=backward, name="both")
    stack = layers.RNN([layers.SimpleRNNCell(5), layers.GRUCell(2)], name="stack", **ALL)
    model = sequential(both, stack)
    path = saved(model, tmp_path / file)
    names = ["both/forward", "both/backward", "stack/0", "stack/1"]
    assert [info.name for info in cuprnn.inspect(path)] == names
    ws = [cuprnn.load(path, name) for name in names]
    y = np.concatenate([cuprnn.infer(w, X, batch_first=True)[0] for w in ws[:2]], -1)
    assert_agree(run(ws[3], run(ws[2], y)), output_of(model))


@pytest.mark.parametrize("file", ["m.keras", "m.h5"])
def test_what_has_no_spec_is_refused_by_name(tmp_path, file):
    model = sequential(
        layers.RNN(OwnCell(3), name="own", **ALL), layers.LSTM(4, activation="softmax", name="softmax")
    )
    path = saved(model, tmp_path / file)
    with pytest.warns(AssumptionWarning, match="'own'.*not Keras's own"):
        assert [info.name for info in cuprnn.inspect(path)] == ["softmax"]
    with pytest.raises(cuprnn.Unsupported, match=r"activation.*'softmax'"):
        cuprnn.load(path, "softmax")
    assert cuprnn.load(path, "softmax", activation="relu").spec.activation == "relu"
    with pytest.raises(cuprnn.Unsupported, match="'own'"):
        from_keras(model)


def test_weights_alone_doubt_a_cell_with_another_name(tmp_path):
    path = saved(sequential(layers.RNN(OwnCell(3))), tmp_path / "m.weights.h5")
    assert "own_cell" in cuprnn.inspect(path)[0].assumed["cell"]


def test_a_subclassed_model_and_a_model_saved_as_a_folder(tmp_path):
    class Tagger(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder = layers.Bidirectional(layers.GRU(4, **ALL), name="words")

        def call(self, x):
            return self.encoder(x)

    tagger = Tagger()
    tagger(X)
    path = saved(randomised(tagger), tmp_path / "m.keras")
    assert_agree(run(cuprnn.load(path, "words", merge="concat")), output_of(tagger))
    model = sequential(LAYERS["activations"]())
    model.save(tmp_path / "folder", zipped=False)
    assert_agree(run(cuprnn.load(tmp_path / "folder" / "model.weights.h5")), output_of(model))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_the_type_is_kept(tmp_path, random_weights, dtype):
    w = random_weights("gru", num_layers=2, dtype=dtype)
    try:
        model = to_keras(w)
    except cuprnn.Unsupported:
        assert (dtype, keras.backend.backend()) == ("float64", "jax")
        return
    for back in (from_keras(model), cuprnn.load(saved(model, tmp_path / "m.keras"), [0, 1])):
        assert back.dtype == w.dtype and back.flat.tobytes() == w.flat.tobytes()


@pytest.mark.parametrize(
    ("cell", "spec"),
    [
        ("lstm", {}),
        ("lstm", {"num_layers": 3, "bidirectional": True, "merge": ["mean", "concat", "mul"]}),
        ("lstm", {"gate_activation": "hard_sigmoid_6", "activation": "relu", "bias": "none"}),
        ("gru", {"gate_activation": "hard_sigmoid_5", "reset_after": False, "bidirectional": True}),
        ("gru", {"num_layers": 2, "reverse": True, "bias": "recurrent"}),
        ("rnn_relu", {"reverse": True}),
        ("rnn_tanh", {"activation": "identity"}),
    ],
)
def test_to_keras_computes_the_same_and_comes_back(random_weights, assert_same_function, cell, spec):
    w = random_weights(cell, dtype="float32", **spec)
    model = to_keras(w)
    assert_agree(output_of(model), run(w))
    assert_same_function(from_keras(model), w, atol=1e-5)


def test_the_old_hard_sigmoid_survives_a_file_of_keras_3(tmp_path, random_weights):
    w = random_weights("gru", num_layers=2, gate_activation="hard_sigmoid_5", dtype="float32")
    path = saved(to_keras(w, return_sequences=False), tmp_path / "m.keras")
    assert cuprnn.load(path, [0, 1]).spec == w.spec
    assert_agree(output_of(keras.saving.load_model(path)), run(w, output="last"))


def test_arrays_are_those_of_get_weights():
    layer = sequential(LAYERS["sum"]())
    w = from_arrays("keras", layer.get_weights(), merge="sum")
    assert_agree(run(w), output_of(layer))
    for ours, theirs in zip(to_arrays(w, "keras"), layer.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_two_outputs_are_the_halves_of_y():
    layer = layers.Bidirectional(layers.GRU(4, **ALL), merge_mode=None)
    layer.build(X.shape)
    halves = [keras.ops.convert_to_numpy(half) for half in randomised(layer)(X)]
    assert_agree(run(from_keras(layer)), np.concatenate(halves, -1))


def test_from_keras_says_what_is_wrong():
    with pytest.raises(ValueError, match="no weights yet"):
        from_keras(layers.LSTM(2))
    with pytest.raises(TypeError, match="Keras layer"):
        from_keras("model.keras")
    model = sequential(layers.GRU(3, name="a", **ALL), layers.Dense(3), layers.GRU(3, name="b"))
    with pytest.raises(ValueError, match=r"'a'.*'b'"):
        from_keras(model)
    assert_agree(run(from_keras(model, "a")), output_of(model.layers[0]))
