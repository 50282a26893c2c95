"""The compiled back end for the CPU: a cell's graph becomes vector code, through LLVM.

From the caller down:

    layer, sums        a pass over one layer, and the way from its sums to dw
    direct, stepper    short ways for plain inference, and for one step of a `Stream`
    launch, division   a kernel's arguments and scratch memory, and which thread does what
    kernels, program   what a kernel does. `loops` says what it starts from, `schedule` makes its
                       operations, and `sources` says how it reads the parameters
    native             the IR of the kernels and of the routines that they share, and the compiler
    runtime            those routines loaded, and the helper threads
"""

import dataclasses
import functools
import importlib.util
import platform
import sys
from typing import Any

import numpy as np

from cuprnn import _limits
from cuprnn._compiler import precision
from cuprnn._compiler.cuts import has_more_pieces
from cuprnn._errors import Unavailable
from cuprnn.backends import jit, stack
from cuprnn.backends.batch import Batch
from cuprnn.backends.cpu import direct, division, kernels, launch, layer, loops, program, runtime
from cuprnn.backends.cpu.stepper import Stepper
from cuprnn.backends.interface import Memory, Rates, Saved, Task
from cuprnn.backends.legacy import Buffer, Inputs, Outputs
from cuprnn.backends.problem import Cotangents, Gradients, Problem, Results, TapeLayout
from cuprnn.backends.rows import RowBackend
from cuprnn.spec import Spec, steps_of

_CACHES = (
    loops.for_kernel,
    kernels.compiled,
    kernels.forward,
    kernels.backward,
    launch.launch_of,
    direct.launches_for,
)


@functools.lru_cache(maxsize=1024)
def _why_flushed(task: Task) -> str | None:
    if any(precision.has_denormal(step, task.wide_dtype) for step in steps_of(task.spec)):
        least = np.finfo(task.wide_dtype).tiny
        return f"it flushes numbers below {least:.3g} to zero, and the step names one; write a larger number"
    return None


class Cpu(RowBackend):
    name = "cpu"

    def refusal(self, task: Task, size: int, steps: int) -> str | None:
        return _why_not_here() or _why_not_compiled(task.spec) or _why_flushed(task)

    def describe(self, task: Task, batch: Batch) -> str:
        first = program.Forward(kernels.loop_of(task, 0), kernels.form_of(task))
        threads, parts, by_units = division.threads_for(
            kernels.cost_of(first), batch.size, batch.rows, task.spec.directions, runtime.allowed_threads()
        )
        over = "units" if by_units else "sequences" if parts > 1 else "directions"
        where = f"{threads} threads, over {over}" if threads > 1 else "1 thread"
        outside = "go to BLAS" if first.uses_blas else "run beside it, chunk by chunk"
        return f"a native time loop in {jit.host().instructions} on {where}; the GEMMs outside it {outside}"

    def working_bytes(self, task: Task, batch: Batch) -> int:
        spec, loop, passes = task.spec, kernels.loop_of(task, 0), 1 + (task.mode == "train")
        widths = spec.directions * task.state_sizes[0] * min(spec.num_layers, 2)
        if loops.uses_blas(loop):
            widths += spec.directions * sum(feed.width for feed in loop.feeds)
        packed = spec.directions * sum(leaf.shape[0] * leaf.width for leaf in loop.parameters)
        return passes * (batch.rows * widths + packed) * task.wide_dtype.itemsize

    def layer_tape(self, task: Task, layer: int) -> TapeLayout:
        spec, width = task.spec, program.tape_width(kernels.loop_of(task, layer))
        layout: TapeLayout = {("x", layer): (spec.layer_input_size(layer), task.dtype)} if layer else {}
        return layout | {("loop", layer, each): (width, task.wide_dtype) for each in range(spec.directions)}

    def forward(
        self, task: Task, rates: Rates, memory: Memory, inputs: Inputs, outputs: Outputs, tape: Buffer | None
    ) -> Saved:
        batch = inputs.batch
        if batch.dense and (launches := direct.launches_for(task, batch, runtime.allowed_threads())):
            memory.call(direct.infer, launches, memory, inputs, outputs)
            return Saved(self.name, ())
        return super().forward(task, rates, memory, inputs, outputs, tape)

    def run_forward(self, problem: Problem) -> Results:
        with np.errstate(all="ignore"):  # as on the other back ends, only the results show a NaN
            y, states, traced = stack.forward(_widened(problem), layer.forward, layer.drop)
        return Results(y, states, [each for own in traced for each in own] or None)

    def run_backward(self, problem: Problem, saved: Any, cotangents: Cotangents) -> Gradients:
        with np.errstate(all="ignore"):
            return stack.backward(_widened(problem), None, cotangents, layer.backward, layer.drop)

    def old_stepper(self, task: Task, rates: Rates, inputs: Inputs) -> Stepper | str:
        if any(loops.uses_blas(task.loop(index)) for index in range(task.spec.num_layers)):
            return "its input GEMMs go to BLAS"
        return Stepper(task, rates, inputs) if inputs.batch.size else "there is no sequence"

    def cache_entries(self) -> int:
        return kernels.compiled.cache_info().currsize

    def clear_cache(self) -> None:
        for cache in (*_CACHES, self._layout):
            cache.cache_clear()
        runtime.Scratch.spare.clear()


BACKEND = Cpu()


def _widened(problem: Problem) -> Problem:
    wide = problem.task.wide_dtype
    return problem if problem.w.dtype == wide else dataclasses.replace(problem, w=problem.w.to(dtype=wide))


@functools.lru_cache(maxsize=256)
def _why_not_compiled(spec: Spec) -> str | None:
    if any(has_more_pieces(step.new_states, _limits.CPU_PIECES) for step in steps_of(spec)):
        return f"its slices and shifts cut the step into more than {_limits.CPU_PIECES:,} operations"
    return None


@functools.cache
def _why_not_here() -> str | None:
    if platform.machine().lower() not in ("x86_64", "amd64", "aarch64", "arm64") or sys.maxsize < 1 << 32:
        return "it has code only for x86-64 and AArch64"
    if not importlib.util.find_spec("llvmlite"):
        return "it needs llvmlite, which is not installed"
    try:
        jit.check()
    except Unavailable as error:
        return str(error)
    return None
