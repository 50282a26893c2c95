"""A call as plain PyTorch operations, step by step: slow, but differentiable in every way.

It evaluates the cell's graph, and draws the masks that the back ends draw.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from cuprnn._compiler import graph, options, step
from cuprnn._compiler.evaluate import Evaluator
from cuprnn._compiler.graph import Node
from cuprnn._compiler.guards import guarded
from cuprnn._compiler.loop import loop_of
from cuprnn._compiler.options import Switches
from cuprnn._compiler.step import Step
from cuprnn._steps import step_of
from cuprnn.backends import noise, parameters
from cuprnn.torch._library import Call
from cuprnn.torch._settings import from_text

Values = dict[Node, Tensor]


def forward(call: Call) -> list[Tensor]:
    """y, the further outputs and the final states."""
    members, x, device = from_text(call.settings).spec.ensemble, call.x, call.x.device
    mask, reset, within = call.mask, call.reset, None
    if call.batch_sizes is not None:
        within = torch.arange(call.size, device=device) < call.batch_sizes.to(device)[:, None]
        x = x.index_select(-2, within.flatten().cumsum(0) - 1).unflatten(-2, within.shape)
    elif call.lengths is not None:
        within = torch.arange(call.steps, device=device)[:, None] < call.lengths.to(device)
    if within is not None:
        mask, reset = masked_beyond(within, mask, reset)
    padded = call._replace(x=x, lengths=None, batch_sizes=None, mask=mask, reset=reset)
    with torch.autocast(device.type, enabled=False):
        each = [_Stack(_member(padded, index, members), index).run() for index in range(members or 1)]
    results = [*map(torch.stack, zip(*each, strict=True))] if members else each[0]
    shown, states = results[: -len(call.states)], results[-len(call.states) :]
    if within is not None and call.batch_sizes is not None:
        rows = (~within).flatten().int().argsort(stable=True)[: call.x.shape[-2]]
        shown = [each.flatten(-3, -2).index_select(-2, rows) for each in shown]
    return [*shown, *states]


def masked_beyond(within: Tensor, mask: Tensor | None, reset: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The mask and resets that stand for lengths. `within` is true at the steps before each one's end."""
    return within if mask is None else within & mask, None if reset is None else within & reset


def merged(both: Tensor, how: str) -> Tensor:
    """Join directions that lie side by side along the last axis."""
    if how == "concat":
        return both
    first, second = both.chunk(2, -1)
    return first * second if how == "mul" else first + second if how == "sum" else first * 0.5 + second * 0.5


def _member(call: Call, index: int, members: int) -> Call:
    def own(tensor: Any, shared_axes: int) -> Any:
        return tensor if tensor is None or tensor.dim() == shared_axes else tensor[index]

    return call._replace(
        weights=call.weights.chunk(members or 1)[index] if call.weights.numel() else call.weights,
        x=own(call.x, 3),
        mask=own(call.mask, 2),
        reset=own(call.reset, 2),
        held=[*(own(state, 3) for state in call.states), *call.given],
    )


class _Stack:
    """One member's layers, on a padded batch."""

    def __init__(self, call: Call, member: int) -> None:
        self._call, self._settings = call, from_text(call.settings)
        self._wide = torch.promote_types(call.x.dtype, torch.float32)
        self._weights = self._rounded(call.weights)
        self._xp, self._task = _Namespace(call.x.device), self._settings.task(call.forms)
        if call.seed is not None:
            seed = call.seed.to(call.x.device)
            low, high = seed & noise.WORD, (seed >> 32) & noise.WORD
            self._key = noise.mix(noise.mix(low ^ noise.GOLDEN) ^ high) ^ noise.mix(member)  # `member_key`

    def run(self) -> list[Tensor]:
        call, spec, dropout = self._call, self._settings.spec, self._settings.dropout
        x, finals = call.x.to(self._wide), []
        for layer in range(spec.num_layers):
            if layer and dropout:
                words = self._words(layer - 1, 0, graph.Draw(step.DROPOUT), x.shape[-1])
                x = self._rounded(torch.where(words < noise.threshold(dropout), 0, x / (1 - dropout)))
            if call.mask is not None:  # a NaN in the padding would reach the gradients
                x = torch.where(call.mask[..., None], x, 1)
            both = [self._direction(layer, direction, x) for direction in range(spec.directions)]
            sides = zip(*(shown for shown, _ in both), strict=True)
            x, *outputs = (
                merged(self._rounded(torch.cat(each, -1)), spec.layer_merge(layer)) for each in sides
            )
            finals += [states for _, states in both]
        kinds = zip(zip(*finals, strict=True), call.states, strict=True)
        shown = [
            each.to(call.x.dtype) for each in (x[..., :0] if self._settings.output is None else x, *outputs)
        ]
        return [*shown, *(torch.stack(parts).to(like.dtype) for parts, like in kinds)]

    def _direction(self, layer: int, direction: int, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """What it shows, and its final states."""
        call, settings, spec = self._call, self._settings, self._settings.spec
        (steps, size, _), backwards = x.shape, spec.reverse or direction == 1
        switches = self._task.switches_of(layer)._replace(
            mask=call.mask is not None,
            reset=call.reset is not None,
            recurrent_dropout=bool(settings.recurrent_dropout),
            zoneout=bool(settings.zoneout),
            training=settings.masks,
        )
        cell = guarded(step_of(spec, layer), switches.mask)
        leaves = [step.parameter(*each) for each in cell.parameters]
        leaves += [step.learned(i, old.width) for i, old in enumerate(cell.old_states) if spec.learned_state]
        known = {leaf: parameters.view_of(spec, self._weights, leaf, layer, direction) for leaf in leaves}
        split = self._as_scan if self._task.needs_scan or switches.outputs else self._as_loop
        roots, fixed, by_step = split(cell, switches, known, x)
        fixed[options.DROPOUT_SCALE] = x.new_full((1, 1), 1 / (1 - settings.recurrent_dropout))
        fixed[options.ZONEOUT] = x.new_full((1, 1), settings.zoneout)

        evaluate = self._evaluator(roots, fixed)
        for leaf in evaluate.leaves:
            if leaf.op in graph.DRAWS:
                by_step[leaf] = self._drawn(leaf, layer, direction)
        if call.mask is not None:
            by_step[options.LIVE] = call.mask[..., None]
        if call.reset is not None:  # a cut before step t restarts the reverse direction at t − 1
            later = torch.cat([call.reset[1:], torch.zeros_like(call.reset[:1])])
            by_step[options.RESTART] = (later if backwards else call.reset)[..., None]
        rows = {leaf: values.to(self._wide).unbind() for leaf, values in by_step.items()}

        states = [state[layer * spec.directions + direction].to(self._wide) for state in call.states]
        shown, count, sizes = {}, len(states), self._task.sizes
        for time in reversed(range(steps)) if backwards else range(steps):
            own = {leaf: values[time] for leaf, values in rows.items()}
            found = evaluate(fixed | own | dict(zip(cell.old_states, states, strict=True)), size, sizes)
            states, shown[time] = found[:count], [each.flatten(1) for each in found[count:]]
        if not steps:
            widths = [
                states[0].shape[1],
                *map(math.prod, self._task.output_shapes if switches.outputs else ()),
            ]
            return [x.new_empty(0, size, width) for width in widths], states
        return [*map(torch.stack, zip(*map(shown.get, range(steps)), strict=True))], states

    def _as_loop(
        self, cell: Step, switches: Switches, known: Values, x: Tensor
    ) -> tuple[list[Node], Values, Values]:
        """One step's roots, what is the same at every step, and what each has its own of."""
        loop = loop_of(cell, switches)
        outer = loop.feeds | loop.vectors | loop.matrices
        rows = x.flatten(0, 1)
        fixed = dict(
            zip(
                outer,
                self._evaluator(outer.values())(known | {step.x(cell.inputs): rows}, len(rows)),
                strict=True,
            )
        )
        by_step = {feed: fixed.pop(feed).unflatten(0, x.shape[:2]) for feed in loop.feeds}
        return [*loop.new_states, loop.shown[0]], fixed, by_step

    def _as_scan(
        self, cell: Step, switches: Switches, known: Values, x: Tensor
    ) -> tuple[list[Node], Values, Values]:
        """The same for any step. Only what the parameters and the given values settle leaves the loop."""
        call, task, known = self._call, self._task, dict(known)
        for (name, shape), form, value in zip(cell.given, task.given, call.given, strict=True):
            value = value.to(self._wide).reshape(1 if form.shared else call.size, *(form.shape or (1,)))
            if call.mask is not None and not form.shared:  # a sequence that never runs may have NaN
                value = torch.where(call.mask.any(0).reshape(-1, *[1] * (value.dim() - 1)), value, 1)
            known[step.given(name, shape, form.shared)] = value
        roots = list(itertools.chain(*options.with_options(cell, switches)))
        varying = graph.dependents(
            roots, lambda node: node.op in ("input", *graph.DRAWS) and node not in known
        )
        read = [*roots, *(arg for node in graph.walk(roots) if node in varying for arg in node.args)]
        outer = [node for node in dict.fromkeys(read) if node not in varying]
        fixed = dict(zip(outer, self._evaluator(outer)(known, call.size, task.sizes), strict=True))
        return roots, fixed, {step.x(cell.inputs): x}

    def _evaluator(self, roots: Iterable[Node], fixed: Iterable[Node] = ()) -> Evaluator:
        return _Evaluator(roots, self._xp, self._wide, fixed, _SPECIAL)

    def _rounded(self, tensor: Tensor) -> Tensor:
        """To x's precision. The gradient is not rounded."""
        if self._call.x.dtype == self._wide:
            return tensor.to(self._wide)
        wide = tensor.to(self._wide)
        return wide + (wide.to(self._call.x.dtype).to(self._wide) - wide).detach().nan_to_num(0)

    def _drawn(self, leaf: Node, layer: int, direction: int) -> Tensor:
        """`noise.drawn`, as (T, B, width)."""
        words, settings = self._words(layer, direction, leaf.attribute, leaf.width), self._settings
        if leaf.op == "uniform":
            return ((words >> 9).float() + 0.5) * 2.0**-23
        is_dropout = leaf.attribute.purpose == step.RECURRENT_DROPOUT
        return words < noise.threshold(settings.recurrent_dropout if is_dropout else settings.zoneout)

    def _words(self, layer: int, direction: int, draw: graph.Draw, width: int) -> Tensor:
        """`noise.words` in int64, since PyTorch has no arithmetic on uint32."""
        call, count = self._call, functools.partial(torch.arange, device=self._call.x.device)
        times = (count(call.steps) + call.first_step) * (draw.purpose != step.RECURRENT_DROPOUT)
        stream = noise.stream_of(self._key, layer, direction, draw.purpose)
        rows = noise.mix((noise.mix(times ^ stream)[:, None] + count(call.size)) & noise.WORD)
        return noise.mix((rows[..., None] + (count(width) + draw.first_column) * noise.GOLDEN) & noise.WORD)


class _Evaluator(Evaluator):
    def _einsum(self, subscripts: str, *arrays: Tensor) -> Tensor:
        return torch.einsum(subscripts, *arrays)


class _Namespace:
    """What `Evaluator` needs of NumPy."""

    __name__ = "torch"

    def __init__(self, device: torch.device) -> None:
        self.full = functools.partial(torch.full, device=device)
        self.arange = functools.partial(torch.arange, device=device)
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, _IN_TORCH.get(name, name))

    def asarray(self, values: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(values, Tensor):
            return values.to(dtype)
        return torch.tensor(values, dtype=dtype, device=self._device)

    def var(self, values: Tensor, axis: int, keepdims: bool) -> Tensor:
        return values.var(axis, correction=0, keepdim=keepdims)


_IN_TORCH = {"power": "pow", "rint": "round", "equal": "eq", "max": "amax", "transpose": "permute"}
# At a tie the second argument gets the gradient, as on the back ends.
_SPECIAL: dict[str, Any] = {
    "maximum": lambda a, b: torch.where((b < a) | a.isnan(), a, b),
    "minimum": lambda a, b: torch.where((a < b) | a.isnan(), a, b),
    "cbrt": lambda a: a.sign() * a.abs() ** (1 / 3),
    "sigmoid": torch.sigmoid,
    "stop_gradient": Tensor.detach,
}
