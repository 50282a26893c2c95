"""Running a graph as array code."""

import string
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cuprnn._arrays import Array
from cuprnn._compiler import graph
from cuprnn._compiler.graph import Node
from cuprnn._compiler.operations import COMPARISONS, ELEMENTWISE


class Evaluator:
    """Computes some nodes from others, any number of times.

    Args:
        roots: What to compute.
        xp: NumPy, CuPy, or a module that has their functions.
        dtype: The type of the arithmetic.
        given: Nodes whose values every call brings. Inputs and draws need not be listed.
        special: Functions of arrays that replace some element-wise operations.

    Attributes:
        leaves: The nodes that a call has to bring.
    """

    def __init__(
        self,
        roots: Iterable[Node],
        xp: Any,
        dtype: Any,
        given: Iterable[Node] = (),
        special: Mapping[str, Callable[..., Array]] = {},
    ) -> None:
        self._roots, self._xp, self._dtype, self._special = list(roots), xp, dtype, special
        given = set(given)
        nodes = graph.walk(self._roots, given)
        self.leaves = [node for node in nodes if node in given or node.op in ("input", *graph.DRAWS)]
        self._constants = {n: self._constant(n) for n in nodes if n.op in ("constant", "array")}
        known = {*self.leaves, *self._constants}
        self._operations = [node for node in nodes if node not in known]

    def __call__(
        self, leaves: Mapping[Node, Array], rows: int = 1, sizes: Mapping[str, int] = {}
    ) -> list[Array]:
        """The roots, with `rows` for any named size that is not in `sizes`. They may be read-only views."""
        values = self._constants | dict(leaves)

        def shape_of(node: Node) -> tuple[int, ...]:
            return tuple(sizes.get(size, rows) if isinstance(size, str) else size for size in node.shape)

        def whole(node: Node) -> Array:
            if values[node].shape == node.shape:
                return values[node]
            shape = shape_of(node)
            return values[node] if values[node].shape == shape else self._xp.broadcast_to(values[node], shape)

        for node in self._operations:
            if node.op in ELEMENTWISE:
                values[node] = self._elementwise(node.op, [values[arg] for arg in node.args])
            elif node.op == "size":
                values[node] = self._constant(graph.constant(sizes[node.attribute]))
            elif node.op in graph.TENSOR_OPERATIONS:
                values[node] = self._of_tensors(node, list(map(whole, node.args)), shape_of(node))
            else:
                values[node] = self._structural(node, list(map(whole, node.args)))
        return list(map(whole, self._roots))

    def _constant(self, node: Node) -> Array:
        if node.op == "array":
            return self._xp.asarray(graph.values_of(node), dtype=self._dtype)
        return self._xp.full((1,) * len(node.shape), node.attribute, dtype=self._dtype)

    def _elementwise(self, op: str, args: list[Array]) -> Array:
        if op in self._special:
            return self._special[op](*args)
        result = ELEMENTWISE[op].compute(self._xp, *args)
        return self._xp.asarray(result, dtype=self._dtype) if op in COMPARISONS else result

    def _structural(self, node: Node, args: list[Array]) -> Array:
        xp, first = self._xp, args[0]
        match node.op:
            case "slice":
                axis, start = node.attribute
                return first[(*[slice(None)] * axis, slice(start, start + node.shape[axis]))]
            case "concatenate":
                return xp.concatenate(args, axis=node.attribute)
            case "transpose":
                return first.T
            case "matmul":
                return first @ args[1]
            case "sum":
                return _sum(xp, first, node.attribute)
            case "max":
                return xp.max(first, axis=node.attribute, keepdims=True)
            case "variance":
                return xp.var(first, axis=node.attribute, keepdims=True)
        return first  # a broadcast waits until something needs the whole

    def _of_tensors(self, node: Node, args: list[Array], shape: tuple[int, ...]) -> Array:
        xp, axis = self._xp, node.attribute
        match node.op:
            case "iota":
                return xp.arange(shape[axis], dtype=self._dtype).reshape(shape)
            case "permute":
                return xp.transpose(args[0], node.attribute)
            case "flip":
                return xp.flip(args[0], (axis,))
            case "prod":
                return xp.prod(args[0], axis=axis, keepdims=True)
            case "contract":
                inputs = (_letters(arg.shape) for arg in node.args)
                squeezed = (
                    array.reshape([n for n, size in zip(array.shape, arg.shape, strict=True) if size != 1])
                    for array, arg in zip(args, node.args, strict=True)
                )
                return self._einsum(f"{','.join(inputs)}->{_letters(node.shape)}", *squeezed).reshape(shape)
            case "take":
                return args[0][self._places(args[1], axis, args[0].shape)]
            case "scatter":
                total = xp.zeros(shape, self._dtype)
                xp.add.at(
                    total,
                    tuple(xp.broadcast_arrays(args[0], *self._places(args[1], axis, shape))[1:]),
                    args[0],
                )
                return total
        return args[0].reshape(shape)

    def _einsum(self, subscripts: str, *arrays: Array) -> Array:
        return self._xp.einsum(subscripts, *arrays, optimize=True)

    def _places(self, index: Array, axis: int, shape: tuple[int, ...]) -> tuple[Array, ...]:
        """Where `take` reads a table of that shape."""
        xp, ones = self._xp, (1,) * len(shape)
        clamped = xp.asarray(xp.clip(xp.nan_to_num(index), 0, shape[axis] - 1), dtype=xp.int32)
        others = (xp.arange(size).reshape(graph.resized(ones, own, size)) for own, size in enumerate(shape))
        return tuple(clamped if own == axis else each for own, each in enumerate(others))


def _letters(shape: graph.Shape) -> str:
    return "".join(letter for letter, size in zip(string.ascii_letters, shape, strict=False) if size != 1)


def _sum(xp: Any, values: Array, axis: int) -> Array:
    if axis == 0 and xp.__name__ == "numpy":  # down a column NumPy adds one by one, and so loses digits
        return values.sum(axis=0, keepdims=True, dtype="float64").astype(values.dtype)
    return xp.sum(values, axis=axis, keepdims=True)
