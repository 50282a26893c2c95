"""What people write when their framework's layer lacks an option: a PyTorch loop over the steps.

It gets a fair chance: one input product for all steps, and random masks that are drawn beforehand.
"""

from types import ModuleType

from cuprnn._compiler.step import FIRST_ZONEOUT, RECURRENT_DROPOUT
from cuprnn._errors import Unsupported
from cuprnn.backends import noise
from cuprnn.diagnostics.bench.contenders.pytorch import Returned, Tensor, runner, tensor, torch_for, x_and_dy
from cuprnn.diagnostics.bench.harness import Runner
from cuprnn.diagnostics.bench.workload import Workload
from cuprnn.spec import activations_of


def loop(workload: Workload) -> Runner:
    if workload.shape.directions == 2 or workload.shape.ragged:
        raise Unsupported("the loop is written for one direction and equal lengths")
    torch = torch_for(workload.device)
    parameters = {name: tensor(view).requires_grad_(workload.train) for name, view in workload.w.items()}
    layers = [_Layer(torch, workload, parameters, index) for index in range(workload.shape.layers)]
    x, dy = x_and_dy(workload)

    def run() -> Returned:
        y, hs = x, []
        for layer in layers:
            y, h = layer(y)
            hs.append(h)
        gradients = torch.autograd.grad(y, [x, *parameters.values()], dy) if workload.train else None
        return y, torch.stack(hs), gradients

    return runner(workload, run)


class _Layer:
    def __init__(
        self, torch: ModuleType, workload: Workload, parameters: dict[str, Tensor], index: int
    ) -> None:
        self._torch, self._workload, self._spec, self._index = torch, workload, workload.w.spec, index
        self._p = {name.removesuffix(f"_l{index}"): value for name, value in parameters.items()}
        functional, options = torch.nn.functional, workload.options
        self._linear, self._layer_norm = functional.linear, functional.layer_norm
        known = {"tanh": torch.tanh, "relu": torch.relu, "sigmoid": torch.sigmoid}
        known |= {"softsign": functional.softsign, "hard_sigmoid_6": functional.hardsigmoid}
        self._act, self._gate = (known[name] for name in activations_of(self._spec))
        self._mask, self._reset = (
            tensor(options[name])[:, :, None] if name in options else None for name in ("mask", "reset")
        )
        self._kept, self._stays = None, []
        if p := options.get("recurrent_dropout"):
            self._kept = (1 - self._hits(RECURRENT_DROPOUT, p)[0]) / (1 - p)
        if p := options.get("zoneout"):
            self._stays = [self._hits(FIRST_ZONEOUT + state, p) for state in (0, 1)]

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """y and the final h."""
        where, parts = self._torch.where, ("h0", "c0")[: 2 if self._spec.cell == "lstm" else 1]
        zeros = x.new_zeros(x.shape[1], self._spec.hidden_size)
        fresh = [zeros + self._p[name][self._index] if name in self._p else zeros for name in parts]
        state, ys = fresh, []
        for t, a in enumerate(self._share(x, "ih").unbind()):
            if self._reset is not None:
                state = [where(self._reset[t], *pair) for pair in zip(fresh, state, strict=True)]
            new = self._cell(a, state[0] if self._kept is None else state[0] * self._kept, state)
            for part, stays in enumerate(self._stays[: len(new)]):
                new[part] = self._torch.lerp(new[part], state[part], stays[t])
            if self._mask is None:
                state = new
            else:
                state = [where(self._mask[t], *pair) for pair in zip(new, state, strict=True)]
            ys.append(new[0])
        y = self._torch.stack(ys)
        return y if self._mask is None else y * self._mask, state[0]

    def _cell(self, a: Tensor, h_product: Tensor, state: list[Tensor]) -> list[Tensor]:
        if self._spec.cell == "lstm":
            return self._lstm(a + self._share(h_product, "hh"), state[1])
        if self._spec.cell == "gru":
            return [self._gru(a, h_product, state[0])]
        return [self._act(a + self._share(h_product, "hh"))]

    def _lstm(self, a: Tensor, c: Tensor) -> list[Tensor]:
        spec, (i, f, g, o) = self._spec, a.chunk(4, dim=1)
        if spec.peephole:
            p_i, p_f, p_o = self._p["weight_ch"].chunk(3)
            i, f = i + p_i * c, f + p_f * c
        c = self._gate(f) * c + self._gate(i) * self._act(g)
        if spec.cell_clip:
            c = c.clamp(-spec.cell_clip, spec.cell_clip)
        o = self._gate(o + p_o * c if spec.peephole else o)
        return [o * self._act(self._normalised(c, "ln_c", "ln_c_bias") if spec.layer_norm else c), c]

    def _gru(self, a: Tensor, h_product: Tensor, h: Tensor) -> Tensor:
        widths = [2 * self._spec.hidden_size, self._spec.hidden_size]
        a_rz, a_n = a.split(widths, dim=1)
        if self._spec.reset_after:
            s_rz, s_n = self._share(h_product, "hh").split(widths, dim=1)
            r, z = self._gate(a_rz + s_rz).chunk(2, dim=1)
            n = self._act(a_n + r * s_n)
        else:
            (w_rz, w_n), (b_rz, b_n) = self._p["weight_hh"].split(widths), self._p["bias_hh"].split(widths)
            r, z = self._gate(a_rz + self._linear(h_product, w_rz, b_rz)).chunk(2, dim=1)
            n = self._act(a_n + self._linear(r * h_product, w_n, b_n))
        return self._torch.lerp(n, h, z)

    def _share(self, v: Tensor, side: str) -> Tensor:
        """The input's or the state's share of the pre-activations."""
        if self._spec.layer_norm:
            return self._normalised(self._linear(v, self._p[f"weight_{side}"]), f"ln_{side}", f"bias_{side}")
        return self._linear(v, self._p[f"weight_{side}"], self._p[f"bias_{side}"])

    def _normalised(self, v: Tensor, gain: str, bias: str) -> Tensor:
        return self._layer_norm(v, v.shape[-1:], self._p[gain], self._p[bias], self._spec.layer_norm_eps)

    def _hits(self, purpose: int, p: float) -> Tensor:
        """(T, B, H) ones and zeros: the masks that the back ends draw."""
        hits = self._workload.noise(self._index, purpose, self._spec.hidden_size) < noise.threshold(p)
        return tensor(hits).to(self._p["weight_hh"].dtype)
