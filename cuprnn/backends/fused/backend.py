"""`Fused`: the back end's answers to the operator."""

from typing import Any, cast

import numpy as np

from cuprnn import _arrays, _limits
from cuprnn._arrays import Array
from cuprnn._errors import Unavailable
from cuprnn._steps import operations_of
from cuprnn.backends import truncation
from cuprnn.backends.batch import Batch
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.forms import settled
from cuprnn.backends.fused.frame import ROW_MULTIPLE, Binding
from cuprnn.backends.fused.layer import layer_of
from cuprnn.backends.fused.layout import Form
from cuprnn.backends.fused.loops.staged import Staged
from cuprnn.backends.fused.loops.tiled import products_of
from cuprnn.backends.fused.passes import pass_of
from cuprnn.backends.fused.program import Program, program_of
from cuprnn.backends.fused.recording import Recording, Setting, bucket, recording_of, scale_words, table_bytes
from cuprnn.backends.fused.runtime import gpu as gpus
from cuprnn.backends.fused.stepper import step_kernel_of
from cuprnn.backends.interface import Memory, Rates, Saved, Stepper, Task
from cuprnn.backends.legacy import Buffer, Inputs, Legacy, Outputs, Request

_MOST_ROWS = 2**31 - 1  # the kernels count them in an int
_MOST_BUFFERS = 150  # that a kernel's arguments have room for
_WATCHDOG_MICROSECONDS = 1e6
_UNMASKED = 1  # `Flag` in batch.cuh
_NOTHING_SAVED, _UNSCALED = Saved("fused", ()), scale_words(1.0)


class Fused(Legacy):
    """A `Backend`."""

    def refusal(self, task: Task, size: int, steps: int) -> str | None:
        gpu = gpus.named(task.device)
        if size * steps > _MOST_ROWS:
            return f"it takes at most {_MOST_ROWS:,} steps over all sequences"
        if reason := gpu.refusal():
            return reason
        if operations_of(task.spec) > _limits.GPU_OPERATIONS:
            return f"it compiles a step of at most {_limits.GPU_OPERATIONS:,} operations"
        if task.dtype.name == "bfloat16" and gpu.architecture < 80:
            return f"bfloat16 needs compute capability 8.0 or later, and this GPU has {gpu.architecture / 10}"
        try:
            program = program_of(task)
        except Unavailable as error:  # planning asks the GPU by a kernel
            return str(error).partition("\n")[0]
        if any(
            len(layer.storage.arrays) + 2 * len(layer.loop.parameters) > _MOST_BUFFERS
            for layer in program.layers
        ):
            return "the cell has more parameters and intermediate matrices than a kernel can be told of"
        if gpu.has_watchdog and size and steps * _step_microseconds(program, size) > _WATCHDOG_MICROSECONDS:
            return "this GPU drives a display, whose watchdog could stop so long a kernel; run shorter pieces"
        return None

    def against_cudnn(self, task: Task, size: int) -> tuple[bool, bool]:
        """Whether it should be the faster, and whether that is certain."""
        program = program_of(task)
        if program.obstacle:
            return task.members > 1, False  # cuDNN takes one member after the other
        limits = program.gpu.limits
        ratio = planning.cudnn_ratio(_plans(program, size), size, task.spec.directions, limits, task.members)
        return ratio >= 1, planning.is_certain(ratio, limits)

    def describe(self, task: Task, batch: Batch) -> str:
        program = program_of(task)
        if program.obstacle:
            return f"stage by stage in one kernel, and not in the persistent loop, since {program.obstacle}"
        size, dense = planning.padded(batch.size), not batch.ragged
        form = Form(False, True, True, False, True, one_step=batch.dense and batch.steps == 1)
        form = settled(program, form, size, bucket(batch.rows), dense, True)
        if form.one_step:
            return "one step, with GEMMs on the weights where they lie"
        plan = pass_of(program, form).launches_for(size, dense)[-1].plan  # type: ignore[attr-defined]
        inside = ", with the input GEMM inside it" * (task.spec.num_layers - 1 in form.inside)
        if isinstance(plan, planning.TiledPlan):
            return "the tiled loop on wgmma" + inside
        tiling = plan.tiling
        gemms, reductions = tiling.workload.gemms, tiling.workload.reductions
        text = f"the persistent loop, with {gemms} recurrent GEMM{'s' * (gemms != 1)}"
        text += f" and {reductions} exchange{'s' * (reductions != 1)} of row totals" * (reductions > 0)
        text += f" a step, in groups of {tiling.group_blocks} block{'s' * (tiling.group_blocks > 1)}{inside}"
        streams = tiling.streamed_chunks > 0
        return text + "; the matrix is too large to stay on chip, so part is streamed" * streams

    def tape_bytes(self, task: Task, size: int, steps: int, rows: int) -> int:
        if task.mode != "train":
            return 0
        end = pass_of(program_of(task), Form(False, True, True, False, True)).layout.tape.end
        return end.fixed + end.per_row * (rows + ROW_MULTIPLE - 1) + table_bytes(size, steps)

    def working_bytes(self, task: Task, batch: Batch) -> int:
        passes = (False, True)[: 1 + (task.mode == "train")]
        return max(
            _workspace_bytes(task, batch.size, batch.steps, batch.rows, each, batch.dense, False)
            for each in passes
        )

    def workspace_bytes(self, task: Task, size: int, steps: int, backward: bool) -> int:
        sizes = size, steps, size * steps
        return 256 + max(
            _workspace_bytes(task, *sizes, backward, is_dense, backward) for is_dense in (False, True)
        )

    def forward(
        self, task: Task, rates: Rates, memory: Memory, inputs: Inputs, outputs: Outputs, tape: Buffer | None
    ) -> Saved:
        program, address = program_of(task), memory.address
        weights, x, states, batch, packed, mask, reset, _, _, shared, exact_h = inputs
        y, final = address(outputs.y), list(map(address, outputs.states))
        exact = (
            0 if exact_h is None else address(exact_h),
            0 if outputs.exact_h is None else address(outputs.exact_h),
        )
        if (
            batch.padded_steps == 1
            and batch.dense
            and (kernel := step_kernel_of(program)).serves_call(batch.size)
        ):
            kernel.call(rates, memory, inputs, y, final, exact)
            return _NOTHING_SAVED
        weights, x, is_rows = address(weights), address(x), packed or batch.dense
        span = program.may_overlap and batch.dense and program.span(False, task.mask, batch.size, batch.steps)
        form = (
            False,
            not is_rows or (x & 15 > 0 and task.mode == "infer"),
            shared[0],
            span > 0,
            not is_rows or y & 15 > 0,
            batch.steps == 1 and batch.dense,
        )
        recording = _recording(program, form, inputs, span, (weights | x) & 15)
        if tape is None and task.mode != "infer":
            tape = memory.allocate(recording.tape_bytes(batch))
        flags = 0 if mask is None else address(mask), 0 if reset is None else address(reset)
        first = [0 if state is None else address(state) for state in states]
        kept = 0 if tape is None else address(tape)
        given = [kept, weights, x, y, 0, 0, *exact, *flags, 0, 0, *_UNSCALED, *first, *final]
        recording.run(rates, memory, inputs, given)
        if task.mode == "trace":
            return Saved("fused", (), memory.call(_traced, recording, memory, tape, batch))
        return _NOTHING_SAVED if tape is None else Saved("fused", (tape,))

    def backward(
        self, task: Task, rates: Rates, memory: Memory, inputs: Inputs, saved: Saved, request: Request
    ) -> None:
        program, address, batch, shared = program_of(task), memory.address, inputs.batch, inputs.shared
        dy, dfinal, dw, dx, dstates, wide_dw, accumulate, scale, retain, truncate, *exact = request
        is_rows, truncates = inputs.packed or batch.dense, truncate is not None
        buffers = saved.buffers[0], inputs.weights, inputs.x, dy, dx, dw
        given = [0 if buffer is None else address(buffer) for buffer in buffers]
        span = (
            program.may_overlap
            and batch.dense
            and program.span(True, task.mask or truncates, batch.size, batch.steps)
        )
        if dy is None:  # the staged loop reads zeros
            copies_y = (
                program.obstacle is not None or task.spec.layer_merge(task.spec.num_layers - 1) == "mul"
            )
        else:
            copies_y = not is_rows or given[3] & 15 > 0
        copies_dx = not is_rows or (shared[0] and task.members > 1)
        form = (
            True, not is_rows, shared[0], span > 0, copies_y, batch.steps == 1 and batch.dense,
            dy is not None, None if dx is None else copies_dx,
            0 if dw is None else (task.wide_dtype if wide_dw else task.dtype).itemsize,
            dstates is not None, retain, truncates,
        )  # fmt: skip
        low_bits = (given[1] | given[2] | given[4] | given[5]) & 15
        recording = _recording(program, form, inputs, span, low_bits, accumulate)
        window = (
            memory.call(_truncated_flags, recording, memory, buffers[0], batch, truncate) if truncates else ()
        )
        given += [
            *[0 if each is None else address(each) for each in exact],
            *(0, 0),
            *(map(address, window) if window else (0, 0)),
            *(_UNSCALED if scale == 1 else scale_words(scale)),
        ]
        given += [
            0 if part is None else address(part) for part in (*dfinal, *(dstates or [None] * len(dfinal)))
        ]
        if not accumulate or recording.has_run:
            recording.run(rates, memory, inputs, given)
            return
        # The driver may refuse a kernel at its first launch, when the layers above have added to dw.
        before = memory.call(lambda: memory.array(dw).copy())
        try:
            recording.run(rates, memory, inputs, given)
        except Unavailable:
            memory.call(lambda: memory.array(dw).__setitem__(..., before))
            raise
        recording.has_run = True

    def old_stepper(self, task: Task, rates: Rates, inputs: Inputs) -> Stepper | str:
        kernel = step_kernel_of(program_of(task))
        found: Stepper | str = kernel.stream_refusal(inputs.batch.size) or kernel.bound(rates, inputs)
        return found

    def cache_entries(self) -> int:
        return program_of.cache_info().currsize

    def clear_cache(self) -> None:
        for cached in (recording_of, program_of, layer_of, products_of, step_kernel_of):
            cached.cache_clear()


def _recording(
    program: Program,
    form: tuple[Any, ...],
    inputs: Inputs,
    span: int,
    low_bits: int,
    accumulate: bool = False,
) -> Recording:
    batch = inputs.batch
    sizes = batch.size if span else batch.size + 7 & -8, bucket(batch.rows), span
    rows = batch.ragged, batch.order is None, inputs.packed, inputs.shared
    return recording_of(program, form, (*sizes, *rows, low_bits, accumulate))


def _workspace_bytes(
    task: Task, size: int, steps: int, rows: int, backward: bool, is_dense: bool, retain: bool
) -> int:
    """For the form of a call that needs the most."""
    program = program_of(task)
    span = program.span(backward, task.mask, size, steps) if is_dense else 0
    form = Form(backward, True, True, span > 0, copies_y=True, one_step=is_dense and steps == 1)
    if backward:
        form = form._replace(copies_dx=True, dw_itemsize=task.dtype.itemsize, retain=retain)
    return recording_of(
        program, form, Setting(size if span else planning.padded(size), bucket(rows), span, not is_dense)
    ).workspace_bytes(steps, rows)


def _plans(program: Program, size: int) -> list[planning.Plan | planning.TiledPlan]:
    """Of the top layer, for each pass."""
    passes = (False, True)[: 1 + (program.task.mode == "train")]
    problems = [(-1, backward, program.task.mask, size) for backward in passes]
    return [plan for each in problems if (plan := program.tiled_plan(*each, True) or program.plan(*each))]


def _step_microseconds(program: Program, size: int) -> float:
    """On the high side, for the slowest layer."""
    if not program.obstacle:
        return max(plan.step_time for plan in _plans(program, size))
    loops = {layer.time_loop for layer in program.layers}
    return max(cast(Staged, loop).step_microseconds(size * program.strands, program) for loop in loops)


def _in_tape(memory: Memory, tape: Buffer, batch: Batch, task: Task, binding: Binding, dtype: Any) -> Array:
    """(E, D, capacity, ·)."""
    capacity = planning.padded(batch.rows, ROW_MULTIPLE)
    start = binding.place.fixed + binding.place.per_row * capacity
    end = start + task.members * task.spec.directions * capacity * binding.row_bytes
    return memory.array(tape)[start:end].view(dtype).reshape(task.members, task.spec.directions, capacity, -1)


def _traced(recording: Recording, memory: Memory, tape: Buffer, batch: Batch) -> list[list[list[Array]]]:
    task, join = recording.program.task, _arrays.namespace_on(recording.program.task.device).concatenate
    found: list[list[list[Array]]] = [[] for _ in range(task.members)]
    for placed in recording.layout.layers:
        whole = _in_tape(memory, tape, batch, task, placed.bindings["traced"], task.wide_dtype)
        for member, direction in np.ndindex(whole.shape[:2]):
            values, parts = whole[member, direction, : batch.rows], placed.layer.time_loop.traced()
            found[member].append([join([values[:, a : a + n] for a, n in each], axis=1) for each in parts])
    return found


def _truncated_flags(
    recording: Recording, memory: Memory, tape: Buffer, batch: Batch, steps: int
) -> list[Buffer]:
    """The flags inside each sequence's window, and `States.whole`. Truncation has one direction."""
    task, xp = recording.program.task, _arrays.namespace_on(recording.program.task.device)
    flags = xp.full((task.members, planning.padded(batch.rows, ROW_MULTIPLE)), _UNMASKED, np.uint32)
    if task.mask or task.reset:
        flags[...] = _in_tape(memory, tape, batch, task, recording.layout.flags, np.uint32)[:, 0, :, 0]
    whole = xp.empty((task.members, batch.size), bool)
    for member, own in enumerate(flags[:, : batch.rows]):
        inside, whole[member] = truncation.window(task, batch, (own & _UNMASKED) != 0, steps)
        own *= inside
    return [memory.adopt(flags), memory.adopt(whole)]
