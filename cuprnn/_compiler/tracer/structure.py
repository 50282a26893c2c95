"""Indexing, joining and reshaping of stand-ins."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import ArrayLike

from cuprnn._compiler import graph
from cuprnn._compiler.tracer import advice
from cuprnn._compiler.tracer.elementwise import broadcast_to, cast_like, where
from cuprnn._compiler.tracer.traced import (
    BATCH,
    Axes,
    Operand,
    Shape,
    Traced,
    batch_axis_of,
    from_flat,
    gather,
    implements,
    lift,
    sizes_of,
)
from cuprnn._errors import TraceError


def own_axis(a: Traced, axis: int | None, what: str, instead: str = "Pass axis=-1") -> int:
    """`axis` from 0, which must not be the batch's. `None` stands for a vector's only one."""
    if axis is None and a.ndim > 1 and not a.has_rows:
        raise TraceError(f"{what} of a matrix needs an axis")
    axis = a.batch_axis or 0 if axis is None else normalize_axis_index(axis, a.ndim)
    if axis == a.batch_axis:
        raise TraceError(advice.MIXES_SEQUENCES.format(what=what, instead=instead))
    return axis


def _along(a: Traced, axis: int, index: slice | np.ndarray) -> Traced:
    """Index one axis by a slice or a vector of indices."""
    if a.batch_axis is not None:
        return a.rearranged(lambda columns: columns[(slice(None),) * axis + (index,)], a.batch_axis)
    indices = np.arange(a.shape[axis])[index]
    shape = (*a.shape[:axis], len(indices), *a.shape[axis + 1 :])
    return a.viewed_as(gather(a.node, indices, axis + 2 - a.ndim), shape)


def _reordered(a: Operand, axis: int | None, what: str, order: Callable[[np.ndarray], np.ndarray]) -> Traced:
    a = lift(a)
    axis = own_axis(a, axis, what)
    return _along(a, axis, order(np.arange(a.shape[axis])))


@implements("getitem")
def _getitem(a: Traced, key: Any) -> Traced:
    entries = list(key) if isinstance(key, tuple) else [key]
    if any(isinstance(entry, Traced) for entry in entries):
        raise TraceError(advice.INDEX)
    used = sum(entry is not None and entry is not ... for entry in entries)
    if used > a.ndim:
        raise TraceError(f"{used} indices are too many for shape {a.shape}")
    at = next((place for place, entry in enumerate(entries) if entry is ...), len(entries))
    entries[at : at + 1] = [slice(None)] * (a.ndim - used)
    picks = [entry for entry in entries if entry is not None and not isinstance(entry, slice)]
    if any(np.ndim(pick) > (len(picks) == 1) or isinstance(pick, bool | np.bool_) for pick in picks):
        raise TraceError("index by slices and integers, or by one list of integers")
    shape: list[Any] = []
    axes = itertools.count()
    for entry in entries:
        if entry is None:
            shape.append(1)
            continue
        axis = next(axes)
        if not (isinstance(entry, slice) and entry == slice(None)):
            own_axis(a, axis, "this index", "Index the last axis, as in a[:, :n] or a[..., :n]")
            is_one = not isinstance(entry, slice) and np.ndim(entry) == 0
            first = range(a.shape[axis])[entry] if is_one else 0
            a = _along(a, axis, slice(first, first + 1) if is_one else entry)
            if is_one:
                continue
        shape.append(a.shape[axis])
    return reshape(a, shape)


@implements(np.reshape)
def reshape(a: Traced, /, shape: Any) -> Traced:
    shape = list(shape) if isinstance(shape, tuple | list) else [shape]
    total, sizes = math.prod(a.sizes), sizes_of(tuple(shape))
    if -1 in sizes:
        rest = total // max(1, -math.prod(sizes))
        is_batch = a.has_rows and batch_axis_of(tuple(shape)) is None and rest == 1
        shape[sizes.index(-1)] = BATCH if is_batch else rest
    axis, sizes = batch_axis_of(tuple(shape)), sizes_of(tuple(shape))
    if a.has_rows and (axis is None or math.prod(sizes[:axis]) != math.prod(a.sizes[: a.batch_axis])):
        raise TraceError(advice.MIXES_SEQUENCES.format(what="this reshape", instead="Keep B as an axis"))
    if math.prod(sizes) != total or min(sizes, default=1) < 1 or a.has_rows != (axis is not None):
        raise TraceError(f"shape {a.shape} cannot become {tuple(shape)}")
    if axis is not None:
        return a.rearranged(lambda columns: columns.reshape(sizes), axis)
    is_same = (1, 1, *sizes)[-2:] == a.node.shape
    return a.viewed_as(a.node if is_same else from_flat(a.flat_node, sizes).node, sizes)


@implements(np.transpose)
def transpose(a: Traced, axes: Sequence[int] | None = None) -> Traced:
    order = tuple(reversed(range(a.ndim))) if axes is None else normalize_axis_tuple(axes, a.ndim)
    if a.batch_axis is not None:
        return a.rearranged(lambda columns: columns.transpose(order), order.index(a.batch_axis))
    return a.viewed_as(graph.transpose(a.node), a.shape[::-1]) if order == (1, 0) else a


@implements(np.swapaxes)
def swapaxes(a: Traced, axis1: int, axis2: int) -> Traced:
    order = list(range(a.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return transpose(a, order)


@implements(np.moveaxis)
def moveaxis(a: Traced, source: int, destination: int) -> Traced:
    order = list(range(a.ndim))
    order.insert(normalize_axis_index(destination, a.ndim), order.pop(source))
    return transpose(a, order)


@implements(np.expand_dims)
def expand_dims(a: Operand, axis: int | Sequence[int]) -> Traced:
    a = lift(a)
    shape = list(a.shape)
    for each in sorted(normalize_axis_tuple(axis, a.ndim + np.size(axis))):
        shape.insert(each, 1)
    return reshape(a, shape)


@implements(np.squeeze)
def squeeze(a: Traced, axis: Axes = None) -> Traced:
    ones = [each for each, size in enumerate(a.shape) if size is not BATCH and size == 1]
    axes = ones if axis is None else normalize_axis_tuple(axis, a.ndim)
    return reshape(a, [size for each, size in enumerate(a.shape) if each not in axes])


def _without(shape: Shape, axis: int) -> tuple[str, ...]:
    """Something to compare, which shapes with B in them are not."""
    return tuple(str(size) for each, size in enumerate(shape) if each != axis)


@implements(np.concatenate)
def concatenate(arrays: Sequence[Operand], /, axis: int | None = 0) -> Traced:
    parts = [lift(part) for part in arrays]
    first = next((part for part in parts if part.has_rows), parts[0])
    axis = own_axis(first, axis, "np.concatenate")
    if any(_without(part.shape, axis) != _without(first.shape, axis) or not part.ndim for part in parts):
        hint = "; spread a vector over the batch with np.broadcast_to(v, h.shape)" if first.has_rows else ""
        raise TraceError(f"shapes {' and '.join(str(part.shape) for part in parts)} cannot be joined{hint}")
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    nodes, is_bool = [part.node for part in parts], all(part.is_bool for part in parts)
    if not first.has_rows:
        return Traced(graph.concatenate(nodes, axis + 2 - first.ndim), shape, is_bool)
    starts = itertools.accumulate((node.width for node in nodes), initial=0)
    order = np.concatenate([part.positions() + at for part, at in zip(parts, starts, strict=False)], axis)
    return Traced(gather(graph.concatenate(nodes), order), shape, is_bool)


@implements(np.stack)
def stack(arrays: Sequence[Operand], axis: int = 0) -> Traced:
    return concatenate([expand_dims(part, axis) for part in arrays], axis)


@implements(np.hstack)
def _hstack(tup: Sequence[Operand]) -> Traced:
    parts = [part if part.ndim else part[None] for part in map(lift, tup)]
    return concatenate(parts, min(parts[0].ndim - 1, 1))


@implements(np.vstack)
def _vstack(tup: Sequence[Operand]) -> Traced:
    return concatenate([part[(None,) * (2 - part.ndim)] for part in map(lift, tup)])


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
    return concatenate([part[(None,) * (ndim - part.ndim)] for part in parts], -depth)


@implements(np.array_split)
def _array_split(ary: Traced, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Traced]:
    axis = own_axis(ary, axis, "np.split")
    runs = np.array_split(np.arange(ary.shape[axis]), indices_or_sections)
    return [_along(ary, axis, slice(run[0], run[-1] + 1) if len(run) else run) for run in runs]


@implements(np.split)
def _split(ary: Traced, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Traced]:
    size = ary.shape[own_axis(ary, axis, "np.split")]
    if np.ndim(indices_or_sections) == 0 and size % indices_or_sections:
        raise TraceError(f"a width of {size} does not split into {indices_or_sections} equal parts")
    return _array_split(ary, indices_or_sections, axis)


@implements(np.tile)
def _tile(A: Traced, reps: Shape | int) -> Traced:
    counts = tuple(reps) if isinstance(reps, tuple | list) else (reps,)
    result = A[(None,) * (len(counts) - A.ndim)].copy()
    for axis, count in enumerate(counts, -len(counts)):
        if count is BATCH and result.sizes[axis] == 1:
            result = broadcast_to(result, (*result.shape[:axis], BATCH, *result.shape[axis:][1:]))
        elif count != 1:
            result = concatenate([result] * count, own_axis(result, axis, "np.tile", "Pass (1, n)"))
    return result


@implements(np.pad)
def _pad(
    array: Traced, pad_width: ArrayLike, mode: str = "constant", *, constant_values: float = 0
) -> Traced:
    if mode != "constant" or np.ndim(constant_values):
        raise TraceError("np.pad is traced with one constant; join slices with np.concatenate")
    fill = cast_like(constant_values, array)
    for axis, widths in enumerate(np.broadcast_to(pad_width, (array.ndim, 2))):
        if widths.any():
            own_axis(array, axis, "np.pad", "Pass ((0, 0), (before, after))")
            before, after = (
                [broadcast_to(fill, (*array.shape[:axis], n, *array.shape[axis + 1 :]))] if n else []
                for n in map(int, widths)
            )
            array = concatenate([*before, array, *after], axis)
    return array.copy()


@implements(np.diff)
def _diff(a: Traced, n: int = 1, axis: int = -1) -> Traced:
    axis = own_axis(a, axis, "np.diff")
    for _ in range(n):
        a = (operator.ne if a.is_bool else operator.sub)(
            _along(a, axis, np.s_[1:]), _along(a, axis, np.s_[:-1])
        )
    return a


@implements(np.roll)
def _roll(a: Traced, shift: int, axis: int | None = None) -> Traced:
    return _reordered(a, axis, "np.roll", lambda indices: np.roll(indices, shift))


@implements(np.repeat)
def _repeat(a: Traced, repeats: int | Sequence[int], axis: int | None = None) -> Traced:
    return _reordered(a, axis, "np.repeat", lambda indices: np.repeat(indices, repeats))


@implements(np.take)
def _take(a: Traced, indices: Operand, axis: int | None = None) -> Traced:
    indices = indices if isinstance(indices, Traced) else np.asarray(indices, int)  # bools count as 0 and 1
    return a[(slice(None),) * own_axis(a, axis, "np.take") + (indices,)].copy()


@implements(np.flip)
def _flip(m: Traced, axis: int | None = None) -> Traced:
    return _along(m, own_axis(m, axis, "np.flip"), np.s_[::-1])


def parameters_only(a: Operand, what: str) -> Traced:
    a = lift(a)
    if a.has_rows:
        raise TraceError(advice.MIXES_SEQUENCES.format(what=what, instead="Use it on parameters alone"))
    return a


def _below(matrix: Traced, diagonal: int) -> np.ndarray:
    for axis in range(matrix.ndim)[-2:]:
        own_axis(matrix, axis, "a triangle", "Use it on parameters, or on a value of (B, m, n)")
    return np.tril(np.ones(matrix.shape[-2:], bool), diagonal)


@implements(np.tril)
def _tril(m: Traced, k: int = 0) -> Traced:
    return where(_below(m, k), m, False)


@implements(np.triu)
def _triu(m: Traced, k: int = 0) -> Traced:
    return where(_below(m, k - 1), False, m)


@implements(np.diagonal)
def _diagonal(a: Traced) -> Traced:
    size = min(parameters_only(a, "np.diagonal").shape)
    return cast_like(where(np.eye(size), a[:size, :size], 0).sum(axis=0), a)


@implements(np.diag)
def _diag(v: Traced) -> Traced:
    return _diagonal(v) if parameters_only(v, "np.diag").ndim == 2 else where(np.eye(len(v)), v, False)


implements(np.trace)(lambda a: _diagonal(a).sum())
implements(np.hsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections, min(ary.ndim - 1, 1)))
implements(np.vsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections))
implements(np.append)(lambda arr, values, axis=None: concatenate([arr, values], axis))
implements(np.real)(lambda val: val)
implements(np.ravel)(lambda a: reshape(a, -1))
implements(np.matrix_transpose)(lambda x: swapaxes(x, -1, -2))
implements(np.atleast_1d)(lambda a: a if a.ndim else a[None])
implements(np.atleast_2d)(lambda a: a[(None,) * (2 - a.ndim)])
implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(lambda a, axis=None: a.size if axis is None else a.shape[axis])
