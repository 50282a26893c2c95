"""One step of each cell, and its gradient.

`step` takes the input's share of the pre-activations, `a` (n, G·H), and the state of n sequences.
It returns the new h and c, the gates, and a closure that maps (dh, dc) to `StepGradients`.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from cuprnn._arrays import Array, namespace
from cuprnn.backends.reference.activations import ACTIVATIONS
from cuprnn.spec import Spec, activations_of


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
        self.xp = namespace(parameters["weight_hh"])
        self.start_backward(need_weights=False)

    def step(self, a: Array, h_product: Array, h: Array, c: Array) -> Step:
        raise NotImplementedError

    def start_backward(self, need_weights: bool) -> None:
        self._need_weights = need_weights
        self._sums: dict[str, Array] = defaultdict(int)
        self._factors: dict[tuple[str, int], list[tuple[Array, Array]]] = defaultdict(list)

    def gradients(self) -> dict[str, Array]:
        """The gradient of every parameter. Each matrix takes one GEMM over all steps."""
        totals = {
            kind: self.xp.zeros_like(value) + self._sums[kind] for kind, value in self.parameters.items()
        }
        for (kind, first_row), pairs in self._factors.items():
            douts, inputs = (self.xp.concatenate(side) for side in zip(*pairs, strict=True))
            totals[kind][first_row : first_row + douts.shape[1]] = douts.T @ inputs
        self.start_backward(need_weights=False)
        return totals

    def add_gradient(self, kind: str, per_sequence: Array) -> None:
        if self._need_weights and kind in self.parameters:
            self._sums[kind] = self._sums[kind] + per_sequence.sum(axis=0)

    def product(
        self, kind: str, v: Array, rows: slice = slice(0, None)
    ) -> tuple[Array, Callable[..., Array]]:
        """v·Mᵀ for the matrix `kind`, or for some of its rows."""
        matrix = self.parameters[kind][rows]

        def backward(dout: Array, need_input: bool = True) -> Array:
            if self._need_weights:
                self._factors[kind, rows.start].append((dout, v))
            return dout @ matrix if need_input else None

        return v @ matrix.T, backward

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
        return self.xp.concatenate(blocks, axis=1)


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
