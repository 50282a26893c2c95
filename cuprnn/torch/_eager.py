"""A call on plain tensors, as one node of autograd's graph."""

import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cuprnn._arguments import check_seed
from cuprnn._core.call import check_first_step
from cuprnn.backends.batch import Batch
from cuprnn.backends.interface import Given, Saved, Scalars, state_buffers
from cuprnn.torch import _private
from cuprnn.torch._bundle import Bundle, bundle_of, no_bundle
from cuprnn.torch._gradients import gradients
from cuprnn.torch._library import Call
from cuprnn.torch._memory import dense, is_dense
from cuprnn.torch._parameters import FlatLayout, whole_layout
from cuprnn.torch._passes import Arguments, Needs, batch_of, named, passes_for
from cuprnn.torch._seeds import as_seed, drawn_seed, is_capturing, seed_tensor
from cuprnn.torch._settings import Settings, from_text, to_text

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
_data_of = operator.attrgetter("data")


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
        tensors: From `named`. x is time first, rows, or one step.
        given: The forms of the given values, which are the last of them.

    Attributes:
        wanted: Which of backward's results go to autograd, where that is not all.
        keeps_arguments: The node holds backward's arguments, and saves tensors only to notice a write.
    """

    def __init__(
        self,
        layout: FlatLayout,
        settings: Settings,
        parameters: Sequence[Tensor],
        tensors: dict[str, Tensor],
        given: tuple[Given, ...],
        packed: bool,
        state_dtypes: Sequence[torch.dtype],
    ) -> None:
        self.layout, self.last_bundle = layout, no_bundle
        x, *others = tensors.values()
        others, values = others[: len(others) - len(given)], others[len(others) - len(given) :]
        self.needs: Needs = _any_needs_gradient(parameters), x.requires_grad, _any_needs_gradient(others)
        self._first_needs = self.needs
        self.needs += tuple(each.requires_grad for each in values)
        self._is_tracked = torch.is_grad_enabled() and any(self.needs)
        self._is_hooked = self._is_tracked and _private.has_saved_tensor_hooks()
        weights = dict(zip(layout.buffer_names, parameters, strict=True))
        self.passes = passes_for(settings, self._is_tracked, weights | tensors, given, packed, state_dtypes)
        is_partial = self.needs[2] and not all(self.passes.has_state)
        wanted = [*[True] * self.needs[1], *self.passes.has_state, *[True] * (len(given) + 1)]
        self.wanted = wanted if is_partial else None
        self._linked = [self.needs[2]] * sum(self.passes.has_state) + list(self.needs[3:])
        self._draws, self._scalars = settings.draws, self.passes.operator.scalars
        self._are_dense = all(map(is_dense, tensors.values()))
        self._reads_in_place = all(is_dense(p) and p.dtype == self.passes.weight_dtype for p in parameters)
        are_leaves = all(type(each) is torch.nn.Parameter for each in parameters)
        self.keeps_arguments = self._reads_in_place and are_leaves and not self._is_hooked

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
        """As `Passes.forward`. Absent `states` and `flags` are left out. Given values follow `states`."""
        if self._are_dense:
            x = x.contiguous()
        else:
            x, states, flags = dense(x), [*map(dense, states)], [*map(dense, flags)]
        scalars = self._scalars
        if self._draws or seed is not None or first_step != 0:
            scalars = self._drawing(seed, first_step, x)
        weights = parameters if self._reads_in_place else self.weights(parameters)
        results, saved = self.passes.forward((batch, [*weights, x, *flags], states, scalars))
        if not self._is_tracked:
            return results

        # The node is made after the launch, so that the GPU works meanwhile.
        arguments: Arguments
        if flags:  # they may be written to
            flags = [*map(Tensor.clone, flags)]
        # Backward must read this memory even if a parameter is given other `data`, so it gets an alias.
        if self.keeps_arguments:
            arguments = batch, [*map(_data_of, parameters), x, *flags], tuple(states), scalars
            tensors = *parameters, x, *states
        else:
            if self._is_hooked:  # hooks switch off the check for writes to a saved tensor
                x, states = x.clone(), [*map(Tensor.clone, states)]
            aliases = [each.view_as(each) if each.is_leaf else each for each in parameters]
            arguments, tensors = (batch, [*flags], (), scalars), (*aliases, x, *states, *saved.buffers)
            saved = saved._replace(buffers=())
        need_w, need_x, need_states = self._first_needs
        bundle, edges = None, parameters if need_w else ()
        if batch.steps == 1 and len(edges) > 1 and need_states and states[0].grad_fn:
            bundle = bundle_of(self.last_bundle(), self.layout, parameters, self.passes.memory.stream())
            self.last_bundle, edges = weakref.ref(bundle), (bundle.handle,)
        done = results, (self, arguments, saved, bundle), tensors
        return _attach(done, *(x,) * need_x, *itertools.compress(states, self._linked), *edges)

    def restored(
        self, arguments: Arguments, saved: Saved, tensors: Sequence[Tensor], linked: bool
    ) -> tuple[Arguments, Saved]:
        """What `run` left on the node, with the saved `tensors`. If `linked`, they stay in the graph."""
        (batch, kept, _, scalars), count = arguments, len(self.layout.names)
        end = count + 1 + len(self._linked)
        weights, x, states = tensors[:count], tensors[count], tensors[count + 1 : end]
        if self.keeps_arguments:
            weights = [old + (new - new.detach()) for old, new in zip(kept, weights, strict=False)]
            kept = kept[count + 1 :]
        elif not linked:
            weights, x, states = self.weights(weights), dense(x), [*map(dense, states)]
        return (batch, [*weights, x, *kept], states, scalars), saved._replace(buffers=tensors[end:])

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
    """The results, for what `vmap` has made of a call."""
    settings, x, packed = from_text(call.settings), call.x, call.batch_sizes is not None
    forms, dtypes = call.forms, [state.dtype for state in call.states]
    tensors = named(x, call.mask, call.reset, call.states, forms, call.given)
    eager = EagerCall(whole_layout(settings.spec), settings, [call.weights], tensors, forms, packed, dtypes)
    flags, batch = present([call.mask, call.reset]), batch_of(x, call.lengths, call.batch_sizes)
    return eager.run([call.weights], x, call.held, flags, batch, call.seed, call.first_step)


def present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [each for each in tensors if each is not None]


class Recurrence(torch.autograd.Function):
    """Ties the results of a forward that has run to x, the states, the given values and the parameters."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Any, ...], *sources: Tensor) -> tuple[Tensor, ...]:
        results, ctx.work, ctx.to_save = done
        ctx.materialize_grads = False
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, retain = ctx.saved_tensors, _private.keeps_graph()  # the first raises after a write
        call, arguments, saved, bundle = ctx.work
        is_general = torch.is_grad_enabled() or _private.is_intercepted() or not _are_plain(cotangents)
        if is_general or not call.keeps_arguments:
            arguments, saved = call.restored(arguments, saved, tensors, is_general)
        if is_general:
            found = _general_backward(call, arguments, cotangents)
        elif bundle is None:
            found = call.passes.backward(arguments, saved, cotangents, call.needs, retain)
        else:
            found = _backward_into(bundle, call, arguments, saved, cotangents, retain)
        if not retain:
            ctx.work = None
        if call.wanted:
            found = [*itertools.compress(found, call.wanted)]
        if bundle is not None:
            call.last_bundle = no_bundle  # the next loop makes its own
        elif call.needs[0]:
            found[-1:] = call.layout.split(found[-1]) if is_general else call.layout.views(found[-1])
        return None, *found


_attach = _private.bare_apply(Recurrence)


def _backward_into(
    bundle: Bundle,
    call: EagerCall,
    arguments: Arguments,
    saved: Saved,
    cotangents: Sequence[Any],
    retain: bool,
) -> list[Any]:
    """`Passes.backward`, with dw added to the bundle's total if this backward goes on to the parameters."""
    run = _private.current_backward()
    *found, total = call.passes.backward(
        arguments, saved, cotangents, call.needs, retain, bundle.totals.get(run)
    )
    if _private.will_run(bundle.handle.grad_fn):
        bundle.totals[run] = total
    return [*found, None]


def _general_backward(eager: EagerCall, arguments: Arguments, cotangents: Sequence[Any]) -> list[Any]:
    """`Passes.backward` in a way that can be differentiated or mapped."""
    layout, passes, (need_w, need_x, need_states, *need_given) = eager.layout, eager.passes, eager.needs
    batch, inputs, states, scalars = arguments
    parameters, packed = inputs[: len(layout.names)], passes.inputs.packed
    tensors = dict(zip(passes.inputs.buffers, [*inputs, *states], strict=True))
    x, initial = tensors["x"], [*map(tensors.get, state_buffers("initial", passes.has_state))]
    given = [tensors[each.buffer] for each in passes.operator.given]
    if passes.is_step:
        x, initial, cotangents = x[None], with_first_axis(initial), with_first_axis(cotangents)
    call = Call(
        to_text(layout.description, *passes.settings[1:]),
        scalars.first_step,
        layout.join(parameters, x),
        x,
        None if packed or batch.dense else torch.tensor(batch.lengths[batch.ranks], device="cpu"),
        torch.tensor(batch.batch_sizes, device="cpu") if packed else None,
        tensors.get("mask"),
        tensors.get("reset"),
        seed_tensor(scalars.seed, x),
        [*layout.filled(initial, parameters, batch.size, passes.state_dtypes, x), *given],
    )
    dw, dx, *others = gradients(call, None, cotangents, (need_w, need_x, True, *need_given))
    dstates, dgiven = others[: len(initial)], itertools.compress(others[len(initial) :], need_given)
    for is_there, dstate, place in zip(passes.has_state, dstates, layout.learned, strict=True):
        if not is_there and place is not None and need_w:
            parts = layout.split(dw)
            parts[place] = parts[place] + dstate.sum(-2, keepdim=True, dtype=dw.dtype)
            dw = layout.join(parts, x)
    if passes.is_step:
        dx, *dstates = (each.squeeze(0) for each in (dx, *dstates))
    return [*[dx] * need_x, *dstates * need_states, *dgiven, *[dw] * need_w]


def with_first_axis(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [each if each is None else each.unsqueeze(0) for each in tensors]


def _any_needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return any(each.requires_grad for each in tensors)


def _are_plain(tensors: Sequence[Tensor | None]) -> bool:
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or _private.is_old_batched(tensor)):
            return False
    return True
