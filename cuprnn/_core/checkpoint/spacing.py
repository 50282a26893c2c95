"""How many steps lie between two checkpoints, and what the checkpoints take."""

import math

import numpy as np

from cuprnn._arguments import check_integer
from cuprnn._arrays import FLOAT32, DType
from cuprnn._cache import cached
from cuprnn._compiler.graph import Size
from cuprnn.backends.batch import Batch
from cuprnn.backends.interface import Task

CHOSEN = -1
"""`Signature.checkpoint` for `checkpoint=True`."""

# Each piece repeats every launch, and with this many, x and its gradient take more memory than a piece does.
# Beside a half type's rows, the float32 states and sums weigh more.
_MOST_PIECES, _MOST_WIDE_PIECES = 30, 27
_ALIGNING = 8  # steps; every piece of x is then aligned as x is


def checked(checkpoint: object) -> int:
    """The caller's argument as `Signature.checkpoint`."""
    if checkpoint is None or isinstance(checkpoint, bool | np.bool_):
        return CHOSEN if checkpoint else 0
    return check_integer("checkpoint", checkpoint, 1)


def spacing_for(checkpoint: int, steps: int, dtype: DType) -> int:
    """Near the square root of T, the checkpoints and one piece's tape take least together."""
    if checkpoint != CHOSEN:
        return checkpoint
    least = max(
        math.isqrt(steps), -(-steps // (_MOST_PIECES if dtype.itemsize == 2 else _MOST_WIDE_PIECES)), 1
    )
    return least + -least % _ALIGNING


@cached(4)
def pieces_of(batch: Batch, checkpoint: int, dtype: DType) -> list[tuple[int, Batch]]:
    """With their first steps. They end with the longest sequence, and there is at least one."""
    spacing = spacing_for(checkpoint, batch.steps, dtype)
    starts = range(0, batch.steps or 1, spacing)
    pieces = [(start, batch.piece(start, min(start + spacing, batch.steps))) for start in starts]
    # With an order it is not dense, and so avoids the short ways for one step, which round h's gradient.
    return [(start, Batch(own.lengths, own.callers, 1) if own.steps == 1 else own) for start, own in pieces]


@cached()
def carried(task: Task) -> dict[int | str, tuple[int, DType]]:
    """The width and type of each state between pieces, by its index in a signature. None is rounded."""
    (width, dtype), *others = task._replace(narrow_states=False).states
    exact: dict[int | str, tuple[int, DType]] = {"exact": (width, FLOAT32)} if dtype.itemsize == 2 else {}
    return {**exact, **dict(enumerate(others, 1)), 0: (width, dtype)}  # the narrow one last, for alignment


def state_bytes(task: Task, size: Size) -> Size:
    """Of one checkpoint."""
    return size * task.members * task.levels * sum(n * dtype.itemsize for n, dtype in carried(task).values())


def most_tape_bytes(task: Task, checkpoint: int, steps: Size, size: Size) -> Size:
    """For any lengths. The sizes may be symbolic."""
    if checkpoint != CHOSEN:
        return (steps // checkpoint + 1) * state_bytes(task, size)
    count = min(steps // _ALIGNING + 1, _MOST_PIECES) if isinstance(steps, int) else _MOST_PIECES
    return count * state_bytes(task, size)
