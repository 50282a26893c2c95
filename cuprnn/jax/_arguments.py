"""What `apply` and `step` take, checked while JAX traces."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cuprnn import _arrays
from cuprnn._arguments import check_seed
from cuprnn._core.call import Call, Options, check_first_step
from cuprnn._core.record import Record
from cuprnn._core.state import parts_of
from cuprnn._steps import has_noise
from cuprnn.jax import _sharding
from cuprnn.spec import Spec, cell_name, check_unchanged
from cuprnn.weights import Weights


def as_jax(value: Any) -> Any:
    return None if value is None else jnp.asarray(value)


def state_parts(state: Any, spec: Spec) -> tuple[Any, ...]:
    return tuple(map(as_jax, parts_of(state, "state", spec)))


def checked_call(spec: Spec, flat: Any, x: Any, states: tuple[Any, ...], options: Options) -> Call:
    """The functional API's own checks, on stand-ins for the arrays."""

    def stand_in(array: Any) -> Any:
        return np.broadcast_to(np.zeros((), array.dtype), array.shape)

    check_unchanged(spec)
    lengths = options.lengths
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(lengths)):
        lengths = jnp.asarray(lengths)
        lengths = stand_in(lengths) if isinstance(lengths, jax.core.Tracer) else np.asarray(lengths)
    x, states, mask, reset = jax.tree.map(stand_in, (x, states, options.mask, options.reset))
    if states[0] is not None and states[0].dtype == _arrays.accumulator(flat.dtype):  # h may be float32
        states = np.broadcast_to(np.zeros((), flat.dtype), states[0].shape), *states[1:]
    w = Weights(spec, np.empty(flat.shape, flat.dtype))
    return Record(
        "train", w, x, states, options._replace(lengths=lengths, mask=mask, reset=reset, seed=0)
    ).call


def full_size(part: Any, like: jax.ShapeDtypeStruct) -> Any:
    """A checked part of a state in the form of the final one."""
    if part is None:
        return None
    if part.size != like.size:  # the gradient is a sum, which a half type would spoil
        part = part.astype(_arrays.accumulator(like.dtype))
    return jnp.broadcast_to(part, like.shape).astype(like.dtype)


def counters(spec: Spec, seed: Any, first_step: Any, has_masks: bool, x: jax.Array) -> tuple[Any, Any]:
    """The seed and the first step as `Operands` holds them. Both are `None` if nothing is drawn."""
    if isinstance(first_step, jax.Array):
        if first_step.shape or not jnp.issubdtype(first_step.dtype, jnp.integer):
            raise TypeError(f"first_step must be one integer; got {first_step.dtype}{list(first_step.shape)}")
    else:
        first_step = check_first_step(first_step) or None
    if not has_masks and not has_noise(spec):
        return None, None
    if seed is None:
        raise ValueError(f"{cell_name(spec)} has noise, which needs a seed: pass seed=key")
    words = _seed_words(seed)
    for axis in _sharding.only_in(x, words):  # or every shard would draw the same for its own sequences
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        words = jax.random.key_data(jax.random.fold_in(key, jax.lax.axis_index(axis)))
    return words, None if first_step is None else jnp.asarray(first_step, jnp.int32)


def _seed_words(seed: Any) -> jax.Array:
    if not isinstance(seed, jax.Array):
        return jnp.asarray(np.array(divmod(check_seed(seed), 1 << 32)[::-1], np.uint32))
    if seed.shape == () and jnp.issubdtype(seed.dtype, jnp.integer):
        high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
        return jnp.stack([seed, high]).astype(jnp.uint32)
    return jax.random.bits(seed, (2,), jnp.uint32)
