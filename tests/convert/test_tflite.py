"""TensorFlow Lite: fused operators, loops and single steps."""

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import FileError, tensors
from tests.convert import equations
from tests.convert.equations import assert_computes, draw, keras_arrays, relu, scan, sigmoid
from tests.convert.tflite_writer import Subgraph, dumps

pytest_plugins = ["tests.convert.model_file"]
pytestmark = pytest.mark.filterwarnings("error")

T, B, H = 6, 2, 5
TANH, RELU = 4, 1
LSTM, OTHER = keras_arrays(4), keras_arrays(4, 1)


def ints(*values):
    return np.array(values, "int32")


def gates(arrays=LSTM, peepholes=(None,) * 3, projection=(None, None)):
    """The seventeen arrays of one direction."""
    kernel, recurrent, bias = (np.split(np.ascontiguousarray(array.T), 4) for array in arrays)
    return [*kernel, *recurrent, *peepholes, *bias, *projection]


def states(graph, *sizes):
    return [graph.tensor(shape=(B, size), is_variable=True) for size in sizes]


def fused(graph, x, arrays, width=H, more=(), **options):
    options = {
        "options": "UnidirectionalSequenceLSTM",
        "FusedActivationFunction": TANH,
        "TimeMajor": True,
    } | options
    return graph.add("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *arrays, *states(graph, width, H), *more, **options)


def model(build, shape=(T, B, 3), dtype="float32"):
    graph = Subgraph()
    graph.outputs = [build(graph, graph.input(*shape, dtype=dtype))]
    return dumps(graph)


def test_a_fused_lstm_and_the_arrays_around_it(as_file):
    head = OTHER[1].T
    data = model(
        lambda g, x: g.add("FULLY_CONNECTED", fused(g, x, gates(), FusedActivationFunction=RELU), head)
    )
    assert_computes(cuprnn.load(as_file(data)), lambda x: equations.keras(LSTM, x, relu))
    np.testing.assert_equal(list(tensors(as_file(data)).values()), [head])


def coupled():
    """An LSTM without an input gate, with peepholes, a clip and a projection, and what it computes."""
    arrays = draw(0, "float32", kernel=(3, 4 * H), recurrent=(2, 4 * H), bias=4 * H, peep=(2, H), hr=(2, H))
    kernel, recurrent, bias, peep, hr = arrays.values()
    inputs = gates([kernel, recurrent, bias], (None, *peep), (hr, None))
    inputs[0] = inputs[4] = inputs[11] = None

    def function(x):
        h, c, ys = np.zeros((B, 2)), np.zeros((B, H)), []
        for x_t in x:
            _, f, g, o = np.split(x_t @ kernel + h @ recurrent + bias, 4, 1)
            f = sigmoid(f + peep[0] * c)
            c = np.clip(f * c + (1 - f) * np.tanh(g), -0.25, 0.25)
            ys.append(h := (sigmoid(o + peep[1] * c) * np.tanh(c)) @ hr.T)
        return np.stack(ys)

    return model(lambda g, x: fused(g, x, inputs, 2, CellClip=0.25)), function


def both_ways_in_one_operator(graph, x):
    inputs = x, *gates(), *gates(OTHER), *states(graph, H, H, H, H), *[None] * 9
    options = {"FusedActivationFunction": TANH, "TimeMajor": True, "MergeOutputs": True}
    return graph.add("BIDIRECTIONAL_SEQUENCE_LSTM", *inputs, options="BidirectionalSequenceLSTM", **options)


def flip(graph, x):
    return graph.add("REVERSE_V2", x, ints(0))


def both_ways_as_keras_converts_it(graph, x):
    backward = flip(graph, fused(graph, flip(graph, x), gates(OTHER)))
    return graph.add("CONCATENATION", fused(graph, x, gates()), backward, options="Concatenation", Axis=2)


RNN = keras_arrays(1), keras_arrays(1, 1)


def plain_rnn(graph, x, directions=1):
    sides = [item for arrays in RNN[:directions] for item in (*(a.T for a in arrays), *states(graph, H))]
    options = {"FusedActivationFunction": TANH, "TimeMajor": True}
    if directions == 1:
        return graph.add("UNIDIRECTIONAL_SEQUENCE_RNN", x, *sides, options="SequenceRNN", **options)
    options |= {"options": "BidirectionalSequenceRNN", "MergeOutputs": True}
    return graph.add("BIDIRECTIONAL_SEQUENCE_RNN", x, *sides, None, None, None, **options)


CASES = {
    "coupled": coupled(),
    "bidirectional": (model(both_ways_in_one_operator), lambda x: equations.keras_both_ways(LSTM, OTHER, x)),
    "two operators": (
        model(both_ways_as_keras_converts_it),
        lambda x: equations.keras_both_ways(LSTM, OTHER, x),
    ),
    "backwards": (
        model(lambda g, x: flip(g, fused(g, flip(g, x), gates()))),
        lambda x: equations.keras(LSTM, x[::-1])[::-1],
    ),
    "rnn": (model(plain_rnn), lambda x: equations.keras(RNN[0], x)),
    "bidirectional rnn": (
        model(lambda g, x: plain_rnn(g, x, 2)),
        lambda x: equations.keras_both_ways(*RNN, x),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_fused_operators(as_file, case):
    assert_computes(cuprnn.load(as_file(CASES[case][0])), CASES[case][1])


def test_narrow_weights_are_widened(as_file):
    rounded = [(array * 128).round() / 128 for array in LSTM]
    arrays = gates(rounded)

    def halves(graph, x):
        return fused(
            graph, x, [a if a is None else graph.add("DEQUANTIZE", a.astype("float16")) for a in arrays]
        )

    def integers(graph, x):
        matrices = [graph.tensor((a * 128).astype("int8"), scale=[1 / 128]) for a in arrays[:8]]
        return fused(graph, x, matrices + arrays[8:])

    assert_computes(cuprnn.load(as_file(model(halves))), lambda x: equations.keras(rounded, x))
    assert_computes(cuprnn.load(path := as_file(model(integers))), lambda x: equations.keras(rounded, x))
    assert "dequantised" in cuprnn.inspect(path)[0].notes[-1]


def lstm_step(graph, x, h, c, arrays=LSTM, activation="TANH"):
    add = graph.add
    total = add(
        "ADD", add("FULLY_CONNECTED", x, arrays[0].T, arrays[2]), add("FULLY_CONNECTED", h, arrays[1].T)
    )
    i, f, g, o = add("SPLIT", ints(1), total, count=4)
    c = add("ADD", add("MUL", add("LOGISTIC", f), c), add("MUL", add("LOGISTIC", i), add(activation, g)))
    return add("MUL", add("LOGISTIC", o), add(activation, c)), c


def looped(activation="TANH"):
    graph, body = Subgraph(), Subgraph()
    count, h, c, sequence, mask = (body.input() for _ in range(5))
    x, keep = (body.add("GATHER", values, count) for values in (sequence, mask))
    new = lstm_step(body, x, h, c, LSTM, activation)
    new = [body.add("SELECT_V2", keep, *pair) for pair in zip(new, (h, c), strict=True)]
    body.outputs = [body.add("ADD", count, ints(1), dtype="int32"), *new, sequence, mask]
    zeros = graph.add("FILL", graph.input(2), np.float32(0))
    given = (
        ints(0),
        zeros,
        np.full((B, H), 0.5, "float32"),
        flip(graph, graph.input(T, B, 3)),
        graph.input(T, B),
    )
    graph.outputs = graph.add("WHILE", *given, count=5, options="While", BodySubgraphIndex=1)
    return dumps(graph, body)


def test_a_loop_with_a_mask_a_flip_and_a_first_state(as_file):
    def step(x_t, h, c):
        i, f, g, o = np.split(x_t @ LSTM[0] + h @ LSTM[1] + LSTM[2], 4, 1)
        c = sigmoid(f) * c + sigmoid(i) * relu(g)
        return sigmoid(o) * relu(c), c

    path = as_file(looped("RELU"))
    assert_computes(cuprnn.load(path), lambda x: scan(step, x[::-1], H, c=0.5)[::-1])
    assert "as mask does" in cuprnn.inspect(path)[0].notes[0]


def test_one_step_whose_state_is_fed(as_file):
    arrays = keras_arrays(4, inputs=H)

    def build(graph, x):
        h, c = graph.add("UNPACK", graph.input(2, B, H), count=2)
        return lstm_step(graph, x, h, c, arrays)[0]

    assert_computes(cuprnn.load(as_file(model(build, (B, H)))), lambda x: equations.keras(arrays, x))


REFUSED = {
    "it is a loop": lambda: looped("ELU"),
    "computes in integers": lambda: model(lambda g, x: fused(g, x, gates()), dtype="int8"),
    "normalises each gate": lambda: model(
        lambda g, x: fused(g, x, gates(), more=[np.ones(H, "float32")] * 4)
    ),
    "not constants": lambda: model(lambda g, x: fused(g, x, [g.input(H, 3), *gates()[1:]])),
    "number 5": lambda: model(lambda g, x: fused(g, x, gates(), FusedActivationFunction=5)),
    "It is quantised": lambda: model(lambda g, x: g.add("FULLY_CONNECTED", x, LSTM[0].T, dtype="int8")),
    "no recurrent operator": lambda: model(lambda g, x: g.add("FULLY_CONNECTED", x, LSTM[0].T)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_not_read_is_named(as_file, cause):
    with pytest.raises(cuprnn.Error, match=rf"model\.bin: .*{cause}"):
        cuprnn.load(as_file(REFUSED[cause]()))


def test_no_truncated_file_passes_for_whole(as_file):
    data = CASES["rnn"][0]
    for size in range(8, len(data) - 8, 7):
        with pytest.raises(FileError):
            cuprnn.load(as_file(data[:size]))


def test_mutated_files(survives_mutation):
    survives_mutation(CASES["coupled"][0], count=40)
    survives_mutation(looped(), count=40)
