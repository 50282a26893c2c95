"""`Params`: weights as a pytree."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cuprnn import _arrays
from cuprnn._layout import layout_of
from cuprnn.spec import Spec
from cuprnn.weights import Weights


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Params:
    """Parameters, or their gradients: a pytree whose one leaf is `flat`.

    Attributes:
        spec: The function that they define. Static under `jit`.
        flat: Every parameter, laid out as `Weights.flat` is.
    """

    spec: Spec = field(metadata={"static": True})
    flat: jax.Array

    @classmethod
    def from_weights(cls, w: Weights) -> "Params":
        """A copy of `w` on JAX's default device."""
        if not isinstance(w, Weights):
            raise TypeError(f"w must be cuprnn.Weights, from init or load; got {type(w).__name__}")
        return cls(w.spec, jnp.array(_arrays.to_host(w.flat), _usable(w.dtype)))

    def to_weights(self) -> Weights:
        """A copy on the CPU, for `cuprnn.save` or the functional API."""
        return Weights(self.spec, np.array(self.flat))

    def __getitem__(self, name: str) -> jax.Array:
        """One parameter, under PyTorch's name."""
        slot = layout_of(self.spec).slots[name]
        return self.flat[slot.offset : slot.end].reshape(slot.shape)


def init(
    key: jax.Array, cell: str, input_size: int, hidden_size: int, *, dtype: Any = "float32", **spec: Any
) -> Params:
    """`cuprnn.init` with a PRNG key in place of the seed and the device. It works under `jit`."""
    function, dtype = Spec(cell, input_size, hidden_size, **spec), _usable(_arrays.as_dtype(dtype))
    slots, size = layout_of(function)
    bound = hidden_size**-0.5
    flat = jax.random.uniform(key, (size,), _arrays.accumulator(dtype), -bound, bound).astype(dtype)
    for name, slot in slots.items():
        if not name.startswith(("weight", "bias")):
            flat = flat.at[slot.offset : slot.end].set(name.startswith("ln_") and "bias" not in name)
    return Params(function, flat)


def _usable(dtype: _arrays.DType) -> _arrays.DType:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(f"JAX would round {dtype} to float32. Turn on jax_enable_x64, or use float32")
    return dtype
