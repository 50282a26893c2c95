"""Where a gradient of zero may meet a slope that is not finite, and so has to select instead of multiply.

Zero is the gradient of the side that `where`, `maximum` or a mask leaves, and of what saturates. Selecting
everywhere would slow every cell, so it is left out wherever the slope is finite if the step's result is.
"""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cuprnn._compiler import graph
from cuprnn._compiler.graph import Node
from cuprnn._compiler.operations import COMPARISONS
from cuprnn._compiler.step import kind_of

_ALWAYS = "always"
# These are finite where their slope is not.
_STEEP = ("sqrt", "cbrt", "power", "arcsin", "arccos", "arccosh")
# These are not finite if any argument is not.
_SHOW_INFINITY = (
    *("add", "subtract", "multiply", "negative", "abs", "sqrt", "log", "log2", "log10", "log1p"),
    *("broadcast", "concatenate", "sum", "variance", "matmul", "to_float32", "to_float64"),
    *("reshape", "permute", "flip", "contract"),
)
_NEVER_NEGATIVE = ("abs", "variance", "exp", "sigmoid", "cosh", "hypot", *COMPARISONS)


class Hazards(NamedTuple):
    """
    Attributes:
        hidden: Nodes whose NaN a `where` or a comparison may keep from the result.
        doubtful: Nodes whose value or slope may be infinite or NaN, though the result is finite.
        unbounded: Those of them that ordinary arguments can make so.
        steep: Nodes whose gradient may be infinite, since a square root or its like lies above them.
        levelled: Square roots and their like above a product, whose infinite slope counts as 0, as a norm's.
            A product cannot select, so its zeros would make NaN of it.
        finite: Nodes that are known to be finite if the result is.
    """

    hidden: set[Node]
    doubtful: set[Node]
    unbounded: set[Node]
    steep: set[Node]
    levelled: set[Node]
    finite: Container[Node] = ()

    def may_lack_slope(self, node: Node, arg: Node) -> bool:
        """Whether the slope towards `arg` may be infinite or NaN."""
        is_steep = node.op in _STEEP and node not in self.levelled
        if node in self.finite and not is_steep and node.op not in ("power", "arctan2", "fmod"):
            return False
        if node.op == "multiply":
            read = [node.args[-1] if arg is node.args[0] else node.args[0]]
        else:
            read = [node] if node.op in ("sigmoid", "tanh", "exp") else [node, *node.args]
        return any(each in self.doubtful and (each is node or each not in self.finite) for each in read)


def hazards_of(results: Sequence[Node], unseen: Sequence[Node] = (), mixed: Container[Node] = ()) -> Hazards:
    """`unseen` are further roots, whose NaN may be dropped later. `mixed` leaves come from a product."""
    nodes = graph.walk([*results, *unseen])
    hidden, least = _hidden(nodes, results, unseen), dict[Node, float]()
    varying = graph.dependents(nodes, lambda node: node.op == "input")
    mixed = _above_products(nodes, mixed)
    unbounded, doubtful, edged = set[Node](), set[Node](), set[Node]()
    for node in nodes:
        least[node], args = _least(node, least), _carried(node)
        if _is_singular(node, least) and (node in varying or not node.args):
            unbounded.add(node)
            if _is_steep(node, least):
                edged.add(node)
        elif not unbounded.isdisjoint(args) and (node in hidden or node.op not in ("sigmoid", "tanh", "exp")):
            unbounded.add(node)
        if node in unbounded or (
            node in hidden and (_may_be_anything(node) or not doubtful.isdisjoint(args))
        ):
            doubtful.add(node)
    levelled = {node for node in edged if node.args[0] in mixed}
    steep = graph.walk(node.args[0] for node in edged - levelled)
    return Hazards(hidden, doubtful | _scaled_logits(nodes), unbounded, set(steep), levelled)


def _above_products(roots: Iterable[Node], leaves: Container[Node]) -> set[Node]:
    return graph.dependents(roots, lambda node: node.op in graph.PRODUCTS or node in leaves)


def hazards_over_steps(
    old: Sequence[Node],
    new: Sequence[Node],
    shown: Sequence[Node],
    inputs: Iterable[Node],
    products: Iterable[Node] = (),
) -> Hazards:
    """Of a step that is repeated. `shown` starts with y. It takes x as `inputs`, and through `products`."""
    # A state that the next step may drop is no result. The first is always one, as y.
    results = [shown[0], old[0]]
    dropped = hazards_of([*results, *new]).hidden
    results += [after for before, after in zip(old, new, strict=True) if before not in dropped]
    # An old state is the new one of the step before, and x may be the y of the layer below.
    earlier, below = dict(zip(old, new, strict=True)), dict.fromkeys(inputs, shown[0])
    mixed = _above_products(new, leaves := set(products)) | leaves
    while further := {before for before, after in earlier.items() if after in mixed} - mixed:
        mixed = _above_products(new, mixed | further) | mixed | further
    hazards = hazards_of(results, [*new, *shown[1:]], mixed)
    sinks, origins = {node for node in mixed if node.op in graph.PRODUCTS}, earlier | below

    def finite_with(node: Node) -> Sequence[Node]:
        return [earlier[node]] if node in earlier else _showing_in(node)

    def steep_with(node: Node) -> Sequence[Node]:
        if node in origins:
            return [origins[node]]
        return () if node in sinks else node.args

    return hazards._replace(
        finite=graph.below(shown[0], finite_with), steep=graph.below(hazards.steep, steep_with)
    )


def _showing_in(node: Node) -> tuple[Node, ...]:
    """The arguments whose infinity or NaN would show in it. Masked rows do not count."""
    if node.op in ("divide", "exact_divide"):
        return node.args[:1]
    if node.op == "where" and kind_of(node.args[0]) == "live":
        return node.args[1:2]
    return node.args if node.op in _SHOW_INFINITY else ()


def _carried(node: Node) -> tuple[Node, ...]:
    """The arguments whose NaN can reach the node."""
    if node.op == "take":
        return node.args[:1]
    return () if node.op in COMPARISONS else node.args[1:] if node.op == "where" else node.args


def _hidden(nodes: list[Node], results: Iterable[Node], unseen: Iterable[Node]) -> set[Node]:
    # For each node that is used: the values of conditions under which the result surely shows its NaN.
    shows: dict[Node, set[Hashable]] = defaultdict(set, {node: set() for node in unseen})
    shows |= {node: {_ALWAYS} for node in results}
    slices_show: dict[Node, bool] = {}
    hidden = set()
    for node in reversed(nodes):
        if node not in shows:  # it is only compared
            hidden.add(node)
            continue
        cases = shows[node]
        on_both_sides = any((case[0], not case[1]) in cases for case in cases if isinstance(case, tuple))
        if _ALWAYS in cases or on_both_sides or slices_show.get(node):
            cases = {_ALWAYS}
        else:
            hidden.add(node)
        if node.op == "slice":
            slices_show[node.args[0]] = slices_show.get(node.args[0], True) and node not in hidden
        if node.op in ("slice", "take"):
            cases = set()
        # The options' choices are not made to keep NaN out, but for the mask, which `Loop` sees to.
        chooses = node.op == "where" and node.args[0].op != "hits" and not _is_flag(node.args[0])
        for index, arg in enumerate(_carried(node)):
            shows[arg] |= cases if not chooses else set() if node in hidden else {(node.args[0], not index)}
    return hidden


def _is_flag(node: Node) -> bool:
    return kind_of(node.args[0] if node.op == "reshape" else node) in ("live", "restart")


def _may_be_anything(node: Node) -> bool:
    """Data may have gaps, and a product may overflow."""
    if node.op == "input":
        return kind_of(node) not in ("parameter", "matrix", "learned", "live", "restart")
    return node.op in ("multiply", "divide") and all(arg.op != "constant" for arg in node.args)


def _scaled_logits(nodes: list[Node]) -> set[Node]:
    """Data that may be −∞, as a mask, and meets a temperature before a softmax or a maximum."""
    data, logits = set[Node](), set[Node]()
    for node in nodes:
        if _may_be_anything(node) if node.op == "input" else not data.isdisjoint(_affine_in(node)):
            data.add(node)
    for node in reversed(nodes):
        is_extreme = node.op in ("max", "maximum")
        if node in logits or (is_extreme and all(arg.op != "constant" for arg in node.args)):
            logits.update(_affine_in(node))
        elif node.op == "sum" and node.args[0].op == "exp":
            logits.update(node.args[0].args)
    products = (node for node in logits if node.args and _may_be_anything(node))
    return {arg for node in products for arg in _affine_in(node) if arg in data}


def _affine_in(node: Node) -> tuple[Node, ...]:
    if node.op in ("add", "subtract", "multiply", "stop_gradient"):
        return node.args
    return node.args[:1] if node.op == "divide" else graph.choices(node)


def _is_singular(node: Node, least: Mapping[Node, float]) -> bool:
    """Whether ordinary arguments can make it or its slope infinite or NaN."""
    match node.op:
        case "constant":
            return not math.isfinite(node.attribute)
        case "array":
            return not np.isfinite(graph.values_of(node)).all()
        case "divide" | "exact_divide" | "fmod":
            return not (least[node.args[1]] > 0 or node.args[1].op == "constant")
        case "sqrt" | "cbrt" | "log" | "log2" | "log10":
            return not least[node.args[0]] > 0
        case "power":
            return not (least[node.args[0]] > 0 and node.args[1].op == "constant")
        case "log1p":
            return not least[node.args[0]] > -1
        case "exp" | "expm1":
            return not _is_never_positive(node.args[0], least)
    return node.op in ("sinh", "cosh", "arcsin", "arccos", "arccosh", "arctanh")


def _is_steep(node: Node, least: Mapping[Node, float]) -> bool:
    """Whether it may be finite where its slope is not."""
    if node.op == "power":
        return not (least[node.args[0]] > 0 or least[node.args[1]] >= 1)
    return node.op in _STEEP


def _least(node: Node, least: Mapping[Node, float]) -> float:
    """A lower bound."""
    bounds = [least[arg] for arg in _carried(node)]
    match node.op:
        case "constant":
            return node.attribute
        case "add":
            return sum(bounds)
        case "maximum":
            return max(bounds)
        case "multiply" if min(bounds) >= 0:
            return math.prod(bounds)
        case "multiply" if node.args[0] is node.args[1]:
            return 0
        case "where" if node.args[0] is node.args[1] and bounds[0] >= 0:  # its first side is not zero
            return min(max(bounds[0], math.ulp(0)), bounds[1])
        case "where" | "minimum" | "slice" | "concatenate" | "broadcast" | "max":
            return min(bounds)
        case "reshape" | "permute" | "flip" | "take":
            return bounds[0]
        case "size":
            return 1
        case "sum" if bounds[0] >= 0:
            return bounds[0]
        case "sqrt":
            return math.sqrt(max(0, bounds[0]))
    return 0 if node.op in _NEVER_NEGATIVE else -math.inf


def _is_never_positive(node: Node, least: Mapping[Node, float]) -> bool:
    """The ways in which a step keeps an exponential from overflowing."""
    match node.op, node.args:
        case "negative", (a,):
            return least[a] >= 0
        case "subtract", (a, largest):
            return largest.op in ("maximum", "max") and a in largest.args
        case "where", (test, flipped, a):  # −|a|
            is_sign = test.op == "less" and graph.is_constant(test.args[0], 0) and test.args[1] is a
            return is_sign and (flipped is -a or a is -flipped)
    return False
