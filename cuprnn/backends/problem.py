"""What a back end is given and what it returns. Everything here is validated already."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from cuprnn._arrays import Array
from cuprnn.backends.batch import Batch
from cuprnn.weights import Weights

Mode = Literal["infer", "train", "trace"]


@dataclass(slots=True)
class Problem:
    """One pass over a whole stack.

    Arrays are contiguous and on the weights' device, which is current. Sequences are in the batch's
    sorted order, and there is at least one row. A back end never writes to what it is given.

    The caller may reuse `mask` and `restart` before backward, so training puts copies in their place.
    """

    mode: Mode
    w: Weights
    batch: Batch
    x: Array  # (N, I); masked rows may hold anything
    h0: Array | None = None  # (L·D, B, P); None is zeros
    c0: Array | None = None  # (L·D, B, H), float32 for the half types; None is zeros
    mask: Array | None = None  # (N,) bool: a false row leaves the state as it is
    restart: Array | None = None  # (D, N) bool: the state is the learned one, or zero, before this row
    dropout: float = 0.0
    recurrent_dropout: float = 0.0
    zoneout: float = 0.0  # drawn in training, else its expectation
    seed: int = 0
    tf32: bool = False
    learned: tuple[bool, bool] = (False, False)  # h0, c0: `None` stands for the learned state, not zeros


class LayerTrace(NamedTuple):
    """Every step of one layer, zero at masked rows."""

    h: Array  # (N, D, P)
    c: Array | None  # (N, D, H)
    gates: Array  # (N, D, G·H)


class Outputs(NamedTuple):
    y: Array  # (N, output_size)
    h: Array  # (L·D, B, P)
    c: Array | None  # (L·D, B, H)
    saved: Any  # training: nested tuples and lists for `backward`; tracing: a `LayerTrace` per layer


@dataclass(slots=True)
class Request:
    """One backward pass. A missing gradient is zeros."""

    dy: Array | None  # (N, output_size); masked rows may hold anything
    dh: Array | None  # (L·D, B, P)
    dc: Array | None  # (L·D, B, H), float32 for the half types
    dw: Weights | None  # receives `scale` times the gradient, in its own dtype; None skips it
    accumulate: bool = False  # add to `dw`; otherwise it holds garbage, and all of it is to be written
    scale: float = 1.0
    need_x: bool = True
    need_state: bool = True
    retain: bool = False  # `saved` must serve another backward
    window: Array | None = None  # (N,) bool, for truncation: the gradient skips false rows unchanged
    truncate: int | None = None  # the steps in each sequence's window; set whenever `window` is
    learned: tuple[bool, bool] = (False, False)  # add the sum of dh0, dc0 to the learned state's gradient


class Gradients(NamedTuple):
    """What the request did not need may be `None`."""

    dx: Array | None  # (N, I)
    dh0: Array | None  # (L·D, B, P)
    dc0: Array | None  # (L·D, B, H)


class Backend(Protocol):
    """The functions that a back end's package exports."""

    TAKES_LEARNED_STATE: bool
    """Whether it honours `learned`. If not, it is given the learned state as h0 and c0."""

    def refusal(self, problem: Problem) -> str | None:
        """Why this back end cannot run the problem, or `None` if it can."""

    def memory(self, problem: Problem) -> int:
        """About how many bytes the pass allocates, its backward included when training."""

    def forward(self, problem: Problem) -> Outputs: ...

    def backward(self, problem: Problem, saved: Any, request: Request) -> Gradients: ...

    def cache_entries(self) -> int:
        """How many plans, kernels or descriptors are cached."""

    def clear_cache(self) -> None: ...


def backward_rows(problem: Problem, request: Request) -> tuple[Array | None, Array | None]:
    """The mask and restarts that a backward pass follows: the problem's, inside the window."""
    if request.window is None:
        return problem.mask, problem.restart
    mask = request.window if problem.mask is None else problem.mask & request.window
    return mask, None if problem.restart is None else problem.restart & request.window
