"""Reductions of stand-ins, their running forms, and the places of extremes."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from cuprnn._compiler import graph
from cuprnn._compiler.graph import resized
from cuprnn._compiler.tracer import formulas
from cuprnn._compiler.tracer.elementwise import astype, broadcast_to, cast, mapped, where
from cuprnn._compiler.tracer.indexing import along, gathered, iota, moveaxis, own_axis, reshape
from cuprnn._compiler.tracer.structure import concatenate, expand_dims, squeeze
from cuprnn._compiler.tracer.traced import Axes, Kind, Traced, count, implements, kind_of
from cuprnn._errors import TraceError

_Cast: TypeAlias = DTypeLike | None

_MOST_MASKED = 32  # a longer axis accumulates in log₂ n shifts
# Each reduction's element-wise function, and its result for no element.
_MONOIDS: dict[str, tuple[Any, float]] = {
    "sum": (np.add, 0),
    "prod": (np.multiply, 1),
    "max": (np.maximum, -math.inf),
}


def _axes(a: Traced, axis: Axes, what: str) -> tuple[int, ...]:
    axes = range(a.ndim) if axis is None else sorted(normalize_axis_tuple(axis, a.ndim))
    return tuple(own_axis(a, each, what, "Pass axis=-1, keepdims=True") for each in axes)


def _length(a: Traced, axes: tuple[int, ...]) -> Any:
    return math.prod(a.shape[axis] for axis in axes)


def _reduced(op: str, a: Traced, axes: tuple[int, ...], keepdims: bool, kind: Kind) -> Traced:
    """One of the graph's reductions."""
    node, own = a.node, [a.node_axis(axis) for axis in axes]
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(a.dims))
    span = node.shape[own[0] : own[-1] + 1] if own else ()
    if len(node.shape) > 2 and len(span) == len(own) > 1 and not any(isinstance(size, str) for size in span):
        node = graph.reshape(
            node, (*node.shape[: own[0]], count(span), *[1] * (len(own) - 1), *node.shape[own[-1] + 1 :])
        )
        own = own[:1]
    if any(a.dims[axis] == 0 for axis in axes):
        if op not in ("sum", "prod"):
            raise TraceError(f"a value of {a.shape} has no element to take the {op} of")
        node = graph.constant(_MONOIDS[op][1])
    elif op == "variance" and (len(own) != 1 or isinstance(span[0], str)):
        return _mean(np.square(a - _mean(a, axes, keepdims=True)), axes, keepdims=keepdims)
    else:
        node = functools.reduce(lambda node, axis: graph.reduce(op, node, axis), own[::-1], node)
    return Traced(node, kept, kind) if keepdims else squeeze(Traced(node, kept, kind), axes).copy()


def _as(a: Traced, dtype: _Cast) -> Traced:
    return a if dtype is None else astype(a, dtype)


def _total(op: str, a: Traced, axis: Axes = None, dtype: _Cast = None, *, keepdims: bool = False) -> Traced:
    a = _as(a, dtype)
    total = _reduced(op, a, _axes(a, axis, f"this {op}"), keepdims, max(a.kind, Kind.INTEGER))
    return total if dtype is None or kind_of(np.dtype(dtype)) == Kind.INTEGER else astype(total, dtype)


_sum = implements(np.sum)(functools.partial(_total, "sum"))
_prod = implements(np.prod)(functools.partial(_total, "prod"))


@implements(np.mean)
def _mean(a: Traced, axis: Axes = None, dtype: _Cast = None, *, keepdims: bool = False) -> Traced:
    axes = _axes(a, axis, "this mean")
    total, length = _sum(a, axes, dtype, keepdims=keepdims), _length(a, axes)
    if dtype is not None and total.kind != Kind.FLOAT:
        return astype(total / length, dtype)
    if len(a.node.shape) == 2 and isinstance(length, int):
        return total * (1 / length)
    return mapped(functools.partial(graph.apply, "exact_divide"), total, length)


@implements(np.var)
def _var(
    a: Traced, axis: Axes = None, dtype: _Cast = None, *, ddof: int = 0, keepdims: bool = False
) -> Traced:
    axes = _axes(a, axis, "this variance")
    length = _length(a, axes)
    if isinstance(length, int) and ddof >= length:
        raise TraceError(f"a variance of {length} values needs a ddof below {length}; got {ddof}")
    variance = _as(_reduced("variance", a, axes, keepdims, Kind.FLOAT), dtype)
    return variance * (length / (length - ddof)) if ddof else variance


@implements(np.std)
def _std(
    a: Traced, axis: Axes = None, dtype: _Cast = None, *, ddof: int = 0, keepdims: bool = False
) -> Traced:
    return mapped(formulas.root, _var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


def _opposite(a: Traced) -> Traced:
    return -a if a.kind else ~a


@implements(np.max, np.amax)
def _max(a: Traced, axis: Axes = None, *, keepdims: bool = False) -> Traced:
    return _reduced("max", a, _axes(a, axis, "this maximum"), keepdims, a.kind)


@implements(np.min, np.amin)
def _min(a: Traced, axis: Axes = None, *, keepdims: bool = False) -> Traced:
    return _opposite(_max(_opposite(a), _axes(a, axis, "this minimum"), keepdims=keepdims))


@implements(np.argmax)
def _argmax(a: Traced, axis: int | None = None, *, keepdims: bool = False) -> Traced:
    """The first of the largest, or the first NaN."""
    axis = own_axis(a, axis, "this search")
    last = a.shape[axis] - 1
    is_largest = (_max(a, axis, keepdims=True) <= a) | np.isnan(a)
    return last - _max(where(is_largest, last - iota(a.dims, axis), 0), axis, keepdims=keepdims)


@implements(np.argsort)
def _argsort(a: Traced, axis: int = -1, kind: str | None = None, *, stable: bool = True) -> Traced:
    """By comparing all pairs. It is stable, and NaN comes last."""
    axis = own_axis(a, axis, "this sort")
    a = moveaxis(a, axis, -1)
    own, other = a[..., None], a[..., None, :]
    index, other_index = (iota((a.dims[-1],) * 2, each) for each in (0, 1))
    is_tie = (own == other) | (np.isnan(own) & np.isnan(other))
    ranks = _sum(where(is_tie, other_index < index, (other < own) | np.isnan(own)), -1)
    return moveaxis(_sum(where(ranks[..., None, :] == index, other_index, 0), -1), -1, axis).copy()


@implements(np.sort)
def _sort(a: Traced, axis: int = -1, kind: str | None = None, *, stable: bool = True) -> Traced:
    return gathered(a, _argsort(a, axis), own_axis(a, axis, "this sort"))


def _running(op: str, a: Traced, axis: int | None = None, dtype: _Cast = None) -> Traced:
    axis, (combine, neutral) = own_axis(a, axis, f"this running {op}"), _MONOIDS[op]
    kind = a.kind if op == "max" else max((a := _as(a, dtype)).kind, Kind.INTEGER)
    size = a.dims[axis]
    pairs = cast(expand_dims(a, axis), Kind.FLOAT)  # with that axis it stays a tensor
    if isinstance(size, str) or size <= _MOST_MASKED:
        square = resized(pairs.dims, axis, size)
        earlier = where(iota(square, axis + 1) <= iota(square, axis), pairs, neutral)
        return _reduced(op, earlier, (axis + 1,), False, kind)
    for shift in (1 << power for power in range((size - 1).bit_length())):
        margin = broadcast_to(neutral, resized(pairs.dims, axis + 1, shift))
        pairs = combine(pairs, concatenate([margin, along(pairs, axis + 1, np.s_[:-shift])], axis + 1))
    return Traced(reshape(pairs, a.dims).node, a.dims, kind)


@implements(np.linalg.norm)
def _norm(x: Traced, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Traced:
    axes = _axes(x, axis, "this norm")
    x = cast(x, Kind.FLOAT)
    if ord in (None, "fro") or (ord == 2 and len(axes) == 1):
        return mapped(formulas.root, _sum(x * x, axes, keepdims=keepdims))
    if len(axes) != 1 or ord in (0, -math.inf):
        raise TraceError(f"this norm with ord={ord!r} cannot be traced; write it with sums along one axis")
    if ord == math.inf:
        return _max(abs(x), axes, keepdims=keepdims)
    return _sum(abs(x) ** ord, axes, keepdims=keepdims) ** (1 / ord)


def _log_sum_exp(a: Traced, axis: Axes, *, keepdims: bool) -> Traced:
    axes = _axes(a, axis, "this reduction")
    shift = mapped(lambda node: graph.apply("stop_gradient", node), _max(a, axes, keepdims=True))
    finite = where(np.isfinite(shift), shift, 0)
    total = np.log(np.exp(a - finite).sum(axes, keepdims=True)) + finite
    return total if keepdims else squeeze(total, axes)


def _from_first_axis(reduction: Callable[..., Traced]) -> Callable[..., Traced]:
    return lambda a, axis=0, dtype=None, *, keepdims=False: reduction(_as(a, dtype), axis, keepdims=keepdims)


_BY_UFUNC: dict[str, Any] = {
    "add": _sum,
    "multiply": _prod,
    "maximum": _max,
    "minimum": _min,
    "logaddexp": _log_sum_exp,
}
for _name, _reduction in _BY_UFUNC.items():
    implements(f"np.{_name}.reduce")(_from_first_axis(_reduction))
for _op, (_ufunc, _) in _MONOIDS.items():
    implements(f"np.{_ufunc.__name__}.accumulate")(functools.partial(_running, _op, axis=0))
implements("np.minimum.accumulate")(lambda a, axis=0: _opposite(_running("max", _opposite(a), axis)))
implements(np.cumsum)(functools.partial(_running, "sum"))
implements(np.cumprod)(functools.partial(_running, "prod"))
implements(np.argmin)(lambda a, axis=None, *, keepdims=False: _argmax(_opposite(a), axis, keepdims=keepdims))
implements(np.ptp)(
    lambda a, axis=None, *, keepdims=False: (
        _max(a, axis, keepdims=keepdims) - _min(a, axis, keepdims=keepdims)
    )
)
implements(np.average)(lambda a, axis=None, *, keepdims=False: _mean(a, axis, keepdims=keepdims))
implements(np.any)(lambda a, axis=None, *, keepdims=False: _max(astype(a, bool), axis, keepdims=keepdims))
implements(np.all)(lambda a, axis=None, *, keepdims=False: _min(astype(a, bool), axis, keepdims=keepdims))
implements(np.count_nonzero)(
    lambda a, axis=None, *, keepdims=False: _sum(astype(a, bool), axis, keepdims=keepdims)
)
