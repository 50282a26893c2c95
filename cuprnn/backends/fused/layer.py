"""One layer, forward and backward: the products over all steps around a time loop."""

from typing import Any, NamedTuple

from cuprnn._arrays import FLOAT32, Array
from cuprnn.backends.fused import gpu as gpus
from cuprnn.backends.fused import padding
from cuprnn.backends.fused.products import Products
from cuprnn.backends.fused.recurrence import Buffers, Recurrence, recurrence_for
from cuprnn.backends.problem import LayerTrace, Problem, Request, backward_rows

Flags = tuple[Array | None, Array | None]


class Saved(NamedTuple):
    products: Products
    tape: Array  # (D, N, slots, pitch)
    moments: Array | None  # (D, N, 6) the layer norms' means and scales


def forward(problem: Problem, layer: int, x: Array, h: Array, c: Array | None) -> tuple[Array, Any]:
    flags = problem.mask, problem.restart
    recurrence = _recurrence(problem, problem.mode, flags)
    gpu, variant, directions, rows = recurrence.gpu, recurrence.variant, problem.w.spec.directions, len(x)
    empty, address, pitch = gpu.xp.empty, gpu.address, variant.pitch

    products = Products(gpu, variant, problem.w, layer, x)
    tape = empty((directions, rows, variant.slots, pitch), x.dtype)
    scratch_bytes = scratch_size(recurrence.scratch_bytes(problem.batch.rows), tape.nbytes)
    scratch, stream = gpu.allocate(scratch_bytes), gpu.stream()
    products.fill_tape(gpu.blas(stream, scratch.ptr, scratch_bytes), address(tape))

    y = empty((rows, directions * pitch), x.dtype)
    moments = empty((directions, rows, 6), FLOAT32) if variant.layer_norm and problem.mode == "train" else None
    traced_c = empty((rows, directions, pitch), FLOAT32) if c is not None and problem.mode == "trace" else None
    states = _layer_states(problem, layer, address, problem.h0, problem.c0, h, c)
    buffers = Buffers(address(tape), address(moments), address(y), address(traced_c), *states)
    recurrence.run(problem, layer, flags, buffers, scratch.ptr, stream)

    hidden = variant.hidden
    y = padding.with_width(gpu, y, directions, hidden)
    if problem.mode != "trace":
        return y, Saved(products, tape, moments) if problem.mode == "train" else None
    gates = tape[..., :hidden].swapaxes(0, 1).reshape(rows, directions, -1)
    return y, LayerTrace(y.reshape(rows, directions, hidden), None if traced_c is None else traced_c[..., :hidden], gates)


def backward(
    problem: Problem, layer: int, saved: Saved, request: Request, dy: Array | None, dh0: Array, dc0: Array | None
) -> Array | None:
    flags = backward_rows(problem, request)
    recurrence = _recurrence(problem, "backward", flags)
    gpu, address = recurrence.gpu, recurrence.gpu.address
    tape = saved.tape.copy() if request.retain else saved.tape  # the time loop writes over it
    if dy is not None:
        dy = padding.with_width(gpu, dy, problem.w.spec.directions, recurrence.variant.pitch)
    scratch_bytes = scratch_size(recurrence.scratch_bytes(problem.batch.rows), tape.nbytes)
    scratch, stream = gpu.allocate(scratch_bytes), gpu.stream()
    states = _layer_states(problem, layer, address, request.dh, request.dc, dh0, dc0)
    buffers = Buffers(address(tape), address(saved.moments), address(dy), 0, *states)
    recurrence.run(problem, layer, flags, buffers, scratch.ptr, stream, request)

    blas = gpu.blas(stream, scratch.ptr, scratch_bytes)
    if request.dw is not None:
        saved.products.store_weight_gradients(blas, buffers.tape, request)
    return saved.products.input_gradient(blas, buffers.tape) if layer or request.need_x else None


def switches_of(problem: Problem, flags: Flags) -> tuple[bool, ...]:
    """The fields of `Switches`."""
    return flags[0] is not None, flags[1] is not None, problem.recurrent_dropout > 0, problem.zoneout > 0


def scratch_size(loop_bytes: int, tape_bytes: int) -> int:
    """The time loop and cuBLAS take turns in one buffer. cuBLAS wants more for longer sums, up to 32 MiB."""
    return max(loop_bytes, min(tape_bytes // 8, 32 << 20), 1 << 18)


def _recurrence(problem: Problem, mode: str, flags: Flags) -> Recurrence:
    w, switches = problem.w, switches_of(problem, flags)
    return recurrence_for(gpus.named(w.device), w.spec, w.dtype, problem.tf32, mode, switches, problem.batch.size)


def _layer_states(problem: Problem, layer: int, address: Any, *parts: Array | None) -> list[int]:
    """The address of the layer's share in each (L·D, B, H) array."""
    spec = problem.w.spec
    start = layer * spec.directions * problem.batch.size * spec.hidden_size
    return [0 if part is None else address(part) + start * part.itemsize for part in parts]
