"""`Backward`: what `Call` is to forward, and the guard that finds one."""

from collections.abc import Collection, Sequence

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._core import caches
from cuprnn._core.call import SEQUENCES, Rows, as_given, keys_of, slot_for
from cuprnn._core.record import Record
from cuprnn._core.state import Parts, checked_state, summed_to
from cuprnn.backends import merging, seal
from cuprnn.backends.interface import Scalars, state_buffers
from cuprnn.backends.memory import form_of
from cuprnn.weights import Weights


class Backward:
    """Backward after one `Call`, prepared once for the forms of its own arguments.

    Args:
        dy, dfinal: Checked. Only their forms count.
        wide_dw, accumulate, retain, truncates: As in `Signature`.
    """

    def __init__(
        self,
        record: Record,
        dy: Array | None,
        dfinal: Sequence[Array | None],
        has_exact: bool,
        need: Collection[str],
        wide_dw: bool = False,
        accumulate: bool = False,
        retain: bool = False,
        truncates: bool = False,
    ) -> None:
        call, forward = record.call, record.call.signatures[len(record.exact)]
        self._is_given = [each is not None for each in (dy, *dfinal)]
        self._is_last = dy is not None and call.output == "last"
        is_plain = dy is None or (dy.flags.c_contiguous and not (self._is_last or call.swaps))
        self._is_ready = is_plain and call.are_ready(dfinal)
        needs_w, self._needs_x, self._needs_state = (each in need for each in ("w", "x", "state"))
        self._makes_dw = needs_w and not accumulate
        dw, dx = (form_of(each.shape, call.dtype) for each in record.inputs[:2])
        self._results = (
            [dw] * self._makes_dw + [dx] * self._needs_x + call.results[call.has_y :] * self._needs_state
        )
        names = (
            *forward.buffers,
            *["dy"] * (dy is not None and not self._is_last),
            *state_buffers("dfinal", [dy if self._is_last else dfinal[0], *dfinal[1:]], has_exact or None),
            *["dw"] * needs_w,
            *["dx"] * self._needs_x,
            *state_buffers("dinitial", call.state_shapes, call.is_exact or None) * self._needs_state,
        )
        signature = forward._replace(buffers=names, backward=True, wide_dw=wide_dw, accumulate=accumulate)
        self.prepared = call.operator.prepare(signature._replace(retain=retain, truncates=truncates))

    def run(
        self, record: Record, given: list[Array], exact: Sequence[Array], dw: Weights | None, scalars: Scalars
    ) -> tuple[Weights | None, Rows | None, Parts | None]:
        """dw, dx and dstate. `given` are those of dy and dfinal that exist. The device must be current."""
        call, memory, prepared = record.call, record.call.memory, self.prepared
        if not self._is_ready:
            given = self._made_ready(record, given)
        found = memory.reserve(self._results)
        buffers = [*record.given, *given, *exact, *(() if dw is None else (dw._flat,)), *found]
        backend = prepared.backward(memory, record.batch, buffers, scalars, record.saved)
        stream = memory.stream()
        all_were_read = backend in ("cudnn", "") or prepared.signature.checkpoint != 0
        if record.host_seal and all_were_read:
            record.host_seal.check(seal.ALWAYS_READ, len(record.inputs))
        elif not record.host_seal and not (backend == "fused" and record.batch.rows):
            seal.launch(prepared.signature, prepared.task, buffers, all_were_read, stream)
        if stream != record.stream:  # forward's pool must not reuse the tape while this one reads it
            caches.hold_until_done(record)

        found = memory.arrays(found)
        dw = record.w._like(found.pop(0)) if self._makes_dw else dw
        dx = call.to_caller(found.pop(0)) if self._needs_x else None
        if self._needs_state and not call.is_ready:
            found[: len(call.given_shapes)] = map(summed_to, found, call.given_shapes)
        return dw, dx, call.as_state(found) if self._needs_state else None

    def _made_ready(self, record: Record, given: list[Array]) -> list[Array]:
        call, rest = record.call, iter(given)
        dy, *dfinal = (next(rest) if is_given else None for is_given in self._is_given)
        dfinal = call.full_size(dfinal)
        if self._is_last:
            dfinal[0], dy = _with_last(record, dfinal[0], dy), None
        elif dy is not None:
            dy = _arrays.contiguous(call.time_first(dy))
        return [each for each in (dy, *dfinal) if each is not None]


def backward_for(
    record: Record, dy: Rows | None, dstate: object, need: tuple[str, ...], flags: tuple[bool, ...]
) -> tuple[Backward, list[Array], Sequence[Array]]:
    """It checks dy and dstate, and also gives the arguments of `Backward.run` that come of them.

    `flags` are the last arguments of `Backward`.
    """
    call, given = record.call, list[Array]()
    exact = call.exact_part(dstate) if call.is_exact else ()
    key = call, len(record.exact), len(exact), need, dstate is None, flags
    try:
        parts = () if dstate is None else dstate if isinstance(dstate, SEQUENCES) else (dstate,)
        slot = [] if call.packed else slot_for(*key, *keys_of((dy, *parts), call.device, given))
    except AttributeError:  # something is no array
        slot = []
    if slot:
        return slot[0], given, exact
    dy = None if dy is None else call.checked_dy(record.w, dy)
    dfinal, given = checked_state(dstate, "dstate", record.w, call.size, broadcast=False), []
    keys = keys_of((dy, *as_given(dstate, dfinal)), call.device, given)
    backward = Backward(record, dy, dfinal, bool(exact), need, *flags)
    if not call.packed:
        slot_for(*key, *keys)[:] = [backward]
    return backward, given, exact


def _with_last(record: Record, dh: Array | None, dy: Array) -> Array:
    """`dh` plus the gradient of `output="last"`."""
    call, spec = record.call, record.call.spec
    both = merging.unmerge(dy, call.top_merge, record.last)
    total = call.memory.xp.zeros(call.state_shapes[0], dy.dtype) if dh is None else dh.copy()
    by_direction = both.reshape(*both.shape[:-1], spec.directions, spec.state_size)
    total[..., -spec.directions :, :, :] += by_direction.swapaxes(-3, -2)
    return total
