"""Row values cut into pieces of columns, so that no slice or concatenation is left between operations.

An LSTM's gates then become one loop over the units, which reads its GEMM's result at four offsets.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, Node

Columns = tuple[int, int]
Pieces = list[tuple[int, Node]]
"""Each piece of a value, after its first column. Below a piece, only inputs are sliced."""

_ACROSS_COLUMNS = ("matmul", *graph.REDUCTIONS)


def cut_up(roots: Sequence[Node], through_memory: Callable[[Node, Pieces], Node]) -> list[Pieces]:
    """`through_memory(node, its first argument)` gives what stands for a GEMM or a reduction."""
    nodes = _without_matrices(roots)
    edges = _edges(nodes)

    def whole(node: Node) -> list[Columns]:
        return list(itertools.pairwise(sorted(edges[node] | {0, node.width})))

    wanted: dict[Node, dict[Columns, None]] = defaultdict(dict)
    for node in (*roots, *(node.args[0] for node in nodes if node.op in _ACROSS_COLUMNS)):
        wanted[node] |= dict.fromkeys(whole(node))
    for node in reversed(nodes):
        for columns in wanted[node]:
            for arg, own in _sources(node, columns):
                wanted[arg][own] = None

    made: dict[tuple[Node, Columns], Node] = {}

    def pieces(node: Node) -> Pieces:
        return [(a, graph.broadcast(made[node, (a, b)], (ROWS, b - a))) for a, b in whole(node)]

    for node in nodes:
        stored = through_memory(node, pieces(node.args[0])) if node.op in _ACROSS_COLUMNS else node
        for columns in wanted[node]:
            args = [made[source] for source in _sources(node, columns)]
            if not args:
                made[node, columns] = graph.cut(stored, *columns)
            elif node.op in ("slice", "concatenate", "broadcast", "stop_gradient"):
                made[node, columns] = args[0]
            else:
                made[node, columns] = graph.apply(node.op, *args)
    return list(map(pieces, roots))


def has_more_pieces(roots: Sequence[Node], most: int) -> bool:
    """In all its values. Each shift of a row cuts whatever meets it once more."""
    return sum(1 + len(own) for own in _edges(_without_matrices(roots), most).values()) > most


def _without_matrices(roots: Sequence[Node]) -> list[Node]:
    matrices = {node.args[1] for node in graph.walk(roots) if node.op == "matmul"}
    return [node for node in graph.walk(roots, matrices) if node not in matrices]


def _edges(nodes: list[Node], most: float = math.inf) -> dict[Node, set[int]]:
    """Where each node is cut: where its parts meet, and its users take it apart. It stops past `most`."""
    edges: dict[Node, set[int]] = {node: set() for node in nodes}
    forwards = [(arg, node, start) for node in nodes for arg, start in _aligned(node) if arg in edges]
    for source, target, shift in [*forwards, *((node, arg, -start) for arg, node, start in forwards[::-1])]:
        moved = (edge + shift for edge in (0, source.width, *edges[source]))
        new = {edge for edge in moved if 0 < edge < target.width} - edges[target]
        edges[target] |= new
        if (most := most - len(new)) < 0:
            break
    return edges


def _aligned(node: Node) -> list[tuple[Node, int]]:
    """The arguments that go column by column with the node, each with where its column 0 lies in it."""
    if node.op == "slice":
        return [(node.args[0], -node.attribute[1])]
    if node.op == "concatenate":
        return [(part, start) for start, part in graph.parts_of(node)]
    return [(arg, 0) for arg in node.args if arg.width == node.width and node.op not in _ACROSS_COLUMNS]


def _sources(node: Node, columns: Columns) -> Iterator[tuple[Node, Columns]]:
    first, last = columns
    if node.op in ("slice", "concatenate"):
        for arg, start in _aligned(node):
            if start <= first < start + arg.width:
                yield arg, (first - start, last - start)
    elif node.op not in _ACROSS_COLUMNS:
        for arg in node.args:
            yield arg, columns if arg.width > 1 else (0, 1)
