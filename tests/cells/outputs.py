"""Cells of matrices that keep their time loops: with awkward outputs, or with given values."""

import numpy as np

import cuprnn
from cuprnn import cells


class Tapped(cuprnn.Cell):
    """Its taps are a feed, a total, a parameter, a GEMM that nothing else needs, and odd parts joined."""

    taps = ("fed", "total", "leak", "readout", "joined")

    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs), "R": (hidden, hidden), "leak": (hidden,), "O": (3, hidden)}

    def step(self, w, x, h):
        leak = cells.tap("leak", cells.sigmoid(w["leak"]) + 0 * h)
        h = leak * h + np.tanh(cells.tap("fed", x @ w["W"].T) + h @ w["R"].T)
        cells.tap("total", h.sum(axis=-1, keepdims=True))
        cells.tap("joined", np.concatenate([cells.tap("readout", h @ w["O"].T), h * h], axis=-1))
        return h


class Conditioned(cuprnn.Cell):
    """A vector that joins x, a matrix whose rows it takes apart, and a scalar."""

    def parameters(self, inputs, hidden):
        return {"W": (2 * hidden, inputs + 5 + hidden)}

    def given(self, inputs, hidden):
        return {"style": (5,), "film": (2, hidden), "gain": ()}

    def step(self, w, x, h, *, style, film, gain):
        joined = np.concatenate([x, style, h] if x.shape[-1] else [style, h], axis=-1)
        a, gate = np.split(joined @ w["W"].T, 2, axis=-1)
        return h + cells.sigmoid(gain[:, None] * gate) * (np.tanh(a * film[:, 0] + film[:, 1]) - h)


class Styled(cuprnn.Cell):
    """An LSTM's kind of step: with its given value appended, it has one input GEMM."""

    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs + 3), "R": (hidden, hidden)}

    def given(self, inputs, hidden):
        return {"style": (3,)}

    def step(self, w, x, h, *, style):
        return np.tanh(np.concatenate([x, style], axis=-1) @ w["W"].T + h @ w["R"].T)
