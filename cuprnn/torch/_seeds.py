"""A call's seed: a number, or a tensor of one int64 where a CUDA graph must not hold it fixed."""

from typing import Any

import torch
from torch import Tensor

from cuprnn._arguments import check_seed
from cuprnn.torch._errors import KindError


def drawn_seed(device: torch.device | str) -> Tensor:
    return torch.randint(1 << 62, (), device=device)


def seed_tensor(seed: Any, x: Tensor, place: torch.device | str = "cpu") -> Any:
    """A seed as `Call` holds it. A number goes to `place`."""
    if seed is None:
        return None
    if isinstance(seed, Tensor):
        if seed.dtype != torch.int64 or seed.dim():
            found = f"a tensor of {seed.dtype} and shape {tuple(seed.shape)}"
            raise KindError(f"seed must be an integer, or a scalar tensor of torch.int64; got {found}")
        return seed if seed.is_cpu else seed.to(x.device)
    if not isinstance(seed, torch.SymInt):
        seed = (check_seed(seed) + (1 << 63)) % (1 << 64) - (1 << 63)
    return torch.full((), seed, dtype=torch.int64, device=place)


def is_capturing(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_cuda and torch.cuda.is_current_stream_capturing()


def as_seed(seed: Tensor) -> int | Tensor:
    """`Scalars.seed`. On a GPU it is read when the work runs."""
    return int(seed) % (1 << 64) if seed.is_cpu else seed
