"""What a step may use besides NumPy. Each works on arrays, and on the stand-ins of a trace."""

import copy
from typing import TypeVar

import numpy as np

from cuprnn._compiler import hooks
from cuprnn._compiler.operations import ELEMENTWISE
from cuprnn.cells._cell import Value

_Same = TypeVar("_Same")


def sigmoid(a: Value | float) -> Value:
    """1 / (1 + exp(−a)), without overflow."""
    active = hooks.current.get()
    return active.apply("sigmoid", a) if active else ELEMENTWISE["sigmoid"].compute(np, a)


def softplus(a: Value | float) -> Value:
    """log(1 + exp(a)), without overflow. `-softplus(-a)` is the logarithm of the sigmoid."""
    return np.logaddexp(a, 0)


def layer_norm(a: Value, eps: float = 1e-5) -> Value:
    """(a − mean) / √(variance + eps) along the last axis. A gain and a bias are the cell's to add."""
    return (a - a.mean(axis=-1, keepdims=True)) * (a.var(axis=-1, keepdims=True) + eps) ** -0.5


def stop_gradient(a: _Same) -> _Same:
    """`a`, with no gradient. `soft + stop_gradient(hard - soft)` is hard, with the gradient of soft."""
    active = hooks.current.get()
    return active.apply("stop_gradient", a) if active else copy.copy(a)


def tap(name: str, value: _Same) -> _Same:
    """Return `value`, which is (B, width), and have `cuprnn.trace` show it as `name`."""
    if active := hooks.current.get():
        active.tap(name, value)
    return value


def uniform(like: Value) -> Value:
    """Noise between 0 and 1 in the shape of `like`, from the call's `seed`. On arrays it is `np.random`'s."""
    if active := hooks.current.get():
        return active.uniform(like)
    return _filled_like(like, np.random.random(np.shape(like)))


def normal(like: Value) -> Value:
    """Standard normal noise in the shape of `like`, from the call's `seed`. On arrays it is `np.random`'s."""
    if hooks.current.get():  # Box and Muller's transform
        return np.sqrt(-2 * np.log(uniform(like))) * np.cos(2 * np.pi * uniform(like))
    return _filled_like(like, np.random.standard_normal(np.shape(like)))


def _filled_like(like: Value, values: np.ndarray) -> Value:
    return np.asarray(values, np.result_type(like, 1.0), like=np.zeros_like(like))
