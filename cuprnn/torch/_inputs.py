"""`torch.nn`'s forms of input (batched, unbatched, packed) as the functional API's, and the way back."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from cuprnn._errors import Unsupported
from cuprnn.torch._tensors import FLOAT_DTYPES


class Inputs:
    """The tensors of one call: checked, cast if autocast is on, and with a batch axis.

    Packed sequences run in their sorted order. Their indices lie on the GPU, so sorting the states
    with PyTorch saves the wait for a copy to the host.
    """

    def __init__(self, input: Any, weights: Tensor, batch_first: bool) -> None:
        self.device, self.dtype = weights.device, weights.dtype
        if self.device.type not in ("cpu", "cuda"):
            raise Unsupported(f"cuprnn runs on the CPU and on CUDA, but the module is on {self.device}")
        if self.dtype not in FLOAT_DTYPES:
            raise TypeError(f"the parameters must be float16, bfloat16, float32 or float64; got {self.dtype}")
        self.autocast = torch.is_autocast_enabled(self.device.type) and self.dtype != torch.float64
        if self.autocast:
            self.dtype = torch.get_autocast_dtype(self.device.type)
        # The next layer of a half model cannot take a float32 c, except under autocast.
        self.c_dtype = torch.float32 if self.autocast else self.dtype
        self.packed = input if isinstance(input, PackedSequence) else None
        self.batch_sizes = None if self.packed is None else self.packed.batch_sizes.numpy()
        self.batch_axis = 0 if batch_first else 1
        x = self._checked(input if self.packed is None else input.data, "input", self.dtype)
        if x.dim() not in (2, 3):
            raise ValueError(f"input must have 3 axes, or 2 for one sequence; got shape {tuple(x.shape)}")
        self.unbatched = self.packed is None and x.dim() == 2
        self.x = x.unsqueeze(self.batch_axis) if self.unbatched else x

    def state(self, part: Any, name: str, may_be_float32: bool = False) -> Tensor | None:
        """h or c as (L·D, B, ·)."""
        if part is None:
            return None
        is_wide = (
            may_be_float32 and self.dtype.itemsize == 2 and getattr(part, "dtype", None) == torch.float32
        )
        part = self._checked(part, name, torch.float32 if is_wide else self.dtype)
        axes = 2 if self.unbatched else 3
        if part.dim() != axes:
            form = "unbatched" if self.unbatched else "batched"
            raise ValueError(f"{name} must have {axes} axes for {form} input; got shape {tuple(part.shape)}")
        return self._in_batch_order(part, 1)

    def flags(self, flags: Any, name: str) -> Tensor | None:
        """A mask or the resets."""
        if flags is None:
            return None
        return self._in_batch_order(self._checked(flags, name, torch.bool), self.batch_axis)

    def output(self, y: Tensor) -> Any:
        """y in the form that the input came in."""
        if self.packed is not None:
            return PackedSequence(y, *self.packed[1:])
        return y.squeeze(self.batch_axis) if self.unbatched else y

    def in_callers_order(self, result: Tensor, axis: int) -> Tensor:
        """A result whose `axis` is the batch."""
        if self.packed is not None and self.packed.unsorted_indices is not None:
            return result.index_select(axis, self.packed.unsorted_indices)
        return result.squeeze(axis) if self.unbatched else result

    def _in_batch_order(self, tensor: Tensor, axis: int) -> Tensor:
        if self.unbatched:
            return tensor.unsqueeze(min(axis, tensor.dim()))
        order = None if self.packed is None else self.packed.sorted_indices
        # Any other size is broadcast or refused later on.
        if order is not None and tensor.shape[axis : axis + 1] == order.shape:
            return tensor.index_select(axis, order)
        return tensor

    def _checked(self, tensor: Any, name: str, dtype: torch.dtype) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
        if tensor.device != self.device:
            raise TypeError(
                f"{name} is on {tensor.device}, but the module is on {self.device}. Move one with .to()"
            )
        if tensor.dtype == dtype:
            return tensor
        if self.autocast and dtype.is_floating_point and tensor.is_floating_point():
            return tensor.to(dtype)
        raise TypeError(f"{name} must be {dtype}; got {tensor.dtype}. Cast it with .to({dtype})")
