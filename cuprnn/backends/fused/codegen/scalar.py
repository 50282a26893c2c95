"""One element of a matrix, as C++ statements."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from cuprnn._compiler import graph
from cuprnn._compiler.graph import Node
from cuprnn._compiler.operations import ELEMENTWISE
from cuprnn._compiler.stages import View


class Coordinate(NamedTuple):
    """A C++ variable, or none, plus a number."""

    variable: str = ""
    shift: int = 0

    def __str__(self) -> str:
        if not self.variable:
            return str(self.shift)
        return f"({self.variable} + {self.shift})" if self.shift else self.variable


Position = tuple[Coordinate, Coordinate]
Read = Callable[[Node, View | None, Position], str]
"""An expression for one element of a node in memory, or of a leaf that has no view."""


def element(root: Node, position: Position, sources: Mapping[Node, View], read: Read) -> list[str]:
    """The body of a function that returns it."""
    nodes = graph.walk([root], sources)
    wanted: dict[Node, dict[Position, None]] = defaultdict(dict, {root: {position: None}})
    for node in reversed(nodes):
        for at in wanted[node] if node not in sources else ():
            for arg in node.args:
                wanted[arg][_position_in(arg, node, at)] = None
    names: dict[tuple[Node, Position], str] = {}
    lines: list[str] = []
    for node in nodes:
        for at in wanted[node]:
            args = [] if node in sources else [names[arg, _position_in(arg, node, at)] for arg in node.args]
            if node.op == "constant":
                names[node, at] = literal(node.attribute)
            elif args and node.op not in ELEMENTWISE:
                names[node, at] = args[0]
            else:
                names[node, at] = f"v{len(lines)}"
                value = call(node.op, args) if args else read(node, sources.get(node), at)
                lines.append(f"const Scalar v{len(lines)} = {value};")
    return [*lines, f"return {names[root, position]};"]


def _position_in(arg: Node, node: Node, at: Position) -> Position:
    if node.op == "transpose":
        return at[1], at[0]
    if node.op == "slice":
        axis, start = node.attribute
        moved = at[axis]._replace(shift=at[axis].shift + start)
        return (at[0], moved) if axis else (moved, at[1])
    row, column = (Coordinate() if size == 1 else own for size, own in zip(arg.shape, at, strict=True))
    return row, column


def offset(view: View, at: Position) -> str:
    """In elements, from the start of the view's buffer."""
    terms = [f"Index({c.variable}) * {int(n)}" for c, n in zip(at, view.strides, strict=True) if c.variable]
    fixed = view.offset + sum(c.shift * stride for c, stride in zip(at, view.strides, strict=True))
    return " + ".join([*terms, str(int(fixed))])


def call(op: str, args: Iterable[str]) -> str:
    """A function of `operations.cuh`."""
    assert op in ELEMENTWISE
    return f"op::{op}({', '.join(args)})"


def literal(value: float) -> str:
    if math.isfinite(value):
        return f"Scalar({float(value)!r})"
    return "op::nan()" if math.isnan(value) else "op::infinity()" if value > 0 else "-op::infinity()"


def function(head: str, body: Iterable[str]) -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in body), "}"]


def constants(**values: int) -> list[str]:
    return [f"constexpr int {name} = {int(value)};" for name, value in values.items()]


def table(kind: str, name: str, rows: Iterable[Iterable[int]]) -> list[str]:
    """A function from an index to a struct. Its first field is no constant, which keeps it out of memory."""
    fields = (", ".join(str(int(n)) for n in row) for row in rows)
    cases = [f"if (index == {i}) return {{zero + {own}}};" for i, own in enumerate(fields) if own]
    body = "const int zero = index - index;", *cases, "return {zero};"
    return function(f"constexpr {kind} {name}(int index)", body)
