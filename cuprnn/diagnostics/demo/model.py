"""An LSTM over one-hot characters with a softmax on top, and its training."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import cuprnn
from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.diagnostics.demo.corpus import Corpus, columns

_WINDOW = 48  # steps that a gradient flows back through
_INPUT_SCALE = 4  # a lone 1 among zeros is too faint for weights of ±1/√H
_HELD_OUT_COLUMNS = 16
_TEMPERATURE = 0.6


class Recipe(NamedTuple):
    hidden_size: int
    num_layers: int
    batch_size: int
    dropout: float
    learning_rate: float
    steps: int


CPU_RECIPE = Recipe(hidden_size=128, num_layers=1, batch_size=32, dropout=0, learning_rate=0.01, steps=600)
GPU_RECIPE = Recipe(hidden_size=256, num_layers=2, batch_size=64, dropout=0.3, learning_rate=0.005, steps=800)


class CharacterModel:
    """Predicts the next character of `corpus`. Losses are in bits per character."""

    def __init__(self, corpus: Corpus, recipe: Recipe, device: str, seed: int) -> None:
        self.corpus, self.recipe, self._rng = corpus, recipe, np.random.default_rng(seed)
        symbols, hidden = len(corpus.alphabet), recipe.hidden_size
        self.w = cuprnn.init("lstm", symbols, hidden, num_layers=recipe.num_layers, device=device, seed=seed)
        xp = self._xp = _arrays.namespace(self.w.flat)
        self._one_hot = xp.eye(symbols, dtype="float32")
        self._head = xp.asarray(self._rng.uniform(-1, 1, (hidden, symbols)) / hidden**0.5, "float32")
        self._bias = xp.asarray(np.log(corpus.frequencies()), "float32")
        self.backend = ""  # the one that ran the latest training step

    def train(self, steps: int) -> Iterator[float]:
        """Take `steps` steps of Adam, and yield each one's loss."""
        text = self._xp.asarray(columns(self.corpus.training, self.recipe.batch_size))
        parameters = self.w.flat, self._head, self._bias
        moments = [(self._xp.zeros_like(p), self._xp.zeros_like(p)) for p in parameters]
        starts, state = range(0, len(text) - 1, _WINDOW), None
        for step in range(steps):
            start = starts[step % len(starts)]
            loss, gradients, state = self._gradients(
                text[start : start + _WINDOW + 1], state if start else None
            )
            rate = self.recipe.learning_rate * min(1, 2 * (1 - step / steps))
            rate *= math.sqrt(1 - 0.99 ** (step + 1)) / (1 - 0.9 ** (step + 1))
            for parameter, gradient, (mean, square) in zip(parameters, gradients, moments, strict=True):
                mean += 0.1 * (gradient - mean)
                square += 0.01 * (gradient * gradient - square)
                parameter -= rate * mean / (self._xp.sqrt(square) + 1e-8)
            yield loss

    def held_out_loss(self) -> float:
        text = self._xp.asarray(columns(self.corpus.held_out, _HELD_OUT_COLUMNS))
        y, _ = cuprnn.infer(self.w, self._inputs(text[:-1]))
        return _bits(self._log_probabilities(y), self._one_hot[text[1:].ravel()])

    def sample(self, length: int) -> str:
        stream = cuprnn.layers.Stream(self.w)
        ids = [int(self.corpus.training[0])]
        while len(ids) < length:
            y = stream(self._inputs(self._xp.asarray(ids[-1:])))
            scores = _arrays.to_host(self._log_probabilities(y))[0] / _TEMPERATURE
            ids.append(int(np.argmax(scores + self._rng.gumbel(size=len(scores)))))
        return "".join(self.corpus.alphabet[index] for index in ids)

    def _gradients(
        self, window: Array, state: cuprnn.State | None
    ) -> tuple[float, list[Array], cuprnn.State]:
        x, seed = self._inputs(window[:-1]), int(self._rng.integers(1 << 62))
        y, state, tape = cuprnn.forward(self.w, x, state, dropout=self.recipe.dropout, seed=seed)
        self.backend = tape.backend
        log_p, wanted = self._log_probabilities(y), self._one_hot[window[1:].ravel()]
        dscores = (self._xp.exp(log_p) - wanted) / len(wanted)
        dw, _, _ = cuprnn.backward(tape, (dscores @ self._head.T).reshape(y.shape), need="w")
        dhead = y.reshape(len(wanted), -1).T @ dscores
        return _bits(log_p, wanted), [dw.flat, dhead, dscores.sum(axis=0)], state

    def _inputs(self, ids: Array) -> Array:
        return _INPUT_SCALE * self._one_hot[ids]

    def _log_probabilities(self, y: Array) -> Array:
        """(rows of y, symbols)."""
        scores = y.reshape(-1, y.shape[-1]) @ self._head + self._bias
        scores -= scores.max(axis=1, keepdims=True)
        return scores - self._xp.log(self._xp.exp(scores).sum(axis=1, keepdims=True))


def _bits(log_probabilities: Array, wanted: Array) -> float:
    return float(-(log_probabilities * wanted).sum()) / len(wanted) / math.log(2)
