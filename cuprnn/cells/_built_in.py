"""The cells that have a name: LSTM, GRU and plain RNN, with every variant that a `Spec` can describe."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np

from cuprnn._arguments import check_choice, check_flag, check_integer, check_positive
from cuprnn.cells._activations import ACTIVATIONS as ACTIVATIONS
from cuprnn.cells._cell import Arrays, Cell, Parameters, Value
from cuprnn.cells._helpers import layer_norm, tap

# The order of the flat vector, which is cuDNN's: each group for all layers, and then the next.
GROUPS = (("weight_ih", "weight_hh", "weight_hr"), ("bias_ih", "bias_hh"))
# What is not drawn.
FIRST_VALUES = {"ln_ih": 1.0, "ln_hh": 1.0, "ln_c": 1.0, "ln_c_bias": 0.0}
BIASES = ("both", "input", "recurrent", "none")
DEFAULT_EPS = 1e-5


def checked_bias(bias: object) -> object:
    """One of `BIASES`. True and False stand for both and none."""
    if isinstance(bias, bool | np.bool_):
        return "both" if bias else "none"
    check_choice("bias", bias, BIASES)
    return bias


@dataclass(frozen=True, kw_only=True, repr=False)
class BuiltIn(Cell):
    """One layer, with `Spec`'s fields. Parameters and the order of the gates are PyTorch's."""

    gates: ClassVar[str]
    bias: str | bool = "both"
    proj_size: int = 0
    skip_input: bool = False
    reset_after: bool = True
    activation: str | None = None
    gate_activation: str | None = None
    peephole: bool = False
    cell_clip: float | None = None
    layer_norm: bool = False
    layer_norm_eps: float = DEFAULT_EPS
    tap: str | None = None

    def __post_init__(self) -> None:
        def keep(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        keep("proj_size", check_integer("proj_size", self.proj_size, 0))
        for name in ("skip_input", "reset_after", "peephole", "layer_norm"):
            keep(name, check_flag(name, getattr(self, name)))
        keep("bias", checked_bias(self.bias))
        for name in ("activation", "gate_activation"):
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name), tuple(ACTIVATIONS))
        if self.cell_clip is not None:
            keep("cell_clip", check_positive("cell_clip", self.cell_clip))
        keep("layer_norm_eps", check_positive("layer_norm_eps", self.layer_norm_eps))
        kind = type(self).__name__
        for name in ("proj_size", "peephole", "cell_clip"):
            if getattr(self, name) and not isinstance(self, LSTM):
                raise ValueError(f"{name} is for an LSTM, but the cell is {kind}; leave it out")
        if not self.reset_after and not isinstance(self, GRU):
            raise ValueError(f"reset_after=False is for a GRU, but the cell is {kind}; leave it out")
        if self.gate_activation is not None and isinstance(self, RNN):
            raise ValueError("gate_activation is set, but a plain RNN has no gates; use activation")
        if self.layer_norm and not self.reset_after:
            raise ValueError("layer_norm needs reset_after=True: it normalises one whole recurrent product")

    def __repr__(self) -> str:
        changed = (
            f"{f.name}={getattr(self, f.name)!r}" for f in fields(self) if getattr(self, f.name) != f.default
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    def initialize(self, w: Arrays, rng: "np.random.Generator") -> None:
        for kind in FIRST_VALUES.keys() & w.keys():
            w[kind][...] = FIRST_VALUES[kind]

    def _act(self, a: Value) -> Value:
        return ACTIVATIONS[self.activation or "tanh"](a)

    def _gate(self, a: Value) -> Value:
        return ACTIVATIONS[self.gate_activation or "sigmoid"](a)

    def _show(self, *gates: Value) -> None:
        if self.tap is not None:
            tap(self.tap, np.concatenate(gates, axis=-1))

    def parameters(self, inputs: int, hidden: int) -> dict[str, tuple[int, ...]]:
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


class RNN(BuiltIn):
    """The plain RNN as a `Cell`, to use inside another. It takes the fields of `LSTM` that apply."""

    gates = "h"

    def step(self, w: Parameters, x: Value, h: Value) -> Value:
        h = self._act(self._from_input(w, x) + self._from_state(w, h) + _bias(w))
        self._show(h)
        return h


class GRU(BuiltIn):
    """The GRU as a `Cell`, to use inside another. It takes the fields of `LSTM` that apply."""

    gates = "rzn"

    def step(self, w: Parameters, x: Value, h: Value) -> Value:
        size = h.shape[-1]
        x_r, x_z, x_n = np.split(self._from_input(w, x), 3, axis=-1)
        b_r, b_z, b_n = _thirds(_bias(w))
        if self.reset_after:
            h_r, h_z, h_n = np.split(self._from_state(w, h), 3, axis=-1)
        else:
            h_r, h_z = np.split(h @ w["weight_hh"][: 2 * size].T, 2, axis=-1)
        r, z = self._gate(x_r + h_r + b_r), self._gate(x_z + h_z + b_z)
        if self.reset_after:
            b_in, b_hn = (_thirds(w.get(kind, 0))[2] for kind in ("bias_ih", "bias_hh"))
            n = self._act(x_n + b_in + r * (h_n + b_hn))
        else:
            n = self._act(x_n + (r * h) @ w["weight_hh"][2 * size :].T + b_n)
        self._show(r, z, n)
        return (1 - z) * n + z * h


def _thirds(bias: Value | float) -> Sequence[Value | float]:
    return [bias] * 3 if isinstance(bias, int | float) else np.split(bias, 3)


class LSTM(BuiltIn):
    """The LSTM as a `Cell`, to use inside another. By itself it gives the same spec as `"lstm"`.

    It takes the fields of `Spec` that vary a built-in cell, such as `bias` or `layer_norm`, by keyword.
    With `tap="name"`, its gates are a tap of that name.
    """

    gates = "ifgo"
    states = ("h", "c")

    def state_sizes(self, inputs: int, hidden: int) -> tuple[int, int]:
        return self.proj_size or hidden, hidden

    def step(self, w: Parameters, x: Value, h: Value, c: Value) -> tuple[Value, Value]:
        i, f, g, o = np.split(self._from_input(w, x) + self._from_state(w, h) + _bias(w), 4, axis=-1)
        if self.peephole:
            p_i, p_f, p_o = np.split(w["weight_ch"], 3)
            i, f = i + p_i * c, f + p_f * c
        i, f, g = self._gate(i), self._gate(f), self._act(g)
        c = f * c + i * g
        if limit := self.cell_clip:  # unlike np.clip, this keeps the slope of a c that rests on the limit
            c = np.where(abs(c) > limit, np.sign(c) * limit, c)
        o = self._gate(o + p_o * c if self.peephole else o)
        self._show(i, f, g, o)
        h = o * self._act(self._normalised(w, "ln_c", c) + w.get("ln_c_bias", 0))
        return h @ w["weight_hr"].T if self.proj_size else h, c


BY_NAME: dict[str, type[BuiltIn]] = {"lstm": LSTM, "gru": GRU, "rnn_tanh": RNN, "rnn_relu": RNN}
