"""`Stepper`: one inference step of a whole stack in one launch. `cuprnn.layers.Stream` runs on it."""

import struct

from cuprnn._arrays import Array
from cuprnn.backends.fused import gpu as gpus
from cuprnn.backends.fused.parameters import PLACES_FORMAT, matrices_of, places_of
from cuprnn.backends.fused.support import kind_refusal
from cuprnn.backends.fused.variant import ceil_div, variant_of
from cuprnn.weights import Weights

_THREADS, _WIDTH = 128, 2
# `Arguments` in step.cu.
_CALL = struct.Struct("2P")
_FIXED = struct.Struct(f"5P3q{PLACES_FORMAT}f4x")
# Each sequence reads the weights for itself. Past this many reads, matrix products are faster.
_MOST_WEIGHT_READS = 1 << 26


def refusal(w: Weights, batch_size: int) -> str | None:
    """Why a `Stepper` cannot run these weights, or `None` if it can."""
    if reason := kind_refusal(w.device, w.spec, w.dtype):
        return reason
    if w.spec.layer_norm:
        return "it has no layer norm"
    if batch_size * w.flat.size > _MOST_WEIGHT_READS or _blocks(w, 1) > _resident_blocks(w):
        return "it is for small batches and layers"
    return None


class Stepper:
    """Calling it with x (B, I) returns y (B, H), and moves h and c (L, B, H) on in place."""

    def __init__(self, w: Weights, h: Array, c: Array | None) -> None:
        spec, gpu = w.spec, gpus.named(w.device)
        layers, sequences, _ = h.shape
        settings = variant_of(spec, w.dtype, False, "infer").settings()
        settings |= {"inputs": spec.input_size, "width": _WIDTH}
        self._kernel = gpu.kernel("step.cu", settings, "step", _THREADS, cooperative=True)
        self._blocks = min(_blocks(w, sequences), _resident_blocks(w))
        self._gpu, self._y_shape, self._dtype = gpu, h.shape[1:], w.dtype
        self._next_y: tuple[Array, int | None] = None, None

        self._arrays = h, c, gpu.empty((layers + 1, *h.shape[1:]), w.dtype), gpu.xp.zeros(1, "int64"), w.flat
        weight_ih = matrices_of(spec, 0).weight_ih
        self._fixed = _FIXED.pack(
            *map(gpu.address, self._arrays),
            layers,
            sequences,
            -1 if weight_ih is None else weight_ih,
            *places_of(spec, 0),
            spec.cell_clip or 0,
        )

    def __call__(self, x: Array) -> Array:
        gpu = self._gpu
        stream, (y, made_on) = gpu.stream(), self._next_y
        if made_on != stream:  # memory belongs to a stream
            y = gpu.empty(self._y_shape, self._dtype)
        self._kernel(self._blocks, _CALL.pack(gpu.address(x), gpu.address(y)) + self._fixed, stream)
        self._next_y = gpu.empty(self._y_shape, self._dtype), stream  # while the kernel runs
        return y


def _blocks(w: Weights, sequences: int) -> int:
    return ceil_div(sequences * ceil_div(w.spec.hidden_size, _WIDTH), _THREADS // 32)


def _resident_blocks(w: Weights) -> int:
    """Two fit on a processor even if every thread takes all the registers it may."""
    return 2 * gpus.named(w.device).limits.processors
