"""A call on plain tensors, as one node of autograd's graph."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cuprnn._arguments import check_seed
from cuprnn._cache import cached
from cuprnn._core.call import check_first_step
from cuprnn.backends.batch import Batch
from cuprnn.backends.interface import Saved, Scalars
from cuprnn.torch import _private
from cuprnn.torch._bundle import Bundles
from cuprnn.torch._gradients import gradients
from cuprnn.torch._library import Call
from cuprnn.torch._memory import dense, is_dense
from cuprnn.torch._parameters import FlatLayout, WholeLayout
from cuprnn.torch._passes import Kinds, batch_of, passes_for
from cuprnn.torch._seeds import as_seed, drawn_seed, is_capturing, seed_tensor
from cuprnn.torch._settings import Settings, from_text, to_text

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})


def can_run(x: Tensor, *others: object) -> bool:
    """Whether these are plain tensors or `None`, and nothing has to see the operations on them."""
    return (
        not (x.is_meta or _private.is_intercepted())
        and type(x) in _PLAIN
        and _PLAIN.issuperset(map(type, others))
    )


class EagerCall:
    """For calls in the same modes, whose tensors have the forms of these but for T and x's strides.

    Args:
        x: Time first, or rows.
        states, flags: Those that are given.
    """

    def __init__(
        self,
        layout: FlatLayout,
        settings: Settings,
        kinds: Kinds,
        parameters: Sequence[Tensor],
        x: Tensor,
        states: Sequence[Tensor],
        flags: Sequence[Tensor],
    ) -> None:
        self.layout, self.bundles = layout, Bundles(layout)
        self.needs = _any_needs_gradient(parameters), x.requires_grad, _any_needs_gradient(states)
        self._is_tracked = torch.is_grad_enabled() and any(self.needs)
        self.is_hooked = self._is_tracked and _private.has_saved_tensor_hooks()
        self.passes = passes_for(settings, kinds, self._is_tracked)
        self._draws, self._scalars = settings.draws, self.passes.operator.scalars
        self._are_dense = is_dense(x) and all(map(is_dense, (*states, *flags)))
        self.reads_in_place = all(is_dense(p) and p.dtype == self.passes.weight_dtype for p in parameters)
        self._are_leaves = not self.is_hooked and all(type(p) is torch.nn.Parameter for p in parameters)

    def run(
        self,
        parameters: Sequence[Tensor],
        x: Tensor,
        states: Sequence[Tensor],
        flags: Sequence[Tensor],
        batch: Batch,
        seed: Any,
        first_step: int,
    ) -> Sequence[Tensor]:
        """y and the final states."""
        if self._are_dense:
            x = x.contiguous()
        else:
            x, states, flags = dense(x), [*map(dense, states)], [*map(dense, flags)]
        scalars = self._scalars
        if self._draws or seed is not None or first_step != 0:
            scalars = self._drawing(seed, first_step, x)
        weights = parameters if self.reads_in_place else self.weights(parameters)
        results, saved = self.passes.forward(batch, [*weights, x, *flags], states, scalars)
        if not self._is_tracked:
            return results

        # The node is made after the launch, so that the GPU works meanwhile.
        if self.is_hooked:  # hooks switch off the check for writes to a saved tensor
            x, states = x.clone(), [*map(Tensor.clone, states)]
        if flags:  # they may be written to
            flags = [*map(Tensor.clone, flags)]
        # Backward must read this memory even if a parameter is given other `data`, so it saves an alias.
        if self._are_leaves:
            leaves, aliases = parameters, [*map(Tensor.detach, parameters)]
        else:
            leaves, aliases = None, [each.view_as(each) if each.is_leaf else each for each in parameters]
        bundle, edges = None, parameters
        if batch.steps == 1 and len(parameters) > 1 and states and states[0].grad_fn:
            bundle = self.bundles.find(parameters, self.passes.memory.stream())
            edges = (bundle.handle,)
        work = self, batch, flags, scalars, saved.backend, saved.note, leaves, bundle
        return _attach((results, work, (x, *states, *aliases, *saved.buffers)), x, *states, *edges)

    def weights(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """As the passes take them. A copy is not kept: backward makes its own, so a loop holds none."""
        return [dense(each.detach().to(self.passes.weight_dtype)) for each in parameters]

    def _drawing(self, seed: Any, first_step: int, x: Tensor) -> Scalars:
        if isinstance(seed, Tensor):
            seed = as_seed(seed_tensor(seed, x).clone())
        elif seed is not None:
            seed = check_seed(seed)
        elif not self._draws:
            seed = 0
        elif is_capturing(x):  # a number would be the same in every replay
            seed = drawn_seed(x.device)
        else:
            seed = int(drawn_seed("cpu"))
        return Scalars(seed, 0 if first_step == 0 else check_first_step(first_step), self._scalars.rates)


def run_flat(call: Call) -> Sequence[Tensor]:
    """y and the final states, for what `vmap` has made of a call."""
    settings, flags = from_text(call.settings), [each for each in (call.mask, call.reset) if each is not None]
    tensors, batch = (
        ([call.weights], call.x, call.states, flags),
        batch_of(call.x, call.lengths, call.batch_sizes),
    )
    eager = EagerCall(_whole(settings.spec), settings, call.kinds, *tensors)
    return eager.run(*tensors, batch, call.seed, call.first_step)


_whole = cached(64)(WholeLayout)


class Recurrence(torch.autograd.Function):
    """Ties the results of a forward that has run to x, the given states and the parameters."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Any, ...], *sources: Tensor) -> tuple[Tensor, ...]:
        results, ctx.work, saved = done
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call, batch, flags, scalars, backend, note, leaves, bundle = ctx.work
        layout, needs, given, tensors = call.layout, call.needs, call.passes.kinds.given, ctx.saved_tensors
        start = 1 + sum(given)
        end = start + len(layout.names)
        x, states, parameters = tensors[0], tensors[1:start], tensors[start:end]
        if bundle is not None:
            call.bundles.forget()  # the next loop makes its own
        if torch.is_grad_enabled() or _private.is_intercepted() or not _are_plain(cotangents):
            if leaves is not None:
                parameters = [old + (new - new.detach()) for old, new in zip(parameters, leaves, strict=True)]
            dw, dx, *dstates = _general_backward(
                call, batch, parameters, x, states, flags, scalars, cotangents
            )
            split = layout.split
        else:
            if call.is_hooked:
                x, states = dense(x), [*map(dense, states)]
            weights = parameters if call.reads_in_place and not call.is_hooked else call.weights(parameters)
            saved, retain = Saved(backend, tensors[end:], note), _private.keeps_graph()
            inputs = [*weights, x.contiguous(), *flags]
            dstates = call.passes.backward(batch, inputs, states, scalars, saved, cotangents, needs, retain)
            dw, dx = dstates.pop(0) if needs[0] else None, dstates.pop(0) if needs[1] else None
            split = layout.views
        dparameters = [dw] if bundle is not None else split(dw) if needs[0] else [None] * (end - start)
        dgiven = itertools.compress(dstates, given) if needs[2] else [None] * (start - 1)
        return None, dx, *dgiven, *dparameters


_attach = _private.bare_apply(Recurrence)


def _general_backward(
    eager: EagerCall,
    batch: Batch,
    parameters: Sequence[Tensor],
    x: Tensor,
    given: Sequence[Tensor],
    flags: Sequence[Tensor],
    scalars: Scalars,
    cotangents: Sequence[Tensor | None],
) -> list[Any]:
    """dw, dx and all the dstates, in a way that can be differentiated or mapped."""
    layout, passes, kinds, (need_w, need_x, _) = eager.layout, eager.passes, eager.passes.kinds, eager.needs
    rest, named = iter(given), dict(zip(kinds.flags, flags, strict=True))
    states = [next(rest) if is_given else None for is_given in kinds.given]
    call = Call(
        to_text(layout.description, *passes.settings[1:]),
        scalars.first_step,
        layout.join(parameters, x),
        x,
        None if kinds.packed or batch.dense else torch.tensor(batch.lengths[batch.ranks], device="cpu"),
        torch.tensor(batch.batch_sizes, device="cpu") if kinds.packed else None,
        named.get("mask"),
        named.get("reset"),
        seed_tensor(scalars.seed, x),
        layout.filled(states, parameters, batch.size, kinds.state_dtypes, x),
    )
    dw, dx, *dstates = gradients(call, None, cotangents, (need_w, need_x, True))
    for is_given, dstate, place in zip(kinds.given, dstates, layout.learned, strict=True):
        if not is_given and place is not None and need_w:
            parts = layout.split(dw)
            parts[place] = parts[place] + dstate.sum(-2, keepdim=True, dtype=dw.dtype)
            dw = layout.join(parts, x)
    return [dw if need_w else None, dx if need_x else None, *dstates]


def _any_needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return any(each.requires_grad for each in tensors)


def _are_plain(tensors: Sequence[Tensor | None]) -> bool:
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or _private.is_old_batched(tensor)):
            return False
    return True
