"""Backward writes a layer's dx over its x on the tape, once dW has been summed."""

from collections.abc import Container

from cuprnn.backends.passes.ir import Buffer, Pass


def dx_over_x(old: Pass, layers: Container[int]) -> Pass:
    """The tape must not be retained. In these `layers` dx must not depend on x."""
    ops, new = list(old.backward), dict[Buffer, Buffer]()
    for op in (op for op in old.backward if op.kind == "dx_gemm" and op.layer in layers):
        x, dx = op.reads["x"], op.writes["dx"]
        if (x.home, dx.home, x.row_bytes) == ("tape", "workspace", dx.row_bytes):
            new[dx] = x
            last = max(index for index, each in enumerate(ops) if x in each.buffers)
            ops.insert(last, ops.pop(ops.index(op)))
    return old._replace(backward=tuple(ops)).renamed(new)
