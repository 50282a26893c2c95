"""Arithmetic on numbers and arrays alike, so that one formula serves a tiling and a table of thousands.

Unlike NumPy's functions, these give Python numbers for Python numbers.
"""

from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Number = TypeVar("Number", int, float)
Table: TypeAlias = NDArray[Any]  # with an entry for each tiling


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def padded(size: int, multiple: int = 8) -> int:
    return ceil_div(size, multiple) * multiple


def where(condition: bool | Table, if_true: Number, if_false: Number) -> Number:
    if isinstance(condition, np.ndarray):
        return cast(Number, np.where(condition, if_true, if_false))
    return if_true if condition else if_false


def take(column: object, rows: Table | int) -> Any:
    """Some rows of a table's column, or one. What is no array is the same in every row."""
    if not isinstance(column, np.ndarray):
        return column
    return column[rows] if isinstance(rows, np.ndarray) else column.item(rows)


def minimum(a: Number, b: Number) -> Number:
    return cast(Number, np.minimum(a, b)) if _has_array(a, b) else min(a, b)


def maximum(a: Number, b: Number) -> Number:
    return cast(Number, np.maximum(a, b)) if _has_array(a, b) else max(a, b)


def soft_maximum(a: float, b: float, c: float, norm: float) -> float:
    """The time under three bounds that overlap well, but not perfectly."""
    return float((a**norm + b**norm + c**norm) ** (1 / norm))


def next_power_of_two(count: int) -> int:
    return 1 << (np.frexp(count - 1)[1] if _has_array(count) else (count - 1).bit_length())


def _has_array(a: object, b: object = None) -> bool:
    return isinstance(a, np.ndarray) or isinstance(b, np.ndarray)
