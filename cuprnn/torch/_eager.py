"""A call on plain tensors, as one node of autograd's graph."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cuprnn._arguments import check_seed
from cuprnn._core.call import check_first_step
from cuprnn._core.operator import Inputs, Saved
from cuprnn.backends.legacy import shared_by_members
from cuprnn.spec import Spec
from cuprnn.torch import _general, _private
from cuprnn.torch._bundle import bundle_of
from cuprnn.torch._library import Call, as_seed
from cuprnn.torch._memory import dense
from cuprnn.torch._parameters import WholeLayout
from cuprnn.torch._passes import Passes, batch_of, passes_for
from cuprnn.torch._settings import from_text, to_text
from cuprnn.torch._storage import FlatBuffer

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})


def can_run(x: Tensor, *others: Any) -> bool:
    """Whether these are plain tensors or `None`, and nothing has to see the operations on them."""
    return (
        not (x.is_meta or _private.is_intercepted())
        and type(x) in _PLAIN
        and _PLAIN.issuperset(map(type, others))
    )


def run_call(call: Call) -> Sequence[Tensor]:
    """`run` for what `vmap` has made of a call."""
    settings, x, states = from_text(call.settings), call.x, list(call.states)
    options = call.lengths, call.batch_sizes, call.mask, call.reset, call.seed, call.first_step
    return run(_whole(settings.spec), settings[1:-2], call.state_kinds, [call.weights], x, states, *options)


@functools.lru_cache(maxsize=64)
def _whole(spec: Spec) -> FlatBuffer:
    return FlatBuffer(WholeLayout(spec))


def run(
    buffer: FlatBuffer,
    options: tuple[Any, ...],
    state_kinds: tuple[bool, bool],
    parameters: list[Tensor],
    x: Tensor,
    states: list[Any],
    lengths: Any,
    batch_sizes: Tensor | None,
    mask: Tensor | None,
    reset: Tensor | None,
    seed: Any,
    first_step: int,
) -> Sequence[Tensor]:
    """y and the final states. The arguments are as for `_general.run`, and `Call.state_kinds`."""
    tracked = torch.is_grad_enabled() and _any_needs_gradient(parameters, x, states)
    # Hooks switch off the check for writes to a saved tensor, so backward gets its own.
    is_hooked = tracked and _private.has_saved_tensor_hooks()
    take = _copy if is_hooked else dense
    x, states = take(x), [state if state is None else take(state) for state in states]
    if mask is not None or reset is not None:  # a gradient of a gradient reads them again
        take = _copy if tracked else dense
        mask, reset = (flags if flags is None else take(flags) for flags in (mask, reset))
    modes = x.is_cuda and _private.tf32_allowed(), torch.are_deterministic_algorithms_enabled()
    spec, packed = buffer.layout.spec, batch_sizes is not None
    passes = passes_for(x.device, x.dtype, *state_kinds, tracked, spec, *options, *modes)
    flat = buffer.find(parameters)
    inputs = Inputs(
        buffer.weights(flat, parameters, x),
        x,
        states,
        batch_of(x, lengths, batch_sizes),
        packed,
        mask,
        reset,
        _seed(seed, x) if passes.draws or seed is not None else 0,
        0 if first_step == 0 else check_first_step(first_step),
        shared_by_members(x, packed, mask, reset) if spec.ensemble else (True, True, True),
    )
    results, saved = passes.forward(inputs)
    if not tracked:
        return results
    # The node is made after the launch, so that the GPU works meanwhile.
    bundle = None
    if inputs.batch.steps == 1 and len(parameters) > 1 and states[0] is not None and states[0].grad_fn:
        bundle = bundle_of(buffer, parameters, passes.memory.stream())
    # Backward must read this memory even if a parameter is given other `data`. The vector or a view keeps it.
    kept = parameters
    if flat is None or is_hooked:
        flat, kept = None, [each.view_as(each) if each.is_leaf else each for each in parameters]
    done = results, saved, passes, buffer, inputs, flat, kept, bundle
    return _attach(done, x, *states, *(parameters if bundle is None else (bundle.handle,)))


class Recurrence(torch.autograd.Function):
    """Ties the results of a forward that has run to x, the states and the parameters.

    A cast or joined copy of the weights is not kept: backward makes its own. So a loop over steps holds none.
    """

    @staticmethod
    def forward(ctx: Any, done: tuple[Any, ...], *sources: Tensor | None) -> tuple[Tensor, ...]:
        results, saved, passes, buffer, inputs, flat, parameters, ctx.bundle = done
        ctx.work = passes, buffer, flat, inputs[3:], saved.backend, saved.note
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(inputs.x, *inputs.states, *parameters, *saved.buffers)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        passes, buffer, flat, rest, backend, note = ctx.work
        tensors, needed, count = ctx.saved_tensors, ctx.needs_input_grad[1:], len(cotangents)
        layout, retain, end = buffer.layout, _private.keeps_graph(), count + len(buffer.layout.names)
        x, states, parameters = tensors[0], tensors[1:count], tensors[count:end]
        needs = any(needed[count:]), needed[0], any(needed[1:count])
        buffer.bundle = None  # the next loop makes its own
        if torch.is_grad_enabled() or _private.is_intercepted() or not _are_plain(cotangents):
            inputs = Inputs(None, x, states, *rest)
            if flat is not None and not layout.lie_at(parameters, flat.data_ptr()):
                pairs = zip(layout.views(flat), parameters, strict=True)
                parameters = [old + (each - each.detach()) for old, each in pairs]
            found = _general_backward(passes, buffer, parameters, inputs, cotangents, needs)
            if ctx.bundle is not None:
                found[count:] = [layout.join(found[count:], x) if needs[0] else None]
            return None, *(each if need else None for each, need in zip(found, needed, strict=True))

        x, states = dense(x), [state if state is None else dense(state) for state in states]
        flat = buffer.find(parameters) if flat is None else flat
        inputs = Inputs(buffer.weights(flat, parameters, x), x, states, *rest)
        saved, dw_dtype = Saved(backend, tensors[end:], note), (parameters or [x])[0].dtype
        dw, dx, dstates = passes.backward(inputs, saved, cotangents, needs, dw_dtype, retain)
        dstates = [dstates[index] if need else None for index, need in enumerate(needed[1:count])]
        if ctx.bundle is not None:
            return None, dx, *dstates, dw
        return None, dx, *dstates, *([None] * len(parameters) if dw is None else layout.views(dw))


_attach = _private.bare_apply(Recurrence)


def _general_backward(
    passes: Passes,
    buffer: FlatBuffer,
    parameters: Sequence[Tensor],
    inputs: Inputs,
    cotangents: Sequence[Tensor | None],
    needs: tuple[bool, bool, bool],
) -> list[Any]:
    """The gradients of x, the states and the parameters, in a way that can be differentiated or mapped."""
    layout, x, batch = buffer.layout, inputs.x, inputs.batch
    shapes = passes.operator.shapes(0, batch.size).states
    call = Call(
        to_text(layout.description, *passes.settings[1:]),
        inputs.first_step,
        layout.join(parameters, x),
        x,
        None if inputs.packed or batch.dense else torch.tensor(batch.lengths[batch.ranks], device="cpu"),
        torch.tensor(batch.batch_sizes, device="cpu") if inputs.packed else None,
        inputs.mask,
        inputs.reset,
        _general.seed_tensor(inputs.seed, x),
        _general.filled(inputs.states, layout.learned, parameters, shapes, passes.state_dtypes, x),
    )
    dw, dx, *dstates = _general.gradients(call, None, cotangents, (*needs[:2], True))
    dparameters: list[Any] = layout.split(dw) if needs[0] else [None] * len(parameters)
    for state, dstate, place in zip(inputs.states, dstates, layout.learned, strict=True):
        if state is None and place is not None and needs[0]:
            dparameters[place] = dparameters[place] + dstate.sum(-2, keepdim=True, dtype=dw.dtype)
    return [dx, *dstates, *dparameters]


def _any_needs_gradient(parameters: list[Tensor], x: Tensor, states: list[Any]) -> bool:
    if parameters and parameters[0].requires_grad:
        return True
    return any(each is not None and each.requires_grad for each in (x, *states, *parameters))


def _are_plain(tensors: Sequence[Tensor | None]) -> bool:
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or _private.is_old_batched(tensor)):
            return False
    return True


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _seed(given: Any, x: Tensor) -> Any:
    if isinstance(given, Tensor):
        return as_seed(_general.seed_tensor(given, x).clone())
    if given is not None:
        return check_seed(given)
    # A number would be the same in every replay of a CUDA graph.
    return _general.drawn_seed(x.device) if _general.is_capturing(x) else int(_general.drawn_seed("cpu"))
