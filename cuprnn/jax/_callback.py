"""Calling array code on XLA's own buffers, from inside a compiled computation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from cuprnn import _arrays, _foreign

_DLPACK_CPU = 1


def call(function: Callable[..., Any], results_like: Any, *arguments: Any) -> Any:
    """`function(*arguments)` as an operation of JAX.

    The function gets pytrees of NumPy or CuPy arrays, and returns one shaped as `results_like`.
    """
    callback = functools.partial(_on_buffers, function)
    return buffer_callback(callback, results_like, vmap_method="sequential")(*arguments)


def _on_buffers(function: Callable[..., Any], context: Any, results: Any, *arguments: Any) -> None:
    kind, index = jax.tree.leaves(results)[0].__dlpack_device__()
    if kind == _DLPACK_CPU:
        _fill(function, np.asarray, results, arguments)
        return
    # XLA orders the buffers' uses on this stream, so nothing waits.
    with _foreign.stream_on(index, context.stream):
        _fill(function, _arrays.cupy().from_dlpack, results, arguments)


def _fill(function: Callable[..., Any], as_array: Callable[[Any], Any], results: Any, arguments: Any) -> None:
    values = function(*jax.tree.map(as_array, arguments))
    for buffer, value in zip(jax.tree.leaves(results), jax.tree.leaves(values), strict=True):
        if value.size:
            as_array(buffer)[...] = value.astype(buffer.dtype, copy=False)
