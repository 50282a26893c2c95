"""`Fused`: the back end's answers to the operator."""

from typing import Any

import numpy as np

from cuprnn._core.memory import memory_on
from cuprnn.backends import truncation
from cuprnn.backends.batch import Batch
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.frame import ROW_MULTIPLE, Frame
from cuprnn.backends.fused.layer import layer_of
from cuprnn.backends.fused.layout import Form
from cuprnn.backends.fused.passes import Backward, Forward, Pass, pass_of, table_bytes
from cuprnn.backends.fused.program import Program, program_of
from cuprnn.backends.fused.runtime import gpu as gpus
from cuprnn.backends.fused.stepper import step_kernel_of
from cuprnn.backends.interface import Buffer, Inputs, Memory, Outputs, Rates, Request, Saved, Stepper, Task

_MOST_ROWS = 2**31 - 1  # the kernels count them in an int
_MOST_BUFFERS = 150  # that a kernel's arguments have room for
_WATCHDOG_MICROSECONDS, _STAGED_STEP_MICROSECONDS = 1e6, 50
_UNMASKED = 1  # `Flag` in batch.cuh


class Fused:
    """A `Backend`."""

    def refusal(self, task: Task, size: int, steps: int) -> str | None:
        gpu = gpus.named(task.device)
        if size * steps > _MOST_ROWS:
            return f"it takes at most {_MOST_ROWS:,} steps over all sequences"
        if reason := gpu.refusal():
            return reason
        if task.dtype.name == "bfloat16" and gpu.architecture < 80:
            return f"bfloat16 needs compute capability 8.0 or later, and this GPU has {gpu.architecture / 10}"
        program = program_of(task)
        if any(len(layer.storage.arrays) + 2 * len(layer.loop.parameters) > _MOST_BUFFERS for layer in program.layers):
            return "the cell has more parameters and intermediate matrices than a kernel can be told of"
        if gpu.has_watchdog and size and steps * _step_microseconds(program, size) > _WATCHDOG_MICROSECONDS:
            return "this GPU drives a display, whose watchdog could stop so long a kernel; run shorter pieces"
        return None

    def against_cudnn(self, task: Task, size: int) -> tuple[bool, bool]:
        """Whether it should be the faster, and whether that is certain."""
        program = program_of(task)
        if program.obstacle or task.members > 1:  # cuDNN takes one member after the other
            return task.members > 1, task.members > 1
        ratio = planning.cudnn_ratio(_plans(program, size), size, task.spec.directions, program.gpu.limits)
        return ratio >= 1, planning.is_certain(ratio, program.gpu.limits)

    def describe(self, task: Task, size: int, steps: int) -> str:
        program = program_of(task)
        if steps == 1 and step_kernel_of(program).serves_call(size):
            return "the step kernel, one launch a layer"
        if program.obstacle:
            return f"stage by stage in one kernel, and not in the persistent loop, since {program.obstacle}"
        tiling = _plans(program, size)[0].tiling
        gemms, reductions = tiling.workload.gemms, tiling.workload.reductions
        text = f"the persistent loop, with {gemms} recurrent GEMM{'s' * (gemms != 1)}"
        text += f" and {reductions} exchange{'s' * (reductions != 1)} of row totals" * (reductions > 0)
        text += f" a step, in groups of {tiling.group_blocks} block{'s' * (tiling.group_blocks > 1)}"
        return text + "; the matrix is too large to stay on chip, so part is streamed" * (tiling.streamed_chunks > 0)

    def tape_bytes(self, task: Task, size: int, steps: int, rows: int) -> int:
        if task.mode != "train":
            return 0
        return _tape_bytes(pass_of(program_of(task), False, True, True, False, True), size, steps, rows)

    def working_bytes(self, task: Task, batch: Batch) -> int:
        passes = (False, True)[: 1 + (task.mode == "train")]
        return max(_workspace_bytes(task, batch.size, batch.steps, batch.rows, each, batch.dense, False) for each in passes)

    def workspace_bytes(self, task: Task, size: int, steps: int, backward: bool) -> int:
        sizes = size, steps, size * steps
        return 256 + max(_workspace_bytes(task, *sizes, backward, is_dense, backward) for is_dense in (False, True))

    def forward(
        self, task: Task, rates: Rates, memory: Memory, inputs: Inputs, outputs: Outputs, tape: Buffer | None
    ) -> Saved:
        program, batch, address = program_of(task), inputs.batch, memory.address
        y, final = address(outputs.y), list(map(address, outputs.states))
        is_rows = inputs.packed or batch.dense
        if batch.padded_steps == 1 and batch.dense and (kernel := step_kernel_of(program)).serves_call(batch.size):
            kernel.call(rates, memory, inputs, y, final)
            return Saved("fused", ())
        span = program.span(False, task.mask, batch.size, batch.steps) if batch.dense else 0
        copies_y = not is_rows or not program.has_plain_y or y % 16 != 0
        forward: Forward = pass_of(program, False, _gathers_x(task, is_rows), inputs.shared[0], span > 0, copies_y)
        if tape is None and task.mode != "infer":
            tape = memory.allocate(_tape_bytes(forward, batch.size, batch.steps, batch.rows))
        frame = forward.run(rates, memory, inputs, y, final, 0 if tape is None else address(tape), span)
        if task.mode == "trace":
            return Saved("fused", (), memory.call(_traced, forward, frame, memory, tape, batch.rows))
        return Saved("fused", () if tape is None else (tape,))

    def backward(
        self, task: Task, rates: Rates, memory: Memory, inputs: Inputs, saved: Saved, request: Request
    ) -> None:
        program, batch, address = program_of(task), inputs.batch, memory.address
        dy, dfinal, dw, dx, dstates, wide_dw, accumulate, scale, retain, truncate = request
        is_rows, truncates = inputs.packed or batch.dense, truncate is not None
        bases = {"tape": address(saved.buffers[0]), "y": _or_null(memory, dy), "dx": _or_null(memory, dx), "dw": _or_null(memory, dw)}
        span = program.span(True, task.mask or truncates, batch.size, batch.steps) if batch.dense else 0
        if dy is None:  # the staged loop reads zeros
            copies_y = program.obstacle is not None or task.spec.layer_merge(task.spec.num_layers - 1) == "mul"
        else:
            copies_y = not is_rows or not program.has_plain_y or bases["y"] % 16 != 0
        sums_members = task.members > 1 and inputs.shared[0]
        form = (
            True, _gathers_x(task, is_rows), inputs.shared[0], span > 0, copies_y, dy is not None,
            None if dx is None else not is_rows or task.spec.input_size % 8 != 0 or sums_members,
            0 if dw is None else (task.wide_dtype if wide_dw else task.dtype).itemsize,
            dstates is not None, retain, truncates,
        )  # fmt: skip
        backward: Backward = pass_of(program, *form)
        frame, _workspace = backward.start(rates, memory, inputs, bases, span)
        frame.needs_dw, frame.wide_dw, frame.accumulate, frame.scale = dw is not None, wide_dw, accumulate, scale
        whole = 0
        if truncates:
            _held = memory.call(_truncated_flags, task, batch, frame, memory, saved.buffers[0], truncate)
            frame.flags, whole = map(address, _held)
        first = [0 if part is None else address(part) for part in dfinal]
        backward.run(frame, inputs, first, [0] * len(first) if dstates is None else list(map(address, dstates)), whole)

    def stepper(self, task: Task, rates: Rates, inputs: Inputs) -> Stepper | str:
        kernel = step_kernel_of(program_of(task))
        found: Stepper | str = kernel.stream_refusal(inputs.batch.size) or kernel.bound(rates, memory_on(task.device), inputs)
        return found

    def cache_entries(self) -> int:
        return program_of.cache_info().currsize

    def clear_cache(self) -> None:
        for cached in (program_of, layer_of, step_kernel_of):
            cached.cache_clear()


def _gathers_x(task: Task, is_rows: bool) -> bool:
    """Masked rows become zeros in a copy, or their NaN would reach dW."""
    return not is_rows or task.mask or task.spec.input_size % 8 != 0


def _or_null(memory: Memory, buffer: Buffer | None) -> int:
    return 0 if buffer is None else memory.address(buffer)


def _tape_bytes(forward: Pass, size: int, steps: int, rows: int) -> int:
    end = forward.layout.tape.end
    return end.fixed + end.per_row * (rows + ROW_MULTIPLE - 1) + table_bytes(size, steps)


def _workspace_bytes(task: Task, size: int, steps: int, rows: int, backward: bool, is_dense: bool, retain: bool) -> int:
    """For the form of a call that needs the most."""
    program = program_of(task)
    span = program.span(backward, task.mask, size, steps) if is_dense else 0
    form = Form(backward, gathers_x=True, shared_x=True, wavefront=span > 0, copies_y=True)
    if backward:
        form = form._replace(copies_dx=True, dw_itemsize=task.dtype.itemsize, retain=retain)
    nbytes: int = pass_of(program, *form).workspace_bytes(size, steps, rows, span)
    return nbytes


def _plans(program: Program, size: int) -> list[planning.Plan]:
    passes = (False, True)[: 1 + (program.task.mode == "train")]
    return [plan for backward in passes if (plan := program.plan(0, backward, program.task.mask, size))]


def _step_microseconds(program: Program, size: int) -> float:
    return _STAGED_STEP_MICROSECONDS if program.obstacle else max(plan.step_time for plan in _plans(program, size))


def _in_tape(frame: Frame, memory: Memory, tape: Buffer, address: int, dtype: Any, *shape: int) -> Any:
    start = address - frame.bases["tape"]
    return memory.array(tape)[start : start + int(np.prod(shape)) * np.dtype(dtype).itemsize].view(dtype).reshape(shape)


def _traced(forward: Pass, frame: Frame, memory: Memory, tape: Buffer, rows: int) -> list[list[list[Any]]]:
    task = forward.program.task
    found: list[list[list[Any]]] = [[] for _ in range(task.members)]
    for placed in forward.layout.layers:
        own, dtype = placed.bindings["traced"], task.wide_dtype
        shape = task.members, task.spec.directions, frame.capacity, own.row_bytes // dtype.itemsize
        whole = _in_tape(frame, memory, tape, frame.at(own.place), dtype, *shape)
        join = memory_on(task.device).xp.concatenate
        for member, direction in np.ndindex(shape[:2]):
            values = whole[member, direction, :rows]
            parts = placed.layer.time_loop.traced()
            found[member].append([join([values[:, a : a + n] for a, n in each], axis=1) for each in parts])
    return found


def _truncated_flags(task: Task, batch: Batch, frame: Frame, memory: Memory, tape: Buffer, steps: int) -> list[Buffer]:
    """The flags inside each sequence's window, and `States.whole`. Truncation has one direction."""
    xp = memory_on(task.device).xp
    flags = xp.full((task.members, frame.capacity), _UNMASKED, np.uint32)
    if task.mask or task.reset:
        flags[...] = _in_tape(frame, memory, tape, frame.flags, np.uint32, *flags.shape)
    whole = xp.empty((task.members, batch.size), bool)
    for member, own in enumerate(flags[:, : batch.rows]):
        inside, whole[member] = truncation.window(task, batch, (own & _UNMASKED) != 0, steps)
        own *= inside
    return [memory.adopt(flags), memory.adopt(whole)]
