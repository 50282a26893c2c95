"""Checks of plain arguments. Each names the argument in its error."""

import math
import numbers

import numpy as np


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_integer(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}; got {value}")
    return int(value)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def check_number(name: str, value: object) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite; got {value}")
    return float(value)


def check_seed(seed: object) -> int:
    checked = check_integer("seed", seed, 0)
    if checked >> 64:
        raise ValueError(f"seed must be below 2**64; got {checked}")
    return checked


def check_rate(name: str, value: object) -> float:
    rate = value if type(value) is float else check_number(name, value)
    if not 0 <= rate < 1:
        raise ValueError(f"{name} must be at least 0 and below 1; got {value}")
    return rate


def check_positive(name: str, value: object) -> float:
    if (number := check_number(name, value)) <= 0:
        raise ValueError(f"{name} must be above 0; got {value}")
    return number
