"""What a step asks of the arithmetic beyond what its weights' type gives."""

import numpy as np

from cuprnn._cache import cached
from cuprnn._compiler import graph
from cuprnn._compiler.graph import Node
from cuprnn._compiler.step import Step
from cuprnn._errors import TraceError


def check(cell: Step, dtype: np.dtype) -> None:
    """Raises `TraceError` if the step cannot run with weights of this type."""
    if dtype != "float64" and _casts_to_float64(cell):
        raise TraceError(
            f"the step casts a value to float64, but with {dtype} weights all of it runs in float32. Use "
            'weights with dtype="float64"; or, if float32 will do, write a.astype(h.dtype), and ** for '
            "np.float_power"
        )


@cached(128)
def _casts_to_float64(cell: Step) -> bool:
    return any(node.op == "to_float64" for node in graph.walk(cell.roots))


@cached(128)
def has_denormal(cell: Step, dtype: np.dtype) -> bool:
    """Whether it names a number such as 1e-38 in float32, which flushing would make zero."""
    form = np.finfo(dtype)
    least, most = float(form.smallest_subnormal) / 2, float(form.tiny)
    return any(n.op == "constant" and least < abs(n.attribute) < most for n in graph.walk(cell.roots))


def keeping_denormals(cell: Step, roots: list[Node]) -> list[Node]:
    """A GPU's quick division would flush a denormal that the step names."""
    if not has_denormal(cell, np.dtype("float32")):
        return roots
    return graph.rewrite(
        roots, rule=lambda n: graph.apply("exact_divide", *n.args) if n.op == "divide" else n
    )
