"""The seeds that cuprnn draws itself, and how they stay new in every replay of a CUDA graph."""

import functools
import os
import random
from typing import Any

from cuprnn import _arrays
from cuprnn._arrays import Array

_SEEDS = random.Random()  # leaves the program's own generator alone
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_SEEDS.seed)


class Drawn(int):
    """A seed that is meant for one call only."""


def random_seed() -> Drawn:
    return Drawn(_SEEDS.getrandbits(63))


def replayable(seed: int | Array, device: str) -> int | Array:
    """`Scalars.seed`. In a capture, a `Drawn` one becomes a number on the GPU that each replay moves on."""
    if type(seed) is not Drawn:
        return seed
    if device == "cpu" or not _arrays.cupy().cuda.get_current_stream().is_capturing():
        return int(seed)
    # A graph would repeat any first value, so it starts from whatever the memory holds.
    return _advance()(seed % 2**63 | 1, _arrays.cupy().empty((), "int64"))


@functools.cache
def _advance() -> Any:
    step = "seed = ((unsigned long long)seed + step) & 0x7FFFFFFFFFFFFFFFull"
    return _arrays.cupy().ElementwiseKernel("int64 step", "int64 seed", step, "cuprnn_advance_seed")
