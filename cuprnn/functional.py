"""The functional API: check the arguments once, pick a back end, run."""

import functools
import itertools
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, cast

from cuprnn import _arrays
from cuprnn._arguments import check_choice, check_flag, check_integer, check_number
from cuprnn._arrays import Array
from cuprnn._core import in_turn
from cuprnn._core.backward import backward_for
from cuprnn._core.caches import run_on
from cuprnn._core.call import Options, Rows
from cuprnn._core.explain import Explanation, explained, together
from cuprnn._core.given import Values
from cuprnn._core.in_turn import StackTape
from cuprnn._core.outputs import Choice
from cuprnn._core.record import Record
from cuprnn._core.state import Parts, State, named_tuple
from cuprnn._core.tape import Tape
from cuprnn._errors import Unsupported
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
_NEEDS = *_EVERYTHING, "given"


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


def forward(
    w: Weights | Stack,
    x: Any,
    state: Any = None,
    *,
    lengths: Any = None,
    mask: Array | None = None,
    reset: Array | None = None,
    given: Values | None = None,
    batch_first: bool = False,
    output: Choice = "all",
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    zoneout: float = 0.0,
    seed: int | None = None,
    first_step: int = 0,
    checkpoint: int | bool | None = None,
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
        given: The values that the cell's `given` names, each (B, *shape), or without B if all sequences
            share it; a scalar may be a number. Every layer, direction, member and part sees the same.
        batch_first: Swaps the first two axes of x, y, their gradients, mask and reset.
        output: `"all"`, or `"last"` for the top layer's final h, (B, ·), with directions merged.
            Or a tuple of names of states and taps: y is then a tuple of the top layer's values at every
            step, each (T, B, *shape) with the directions merged along its last axis.
        dropout: Between layers, scaled by 1/(1 − p).
        recurrent_dropout: One mask per sequence on the h that enters the recurrent product.
        zoneout: Each unit of h and c keeps its old value with this probability.
        seed: Fixes the random masks and a cell's noise, alike on every back end. `None` draws one: see
            `tape.seed`.
        first_step: Which step of a longer run x starts at. With one `seed`, the pieces of a run then
            draw what the whole would: new masks at each step, but for `recurrent_dropout`'s.
        checkpoint: Keep only the states of every k-th step, and let `backward` compute the rest again. The
            gradient is the same. `True` chooses k.
        tf32: Lets float32 products on a GPU round their factors to 10 bits of mantissa.
        backend: `"auto"`, `"fused"`, `"cudnn"`, `"cpu"` or `"reference"`.

    Raises:
        Unsupported: The named back end cannot run this.
        OutOfMemory: The device's memory ran out.
    """
    options = (
        lengths, mask, reset, seed, first_step, given, batch_first, output, zoneout, tf32, backend,
        dropout, recurrent_dropout, checkpoint,
    )  # fmt: skip
    if type(w) is Stack:
        y, final, records = in_turn.run("train", w, x, state, Options(*options), _run)
        return y, final, StackTape(w, records, dropout)
    record = Record("train", w, x, state, options)
    y, final = run_on(w._device, record.batch, record.forward)
    return y, final, Tape(record)


def infer(
    w: Weights | Stack,
    x: Any,
    state: Any = None,
    *,
    lengths: Any = None,
    mask: Array | None = None,
    reset: Array | None = None,
    given: Values | None = None,
    batch_first: bool = False,
    output: Choice = "all",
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
    options = (
        lengths, mask, reset, seed, first_step, given, batch_first, output, zoneout, tf32, backend,
        0.0, 0.0, None,
    )  # fmt: skip
    if type(w) is Stack:
        return in_turn.run("infer", w, x, state, Options(*options), _infer)[:2]
    record = Record("infer", w, x, state, options)
    return run_on(w._device, record.batch, record.forward)


def step(
    w: Weights | Stack,
    x_t: Array,
    state: Any = None,
    *,
    mask: Array | None = None,
    reset: Array | None = None,
    given: Values | None = None,
    output: Choice = "all",
    zoneout: float = 0.0,
    seed: int | None = None,
    first_step: int = 0,
    tf32: bool = False,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """`infer` for one step. x_t is (B, I), and `mask` and `reset` are (B,). Returns y_t and the state.

    For many steps in a row, `cuprnn.layers.Stream` is faster.
    """
    options = (
        None,
        mask,
        reset,
        seed,
        first_step,
        given,
        False,
        output,
        zoneout,
        tf32,
        backend,
        0.0,
        0.0,
        None,
    )
    if type(w) is Stack:
        return in_turn.run("infer", w, x_t, state, Options(*options), _infer, is_step=True)[:2]
    record = Record("infer", w, x_t, state, options, True)
    return run_on(w._device, record.batch, record.forward)


def trace(
    w: Weights | Stack,
    x: Any,
    state: Any = None,
    *,
    lengths: Any = None,
    mask: Array | None = None,
    reset: Array | None = None,
    given: Values | None = None,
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
        lengths, mask, reset, seed, first_step, given, batch_first, "all", zoneout, tf32, backend
    )
    if type(w) is Stack:
        return in_turn.run("trace", w, x, state, options, _trace)[2]
    record = Record("trace", w, x, state, options)
    return run_on(w.device, record.batch, _trace, record)[2]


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
) -> tuple[Any, ...]:
    """The gradients of a `forward`. Returns dw, dx and dstate, each in the form of what it belongs to.

    For a cell with given values there is a fourth result: a dict of their gradients, in the shapes passed.

    Args:
        tape: From `forward`. It serves one backward unless that passes `retain=True`.
        dy: The gradient of y, in y's form. `None`, for it or for one of several outputs, is zeros.
        dstate: The gradient of the final state. `None`, for it or a part of it, is zeros.
        into: Add the weights' gradient to this, and return it as dw. It may be float32 when the
            weights are a half type.
        scale: Multiplies the weights' gradient, and no other.
        truncate: Take the gradient through only the last this many steps that each sequence ran.
        retain: Keep the tape usable.
        need: Which of `"w"`, `"x"` and `"state"` to compute. The others come back `None`. `"x"` includes
            the given values, and `"given"` is those without x.

    Raises:
        Error: The tape is spent.
    """
    if not isinstance(tape, Tape):
        raise TypeError(f"tape must be the third result of cuprnn.forward; got {type(tape).__name__}")
    w = tape.w if type(tape) is StackTape else (record := tape._open()).w
    if need is not _EVERYTHING:
        if not isinstance(need, Iterable):
            raise TypeError(f"need must be a collection of {', '.join(map(repr, _NEEDS))}; got {need!r}")
        need = (need,) if isinstance(need, str) else tuple(need)
        for part in need:
            check_choice("need", part, _NEEDS)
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
    scalars, steps = record.scalars, truncate if truncate and truncate < record.batch.steps else 0
    if steps or type(scale) is not float or scale != 1:
        scalars = scalars._replace(scale=check_number("scale", scale), truncate=steps)
    retain = retain is not False and check_flag("retain", retain)
    flags = into is not None and into.dtype != w.dtype, into is not None, retain, steps > 0
    prepared, *passed = backward_for(record, dy, dstate, need, flags)
    if not retain:
        tape._record = None
    return run_on(record.call.device, record.batch, prepared.run, record, *passed, into, scalars)


def explain(w: Weights | Stack, x: Any, state: Any = None, **options: Any) -> Explanation:
    """Which back end `forward` would run with these arguments, why not the others, and the memory."""
    if unknown := set(options) - set(Options._fields):
        raise TypeError(f"explain takes the options of forward; got {', '.join(sorted(unknown))}")
    if type(w) is Stack:
        return together(in_turn.run("train", w, x, state, Options(**options), _explain_part)[2])
    record = Record("train", w, x, state, Options(**options))
    return run_on(w.device, record.batch, explained, record)


def _run(record: Record) -> tuple[Rows, Parts, Record]:
    return *record.forward(), record


def _infer(record: Record) -> tuple[Rows, Parts, None]:
    """Without the record, which would keep its part's x."""
    return *record.forward(), None


def _trace(record: Record) -> tuple[Rows, Parts, Trace]:
    call, spec, batch, xp = record.call, record.call.spec, record.batch, record.call.memory.xp
    shown, *others = (list(call.forward[0].task.shown_shapes(i).items()) for i in range(spec.num_layers))
    if any(each != shown for each in others):
        raise Unsupported("trace stacks the layers, but this cell's taps differ from layer to layer")
    y, final = record.forward()
    leading, found = (*call.state_shapes[0][:-2], batch.padded_steps, batch.size), []
    dtypes = itertools.chain(call.operator.state_dtypes, itertools.repeat(call.dtype))
    for index, ((_, shape), dtype) in enumerate(zip(shown, dtypes, strict=False)):
        rows = [values[index].astype(dtype, copy=False) for member in record.saved.note for values in member]
        found.append(xp.stack(list(map(batch.pad, rows))).reshape(*leading, *shape))
    if is_built_in(spec):
        return y, final, Trace(found[0], found[1] if len(found) == 3 else None, found[-1])
    return y, final, named_tuple("Trace", list(dict(shown)), found)


def _explain_part(record: Record) -> tuple[Rows, None, Explanation]:
    """With a stand-in for y that takes no memory."""
    xp, (shape, dtype, _) = record.call.memory.xp, record.with_own_rows(record.call.shown_results)[0]
    return record.to_caller(xp.broadcast_to(xp.zeros((), dtype), shape)), None, explained(record)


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
    if into.device == "cpu" and not into.flat.flags.writeable:
        raise ValueError("into is read-only; pass a copy of it, or leave it out")
    if into.flat is w.flat:
        raise ValueError("into is w itself, which backward still reads; pass separate Weights")
