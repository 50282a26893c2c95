"""`Recurrent` and `Stream` with own cells and ensembles."""

import pickle

import numpy as np
import pytest

import cuprnn
from cuprnn.cells import SLSTM, IndRNN, LeakyRNN, MinGRU
from cuprnn.layers import LSTM, Layer, Recurrent, Stream
from tests import support
from tests.support import COMPILED_CPU, CPU, FUSED, assert_close, assert_same_bits, host, named, random_case

STEPPER = support.Target("stepper", "cuda")
X = np.sin(np.arange(72, dtype="float32")).reshape(6, 3, 4)


@support.on(CPU, FUSED)
@pytest.mark.parametrize("ensemble", [0, 2])
def test_a_layer_is_the_functional_calls(ensemble, target):
    case = random_case(SLSTM(), ensemble=ensemble, num_layers=2)
    moved = case.to(target)
    layer = Recurrent.from_weights(moved.w, backend=target.backend)
    y, state = layer(moved.x, moved.state)
    dx, dstate = layer.backward(moved.dy, moved.dstate)
    support.assert_results_close(named(y, state, layer.grad, dx, dstate), support.run(case, CPU), case)


@pytest.mark.parametrize("cell", [IndRNN(), "gru"], ids=str)
def test_the_constructor_and_reset_parameters_draw_as_init(cell):
    layer = Recurrent(cell, 4, 5, 2, seed=3, ensemble=2, batch_first=True)
    assert_same_bits(layer.weights.flat, cuprnn.init(cell, 4, 5, num_layers=2, ensemble=2, seed=3).flat)
    layer.reset_parameters(4)
    assert_same_bits(layer.weights.flat, cuprnn.init(cell, 4, 5, num_layers=2, ensemble=2, seed=4).flat)


def test_what_does_not_fit_the_cell_is_refused_at_once():
    with pytest.raises(ValueError, match=r"Recurrent\.from_weights"):
        LSTM.from_weights(cuprnn.init(SLSTM(), 4, 5))
    with pytest.raises(ValueError, match="reaches none"):
        Recurrent(MinGRU(), 4, 5, recurrent_dropout=0.1)


def test_a_carried_state_survives_a_pickle_and_a_cast():
    class Local(SLSTM):
        pass

    layer = Recurrent(Local(), 4, 5, stateful=True, ensemble=2, seed=0)
    expected = cuprnn.infer(layer.weights, X)[0][:, 2:]
    layer(X[:2])
    twin = pickle.loads(pickle.dumps(layer)).to(dtype="float64")
    assert twin.state._fields == ("h", "c", "n", "m")
    assert_close(twin(X[2:].astype("float64"))[0], expected, "float32")
    with pytest.raises(ValueError, match="reset_state"):
        layer(np.stack([X[:, :2]] * 2))


def test_a_layers_seed_fixes_the_noise_in_evaluation_too():
    first, second = (Recurrent(LeakyRNN(), 4, 5, seed=0).eval() for _ in range(2))
    y = first(X)[0]
    assert_same_bits(second(X)[0], y)
    assert (first(X)[0] != y).all()


def test_backward_after_evaluation_sees_the_same_noise():
    layer = Layer.from_weights(cuprnn.init(LeakyRNN(noise=1), 4, 5, dtype="float64")).eval()
    y = layer(X[:2].astype("float64"))[0]
    layer.backward(np.ones_like(y))
    assert_close(layer.grad["R_l0"], np.tile(0.2 * np.maximum(y[0], 0).sum(axis=0), (5, 1)), "float64")


@support.on(CPU, COMPILED_CPU, FUSED, STEPPER)
@pytest.mark.parametrize("cell", [SLSTM(), LeakyRNN()], ids=lambda cell: type(cell).__name__)
def test_a_stream_equals_the_whole_across_a_pickle(cell, target):
    case = random_case(cell, precision=target.precision, num_layers=2)
    stream = Stream(target.put(case.w), 5, state=target.put(case.state), seed=1, backend=target.backend)
    assert stream.backend == target.backend
    ys = [host(stream(x_t)) for x_t in target.put(case.x[:3])]
    stream = pickle.loads(pickle.dumps(stream))
    ys += [host(stream(x_t)) for x_t in target.put(case.x[3:])]
    expected = named(*support.infer(support.widened(case).to(CPU)))
    support.assert_results_close(named(np.stack(ys), stream.state), expected, case)


@support.on(CPU, COMPILED_CPU, support.Target("auto", "cuda"))
@pytest.mark.parametrize("shared", [True, False])
def test_a_stream_of_an_ensemble_with_resets(shared, target):
    case = random_case(precision=target.precision, ensemble=3, shared=shared, reset=True, learned_state=True)
    stream, ys = Stream(target.put(case.w), 5, state=target.put(case.state), backend=target.backend), []
    for t in range(7):
        stream.reset(case.options["reset"][..., t, :])
        ys.append(host(stream(target.put(case.x[..., t, :, :]))))
    expected = named(*support.infer(support.widened(case).to(CPU)))
    support.assert_results_close(named(np.stack(ys, 1), stream.state), expected, case)


def test_streams_without_a_seed_draw_their_own_noise():
    w = cuprnn.init(LeakyRNN(), 4, 5)
    assert (Stream(w, 3)(X[0]) != Stream(w, 3)(X[0])).all()
