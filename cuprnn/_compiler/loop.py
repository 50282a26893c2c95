"""`Loop`: a step cut into what the time loop must do, and what can be done for all steps at once.

    before the loop   feeds       row values of x alone: the input GEMMs, or x itself
                      vectors     and `matrices`: values of the parameters alone
    in the loop       new states and what is shown, from those and the old states
    after backward    the gradients of x and the parameters, with one large GEMM for each matrix

Element-wise work on a feed stays in the loop, where it costs no pass through memory.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cuprnn._cache import cached
from cuprnn._compiler import graph, precision, step
from cuprnn._compiler.gradient import finite, gradients, if_live, operand_of, with_finite_matrices
from cuprnn._compiler.graph import ROWS, Node
from cuprnn._compiler.hazards import Hazards, hazards_of, hazards_over_steps
from cuprnn._compiler.operations import ELEMENTWISE
from cuprnn._compiler.options import LIVE, Switches, with_options
from cuprnn._compiler.step import Step, kind_of


class Backward(NamedTuple):
    """One step's gradient, in the loop's own nodes, `Loop.dshown` and `dnew_states`. All are row values.

    A back end keeps some forward nodes on its tape, and computes the others again.

    Attributes:
        dstates: Of the old states.
        dfeeds: Of the feeds.
        dvectors: To be added up over all rows and steps.
        operands, dproducts: For each of `Loop.products`. Over all rows, operandᵀ·dproduct is its matrix's.
    """

    dstates: list[Node]
    dfeeds: list[Node]
    dvectors: list[Node]
    operands: list[Node]
    dproducts: list[Node]


class Loop:
    """Its graphs' inputs are the `states`, the leaves in `feeds`, `vectors` and `matrices`, and the options'.

    Attributes:
        feeds, vectors, matrices: Each leaf's value, in x and the parameters.
        new_states, shown: As `options.Outputs`.
        dshown: The leaves of the gradients of y and the outputs.
        products: Its GEMMs in order, each of a row value and one of `matrices`.
        live: `LIVE` if steps may be masked.
    """

    def __init__(self, cell: Step, switches: Switches) -> None:
        self.cell, self.switches, self.states = cell, switches, cell.old_states
        self.live = LIVE if switches.mask else None
        self.feeds: dict[Node, Node] = {}
        self.vectors: dict[Node, Node] = {}
        self.matrices: dict[Node, Node] = {}
        safe = with_finite_matrices(cell.roots if switches.outputs else cell.new_states)
        guarded = cell.with_roots([*safe, *cell.roots[len(safe) :]])
        new_states, shown = with_options(guarded, switches)
        roots = precision.keeping_denormals(cell, [*new_states, *shown])
        roots = self._hoist(graph.rewrite(roots, rule=functools.partial(_split_mixed_operand, {})))
        self.new_states, self.shown = roots[: len(new_states)], roots[len(new_states) :]
        self.products = [node for node in graph.walk(roots) if node.op == "matmul"]
        outputs = self.shown[: 1 + len(switches.outputs)]
        self.dshown = [graph.leaf(("dy", i), node.shape) for i, node in enumerate(outputs)]
        self.dnew_states = [graph.leaf(("dstate", i), state.shape) for i, state in enumerate(self.states)]

    @functools.cached_property
    def hazards(self) -> Hazards:
        products = {leaf for leaf, value in self.feeds.items() if _has_product(value)}
        inputs = self.feeds.keys() - products
        return hazards_over_steps(self.states, self.new_states, self.shown, inputs, products)

    @functools.cached_property
    def skips_gaps(self) -> bool:
        """Whether a NaN in x may miss the result, and yet reach a parameter's gradient through a feed."""
        return bool(_of_parameters([v for leaf, v in self.feeds.items() if leaf in self.hazards.hidden]))

    def feed_operand(self, operand: Node) -> Node:
        """What the gradient of a feed's GEMM is multiplied by to give that of its matrix."""
        return if_live(finite(operand) if self.skips_gaps else operand, self.live)

    @functools.cached_property
    def backward(self) -> Backward:
        # A vector's gradient stays a row value, since sequences do not meet inside the loop.
        spread = [graph.broadcast(vector, (ROWS, vector.width)) for vector in self.vectors]
        seeds = [
            *zip(self.new_states, self.dnew_states, strict=True),
            *zip(self.shown, self.dshown, strict=False),
        ]
        groups = self.states, list(self.feeds), spread, self.products
        targets = [node for group in groups for node in group]
        found = gradients(seeds, targets, hazards=self.hazards)
        if self.live:
            # A masked step may have computed NaN, which a gradient of zero does not remove.
            skipped = graph.rewrite(self.new_states, {LIVE: graph.constant(0, LIVE.shape)})
            passed_on = gradients(zip(skipped, self.dnew_states, strict=True), targets)
            found = graph.rewrite(found, {LIVE: graph.constant(1, LIVE.shape)})
            found = [graph.where(LIVE, *pair) for pair in zip(found, passed_on, strict=True)]
        each = iter(found)
        dstates, dfeeds, dvectors, dproducts = ([next(each) for _ in group] for group in groups)
        operands = [if_live(operand_of(product, self.hazards), self.live) for product in self.products]
        return Backward(dstates, dfeeds, dvectors, operands, dproducts)

    def outer_gradients(
        self, seeds: Iterable[tuple[Node, Node]], x: Node | None = None, masked: bool = True
    ) -> dict[Node, Node]:
        """The gradients of x and of every parameter, from those of the values that enter the loop."""
        targets = [x or step.x(self.cell.inputs), *self.parameters]
        live = self.live if masked else None
        seeds = list(seeds)
        roots = [node for node, _ in seeds]
        shown = set() if self.skips_gaps else _of_parameters(roots)
        results = [node for node in roots if node.shape[0] != ROWS or node in shown]
        hazards = hazards_of(results, roots)
        if self.hazards.steep:
            hazards = hazards._replace(steep=set(graph.walk(roots)))
        dx, *others = gradients(seeds, targets, live, hazards)
        if targets[0] in graph.walk([dx]):  # it depends on x, which may be NaN at a masked step
            dx = if_live(dx, live)
        return dict(zip(targets, [dx, *others], strict=True))

    @functools.cached_property
    def parameters(self) -> list[Node]:
        """Their leaves, the learned states' included."""
        own = [step.parameter(name, shape) for name, shape in self.cell.parameters]
        learned = [step.learned(index, state.width) for index, state in enumerate(self.states)]
        return own + learned * self.switches.learned_state

    def _hoist(self, roots: Sequence[Node]) -> list[Node]:
        in_loop = graph.dependents(roots, _belongs_in_loop)
        of_rows = graph.dependents(roots, lambda node: kind_of(node) == "x")
        reduced = graph.dependents(roots, lambda node: node.op in graph.REDUCTIONS and node in of_rows)
        inside: dict[Node, Node] = {}

        def enter(node: Node, width: int) -> Node:
            """The node as seen from an operation of this width in the loop."""
            if node.op == "constant":
                return node
            # Spread outside the loop, a single column's gradient needs no row reduction inside it.
            if node not in in_loop and node not in of_rows:
                (one_row,) = graph.with_sizes([node], {ROWS: 1})
                vector = _leaf_for(graph.broadcast(one_row, (1, width)), "vector", self.vectors)
                return graph.broadcast(vector, (ROWS, width))
            if node not in in_loop and (is_feed(node) or (node.width < width and node not in reduced)):
                return _leaf_for(graph.broadcast(node, (ROWS, width)), "feed", self.feeds)
            return inside[node]

        def is_feed(node: Node) -> bool:
            return node.op in ("matmul", "input") or (node.op == "slice" and node.args[0].op == "input")

        def is_outside(node: Node) -> bool:
            return node not in in_loop and (node not in of_rows or is_feed(node))

        for node in graph.walk(roots, {node for node in graph.walk(roots) if is_outside(node)}):
            if is_outside(node):
                continue
            if node.op == "matmul":
                operand, matrix = node.args
                args = [enter(operand, operand.width), _leaf_for(matrix, "matrix", self.matrices)]
            else:
                spreads = node.op in ELEMENTWISE or node.op == "broadcast"
                args = [enter(arg, node.width if spreads else arg.width) for arg in node.args]
            inside[node] = graph.rebuild(node, args)
        found = [graph.broadcast(enter(root, root.width), (ROWS, root.width)) for root in roots]
        used = set(graph.walk(found))
        for leaves in (self.feeds, self.vectors):
            for unused in [leaf for leaf in leaves if leaf not in used]:
                del leaves[unused]
        return found


loop_of = cached(128)(Loop)


def _has_product(feed: Node) -> bool:
    return any(node.op == "matmul" for node in graph.walk([feed]))


def _belongs_in_loop(node: Node) -> bool:
    return node.op in graph.DRAWS or kind_of(node) in ("state", "live", "restart", "rate")


def _of_parameters(roots: Iterable[Node]) -> set[Node]:
    return graph.dependents(roots, lambda node: kind_of(node) == "parameter")


def _leaf_for(value: Node, kind: str, leaves: dict[Node, Node]) -> Node:
    for leaf, known in leaves.items():
        if known is value:
            return leaf
    leaf = graph.leaf((kind, len(leaves)), value.shape)
    leaves[leaf] = value
    return leaf


def _split_mixed_operand(in_loop: dict[Node, bool], node: Node) -> Node:
    """[x, h] @ M becomes x @ M[:I] + h @ M[I:], of which the first can leave the loop.

    Neighbours that stay in the loop stay one GEMM. `in_loop` keeps what earlier calls found, so that a long
    step is walked once.
    """
    if node.op != "matmul" or node.args[0].op != "concatenate" or node.shape[0] != ROWS:
        return node
    operand, matrix = node.args
    for each in graph.walk([operand], in_loop):
        in_loop[each] = _belongs_in_loop(each) or any(in_loop[arg] for arg in each.args)
    if len({in_loop[part] for part in operand.args}) == 1:
        return node
    parts: list[Node] = []
    for is_inside, group in itertools.groupby(operand.args, in_loop.__getitem__):
        own = list(group)
        parts += [graph.concatenate(own)] if is_inside else own
    terms = list(map(graph.matmul, parts, graph.split(matrix, [part.width for part in parts], 0)))
    return sum(terms[1:], terms[0])
