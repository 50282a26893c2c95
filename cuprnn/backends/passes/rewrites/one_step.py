"""With T = 1 the recurrent GEMM leaves the loop, so that the matrix need not be laid out on chip."""

from collections.abc import Iterator

from cuprnn._compiler.graph import ROWS
from cuprnn.backends.passes.ir import Buffer, Op, Pass, Roles


def recurrent_gemm_outside(old: Pass) -> Pass:
    """For a dense batch of one step, and a step whose only GEMM is of h itself."""
    task = old.task

    def rewritten(op: Op) -> Iterator[Op]:
        if op.kind == "time_loop":
            (node,) = task.loop(op.layer).products
            name, directions = f"product_l{op.layer}", task.spec.directions
            product = Buffer(name, ROWS, node.width, task.wide_dtype, copies=directions)
            reads: Roles = {role: each for role, each in op.reads.items() if role in (("first", 0), "w")}
            yield Op("recurrent_gemm", op.layer, reads, {"product": product})
            op = op._replace(reads={**op.reads, "product": product})
        yield op
        if op.kind == "time_loop_backward" and ("last", 0) in op.writes:
            reads = {("dproduct", 0): op.writes["dproduct", 0], "w": op.reads["w"]}
            yield Op("dh_gemm", op.layer, reads, {("last", 0): op.writes["last", 0]})

    return old.with_ops(each for op in old.ops for each in rewritten(op))
