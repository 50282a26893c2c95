"""Small cells that between them use all that a call can have: given values, taps and states with axes."""

import numpy as np

import cuprnn
from cuprnn.cells import normal, sigmoid, softmax, tap


class Attention(cuprnn.Cell):
    """A named size in two given values and in a tap, and a given scalar."""

    states = ("h", "c")

    def parameters(self, inputs, hidden):
        return {
            "W": (2 * hidden, inputs + 2 * hidden),
            "b": (2 * hidden,),
            "K": (hidden, 3),
            "V": (hidden, 3),
        }

    def given(self, inputs, hidden):
        return {"memory": ("S", 3), "bias": ("S",), "sharpness": ()}

    def step(self, w, x, h, c, *, memory, bias, sharpness):
        scores = np.einsum("bsh,bh->bs", memory @ w["K"].T, h) * sharpness[:, None] + bias
        context = np.einsum("bs,bsk->bk", tap("weights", softmax(scores)), memory) @ w["V"].T
        gate, new = np.split(np.concatenate([x, h, context], -1) @ w["W"].T + w["b"], 2, -1)
        c = sigmoid(gate) * c + np.tanh(new)
        return np.tanh(c), c


class FastWeights(cuprnn.Cell):
    """A state, a tap and a parameter with several axes."""

    states = ("h", "A")

    def parameters(self, inputs, hidden):
        return {"W": (hidden + 6, inputs), "R": (hidden + 6, hidden), "decay": (2, 3, hidden)}

    def state_sizes(self, inputs, hidden):
        return hidden, (2, 3, hidden)

    def step(self, w, x, h, fast):
        a = np.tanh(x @ w["W"].T + h @ w["R"].T)
        key, value = tap("keys", a[:, :6].reshape(-1, 2, 3)), a[:, 6:]
        fast = sigmoid(w["decay"]) * fast + key[..., None] * value[:, None, None]
        return np.tanh(value + np.einsum("bnk,bnkv->bv", key, fast) / 4), fast


class Emptied(cuprnn.Cell):
    """The root of a state that the step before may have made zero."""

    states = ("h", "c")

    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs + hidden)}

    def given(self, inputs, hidden):
        return {"least": ()}

    def step(self, w, x, h, c, *, least):
        a = np.concatenate([x, h], -1) @ w["W"].T
        return np.tanh(a + np.sqrt(c)), sigmoid(a) * (x[:, :1] > least[:, None])


class Generator(cuprnn.Cell):
    """It feeds on its own noisy output, and needs no x. One state is a scalar."""

    states = ("h", "mean", "energy")

    def parameters(self, inputs, hidden):
        return {"R": (hidden, hidden + 2), "O": (2, hidden)} | ({"W": (hidden, inputs)} if inputs else {})

    def state_sizes(self, inputs, hidden):
        return hidden, 2, ()

    def step(self, w, x, h, mean, energy):
        a = np.concatenate([h, tap("sample", mean + 0.3 * normal(mean))], -1) @ w["R"].T
        h = np.tanh(a + x @ w["W"].T if "W" in w else a)
        return h, h @ w["O"].T * sigmoid(energy)[:, None], energy / 2 + (h * h).mean(-1)
