"""Reverse-mode differentiation of a graph."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, Node
from cuprnn._compiler.hazards import Hazards, hazards_of
from cuprnn._compiler.operations import ELEMENTWISE

# Their gradients pass on g or select it, and multiply it by no value.
_WITHOUT_SLOPE = (
    *("add", "subtract", "negative", "maximum", "minimum", "where", "to_float32", "to_float64"),
    *(*graph.VIEWS, "concatenate", "take", "sum", "max"),
)
# Their slope is zero only where they are infinite, and so have been given a gradient of zero.
_NEVER_FLAT = ("sqrt", "cbrt", "log", "log2", "log10", "log1p")

_Span = tuple[int, int, Node]  # start, stop, gradient


def gradients(
    seeds: Iterable[tuple[Node, Node]],
    targets: Sequence[Node],
    live: Node | None = None,
    hazards: Hazards | None = None,
    leaves: Container[Node] = (),
) -> list[Node]:
    """The gradient of each target, which may be any node, from some (node, its gradient) pairs.

    Args:
        live: (ROWS, 1). A row where it is 0 adds nothing to a sum over the rows, even if it holds NaN.
        hazards: By default, those of the seeds' nodes as results.
        leaves: Nodes that pass no gradient on.
    """
    seeds, wanted = list(seeds), set(targets)
    roots = [node for node, _ in seeds]
    relevant = graph.dependents(roots, wanted.__contains__)
    hazards = hazards or hazards_of(roots)
    shares: dict[Node, _Shares] = defaultdict(_Shares)
    for node, gradient in seeds:
        shares[node].whole.append(gradient)
    totals = {}
    for node in reversed(graph.walk(roots, leaves)):
        if node not in shares or node not in relevant:
            continue
        total = totals[node] = shares.pop(node).total(node)
        if graph.is_constant(total, 0) or node in leaves:
            continue
        if node.op == "slice":
            axis, start = node.attribute
            shares[node.args[0]].slices.append((axis, start, total))
            continue
        for arg, gradient in _to_arguments(node, total, live, hazards):
            if arg in relevant:
                for factor in _absorbing(node, arg, total, hazards):
                    gradient = graph.where(factor, gradient, 0)
                shares[arg].whole.append(_summed_to(gradient, arg, live))
    return [totals.get(target) or graph.constant(0, target.shape) for target in targets]


class _Shares:
    """What the users of a node hand back to it."""

    def __init__(self) -> None:
        self.whole: list[Node] = []
        self.slices: list[tuple[int, int, Node]] = []  # axis, start, gradient

    def total(self, node: Node) -> Node:
        """Slices are laid side by side, so that those of a `split` add no zeros to each other."""
        terms, slices = [], list(self.slices)
        for g in self.whole:
            if g.op == "concatenate":
                slices += [(g.attribute, *part) for part in graph.parts_of(g)]
            else:
                terms.append(g)
        for axis in {axis for axis, _, _ in slices}:
            spans = [(start, start + g.shape[axis], g) for own, start, g in slices if own == axis]
            layers = _in_layers(spans) if len(node.shape) > 2 else [spans]
            terms += [_side_by_side(layer, node.shape, axis) for layer in layers]
        return _sum(terms, node.shape)


def _in_layers(spans: list[_Span]) -> list[list[_Span]]:
    """Windows that overlap are kept apart. Cut at every edge, k of them would make k² pieces on each axis."""
    layers: list[list[_Span]] = []
    for start, stop, g in (span for span in spans if not graph.is_constant(span[2], 0)):
        fits = (
            own
            for own in layers
            if all(b <= start or stop <= a or (a, b) == (start, stop) for a, b, _ in own)
        )
        if (layer := next(fits, None)) is None:
            layers.append(layer := [])
        layer.append((start, stop, g))
    return layers


def _side_by_side(spans: list[_Span], shape: graph.Shape, axis: int) -> Node:
    edges = sorted({0, shape[axis], *(edge for span in spans for edge in span[:2])})
    parts = [
        _sum(
            [graph.cut(g, low - a, high - a, axis) for a, b, g in spans if a <= low and high <= b],
            graph.resized(shape, axis, high - low),
        )
        for low, high in itertools.pairwise(edges)
    ]
    return graph.concatenate(parts, axis)


def _sum(terms: list[Node], shape: graph.Shape) -> Node:
    return functools.reduce(operator.add, terms, graph.constant(0, shape))


def _absorbing(node: Node, arg: Node, g: Node, hazards: Hazards) -> Iterator[Node]:
    """Of g and the slope towards `arg`, each whose zero has to win over the other's infinity or NaN."""
    if node in hazards.steep and _meets_itself(node):  # as in sqrt(a − a.min()), where ∞ − ∞ is 0
        yield 1 - graph.apply("equal", *node.args) * graph.apply("equal", graph.apply("abs", g), math.inf)
    if node.op in (*_WITHOUT_SLOPE, *graph.PRODUCTS):
        return
    if node in hazards.levelled and arg is node.args[0]:
        yield _off_the_edge(node)
    if node in hazards.steep and node.op not in _NEVER_FLAT:
        slopes = _to_arguments(node, graph.constant(1, node.shape), None, hazards)
        yield next(slope for each, slope in slopes if each is arg)
    if hazards.may_lack_slope(node, arg):
        yield g


def _off_the_edge(node: Node) -> Node:
    """Zero where the slope of a root or its like is infinite."""
    a = node.args[0]
    if node.op == "power":
        return graph.where(graph.apply("less", node.args[1], 1), a, 1)
    return a if node.op in ("sqrt", "cbrt") else 1 - graph.apply("abs", a)


def _meets_itself(node: Node) -> bool:
    """Whether its two arguments may be the same element of one value, which then does not change it."""
    if node.op not in ("subtract", "divide", "exact_divide", "fmod"):
        return False
    left, right = (graph.below(arg, graph.choices) for arg in node.args)
    return any(each.op not in ("constant", "array") for each in left & right)


def finite(node: Node) -> Node:
    """With zeros for infinity and NaN. A GEMM cannot select, so its operand is cleared of them instead."""
    return graph.where(graph.is_finite(node), node, 0)


def with_finite_matrices(results: Sequence[Node]) -> list[Node]:
    """Where a GEMM's NaN may be dropped, that of its matrix goes around it, and so misses its gradient."""
    hazards, new = hazards_of(results), dict[Node, Node]()
    for node in graph.walk(results):
        args = [new[arg] for arg in node.args]
        if node.op == "matmul" and node in hazards.hidden and node.args[1] in hazards.unbounded:
            gaps = graph.apply("stop_gradient", graph.reduce("sum", args[1] * 0, 0))
            new[node] = graph.matmul(args[0], finite(args[1])) + gaps
        else:
            new[node] = graph.rebuild(node, args)
    return [new[root] for root in results]


def operand_of(product: Node, hazards: Hazards, side: int = 0) -> Node:
    """What a product's gradient is multiplied by to give that of its other side."""
    operand = product.args[side]
    return finite(operand) if product in hazards.hidden and operand in hazards.doubtful else operand


def _to_arguments(node: Node, g: Node, live: Node | None, hazards: Hazards) -> Iterator[tuple[Node, Node]]:
    if not node.args:
        return
    first = node.args[0]
    match node.op:
        case "broadcast":
            yield first, g
        case "transpose" if g.op == "matmul":  # so that a weight's gradient is computed as it is stored
            yield first, graph.matmul(*map(graph.transpose, reversed(g.args)))
        case "transpose":
            yield first, graph.transpose(g)
        case "concatenate":
            for start, part in graph.parts_of(node):
                yield part, graph.cut(g, start, start + part.shape[node.attribute], node.attribute)
        case "matmul":
            yield first, graph.matmul(g, graph.transpose(node.args[1]))
            operand = if_live(operand_of(node, hazards), live)
            yield node.args[1], graph.matmul(graph.transpose(operand), if_live(g, live))
        case "contract":
            whole = graph.broadcast_shape([arg.shape for arg in node.args])
            for side, arg in enumerate(node.args):
                rows = live if arg.shape[0] == 1 else None
                factors = if_live(g, rows), if_live(operand_of(node, hazards, 1 - side), rows)
                axes = (axis for axis in range(len(whole)) if arg.shape[axis] == 1)
                yield arg, graph.broadcast(graph.contract(*factors, axes), arg.shape)
        case "reshape":
            yield first, graph.reshape(g, first.shape)
        case "permute":
            yield first, graph.permute(g, [node.attribute.index(axis) for axis in range(len(g.shape))])
        case "flip":
            yield first, graph.flip(g, node.attribute)
        case "take":
            values = if_live(g, live) if first.shape[0] == 1 else g
            yield first, graph.scatter(values, node.args[1], node.attribute, first.shape)
        case "prod":  # of all the other factors, of which any may be zero
            is_zero, factors_but_zero = graph.apply("equal", first, 0), graph.where(first, first, 1)
            others = graph.reduce("prod", factors_but_zero, node.attribute) / factors_but_zero
            yield first, graph.where(graph.reduce("sum", is_zero, node.attribute) - is_zero, 0, g * others)
        case "sum":
            yield first, graph.broadcast(g, first.shape)
        case "max":
            is_largest = graph.apply("equal", first, node)
            yield first, graph.where(is_largest, g / graph.reduce("sum", is_largest, node.attribute), 0)
        case "variance":
            yield (
                first,
                (first - graph.mean(first, node.attribute))
                * (g * (2 / graph.size(first.shape[node.attribute]))),
            )
        case _:
            rule = ELEMENTWISE[node.op].gradients
            for arg, gradient in zip(node.args, rule(graph.apply, g, node, *node.args) if rule else ()):  # noqa: B905
                if gradient is not None:
                    yield arg, gradient


def _summed_to(gradient: Node, arg: Node, live: Node | None) -> Node:
    """Undo broadcasting."""
    for axis in reversed(range(len(arg.shape))):
        if arg.shape[axis] == 1:
            gradient = graph.reduce("sum", gradient if axis else if_live(gradient, live), axis)
    return gradient


def if_live(node: Node, live: Node | None) -> Node:
    """A row value with zeros in the rows that are not live."""
    return node if live is None or node.shape[0] != ROWS else graph.where(live, node, 0)
