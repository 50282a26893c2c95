"""Layers that a TensorFlow Lite model spells out step by step, in the forms that its converter writes."""

import cProfile
import pstats

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import FileError, tensors
from tests.convert import equations
from tests.convert.equations import assert_computes, keras_arrays
from tests.convert.tflite_writer import Subgraph, dumps

pytest_plugins = ["tests.convert.model_file"]
pytestmark = pytest.mark.filterwarnings("error")

T, B, H = 6, 2, 5
GATES = {"lstm": 4, "gru": 3, "rnn": 1}


def arrays_of(cell, seed=0, inputs=3):
    return keras_arrays(GATES[cell], seed, inputs, biases=[2] * (cell == "gru"))


def ints(*values):
    return np.array(values, "int32")


def unroll(graph, xs, arrays, start=None, matrix=Subgraph.tensor, first_bias=0):
    """Each step's h. Without a `start`, the first step lacks what zeros multiply."""
    add, bias, count = graph.add, arrays[2], arrays[1].shape[1] // H
    kernel, recurrent = (matrix(graph, np.ascontiguousarray(array.T)) for array in arrays[:2])
    early, late = bias if count == 3 else (bias, None)
    h, c, hs = start, start, []
    for x in xs:
        a = add("FULLY_CONNECTED", x, kernel, early + np.float32(0 if hs else first_bias))
        b = None if h is None else add("FULLY_CONNECTED", h, recurrent, late)
        if count == 3:
            xz, xr, xn = add("SPLIT", ints(-1), a, count=3)
            hz, hr, hn = (
                np.split(np.tile(late, (B, 1)), 3, 1) if b is None else add("SPLIT", ints(1), b, count=3)
            )
            z, r = add("LOGISTIC", add("ADD", xz, hz)), add("LOGISTIC", add("ADD", xr, hr))
            new = add("MUL", add("SUB", np.float32(1), z), add("TANH", add("ADD", xn, add("MUL", r, hn))))
            h = new if h is None else add("ADD", add("MUL", z, h), new)
        elif count == 4:
            i, f, g, o = add("SPLIT", ints(1), a if b is None else add("ADD", a, b), count=4)
            new = add("MUL", add("LOGISTIC", i), add("TANH", g))
            c = new if c is None else add("ADD", add("MUL", add("LOGISTIC", f), c), new)
            h = add("MUL", add("LOGISTIC", o), add("TANH", c))
        else:
            h = add("TANH", a if b is None else add("ADD", a, b))
        hs.append(h)
    return hs


def model(build, steps=T, inputs=3):
    """`build` gets the steps of a batch-first x. If it gives a list, that is packed as y."""
    graph = Subgraph()
    xs = graph.add(
        "UNPACK", graph.add("TRANSPOSE", graph.input(B, steps, inputs), ints(1, 0, 2)), count=steps
    )
    y = build(graph, xs)
    graph.outputs = [graph.add("PACK", *y) if isinstance(y, list) else y]
    return dumps(graph)


def both_ways(graph, xs, forward, backward):
    sides = unroll(graph, xs, forward), unroll(graph, xs[::-1], backward)[::-1]
    return graph.add(
        "CONCATENATION", *(graph.add("PACK", *hs) for hs in sides), options="Concatenation", Axis=2
    )


@pytest.mark.parametrize("is_folded", [True, False])
@pytest.mark.parametrize("steps", [2, T])
@pytest.mark.parametrize("cell", GATES)
def test_a_stack_as_wide_as_its_input(as_file, cell, steps, is_folded):
    layers = [arrays_of(cell, seed, H) for seed in (0, 1)]

    def build(graph, xs):
        start = None if is_folded else graph.add("FILL", ints(B, H), np.float32(0))
        return unroll(graph, unroll(graph, xs, layers[0], start), layers[1], start)

    path = as_file(model(build, steps, H))
    assert_computes(cuprnn.load(path), equations.chained(equations.keras, layers))
    assert [(info.wiring.axes, info.wiring.state) for info in cuprnn.inspect(path)] == [("BTI", None)] * 2


@pytest.mark.parametrize("cell", GATES)
def test_both_directions(as_file, cell):
    sides = arrays_of(cell), arrays_of(cell, 1)
    path = as_file(model(lambda graph, xs: both_ways(graph, xs, *sides)))
    assert_computes(cuprnn.load(path), lambda x: equations.keras_both_ways(*sides, x))
    assert cell == "gru" or not tensors(path)


def test_a_layer_that_goes_backwards_and_hands_on_its_final_h(as_file):
    arrays, head = arrays_of("lstm"), np.ones((2, H), "float32")
    path = as_file(model(lambda g, xs: g.add("FULLY_CONNECTED", unroll(g, xs[::-1], arrays)[-1], head)))
    assert_computes(cuprnn.load(path), lambda x: equations.keras(arrays, x[::-1])[::-1])
    wiring = cuprnn.inspect(path)[0].wiring
    assert wiring.last_only and [other.kind for other in wiring.after] == ["FULLY_CONNECTED"]


def test_a_state_that_is_fed_or_stored(as_file):
    arrays = arrays_of("gru")
    (fed,) = cuprnn.inspect(as_file(model(lambda g, xs: unroll(g, xs, arrays, g.input(B, H)))))
    assert fed.wiring.state.is_input
    stored = np.tile(np.arange(H, dtype="float32"), (B, 1))
    w = cuprnn.load(as_file(model(lambda g, xs: unroll(g, xs, arrays, g.tensor(stored)))))
    np.testing.assert_array_equal(w["h0"], stored[None, :1])


def test_a_gru_whose_recurrent_biases_are_all_alike(as_file):
    arrays = arrays_of("gru")
    arrays[2][1] = 0.5
    w = cuprnn.load(as_file(model(lambda graph, xs: unroll(graph, xs, arrays))))
    assert_computes(w, lambda x: equations.keras(arrays, x))


def test_x_and_h_in_one_product(as_file):
    kernel, recurrent, bias = arrays = arrays_of("rnn")

    def build(graph, xs):
        matrix, hs = graph.tensor(np.vstack([kernel, recurrent]).T.copy()), [graph.input(B, H)]
        for x in xs:
            both = graph.add("CONCATENATION", x, hs[-1], options="Concatenation", Axis=1)
            hs.append(graph.add("TANH", graph.add("FULLY_CONNECTED", both, matrix, bias), shape=(B, H)))
        return hs[1:]

    assert_computes(cuprnn.load(as_file(model(build))), lambda x: equations.keras(arrays, x))


def test_weights_in_eight_bits(as_file):
    arrays = [(array * 128).round() / 128 for array in arrays_of("lstm")]

    def matrix(graph, values):
        return graph.tensor((values * 128).astype("int8"), scale=[1 / 128] * len(values))

    path = as_file(model(lambda graph, xs: unroll(graph, xs, arrays, matrix=matrix)))
    assert_computes(cuprnn.load(path), lambda x: equations.keras(arrays, x))


BETWEEN = {
    "RELU": lambda graph, hs: [graph.add("RELU", h) for h in hs],
    "cannot follow": lambda graph, hs: [hs[1], hs[0], *hs[2:]],
    "has operators": lambda graph, hs: hs[1:],
}


@pytest.mark.parametrize("cause", BETWEEN)
def test_what_lies_between_the_steps_of_two_layers(as_file, cause):
    def build(graph, xs):
        return unroll(
            graph, BETWEEN[cause](graph, unroll(graph, xs, arrays_of("rnn"))), arrays_of("gru", 1, H)
        )

    with pytest.raises(ValueError, match=cause):
        cuprnn.load(as_file(model(build)), [0, 1])


@pytest.mark.parametrize("cell", GATES)
def test_a_state_that_was_folded_into_the_first_step_is_refused(as_file, cell):
    with pytest.raises(FileError, match="steps are not all alike"):
        cuprnn.load(as_file(model(lambda graph, xs: unroll(graph, xs, arrays_of(cell), first_bias=0.01))))


@pytest.mark.slow
def test_the_work_grows_as_the_number_of_steps(as_file):
    def calls(steps):
        path = as_file(model(lambda g, xs: both_ways(g, xs, arrays_of("lstm"), arrays_of("lstm", 1)), steps))
        with cProfile.Profile() as profile:
            assert cuprnn.load(path).spec.bidirectional
        return pstats.Stats(profile).total_calls

    calls(2)  # imports the reader
    assert calls(60) < 6.3 * calls(10)


def test_mutated_files(survives_mutation):
    survives_mutation(
        model(lambda g, xs: both_ways(g, xs, arrays_of("gru"), arrays_of("gru", 1)), 3), count=30
    )
