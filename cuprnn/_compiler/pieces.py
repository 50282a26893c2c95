"""A loop's graphs as pieces that all meet column by column, so that a thread can own some hidden units."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, final

from cuprnn._compiler import graph
from cuprnn._compiler.cuts import Columns, Splitter
from cuprnn._compiler.graph import ROWS, Draw, Node
from cuprnn._compiler.step import kind_of

_MOST_CUTS = 32


class Misaligned(Exception):
    """The values do not fall into a few pieces."""


@final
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


class Cutter(Splitter[Piece]):
    """Cuts the nodes below `roots`, which hold no variance. The nodes of a pair in `alike` are cut alike.

    Raises:
        Misaligned: As where a step shifts a state sideways.
    """

    def __init__(self, roots: Sequence[Node], alike: Iterable[tuple[Node, Node]]) -> None:
        products = [node for node in graph.walk(roots) if node.op == "matmul"]
        sides = [pair for p in products for pair in ((p.args[0], _axis_of(p, 0)), (p, _axis_of(p, 1)))]
        super().__init__(roots, [*alike, *sides])
        self._pieces: dict[Hashable, Piece] = {}
        while self.spread(_MOST_CUTS * len(self.nodes)):
            if max(map(len, self.edges.values())) > _MOST_CUTS:
                raise Misaligned("it moves values sideways, between hidden units")

    def pieces(self, node: Node, like: Node | None = None) -> list[Piece]:
        """Side by side, they are `node`. `like` is a node that it was to be cut like."""
        return [self.piece(node, span) for span in self.spans(like or node)]

    def make(self, op: str, *args: Piece, width: int | None = None, attribute: Any = None) -> Piece:
        width = max(arg.width for arg in args) if width is None else width
        key = op, args, width, attribute.hex() if op == "constant" else attribute
        if key not in self._pieces:
            self._pieces[key] = Piece(op, args, width, attribute)
        return self._pieces[key]

    def constant(self, value: float) -> Piece:
        return self.make("constant", width=0, attribute=float(value))

    def operand_spans(self, node: Node) -> list[Columns]:
        return self.spans(_axis_of(node, 0) if node.op == "matmul" else node.args[0])

    def _new_piece(self, node: Node, columns: Columns, args: list[Piece]) -> Piece:
        op, start, width = node.op, columns[0], columns[1] - columns[0]
        if op == "constant":
            return self.constant(node.attribute)
        if op == "input":
            is_uniform = node.width == 1 and kind_of(node) in ("live", "restart", "rate", "vector")
            return self.make(op, width=0 if is_uniform else width, attribute=(node, start))
        if op in graph.DRAWS:
            return self.make(op, width=width, attribute=Draw(node.attribute[0], node.attribute[1] + start))
        if op == "matmul":
            return self.make("product", *args, width=width, attribute=(node, start))
        if op in graph.REDUCTIONS:
            return self.make(op, *args, width=0, attribute=tuple(b - a for a, b in self.operand_spans(node)))
        pairs = zip(args, node.args, strict=True)
        args = [piece if arg.width == node.width else self._for_all_units(piece) for piece, arg in pairs]
        return args[0] if op in ("broadcast", "stop_gradient") else self.make(op, *args)

    def _for_all_units(self, column: Piece) -> Piece:
        """One unit holds a single column, and a row reduction hands it to the others."""
        return self.make("sum", column, width=0, attribute=(1,)) if column.width else column


def matrix_of(product: Node) -> tuple[Node, bool]:
    """The leaf that a GEMM in a loop multiplies by, and whether it does so transposed."""
    matrix = product.args[1]
    return (matrix.args[0], True) if matrix.op == "transpose" else (matrix, False)


def _axis_of(product: Node, axis: int) -> Node:
    """A stand-in for an axis of a GEMM's matrix, which all GEMMs of that matrix have to cut alike."""
    matrix, is_transposed = matrix_of(product)
    return graph.leaf((matrix, axis ^ is_transposed), (ROWS, product.args[1].shape[axis]))
