"""The compiled back end for the CPU: a cell's graph becomes vector code, through LLVM.

layer, stepper     a pass over one layer, and one step of a `Stream`
launch, division   a kernel's arguments and packed weights, and which thread does what
program            what a kernel does: `tape` says what it keeps, `pieces` and `schedule` make its loops
native             the IR of the kernels and of the shared routines, and the compiler
runtime            helper threads and scratch memory
"""

import functools
import importlib.util
import platform
from typing import Any

import numpy as np

from cuprnn._errors import Unavailable
from cuprnn.backends import stack
from cuprnn.backends.batch import Batch
from cuprnn.backends.cpu import division, kernels, launch, layer, program, runtime
from cuprnn.backends.cpu.native import jit
from cuprnn.backends.cpu.stepper import Stepper
from cuprnn.backends.interface import Inputs, Rates, Task
from cuprnn.backends.problem import Cotangents, Gradients, Problem, Results, TapeLayout
from cuprnn.backends.rows import RowBackend

_KERNEL_CACHES = kernels.forward_kernel, kernels.backward_kernel
_OTHER_CACHES = (
    layer.forward_kernel,
    layer.backward_kernel,
    layer._gradient_graph,
    launch.layout_of,
    division.divide,
)


class Cpu(RowBackend):
    name = "cpu"

    def refusal(self, task: Task, size: int, steps: int) -> str | None:
        return _missing()

    def describe(self, task: Task, size: int, steps: int) -> str:
        try:
            instructions = jit.host().instructions
        except Unavailable as error:
            return str(error)
        first = program.Forward(task.loop(0), layer.form_of(task))
        threads, parts, by_units = division.threads_for(
            kernels.cost_of(first), size, size * steps, task.spec.directions, runtime.allowed_threads()
        )
        over = "units" if by_units else "sequences" if parts > 1 else "directions"
        return (
            f"a native time loop in {instructions} on {f'{threads} threads, over {over}' if threads > 1 else '1 thread'}; "
            f"the GEMMs outside it {'run beside it, chunk by chunk' if first.takes_x else 'go to BLAS'}"
        )

    def working_bytes(self, task: Task, batch: Batch) -> int:
        spec, loop, passes = task.spec, task.loop(0), 1 + (task.mode == "train")
        widths = passes * spec.directions * task.state_sizes[0] * min(spec.num_layers, 2)
        if not program.takes_x(loop):
            widths += passes * spec.directions * sum(feed.width for feed in loop.feeds)
        packed = sum(leaf.shape[0] * leaf.width for leaf in loop.parameters) * spec.directions
        return (batch.rows * widths + passes * packed) * task.wide_dtype.itemsize

    def stepper(self, task: Task, rates: Rates, inputs: Inputs) -> Stepper | str:
        return Stepper(task, rates, inputs) if inputs.batch.size else "there is no sequence"

    def layer_tape(self, task: Task, index: int) -> TapeLayout:
        spec, width = task.spec, program.tape_width(task.loop(index))
        layout: TapeLayout = {("x", index): (spec.layer_input_size(index), task.dtype)} if index else {}
        return layout | {("loop", index, each): (width, task.wide_dtype) for each in range(spec.directions)}

    def run_forward(self, problem: Problem) -> Results:
        with np.errstate(all="ignore"):  # only the results show a NaN
            y, states, traced = stack.forward(problem, layer.forward)
        return Results(y, states, [each for own in traced for each in own] or None)

    def run_backward(self, problem: Problem, saved: Any, cotangents: Cotangents) -> Gradients:
        with np.errstate(all="ignore"):
            return stack.backward(problem, None, cotangents, layer.backward)

    def cache_entries(self) -> int:
        return sum(cache.cache_info().currsize for cache in _KERNEL_CACHES)

    def clear_cache(self) -> None:
        for cache in (*_KERNEL_CACHES, *_OTHER_CACHES):
            cache.cache_clear()
        runtime.free_scratch()


BACKEND = Cpu()


@functools.cache
def _missing() -> str | None:
    if platform.machine().lower() not in ("x86_64", "amd64", "aarch64", "arm64"):
        return f"it has code for x86-64 and AArch64, and this is {platform.machine()}"
    return None if importlib.util.find_spec("llvmlite") else "it needs llvmlite, which is not installed"
