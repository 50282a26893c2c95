"""What the operator hands to a back end. Everything here has been checked.

A buffer is the caller's own kind of array, contiguous and on the task's device; `Memory` opens it. Sequences
are in the caller's order. In an ensemble every buffer but a shared one has a leading axis E.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn._compiler.loop import Loop, loop_of
from cuprnn._compiler.options import Switches
from cuprnn._steps import state_sizes, step_of
from cuprnn.backends.batch import Batch
from cuprnn.spec import Spec

Buffer: TypeAlias = Any
Mode = Literal["infer", "train", "trace"]


class Memory(Protocol):
    """A caller's buffers, allocator and stream. The task's device is current."""

    def address(self, buffer: Buffer) -> int: ...

    def allocate(self, nbytes: int) -> Buffer:
        """Bytes that are safe to use on `stream`, aligned to 256 on a GPU."""

    def stream(self) -> int: ...

    def call(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Run array code, with CuPy on the caller's stream and allocator."""

    def array(self, buffer: Buffer) -> Array:
        """A NumPy or CuPy array over the same memory. Only within `call`."""

    def adopt(self, array: Array) -> Buffer:
        """The inverse of `array`, also for one that `call` has allocated."""


@dataclass(frozen=True, eq=False)
class Task:
    """What is computed, whatever T, B, the lengths, the seed and the rates are. `task_of` makes each once.

    Attributes:
        learned: For each state, whether it starts from the learned one.
        narrow_states: Every state and its gradient is in `dtype`, not only the first.
        rounds_steps: cuDNN may compute in a half type, although it then rounds the states at every step.
    """

    spec: Spec
    dtype: DType
    device: str
    mode: Mode
    tf32: bool = False
    dropout: bool = False
    recurrent_dropout: bool = False
    zoneout: bool = False
    narrow_states: bool = False
    rounds_steps: bool = False
    mask: bool = False
    reset: bool = False
    learned: tuple[bool, ...] = ()

    @property
    def members(self) -> int:
        return self.spec.ensemble or 1

    @functools.cached_property
    def state_sizes(self) -> tuple[int, ...]:
        return state_sizes(self.spec)

    @functools.cached_property
    def switches(self) -> Switches:
        options = self.mask, self.reset, self.recurrent_dropout, self.zoneout
        return Switches(*options, self.mode == "train", self.spec.learned_state, self.mode == "trace")

    @property
    def wide_dtype(self) -> DType:
        return _arrays.accumulator(self.dtype)

    def loop(self, layer: int, mask: bool = False) -> Loop:
        """With `mask`, it takes one whether or not the call has."""
        return loop_of(step_of(self.spec, layer), self.switches._replace(mask=self.mask or mask))


task_of = functools.lru_cache(maxsize=1024)(Task)


class Rates(NamedTuple):
    dropout: float = 0.0
    recurrent_dropout: float = 0.0
    zoneout: float = 0.0


class Inputs(NamedTuple):
    """A back end never writes to these. Backward gets the same again, but takes the flags from the tape.

    Attributes:
        weights: The flat vector.
        x: (T, B, I), or rows (N, I) if `packed`. Padding and masked steps may hold anything.
        states: Each (L·D, B, ·), or `None` for the learned one or zeros.
        mask, reset: (T, B) bool, also if `packed`.
        seed: An int, or a buffer of one int64 that is read when the work runs.
        first_step: The time of step 0, for the random numbers.
        shared: Of an ensemble's x, mask and reset: whether it has no axis E.
        exact_h: In a half type, the first state in float32. It stands in wherever it rounds to that state.
    """

    weights: Buffer
    x: Buffer
    states: Sequence[Buffer | None]
    batch: Batch
    packed: bool = False
    mask: Buffer | None = None
    reset: Buffer | None = None
    seed: Any = 0
    first_step: int = 0
    shared: tuple[bool, bool, bool] = (True, True, True)
    exact_h: Buffer | None = None


def shared_by_members(x: Buffer, packed: bool, mask: Any, reset: Any) -> tuple[bool, bool, bool]:
    """`Inputs.shared`, for buffers that have an `ndim`."""
    return x.ndim == 3 - packed, mask is None or mask.ndim == 2, reset is None or reset.ndim == 2


class Outputs(NamedTuple):
    """Written whole.

    Attributes:
        y: In x's form, with zeros at padding and masked steps.
        states: Each (L·D, B, ·).
        exact_h: Room for the first of them in float32, before it is rounded. It may be that of `Inputs`.
    """

    y: Buffer
    states: Sequence[Buffer]
    exact_h: Buffer | None = None


class Saved(NamedTuple):
    """What forward keeps for backward.

    Attributes:
        buffers: The tape's bytes; then, on cuDNN, its own buffers.
        note: How cuDNN's fit together. Without it, cuDNN runs forward again. When tracing, for each
            member, layer and direction, the rows of every state and tap.
    """

    backend: str
    buffers: Sequence[Buffer]
    note: Any = None


class Request(NamedTuple):
    """One backward pass. A gradient that is `None` is zeros if it is given, and skipped if it is a result.

    Attributes:
        dy, dfinal: Given, in the form of `Outputs`.
        dw: Receives `scale` times the weights' gradient.
        dx, dstates: In the form of x and the final states. `dstates` is all or nothing.
        wide_dw: dw is float32 although the weights are a half type.
        accumulate: Add to dw. Otherwise all of it is written.
        retain: Leave the tape as it is.
        truncate: How many of each sequence's last steps the gradient passes through.
        exact_dfinal, exact_dh: The `exact_h` of `dfinal` and of `dstates`. After a single step, the second
            counts only where it rounds to the first of `dstates`.
    """

    dy: Buffer | None
    dfinal: Sequence[Buffer | None]
    dw: Buffer | None
    dx: Buffer | None
    dstates: Sequence[Buffer] | None
    wide_dw: bool = False
    accumulate: bool = False
    scale: float = 1.0
    retain: bool = False
    truncate: int | None = None
    exact_dfinal: Buffer | None = None
    exact_dh: Buffer | None = None


class Stepper(Protocol):
    def __call__(self, x: int, y: int, time: int, stream: int) -> None:
        """One step from x (B, I) to y (B, ·), given by address. It moves its states on in place."""


class Backend(Protocol):
    """What a back end's package exports as `BACKEND`. A pass has at least one row."""

    def refusal(self, task: Task, size: int, steps: int) -> str | None:
        """Why it cannot run a batch of `size` sequences, or `None` if it can."""

    def describe(self, task: Task, batch: Batch) -> str:
        """How it would run, for `explain`."""

    def tape_bytes(self, task: Task, size: int, steps: int, rows: int) -> int:
        """A sum of multiples of the three sizes, so that they may be symbolic. It is 0 in inference."""

    def working_bytes(self, task: Task, batch: Batch) -> int:
        """About what else a pass allocates, backward included."""

    def workspace_bytes(self, task: Task, size: int, steps: int, backward: bool) -> int:
        """The most that a pass takes from `Memory.allocate` beside the tape, whatever the lengths."""

    def forward(
        self, task: Task, rates: Rates, memory: Memory, inputs: Inputs, outputs: Outputs, tape: Buffer | None
    ) -> Saved:
        """In training it allocates the tape, unless it is given one."""

    def backward(
        self, task: Task, rates: Rates, memory: Memory, inputs: Inputs, saved: Saved, request: Request
    ) -> None:
        """If it raises `Unavailable`, it has added nothing to dw."""

    def stepper(self, task: Task, rates: Rates, inputs: Inputs) -> Stepper | str:
        """A short way for one step of inference on these arrays, or why there is none."""

    def cache_entries(self) -> int:
        """How many plans, kernels or descriptors are cached."""

    def clear_cache(self) -> None: ...
