"""The shared pass as this back end runs it."""

from dataclasses import replace

from cuprnn._arrays import DType
from cuprnn._cache import cached
from cuprnn._compiler.cuts import has_more_pieces
from cuprnn._compiler.graph import kind_of, walk
from cuprnn._compiler.tape import taped
from cuprnn.backends.cpu import loop_nest, loops
from cuprnn.backends.cpu.scan_plan import elements
from cuprnn.backends.interface import Signature, Task
from cuprnn.backends.passes.build import build
from cuprnn.backends.passes.ir import Buffer, Op, Pass, buffers_of
from cuprnn.backends.passes.rewrites import gemms_inside, without_copies
from cuprnn.spec import Spec, steps_of

# Beyond so many pieces, and so many more for each operation, a scan compiles and runs faster.
_MOST_PIECES, _PIECES_EACH = 1500, 5


@cached()
def pass_of(task: Task, signature: Signature, is_dense: bool) -> Pass:
    as_scan = is_scan(task)

    def saved_row(layer: int) -> tuple[int, DType]:
        nodes = task.scan(layer).tape.values() if as_scan else taped(loops.for_kernel(task.loop(layer)))
        return sum(elements(node.shape, task.sizes) for node in nodes), task.wide_dtype

    lean = without_copies(_widened(build(task, signature, is_dense, saved_row, as_scan)), clears_masked=False)
    if as_scan:
        return lean
    inside = [layer for layer in range(task.spec.num_layers) if not loops.uses_blas(task.loop(layer))]
    return _with_fewer_gradients(gemms_inside(lean, ("input_gemm", "dx_gemm", "dw_gemm"), inside))


def is_scan(task: Task) -> bool:
    return task.needs_scan or _has_many_pieces(task.spec)


@cached()
def _has_many_pieces(spec: Spec) -> bool:
    """A time loop has code for each piece that slices and shifts cut a value into."""
    roots = [step.new_states for step in steps_of(spec)]
    return any(has_more_pieces(each, _MOST_PIECES + _PIECES_EACH * len(walk(each))) for each in roots)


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
