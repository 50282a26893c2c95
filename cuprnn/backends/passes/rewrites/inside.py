"""GEMMs move into their layer's time loop, so that what passes between them never reaches memory."""

from collections.abc import Collection, Container
from dataclasses import replace

from cuprnn._compiler.graph import kind_of
from cuprnn.backends.passes.ir import LOOPS, Op, Pass


def gemms_inside(old: Pass, kinds: Container[str], layers: Collection[int]) -> Pass:
    """`kinds` may hold "input_gemm", "dx_gemm" and "dw_gemm"."""
    moved: dict[int, list[Op]] = {layer: [] for layer in layers}
    ops: list[Op] = []
    for op in old.ops:
        (moved[op.layer] if op.kind in kinds and op.layer in moved else ops).append(op)
    ops = [op._replace(inner=(*op.inner, *moved.get(op.layer, ()))) if op.kind in LOOPS else op for op in ops]

    outside = {each for op in ops if op.kind not in LOOPS for each in op.buffers}
    between = {
        each
        for loop in ops
        for inner in loop.inner
        for role, each in (inner.writes if inner.kind == "input_gemm" else inner.reads).items()
        if kind_of(role) in ("feed", "dfeed", "dvector", "operand", "dproduct")
    }
    return old.with_ops(ops).renamed({each: replace(each, home="chip") for each in between - outside})
