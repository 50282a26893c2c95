"""What `apply` and `step` take, checked while JAX traces."""

import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from cuprnn import _arrays
from cuprnn._arguments import check_seed
from cuprnn._core.call import Call, Options, check_first_step
from cuprnn._core.given import as_buffer, check_names, is_number
from cuprnn._core.state import parts_of
from cuprnn._steps import given_of, has_noise, state_shapes
from cuprnn.backends.interface import Rates
from cuprnn.jax import _sharding
from cuprnn.jax._operands import Like, Operands, Settings
from cuprnn.packing._packed import batch_of_lengths
from cuprnn.spec import Spec, cell_name
from cuprnn.weights import Weights, size_of

Seed: TypeAlias = jax.Array | int


def checked(
    spec: Spec, flat: jax.Array | Like, x: jax.Array, state: object, options: Options, is_step: bool = False
) -> tuple[Rates, Operands]:
    """The rates that act, and the arrays. The functional API's own checks run on stand-ins for those."""
    lengths, passed = options.lengths, (*parts_of(state, "state", spec), options.mask, options.reset)
    *states, mask, reset = (None if each is None else jnp.asarray(each) for each in passed)
    if flat.shape != (size_of(spec),):
        raise ValueError(
            f"flat must be a contiguous vector of shape ({size_of(spec)},); got shape {flat.shape}"
        )
    dtype, h = _arrays.as_dtype(flat.dtype), states[0]
    w = cast(Weights, SimpleNamespace(spec=spec, flat=_stand_in(flat), dtype=dtype, device="cpu"))
    check_names(options.given, given_of(spec), cell_name(spec))
    given = {name: _as_given(name, (options.given or {})[name], dtype) for name in given_of(spec)}
    x_like, parts, others = jax.tree.map(
        _stand_in, (x, states, {"mask": mask, "reset": reset, "given": given})
    )
    if h is not None and h.dtype == _arrays.accumulator(dtype):  # h may be float32
        parts[0] = _stand_in(Like(h.shape, dtype))
    call = Call("train", w, x_like, parts, options._replace(**others), is_step)
    call.check_again(w, options, call.steps)
    if call.is_exact and h is not None and h.dtype == dtype and _is_carried(h):
        raise TypeError(
            f"this loop carries h in {dtype}, which would round it at every call, so a slow unit sticks. "
            "Start the loop from h.astype('float32')"
        )
    if lengths is not None:
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(lengths)):
            lengths = jnp.asarray(lengths)
        is_traced = isinstance(lengths, jax.core.Tracer)
        batch_of_lengths(_stand_in(lengths) if is_traced else jax.device_get(lengths), call.steps, call.size)
        lengths = jnp.asarray(lengths, jnp.int32)
    flat_states = tuple(map(_flattened, states, state_shapes(spec)))
    return call.operator.rates, Operands(flat, x, flat_states, tuple(given.values()), lengths, mask, reset)


def as_asked(settings: Settings, operands: Operands, shown: Sequence[jax.Array]) -> Any:
    """y, or those of the flat outputs that were asked for by name."""
    outputs = settings.operator("cpu", False, operands).outputs
    return tuple(each.from_buffer(shown[each.index]) for each in outputs) or shown[0]


def with_axes(spec: Spec, states: Sequence[jax.Array]) -> list[jax.Array]:
    """Flat states as the caller has them."""
    pairs = zip(states, state_shapes(spec), strict=True)
    return [state.reshape(*state.shape[:-1], *own) for state, own in pairs]


def _flattened(state: jax.Array | None, own: tuple[int, ...]) -> jax.Array | None:
    return state if state is None or len(own) == 1 else jax.lax.collapse(state, state.ndim - len(own))


def _as_given(name: str, value: Any, dtype: _arrays.DType) -> jax.Array:
    """A number takes the weights' type, also where `jit` has traced it."""
    if is_number(value):
        return jnp.asarray(as_buffer(name, value, dtype, "cpu"))
    array = jnp.asarray(value)
    return array.astype(dtype) if array.weak_type and jnp.issubdtype(array.dtype, jnp.floating) else array


def _stand_in(array: jax.Array | Like) -> np.ndarray:
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def _is_carried(array: Any) -> bool:
    """Whether it is known to be in a loop's carry. If not, JAX still refuses the h that comes back wider."""
    try:
        frame = array._trace.frame
        kind, names = frame.debug_info.traced_for, frame.debug_info.arg_names
        first, own = (re.split(r"\W", names[index])[0] for index in (0, frame.invars.index(array.val)))
    except (AttributeError, TypeError, ValueError):
        return False
    return kind in ("fori_loop", "while_body") or (kind == "scan" and own == first)


def full_size(part: jax.Array | None, like: Like) -> jax.Array | None:
    """A checked part of a state in the form of the final one."""
    if part is None:
        return None
    if part.size != like.size:  # the gradient is a sum, which a half type would spoil
        part = part.astype(_arrays.accumulator(like.dtype))
    return jnp.broadcast_to(part, like.shape).astype(like.dtype)


def with_seed(
    operands: Operands, spec: Spec, seed: Seed | None, first_step: jax.Array | int, has_masks: bool
) -> Operands:
    """With the seed and the first step too, if anything is drawn."""
    if isinstance(first_step, jax.Array):
        if first_step.shape or not jnp.issubdtype(first_step.dtype, jnp.integer):
            raise TypeError(f"first_step must be one integer; got {first_step.dtype}{list(first_step.shape)}")
        first: jax.Array | None = first_step.astype(jnp.int32)
    else:
        first = jnp.int32(first_step) if check_first_step(first_step) else None
    if not has_masks and not has_noise(spec):
        return operands
    if seed is None:
        raise ValueError(f"{cell_name(spec)} has noise, which needs a seed: pass seed=key")
    words = _seed_words(seed)
    for axis in _sharding.only_in([operands.x], words):  # or all shards would draw the same
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        words = jax.random.key_data(jax.random.fold_in(key, jax.lax.axis_index(axis)))
    return operands._replace(seed=words, first_step=first)


def _seed_words(seed: Seed) -> jax.Array:
    if not isinstance(seed, jax.Array):
        return jnp.asarray(np.array(divmod(check_seed(seed), 1 << 32)[::-1], np.uint32))
    if seed.shape == () and jnp.issubdtype(seed.dtype, jnp.integer):
        high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
        return jnp.stack([seed, high]).astype(jnp.uint32)
    return jax.random.bits(seed, (2,), jnp.uint32)
