"""Cuts a loop's body along an axis that it never mixes, such as heads or channels, into independent slices.

An array is cut along one axis, or every slice has all of it. A nest that sums along its cut axis leaves each
slice a share of the sum, which only linear maps may read, and which only backward's last graph adds up.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cuprnn._compiler import graph
from cuprnn._compiler.graph import Name, Node, Shape, kind_of
from cuprnn.backends.affine import Number
from cuprnn.backends.nests import indices
from cuprnn.backends.nests.fusion import Nest, merged
from cuprnn.backends.nests.indices import Position
from cuprnn.backends.nests.scalars import Place

_MOST_GUESSES = 12


class Slicing(NamedTuple):
    """
    Attributes:
        nests: Each with the axis that is cut, or `None`.
        of_arrays: The same for the states, and for the arrays that the body both writes and reads.
        shares: The arrays of which each slice has a share.
    """

    count: int  # type: ignore[assignment]
    nests: Sequence[tuple[Nest, int | None]]
    of_arrays: Mapping[Name, int | None]
    shares: frozenset[Name]

    @property
    def own(self) -> Number:
        """Which slice a block has."""
        return indices.counter("slice", self.count)

    def local_shape(self, shape: Shape, axis: int | None) -> Shape:
        return shape if axis is None else graph.resized(shape, axis, shape[axis] // self.count)

    def moved(self, position: Position, shape: Shape, axis: int | None, sign: int = 1) -> Position:
        """From a slice's own position to that in the whole, or with a sign of −1 back."""
        if axis is None:
            return position
        return graph.resized(position, axis, position[axis] + self.own * (sign * shape[axis] // self.count))

    def axis_of(self, places: Sequence[Place]) -> int | None:
        """The axis along which all these lie within the slice's own part, if there is one."""
        return next(
            (axis for axis in _axes(places[0].shape, self.count) if all(self.owns(p, axis) for p in places)),
            None,
        )

    def owns(self, place: Place, axis: int) -> bool:
        least, most = indices.bounds(self.moved(place.position, place.shape, axis, -1)[axis])
        return least >= 0 and most < place.shape[axis] // self.count

    def accesses(self, nest: Nest, axis: int | None) -> tuple[list[Place], list[Place]]:
        """What a nest reads and writes if it is cut along that axis."""
        own = tuple(
            indices.counter(f"i{n}", size) for n, size in enumerate(self.local_shape(nest.shape, axis))
        )
        element = nest.element(self.moved(own, nest.shape, axis))
        loads = [each.attribute for each in graph.walk(value for value, _ in element) if each.op == "load"]
        return loads, [place for _, places in element for place in places]


def whole(nests: Sequence[Nest]) -> Slicing:
    return Slicing(1, [(nest, None) for nest in nests], {}, frozenset())


def slicing_of(nests: Sequence[Nest], states: Sequence[Node], count: int) -> Slicing | None:
    """Into `count` slices, if that can be done. `states` are their leaves."""
    # Terms may share a nest only because two axes happen to be of one size.
    nests = [_with_axes(nest._replace(terms=dict([each]))) for nest in nests for each in nest.terms.items()]
    choices = [[*_axes(state.shape, count), None] for state in states]
    for axes in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
        cut: dict[Name, int | None] = {
            (kind, index): axis for index, axis in enumerate(axes) for kind in ("state", "new")
        }
        if any(axis is not None for axis in axes) and (found := _propagated(nests, count, cut)):
            return found
    return None


def _with_axes(nest: Nest) -> Nest:
    """A flat map takes the axes of an array that has as many elements, since the cut may be among those."""
    alike = (shape for shape in nest.arrays.values() if graph.runs_of(shape) == graph.runs_of(nest.shape))
    shape = max((nest.shape, *alike), key=lambda shape: len(shape) - shape.count(1))
    if nest.combine != "map" or len(nest.shape) > 2:
        return nest
    return nest._replace(
        shape=shape, terms={graph.reshape(term, shape): to for term, to in nest.terms.items()}
    )


def _propagated(nests: Sequence[Nest], count: int, states: Mapping[Name, int | None]) -> Slicing | None:
    """First up from the states, and then down to the nests that they have not reached."""
    slicing = Slicing(count, (), states, frozenset())
    arrays, shares = dict(states), set[Name]()
    read = {leaf.attribute for nest in nests for leaf in nest.reads}
    axes: dict[int, int | None] = {}

    def fits(nest: Nest, axis: int | None) -> bool:
        loads, stores = slicing.accesses(nest, axis)
        if not all(slicing.owns(p, own) for p in loads if (own := arrays.get(p.array)) is not None):
            return False
        if axis in nest.reduced:
            is_private = all(kind_of(p.array) in ("temporary", "kept", "sum") for p in stores)
            return nest.combine == "sum" and is_private and all(_is_whole(nest, p.array) for p in stores)
        kept = [place for place in stores if place.array in read or place.array in arrays]
        cuts = [None if axis is None else slicing.axis_of([place]) for place in kept]
        return all(
            arrays.get(p.array, cut) == cut and (cut is None) == (axis is None)
            for p, cut in zip(kept, cuts, strict=True)
        )

    def settle(number: int, axis: int | None) -> None:
        nest, axes[number] = nests[number], axis
        for place in slicing.accesses(nest, axis)[1]:
            if axis in nest.reduced:
                shares.add(place.array)
            elif place.array in read:
                arrays[place.array] = None if axis is None else slicing.axis_of([place])

    for number, nest in enumerate(nests):
        names = [*(leaf.attribute for leaf in nest.reads), *(target.array for target in nest.writes)]
        if not shares.isdisjoint(names):
            for term, targets in nest.terms.items():
                if not (nest.combine in ("map", "sum") and _is_share(term, shares, arrays)):
                    return None
                if not all(
                    kind_of(t.array) in ("temporary", "kept", "sum") and t.part == t.view for t in targets
                ):
                    return None
            shares.update(target.array for target in nest.writes)
            axes[number] = None
        elif any(arrays.get(name) is not None for name in names):
            found = [axis for axis in _axes(nest.shape, count) if fits(nest, axis)]
            if not found:
                return None
            settle(number, min(found, key=nest.reduced.__contains__))

    loads: dict[Name, list[Place]] = {}
    for number, nest in reversed(list(enumerate(nests))):
        if number not in axes:
            written = {target.array for target in nest.writes}
            for name in (written & loads.keys()) - arrays.keys():
                arrays[name] = slicing.axis_of(loads[name])
            found = [
                axis for axis in _axes(nest.shape, count) if axis not in nest.reduced and fits(nest, axis)
            ]
            if not found and any(
                _has_several_writers(nests, name) and arrays.get(name) is not None for name in written
            ):
                return None
            settle(number, found[0] if found else None)
        for place in slicing.accesses(nest, axes[number])[0]:
            loads.setdefault(place.array, []).append(place)
    is_local = all(
        slicing.owns(place, axis)
        for name, axis in arrays.items()
        if axis is not None
        for place in loads.get(name, ())
    )
    cut = merged((nest, axes[number]) for number, nest in enumerate(nests))
    return Slicing(count, cut, arrays, frozenset(shares)) if is_local else None


def _axes(shape: Shape, count: int) -> Iterator[int]:
    return (axis for axis, size in enumerate(shape) if isinstance(size, int) and size % count == 0)


def _is_whole(nest: Nest, name: Name) -> bool:
    return all(target.part == target.view for target in nest.writes if target.array == name)


def _has_several_writers(nests: Sequence[Nest], name: Name) -> bool:
    return sum(any(target.array == name for target in nest.writes) for nest in nests) > 1


def _is_share(value: Node, shares: set[Name], arrays: Mapping[Name, int | None]) -> bool:
    """Whether the slices' values add up to the true one."""

    def is_common(node: Node) -> bool:
        leaves = (each.attribute for each in graph.walk([node]) if each.op == "input")
        return all(name not in shares and arrays.get(name) is None for name in leaves)

    args = value.args
    if value.op in ("input", "constant"):
        return value.attribute in shares or graph.is_constant(value, 0)
    if value.op in ("add", "subtract", "negative", "concatenate", *graph.VIEWS):
        return all(_is_share(arg, shares, arrays) for arg in args)
    if value.op == "where":
        return is_common(args[0]) and all(_is_share(arg, shares, arrays) for arg in args[1:])
    pairs = itertools.permutations(args) if value.op == "multiply" else [args] if value.op == "divide" else []
    return any(_is_share(share, shares, arrays) and is_common(factor) for share, factor in pairs)
