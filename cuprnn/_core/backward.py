"""`Backward`: what `Call` is to forward, and the guard that finds one."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._core import caches
from cuprnn._core.call import Call
from cuprnn._core.given import summed
from cuprnn._core.guard import SEQUENCES, as_passed, keys_beside, keys_of, slot_for
from cuprnn._core.record import Record
from cuprnn._core.state import checked_state, summed_to
from cuprnn.backends import merging, seal
from cuprnn.backends.interface import Scalars, given_buffer, state_buffers
from cuprnn.backends.memory import Form, form_of
from cuprnn.weights import Weights


class Backward:
    """Backward after one `Call`, prepared once for the forms of its own arguments.

    Args:
        dy, dfinal: Checked, and dy as `Call.checked_dy` gives it. Only their forms count.
        wide_dw, accumulate, retain, truncates: As in `Signature`.
    """

    def __init__(
        self,
        record: Record,
        dy: Sequence[Array | None],
        dfinal: Sequence[Array | None],
        has_exact: bool,
        need: Collection[str],
        wide_dw: bool = False,
        accumulate: bool = False,
        retain: bool = False,
        truncates: bool = False,
    ) -> None:
        call, forward = record.call, record.call.signatures[len(record.exact)]
        outputs, present = call.operator.outputs, [each for each in dy if each is not None]
        self._is_present = [[each is not None for each in own] for own in (dy, dfinal)]
        self._is_last = bool(present) and call.output == "last"
        moves = self._is_last or call.swaps or any(each.blocks > 1 for each in outputs)
        is_plain = not present or (all(each.flags.c_contiguous for each in present) and not moves)
        self._is_ready = is_plain and call.are_ready(dfinal)
        needs_w, self._needs_x, self._needs_state = (each in need for each in ("w", "x", "state"))
        self._makes_dw = needs_w and not accumulate
        dw, dx = (form_of(each.shape, call.dtype) for each in record.inputs[:2])
        self._results = [dw] * self._makes_dw + [dx] * self._needs_x + call.state_results * self._needs_state
        self._dgiven = call.given_shapes if self._needs_x or "given" in need else {}
        self._results += [_dgiven_form(call, name) for name in self._dgiven]
        shown = [] if self._is_last else [each.buffer for each in outputs] or ["y"]
        names = (
            *forward.buffers,
            *[f"d{name}" for name, each in zip(shown, dy, strict=False) if each is not None],
            *state_buffers("dfinal", [dy[0] if self._is_last else dfinal[0], *dfinal[1:]], has_exact or None),
            *["dw"] * needs_w,
            *["dx"] * self._needs_x,
            *state_buffers("dinitial", call.state_shapes, call.is_exact or None) * self._needs_state,
            *[f"d{given_buffer(name)}" for name in self._dgiven],
        )
        signature = forward._replace(buffers=names, backward=True, wide_dw=wide_dw, accumulate=accumulate)
        self.prepared = call.operator.prepare(signature._replace(retain=retain, truncates=truncates))

    def run(
        self,
        record: Record,
        passed: list[Array],
        exact: Sequence[Array],
        dw: Weights | None,
        scalars: Scalars,
    ) -> tuple[Any, ...]:
        """The results of `backward`, from those of dy and dfinal that exist. The device must be current."""
        call, memory, prepared = record.call, record.call.memory, self.prepared
        if not self._is_ready:
            passed = self._made_ready(record, passed)
        forms = self._results
        if call.is_packed and self._needs_x:
            forms, of_dx = forms.copy(), slice(self._makes_dw, self._makes_dw + 1)
            forms[of_dx] = record.with_own_rows(forms[of_dx])
        found = memory.reserve(forms)
        buffers = [*record.buffers, *passed, *exact, *(() if dw is None else (dw._flat,)), *found]
        backend = prepared.backward(memory, record.batch, buffers, scalars, record.saved)
        stream = memory.stream()
        all_were_read = backend in ("cudnn", "") or prepared.signature.checkpoint != 0
        if record.host_seal and all_were_read:
            record.host_seal.check(the_rest=True)
        elif not record.host_seal and not seal.is_in_pass(backend, record.batch):
            seal.launch(prepared.signature, prepared.task, buffers, all_were_read, stream)
        if stream != record.stream:  # forward's pool must not reuse the tape while this one reads it
            caches.hold_until_done(record)

        found = memory.arrays(found)
        dw = record.w._like(found.pop(0)) if self._makes_dw else dw
        dx = record.to_caller(found.pop(0)) if self._needs_x else None
        if self._needs_state and not call.others_are_ready:
            found[: len(call.passed_shapes)] = map(summed_to, found, call.passed_shapes)
        if not call.given_shapes:
            return dw, dx, call.as_state(found) if self._needs_state else None
        count, dgiven = len(found) - len(self._dgiven), {}
        for (name, shape), each in zip(self._dgiven.items(), found[count:], strict=True):
            is_whole = each.shape == shape and each.dtype == call.dtype
            dgiven[name] = each if is_whole else summed(each, shape, call.dtype)
        return dw, dx, call.as_state(found[:count]) if self._needs_state else None, dgiven or None

    def _made_ready(self, record: Record, passed: list[Array]) -> list[Array]:
        call, rest = record.call, iter(passed)
        dy, dfinal = ([next(rest) if is_there else None for is_there in own] for own in self._is_present)
        dfinal = call.full_size(dfinal)
        if self._is_last:
            dfinal[0], dy = _with_last(record, dfinal[0], dy[0]), []
        elif outputs := call.operator.outputs:
            dy = [output.to_buffer(a) for output, a in zip(outputs, dy, strict=True) if a is not None]
        dy = [_arrays.contiguous(call.time_first(each)) for each in dy if each is not None]
        return dy + [each for each in dfinal if each is not None]


def backward_for(
    record: Record, dy: Any, dstate: object, need: tuple[str, ...], flags: tuple[bool, ...]
) -> tuple[Backward, list[Array], Sequence[Array]]:
    """It checks dy and dstate, and also gives the arguments of `Backward.run` that come of them.

    `flags` are the last arguments of `Backward`.
    """
    call, x = record.call, record.packed
    keys_for = keys_of if x is None else functools.partial(keys_beside, x, int(call.spec.ensemble > 0))
    passed: list[Array] = []
    exact = call.exact_part(dstate) if call.is_exact else ()
    key = call, len(record.exact), len(exact), need, dstate is None, flags
    try:
        parts = () if dstate is None else dstate if isinstance(dstate, SEQUENCES) else (dstate,)
        if not call.operator.outputs:
            arrays = dy, *parts
        elif type(dy) in SEQUENCES and len(dy) == len(call.output):
            arrays = *dy, *parts
        else:
            arrays = (*[None] * len(call.output), *parts) if dy is None else ()
        slot = slot_for(*key, *keys_for(arrays, call.device, passed))
    except (AttributeError, IndexError):  # something is no array
        slot = []
    if slot:
        return slot[0], passed, exact
    dy = call.checked_dy(record.w, dy, x)
    dfinal, passed = checked_state(dstate, "dstate", record.w, call.size, broadcast=False), []
    is_packed = x is not None and call.output != "last"
    shown = [record.to_caller(each) if is_packed and each is not None else each for each in dy]
    keys = keys_for((*shown, *as_passed(dstate, dfinal)), call.device, passed)
    backward = Backward(record, dy, dfinal, bool(exact), need, *flags)
    slot_for(*key, *keys)[:] = [backward]
    return backward, passed, exact


def _dgiven_form(call: Call, name: str) -> Form:
    """Where there is only one share, and nothing to cast, it has the shape that was passed."""
    shares, passed, wide = call.dgiven_shapes[name], call.given_shapes[name], _arrays.accumulator(call.dtype)
    return form_of(passed if math.prod(shares[:-2]) == 1 and wide == call.dtype else shares, wide)


def _with_last(record: Record, dh: Array | None, dy: Array) -> Array:
    """`dh` plus the gradient of `output="last"`."""
    call, spec = record.call, record.call.spec
    both = merging.unmerge(dy, call.top_merge, record.last)
    total = call.memory.xp.zeros(call.state_shapes[0], dy.dtype) if dh is None else dh.copy()
    by_direction = both.reshape(*both.shape[:-1], spec.directions, spec.state_size)
    total[..., -spec.directions :, :, :] += by_direction.swapaxes(-3, -2)
    return total
