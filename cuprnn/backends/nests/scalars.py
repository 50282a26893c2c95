"""One element of a value, as a graph of scalars. Views have become the positions of its loads."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, final

from cuprnn._compiler import graph
from cuprnn._compiler.graph import Name, Node, Shape
from cuprnn.backends.affine import Number, constant_of, terms_of, variable
from cuprnn.backends.nests import indices
from cuprnn.backends.nests.indices import Computed, Position


class Place(NamedTuple):
    """An element of an array."""

    array: Name
    shape: Shape
    position: Position


@final
class Scalar:
    """Equal ones of one `Scalars` are the same object.

    op              attribute                       args
    constant        the number
    load            a `Place`                       what its position is `Computed` from
    number          an index, as a value            likewise
    uniform, hits   the purpose, and the column     likewise
    choose          an index, and a bound           the values for below the bound, and from it on
    element-wise

    Only the side that is chosen may be computed, since the other's loads may lie outside their arrays.
    """

    __slots__ = ("args", "attribute", "op")

    def __init__(self, op: str, args: tuple["Scalar", ...], attribute: Any) -> None:
        self.op, self.args, self.attribute = op, args, attribute


class Scalars:
    """Makes them."""

    def __init__(self) -> None:
        self._scalars: dict[Hashable, Scalar] = {}
        self._known: dict[tuple[Node, Position], Scalar] = {}

    def at(self, node: Node, position: Position) -> Scalar:
        """`position` may be that in a shape to which the node broadcasts."""
        position = tuple(0 if size == 1 else index for size, index in zip(node.shape, position, strict=True))
        if (node, position) not in self._known:
            self._known[node, position] = self._computed(node, position)
        return self._known[node, position]

    def _computed(self, node: Node, at: Position) -> Scalar:
        first, axis = node.args[0] if node.args else node, node.attribute
        match node.op:
            case "constant":
                return self._make("constant", (), node.attribute)
            case "input":
                return self._load(Place(node.attribute, node.shape, at))
            case "array":
                return self._load(Place(("array", node.attribute), node.shape, at))
            case "iota" | "size":
                index = at[axis] if node.op == "iota" else indices.value_of(node.attribute)
                return self._make("number", _needed_by(index), index)
            case "uniform" | "hits":
                purpose, first_column = node.attribute
                return self._make(node.op, _needed_by(at[1]), (purpose, at[1] + first_column))
            case "broadcast" | "stop_gradient":
                return self.at(first, at)
            case "reshape":
                return self.at(first, indices.reshaped(at, node.shape, first.shape))
            case "permute":
                return self.at(first, tuple(at[node.attribute.index(own)] for own in range(len(at))))
            case "slice":
                axis, start = node.attribute
                return self.at(first, graph.resized(at, axis, at[axis] + start))
            case "flip":
                return self.at(
                    first, graph.resized(at, axis, indices.value_of(node.shape[axis]) - 1 - at[axis])
                )
            case "take":
                index = variable(Computed(self.at(node.args[1], at), first.shape[axis]))
                return self.at(first, graph.resized(at, axis, index))
            case "concatenate":
                least, most = indices.bounds(at[axis])
                parts = [(a, p) for a, p in graph.parts_of(node) if a <= most and least < a + p.shape[axis]]
                return self._chosen(parts or [(0, first)], at, axis)
        return self._make(node.op, tuple(self.at(arg, at) for arg in node.args))

    def _chosen(self, parts: list[tuple[int, Node]], at: Position, axis: int) -> Scalar:
        if len(parts) == 1:
            return self.at(parts[0][1], graph.resized(at, axis, at[axis] - parts[0][0]))
        half = len(parts) // 2
        sides = self._chosen(parts[:half], at, axis), self._chosen(parts[half:], at, axis)
        if sides[0] is sides[1]:
            return sides[0]
        # Neighbours that must fall on the same side get the same test.
        index, bound = at[axis], parts[half][0]
        index -= constant_of(index) % math.gcd(bound, *terms_of(index).values())
        return self._choose(sides, index, bound)

    def _choose(self, sides: Sequence[Scalar], index: Number, bound: int) -> Scalar:
        """A padded sum of padded values adds outside every branch, so that no load waits for another."""
        for side, (total, other) in enumerate((sides, sides[::-1])):
            is_zero = other.op == "constant" and other.attribute == 0
            if is_zero and total.op == "add" and any(arg.op == "choose" for arg in total.args):
                terms = (self._choose((arg, other)[:: -1 if side else 1], index, bound) for arg in total.args)
                return self._make("add", tuple(terms))
        return self._make("choose", (*sides, *_needed_by(index)), (index, bound))

    def _load(self, place: Place) -> Scalar:
        return self._make("load", _needed_by(*place.position), place)

    def _make(self, op: str, args: tuple[Scalar, ...], attribute: Any = None) -> Scalar:
        key = op, args, attribute.hex() if op == "constant" else attribute
        return self._scalars.setdefault(key, Scalar(op, args, attribute))


def _needed_by(*numbers: Number) -> tuple[Scalar, ...]:
    atoms = (atom for number in numbers for atom in indices.atoms_of(number))
    return tuple(dict.fromkeys(atom.value for atom in atoms if isinstance(atom, Computed)))  # type: ignore[misc]
