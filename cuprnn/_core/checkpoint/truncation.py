"""`truncate=` as masks, since each sequence's last steps may start in another piece.

A piece first runs the steps before them, with the others masked, and then those that have a gradient.
"""

from collections.abc import Mapping
from typing import NamedTuple

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.backends.batch import Batch
from cuprnn.backends.interface import Task


class Window(NamedTuple):
    """Each array has a leading axis for the members.

    Attributes:
        before, within: The mask and any resets of those steps.
        whole: (members, B) who has no steps before.
    """

    before: dict[str, Array]
    within: dict[str, Array]
    whole: Array


def window_of(task: Task, arrays: Mapping[str, Array], batch: Batch, steps: int) -> Window:
    """`arrays` are the caller's, by their names."""
    xp, shape = _arrays.namespace_on(task.device), (batch.padded_steps, batch.size)
    flags = {name: arrays[name].reshape(-1, *shape) for name in ("mask", "reset") if name in arrays}
    counted = xp.broadcast_to(xp.arange(shape[0])[:, None] < lengths_of(batch, task), (task.members, *shape))
    counted = counted & flags.get("mask", True)
    total, so_far = counted.sum(1, keepdims=True), counted.cumsum(1, dtype="int32")
    inside = (so_far if task.spec.reverse else total - so_far + counted) <= steps
    before, within = {"mask": counted & ~inside}, {"mask": counted & inside}
    if "reset" in flags:  # in reverse, it acts on the step before
        restarted = xp.roll(inside, 1, 1) if task.spec.reverse else inside
        before["reset"], within["reset"] = flags["reset"] & ~restarted, flags["reset"] & restarted
    return Window(before, within, total[:, 0] <= steps)


def is_before(task: Task, batch: Batch, start: int, piece: Batch, steps: int) -> bool:
    """Whether the lengths alone tell that no step of the piece has a gradient."""
    if task.mask:
        return False
    if task.spec.reverse:
        return start >= steps
    return batch.lengths[batch.lengths > start][-1] - (start + piece.steps) >= steps


def lengths_of(batch: Batch, task: Task) -> Array:
    """On the device, in the caller's order."""
    return batch.table("lengths", task.device)[batch.table("ranks", task.device)]
