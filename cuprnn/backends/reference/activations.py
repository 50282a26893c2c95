"""Activations, each with its derivative written in terms of its output."""

from collections.abc import Callable
from typing import NamedTuple

from cuprnn._arrays import Array, namespace


class Activation(NamedTuple):
    value: Callable[[Array], Array]
    slope: Callable[[Array], Array]


def _sigmoid(a: Array) -> Array:
    xp = namespace(a)
    decay = xp.exp(-abs(a))  # never overflows
    return xp.where(a >= 0, 1, decay) / (1 + decay)


def _hard_sigmoid(divisor: int) -> Activation:
    return Activation(
        lambda a: (a / divisor + 0.5).clip(0, 1), lambda y: ((y > 0) & (y < 1)).astype(y.dtype) / divisor
    )


ACTIVATIONS = {
    "tanh": Activation(lambda a: namespace(a).tanh(a), lambda y: 1 - y * y),
    "sigmoid": Activation(_sigmoid, lambda y: y * (1 - y)),
    "relu": Activation(lambda a: namespace(a).maximum(a, 0), lambda y: (y > 0).astype(y.dtype)),
    "softsign": Activation(lambda a: a / (1 + abs(a)), lambda y: (1 - abs(y)) ** 2),
    "identity": Activation(lambda a: a, lambda y: namespace(y).ones_like(y)),
    "hard_sigmoid_5": _hard_sigmoid(5),
    "hard_sigmoid_6": _hard_sigmoid(6),
}
