"""The catalogue's cells with shaped states, against their equations as plain loops."""

import numpy as np
import pytest

import cuprnn
from cuprnn.cells import ConvLSTM, DeltaNet, SelectiveScan
from tests.support import assert_close, beyond_cudnn


def logistic(a):
    return 1 / (1 + np.exp(-a))


def selective_scan(w, xs):
    h = np.zeros((20, 3))
    for x in xs:
        u = w["W"] @ x
        selected = w["W_select"] @ u
        dt, y = np.log1p(np.exp(w["W_dt"] @ selected[6:] + w["b_dt"])), w["D"] * u
        for d, n in np.ndindex(h.shape):
            h[d, n] = np.exp(-dt[d] * np.exp(w["log_A"][d, n])) * h[d, n] + dt[d] * selected[n] * u[d]
            y[d] += selected[3 + n] * h[d, n]
        yield y, h


def delta_rule(w, xs):
    memories = np.zeros((3, 7, 7))
    for x in xs:
        y = []
        for head, (q, k, v) in enumerate((w["W"] @ x).reshape(3, 3, 7).swapaxes(0, 1)):
            q, k, beta = q / np.sqrt(q @ q + 1e-6), k / np.sqrt(k @ k + 1e-6), logistic(w["W_beta"][head] @ x)
            memories[head] = (np.eye(7) - beta * np.outer(k, k)) @ memories[head] + beta * np.outer(k, v)
            y.extend(q @ memories[head])
        yield y, memories


def convolutional_lstm(w, xs):
    h, c = np.zeros((2, 3, 4, 5))
    for x in xs:
        image, gates = np.dstack([x.reshape(3, 4, 2), h]), np.tile(w["b"], (3, 4, 1))
        for row, column, down, across in np.ndindex(3, 4, 3, 3):
            if 0 <= row + down - 1 < 3 and 0 <= column + across - 1 < 4:
                gates[row, column] += image[row + down - 1, column + across - 1] @ w["K"][down, across]
        i, f, g, o = np.dsplit(gates, 4)
        c = logistic(f) * c + logistic(i) * np.tanh(g)
        h = logistic(o) * np.tanh(c)
        yield h.ravel(), c


@beyond_cudnn
@pytest.mark.parametrize(
    ("cell", "inputs", "hidden", "loop"),
    [
        (SelectiveScan(3), 5, 20, selective_scan),
        (DeltaNet(3), 5, 21, delta_rule),
        (ConvLSTM(3, 4), 24, 60, convolutional_lstm),
    ],
    ids=["SelectiveScan", "DeltaNet", "ConvLSTM"],
)
def test_it_is_its_equations(cell, inputs, hidden, loop, target):
    w = cuprnn.init(cell, inputs, hidden, dtype=target.precision, seed=0)
    x = np.random.default_rng(0).standard_normal((5, 2, inputs)).astype(w.dtype)
    y, state = cuprnn.infer(target.put(w), target.put(x), backend=target.backend)
    plain = {name.removesuffix("_l0"): array.astype("float64") for name, array in w.items()}
    for sequence in range(2):
        ys, states = zip(*loop(plain, x[:, sequence]), strict=True)
        assert_close(y[:, sequence], ys, target.precision)
        assert_close(state[1][0, sequence], states[-1], target.precision)


@pytest.mark.parametrize(
    ("cell", "message"), [(DeltaNet(4), "heads must divide"), (ConvLSTM(2, 2), "multiples of height")]
)
def test_sizes_that_do_not_fit_are_refused(cell, message):
    with pytest.raises(ValueError, match=message):
        cuprnn.init(cell, 4, 6)
