"""`Record`: one call's arrays, and the way from them to its prepared forward and back."""

from collections.abc import Sequence
from typing import Any

from cuprnn import _arrays
from cuprnn._arguments import check_seed
from cuprnn._arrays import Array
from cuprnn._core.call import (
    SEQUENCES,
    Call,
    Options,
    Rows,
    as_arrays,
    as_passed,
    check_first_step,
    keys_of,
    keys_of_given,
    slot_for,
)
from cuprnn._core.seeds import Drawn, random_seed, replayable
from cuprnn._core.state import Parts
from cuprnn.backends import merging, seal
from cuprnn.backends.batch import full_batch
from cuprnn.backends.interface import Mode, Scalars
from cuprnn.packing._packed import PackedSequence, batch_of_lengths
from cuprnn.weights import Weights


class Record:
    """Checked arguments, and after `forward` in training the content of a tape. Making one does no GPU work.

    Args:
        options: The fields of `Options`; a plain tuple is quicker to make.

    Attributes:
        inputs: w and x; then the given values, the states that were passed, the mask and the resets.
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
        "saved",
        "scalars",
        "seed",
        "stream",
        "w",
    )
    seed: int | Array

    def __init__(
        self, mode: Mode, w: Weights, x: Rows, state: object, options: Sequence[Any], is_step: bool = False
    ) -> None:
        try:
            parts = state if state is None or isinstance(state, SEQUENCES) else (state,)
            slot = self._look_up(mode, w, x, parts, options, is_step)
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
        results = memory.reserve(call.results)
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
            return call.to_caller(y) if call.swaps or call.packed else y, call.as_state(states)
        if operator.outputs:
            count = len(call.shown_results) - 1
            return call.to_outputs([y, *states[:count]]), call.as_state(states[count:])
        tops = [states[0][..., index, :, :] for index in range(-call.spec.directions, 0)]
        self.last = memory.xp.concatenate(tops, axis=-1)  # (B, D·P) the top layer's final h
        return merging.merge(self.last, call.top_merge), call.as_state(states)

    def drawing(self) -> Scalars:
        """Those of a call that draws random numbers. The device must be current."""
        self.seed = replayable(self.seed, self.call.device)
        return Scalars(self.seed, self.first_step, self.call.operator.rates)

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
        keys = keys_of((x, *(parts or ()), options[1], options[2]), w._device, inputs)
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
        if isinstance(x, PackedSequence):  # its forms seldom come again
            others = *(options.given or {}).values(), *parts, options.mask, options.reset
            self.inputs = [w.flat, _arrays.as_array(x.data, "x.data"), *(a for a in others if a is not None)]
            return call
        slot = self._look_up(mode, w, x, as_passed(state, parts) or None, options, is_step)
        slot[:] = slot or [call]
        return slot[0]
