"""The interface that the back ends and front ends are leaving. It goes with its last user."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cuprnn.backends.batch import Batch, Bucket, full_batch
from cuprnn.backends.interface import Memory, Scalars, Signature, Task, state_name

Buffer = Any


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


class Adapted:
    def __init__(self, backend: Any, task: Task, signature: Signature, bucket: Bucket) -> None:
        self._backend, self._task, self._signature, self._bucket = backend, task, signature, bucket
        self.backend = getattr(backend, "name", "fused")

    def run(self, memory: Memory, batch: Batch, buffers: Any, scalars: Scalars, saved: Any) -> Any:
        signature, task = self._signature, self._task
        named = dict(zip(signature.buffers, buffers, strict=True))
        get = named.get
        if (
            self.backend != "fused"
            and not signature.packed
            and named["x"].__class__.__name__ == "ndarray"
            and named["x"].ndim == 2 + ("x" in signature.own)
        ):  # a step's have no axis T
            named |= {name: named[name][..., None, :, :] for name in ("x", "y")}
            named |= {name: named[name][..., None, :] for name in ("mask", "reset") if name in named}

        def states(end: str) -> list[Any]:
            return [get(state_name(end, index)) for index in range(len(task.state_sizes))]

        shared: Any = tuple(name not in signature.own for name in ("x", "mask", "reset"))
        inputs = Inputs(
            get("w"), get("x"), states("initial"), batch, signature.packed, get("mask"), get("reset"),
            scalars.seed, scalars.first_step, shared, get("initial[exact]"),
        )  # fmt: skip
        if not signature.backward:
            outputs = Outputs(get("y"), states("final"), get("final[exact]"))
            return self._backend.forward(
                task, scalars.rates, memory, inputs, outputs, saved and saved.buffers[0]
            )
        request = Request(
            get("dy"), states("dfinal"), get("dw"), get("dx"),
            None if get("dinitial[0]") is None else states("dinitial"),
            signature.wide_dw, signature.accumulate, scalars.scale, signature.retain,
            scalars.truncate if signature.truncates else None, get("dfinal[exact]"), get("dinitial[exact]"),
        )  # fmt: skip
        self._backend.backward(task, scalars.rates, memory, inputs, saved, request)
        return saved

    def describe(self) -> str:
        return self._backend.describe(self._task, full_batch(self._bucket.steps, self._bucket.size))

    def listing(self) -> str:
        return ""

    def tape_bytes(self, batch: Batch) -> int:
        return self._backend.tape_bytes(self._task, batch.size, batch.steps, batch.rows)

    def workspace_bytes(self, batch: Batch) -> int:
        return self._backend.workspace_bytes(self._task, batch.size, batch.steps, self._signature.backward)

    def other_bytes(self, batch: Batch) -> int:
        return max(0, self._backend.working_bytes(self._task, batch) - self.workspace_bytes(batch))


class Legacy:
    def prepare(self, task: Task, signature: Signature, bucket: Bucket) -> Adapted:
        return Adapted(self, task, signature, bucket)

    def stepper(self, task: Task, scalars: Scalars, w: Any, states: Any, exact_h: Any) -> Any:
        inputs = Inputs(
            w, None, states, full_batch(1, states[0].shape[-2]), seed=scalars.seed, exact_h=exact_h
        )
        return self.old_stepper(task, scalars.rates, inputs)  # type: ignore[attr-defined]
