"""Rows of x, y and their gradients get a pitch that a library's GEMMs are quick on."""

from dataclasses import replace

from cuprnn._compiler.graph import kind_of
from cuprnn.backends.passes.ir import MOVES, Pass


def with_padding(old: Pass, multiple: int) -> Pass:
    """Whatever writes such a buffer fills the padding with zeros. The caller's keep their form."""
    ops = *old.forward, *old.backward
    moves = [op for op in ops if op.kind in MOVES and "target" in op.writes]
    # No GEMM reads an output.
    outputs = {
        each for op in ops for role, each in {**op.reads, **op.writes}.items() if kind_of(role) == "output"
    }
    ends = {each for op in moves for each in (op.reads["source"], op.writes["target"])}
    ends |= {op.writes["target"] for op in ops if op.kind == "append"}
    ends |= {op.reads["source"] for op in ops if op.kind == "detach"}
    own = (each for each in ends - outputs if each.home != "caller")
    return old.renamed({each: replace(each, padding=-each.width % multiple) for each in own})
