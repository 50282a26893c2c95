"""The shape of the launch of `norms.cu`, which follows a backward time loop that has a layer norm."""

import functools

from cuprnn.backends.fused.gpu import Gpu
from cuprnn.backends.fused.script import Kernel
from cuprnn.backends.fused.task import Task
from cuprnn.backends.fused.tiling import REGISTERS, Limits, Tiling
from cuprnn.backends.fused.variant import Settings, Variant, ceil_div, padded

_WIDTH, _MOST_THREADS, _MOST_BLOCKS_PER_PROCESSOR, _MOST_ROWS_AT_ONCE = 4, 256, 4, 2
_SHARED_BYTES = 2 * _MOST_ROWS_AT_ONCE * _MOST_THREADS // 32 * 16


def blocks_for(tiling: Tiling, task: Task, limits: Limits) -> int:
    """For each strand: together they fill the GPU once. 0 if the pass needs none."""
    if not (tiling.variant.backward and tiling.variant.layer_norm):
        return 0
    resident = _block_shape(tiling.variant)[1] * limits.processors
    return max(1, min(resident // task.strands(tiling.stacked), task.rows // _MOST_ROWS_AT_ONCE))


@functools.lru_cache(maxsize=64)
def kernel_of(gpu: Gpu, variant: Variant, stacked: bool) -> Kernel:
    return gpu.kernel(
        "norms.cu", settings_of(variant, stacked), "norms", _block_shape(variant)[0], _SHARED_BYTES
    )


def settings_of(variant: Variant, stacked: bool) -> Settings:
    threads, blocks = _block_shape(variant)
    own = {"stacked": stacked, "width": _WIDTH, "threads": threads, "blocks_per_processor": blocks}
    return variant.settings() | own


def _block_shape(variant: Variant) -> tuple[int, int]:
    """Its threads, and how many such blocks a processor has registers for."""
    parts = variant.cell.gates * variant.pitch // _WIDTH
    per_thread = ceil_div(parts, _MOST_THREADS)
    threads, registers = padded(ceil_div(parts, per_thread), 32), 88 + 40 * per_thread
    return threads, max(1, min(REGISTERS // (threads * registers), _MOST_BLOCKS_PER_PROCESSOR))
