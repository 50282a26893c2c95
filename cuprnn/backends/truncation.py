"""Which steps a truncated gradient passes through."""

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.backends.batch import Batch
from cuprnn.backends.interface import Task


def window(task: Task, batch: Batch, mask: Array | None, steps: int) -> tuple[Array, Array]:
    """(N,) the rows within each sequence's last `steps` unmasked ones, and (B,) who has no more."""
    counted = _arrays.namespace_on(task.device).ones(batch.rows, bool) if mask is None else mask
    unmasked = batch.pad(counted[:, None]).astype(np.int32)
    # A reversed layer ends at step 0.
    remaining = unmasked.cumsum(axis=0) if task.spec.reverse else unmasked[::-1].cumsum(axis=0)[::-1]
    whole = batch.sort(unmasked.sum(axis=0, keepdims=True) <= steps)
    return batch.pack(remaining <= steps).ravel(), whole.ravel()
