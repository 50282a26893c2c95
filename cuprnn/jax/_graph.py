"""A cell's graph and its noise in `jax.numpy`."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import DType
from cuprnn._compiler.evaluate import Evaluator
from cuprnn._compiler.graph import Node
from cuprnn._compiler.operations import ELEMENTWISE
from cuprnn.backends import noise


class JaxEvaluator(Evaluator):
    """It computes in at least float32, and multiplies matrices in the weights' `dtype`, as the kernels do."""

    def __init__(self, roots: Iterable[Node], dtype: DType, tf32: bool) -> None:
        super().__init__(roots, jnp, _arrays.accumulator(dtype), special=_SPECIAL)
        self._narrow = dtype
        self._precision = "default" if tf32 or dtype.itemsize == 2 else "highest"
        self._tf32 = tf32

    def _structural(self, node: Node, args: list[Any]) -> Any:
        if node.op != "matmul":
            return super()._structural(node, args)
        left, right = (array.astype(self._narrow) for array in args)
        return jnp.matmul(left, right, precision=self._precision, preferred_element_type=self._dtype)

    def _einsum(self, subscripts: str, *arrays: Any) -> Any:
        # Not in a half type: an index may pass through it.
        return jnp.einsum(subscripts, *arrays, precision="default" if self._tf32 else "highest")


def _with_our_slopes(name: str) -> Callable[..., Any]:
    """An operation with the derivative that the operator gives it. JAX's differs at a kink."""

    def compute(op: str, *arrays: Any) -> Any:
        return ELEMENTWISE[op].compute(jnp, *arrays)

    def tangent(arrays: Any, tangents: Any) -> Any:
        y, gradients = operation(*arrays), ELEMENTWISE[name].gradients
        assert gradients is not None
        return y, sum(gradients(compute, each, y, *arrays)[index] for index, each in enumerate(tangents))

    operation = jax.custom_jvp(lambda *arrays: compute(name, *arrays))
    operation.defjvp(tangent)
    return operation


_SPECIAL = {name: _with_our_slopes(name) for name in ("abs", "maximum", "minimum", "power")}
_SPECIAL |= {"sigmoid": jax.nn.sigmoid, "stop_gradient": jax.lax.stop_gradient}


def uniform(leaf: Node, size: int, seed: jax.Array, member: object, layer: int, step: object) -> jax.Array:
    """(size, width): the values that `noise.drawn` gives a "uniform" leaf at one step."""
    purpose, first_column = leaf.attribute
    key = noise.mix(noise.mix(_Words(seed[0]) ^ noise.GOLDEN) ^ seed[1]) ^ noise.mix(_Words(member))
    stream = noise.stream_of(key, layer, 0, purpose)
    rows = noise.mix(noise.mix(stream ^ (0 if step is None else step)) + np.arange(size)[:, None])
    words = noise.mix(rows + _Words(first_column + np.arange(leaf.width)[None]) * noise.GOLDEN)
    return ((words.array >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


def _on_words(operation: Callable[[Any, Any], Any]) -> Callable[["_Words", Any], "_Words"]:
    return lambda self, other: _Words(operation(self.array, _Words(other).array))


class _Words:
    """A uint32 array that `noise.mix` can take. JAX's own refuses a Python int beyond 2**31."""

    def __init__(self, value: Any) -> None:
        value = np.uint32(value) if isinstance(value, int) else value
        self.array: Any = value.array if isinstance(value, _Words) else jnp.asarray(value, jnp.uint32)

    __add__ = _on_words(operator.add)
    __and__ = _on_words(operator.and_)
    __mul__ = _on_words(operator.mul)
    __rshift__ = _on_words(operator.rshift)
    __xor__ = _on_words(operator.xor)
