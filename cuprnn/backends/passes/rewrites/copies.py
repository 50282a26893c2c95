"""A copy that changes nothing goes, and its two buffers become one."""

from collections.abc import Container
from dataclasses import replace

from cuprnn.backends.passes.ir import MOVES, Buffer, Op, Pass


def without_copies(old: Pass, pinned: Container[str] = (), clears_masked: bool = True) -> Pass:
    """Args:
    pinned: The caller's buffers that a back end cannot work in, and so still needs a copy of.
    clears_masked: Masked rows of x must become zeros, or their NaN would reach dw.
    """
    new: dict[Buffer, Buffer] = {}

    def rewritten(op: Op) -> list[Op]:
        if op.kind not in (*MOVES, "join"):
            return [op]
        source, target = (
            (op.reads["w"], op.writes["w"])
            if op.kind == "join"
            else (op.reads["source"], op.writes["target"])
        )
        if (
            source.name in pinned
            or target.name in pinned
            or _changes_values(old, op)
            or (clears_masked and "mask" in op.reads)
            or not _are_alike(source, target)
        ):
            return [op]
        callers = [each for each in (source, target) if each.home == "caller"]
        new[source] = new[target] = callers[0] if callers else replace(source, home=target.home)
        return [op._replace(writes={"flags": op.writes["flags"]})] if "flags" in op.writes else []

    forward, backward = (
        tuple(each for op in ops for each in rewritten(op)) for ops in (old.forward, old.backward)
    )
    return old._replace(forward=forward, backward=backward).renamed(new)


def _changes_values(old: Pass, op: Op) -> bool:
    task, spec = old.task, old.task.spec
    if op.kind in ("merge", "split"):
        return spec.layer_merge(op.layer) != "concat" or task.drops_after(op.layer)
    return op.kind == "unpack" and op.writes["target"].shared and task.members > 1


def _are_alike(first: Buffer, second: Buffer) -> bool:
    has_gaps = any(each.blocks > 1 and each.padding for each in (first, second))
    return (first.rows, first.dtype, first.row_bytes) == (
        second.rows,
        second.dtype,
        second.row_bytes,
    ) and not has_gaps
