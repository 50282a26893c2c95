"""Matrices between their exact size and one whose sides are multiples of 8, and so aligned."""

import functools
import struct

from cuprnn.backends.fused.gpu import Gpu
from cuprnn.backends.fused.script import NOWHERE, Kernel, Place, Script
from cuprnn.backends.fused.variant import ceil_div

_FIXED = struct.Struct("6q")  # `Arguments` in repitch.cu, up to the addresses
_THREADS, _PER_THREAD = 256, 8


def add_copy(
    script: Script,
    gpu: Gpu,
    precision: str,
    source: Place,
    source_shape: tuple[int, int],
    target: Place,
    target_shape: tuple[int, int],
    matrices: int = 1,
    accumulate: bool = False,
    is_batch: bool = False,
) -> None:
    """Copy or add matrices, cutting them or filling them up with zeros.

    From `NOWHERE` come identity matrices.
    If the rows are a batch's, the masked and spare ones become zeros.
    """
    blocks = ceil_div(matrices * target_shape[0] * target_shape[1], _THREADS * _PER_THREAD)
    fixed = _FIXED.pack(matrices, *source_shape, *target_shape, accumulate)
    kernel = _kernel(gpu, "float32" if precision == "tf32" else precision)
    batch = map(Place, ("mask", "lengths", "offsets")) if is_batch else [NOWHERE] * 3
    script.launch([(kernel, blocks)], fixed, [source, target, *batch])


@functools.cache
def _kernel(gpu: Gpu, precision: str) -> Kernel:
    return gpu.kernel("repitch.cu", {"precision": precision}, "repitch", _THREADS)
