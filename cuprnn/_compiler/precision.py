"""What a step asks of the arithmetic beyond what its weights' type gives."""

import functools
from collections.abc import Sequence

import numpy as np

from cuprnn._compiler import graph
from cuprnn._compiler.graph import Node
from cuprnn._compiler.operations import COMPARISONS
from cuprnn._compiler.probe import roots_of
from cuprnn._compiler.step import Step
from cuprnn._errors import TraceError

_ROUNDINGS = ("floor", "ceil", "rint", "trunc")


def check(cell: Step, dtype: np.dtype) -> None:
    """Raises `TraceError` if the step cannot run with weights of this type."""
    if dtype != "float64" and _casts_to_float64(cell):
        raise TraceError(
            f"the step casts a value to float64, but with {dtype} weights all of it runs in float32. Use "
            'weights with dtype="float64"; or, if float32 will do, write a.astype(h.dtype), and ** for '
            "np.float_power"
        )


@functools.lru_cache(maxsize=128)
def _casts_to_float64(cell: Step) -> bool:
    return any(node.op == "to_float64" for node in graph.walk(roots_of(cell)))


@functools.lru_cache(maxsize=128)
def has_denormal(cell: Step, dtype: np.dtype) -> bool:
    """Whether it names a number such as 1e-38 in float32, which flushing would make zero."""
    form = np.finfo(dtype)
    least, most = float(form.smallest_subnormal) / 2, float(form.tiny)
    return any(n.op == "constant" and least < abs(n.attribute) < most for n in graph.walk(roots_of(cell)))


def with_exact_quotients(cell: Step, roots: Sequence[Node]) -> list[Node]:
    """A product with a reciprocal may be an ulp off, which matters before a jump: 49 · (1 / 49) < 1.

    A GPU's quick reciprocal also flushes a denormal.
    """
    is_everywhere = has_denormal(cell, np.dtype("float32"))

    def rule(node: Node) -> Node:
        if is_everywhere and node.op == "divide":
            return _exact(node)
        # No rounding changes a sign.
        is_threshold = node.op in COMPARISONS and not any(graph.is_constant(arg, 0) for arg in node.args)
        is_jump = is_threshold or node.op in _ROUNDINGS
        return graph.rebuild(node, list(map(_exact, node.args))) if is_jump else node

    return graph.rewrite(roots, rule=rule)


def _exact(node: Node) -> Node:
    if node.op == "divide":
        return graph.apply("exact_divide", *node.args)
    if node.op == "multiply" and (total := node.args[0]).op == "sum":
        count = total.args[0].shape[total.attribute]
        if graph.is_constant(node.args[1], 1 / count):  # a mean
            return graph.apply("exact_divide", total, count)
    return node
