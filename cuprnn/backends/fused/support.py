"""Which weights the kernels can run at all."""

from cuprnn.backends.fused import gpu as gpus
from cuprnn.weights import Weights

_OLDEST_ARCHITECTURE = 80


def weights_refusal(w: Weights) -> str | None:
    if w.dtype.itemsize == 8:
        return "it has no float64"
    if w.spec.proj_size:
        return "it has no projection (proj_size)"
    if w.device != "cpu" and (architecture := gpus.named(w.device).architecture) < _OLDEST_ARCHITECTURE:
        return f"it needs compute capability 8.0 or later, and this GPU has {architecture / 10}"
    return None
