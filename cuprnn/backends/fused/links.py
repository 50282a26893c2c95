"""The way from a layer's y to its output and back, as steps of a script: `link.cu` does the work."""

import functools
import struct

from cuprnn.backends import noise
from cuprnn.backends.fused.gpu import Gpu
from cuprnn.backends.fused.layout import Arrays, Gradients
from cuprnn.backends.fused.script import NOISE_KEY, NOWHERE, Kernel, Place, Script
from cuprnn.backends.fused.task import Task
from cuprnn.backends.fused.variant import ceil_div
from cuprnn.backends.fused.waves import Piece

_FIXED = struct.Struct("5qIf")  # `Arguments` in link.cu, up to the addresses
_THREADS, _BLOCKS_PER_PROCESSOR = 256, 16


def add_link(
    script: Script, gpu: Gpu, task: Task, piece: Piece, arrays: Arrays, gradients: Gradients | None = None
) -> None:
    """Backward if `gradients` are given. Where the layout makes the two ends one array, nothing is added."""
    source, target = (arrays.y, arrays.output) if gradients is None else (gradients.doutput, gradients.dy)
    if source is target:
        return
    spec, rate = task.spec, task.dropout if piece.layer < task.spec.num_layers - 1 else 0.0
    kernel = _kernel(
        gpu,
        precision=task.variant.precision,
        merge=spec.layer_merge(piece.layer),
        backward=gradients is not None,
        drops=rate > 0,
        hidden=spec.hidden_size,
        directions=spec.directions,
        output_pitch=arrays.output.pitch,
    )
    blocks = ceil_div(piece.rows, _THREADS // 32)
    fixed = _FIXED.pack(
        piece.layer,
        task.sequences,
        task.rows,
        piece.first_step,
        piece.steps,
        noise.threshold(rate),
        1 / (1 - rate),
    )
    y = arrays.y.origin(piece) if gradients is None or spec.layer_merge(piece.layer) == "mul" else NOWHERE
    doutput = NOWHERE if gradients is None else source.origin(piece)
    places = NOISE_KEY, *map(Place, ("lengths", "offsets", "callers")), y, doutput, target.origin(piece)
    script.launch([(kernel, min(blocks, _BLOCKS_PER_PROCESSOR * gpu.limits.processors))], fixed, places)


@functools.lru_cache(maxsize=64)
def _kernel(gpu: Gpu, **settings: int | str) -> Kernel:
    return gpu.kernel("link.cu", settings, "link_rows", _THREADS)
