"""Joining a layer's two directions, which lie side by side along the last axis. JAX's arrays do too."""

from cuprnn import _arrays
from cuprnn._arrays import Array


def merge(both: Array, how: str) -> Array:
    if how == "concat":
        return both
    first, second = both[..., : both.shape[-1] // 2], both[..., both.shape[-1] // 2 :]
    if how == "mean":
        half = both.dtype.type(0.5)
        return first * half + second * half
    return first * second if how == "mul" else first + second


def unmerge(dy: Array, how: str, both: Array | None) -> Array:
    """The gradient of `merge`. Only `"mul"` needs `both`, its input."""
    if how == "concat":
        return dy
    if how == "mul":
        assert both is not None
        halves = [dy * both[..., dy.shape[-1] :], dy * both[..., : dy.shape[-1]]]
    else:
        halves = [dy * dy.dtype.type(0.5) if how == "mean" else dy] * 2
    return _arrays.namespace(dy).concatenate(halves, axis=-1)
