"""A step for a framework that differentiates it by itself, and so would multiply a gradient of zero by NaN.

Where an operation's value or slope is not finite, a `where` on each side of it lets no gradient through. That
holds in both modes and at every order. The values stay the same.
"""

import functools
import operator

from cuprnn._cache import cached
from cuprnn._compiler import graph
from cuprnn._compiler.gradient import finite, with_finite_matrices
from cuprnn._compiler.graph import Node
from cuprnn._compiler.hazards import hazards_of
from cuprnn._compiler.operations import ELEMENTWISE
from cuprnn._compiler.step import Step


@cached(128)
def guarded(cell: Step, masked: bool) -> Step:
    """`masked` rows are dropped after the step, so a NaN may travel all the way through it."""
    roots, count = with_finite_matrices(cell.roots), len(cell.states)
    doubtful = hazards_of(roots[:count], roots[count:]).doubtful
    if masked:
        doubtful = graph.dependents(roots, doubtful.__contains__)
    new: dict[Node, Node] = {}
    for node in graph.walk(roots):
        new[node] = graph.rebuild(node, [new[arg] for arg in node.args]) if node.args else node
        if not doubtful.isdisjoint(node.args if node.op in graph.PRODUCTS else (node, *node.args)):
            new[node] = _guard(new[node])
    return cell.with_roots([new[root] for root in roots])


def _guard(node: Node) -> Node:
    if node.op == "matmul":  # the matrix's gradient reads the operand, so that has to be cleared
        is_safe = _are_finite(graph.reduce("sum", node.args[0] * 0))
        args = [graph.where(is_safe, node.args[0], 0), node.args[1]]
    elif node.op == "contract":  # an element is finite only if all its terms are
        is_safe, args = _are_finite(node), list(map(finite, node.args))
    elif slopes := _slopes(node):
        is_safe = _are_finite(node, *slopes)
        args = [arg if arg.op == "constant" else graph.where(is_safe, arg, _held(arg)) for arg in node.args]
    else:
        return node
    return graph.where(is_safe, graph.rebuild(node, args), _held(node))


def _slopes(node: Node) -> list[Node]:
    """What is finite only if all its slopes are. Empty if its gradient multiplies by nothing that varies."""
    if node.op in ("max", "prod", "variance"):
        return [node]
    if node.op == "where" or node.op not in ELEMENTWISE or not (gradients := ELEMENTWISE[node.op].gradients):
        return []
    slopes = zip(gradients(graph.apply, graph.constant(1), node, *node.args), node.args, strict=True)
    return [slope for slope, arg in slopes if "constant" not in (slope.op, arg.op)]


def _are_finite(*nodes: Node) -> Node:
    return functools.reduce(operator.mul, map(graph.is_finite, nodes))


def _held(node: Node) -> Node:
    return graph.apply("stop_gradient", node)
