"""What a step may use besides NumPy. Each works on arrays, and on the stand-ins of a trace."""

import copy
import itertools
import math
from typing import Any, TypeVar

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


def softmax(a: Value, axis: int = -1) -> Value:
    """exp(a) / Σ exp(a) along `axis`, without overflow. An element of −inf gets 0."""
    powers = np.exp(_below_largest(a, axis))
    return powers / powers.sum(axis, keepdims=True)


def log_softmax(a: Value, axis: int = -1) -> Value:
    """The logarithm of `softmax`, also where that underflows."""
    below = _below_largest(a, axis)
    return below - np.log(np.exp(below).sum(axis, keepdims=True))


def _below_largest(a: Value, axis: int) -> Value:
    return a - stop_gradient(np.max(a, axis, keepdims=True))


def logsumexp(a: Value, axis: int | tuple[int, ...] = -1, keepdims: bool = False) -> Value:
    """log Σ exp(a) along `axis`, without overflow. Where all are −inf it is −inf."""
    largest = stop_gradient(np.max(a, axis, keepdims=True))
    shift = np.where(np.isfinite(largest), largest, 0)
    with np.errstate(divide="ignore"):
        total = np.log(np.exp(a - shift).sum(axis, keepdims=True)) + shift
    return total if keepdims else total.squeeze(axis)


def one_hot(index: Value | int, count: int) -> Value:
    """A new last axis of `count` floats, with 1 at `index`. Any other index gives zeros."""
    own: Any = index if hasattr(index, "__array_function__") else np.asarray(index)
    is_chosen = own[..., None] == np.arange(count, like=own)
    return is_chosen.astype(own.dtype if own.dtype.kind == "f" else np.float32)


def categorical(logits: Value) -> Value:
    """An index along the last axis, drawn from `softmax(logits)` with the noise of `uniform`."""
    active = hooks.current.get()
    if active and any(map(active.is_named, logits.shape[-1:])):  # noise has a fixed shape
        below = np.cumsum(softmax(logits), -1)
        total = below.max(-1, keepdims=True)
        return np.argmax(below >= uniform(total) * total, -1)
    with np.errstate(divide="ignore"):
        return np.argmax(logits - np.log(-np.log(uniform(logits))), -1)  # Gumbel's trick


def conv(a: Value, kernel: Value) -> Value:
    """Correlate a (B, *sizes, C) with a kernel (*window, C, outputs), over one or two axes.

    It gives (B, *sizes, outputs), since zeros surround `a`. An even window reaches further ahead than back.
    """
    *window, channels, outputs = kernel.shape
    if a.ndim != kernel.ndim or len(window) not in (1, 2) or a.shape[-1] != channels:
        raise ValueError(
            "conv takes (B, length, C) with a kernel of (k, C, outputs), or (B, height, width, C) with "
            f"one of (k, l, C, outputs); got {a.shape} and {kernel.shape}"
        )
    sizes, margins = a.shape[1:-1], [((size - 1) // 2, size // 2) for size in window]
    if all(isinstance(size, int) for size in sizes):
        padded = np.pad(a, [(0, 0), *margins, (0, 0)])
        spans = (
            [slice(start, start + size) for start in range(k)] for k, size in zip(window, sizes, strict=True)
        )
        parts = [padded[(slice(None), *span)] for span in itertools.product(*spans)]
    else:  # a named size cannot grow
        parts = [a]
        for axis, (before, after) in enumerate(margins, 1):
            parts = [_shifted(part, axis, by) for part in parts for by in range(-before, after + 1)]
    return np.concatenate(parts, -1) @ kernel.reshape(math.prod(window) * channels, outputs)


def _shifted(a: Value, axis: int, by: int) -> Value:
    places = np.expand_dims(np.arange(a.shape[axis], like=a) + by, tuple(range(1, a.ndim - axis)))
    return np.where((places >= 0) & (places < a.shape[axis]), np.roll(a, -by, axis), 0)


def stop_gradient(a: _Same) -> _Same:
    """`a`, with no gradient. `soft + stop_gradient(hard - soft)` is hard, with the gradient of soft."""
    active = hooks.current.get()
    return active.apply("stop_gradient", a) if active else copy.copy(a)


def tap(name: str, value: _Same) -> _Same:
    """Return `value`, which is (B, ...), and let `output=` and `cuprnn.trace` show it as `name`."""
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
