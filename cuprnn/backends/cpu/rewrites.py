"""The shared pass as this back end runs it."""

from dataclasses import replace

from cuprnn._arrays import DType
from cuprnn._cache import cached
from cuprnn._compiler.graph import kind_of
from cuprnn._compiler.tape import taped
from cuprnn.backends.cpu import loop_nest, loops
from cuprnn.backends.interface import Signature, Task
from cuprnn.backends.passes.build import build
from cuprnn.backends.passes.ir import Buffer, Op, Pass, buffers_of
from cuprnn.backends.passes.rewrites import gemms_inside, without_copies


@cached()
def pass_of(task: Task, signature: Signature, is_dense: bool) -> Pass:
    def saved_row(layer: int) -> tuple[int, DType]:
        return sum(node.width for node in taped(loops.for_kernel(task.loop(layer)))), task.wide_dtype

    inside = [layer for layer in range(task.spec.num_layers) if not loops.uses_blas(task.loop(layer))]
    lean = without_copies(_widened(build(task, signature, is_dense, saved_row)), clears_masked=False)
    return _with_fewer_gradients(gemms_inside(lean, ("input_gemm", "dx_gemm", "dw_gemm"), inside))


def _widened(old: Pass) -> Pass:
    """Only the caller's buffers stay in a half type, so the copies from and to them do the casts."""
    task, w = old.task, old.arguments.get("w")
    if task.dtype == task.wide_dtype:
        return old
    if w and w.dtype == task.dtype:
        joined = replace(w, name="joined", home="workspace")
        old = old.renamed({w: joined})
        old = old.with_ops([Op("join", 0, {"w": w}, {"w": joined}), *old.ops])
    own = [each for each in buffers_of([*old.forward, *old.backward]) if each.home != "caller"]
    return old.renamed(
        {each: replace(each, dtype=task.wide_dtype) for each in own if each.dtype == task.dtype}
    )


def _with_fewer_gradients(old: Pass) -> Pass:
    """Equal gradients share a buffer. Beside GEMMs inside the loop, those that nobody reads need none."""
    new: dict[Buffer, Buffer] = {}
    for op in (op for op in old.ops if op.kind == "time_loop_backward"):
        nest = loop_nest.nest_for(old, op.layer)
        new |= {op.writes[role]: op.writes[first] for role, first in nest.aliases.items()}
        if not nest.uses_blas:
            gradients = (each for role, each in op.writes.items() if kind_of(role) != "last")
            new |= {each: replace(each, home="chip") for each in gradients}
    return old.renamed(new)
