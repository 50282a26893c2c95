"""Runs a cell's `step` on stand-ins for arrays, and gives a `Step`.

    recording     the run itself, and the errors with the user's line; `declarations` checks the shapes
    verification  whether one run can stand for all; `surroundings` finds what else the step reads,
                  from the names in its `bytecode`
    traced        the stand-in, which hands NumPy's functions to the modules below
    dtypes        the stand-in's dtype, on which a trace must not depend
    elementwise   ufuncs, `where`, `clip` and casts, by the graphs in `formulas`
    indexing      views and look-ups, of which `structure` makes NumPy's other ways to rearrange
    reductions    sums, extremes, their running forms, and sorting
    contraction   products
    creation      new values

What the stand-in cannot do as NumPy does raises `TraceError`.
"""

from cuprnn._compiler.tracer import contraction, creation, reductions  # noqa: F401 (they register)
from cuprnn._compiler.tracer.recording import record
from cuprnn._compiler.tracer.verification import trace

__all__ = ["record", "trace"]
