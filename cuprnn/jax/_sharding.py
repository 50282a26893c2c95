"""The types that JAX gives arrays on a mesh, as far as a pass needs them."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """The arrays, whole on each device, and within `shard_map` all varying along the same axes.

    The gradient of that cast is what sums the shards' gradients of the weights.
    """
    arrays = list(map(_whole, arrays))
    return [_made_varying(array, only_in(arrays, array)) for array in arrays]


def placed_as(avals: Sequence[Any], like: jax.ShapeDtypeStruct) -> Any:
    """The type of a result that lies on the mesh as `alike`'s arrays do."""
    aval = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    whole = NamedSharding(aval.sharding.mesh, PartitionSpec())
    return aval.update(shape=like.shape, dtype=like.dtype, weak_type=False, sharding=whole)


def only_in(arrays: Sequence[jax.Array], other: jax.Array) -> tuple[Hashable, ...]:
    """The axes of `shard_map` along which some of the arrays vary, and the other does not."""
    return tuple(sorted(frozenset().union(*map(_varying, arrays)) - _varying(other), key=str))


def _whole(array: jax.Array) -> jax.Array:
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):  # only explicit axes show in a type; XLA gathers along the others
        return array
    if hasattr(jax.sharding, "reshard"):
        reshard = jax.sharding.reshard
    else:
        from jax.experimental.shard import reshard  # type: ignore[no-redef]
    return reshard(array, NamedSharding(sharding.mesh, PartitionSpec()))


def _varying(array: jax.Array) -> frozenset[Hashable]:
    aval = jax.typeof(array)
    return frozenset(aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma)


def _made_varying(array: jax.Array, axes: tuple[Hashable, ...]) -> Any:
    if not axes:
        return array
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(array, axes, to="varying")
    return jax.lax.pvary(array, axes)  # type: ignore[attr-defined]
