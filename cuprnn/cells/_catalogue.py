"""Cells from the literature. W multiplies x, R a state, and b is a bias."""

import math
from dataclasses import dataclass

import numpy as np

from cuprnn.cells._cell import Arrays, Cell, Parameters, Shapes, StateSizes, Value
from cuprnn.cells._helpers import conv, layer_norm, normal, sigmoid, softplus, stop_gradient


def _dense(gates: int, inputs: int, hidden: int) -> dict[str, tuple[int, ...]]:
    return {"W": (gates * hidden, inputs), "R": (gates * hidden, hidden), "b": (gates * hidden,)}


def _mix(share: Value | float, a: Value, b: Value) -> Value:
    return share * a + (1 - share) * b


@dataclass(frozen=True)
class MinGRU(Cell):
    """Feng et al. 2024, "Were RNNs All We Needed?", with the positive candidate of its log-space form."""

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return {"W": (2 * hidden, inputs), "b": (2 * hidden,)}

    def step(self, w: Parameters, x: Value, h: Value) -> Value:
        z, n = np.split(x @ w["W"].T + w["b"], 2, axis=-1)
        return _mix(sigmoid(z), np.where(n >= 0, n + 0.5, sigmoid(n)), h)


@dataclass(frozen=True)
class IndRNN(Cell):
    """Li et al. 2018, "Independently Recurrent Neural Network". u starts between 0 and 1."""

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return {"W": (hidden, inputs), "u": (hidden,), "b": (hidden,)}

    def initialize(self, w: Arrays, rng: "np.random.Generator") -> None:
        w["u"][...] = rng.uniform(0, 1, w["u"].shape)

    def step(self, w: Parameters, x: Value, h: Value) -> Value:
        return np.maximum(x @ w["W"].T + w["u"] * h + w["b"], 0)


@dataclass(frozen=True)
class SRU(Cell):
    """Lei et al. 2018, "Simple Recurrent Units for Highly Parallelizable Recurrence".

    Where x is not `hidden` wide, a fourth block of W projects it for the highway.

    Attributes:
        highway_scale: The paper's α, which multiplies x on the highway unless it is projected.
    """

    highway_scale: float = 1.0
    states = ("y", "c")

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return {"W": ((3 + (inputs != hidden)) * hidden, inputs), "v": (2, hidden), "b": (2, hidden)}

    def step(self, w: Parameters, x: Value, y: Value, c: Value) -> tuple[Value, ...]:
        f, r, n, *projected = np.split(x @ w["W"].T, len(w["W"]) // c.shape[-1], axis=-1)
        f, r = sigmoid(f + w["v"][0] * c + w["b"][0]), sigmoid(r + w["v"][1] * c + w["b"][1])
        c = _mix(f, c, n)
        return _mix(r, c, projected[0] if projected else self.highway_scale * x), c


@dataclass(frozen=True)
class LiGRU(Cell):
    """Ravanelli et al. 2018, "Light Gated Recurrent Units for Speech Recognition".

    A bias stands for the paper's batch normalisation of W·x, since sequences stay independent.
    """

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return _dense(2, inputs, hidden)

    def step(self, w: Parameters, x: Value, h: Value) -> Value:
        z, n = np.split(x @ w["W"].T + h @ w["R"].T + w["b"], 2, axis=-1)
        return _mix(sigmoid(z), h, np.maximum(n, 0))


@dataclass(frozen=True)
class SLiGRU(Cell):
    """Moumen and Parcollet 2023, "Stabilising and Accelerating Light Gated Recurrent Units".

    `LiGRU` with R·h normalised over both gates together.
    """

    eps: float = 1e-5

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return _dense(2, inputs, hidden)

    def step(self, w: Parameters, x: Value, h: Value) -> Value:
        z, n = np.split(x @ w["W"].T + layer_norm(h @ w["R"].T, self.eps) + w["b"], 2, axis=-1)
        return _mix(sigmoid(z), h, np.maximum(n, 0))


@dataclass(frozen=True)
class SLSTM(Cell):
    """The sLSTM of Beck et al. 2024, "xLSTM", as one head. The members of an ensemble are several.

    The normaliser n is kept at 1 or more, so that a state of zeros needs no special case.
    """

    states = ("h", "c", "n", "m")

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return _dense(4, inputs, hidden)

    def step(self, w: Parameters, x: Value, h: Value, c: Value, n: Value, m: Value) -> tuple[Value, ...]:
        log_i, f, z, o = np.split(x @ w["W"].T + h @ w["R"].T + w["b"], 4, axis=-1)
        log_f = m - softplus(-f)
        m = np.maximum(log_f, log_i)
        f, i = np.exp(log_f - m), np.exp(log_i - m)
        c, n = f * c + i * np.tanh(z), np.maximum(f * n + i, 1)
        return sigmoid(o) * c / n, c, n, m


@dataclass(frozen=True, eq=False)
class LeakyRNN(Cell):
    """The noisy rate network of Song, Yang and Wang 2016.

    The paper is "Training Excitatory-Inhibitory Recurrent Neural Networks for Cognitive Tasks".
    The output is the potential v, and the rates are relu(v).

    Attributes:
        leak: The time step over the time constant.
        noise: The standard deviation of the recurrent noise.
        connections: A constant (hidden, hidden) that multiplies R. `None` connects all units.
    """

    leak: float = 0.2
    noise: float = 0.05
    connections: np.ndarray | None = None
    states = ("v",)

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return _dense(1, inputs, hidden)

    def step(self, w: Parameters, x: Value, v: Value) -> Value:
        recurrent = w["R"] if self.connections is None else w["R"] * self.connections
        v = _mix(self.leak, x @ w["W"].T + np.maximum(v, 0) @ recurrent.T + w["b"], v)
        return v + math.sqrt(2 * self.leak) * self.noise * normal(v) if self.noise else v


@dataclass(frozen=True)
class CoRNN(Cell):
    """Rusch and Mishra 2021, "Coupled Oscillatory Recurrent Neural Network", with explicit damping.

    Attributes:
        dt: The time step.
        gamma: Sets the frequency.
        epsilon: The damping.
    """

    dt: float = 0.05
    gamma: float = 1.0
    epsilon: float = 1.0
    states = ("h", "z")

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return {"W": (hidden, inputs), "R": (hidden, 2 * hidden), "b": (hidden,)}

    def step(self, w: Parameters, x: Value, h: Value, z: Value) -> tuple[Value, ...]:
        force = np.tanh(x @ w["W"].T + np.concatenate([h, z], axis=-1) @ w["R"].T + w["b"])
        z = z + self.dt * (force - self.gamma * h - self.epsilon * z)
        return h + self.dt * z, z


_LIF_RANGES = {
    "alpha": (math.exp(-1 / 5), math.exp(-1 / 25)),
    "beta": (math.exp(-1 / 30), math.exp(-1 / 120)),
    "a": (-1.0, 1.0),
    "b": (0.0, 2.0),
}


@dataclass(frozen=True)
class AdaptiveLIF(Cell):
    """Bittar and Garner 2022, "A Surrogate Gradient Spiking Baseline for Speech Command Recognition".

    The states are the spikes, the potential and the adaptation current. A spike's gradient is 1 within ½ of
    the threshold, else 0. The neurons' own parameters are clamped to their ranges.
    Unlike in the authors' layer, R keeps its diagonal, and `a` starts at 0 or more: below that a neuron can
    run away on a long sequence.
    """

    threshold: float = 1.0
    states = ("s", "u", "current")

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return {"W": (hidden, inputs), "R": (hidden, hidden)} | dict.fromkeys(_LIF_RANGES, (hidden,))

    def initialize(self, w: Arrays, rng: "np.random.Generator") -> None:
        # The authors normalise W·x. With the usual W no neuron would come near its threshold, or learn.
        w["W"][...] = rng.normal(0, 4 * w["W"].shape[1] ** -0.5, w["W"].shape)
        for name, (least, most) in _LIF_RANGES.items():
            w[name][...] = rng.uniform(max(0, least), most, w[name].shape)

    def step(self, w: Parameters, x: Value, s: Value, u: Value, current: Value) -> tuple[Value, ...]:
        alpha, beta, a, b = (np.clip(w[name], *limits) for name, limits in _LIF_RANGES.items())
        current = beta * current + a * u + b * s
        u = _mix(alpha, u - s, x @ w["W"].T + s @ w["R"].T - current)
        ramp = np.clip(u - self.threshold, -0.5, 0.5)
        return (u > self.threshold) + (ramp - stop_gradient(ramp)), u, current


@dataclass(frozen=True)
class MGU(Cell):
    """Zhou et al. 2016, "Minimal Gated Unit for Recurrent Neural Networks"."""

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return _dense(2, inputs, hidden)

    def step(self, w: Parameters, x: Value, h: Value) -> Value:
        (x_f, x_n), (r_f, r_n) = np.split(x @ w["W"].T + w["b"], 2, axis=-1), np.split(w["R"], 2)
        f = sigmoid(x_f + h @ r_f.T)
        return _mix(f, np.tanh(x_n + (f * h) @ r_n.T), h)


@dataclass(frozen=True)
class LEM(Cell):
    """Rusch et al. 2022, "Long Expressive Memory for Sequence Modeling".

    Attributes:
        dt: The longest time step that a gate can choose.
    """

    dt: float = 1.0
    states = ("h", "z")

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return _dense(4, inputs, hidden) | {"R": (3 * hidden, hidden), "R_z": (hidden, hidden)}

    def step(self, w: Parameters, x: Value, h: Value, z: Value) -> tuple[Value, ...]:
        x_p, x_q, x_z, x_h = np.split(x @ w["W"].T + w["b"], 4, axis=-1)
        h_p, h_q, h_z = np.split(h @ w["R"].T, 3, axis=-1)
        z = _mix(self.dt * sigmoid(x_p + h_p), np.tanh(x_z + h_z), z)
        return _mix(self.dt * sigmoid(x_q + h_q), np.tanh(x_h + z @ w["R_z"].T), h), z


@dataclass(frozen=True)
class ProjectedLSTM(Cell):
    """The LSTM with a projection of Sak, Senior and Beaufays 2014, without peepholes, as in PyTorch.

    It is `"lstm"` with `proj_size`, as a place to start from.

    Attributes:
        size: The width of h. `None` is half of `hidden`.
    """

    size: int | None = None
    states = ("h", "c")

    def state_sizes(self, inputs: int, hidden: int) -> tuple[int, int]:
        return (hidden + 1) // 2 if self.size is None else self.size, hidden

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        size = self.state_sizes(inputs, hidden)[0]
        return _dense(4, inputs, hidden) | {"R": (4 * hidden, size), "P": (size, hidden)}

    def step(self, w: Parameters, x: Value, h: Value, c: Value) -> tuple[Value, ...]:
        i, f, g, o = np.split(x @ w["W"].T + h @ w["R"].T + w["b"], 4, axis=-1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return (sigmoid(o) * np.tanh(c)) @ w["P"].T, c


@dataclass(frozen=True)
class BlockGRU(Cell):
    """The sequence model of Hafner et al. 2023, "Mastering Diverse Domains through World Models" (DreamerV3).

    x stands for the latent and the action together, and every inner layer is `hidden` wide.

    Attributes:
        blocks: Of the two block-diagonal layers. It must divide `hidden`.
    """

    blocks: int = 2

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        if self.blocks < 1 or hidden % self.blocks:
            raise ValueError(f"blocks must divide hidden_size ({hidden}); got {self.blocks}")
        size = hidden // self.blocks
        embeddings = {"W": (hidden, inputs), "R": (hidden, hidden)}
        blocks = {"R_shared": (hidden, 2 * hidden), "R_own": (hidden, size), "R_gates": (3 * hidden, size)}
        return embeddings | blocks | {"b": (3, hidden), "gain": (3, hidden), "b_gates": (3, hidden)}

    def initialize(self, w: Arrays, rng: "np.random.Generator") -> None:
        w["gain"][...] = 1

    def step(self, w: Parameters, x: Value, h: Value) -> Value:
        def layer(index: int, a: Value) -> Value:
            a = a + w["b"][index]
            a = a * (np.mean(a * a, axis=-1, keepdims=True) + 1e-4) ** -0.5 * w["gain"][index]
            return a * sigmoid(a)

        def by_blocks(a: Value, matrix: Value) -> list[Value]:
            pairs = zip(np.split(a, self.blocks, axis=-1), np.split(matrix, self.blocks), strict=True)
            return [part @ block.T for part, block in pairs]

        shared = np.hstack([layer(0, x @ w["W"].T), layer(1, h @ w["R"].T)])
        inner = layer(2, shared @ w["R_shared"].T + np.hstack(by_blocks(h, w["R_own"])))
        gates = zip(*(np.split(part, 3, axis=-1) for part in by_blocks(inner, w["R_gates"])), strict=True)
        r, n, z = (np.hstack(parts) + bias for parts, bias in zip(gates, w["b_gates"], strict=True))
        return _mix(sigmoid(z - 1), np.tanh(sigmoid(r) * n), h)


@dataclass(frozen=True)
class HighwayRNN(Cell):
    """Zilly et al. 2017, "Recurrent Highway Networks", with the carry gate tied to the transform gate.

    Attributes:
        depth: Highway layers in one step. Only the first sees x.
    """

    depth: int = 3

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        matrices = {f"R{index}": (2 * hidden, hidden) for index in range(self.depth)}
        return {"W": (2 * hidden, inputs), **matrices, "b": (self.depth, 2 * hidden)}

    def step(self, w: Parameters, x: Value, h: Value) -> Value:
        for index in range(self.depth):
            from_input = x @ w["W"].T if index == 0 else 0
            t, n = np.split(from_input + h @ w[f"R{index}"].T + w["b"][index], 2, axis=-1)
            h = _mix(sigmoid(t), np.tanh(n), h)
        return h


@dataclass(frozen=True)
class SelectiveScan(Cell):
    """The scan of Gu and Dao 2023, "Mamba: Linear-Time Sequence Modeling with Selective State Spaces".

    W projects x to the channels u. The block's convolution and gate are left to the layers around it.

    Attributes:
        size: N, the states of each channel.
    """

    size: int = 16
    states = ("y", "h")

    def state_sizes(self, inputs: int, hidden: int) -> StateSizes:
        return hidden, (hidden, self.size)

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        rank = math.ceil(hidden / 16)
        selection = {"W_select": (rank + 2 * self.size, hidden), "W_dt": (hidden, rank), "b_dt": (hidden,)}
        return {"W": (hidden, inputs), **selection, "log_A": (hidden, self.size), "D": (hidden,)}

    def initialize(self, w: Arrays, rng: "np.random.Generator") -> None:
        w["b_dt"][...] = np.log(np.expm1(10 ** rng.uniform(-3, -1, w["b_dt"].shape)))  # Δ from 0.001 to 0.1
        w["log_A"][...], w["D"][...] = np.log(np.arange(1, self.size + 1)), 1

    def projections(self, w: Parameters, x: Value) -> tuple[Value, ...]:
        """u, the time step Δ before its softplus, B and C."""
        u = x @ w["W"].T
        B, C, low_rank = np.split(u @ w["W_select"].T, [self.size, 2 * self.size], axis=-1)
        return u, low_rank @ w["W_dt"].T + w["b_dt"], B, C

    def step(self, w: Parameters, x: Value, y: Value, h: Value) -> tuple[Value, ...]:
        u, dt, B, C = self.projections(w, x)
        dt, A = softplus(dt), -np.exp(w["log_A"])
        h = np.exp(dt[:, :, None] * A) * h + (dt * u)[:, :, None] * B[:, None, :]
        return np.einsum("bdn,bn->bd", h, C) + w["D"] * u, h


@dataclass(frozen=True)
class DeltaNet(Cell):
    """The delta rule of Schlag et al. 2021, "Linear Transformers Are Secretly Fast Weight Programmers".

    Each head's matrix S maps keys to values, and a step moves what it holds for k towards v by β. Queries and
    keys have unit length.

    Attributes:
        heads: It must divide `hidden`.
    """

    heads: int = 2
    states = ("y", "S")

    def state_sizes(self, inputs: int, hidden: int) -> StateSizes:
        if self.heads < 1 or hidden % self.heads:
            raise ValueError(f"heads must divide hidden_size ({hidden}); got {self.heads}")
        return hidden, (self.heads, hidden // self.heads, hidden // self.heads)

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return {"W": (3 * hidden, inputs), "W_beta": (self.heads, inputs)}

    def projections(self, w: Parameters, x: Value) -> tuple[Value, ...]:
        """q, k and v of all heads, and β before its sigmoid."""
        return *np.split(x @ w["W"].T, 3, axis=-1), x @ w["W_beta"].T

    def step(self, w: Parameters, x: Value, y: Value, S: Value) -> tuple[Value, ...]:
        *qkv, beta = self.projections(w, x)
        q, k, v = (each.reshape(-1, *S.shape[1:3]) for each in qkv)
        q, k = (each * (np.sum(each * each, axis=-1, keepdims=True) + 1e-6) ** -0.5 for each in (q, k))
        change = sigmoid(beta)[:, :, None] * (v - np.einsum("bnk,bnkv->bnv", k, S))
        S = S + k[:, :, :, None] * change[:, :, None, :]
        return np.einsum("bnk,bnkv->bnv", q, S).reshape(-1, y.shape[-1]), S


@dataclass(frozen=True)
class ConvLSTM(Cell):
    """Shi et al. 2015, "Convolutional LSTM Network", without peepholes.

    x and h are images (height, width, channels), flattened. So their sizes are multiples of the pixels.

    Attributes:
        height: Of an image.
        width: Likewise.
        kernel: The convolution's height and width.
    """

    height: int = 1
    width: int = 1
    kernel: int = 3
    states = ("h", "c")

    def state_sizes(self, inputs: int, hidden: int) -> StateSizes:
        return hidden, (self.height, self.width, self._channels(hidden))

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        both, gates = self._channels(inputs) + self._channels(hidden), 4 * self._channels(hidden)
        return {"K": (self.kernel, self.kernel, both, gates), "b": (gates,)}

    def initialize(self, w: Arrays, rng: "np.random.Generator") -> None:
        w["K"][...] = rng.uniform(-1, 1, w["K"].shape) * math.prod(w["K"].shape[:3]) ** -0.5

    def step(self, w: Parameters, x: Value, h: Value, c: Value) -> tuple[Value, ...]:
        images = [
            each.reshape(-1, self.height, self.width, self._channels(each.shape[-1])) for each in (x, h)
        ]
        i, f, g, o = np.split(conv(np.concatenate(images, axis=-1), w["K"]) + w["b"], 4, axis=-1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return (sigmoid(o) * np.tanh(c)).reshape(-1, h.shape[-1]), c

    def _channels(self, size: int) -> int:
        if min(self.height, self.width) < 1 or size % (self.height * self.width):
            raise ValueError(
                "input_size and hidden_size must be multiples of height × width = "
                f"{self.height} × {self.width}; got {size}"
            )
        return size // (self.height * self.width)


CATALOGUE: dict[str, type[Cell]] = {
    cell.__name__: cell
    for cell in (
        *(MinGRU, IndRNN, SRU),
        *(LiGRU, SLiGRU, SLSTM, LeakyRNN, CoRNN, AdaptiveLIF),
        *(MGU, LEM, ProjectedLSTM),
        *(BlockGRU, HighwayRNN),
        *(SelectiveScan, DeltaNet, ConvLSTM),
    )
}
"""The cells of the catalogue by name. None needs an argument."""
