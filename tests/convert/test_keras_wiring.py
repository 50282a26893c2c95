"""What lies between a Keras model's recurrent layers is kept or named, in its files and when it is live."""

import contextlib
import pickle

import numpy as np
import pytest
from click.testing import CliRunner

import cuprnn
from cuprnn.cli import main
from cuprnn.convert import Wiring, from_keras
from cuprnn.convert._wiring import Mask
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
    "ignore::DeprecationWarning",
    "ignore:.*does not support masking",
    "ignore::cuprnn.convert.AssumptionWarning",
)

REAL = np.arange(5) >= [[2], [1]]
PADDED = np.where(REAL[..., None], X, np.float32(2))


def gru(name, units=3, **options):
    return layers.GRU(units, name=name, **ALL | options)


def sequential(*members):
    return randomised(keras.Sequential([keras.Input((5, 3)), *members]))


def functional(wire):
    x = keras.Input((5, 3), name="x")
    return randomised(keras.Model(x, wire(x)))


def in_turn(*members):
    def wire(x):
        for member in members:
            x = member(x)
        return x

    return functional(wire)


def handed_over(x):
    y, h = gru("a", return_state=True)(x)
    return gru("b")(y, initial_state=h)


def residual(x):
    return gru("b")(gru("a")(x) + x)


def twice(x):
    a = gru("a")
    return gru("b")(a(a(x)))


def masked_above(x):
    return gru("b")(gru("a")(x), mask=keras.ops.any(keras.ops.greater(x, 0), axis=-1))


def between(*members, **options):
    return lambda: sequential(gru("a", **options), *(member() for member in members), gru("b"))


CHAINS = {
    "narrowing": lambda: sequential(gru("a", 6), layers.Dropout(0.5), layers.LSTM(2, **ALL)),
    "idle": lambda: in_turn(
        gru("a"), layers.GaussianNoise(1), layers.Activation("linear"), layers.SpatialDropout1D(0.5), gru("b")
    ),
    "nested": lambda: in_turn(in_turn(gru("a", 4)), keras.Sequential([gru("b", 2), gru("c")]), gru("d")),
    "flipped and back": lambda: sequential(
        gru("a", go_backwards=True), gru("b", 4), gru("c", go_backwards=True), layers.Bidirectional(gru("d"))
    ),
    "unlike cells": lambda: sequential(
        layers.RNN([layers.LSTMCell(4), layers.GRUCell(2)], go_backwards=True, **ALL),
        gru("b", go_backwards=True),
    ),
}
GAPS = {
    "BatchNormalization": between(layers.BatchNormalization),
    "Activation": between(lambda: layers.Activation("relu")),
    r"TimeDistributed\(Dense\)": between(lambda: layers.TimeDistributed(layers.Dense(3))),
    "Doubler": between(Doubler),
    "RepeatVector": between(lambda: layers.RepeatVector(5), return_sequences=False),
    "LayerNormalization": between(lambda: keras.Sequential([layers.LayerNormalization()])),
    "'a' gets no mask, but 'b' gets a mask from Masking": between(layers.Masking),
    "bidirectional, and gets its x flipped": lambda: sequential(
        gru("a", go_backwards=True), layers.Bidirectional(gru("b"))
    ),
    "initial state from 'a'": lambda: functional(handed_over),
    "Add": lambda: functional(residual),
    "another call of 'a'": lambda: functional(twice),
    "a mask from Any": lambda: functional(masked_above),
    "parallel branches": lambda: functional(lambda x: [gru("a")(x), gru("b")(x)]),
    "Dropout": lambda: functional(lambda x: gru("b")(layers.Dropout(0.5)(gru("a")(x), training=True))),
}


def readers(model, folder):
    """A `load` for each form of the model that records its wiring."""
    (folder / "m.pkl").write_bytes(pickle.dumps((model.to_json(), model.get_weights())))
    paths = [saved(model, folder / "m.keras"), saved(model, folder / "m.h5"), folder / "m.pkl"]
    loads = [lambda layer=None, path=path: cuprnn.load(path, layer) for path in paths]
    return [*loads, lambda layer=None: from_keras(model, layer)]


@pytest.mark.parametrize("kind", CHAINS)
def test_a_plain_chain_opens_whole(tmp_path, kind):
    model = CHAINS[kind]()
    for load in readers(model, tmp_path):
        w = load()
        assert isinstance(w, cuprnn.Weights if kind == "idle" else cuprnn.Stack)
        assert_agree(cuprnn.infer(w, X, batch_first=True)[0], output_of(model))


@pytest.mark.parametrize("cause", GAPS)
def test_anything_else_is_refused_by_name(tmp_path, cause):
    for load in readers(GAPS[cause](), tmp_path):
        for layer in (None, [0, 1]):
            with pytest.raises(ValueError, match=cause):
                load(layer)
        assert load(1).spec.hidden_size == 3


def test_layers_in_the_wrong_order_or_with_one_left_out(tmp_path):
    path = saved(sequential(gru("a"), gru("b"), gru("c")), tmp_path / "m.keras")
    with pytest.raises(ValueError, match="'a' comes before 'b'"):
        cuprnn.load(path, ["b", "a"])
    with pytest.raises(ValueError, match="'c' is fed by 'b'"):
        cuprnn.load(path, ["a", "c"])
    assert cuprnn.load(path, ["b", "c"]).spec.num_layers == 2


@pytest.mark.parametrize("file", ["m.keras", "m.h5"])
@pytest.mark.parametrize("build", [sequential, in_turn])
def test_inspect_gives_the_mask_and_the_layers_around(tmp_path, file, build):
    both = layers.Bidirectional(gru("a", return_sequences=False))
    model = build(layers.Masking(2.0, name="m"), layers.Dropout(0.5), both, layers.Dense(2, name="head"))
    path = saved(model, tmp_path / file)
    (wiring,) = (info.wiring for info in cuprnn.inspect(path))
    mask = Mask("Masking 'm'", 2, skipped="repeated")
    assert wiring == Wiring(sources=(), after=(("head", "Dense"),), mask=mask, axes="BTI", last_only=True)
    h, _ = cuprnn.infer(cuprnn.load(path), PADDED, batch_first=True, mask=REAL, output="last")
    assert_agree(output_of(model.layers[-1], h), output_of(model, PADDED))


@pytest.mark.parametrize(
    "members",
    [
        lambda: [gru("a"), gru("b"), gru("c", return_sequences=False)],
        lambda: [layers.Bidirectional(gru("a")), gru("b")],
        lambda: [layers.TimeDistributed(layers.Dropout(0.5)), gru("a")],
    ],
)
def test_a_mask_reaches_the_layers_that_this_keras_hands_it_to(tmp_path, monkeypatch, members):
    runtime = pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    model, x = sequential(layers.Masking(), *members()), X * (np.arange(5) % 3 != [[0], [1]])[..., None]
    saved(model, tmp_path / "m.keras")
    np.savez("io.npz", x=x, y=(y := output_of(model, x)))
    for line in (
        "run m.keras --input io.npz --expect io.npz",
        "convert m.keras copy.onnx",
        "run copy.onnx --input io.npz --expect io.npz",
    ):
        result = CliRunner().invoke(main, line.split())
        assert result.exit_code == 0, result.output
    assert_agree(runtime.InferenceSession("copy.onnx").run(["y"], {"x": x})[0], y)


@pytest.mark.parametrize(
    ("version", "options", "cause"),
    [
        ("2.15.0", {}, None),
        ("3.15.0", {}, None),
        ("3.16.0", {}, "'a' gets a mask from Masking 'm', but 'b' gets no mask"),
        ("3.15.0", {"go_backwards": True}, "not flipped with the y of 'a'"),
    ],
)
def test_a_chain_must_have_one_mask(tmp_path, version, options, cause):
    path = saved(sequential(layers.Masking(name="m"), gru("a", **options), gru("b")), tmp_path / "m.h5")
    with pytest.importorskip("h5py").File(path, "r+") as file:
        file["model_weights"].attrs["keras_version"] = version
    with pytest.raises(ValueError, match=cause) if cause else contextlib.nullcontext():
        assert cuprnn.load(path).spec.num_layers == 2


def test_a_mask_that_x_does_not_show_and_a_state_from_the_caller(tmp_path):
    tokens, h0 = keras.Input((5,), dtype="int32"), keras.Input((3,), name="h0")
    x = layers.Embedding(9, 3, mask_zero=True, name="e")(tokens)
    y = gru("c")(gru("b")(layers.Conv1D(3, 1)(x)), initial_state=h0)
    path = saved(keras.Model([tokens, h0], [gru("a")(x), y]), tmp_path / "m.keras")
    a, b, c = (wiring for _, wiring in sorted((info.name, info.wiring) for info in cuprnn.inspect(path)))
    assert a.before == (("e", "Embedding"),) and "mask_zero" in a.mask.origin and a.mask.value is None
    assert c.state == ("the input 'h0'", True) and b.mask is None
    assert cuprnn.load(path, ["b", "c"]).spec.num_layers == 2


@pytest.mark.parametrize(("output", "after"), [(0, ()), (2, (("a", "a final state of"),))])
def test_a_model_that_goes_on_with_a_final_state(tmp_path, output, after):
    model = functional(lambda x: layers.LSTM(3, return_state=True, name="a")(x)[output])
    (info,) = cuprnn.inspect(saved(model, tmp_path / "m.keras"))
    assert info.wiring.after == after


def test_weights_alone_show_the_layers_in_keras_order(tmp_path):
    model = sequential(
        layers.Masking(),
        *(gru("a"), layers.Dropout(0.5), gru("b"), layers.BatchNormalization(name="norm")),
        *(
            gru("c", return_sequences=False),
            layers.RepeatVector(5),
            gru("d"),
            layers.Rescaling(2.0),
            gru("e"),
        ),
    )
    path = saved(model, tmp_path / "m.weights.h5")
    assert cuprnn.inspect(path)[0].wiring.mask.origin.startswith("Masking")
    assert cuprnn.load(path, ["a", "b"]).spec.num_layers == 2
    for pair, cause in {
        "bc": "'norm' between",
        "cd": "repeat_vector",
        "de": "rescaling",
        "": "pass layer",
    }.items():
        with pytest.raises(ValueError, match=cause):
            cuprnn.load(path, list(pair) or None)
