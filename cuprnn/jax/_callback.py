"""The operator on XLA's own buffers, called from inside a compiled computation.

Whatever can be settled is settled while JAX lowers: the time in a callback is added to every call.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from cuprnn import _arrays
from cuprnn._core.call import check_first_step
from cuprnn._core.operator import Inputs, Memory, Operator, Outputs, Request, Saved
from cuprnn.backends.batch import full_batch, ragged_batch
from cuprnn.backends.legacy import shared_by_members
from cuprnn.backends.memory import memory_on
from cuprnn.jax._memory import ALIGNMENT, GpuMemory, Span
from cuprnn.jax._operands import (
    Need,
    Operands,
    Settings,
    bytes_like,
    devices_of,
    gradients_like,
    most,
    results_like,
    tape_bytes,
)
from cuprnn.packing._packed import checked_lengths

Work = Callable[[Operator, Memory, Inputs, Any, Any], None]
"""`(operator, memory, inputs, further arguments, results)`."""


def forward(platform: str, operands: Operands, *, settings: Settings, tape_like: Any) -> Any:
    """y, the final states and a tape, or `None` for it."""
    if tape_like is None and not settings.seeded:
        return _forward(platform, settings, operands, None)
    needed = _tape_on(platform, settings, operands)
    if tape_like is not None and tape_like.size >= needed.size:
        return _forward(platform, settings, operands, tape_like)
    # Only training draws masks, and it always fills a tape.
    y, states, _ = _forward(platform, settings, operands, needed if settings.seeded else None)
    return y, states, None if tape_like is None else jnp.zeros_like(tape_like)


def backward(
    platform: str, operands: Operands, tape: Any, cotangents: Any, *, settings: Settings, need: Need
) -> Any:
    """The gradients of the weights, x and the states."""
    needed = _tape_on(platform, settings, operands)
    if tape.size < needed.size:  # it was sized for another platform, and is empty
        tape = _forward(platform, settings, operands, needed)[2]
    (operands, exact_h), (dy, dfinal) = _with_rounded_h(settings, operands), cotangents
    further = exact_h, tape, dy, _with_h_in(settings.dtype, dfinal), None if exact_h is None else dfinal[0]
    dh_like = _like(exact_h) if need.states else None
    results = *gradients_like(settings, need, operands), dh_like
    dw, dx, dstates, dh = _call(platform, settings, True, _run_backward, operands, further, results)
    if dh is not None:
        dstates = jnp.where(dh.astype(settings.dtype) == dstates[0], dh, dstates[0]), *dstates[1:]
    return dw, dx, dstates


def _like(array: Any) -> jax.ShapeDtypeStruct | None:
    return None if array is None else jax.ShapeDtypeStruct(array.shape, array.dtype)


def _forward(platform: str, settings: Settings, operands: Operands, tape_like: Any) -> Any:
    operands, exact_h = _with_rounded_h(settings, operands)
    results = *results_like(settings, operands), _like(exact_h), tape_like
    y, states, h, tape = _call(
        platform, settings, tape_like is not None, _run_forward, operands, exact_h, results
    )
    return y, states if h is None else (h, *states[1:]), tape


def _with_rounded_h(settings: Settings, operands: Operands) -> tuple[Operands, Any]:
    """As the operator takes them, and `Inputs.exact_h`."""
    h = operands.states[0]
    if h is None or h.dtype == settings.dtype:
        return operands, None
    return operands._replace(states=_with_h_in(settings.dtype, operands.states)), h


def _with_h_in(dtype: _arrays.DType, states: tuple[Any, ...]) -> tuple[Any, ...]:
    return states if states[0] is None else (states[0].astype(dtype), *states[1:])


def _tape_on(platform: str, settings: Settings, operands: Operands) -> jax.ShapeDtypeStruct:
    return bytes_like(tape_bytes(settings, operands, devices_of(platform)))


def _run_forward(operator: Operator, memory: Memory, inputs: Inputs, exact_h: Any, results: Any) -> None:
    y, states, h, tape = results
    inputs = inputs if exact_h is None else inputs._replace(exact_h=exact_h)
    operator.forward(memory, inputs, Outputs(y, states, h), tape)


def _run_backward(operator: Operator, memory: Memory, inputs: Inputs, further: Any, results: Any) -> None:
    exact_h, tape, dy, dfinal, exact_dfinal = further
    inputs = inputs if exact_h is None else inputs._replace(exact_h=exact_h)
    dw, dx, dstates, dh = results
    # The tape is an argument, which XLA may read again.
    request = Request(dy, dfinal, dw, dx, dstates, retain=True, exact_dfinal=exact_dfinal, exact_dh=dh)
    operator.backward(memory, inputs, Saved("", [tape]), request)


def _call(
    platform: str, settings: Settings, taped: bool, work: Work, operands: Operands, further: Any, results: Any
) -> Any:
    operators = {device: settings.operator(device, taped) for device in devices_of(platform)}
    sizes: Any = *operands.sizes, work is _run_backward
    workspace = bytes_like(
        most(list(operators), lambda device: operators[device].workspace_bytes(*sizes)) + ALIGNMENT
    )
    callback = _Callback(work, operators, operands, further, (results, workspace))
    found = buffer_callback(callback, jax.tree.leaves((results, workspace)))(
        *jax.tree.leaves((operands, further))
    )
    return jax.tree.unflatten(jax.tree.structure(results), found[:-1])


class _Callback:
    """It keeps only the shapes of what it is made from."""

    def __init__(
        self, work: Work, operators: dict[str, Operator], operands: Operands, further: Any, results: Any
    ) -> None:
        self._work, self._operators = work, operators
        self._on_host = "cpu" in self._operators
        leaves, self._tree = jax.tree.flatten((operands, further, results))
        self._forms = [_form_of(leaf) for leaf in leaves]
        self._steps, self._size = operands.x.shape[-3:-1]
        self._shared = shared_by_members(operands.x, False, operands.mask, operands.reset)

    def __call__(self, context: Any, outputs: list[Any], *arguments: Any) -> None:
        pairs = zip((*arguments, *outputs), self._forms, strict=True)
        buffers: list[Any]
        memory: Memory
        if self._on_host:
            buffers = [
                np.asarray(each).reshape(-1).view(dtype).reshape(shape) for each, (shape, dtype) in pairs
            ]
            device, memory = "cpu", memory_on("cpu")
        else:
            buffers = [Span(each.__cuda_array_interface__["data"][0], *form) for each, form in pairs]
            index = outputs[-1].__dlpack_device__()[1]
            device, memory = f"cuda:{index}", GpuMemory(index, context.stream, buffers[-1])
        operands, further, (results, _) = jax.tree.unflatten(self._tree, buffers)
        self._work(self._operators[device], memory, self._inputs(memory, operands), further, results)

    def _inputs(self, memory: Memory, operands: Operands) -> Inputs:
        weights, x, states, lengths, mask, reset, seed, first_step = operands
        if lengths is None:
            batch = full_batch(self._steps, self._size)
        else:
            batch = ragged_batch(
                checked_lengths(_read(memory, lengths), self._steps, self._size), self._steps
            )
        first_step = 0 if first_step is None else check_first_step(_read(memory, first_step).item())
        if seed is None or self._on_host:
            seed = 0 if seed is None else int(seed.view(np.uint64)[0])
        return Inputs(weights, x, states, batch, False, mask, reset, seed, first_step, self._shared)


def _form_of(leaf: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and type in which the operator takes it."""
    if leaf.dtype != np.uint32:
        return leaf.shape, np.dtype(leaf.dtype)
    is_seed = leaf.shape == (2,)
    return ((1,), np.dtype("int64")) if is_seed else ((4 * math.prod(leaf.shape),), np.dtype("uint8"))


def _read(memory: Memory, buffer: Any) -> Any:
    """Its values on the host. This waits for the device."""
    return memory.call(lambda: _arrays.to_host(memory.array(buffer)))
