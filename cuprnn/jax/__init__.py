"""cuprnn's layers as a JAX function, under `jit`, `grad` and `vmap`, on the CPU and the GPU."""

from cuprnn._public import claim_classes as _claim_classes
from cuprnn.jax._apply import apply
from cuprnn.jax._params import Params, init

__all__ = ["Params", "apply", "init"]
_claim_classes(__name__)
