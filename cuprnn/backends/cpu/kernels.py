"""`Kernel`: a loop nest in machine code."""

from collections.abc import Hashable

from cuprnn._cache import cached
from cuprnn._compiler import graph
from cuprnn._compiler.loop import Loop
from cuprnn.backends import jit
from cuprnn.backends.cpu import loops, runtime
from cuprnn.backends.cpu.division import Cost
from cuprnn.backends.cpu.loop_nest import Backward, DataLayout, Forward, LoopNest
from cuprnn.backends.cpu.native.kernel import Writer
from cuprnn.backends.cpu.schedule import Gemm, Map
from cuprnn.backends.interface import Task
from cuprnn.backends.passes.ir import Pass

_OPERATION_COST = 8  # an element-wise operation takes about as long as so many of a GEMM's multiply-adds


class Kernel:
    """Attributes:
    address: Of the function.
    slots: The names of its arguments.
    constants: Those that are the same in every call.
    """

    def __init__(self, nest: LoopNest) -> None:
        library, writer = runtime.library_for(nest.layout.itemsize), Writer(nest, jit.host())
        self._code, self.slots = jit.Code(writer.text), writer.slots
        self.address = self._code.address("kernel")
        functions = [name for name in self.slots if isinstance(name, tuple) and name[0] == "function"]
        self.constants: dict[Hashable, int] = {"gemm": library.gemm, "add_rows": library.add_rows}
        self.constants |= {name: jit.c_function(name[1]) for name in functions}


compiled = cached()(Kernel)


def nest_for(described: Pass, layer: int) -> LoopNest:
    task, signature = described.task, described.signature
    layout = DataLayout(task.wide_dtype.itemsize, task.spec.directions)
    return _nest(loop_of(task, layer), layout, signature.backward, signature.truncates and not task.mask)


@cached()
def _nest(loop: Loop, layout: DataLayout, is_backward: bool, masked: bool) -> LoopNest:
    """Equal layers share one, and so a kernel."""
    return Backward(loop, layout, masked) if is_backward else Forward(loop, layout)


def loop_of(task: Task, layer: int) -> Loop:
    return loops.for_kernel(task.loop(layer))


@cached()
def cost_of(nest: LoopNest) -> Cost:
    def size(matrices: list[graph.Node]) -> int:
        return sum(matrix.shape[0] * nest.layout.padded(matrix.width) for matrix in matrices)

    in_loop = size([each.matrix for each in nest.loop_body if isinstance(each, Gemm)])
    outside = size([each.matrix for each in (*nest.ahead, *nest.behind)])
    outside += size([each.value for each in nest.matrix_gradients])
    maps = [each for each in nest.loop_body if isinstance(each, Map)]
    operations = sum(
        nest.layout.padded(each.width) * len(graph.walk([store.value for store in each.stores], each.sources))
        for each in maps
    )
    itemsize = nest.layout.itemsize
    row = (in_loop + outside + _OPERATION_COST * operations) * itemsize // 4
    return Cost(row, in_loop * itemsize, outside * itemsize, nest.chunk.width * itemsize)
