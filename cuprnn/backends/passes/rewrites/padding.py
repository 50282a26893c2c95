"""Rows of x, y and their gradients get a pitch that a library's GEMMs are quick on."""

from dataclasses import replace

from cuprnn.backends.passes.ir import MOVES, Pass


def with_padding(old: Pass, multiple: int) -> Pass:
    """Whatever writes such a buffer fills the padding with zeros. The caller's keep their form."""
    moves = [op for op in (*old.forward, *old.backward) if op.kind in MOVES and "target" in op.writes]
    ends = {each for op in moves for each in (op.reads["source"], op.writes["target"])}
    own = (each for each in ends if each.home != "caller")
    return old.renamed({each: replace(each, padding=-each.width % multiple) for each in own})
