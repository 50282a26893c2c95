"""The conversions. Each is one gather, with indices worked out on the host."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from cuprnn import _arrays
from cuprnn._arguments import check_flag, check_integer
from cuprnn._arrays import Array
from cuprnn.backends.batch import Batch, ragged_batch
from cuprnn.packing._packed import PackedSequence, batch_of_lengths, batch_of_packed


def pad_sequence(
    seqs: Iterable[Array], *, batch_first: bool = False, padding_value: Any = 0
) -> tuple[Array, np.ndarray]:
    """Stack sequences (length, ...) into x (T, B, ...). Returns x and the lengths."""
    return pad_packed_sequence(pack_sequence(seqs), batch_first=batch_first, padding_value=padding_value)


def unpad_sequence(x: Array, lengths: Any, *, batch_first: bool = False) -> list[Array]:
    """The sequences in x (T, B, ...), as views without their padding."""
    x = _time_first(x, batch_first)
    batch = batch_of_lengths(lengths, *x.shape[:2])
    return [x[:length, b] for b, length in enumerate(batch.lengths[batch.ranks].tolist())]


def pack_sequence(seqs: Iterable[Array]) -> PackedSequence:
    """Pack sequences (length, ...)."""
    arrays = _alike(seqs)
    lengths = np.array([len(array) for array in arrays])
    batch = ragged_batch(lengths, int(lengths.max()))
    starts = np.cumsum(lengths) - lengths
    with _arrays.on_device(_arrays.device_of(arrays[0])):
        joined = _arrays.namespace(arrays[0]).concatenate(arrays)
        return _packed(_gather(joined, starts[batch.row_callers] + batch.row_steps), batch)


def pack_padded_sequence(x: Array, lengths: Any, *, batch_first: bool = False) -> PackedSequence:
    """Pack x (T, B, ...), leaving its padding behind."""
    x = _time_first(x, batch_first)
    steps, size = x.shape[:2]
    batch = batch_of_lengths(lengths, steps, size)
    with _arrays.on_device(_arrays.device_of(x)):
        return _packed(_gather(x.reshape(steps * size, *x.shape[2:]), batch.row_positions), batch)


def pad_packed_sequence(
    p: PackedSequence, total_length: int | None = None, *, batch_first: bool = False, padding_value: Any = 0
) -> tuple[Array, np.ndarray]:
    """Unpack to x (T, B, ...) in the caller's order. Returns x and the lengths.

    T is `total_length`, or else the longest length.
    """
    if not isinstance(p, PackedSequence):
        raise TypeError(f"p must be a cuprnn.PackedSequence; got {type(p).__name__}")
    data = _arrays.as_array(p.data, "data")
    batch = batch_of_packed(p, len(data) if data.ndim else 0)
    if total_length is not None:
        batch = Batch(batch.lengths, batch.order, check_integer("total_length", total_length, batch.steps))
    index = batch.position_rows.reshape(batch.padded_steps, batch.size)
    if check_flag("batch_first", batch_first):
        index = index.T
    xp = _arrays.namespace(data)
    with _arrays.on_device(_arrays.device_of(data)):
        # The padding's index is -1, so one row at the end fills all of it.
        filler = xp.full((1, *data.shape[1:]), data.dtype.type(padding_value), data.dtype)
        x = _gather(xp.concatenate([data, filler]), index.ravel() % (len(data) + 1))
    return x.reshape(index.shape + data.shape[1:]), batch.lengths[batch.ranks]


def _gather(source: Array, index: np.ndarray) -> Array:
    matrix = source.reshape(len(source), math.prod(source.shape[1:]))
    rows = _arrays.take_rows(matrix, _arrays.to_device(index, _arrays.device_of(source)))
    return rows.reshape(len(index), *source.shape[1:])


def _packed(data: Array, batch: Batch) -> PackedSequence:
    return PackedSequence(data, batch.batch_sizes.copy(), batch.callers.copy(), batch.ranks.copy())


def _time_first(x: Array, batch_first: bool) -> Array:
    x = _arrays.as_array(x, "x")
    if x.ndim < 2:
        raise ValueError(f"x must have a time and a batch axis; got shape {x.shape}")
    return x.swapaxes(0, 1) if check_flag("batch_first", batch_first) else x


def _alike(seqs: Iterable[Array]) -> list[Array]:
    arrays = [_arrays.as_array(seq, f"seqs[{index}]") for index, seq in enumerate(seqs)]
    if not arrays:
        raise ValueError("seqs must hold at least one sequence, to give the shape and dtype; it is empty")
    first = arrays[0]
    for index, array in enumerate(arrays):
        if array.ndim == 0 or array.shape[1:] != first.shape[1:]:
            expected = ", ".join(["length", *map(str, first.shape[1:])])
            raise ValueError(f"seqs[{index}] must have shape ({expected}); got {array.shape}")
        if (array.dtype, _arrays.device_of(array)) != (first.dtype, _arrays.device_of(first)):
            raise TypeError(
                f"seqs[{index}] is {array.dtype} on {_arrays.device_of(array)}, but seqs[0] is "
                f"{first.dtype} on {_arrays.device_of(first)}; make them alike"
            )
    return arrays
