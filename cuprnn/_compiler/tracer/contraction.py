"""Reductions and matrix products of stand-ins."""

import functools
import math
import string
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from cuprnn._compiler import graph
from cuprnn._compiler.graph import Node
from cuprnn._compiler.tracer import advice, formulas
from cuprnn._compiler.tracer.elementwise import astype, cast_like, mapped
from cuprnn._compiler.tracer.structure import (
    moveaxis,
    own_axis,
    parameters_only,
    reshape,
    squeeze,
    swapaxes,
    transpose,
)
from cuprnn._compiler.tracer.traced import Axes, Operand, Traced, check_pieces, gather, implements, lift
from cuprnn._errors import TraceError

_Cast: TypeAlias = DTypeLike | None


def _axes(a: Traced, axis: Axes, what: str) -> tuple[int, ...]:
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    return tuple(own_axis(a, each, what, "Pass axis=-1, keepdims=True") for each in axes)


def _count(a: Traced, axes: tuple[int, ...]) -> int:
    return math.prod(a.shape[axis] for axis in axes)


def _reduced(op: str, a: Traced, axes: tuple[int, ...], keepdims: bool) -> Traced:
    """One of the graph's reductions."""
    if a.has_rows:
        last = range(-len(axes), 0)
        node = _of_groups(op, a.node, np.moveaxis(a.positions(), axes, last).reshape(-1, _count(a, axes)))
    elif op == "variance" and len(axes) != 1:
        return _mean(np.square(a - _mean(a, axes)), axes, keepdims=keepdims)
    else:
        node = functools.reduce(
            lambda node, axis: graph.reduce(op, node, axis + 2 - a.ndim), axes[::-1], a.node
        )
    kept = Traced(node, tuple(1 if axis in axes else size for axis, size in enumerate(a.shape)))
    return kept if keepdims else squeeze(kept, axes).copy()


def _of_groups(op: str, node: Node, groups: np.ndarray) -> Node:
    """A column for each row of `groups`, which lists the columns to reduce."""
    if len(groups) == 1 or ((np.diff(groups) == 1).all() and len(groups) <= groups.shape[1]):
        check_pieces(len(groups))
        return graph.concatenate(graph.reduce(op, gather(node, group)) for group in groups)
    # Few long slices are combined element-wise.
    check_pieces(groups.shape[1])
    terms = [gather(node, member) for member in groups.T]
    if op == "max":
        return functools.reduce(formulas.maximum, terms)
    total = sum(terms[1:], terms[0])
    if op == "sum":
        return total
    squares = [graph.apply("power", term - total / len(terms), 2) for term in terms]
    return sum(squares[1:], squares[0]) / len(terms)


def _cast(a: Traced, dtype: _Cast) -> Traced:
    return a if dtype is None else astype(a, dtype)


@implements(np.sum)
def _sum(a: Traced, axis: Axes = None, dtype: _Cast = None, *, keepdims: bool = False) -> Traced:
    total = _reduced("sum", _cast(a, dtype), _axes(a, axis, "this sum"), keepdims)
    return total if dtype is None or np.dtype(dtype).kind == "i" else astype(total, dtype)


@implements(np.mean)
def _mean(a: Traced, axis: Axes = None, dtype: _Cast = None, *, keepdims: bool = False) -> Traced:
    axes = _axes(a, axis, "this mean")
    return _sum(a, axes, dtype, keepdims=keepdims) * (1 / _count(a, axes))


@implements(np.var)
def _var(
    a: Traced,
    axis: Axes = None,
    dtype: _Cast = None,
    *,
    ddof: int = 0,
    keepdims: bool = False,
) -> Traced:
    axes = _axes(a, axis, "this variance")
    count = _count(a, axes)
    if ddof >= count:
        raise TraceError(f"a variance of {count} values needs a ddof below {count}; got {ddof}")
    return _cast(_reduced("variance", a, axes, keepdims), dtype) * (count / (count - ddof))


@implements(np.std)
def _std(
    a: Traced,
    axis: Axes = None,
    dtype: _Cast = None,
    *,
    ddof: int = 0,
    keepdims: bool = False,
) -> Traced:
    return mapped(formulas.root, _var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


@implements(np.max, np.amax)
def _max(a: Traced, axis: Axes = None, *, keepdims: bool = False) -> Traced:
    largest = _reduced("max", a, _axes(a, axis, "this maximum"), keepdims)
    return Traced(largest.node, largest.shape, a.is_bool)


@implements(np.min, np.amin)
def _min(a: Traced, axis: Axes = None, *, keepdims: bool = False) -> Traced:
    axes = _axes(a, axis, "this minimum")
    return ~_max(~a, axes, keepdims=keepdims) if a.is_bool else -_max(-a, axes, keepdims=keepdims)


@implements(np.linalg.norm)
def _norm(x: Traced, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Traced:
    axes = _axes(x, axis, "this norm")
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
    finite: Any = np.where(np.isfinite(shift), shift, 0)
    total = np.log(np.exp(a - finite).sum(axes, keepdims=True)) + finite
    return total if keepdims else squeeze(total, axes)


def _from_first_axis(reduction: Callable[..., Traced]) -> Callable[..., Traced]:
    return lambda a, axis=0, dtype=None, *, keepdims=False: reduction(
        _cast(a, dtype), axis, keepdims=keepdims
    )


implements("np.add.reduce")(functools.partial(_sum, axis=0))
for _name, _reduction in (("maximum", _max), ("minimum", _min), ("logaddexp", _log_sum_exp)):
    implements(f"np.{_name}.reduce")(_from_first_axis(_reduction))
implements(np.average)(lambda a, axis=None, *, keepdims=False: _mean(a, axis, keepdims=keepdims))
implements(np.any)(lambda a, axis=None, *, keepdims=False: _max(astype(a, bool), axis, keepdims=keepdims))
implements(np.all)(lambda a, axis=None, *, keepdims=False: _min(astype(a, bool), axis, keepdims=keepdims))


@implements("np.matmul", np.linalg.matmul)
def matmul(left: Operand, right: Operand, /) -> Traced:
    a, b = lift(left), lift(right)
    if not (a.ndim and b.ndim):
        raise TraceError("@ takes no scalar; write *")
    inner = max(b.ndim - 2, 0)
    if a.batch_axis == a.ndim - 1 or b.batch_axis == inner:
        instead = "Sequences are rows: write h @ R.T for R·h, and (a * b).sum(-1, keepdims=True) for aᵀb"
        raise TraceError(advice.MIXES_SEQUENCES.format(what=f"{a.shape} @ {b.shape}", instead=instead))
    if a.shape[-1] != b.shape[inner]:
        hint = "; transpose the matrix with .T" if b.ndim == 2 and a.sizes[-1] == b.sizes[1] else ""
        raise TraceError(f"shapes {a.shape} and {b.shape} cannot be multiplied{hint}")
    if b.ndim == 1:
        product = _sum(a * b, -1)
    elif a.ndim == 1 and b.has_rows:
        product = _sum(a[:, None] * b, -2)
    elif a.has_rows and b.has_rows:
        product = _sum(a[..., None] * b[..., None, :, :], -2)
    elif b.has_rows:
        product = swapaxes(matmul(swapaxes(b, -1, -2), transpose(a)), -1, -2).copy()
    elif a.has_rows:
        groups = a.positions().reshape(-1, a.shape[-1])
        check_pieces(len(groups))
        node = graph.concatenate(graph.matmul(gather(a.node, group), b.node) for group in groups)
        product = Traced(node, (*a.shape[:-1], b.shape[1]))
    else:
        product = Traced(graph.matmul(a.node, b.node), (*a.shape[:-1], b.shape[1]))
    return astype(product, bool) if a.is_bool and b.is_bool else product


@implements(np.dot)
def _dot(a: Operand, b: Operand) -> Traced:
    a, b = lift(a), lift(b)
    if b.ndim > 2:
        raise TraceError("np.dot is traced with at most a matrix on the right; write @")
    return matmul(a, b) if a.ndim and b.ndim else a * b


@implements(np.outer)
def _outer(a: Operand, b: Operand) -> Traced:
    return reshape(parameters_only(a, "np.outer"), (-1, 1)) * reshape(parameters_only(b, "np.outer"), -1)


@implements(np.linalg.matrix_power)
def _matrix_power(a: Traced, n: int) -> Traced:
    if n < 1:
        raise TraceError("np.linalg.matrix_power is traced with a power of 1 or more")
    return functools.reduce(matmul, [parameters_only(a, "np.linalg.matrix_power")] * n)


@implements(np.einsum)
def _einsum(subscripts: str, *operands: Operand, optimize: object = False) -> Traced:
    values = [lift(operand) for operand in operands]
    values = [cast_like(value, *values) for value in values]
    left, arrow, result = str(subscripts).replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow or len(terms) != len(values):
        raise TraceError('np.einsum needs its result spelt out, as in "bi,oi->bo"')
    # "..." gets letters of its own, from the right.
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    counts = [
        value.ndim - len(term) + 3 if "..." in term else 0 for term, value in zip(terms, values, strict=True)
    ]
    *terms, result = (
        term.replace("...", spare[:count][::-1])
        for term, count in zip([*terms, result], [*counts, max(counts)], strict=True)
    )
    if any(not len(set(term)) == len(term) == value.ndim for term, value in zip(terms, values, strict=True)):
        raise TraceError("np.einsum is traced with one letter for each axis, all different; see np.diag")
    total, letters = values[0], terms[0]
    for index in range(1, len(values)):
        wanted = result + "".join(terms[index + 1 :])
        total, letters = _contracted(total, letters, values[index], terms[index], wanted)
    total = _sum(total, tuple(axis for axis, letter in enumerate(letters) if letter not in result))
    letters = "".join(letter for letter in letters if letter in result)
    total = transpose(total, [letters.index(letter) for letter in result])
    return cast_like(total, *values)


def _contracted(a: Traced, of_a: str, b: Traced, of_b: str, wanted: str) -> tuple[Traced, str]:
    """Two operands' product and its letters: a GEMM where it is one, else element-wise and not yet summed."""
    if b.has_rows and not a.has_rows:
        a, of_a, b, of_b = b, of_b, a, of_a
    shared = "".join(letter for letter in of_a if letter in of_b)
    if b.ndim == 2 and not b.has_rows and len(shared) == 1 and shared not in wanted:
        a, b = moveaxis(a, of_a.index(shared), -1), b if of_b[0] == shared else transpose(b)
        return matmul(a, b), (of_a + of_b).replace(shared, "")
    letters = "".join(dict.fromkeys(of_a + of_b))

    def spread(value: Traced, own: str) -> Traced:
        ordered = transpose(value, [own.index(letter) for letter in letters if letter in own])
        key = [slice(None) if letter in own else None for letter in letters]
        return ordered[tuple(key[min(map(letters.index, own), default=len(key)) :])]

    return spread(a, of_a) * spread(b, of_b), letters


@implements("np.vecdot", np.linalg.vecdot)
def _vecdot(a: Operand, b: Operand, /, *, axis: int = -1) -> Traced:
    """`axis` counts in each operand, before they broadcast."""
    a, b = (moveaxis(value, own_axis(value, axis, "np.vecdot"), -1) for value in map(lift, (a, b)))
    return cast_like(_sum(a * b, -1), a, b)


@implements("np.matvec")
def _matvec(a: Operand, b: Operand, /) -> Traced:
    a, b = lift(a), lift(b)
    return _vecdot(a, b[..., None, :]) if a.has_rows else matmul(b, transpose(a))


@implements(np.inner)
def _inner(a: Operand, b: Operand, /) -> Traced:
    return _dot(a, transpose(parameters_only(b, "np.inner")) if lift(a).ndim else b)
