"""A cell of matrices whose taps are awkward outputs."""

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
