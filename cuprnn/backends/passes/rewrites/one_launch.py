"""All layers become one operation, for a kernel or a library that runs a whole stack."""

from cuprnn.backends.passes.ir import MOVES, Op, Pass

_AROUND = ("join", "learned", "truncate")


def as_one_launch(old: Pass) -> Pass:
    """The copies from and to the caller's buffers stay outside."""

    def is_move(op: Op, role: str) -> bool:
        end = {**op.reads, **op.writes}.get(role)
        return op.kind in MOVES and end is not None and end.home == "caller"

    before = [op for op in old.ops if op.kind in _AROUND or is_move(op, "source")]
    after = [op for op in old.ops if is_move(op, "target")]
    outside = set(map(id, before + after))
    inner = [op for op in old.ops if id(op) not in outside]
    return old.with_ops([*before, Op("one_launch", inner=tuple(inner)), *after])
