"""Integer expressions for where an element lies: sums of multiples of variables and of the atoms here."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from cuprnn._compiler.graph import Shape, Size
from cuprnn.backends.affine import Number, constant_of, terms_of, variable

Position = tuple[Number, ...]
"""An index for each axis."""

_UNBOUNDED = 1 << 40


@dataclass(frozen=True)
class Counter:
    """A loop's variable, from 0 to below `size`."""

    name: str
    size: Size


@dataclass(frozen=True)
class Named:
    """The value of a named size."""

    name: str


@dataclass(frozen=True)
class Quotient:
    """Of a number that is never negative. So is a `Remainder`."""

    number: Number
    divisor: int


@dataclass(frozen=True)
class Remainder:
    number: Number
    divisor: int


@dataclass(frozen=True)
class Computed:
    """A `Scalar` as an index, clamped to below `size`. NaN counts as 0."""

    value: Hashable
    size: Size


def counter(name: str, size: Size) -> Number:
    return 0 if size == 1 else variable(Counter(name, size))


def value_of(size: Size) -> Number:
    return variable(Named(size)) if isinstance(size, str) else size


def bounds(number: Number) -> tuple[int, int]:
    """The least and the most that it can be."""
    least = most = constant_of(number)
    for atom, factor in terms_of(number).items():
        ends = [factor * end for end in _bounds_of(atom)]
        least, most = least + min(ends), most + max(ends)
    return least, most


def _bounds_of(atom: Hashable) -> tuple[int, int]:
    match atom:
        case Quotient(number, divisor):
            least, most = bounds(number)
            return least // divisor, most // divisor
        case Remainder(_, int(size)) | Counter(_, int(size)) | Computed(_, int(size)):
            return 0, size - 1
    return 0, _UNBOUNDED


def atoms_of(number: Number) -> Iterator[Hashable]:
    """Also those within quotients and remainders."""
    for atom in terms_of(number):
        yield atom
        if isinstance(atom, Quotient | Remainder):
            yield from atoms_of(atom.number)


def divided(number: Number, divisor: int) -> tuple[Number, Number]:
    """The quotient, rounded down, and the remainder."""
    terms = terms_of(number).items()
    whole = sum((variable(atom) * (factor // divisor) for atom, factor in terms if not factor % divisor), 0)
    rest = number - whole * divisor
    shift = bounds(rest)[0] // divisor
    whole, rest = whole + shift, rest - shift * divisor
    if bounds(rest)[1] < divisor:
        return whole, rest
    # Small terms that never reach the next multiple of some unit stay out of the division.
    for unit in sorted({math.gcd(factor, divisor) for _, factor in terms} - {1, divisor}, reverse=True):
        small = sum(
            (variable(a) * f for a, f in terms_of(rest).items() if f % unit), constant_of(rest) % unit
        )
        if bounds(small)[0] >= 0 and bounds(small)[1] < unit:
            quotient, remainder = divided((rest - small) // unit, divisor // unit)
            return whole + quotient, remainder * unit + small
    return whole + variable(Quotient(rest, divisor)), variable(Remainder(rest, divisor))


def flattened(position: Sequence[Number], sizes: Sequence[int]) -> Number:
    """The offset of an element among axes of fixed sizes."""
    offset: Number = 0
    for index, size in zip(position, sizes, strict=True):
        offset = offset * size + index
    return _rejoined(offset)


def _rejoined(number: Number) -> Number:
    """With n for each d · (n // d) + n % d."""
    terms = terms_of(number)
    for atom, factor in terms.items():
        if isinstance(atom, Remainder):
            quotient = Quotient(atom.number, atom.divisor)
            if terms.get(quotient) == factor * atom.divisor:
                parts = variable(quotient) * atom.divisor + variable(atom)
                return _rejoined(number + (atom.number - parts) * factor)
    return number


def unflattened(offset: Number, sizes: Sequence[int]) -> Position:
    position: list[Number] = []
    for axis, size in reversed(list(enumerate(sizes))):
        is_outermost = math.prod(sizes[:axis]) == 1
        offset, index = (offset, 0) if size == 1 else (0, offset) if is_outermost else divided(offset, size)
        position.insert(0, index)
    return tuple(position)


def runs_of(position: Sequence[Number], shape: Shape) -> list[tuple[Number, Size]]:
    """An index and a size for each named axis, and for the fixed axes before, between and after those."""
    runs: list[tuple[Number, Size]] = []
    for start, stop in _spans(shape):
        runs.append((flattened(position[start:stop], shape[start:stop]), math.prod(shape[start:stop])))
        runs += [(position[stop], shape[stop])] if stop < len(shape) else []
    return runs


def reshaped(position: Sequence[Number], old: Shape, new: Shape) -> Position:
    """Where an element of an array with shape `old` lies if that has the shape `new`."""
    indices, found = (index for index, _ in runs_of(position, old)), list[Number]()
    for start, stop in _spans(new):
        found += [*unflattened(next(indices), new[start:stop]), *itertools.islice(indices, 1)]
    return tuple(found)


def _spans(shape: Shape) -> list[tuple[int, int]]:
    named = [axis for axis, size in enumerate(shape) if isinstance(size, str)]
    return [(start + 1, stop) for start, stop in itertools.pairwise([-1, *named, len(shape)])]
