"""`Record`: one call's arrays, and the way from them to its prepared calls and back."""

from collections.abc import Collection, Sequence
from typing import Any

from cuprnn import _arrays
from cuprnn._arguments import check_seed
from cuprnn._arrays import Array
from cuprnn._core import caches
from cuprnn._core.call import Call, Options, as_arrays, check_first_step, form_on, slot_for
from cuprnn._core.seeds import Drawn, random_seed, settled
from cuprnn._core.state import EXACT_H, checked_state, exact_h_of, summed_to
from cuprnn.backends import merging, seal
from cuprnn.backends.batch import full_batch
from cuprnn.backends.interface import Mode, Scalars, state_names
from cuprnn.packing._packed import PackedSequence, batch_of_lengths
from cuprnn.weights import Weights

_SEQUENCES, _new_tuple = (tuple, list), tuple.__new__


class Record:
    """Checked arguments, and after `forward` in training the content of a tape. Making one does no GPU work.

    Args:
        options: The fields of `Options`; a plain tuple is quicker to make.

    Attributes:
        inputs: w and x; then the states that were given, the mask and the resets.
        given: Those, the exact h and the seal's checksums: what backward takes again.
    """

    __slots__ = (
        "batch",
        "call",
        "exact",
        "first_step",
        "given",
        "host_seal",
        "inputs",
        "last",
        "saved",
        "scalars",
        "seed",
        "stream",
        "w",
    )
    seed: Any

    def __init__(
        self, mode: Mode, w: Weights, x: Any, state: Any, options: Sequence[Any], is_step: bool = False
    ) -> None:
        try:
            slot = self._look_up(mode, w, x, state, options, is_step)
        except (AttributeError, TypeError):  # something is no array, or cannot be hashed
            slot = []
        call = self.call = slot[0] if slot else self._checked(mode, w, x, state, Options(*options), is_step)
        self.w, lengths, seed, first_step = w, options[0], options[3], options[4]
        if call.needs_more_checks:
            call.check_again(w, Options(*options))
        if lengths is None:
            self.batch = call.packed_batch or full_batch(call.steps, call.size)
        else:
            self.batch = batch_of_lengths(lengths, call.steps, call.size)
        self.exact = _exact_part(call, state) if call.is_exact else ()
        self.first_step = 0 if first_step == 0 else check_first_step(first_step)
        if seed is None:
            self.seed = random_seed() if mode == "train" or call.operator.draws else 0
        else:
            self.seed = seed if type(seed) is Drawn else check_seed(seed)

    def forward(self) -> tuple[Any, Any]:
        """y and the final state. The device must be current."""
        call, inputs = self.call, self.inputs
        memory, operator = call.memory, call.operator
        if not call.is_ready:
            inputs[1:] = call.made_ready(inputs[1], inputs[2:])
        scalars = self.scalars = self.drawing() if operator.draws else operator.scalars
        y, *states = results = [*map(memory.empty, call.shapes, call.dtypes)]
        prepared, given = call.forward[len(self.exact)], [*inputs, *self.exact]
        if call.seal_bytes:
            given.append(memory.allocate(call.seal_bytes))
        self.given, self.saved = given, prepared.forward(memory, self.batch, given + results, scalars)
        if operator.mode == "train":
            self.stream, self.host_seal = memory.stream(), None if call.seal_bytes else seal.HostSeal(inputs)
            if call.seal_bytes and not (self.saved.backend == "fused" and self.batch.rows):
                seal.launch(prepared.signature, prepared.task, given + results, True, self.stream)
        if call.output == "all":
            return call.to_caller(y) if call.swaps or call.packed else y, _as_state(call, states)
        tops = [states[0][..., index, :, :] for index in range(-call.spec.directions, 0)]
        self.last = memory.xp.concatenate(tops, axis=-1)  # (B, D·P) the top layer's final h
        return merging.merge(self.last, _top_merge(call)), _as_state(call, states)

    def drawing(self) -> Scalars:
        """Those of a call that draws random numbers. The device must be current."""
        self.seed = settled(self.seed, self.call.device)
        return Scalars(self.seed, self.first_step, self.call.operator.rates)

    def _look_up(
        self, mode: Mode, w: Weights, x: Any, state: Any, options: Sequence[Any], is_step: bool
    ) -> list[Call]:
        form, flat = form_on(w._device), w._flat
        inputs = self.inputs = [flat, x]
        parts = () if state is None else state if isinstance(state, _SEQUENCES) else (state,)
        forms = _forms(form, (*parts, *options[1:3]), inputs)
        return slot_for(
            mode,
            is_step,
            type(w),
            w._spec,
            flat.dtype,
            w._device,
            form(x),
            state is None,
            *forms,
            *options[5:],
        )

    def _checked(self, mode: Mode, w: Weights, x: Any, state: Any, options: Options, is_step: bool) -> Call:
        x, parts, options = as_arrays(w, x, state, options, "x_t" if is_step else "x")
        call = Call(mode, w, x, parts, options, is_step)
        if isinstance(x, PackedSequence):  # its forms seldom come again
            self.inputs = [w.flat, _arrays.as_array(x.data, "x.data")]
            _forms(call.form, (*parts, options.mask, options.reset), self.inputs)
            return call
        slot = self._look_up(mode, w, x, _as_given(state, parts), options, is_step)
        slot[:] = slot or [call]
        return slot[0]


class Backward:
    """What `Call` is to forward.

    Attributes:
        shapes, dtypes: Of dx, the initial states' gradients and the exact one, as far as they are needed.
    """

    def __init__(
        self,
        record: Record,
        dy: Array | None,
        dfinal: Sequence[Array | None],
        has_exact: bool,
        need: Collection[str],
        *flags: bool,
    ) -> None:
        """`flags` are the last four fields of a `Signature`."""
        call, forward = record.call, record.call.signatures[len(record.exact)]
        self.is_given, self.is_last = (
            [each is not None for each in (dy, *dfinal)],
            dy is not None and call.output == "last",
        )
        self.is_ready = call.are_ready(dfinal) and (
            dy is None or (not (self.is_last or call.swaps) and dy.flags.c_contiguous)
        )
        self.needs_w, self.needs_x, self.needs_state = (each in need for each in ("w", "x", "state"))
        x_shape = (
            call.x_shape[:-3] + call.x_shape[-2:-4:-1] + call.x_shape[-1:] if call.swaps else call.x_shape
        )
        self.shapes = [x_shape] * self.needs_x + call.shapes[1:] * self.needs_state
        self.dtypes = [call.dtype] * self.needs_x + call.dtypes[1:] * self.needs_state
        names = [
            *forward.buffers,
            *["dy"] * (dy is not None and not self.is_last),
            *state_names("dfinal", [dy if self.is_last else dfinal[0], *dfinal[1:]], has_exact or None),
            *["dw"] * self.needs_w,
            *["dx"] * self.needs_x,
            *state_names("dinitial", call.state_shapes, call.is_exact or None) * self.needs_state,
        ]
        self.prepared = call.operator.prepare(forward._make([tuple(names), *forward[1:4], True, *flags]))

    def run(
        self, record: Record, given: list[Array], exact: Sequence[Array], dw: Weights | None, scalars: Scalars
    ) -> Any:
        """dw, dx and dstate. `given` are those of dy and dfinal that exist. The device must be current."""
        call, memory = record.call, record.call.memory
        if not self.is_ready:
            given = self._made_ready(record, given)
        if dw is None and self.needs_w:
            dw = record.w._like(memory.empty(record.inputs[0].shape, call.dtype))
        found = [*map(memory.empty, self.shapes, self.dtypes)]
        results = found if dw is None else [dw._flat, *found]
        buffers, prepared, stream = [*record.given, *given, *exact, *results], self.prepared, memory.stream()
        backend = prepared.backward(memory, record.batch, buffers, scalars, record.saved)
        all_were_read = backend in ("cudnn", "")
        if record.host_seal and all_were_read:
            record.host_seal.check(seal.ALWAYS_READ, len(record.inputs))
        elif not record.host_seal and not (backend == "fused" and record.batch.rows):
            seal.launch(prepared.signature, prepared.task, buffers, all_were_read, stream)
        if stream != record.stream:  # forward's pool must not reuse the tape while this one reads it
            caches.hold_until_done(record)
        dx = call.to_caller(found[0]) if self.needs_x else None
        if not self.needs_state:
            return dw, dx, None
        dstates = found[self.needs_x :]
        if not call.is_ready:
            dstates[: len(call.given_shapes)] = map(summed_to, dstates, call.given_shapes)
        return dw, dx, _as_state(call, dstates)

    def _made_ready(self, record: Record, given: list[Array]) -> list[Array]:
        call, rest = record.call, iter(given)
        dy, *dfinal = (next(rest) if is_given else None for is_given in self.is_given)
        dfinal = call.full_size(dfinal)
        if self.is_last:
            dfinal[0], dy = _with_last(record, dfinal[0], dy), None
        elif dy is not None:
            dy = _arrays.contiguous(call.time_first(dy))
        return [each for each in (dy, *dfinal) if each is not None]


def backward_for(
    record: Record, dy: Any, dstate: Any, need: tuple[str, ...], *flags: bool
) -> tuple[Backward, list[Array], Sequence[Array]]:
    """It checks dy and dstate, and also gives the arguments of `Backward.run` that come of them."""
    call, given = record.call, list[Array]()
    exact = _exact_part(call, dstate) if call.is_exact else ()
    key = call, len(record.exact), len(exact), need, dstate is None, *flags
    try:
        parts = () if dstate is None else dstate if isinstance(dstate, _SEQUENCES) else (dstate,)
        slot = [] if call.packed else slot_for(*key, *_forms(call.form, (dy, *parts), given))
    except AttributeError:
        slot = []
    if slot:
        return slot[0], given, exact
    dy = None if dy is None else call.checked_dy(record.w, dy)
    dfinal, given = checked_state(dstate, "dstate", record.w, call.size, broadcast=False), []
    forms = _forms(call.form, (dy, *(_as_given(dstate, dfinal) or ())), given)
    backward = Backward(record, dy, dfinal, bool(exact), need, *flags)
    if not call.packed:
        slot_for(*key, *forms)[:] = [backward]
    return backward, given, exact


def _forms(form: Any, arrays: Sequence[Array | None], found: list[Array]) -> list[object]:
    """The arrays among them are added to `found`."""
    forms = []
    for array in arrays:
        if array is not None:
            found.append(array)
            array = form(array)
        forms.append(array)
    return forms


def _as_given(state: Any, parts: list[Array | None]) -> list[Array | None] | None:
    """As many of its parts as the caller wrote, so that the guard meets the same key again."""
    return None if state is None else [*parts, None][: len(state) if isinstance(state, _SEQUENCES) else 1]


def _exact_part(call: Call, state: Any) -> tuple[Array, ...]:
    """What a state, or its gradient, remembers of h. One that the batch shares goes without."""
    found = exact_h_of(state)
    return (found,) if found is not None and found.shape == call.state_shapes[0] else ()


def _as_state(call: Call, parts: list[Array]) -> Any:
    """`parts` may end with the exact h."""
    exact_h, kind = parts.pop() if call.is_exact else None, call.state_type
    state = _new_tuple(kind, parts if len(parts) == len(kind._fields) else (*parts, None))
    if exact_h is not None:
        vars(state)[EXACT_H] = exact_h
    return state


def _top_merge(call: Call) -> str:
    return call.spec.layer_merge(call.spec.num_layers - 1)


def _with_last(record: Record, dh: Array | None, dy: Array) -> Array:
    """`dh` plus the gradient of `output="last"`."""
    call, spec = record.call, record.call.spec
    both = merging.unmerge(dy, _top_merge(call), record.last)
    total = call.memory.xp.zeros(call.state_shapes[0], dy.dtype) if dh is None else dh.copy()
    by_direction = both.reshape(*both.shape[:-1], spec.directions, spec.state_size)
    total[..., -spec.directions :, :, :] += by_direction.swapaxes(-3, -2)
    return total
