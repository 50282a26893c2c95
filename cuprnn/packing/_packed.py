"""`PackedSequence`, and the checks that turn one, or a list of lengths, into a `Batch`."""

from typing import Any, NamedTuple

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._cache import cached
from cuprnn.backends.batch import Batch, is_unmoved, ragged_batch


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


def batch_of_packed(packed: PackedSequence, rows: int | None = None) -> Batch:
    """The layout of `packed`, whose fields may have been put together by hand. Its data has `rows`."""
    _, sizes, order, inverse = packed
    batch = _packed_batch(
        host_integers(sizes, "batch_sizes").tobytes(),
        None if order is None else host_integers(order, "sorted_indices").tobytes(),
        None if inverse is None else host_integers(inverse, "unsorted_indices").tobytes(),
    )
    if rows is not None and rows != batch.rows:
        raise ValueError(f"batch_sizes add up to {batch.rows} rows, but data has {rows}")
    return batch


@cached(4)
def _packed_batch(size_bytes: bytes, order_bytes: bytes | None, inverse_bytes: bytes | None) -> Batch:
    """Comparing bytes is much quicker than comparing small arrays."""
    sizes = np.frombuffer(size_bytes, np.int64)
    (rising := sizes.copy()).sort()
    if rising[::-1].tobytes() != size_bytes or (size_bytes and rising.item(0) < 1):
        raise ValueError(f"batch_sizes must be positive and never rise; got {sizes}. Use pack_sequence")
    size, order = sizes.item(0) if size_bytes else 0, None
    if order_bytes is not None:
        order, inverse = _permutation("sorted_indices", order_bytes, size)
        if inverse_bytes not in (None, inverse.tobytes()):
            raise ValueError("unsorted_indices must be the inverse of sorted_indices")
    elif inverse_bytes is not None:
        order = _permutation("unsorted_indices", inverse_bytes, size)[1]
    lengths = len(sizes) - rising.searchsorted(np.arange(size if order is None else len(order)), "right")
    return Batch(lengths, None if order is None or is_unmoved(order) else order, len(sizes))


def _permutation(name: str, raw: bytes, least: int) -> tuple[np.ndarray, np.ndarray]:
    """With its inverse."""
    indices = np.frombuffer(raw, np.int64)
    inverse = indices.argsort()
    if len(indices) < least or not is_unmoved(indices[inverse]):
        raise ValueError(f"{name} must be a permutation of at least {least} sequences; got {indices}")
    return indices, inverse
