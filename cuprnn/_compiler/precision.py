"""What a step asks of the arithmetic beyond what its weights' type gives."""

from collections.abc import Iterable

import numpy as np

from cuprnn._cache import cached
from cuprnn._compiler import graph
from cuprnn._compiler.graph import Node
from cuprnn._compiler.operations import COMPARISONS, ELEMENTWISE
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


def compared_extremes(roots: Iterable[Node]) -> set[Node]:
    """The maxima that are compared, as in an argmax or a maximum's gradient, and the values on their way.

    One must come from the very bits that it is compared with. So it is never handed to another kernel, which
    may round those otherwise when it computes them again.
    """
    origins: dict[Node, Node] = {}
    compared = set()
    for node in graph.walk(roots):
        varying = [arg for arg in node.args if arg.op != "constant"]
        if node.op in COMPARISONS:
            sides = (own for arg in varying for own in (arg, *arg.args * (arg.op == "subtract")))
            compared |= {origins[side] for side in sides if side in origins}
        elif node.op == "max":
            origins[node] = node
        elif node.op in (*ELEMENTWISE, *graph.VIEWS) and len(varying) == 1 and varying[0] in origins:
            origins[node] = origins[varying[0]]
    return {node for node, origin in origins.items() if origin in compared}


def compares_values(roots: Iterable[Node]) -> bool:
    """Whether it matters that a value has the same bits wherever it is computed."""
    tests = (node for node in graph.walk(roots) if node.op in COMPARISONS)
    return any(
        arg.op != "constant" and (other.op != "constant" or arg.op == "subtract")
        for test in tests
        for arg, other in (test.args, test.args[::-1])
    )
