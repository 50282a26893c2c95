"""The cells that have a name: LSTM, GRU and plain RNN, with every variant that a `Spec` can describe."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cuprnn.cells._activations import ACTIVATIONS as ACTIVATIONS
from cuprnn.cells._cell import Cell, Parameters, Shapes, Value
from cuprnn.cells._helpers import layer_norm, tap

# The order of the flat vector, which is cuDNN's: each group for all layers, and then the next.
GROUPS = (("weight_ih", "weight_hh", "weight_hr"), ("bias_ih", "bias_hh"))
# What is not drawn.
FIRST_VALUES = {"ln_ih": 1.0, "ln_hh": 1.0, "ln_c": 1.0, "ln_c_bias": 0.0}


@dataclass(frozen=True, kw_only=True)
class BuiltIn(Cell):
    """One layer, with `Spec`'s fields. Parameters and the order of the gates are PyTorch's."""

    gates: ClassVar[str]
    act: Callable[[Value], Value]
    gate: Callable[[Value], Value]
    bias: str | bool
    proj_size: int
    skip_input: bool
    reset_after: bool
    peephole: bool
    cell_clip: float | None
    layer_norm: bool
    layer_norm_eps: float

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return dict(self._shapes(inputs, hidden))

    def gates_of(self, kind: str) -> str:
        """The gates that a parameter's rows are divided into, if any."""
        return (
            "" if kind in ("weight_hr", "ln_c", "ln_c_bias") else "ifo" if kind == "weight_ch" else self.gates
        )

    def _shapes(self, inputs: int, hidden: int) -> Iterator[tuple[str, tuple[int, ...]]]:
        rows = len(self.gates) * hidden
        if not self.skip_input:
            yield "weight_ih", (rows, inputs)
        yield "weight_hh", (rows, self.proj_size or hidden)
        if self.proj_size:
            yield "weight_hr", (self.proj_size, hidden)
        if self.bias in ("both", "input"):
            yield "bias_ih", (rows,)
        if self.bias in ("both", "recurrent"):
            yield "bias_hh", (rows,)
        if self.peephole:
            yield "weight_ch", (3 * hidden,)
        if self.layer_norm:
            yield from (("ln_ih", (rows,)), ("ln_hh", (rows,)))
            if "c" in self.states:
                yield from (("ln_c", (hidden,)), ("ln_c_bias", (hidden,)))

    def _normalised(self, w: Parameters, gain: str, a: Value) -> Value:
        return layer_norm(a, self.layer_norm_eps) * w[gain] if gain in w else a

    def _from_input(self, w: Parameters, x: Value) -> Value:
        a = np.tile(x, len(self.gates)) if self.skip_input else x @ w["weight_ih"].T
        return self._normalised(w, "ln_ih", a)

    def _from_state(self, w: Parameters, h: Value) -> Value:
        return self._normalised(w, "ln_hh", h @ w["weight_hh"].T)


def _bias(w: Parameters) -> Value | float:
    """Added up first, so that the sum leaves the time loop."""
    return w.get("bias_ih", 0) + w.get("bias_hh", 0)


class Plain(BuiltIn):
    gates = "h"

    def step(self, w: Parameters, x: Value, h: Value) -> Value:
        return tap("gates", self.act(self._from_input(w, x) + self._from_state(w, h) + _bias(w)))


class GRU(BuiltIn):
    gates = "rzn"

    def step(self, w: Parameters, x: Value, h: Value) -> Value:
        size = h.shape[-1]
        x_r, x_z, x_n = np.split(self._from_input(w, x), 3, axis=-1)
        b_r, b_z, b_n = _thirds(_bias(w))
        if self.reset_after:
            h_r, h_z, h_n = np.split(self._from_state(w, h), 3, axis=-1)
        else:
            h_r, h_z = np.split(h @ w["weight_hh"][: 2 * size].T, 2, axis=-1)
        r, z = self.gate(x_r + h_r + b_r), self.gate(x_z + h_z + b_z)
        if self.reset_after:
            b_in, b_hn = (_thirds(w.get(kind, 0))[2] for kind in ("bias_ih", "bias_hh"))
            n = self.act(x_n + b_in + r * (h_n + b_hn))
        else:
            n = self.act(x_n + (r * h) @ w["weight_hh"][2 * size :].T + b_n)
        tap("gates", np.concatenate([r, z, n], axis=-1))
        return (1 - z) * n + z * h


def _thirds(bias: Value | float) -> Sequence[Value | float]:
    return [bias] * 3 if isinstance(bias, int | float) else np.split(bias, 3)


class LSTM(BuiltIn):
    gates = "ifgo"
    states = ("h", "c")

    def state_sizes(self, inputs: int, hidden: int) -> tuple[int, int]:
        return self.proj_size or hidden, hidden

    def step(self, w: Parameters, x: Value, h: Value, c: Value) -> tuple[Value, Value]:
        i, f, g, o = np.split(self._from_input(w, x) + self._from_state(w, h) + _bias(w), 4, axis=-1)
        if self.peephole:
            p_i, p_f, p_o = np.split(w["weight_ch"], 3)
            i, f = i + p_i * c, f + p_f * c
        i, f, g = self.gate(i), self.gate(f), self.act(g)
        c = f * c + i * g
        if limit := self.cell_clip:  # unlike np.clip, this keeps the slope of a c that rests on the limit
            c = np.where(abs(c) > limit, np.sign(c) * limit, c)
        o = self.gate(o + p_o * c if self.peephole else o)
        tap("gates", np.concatenate([i, f, g, o], axis=-1))
        h = o * self.act(self._normalised(w, "ln_c", c) + w.get("ln_c_bias", 0))
        return h @ w["weight_hr"].T if self.proj_size else h, c


BY_NAME: dict[str, type[BuiltIn]] = {"lstm": LSTM, "gru": GRU, "rnn_tanh": Plain, "rnn_relu": Plain}
