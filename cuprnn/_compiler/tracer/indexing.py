"""The views of a stand-in, of which all rearranging is made, and indexing by values."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, Node, resized
from cuprnn._compiler.matrices import MOST_PIECES
from cuprnn._compiler.tracer import advice
from cuprnn._compiler.tracer.elementwise import broadcast_to, cast, common_dims, where
from cuprnn._compiler.tracer.traced import (
    Dims,
    Kind,
    Operand,
    Shape,
    Strides,
    Traced,
    count,
    count_call,
    dims_of,
    implements,
    layout,
    lift,
    shown,
)
from cuprnn._errors import TraceError


def own_axis(a: Traced, axis: int | None, what: str, instead: str = "Pass axis=-1") -> int:
    """`axis` from 0, which must not be the batch's. `None` stands for a vector's only one."""
    if axis is None and a.ndim > 1 and not a.has_rows:
        raise TraceError(f"{what} of a matrix needs an axis")
    axis = a.batch_axis or 0 if axis is None else normalize_axis_index(axis, a.ndim)
    if axis == a.batch_axis:
        raise advice.mixing(what, instead)
    return axis


def fixed_size(a: Traced, axis: int, what: str) -> int:
    if isinstance(a.dims[axis], str):
        raise TraceError(advice.NAMED_AXIS.format(what=what, size=a.shape[axis]))
    return a.dims[axis]


def iota(dims: Dims, axis: int) -> Traced:
    """Each index along `axis`, to broadcast with a value of `dims`."""
    own = (dims[axis], *[1] * (len(dims) - 1 - axis))
    return Traced(graph.iota(layout(own), int(len(own) == 1)), own, Kind.INTEGER)


@implements(np.reshape)
def reshape(a: Traced, /, shape: Shape) -> Traced:
    dims = asked = dims_of(shape)
    if dims == a.dims:
        return a
    lacking = [size for size in Counter(a.dims) - Counter(dims) if isinstance(size, str)]
    if -1 in dims:
        dims = resized(dims, dims.index(-1), lacking[0] if lacking else count(a.dims) // max(1, -count(dims)))
    if graph.runs_of(dims) != graph.runs_of(a.dims) or any(count((size,)) < 0 for size in dims):
        if a.has_rows and (ROWS in lacking or graph.runs_of(dims)[0] != graph.runs_of(a.dims)[0]):
            raise TraceError(f"shape {a.shape} cannot become {shown(asked)}: {advice.OWN_AXIS}")
        hint = ". A named size stays an axis of its own" if set(graph.runs_of(a.dims)[1::2]) - {ROWS} else ""
        raise TraceError(f"shape {a.shape} cannot become {shown(asked)}{hint}")
    node, strides = graph.reshape(a.node, layout(dims)), _strides_for(a, dims)
    old, new = ({count(each[:end]) for end in range(len(each) + 1)} for each in (a.dims, dims))
    if strides is None and not old <= new:  # to split an axis never takes a copy
        return a.alias(node, dims) if a.strides is None else Traced(node, dims, a.kind)
    get = functools.partial(graph.reshape, shape=node.shape)
    return a.view(dims, strides, get, lambda old, new: graph.reshape(new, old.shape))


def _strides_for(a: Traced, dims: Dims) -> Strides:
    """Those of its reshape, if that is known to be a view."""
    if a.strides is None or 0 in dims:
        return None
    old = [(count([size], 2), stride) for size, stride in zip(a.dims, a.strides, strict=True) if size != 1]
    strides, length, stride = list[int](), 1, 1
    for size in (count([each], 2) for each in reversed(dims)):
        while length % size:
            more, outer = old.pop()
            if length > 1 and outer != stride * length:
                return None
            length, stride = length * more, stride if length > 1 else outer
        strides.insert(0, stride)
        length, stride = length // size, stride * size
    return tuple(strides)


@implements(np.transpose)
def transpose(a: Traced, axes: Sequence[int] | None = None) -> Traced:
    order = tuple(reversed(range(a.ndim))) if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise TraceError(f"{order} is no order for the axes of {a.shape}")
    moved = [a.node_axis(axis) for axis in sorted(order, key=lambda axis: axis != a.batch_axis)]

    def permuted(node: Node, axes: list[int]) -> Node:
        if axes == sorted(axes):
            return node
        return graph.transpose(node) if len(axes) == 2 else graph.permute(node, axes)

    back = sorted(range(len(moved)), key=moved.__getitem__)
    dims = tuple(a.dims[axis] for axis in order)
    strides = a.strides and tuple(a.strides[axis] for axis in order)
    return a.view(dims, strides, lambda node: permuted(node, moved), lambda old, new: permuted(new, back))


@implements(np.moveaxis)
def moveaxis(a: Traced, source: int | Sequence[int], destination: int | Sequence[int]) -> Traced:
    sources, places = (normalize_axis_tuple(axes, a.ndim) for axes in (source, destination))
    order = [axis for axis in range(a.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return transpose(a, order)


def along(a: Traced, axis: int, index: slice) -> Traced:
    """Slice one axis, which is not the batch's. A stride is a reshape and a cut."""
    count_call()
    own = a.node_axis(axis)
    if any(isinstance(end, Traced) for end in (index.start, index.stop, index.step)):
        raise TraceError(advice.COMPUTED_SIZE)
    if index == np.s_[::-1]:
        flipped = functools.partial(graph.flip, axis=own)
        return a.view(a.dims, _stepped(a, axis, -1), flipped, lambda old, new: flipped(new))
    if isinstance(a.dims[axis], str) and index in (np.s_[:1], np.s_[0:1], np.s_[-1:]):
        return _element(a, axis, index.start or 0)
    size = fixed_size(a, axis, "this slice")
    span = range(size)[index]
    if len(span) > 1 and span.step < 0:
        return along(along(a, axis, slice(span[-1], span[0] + 1, -span.step)), axis, np.s_[::-1])
    # With a stride, it is one place in each of some groups.
    step = span.step if len(span) > 1 else 1
    start = max(0, min(span.start, size - len(span) * step))
    stop = min(size, start + len(span) * step)

    def groups(node: Node) -> Node:
        shape = (*node.shape[:own], len(span), step, *node.shape[own + 1 :])
        return graph.reshape(graph.pad(graph.cut(node, start, stop, own), len(span) * step, own), shape)

    def get(node: Node) -> Node:
        if step == 1:
            return graph.cut(node, start, stop, own)
        chosen = graph.cut(groups(node), span.start - start, span.start - start + 1, own + 1)
        return graph.reshape(chosen, resized(node.shape, own, len(span)))

    def put(old: Node, new: Node) -> Node:
        if step > 1:
            new = graph.reshape(new, resized(groups(old).shape, own + 1, 1))
            new = _replaced(groups(old), new, span.start - start, own + 1)
            new = graph.reshape(new, resized(old.shape, own, len(span) * step))
            new = graph.cut(new, 0, stop - start, own)
        return _replaced(old, new, start, own)

    return a.view(resized(a.dims, axis, len(span)), _stepped(a, axis, step), get, put)


def _replaced(whole: Node, part: Node, start: int, axis: int) -> Node:
    spans = (0, start), (start + part.shape[axis], whole.shape[axis])
    before, after = ([graph.cut(whole, low, high, axis)] if low < high else [] for low, high in spans)
    return graph.concatenate([*before, part, *after], axis)


def _stepped(a: Traced, axis: int, step: int) -> Strides:
    return a.strides and resized(a.strides, axis, a.strides[axis] * step)


def _place(a: Traced, axis: int, index: int) -> int:
    if not -a.dims[axis] <= index < a.dims[axis]:
        raise TraceError(f"index {index} is out of range for axis {axis} of {a.shape}")
    return range(a.dims[axis])[index]


def _element(a: Traced, axis: int, index: int) -> Traced:
    """One place of an axis, which it keeps."""
    if not isinstance(a.dims[axis], str):
        first = _place(a, axis, index)
        return along(a, axis, slice(first, first + 1))
    dims, is_there = resized(a.dims, axis, 1), iota(a.dims, axis) == index + (index < 0) * a.shape[axis]
    return a.view(
        dims,
        a.strides,
        lambda node: take_along_axis(Traced(node, a.dims), np.full([1] * a.ndim, index), axis).node,
        lambda old, new: where(is_there, Traced(new, dims), Traced(old, a.dims)).node,
    )


def picked(a: Traced, axis: int, indices: np.ndarray) -> Traced:
    """By a constant vector of indices, as slices if it has few runs."""
    strides, parts, start = np.diff(indices), list[Node](), 0
    while start < len(indices) and len(parts) < MOST_PIECES and not isinstance(a.dims[axis], str):
        first = _place(a, axis, indices[start])
        stride = strides[start] if start < len(strides) else None
        length = 1 + int(np.append(strides[start:] != stride, True).argmax()) if stride in (0, 1) else 1
        length = min(length, a.dims[axis] - first) if stride == 1 else length
        part = along(a, axis, slice(first, first + (length if stride == 1 else 1)))
        parts.append(broadcast_to(part, resized(a.dims, axis, length)).node)
        start += length
    if start < len(indices) or not parts:
        return take_along_axis(a, indices.reshape(resized((1,) * a.ndim, axis, len(indices))), axis)
    return Traced(graph.concatenate(parts, a.node_axis(axis)), resized(a.dims, axis, len(indices)), a.kind)


def gathered(a: Traced, index: Traced, axis: int) -> Traced:
    """`take_along_axis` by indices that are in range."""
    dims = common_dims([resized(a.dims, axis, 1), index.dims])
    own = Traced(graph.constant(0), dims).node_axis(axis)
    return Traced(graph.take(a.node_among(dims), index.node_among(dims), own), dims, a.kind)


@implements(np.take_along_axis)
def take_along_axis(arr: Operand, indices: Operand, axis: int = -1) -> Traced:
    """A computed index that is out of range gives NaN, where NumPy raises."""
    a, index = lift(arr), lift(indices)
    axis = own_axis(a, axis, "np.take_along_axis")
    if index.kind != Kind.INTEGER:
        raise TraceError(advice.INDEX)
    if index.ndim != a.ndim:
        raise TraceError(f"an index of {index.shape} must have as many axes as {a.shape}; add them with None")
    size = a.shape[axis]
    if not isinstance(indices, Traced) and isinstance(size, int):
        return gathered(a, lift(np.arange(size)[np.asarray(indices)]), axis)
    index = where(index < 0, index + size, index)
    taken = where((index >= 0) & (index < size), gathered(a, index, axis), math.nan)
    return Traced(taken.node, taken.dims, a.kind)


def _entries(a: Traced, key: object) -> list[Any]:
    """Slices, `None`, ints, arrays of them and stand-ins, and at most one `...`."""
    entries: list[Any] = []
    masked: dict[int, int] = {}  # the size that a mask needs, by its entry
    for entry in key if isinstance(key, tuple) else [key]:
        if isinstance(entry, Traced) and entry.kind != Kind.INTEGER:
            raise TraceError(advice.INDEX if entry.kind else advice.MASK)
        if entry is None or entry is ... or isinstance(entry, slice | Traced):
            entries.append(entry)
        elif (values := np.asarray(entry)).dtype == bool and values.ndim:
            masked |= dict(enumerate(values.shape, len(entries)))
            entries += values.nonzero()
        elif values.size and values.dtype.kind not in "iu":
            raise TraceError(f"an index is a slice, None, an integer or an array of them; got {entry!r:.80}")
        else:
            entries.append(values.astype(int) if values.ndim else int(values))
    used = [place for place, entry in enumerate(entries) if entry is not None and entry is not ...]
    if len(used) > a.ndim:
        raise TraceError(f"{len(used)} indices are too many for shape {a.shape}")
    for axis, place in enumerate(used):
        size = a.dims[axis - len(used) * any(entry is ... for entry in entries[:place])]
        if size != ROWS and masked.get(place, size) != size:
            raise TraceError(f"a mask of {masked[place]} elements does not fit its axis of {a.shape}")
    return entries


def _is_whole(entry: object) -> bool:
    return isinstance(entry, slice) and entry.start is entry.stop is entry.step is None


@implements("getitem")
def _getitem(a: Traced, key: object) -> Traced:
    entries = _entries(a, key)
    rest = a.ndim - sum(entry is not None and entry is not ... for entry in entries)
    axis, picks, places = 0, {}, []
    for place, entry in enumerate(entries):
        if entry is None:
            a = reshape(a, (*a.dims[:axis], 1, *a.dims[axis:]))
        elif entry is not ... and not _is_whole(entry):
            is_array = isinstance(entry, np.ndarray | Traced)
            own_axis(a, axis, "this index", advice.OWN_ROW if is_array else advice.LAST_AXIS)
            if isinstance(entry, slice):
                a = along(a, axis, entry)
            else:
                picks[axis] = entry
                places.append(place)
        axis += rest if entry is ... else 1
    for axis in [axis for axis, entry in picks.items() if isinstance(entry, int)]:
        a = _element(a, axis, picks[axis])
    if indices := {axis: entry for axis, entry in picks.items() if not isinstance(entry, int)}:
        # The axes of the indices take the place of those that they index, if those are neighbours.
        return _by_arrays(a, indices, list(picks), min(picks) if places[-1] - places[0] < len(places) else 0)
    a = reshape(a, [size for axis, size in enumerate(a.dims) if axis not in picks])
    return a if a.dims or any(entry is ... for entry in entries) else a.copy()


def _by_arrays(a: Traced, indices: dict[int, Any], dropped: list[int], place: int) -> Traced:
    own = common_dims(
        [np.shape(index) if type(index) is np.ndarray else index.dims for index in indices.values()]
    )
    if a.has_rows and ROWS in own:
        raise advice.mixing("this index", advice.OWN_ROW)
    kept = [size for axis, size in enumerate(a.dims) if axis not in dropped]
    (axis, index), *others = indices.items()
    if not others and type(index) is np.ndarray and (place == axis - dropped.index(axis)):
        a = reshape(picked(a, axis, index.ravel()), (*kept[:place], *own, *kept[place:]))
    else:
        a, ones = reshape(a, (1,) * len(own) + a.dims), (1,) * a.ndim
        for axis, index in indices.items():
            shape = (1,) * (len(own) - index.ndim) + index.shape + ones
            a = take_along_axis(a, index.reshape(shape), len(own) + axis)
        a = moveaxis(reshape(a, (*own, *kept)), range(len(own)), range(place, place + len(own))).copy()
    a.strides = None
    return a


@implements("setitem")
def _setitem(a: Traced, key: object, value: Operand) -> None:
    value = cast(value, a.kind)
    is_mask = key.kind == Kind.BOOL if isinstance(key, Traced) else getattr(key, "dtype", None) == np.bool_
    if is_mask and not value.dims:
        mask = lift(key)
        return a.write(where(mask[(..., *[None] * (a.ndim - mask.ndim))], value, a))
    entries = key if isinstance(key, tuple) else (key,)
    if any(isinstance(entry, Traced) or np.ndim(entry) for entry in entries):
        raise TraceError(advice.WRITE_BY_LIST)
    return a[entries if ... in entries else (*entries, ...)].write(value)
