"""The element-wise operations on vectors. NaN and infinities come out as NumPy's do.

They count on denormals being flushed to zero.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from cuprnn.backends.cpu.native.ir import Value

_LN2 = math.log(2)
# The first part has so few digits that its product with an exponent is exact.
_LN2_PARTS = {4: (0.693359375, -2.1219444005469057e-4), 8: (0.6931471803691238, 1.9082149292705877e-10)}

# What is left to the C library, one lane at a time, under its name there.
IN_C_LIBRARY = {
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "cbrt")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    "power": "pow",
}

COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
    "not_equal": Value.differs,
}


def _format(x: Value) -> np.finfo:
    return np.finfo(f"f{x.type.itemsize}")


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total


@functools.cache
def _exp_series(itemsize: int) -> list[float]:
    """Of (e^r − 1 − r) / r² for |r| ≤ ln 2 / 2: Taylor's, shortened through Chebyshev's."""
    taylor = np.polynomial.Polynomial([1 / math.factorial(power + 2) for power in range(16)])
    series = taylor.convert([-_LN2 / 2, _LN2 / 2], np.polynomial.Chebyshev).truncate(
        5 if itemsize == 4 else 11
    )
    return list(series.convert(kind=np.polynomial.Polynomial).coef)


def _exp_parts(x: Value, rate: float = 1, halved: bool = False) -> tuple[Value, Value]:
    """s and p with e^(rate·x) = s·(1 + rate·p). s is a power of two, which must be in range, or half that."""
    form = _format(x)
    # Adding this rounds to a whole number, and leaves s's exponent field in the low bits.
    shifter = 1.5 * 2.0**form.nmant + form.maxexp - 1 - halved
    shifted = x.times_plus(rate / _LN2, shifter)
    power, rest = shifted - shifter, x
    for part in _LN2_PARTS[x.type.itemsize] if halved else [_LN2]:
        rest = power.times_plus(-part / rate, rest)
    series = [term * rate ** (index + 1) for index, term in enumerate(_exp_series(x.type.itemsize))]
    return (shifted.bits << form.nmant).cast("bitcast", x.type), _polynomial(rest, series).times_plus(
        rest * rest, rest
    )


def _exp_less(x: Value, less: float) -> Value:
    form = _format(x)
    half, rest = _exp_parts(x.at_most((form.maxexp + 0.25) * _LN2).at_least(form.minexp * _LN2), halved=True)
    return half.times_plus(rest, half - less / 2 if less else half) * 2


def sigmoid(x: Value) -> Value:
    limit = (_format(x).maxexp - 1) * _LN2  # whose sigmoid is denormal, and so zero
    scale, rest = _exp_parts(x.at_least(-limit).at_most(40), -1)
    return 1 / (-scale).times_plus(rest, scale + 1)


def tanh(x: Value) -> Value:
    scale, rest = _exp_parts(x.at_least(-20).at_most(20), 2)
    half_expm1 = scale.times_plus(rest, scale.times_plus(0.5, -0.5))
    return half_expm1 / (half_expm1 + 1)


def log(x: Value) -> Value:
    form = _format(x)
    one, least = (int(form.dtype.type(value).view(f"i{x.type.itemsize}")) for value in (1, 0.5**0.5))
    moved = x.bits + (one - least)
    exponent = (moved >> form.nmant).cast("trunc", x.type.of("i32")) - (form.maxexp - 1)
    mantissa = ((moved & (1 << form.nmant) - 1) + least).cast("bitcast", x.type)  # from √½ to √2
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _polynomial(ratio * ratio, [2 / odd for odd in range(1, 10 if x.type.itemsize == 4 else 22, 2)])
    found = exponent.cast("sitofp", x.type).times_plus(_LN2, ratio * series)
    return (x > 0).choose((x < math.inf).choose(found, x), x.equals(0).choose(-math.inf, x.like(math.nan)))


def log1p(x: Value) -> Value:
    total = x + 1
    found, lost = log(total), (x - (total - 1)) / total
    return (abs(found) < math.inf).choose(found + lost, found)


def rint(x: Value) -> Value:
    size, whole = abs(x), 2.0 ** _format(x).nmant
    return (size < whole).choose((size + whole - whole).intrinsic("copysign", x), x)


def floor(x: Value) -> Value:
    nearest = rint(x)
    return (nearest > x).choose(nearest - 1, nearest)


def to_bfloat16(x: Value) -> Value:
    """A float32 rounded to that type."""
    bits = x.bits
    return x.equals(x).choose((bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).cast("bitcast", x.type), x)


def to_float16(x: Value) -> Value:
    size = abs(x)
    shifter = (size.at_least(2.0**-14).at_most(2.0**16).bits & 0x7F800000).cast("bitcast", x.type) * 2.0**13
    rounded = size + shifter - shifter
    return (rounded > 65504).choose(math.inf, rounded).intrinsic("copysign", x)


def constant_power(x: Value, exponent: float) -> Value | None:
    """For the small whole and half exponents, which need no logarithm."""
    if not (2 * exponent).is_integer() or abs(exponent) > 8:
        return None
    factors = [x] * int(abs(exponent)) + ([] if exponent.is_integer() else [x.intrinsic("sqrt")])
    product = functools.reduce(operator.mul, factors) if factors else x.like(1)
    return 1 / product if exponent < 0 else product


def by_lanes(address: Value, *arguments: Value) -> Value:
    """Call a C function of doubles for each lane."""
    function, kind = address.function, arguments[0].type
    double = kind.of("double").times(0)
    loop = function.loop(0, arguments[0])
    index, found = loop.values
    result = function.call(
        address, *(each.lane(index).cast("fpext", double) for each in arguments), result=double
    )
    found, index = found.with_lane(index, result.cast("fptrunc", kind.times(0))), index + 1
    loop.repeat(index, found, provided=index < kind.lanes)
    return found


VECTORISED: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": abs,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "exp": lambda x: _exp_less(x, 0),
    "expm1": lambda x: _exp_less(x, 1),
    "log": log,
    "log1p": log1p,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "maximum": lambda a, b: b.equals(b).choose(a.at_least(b), b),
    "minimum": lambda a, b: b.equals(b).choose(a.at_most(b), b),
    "sign": lambda x: (x > 0).choose(1, (x < 0).choose(-1, abs(x))),
    "rint": rint,
    "floor": floor,
    "ceil": lambda x: -floor(-x),
    "trunc": lambda x: floor(abs(x)).intrinsic("copysign", x),
}

ROUNDINGS = {"float16": to_float16, "bfloat16": to_bfloat16}
