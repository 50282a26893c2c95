"""Recognising a call that is like the one before, and so needs no checks and no choices."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuprnn.torch._direct import DirectJob
from cuprnn.torch._tensors import tf32_allowed


class Repeatable(NamedTuple):
    """A call whose job took the caller's tensors as they were."""

    signature: list[Any]
    job: DirectJob
    draws_masks: bool


def signature_of(flat: Tensor, given: tuple[Any, ...], *settings: Any) -> list[Any]:
    """All that the checks and the choice of a job depend on, together with `settings`."""
    device = flat.device
    signature = [settings, device, flat.dtype, tf32_allowed()]
    for part in given:
        if part is None:
            signature.append(None)
        else:
            signature.append(isinstance(part, Tensor) and (part.shape, part.dtype, part.device))
    if torch._C._is_any_autocast_enabled():
        signature += torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
    return signature
