"""What the PyTorch and JAX front ends add: each against what their users would write instead."""

import importlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cuprnn.diagnostics.bench.contenders import jitted, own, pytorch
from cuprnn.diagnostics.bench.contenders.pytorch import Layer, Returned, Tensor, runner, x_and_dy
from cuprnn.diagnostics.bench.harness import Runner
from cuprnn.diagnostics.bench.report import Case
from cuprnn.diagnostics.bench.shapes import CELL_SHAPES, Shape
from cuprnn.diagnostics.bench.suites.cells import ENSEMBLE_SHAPE, MEMBERS, entries_of
from cuprnn.diagnostics.bench.suites.suite import Measured, Settings, Suite
from cuprnn.diagnostics.bench.table import Figures, View, excess
from cuprnn.diagnostics.bench.workload import Contender, Results, Workload

_ACTIONS, _CLIP = 6, 0.1


class Comparison(NamedTuple):
    """Our contender first."""

    contenders: dict[str, Contender]
    shapes: list[Shape]
    mode: str = "train"
    variant: dict[str, int] = {}  # noqa: RUF012


def cell_loop(package: str, workload: Workload) -> Runner:
    """A decoder's loop over a cell module."""
    torch = pytorch.torch_for(workload.device)
    shape, x, dy = workload.shape, *x_and_dy(workload)
    kind = getattr(importlib.import_module(package), f"{shape.cell.upper()}Cell")
    cell = kind(shape.input, shape.hidden, device=x.device, dtype=x.dtype)
    cell.load_state_dict(
        {name.removesuffix("_l0"): pytorch.tensor(view) for name, view in workload.w.items()}
    )

    def run() -> Returned:
        hs, state = [], None
        for x_t in x.unbind():
            state = cell(x_t, state)
            hs.append(pytorch.h_of(state))
        y = torch.stack(hs)
        return y, hs[-1], torch.autograd.grad(y, [x, *cell.parameters()], dy)

    return runner(workload, run)


def vmapped(workload: Workload) -> Runner:
    """`torch.func.vmap` over stacked modules."""
    torch = pytorch.torch_for(workload.device)
    layer, (x, dy) = pytorch.layer_of("cuprnn.torch", workload.w.member(0)), x_and_dy(workload)
    stacked = {name: pytorch.tensor(view.copy()).requires_grad_() for name, view in workload.w.items()}

    def run() -> tuple[Tensor, list[Tensor]]:
        y = torch.func.vmap(lambda one: torch.func.functional_call(layer, one, (x,))[0])(stacked)
        return y, torch.autograd.grad(y, [x, *stacked.values()], dy)

    def results(returned: tuple[Tensor, list[Tensor]]) -> Results:
        y, (dx, *parts) = returned
        return pytorch.results_of((y, y[:, -1], [dx, torch.cat([part.flatten(1) for part in parts], dim=1)]))

    return runner(workload, run, results)


def with_reset(layer: Layer, x: Tensor, done: Tensor) -> Tensor:
    return layer(x, reset=done)[0]


def step_by_step(layer: Layer, x: Tensor, done: Tensor) -> Tensor:
    """Without `reset=`, a policy clears the state of finished episodes between calls of one step."""
    import torch

    ys, state = [], (x.new_zeros(1, x.shape[1], layer.hidden_size),) * 2
    for x_t, goes_on in zip(x.split(1), (~done).to(x.dtype)[:, :, None], strict=True):
        y_t, state = layer(x_t, (state[0] * goes_on, state[1] * goes_on))
        ys.append(y_t)
    return torch.cat(ys)


def ppo(package: str, unroll: Callable[..., Tensor], workload: Workload) -> Runner:
    """One minibatch of recurrent PPO from the features on: LSTM, heads, clipped loss, and Adam."""
    torch = pytorch.torch_for(workload.device)
    layer, (x, dy) = pytorch.layer_of(package, workload.w), x_and_dy(workload)
    done = pytorch.tensor(workload.options["reset"])
    heads = torch.nn.Linear(layer.hidden_size, _ACTIONS + 1, device=x.device, dtype=x.dtype)
    parameters = [*layer.parameters(), *heads.parameters()]
    optimizer = torch.optim.Adam(parameters, lr=2.5e-4, eps=1e-4, fused=True)
    actions = torch.randint(_ACTIONS, (*done.shape, 1), device=x.device)
    advantages, returns = torch.randn(2, *done.shape, 1, device=x.device, dtype=x.dtype)

    def gradients() -> Returned:
        y = unroll(layer, x, done)
        return y, y[-1], torch.autograd.grad(y, [x, *layer.parameters()], dy)

    def update() -> None:
        y = unroll(layer, x, done)
        logits, values = heads(y).split(_ACTIONS, dim=-1)
        log_p = logits.log_softmax(-1)
        ratio = log_p.gather(-1, actions).exp() * _ACTIONS  # the old policy was uniform
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantages)
        entropy = -(log_p.exp() * log_p).sum(-1)
        optimizer.zero_grad()
        x.grad = None
        (0.25 * (values - returns).square().mean() - gain.mean() - 0.01 * entropy.mean()).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()

    with runner(workload, gradients).around():
        before = gradients()  # an update changes the weights
    return runner(workload, update, lambda _: pytorch.results_of(before))


_functional = partial(own.functional, "auto")
COMPARISONS = {
    "jax-gradient": Comparison(
        {"cuprnn.jax": jitted.applied, "functional": _functional}, [*CELL_SHAPES.values()]
    ),
    "jax-step": Comparison(
        {"cuprnn.jax.step": jitted.stepped, "jax.numpy": jitted.plain_gru},
        [Shape("256x64x128", "gru", input=128, hidden=128, batch=64, steps=256)],
        "infer",
    ),
    "decoder": Comparison(
        {package: partial(cell_loop, package) for package in ("cuprnn.torch", "torch.nn")},
        [
            Shape(f"{cell} 25x64x256", cell, input=512, hidden=256, batch=64, steps=25)
            for cell in ("lstm", "gru")
        ],
    ),
    "vmap": Comparison(
        {"vmap": vmapped, "ensemble": _functional}, [ENSEMBLE_SHAPE], variant={"ensemble": MEMBERS}
    ),
    "ppo": Comparison(
        {
            "reset=": partial(ppo, "cuprnn.torch", with_reset),
            "torch.nn loop": partial(ppo, "torch.nn", step_by_step),
        },
        [Shape("128x8x128", input=512, hidden=128, batch=8, steps=128)],
        "update",
        {"reset": True},
    ),
}


def _run(settings: Settings) -> Measured:
    for precision, name in itertools.product(settings.precisions, settings.chosen(COMPARISONS)):
        contenders, shapes, mode, variant = COMPARISONS[name]
        for shape in map(settings.fitted, shapes):
            case = Case("comparisons", shape, precision, mode, option=name)
            yield case, settings.measure(entries_of(case, settings.device, contenders, **variant))


_FIGURES: Figures = {
    "cost ×": lambda row: row.speed_up(*reversed(row.outcomes)) if row.outcomes else None,
    "more, µs": excess,
}
_VIEW = View("comparisons", "Comparison: {option}", _FIGURES)
SUITE = Suite(_run, [_VIEW], precisions=["tf32"], seconds=0.2, rows=list(COMPARISONS))
