"""The numbers and strings of a Torch7 file, in its binary and its ASCII form."""

import re
import struct
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from cuprnn.convert._guards import Damaged, check_span
from cuprnn.convert._source import Source

Elements: TypeAlias = Callable[[int, int], np.ndarray]
"""Reads a count of a storage's elements from an offset."""

_MAX_RANK = 32


class Binary:
    def __init__(self, source: Source, long_bytes: int) -> None:
        self._source, self._position = source, 0
        self.long_dtype = np.dtype(f"<i{long_bytes}")

    @property
    def is_at_end(self) -> bool:
        return self._position == self._source.size

    def text(self, length: int) -> bytes:
        data = self._source.read(self._position, length, "a value")
        self._position += length
        return data

    def integer(self) -> int:
        return int.from_bytes(self.text(4), "little", signed=True)

    def long(self) -> int:
        return int.from_bytes(self.text(self.long_dtype.itemsize), "little", signed=True)

    def longs(self, rank: int) -> tuple[int, ...]:
        return tuple(self.long() for _ in range(_checked_rank(rank)))

    def number(self) -> float:
        return float(struct.unpack("<d", self.text(8))[0])

    def elements(self, dtype: np.dtype, size: int) -> Elements:
        """Step over a storage's elements, leaving them in the file until they are wanted."""
        source, start, width = self._source, self._position, dtype.itemsize
        check_span(start, size * width, source.size, "a storage")
        self._position += size * width
        return lambda at, count: np.frombuffer(
            source.read(start + at * width, count * width, "a storage"), dtype
        )


class Ascii:
    """Each write is one line, and a write of nothing is no line. Strings and bytes are written raw."""

    long_dtype = np.dtype("int64")

    def __init__(self, source: Source) -> None:
        self._data, self._position = source.read_all(), 0
        if self._data[1:3] == b"\r\n":  # written in text mode on Windows
            self._data = self._data.replace(b"\r\n", b"\n")

    def text(self, length: int) -> bytes:
        start = self._position
        check_span(start, length, len(self._data), "a value")
        self._position += length + (length > 0)
        return self._data[start : start + length]

    def _line(self) -> bytes:
        end = self._data.find(b"\n", self._position)
        if end < 0 and not _ends_whole(self._data[self._position :]):
            raise Damaged("truncated: the file ends in the middle of a value")
        return self.text((len(self._data) if end < 0 else end) - self._position)

    def integer(self) -> int:
        return int(self._line())

    long = integer

    def longs(self, rank: int) -> tuple[int, ...]:
        return tuple(map(int, _words(self._line(), rank))) if _checked_rank(rank) else ()

    def number(self) -> float:
        return float(self._line())

    def elements(self, dtype: np.dtype, size: int) -> Elements:
        if dtype.itemsize == 1 or size == 0:
            raw = np.frombuffer(self.text(size), dtype)
            return lambda at, count: raw[at : at + count]
        line = self._line()
        check_span(0, size, len(line), "a storage")

        def read(at: int, count: int) -> np.ndarray:
            with np.errstate(over="raise"):
                return np.array(_words(line, size)[at : at + count], dtype)

        return read


Stream: TypeAlias = Binary | Ascii


def _ends_whole(line: bytes) -> bool:
    """Whether a last line lacks only its newline. Torch writes 9 digits of a float, and 17 of a double."""
    word = line[-40:].decode("latin-1").rpartition(" ")[2].strip()
    if not re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d\d+)?", word):
        return False
    with np.errstate(over="ignore"):
        return word == f"{np.float32(word):.9g}" or word == f"{float(word):.17g}" or len(word) > 16


def _checked_rank(rank: int) -> int:
    if not 0 <= rank <= _MAX_RANK:
        raise Damaged(f"a tensor has {rank} axes")
    return rank


def _words(line: bytes, count: int) -> list[bytes]:
    words = line.split()
    if len(words) != count:
        raise Damaged(f"a line has {len(words):,} numbers where {count:,} are needed")
    return words
