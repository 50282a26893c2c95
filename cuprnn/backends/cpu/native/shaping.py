"""`Shaping`: which axis of a nest runs along the vectors, and which is unrolled so that loads serve twice."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, SEQUENCES, Size
from cuprnn.backends.affine import Number, constant_of
from cuprnn.backends.cpu.native.elements import LANE, Needs, numbers_of
from cuprnn.backends.nests.fusion import Nest
from cuprnn.backends.nests.indices import Counter, Quotient, Remainder, atoms_of, counter
from cuprnn.backends.nests.scalars import Place, Scalar, Scalars
from cuprnn.backends.target import Target

Element = list[tuple[Scalar, list[Place]]]

_MOST_SCALARS, _MOST_COPIES = 64, 8  # of an unrolled round
# In instructions: a round's own, the wait for the sum before, a lane of a gather, a mask, and a sum of lanes.
_ROUND, _LATENCY, _GATHERED, _MASKED, _FOLDED = 2, 12, 3, 6, 8


class Span(NamedTuple):
    """A part of an axis: `rounds` of `step` elements, from `start`. Along a named size the last is masked."""

    axis: int
    rounds: Size
    step: int
    start: int = 0

    @property
    def counter(self) -> Number:
        return counter(f"i{self.axis}", self.rounds)


class Shaping(NamedTuple):
    vector: int = -1
    lanes: int = 1
    unrolled: int = -1
    copies: int = 1

    def spans(self, axis: int, size: Size) -> list[Span]:
        """The whole rounds, and then any rest."""
        step = self.lanes if axis == self.vector else self.copies if axis == self.unrolled else 1
        if isinstance(size, str):
            return [Span(axis, size, step)]
        rest = size % step
        return [Span(axis, size // step, step), *[Span(axis, 1, rest, size - rest)] * (rest > 0)]

    def element(self, nest: Nest, spans: Sequence[Span], scalars: Scalars) -> Element:
        """One round, with a span for each axis."""

        def position(copy: int) -> Iterator[Number]:
            for span in sorted(spans):
                own = counter(LANE, span.step) if span.axis == self.vector else copy * (span.step > 1)
                yield 0 if span.rounds in (ROWS, SEQUENCES) else span.counter * span.step + own + span.start

        return [each for copy in range(self.copies) for each in nest.element(tuple(position(copy)), scalars)]


def shaping_of(nest: Nest, target: Target, itemsize: int) -> Shaping:
    """The one with the fewest instructions for each element, by an estimate."""
    register, plain = target.vector_bytes // itemsize, _round(nest, Shaping())[0]
    cost = functools.cache(functools.partial(_cost, nest, register, target.registers))
    sizes = {axis: size for axis, size in enumerate(nest.shape) if size not in (1, ROWS, SEQUENCES)}
    found = [Shaping(axis, lanes) for axis in sizes for lanes in _widths(plain, axis, sizes[axis], register)]
    best = min([Shaping(), *found], key=cost)
    most = min(_MOST_COPIES, _MOST_SCALARS // len(plain)) if nest.reduced else 1
    unrolled = [
        each._replace(unrolled=axis, copies=copies)
        for each in found
        for axis, size in sizes.items()
        if each.vector == best.vector and axis not in (best.vector, *nest.reduced) and isinstance(size, int)
        for copies in range(2, most + 1)
        if size % copies == 0
    ]
    return min([best, *unrolled], key=cost)


def _widths(scalars: list[Scalar], axis: int, size: Size, register: int) -> list[int]:
    """Several registers hide each other's latency. A width that divides the axis's parts needs no mask."""
    if isinstance(size, str):
        return [register]
    edges, own = [size], Counter(f"i{axis}", size)
    for scalar in scalars:
        for number in (number for number in numbers_of(scalar) if own in atoms_of(number)):
            edges += [atom.divisor for atom in atoms_of(number) if isinstance(atom, Quotient | Remainder)]
            edges += [scalar.attribute[1] - constant_of(number)] if scalar.op == "choose" else []
    dividing = max(lanes for lanes in range(1, 2 * register + 1) if math.gcd(*edges) % lanes == 0)
    is_short = len(scalars) <= _MOST_SCALARS // 2 and size % (4 * register) == 0
    return sorted({min(size, 2 * register), dividing, *[4 * register] * is_short})


def _round(nest: Nest, shaping: Shaping) -> tuple[list[Scalar], list[Place]]:
    """All that a whole one computes, and where it stores."""
    element = shaping.element(nest, [shaping.spans(*each)[0] for each in enumerate(nest.shape)], Scalars())
    return graph.walk(scalar for scalar, _ in element), [place for _, places in element for place in places]


def _cost(nest: Nest, register: int, available: int, shaping: Shaping) -> float:
    (scalars, stores), needs = _round(nest, shaping), Needs()

    def access(place: Place) -> int:
        lanes, is_contiguous = needs.lanes_at(place)
        return -(-lanes // register) if is_contiguous else _GATHERED * lanes

    def instructions(scalar: Scalar) -> int:
        if scalar.op in ("load", "constant"):
            return access(scalar.attribute) if scalar.op == "load" else 0
        is_masked = scalar.op == "choose" and not needs.is_uniform(*scalar.attribute)
        return -(-needs.lanes(scalar) // register) * (1 + _MASKED * is_masked)

    if nest.combine == "scatter":  # no two lanes may add to one element
        lanes, is_contiguous = needs.lanes_at(scalars[-1].args[0].attribute)
        if lanes < shaping.lanes or not is_contiguous:
            return math.inf
    total, results = _ROUND + sum(map(instructions, scalars)), len(nest.terms) * shaping.copies
    sums, ending = results * -(-shaping.lanes // register), sum(map(access, stores))
    if nest.reduced:
        total = max(total, _LATENCY) + 2 * max(0, sums - available // 2)  # the others are spilled
    if shaping.vector in nest.reduced:
        ending = (ending + sums + _FOLDED * results) * shaping.lanes
    terms = graph.elements(tuple(nest.shape[axis] for axis in nest.reduced))
    return (total + ending / terms) / (shaping.lanes * shaping.copies)
