"""The options of a call as additions to a step's graph, so that their gradients come with the cell's."""

from typing import NamedTuple

from cuprnn._compiler import graph, step
from cuprnn._compiler.graph import ROWS, Draw, Node
from cuprnn._compiler.step import Step

LIVE = graph.leaf(("live",), (ROWS, 1))  # 0 at a masked step
RESTART = graph.leaf(("restart",), (ROWS, 1))  # 1 where the state starts afresh before the step
DROPOUT_SCALE = graph.leaf(("rate", "dropout_scale"), (1, 1))  # 1 / (1 − recurrent_dropout)
ZONEOUT = graph.leaf(("rate", "zoneout"), (1, 1))


class Switches(NamedTuple):
    """Which options are on. Their rates are given at run time."""

    mask: bool = False
    reset: bool = False
    recurrent_dropout: bool = False
    zoneout: bool = False
    training: bool = False  # zoneout is drawn; otherwise it acts by its expectation
    learned_state: bool = False  # a reset goes back to it, and not to zeros
    taps: bool = False
    outputs: tuple[str, ...] = ()  # states and taps that are shown after y, and have gradients
    shared: tuple[str, ...] = ()  # given values that come without the batch's axis


class Outputs(NamedTuple):
    """What a step with its options gives. `shown` is y, then `outputs`, or with `taps` all the others."""

    new_states: list[Node]
    shown: list[Node]


def with_options(cell: Step, switches: Switches) -> Outputs:
    states = cell.old_states
    roots = cell.roots if switches.taps or switches.outputs else list(cell.new_states)
    read = set(graph.walk(cell.new_states))
    if switches.recurrent_dropout:
        roots = with_recurrent_dropout(roots, states[0])

    old = list(states)
    if switches.reset:
        for index, state in enumerate(states):
            fresh = step.learned(index, state.width) if switches.learned_state else graph.constant(0)
            old[index] = graph.where(RESTART, fresh, old[index])
    leaves = dict(zip(states, old, strict=True))
    for name, shape in cell.given:
        own = step.given(name, shape)
        leaves[own] = graph.broadcast(step.given(name, shape, name in switches.shared), own.shape)
    roots = graph.rewrite(roots, leaves)
    new, taps = roots[: len(states)], roots[len(states) :]

    if switches.zoneout:
        for index, state in enumerate(states):
            if state in read:
                new[index] = _zoned_out(index, old[index], new[index], switches.training)
    named = dict(zip([*cell.states, *dict(cell.taps)], [*new, *taps], strict=False))
    shown = [*new, *taps] if switches.taps else [new[0], *(named[name] for name in switches.outputs)]
    if switches.mask:
        new = [graph.where(LIVE, *pair) for pair in zip(new, old, strict=True)]
        shown = [graph.where(LIVE, value, 0) for value in shown]
    return Outputs(new, shown)


def with_recurrent_dropout(roots: list[Node], h: Node) -> list[Node]:
    """Mask h in the operand of every GEMM. What reaches an operand through another GEMM has been masked."""
    dropped = graph.draw("hits", Draw(step.RECURRENT_DROPOUT), h.width)
    masked = {h: h * graph.where(dropped, 0, DROPOUT_SCALE)}

    def rule(node: Node) -> Node:
        if not is_gemm(node):
            return node
        for each in graph.walk(node.args, masked):
            if each not in masked:
                masked[each] = graph.rebuild(each, [masked[arg] for arg in each.args])
        product = graph.rebuild(node, [masked[arg] for arg in node.args])
        return masked.setdefault(product, product)

    return graph.rewrite(roots, rule=rule)


def is_gemm(node: Node) -> bool:
    """Whether it is a product with a matrix that all rows share."""
    return node.op == "matmul" or (node.op == "contract" and any(arg.shape[0] != ROWS for arg in node.args))


def takes_recurrent_dropout(cell: Step) -> bool:
    """Whether its first state reaches a GEMM."""
    return with_recurrent_dropout(list(cell.new_states), cell.old_states[0]) != list(cell.new_states)


def _zoned_out(index: int, old: Node, new: Node, training: bool) -> Node:
    if not training:
        return ZONEOUT * old + (1 - ZONEOUT) * new
    return graph.where(graph.draw("hits", Draw(step.FIRST_ZONEOUT + index), old.width), old, new)
