"""NumPy's element-wise functions in the graph's few operations. Common spellings that overflow are mended."""

import functools
import math
from collections.abc import Callable

import numpy as np

from cuprnn._compiler import graph
from cuprnn._compiler.graph import Node, Value, apply, where
from cuprnn._compiler.operations import COMPARISONS, ELEMENTWISE

Formula = Callable[..., Node]
_LN2 = math.log(2)


def negative(a: Node) -> Node:
    return a.args[0] if a.op == "negative" else -a


def sigmoid(a: Node) -> Node:
    return apply("sigmoid", a)


def softplus(a: Node) -> Node:
    # `where`, since maximum and abs have no slope at zero.
    is_positive = apply("less", 0, a)
    return where(is_positive, a, 0) + apply("log1p", apply("exp", where(is_positive, negative(a), a)))


def logaddexp(a: Node, b: Node) -> Node:
    for first, second in ((a, b), (b, a)):
        if graph.is_constant(second, 0):
            return softplus(first + second)
    a_leads = apply("less", b, a)
    high, low = where(a_leads, a, b), where(a_leads, b, a)
    gap = where(_is_infinite(low), -math.inf, low - high)  # ∞ − ∞ is NaN
    return high + apply("log1p", apply("exp", gap))


def root(squares: Node) -> Node:
    """The square root in a norm, with no slope at zero, which is where a state starts."""
    return where(squares, apply("sqrt", where(squares, squares, 1)), 0)


def _hypot(a: Node, b: Node) -> Node:
    """With no slope at the origin, as `root`."""
    size = apply("abs", a) + apply("abs", b)
    return where(size, apply("hypot", where(size, a, 1), b), 0)


def _constant_plus_exp(node: Node) -> tuple[float, Node] | None:
    """c and exp(u), if the node is their sum and c is positive."""
    for c, power in (node.args, node.args[::-1]) if node.op == "add" else ():
        if c.op == "constant" and 0 < c.attribute < math.inf and power.op == "exp":
            return c.attribute, power
    return None


def divide(a: Node, b: Node) -> Node:
    if not (found := _constant_plus_exp(b)):
        return a / b
    c, power = found
    if a is power:
        return sigmoid(power.args[0] - math.log(c))
    # With a small c, a / c would overflow where the sigmoid underflows.
    return a * sigmoid(negative(power.args[0])) if c == 1 else a / b


def log(a: Node) -> Node:
    if a.op == "sigmoid":
        return -softplus(negative(a.args[0]))
    if found := _constant_plus_exp(a):
        return logaddexp(found[1].args[0], graph.constant(math.log(found[0])))
    return apply("log", a)


def _logarithm(op: str, base: int) -> Formula:
    """Its own operation is exact at the powers of the base."""
    return lambda a: apply(op, a) if (natural := log(a)).op == "log" else natural / math.log(base)


def power(a: Node, b: Node) -> Node:
    if b.op != "constant" or abs(b.attribute) not in (0.5, 1, 2, 3, 4):
        return apply("power", a, b)
    size = abs(b.attribute)
    result = apply("sqrt", a) if size == 0.5 else functools.reduce(Node.__mul__, [a] * int(size))
    return result if b.attribute > 0 else divide(graph.constant(1), result)


def _extreme(op: str) -> Formula:
    """The second argument wins a tie, so a constant goes there, and relu has no slope at zero."""
    return lambda a, b: apply(op, b, a) if a.op in ("constant", "array") else apply(op, a, b)


maximum, minimum = _extreme("maximum"), _extreme("minimum")


def truth(a: Value) -> Node:
    return apply("not_equal", a, 0)


def _is_nan(a: Node) -> Node:
    return apply("not_equal", a, a)


def _is_infinite(a: Node) -> Node:
    return apply("equal", apply("abs", a), math.inf)


def _is_negative(a: Node) -> Node:
    """With −0, which 1/a tells from 0."""
    return apply("less", where(a, a, 1 / a), 0)


def _has_other_sign(rest: Node, b: Node) -> Node:
    return apply("less", rest * apply("sign", b), 0)


def _remainder(a: Node, b: Node) -> Node:
    """It has b's sign, also as a zero."""
    rest, sign = apply("fmod", a, b), apply("sign", b)
    return (rest * sign + where(_has_other_sign(rest, b), b * sign, 0)) * sign


def _floor_divide(a: Node, b: Node) -> Node:
    """From the remainder, which is exact: 1 / 0.1 rounds up to 10, but 1 // 0.1 is 9."""
    rest = apply("fmod", a, b)
    turns = where(b, (a - rest) / b - _has_other_sign(rest, b), a / b)
    whole = apply("floor", turns)
    return where(turns, whole + apply("less", 0.5, turns - whole), apply("floor", a / b) * 0)


def _exact(a: Node) -> Node:
    """A mean, and a GPU's quotient, are products with a reciprocal, and 49 · (1 / 49) is less than 1."""
    if a.op == "multiply" and (total := a.args[0]).op == "sum":
        count = graph.size(total.args[0].shape[total.attribute])
        return apply("exact_divide", total, count) if a.args[1] is (1 / count) else a
    if a.op in graph.VIEWS and a.args[0].op in (*graph.VIEWS, "divide"):
        return graph.rebuild(a, [_exact(a.args[0])])
    return apply("exact_divide", *a.args) if a.op == "divide" else a


def _jump(op: str, *args: Node) -> Node:
    """A rounding or a comparison, where the last digit matters. That of a sign does not."""
    is_sign = any(graph.is_constant(arg, 0) for arg in args)
    return apply(op, *(args if is_sign or any(map(_is_chosen, args)) else map(_exact, args)))


def _is_chosen(a: Node) -> bool:
    """A value has to equal what was chosen from it, and so must not be computed anew in another way."""
    return _is_chosen(a.args[0]) if a.op in ("negative", *graph.VIEWS) else a.op in ("max", "take")


def rounded(a: Node, decimals: int) -> Node:
    scale = 10.0 ** abs(decimals)
    return apply("rint", a * scale) / scale if decimals >= 0 else _jump("rint", a / scale) * scale


def sinc(a: Node) -> Node:
    """Near zero by its series, since the slope of the quotient cancels there."""
    angle = a * math.pi
    is_near = apply("less", apply("abs", angle), 0.25)
    near, far, series = where(is_near, angle, 0), where(is_near, 1, angle), graph.constant(1)
    for even in range(12, 0, -2):
        series = 1 - near * near * (1 / (even * (even + 1))) * series
    return where(is_near, series, apply("sin", far) / far)


_AS_THEY_ARE = {op for op in ELEMENTWISE if isinstance(getattr(np, op, None), np.ufunc)} - {"abs"}

PREDICATES: dict[str, Formula] = {
    **{op: functools.partial(_jump, op) for op in COMPARISONS},
    "greater": lambda a, b: _jump("less", b, a),
    "greater_equal": lambda a, b: _jump("less_equal", b, a),
    "logical_and": lambda a, b: truth(a) * truth(b),
    "logical_or": lambda a, b: truth(truth(a) + truth(b)),
    "logical_xor": lambda a, b: apply("not_equal", truth(a), truth(b)),
    "logical_not": lambda a: apply("equal", a, 0),
    "isnan": _is_nan,
    "isinf": _is_infinite,
    "isfinite": graph.is_finite,
    "signbit": _is_negative,
}

ARITHMETIC: dict[str, Formula] = {
    **{op: functools.partial(apply, op) for op in sorted(_AS_THEY_ARE - PREDICATES.keys())},
    **{op: functools.partial(_jump, op) for op in ("floor", "ceil", "rint", "trunc")},
    **dict.fromkeys(("absolute", "fabs"), lambda a: apply("abs", a)),
    **dict.fromkeys(("positive", "conjugate"), lambda a: a),
    "power": power,
    "float_power": lambda a, b: apply("to_float64", power(a, b)),
    **dict.fromkeys(("deg2rad", "radians"), lambda a: a * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda a: a * (180 / math.pi)),
    "negative": negative,
    "divide": divide,
    "reciprocal": lambda a: divide(graph.constant(1), a),
    "square": lambda a: a * a,
    "maximum": maximum,
    "minimum": minimum,
    "fmax": lambda a, b: where(_is_nan(a), b, where(_is_nan(b), a, maximum(a, b))),
    "fmin": lambda a, b: where(_is_nan(a), b, where(_is_nan(b), a, minimum(a, b))),
    "log": log,
    "log1p": lambda a: softplus(a.args[0]) if a.op == "exp" else apply("log1p", a),
    "log2": _logarithm("log2", 2),
    "log10": _logarithm("log10", 10),
    "exp2": lambda a: apply("power", 2, a),
    "logaddexp": logaddexp,
    "logaddexp2": lambda a, b: logaddexp(a * _LN2, b * _LN2) / _LN2,
    "hypot": _hypot,
    "heaviside": lambda a, at_zero: where(a, maximum(apply("sign", a), graph.constant(0)), at_zero),
    "copysign": lambda a, b: apply("abs", a) * where(_is_negative(b), -1, 1),
    "floor_divide": _floor_divide,
    "remainder": _remainder,
}

SCIPY: dict[str, Formula] = {
    "expit": sigmoid,
    "log_expit": lambda a: log(sigmoid(a)),
    "logit": lambda a: log(a / (1 - a)),
}
