"""Which cells autocast leaves alone: a half type would round an index or a length to another."""

import math

from cuprnn._cache import cached
from cuprnn._compiler import graph, step
from cuprnn._compiler.graph import Node
from cuprnn._compiler.operations import COMPARISONS

_ROUNDINGS = ("floor", "ceil", "rint", "trunc", "fmod")
_STOPS = (*graph.PRODUCTS, *COMPARISONS)


@cached(128)
def takes_indices(cell: step.Step) -> bool:
    """Whether it looks up, rounds or compares x or a given value that has been through no GEMM."""
    sources = dict(zip(cell.old_states, cell.new_states, strict=True))
    exact = [arg for node in graph.walk(cell.roots) for arg in _exact_arguments(node)]

    def through(node: Node) -> tuple[Node, ...]:
        if node in sources:
            return (sources[node],)
        return () if node.op in _STOPS else graph.choices(node) or node.args

    reached = graph.below(exact, through)
    return any(step.kind_of(node) in ("x", "given") for node in reached)


def _exact_arguments(node: Node) -> tuple[Node, ...]:
    """Those whose last digits may decide its value. A test of the sign, for infinity or for NaN has none."""
    if node.op in COMPARISONS:
        bounds = [abs(arg.attribute) for arg in node.args if arg.op == "constant"]
        return () if node.args[0] is node.args[1] or 0 in bounds or math.inf in bounds else node.args
    return node.args[1:] if node.op == "take" else node.args if node.op in _ROUNDINGS else ()
