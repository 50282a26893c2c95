"""Running a graph as array code."""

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
        self._constants = {n: self._constant(n) for n in nodes if not n.args and n not in self.leaves}
        self._operations = [node for node in nodes if node.args and node not in given]

    def __call__(self, leaves: Mapping[Node, Array], rows: int = 1) -> list[Array]:
        """The roots, with `rows` for any size that is known only now. They may be read-only views."""
        values = self._constants | dict(leaves)

        def whole(node: Node) -> Array:
            if values[node].shape == node.shape:
                return values[node]
            shape = tuple(rows if isinstance(size, str) else size for size in node.shape)
            return values[node] if values[node].shape == shape else self._xp.broadcast_to(values[node], shape)

        for node in self._operations:
            if node.op in ELEMENTWISE:
                values[node] = self._elementwise(node.op, [values[arg] for arg in node.args])
            else:
                values[node] = self._structural(node, list(map(whole, node.args)))
        return list(map(whole, self._roots))

    def _constant(self, node: Node) -> Array:
        if node.op == "array":
            return self._xp.asarray(graph.values_of(node), dtype=self._dtype)
        return self._xp.full((1, 1), node.attribute, dtype=self._dtype)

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
                span = slice(start, start + node.shape[axis])
                return first[:, span] if axis else first[span]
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


def _sum(xp: Any, values: Array, axis: int) -> Array:
    if axis == 0 and xp.__name__ == "numpy":  # down a column NumPy adds one by one, and so loses digits
        return values.sum(axis=0, keepdims=True, dtype="float64").astype(values.dtype)
    return xp.sum(values, axis=axis, keepdims=True)
