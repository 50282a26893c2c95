import struct

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import FileError, tensors
from tests.convert import equations
from tests.convert.equations import assert_computes, chained, draw
from tests.convert.t7_writer import Function, Int, Longs, Object, dumps, module, storage, tensor, view

pytest_plugins = ["tests.convert.model_file"]

MODES = ("binary", "binary32", "ascii")
LSTM = draw(weight=(7, 16), bias=16)


def cudnn_fields(mode="CUDNN_GRU", gates=3, directions=1, layers=1, dtype="float32"):
    size = sum(directions * gates * 4 * (inputs + 4 + 2) for inputs in [3, 4 * directions][:layers])
    return draw(0, dtype, weight=size) | {
        "mode": mode,
        "inputSize": 3,
        "hiddenSize": 4,
        "numLayers": layers,
        "numDirections": directions,
        "bidirectional": "CUDNN_BIDIRECTIONAL" if directions == 2 else "CUDNN_UNIDIRECTIONAL",
        "inputMode": "CUDNN_LINEAR_INPUT",
    }


@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize(
    ("mode", "gates"), [("CUDNN_LSTM", 4), ("CUDNN_GRU", 3), ("CUDNN_RNN_TANH", 1), ("CUDNN_RNN_RELU", 1)]
)
def test_cudnn_modules_go_by_their_fields_and_not_their_class(mode, gates, directions, as_file):
    fields = cudnn_fields(mode, gates, directions, layers=2)
    on_gpu = fields | {"weight": tensor(fields["weight"], "Cuda"), "batchFirst": True}
    path = as_file(dumps(module("cudnn.BLSTM", **on_gpu)))
    assert_computes(cuprnn.load(path, "cudnn.BLSTM"), lambda x: equations.cudnn_torch(fields, x))
    assert cuprnn.inspect(path)[0].wiring.axes == "BTI"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("prefix", "dtype"), [("CudaHalf", "float16"), ("Cl", "float32"), ("CudaDouble", "float64")]
)
def test_types_of_tensor(prefix, dtype, mode, as_file):
    fields = cudnn_fields(dtype=dtype)
    w = cuprnn.load(
        as_file(dumps(module("cudnn.GRU", **fields | {"weight": tensor(fields["weight"], prefix)}), mode))
    )
    assert (w.dtype, w.flat.tobytes()) == (dtype, fields["weight"].tobytes())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("kind", "gates"), [("nn.LSTM", 4), ("nn.SeqLSTM", 4), ("nn.VanillaRNN", 1)])
def test_a_torch_rnn_checkpoint(kind, gates, mode, as_file):
    layers = [draw(seed, weight=(8, 4 * gates), bias=4 * gates) for seed in range(11)]
    modules, head = [module(kind, **layer) for layer in layers], draw(weight=(2, 4), gradWeight=(2, 4))
    backwards = dict(reversed(list(enumerate([*modules, module("nn.Linear", **head)], start=1))))
    model = module("nn.LanguageModel", all_rnns=modules[::-1], net=module("nn.Sequential", modules=backwards))
    others = {"codes": np.array([10, 13, 10], "uint8"), "counts": np.array([[1, -2]])}
    empty = Object("torch.FloatTensor", [Int(0), Longs((1,)), None])
    path = as_file(
        dumps({"model": model, "tokens": ["\n", "", "é"], "empty": empty, True: 0.5} | others, mode)
    )
    assert [info.name for info in cuprnn.inspect(path)] == [f"model.net.modules.{n}" for n in range(1, 12)]
    assert_computes(cuprnn.load(path, list(range(11))), chained(equations.torch_rnn, layers))
    np.testing.assert_equal(tensors(path), {"model.net.modules.12.weight": head["weight"]} | others)


def test_views_of_one_storage(as_file):
    store = storage(np.concatenate([[9.0], LSTM["weight"].ravel("F"), np.repeat(LSTM["bias"], 2)]))
    lstm = module("nn.LSTM", weight=view(store, 1, (7, 16), (1, 7)), bias=view(store, 113, (16,), (2,)))
    assert_computes(cuprnn.load(as_file(dumps(lstm))), lambda x: equations.torch_rnn(LSTM, x))


@pytest.mark.parametrize(
    "wrap",
    [
        *(
            lambda lstm, code=code: {"f": [Function(code, [{"a": 1}])] * 2, "lstm": lstm}
            for code in (6, 7, 8)
        ),
        lambda lstm: Object("my.Unversioned", [{"lstm": lstm}], version=None),
        lambda lstm: Object("nn.DataParallelTable", [[1, 2], {"modules": [lstm]}], "V 3"),
        lambda lstm: Object("tds.Hash", [Longs((1,)), "all", Object("tds.Vec", [Longs((2,)), 1, lstm])]),
        lambda lstm: (ring := {"lstm": lstm}).update({"self": ring, lstm: lstm}) or ring,
    ],
    ids=["function", "legacy closure", "closure", "no version", "parallel", "tds", "cycle"],
)
def test_a_layer_is_found_among_other_things(wrap, as_file):
    w = cuprnn.load(as_file(dumps(wrap(module("nn.LSTM", **LSTM)))))
    assert_computes(w, lambda x: equations.torch_rnn(LSTM, x))


def nested(depth):
    tables = b"".join(struct.pack("<iiiid", 3, index, 1, 1, 1.0) for index in [1, *range(100, 99 + depth)])
    return tables + dumps([module("nn.LSTM", **LSTM)])[24:]


def test_graphs_may_nest_deeper_than_python_recurses(as_file):
    assert cuprnn.load(as_file(nested(3000))).spec.hidden_size == 4


def test_another_packages_lstm_is_not_mistaken(as_file):
    path = as_file(dumps([module("nn.LSTM", recurrentModule=module("nn.Linear", **LSTM))]))
    with pytest.raises(cuprnn.Error, match=r"neither cudnn\.torch nor torch-rnn"):
        cuprnn.load(path)


def test_overlapping_views_cannot_fill_the_memory(as_file):
    store = storage(np.zeros(100))
    views = [view(store, offset, (2**20,), (0,)) for offset in range(100)]
    path = as_file(dumps([module("nn.LSTM", **LSTM), *views]))
    assert cuprnn.load(path).spec.cell == "lstm"
    with pytest.raises(FileError, match="its tensors would expand"):
        tensors(path)


def with_weight(*where):
    return dumps(module("nn.LSTM", weight=view(storage(LSTM["weight"]), *where), bias=LSTM["bias"]))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (dumps(LSTM)[:-9], "truncated"),
        (dumps(LSTM, "ascii")[:-9], "truncated"),
        (dumps([Int(77)]), "type 77"),
        (nested(20_001), "nest deeper"),
        (dumps([Object("torch.FloatStorage", [Longs((2**60,))])]), "a storage needs"),
        (dumps([Object("torch.FloatTensor", [Int(2**31 - 1)])]), "axes"),
        (with_weight(1, (7, 16), (16, 1)), r"a tensor of shape \(7, 16\) needs"),
        (with_weight(-1, (7, 16), (16, 1)), "offset -8"),
        (with_weight(0, (7, 16), (-16, 1)), "impossible"),
        (with_weight(0, (2**24, 16), (0, 1)), "would expand"),
        (with_weight(0, (4, 16), (16, 1)), r"weight must be \(I \+ H, 4H\)"),
        (dumps(module("nn.LSTM", weight=LSTM["weight"])), "has no bias"),
        (
            dumps(module("cudnn.RNN", **cudnn_fields() | {"mode": "CUDNN_LSTM"})),
            "108 weights, but .* needs 144",
        ),
        (dumps(module("cudnn.RNN", **cudnn_fields() | {"numDirections": 2})), "disagree"),
        (dumps(module("cudnn.RNN", **cudnn_fields() | {"numLayers": 1e15})), "at most 10,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(data, cause, as_file):
    with pytest.raises(FileError, match=f"model.bin: .*{cause}"):
        cuprnn.load(as_file(data))


@pytest.mark.parametrize("last", [{}, {"train": True}, {"name": "text"}, {"bias": np.full(16, 0.5)}])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_ascii_without_its_final_newline(as_file, last, newline):
    data = dumps(module("nn.LSTM", **LSTM | last), "ascii")
    whole = cuprnn.load(as_file(data))
    np.testing.assert_array_equal(cuprnn.load(as_file(data[:-1].replace(b"\n", newline))).flat, whole.flat)


@pytest.mark.parametrize("mode", ["binary", "ascii"])
def test_mutated_files(mode, survives_mutation):
    rnn = module("nn.VanillaRNN", **draw(weight=(2, 1), bias=1))
    modules = [rnn, module("cudnn.RNN", **cudnn_fields("CUDNN_RNN_TANH", 1)), rnn, Function(8, [])]
    survives_mutation(dumps({"modules": modules, "table": np.ones((2, 2))}, mode))


@pytest.mark.parametrize(
    ("middle", "cause"),
    [
        (module("nn.Dropout", v2=True), None),
        (module("nn.Sequencer", modules=[module("nn.Dropout", v2=True)]), None),
        (module("nn.Dropout", v2=False), "nn.Dropout"),
        (module("nn.Sequential", modules=[module("nn.BatchNormalization")]), "nn.BatchNormalization"),
        (module("nn.SeqLSTM", **draw(weight=(8, 16), bias=16)), "a change of axes"),
    ],
)
def test_a_sequential_opens_whole_or_names_what_lies_between(middle, cause, as_file):
    layers = [draw(seed, weight=(8, 16), bias=16) for seed in range(2)]
    first, second = (module("nn.LSTM", **layer) for layer in layers)
    path = as_file(dumps(module("nn.Sequential", modules=[first, middle, second])))
    if cause is None:
        assert_computes(cuprnn.load(path), chained(equations.torch_rnn, layers))
    else:
        with pytest.raises(ValueError, match=cause):
            cuprnn.load(path)
