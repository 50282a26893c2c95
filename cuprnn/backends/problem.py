"""`Problem`: one model's pass as arrays of rows, for the back ends that are written as array code."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cuprnn._arrays import Array, DType
from cuprnn.backends.batch import Batch
from cuprnn.backends.interface import Rates, Task
from cuprnn.weights import Weights

TapeLayout = dict[Any, tuple[int, DType]]
"""The width and type of each array that backward needs, by a name of the back end's choice."""


@dataclass(slots=True)
class Problem:
    """Arrays are contiguous, and sequences are in the batch's sorted order. `w` is one member's."""

    task: Task
    rates: Rates
    w: Weights
    batch: Batch
    x: Array  # (N, I); masked rows may hold anything
    states: list[Array | None]  # each (L·D, B, ·), wide but perhaps for the first; None is zeros
    mask: Array | None  # (N,) bool: a false row leaves the state as it is
    restart: Array | None  # (D, N) bool: the state is the learned one, or zero, before this row
    key: Any  # for `noise`
    first_step: int
    tape: dict[Any, Array]  # in training, (N, ·) for each entry of the `TapeLayout`
    y: Array | None = None  # where y will be copied to, if it is rows: writing it there saves that


class Results(NamedTuple):
    y: Array  # (N, output_size)
    states: list[Array]
    saved: Any = None  # nested tuples and lists that backward needs beside the tape; or what was traced


@dataclass(slots=True)
class Cotangents:
    """One backward pass. With truncation, the problem's mask and restarts are those inside the window."""

    dy: Array | None  # (N, output_size); masked rows may hold anything
    dstates: list[Array | None]
    dw: Weights | None  # receives `scale` times the gradient, in its own dtype; None skips it
    accumulate: bool = False  # add to `dw`; otherwise it holds garbage, and all of it is to be written
    scale: float = 1.0
    need_x: bool = True
    retain: bool = False  # the tape must serve another backward
    truncate: int | None = None
    dx: Array | None = None  # as `Problem.y`


class Gradients(NamedTuple):
    dx: Array | None  # (N, I); may be None if it was not needed
    dstates: list[Array]
