"""The compiled back end for the CPU: a cell's graph becomes vector code, through LLVM.

From the caller down:

    executable             runs a pass's commands for a call, or for one step of a `Stream`
    slices                 a large ensemble, some members at a time
    rewrites               the shared pass as it runs here
    lowering, builder      each operation as commands, whose addresses and sizes come at run time
    time_loop, gradients   the commands of a time loop, and the way from its sums to dw
    scan                   those of a scan. `recurrence` has what the two share
    division               which thread does what
    loop_nest              what a loop's kernel does. `loops` says what it starts from, `schedule` orders it
    scan_plan              what a scan's kernel does
    native                 the IR of the kernels and of the routines that they share
    runtime                those loaded, the helper threads and the workspace
"""

import functools
import importlib.util
import platform
import sys
from collections.abc import Sequence

import numpy as np

from cuprnn._arrays import Array
from cuprnn._cache import cached
from cuprnn._compiler import precision
from cuprnn._errors import Unavailable
from cuprnn.backends import jit
from cuprnn.backends.batch import Bucket
from cuprnn.backends.cpu import division, loops, slices
from cuprnn.backends.cpu.executable import Stepper, executable_for
from cuprnn.backends.cpu.rewrites import is_scan, pass_of
from cuprnn.backends.interface import Executable, Scalars, Signature, Task
from cuprnn.backends.passes import place
from cuprnn.backends.passes.build import fullest
from cuprnn.spec import steps_of


class Cpu:
    """A `Backend`."""

    def refusal(self, task: Task, size: int, steps: int) -> str | None:
        return _why_not_here() or _why_flushed(task)

    def prepare(self, task: Task, signature: Signature, bucket: Bucket) -> Executable:
        make = slices.InSlices if task.members > slices.MOST_MEMBERS else executable_for
        return make(task, signature, division.coarser(bucket))

    def tape_bytes(self, task: Task, size: int, steps: int, rows: int) -> int:
        count, first = slices.sliced(task)
        return count * place.most_bytes(place.tape_of(pass_of(first, fullest(first), False)), rows)

    def stepper(
        self, task: Task, scalars: Scalars, w: Array, states: Sequence[Array], exact_h: Array | None
    ) -> Stepper | str:
        if task.members > slices.MOST_MEMBERS:
            return "it takes so large an ensemble in slices"
        layers = () if is_scan(task) else range(task.spec.num_layers)
        if any(loops.uses_blas(task.loop(index)) for index in layers):
            return "its input GEMMs go to BLAS"
        return Stepper(task, scalars, w, states, exact_h) if states[0].shape[-2] else "there is no sequence"


BACKEND = Cpu()


@cached(1024)
def _why_flushed(task: Task) -> str | None:
    if any(precision.has_denormal(step, task.wide_dtype) for step in steps_of(task.spec)):
        least = np.finfo(task.wide_dtype).tiny
        return f"it flushes numbers below {least:.3g} to zero, and the step names one; write a larger number"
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
