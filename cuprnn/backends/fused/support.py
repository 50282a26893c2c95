"""Which layers the kernels can run at all."""

from cuprnn._arrays import DType
from cuprnn.backends.fused import gpu as gpus
from cuprnn.spec import Spec

_OLDEST_ARCHITECTURE = 80


def kind_refusal(device: str, spec: Spec, dtype: DType) -> str | None:
    if dtype.itemsize == 8:
        return "it has no float64"
    if spec.proj_size:
        return "it has no projection (proj_size)"
    if device != "cpu" and (architecture := gpus.named(device).architecture) < _OLDEST_ARCHITECTURE:
        return f"it needs compute capability 8.0 or later, and this GPU has {architecture / 10}"
    return None
