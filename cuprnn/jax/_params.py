"""`Params`: weights as a pytree, and the way to and from a dict of named arrays."""

import contextlib
import functools
import json
from collections.abc import KeysView, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from cuprnn import _arrays, weights
from cuprnn._compiler.nesting import flattened
from cuprnn._compiler.stored import Limits
from cuprnn._layout import layout_of
from cuprnn.cells import Cell
from cuprnn.spec import Spec, plain_fields, restored_fields, same_function
from cuprnn.stack import refuse_stack
from cuprnn.weights import Weights


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Params:
    """Parameters, or their gradients: a pytree whose one leaf is `flat`. `dict(params)` has them by name.

    Attributes:
        spec: The function that they define. Static under `jit`.
        flat: Every parameter, laid out as `Weights.flat` is.
    """

    spec: Spec = field(metadata={"static": True})
    flat: jax.Array

    @classmethod
    def from_weights(cls, w: Weights) -> "Params":
        """A copy of `w` on JAX's default device."""
        refuse_stack(w, "cuprnn.jax.Params.from_weights")
        if not isinstance(w, Weights):
            raise TypeError(f"w must be cuprnn.Weights, from init or load; got {type(w).__name__}")
        return cls(w.spec, jnp.array(_arrays.to_host(w.flat), _usable(w.dtype)))

    @classmethod
    def from_dict(cls, arrays: Mapping[str, ArrayLike], spec: Spec) -> "Params":
        """The inverse of `dict(params)`. It may be traced and differentiated."""
        parts = [part.reshape(*_members(spec), -1) for part in checked_arrays(arrays, spec).values()]
        return cls(spec, jnp.concatenate(parts, axis=-1).reshape(-1) if parts else jnp.zeros(0, "float32"))

    def to_weights(self) -> Weights:
        """A copy on the CPU, for `cuprnn.save` or the functional API."""
        return Weights(self.spec, np.array(self.flat))

    def keys(self) -> KeysView[str]:
        """The parameters' names, which are those of `Weights`."""
        return layout_of(self.spec).slots.keys()

    def __getitem__(self, name: str) -> jax.Array:
        """One parameter. An ensemble's has a leading axis E, after any that `vmap` has stacked."""
        layout = layout_of(self.spec)
        slot, leading = layout.slots[name], (*self.flat.shape[:-1], *_members(self.spec))
        part = self.flat.reshape(*leading, layout.size)[..., slot.offset : slot.end]
        return part.reshape((*leading, *slot.shape))


def init(
    key: jax.Array,
    cell: str | Cell,
    input_size: int,
    hidden_size: int,
    *,
    dtype: DTypeLike = "float32",
    **spec: Any,
) -> Params:
    """`cuprnn.init` with a PRNG key in place of the seed and the device. It works under `jit` and `vmap`."""
    function, dtype = Spec(cell, input_size, hidden_size, **spec), _usable(_arrays.as_dtype(dtype))
    (slots, size), bound = layout_of(function), weights.initial_bound(function)
    shape = *_members(function), size
    flat = jax.random.uniform(key, shape, _arrays.accumulator(dtype), -bound, bound).astype(dtype)
    for name, value in weights.fixed_values(function).items():
        flat = flat.at[..., slots[name].offset : slots[name].end].set(value)
    flat = flat.reshape(-1)
    if not weights.has_initializer(function):
        return Params(function, flat)
    seed = jax.random.bits(jax.random.fold_in(key, 1), (4,), jnp.uint32)
    initialized = functools.partial(_initialized, function)
    if isinstance(flat, jax.core.Tracer):
        like = jax.ShapeDtypeStruct(flat.shape, dtype)
        return Params(function, jax.pure_callback(initialized, like, flat, seed, vmap_method="sequential"))
    return Params(function, jnp.asarray(initialized(flat, seed)))


def is_dict(params: object) -> TypeGuard[Mapping[str, ArrayLike]]:
    return isinstance(params, Mapping) and not isinstance(params, Weights)


def as_params(params: object, spec: Spec | None) -> Params:
    """The first argument of `apply`."""
    if is_dict(params):
        return Params.from_dict(params, spec)  # type: ignore[arg-type]
    refuse_stack(params, "cuprnn.jax.Params.from_weights")
    if not isinstance(params, Params):
        raise TypeError(
            "params must be cuprnn.jax.Params, or a dict of named arrays together with spec=; "
            f"got {type(params).__name__}. For Weights use Params.from_weights"
        )
    if spec is not None and spec != params.spec:
        raise ValueError(f"spec is {spec}, but params are for {params.spec}; leave it out")
    return params


def checked_arrays(arrays: Mapping[str, ArrayLike], spec: object) -> dict[str, jax.Array]:
    """A dict of named arrays, in the order of the flat vector. Nested dicts stand for names with dots."""
    if not isinstance(spec, Spec):
        raise TypeError(f"a dict of arrays needs spec=, a cuprnn.Spec such as params.spec; got {spec!r}")
    shapes, arrays = weights.shapes_of(spec), dict(flattened(arrays))
    missing, unknown = ([str(n) for n in a if n not in b] for a, b in ((shapes, arrays), (arrays, shapes)))
    if missing or unknown:
        faults = [f"{how} {', '.join(each)}" for how, each in (("lacks", missing), ("has", unknown)) if each]
        raise ValueError(f"the dict must hold just the parameters of {spec}, but it {' and '.join(faults)}")
    found = {name: jnp.asarray(arrays[name]) for name in shapes}
    for name, array in found.items():
        if array.shape != (shape := shapes[name]):
            hint = "; transpose it" if array.shape[::-1] == shape else ""
            raise ValueError(f"{name} must have shape {shape}; got {array.shape}{hint}")
    if len(dtypes := {array.dtype.name for array in found.values()}) > 1:
        raise TypeError(f"the arrays must all have one dtype; got {' and '.join(sorted(dtypes))}")
    return found


def _members(spec: Spec) -> tuple[int, ...]:
    return (spec.ensemble,) * (spec.ensemble > 0)


def _initialized(spec: Spec, flat: ArrayLike, seed: ArrayLike) -> np.ndarray:
    w = Weights(spec, np.array(flat))
    weights.initialize(w, np.random.default_rng(np.asarray(seed)))
    return np.asarray(w.flat)


def _usable(dtype: _arrays.DType) -> _arrays.DType:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(f"JAX would round {dtype} to float32. Turn on jax_enable_x64, or use float32")
    return dtype


def _register_with_flax() -> None:
    """Its `serialization` knows no pytrees but those that it has been told of."""
    from flax import serialization

    def restored(target: Params, state: dict[str, Any]) -> Params:
        if "spec" in state:  # release 0.1 wrote none
            fields = json.loads(np.asarray(state["spec"], np.uint8).tobytes())
            saved = Spec(**restored_fields(fields, Limits()))
            if not same_function(saved, target.spec):
                raise ValueError(
                    f"{serialization.current_path()} was saved for {saved}, but the target computes another "
                    f"function, {target.spec}. Make the target as the saved model was made"
                )
        return Params(target.spec, serialization.from_state_dict(target.flat, state["flat"]))

    def stored(params: Params) -> dict[str, Any]:
        # As an array, since Orbax and a map over the leaves take no string.
        spec = np.frombuffer(json.dumps(plain_fields(params.spec)).encode(), np.uint8)
        return {"flat": serialization.to_state_dict(params.flat), "spec": spec}

    serialization.register_serialization_state(Params, stored, restored, override=True)


# Flax may be absent, or too old or new for this JAX.
with contextlib.suppress(ImportError, AttributeError):
    _register_with_flax()
