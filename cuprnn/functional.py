"""The functional API: check the arguments once, pick a back end, run."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from cuprnn import _arrays, backends
from cuprnn._arguments import check_choice, check_flag, check_integer, check_number
from cuprnn._arrays import Array
from cuprnn._core import choice, in_turn
from cuprnn._core.caches import run_on
from cuprnn._core.call import Call, Options, check_weights
from cuprnn._core.in_turn import StackTape
from cuprnn._core.operator import Request
from cuprnn._core.state import State, named_tuple
from cuprnn._core.tape import Record, Tape
from cuprnn._errors import Unsupported, format_bytes
from cuprnn._steps import step_of
from cuprnn.backends.memory import memory_on
from cuprnn.spec import is_built_in
from cuprnn.stack import Stack, parts_in
from cuprnn.weights import Weights

__all__ = [
    "Explanation",
    "State",
    "Tape",
    "Trace",
    "backward",
    "explain",
    "forward",
    "infer",
    "step",
    "trace",
]

_EVERYTHING = ("w", "x", "state")


class Trace(NamedTuple):
    """Every step of every layer, each (L·D, T, B, ·), zero at padding and masked steps.

    An own cell's is a named tuple of its states, and then its tapped values.

    Attributes:
        h: The state h after each step.
        c: An LSTM's c after each step, else `None`.
        gates: The G·H gates after their activation, in PyTorch's order.
    """

    h: Array
    c: Array | None
    gates: Array


class Explanation(NamedTuple):
    """What a call would do. Print it to read it.

    Attributes:
        backend: The back end that would run.
        rejected: Why each of the others would not.
        memory: About how many bytes `forward` and `backward` would allocate together.
        inference_memory: The same for `infer`.
        how: How that back end would run, and what kept it from a faster way.
    """

    backend: str
    rejected: dict[str, str]
    memory: int
    inference_memory: int
    how: str = ""

    def __str__(self) -> str:
        return "\n".join([
            f"backend: {self.backend}",
            *[f"how: {self.how}"] * bool(self.how),
            *(f"not {name}: {reason}" for name, reason in self.rejected.items()),
            f"memory: {format_bytes(self.memory)} to train, {format_bytes(self.inference_memory)} to infer",
        ])  # fmt: skip


def forward(
    w: Weights | Stack,
    x: Any,
    state: Any = None,
    *,
    lengths: Any = None,
    mask: Array | None = None,
    reset: Array | None = None,
    batch_first: bool = False,
    output: str = "all",
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    zoneout: float = 0.0,
    seed: int | None = None,
    first_step: int = 0,
    tf32: bool = False,
    backend: str = "auto",
) -> tuple[Any, Any, Tape]:
    """Run the layers and keep what `backward` needs. Returns y, the final state and a tape.

    Args:
        w: The weights, or a `Stack`. Every array must be on their device and in their dtype.
        x: (T, B, I) with any strides, or a `PackedSequence`; y is then packed too. An ensemble's members
            share it, or it has a leading axis E. So may `mask` and `reset`, and all results do.
        state: `State`, `(h, c)` or a bare h, each (L·D, B, ·) or one for the whole batch. `None`,
            for it or a part of it, is the learned state if there is one, else zeros. A `Stack` takes and
            gives a tuple of its parts' states.
        lengths: B integers in 0..T, in any order. Best on the host: a GPU array costs a wait.
        mask: (T, B) bool. A false step leaves the state as it is, and its y is zero.
        reset: (T, B) bool. True cuts between t − 1 and t, as if the pieces were run apart.
        batch_first: Swaps the first two axes of x, y, their gradients, mask and reset.
        output: `"all"`, or `"last"` for the top layer's final h, (B, ·), with directions merged.
        dropout: Between layers, scaled by 1/(1 − p).
        recurrent_dropout: One mask per sequence on the h that enters the recurrent product.
        zoneout: Each unit of h and c keeps its old value with this probability.
        seed: Fixes the random masks and a cell's noise, alike on every back end. `None` draws one: see
            `tape.seed`.
        first_step: Which step of a longer run x starts at. With one `seed`, the pieces of a run then
            draw what the whole would: new masks at each step, but for `recurrent_dropout`'s.
        tf32: Lets float32 products on a GPU round their factors to 10 bits of mantissa.
        backend: `"auto"`, `"fused"`, `"cudnn"`, `"cpu"` or `"reference"`.

    Raises:
        Unsupported: The named back end cannot run this.
        OutOfMemory: The device's memory ran out.
    """
    options = Options(
        lengths, mask, reset, batch_first, output, zoneout, seed, tf32, backend,
        dropout, recurrent_dropout, first_step,
    )  # fmt: skip
    if type(w) is Stack:
        y, final, records = in_turn.run("train", w, x, state, options, _run)
        return y, final, StackTape(w, records, dropout)
    call = Call("train", w, x, state, options)
    y, final, record = run_on(w.device, call.batch, _run, call)
    return y, final, Tape(record)


def infer(
    w: Weights | Stack,
    x: Any,
    state: Any = None,
    *,
    lengths: Any = None,
    mask: Array | None = None,
    reset: Array | None = None,
    batch_first: bool = False,
    output: str = "all",
    zoneout: float = 0.0,
    seed: int | None = None,
    first_step: int = 0,
    tf32: bool = False,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """Run the layers without a tape. Returns y and the final state.

    The arguments are those of `forward`. There is no dropout and `zoneout` acts by its expectation,
    so `seed` matters only to a cell with noise.
    """
    options = Options(
        lengths, mask, reset, batch_first, output, zoneout, seed, tf32, backend, 0.0, 0.0, first_step
    )
    if type(w) is Stack:
        return in_turn.run("infer", w, x, state, options, lambda call: (*_run(call)[:2], None))[:2]
    call = Call("infer", w, x, state, options)
    y, final, _ = run_on(w.device, call.batch, _run, call)
    return y, final


def step(
    w: Weights | Stack,
    x_t: Array,
    state: Any = None,
    *,
    mask: Array | None = None,
    reset: Array | None = None,
    zoneout: float = 0.0,
    seed: int | None = None,
    first_step: int = 0,
    tf32: bool = False,
    backend: str = "auto",
) -> tuple[Array, Any]:
    """`infer` for one step. x_t is (B, I), and `mask` and `reset` are (B,). Returns y_t and the state.

    For many steps in a row, `cuprnn.layers.Stream` is faster.
    """
    if type(w) is not Stack:
        check_weights(w)
    if w.spec.bidirectional or w.spec.reverse:
        raise ValueError("step runs forward in time only, but w is bidirectional or reversed; use infer")
    if type(x_t) is not np.ndarray:
        x_t, mask = _arrays.without_masked_steps(x_t, mask)
        x_t = _arrays.as_array(x_t, "x_t")
    members = x_t.shape[:1] if w.spec.ensemble and x_t.ndim == 3 else ()
    if x_t.shape[len(members) + 1 :] != (w.spec.input_size,):
        hint = ". For whole sequences use infer" if x_t.ndim == 3 else ""
        raise ValueError(f"x_t must be (B, input_size = {w.spec.input_size}); got {x_t.shape}{hint}")
    mask, reset = (_one_step(*flags, w, x_t.shape[-2]) for flags in ((mask, "mask"), (reset, "reset")))
    y, final = infer(
        w, x_t[..., None, :, :], state, mask=mask, reset=reset,
        zoneout=zoneout, seed=seed, first_step=first_step, tf32=tf32, backend=backend,
    )  # fmt: skip
    return y[..., 0, :, :], final


def trace(
    w: Weights | Stack,
    x: Any,
    state: Any = None,
    *,
    lengths: Any = None,
    mask: Array | None = None,
    reset: Array | None = None,
    batch_first: bool = False,
    zoneout: float = 0.0,
    seed: int | None = None,
    first_step: int = 0,
    tf32: bool = False,
    backend: str = "auto",
) -> Any:
    """Run as `infer` does, and return a `Trace`: the states and gates, or taps, of every layer at every step.

    For a `Stack` it is a tuple of its parts' traces.
    """
    options = Options(
        lengths, mask, reset, batch_first, "all", zoneout, seed, tf32, backend, 0.0, 0.0, first_step
    )
    if type(w) is Stack:
        return in_turn.run("trace", w, x, state, options, _trace)[2]
    call = Call("trace", w, x, state, options)
    return run_on(w.device, call.batch, _trace, call)[2]


def backward(
    tape: Tape,
    dy: Any,
    dstate: Any = None,
    *,
    into: Weights | Stack | None = None,
    scale: float = 1.0,
    truncate: int | None = None,
    retain: bool = False,
    need: Collection[str] = _EVERYTHING,
) -> tuple[Any, Any, Any]:
    """The gradients of a `forward`. Returns dw, dx and dstate, each in the form of what it belongs to.

    Args:
        tape: From `forward`. It serves one backward unless that passes `retain=True`.
        dy: The gradient of y, in y's form. `None` is zeros.
        dstate: The gradient of the final state. `None`, for it or a part of it, is zeros.
        into: Add the weights' gradient to this, and return it as dw. It may be float32 when the
            weights are a half type.
        scale: Multiplies the weights' gradient, and no other.
        truncate: Take the gradient through only the last this many steps that each sequence ran.
        retain: Keep the tape usable.
        need: Which of `"w"`, `"x"` and `"state"` to compute. The others come back `None`.

    Raises:
        Error: The tape is spent.
    """
    if not isinstance(tape, Tape):
        raise TypeError(f"tape must be the third result of cuprnn.forward; got {type(tape).__name__}")
    w = tape.w if type(tape) is StackTape else (record := tape._open()).call.w
    if need is not _EVERYTHING:
        if not isinstance(need, Iterable):
            raise TypeError(f"need must be a collection of {', '.join(map(repr, _EVERYTHING))}; got {need!r}")
        need = (need,) if isinstance(need, str) else tuple(need)
        for part in need:
            check_choice("need", part, _EVERYTHING)
    if into is not None:
        _check_into(into, w, need)
    if truncate is not None:
        truncate = check_integer("truncate", truncate, 1)
        if w.spec.bidirectional:
            raise ValueError("truncate needs one direction: bidirectional weights have no last steps")
        if len({part.spec.reverse for part in parts_in(w)}) > 1:
            raise ValueError("truncate needs one direction, but only some parts of the Stack are reversed")
    if type(tape) is StackTape:
        of_part = functools.partial(backward, scale=scale, truncate=truncate, retain=retain)
        return in_turn.backward(tape, dy, dstate, cast(Stack | None, into), need, of_part)
    call = record.call
    request = Request(
        dy=None if dy is None else call.checked_dy(dy),
        dfinal=call.checked_dstate(dstate),
        dw=None,
        dx=None,
        dstates=None,
        wide_dw=into is not None and into.dtype != w.dtype,
        accumulate=into is not None,
        scale=check_number("scale", scale),
        retain=check_flag("retain", retain),
        truncate=truncate,
        exact_dfinal=None if dstate is None else call.exact_part(dstate),
    )
    if not retain:
        tape._record = None
    return run_on(w.device, call.batch, _backward, record, request, into, need)


def explain(w: Weights | Stack, x: Any, state: Any = None, **options: Any) -> Explanation:
    """Which back end `forward` would run with these arguments, why not the others, and the memory."""
    if unknown := set(options) - set(Options._fields):
        raise TypeError(f"explain takes the options of forward; got {', '.join(sorted(unknown))}")
    if type(w) is Stack:
        return _together(in_turn.run("train", w, x, state, Options(**options), _explain_part)[2])
    call = Call("train", w, x, state, Options(**options))
    return run_on(w.device, call.batch, _explain, call)


def _one_step(flags: Array | None, name: str, w: Weights | Stack, size: int) -> Array | None:
    if flags is None:
        return None
    flags = _arrays.as_array(flags, name)
    if flags.shape not in ((size,), (w.spec.ensemble or None, size)):
        raise ValueError(f"{name} must be (B,) = ({size},) for one step; got {flags.shape}")
    return flags[..., None, :]


def _run(call: Call) -> tuple[Any, State, Record]:
    record = Record(call)
    return *record.forward(), record


def _trace(call: Call) -> tuple[Any, State, Trace]:
    spec, batch, xp = call.w.spec, call.batch, _arrays.namespace(call.w.flat)
    steps = [step_of(spec, layer) for layer in range(spec.num_layers)]
    taps = [(name, node.width) for name, node in steps[0].taps]
    if any([(name, node.width) for name, node in each.taps] != taps for each in steps):
        raise Unsupported("trace stacks the layers, but this cell's taps differ from layer to layer")
    y, final, record = _run(call)
    traced = record.saved.note
    shapes = [*call.shapes.states, *((*call.shapes.states[0][:-1], width) for _, width in taps)]
    dtypes = [*call.operator.state_dtypes, *[call.w.dtype] * len(taps)]
    found = []
    for index, ((*leading, size, width), dtype) in enumerate(zip(shapes, dtypes, strict=True)):
        shape = *leading, batch.padded_steps, size, width
        rows = [values[index].astype(dtype, copy=False) for member in traced or () for values in member]
        found.append(xp.stack(list(map(batch.pad, rows))).reshape(shape) if rows else xp.zeros(shape, dtype))
    if is_built_in(spec):
        return y, final, Trace(found[0], found[1] if len(found) == 3 else None, found[-1])
    return y, final, named_tuple("Trace", [*steps[0].states, *dict(taps)], found)


def _backward(record: Record, request: Request, dw: Weights | None, need: Collection[str]) -> Any:
    if dw is None and "w" in need:
        w = record.call.w
        dw = w._like(record.memory.empty(w.flat.shape, w.dtype))
    return dw, *record.backward(request, None if dw is None else dw.flat, "x" in need, "state" in need)


def _explain(call: Call) -> Explanation:
    w, batch, wanted, (mask, reset) = call.w, call.batch, call.options.backend, call.flags
    task = call.operator.task(mask is not None, reset is not None, call.state)
    chosen = choice.choose(task, batch, wanted, False, memory_on(w.device), quietly=True)
    otherwise = f"{chosen} is faster" if wanted == "auto" else f"backend={wanted!r} was asked for"
    sizes = batch.size, choice.most_steps(batch.steps.bit_length())
    rejected = {
        name: choice.refusal(name, task, *sizes) or otherwise for name in backends.NAMES if name != chosen
    }
    if not batch.rows:
        return Explanation(chosen, rejected, 0, 0)
    backend, y_bytes = backends.get(chosen), math.prod(call.shapes.y) * w.dtype.itemsize
    training = backend.tape_bytes(task, batch.size, batch.steps, batch.rows) + backend.working_bytes(
        task, batch
    )
    inference = backend.working_bytes(
        dataclasses.replace(task, mode="infer", dropout=False, recurrent_dropout=False), batch
    )
    training += y_bytes + call.x.nbytes + w.flat.nbytes
    return Explanation(chosen, rejected, training, inference + y_bytes, backend.describe(task, batch))


def _explain_part(call: Call) -> tuple[Any, None, Explanation]:
    """With a stand-in for y that takes no memory."""
    xp = _arrays.namespace(call.w.flat)
    return call.to_caller(xp.broadcast_to(xp.zeros((), call.w.dtype), call.shapes.y)), None, _explain(call)


def _together(parts: Sequence[Explanation]) -> Explanation:
    def by_part(texts: Sequence[str]) -> str:
        if len(set(texts)) == 1:
            return texts[0]
        return "; ".join(f"part {index}: {text}" for index, text in enumerate(texts) if text)

    reasons = {name: by_part([part.rejected.get(name, "") for part in parts]) for name in backends.NAMES}
    return Explanation(
        in_turn.joined_names([part.backend for part in parts]),
        {name: reason for name, reason in reasons.items() if reason},
        sum(part.memory for part in parts),
        max(part.inference_memory for part in parts),
        by_part([part.how for part in parts]),
    )


def _check_into(into: Any, w: Weights | Stack, need: Collection[str]) -> None:
    kind = Stack if type(w) is Stack else Weights
    if not isinstance(into, kind):
        name = kind.__name__
        raise TypeError(
            f"into must be cuprnn.{name}, such as {name}.zeros(w.spec); got {type(into).__name__}"
        )
    if "w" not in need:
        raise ValueError("into was given, but need leaves out 'w'")
    if into.spec != w.spec:
        raise ValueError(f"into must have the weights' spec, {w.spec}; got {into.spec}")
    if into.device != w.device or into.dtype not in (w.dtype, _arrays.accumulator(w.dtype)):
        raise TypeError(
            f"into must be {_arrays.accumulator(w.dtype)} or the weights' dtype, on {w.device}; "
            f"got {into.dtype} on {into.device}"
        )
    if into.flat is w.flat:
        raise ValueError("into is w itself, which backward still reads; pass separate Weights")
