"""Which of a scan's values can leave its loop, by what they depend on."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence

from cuprnn._compiler import graph, tape
from cuprnn._compiler.graph import ROWS, SEQUENCES, Name, Node
from cuprnn._compiler.stages import without_variance
from cuprnn._compiler.step import kind_of

Stores = dict[Name, Node]
"""Arrays by name, with the value of each."""

SUMS = ("sum", "contract", "scatter", "total")
REDUCTIONS = (*SUMS, "max", "prod")

# How often a value changes: never, with the sequence, with x, or with the step before.
FIXED, OF_SEQUENCE, OF_X, IN_LOOP = range(4)
_MOST_VIEWS = 8


class Ranks(dict[Node, int]):
    """How often each node changes. It works them out when it is asked."""

    def __missing__(self, root: Node) -> int:
        for node in graph.walk([root], self):
            if node not in self:
                self[node] = max((self[arg] for arg in node.args), default=_rank_of_leaf(node))
        return self[root]


def _rank_of_leaf(node: Node) -> int:
    kind = kind_of(node)
    if kind in ("given", "parameter", "learned", "rate"):
        return OF_SEQUENCE if node.shape[0] in (ROWS, SEQUENCES) else FIXED
    return OF_X if kind == "x" else IN_LOOP if kind or node.op in graph.DRAWS else FIXED


def canonical(roots: Iterable[Node]) -> list[Node]:
    """With every product a contraction, which is split where a part of it can leave the loop."""
    roots = graph.rewrite(without_variance(roots), rule=_without_matrices)
    roots = graph.rewrite(roots, rule=_without_idle_rows)
    roots = graph.rewrite(roots, rule=functools.partial(_split_by_rank, Ranks()))
    return graph.rewrite(roots, rule=_without_idle_rows)


def feeds_of(roots: Sequence[Node]) -> list[Node]:
    """The values of x that the loop reads: every reduction stays outside, and as little as can be enters."""
    ranks = Ranks()
    inside = [arg for node in graph.walk(roots) if ranks[node] == IN_LOOP for arg in node.args]
    edge = [node for node in (*inside, *roots) if ranks[node] == OF_X]

    def is_source(node: Node) -> bool:
        return ranks[node] == OF_X and node.op in ("input", *REDUCTIONS)

    return tape.cheapest(edge, edge, is_source, lambda node: graph.elements(node.shape))


def invariants_of(roots: Iterable[Node]) -> list[Node]:
    """The largest values below `roots` that are the same at every step, and worth an array."""
    roots, ranks = list(roots), Ranks()

    def is_free(node: Node) -> bool:
        return node.op in ("constant", "iota", "size", *graph.VIEWS) and node.op != "slice"

    found = {node for node in graph.walk(roots) if ranks[node] <= OF_SEQUENCE and not is_free(node)}
    return [node for node in graph.walk(roots, found) if node in found]


class Hoisted:
    """Takes the values that are the same at every step out of some graphs.

    Attributes:
        stores: Those values.
    """

    def __init__(self) -> None:
        self.stores: Stores = {}
        self._leaves: dict[Node, Node] = {}

    def out_of(self, stores: Stores, with_fixed: bool) -> Stores:
        """Without `with_fixed`, only those of each sequence."""
        roots = graph.rewrite(stores.values(), rule=_without_idle_rows)
        own = [node for node in invariants_of(roots) if with_fixed or node.shape[0] == ROWS]
        for node in (node for node in own if node not in self._leaves):
            name = "context" if node.shape[0] == ROWS else "fixed", len(self.stores)
            self._leaves[node] = graph.leaf(name, node.shape)
            (self.stores[name],) = graph.with_sizes([node], {ROWS: SEQUENCES})
        return dict(
            zip(stores, graph.rewrite(roots, {node: self._leaves[node] for node in own}), strict=True)
        )


def _without_matrices(node: Node) -> Node:
    if node.op == "transpose":
        return graph.permute(node.args[0], (1, 0))
    if node.op != "matmul":
        return node
    (left, right), (rows, columns) = node.args, node.shape
    right = graph.reshape(graph.permute(right, (1, 0)), (1, columns, left.width))
    return graph.reshape(graph.contract(graph.reshape(left, (rows, 1, left.width)), right, [2]), node.shape)


def _without_idle_rows(node: Node) -> Node:
    """What is the same in every row is computed for one, and broadcast as late as can be."""
    if node.shape[0] != ROWS or node.op in ("broadcast", "scatter") or not node.args:
        return node
    args = [_one_row(arg) for arg in node.args]
    is_idle = all(arg.shape[0] != ROWS for arg in args)
    if node.op == "concatenate" and not is_idle:
        return node
    return graph.broadcast(
        graph.rebuild(node, args, graph.resized(node.shape, 0, 1 if is_idle else ROWS)), node.shape
    )


def _one_row(node: Node) -> Node:
    if node.shape[0] == ROWS and node.op == "constant":
        return graph.constant(node.attribute, graph.resized(node.shape, 0, 1))
    is_idle = node.shape[0] == ROWS and node.op == "broadcast" and node.args[0].shape[0] == 1
    return graph.broadcast(node.args[0], graph.resized(node.shape, 0, 1)) if is_idle else node


def _split_by_rank(ranks: Ranks, node: Node) -> Node:
    """[x, h] · M becomes x · M[:I] + h · M[I:]. So do the windows of a convolution over both."""
    if node.op != "contract" or ranks[node] == FIXED or all(ranks[arg] != FIXED for arg in node.args):
        return node
    matrix, operand = sorted(node.args, key=ranks.__getitem__)
    for axis in (
        axis for axis in node.attribute if isinstance(matrix.shape[axis], int) and matrix.shape[axis] > 1
    ):
        parts = _parts_along(operand, axis, _MOST_VIEWS)
        if len(kinds := sorted({ranks[part] for part in parts})) == 1:
            continue
        blocks = graph.split(matrix, [part.shape[axis] for part in parts], axis)
        pairs = list(zip(parts, blocks, strict=True))
        terms = []
        for rank in kinds:
            sides = zip(*(pair for pair in pairs if ranks[pair[0]] == rank), strict=True)
            left, right = (graph.concatenate(side, axis) for side in sides)
            terms.append(graph.contract(left, right, node.attribute))
        return functools.reduce(operator.add, terms)
    return node


def _parts_along(node: Node, axis: int, views: int) -> list[Node]:
    """The values that lie side by side in it, looking through so many views."""
    if not views or node.op not in ("concatenate", "slice", "reshape", "permute"):
        return [node]
    first = node.args[0]
    if node.op == "concatenate":
        found = [_parts_along(arg, axis, views - 1) for arg in node.args]
        if node.attribute == axis:
            return list(itertools.chain(*found))
        finest = [part.shape[axis] for part in max(found, key=len)]
        cut = [own if len(own) > 1 else graph.split(own[0], finest, axis) for own in found]
        if len({tuple(part.shape[axis] for part in own) for own in cut}) > 1:
            return [node]
        return [graph.concatenate(parts, node.attribute) for parts in zip(*cut, strict=True)]
    if node.op == "reshape":
        after = graph.runs_of(node.shape[axis + 1 :])
        alike = (own for own, size in enumerate(first.shape) if size == node.shape[axis] != 1)
        inner = next((own for own in alike if graph.runs_of(first.shape[own + 1 :]) == after), None)
    else:
        inner = node.attribute[axis] if node.op == "permute" else axis if node.attribute[0] != axis else None
    if inner is None:
        return [node]
    parts = _parts_along(first, inner, views - 1)
    return [graph.rebuild(node, [part], graph.resized(node.shape, axis, part.shape[inner])) for part in parts]
