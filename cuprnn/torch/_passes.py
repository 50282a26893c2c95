"""`Passes`: the operator on tensors. It allocates what the operator writes."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cuprnn._core.operator import Inputs, Operator, Outputs, Request, Saved
from cuprnn._errors import Unsupported
from cuprnn.backends.batch import Batch, full_batch, ragged_batch
from cuprnn.packing._packed import PackedSequence, batch_of_packed, checked_lengths
from cuprnn.torch._errors import KindError
from cuprnn.torch._memory import FLOAT_DTYPES, GpuMemory, HostMemory, dense
from cuprnn.torch._settings import Settings


class Passes:
    """`passes_for` makes each once.

    Args:
        dtype: Of x, y and the first state.
        narrow_states: The other states are in `dtype` too.
        wide_h: The first is float32 although `dtype` is a half type.
        taped: A backward may follow.
        *fields: Those of `Settings`.
    """

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        narrow_states: bool,
        wide_h: bool,
        taped: bool,
        *fields: Any,
    ) -> None:
        if device.type not in ("cpu", "cuda"):
            raise Unsupported(f"cuprnn runs on the CPU and on CUDA, but the module is on {device}")
        if dtype not in FLOAT_DTYPES:
            raise KindError(f"the parameters must be float16, bfloat16, float32 or float64; got {dtype}")
        settings = self.settings = Settings(*fields)
        # Training draws zoneout's masks, so its expectation runs without a tape.
        trains = settings.masks or (taped and not settings.zoneout)
        self.operator = Operator(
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
            narrow_states,
        )
        self.draws = settings.draws
        self._device, self._is_half = device, dtype.itemsize == 2
        # With one GPU, there is no need to ask which is current.
        self._gpu = device.index if device.type == "cuda" and torch.cuda.device_count() > 1 else None
        self.state_dtypes = [getattr(torch, each.name) for each in self.operator.state_dtypes]
        self._wide_h = wide_h
        shapes = self.operator.shapes(0, 0)
        self._members, self._output_size = shapes.y[:-3], shapes.y[-1]
        self._states = [
            (s[:-2], s[-1], kind) for s, kind in zip(shapes.states, self.state_dtypes, strict=True)
        ]
        if wide_h:
            self.state_dtypes[0] = torch.float32

    @functools.cached_property
    def memory(self) -> HostMemory:
        # Made on first use, and so never while tensors are fake.
        kind = HostMemory if self._device.type == "cpu" else GpuMemory
        return kind(self._device, self.settings.deterministic)

    def forward(self, inputs: Inputs, tape: Tensor | None = None) -> tuple[list[Tensor], Saved]:
        """y and the final states, and what backward needs."""
        if self._gpu is not None and self._gpu != torch.cuda.current_device():
            with torch.cuda.device(self._gpu):
                return self.forward(inputs, tape)
        x, batch = inputs.x, inputs.batch
        rows = (batch.rows,) if inputs.packed else (batch.padded_steps, batch.size)
        y, states = x.new_empty(*self._members, *rows, self._output_size), self._empty_states(inputs)
        if not self._wide_h:
            return [y, *states], self.operator.forward(self.memory, inputs, Outputs(y, states), tape)
        h = torch.empty_like(states[0], dtype=torch.float32)
        return [y, h, *states[1:]], self.operator.forward(
            self.memory, _with_exact_h(inputs), Outputs(y, states, h), tape
        )

    def backward(
        self,
        inputs: Inputs,
        saved: Saved,
        cotangents: Sequence[Tensor | None],
        needs: Sequence[bool],
        dw_dtype: torch.dtype,
        retain: bool,
    ) -> tuple[Any, Any, Any]:
        """dw, dx and the list of dstates, each `None` unless `needs` says so, from those of the results."""
        if self._gpu is not None and self._gpu != torch.cuda.current_device():
            with torch.cuda.device(self._gpu):
                return self.backward(inputs, saved, cotangents, needs, dw_dtype, retain)
        if self.operator.mode != "train":
            raise Unsupported("zoneout has no gradient in eval mode. Call train(), or set zoneout to 0")
        x, (need_w, need_x, need_states) = inputs.x, needs
        dy, *dfinal = [each if each is None else dense(each) for each in cotangents]
        exact_dfinal = exact_dh = None
        if self._wide_h:
            inputs, exact_dfinal = _with_exact_h(inputs), dfinal[0]
            dfinal[0] = None if exact_dfinal is None else exact_dfinal.to(x.dtype)
        # Under autocast the sum over all steps could overflow a half type.
        wide_dw = self._is_half and dw_dtype == torch.float32
        dw = torch.empty_like(inputs.weights, dtype=dw_dtype if wide_dw else None) if need_w else None
        dx = torch.empty_like(x) if need_x else None
        dstates = self._empty_states(inputs) if need_states else None
        if self._wide_h and dstates:
            exact_dh = torch.empty_like(dstates[0], dtype=torch.float32)
        request = Request(
            dy, dfinal, dw, dx, dstates, wide_dw, False, 1.0, retain, None, exact_dfinal, exact_dh
        )
        self.operator.backward(self.memory, inputs, saved, request)
        if dstates and exact_dh is not None:
            is_single = inputs.batch.steps == 1
            dstates[0] = (
                exact_dh.where(exact_dh.to(x.dtype) == dstates[0], dstates[0]) if is_single else exact_dh
            )
        return dw, dx, dstates

    def _empty_states(self, inputs: Inputs) -> list[Tensor]:
        empty, size = inputs.x.new_empty, inputs.batch.size
        return [empty(*leading, size, width, dtype=dtype) for leading, width, dtype in self._states]


passes_for = functools.lru_cache(maxsize=256, typed=True)(Passes)


def _with_exact_h(inputs: Inputs) -> Inputs:
    h, *others = inputs.states
    return (
        inputs if h is None else inputs._replace(states=[h.detach().to(inputs.x.dtype), *others], exact_h=h)
    )


def batch_of(x: Tensor, lengths: Any, batch_sizes: Tensor | None) -> Batch:
    """Of a time-major or a packed x."""
    if batch_sizes is not None:
        return _packed_batch(tuple(batch_sizes.tolist()), x.shape[-2])
    *_, steps, size, _ = x.shape
    if lengths is None:
        return full_batch(steps, size)
    lengths = lengths.numpy(force=True) if isinstance(lengths, Tensor) else lengths
    return ragged_batch(checked_lengths(lengths, steps, size), steps)


@functools.lru_cache(maxsize=4)
def _packed_batch(sizes: tuple[int, ...], rows: int) -> Batch:
    """The sequences are in order already, which saves most of `batch_of_packed`'s time."""
    rising = sorted(sizes)
    if not (sizes and rising[0] > 0 and sum(sizes) == rows and tuple(rising[::-1]) == sizes):
        data = np.empty((rows, 0))
        return batch_of_packed(
            PackedSequence(data, np.array(sizes, np.int64)), data
        )  # which says what is wrong
    return Batch(len(sizes) - np.searchsorted(rising, np.arange(sizes[0]), side="right"), None, len(sizes))
