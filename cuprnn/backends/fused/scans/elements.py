"""What one thread computes of a nest at once: one element, or four neighbours along an axis or two."""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from cuprnn._compiler.graph import ROWS, SEQUENCES, Shape
from cuprnn.backends.affine import Number, constant_of, terms_of, variable
from cuprnn.backends.nests import indices
from cuprnn.backends.nests.fusion import Nest
from cuprnn.backends.nests.indices import Counter, Position
from cuprnn.backends.nests.scalars import Place, Scalar, Scalars
from cuprnn.backends.nests.slices import Slicing

FOUR = 4


class Patch(NamedTuple):
    """
    Attributes:
        kept, reduced: The counters of those axes. Fixed axes in a row share one.
        values: For each term, and each of the results side by side, the values that it combines.
        places: For each term and each of its targets, where those results go.
    """

    kept: list[Counter]
    reduced: list[Counter]
    values: list[list[list[Scalar]]]
    places: list[list[tuple[Place, ...]]]

    @property
    def roots(self) -> list[Scalar]:
        return [value for term in self.values for result in term for value in result]


def patch_of(nest: Nest, slicing: Slicing, axis: int | None, wide: int, deep: int) -> Patch | None:
    """With so many neighbours along the last kept and the last reduced axis, if those sizes divide them."""
    shape, scalars = slicing.local_shape(nest.shape, axis), Scalars()
    axes = [own for own, size in enumerate(shape) if size not in (1, ROWS, SEQUENCES)]
    kept = _counted("i", shape, [own for own in axes if own not in nest.reduced], wide)
    reduced = _counted("k", shape, [own for own in axes if own in nest.reduced], deep)
    if not (kept and reduced):
        return None

    def element(*parts: dict[int, Number]) -> list[tuple[Scalar, list[Place]]]:
        position: Position = tuple((parts[0] | parts[1]).get(own, 0) for own in range(len(shape)))
        return nest.element(slicing.moved(position, nest.shape, axis), scalars)

    grid = [[element(own, other) for other in reduced[1]] for own in kept[1]]
    terms = range(len(nest.terms))
    values = [[[each[term][0] for each in row] for row in grid] for term in terms]
    places = [list(zip(*(row[0][term][1] for row in grid), strict=True)) for term in terms]
    return Patch(kept[0], reduced[0], values, places)


def _counted(
    prefix: str, shape: Shape, axes: Sequence[int], neighbours: int
) -> tuple[list[Counter], list[dict[int, Number]]] | None:
    """The counters of some axes, and for each neighbour the index along each."""
    groups = [list(own) for _, own in itertools.groupby(axes, lambda a: isinstance(shape[a], str) and (a,))]
    counters, found = [], [dict[int, Number]() for _ in range(neighbours)]
    for group in groups:
        sizes, step = [shape[axis] for axis in group], neighbours if group is groups[-1] else 1
        is_named = isinstance(sizes[0], str)
        if step > 1 and (is_named or math.prod(sizes) % step):
            return None
        counters.append(Counter(f"{prefix}{group[0]}", sizes[0] if is_named else math.prod(sizes) // step))
        for number, own in enumerate(found):
            flat = variable(counters[-1]) * step + number % step
            own.update(zip(group, [flat] if is_named else indices.unflattened(flat, sizes), strict=True))
    return (counters, found) if groups or neighbours == 1 else None


def in_fours(places: Iterable[Place]) -> list[list[Place]]:
    """Each alone, but for four that lie side by side from a multiple of four."""
    found: dict[Hashable, dict[int, Place]] = {}
    for place in places:
        *outer, (offset, size) = indices.runs_of(place.position, place.shape)
        is_aligned = not math.gcd(size, *terms_of(offset).values()) % FOUR
        rest = constant_of(offset) % FOUR * is_aligned
        found.setdefault((place.array, tuple(outer), offset - rest, is_aligned), {})[rest] = place
    groups = ([own[rest] for rest in sorted(own)] for own in found.values())
    return [
        part for group in groups for part in ([group] if len(group) == FOUR else ([each] for each in group))
    ]
