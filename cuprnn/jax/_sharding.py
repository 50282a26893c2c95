"""The types that JAX gives arrays on a mesh, as far as a pass needs them."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def alike(arrays: Sequence[Any]) -> list[Any]:
    """The arrays, whole on each device, and within `shard_map` all varying along the same axes.

    The gradient of that cast is what sums the shards' gradients of the weights.
    """
    arrays = list(map(_whole, arrays))
    axes = frozenset().union(*map(_varying, arrays))
    return [_made_varying(array, _in_order(axes - _varying(array))) for array in arrays]


def placed_as(avals: Sequence[Any], like: jax.ShapeDtypeStruct) -> Any:
    """The type of a result that lies on the mesh as `alike`'s arrays do."""
    aval = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    whole = NamedSharding(aval.sharding.mesh, PartitionSpec())
    return aval.update(shape=like.shape, dtype=like.dtype, weak_type=False, sharding=whole)


def only_in(array: Any, other: Any) -> tuple[Any, ...]:
    """The axes of `shard_map` along which the first varies, and the second does not."""
    return _in_order(_varying(array) - _varying(other))


def _in_order(axes: frozenset[Any]) -> tuple[Any, ...]:
    return tuple(sorted(axes, key=str))


def _whole(array: Any) -> Any:
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):  # only explicit axes show in a type; XLA gathers along the others
        return array
    return _reshard()(array, NamedSharding(sharding.mesh, PartitionSpec()))


def _reshard() -> Any:
    if hasattr(jax.sharding, "reshard"):
        return jax.sharding.reshard
    from jax.experimental.shard import reshard

    return reshard


def _varying(array: Any) -> frozenset[Any]:
    aval = jax.typeof(array)
    return frozenset(aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma)


def _made_varying(array: Any, axes: tuple[Any, ...]) -> Any:
    if not axes:
        return array
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(array, axes, to="varying")
    return jax.lax.pvary(array, axes)  # type: ignore[attr-defined]
