"""A call that PyTorch compiles, exports, traces or transforms, and its derivatives of every order.

`torch.func` cannot differentiate a registered operator, so under a transform an autograd function wraps it.
Forward mode takes `_unrolled`, since the operator would give it zeros without a word.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cuprnn._arguments import check_seed
from cuprnn.torch import _eager, _library, _private, _unrolled, _vmap
from cuprnn.torch._errors import KindError
from cuprnn.torch._library import CALL_SIZE, Call
from cuprnn.torch._parameters import joined
from cuprnn.torch._settings import from_text, to_text

_STATES = CALL_SIZE - 1  # where they start among a function's arguments


@torch.compiler.allow_in_graph  # Dynamo leaves it to AOTAutograd, which traces it with the transforms on
def run(
    description: str,
    options: tuple[Any, ...],
    parameters: list[Tensor],
    x: Tensor,
    states: list[Tensor],
    lengths: Tensor | None,
    batch_sizes: Tensor | None,
    mask: Tensor | None,
    reset: Tensor | None,
    seed: Any,
    first_step: Any,
    forward_mode: bool,
) -> list[Tensor]:
    """y and the final states.

    Args:
        description: Of the spec.
        options: The fields of `Settings` from `masks` to `backend`.
        parameters: In the order of the flat vector.
        forward_mode: Whether it is on. Only Dynamo can tell, not AOTAutograd.
    """
    masks, *rates, backend = options
    modes = x.is_cuda and _private.tf32_allowed(), torch.are_deterministic_algorithms_enabled()
    text = to_text(description, bool(masks), *map(float, rates), backend, *modes)
    settings = from_text(text)
    # A number that is drawn on the host would be the same in every replay of a CUDA graph.
    place = x.device if torch.compiler.is_compiling() or is_capturing(x) else torch.device("cpu")
    seed = drawn_seed(place) if seed is None and settings.draws else seed_tensor(seed, x, place)
    if not torch.compiler.is_compiling() and _private.has_saved_tensor_hooks():  # as in `_eager.run`
        x, states = x.clone(), [state.clone() for state in states]
        mask, reset = (flags if flags is None else flags.clone() for flags in (mask, reset))
    weights = joined(parameters, (settings.spec.ensemble,) * (settings.spec.ensemble > 0), x)
    call = Call(text, first_step, weights, x, lengths, batch_sizes, mask, reset, seed, states)
    return _unrolled.forward(call) if forward_mode else forward(call, False)[:-1]


def forward(call: Call, taped: bool) -> list[Tensor]:
    """`_library.forward`, with a tape also where autograd will want one."""
    if _private.in_transform():
        # A plain tensor's gradient is asked for below the transforms, where `_unmapped` has a quicker way.
        return list(Forward.apply(taped or _needs_tape(call, _private.is_wrapped), *_flat(call)))
    return _dispatched(call, taped)


def _unmapped(call: Call, taped: bool) -> list[Tensor]:
    """`forward` below `vmap`, where the tensors may be plain again."""
    if taped or torch.compiler.is_compiling() or not _eager.can_run(call.x, *_flat(call)[2:]):
        return forward(call, taped)
    return [*_eager.run_call(call), call.x.new_empty(0, dtype=torch.uint8)]


def _dispatched(call: Call, taped: bool) -> list[Tensor]:
    return _library.forward(call, taped or _needs_tape(call))


def _needs_tape(call: Call, counts: Callable[[Tensor], bool] = torch.is_tensor) -> bool:
    # A program that is stored serves inference best without one, and its backward can do without.
    if not torch.is_grad_enabled() or _private.is_tracing() or _is_exporting():
        return False
    return any(each.requires_grad and counts(each) for each in (call.weights, call.x, *call.states))


def gradients(call: Call, tape: Tensor | None, cotangents: Sequence[Any], needs: Any) -> list[Tensor]:
    """`_library.backward`, for cotangents that may be `None`."""
    kinds = [(call.x, call.y_shape), *((state, state.shape) for state in call.states)]
    given = [
        like.new_zeros(shape) if cotangent is None else cotangent
        for cotangent, (like, shape) in zip(cotangents, kinds, strict=True)
    ]
    if any(map(_private.is_old_batched, given)) or _private.in_forward_mode():
        return _unrolled_gradients(call)(call.weights, call.x, *call.states, *given)
    if _private.in_transform() or torch.is_grad_enabled():
        return list(Backward.apply(tuple(needs), tape, *_flat(call), *given))
    return _library.backward(call, tape, given, needs)


class Forward(torch.autograd.Function):
    """`_library.forward` for `torch.func`."""

    @staticmethod
    def forward(taped: bool, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(_library.forward(_call(arguments), taped))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save_forward(ctx, _call(inputs[1:]), output[-1])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, *_flat(_call_gradients(ctx, cotangents, _call(ctx.needs_input_grad[1:])))

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], taped: bool, *arguments: Any) -> tuple[Any, Any]:
        results, places = _vmap.forward(_unmapped, info.batch_size, _call(arguments), _call(axes[1:]), taped)
        return tuple(results), tuple(places)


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
        ctx.needs = [*inputs[0][:2], *[inputs[0][2]] * len(call.states)]

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        call, cotangents = _saved(ctx)
        primals = call.weights, call.x, *call.states, *cotangents
        kinds = zip(given, ctx.needs, primals, strict=False)
        seeds = [each if need else each.new_zeros(like.shape) for each, need, like in kinds]
        dw, dx, *rest = _pulled_back(_unrolled_gradients(call), primals, seeds)
        return None, None, *_flat(_NOTHING._replace(weights=dw, x=dx, states=rest))

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], needs: Any, tape: Any, *arguments: Any) -> tuple[Any, Any]:
        mapped = _call_and_cotangents(arguments), _call_and_cotangents(axes[2:])
        results, places = _vmap.backward(gradients, info.batch_size, *mapped, tape, needs)
        return tuple(results), tuple(places)


def filled(
    states: Sequence[Tensor | None],
    learned: Sequence[int | None],
    parameters: Sequence[Tensor],
    shapes: Sequence[Any],
    dtypes: Sequence[torch.dtype],
    x: Tensor,
) -> list[Tensor]:
    """The states, with the learned one or zeros for any that is `None`."""
    found = []
    for state, place, shape, dtype in zip(states, learned, shapes, dtypes, strict=True):
        if state is None:
            start = x.new_zeros((), dtype=dtype) if place is None else parameters[place]
            state = start.expand(shape).to(dtype)
        found.append(state)
    return found


def drawn_seed(device: torch.device | str) -> Tensor:
    return torch.randint(1 << 62, (), device=device)


def seed_tensor(seed: Any, x: Tensor, place: torch.device | str = "cpu") -> Any:
    """A seed as `Call` holds it. A number goes to `place`."""
    if seed is None:
        return None
    if isinstance(seed, Tensor):
        if seed.dtype != torch.int64 or seed.dim():
            found = f"a tensor of {seed.dtype} and shape {tuple(seed.shape)}"
            raise KindError(f"seed must be an integer, or a scalar tensor of torch.int64; got {found}")
        return seed if seed.is_cpu else seed.to(x.device)
    if not isinstance(seed, torch.SymInt):
        seed = (check_seed(seed) + (1 << 63)) % (1 << 64) - (1 << 63)
    return torch.full((), seed, dtype=torch.int64, device=place)


def is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


_is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)
_NOTHING: Any = Call._make([None] * CALL_SIZE)


def _flat(call: Call) -> tuple[Any, ...]:
    """An autograd function sees no tensor inside a list."""
    return *call[:_STATES], *call.states


def _call(flat: Sequence[Any]) -> Call:
    return Call._make((*flat[:_STATES], list(flat[_STATES:])))


def _call_and_cotangents(flat: Sequence[Any]) -> tuple[Call, Sequence[Any]]:
    end = (len(flat) + _STATES) // 2
    return _call(flat[:end]), flat[end:]


def _save(ctx: Any, call: Call, *others: Tensor) -> None:
    ctx.numbers, ctx.others = call[:2], len(others)
    ctx.save_for_backward(*_flat(call)[2:], *others)


def _save_forward(ctx: Any, call: Call, tape: Tensor) -> None:
    ctx.set_materialize_grads(False)  # or the tape would get a gradient of zeros
    _save(ctx, call, tape)


def _saved(ctx: Any) -> tuple[Call, Sequence[Tensor]]:
    tensors = ctx.saved_tensors
    return _call((*ctx.numbers, *tensors[: -ctx.others])), tensors[-ctx.others :]


def _call_gradients(ctx: Any, cotangents: Sequence[Any], needed: Any) -> Call:
    """Each gradient in its argument's place. `needed` is a `Call` of flags."""
    call, (tape,) = _saved(ctx)
    needs = needed.weights, needed.x, any(needed.states)
    dw, dx, *dstates = gradients(call, tape, cotangents[:-1], needs)
    return _NOTHING._replace(
        weights=dw if needed.weights else None,
        x=dx if needed.x else None,
        states=[each if need else None for each, need in zip(dstates, needed.states, strict=True)],
    )


def _unrolled_gradients(call: Call) -> Callable[..., list[Tensor]]:
    """`(weights, x, *states, *cotangents) -> (dw, dx, *dstates)` in plain operations."""

    def results(weights: Tensor, x: Tensor, *states: Tensor) -> list[Tensor]:
        return _unrolled.forward(call._replace(weights=weights, x=x, states=states))

    def found(*tensors: Tensor) -> list[Tensor]:
        count = 2 + len(call.states)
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


def _setup_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _save_forward(ctx, Call(*inputs[:CALL_SIZE]), output[-1])


def _operator_gradients(ctx: Any, cotangents: list[Any]) -> tuple[Any, ...]:
    return *_call_gradients(ctx, cotangents, Call(*ctx.needs_input_grad[:CALL_SIZE])), None


def _operator_vmap(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    call, places = Call(*arguments[:CALL_SIZE]), Call(*axes[:CALL_SIZE])
    return _vmap.forward(_dispatched, info.batch_size, call, places, False)


for _overload in _library.OVERLOADS:
    _name = f"cuprnn::forward{_overload}"
    torch.library.register_autograd(_name, _operator_gradients, setup_context=_setup_operator)
    torch.library.register_vmap(_name, _operator_vmap)
