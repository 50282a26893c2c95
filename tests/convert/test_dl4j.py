import io
import json
import struct
import zipfile

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import FileError, tensors
from tests.convert import equations
from tests.convert.equations import assert_computes, draw
from tests.support import dtype_of

pytest_plugins = ["tests.convert.model_file"]

TYPES = {"float32": "FLOAT", "float64": "DOUBLE", "float16": "HALF", "bfloat16": "BFLOAT16"}
SHORT_NAMES = {
    "GravesLSTM": "gravesLSTM",
    "GravesBidirectionalLSTM": "gravesBidirectionalLSTM",
    "DenseLayer": "dense",
}


def nd4j(vector, mode="MIXED_DATA_TYPES", shape=None, strides=None):
    shape = shape or (1, len(vector))
    code, integers = ("i", "INT") if mode == "JAVACPP" else ("q", "LONG")

    def header(count, kind):
        return struct.pack(
            f">H{len(mode)}s{code}H{len(kind)}s", len(mode), mode.encode(), count, len(kind), kind.encode()
        )

    info = [len(shape), *shape, *(strides or [1] * len(shape)), 0, 1, ord("c")]
    values = vector.view(f"u{vector.itemsize}").astype(f">u{vector.itemsize}").tobytes()
    description = header(len(info), integers) + struct.pack(f">{len(info)}{code}", *info)
    return description + header(len(vector), TYPES[vector.dtype.name]) + values


def flat(*tables):
    return np.concatenate([array.ravel("F") for table in tables for array in table.values()])


def archive(network, coefficients):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as members:
        members.writestr("configuration.json", network if isinstance(network, bytes) else json.dumps(network))
        members.writestr("coefficients.bin", coefficients)
    return stream.getvalue()


def layer(kind, activation="TanH", gates="Sigmoid", dialect="1.0", **fields):
    fields = {"nin": 3, "nout": 4} | fields
    if dialect == "0.6":
        return {SHORT_NAMES.get(kind, kind): fields | {"activationFunction": activation.lower()}}
    functions = {"activationFn": activation, "gateActivationFn": gates}
    if dialect == "0.8":
        return {SHORT_NAMES.get(kind, kind): fields | {key: {name: {}} for key, name in functions.items()}}
    fields |= {
        key: {"@class": f"org.nd4j.linalg.activations.impl.Activation{name}"}
        for key, name in functions.items()
    }
    return {"@class": f"org.deeplearning4j.nn.conf.layers.{kind}"} | fields


def sequential(*layers):
    return {"confs": [{"layer": one, "variables": ["W"]} for one in layers]}


def lstm(seed=0, names=("{}",), extra=0, dtype="float64"):
    shapes = {"W": (3, 16), "RW": (4, 16 + extra), "b": (1, 16)}
    return draw(seed, dtype, **{name.format(key): shape for name in names for key, shape in shapes.items()})


@pytest.fixture
def model(as_file):
    return lambda network, *tables: as_file(archive(network, nd4j(flat(*tables))))


@pytest.mark.parametrize(
    ("dialect", "mode"), [("0.6", "JAVACPP"), ("0.8", "LONG_SHAPE"), ("1.0", "MIXED_DATA_TYPES")]
)
def test_graves_layers_in_each_dialect(dialect, mode, as_file):
    kinds = ("DenseLayer", "GravesLSTM", "GravesBidirectionalLSTM")
    dense, one_way, both = draw(W=(3, 4), b=4), lstm(1, extra=3), lstm(2, ("{}F", "{}B"), extra=3)
    network = sequential(*(layer(kind, "SoftSign", dialect=dialect) for kind in kinds))
    path = as_file(archive(network, nd4j(flat(dense, one_way, both), mode)))

    def run(table, x, names="{}"):
        return equations.dl4j(table, x, names, act=lambda a: a / (1 + abs(a)))

    assert_computes(cuprnn.load(path, "layer1"), lambda x: run(one_way, x))
    assert_computes(cuprnn.load(path, 1), lambda x: run(both, x, "{}F") + run(both, x[::-1], "{}B")[::-1])
    np.testing.assert_equal(tensors(path), {"layer0.W": dense["W"], "layer0.b": dense["b"]})


@pytest.mark.parametrize(
    ("mode", "merge"),
    [
        ("CONCAT", lambda *ys: np.dstack(ys)),
        ("ADD", np.add),
        ("MUL", np.multiply),
        ("AVERAGE", lambda a, b: (a + b) / 2),
    ],
)
def test_bidirectional_modes_through_wrappers(mode, merge, model):
    inner = layer("MaskZeroLayer", underlying=layer("LSTM", "ReLU", "HardSigmoid"))
    wrapped = layer("FrozenLayer", layer=layer("Bidirectional", fwd=inner, bwd=inner, mode=mode))
    table = lstm(names=("f{}", "b{}"))

    def run(x, names):
        return equations.dl4j(table, x, names, equations.relu, lambda a: np.clip(0.2 * a + 0.5, 0, 1))

    w = cuprnn.load(model(sequential(wrapped), table))
    assert_computes(w, lambda x: merge(run(x, "f{}"), run(x[::-1], "b{}")[::-1]))


@pytest.mark.parametrize(
    ("fields", "shapes"),
    [({}, {"b": 4}), ({"useBias": False}, {}), ({"hasLayerNorm": True}, {"b": 4, "g": 8})],
)
def test_simple_rnn(fields, shapes, model):
    table = draw(W=(3, 4), RW=(4, 4), **shapes)
    path = model(sequential(layer("recurrent.SimpleRnn", **fields)), table)
    assert_computes(cuprnn.load(path), lambda x: equations.dl4j(table, x))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(128,), (1, 128), (128, 1)])
def test_every_type_and_form_of_vector(dtype, shape, as_file):
    table = lstm(dtype=dtype_of(dtype))
    w = cuprnn.load(as_file(archive(sequential(layer("LSTM")), nd4j(flat(table), shape=shape))))
    assert w.dtype.name == dtype
    assert_computes(w, lambda x: equations.dl4j({key: a.astype(float) for key, a in table.items()}, x))


def test_strides_are_followed(as_file):
    data = nd4j(np.repeat(flat(lstm()), 2), shape=(1, 128), strides=(1, 2))
    assert_computes(
        cuprnn.load(as_file(archive(sequential(layer("LSTM")), data))), lambda x: equations.dl4j(lstm(), x)
    )


@pytest.mark.parametrize(
    ("before", "shapes"),
    [
        (layer("EmbeddingSequenceLayer", hasBias=False), {"W": (3, 4)}),
        (layer("DenseLayer", hasLayerNorm=True), {"W": (3, 4), "b": 4, "g": 4}),
        (layer("Convolution1DLayer", kernelSize=[5, 1]), {"b": 4, "W": (4, 3, 5, 1)}),
        (
            layer("BatchNormalization", useLogStd=True),
            dict.fromkeys(["gamma", "beta", "mean", "log10stdev"], 4),
        ),
        (layer("BatchNormalization", lockGammaBeta=True), {"mean": 4, "var": 4}),
        (layer("TimeDistributed", underlying=layer("DenseLayer")), {"W": (3, 4), "b": 4}),
    ],
)
def test_earlier_layers_are_stepped_over(before, shapes, model):
    other = draw(**shapes)
    path = model(sequential(before, layer("LSTM")), other, lstm())
    assert [(name, a.shape) for name, a in tensors(path).items()] == [
        (f"layer0.{k}", a.shape) for k, a in other.items()
    ]
    assert_computes(cuprnn.load(path), lambda x: equations.dl4j(lstm(), x))


def test_layers_are_found_on_either_side_of_unknown_ones_but_not_between(model):
    custom, names = {"@class": "com.example.Custom"}, ("first", "between", "last")
    first, between, last = (layer("LSTM", layerName=name) for name in names)
    network = sequential(first, custom, between, custom, last, layer("GlobalPoolingLayer"))
    network["confs"][-1]["variables"] = []
    path = model(network, lstm(1), draw(a=7), lstm(2), draw(a=9), lstm(3))
    assert_computes(cuprnn.load(path, "first"), lambda x: equations.dl4j(lstm(1), x))
    assert_computes(cuprnn.load(path, "last"), lambda x: equations.dl4j(lstm(3), x))
    with pytest.raises((ValueError, cuprnn.Error), match=r"sizes are not known \(Custom\)"):
        cuprnn.load(path, "between")


def graph(inputs, **more):
    vertices = {
        name: {"LayerVertex": {"layerConf": {"layer": layer("LSTM", dialect="0.8")}}} for name in inputs
    }
    vertices |= {name: {"MergeVertex": {}} for name in inputs if name.startswith("merge")}
    return {"networkInputs": ["in"], "vertexInputs": inputs, "vertices": vertices} | more


FORK = {"a": ["in"], "a2": ["a"], "b": ["in"], "merge": ["a2", "b"]}
CHAIN = {f"merge{n}": [f"merge{n - 1}" if n else "a"] for n in range(14)}


@pytest.mark.parametrize(
    ("network", "order"),
    [
        (graph(FORK), ["a", "b", "a2"]),
        (graph(FORK, topologicalOrderStr=["in", "b", "a", "a2", "merge"]), ["b", "a", "a2"]),
        (graph({"a": ["in"], **CHAIN, "sixteenth": ["in"]}), ["sixteenth", "a"]),  # first in Java's hash set
    ],
)
def test_a_graphs_parameters_lie_in_topological_order(network, order, model):
    path = model(network, *map(lstm, range(len(order))))
    assert [info.name for info in cuprnn.inspect(path)] == order
    assert_computes(cuprnn.load(path, order[1]), lambda x: equations.dl4j(lstm(1), x))


def test_activations_are_never_guessed_silently(model):
    leaky, bare = layer("LSTM", "ReLU"), layer("LSTM") | {"activationFn": None}
    leaky["activationFn"]["negativeSlope"] = 0.1
    path = model(sequential(layer("LSTM", "Cube"), leaky, bare), lstm(), lstm(), lstm())
    for index, cause in enumerate(["ActivationCube", "negativeslope", "names none"]):
        with pytest.raises(cuprnn.Unsupported, match=cause):
            cuprnn.load(path, index)
    assert cuprnn.load(path, 0, activation="relu").spec.activation == "relu"


NETWORK, COEFFICIENTS = sequential(layer("LSTM")), nd4j(flat(lstm()))


@pytest.mark.parametrize(
    ("network", "coefficients", "cause"),
    [
        (b"{", COEFFICIENTS, "not valid JSON"),
        (b"[" * 100_000, COEFFICIENTS, "nests too deep"),
        ({}, COEFFICIENTS, "neither a MultiLayerNetwork"),
        (sequential(layer("LSTM", nin=-1)), COEFFICIENTS, "impossible"),
        (sequential(layer("LSTM", nout=2**24)), COEFFICIENTS, "coefficients.bin holds 128"),
        (sequential(layer("LSTM", nin=2)), COEFFICIENTS, "112 parameters"),
        (graph({"a": ["b"], "b": ["a"]}), COEFFICIENTS, "cycle"),
        (NETWORK, b"", "truncated"),
        (NETWORK, COEFFICIENTS[:-1], "truncated"),
        (NETWORK, COEFFICIENTS.replace(b"MIXED", b"OTHER"), "allocation mode"),
        (NETWORK, COEFFICIENTS.replace(b"DOUBLE", b"UINT64"), "UINT64"),
        (NETWORK, nd4j(flat(lstm()), shape=(2, 64)), "must hold a vector"),
        (NETWORK, nd4j(flat(lstm()), strides=(1, 2)), "strides"),
        (NETWORK, nd4j(flat(lstm()), shape=(1, 2**40), strides=(0, 0)), "strides"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(network, coefficients, cause, as_file):
    with pytest.raises(FileError, match=f"model.bin: .*{cause}"):
        cuprnn.load(as_file(archive(network, coefficients)))


def test_mutated_files(survives_mutation):
    small = sequential(layer("GravesLSTM", nin=1, nout=1, dialect="0.8"))
    coefficients = nd4j(np.ones(15, "float32"))
    survives_mutation(archive(small, coefficients), count=60)
    survives_mutation(coefficients, wrap=lambda data: archive(small, data))
    survives_mutation(
        json.dumps(graph({"a": ["in"]})).encode(), wrap=lambda text: archive(text, COEFFICIENTS)
    )


@pytest.mark.parametrize("version", ["060", "080"])
def test_real_graves_files_whose_parameters_count_up(version, shared):
    (path,) = (shared / f"models/dl4j_graves_{version}").glob("*.zip")
    one_way, both = cuprnn.load(path, 0), cuprnn.load(path, 1)
    assert (both.spec.merge, both.spec.activation, both.spec.peephole) == ("sum", "softsign", True)
    np.testing.assert_array_equal(one_way.gate("weight_ih_l0", "g")[0], [1, 2, 3])
    np.testing.assert_array_equal(one_way["weight_ch_l0"][::4], [121, 113, 117])
    np.testing.assert_array_equal(both.gate("bias_ih_l0_reverse", "i"), [449, 450, 451, 452])
    np.testing.assert_array_equal(tensors(path)["layer2.b"], [473, 474, 475, 476, 477])


def test_a_real_graph_finished_in_numpy_gives_the_output_that_was_stored(shared):
    stem = f"{shared}/models/dl4j_bilstm_relu_100b4/SyntheticBidirectionalRNNGraph"

    def stored(name):
        with open(f"{stem}_{name}_100b4.bin", "rb") as file:
            data = file.read()
        rank = data[39]
        info = np.frombuffer(data, ">i8", 2 * rank, 40)
        values = np.frombuffer(data[-4 * info[:rank].prod() :], ">f4").astype("float32")
        return np.lib.stride_tricks.as_strided(values, info[:rank], 4 * info[rank:])

    path, x = f"{stem}_100b4.bin", stored("Input").transpose(2, 0, 1)
    pooled = np.hstack([cuprnn.infer(cuprnn.load(path, name), x)[0].max(0) for name in ("rnn1", "rnn2")])
    scores = np.exp(pooled @ tensors(path)["out.W"] + tensors(path)["out.b"])
    np.testing.assert_allclose(scores / scores.sum(1, keepdims=True), stored("Output"), atol=1e-6)


SQUARE = layer("LSTM", nin=4)


@pytest.mark.parametrize(
    ("first", "middle", "cause"),
    [
        (SQUARE, layer("DropoutLayer"), None),
        (SQUARE, layer("ActivationLayer", "Identity"), None),
        (SQUARE, layer("ActivationLayer"), "ActivationLayer 'layer1' between"),
        (layer("LastTimeStep", underlying=SQUARE), layer("DropoutLayer"), "only its final h"),
        (layer("MaskZeroLayer", underlying=SQUARE), layer("DropoutLayer"), "a mask from MaskZeroLayer"),
    ],
)
def test_a_network_opens_whole_or_names_what_lies_between(first, middle, cause, model):
    tables = [draw(seed, W=(4, 16), RW=(4, 16), b=16) for seed in range(2)]
    network = sequential(first, middle, SQUARE)
    network["confs"][1]["variables"] = []
    path = model(network, *tables)
    if cause is None:
        assert_computes(cuprnn.load(path), lambda x: equations.dl4j(tables[1], equations.dl4j(tables[0], x)))
    else:
        with pytest.raises(ValueError, match=cause):
            cuprnn.load(path, [0, 1])


def test_the_branches_of_a_graph_are_no_stack(model):
    vertices = {name: {"@class": "LayerVertex", "layerConf": {"layer": SQUARE}} for name in "abc"}
    feeders = {"a": ["x"], "b": ["x"], "c": ["a"]}
    network = {"networkInputs": ["x"], "vertices": vertices, "vertexInputs": feeders}
    path = model(network, *[draw(W=(4, 16), RW=(4, 16), b=16)] * 3)
    assert cuprnn.load(path, ["a", "c"]).spec.num_layers == 2
    with pytest.raises(ValueError, match="parallel branches"):
        cuprnn.load(path, ["a", "b"])
