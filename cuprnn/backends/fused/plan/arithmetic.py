"""Arithmetic on numbers and arrays alike, so that one formula serves a tiling and a table of thousands.

Unlike NumPy's functions, these give Python numbers for Python numbers.
"""

from typing import Any, TypeVar, cast

import numpy as np

Number = TypeVar("Number", int, float)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def padded(size: int, multiple: int = 8) -> int:
    return ceil_div(size, multiple) * multiple


def where(condition: Any, if_true: Number, if_false: Number) -> Number:
    if isinstance(condition, np.ndarray):
        return cast(Number, np.where(condition, if_true, if_false))
    return if_true if condition else if_false


def minimum(a: Number, b: Number) -> Number:
    return cast(Number, np.minimum(a, b)) if _has_array(a, b) else min(a, b)


def maximum(a: Number, b: Number) -> Number:
    return cast(Number, np.maximum(a, b)) if _has_array(a, b) else max(a, b)


def next_power_of_two(count: int) -> int:
    return 1 << (np.frexp(count - 1)[1] if _has_array(count) else (count - 1).bit_length())


def _has_array(a: object, b: object = None) -> bool:
    return isinstance(a, np.ndarray) or isinstance(b, np.ndarray)
