"""`Script`: launches that are recorded once, and then run for any addresses, T and lengths.

A small layer takes the GPU less time than Python needs to describe it. But every argument that differs
between calls is a sum of multiples of a few numbers. So a script holds the arguments ready in memory, brings
those words up to date with one matrix product, and makes the bare calls. No stream is captured.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

_CHUNK_BYTES, _ALIGNMENT, _WORD = 16384, 64, 2**64 - 1


class Affine:
    """A constant plus multiples of variables, by name. Sums that have no variable left are plain ints."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: dict[str, int], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant

    def __add__(self, other: "Number") -> "Number":
        if not isinstance(other, Affine):
            return Affine(self.terms, self.constant + other)
        terms = self.terms | {name: self.terms.get(name, 0) + factor for name, factor in other.terms.items()}
        terms = {name: factor for name, factor in terms.items() if factor}
        return Affine(terms, self.constant + other.constant) if terms else self.constant + other.constant

    def __mul__(self, factor: int) -> "Number":
        return factor and Affine(
            {name: own * factor for name, own in self.terms.items()}, self.constant * factor
        )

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

    __radd__, __rmul__ = __add__, __mul__


Number: TypeAlias = Any
"""An int or an `Affine`."""

Fail = Callable[[int], None]
"""Told of a call's status if that is not 0. It raises, or mends the matter."""


def variable(name: str) -> Affine:
    return Affine({name: 1})


STREAM = variable("stream")
SCALE_32, SCALE_64 = variable("scale_32"), variable("scale_64")  # the bits of a float and a double


class Script:
    """Args:
    names: The variables, in the order in which `run` gets them.
    multiples: A power of two that divides a variable, where that is known.
    sizes: How many of the first variables are sizes, which `add_for_new_sizes` is about.
    """

    def __init__(self, names: Sequence[str], multiples: Mapping[str, int] = {}, sizes: int = 0) -> None:
        self._columns, self._multiples, self._size_count = (
            {name: i for i, name in enumerate(names)},
            multiples,
            sizes,
        )
        self._chunks: list[tuple[np.ndarray, dict[int, Affine]]] = []
        self._free, self._end = 0, 0
        self._calls: list[tuple[Any, tuple[Any, ...], Fail]] = []
        self._resized_calls: list[tuple[Any, tuple[Any, ...], Fail]] = []
        self._updates: list[tuple[np.ndarray, np.ndarray, np.ndarray]] | None = None
        self._sizes: Sequence[int] = ()
        self._values, self._lock = np.ones(len(names) + 1, np.uint64), threading.Lock()
        self._write = functools.partial(struct.Struct(f"{len(names)}Q").pack_into, self._values.data, 0)

    def run(self, values: list[int]) -> None:
        with self._lock:
            self._write(*values)
            for words, places, factors in self._updates or self._finish():
                words[places] = factors.dot(self._values)
            calls, sizes = self._calls, values[: self._size_count]
            if sizes != self._sizes:
                calls, self._sizes = self._resized_calls + calls, sizes
            for function, arguments, fail in calls:
                if status := function(*arguments):
                    fail(status)

    def add(self, function: Any, arguments: tuple[Any, ...], fail: Fail) -> None:
        self._calls.append((function, arguments, fail))

    def add_for_new_sizes(self, function: Any, arguments: tuple[Any, ...], fail: Fail) -> None:
        """It comes before all others, and only when a size differs from the last run's."""
        self._resized_calls.append((function, arguments, fail))

    def struct(self, kind: Any, **fields: Any) -> Any:
        """A ctypes struct that follows the variables. Inner structs are dicts or tuples, and arrays lists."""
        address = self._take(ctypes.sizeof(kind))
        self._fill(kind, address, fields)
        return kind.from_address(address)

    def word(self, value: Number) -> ctypes.c_void_p:
        """A word that follows the variables, to pass by value or with `ctypes.byref`."""
        address = self._take(8, 8)
        self._fill(ctypes.c_uint64, address, value)
        return ctypes.c_void_p.from_address(address)

    def alignment(self, *values: Number) -> int:
        """The largest power of two up to 16 that divides them all, in every run."""
        bits = 16
        for value in values:
            bits |= value.constant if isinstance(value, Affine) else value
            for name, factor in getattr(value, "terms", {}).items():
                bits |= factor * self._multiples.get(name, 1)
        return bits & -bits

    def _take(self, nbytes: int, alignment: int = _ALIGNMENT) -> int:
        self._free += -self._free % alignment
        if self._free + nbytes > self._end:
            words = np.zeros(_CHUNK_BYTES // 8, np.uint64)
            self._chunks.append((words, {}))
            self._free, self._end = (
                words.ctypes.data + -words.ctypes.data % _ALIGNMENT,
                words.ctypes.data + words.nbytes,
            )
        self._free += nbytes
        return self._free - nbytes

    def _fill(self, kind: Any, address: int, value: Any) -> None:
        if isinstance(value, Affine):
            assert ctypes.sizeof(kind) == 8
            self._chunks[-1][1][(address - self._end + _CHUNK_BYTES) // 8] = value
        elif isinstance(value, dict | tuple) and hasattr(kind, "_fields_"):
            kinds = dict(kind._fields_)
            for name, own in value.items() if isinstance(value, dict) else zip(kinds, value, strict=False):
                self._fill(kinds[name], address + getattr(kind, name).offset, own)
        elif isinstance(value, list | tuple):
            for index, own in enumerate(value):
                assert index < kind._length_
                self._fill(kind._type_, address + index * ctypes.sizeof(kind._type_), own)
        elif value:
            kind.from_address(address).value = value

    def _finish(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        self._updates = []
        for words, dynamic in self._chunks:
            # Unsigned arithmetic wraps, which gives negative factors their meaning.
            factors = np.zeros((len(dynamic), len(self._values)), np.uint64)
            for row, value in enumerate(dynamic.values()):
                factors[row, -1] = value.constant & _WORD
                for name, factor in value.terms.items():
                    factors[row, self._columns[name]] = factor & _WORD
            self._updates.append((words, np.array(list(dynamic), np.intp), factors))
        return self._updates
