"""`Passes`: the prepared calls on tensors. It allocates what they write."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cuprnn._cache import cached
from cuprnn._core.checkpoint import spacing
from cuprnn._core.operator import operator_for
from cuprnn._core.prepared import PreparedCall
from cuprnn._errors import Unsupported
from cuprnn._steps import state_sizes
from cuprnn.backends.batch import Batch, full_batch
from cuprnn.backends.interface import (
    Given,
    Saved,
    Scalars,
    Signature,
    output_buffers,
    state_buffer,
    state_buffers,
)
from cuprnn.packing._packed import PackedSequence, batch_of_lengths, batch_of_packed
from cuprnn.torch._errors import KindError
from cuprnn.torch._exact import remember, remembered, widened
from cuprnn.torch._memory import FLOAT_DTYPES, GpuMemory, HostMemory, Strided, dense, strided
from cuprnn.torch._settings import Settings
from cuprnn.weights import size_of

Needs = tuple[bool, ...]
"""Whether the weights, x, any state and then each given value need a gradient."""
Arguments = tuple[Batch, list[Tensor], Sequence[Tensor], Scalars]
"""What both passes take. The tensors are the weights, x and the flags; and then the states that the call has,
which are flat, and the given values."""


class Passes:
    """`passes_for` makes each once. All tensors that it takes are `dense`, but for the cotangents.

    Args:
        taped: A backward may follow.
        inputs: It names the tensors of `Arguments`.
        given: The forms of the given values.
        dtype: Of x and y.
        is_step: x, y and the states lack their first axis, which is 1.
        *state_dtypes: Each is `dtype`, or float32 beside a half type. All after the first are alike.

    Attributes:
        has_state: For each state, whether the call has it.
        shown: How many results come before the states: y and the further outputs.
    """

    def __init__(
        self,
        settings: Settings,
        taped: bool,
        inputs: Signature,
        given: tuple[Given, ...],
        device: torch.device,
        dtype: torch.dtype,
        is_step: bool,
        *state_dtypes: torch.dtype,
    ) -> None:
        if device.type not in ("cpu", "cuda"):
            raise Unsupported(f"cuprnn runs on the CPU and on CUDA, but the module is on {device}")
        if dtype not in FLOAT_DTYPES:
            raise KindError(f"the parameters must be float16, bfloat16, float32 or float64; got {dtype}")
        self.settings, self.inputs, self.is_step = settings, inputs, is_step
        self._dtype, self.state_dtypes = dtype, state_dtypes
        self.weight_dtype = torch.float32 if inputs.wide_w else dtype
        self.has_state = [name in inputs.buffers for name in state_buffers("initial", state_dtypes)]
        # Training draws zoneout's masks, so its expectation runs without a tape.
        trains = settings.masks or (taped and not settings.zoneout)
        are_narrow = dtype.itemsize == 2 and dtype in state_dtypes[1:]
        remembers = "w" not in inputs.buffers  # only an eager module's states come back as they are
        self.operator = operator_for(
            settings.spec,
            FLOAT_DTYPES[dtype],
            str(device),
            "train" if trains else "infer",
            settings.dropout,
            settings.recurrent_dropout,
            settings.zoneout,
            settings.tf32,
            settings.backend,
            settings.deterministic,
            are_narrow and not remembers,
            True if settings.checkpoint == spacing.CHOSEN else settings.checkpoint or None,
            settings.output or (),
            given,
        )
        self._shown_names = ["y", *output_buffers(settings.task(given))]
        self.shown, self._drops_y = len(self._shown_names), settings.output is None
        self.memory = HostMemory() if device.type == "cpu" else GpuMemory(device.index)
        # With one GPU, there is no need to ask which is current.
        self._gpu = device.index if device.type == "cuda" and torch.cuda.device_count() > 1 else None
        self._wide_h, self._widens = state_dtypes[0] != dtype, are_narrow and remembers
        self._has_exact = self._wide_h or (remembers and self.operator.needs_exact_h)
        self._converts = self._has_exact or self._widens
        self._slots = range(len(state_dtypes))
        self._given_slots = [*itertools.compress(self._slots, self.has_state)]
        self.skips_y = self._drops_y and bool(self.operator.checkpoint)
        self._forward = self._prepared([*self._shown_names[self.skips_y :], *self._state_names("final")])

    def forward(self, arguments: Arguments, tape: Tensor | None = None) -> tuple[list[Tensor], Saved]:
        """y, the further outputs and the final states, and what backward needs."""
        if self._gpu is not None and self._gpu != torch.cuda.current_device():
            with torch.cuda.device(self._gpu):
                return self.forward(arguments, tape)
        batch, inputs, states, scalars = arguments
        memory, rows = self.memory, batch.rows if self.inputs.packed else batch.padded_steps
        results = [*itertools.starmap(memory.empty, _results(self, rows, batch.size))]
        if self._converts:
            states = self._as_buffers(states, self._given_slots, self._owner(inputs))
        written = results[1:] if self.skips_y else results
        saved = self._forward.forward(memory, batch, [*inputs, *states, *written], scalars, tape)
        if self._converts:
            results[self.shown :] = self._as_states(
                results[self.shown :], self._slots, self._owner(inputs), False
            )
        if self._drops_y:
            results[0] = results[0].new_empty((*results[0].shape[:-1], 0))
        return results, saved

    def backward(
        self,
        arguments: Arguments,
        saved: Saved,
        cotangents: Sequence[Tensor | None],
        needs: Needs,
        retain: bool,
        into: Tensor | None = None,
    ) -> list[Tensor]:
        """Those of dx, the dstates, dgiven and dw that `needs` asks for. dw is added to `into`, if given."""
        if self._gpu is not None and self._gpu != torch.cuda.current_device():
            with torch.cuda.device(self._gpu):
                return self.backward(arguments, saved, cotangents, needs, retain, into)
        batch, inputs, states, scalars = arguments
        passed, present = [], []
        if self._drops_y:
            cotangents = None, *cotangents[1:]
        for each in cotangents:
            present.append(each is not None)
            if each is not None:
                passed.append(dense(each))
        memory, rows = self.memory, batch.rows if self.inputs.packed else batch.padded_steps
        prepared = _backward(self, needs, retain, into is not None, *present)
        forms = _gradients(self, rows, batch.size, needs)
        found = [*itertools.starmap(memory.empty, forms if into is None else forms[:-1])]
        if into is not None:
            found.append(into)
        if self._converts:
            owner, slots = self._owner(inputs), [~slot for slot in self._slots]
            states = self._as_buffers(states, self._given_slots, None)
            first = sum(present[: self.shown])
            passed[first:] = self._as_buffers(
                passed[first:], [*itertools.compress(slots, present[self.shown :])], owner
            )
        prepared.backward(memory, batch, [*inputs, *states, *passed, *found], scalars, saved)
        if self._converts and needs[2]:
            dstates = slice(needs[1], len(found) - needs[0] - sum(needs[3:]))
            found[dstates] = self._as_states(found[dstates], slots, owner, batch.steps == 1)
        if len(needs) > 3:
            self._add_up_dgiven(found, needs, batch.size)
        return found

    def state_shapes(self, size: int) -> list[tuple[int, ...]]:
        """They are flat."""
        *leading, _ = self.operator.shapes(0, size).states[0]
        return [(*leading, width) for width in state_sizes(self.settings.spec)]

    def by_name(self, shown: Sequence[Tensor]) -> list[Tensor]:
        return [each.from_buffer(shown[each.index]) for each in self.operator.outputs]

    def _add_up_dgiven(self, found: list[Tensor], needs: Needs, size: int) -> None:
        """Each member, layer and direction has written its own share."""
        wanted = list(itertools.compress(self.operator.given, needs[3:]))
        for index, each in enumerate(wanted, len(found) - needs[0] - len(wanted)):
            shares = found[index].flatten(0, -3)
            total = shares[0] if len(shares) == 1 else shares.sum(0, dtype=shares.dtype)
            found[index] = total.to(self._dtype).view(each.shape if each.shared else (size, *each.shape))

    def _state_names(self, end: str, present: Sequence[bool] | None = None) -> list[str]:
        parts = [each or None for each in present or [True] * len(self.has_state)]
        return state_buffers(end, parts, parts[0] if self._has_exact else None)

    def _prepared(self, names: list[str], **fields: Any) -> PreparedCall:
        exact = ["initial[exact]"] * (self._has_exact and self.has_state[0])
        buffers = *self.inputs.buffers, *exact, *names
        return self.operator.prepare(self.inputs._replace(buffers=buffers, **fields))

    def _owner(self, inputs: Sequence[Tensor]) -> Tensor | None:
        """The first parameter, as `_exact` takes it."""
        return inputs[0] if self.inputs.buffers[0] != "x" else None

    def _as_buffers(
        self, states: Sequence[Tensor], slots: Sequence[int], owner: Tensor | None
    ) -> list[Tensor]:
        """States or their gradients as a prepared call takes them. Any given values follow the states."""
        found, exact_h = [], []
        for each, slot in zip(states, slots, strict=False):
            is_h = slot in (0, ~0)
            if is_h and self._wide_h:
                each, exact_h = each.detach().to(self._dtype), [each]
            elif is_h and self._has_exact:
                exact_h = [remembered(each, owner, slot, compares=False)]  # the back end does
            elif not is_h and self._widens:
                each = remembered(each, owner, slot)
            found.append(each)
        return [*found, *states[len(slots) :], *exact_h]

    def _as_states(
        self, buffers: list[Tensor], slots: Sequence[int], owner: Tensor | None, may_be_stale: bool
    ) -> list[Tensor]:
        """The way back. `may_be_stale` is for dinitial[exact] after a single step."""
        h, *others = buffers
        if self._wide_h:
            h = widened(h, others.pop()) if may_be_stale else others.pop()
        elif self._has_exact:
            remember(h, others.pop(), owner, slots[0])
        if self._widens:
            pairs = zip(others, slots[1:], strict=True)
            others = [remember(each.to(self._dtype), each, owner, slot) for each, slot in pairs]
        return [h, *others]


_passes = cached()(Passes)


def passes_for(
    settings: Settings,
    taped: bool,
    tensors: dict[str, Tensor],
    given: tuple[Given, ...],
    packed: bool,
    state_dtypes: Sequence[torch.dtype],
) -> Passes:
    """`tensors` are those of `Arguments`, by their names in a `Signature`."""
    x, ranks = tensors["x"], {"x": 3 - packed, "mask": 2, "reset": 2}
    own = tuple(name for name, rank in ranks.items() if name in tensors and tensors[name].dim() > rank)
    wide_w = x.dtype.itemsize == 2 and next(iter(tensors.values())).dtype == torch.float32
    inputs = Signature(tuple(tensors), packed, own, wide_w)
    return _passes(settings, taped, inputs, given, x.device, x.dtype, x.dim() < ranks["x"], *state_dtypes)


def named(
    x: Tensor,
    mask: Tensor | None,
    reset: Tensor | None,
    states: Sequence[Tensor | None],
    forms: Sequence[Given],
    given: Sequence[Tensor],
) -> dict[str, Tensor]:
    """The tensors that follow the weights, as far as the call has them."""
    found = {"x": x, "mask": mask, "reset": reset}
    found |= {state_buffer("initial", index): each for index, each in enumerate(states)}
    found |= {form.buffer: each for form, each in zip(forms, given, strict=True)}
    return {name: each for name, each in found.items() if each is not None}


@cached(1024)
def _results(passes: Passes, rows: int, size: int) -> list[Strided]:
    """y, the further outputs, the final states and any exact h. `rows` is N if packed, and else T."""
    y, _, outputs, _ = passes.operator.shapes(rows, size, rows if passes.inputs.packed else None)
    states = passes.state_shapes(size)
    shown = [(*y[:-1], 0) if passes.skips_y else y, *outputs]
    dtypes = [getattr(torch, each.name) for each in passes.operator.state_dtypes]
    shapes = [shape[passes.is_step :] for shape in (*shown, *states, *states[: passes._has_exact])]
    return [*map(strided, shapes, [*[passes._dtype] * len(shown), *dtypes, torch.float32])]


@cached(1024)
def _gradients(passes: Passes, rows: int, size: int, needs: Needs) -> list[Strided]:
    spec, results = passes.settings.spec, _results(passes, rows, size)
    (y, _, dtype), states = results[0], results[passes.shown :]
    x = *y[bool(spec.ensemble) and "x" not in passes.inputs.own : -1], spec.input_size
    dw, dx = strided((size_of(spec),), passes.weight_dtype), strided(x, dtype)
    shares = itertools.compress(passes.operator.shapes(rows, size).dgiven, needs[3:])
    dgiven = [strided(shape, torch.promote_types(dtype, torch.float32)) for shape in shares]
    return [dx] * needs[1] + states * needs[2] + dgiven + [dw] * needs[0]


@cached(1024)
def _backward(passes: Passes, needs: Needs, retain: bool, adds: bool, *present: bool) -> PreparedCall:
    """`present` says which results have a gradient."""
    if passes.operator.mode != "train":
        raise Unsupported("zoneout has no gradient in eval mode. Call train(), or set zoneout to 0")
    names = [f"d{name}" for name in itertools.compress(passes._shown_names, present)]
    names += passes._state_names("dfinal", present[passes.shown :])
    names += ["dx"] * needs[1] + passes._state_names("dinitial") * needs[2]
    names += [f"d{each.buffer}" for each in itertools.compress(passes.operator.given, needs[3:])]
    names += ["dw"] * needs[0]
    # Under autocast the sum over all steps could overflow a half type.
    return passes._prepared(
        names, backward=True, wide_dw=passes.inputs.wide_w, retain=retain, accumulate=adds
    )


def batch_of(x: Tensor, lengths: object, batch_sizes: Tensor | None) -> Batch:
    """Of a time-major or a packed x, or one step."""
    shape = x.shape
    if batch_sizes is not None:
        return batch_of_packed(PackedSequence(x, batch_sizes.tolist()), shape[-2])
    steps, size = shape[-3] if len(shape) > 2 else 1, shape[-2]
    if lengths is None:
        return full_batch(steps, size)
    lengths = lengths.numpy(force=True) if isinstance(lengths, Tensor) else lengths
    return batch_of_lengths(lengths, steps, size)
