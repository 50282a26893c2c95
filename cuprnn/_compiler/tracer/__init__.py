"""Runs a cell's `step` on stand-ins for arrays, and gives a `Step`.

    recording     the run itself, the checks around it, and the errors with the user's line
    verification  whether one run can stand for all; `surroundings` finds what else the step reads,
                  from the names in its `bytecode`
    traced        the stand-in, which hands NumPy's functions to the modules below
    dtypes        the stand-in's dtype, on which a trace must not depend
    elementwise   ufuncs, `where`, `clip` and casts, by the graphs in `formulas`
    structure     indexing, joining and reshaping
    contraction   reductions and matrix products

What the stand-in cannot do as NumPy does raises `TraceError`.
"""

from cuprnn._compiler.tracer import contraction, elementwise, structure  # noqa: F401 (they register)
from cuprnn._compiler.tracer.recording import record
from cuprnn._compiler.tracer.verification import trace

__all__ = ["record", "trace"]
