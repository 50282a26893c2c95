"""In inference the lower layers write their y into the caller's, which the top layer has not reached yet."""

from cuprnn.backends.passes.ir import Buffer, Pass, walk


def in_callers_y(old: Pass) -> Pass:
    """A layer's input GEMM must have read x by the time that its loop writes y: so it cannot be inside."""
    loops = [op for op in old.ops if op.kind == "time_loop"]
    callers = old.arguments.get("y")
    new = dict[Buffer, Buffer]()
    if old.task.mode == "train" or not loops or loops[-1].writes["y"] is not callers:
        return old
    inputs = {op.reads.get("x") for op in walk(old.ops) if op.kind == "input_gemm"}
    for lower, upper in zip(loops[-2::-1], loops[::-1], strict=False):
        y, is_overwritten = lower.writes["y"], new.get(upper.writes["y"], upper.writes["y"]) is callers
        fits = (y.home, y.row_bytes, y.padding) == ("workspace", callers.row_bytes, 0)
        if fits and y in inputs and not (upper.inner and is_overwritten):
            new[y] = callers
    return old.renamed(new)
