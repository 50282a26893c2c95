"""A copy that changes nothing goes, and its two buffers become one."""

from collections.abc import Container
from dataclasses import replace

from cuprnn.backends.passes.ir import MOVES, Buffer, Op, Pass


def without_copies(old: Pass, pinned: Container[str] = (), clears_masked: bool = True) -> Pass:
    """It looks at the moves, and at a `join`.

    Args:
        pinned: The caller's buffers that a back end cannot work in, and so still needs a copy of.
        clears_masked: Masked rows of x must become zeros, or their NaN would reach dw.
    """
    new: dict[Buffer, Buffer] = {}

    def rewritten(op: Op) -> list[Op]:
        if op.kind not in (*MOVES, "join") or (op.kind == "pack" and "target" not in op.writes):
            return [op]
        source = op.reads["w" if op.kind == "join" else "source"]
        target = op.writes["w" if op.kind == "join" else "target"]
        if source.name in pinned or target.name in pinned or not _are_alike(source, target):
            return [op]
        if _changes_values(old, op) or (clears_masked and "mask" in op.reads):
            return [op]
        callers = [each for each in (source, target) if each.home == "caller"]
        new[source] = new[target] = callers[0] if callers else replace(source, home=target.home)
        return [op._replace(writes={"flags": op.writes["flags"]})] if "flags" in op.writes else []

    forward = tuple(each for op in old.forward for each in rewritten(op))
    backward = tuple(each for op in old.backward for each in rewritten(op))
    return old._replace(forward=forward, backward=backward).renamed(new)


def _changes_values(old: Pass, op: Op) -> bool:
    task, spec = old.task, old.task.spec
    if op.kind in ("merge", "split"):
        return spec.layer_merge(op.layer) != "concat" or task.drops_after(op.layer)
    return op.kind == "unpack" and op.writes["target"].shared and task.members > 1


def _are_alike(first: Buffer, second: Buffer) -> bool:
    if any(each.blocks > 1 and each.padding for each in (first, second)):  # it has gaps
        return False
    return (first.rows, first.dtype, first.row_bytes) == (second.rows, second.dtype, second.row_bytes)
