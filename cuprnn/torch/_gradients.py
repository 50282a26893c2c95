"""The gradients of a `Call`, in a way that can be differentiated again or mapped."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cuprnn._steps import given_of, state_sizes
from cuprnn.torch import _library, _private, _unrolled, _vmap
from cuprnn.torch._library import CALL_SIZE, Call
from cuprnn.torch._settings import from_text

_NOTHING: Any = Call._make([None] * CALL_SIZE)


def gradients(call: Call, tape: Tensor | None, cotangents: Sequence[Any], needs: Any) -> list[Tensor]:
    """`_library.backward`, for cotangents that may be `None`."""
    kinds = [
        *((call.x, shape) for shape in call.shown_shapes),
        *((state, state.shape) for state in call.states),
    ]
    passed = [
        like.new_zeros(shape) if cotangent is None else cotangent
        for cotangent, (like, shape) in zip(cotangents, kinds, strict=True)
    ]
    if any(map(_private.is_old_batched, passed)) or _private.in_forward_mode():
        return _unrolled_gradients(call)(call.weights, call.x, *call.held, *passed)
    if _private.in_transform() or torch.is_grad_enabled():
        return list(Backward.apply(tuple(needs), tape, *call.flat, *passed))
    return _library.backward(call, tape, passed, needs)


class Backward(torch.autograd.Function):
    """`_library.backward`. Only its own gradient takes the slow way."""

    @staticmethod
    def forward(needs: Any, tape: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
        call, cotangents = _call_and_cotangents(arguments)
        return tuple(_library.backward(call, tape, cotangents, needs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        call, cotangents = _call_and_cotangents(inputs[2:])
        _save(ctx, call, *cotangents)
        ctx.needs = _library.each_need(call, inputs[0])

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        call, cotangents = _saved(ctx)
        primals = call.weights, call.x, *call.held, *cotangents
        kinds = zip(given, ctx.needs, primals, strict=False)
        seeds = [each if need else each.new_zeros(like.shape) for each, need, like in kinds]
        dw, dx, *rest = _pulled_back(_unrolled_gradients(call), primals, seeds)
        return None, None, *_NOTHING._replace(weights=dw, x=dx, held=rest).flat

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], needs: Any, tape: Any, *arguments: Any) -> tuple[Any, Any]:
        passed = _call_and_cotangents(arguments)
        end = 2 + len(passed[0].flat)
        mapped = passed, (Call.from_flat(axes[2:end]), axes[end:])
        results, places = _vmap.backward(gradients, info.batch_size, *mapped, tape, needs)
        return tuple(results), tuple(places)


def _save(ctx: Any, call: Call, *others: Tensor) -> None:
    ctx.numbers, ctx.others = call[:2], len(others)
    ctx.save_for_backward(*call.flat[2:], *others)


def save_forward(ctx: Any, call: Call, tape: Tensor) -> None:
    ctx.set_materialize_grads(False)  # or the tape would get a gradient of zeros
    _save(ctx, call, tape)


def _saved(ctx: Any) -> tuple[Call, Sequence[Tensor]]:
    tensors = ctx.saved_tensors
    return Call.from_flat((*ctx.numbers, *tensors[: -ctx.others])), tensors[-ctx.others :]


def call_gradients(ctx: Any, cotangents: Sequence[Any], needed: Any) -> Call:
    """Each gradient in its argument's place. `needed` is a `Call` of flags."""
    call, (tape,) = _saved(ctx)
    count = len(call.states)
    needs = needed.weights, needed.x, any(needed.held[:count]), *needed.held[count:]
    dw, dx, *others = gradients(call, tape, cotangents[:-1], needs)
    return _NOTHING._replace(
        weights=dw if needed.weights else None,
        x=dx if needed.x else None,
        held=[each if need else None for each, need in zip(others, needed.held, strict=True)],
    )


def _unrolled_gradients(call: Call) -> Callable[..., list[Tensor]]:
    """`(weights, x, *held, *cotangents) -> (dw, dx, *dheld)` in plain operations."""

    def results(weights: Tensor, x: Tensor, *held: Tensor) -> list[Tensor]:
        return _unrolled.forward(call._replace(weights=weights, x=x, held=held))

    def found(*tensors: Tensor) -> list[Tensor]:
        count = 2 + len(call.held)
        return _pulled_back(results, tensors[:count], tensors[count:])

    return found


def _pulled_back(
    function: Callable[..., list[Tensor]], primals: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> list[Tensor]:
    """A vector-Jacobian product. That of `torch.func` is the slower, and refuses hooks on saved tensors."""
    if _private.in_transform() or _private.in_forward_mode() or any(map(_private.is_wrapped, primals)):
        return list(torch.func.vjp(function, *primals)[1](list(cotangents)))
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # An alias keeps out the ways from one primal to another, as from a cotangent to x.
        own = [
            each.view_as(each) if each.requires_grad else each.detach().requires_grad_() for each in primals
        ]
        pairs = [pair for pair in zip(function(*own), cotangents, strict=True) if pair[0].requires_grad]
        results, seeds = [result for result, _ in pairs], [seed for _, seed in pairs]
        return list(torch.autograd.grad(results, own, seeds, create_graph=again, materialize_grads=True))


def _call_and_cotangents(flat: Sequence[Any]) -> tuple[Call, Sequence[Any]]:
    spec = from_text(flat[0]).spec
    end = CALL_SIZE - 1 + len(state_sizes(spec)) + len(given_of(spec))
    return Call.from_flat(flat[:end]), flat[end:]
