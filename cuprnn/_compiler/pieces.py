"""A loop's graphs cut into pieces that meet column by column, so that a thread can own some hidden units.

An LSTM's 4H pre-activations become four pieces. No slice or concatenation is left: only GEMMs and row
reductions see another unit's value.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from cuprnn._compiler import graph
from cuprnn._compiler.graph import Draw, Node
from cuprnn._compiler.operations import ELEMENTWISE
from cuprnn._compiler.step import kind_of

_MOST_CUTS = 32


class Misaligned(Exception):
    """The values do not fall into a few pieces."""


class Piece:
    """Equal ones are the same object. A width of 0 is one number for the whole row.

    op            attribute                     args
    input         the leaf, and the first column
    constant      the number
    uniform, hits a `Draw`
    product       the GEMM, and the first column   the pieces of its operand
    sum, max      the width of each argument       the pieces of the row
    element-wise
    """

    __slots__ = ("args", "attribute", "op", "width")

    def __init__(self, op: str, args: tuple["Piece", ...], width: int, attribute: Any) -> None:
        self.op, self.args, self.width, self.attribute = op, args, width, attribute

    @property
    def kind(self) -> str | None:
        """That of an input's leaf."""
        return kind_of(self.attribute[0]) if self.op == "input" else None


class Cutter:
    """Cuts the nodes below `roots`, which hold no variance. The nodes of a pair in `alike` are cut alike.

    Raises:
        Misaligned: As where a step shifts a state sideways.
    """

    def __init__(self, roots: Iterable[Node], alike: Iterable[tuple[Node, Node]]) -> None:
        self._nodes = graph.walk(roots)
        self._cuts: dict[Hashable, set[int]] = defaultdict(set)
        self._pieces: dict[Hashable, Piece] = {}
        self._of_span: dict[tuple[Node, int, int], Piece] = {}
        self._find_cuts(list(alike))

    def spans(self, node: Node) -> list[tuple[int, int]]:
        return list(itertools.pairwise([0, *sorted(self._cuts[node]), node.width]))

    def pieces(self, node: Node, like: Node | None = None) -> list[Piece]:
        """Side by side, they are `node`. `like` is a node that it was to be cut like."""
        for each in graph.walk([node]):  # from the leaves up, so that no recursion is deep
            for span in self.spans(each):
                self._piece(each, *span)
        return [self._piece(node, *span) for span in self.spans(like or node)]

    def make(self, op: str, *args: Piece, width: int | None = None, attribute: Any = None) -> Piece:
        width = max(arg.width for arg in args) if width is None else width
        key = op, args, width, attribute.hex() if op == "constant" else attribute
        if key not in self._pieces:
            self._pieces[key] = Piece(op, args, width, attribute)
        return self._pieces[key]

    def constant(self, value: float) -> Piece:
        return self.make("constant", width=0, attribute=float(value))

    def _find_cuts(self, alike: list[tuple[Node, Node]]) -> None:
        """A cut spreads to every value that meets this one, until none is new."""
        links: dict[Hashable, list[tuple[Hashable, int, int]]] = defaultdict(list)
        pending: list[tuple[Hashable, int]] = []
        for whole, part, start, widths in self._overlaps(alike):
            pending += [(whole, edge) for edge in (start, start + widths[1]) if 0 < edge < widths[0]]
            if not _is_filler(part) and not _is_filler(whole):
                links[whole].append((part, -start, widths[1]))
                links[part].append((whole, start, widths[0]))
        while pending:
            node, column = pending.pop()
            if column not in self._cuts[node]:
                self._cuts[node].add(column)
                if len(self._cuts[node]) > _MOST_CUTS:
                    raise Misaligned("it moves values sideways, between hidden units")
                pending += [
                    (n, column + shift) for n, shift, size in links[node] if 0 < column + shift < size
                ]

    def _overlaps(self, alike: list[tuple[Node, Node]]) -> Iterator[tuple[Any, Any, int, tuple[int, int]]]:
        """A value, a part of it, where that starts, and their widths."""
        for node, other in alike:
            yield node, other, 0, (node.width, node.width)
        for node in self._nodes:
            if node.op == "slice":
                yield node.args[0], node, node.attribute[1], (node.args[0].width, node.width)
            elif node.op == "concatenate":
                yield from (
                    (node, part, start, (node.width, part.width)) for start, part in graph.parts_of(node)
                )
            elif node.op == "matmul":
                matrix, is_transposed = matrix_of(node)
                for axis, side in enumerate((node.args[0], node)[:: -1 if is_transposed else 1]):
                    yield (matrix, axis), side, 0, (side.width, side.width)
            elif node.op in ELEMENTWISE or node.op == "broadcast":
                same = [arg for arg in node.args if arg.width == node.width]
                yield from ((node, arg, 0, (node.width, node.width)) for arg in same)

    def operand_spans(self, product: Node) -> list[tuple[int, int]]:
        matrix, is_transposed = matrix_of(product)
        edges = sorted(self._cuts[matrix, int(is_transposed)])
        return list(itertools.pairwise([0, *edges, product.args[0].width]))

    def _piece(self, node: Node, start: int, stop: int) -> Piece:
        if (node, start, stop) not in self._of_span:
            self._of_span[node, start, stop] = self._new_piece(node, start, stop)
        return self._of_span[node, start, stop]

    def _new_piece(self, node: Node, start: int, stop: int) -> Piece:
        op, width = node.op, stop - start
        if op == "constant":
            return self.constant(node.attribute)
        if op == "input":
            is_uniform = node.width == 1 and kind_of(node) in ("live", "restart", "rate", "vector")
            return self.make(op, width=0 if is_uniform else width, attribute=(node, start))
        if op in graph.DRAWS:
            return self.make(op, width=width, attribute=Draw(node.attribute[0], node.attribute[1] + start))
        if op == "slice":
            return self._piece(node.args[0], start + node.attribute[1], stop + node.attribute[1])
        if op == "concatenate":
            first, part = next(each for each in reversed(graph.parts_of(node)) if each[0] <= start)
            return self._piece(part, start - first, stop - first)
        if op == "transpose":  # of a matrix, which is not cut
            return self.constant(0)
        if op == "matmul":
            operand = (self._piece(node.args[0], *span) for span in self.operand_spans(node))
            return self.make("product", *operand, width=width, attribute=(node, start))
        if op in graph.REDUCTIONS:
            spans = self.spans(node.args[0])
            row = (self._piece(node.args[0], *span) for span in spans)
            return self.make(op, *row, width=0, attribute=tuple(b - a for a, b in spans))
        args = [self._piece(a, start, stop) if a.width == node.width else self._spread(a) for a in node.args]
        return args[0] if op in ("broadcast", "stop_gradient") else self.make(op, *args)

    def _spread(self, column: Node) -> Piece:
        """One unit holds a single column, and a row reduction hands it to the others."""
        piece = self._piece(column, 0, 1)
        return self.make("sum", piece, width=0, attribute=(1,)) if piece.width else piece


def matrix_of(product: Node) -> tuple[Node, bool]:
    """The leaf that a GEMM in a loop multiplies by, and whether it does so transposed."""
    matrix = product.args[1]
    return (matrix.args[0], True) if matrix.op == "transpose" else (matrix, False)


def _is_filler(node: Any) -> bool:
    """The same in every column. It fits any cut, and must not carry one between unrelated values."""
    if not isinstance(node, Node):
        return False
    return node.op == "constant" or (node.op == "broadcast" and node.args[0].width == 1)
