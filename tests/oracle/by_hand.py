"""One step of each built-in cell, and its gradient, derived by hand.

`step` takes the input's share of the pre-activations, `a` (n, G·H), and the state of n sequences.
It returns the new h and c, the gates, and a closure that maps (dh, dc) to `StepGradients`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cuprnn.spec import Spec, activations_of

Array = np.ndarray


class Activation(NamedTuple):
    """The slope is written in terms of the output."""

    value: Callable[[Array], Array]
    slope: Callable[[Array], Array]


def _sigmoid(a: Array) -> Array:
    decay = np.exp(-abs(a))  # never overflows
    return np.where(a >= 0, 1, decay) / (1 + decay)


def _hard_sigmoid(divisor: int) -> Activation:
    return Activation(
        lambda a: (a / divisor + 0.5).clip(0, 1), lambda y: ((y > 0) & (y < 1)).astype(y.dtype) / divisor
    )


ACTIVATIONS = {
    "tanh": Activation(lambda a: np.tanh(a), lambda y: 1 - y * y),
    "sigmoid": Activation(_sigmoid, lambda y: y * (1 - y)),
    "relu": Activation(lambda a: np.maximum(a, 0), lambda y: (y > 0).astype(y.dtype)),
    "softsign": Activation(lambda a: a / (1 + abs(a)), lambda y: (1 - abs(y)) ** 2),
    "identity": Activation(lambda a: a, lambda y: np.ones_like(y)),
    "hard_sigmoid_5": _hard_sigmoid(5),
    "hard_sigmoid_6": _hard_sigmoid(6),
}


class StepGradients(NamedTuple):
    da: Array
    dh_product: Array  # of the h that entered the recurrent product
    dh: Array | float  # of the h that was carried past it
    dc: Array | None


class Step(NamedTuple):
    h: Array
    c: Array | None
    gates: list[Array]
    backward: Callable[[Array, Array], StepGradients]


class Cell:
    """The parameters of one layer and direction, and the gradients gathered for them.

    Each operation returns its result and a closure that gives the gradient of its input.
    """

    def __init__(self, spec: Spec, parameters: dict[str, Array]) -> None:
        self.spec, self.parameters = spec, parameters
        self.act, self.gate = (ACTIVATIONS[name] for name in activations_of(spec))
        self.gradients = {kind: np.zeros_like(value) for kind, value in parameters.items()}

    def add_gradient(self, kind: str, per_sequence: Array) -> None:
        if kind in self.parameters:
            self.gradients[kind] += per_sequence.sum(axis=0)

    def product(self, kind: str, v: Array, rows: slice = slice(None)) -> tuple[Array, Callable[..., Array]]:
        """v·Mᵀ for the matrix `kind`, or for some of its rows."""
        matrix = self.parameters[kind][rows]

        def backward(dout: Array) -> Array:
            self.gradients[kind][rows] += dout.T @ v
            return dout @ matrix

        return v @ matrix.T, backward

    def whole_step(self, x: Array, states: list[Array], kept: Array) -> tuple[list[Array], Array, Callable]:
        """The new states, the gates, and a closure from the former's gradients to those of x and `states`."""
        if "weight_ih" in self.parameters:
            product, product_backward = self.product("weight_ih", x)
        else:
            product, product_backward = np.tile(x, self.spec.num_gates), lambda d: sum(self.split(d))
        a, a_backward = self.normalise_and_shift(product, "ln_ih", "bias_ih")
        step = self.step(a, states[0] * kept, states[0], states[-1])

        def backward(dnew: list[Array]) -> tuple[Array, list[Array]]:
            d = step.backward(dnew[0], dnew[-1])
            return product_backward(a_backward(d.da)), [d.dh + d.dh_product * kept, d.dc][: len(states)]

        return [step.h, step.c][: len(states)], self.join(*step.gates), backward

    def normalise_and_shift(self, v: Array, gain: str, bias: str) -> tuple[Array, Callable[[Array], Array]]:
        """LN(v)·gain + bias, with whichever of the two the layer has."""
        if gain in self.parameters:
            centred = v - v.mean(axis=1, keepdims=True)
            scale = ((centred**2).mean(axis=1, keepdims=True) + self.spec.layer_norm_eps) ** -0.5
            normal = centred * scale
            v = normal * self.parameters[gain]

        def backward(dout: Array) -> Array:
            self.add_gradient(bias, dout)
            if gain not in self.parameters:
                return dout
            self.add_gradient(gain, dout * normal)
            dnormal = dout * self.parameters[gain]
            along = (dnormal * normal).mean(axis=1, keepdims=True)
            return scale * (dnormal - dnormal.mean(axis=1, keepdims=True) - normal * along)

        return v + self.parameters[bias] if bias in self.parameters else v, backward

    def recurrent(self, h: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The state's share of the pre-activations."""
        product, product_backward = self.product("weight_hh", h)
        share, share_backward = self.normalise_and_shift(product, "ln_hh", "bias_hh")
        return share, lambda dshare: product_backward(share_backward(dshare))

    def split(self, a: Array) -> list[Array]:
        """The blocks of H along the last axis."""
        size = self.spec.hidden_size
        return [a[..., start : start + size] for start in range(0, a.shape[-1], size)]

    def join(self, *blocks: Array) -> Array:
        return np.concatenate(blocks, axis=1)


class Plain(Cell):
    def step(self, a: Array, h_product: Array, h: Array, c: Array) -> Step:
        share, share_backward = self.recurrent(h_product)
        new_h = self.act.value(a + share)

        def backward(dh: Array, dc: Array) -> StepGradients:
            da = dh * self.act.slope(new_h)
            return StepGradients(da, share_backward(da), 0.0, None)

        return Step(new_h, None, [new_h], backward)


class Gru(Cell):
    def step(self, a: Array, h_product: Array, h: Array, c: Array) -> Step:
        share, share_backward = self.recurrent(h_product)
        (a_r, a_z, a_n), (s_r, s_z, s_n) = self.split(a), self.split(share)
        r, z = self.gate.value(a_r + s_r), self.gate.value(a_z + s_z)
        n = self.act.value(a_n + r * s_n)

        def backward(dh: Array, dc: Array) -> StepGradients:
            dn = dh * (1 - z) * self.act.slope(n)
            dz = dh * (h - n) * self.gate.slope(z)
            dr = dn * s_n * self.gate.slope(r)
            return StepGradients(
                self.join(dr, dz, dn), share_backward(self.join(dr, dz, dn * r)), dh * z, None
            )

        return Step((1 - z) * n + z * h, None, [r, z, n], backward)


class EarlyResetGru(Cell):
    def step(self, a: Array, h_product: Array, h: Array, c: Array) -> Step:
        a, bias_backward = self.normalise_and_shift(a, "ln_hh", "bias_hh")
        a_r, a_z, a_n = self.split(a)
        gate_rows = 2 * self.spec.hidden_size
        s_rz, rz_backward = self.product("weight_hh", h_product, slice(0, gate_rows))
        s_r, s_z = self.split(s_rz)
        r, z = self.gate.value(a_r + s_r), self.gate.value(a_z + s_z)
        s_n, n_backward = self.product("weight_hh", r * h_product, slice(gate_rows, None))
        n = self.act.value(a_n + s_n)

        def backward(dh: Array, dc: Array) -> StepGradients:
            dn = dh * (1 - z) * self.act.slope(n)
            dz = dh * (h - n) * self.gate.slope(z)
            dreset_h = n_backward(dn)
            dr = dreset_h * h_product * self.gate.slope(r)
            dh_product = dreset_h * r + rz_backward(self.join(dr, dz))
            return StepGradients(bias_backward(self.join(dr, dz, dn)), dh_product, dh * z, None)

        return Step((1 - z) * n + z * h, None, [r, z, n], backward)


class Lstm(Cell):
    def step(self, a: Array, h_product: Array, h: Array, c: Array) -> Step:
        spec = self.spec
        share, share_backward = self.recurrent(h_product)
        a_i, a_f, a_g, a_o = self.split(a + share)
        if spec.peephole:
            p_i, p_f, p_o = self.split(self.parameters["weight_ch"])
            a_i, a_f = a_i + p_i * c, a_f + p_f * c
        i, f, g = self.gate.value(a_i), self.gate.value(a_f), self.act.value(a_g)
        unclipped = f * c + i * g
        new_c = unclipped.clip(-spec.cell_clip, spec.cell_clip) if spec.cell_clip else unclipped
        o = self.gate.value(a_o + p_o * new_c if spec.peephole else a_o)
        shown_c, shown_backward = self.normalise_and_shift(new_c, "ln_c", "ln_c_bias")
        squashed = self.act.value(shown_c)
        new_h = o * squashed
        if spec.proj_size:
            new_h, projection_backward = self.product("weight_hr", new_h)

        def backward(dh: Array, dc: Array) -> StepGradients:
            if spec.proj_size:
                dh = projection_backward(dh)
            do = dh * squashed * self.gate.slope(o)
            dc = dc + shown_backward(dh * o * self.act.slope(squashed))
            if spec.peephole:
                dc = dc + do * p_o
            if spec.cell_clip:
                dc = dc * (abs(unclipped) <= spec.cell_clip)
            di, df = dc * g * self.gate.slope(i), dc * c * self.gate.slope(f)
            da = self.join(di, df, dc * i * self.act.slope(g), do)
            dc = dc * f
            if spec.peephole:
                dc = dc + di * p_i + df * p_f
                self.add_gradient("weight_ch", self.join(di * c, df * c, do * new_c))
            return StepGradients(da, share_backward(da), 0.0, dc)

        return Step(new_h, new_c, [i, f, g, o], backward)


def make_cell(spec: Spec, parameters: dict[str, Array]) -> Cell:
    gru = Gru if spec.reset_after else EarlyResetGru
    return {"lstm": Lstm, "gru": gru}.get(spec.cell, Plain)(spec, parameters)
