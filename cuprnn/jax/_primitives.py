"""Forward and backward as JAX primitives.

`custom_vjp` would not do: under `grad` of `vmap` it hands `vmap` one backward for each mapped call, with a
gradient of the weights for each. A primitive's own rule folds the calls into one batch first.

To differentiate `FORWARD` is to run it with a tape, and to follow it with `TANGENT`. That stands for the
linear map from the arguments' tangents to the results', and only its transpose, `BACKWARD`, can run.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from cuprnn._errors import Unsupported
from cuprnn.jax import _callback, _sharding, _vmap
from cuprnn.jax._operands import (
    Need,
    Operands,
    Settings,
    gradients_like,
    likely_devices,
    results_like,
    tape_like_on,
)


class Operation:
    """A primitive whose arguments and results are pytrees. Its first argument is `Operands`.

    Args:
        like: `(*arguments, **static)` gives the shapes and types of the results.
        run: `(platform, *arguments, **static)` gives the results.
        mapped: `(size, is_mapped, *arguments, **static)` gives them for arguments with a leading axis.
    """

    def __init__(self, name: str, like: Callable[..., Any], run: Any, mapped: Any) -> None:
        self._like, self._run, self._mapped = like, run, mapped
        self.primitive = primitive = Primitive(f"cuprnn_{name}")
        primitive.multiple_results = True
        primitive.def_abstract_eval(self._abstract)
        primitive.def_impl(self._eagerly)
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = _refuse
        for platform in ("cpu", "cuda"):
            mlir.register_lowering(
                primitive, mlir.lower_fun(functools.partial(self._lower, platform)), platform
            )

    def __call__(self, *arguments: Any, **static: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        found = self.primitive.bind(*_sharding.alike(leaves), tree=tree, **static)
        return jax.tree.unflatten(jax.tree.structure(self._like(*arguments, **static)), found)

    def _abstract(self, *avals: Any, tree: Any, **static: Any) -> list[Any]:
        results = jax.tree.leaves(self._like(*tree.unflatten(avals), **static))
        return [_sharding.placed_as(avals, result) for result in results]

    def _eagerly(self, *leaves: Any, **static: Any) -> Any:
        with jax.disable_jit(False):
            return _compiled(self.primitive, tuple(static.items()), *leaves)

    def _lower(self, platform: str, *leaves: Any, tree: Any, **static: Any) -> list[Any]:
        return jax.tree.leaves(self._run(platform, *tree.unflatten(leaves), **static))

    def _batch(self, leaves: Any, axes: Any, *, tree: Any, **static: Any) -> tuple[list[Any], list[int]]:
        pairs = list(zip(_sharding.alike(leaves), axes, strict=True))
        leaves = [leaf if axis is None else jax.numpy.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
        size = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
        is_mapped = tree.unflatten([axis is not None for axis in axes])
        found = jax.tree.leaves(self._mapped(size, is_mapped, *tree.unflatten(leaves), **static))
        return found, [0] * len(found)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(primitive: Primitive, static: Any, *leaves: Any) -> Any:
    return primitive.bind(*leaves, **dict(static))


def forward(settings: Settings, operands: Operands, need: Need | None = None) -> Any:
    """y with the further outputs, the final states and, if gradients are needed, a tape."""
    tape_like = None if need is None else tape_like_on(likely_devices(), settings, operands)
    return FORWARD(operands, settings=settings, need=need, tape_like=tape_like)


def _refuse(*arguments: Any, **static: Any) -> NoReturn:
    raise Unsupported(
        "cuprnn.jax.apply has a first gradient in reverse mode only: no JVP, and no gradient of a gradient. "
        "For those, run cuprnn.jax.step in a jax.lax.scan"
    )


def _differentiate(leaves: Any, tangents: Any, *, tree: Any, settings: Settings, need: Any, **_: Any) -> Any:
    if need is not None:
        _refuse()
    (operands,) = tree.unflatten(leaves)
    (moved,) = tree.unflatten([None if type(each) is ad.Zero else each for each in tangents])
    weights, x, states = (bool(jax.tree.leaves(part)) for part in moved[:3])
    need = Need(weights, x, states, tuple(each is not None for each in moved.given))
    *results, tape = forward(settings, operands, need if settings.has_gradient else None)
    found = TANGENT(operands, tape, moved[:4], settings=settings, need=need)
    return jax.tree.leaves(results), jax.tree.leaves(found)


def _transpose(cotangents: Any, *leaves: Any, tree: Any, settings: Settings, need: Need) -> list[Any]:
    if not settings.has_gradient:
        raise Unsupported("the expectation of zoneout has no gradient. Pass a seed, or set zoneout to 0")
    operands, tape, (_, _, moved_states, _) = tree.unflatten(leaves)
    present, count = (
        tuple(None if type(each) is ad.Zero else each for each in cotangents),
        len(operands.states),
    )
    dw, dx, dstates, dgiven = BACKWARD(
        operands, tape, (present[:-count], present[-count:]), settings=settings, need=need
    )
    dstates = [part for part, moved in zip(dstates or (), moved_states, strict=False) if moved is not None]
    found = [None] * len(jax.tree.leaves((operands, tape))) + jax.tree.leaves((dw, dx, dstates, dgiven))
    return [part if ad.is_undefined_primal(leaf) else None for part, leaf in zip(found, leaves, strict=True)]


FORWARD = Operation(
    "forward",
    lambda operands, *, settings, need, tape_like: (*results_like(settings, operands), tape_like),
    lambda platform, operands, *, need, **static: _callback.forward(platform, operands, **static),
    lambda *arguments, tape_like, **static: _vmap.forward(forward, *arguments, **static),
)
BACKWARD: Operation = Operation(
    "backward",
    lambda operands, *_, settings, need: gradients_like(settings, need, operands),
    _callback.backward,
    lambda *arguments, **static: _vmap.backward(forward, BACKWARD, *arguments, **static),
)
TANGENT = Operation(
    "tangent", lambda operands, *_, settings, need: results_like(settings, operands), _refuse, _refuse
)
ad.primitive_jvps[FORWARD.primitive] = _differentiate
ad.primitive_transposes[TANGENT.primitive] = _transpose
