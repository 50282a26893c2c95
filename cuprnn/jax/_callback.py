"""Prepared calls on XLA's own buffers, made from inside a compiled computation.

Whatever can be settled is settled while JAX lowers: the time in a callback is added to every call.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import Buffer, ExecutionContext, buffer_callback

from cuprnn import _arrays
from cuprnn._arrays import DType
from cuprnn._core import choice
from cuprnn._core.call import check_first_step
from cuprnn._core.operator import Operator
from cuprnn._core.prepared import PreparedCall
from cuprnn.backends.batch import Batch, full_batch, ragged_batch
from cuprnn.backends.interface import (
    Memory,
    Rates,
    Saved,
    Scalars,
    Signature,
    Storage,
    output_buffers,
    state_buffer,
)
from cuprnn.backends.memory import memory_on
from cuprnn.jax._memory import ALIGNMENT, GpuBuffer, GpuMemory
from cuprnn.jax._operands import (
    Like,
    Need,
    Operands,
    Settings,
    bytes_like,
    devices_of,
    gradients_like,
    most,
    results_like,
    tape_like_on,
)
from cuprnn.packing._packed import batch_of_lengths

_OF_THE_CALL = ("lengths", "seed", "first_step", "tape", "spent tape", "workspace")  # no signature has these
_AXES = {"x": 3, "mask": 2, "reset": 2}  # where an ensemble's members share it
# Backward may overwrite the tape there, which saves a second buffer. XLA copies one that is read again.
_TAKE_THE_TAPE = ("cuda",)


def forward(platform: str, operands: Operands, *, settings: Settings, tape_like: Like | None) -> Any:
    """y with the further outputs, the final states and a tape, or `None` for it."""
    if tape_like is None and not settings.seeded:
        return _forward(platform, settings, operands, None)
    needed = tape_like_on(devices_of(platform), settings, operands)
    if tape_like is not None and tape_like.size >= needed.size:
        return _forward(platform, settings, operands, tape_like)
    # Only training draws masks, and it always fills a tape.
    shown, states, _ = _forward(platform, settings, operands, needed if settings.seeded else None)
    return shown, states, None if tape_like is None else jnp.zeros_like(tape_like)


def backward(
    platform: str, operands: Operands, tape: jax.Array, cotangents: Any, *, settings: Settings, need: Need
) -> Any:
    """The gradients of the weights, x, the states and the given values."""
    needed = tape_like_on(devices_of(platform), settings, operands)
    if tape.size < needed.size:  # it was sized for another platform, and is empty
        tape = _forward(platform, settings, operands, needed)[2]
    (dshown, dfinal), (dw, dx, dstates, dgiven) = cotangents, gradients_like(settings, need, operands)
    operator = settings.operator("cpu", True, operands)
    arguments = {f"d{name}": each for name, each in zip(_shown_names(operator), dshown, strict=True)}
    if settings.output is None:
        del arguments["dy"]
    arguments |= {"tape": tape, **_by_name("dfinal", settings.dtype, dfinal)}
    results = {"dw": dw, "dx": dx, "spent tape": tape if platform in _TAKE_THE_TAPE else None}
    results |= jax.eval_shape(functools.partial(_by_name, "dinitial", settings.dtype), dstates or ())
    names, shapes = [f"d{each.buffer}" for each in operator.given], operator.shapes(*operands.x.shape[-3:-1])
    for name, shape, like in zip(names, shapes.dgiven, dgiven, strict=True):
        results[name] = None if like is None else Like(shape, _arrays.accumulator(settings.dtype))
    found = _call(platform, settings, operands, arguments, results)
    pairs = zip(names, dgiven, strict=True)
    totals = tuple(None if like is None else _added_up(found[name], like) for name, like in pairs)
    return found.get("dw"), found.get("dx"), dstates and _in_order("dinitial", found, len(dstates)), totals


def _added_up(shares: jax.Array, like: Like) -> jax.Array:
    """Each member, layer and direction has written its own share of a given value's gradient."""
    return shares.sum(range(shares.ndim - 2)).astype(like.dtype).reshape(like.shape)


def _shown_names(operator: Operator) -> list[str]:
    return ["y", *output_buffers(operator.task(False, False, ()))]


def _forward(platform: str, settings: Settings, operands: Operands, tape_like: Like | None) -> Any:
    shown, states = results_like(settings, operands)
    operator = settings.operator("cpu", tape_like is not None, operands)
    names, y = _shown_names(operator), Like(operator.shapes(*operands.x.shape[-3:-1]).y, settings.dtype)
    is_dropped = settings.output is None
    results = jax.eval_shape(functools.partial(_by_name, "final", settings.dtype), states)
    results |= dict(zip(names, (None if is_dropped and operator.checkpoint else y, *shown[1:]), strict=True))
    found = _call(platform, settings, operands, {}, results | {"tape": tape_like})
    if is_dropped:
        found["y"] = jnp.zeros_like(shown[0])
    return tuple(found[name] for name in names), _in_order("final", found, len(states)), found.get("tape")


def _by_name(end: str, dtype: DType, states: Sequence[jax.Array | None]) -> dict[str, jax.Array]:
    """As a signature has them: a float32 h in a half type is there both rounded and exact."""
    named = {state_buffer(end, index): part for index, part in enumerate(states) if part is not None}
    if (h := named.get(state_buffer(end, 0))) is not None and h.dtype != dtype:
        named |= {state_buffer(end, 0): h.astype(dtype), state_buffer(end, "exact"): h}
    return named


def _in_order(end: str, named: dict[str, jax.Array], count: int) -> tuple[jax.Array, ...]:
    """The inverse of `_by_name`."""
    h, *others = (named[state_buffer(end, index)] for index in range(count))
    if (exact := named.get(state_buffer(end, "exact"))) is not None:
        h = exact if end == "final" else jnp.where(exact.astype(h.dtype) == h, exact, h)
    return h, *others


def _call(
    platform: str, settings: Settings, operands: Operands, arguments: dict[str, Any], results: dict[str, Any]
) -> dict[str, jax.Array]:
    """Run a pass on the operands and further `arguments`. Whatever is `None` is left out."""
    initial = _by_name("initial", settings.dtype, operands.states)
    pairs = zip(settings.operator("cpu", False, operands).given, operands.given, strict=True)
    given = {form.buffer: each for form, each in pairs}
    arguments = operands._asdict() | {"states": None, "given": None} | given | initial | arguments
    arguments, results = (
        {name: array for name, array in each.items() if array is not None} for each in (arguments, results)
    )
    is_backward, takes_tape = "tape" in arguments, "spent tape" in results
    signature = Signature(
        tuple(name for name in arguments | results if name not in _OF_THE_CALL),
        own=tuple(name for name, axes in _AXES.items() if name in arguments and arguments[name].ndim > axes),
        backward=is_backward,
        retain=is_backward and not takes_tape,
    )
    taped, batch = is_backward or "tape" in results, full_batch(*operands.x.shape[-3:-1])
    calls = {
        device: settings.operator(device, taped, operands).prepare(signature)
        for device in devices_of(platform)
    }
    nbytes = most(calls, lambda device: _workspace_bytes(calls[device], settings, batch, operands))
    if platform != "cpu":
        results["workspace"] = bytes_like(nbytes + ALIGNMENT)
    forms = {name: _form_of(name, like) for name, like in (arguments | results).items()}
    callback = _Callback(calls, settings.rates, batch, forms)
    aliases = {list(arguments).index("tape"): list(results).index("spent tape")} if takes_tape else None
    run = buffer_callback(callback, list(results.values()), input_output_aliases=aliases)
    return dict(zip(results, run(*arguments.values()), strict=True))


def _workspace_bytes(call: PreparedCall, settings: Settings, full: Batch, operands: Operands) -> int:
    """Enough for any lengths, and for either back end where a timing will choose."""
    batches, found = [full], 0
    if operands.lengths is not None and full.rows:  # the most rows that have to be gathered and sorted
        batches.append(ragged_batch(full.lengths - (np.arange(full.size) == 0), full.steps))
    for batch in batches:
        name, is_uncertain = choice.estimate(call.task, batch.bucket, settings.backend)
        for backend in ("fused", "cudnn") if is_uncertain else (name,):
            found = max(found, call.on(backend, batch.bucket).workspace_bytes(batch))
    return found


@dataclass(eq=False)
class _Callback:
    """`calls` has one for each device, and `forms` one for each argument and then each result."""

    calls: dict[str, PreparedCall]
    rates: Rates
    full: Batch
    forms: dict[str, tuple[tuple[int, ...], DType]]

    def __call__(self, context: ExecutionContext, results: list[Buffer], *arguments: Buffer) -> None:
        pairs = zip(self.forms.items(), (*arguments, *results), strict=True)
        memory: Memory
        named: dict[str, Storage]
        if "cpu" in self.calls:
            named = {name: np.ndarray(*form, np.asarray(each)) for (name, form), each in pairs}
            call, memory = self.calls["cpu"], memory_on("cpu")
            seed = named["seed"].view(np.uint64).item() if "seed" in named else 0
        else:
            named = {
                name: GpuBuffer(each.__cuda_array_interface__["data"][0], *form)
                for (name, form), each in pairs
            }
            index, seed = results[-1].__dlpack_device__()[1], named.get("seed", 0)
            call, memory = self.calls[f"cuda:{index}"], GpuMemory(index, context.stream, named["workspace"])
        batch, first_step = self.full, 0
        if "lengths" in named:
            batch = batch_of_lengths(_read(memory, named["lengths"]), batch.padded_steps, batch.size)
        if "first_step" in named:
            first_step = check_first_step(_read(memory, named["first_step"]).item())
        buffers = [named[name] for name in call.signature.buffers]
        scalars = Scalars(seed, first_step, self.rates)
        if call.signature.backward:
            call.backward(memory, batch, buffers, scalars, Saved("", [named["tape"]]))
        else:
            call.forward(memory, batch, buffers, scalars, named.get("tape"))


def _form_of(name: str, like: Like) -> tuple[tuple[int, ...], DType]:
    """The shape and type in which a prepared call takes it."""
    if name == "seed":
        return (1,), np.dtype("int64")
    if like.dtype == np.uint32:
        return (4 * like.size,), np.dtype("uint8")
    return like.shape, like.dtype


def _read(memory: Memory, buffer: Storage) -> np.ndarray:
    """Its values on the host. This waits for the device."""
    return np.asarray(memory.call(lambda: _arrays.to_host(memory.array(buffer))))
