"""What a step may use besides NumPy. Each works on arrays, and on the stand-ins of a trace."""

import copy
from typing import Any

import numpy as np

from cuprnn._compiler import hooks
from cuprnn._compiler.operations import ELEMENTWISE


def sigmoid(a: Any) -> Any:
    """1 / (1 + exp(−a)), without overflow."""
    active = hooks.current.get()
    return active.apply("sigmoid", a) if active else ELEMENTWISE["sigmoid"].compute(np, a)


def softplus(a: Any) -> Any:
    """log(1 + exp(a)), without overflow. `-softplus(-a)` is the logarithm of the sigmoid."""
    return np.logaddexp(a, 0)


def layer_norm(a: Any, eps: float = 1e-5) -> Any:
    """(a − mean) / √(variance + eps) along the last axis. A gain and a bias are the cell's to add."""
    return (a - a.mean(axis=-1, keepdims=True)) * (a.var(axis=-1, keepdims=True) + eps) ** -0.5


def stop_gradient(a: Any) -> Any:
    """`a`, with no gradient. `soft + stop_gradient(hard - soft)` is hard, with the gradient of soft."""
    active = hooks.current.get()
    return active.apply("stop_gradient", a) if active else copy.copy(a)


def tap(name: str, value: Any) -> Any:
    """Return `value`, which is (B, width), and have `cuprnn.trace` show it as `name`."""
    if active := hooks.current.get():
        active.tap(name, value)
    return value


def uniform(like: Any) -> Any:
    """Noise between 0 and 1 in the shape of `like`, from the call's `seed`. On arrays it is `np.random`'s."""
    if active := hooks.current.get():
        return active.uniform(like)
    return _filled_like(like, np.random.random(np.shape(like)))


def normal(like: Any) -> Any:
    """Standard normal noise in the shape of `like`, from the call's `seed`. On arrays it is `np.random`'s."""
    if hooks.current.get():  # Box and Muller's transform
        return np.sqrt(-2 * np.log(uniform(like))) * np.cos(2 * np.pi * uniform(like))
    return _filled_like(like, np.random.standard_normal(np.shape(like)))


def _filled_like(like: Any, values: np.ndarray) -> Any:
    return np.asarray(values, np.result_type(like, 1.0), like=np.zeros_like(like))
