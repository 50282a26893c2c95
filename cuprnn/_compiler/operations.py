"""The element-wise operations: what each computes, and its derivative. All others are composed of these."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from cuprnn._arrays import Array

Term = TypeVar("Term", bound=Array)  # a node, or a framework's array


class Operation(NamedTuple):
    """
    Attributes:
        arity: How many arguments it takes.
        compute: `(xp, *arrays)`, where xp is a module like NumPy.
        gradients: `(f, g, y, *args)` gives each argument's gradient, or `None`, from the gradient g of the
            result y. `f(name, *values)` is another operation. An operation without any is piecewise constant.
    """

    arity: int
    compute: Callable[..., Array]
    gradients: Callable[..., tuple[Array, ...]] | None = None


def _as_in_numpy(name: str) -> Callable[..., Array]:
    return lambda xp, *arrays: getattr(xp, name)(*arrays)


def _sigmoid(xp: Any, a: Array) -> Array:
    decay = xp.exp(xp.where(a >= 0, -a, a))  # never overflows
    return xp.where(a >= 0, 1, decay) / (1 + decay)


def _power_gradients(f: Callable[..., Term], g: Term, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    of_base = f("where", b, g * b * f("power", a, b - 1), 0)
    return of_base, f("where", a, g * y * f("log", a), 0)


def _arctan2_gradients(f: Callable[..., Term], g: Term, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    radius = f("hypot", a, b)
    radius = f("where", radius, radius, 1)  # no slope at the origin, which is where a state starts
    return g * (b / radius / radius), -g * (a / radius / radius)


def _to_float32(xp: Any, a: Array) -> Array:
    return xp.asarray(xp.asarray(a, dtype=xp.float32), dtype=a.dtype)


def _split(f: Callable[..., Term], g: Term, first_wins: Term) -> tuple[Term, Term]:
    return f("where", first_wins, g, 0), f("where", first_wins, 0, g)


# The gradient of the argument a, from that of the result y.
_UNARY: dict[str, Callable[..., Array]] = {
    "negative": lambda f, g, y, a: -g,
    "abs": lambda f, g, y, a: g * f("sign", a),
    "sqrt": lambda f, g, y, a: g * 0.5 / y,
    "cbrt": lambda f, g, y, a: g / (3 * y * y),
    "exp": lambda f, g, y, a: g * y,
    "expm1": lambda f, g, y, a: g * f("exp", a),
    "log": lambda f, g, y, a: g / a,
    "log2": lambda f, g, y, a: g / a * (1 / math.log(2)),
    "log10": lambda f, g, y, a: g / a * (1 / math.log(10)),
    "log1p": lambda f, g, y, a: g / (1 + a),
    "sin": lambda f, g, y, a: g * f("cos", a),
    "cos": lambda f, g, y, a: -g * f("sin", a),
    "tan": lambda f, g, y, a: g * (1 + y * y),
    "arcsin": lambda f, g, y, a: g / f("sqrt", (1 - a) * (1 + a)),
    "arccos": lambda f, g, y, a: -g / f("sqrt", (1 - a) * (1 + a)),
    "arctan": lambda f, g, y, a: g / (1 + a * a),
    "sinh": lambda f, g, y, a: g * f("cosh", a),
    "cosh": lambda f, g, y, a: g * f("sinh", a),
    "tanh": lambda f, g, y, a: g * (1 - y * y),
    "arcsinh": lambda f, g, y, a: g / f("hypot", a, 1),
    "arccosh": lambda f, g, y, a: g / (f("sqrt", a - 1) * f("sqrt", a + 1)),
    "arctanh": lambda f, g, y, a: g / ((1 - a) * (1 + a)),
}

# At a tie the second argument wins, so that maximum(a, 0) has no slope at zero.
_BINARY: dict[str, Callable[..., tuple[Array, Array]]] = {
    "add": lambda f, g, y, a, b: (g, g),
    "subtract": lambda f, g, y, a, b: (g, -g),
    "multiply": lambda f, g, y, a, b: (g * b, g * a),
    "divide": lambda f, g, y, a, b: (g / b, -(g / b) * y),
    "power": _power_gradients,
    "maximum": lambda f, g, y, a, b: _split(f, g, f("less", b, a)),
    "minimum": lambda f, g, y, a, b: _split(f, g, f("less", a, b)),
    "arctan2": _arctan2_gradients,
    "hypot": lambda f, g, y, a, b: (g * (a / y), g * (b / y)),
    "fmod": lambda f, g, y, a, b: (g, -g * f("rint", (a - y) / b)),
}

COMPARISONS = ("less", "less_equal", "equal", "not_equal")


def _unchanged(f: Callable[..., Term], g: Term, y: Term, a: Term) -> tuple[Term]:
    return (g,)


def _unary(name: str) -> Operation:
    return Operation(1, _as_in_numpy(name), lambda *values: (_UNARY[name](*values),))


ELEMENTWISE: dict[str, Operation] = {
    **{name: _unary(name) for name in _UNARY},
    **{name: Operation(2, _as_in_numpy(name), gradients) for name, gradients in _BINARY.items()},
    **{name: Operation(2, _as_in_numpy(name)) for name in COMPARISONS},
    **{name: Operation(1, _as_in_numpy(name)) for name in ("sign", "floor", "ceil", "rint", "trunc")},
    "sigmoid": Operation(1, _sigmoid, lambda f, g, y, a: (g * (y - y * y),)),
    "where": Operation(
        3,
        lambda xp, condition, yes, no: xp.where(condition != 0, yes, no),
        lambda f, g, y, condition, yes, no: (None, *_split(f, g, condition)),
    ),
    # Rounded as NumPy's is, where a GPU may approximate "divide".
    "exact_divide": Operation(2, _as_in_numpy("divide"), _BINARY["divide"]),
    "to_float32": Operation(1, _to_float32, _unchanged),
    # It only marks a cast, which `precision.check` allows in float64 alone.
    "to_float64": Operation(1, lambda xp, a: a, _unchanged),
    "stop_gradient": Operation(1, lambda xp, a: a),
}
