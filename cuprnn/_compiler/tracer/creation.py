"""New values: those like another, and those whose shape has the batch's or a named size."""

import contextlib
import functools
import math
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cuprnn._compiler.tracer import advice
from cuprnn._compiler.tracer.elementwise import astype, broadcast_to, cast
from cuprnn._compiler.tracer.indexing import iota
from cuprnn._compiler.tracer.traced import (
    F,
    Kind,
    Operand,
    Shape,
    Size,
    Traced,
    dims_of,
    implements,
    labels,
    lift,
)
from cuprnn._errors import TraceError


def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        sizes = (each for value in values for each in (value if type(value) in (tuple, list) else [value]))
        like = next((size for size in sizes if isinstance(size, Traced)), None)
        if like is None:
            return function(*args, **kwargs)
        kwargs.pop("like", None)
        return like.__array_function__(function, (), args, kwargs)

    return wrapper


_PLAIN = {name: getattr(np, name) for name in ("arange", "zeros", "ones", "empty", "full", "eye", "tri")}
_WRAPPED = {name: _wrapped(function) for name, function in _PLAIN.items()}
_lock, _classes = threading.Lock(), list[type]()  # NumPy's own, and then one for each further trace


class _Numpy(types.ModuleType):
    def __getattribute__(self, name: str) -> Any:
        return _WRAPPED[name] if name in _WRAPPED and labels.get({}) else super().__getattribute__(name)


@contextlib.contextmanager
def taking_named_sizes() -> Iterator[None]:
    """NumPy hands a call to a stand-in only by its arrays, and `np.arange(S)` has none.

    So a step with named sizes finds wrappers in the module. Its contents stay, and other threads get those.
    """
    with _lock:
        _classes.append(type(np))
        np.__class__ = _Numpy
    try:
        yield
    finally:
        with _lock:
            np.__class__ = _classes.pop()


def _by_sizes(name: str) -> Callable[[F], F]:
    return implements(_PLAIN[name], _WRAPPED[name])


def _typed(value: Operand, dtype: DTypeLike | None, kind: Kind) -> Traced:
    return cast(value, kind) if dtype is None else astype(lift(value), dtype)


@_by_sizes("arange")
def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: DTypeLike | None = None) -> Traced:
    start, stop = (0, start) if stop is None else (start, stop)
    if isinstance(start, Traced) or isinstance(stop, Traced):
        # One end may lie as far beyond a named size as the other lies beyond 0.
        low, high = (start, stop) if step == 1 else (stop, start)
        end = lift(high).node
        size: Any = next((Size(term.attribute) for term in (end, *end.args) if term.op == "size"), None)
        if step not in (1, -1) or size is None or end not in ((size + low).node, (size - -low).node):
            raise TraceError(advice.COMPUTED_SIZE)
    else:
        size = max(0, math.ceil((stop - start) / step))
    values = start + iota(dims_of(size), 0) * step
    return _typed(values, dtype, max(values.kind, lift(stop).kind))


@_by_sizes("full")
def _full(shape: Shape, fill_value: Operand, dtype: DTypeLike | None = None, **layout: object) -> Traced:
    return _typed(broadcast_to(fill_value, shape), dtype, lift(fill_value).kind)


@implements(np.full_like)
def _full_like(
    a: Traced, fill_value: Operand, dtype: DTypeLike | None = None, *, shape: Shape = None
) -> Traced:
    return _typed(broadcast_to(fill_value, a.dims if shape is None else shape), dtype, a.kind)


def _offsets(rows: Shape, columns: Shape) -> Traced:
    dims = dims_of((rows, rows if columns is None else columns))
    return iota(dims, 1) - iota(dims, 0)


def _register_filled(name: str, fill: float) -> None:
    @_by_sizes(name)
    def by_shape(shape: Shape, dtype: DTypeLike | None = None, **layout: object) -> Traced:
        return _typed(broadcast_to(fill, shape), dtype, Kind.FLOAT)

    @implements(getattr(np, f"{name}_like"))
    def by_value(a: Traced, dtype: DTypeLike | None = None, *, shape: Shape = None) -> Traced:
        return _full_like(a, fill, dtype, shape=shape)


for _name, _fill in {"zeros": False, "ones": True, "empty": math.nan}.items():
    _register_filled(_name, _fill)
_by_sizes("eye")(lambda N, M=None, k=0, dtype=None, **_: _typed(_offsets(N, M) == k, dtype, Kind.FLOAT))
_by_sizes("tri")(lambda N, M=None, k=0, dtype=None: _typed(_offsets(N, M) <= k, dtype, Kind.FLOAT))
implements(np.asarray)(lambda a, dtype=None: lift(a) if dtype is None else astype(lift(a), dtype, copy=False))
