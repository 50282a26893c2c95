"""Which of a step's values forward keeps. Backward computes the cheap ones again."""

import functools

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, Node
from cuprnn._compiler.loop import Loop
from cuprnn._compiler.operations import COMPARISONS

_CHEAP = (
    *("add", "subtract", "multiply", "negative", "abs", "sign", "maximum", "minimum", "where", *COMPARISONS),
    *("stop_gradient", "slice", "concatenate", "broadcast", "constant", *graph.DRAWS),
)


@functools.lru_cache(maxsize=128)
def taped(loop: Loop) -> tuple[Node, ...]:
    """Feeds are not at hand in backward, but the vectors and the options' leaves are."""
    forward = graph.walk([*loop.new_states, *loop.shown])
    known = set(forward)
    used = known.intersection(graph.walk([node for group in loop.backward for node in group], known))
    # A single column is kept as such, and a state as it was carried, since much follows from it.
    used |= {node.args[0] for node in used if node.op == "broadcast"}
    cheap_sources = graph.walk(used, {node for node in forward if node.op not in _CHEAP})
    used |= set(loop.states).intersection(cheap_sources)

    kept, at_hand = [], set[Node]()
    for node in forward:
        if node.op == "input":
            is_free = node not in loop.feeds and node not in loop.states
        else:
            is_free = node.shape[0] != ROWS or (node.op in _CHEAP and at_hand.issuperset(node.args))
        if is_free or node in used:
            at_hand.add(node)
            kept += [node] * (not is_free)
    return tuple(kept)
