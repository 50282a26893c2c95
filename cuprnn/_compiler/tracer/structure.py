"""NumPy's functions that rearrange and join stand-ins."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from cuprnn._compiler import graph
from cuprnn._compiler.graph import resized
from cuprnn._compiler.tracer import advice
from cuprnn._compiler.tracer.elementwise import broadcast_to, cast, common_dims, where
from cuprnn._compiler.tracer.indexing import (
    along,
    fixed_size,
    gathered,
    iota,
    moveaxis,
    own_axis,
    picked,
    reshape,
    transpose,
)
from cuprnn._compiler.tracer.traced import Axes, Kind, Operand, Shape, Traced, dims_of, implements, lift
from cuprnn._errors import TraceError


@implements(np.swapaxes)
def swapaxes(a: Traced, axis1: int, axis2: int) -> Traced:
    order = list(range(a.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return transpose(a, order)


@implements(np.expand_dims)
def expand_dims(a: Operand, axis: int | Sequence[int]) -> Traced:
    a = lift(a)
    dims = list(a.dims)
    for each in sorted(normalize_axis_tuple(axis, a.ndim + np.size(axis))):
        dims.insert(each, 1)
    return reshape(a, dims)


@implements(np.squeeze)
def squeeze(a: Traced, axis: Axes = None) -> Traced:
    ones = [each for each, size in enumerate(a.dims) if size == 1]
    axes = ones if axis is None else normalize_axis_tuple(axis, a.ndim)
    return reshape(a, [size for each, size in enumerate(a.dims) if each not in axes])


def _with_axes(a: Operand, ndim: int) -> Traced:
    """That many at least, by new ones in front."""
    a = lift(a)
    return reshape(a, (1,) * (ndim - a.ndim) + a.dims)


@implements(np.concatenate)
def concatenate(arrays: Sequence[Operand], /, axis: int | None = 0) -> Traced:
    parts = [lift(part) for part in arrays]
    first = next((part for part in parts if part.has_rows), parts[0])
    axis = own_axis(first, axis, "np.concatenate")
    if any(
        part.ndim != first.ndim or resized(part.dims, axis, first.dims[axis]) != first.dims for part in parts
    ):
        hint = "; spread a value over the batch with np.broadcast_to(v, (h.shape[0], *v.shape))"
        hint *= first.has_rows and not all(part.has_rows for part in parts)
        raise TraceError(f"shapes {' and '.join(str(part.shape) for part in parts)} cannot be joined{hint}")
    size = sum(fixed_size(part, axis, "np.concatenate") for part in parts)
    nodes = [part.node for part in parts if part.dims[axis]] or [first.node]
    joined = graph.concatenate(nodes, first.node_axis(axis))
    return Traced(joined, resized(first.dims, axis, size), max(part.kind for part in parts))


@implements(np.stack)
def stack(arrays: Sequence[Operand], axis: int = 0) -> Traced:
    return concatenate([expand_dims(part, axis) for part in arrays], axis)


@implements(np.hstack)
def _hstack(tup: Sequence[Operand]) -> Traced:
    parts = [_with_axes(part, 1) for part in tup]
    return concatenate(parts, min(parts[0].ndim - 1, 1))


@implements(np.column_stack)
def _column_stack(tup: Sequence[Operand]) -> Traced:
    return concatenate([part if part.ndim > 1 else reshape(part, (-1, 1)) for part in map(lift, tup)], 1)


@implements(np.block)
def _block(arrays: Operand) -> Traced:
    if not isinstance(arrays, list):
        return lift(arrays).copy()
    depth, first = 0, arrays
    while isinstance(first, list):
        depth, first = depth + 1, first[0]
    parts = list(map(_block, arrays))
    ndim = max(depth, *(part.ndim for part in parts))
    return concatenate([_with_axes(part, ndim) for part in parts], -depth)


@implements(np.array_split)
def _array_split(ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
    axis, edges = own_axis(ary, axis, "np.split"), indices_or_sections
    if np.ndim(edges) == 0:
        each, longer = divmod(fixed_size(ary, axis, "np.split"), edges)
        edges = (part * each + min(part, longer) for part in range(1, edges))
    return [
        along(ary, axis, slice(*ends)) for ends in itertools.pairwise(itertools.chain([0], edges, [None]))
    ]


@implements(np.split)
def _split(ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
    size = fixed_size(ary, own_axis(ary, axis, "np.split"), "np.split")
    if np.ndim(indices_or_sections) == 0 and size % indices_or_sections:
        raise TraceError(f"a width of {size} does not split into {indices_or_sections} equal parts")
    return _array_split(ary, indices_or_sections, axis)


def _repeated(a: Traced, axis: int, times: graph.Size, each: bool, what: str) -> Traced:
    """`each` element in turn, or the whole axis."""
    if times == 1 or a.dims[axis] == 1:
        return a if times == 1 else broadcast_to(a, resized(a.dims, axis, times))
    size = fixed_size(a, own_axis(a, axis, what), what)
    if isinstance(times, str):
        raise TraceError(advice.COMPUTED_SIZE)
    spread = expand_dims(a, axis + each)
    spread = broadcast_to(spread, resized(spread.dims, axis + each, times))
    return reshape(spread, resized(a.dims, axis, size * times))


@implements(np.tile)
def _tile(A: Traced, reps: Shape) -> Traced:
    counts = dims_of(reps)
    result = _with_axes(A, len(counts))
    for axis, times in enumerate(counts, result.ndim - len(counts)):
        result = _repeated(result, axis, times, False, "np.tile")
    return result.copy()


@implements(np.repeat)
def _repeat(a: Traced, repeats: Shape, axis: int | None = None) -> Traced:
    axis, counts = own_axis(a, axis, "np.repeat"), dims_of(repeats)
    if len(counts) == 1:
        return _repeated(a, axis, counts[0], True, "np.repeat").copy()
    return picked(a, axis, np.repeat(np.arange(fixed_size(a, axis, "np.repeat")), counts))


@implements(np.pad)
def _pad(array: Traced, pad_width: ArrayLike, mode: Any = "constant", *, constant_values: Any = 0) -> Traced:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or np.ndim(constant_values):
        raise TraceError('np.pad takes one constant, or the modes "edge", "reflect", "symmetric" and "wrap"')
    for axis, (before, after) in enumerate(np.broadcast_to(pad_width, (array.ndim, 2)).tolist()):
        if before or after:
            own_axis(
                array, axis, "np.pad", "Pass (0, 0) for the batch's axis, and (before, after) for each other"
            )
            size = fixed_size(array, axis, "np.pad")
            if mode == "constant":
                fill = cast(constant_values, array.kind)
                margins = [broadcast_to(fill, resized(array.dims, axis, n)) for n in (before, after)]
            else:
                places = np.pad(np.arange(size), (before, after), mode)
                margins = [picked(array, axis, each) for each in (places[:before], places[before + size :])]
            array = concatenate([margins[0], array, margins[1]], axis)
    return array.copy()


@implements(np.diff)
def _diff(a: Traced, n: int = 1, axis: int = -1) -> Traced:
    axis = own_axis(a, axis, "np.diff")
    for _ in range(n):
        a = (operator.sub if a.kind else operator.ne)(along(a, axis, np.s_[1:]), along(a, axis, np.s_[:-1]))
    return a


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, Traced) or not np.iterable(value) else list(value)


@implements(np.roll)
def _roll(a: Traced, shift: Any, axis: Any = None) -> Traced:
    shifts, axes = _listed(shift), _listed(axis)
    for index in range(max(len(shifts), len(axes))):
        by, own = shifts[index % len(shifts)], own_axis(a, axes[index % len(axes)], "np.roll")
        size = a.shape[own]
        if isinstance(by, Traced) or isinstance(size, Traced):
            if np.ndim(by):
                raise TraceError(advice.ROLL)
            a = gathered(a, _with_axes((iota(a.dims, own) - by) % size, a.ndim), own)
        elif size:
            edge = -operator.index(by) % size
            a = concatenate([along(a, own, np.s_[edge:]), along(a, own, np.s_[:edge])], own)
    return a


@implements(np.take)
def _take(a: Traced, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Traced:
    axis = own_axis(a, axis, "np.take")
    index = cast(indices, Kind.INTEGER) if isinstance(indices, Traced) else np.asarray(indices, int)
    if mode != "raise":
        index = index % a.shape[axis] if mode == "wrap" else np.clip(index, 0, a.shape[axis] - 1)
    return a[(slice(None),) * axis + (index,)].copy()


@implements(np.flip)
def _flip(m: Traced, axis: Axes = None) -> Traced:
    for each in range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim):
        m = along(m, own_axis(m, each, "np.flip"), np.s_[::-1])
    return m


def offsets(a: Traced, what: str) -> Traced:
    """For its last two axes: how far each element lies above the diagonal."""
    for axis in range(a.ndim)[-2:]:
        own_axis(a, axis, what, "Use it on the last two axes of a value of (B, m, n), or on parameters")
    dims = (a.dims * 2)[-2:]
    return iota(dims, 1) - iota(dims, 0)


@implements(np.diagonal)
def _diagonal(a: Traced, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Traced:
    axes = [own_axis(a, axis, "this diagonal", "Pass axis1=-2, axis2=-1") for axis in (axis1, axis2)]
    whole, a = a, moveaxis(a, axes, (-2, -1))
    if offset or a.dims[-2] != a.dims[-1]:
        a = a[..., max(0, -offset) :, max(0, offset) :]
        a = a[..., : min(a.dims[-2:]), : min(a.dims[-2:])]
    found = where(offsets(a, "this diagonal") == 0, a, 0).sum(axis=-2)
    return whole.alias(found.node, found.dims)


@implements(np.diag)
def _diag(v: Traced) -> Traced:
    if v.has_rows:
        instead = "For each sequence's, write v[..., None] * np.eye(n), or np.diagonal(m, 0, -2, -1)"
        raise advice.mixing("np.diag", instead)
    return _diagonal(v) if v.ndim == 2 else where(offsets(v, "np.diag") == 0, v, False)


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Operand) -> tuple[Traced, ...]:
    values = [lift(arg) for arg in args]
    return tuple(broadcast_to(value, common_dims([each.dims for each in values])) for value in values)


implements(np.tril)(lambda m, k=0: where(offsets(m, "np.tril") <= k, m, False))
implements(np.triu)(lambda m, k=0: where(offsets(m, "np.triu") >= k, m, False))
implements(np.trace)(lambda a, offset=0, axis1=0, axis2=1: _diagonal(a, offset, axis1, axis2).sum(-1))
implements(np.vstack)(lambda tup: concatenate([_with_axes(part, 2) for part in tup]))
implements(np.hsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections, min(ary.ndim - 1, 1)))
implements(np.vsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections))
implements(getattr(np, "unstack", "unstack"))(lambda x, /, *, axis=0: tuple(moveaxis(x, axis, 0)))
implements(np.append)(lambda arr, values, axis=None: concatenate([arr, values], axis))
implements(np.fliplr)(lambda m: _flip(m, 1))
implements(np.real)(lambda val: val)
implements(np.ravel)(lambda a: reshape(a, -1))
implements(np.matrix_transpose)(lambda x: swapaxes(x, -1, -2))
implements(np.atleast_1d)(lambda a: _with_axes(a, 1))
implements(np.atleast_2d)(lambda a: _with_axes(a, 2))
implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(lambda a, axis=None: a.size if axis is None else a.shape[axis])
