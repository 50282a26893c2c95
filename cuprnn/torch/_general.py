"""A call that PyTorch compiles, exports, traces or transforms.

`torch.func` cannot differentiate a registered operator, so under a transform an autograd function wraps it.
Forward mode takes `_unrolled`, since the operator would give it zeros without a word.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cuprnn._core.outputs import outputs_of
from cuprnn.torch import _eager, _library, _private, _unrolled, _vmap
from cuprnn.torch._given import as_tensors, forms_of
from cuprnn.torch._gradients import call_gradients, save_forward
from cuprnn.torch._library import CALL_SIZE, Call
from cuprnn.torch._parameters import joined
from cuprnn.torch._seeds import drawn_seed, is_capturing, seed_tensor
from cuprnn.torch._settings import checked_options, described, from_text, to_text


@torch.compiler.allow_in_graph  # Dynamo leaves it to AOTAutograd, which traces it with the transforms on
def run(
    description: str,
    options: tuple[Any, ...],
    parameters: list[Tensor],
    x: Tensor,
    states: list[Tensor],
    lengths: Tensor | None,
    given: list[Any],
    batch_sizes: Tensor | None,
    mask: Tensor | None,
    reset: Tensor | None,
    seed: Any,
    first_step: Any,
    forward_mode: bool,
) -> list[Tensor]:
    """y, the further outputs and the final states, all flat.

    Args:
        description: Of the spec.
        options: What `checked_options` takes.
        parameters: In the order of the flat vector.
        given: Tensors and numbers, in the cell's order.
        forward_mode: Whether it is on. Only Dynamo can tell, not AOTAutograd.
    """
    text = _text_of(description, options, x)
    settings = from_text(text)
    held = [*states, *as_tensors(settings.spec, given, x)]
    # A number that is drawn on the host would be the same in every replay of a CUDA graph.
    place = x.device if torch.compiler.is_compiling() or is_capturing(x) else torch.device("cpu")
    seed = drawn_seed(place) if seed is None and settings.draws else seed_tensor(seed, x, place)
    if not torch.compiler.is_compiling() and _private.has_saved_tensor_hooks():  # as in `EagerCall.run`
        x, held = x.clone(), [each.clone() for each in held]
        mask, reset = (flags if flags is None else flags.clone() for flags in (mask, reset))
    weights = joined(parameters, (settings.spec.ensemble,) * (settings.spec.ensemble > 0), x)
    call = Call(text, first_step, weights, x, lengths, batch_sizes, mask, reset, seed, held)
    forms_of(settings.spec, call.given, call.size)  # before a transform folds their shapes
    return _unrolled.forward(call) if forward_mode else forward(call, False)[:-1]


@torch.compiler.allow_in_graph
def by_name(
    description: str, options: tuple[Any, ...], x: Tensor, h: Tensor, given: list[Any], shown: list[Tensor]
) -> list[Tensor]:
    """`Passes.by_name` for the results of `run` with these arguments. `h` is its first state."""
    settings = from_text(_text_of(description, options, x))
    task = settings.task(forms_of(settings.spec, as_tensors(settings.spec, given, x), h.shape[-2]))
    return [each.from_buffer(shown[each.index]) for each in outputs_of(task, settings.output or ())]


def _text_of(description: str, options: tuple[Any, ...], x: Tensor) -> str:
    return to_text(description, *checked_options(described(description), options), *modes(x))


def forward(call: Call, taped: bool) -> list[Tensor]:
    """`_library.forward`, with a tape also where autograd will want one."""
    if _private.in_transform():
        # A plain tensor's gradient is asked for below the transforms, where `_unmapped` has a quicker way.
        return list(Forward.apply(taped or _needs_tape(call, _private.is_wrapped), *call.flat))
    return _dispatched(call, taped)


def _unmapped(call: Call, taped: bool) -> list[Tensor]:
    """`forward` below `vmap`, where the tensors may be plain again."""
    if taped or torch.compiler.is_compiling() or not _eager.can_run(call.x, *call.flat[2:]):
        return forward(call, taped)
    return [*_eager.run_flat(call), call.x.new_empty(0, dtype=torch.uint8)]


def _dispatched(call: Call, taped: bool) -> list[Tensor]:
    return _library.forward(call, taped or _needs_tape(call))


def _needs_tape(call: Call, counts: Callable[[Tensor], bool] = torch.is_tensor) -> bool:
    # A program that is stored serves inference best without one, and its backward can do without.
    if not torch.is_grad_enabled() or _private.is_tracing() or _is_exporting():
        return False
    return any(each.requires_grad and counts(each) for each in (call.weights, call.x, *call.held))


class Forward(torch.autograd.Function):
    """`_library.forward` for `torch.func`."""

    @staticmethod
    def forward(taped: bool, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(_library.forward(Call.from_flat(arguments), taped))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        save_forward(ctx, Call.from_flat(inputs[1:]), output[-1])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, *call_gradients(ctx, cotangents, Call.from_flat(ctx.needs_input_grad[1:])).flat

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], taped: bool, *arguments: Any) -> tuple[Any, Any]:
        results, places = _vmap.forward(
            _unmapped, info.batch_size, Call.from_flat(arguments), Call.from_flat(axes[1:]), taped
        )
        return tuple(results), tuple(places)


def modes(x: Tensor) -> tuple[bool, bool]:
    """The last two fields of `Settings`."""
    return x.is_cuda and _private.tf32_allowed(), torch.are_deterministic_algorithms_enabled()


_is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)


def _setup_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    save_forward(ctx, Call(*inputs[:CALL_SIZE]), output[-1])


def _operator_gradients(ctx: Any, cotangents: list[Any]) -> tuple[Any, ...]:
    return *call_gradients(ctx, cotangents, Call(*ctx.needs_input_grad[:CALL_SIZE])), None


def _operator_vmap(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    call, places = Call(*arguments[:CALL_SIZE]), Call(*axes[:CALL_SIZE])
    return _vmap.forward(_dispatched, info.batch_size, call, places, False)


for _overload in _library.OVERLOADS:
    _name = f"cuprnn::forward{_overload}"
    torch.library.register_autograd(_name, _operator_gradients, setup_context=_setup_operator)
    torch.library.register_vmap(_name, _operator_vmap)
