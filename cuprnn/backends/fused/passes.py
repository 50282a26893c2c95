"""Running a program on CuPy arrays: allocating its buffers and handing over their addresses."""

import math
from typing import Any, NamedTuple

import numpy as np

from cuprnn._arrays import FLOAT32, Array, DType
from cuprnn.backends import noise
from cuprnn.backends.fused import gpu as gpus
from cuprnn.backends.fused.layout import Arrays
from cuprnn.backends.fused.program import Program, backward_for, program_for
from cuprnn.backends.fused.script import Addresses, Place, Script
from cuprnn.backends.fused.task import extent_of
from cuprnn.backends.problem import Gradients, LayerTrace, Outputs, Problem, Request, backward_rows

_BYTE = np.dtype("uint8")


class Saved(NamedTuple):
    program: Program
    kept: Array  # bytes
    y: Array | None  # if backward reads it


def forward(problem: Problem) -> Outputs:
    program = program_for(*task_fields(problem))
    gpu, task, mask, restart = program.gpu, program.task, problem.mask, problem.restart
    y, (h, c) = gpu.empty(program.y_shape, task.dtype), _empty_state(program)
    kept = gpu.empty(program.kept_bytes, _BYTE) if program.kept_bytes else None
    flags = mask, restart, None, None
    if task.mode == "train" and (task.masked or task.restarted):
        problem.mask, problem.restart = _empty_like(gpu, mask), _empty_like(gpu, restart)
        flags = mask, restart, problem.mask, problem.restart
    given = problem.w.flat, problem.x, y, problem.h0, problem.c0
    _run(program, program.forward, problem, (*flags, kept, *given, h, c, *[None] * 8))
    y = y[: problem.batch.rows] if task.is_roomy else y
    if task.mode == "train":
        return Outputs(y, h, c, Saved(program, kept, y if program.backward_reads_y else None))
    return Outputs(y, h, c, None if kept is None else [_trace(program, own, kept) for own in program.arrays])


def backward(problem: Problem, saved: Saved, request: Request) -> Gradients:
    (program, kept, y), dy, dw = saved, request.dy, None if request.dw is None else request.dw.flat
    gpu, task, flags = program.gpu, program.task, backward_rows(problem, request)
    script = backward_for(
        program, flags[0] is not None, request.learned, not (gpu.address(dy) | gpu.address(dw)) % 16,
        dy is not None, request.need_x, request.need_state,
        0 if dw is None else dw.itemsize, request.accumulate, request.scale,
    )  # fmt: skip
    dx = gpu.empty((task.rows, task.spec.input_size), task.dtype) if request.need_x else None
    dh0, dc0 = _empty_state(program) if request.need_state else (None, None)
    kept = kept.copy() if request.retain else kept  # the time loop writes over the tape
    given = problem.w.flat, problem.x, y, problem.h0, None, None, None, None
    gradients = dw, dx, dy, dh0, dc0, request.dh, request.dc
    _run(program, script, problem, (*flags, None, None, kept, *given, *gradients))
    return Gradients(dx[: problem.batch.rows] if dx is not None and task.is_roomy else dx, dh0, dc0)


def task_fields(problem: Problem) -> tuple[Any, ...]:
    w, batch = problem.w, problem.batch
    device, flat = w.device, w.flat
    address = gpus.named(device).address
    steps, rows = (batch.steps, batch.rows) if problem.mode == "trace" else extent_of(batch, flat.size)
    return (
        device, w.spec, flat.dtype, problem.tf32, problem.mode, batch.size, steps, rows,
        problem.mask is not None, problem.restart is not None,
        problem.dropout, problem.recurrent_dropout, problem.zoneout,
        problem.learned, not (address(flat) | address(problem.x)) % 16,
    )  # fmt: skip


def _run(program: Program, script: Script, problem: Problem, arrays: tuple[Array | None, ...]) -> None:
    """`arrays` are those in `Addresses` from the mask to dc."""
    gpu, batch, device = program.gpu, problem.batch, program.task.device
    scratch, stream = gpu.allocate(script.scratch.nbytes), gpu.stream()
    lengths = offsets = callers = None
    if batch.ragged:
        lengths, offsets = batch.table("lengths", device), batch.table("offsets", device)
    if program.draws:
        gpu.store_word(scratch.ptr, noise.seed_key(problem.seed), stream)
        callers = None if batch.order is None else batch.table("callers", device)
    gpu.run(script, Addresses(scratch.ptr, *gpu.addresses((*arrays, lengths, offsets, callers))), stream)


def _empty_state(program: Program) -> tuple[Array, Array | None]:
    empty, shape = program.gpu.empty, program.state_shape
    return empty(shape, program.task.dtype), empty(shape, FLOAT32) if program.has_c else None


def _empty_like(gpu: gpus.Gpu, array: Array | None) -> Array | None:
    return None if array is None else gpu.empty(array.shape, array.dtype)


def _trace(program: Program, arrays: Arrays, kept: Array) -> LayerTrace:
    task, variant = program.task, program.task.variant
    rows, directions = task.rows, task.spec.directions

    def view(place: Place, dtype: DType, *shape: int) -> Array:
        end = place.offset + math.prod(shape) * variant.pitch * dtype.itemsize
        return kept[place.offset : end].view(dtype).reshape(*shape, -1)[..., : variant.hidden]

    gates = view(arrays.tape.place, task.dtype, directions, rows, variant.cell.gates)
    return LayerTrace(
        view(arrays.y.place, task.dtype, rows, directions),
        view(arrays.traced_c, FLOAT32, rows, directions) if program.has_c else None,
        gates.swapaxes(0, 1).reshape(rows, directions, -1),
    )
