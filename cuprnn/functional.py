"""The functional API: check the arguments once, pick a back end, run."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from cuprnn import _arrays, backends
from cuprnn._arrays import Array
from cuprnn._call import Call, Options, check_weights
from cuprnn._errors import format_bytes
from cuprnn._memory import run_on
from cuprnn._state import State, checked_state, unsorted_state
from cuprnn._tape import Record, Tape, filled_state
from cuprnn.backends import stack
from cuprnn.backends.problem import Outputs, Problem, Request
from cuprnn.spec import check_choice, check_flag, check_integer, check_number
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
    """

    backend: str
    rejected: dict[str, str]
    memory: int
    inference_memory: int

    def __str__(self) -> str:
        return "\n".join([
            f"backend: {self.backend}",
            *(f"not {name}: {reason}" for name, reason in self.rejected.items()),
            f"memory: {format_bytes(self.memory)} to train, {format_bytes(self.inference_memory)} to infer",
        ])  # fmt: skip


def forward(
    w: Weights,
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
    tf32: bool = False,
    backend: str = "auto",
) -> tuple[Any, State, Tape]:
    """Run the layers and keep what `backward` needs. Returns y, the final state and a tape.

    Args:
        w: The weights. Every array must be on their device and in their dtype.
        x: (T, B, I) with any strides, or a `PackedSequence`; y is then packed too.
        state: `State`, `(h, c)` or a bare h, each (L·D, B, ·) or one for the whole batch. `None`,
            for it or a part of it, is the learned state if there is one, else zeros.
        lengths: B integers in 0..T, in any order. Best on the host: a GPU array costs a wait.
        mask: (T, B) bool. A false step leaves the state as it is, and its y is zero.
        reset: (T, B) bool. True cuts between t − 1 and t, as if the pieces were run apart.
        batch_first: Swaps the first two axes of x, y, their gradients, mask and reset.
        output: `"all"`, or `"last"` for the top layer's final h, (B, ·), with directions merged.
        dropout: Between layers, scaled by 1/(1 − p).
        recurrent_dropout: One mask per sequence on the h that enters the recurrent product.
        zoneout: Each unit of h and c keeps its old value with this probability.
        seed: Fixes the random masks, alike on every back end. `None` draws one: see `tape.seed`.
        tf32: Lets float32 products on a GPU round their factors to 10 bits of mantissa.
        backend: `"auto"`, `"fused"`, `"cudnn"` or `"reference"`.

    Raises:
        Unsupported: The named back end cannot run this.
        OutOfMemory: The device's memory ran out.
    """
    options = Options(
        lengths, mask, reset, batch_first, output, zoneout, seed, tf32, backend, dropout, recurrent_dropout
    )
    call = Call("train", w, x, state, options)
    y, final, record = run_on(w.device, call.batch, _run, call)
    return y, final, Tape(record)


def infer(
    w: Weights,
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
    tf32: bool = False,
    backend: str = "auto",
) -> tuple[Any, State]:
    """Run the layers without a tape. Returns y and the final state.

    The arguments are those of `forward`. There is no dropout and `zoneout` acts by its expectation,
    so every `seed` gives the same result.
    """
    call = Call(
        "infer", w, x, state, Options(lengths, mask, reset, batch_first, output, zoneout, seed, tf32, backend)
    )
    y, final, _ = run_on(w.device, call.batch, _run, call)
    return y, final


def step(
    w: Weights,
    x_t: Array,
    state: Any = None,
    *,
    mask: Array | None = None,
    reset: Array | None = None,
    zoneout: float = 0.0,
    tf32: bool = False,
    backend: str = "auto",
) -> tuple[Array, State]:
    """`infer` for one step. x_t is (B, I), and `mask` and `reset` are (B,). Returns y_t and the state.

    For many steps in a row, `cuprnn.layers.Stream` is faster.
    """
    check_weights(w)
    if w.spec.bidirectional or w.spec.reverse:
        raise ValueError("step runs forward in time only, but w is bidirectional or reversed; use infer")
    x_t = _arrays.as_array(x_t, "x_t")
    if x_t.shape[1:] != (w.spec.input_size,):
        hint = ". For whole sequences use infer" if x_t.ndim == 3 else ""
        raise ValueError(f"x_t must be (B, input_size = {w.spec.input_size}); got {x_t.shape}{hint}")
    mask, reset = _one_step(mask, "mask", len(x_t)), _one_step(reset, "reset", len(x_t))
    y, final = infer(w, x_t[None], state, mask=mask, reset=reset, zoneout=zoneout, tf32=tf32, backend=backend)
    return y[0], final


def trace(
    w: Weights,
    x: Any,
    state: Any = None,
    *,
    lengths: Any = None,
    mask: Array | None = None,
    reset: Array | None = None,
    batch_first: bool = False,
    zoneout: float = 0.0,
    tf32: bool = False,
    backend: str = "auto",
) -> Trace:
    """Run as `infer` does, and return h, c and the gates of every layer at every step."""
    call = Call(
        "trace", w, x, state, Options(lengths, mask, reset, batch_first, "all", zoneout, None, tf32, backend)
    )
    return run_on(w.device, call.batch, _trace, call)


def backward(
    tape: Tape,
    dy: Any,
    dstate: Any = None,
    *,
    into: Weights | None = None,
    scale: float = 1.0,
    truncate: int | None = None,
    retain: bool = False,
    need: Collection[str] = _EVERYTHING,
) -> tuple[Any, Any, Any]:
    """The gradients of a `forward`. Returns dw (`Weights`), dx and dstate (`State`).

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
    record = tape._open()
    call, w = record.call, record.call.w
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
    request = Request(
        None if dy is None else call.checked_dy(dy),
        dh=None,
        dc=None,
        dw=into,
        accumulate=into is not None,
        scale=check_number("scale", scale),
        need_x="x" in need,
        need_state="state" in need,
        retain=check_flag("retain", retain),
    )
    dstate = checked_state(dstate, "dstate", w, call.batch.size, broadcast=False)
    if not retain:
        tape._record = None
    return run_on(w.device, call.batch, _backward, record, request, dstate, truncate, "w" in need)


def explain(w: Weights, x: Any, state: Any = None, **options: Any) -> Explanation:
    """Which back end `forward` would run with these arguments, why not the others, and the memory."""
    if unknown := set(options) - set(Options._fields):
        raise TypeError(f"explain takes the options of forward; got {', '.join(sorted(unknown))}")
    call = Call("train", w, x, state, Options(**options))
    return run_on(w.device, call.batch, _explain, call)


def _one_step(flags: Array | None, name: str, size: int) -> Array | None:
    if flags is None:
        return None
    flags = _arrays.as_array(flags, name)
    if flags.shape != (size,):
        raise ValueError(f"{name} must be (B,) = ({size},) for one step; got {flags.shape}")
    return flags[None]


def _outputs(call: Call) -> tuple[Problem, str, Outputs]:
    problem = call.problem()
    name = backends.choose(problem, call.options.backend)
    if call.w.spec.learned_state:
        call.start_from_learned(problem, call.batch.rows > 0 and backends.get(name).TAKES_LEARNED_STATE)
    if not call.batch.rows:
        y = _arrays.namespace(problem.x).empty((0, call.w.spec.output_size), call.w.dtype)
        return problem, name, Outputs(y, *filled_state(problem, problem.h0, problem.c0), None)
    if name == "reference" and call.options.backend == "auto" and call.w.device != "cpu":
        backends.warn_of_fallback(problem)
    return problem, name, backends.get(name).forward(problem)


def _run(call: Call) -> tuple[Any, State, Record]:
    problem, name, (y, h, c, saved) = _outputs(call)
    last = None
    if call.options.output == "last":
        spec = call.w.spec
        last = _arrays.namespace(h).concatenate(list(h[-spec.directions :]), axis=1)
        y = call.batch.unsort(stack.merge(last, spec.layer_merge(spec.num_layers - 1))[None])[0]
    else:
        y = call.from_rows(y)
    return y, unsorted_state(h, c, call.batch), Record(call, problem, name, saved, last)


def _trace(call: Call) -> Trace:
    _, _, (_, h, c, layers) = _outputs(call)
    spec, batch, xp = call.w.spec, call.batch, _arrays.namespace(h)

    def gathered(field: str, width: int, like: Array) -> Array:
        if layers is None:
            return xp.zeros((len(h), batch.padded_steps, batch.size, width), like.dtype)
        parts = (getattr(layer, field) for layer in layers)
        return xp.stack([batch.pad(part[:, index]) for part in parts for index in range(spec.directions)])

    cs = None if c is None else gathered("c", spec.hidden_size, c)
    return Trace(
        gathered("h", spec.state_size, h), cs, gathered("gates", spec.num_gates * spec.hidden_size, h)
    )


def _backward(record: Record, request: Request, dstate: State, truncate: int | None, need_w: bool) -> Any:
    w = record.call.w
    if need_w and request.dw is None:
        request.dw = w._like(_arrays.namespace(w.flat).empty(w.flat.size, w.dtype))
    return record.backward(request, dstate, truncate)


def _explain(call: Call) -> Explanation:
    problem, wanted = call.problem(), call.options.backend
    chosen = backends.choose(problem, wanted)
    otherwise = f"{chosen} is faster" if wanted == "auto" else f"backend={wanted!r} was asked for"
    rejected = {
        name: backends.refusal(name, problem) or otherwise for name in backends.NAMES if name != chosen
    }
    if not call.batch.rows:
        return Explanation(chosen, rejected, 0, 0)
    training = backends.get(chosen).memory(problem)
    problem.mode = "infer"
    return Explanation(chosen, rejected, training, backends.get(chosen).memory(problem))


def _check_into(into: Any, w: Weights, need: Collection[str]) -> None:
    if not isinstance(into, Weights):
        raise TypeError(
            f"into must be cuprnn.Weights, such as Weights.zeros(w.spec); got {type(into).__name__}"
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
