"""What the PyTorch and JAX front ends add: each against what their users would write instead."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from cuprnn.diagnostics.bench import cells, jitted, own, pytorch
from cuprnn.diagnostics.bench.measure import Contender, Effort, Runner
from cuprnn.diagnostics.bench.prefix import PrefixWorkload
from cuprnn.diagnostics.bench.pytorch import layer_of, runner, session, tensor
from cuprnn.diagnostics.bench.report import Case
from cuprnn.diagnostics.bench.shapes import CELL_SHAPES, Shape
from cuprnn.diagnostics.bench.suites import Measured, Settings, outcome_of, prepared
from cuprnn.diagnostics.bench.workload import Workload

_ACTIONS, _CLIP = 6, 0.1


class Comparison(NamedTuple):
    """Our contender first. In the mode `"update"`, they are first checked in `"train"`."""

    contenders: dict[str, Contender]
    shapes: list[Shape]
    mode: str = "train"
    variant: dict[str, Any] = {}  # noqa: RUF012


@contextlib.contextmanager
def cell_loop(package: str, workload: Workload, mode: str) -> Iterator[Runner]:
    """A decoder's loop over a cell module."""
    with session(workload, train=True) as torch:
        shape, x, dy = workload.shape, *_tensors(workload)
        kind = getattr(importlib.import_module(package), f"{shape.cell.upper()}Cell")
        cell = kind(shape.input, shape.hidden, device=x.device, dtype=x.dtype)
        cell.load_state_dict({name.removesuffix("_l0"): tensor(view) for name, view in workload.w.items()})

        def run() -> tuple[Any, ...]:
            hs, state = [], None
            for x_t in x.unbind():
                state = cell(x_t, state)
                hs.append(state[0] if shape.cell == "lstm" else state)
            y = torch.stack(hs)
            return y, hs[-1], torch.autograd.grad(y, [x, *cell.parameters()], dy)

        yield runner(workload, run)


@contextlib.contextmanager
def vmapped(workload: Workload, mode: str) -> Iterator[Runner]:
    """`torch.func.vmap` over stacked modules."""
    with session(workload, train=True) as torch:
        layer, (x, dy) = layer_of("cuprnn.torch", workload.w.member(0)), _tensors(workload)
        stacked = {name: tensor(view.copy()).requires_grad_() for name, view in workload.w.items()}

        def run() -> tuple[Any, ...]:
            y = torch.func.vmap(lambda one: torch.func.functional_call(layer, one, (x,))[0])(stacked)
            return y, torch.autograd.grad(y, [x, *stacked.values()], dy)

        def results(returned: tuple[Any, ...]) -> Any:
            y, (dx, *parts) = returned
            return pytorch.results_of(
                y, y[:, -1], [dx, torch.cat([part.flatten(1) for part in parts], dim=1)]
            )

        yield runner(workload, run)._replace(results=results)


def with_reset(layer: Any, x: Any, done: Any) -> Any:
    return layer(x, reset=done)[0]


def step_by_step(layer: Any, x: Any, done: Any) -> Any:
    """Without `reset=`, a policy clears the state of finished episodes between calls of one step."""
    import torch

    ys, state = [], (x.new_zeros(1, x.shape[1], layer.hidden_size),) * 2
    for x_t, goes_on in zip(x.split(1), (~done).to(x.dtype)[:, :, None], strict=True):
        y_t, state = layer(x_t, (state[0] * goes_on, state[1] * goes_on))
        ys.append(y_t)
    return torch.cat(ys)


@contextlib.contextmanager
def ppo(package: str, unroll: Callable[..., Any], workload: Workload, mode: str) -> Iterator[Runner]:
    """One minibatch of recurrent PPO from the features on: LSTM, heads, clipped loss, and Adam."""
    with session(workload, train=True) as torch:
        layer, (x, dy), done = (
            layer_of(package, workload.w),
            _tensors(workload),
            tensor(workload.options["reset"]),
        )
        heads = torch.nn.Linear(layer.hidden_size, _ACTIONS + 1, device=x.device, dtype=x.dtype)
        parameters = [*layer.parameters(), *heads.parameters()]
        optimizer = torch.optim.Adam(parameters, lr=2.5e-4, eps=1e-4, fused=True)
        actions = torch.randint(_ACTIONS, (*done.shape, 1), device=x.device)
        advantages, returns = torch.randn(2, *done.shape, 1, device=x.device, dtype=x.dtype)

        def gradients() -> tuple[Any, ...]:
            y = unroll(layer, x, done)
            return y, y[-1], torch.autograd.grad(y, [x, *layer.parameters()], dy)

        def update() -> tuple[Any, ...]:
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
            return y, y[-1]

        yield runner(workload, update if mode == "update" else gradients)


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
        {"vmap": vmapped, "ensemble": _functional},
        [cells.ENSEMBLE_SHAPE],
        variant={"ensemble": cells.MEMBERS},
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


def suite(settings: Settings) -> Measured:
    for precision in settings.precisions:
        for name in settings.chosen(COMPARISONS):
            contenders, shapes, mode, variant = COMPARISONS[name]
            for shape in map(settings.fitted, shapes):
                make = partial(PrefixWorkload, shape, precision, settings.device, mode != "infer", **variant)
                workload, outcomes = prepared(make), {}
                for label, contender in contenders.items():
                    if mode == "update":
                        outcomes[label] = outcome_of(contender, workload, "train", Effort(0, to_beat=0))
                    if mode != "update" or outcomes[label].status == "ok":
                        outcomes[label] = outcome_of(contender, workload, mode, Effort(settings.seconds))
                yield Case("comparisons", shape, precision, mode, option=name), outcomes


def _tensors(workload: Workload) -> tuple[Any, Any]:
    """x, which asks for its gradient, and dy."""
    return tensor(workload.argument(workload.x)).requires_grad_(), tensor(workload.argument(workload.dy))
