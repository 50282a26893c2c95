"""`Affine`: a size or an address that is known only when a call runs."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias


class Affine:
    """A constant plus multiples of variables. A sum that has no variable left is a plain int."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: dict[Hashable, int], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant

    def __add__(self, other: "Number") -> "Number":
        if not isinstance(other, Affine):
            return Affine(self.terms, self.constant + other) if other else self
        terms = self.terms | {name: self.terms.get(name, 0) + factor for name, factor in other.terms.items()}
        terms = {name: factor for name, factor in terms.items() if factor}
        return Affine(terms, self.constant + other.constant) if terms else self.constant + other.constant

    def __mul__(self, factor: int) -> "Number":
        if factor == 1:
            return self
        terms = {name: own * factor for name, own in self.terms.items()}
        return Affine(terms, self.constant * factor) if factor else 0

    def __sub__(self, other: "Number") -> "Number":
        return self + other * -1

    def __rsub__(self, other: int) -> "Number":
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> "Affine":
        """Every term must be a multiple."""
        return Affine({name: own // divisor for name, own in self.terms.items()}, self.constant // divisor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Affine) and (self.terms, self.constant) == (other.terms, other.constant)

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))

    def __repr__(self) -> str:
        return " + ".join([*(f"{factor}·{name}" for name, factor in self.terms.items()), str(self.constant)])

    __radd__, __rmul__ = __add__, __mul__


Number: TypeAlias = int | Affine


def variable(name: Hashable) -> Affine:
    return Affine({name: 1})


def terms_of(number: Number) -> Mapping[Hashable, int]:
    return number.terms if isinstance(number, Affine) else {}


def constant_of(number: Number) -> int:
    return number.constant if isinstance(number, Affine) else number


def substituted(number: Number, values: Mapping[Hashable, Number]) -> Number:
    """Variables that `values` lacks stay."""
    if not isinstance(number, Affine) or values.keys().isdisjoint(number.terms):
        return number
    if len(number.terms) == 1:  # as most are: an offset from a buffer's address
        ((name, factor),) = number.terms.items()
        return values[name] * factor + number.constant
    terms: dict[Hashable, int] = {}
    constant = number.constant
    for name, factor in number.terms.items():
        value = values.get(name)
        constant += 0 if value is None else factor * constant_of(value)
        for inner, times in ({name: 1} if value is None else terms_of(value)).items():
            terms[inner] = terms.get(inner, 0) + factor * times
    terms = {name: factor for name, factor in terms.items() if factor}
    return Affine(terms, constant) if terms else constant


def evaluated(number: Number, values: Mapping[Hashable, int]) -> int:
    return constant_of(number) + sum(values[name] * factor for name, factor in terms_of(number).items())


def alignment_of(numbers: Sequence[Number], multiple_of: Callable[[Hashable], int] = lambda name: 1) -> int:
    """The largest power of two up to 16 that divides them all, given one that divides each variable."""
    terms = (factor * multiple_of(name) for number in numbers for name, factor in terms_of(number).items())
    return math.gcd(16, *terms, *map(constant_of, numbers))
