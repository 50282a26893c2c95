"""Arrays between their exact size and one whose rows are multiples of 8, and so aligned."""

import functools
import struct
from collections.abc import Callable

from cuprnn._arrays import Array, DType
from cuprnn.backends.fused.gpu import Gpu
from cuprnn.backends.fused.variant import ceil_div

_ARGUMENTS = struct.Struct("2P6q")  # `Arguments` in repitch.cu
_THREADS = 256


def repitch(
    gpu: Gpu,
    dtype: DType,
    source: int,
    source_shape: tuple[int, int],
    target: int,
    target_shape: tuple[int, int],
    matrices: int = 1,
    accumulate: bool = False,
) -> None:
    """Copy or add matrices from one address to another, cutting them or filling them up with zeros."""
    blocks = min(ceil_div(matrices * target_shape[0], _THREADS // 32), 32 * gpu.limits.processors)
    arguments = _ARGUMENTS.pack(source, target, matrices, *source_shape, *target_shape, accumulate)
    _kernel(gpu, dtype)(blocks, arguments, gpu.stream())


def with_width(gpu: Gpu, rows: Array, blocks: int, width: int) -> Array:
    """`rows` (N, blocks·W) as an aligned (N, blocks·width). It is `rows` itself where that will do."""
    count, address = len(rows), gpu.address(rows)
    old_width = rows.shape[1] // blocks
    if old_width == width and address % 16 == 0:
        return rows
    copy = gpu.xp.empty((count, blocks * width), rows.dtype)
    repitch(gpu, rows.dtype, address, (count * blocks, old_width), gpu.address(copy), (count * blocks, width))
    return copy


@functools.cache
def _kernel(gpu: Gpu, dtype: DType) -> Callable[[int, bytes, int], None]:
    return gpu.kernel("repitch.cu", {"precision": dtype.name}, "repitch", _THREADS)
