"""What every reader shares so that a bad file gives a quick, clear error."""

import contextlib
import importlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from cuprnn._errors import Error, Unsupported, format_bytes

MAX_DEPTH = 100
"""Containers may nest this deep."""
MAX_ITEMS = 5_000_000
"""A walk through a file's structure may visit this many values."""
MAX_METADATA = 256 << 20
"""A header, configuration or pickle may be this large once decompressed."""
_MAX_RANK = 32
_FREE_SIZE = 64 << 20
_MAX_EXPANSION = 100


class FileError(Error):
    """A file is empty, truncated, damaged, of an unknown format or past a limit."""


class Damaged(Exception):
    """Raised by readers with the cause alone. `naming` adds the file."""


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn a reader's error into one line that names the file and the cause."""
    try:
        yield
    except Damaged as error:
        raise FileError(one_line(f"{path}: {error}")) from error.__cause__ or error
    except Error as error:
        raise type(error)(one_line(f"{path}: {error}")) from error


@contextlib.contextmanager
def blaming(kind: str) -> Iterator[None]:
    """Container libraries raise every kind of error on damaged input. Make `Damaged` of them all."""
    try:
        yield
    except (Damaged, Error):
        raise
    except Exception as error:
        raise Damaged(f"damaged or truncated {kind} file ({type(error).__name__}: {error})") from error


@contextlib.contextmanager
def within(part: str) -> Iterator[None]:
    """Say in which part of a folder or archive an error lies."""
    try:
        yield
    except (Damaged, Error) as error:
        error.args = (f"{part}: {error}",) if part else error.args
        raise


def one_line(message: str) -> str:
    """Text that may quote a file, made safe for a terminal."""
    printable = "".join(letter if letter.isprintable() else " " for letter in message[:2000])
    return " ".join(filter(None, printable.split(" ")))


def require(module: str, purpose: str, install: str = '".[convert]"') -> ModuleType:
    """Import an optional library, or a module that uses one, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        missing = error.name if module.startswith("cuprnn") and error.name else module
        where = " in the cuprnn checkout" if ".[" in install else ""
        raise Unsupported(
            f"{purpose} needs {missing}, which did not import. Run `pip install {install}`{where}"
        ) from error


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Damaged(f"values nest deeper than the limit of {MAX_DEPTH} levels")


class Budget:
    """Counts the values that a walk visits, since shared references can multiply them without bound."""

    def __init__(self, limit: int = MAX_ITEMS) -> None:
        self._limit, self._spent = limit, 0

    def spend(self, count: int = 1) -> None:
        self._spent += count
        if self._spent > self._limit:
            raise Damaged(f"it holds more than the limit of {self._limit:,} values")


def check_span(offset: int, nbytes: int, available: int, what: str) -> None:
    """`nbytes` from `offset` must lie within `available` bytes."""
    if offset < 0 or nbytes < 0 or offset + nbytes > available:
        raise Damaged(
            f"truncated or damaged: {what} needs {nbytes:,} bytes at offset {offset:,}, "
            f"but there are {available:,} in all"
        )


def _expansion_limit(stored: int) -> int:
    return max(_FREE_SIZE, _MAX_EXPANSION * stored)


def check_expansion(nbytes: int, stored: int, what: str) -> None:
    """Refuse to make `nbytes` out of `stored` bytes, where that is far more than weights compress."""
    if nbytes > _expansion_limit(stored):
        raise Damaged(
            f"{what} would expand from {format_bytes(stored)} to {format_bytes(nbytes)}; the limit is "
            f"{format_bytes(_FREE_SIZE)} or {_MAX_EXPANSION} times the stored size"
        )


class Expansion:
    """Adds up the bytes that are made from `stored` ones, since views and copies can repeat them at will."""

    def __init__(self, stored: int) -> None:
        self.stored, self._made = stored, 0

    @property
    def left(self) -> int:
        return _expansion_limit(self.stored) - self._made

    def spend(self, nbytes: int, what: str) -> None:
        self._made += nbytes
        check_expansion(self._made, self.stored, what)


def checked_shape(shape: Any, what: str) -> tuple[int, ...]:
    """A shape or strides from a file, as a tuple of integers that are not negative."""
    is_short_list = isinstance(shape, list | tuple) and len(shape) <= _MAX_RANK
    if not is_short_list or not all(isinstance(n, int | np.integer) and 0 <= n < 2**63 for n in shape):
        raise Damaged(f"{what} has an impossible shape or stride")
    return tuple(int(n) for n in shape)


def extent(shape: Sequence[int], strides: Sequence[int], what: str) -> int:
    """How many elements lie between a strided array's first and last, both counted."""
    shape, strides = checked_shape(shape, what), checked_shape(strides, what)
    if len(shape) != len(strides):
        raise Damaged(f"{what} has {len(shape)} axes but {len(strides)} strides")
    return 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))


def strided(storage: np.ndarray, shape: Sequence[int], strides: Sequence[int], what: str) -> np.ndarray:
    """A C-ordered copy of a view into a vector. `strides` count elements."""
    count, size = extent(shape, strides, what), storage.itemsize
    if count == 0:
        return np.empty(shape, storage.dtype)
    check_span(0, count * size, storage.nbytes, what)
    check_expansion(math.prod(shape) * size, storage.nbytes, what)
    steps = [step * size if n > 1 else 0 for n, step in zip(shape, strides, strict=True)]
    return np.ndarray(shape, storage.dtype, np.ascontiguousarray(storage), 0, steps).copy()


def array_from(
    data: bytes | memoryview | np.ndarray,
    dtype: DTypeLike,
    shape: object,
    what: str,
    order: Literal["C", "F"] = "C",
) -> np.ndarray:
    """An array over bytes that must be exactly as many as its shape needs."""
    shape, dtype = checked_shape(shape, what), np.dtype(dtype)
    if dtype.hasobject or math.prod(shape) * dtype.itemsize != len(data):
        raise Damaged(f"{what} is {dtype.name} of shape {shape}, but has {len(data):,} bytes")
    return np.frombuffer(data, dtype).reshape(shape, order=order)
