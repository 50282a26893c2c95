"""`Kernel`: a program in machine code, with what a call needs to know of it."""

import functools
from collections.abc import Hashable
from typing import Any

from cuprnn._compiler import graph
from cuprnn._compiler.loop import Loop
from cuprnn.backends import jit
from cuprnn.backends.cpu import loops, runtime
from cuprnn.backends.cpu.division import Cost
from cuprnn.backends.cpu.native.kernel import Writer
from cuprnn.backends.cpu.program import Backward, Form, Forward, Program
from cuprnn.backends.cpu.schedule import Gemm, Map
from cuprnn.backends.interface import Task

_OPERATION_COST = 8  # an element-wise operation takes about as long as so many of a GEMM's multiply-adds


class Kernel:
    """Attributes:
    address: Of the function.
    slots: The names of its arguments.
    constants: Those that are the same in every call.
    purposes: Of its random numbers.
    """

    def __init__(self, program: Program) -> None:
        self.program, self.cost = program, cost_of(program)
        self.library = runtime.library_for(program.form.itemsize)
        writer = Writer(program, jit.host())
        self._code, self.slots = jit.Code(writer.text), writer.slots
        self.address = self._code.address("kernel")
        pairs = [name for name in self.slots if isinstance(name, tuple)]
        self.purposes = [purpose for kind, purpose in pairs if kind == "stream"]
        self.constants: dict[Hashable, int] = {"gemm": self.library.gemm, "add_rows": self.library.add_rows}
        self.constants |= {name: jit.c_function(name[1]) for name in pairs if name[0] == "function"}


@functools.lru_cache(maxsize=256)
def forward(task: Task, layer: int) -> Kernel:
    return compiled(Forward, loop_of(task, layer), form_of(task))


@functools.lru_cache(maxsize=256)
def backward(task: Task, layer: int, masked: bool) -> Kernel:
    return compiled(Backward, loop_of(task, layer), form_of(task), masked)


@functools.lru_cache(maxsize=256)
def compiled(kind: type[Program], loop: Loop, *arguments: Any) -> Kernel:
    """Equal layers share a kernel."""
    return Kernel(kind(loop, *arguments))


def loop_of(task: Task, layer: int) -> Loop:
    return loops.for_kernel(task.loop(layer))


def form_of(task: Task) -> Form:
    return Form(task.wide_dtype.itemsize, task.spec.directions)


def cost_of(program: Program) -> Cost:
    def size(matrices: list[graph.Node]) -> int:
        return sum(matrix.shape[0] * program.form.padded(matrix.width) for matrix in matrices)

    in_loop = size([each.matrix for each in program.loop_body if isinstance(each, Gemm)])
    outside = size([each.matrix for each in (*program.ahead, *program.behind)])
    outside += size([each.value for each in program.matrix_gradients])
    maps = [each for each in program.loop_body if isinstance(each, Map)]
    operations = sum(
        program.form.padded(each.width)
        * len(graph.walk([store.value for store in each.stores], each.sources))
        for each in maps
    )
    itemsize = program.form.itemsize
    row = (in_loop + outside + _OPERATION_COST * operations) * itemsize // 4
    return Cost(row, in_loop * itemsize, outside * itemsize, program.chunk.width * itemsize)
