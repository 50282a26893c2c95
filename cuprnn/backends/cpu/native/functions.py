"""The element-wise operations on vectors. NaN and infinities come out as NumPy's do.

They count on denormals being flushed to zero.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from cuprnn.backends.cpu.native.ir import Value, real

_LN2 = math.log(2)
# The first part has so few digits that its product with an exponent is exact. Positive parts keep a −0.
_LN2_PARTS = {4: (0.693145751953125, 1.4286068203094173e-6), 8: (0.6931471803691238, 1.9082149292705877e-10)}
_PI = Fraction("3.14159265358979323846264338327950288419716939937510")

# What may need the C library, one lane at a time, under its name there.
IN_C_LIBRARY = {
    **{
        name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "cbrt", "log2", "log10", "hypot", "fmod")
    },
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "sinh", "cosh", "tanh", "tan2")},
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
def _series(itemsize: int) -> list[float]:
    """Of r·coth(r/2) in r², for |r| ≤ ln 2 / 2. It is 2 at zero, and right at Chebyshev's points."""
    count = 2 if itemsize == 4 else 5
    squares = (1 + np.cos((np.arange(count) + 0.5) * np.pi / count)) / 2 * (_LN2 / 2) ** 2
    # (r·coth(r/2) − 2) / r² as a continued fraction, which cancels nothing.
    tail = functools.reduce(lambda rest, even: even + squares / rest, range(46, 2, -4), 50 + 0 * squares)
    return [2.0, *np.linalg.solve(np.vander(squares, increasing=True), 1 / tail)]


def _exp_parts(x: Value, rate: float = 1, exact: bool = False) -> tuple[Value, Value, Value]:
    """s, p and r with e^(rate·x) = s·(p + r) / (p − r), so that tanh and sigmoid need one division.

    s is a power of two, which must be in range. With `exact`, r has every digit.
    """
    form = _format(x)
    # Adding this rounds to a whole number, and leaves s's exponent field in the low bits.
    shifter = 1.5 * 2.0**form.nmant + form.maxexp - 1
    shifted = x.times_plus(rate / _LN2, shifter)
    power, rest = shifted - shifter, x
    for part in _LN2_PARTS[x.type.itemsize] if exact else [_LN2]:
        rest = power.times_plus(-part / rate, rest)
    series = [term * rate ** (2 * index - 1) for index, term in enumerate(_series(x.type.itemsize))]
    return (shifted.bits << form.nmant).cast("bitcast", x.type), _polynomial(rest * rest, series), rest


def _exp_less(x: Value, less: float) -> Value:
    form = _format(x)
    x = x.at_most((form.maxexp + 0.25) * _LN2).at_least((form.minexp - 1) * _LN2)
    scale, p, r = _exp_parts(x, exact=True)
    scale = scale.at_most(float(form.max))  # for the power of two that is just out of range
    rest = (r + r) / (p - r)
    # Near the least normal number, a product of `rest` alone would be flushed where it is not fused.
    return scale.times_plus(rest, -(less - scale)) if less else scale * (rest + 1)


def sigmoid(x: Value) -> Value:
    # At the lower limit s is zero. The upper one is where the result is 1 in any type.
    scale, p, r = _exp_parts(x.at_least(-(_format(x).maxexp - 1) * _LN2).at_most(40))
    upper = p + r
    return scale * upper / scale.times_plus(upper, p - r)


def tanh(x: Value) -> Value:
    scale, p, r = _exp_parts(x.at_least(-40).at_most(40), 2)
    below, above = -(1 - scale), scale + 1  # −0 at zero, which keeps the sign of r
    return below.times_plus(p, above * r) / above.times_plus(p, below * r)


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
    return (abs(found) < math.inf).choose((found + lost).intrinsic("copysign", x), found)


def rint(x: Value) -> Value:
    size, whole = abs(x), 2.0 ** _format(x).nmant
    return (size < whole).choose((size + whole - whole).intrinsic("copysign", x), x)


def floor(x: Value) -> Value:
    nearest = rint(x)
    return (nearest > x).choose(nearest - 1, nearest)


def arctan(x: Value) -> Value:
    size = abs(x)
    is_far, is_near = size > math.tan(3 * math.pi / 8), size < math.tan(math.pi / 8)
    ratio = is_near.choose(size, is_far.choose(-1, size - 1)) / is_near.choose(
        1, is_far.choose(size, size + 1)
    )
    series = [(-1) ** index / (2 * index + 1) for index in range(9 if x.type.itemsize == 4 else 20)]
    centre = is_near.choose(0, is_far.choose(math.pi / 2, x.like(math.pi / 4)))
    return _polynomial(ratio * ratio, series).times_plus(ratio, centre).intrinsic("copysign", x)


def _sine(x: Value, half_turns: float = 0) -> Value:
    """Of x + π·half_turns."""
    form = _format(x)
    shifter, bits = 1.5 * 2.0**form.nmant, form.nmant // 2
    shifted = x.times_plus(1 / math.pi, half_turns) + shifter
    turns, rest, left = shifted - shifter - half_turns, x, _PI
    for index in range(1, 5):  # but for the last, each part's product with `turns` is exact
        part = left - left % Fraction(1, 2 ** (bits * index - 2)) if index < 4 else left
        rest, left = turns.times_plus(-float(part), rest), left - part
    series = [
        (-1) ** index / math.factorial(2 * index + 1) for index in range(7 if x.type.itemsize == 4 else 11)
    ]
    found = (rest * _polynomial(rest * rest, series)).bits ^ shifted.bits << form.bits - 1
    return (abs(x) < 2.0 ** (bits + 1)).choose(found.cast("bitcast", x.type), math.nan)


def _sinh(x: Value) -> Value:
    grown = _exp_less(abs(x), 1)
    return ((grown + grown / (grown + 1)) * 0.5).intrinsic("copysign", x)


def _log_to(base: int, x: Value) -> Value:
    """Not of a power of the base, whose logarithm must be whole."""
    found = log(x) * (1 / math.log(base))
    return (abs(found - rint(found)) > abs(found) * float(4 * _format(x).eps)).choose(found, math.nan)


def _hypot(a: Value, b: Value) -> Value:
    squares, form = a.times_plus(a, b * b), _format(a)
    is_in_range = (squares > float(form.tiny / form.eps)) & (squares < math.inf)
    return is_in_range.choose(squares.intrinsic("sqrt"), math.nan)


def _fmod(a: Value, b: Value) -> Value:
    """Of two float32. With few enough turns, float64 rounds nothing."""
    turns = floor(abs(a / b))
    return (turns < 2.0**26).choose((abs(a) - turns * abs(b)).intrinsic("copysign", a), math.nan)


# These give NaN for what they cannot do.
_QUICK: dict[str, Callable[..., Value]] = {
    "sin": _sine,
    "cos": lambda x: _sine(x, 0.5),
    "tan": lambda x: _sine(x) / _sine(x, 0.5),
    "log2": functools.partial(_log_to, 2),
    "log10": functools.partial(_log_to, 10),
    "hypot": _hypot,
}
# So do these, which need float64 to be right in float32.
_QUICK_IN_FLOAT64: dict[str, Callable[..., Value]] = {
    "sinh": _sinh,
    "fmod": _fmod,
    "cosh": lambda x: ((grown := _exp_less(x, 0)) + 1 / grown) * 0.5,
    "power": lambda a, b: (a.bits < 0).choose(math.nan, _exp_less(b * log(a), 0)),
}


def with_c_library(op: str, address: Value, *arguments: Value) -> Value:
    """One of `IN_C_LIBRARY`, whose function of doubles is at this address."""
    kind = arguments[0].type
    if op in _QUICK:
        quick = _QUICK[op](*arguments)
    elif op in _QUICK_IN_FLOAT64 and kind.itemsize == 4:
        widened = (each.cast("fpext", kind.of("double")) for each in arguments)
        quick = _QUICK_IN_FLOAT64[op](*widened).cast("fptrunc", kind)
    else:
        return _by_lanes(address, arguments)
    has_failed = quick.differs(quick)
    (found,) = address.function.either(
        has_failed.any(), lambda: [has_failed.choose(_by_lanes(address, arguments), quick)], [quick]
    )
    return found


def _by_lanes(address: Value, arguments: Sequence[Value]) -> Value:
    function, kind, double = address.function, arguments[0].type, real(8)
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
    "exact_divide": operator.truediv,
    "to_float32": lambda x: x.cast("fptrunc", x.type.of("float")).cast("fpext", x.type),
    "to_float64": lambda x: x,
    "negative": operator.neg,
    "abs": abs,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "exp": lambda x: _exp_less(x, 0),
    "expm1": lambda x: _exp_less(x, 1),
    "log": log,
    "log1p": log1p,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "arctan": arctan,
    "maximum": lambda a, b: b.equals(b).choose(a.at_least(b), b),
    "minimum": lambda a, b: b.equals(b).choose(a.at_most(b), b),
    "sign": lambda x: (x > 0).choose(1, (x < 0).choose(-1, abs(x))),
    "rint": rint,
    "floor": floor,
    "ceil": lambda x: -floor(-x),
    "trunc": lambda x: floor(abs(x)).intrinsic("copysign", x),
}


def folded(vectors: list[Value], op: str) -> Value:
    """All their lanes as one."""
    combine, singles = VECTORISED[op], []
    for vector in vectors:
        while (lanes := vector.type.lanes) > 1:
            singles += [vector.shuffled([lanes - 1])] if lanes % 2 else []
            half = lanes // 2
            vector = combine(vector.shuffled(range(half)), vector.shuffled(range(half, 2 * half)))
        singles.append(vector)
    while len(singles) > 1:
        singles.append(combine(singles.pop(), singles.pop()))
    return singles[0]
