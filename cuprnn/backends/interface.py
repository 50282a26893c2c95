"""What a prepared call and a back end give each other. Everything here has been checked.

A call's buffers are the caller's own kind of array, contiguous and on the task's device; `Memory` opens them.
Only their sizes count, not their shapes. Sequences are in the caller's order. In an ensemble every buffer has
a leading axis E, but for the given values and a shared x, mask or reset. A `Signature` names those that a
call has:

    w                 the flat vector; or instead, as "w.NAME", every parameter of `layout_of`
    x                 (T, B, I), or rows (N, I) if packed. Padding and masked steps may hold anything
    given.NAME        (B, ·), or (1, ·) if the sequences share it
    mask, reset       (T, B) bool, also if packed
    initial[i]        (L·D, B, ·). Without it, the state is the learned one, or zeros
    y, final[i]       forward writes all of these. y has x's form, with zeros at padding and masked steps
    output[k]         and one of these, in y's form, for each of `Task.outputs`
    dy, dfinal[i]     backward reads these and doutput[k]; any that is left out is zeros
    dw                flat: it receives `scale` times the weights' gradient
    dx, dinitial[i]   backward writes these. It takes all the states' or none
    dgiven.NAME       (L·D, B or 1, ·) in `Task.wide_dtype`: each layer and direction writes its own share
    seal              on a GPU, room for the checksums of `seal.py`. Only `fused` looks at it

Backward takes forward's w, x, given values, mask, reset and initial states again, unchanged. In a half type a
state's "[exact]" is the first of them in float32. One that is read stands in wherever it rounds to that
state, and may be the one that is written. After a single step, dinitial[exact] counts only where it rounds to
dinitial[0].
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn._cache import cached
from cuprnn._compiler.appending import with_given_appended
from cuprnn._compiler.graph import Shape, Size
from cuprnn._compiler.loop import Loop, loop_of
from cuprnn._compiler.options import Switches
from cuprnn._compiler.scan import Scan, scan_of
from cuprnn._steps import carries_h, state_shapes, state_sizes, step_of
from cuprnn.backends.batch import Batch, Bucket
from cuprnn.spec import Spec, steps_of

Storage: TypeAlias = Any
"""A buffer as the caller holds it: an array, a tensor, or XLA's memory."""

Mode = Literal["infer", "train", "trace"]

INPUTS = ("w", "x", "given", "mask", "reset", "initial")
"""How the names of the buffers start that forward reads, and backward takes again."""


class Memory(Protocol):
    """A caller's buffers, allocator and stream. The task's device is current."""

    def address(self, buffer: Storage) -> int: ...

    def allocate(self, nbytes: int) -> Storage:
        """Bytes that are safe to use on `stream`, aligned to 256 on a GPU."""

    def stream(self) -> int: ...

    def call(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Run array code, with CuPy on the caller's stream and allocator."""

    def array(self, buffer: Storage) -> Array:
        """A NumPy or CuPy array over the same memory. Only within `call`."""

    def adopt(self, array: Array) -> Storage:
        """The inverse of `array`, also for one that `call` has allocated."""


class Given(NamedTuple):
    """A given value as a call has it: one sequence's shape, and whether all sequences have the same."""

    name: str
    shape: tuple[int, ...]
    shared: bool = False

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def buffer(self) -> str:
        """Its name in a `Signature`."""
        return given_buffer(self.name)


class Shapes(NamedTuple):
    """Of the buffers that a call writes, and of their gradients. Outputs and given values are flat."""

    y: tuple[Size, ...]
    states: list[tuple[Size, ...]]
    outputs: list[tuple[Size, ...]]
    dgiven: list[tuple[Size, ...]]


class Task(NamedTuple):
    """What is computed, whatever T, B, the lengths, the seed and the rates are.

    Attributes:
        learned: For each state, whether it starts from the learned one.
        narrow_states: Every state and its gradient is in `dtype`, not only the first.
        rounds_steps: cuDNN may compute in a half type, although it then rounds the states at every step.
        outputs: The states and taps that the last layer shows beside y, which is the first state.
        given: In the cell's order. Compiled code takes their named sizes at run time.
        shares_gpu: A forward runs beside a backward, so each plans its time loops for half the GPU.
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
    outputs: tuple[str, ...] = ()
    given: tuple[Given, ...] = ()
    shares_gpu: bool = False

    @property
    def members(self) -> int:
        return self.spec.ensemble or 1

    @property
    def levels(self) -> int:
        """L·D, the length of a state's axis for layers and directions."""
        return self.spec.num_layers * self.spec.directions

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return state_sizes(self.spec)

    @property
    def sizes(self) -> dict[str, int]:
        """The value of each size that the graph names. It is shared, and not to be changed."""
        return _sizes(self.spec, self.given) if self.given else {}

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        """Of one direction's value in one row."""
        shapes = self.shown_shapes(self.spec.num_layers - 1) if self.outputs else {}
        return [shapes[name] for name in self.outputs]

    @property
    def needs_scan(self) -> bool:
        """Whether its steps are more than matrices, or lack an x."""
        return _needs_scan(self.spec)

    @property
    def fits_time_loop(self) -> bool:
        """Even one that `needs_scan` may, with its given values appended to x."""
        return not self.needs_scan or all(map(with_given_appended, steps_of(self.spec)))

    @property
    def states(self) -> list[tuple[int, DType]]:
        """The width and type of each, and of its gradient."""
        later = self.dtype if self.narrow_states else self.wide_dtype
        return [(width, later if index else self.dtype) for index, width in enumerate(self.state_sizes)]

    @property
    def wide_dtype(self) -> DType:
        return _arrays.accumulator(self.dtype)

    @property
    def needs_exact_h(self) -> bool:
        """Whether small updates of h would be lost between calls without "initial[exact]"."""
        return self.dtype.itemsize == 2 and (self.zoneout or carries_h(self.spec))

    def drops_after(self, layer: int) -> bool:
        return self.dropout and layer < self.spec.num_layers - 1

    def switches_of(self, layer: int, mask: bool = False) -> Switches:
        """With `mask`, the step takes one whether or not the call has."""
        return Switches(
            self.mask or mask,
            self.reset,
            self.recurrent_dropout,
            self.zoneout,
            training=self.mode == "train",
            learned_state=self.spec.learned_state,
            taps=self.mode == "trace",
            outputs=self.outputs if layer == self.spec.num_layers - 1 else (),
            shared=tuple(each.name for each in self.given if each.shared) if self.given else (),
        )

    def loop(self, layer: int, mask: bool = False) -> Loop:
        step = step_of(self.spec, layer)
        step = (self.needs_scan and with_given_appended(step)) or step
        return loop_of(step, self.switches_of(layer, mask))

    def scan(self, layer: int, mask: bool = False) -> Scan:
        return scan_of(step_of(self.spec, layer), self.switches_of(layer, mask))

    def settled(self, shape: Shape) -> tuple[int, ...]:
        """With the value of each named size."""
        sizes = self.sizes
        return tuple(sizes[size] if isinstance(size, str) else size for size in shape)

    def shown_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        """Of a layer's states and then its taps, in one row."""
        step = step_of(self.spec, layer)
        taps = {name: self.settled(node.shape[1:]) for name, node in step.taps}
        return dict(zip(step.states, state_shapes(self.spec), strict=True)) | taps

    def merged_width(self, shape: tuple[int, ...]) -> int:
        """Of an output, after the last layer has joined its directions."""
        return math.prod(shape) * self.spec.output_size // self.spec.state_size

    def shapes(self, steps: Size, size: Size, packed_rows: Size = None) -> Shapes:
        """For x of (steps, size), or packed in so many rows. These sizes may be symbolic."""
        members = (self.spec.ensemble,) * (self.spec.ensemble > 0)
        rows = *members, *((steps, size) if packed_rows is None else (packed_rows,))
        levels = *members, self.levels
        return Shapes(
            (*rows, self.spec.output_size),
            [(*levels, size, *shape) for shape in state_shapes(self.spec)],
            [(*rows, self.merged_width(shape)) for shape in self.output_shapes],
            [(*levels, 1 if each.shared else size, each.width) for each in self.given],
        )


@cached()
def _sizes(spec: Spec, given: tuple[Given, ...]) -> dict[str, int]:
    declared = dict(step_of(spec, 0).given)
    pairs = (pair for each in given for pair in zip(declared[each.name], each.shape, strict=True))
    return {name: size for name, size in pairs if isinstance(name, str)}


@cached()
def _needs_scan(spec: Spec) -> bool:
    return not spec.input_size or any(step.has_tensors for step in steps_of(spec))


class Rates(NamedTuple):
    dropout: float = 0.0
    recurrent_dropout: float = 0.0
    zoneout: float = 0.0


class Scalars(NamedTuple):
    """The numbers of a call that nothing is prepared for.

    Attributes:
        seed: An int, or a buffer of one int64 that is read when the work runs.
        first_step: The time of step 0, for the random numbers.
        truncate: How many of each sequence's last steps the gradient passes through, if the signature
            `truncates`.
        first_member: Which of a larger ensemble's is member 0, for the CPU's random numbers.
    """

    seed: int | Storage = 0
    first_step: int = 0
    rates: Rates = Rates()
    scale: float = 1.0
    truncate: int = 0
    first_member: int = 0


class Signature(NamedTuple):
    """What a call is prepared for, beside its task.

    Attributes:
        buffers: Their names, in the order in which a call passes them.
        own: Those of x, mask and reset that have an axis E.
        wide_w, wide_dw: That buffer is float32, although the task is in a half type.
        accumulate: Add to dw. Otherwise all of it is written.
        retain: Leave the tape as it is.
        truncates: Some sequence is longer than `Scalars.truncate`.
        checkpoint: The steps between checkpoints, if there are any. Forward may then leave out y. No back end
            meets it: `_core/checkpoint/` calls them on pieces.
    """

    buffers: tuple[str, ...]
    packed: bool = False
    own: tuple[str, ...] = ()
    wide_w: bool = False
    backward: bool = False
    wide_dw: bool = False
    accumulate: bool = False
    retain: bool = False
    truncates: bool = False
    checkpoint: int = 0


def state_buffer(end: str, index: int | str) -> str:
    """Its name, as in "final[0]" or "initial[exact]"."""
    return f"{end}[{index}]"


def state_buffers(end: str, parts: Sequence[object], exact: object = None) -> list[str]:
    """The names of those that are not `None`."""
    named: list[tuple[int | str, object]] = [*enumerate(parts), ("exact", exact)]
    return [state_buffer(end, index) for index, part in named if part is not None]


def given_buffer(name: str) -> str:
    """That of its gradient has a "d" in front."""
    return f"given.{name}"


def output_buffers(task: Task) -> list[str]:
    """The names of those beside y."""
    return [f"output[{index}]" for index in range(len(task.outputs))]


class Saved(NamedTuple):
    """What forward keeps for backward.

    Attributes:
        backend: Or "", where the caller could keep only the tape.
        buffers: The tape's bytes; then, on cuDNN, its own buffers.
        note: How cuDNN's fit together. Without it, cuDNN runs forward again. When tracing, for each
            member, layer and direction, the flat rows of every state and tap.
    """

    backend: str
    buffers: Sequence[Storage]
    note: Any = None


class Executable(Protocol):
    """A pass that is ready for the batches of one bucket. It compiles when it first runs."""

    backend: str

    def run(
        self, memory: Memory, batch: Batch, buffers: Sequence[Storage], scalars: Scalars, saved: Saved | None
    ) -> Saved:
        """In training, forward allocates the tape unless `saved` has one.

        If backward raises `Unavailable`, it has added nothing to dw.
        """

    def describe(self) -> str:
        """How it runs, in a line."""

    def listing(self) -> str:
        """Its operations."""

    def tape_bytes(self, batch: Batch) -> int: ...

    def workspace_bytes(self, batch: Batch) -> int:
        """What a run takes from `Memory.allocate` beside the tape."""

    def other_bytes(self, batch: Batch) -> int:
        """About what array code or a library allocates beside that."""


class Stepper(Protocol):
    def __call__(self, x: int, y: int, time: int, stream: int) -> None:
        """One step from x (B, I) to y (B, ·), given by address. It moves its states on in place."""


class Backend(Protocol):
    """What a back end's package exports as `BACKEND`."""

    def refusal(self, task: Task, size: int, steps: int) -> str | None:
        """Why it cannot run a batch of `size` sequences, or `None` if it can."""

    def prepare(self, task: Task, signature: Signature, bucket: Bucket) -> Executable:
        """For batches that have at least one row."""

    def tape_bytes(self, task: Task, size: int, steps: int, rows: int) -> int:
        """The most for any signature. A sum of multiples of the three sizes, so that they may be symbolic."""

    def stepper(
        self, task: Task, scalars: Scalars, w: Array, states: Sequence[Array], exact_h: Array | None
    ) -> Stepper | str:
        """A short way for one step of inference on these arrays, or why there is none.

        It is not asked for a task with given values or outputs.
        """
