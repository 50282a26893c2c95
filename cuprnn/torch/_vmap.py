"""`vmap` of a call as one larger call: over inputs as a wider batch, and over weights as an ensemble.

Random masks depend on a sequence's place in the batch and on the member, so a call that draws any is a loop.
So is an ensemble whose calls have given values of their own, or gradients for them: members share those.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cuprnn._steps import given_of
from cuprnn.torch._library import Call, each_need
from cuprnn.torch._passes import Needs
from cuprnn.torch._settings import changed, from_text

Mapped = tuple[list[Tensor], list[int | None]]
"""Results, and the axis of each that is mapped."""

_NO_NEEDS = False, False, False


def forward(run: Callable[..., list[Tensor]], count: int, call: Call, axes: Any, taped: bool) -> Mapped:
    """`run` is `_general.forward`. `axes` is a `Call` of the mapped axes."""
    if _needs_loop(call, axes, _NO_NEEDS):
        each = [run(_item(call, axes, index), False) for index in range(count)]
        results = [*map(torch.stack, zip(*(found[:-1] for found in each), strict=True))]
        tape = call.x.new_empty(0, dtype=torch.uint8)
    else:
        form = _form(count, call, axes, _NO_NEEDS)
        *results, tape = run(form.call, taped and axes.weights is not None)
        results = list(map(form.unfold, results))
    return [*results, tape], [*[0] * len(results), None]


def backward(
    run: Callable[..., list[Tensor]], count: int, passed: Any, mapped: Any, tape: Tensor | None, needs: Any
) -> Mapped:
    """`run` is `_gradients.gradients`. `passed` is a call and its cotangents, and `mapped` are their axes."""
    (call, cotangents), (axes, cotangent_axes) = passed, mapped
    pairs = list(zip(cotangents, cotangent_axes, strict=True))
    if _needs_loop(call, axes, needs):
        each = [
            run(_item(call, axes, index), None, [_select(*pair, index) for pair in pairs], needs)
            for index in range(count)
        ]
        return [*map(torch.stack, zip(*each, strict=True))], [0] * len(each[0])
    need_w, need_x, need_states, *need_given = needs
    form = _form(count, call, axes, needs)
    # The tape is that of this very call only if forward made the same ensemble.
    is_same = axes.weights is not None and not (need_x and axes.x is None)
    dw, dx, *others = run(form.call, tape if is_same else None, [form.fold(*pair) for pair in pairs], needs)
    results = [dw.reshape(count, -1) if need_w else dw, form.unfold_x(dx) if need_x else dx]
    dstates, dgiven = others[: len(call.states)], others[len(call.states) :]
    results += map(form.unfold, dstates) if need_states else dstates
    for index, (own, need) in enumerate(zip(dgiven, need_given, strict=True)):
        results.append(form.unfold_given(own, index) if need and isinstance(form, _Batch) else own)
    return results, [0 if need else None for need in each_need(call, needs)]


class _Batch:
    """The mapped axis joins B."""

    def __init__(self, count: int, call: Call, axes: Any, need_given: Sequence[bool]) -> None:
        self._count, first = count, len(call.states)
        size = _leading(call.held[0], axes.held[0], count).shape[-2]
        ranks = map(len, given_of(from_text(call.settings).spec).values())
        self._are_shared = [
            _rank(value, axis) == rank
            for value, axis, rank in zip(call.given, axes.held[first:], ranks, strict=True)
        ]

        def given(index: int, value: Tensor) -> Tensor:
            axis, is_shared = axes.held[first + index], self._are_shared[index]
            if is_shared and axis is None and not (need_given and need_given[index]):
                return value
            value = _leading(value, axis, count)
            return value.repeat_interleave(size, 0) if is_shared else value.flatten(0, 1)

        def flags(tensor: Tensor | None, axis: int | None) -> Tensor | None:
            return None if tensor is None else _leading(tensor, axis, count).movedim(0, 1).flatten(1, 2)

        self.call = call._replace(
            x=self.fold(call.x, axes.x),
            lengths=None if call.lengths is None else _leading(call.lengths, axes.lengths, count).flatten(),
            mask=flags(call.mask, axes.mask),
            reset=flags(call.reset, axes.reset),
            held=[*map(self.fold, call.states, axes.held), *itertools.starmap(given, enumerate(call.given))],
        )

    def fold(self, tensor: Tensor, axis: int | None) -> Tensor:
        return _leading(tensor, axis, self._count).movedim(0, 1).flatten(1, 2)

    def unfold(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(1, (self._count, tensor.shape[1] // self._count)).movedim(1, 0)

    unfold_x = unfold

    def unfold_given(self, gradient: Tensor, index: int) -> Tensor:
        gradient = gradient.unflatten(0, (self._count, len(gradient) // self._count))
        return gradient.sum(1) if self._are_shared[index] else gradient


class _Ensemble:
    """The mapped axis joins E, or becomes it. With `own_x`, each member gets an x and so a gradient."""

    def __init__(self, count: int, call: Call, axes: Any, own_x: bool) -> None:
        self._count, self._members = count, from_text(call.settings).spec.ensemble
        x_axes = 3 if call.batch_sizes is None else 2
        self._shares_x = _rank(call.x, axes.x) == x_axes
        self.call = call._replace(
            settings=changed(call.settings, count * (self._members or 1)),
            weights=_leading(call.weights, axes.weights, count).flatten(),
            x=self._spread(call.x, axes.x, x_axes, own_x),
            mask=self._spread(call.mask, axes.mask, 2),
            reset=self._spread(call.reset, axes.reset, 2),
            held=[*map(self.fold, call.states, axes.held), *call.given],
        )

    def fold(self, tensor: Tensor, axis: int | None) -> Tensor:
        tensor = _leading(tensor, axis, self._count)
        return tensor.flatten(0, 1) if self._members else tensor

    def unfold(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (self._count, self._members)) if self._members else tensor

    def unfold_x(self, dx: Tensor) -> Tensor:
        return self.unfold(dx).sum(1) if self._members and self._shares_x else self.unfold(dx)

    def _spread(self, tensor: Any, axis: int | None, shared_axes: int, always: bool = False) -> Any:
        """x or flags, which the members may share."""
        if tensor is None or (axis is None and tensor.dim() == shared_axes and not always):
            return tensor
        if self._members and _rank(tensor, axis) == shared_axes:
            return _leading(tensor, axis, self._count).repeat_interleave(self._members, 0)
        return self.fold(tensor, axis)


def _form(count: int, call: Call, axes: Any, needs: Needs) -> _Batch | _Ensemble:
    if _is_plain(call, axes) and not needs[0]:
        return _Batch(count, call, axes, needs[3:])
    if axes.lengths is not None:  # the members of an ensemble share theirs
        call, axes = _lengths_as_mask(count, call, axes)
    return _Ensemble(count, call, axes, needs[1])


def _is_plain(call: Call, axes: Any) -> bool:
    return axes.weights is None and call.batch_sizes is None and not from_text(call.settings).spec.ensemble


def _needs_loop(call: Call, axes: Any, needs: Needs) -> bool:
    settings = from_text(call.settings)
    has_own_given = any(needs[3:]) or any(axis is not None for axis in axes.held[len(call.states) :])
    if has_own_given and (needs[0] or not _is_plain(call, axes)):
        return True
    takes_mask = settings.backend != "cudnn" and not settings.spec.ensemble
    return settings.draws or axes.batch_sizes is not None or (axes.lengths is not None and not takes_mask)


def _lengths_as_mask(count: int, call: Call, axes: Any) -> tuple[Call, Any]:
    lengths, steps = _leading(call.lengths, axes.lengths, count), _select(call.x, axes.x, 0).shape[0]
    within = (torch.arange(steps, device="cpu")[:, None] < lengths[:, None]).to(call.x.device)
    mask = within if call.mask is None else within & _leading(call.mask, axes.mask, count)
    reset = None if call.reset is None else within & _leading(call.reset, axes.reset, count)
    return call._replace(lengths=None, mask=mask, reset=reset), axes._replace(lengths=None, mask=0, reset=0)


def _leading(tensor: Any, axis: int | None, count: int) -> Tensor:
    return tensor.expand(count, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


def _rank(tensor: Tensor, axis: int | None) -> int:
    return tensor.dim() - (axis is not None)


def _select(value: Any, axis: int | None, index: int) -> Any:
    return value if axis is None else value.select(axis, index)


def _item(call: Call, axes: Sequence[Any], index: int) -> Call:
    tensors = [_select(*pair, index) for pair in zip(call[:-1], axes[:-1], strict=True)]
    return Call._make((*tensors, [_select(*pair, index) for pair in zip(call.held, axes[-1], strict=True)]))
