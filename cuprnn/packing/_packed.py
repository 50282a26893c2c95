"""`PackedSequence`, and the checks that turn one, or a list of lengths, into a `Batch`."""

from typing import Any, NamedTuple

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.backends.batch import Batch, ragged_batch


class PackedSequence(NamedTuple):
    """Sequences without padding, laid out as in PyTorch.

    Attributes:
        data: (N, ...) step after step, and within a step the longest sequence first.
        batch_sizes: How many sequences reach each step.
        sorted_indices: (B,) the caller's index of each sequence, longest first; empty ones come
            last. `None` if they were sorted already.
        unsorted_indices: The inverse of `sorted_indices`.
    """

    data: Array
    batch_sizes: Array
    sorted_indices: Array | None = None
    unsorted_indices: Array | None = None


def host_integers(values: Any, name: str) -> np.ndarray:
    """A list or an array from any device as an int64 vector on the host."""
    if type(values) is not np.ndarray and hasattr(values, "__dlpack_device__"):
        values = _arrays.to_host(_arrays.as_array(values, name))
    found = np.asarray(values)
    if found.size and found.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers; got {found.dtype}")
    if found.ndim != 1:
        raise ValueError(f"{name} must be a vector; got shape {found.shape}")
    return found.astype(np.int64, copy=False)


def batch_of_lengths(lengths: Any, steps: int, size: int) -> Batch:
    """The layout of a padded x of (steps, size), from the caller's lengths."""
    found = host_integers(lengths, "lengths")
    if len(found) != size:
        raise ValueError(
            f"lengths must have one entry for each of the B = {size} sequences; got {len(found)}. "
            "Is batch_first right?"
        )
    batch = ragged_batch(found, steps)
    if size and not 0 <= batch.lengths.item(-1) <= batch.steps <= steps:
        index = np.flatnonzero((found < 0) | (found > steps))[0]
        raise ValueError(f"lengths must lie in 0..T = 0..{steps}; lengths[{index}] is {found[index]}")
    return batch


def batch_of_packed(packed: PackedSequence, data: Array, padded_steps: int | None = None) -> Batch:
    """The layout of `packed`, whose fields may have been put together by hand."""
    sizes = host_integers(packed.batch_sizes, "batch_sizes")
    if (sizes < 1).any() or (np.diff(sizes) > 0).any():
        raise ValueError(f"batch_sizes must be positive and never rise; got {sizes}. Use pack_sequence")
    if data.shape[:1] != (sizes.sum(),):
        raise ValueError(f"batch_sizes add up to {sizes.sum()} rows, but data has shape {data.shape}")
    widest = int(sizes[0]) if len(sizes) else 0
    order = _order_of(packed, widest)
    lengths = np.empty(len(order), np.int64)
    lengths[order] = np.searchsorted(-sizes, -np.arange(len(order)), side="left")
    return ragged_batch(lengths, len(sizes) if padded_steps is None else padded_steps, order)


def _order_of(packed: PackedSequence, widest: int) -> np.ndarray:
    orders = []
    for name in ("sorted_indices", "unsorted_indices"):
        if getattr(packed, name) is None:
            continue
        indices = host_integers(getattr(packed, name), name)
        if len(indices) < widest or (np.sort(indices) != np.arange(len(indices))).any():
            raise ValueError(f"{name} must be a permutation of at least {widest} sequences; got {indices}")
        orders.append(indices if name == "sorted_indices" else np.argsort(indices))
    if len(orders) == 2 and not np.array_equal(orders[0], orders[1]):
        raise ValueError("unsorted_indices must be the inverse of sorted_indices")
    return orders[0] if orders else np.arange(widest)
