"""Row values cut into pieces of columns, so that no slice or concatenation is left between operations.

An LSTM's 4H pre-activations become four pieces, and its gates one loop over the units. Only GEMMs and row
reductions see another unit's value.
"""

import abc
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, Node

Columns = tuple[int, int]
Pieces = list[tuple[int, Node]]
"""Each piece of a value, after its first column. Below a piece, only inputs are sliced."""
Part = TypeVar("Part")

_ACROSS_COLUMNS = ("matmul", *graph.REDUCTIONS)


class Cuts:
    """Where the nodes below `roots` are cut: where their parts meet, and their users take them apart.

    The nodes of a pair in `alike` hand their cuts to each other too.
    """

    def __init__(self, roots: Sequence[Node], alike: Iterable[tuple[Node, Node]] = ()) -> None:
        matrices = {node.args[1] for node in graph.walk(roots) if node.op == "matmul"}
        self.nodes = [node for node in graph.walk(roots, matrices) if node not in matrices]
        self.edges: dict[Node, set[int]] = defaultdict(set)
        upwards = [(arg, node, start) for node in self.nodes for arg, start in _aligned(node)]
        upwards += [(node, other, 0) for node, other in alike]
        self._links = [*upwards, *((node, arg, -start) for arg, node, start in reversed(upwards))]

    def spread(self, most: float = math.inf) -> int:
        """Hand the cuts up the graph, and down again. Returns how many are new, and stops past `most`."""
        count = 0
        for source, target, shift in self._links:
            inner = () if _is_filler(source) or _is_filler(target) else self.edges[source]
            moved = (edge + shift for edge in (0, source.width, *inner))
            new = {edge for edge in moved if 0 < edge < target.width} - self.edges[target]
            self.edges[target] |= new
            if (count := count + len(new)) > most:
                break
        return count

    def spans(self, node: Node) -> list[Columns]:
        return list(itertools.pairwise([0, *sorted(self.edges[node]), node.width]))


class Splitter(Cuts, abc.ABC, Generic[Part]):
    """Makes each piece once. A subclass says what a piece is."""

    def __init__(self, roots: Sequence[Node], alike: Iterable[tuple[Node, Node]] = ()) -> None:
        super().__init__(roots, alike)
        self._made: dict[tuple[Node, Columns], Part] = {}

    def piece(self, node: Node, columns: Columns) -> Part:
        pending = [(node, columns)]
        while pending:  # a long step is too deep for recursion
            if (wanted := pending.pop()) in self._made:
                continue
            sources = self._sources(*wanted)
            if missing := [source for source in sources if source not in self._made]:
                pending += [wanted, *reversed(missing)]
            elif wanted[0].op in ("slice", "concatenate"):
                self._made[wanted] = self._made[sources[0]]
            else:
                self._made[wanted] = self._new_piece(*wanted, [self._made[source] for source in sources])
        return self._made[node, columns]

    def operand_spans(self, node: Node) -> list[Columns]:
        """The pieces in which a GEMM or a reduction takes its row."""
        return self.spans(node.args[0])

    @abc.abstractmethod
    def _new_piece(self, node: Node, columns: Columns, args: list[Part]) -> Part:
        """`args` has a piece of each argument, or all those of a GEMM's or a reduction's row."""

    def _sources(self, node: Node, columns: Columns) -> list[tuple[Node, Columns]]:
        first, last = columns
        if node.op in _ACROSS_COLUMNS:
            return [(node.args[0], span) for span in self.operand_spans(node)]
        if node.op in ("slice", "concatenate"):
            arg, start = next(each for each in reversed(_aligned(node)) if each[1] <= first)
            return [(arg, (first - start, last - start))]
        return [(arg, columns if arg.width > 1 else (0, 1)) for arg in node.args]


class _AsNodes(Splitter[Node]):
    def __init__(self, roots: Sequence[Node], through_memory: Callable[[Node, Pieces], Node]) -> None:
        super().__init__(roots)
        self.spread()  # once, or a shift of a row would cut it into single columns
        self._stored: dict[Node, Node] = {}
        for node in self.nodes:
            if node.op in _ACROSS_COLUMNS:
                self._stored[node] = through_memory(node, self.pieces(node.args[0]))

    def pieces(self, node: Node) -> Pieces:
        return [(a, graph.broadcast(self.piece(node, (a, b)), (ROWS, b - a))) for a, b in self.spans(node)]

    def _new_piece(self, node: Node, columns: Columns, args: list[Node]) -> Node:
        if node in self._stored or not args:
            return graph.cut(self._stored.get(node, node), *columns)
        return args[0] if node.op in ("broadcast", "stop_gradient") else graph.apply(node.op, *args)


def cut_up(roots: Sequence[Node], through_memory: Callable[[Node, Pieces], Node]) -> list[Pieces]:
    """`through_memory(node, its first argument)` gives what stands for a GEMM or a reduction."""
    return list(map(_AsNodes(roots, through_memory).pieces, roots))


def has_more_pieces(roots: Sequence[Node], most: int) -> bool:
    """In all the values that `cut_up` cuts. Each shift of a row cuts whatever meets it once more."""
    cuts = Cuts(roots)
    return len(cuts.nodes) + cuts.spread(most) > most


def _aligned(node: Node) -> list[tuple[Node, int]]:
    """The arguments that go column by column with the node, each with where its column 0 lies in it."""
    if node.op == "slice":
        return [(node.args[0], -node.attribute[1])]
    if node.op == "concatenate":
        return [(part, start) for start, part in graph.parts_of(node)]
    return [(arg, 0) for arg in node.args if arg.width == node.width and node.op not in _ACROSS_COLUMNS]


def _is_filler(node: Node) -> bool:
    """The same in every column. It fits any cut, and must not carry one between unrelated values."""
    return node.op == "constant" or (node.op == "broadcast" and node.args[0].width == 1)
