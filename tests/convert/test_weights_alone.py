"""What a file of weights alone settles after all: by a width, a name, or a file beside it."""

import json
import struct

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import AssumptionWarning, from_flax, to_arrays
from tests.convert import tensorflow_writer as tf
from tests.convert.archive_writers import write_folder
from tests.convert.keras_writers import by_path_bytes, h5_bytes, layer_config, scoped

pytestmark = pytest.mark.filterwarnings("ignore::cuprnn.convert.AssumptionWarning")

BOTH = cuprnn.init("lstm", 3, 5, bidirectional=True, bias="input", seed=0)
FORWARD, BACKWARD = to_arrays(BOTH, "keras")[:3], to_arrays(BOTH, "keras")[3:]
SIDES = scoped("bi/forward_lstm", FORWARD) | scoped("bi/backward_lstm", BACKWARD)
WIDE = np.ones((32, 1), "float32")


def old_h5(head):
    later = {"dense": {"dense/kernel:0": head}, "dense_1": {"dense_1/kernel:0": WIDE}}
    return {"w.h5": h5_bytes({"bi": SIDES, "global_max_pooling1d": {}, **later}, "2.4.0")}


def new_h5(head):
    sides = {"layers/bi/forward_layer/cell": FORWARD, "layers/bi/backward_layer/cell": BACKWARD}
    return {"w.h5": by_path_bytes(sides | {"layers/dense": [head], "layers/dense_1": [WIDE]})}


def checkpoint(head):
    layers = [
        {
            "forward_layer": tf.layer("bi/forward", FORWARD),
            "backward_layer": tf.layer("bi/backward", BACKWARD),
        },
        *({"kernel": (f"dense_{n}/kernel", kernel)} for n, kernel in enumerate((head, WIDE))),
    ]
    return tf.bundle("w", tf.tracked({f"layer_with_weights-{n}": one for n, one in enumerate(layers)})[0])


@pytest.mark.parametrize("files", [old_h5, new_h5, checkpoint])
def test_the_next_layers_width_settles_a_concatenation(tmp_path, files):
    def path_for(width):
        written = files(np.ones((width, 32), "float32"))
        return write_folder(tmp_path, written) / list(written)[-1]

    assert cuprnn.load(path_for(10)).spec == BOTH.spec
    with pytest.raises(cuprnn.Unsupported, match=r"takes 5 features.*Pass merge='sum'"):
        cuprnn.load(path_for(5))
    w = cuprnn.load(path_for(5), merge="mul")
    assert w.spec.merge == "mul" and np.array_equal(w.flat, BOTH.flat)


def test_a_layer_between_may_change_the_width(tmp_path):
    head = {"dense/kernel:0": np.ones((5, 1), "float32")}
    write_folder(tmp_path, {"w.h5": h5_bytes({"bi": SIDES, "lambda": {}, "dense": head}, "2.4.0")})
    with pytest.raises(cuprnn.Unsupported, match=r"no configuration for it\. Pass merge='concat'"):
        cuprnn.load(tmp_path / "w.h5")


@pytest.mark.parametrize("names", [("layers_0", "layers_1"), ("encoder", "classifier")])
def test_the_same_in_a_flax_tree(names):
    def tree(width):
        return dict(zip(names, (to_arrays(BOTH, "flax"), {"kernel": np.ones((width, 2))}), strict=True))

    assert from_flax(tree(10)).spec.merge == "concat"
    with pytest.raises(cuprnn.Unsupported, match="Pass merge='sum'"):
        from_flax(tree(5))


@pytest.mark.parametrize("widths", [(), (7,), (5, 10)])
def test_a_merge_is_refused_where_widths_in_no_order_leave_it_open(widths):
    heads = {f"head{width}": {"kernel": np.ones((width, 2))} for width in widths}
    with pytest.raises(cuprnn.Unsupported, match="the merge of layer 'encoder' is not known"):
        from_flax({"encoder": to_arrays(BOTH, "flax")} | heads)


@pytest.mark.parametrize("name", ["backward_lstm", "lstm_bw", "rev_1", "review_lstm"])
def test_a_name_that_says_backwards(tmp_path, name):
    cell = {f"{name}/lstm_cell/kernel": np.ones((8, 20), "float32"), f"{name}/lstm_cell/bias": FORWARD[2]}
    write_folder(tmp_path, {"w.h5": h5_bytes({name: scoped(name, FORWARD)})} | tf.bundle("w", cell))
    for load in (
        lambda **fields: cuprnn.load(tmp_path / "w.h5", **fields),
        lambda **fields: cuprnn.load(tmp_path / "w", bias="input", **fields),
        lambda **fields: from_flax({name: to_arrays(BOTH, "flax")["forward_rnn"]}, **fields),
    ):
        assert [load(reverse=given).spec.reverse for given in (False, True)] == [False, True]
        if name == "review_lstm":
            assert not load().spec.reverse
            continue
        with pytest.raises(cuprnn.Unsupported, match=r"says that it runs backwards\. Pass reverse=True"):
            load()


def description(name="lstm", **settings):
    layer = layer_config("LSTM", name, go_backwards=True, activation="relu", **settings)
    return json.dumps({"class_name": "Sequential", "config": {"layers": [layer]}}).encode()


@pytest.mark.parametrize(
    "weights",
    [h5_bytes({"lstm": scoped("lstm", FORWARD)}), by_path_bytes({"layers/lstm/cell": FORWARD})],
    ids=["2", "3"],
)
def test_a_configuration_of_the_same_name_is_used_if_it_fits(tmp_path, weights):
    path = write_folder(tmp_path, {"tagger2_weights.h5": weights, "tagger3.json": description()})
    path /= "tagger2_weights.h5"
    for unfit in (b"{}", b"[1", b"[1]", description(units=6)):
        write_folder(tmp_path, {"tagger2.json": unfit})
        with pytest.warns(AssumptionWarning):
            assert not cuprnn.load(path).spec.reverse
    write_folder(tmp_path, {"tagger2_model.json": description()})
    (layer,) = cuprnn.inspect(path)
    assert (layer.spec.reverse, layer.spec.activation, layer.assumed) == (True, "relu", {})
    assert layer.notes == ("its configuration is tagger2_model.json",)


def node(name, op, *inputs, **attributes):
    listed = [tf.field(5, tf.field(1, key) + tf.field(2, value)) for key, value in attributes.items()]
    return b"".join([tf.field(1, name), tf.field(2, op), *(tf.field(3, each) for each in inputs), *listed])


def step(bias, output=""):
    """A cell with a forget_bias of 0.25. Within a function, outputs have names."""
    return [
        node("total", "BiasAdd", "product", bias),
        node("split", "Split", "axis", "total"),
        node("number", "Const", value=tf.field(8, tf.field(5, struct.pack("<f", 0.25)))),
        node("add", "AddV2", f"split{output}:2", "number"),
        node("squash", "Tanh", "c"),
    ]


def graph(*nodes):
    return b"".join(tf.field(1, each) for each in nodes)


BIAS, THREE = "rnn/lstm_cell/bias", b"\x25" + struct.pack("<f", 3)
BODY = tf.field(1, tf.field(1, "body") + tf.field(2, tf.field(1, "count")) + tf.field(2, tf.field(1, "b")))
BODY += b"".join(
    tf.field(3, each) for each in (node("read", "ReadVariableOp", "b"), *step("read:value:0", ":output"))
)
CELL = {"rnn/lstm_cell/kernel": np.ones((8, 20), "float32"), BIAS: np.zeros(20, "float32")}
GRAPHS = {
    "frames": graph(node("read", "Identity", BIAS), node("enter", "Enter", "read", "^other"), *step("enter")),
    "function": graph(node("loop", "While", "0", BIAS, body=tf.field(10, tf.field(1, "body"))))
    + tf.field(2, tf.field(1, BODY)),
    "block": graph(node("block", "BlockLSTM", "x", BIAS, forget_bias=b"\x25" + struct.pack("<f", 0.25))),
    "another cell's": graph(*step("other/lstm_cell/bias")),
}


@pytest.mark.parametrize("kind", GRAPHS)
def test_the_forget_bias_comes_from_the_graph(tmp_path, kind):
    write_folder(tmp_path, tf.bundle("w", CELL) | {"w.meta": tf.field(2, GRAPHS[kind])})
    is_known = kind != "another cell's"
    if not is_known:
        with pytest.raises(cuprnn.Unsupported, match=r"forget_bias.*\.meta.*Pass bias='input'"):
            cuprnn.load(tmp_path)
    expected = np.repeat([0, 0.25 if is_known else 1, 0, 0], 5)
    np.testing.assert_array_equal(
        cuprnn.load(tmp_path, **{} if is_known else {"bias": "input"})["bias_ih_l0"], expected
    )


@pytest.mark.parametrize(
    ("nodes", "field", "value"),
    [
        ([*step(BIAS), node("clip_by_value/Minimum", "Minimum", "c", "bound")], "cell_clip", 3),
        ([node("block", "BlockLSTM", "x", BIAS, forget_bias=THREE, cell_clip=THREE)], "cell_clip", 3),
        ([*step(BIAS)[:-1], node("squash", "Relu", "c"), node("head/Tanh", "Tanh")], "activation", "relu"),
    ],
    ids=["clip", "block", "relu"],
)
def test_a_graph_that_speaks_against_a_default(tmp_path, nodes, field, value):
    write_folder(tmp_path, tf.bundle("w", CELL) | {"w.meta": tf.field(2, graph(*nodes))})
    with pytest.raises(cuprnn.Unsupported, match=field):
        cuprnn.load(tmp_path)
    assert getattr(cuprnn.load(tmp_path, **{field: value}).spec, field) == value


def test_mutated_graphs(tmp_path, survives_mutation):
    write_folder(tmp_path, tf.bundle("w", CELL))
    for data in GRAPHS.values():
        survives_mutation(tf.field(2, data), count=20, file=tmp_path / "w.meta", path=tmp_path / "w")
