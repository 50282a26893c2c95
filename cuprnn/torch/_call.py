"""One call of a module. `guarded` and `checked` return y and the final states, as the caller gets them.

`checked` checks the arguments and finds their way to the operator. On plain tensors it leaves a `_Warm`, with
which `guarded` skips all that for later calls of the same forms, options and modes.
"""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from cuprnn._cache import cached
from cuprnn.spec import check_unchanged
from cuprnn.torch import _eager, _general, _onnx, _private, _unrolled
from cuprnn.torch._errors import KindError, ShapeError
from cuprnn.torch._exact import recast
from cuprnn.torch._form import Form, autocast_dtype, parts_of, values_of
from cuprnn.torch._given import as_tensors, forms_of
from cuprnn.torch._passes import batch_of, named
from cuprnn.torch._seeds import is_capturing
from cuprnn.torch._settings import Settings, checked_options

_SEQUENCES = tuple, list
_MOST_FORMS = 8  # for one key


class _Warm(NamedTuple):
    """Attributes:
    guards: One for each of the call's tensors.
    parameters_pass: One for all the parameters.
    is_ready: x and the states need no arranging, and there are no flags or given values.
    """

    guards: list[Callable[[object], bool]]
    parameters_pass: Callable[..., bool]
    form: Form
    call: _eager.EagerCall
    is_ready: bool


@cached(1024)
def _slot_for(*key: object) -> list[_Warm]:
    """Empty until a call with that key has run."""
    return []


@torch.compiler.disable  # where Dynamo has given up on a module, it would still try each function below
def guarded(
    module: Any,
    input: Any,
    hx: Any,
    lengths: Any,
    mask: Any,
    reset: Any,
    seed: Any,
    first_step: Any,
    given: Any,
) -> Sequence[Any]:
    """Outside a graph. A new T or new lengths pass the same guard."""
    layout, parameters = module._layout, module._in_use()
    if layout.is_own:
        check_unchanged(layout.spec)
    if _private.is_intercepted() or (lengths is not None and is_capturing(lengths)):
        return _unguarded(module, parameters, input, hx, lengths, mask, reset, seed, first_step, given)
    parts = () if hx is None else hx if isinstance(hx, _SEQUENCES) else (hx,)
    x, packed, order, batch = input, None, None, None
    others: tuple[Any, ...] = ()
    has_flags = mask is not None or reset is not None
    sizes: object
    values: Sequence[Any] = ()
    try:
        if type(input) is not Tensor and isinstance(input, PackedSequence) and lengths is None:
            packed, (x, batch_sizes, order, _) = input, input
            batch = batch_of(x, None, batch_sizes)
            sizes, others = batch.size, (order,)
        else:
            sizes = x.shape[0 if module._is_step or module.batch_first else 1]
        if given is not None:
            values = values_of(given, layout)
            sizes, others = (sizes, *(getattr(each, "shape", None) for each in values)), (*others, *values)
        if has_flags:  # they must go on agreeing with x
            sizes, others = (sizes, batch.steps if batch else x.shape), (*others, mask, reset)
        slot = _slot_for(
            layout,
            module._option_values(module),
            type(hx),
            len(parts),
            len(others),
            sizes,
            torch.is_grad_enabled() and 1 + _private.has_saved_tensor_hooks(),
            _private.in_any_autocast() and autocast_dtype(x),
            _private.tf32_allowed(),
            torch.are_deterministic_algorithms_enabled(),
        )
    except (AttributeError, IndexError, TypeError, ValueError):  # the checks will say what is wrong
        slot = []
    tensors = x, *parts, *others
    for guards, parameters_pass, form, call, is_ready in slot:
        if all(map(operator.call, guards, tensors)) and parameters_pass(*parameters):
            flags: Sequence[Tensor] = ()
            if not is_ready:
                x, parts = form.arranged_x(x), parts and _eager.present(form.arranged_states(parts, order))
                if given is not None:
                    parts = [*parts, *as_tensors(layout.spec, form.arranged_given(values, order), x)]
                if has_flags:
                    flags = _eager.present(
                        [form.arranged_flags(mask, order), form.arranged_flags(reset, order)]
                    )
            batch = batch or batch_of(x, lengths, None)
            results = call.run(parameters, x, parts, flags, batch, seed, first_step)
            return results if form.keeps_results else form.to_caller(results, packed, call.passes.by_name)
    keep = functools.partial(
        _keep, slot, tensors, parameters, () if has_flags or given is not None else (x, *parts)
    )
    return checked(module, parameters, input, hx, lengths, mask, reset, seed, first_step, given, keep)


def _keep(
    slot: list[_Warm],
    tensors: Sequence[Tensor | None],
    parameters: Sequence[Tensor],
    unarranged: Sequence[Tensor],
    form: Form,
    call: _eager.EagerCall,
    arranged: Sequence[Tensor],
) -> None:
    guards = [_private.guard_of(tensors[0], form.time_axis), *map(_private.guard_of, tensors[1:])]
    is_ready = [*map(id, arranged)] == [*map(id, unarranged)]
    slot[:] = _Warm(guards, _private.guard_of_all(parameters), form, call, is_ready), *slot[: _MOST_FORMS - 1]


def _unguarded(*arguments: Any) -> Sequence[Any]:
    if not _private.is_tracing():
        return checked(*arguments)
    with warnings.catch_warnings():  # the checks look at sizes, but the trace does not depend on them
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        return checked(*arguments)


def checked(
    module: Any,
    parameters: list[Tensor],
    input: Any,
    hx: Any,
    lengths: Any,
    mask: Any,
    reset: Any,
    seed: Any,
    first_step: Any,
    given: Any,
    keep: Callable[[Form, _eager.EagerCall, list[Tensor]], None] | None = None,
) -> Sequence[Any]:
    """Dynamo traces this. `keep` is told of an eager call that has run."""
    layout, options, compiling = module._layout, module._options(), torch.compiler.is_compiling()
    parts, values = parts_of(hx, layout), values_of(given, layout)
    x, packed, batch_sizes, order = input, None, None, None
    if isinstance(input, PackedSequence) and not module._is_step:
        x, packed, batch_sizes, order = input.data, input, input.batch_sizes, input.sorted_indices
        if lengths is not None:
            raise ValueError("lengths was given, but a PackedSequence carries its own; leave it out")
    like = parameters[0] if parameters else x
    form = Form(module, like, x, packed, parts, values, mask, reset)
    layout.check(parameters)
    x, states = form.arranged_x(x), form.arranged_states(parts, order)
    values = form.arranged_given(values, order)
    mask, reset = form.arranged_flags(mask, order), form.arranged_flags(reset, order)
    if isinstance(lengths, Tensor) and lengths.is_cuda and (compiling or is_capturing(lengths)):
        _check_lengths(lengths, form.size)  # the host cannot wait for them here
        _private.check_later(((lengths >= 0) & (lengths <= x.shape[-3])).all(), "lengths must lie in 0..T")
        within = torch.arange(x.shape[-3], device=x.device)[:, None] < lengths
        lengths, (mask, reset) = None, _unrolled.masked_beyond(within, mask, reset)

    if not compiling and _eager.can_run(x, mask, reset, *states, *parameters):
        tensors = as_tensors(layout.spec, values, x)
        if _eager.can_run(x, *tensors):
            settings = Settings._make(
                (layout.spec, *checked_options(layout.spec, options), *_general.modes(x))
            )
            forms, held = forms_of(layout.spec, tensors, form.size), [*_eager.present(states), *tensors]
            by_name = named(x, mask, reset, states, forms, tensors)
            call = _eager.EagerCall(
                layout, settings, parameters, by_name, forms, packed is not None, form.state_dtypes
            )
            flags, batch = _eager.present([mask, reset]), batch_of(x, lengths, batch_sizes)
            results = call.run(parameters, x, held, flags, batch, seed, first_step)
            if keep is not None:
                keep(form, call, [x, *held])
            return form.to_caller(results, packed, call.passes.by_name)

    if module._is_step:
        x, states = x[None], _eager.with_first_axis(states)
    is_onnx = _onnx.is_exporting()
    dtypes = form.state_dtypes if is_onnx else form.exact_dtypes
    owner = parameters[0] if parameters else None
    states = _recast(states, dtypes, owner)
    full = layout.filled(states, parameters, form.size, dtypes, x)
    if lengths is not None:
        lengths = _check_lengths(torch.as_tensor(lengths, device="cpu"), form.size)
    first = options, parameters, x, full, lengths
    if is_onnx:
        results = _onnx.run(layout.spec, *first, PackedSequence=batch_sizes, mask=mask, reset=reset)
    else:
        rest = values, batch_sizes, mask, reset, seed, first_step, _private.in_forward_mode()
        results = _general.run(layout.description, *first, *rest)
        count = len(results) - len(full)
        results = [*results[:count], *_recast(results[count:], form.state_dtypes, owner)]
    if module._is_step:
        results = [each.squeeze(0) for each in results]
    return form.to_caller(
        results,
        packed,
        lambda shown: _general.by_name(layout.description, options, x, full[0], values, list(shown)),
    )


def _recast(states: Sequence[Any], dtypes: Sequence[torch.dtype], owner: Tensor | None) -> list[Any]:
    return [
        each if each is None else recast(each, dtypes[slot], owner, slot) for slot, each in enumerate(states)
    ]


def _check_lengths(lengths: Tensor, size: Any) -> Tensor:
    """Their values are checked when the operator runs."""
    if lengths.shape != (size,):
        raise ShapeError(
            f"lengths must have one entry for each of the B = {size} sequences; got {lengths.shape}"
        )
    if (lengths.is_floating_point() or lengths.dtype == torch.bool) and size:
        raise KindError(f"lengths must hold integers; got {lengths.dtype}")
    return lengths
