"""A unit that moves by less than a half type resolves at each step still gets where it is going."""

import copy
import pickle
import weakref

import numpy as np
import pytest

import cuprnn
from cuprnn._core.state import exact_h_of
from tests.support import (
    COMPILED_CPU,
    CPU,
    CUDNN,
    FUSED,
    GPU_REFERENCE,
    assert_close,
    assert_same_bits,
    beyond_cudnn,
    dtype_of,
    host,
    map_arrays,
    on,
)

STEPS = 300
in_half_types = pytest.mark.parametrize("precision", ["float16", "bfloat16"])


class Leaky(cuprnn.Cell):
    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs)}

    def step(self, w, x, h):
        return h + (np.tanh(3 + x @ w["W"].T) - h) / 4096


def slow(kind, precision, size=3, layers=1):
    """Weights, x, a state and options with which h, or an LSTM's c, creeps from 0.5 towards 1."""
    w = cuprnn.init(Leaky() if kind == "own" else kind.split()[0], 8, 8, num_layers=layers, seed=0)
    w.flat *= 0.01
    biases = {"gru": {"z": 8, "n": 3}, "lstm": {"i": -8, "f": 8, "g": 3, "o": 8}}.get(kind, {})
    for layer, (gate, value) in ((layer, each) for layer in range(layers) for each in biases.items()):
        w.gate(f"bias_ih_l{layer}", gate)[...] = value
    options = {"zoneout": 1 - 2**-12} if kind == "rnn_tanh with zoneout" else {}
    x, start = (
        np.ones((STEPS, size, 8), dtype_of(precision)),
        np.full((layers, size, 8), 0.5, dtype_of(precision)),
    )
    return w.to(dtype=precision), x, (start, start) if kind == "lstm" else start, options


def expected_y(w, x, state, options):
    y = cuprnn.infer(w.to(dtype="float64"), host(x), map_arrays(host, state), backend="reference", **options)[
        0
    ]
    assert abs(y[-1] - y[0]).min() > 0.025
    return y


KINDS = ["gru", "lstm", "own", "rnn_tanh with zoneout"]


@beyond_cudnn
@in_half_types
@pytest.mark.parametrize("kind", KINDS)
def test_in_one_call_in_steps_and_in_a_stream(kind, precision, target):
    w, x, state, options = slow(kind, precision)
    expected, options = expected_y(w, x, state, options)[-1], options | {"backend": target.backend}
    w, x, state = map(target.put, (w, x, state))
    assert_close(cuprnn.infer(w, x, state, **options)[0][-1], expected, precision)
    stream = cuprnn.layers.Stream(w, batch_size=3, state=state, **options)
    for x_t in x:
        y, state = cuprnn.step(w, x_t, state, **options)
        streamed = stream(x_t)
    assert_close(y, expected, precision)
    assert_close(streamed, expected, precision)


@on(COMPILED_CPU, FUSED)
@pytest.mark.parametrize("size", [3, 200])
@pytest.mark.parametrize("piece", [1, 2])
def test_in_a_stateful_layer_that_trains_and_in_the_default_stream(piece, size, target):
    w, x, state, _ = slow("gru", "bfloat16", size, layers=2)
    expected, (w, x, state) = expected_y(w, x, state, {})[-1], map(target.put, (w, x, state))
    layer, stream = (
        cuprnn.layers.GRU.from_weights(w, stateful=True),
        cuprnn.layers.Stream(w, size, state=state),
    )
    for start in range(0, STEPS, piece):
        y, _ = layer(x[start : start + piece], None if start else state)
    assert_close(y[-1], expected, "bfloat16")
    assert_close([stream(x_t) for x_t in x][-1], expected, "bfloat16")


@on(CUDNN)
@in_half_types
@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_where_auto_takes_cudnn(kind, precision, target, auto_takes_cudnn):
    w, x, state, _ = slow(kind, precision)
    y, _, tape = cuprnn.forward(*map(target.put, (w, x, state)))
    assert tape.backend == "cudnn"
    assert_close(y[-1], expected_y(w, x, state, {})[-1], precision)


@on(CPU, COMPILED_CPU, FUSED)
@pytest.mark.parametrize("kind", ["gru", "own"])
def test_however_the_state_is_passed_on(kind, target):
    w, x, state, _ = slow(kind, "bfloat16")
    w, x, state = map(target.put, (w, x[:60], state))

    def last_y(passed):
        own = state
        for x_t in x:
            y, returned = cuprnn.step(w, x_t, own, backend=target.backend)
            own = passed(returned)
        return y

    expected = last_y(lambda own: own)
    assert host(expected).min() > 0.503
    assert_same_bits(last_y(lambda own: own.h.copy()), state[0])
    ways = lambda own: own.h, lambda own: own.h[0], lambda own: own._replace(h=own.h), list, copy.deepcopy
    for passed in (*ways, lambda own: pickle.loads(pickle.dumps(own, 0))):
        assert_same_bits(last_y(passed), expected)


def test_the_digits_are_freed_with_h():
    w, x, state, _ = slow("gru", "bfloat16")
    state = cuprnn.infer(w, x[:2], state)[1]
    digits = weakref.ref(exact_h_of(state))
    del state
    assert digits() is None


@on(CPU, COMPILED_CPU, GPU_REFERENCE, FUSED)
def test_a_write_to_h_counts(target):
    w, x, state, _ = slow("gru", "bfloat16")
    w, x, state = map(target.put, (w, x[:9], state))
    state = pickle.loads(pickle.dumps(cuprnn.infer(w, x, state, backend=target.backend)[1]))
    state.h[:, 1] = 0
    y, plain = (cuprnn.infer(w, x, each, backend=target.backend)[0] for each in (state, state.h.copy()))
    assert_same_bits(y[:, 1], plain[:, 1])
    assert host(y[:, 1]).max() < 0.01


@beyond_cudnn
@pytest.mark.parametrize("piece", [1, 2])
def test_its_gradient_fades_from_call_to_call(piece, target):
    w, x, state, _ = slow("gru", "bfloat16")
    w.gate("bias_ih_l0", "z")[...] = 6.5

    def gradient(w, x, state, dstate, backend):
        tapes = []
        for start in range(0, 60, piece):
            _, state, tape = cuprnn.forward(w, x[start : start + piece], state, backend=backend)
            tapes.append(tape)
        for tape in reversed(tapes):
            dstate = cuprnn.backward(tape, None, dstate)[2]
        return dstate.h

    expected = gradient(w.to(dtype="float64"), *map(host, (x, state, 2 * state)), "reference")
    assert expected.max() < 0.93
    assert_close(
        gradient(*map(target.put, (w, x, state, state + state)), target.backend), expected, "bfloat16"
    )


@beyond_cudnn
@pytest.mark.parametrize(("kind", "gate", "precision"), [("gru", "z", "bfloat16"), ("lstm", "f", "float16")])
def test_its_gradient_fades_at_its_own_rate(kind, gate, precision, target):
    """float16 has no number near this gate of 0.9988. A tape that rounded it would be 6% off in the end."""
    w, x, state, _ = slow(kind, precision)
    w.gate("bias_ih_l0", gate)[...] = 6.71875

    def gradient(w, x, state, backend):
        tape = cuprnn.forward(w, x, state, backend=backend)[2]
        dstate = cuprnn.backward(tape, None, state)[2]
        return dstate.c if kind == "lstm" else dstate.h

    expected = gradient(w.to(dtype="float64"), host(x), map_arrays(host, state), "reference")
    assert expected.min() > 0.3
    found = gradient(target.put(w), target.put(x), map_arrays(target.put, state), target.backend)
    assert_close(found, expected, precision)
