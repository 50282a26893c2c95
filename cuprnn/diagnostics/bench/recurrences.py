"""Recurrences that researchers step through in Python, at the sizes of public configurations.

Random draws are columns of x, so that every contender computes the same numbers.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cuprnn.cells import Cell, ConvLSTM, DeltaNet, SelectiveScan
from cuprnn.cells._cell import Arrays, Parameters, Shapes, StateSizes, Value
from cuprnn.cells._helpers import logsumexp, one_hot, sigmoid, softmax, softplus, stop_gradient

Values = tuple[Value, ...]


def _lstm(gates: Value, c: Value) -> Values:
    i, f, g, o = np.split(gates, 4, axis=-1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


def _gru(w: Parameters, name: str, x: Value, h: Value) -> Value:
    x_r, x_z, x_n = np.split(x @ w[f"W_{name}"].T, 3, axis=-1)
    h_r, h_z, h_n = np.split(h @ w[f"R_{name}"].T, 3, axis=-1)
    z = sigmoid(x_z + h_z)
    return z * h + (1 - z) * np.tanh(x_n + sigmoid(x_r + h_r) * h_n)


def _joined(*parts: Value) -> Value:
    return np.concatenate(parts, axis=-1)


def _normed_silu(a: Value) -> Value:
    a = a * (np.mean(a * a, axis=-1, keepdims=True) + 1e-4) ** -0.5
    return a * sigmoid(a)


def _straight_through(hard: Value, soft: Value) -> Value:
    return hard + (soft - stop_gradient(soft))


@dataclass(frozen=True)
class WorldModel(Cell):
    """Dreamer's: a block-diagonal GRU, and sampled classes that feed back. x is an observation and noise."""

    units: int
    latents: int
    classes: int
    blocks: int
    states = ("h", "z", "logits")

    def state_sizes(self, inputs: int, hidden: int) -> StateSizes:
        return hidden, (self.latents, self.classes), (self.latents, self.classes)

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        units, block, flat = self.units, hidden // self.blocks, self.latents * self.classes
        core = {"inner": (self.blocks, block, block + 2 * units), "gates": (self.blocks, 3 * block, block)}
        posterior = {"observed": (units, hidden + units), "logits": (flat, units)}
        return {"of_h": (units, hidden), "of_z": (units, flat)} | core | posterior

    def step(self, w: Parameters, x: Value, h: Value, z: Value, logits: Value) -> Values:
        flat, in_blocks = (-1, h.shape[-1]), (-1, self.blocks, h.shape[-1] // self.blocks)
        observation, noise = np.split(x, [self.units], axis=-1)
        of_z = z.reshape(-1, self.latents * self.classes) @ w["of_z"].T
        embedded = _joined(_normed_silu(h @ w["of_h"].T), _normed_silu(of_z))
        inner = _joined(h.reshape(in_blocks), np.repeat(embedded[:, None], self.blocks, axis=1))
        inner = _normed_silu(np.einsum("bgi,goi->bgo", inner, w["inner"]).reshape(flat))
        r, n, u = np.split(np.einsum("bgi,goi->bgo", inner.reshape(in_blocks), w["gates"]), 3, axis=-1)
        u = sigmoid(u - 1)
        h = (u * np.tanh(sigmoid(r) * n) + (1 - u) * h.reshape(in_blocks)).reshape(flat)
        logits = _normed_silu(_joined(h, observation) @ w["observed"].T) @ w["logits"].T
        logits, noise = (each.reshape(-1, self.latents, self.classes) for each in (logits, noise))
        drawn = one_hot(np.argmax(logits + noise, axis=-1), self.classes)
        return h, _straight_through(drawn, softmax(logits)), logits


@dataclass(frozen=True)
class AttentionDecoder(Cell):
    """An LSTM with additive attention over an encoder's memory. What it attends to enters the next step."""

    states = ("y", "h", "c")

    def given(self, inputs: int, hidden: int) -> Mapping[str, tuple[int | str, ...]]:
        return {"memory": ("S", hidden), "bias": ("S",)}

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        core = {"W": (4 * hidden, inputs + 2 * hidden), "b": (4 * hidden,)}
        attention = {"query": (hidden, hidden), "key": (hidden, hidden), "score": (hidden,)}
        return core | attention | {"out": (hidden, 2 * hidden)}

    def step(
        self, w: Parameters, x: Value, y: Value, h: Value, c: Value, *, memory: Value, bias: Value
    ) -> Values:
        h, c = _lstm(_joined(x, y, h) @ w["W"].T + w["b"], c)
        keys, query = memory @ w["key"].T, h @ w["query"].T
        weights = softmax(np.tanh(keys + query[:, None]) @ w["score"] + bias)
        context = np.einsum("bs,bsh->bh", weights, memory)
        return np.tanh(_joined(h, context) @ w["out"].T), h, c


@dataclass(frozen=True)
class Forecaster(Cell):
    """DeepAR: two LSTMs that read their own sample where a value is missing.

    x is whether it is known, the value, noise, and covariates.
    """

    states = ("sample", "h", "c", "h2", "c2")

    def state_sizes(self, inputs: int, hidden: int) -> StateSizes:
        return 1, *[hidden] * 4

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        lower = {"W": (4 * hidden, inputs - 2 + hidden), "b": (4 * hidden,)}
        return lower | {"W2": (4 * hidden, 2 * hidden), "b2": (4 * hidden,), "head": (2, hidden)}

    def step(
        self, w: Parameters, x: Value, sample: Value, h: Value, c: Value, h2: Value, c2: Value
    ) -> Values:
        known, value, noise, covariates = np.split(x, [1, 2, 3], axis=-1)
        h, c = _lstm(_joined(np.where(known > 0, value, sample), covariates, h) @ w["W"].T + w["b"], c)
        h2, c2 = _lstm(_joined(h, h2) @ w["W2"].T + w["b2"], c2)
        mean, spread = np.split(h2 @ w["head"].T, 2, axis=-1)
        return mean + softplus(spread) * noise, h, c, h2, c2


@dataclass(frozen=True)
class LatentDynamics(Cell):
    """LFADS: a controller reads the generator's factors, and draws its input. x is noise and an encoding."""

    controller: int
    factors: int
    drawn: int
    states = ("factors", "g", "c", "posterior")

    def state_sizes(self, inputs: int, hidden: int) -> StateSizes:
        return self.factors, hidden, self.controller, 2 * self.drawn

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        size = self.controller
        controller = {"W_c": (3 * size, inputs - self.drawn + self.factors), "R_c": (3 * size, size)}
        generator = {"W_g": (3 * hidden, self.drawn), "R_g": (3 * hidden, hidden)}
        return controller | generator | {"head": (2 * self.drawn, size), "F": (self.factors, hidden)}

    def step(self, w: Parameters, x: Value, factors: Value, g: Value, c: Value, posterior: Value) -> Values:
        noise, encoding = np.split(x, [self.drawn], axis=-1)
        c = _gru(w, "c", _joined(encoding, factors), c)
        posterior = c @ w["head"].T
        mean, log_variance = np.split(posterior, 2, axis=-1)
        g = np.clip(_gru(w, "g", mean + np.exp(0.5 * log_variance) * noise, g), -5, 5)
        return g @ (w["F"] / np.linalg.norm(w["F"], axis=-1, keepdims=True)).T, g, c, posterior


class BareScan(SelectiveScan):
    """Without its projections, as kernels written by hand take it: x is u, Δ before its softplus, B and C."""

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return {"log_A": (hidden, self.size), "D": (hidden,)}

    def initialize(self, w: Arrays, rng: "np.random.Generator") -> None:
        pass

    def projections(self, w: Parameters, x: Value) -> Values:
        return tuple(np.split(x, [len(w["D"]), 2 * len(w["D"]), 2 * len(w["D"]) + self.size], axis=-1))


class BareDelta(DeltaNet):
    """Likewise: x is q, k, v, and β before its bias and sigmoid."""

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return {"b": (self.heads,)}

    def projections(self, w: Parameters, x: Value) -> Values:
        return *np.split(x[:, : -self.heads], 3, axis=-1), x[:, -self.heads :] + w["b"]


@dataclass(frozen=True)
class MatrixState(Cell):
    """M²RNN: each head's matrix passes through a tanh. x is q, k, v, and a forget gate for each head."""

    keys: int
    values: int
    states = ("y", "S")

    def state_sizes(self, inputs: int, hidden: int) -> StateSizes:
        return hidden, (hidden // self.values, self.keys, self.values)

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return {"W": (hidden // self.values, self.values, self.values)}

    def step(self, w: Parameters, x: Value, y: Value, S: Value) -> Values:
        hidden = y.shape[-1]
        q, k, v, f = np.split(x, [self.keys, 2 * self.keys, 2 * self.keys + hidden], axis=-1)
        written = np.einsum("bk,bnv->bnkv", k, v.reshape(-1, hidden // self.values, self.values))
        f = sigmoid(f)[:, :, None, None]
        S = f * S + (1 - f) * np.tanh(S @ w["W"] + written)
        return np.einsum("bk,bnkv->bnv", q, S).reshape(-1, hidden), S


@dataclass(frozen=True)
class Liquid(Cell):
    """A liquid time-constant network: each synapse has a sigmoid, and a step is several of a solver."""

    unfolds: int = 6

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        synapses = ("conductance", "slope", "centre", "reversal")
        return {"W": (hidden, inputs)} | dict.fromkeys(synapses, (hidden, hidden))

    def step(self, w: Parameters, x: Value, h: Value) -> Value:
        for _ in range(self.unfolds):
            opened = softplus(w["conductance"]) * sigmoid(w["slope"] * (h[:, :, None] - w["centre"]))
            current = np.sum(opened * w["reversal"], axis=1) + x @ w["W"].T
            h = (self.unfolds * h + current) / (self.unfolds + 1 + np.sum(opened, axis=1))
        return h


@dataclass(frozen=True)
class Catchment(Cell):
    """Buckets as in HBV, in several variants whose constants are given. x is rain, warmth and evaporation."""

    states = ("flow", "snow", "soil", "upper", "lower")

    def given(self, inputs: int, hidden: int) -> Mapping[str, tuple[int | str, ...]]:
        return {"basin": (6, hidden)}

    def state_sizes(self, inputs: int, hidden: int) -> StateSizes:
        return 1, *[hidden] * 4

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return {"share": (hidden,)}

    def step(self, w: Parameters, x: Value, *states: Value, basin: Value) -> Values:
        (_, snow, soil, upper, lower), (rain, warmth, evaporation) = states, np.split(x, 3, axis=-1)
        melting, capacity, exponent, seepage, fast, slow = (sigmoid(basin[:, index]) for index in range(6))
        snow = snow + np.where(warmth < 0, np.abs(rain), 0)
        melt = np.minimum(np.maximum(melting * warmth, 0), snow + 1e-3)
        water = np.where(warmth < 0, 0, np.abs(rain)) + melt
        wetness = np.clip(soil / (1 + 9 * capacity), 1e-3, 1)
        runoff = water * wetness ** (1 + 3 * exponent)
        soil = soil + water - runoff - 0.1 * np.abs(evaporation) * wetness
        upper, lower = (1 - seepage) * (upper + runoff), lower + seepage * (upper + runoff)
        flow = np.sum((fast * upper + slow * lower) * softmax(w["share"]), axis=-1, keepdims=True)
        return flow, snow - melt, soil, (1 - fast) * upper, (1 - slow) * lower


@dataclass(frozen=True)
class Spiking(Cell):
    """Leaky neurons that integrate and fire. The loss reads their potentials too."""

    states = ("spikes", "u")

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return {"W": (hidden, inputs), "R": (hidden, hidden), "leak": (hidden,)}

    def step(self, w: Parameters, x: Value, spikes: Value, u: Value) -> Values:
        u = sigmoid(w["leak"]) * (u - stop_gradient(spikes)) + x @ w["W"].T + spikes @ w["R"].T
        return _straight_through(u > 1, sigmoid(u - 1)), u


@dataclass(frozen=True)
class Chain(Cell):
    """The forward algorithm of a CRF or an HMM, in logarithms. x is the emissions."""

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return {"transitions": (hidden, hidden)}

    def step(self, w: Parameters, x: Value, h: Value) -> Value:
        h = x + logsumexp(h[:, :, None] + w["transitions"], axis=1)
        return h - np.mean(h, axis=-1, keepdims=True)


class Model(NamedTuple):
    """A cell with I, H, B and T.

    Attributes:
        outputs: The states that the loss reads, unless that is only the first.
        length: Of a given value's named axis.
    """

    cell: Cell
    input: int
    hidden: int
    batch: int
    steps: int
    outputs: tuple[str, ...] = ()
    length: int = 0


_WORLD, _LATENT, _SPIKING = WorldModel.states, ("factors", "posterior"), Spiking.states
MODELS = {
    "WorldModel": (
        Model(WorldModel(256, 32, 16, 8), 256 + 32 * 16, 2048, 16, 64, _WORLD),
        Model(WorldModel(64, 8, 8, 4), 64 + 8 * 8, 256, 16, 32, _WORLD),
    ),
    "AttentionDecoder": (
        Model(AttentionDecoder(), 512, 512, 64, 40, length=50),
        Model(AttentionDecoder(), 128, 128, 16, 20, length=25),
    ),
    "Forecaster": (Model(Forecaster(), 11, 64, 128, 192), Model(Forecaster(), 11, 40, 32, 96)),
    "LatentDynamics": (
        Model(LatentDynamics(64, 40, 4), 132, 200, 256, 45, _LATENT),
        Model(LatentDynamics(32, 20, 4), 68, 100, 32, 45, _LATENT),
    ),
    "SelectiveScan": (
        Model(BareScan(16), 2 * 1536 + 32, 1536, 8, 1024),
        Model(BareScan(16), 2 * 128 + 32, 128, 4, 256),
    ),
    "DeltaNet": (
        Model(BareDelta(16), 3 * 1024 + 16, 1024, 8, 1024),
        Model(BareDelta(4), 3 * 128 + 4, 128, 4, 128),
    ),
    "MatrixState": (
        Model(MatrixState(64, 16), 128 + 1024 + 64, 1024, 8, 512),
        Model(MatrixState(32, 16), 64 + 128 + 8, 128, 4, 128),
    ),
    "Liquid": (Model(Liquid(), 8, 64, 64, 128), Model(Liquid(), 8, 32, 16, 32)),
    "ConvLSTM": (
        Model(ConvLSTM(16, 16), 16 * 16 * 64, 16 * 16 * 64, 16, 20),
        Model(ConvLSTM(8, 8), 8 * 8 * 16, 8 * 8 * 16, 8, 10),
    ),
    "Catchment": (Model(Catchment(), 3, 16, 100, 730), Model(Catchment(), 3, 16, 25, 365)),
    "Spiking": (
        Model(Spiking(), 700, 512, 128, 100, _SPIKING),
        Model(Spiking(), 140, 128, 32, 100, _SPIKING),
    ),
    "Chain": (Model(Chain(), 48, 48, 64, 256), Model(Chain(), 24, 24, 16, 128)),
}
"""By name, for a GPU and for the CPU."""
