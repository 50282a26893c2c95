"""`Passes`: the prepared calls on tensors. It allocates what they write."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cuprnn._cache import cached
from cuprnn._core.operator import operator_for
from cuprnn._core.prepared import PreparedCall
from cuprnn._errors import Unsupported
from cuprnn._layout import layout_of
from cuprnn.backends.batch import Batch, full_batch, ragged_batch
from cuprnn.backends.interface import Saved, Scalars, Signature, state_names
from cuprnn.packing._packed import PackedSequence, batch_of_packed, checked_lengths
from cuprnn.torch._errors import KindError
from cuprnn.torch._exact import remember, remembered, widened
from cuprnn.torch._memory import FLOAT_DTYPES, GpuMemory, HostMemory, Strided, dense, strided
from cuprnn.torch._settings import Settings
from cuprnn.weights import size_of


class Kinds(NamedTuple):
    """What a call's tensors are, whatever their sizes.

    Attributes:
        dtype: Of x and y.
        wide_w: The weights and their gradient are float32, although `dtype` is a half type.
        is_flat: The weights are one vector. Otherwise they are the parameters.
        state_dtypes: Each is `dtype`, or float32 beside a half type. All after the first are alike.
        given: For each state, whether the call has it.
        remembers: Half states keep their exact values for the next call.
        flags: Those of "mask" and "reset" that the call has.
        own: As in a `Signature`.
    """

    device: torch.device
    dtype: torch.dtype
    wide_w: bool
    is_flat: bool
    state_dtypes: tuple[torch.dtype, ...]
    given: tuple[bool, ...]
    remembers: bool
    flags: tuple[str, ...]
    packed: bool
    own: tuple[str, ...]


def kinds_of(
    weights: Tensor,
    x: Tensor,
    states: Sequence[Tensor | None],
    state_dtypes: Sequence[torch.dtype],
    mask: Tensor | None,
    reset: Tensor | None,
    packed: bool,
    is_flat: bool,
) -> Kinds:
    """`weights` is the vector or the first parameter. Only parameters come straight from a module."""
    flags = {name: each for name, each in (("mask", mask), ("reset", reset)) if each is not None}
    own = *["x"] * (x.dim() > 3 - packed), *(name for name, each in flags.items() if each.dim() > 2)
    is_half, given = x.dtype.itemsize == 2, tuple(state is not None for state in states)
    wide_w, remembers = is_half and weights.dtype == torch.float32, is_half and not is_flat
    return Kinds(
        x.device, x.dtype, wide_w, is_flat, (*state_dtypes,), given, remembers, (*flags,), packed, own
    )


class Passes:
    """`passes_for` makes each once.

    The passes take `inputs`: the weights, x and the flags. These and the given `states` are `dense`.

    Args:
        taped: A backward may follow.

    Attributes:
        weight_dtype: The type in which the passes take the weights.
    """

    def __init__(self, settings: Settings, kinds: Kinds, taped: bool) -> None:
        device, dtype, spec = kinds.device, kinds.dtype, settings.spec
        if device.type not in ("cpu", "cuda"):
            raise Unsupported(f"cuprnn runs on the CPU and on CUDA, but the module is on {device}")
        if dtype not in FLOAT_DTYPES:
            raise KindError(f"the parameters must be float16, bfloat16, float32 or float64; got {dtype}")
        self.settings, self.kinds, self.weight_dtype = (
            settings,
            kinds,
            torch.float32 if kinds.wide_w else dtype,
        )
        # Training draws zoneout's masks, so its expectation runs without a tape.
        trains = settings.masks or (taped and not settings.zoneout)
        are_narrow = dtype.itemsize == 2 and dtype in kinds.state_dtypes[1:]
        self.operator = operator_for(
            spec,
            FLOAT_DTYPES[dtype],
            str(device),
            "train" if trains else "infer",
            settings.dropout,
            settings.recurrent_dropout,
            settings.zoneout,
            settings.tf32,
            settings.backend,
            settings.deterministic,
            are_narrow and not kinds.remembers,
        )
        self.memory = HostMemory() if device.type == "cpu" else GpuMemory(device.index)
        # With one GPU, there is no need to ask which is current.
        self._gpu = device.index if device.type == "cuda" and torch.cuda.device_count() > 1 else None
        self._wide_h, self._widens = kinds.state_dtypes[0] != dtype, are_narrow and kinds.remembers
        self._has_exact = self._wide_h or (kinds.remembers and self.operator.needs_exact_h)
        self._converts = self._has_exact or self._widens
        weights = ["w"] if kinds.is_flat else [f"w.{name}" for name in layout_of(spec).slots]
        self._inputs = *weights, "x", *kinds.flags, *self._state_names("initial", kinds.given)
        self._forward = self._prepared(["y", *self._state_names("final")])

    def forward(
        self,
        batch: Batch,
        inputs: list[Tensor],
        states: Sequence[Tensor],
        scalars: Scalars,
        tape: Tensor | None = None,
    ) -> tuple[list[Tensor], Saved]:
        """y and the final states, and what backward needs."""
        if self._gpu is not None and self._gpu != torch.cuda.current_device():
            with torch.cuda.device(self._gpu):
                return self.forward(batch, inputs, states, scalars, tape)
        memory, rows = self.memory, batch.rows if self.kinds.packed else batch.padded_steps
        results = [*itertools.starmap(memory.empty, _results(self, rows, batch.size))]
        if self._converts:
            states = self._as_buffers(states, self.kinds.given[0])
        saved = self._forward.forward(memory, batch, [*inputs, *states, *results], scalars, tape)
        if self._converts:
            results[1:] = self._as_states(results[1:], False)
        return results, saved

    def backward(
        self,
        batch: Batch,
        inputs: list[Tensor],
        states: Sequence[Tensor],
        scalars: Scalars,
        saved: Saved,
        cotangents: Sequence[Tensor | None],
        needs: tuple[bool, bool, bool],
        retain: bool,
    ) -> list[Tensor]:
        """Those of dw, dx and all the dstates that `needs` asks for, from the gradients of the results."""
        if self._gpu is not None and self._gpu != torch.cuda.current_device():
            with torch.cuda.device(self._gpu):
                return self.backward(batch, inputs, states, scalars, saved, cotangents, needs, retain)
        given, present = [], []
        for each in cotangents:
            present.append(each is not None)
            if each is not None:
                given.append(dense(each))
        memory, rows = self.memory, batch.rows if self.kinds.packed else batch.padded_steps
        found = [*itertools.starmap(memory.empty, _gradients(self, rows, batch.size, needs))]
        if self._converts:
            states = self._as_buffers(states, self.kinds.given[0])
            given[present[0] :] = self._as_buffers(given[present[0] :], present[1])
        prepared = _backward(self, needs, retain, *present)
        prepared.backward(memory, batch, [*inputs, *states, *given, *found], scalars, saved)
        if self._converts and needs[2]:
            start = needs[0] + needs[1]
            found[start:] = self._as_states(found[start:], batch.steps == 1)
        return found

    def _state_names(self, end: str, given: Sequence[bool] | None = None) -> list[str]:
        parts = [each or None for each in given or [True] * len(self.kinds.given)]
        return state_names(end, parts, parts[0] if self._has_exact else None)

    def _prepared(self, names: list[str], **fields: bool) -> PreparedCall:
        kinds, buffers = self.kinds, (*self._inputs, *names)
        return self.operator.prepare(Signature(buffers, kinds.packed, kinds.own, kinds.wide_w, **fields))

    def _as_buffers(self, states: Sequence[Tensor], has_h: bool) -> list[Tensor]:
        """States or their gradients as a prepared call takes them."""
        first, others = [*states[:has_h]], states[has_h:]
        if self._widens:
            others = [widened(each, remembered(each)) for each in others]
        if not (has_h and self._has_exact):
            return [*first, *others]
        h = first[0]
        if self._wide_h:
            return [h.detach().to(self.kinds.dtype), *others, h]
        exact = remembered(h)  # the back end compares the two
        return [h, *others, widened(h, None) if exact is None else exact]

    def _as_states(self, buffers: list[Tensor], may_be_stale: bool) -> list[Tensor]:
        """The way back. `may_be_stale` is for dinitial[exact] after a single step."""
        h, *others = buffers
        if self._wide_h:
            h = widened(h, others.pop()) if may_be_stale else others.pop()
        elif self._has_exact:
            remember(h, others.pop())
        if self._widens:
            others = [remember(each.to(self.kinds.dtype), each) for each in others]
        return [h, *others]


passes_for = cached()(Passes)


@cached(1024)
def _results(passes: Passes, rows: int, size: int) -> list[Strided]:
    """y, the final states and any exact h. `rows` is N if packed, and else T."""
    operator = passes.operator
    y, states = operator.shapes(rows, size, rows if passes.kinds.packed else None)
    dtypes = [_TORCH_DTYPES[each] for each in operator.state_dtypes]
    exact = [strided(states[0], torch.float32)] if passes._has_exact else []
    return [strided(y, passes.kinds.dtype), *map(strided, states, dtypes), *exact]


@cached(1024)
def _gradients(passes: Passes, rows: int, size: int, needs: tuple[bool, bool, bool]) -> list[Strided]:
    spec, kinds = passes.settings.spec, passes.kinds
    (y, *_), *states = _results(passes, rows, size)
    x = *y[bool(spec.ensemble) and "x" not in kinds.own : -1], spec.input_size
    dw, dx = strided((size_of(spec),), passes.weight_dtype), strided(x, kinds.dtype)
    return [dw] * needs[0] + [dx] * needs[1] + states * needs[2]


@cached(1024)
def _backward(passes: Passes, needs: tuple[bool, bool, bool], retain: bool, *present: bool) -> PreparedCall:
    """`present` says which results have a gradient."""
    if passes.operator.mode != "train":
        raise Unsupported("zoneout has no gradient in eval mode. Call train(), or set zoneout to 0")
    names = ["dy"] * present[0] + passes._state_names("dfinal", present[1:])
    names += ["dw"] * needs[0] + ["dx"] * needs[1] + passes._state_names("dinitial") * needs[2]
    # Under autocast the sum over all steps could overflow a half type.
    return passes._prepared(names, backward=True, wide_dw=passes.kinds.wide_w, retain=retain)


_TORCH_DTYPES = {ours: theirs for theirs, ours in FLOAT_DTYPES.items()}


def batch_of(x: Tensor, lengths: object, batch_sizes: Tensor | None) -> Batch:
    """Of a time-major or a packed x."""
    shape = x.shape
    if batch_sizes is not None:
        return _packed_batch(tuple(batch_sizes.tolist()), shape[-2])
    steps, size = shape[-3], shape[-2]
    if lengths is None:
        return full_batch(steps, size)
    lengths = lengths.numpy(force=True) if isinstance(lengths, Tensor) else lengths
    return ragged_batch(checked_lengths(lengths, steps, size), steps)


@cached(4)
def _packed_batch(sizes: tuple[int, ...], rows: int) -> Batch:
    """The sequences are in order already, which saves most of `batch_of_packed`'s time."""
    rising = sorted(sizes)
    if not (sizes and rising[0] > 0 and sum(sizes) == rows and tuple(rising[::-1]) == sizes):
        data = np.empty((rows, 0))
        packed = PackedSequence(data, np.array(sizes, np.int64))
        return batch_of_packed(packed, data)  # which says what is wrong
    return Batch(len(sizes) - np.array(rising).searchsorted(np.arange(sizes[0]), "right"), None, len(sizes))
