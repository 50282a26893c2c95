"""A graph as stages of loops over memory, for back ends that generate code.

A `Store` computes one matrix. Element-wise work, slices, transposes and broadcasts are fused into the store
that uses them. GEMMs, reductions and concatenations go through memory. The stores of a stage do not depend on
each other.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from cuprnn._compiler import graph
from cuprnn._compiler.graph import Name, Node, Shape

_THROUGH_MEMORY = ("matmul", "concatenate", *graph.REDUCTIONS)


class View(NamedTuple):
    """A matrix in a buffer. Distances count elements."""

    buffer: Name
    offset: int
    strides: tuple[int, int]
    wide: bool = True  # in the type of the arithmetic; otherwise in that of the weights

    def moved(self, axis: int, distance: int) -> "View":
        return self._replace(offset=self.offset + distance * self.strides[axis])

    @property
    def transposed(self) -> "View":
        return self._replace(strides=self.strides[::-1])


class Store(NamedTuple):
    """`target` = `node`. Below `node`, the nodes in `sources` are read from memory, and the others computed.

    If `node` is not among them, it may be a GEMM, whose factors both are, or a reduction.
    """

    node: Node
    target: View
    sources: dict[Node, View]

    @property
    def kind(self) -> str:
        """ "matmul", one of `graph.REDUCTIONS`, or "map"."""
        op = self.node.op
        return op if op in _THROUGH_MEMORY and self.node not in self.sources else "map"


def without_variance(roots: Iterable[Node], one_pass: bool = False) -> list[Node]:
    """Variances as sums. E[a²] − E[a]² saves a pass, but cancels: a half type's rounding hides that."""

    def rule(node: Node) -> Node:
        if node.op != "variance":
            return node
        values, axis = node.args[0], node.attribute
        mean = graph.mean(values, axis)
        if one_pass:
            return graph.apply("maximum", graph.mean(values * values, axis) - mean * mean, 0)
        return graph.mean((values - mean) * (values - mean), axis)

    return graph.rewrite(roots, rule=rule)


Allocate = Callable[[Shape, bool], View]
"""`(shape, wide)` gives room for an intermediate matrix."""


class Lowering:
    """Collects stores, and sorts them into stages.

    Args:
        known: What is in memory already. Other inputs, and draws, are left for the generated code.
        narrow_factors: GEMMs take their factors in the weights' type.
    """

    def __init__(self, known: Mapping[Node, View], allocate: Allocate, narrow_factors: bool = False) -> None:
        self._allocate, self._narrow_factors = allocate, narrow_factors
        self._stored = {node: (view, 0) for node, view in known.items()}  # with the first stage to see it
        self._factors: dict[Node, tuple[View, int]] = {}
        self._stores: list[tuple[int, Store]] = []

    @property
    def stages(self) -> list[list[Store]]:
        ordered = sorted(self._stores, key=lambda pair: pair[0])
        return [[store for _, store in group] for _, group in itertools.groupby(ordered, lambda p: p[0])]

    @property
    def known(self) -> dict[Node, View]:
        """What is in memory after the stages."""
        return {node: view for node, (view, _) in (self._factors | self._stored).items()}

    def store(self, node: Node, target: View) -> int:
        """Have `node` written to `target`. Returns the first stage that sees it there."""
        is_new = node not in self._stored
        if is_new and node.op == "concatenate":
            parts = graph.parts_of(node)
            return max(self.store(part, target.moved(node.attribute, start)) for start, part in parts)
        if is_new and node.op == "transpose":
            return self.store(node.args[0], target.transposed)
        if is_new and node.op == "matmul":
            factors = {arg: self._factor(arg) for arg in node.args}
            sources = {arg: view for arg, (view, _) in factors.items()}
            stage = max(ready for _, ready in factors.values())
        else:
            sources, stage = self._sources(node.args if is_new and node.op in graph.REDUCTIONS else [node])
        self._stores.append((stage, Store(node, target, sources)))
        return stage + 1

    def factor(self, node: Node) -> View:
        """Where a GEMM can read `node`."""
        return self._factor(node)[0]

    def in_place(self, node: Node) -> View | None:
        """The same, if that takes no copy."""
        found = self._view(node)
        return found[0] if found else None

    def sources(self, nodes: Iterable[Node]) -> dict[Node, View]:
        """What element-wise code for these nodes reads from memory."""
        return self._sources(nodes)[0]

    def _sources(self, roots: Iterable[Node]) -> tuple[dict[Node, View], int]:
        roots = list(roots)
        edge = {node for node in graph.walk(roots) if node in self._stored or node.op in _THROUGH_MEMORY}
        found = {node: self._in_memory(node) for node in graph.walk(roots, edge) if node in edge}
        ready = max((ready for _, ready in found.values()), default=0)
        return {node: view for node, (view, _) in found.items()}, ready

    def _in_memory(self, node: Node) -> tuple[View, int]:
        if node not in self._stored:
            target = self._allocate(node.shape, True)
            self._stored[node] = target, self.store(node, target)
        return self._stored[node]

    def _factor(self, node: Node) -> tuple[View, int]:
        if found := self._view(node):
            return found
        if node.op == "transpose":
            view, ready = self._factor(node.args[0])
            return view.transposed, ready
        target = self._allocate(node.shape, not self._narrow_factors)
        self._factors[node] = target, self.store(node, target)
        if target.wide:  # nothing was rounded, so other code may read it too
            self._stored[node] = self._factors[node]
        return self._factors[node]

    def _view(self, node: Node) -> tuple[View, int] | None:
        """Where a GEMM can read it without a copy."""
        if node in self._factors:
            return self._factors[node]
        if node in self._stored and not (self._narrow_factors and self._stored[node][0].wide):
            return self._stored[node]
        if node.op in ("slice", "transpose") and (found := self._view(node.args[0])):
            view, ready = found
            return view.moved(*node.attribute) if node.op == "slice" else view.transposed, ready
        return None
