"""cuprnn's layers as JAX functions, under `jit`, `grad`, `vmap` and `shard_map`, on the CPU and the GPU.

_apply        checks the arguments while JAX traces, and brings them into the operator's form
_primitives   forward and backward as primitives, with their rules; `_vmap` has those of `vmap`
_callback     makes the prepared calls on XLA's buffers; on a GPU, through `_memory`
_step         one step without the operator; `_graph` runs the cell's graph in `jax.numpy`
"""

from cuprnn._public import claim_classes as _claim_classes
from cuprnn.jax._apply import apply
from cuprnn.jax._params import Params, init
from cuprnn.jax._step import step

__all__ = ["Params", "apply", "init", "step"]
_claim_classes(__name__)
