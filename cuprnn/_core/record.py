"""`Record`: one call's arrays, and the way from them to its prepared forward and back."""

from collections.abc import Sequence
from typing import Any

from cuprnn._arguments import check_seed
from cuprnn._arrays import Array
from cuprnn._core.call import Call, Options, Rows, as_arrays, check_first_step
from cuprnn._core.guard import SEQUENCES, as_passed, keys_beside, keys_of, keys_of_given, slot_for
from cuprnn._core.seeds import Drawn, random_seed, replayable
from cuprnn._core.state import Parts
from cuprnn.backends import merging, seal
from cuprnn.backends.batch import full_batch
from cuprnn.backends.interface import Mode, Scalars
from cuprnn.backends.memory import Form, form_of
from cuprnn.packing._packed import PackedSequence, batch_of_lengths, batch_of_packed
from cuprnn.weights import Weights


class Record:
    """Checked arguments, and after `forward` in training the content of a tape. Making one does no GPU work.

    Args:
        options: The fields of `Options`; a plain tuple is quicker to make.

    Attributes:
        inputs: w and x; then the given values, the states that were passed, the mask and the resets.
        packed: x, if it is packed.
        buffers: Those, the exact h and the seal's checksums: what backward takes again.
    """

    __slots__ = (
        "batch",
        "buffers",
        "call",
        "exact",
        "first_step",
        "host_seal",
        "inputs",
        "last",
        "packed",
        "saved",
        "scalars",
        "seed",
        "stream",
        "w",
    )
    seed: int | Array
    packed: PackedSequence | None

    def __init__(
        self, mode: Mode, w: Weights, x: Rows, state: object, options: Sequence[Any], is_step: bool = False
    ) -> None:
        try:
            parts = state if state is None or isinstance(state, SEQUENCES) else (state,)
            slot = self._look_up(mode, w, x, parts, options, is_step)
        except (AttributeError, IndexError, TypeError, ValueError):  # the checks will say what is wrong
            slot = []
        call = self.call = slot[0] if slot else self._checked(mode, w, x, state, Options(*options), is_step)
        self.w, lengths, seed, first_step = w, options[0], options[3], options[4]
        if lengths is not None:
            self.batch = batch_of_lengths(lengths, call.steps, call.size)
        elif not call.is_packed:
            self.batch = full_batch(call.steps, call.size)
        if call.needs_more_checks:
            call.check_again(w, Options(*options), self.batch.padded_steps)
        self.exact = call.exact_part(state) if call.is_exact else ()
        self.first_step = 0 if first_step == 0 else check_first_step(first_step)
        if seed is None:
            self.seed = random_seed() if mode == "train" or call.operator.draws else 0
        else:
            self.seed = seed if type(seed) is Drawn else check_seed(seed)

    def forward(self) -> tuple[Rows | tuple[Rows, ...], Parts]:
        """y and the final state. The device must be current."""
        call, inputs = self.call, self.inputs
        memory, operator = call.memory, call.operator
        if not call.is_ready:
            inputs[1:] = call.made_ready(inputs[1], inputs[2:])
        scalars = self.scalars = self.drawing() if operator.draws else operator.scalars
        forms = call.results
        if call.is_packed and call.has_y:
            forms = self.with_own_rows(call.shown_results) + call.state_results
        results = memory.reserve(forms)
        prepared, buffers = call.forward[len(self.exact)], [*inputs, *self.exact]
        if call.seal_bytes:
            buffers.append(memory.allocate(call.seal_bytes))
        self.buffers = buffers
        self.saved = prepared.forward(memory, self.batch, buffers + results, scalars)
        if operator.mode == "train":
            self.stream = memory.stream()
            self.host_seal = None if call.seal_bytes else seal.HostSeal(inputs, call.always_read)
            if call.seal_bytes and not seal.is_in_pass(self.saved.backend, self.batch):
                seal.launch(prepared.signature, prepared.task, buffers + results, True, self.stream)
        y, *states = memory.arrays(results) if call.has_y else list[Array]((None, *memory.arrays(results)))
        if call.output == "all":
            return self.to_caller(y) if call.swaps or call.is_packed else y, call.as_state(states)
        if operator.outputs:
            count = len(call.shown_results) - 1
            return self._to_outputs([y, *states[:count]]), call.as_state(states[count:])
        tops = [states[0][..., index, :, :] for index in range(-call.spec.directions, 0)]
        self.last = memory.xp.concatenate(tops, axis=-1)  # (B, D·P) the top layer's final h
        return merging.merge(self.last, call.top_merge), call.as_state(states)

    def drawing(self) -> Scalars:
        """Those of a call that draws random numbers. The device must be current."""
        self.seed = replayable(self.seed, self.call.device)
        return Scalars(self.seed, self.first_step, self.call.operator.rates)

    def with_own_rows(self, forms: list[Form]) -> list[Form]:
        """Those of y, an output or dx, for this batch."""
        if self.packed is None:
            return forms
        return [form_of((*shape[:-2], self.batch.rows, shape[-1]), dtype) for shape, dtype, _ in forms]

    def to_caller(self, array: Array) -> Rows:
        """y or dx in the form that x came in."""
        return self.call.time_first(array) if self.packed is None else PackedSequence(array, *self.packed[1:])

    def _to_outputs(self, buffers: Sequence[Array]) -> tuple[Rows, ...]:
        """Those that were asked for by name, from y and the further outputs."""
        call = self.call
        found = [each.from_buffer(call.time_first(buffers[each.index])) for each in call.operator.outputs]
        return tuple(found if self.packed is None else map(self.to_caller, found))

    def _look_up(
        self,
        mode: Mode,
        w: Weights,
        x: Rows,
        parts: Sequence[Array] | None,
        options: Sequence[Any],
        is_step: bool,
    ) -> list[Call]:
        inputs = self.inputs = [w._flat]
        arrays = x, *(parts or ()), options[1], options[2]
        if isinstance(x, PackedSequence):
            self.packed, self.batch = x, batch_of_packed(x, x.data.shape[-2])
            flags_steps = 0 if options[1] is options[2] is None else self.batch.steps
            keys = [
                options[0] is None,
                self.batch.size,
                flags_steps,
                *keys_beside(x, x.data.ndim - 2, arrays, w._device, inputs),
            ]
        else:
            self.packed, keys = None, keys_of(arrays, w._device, inputs)
        if options[5] is not None:
            given: list[Array] = []
            keys += keys_of_given(options[5], w._device, given)
            inputs[2:2] = given
        kind = type(w), w._spec, w._flat.dtype, w._device
        return slot_for(mode, is_step, parts is None, *kind, *keys, *options[6:])

    def _checked(
        self, mode: Mode, w: Weights, x: Rows, state: object, options: Options, is_step: bool
    ) -> Call:
        x, parts, options = as_arrays(w, x, state, options, "x_t" if is_step else "x")
        call = Call(mode, w, x, parts, options, is_step)
        slot = self._look_up(mode, w, x, as_passed(state, parts) or None, options, is_step)
        slot[:] = slot or [call]
        return slot[0]
