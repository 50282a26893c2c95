"""The activations that a `Spec` can name. None overflows on the way to its value or its slope.

Keras's have the constants that they have there when chosen by name.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from cuprnn.cells._cell import Value
from cuprnn.cells._helpers import sigmoid, softplus

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_TAIL_END, _TAIL_DEGREE = 9.0, 18  # the normal tail is 1e-19 there; this degree reaches float64's rounding


def _halves(a: Value) -> tuple[Value, Value]:
    """The positive and the negative part. Unlike with `maximum` and `minimum`, one keeps a slope at zero."""
    return np.where(a > 0, a, 0), np.where(a > 0, 0, a)


def _elu(a: Value, alpha: float = 1.0) -> Value:
    above, below = _halves(a)
    return above + alpha * np.expm1(below)


def _hard_sigmoid(a: Value, width: int) -> Value:
    return np.clip(a / width + 0.5, 0, 1)


def _squareplus(a: Value) -> Value:
    """(a + √(a² + 4)) / 2, with neither overflow nor cancellation."""
    above, below = _halves(a)
    size = np.minimum(above - below, 1e18)
    return above + 2 / (size + np.sqrt(size * size + 4))


def _gelu(a: Value) -> Value:
    """a·Φ(a). NumPy has no error function, so Φ(−z) is exp(−z²/2) times a polynomial."""
    above, below = _halves(a)
    z = np.minimum(above - below, 40)  # the exponential is zero from there on
    t = _tail_variable(np.minimum(z, _TAIL_END))
    first, second, *others = _tail_coefficients()
    polynomial = functools.reduce(lambda total, term: total * t + term, others, first * t + second)
    return above - z * np.exp(-0.5 * z * z) * polynomial


def _tail_variable(z: Value) -> Value:
    """From −1 at zero to 1 at the tail's end, on a scale that suits a polynomial."""
    return (2 * z - 4.5) / (z + 4.5)


@functools.cache
def _tail_coefficients() -> list[float]:
    def scaled_tail(t: float) -> float:
        z = 4.5 * (1 + t) / (2 - t)
        return math.erfc(z / math.sqrt(2)) * math.exp(z * z / 2) / 2

    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(scaled_tail), _TAIL_DEGREE)
    return list(map(float, np.polynomial.chebyshev.cheb2poly(series)[::-1]))


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "relu": lambda a: np.maximum(a, 0),
    "softsign": lambda a: a / (1 + abs(a)),
    "identity": lambda a: a,
    "hard_sigmoid_5": lambda a: _hard_sigmoid(a, 5),
    "hard_sigmoid_6": lambda a: _hard_sigmoid(a, 6),
    "elu": _elu,
    "selu": lambda a: _SELU_SCALE * _elu(a, _SELU_ALPHA),
    "silu": lambda a: a * sigmoid(a),
    "gelu": _gelu,
    "softplus": softplus,
    "leaky_relu": lambda a: np.where(a > 0, a, 0.2 * a),
    "mish": lambda a: a * np.tanh(softplus(a)),
    "relu6": lambda a: np.clip(a, 0, 6),
    "exponential": np.exp,
    "hard_silu": lambda a: a * _hard_sigmoid(a, 6),
    "hard_tanh": lambda a: np.clip(a, -1, 1),
    "log_sigmoid": lambda a: -softplus(-a),
    "soft_shrink": lambda a: a - np.clip(a, -0.5, 0.5),
    "hard_shrink": lambda a: np.where(abs(a) <= 0.5, 0, a),
    "tanh_shrink": lambda a: a - np.tanh(a),
    "squareplus": _squareplus,
    "sparse_plus": lambda a: np.where(a >= 1, a, np.square(_hard_sigmoid(a, 2))),
    "sparse_sigmoid": lambda a: _hard_sigmoid(a, 2),
}
