"""Which `Loop` a kernel runs, and whether the GEMMs outside it go to BLAS."""

import copy
from collections.abc import Sequence

from cuprnn._cache import cached
from cuprnn._compiler import graph, step
from cuprnn._compiler.gradient import if_live
from cuprnn._compiler.graph import ROWS, Node
from cuprnn._compiler.loop import Loop, loop_of
from cuprnn._compiler.options import LIVE

_MOST_INPUT_WEIGHTS = 1 << 22  # beyond this BLAS is as fast, and needs no packed copy


def uses_blas(loop: Loop) -> bool:
    gemms = [
        node for node in graph.walk(loop.feeds.values()) if node.op == "matmul" and node.shape[0] == ROWS
    ]
    return sum(node.args[0].width * node.width for node in gemms) > _MOST_INPUT_WEIGHTS


@cached(128)
def for_kernel(loop: Loop) -> Loop:
    """Unless it `uses_blas`, each of its feeds is columns of x, or those times a matrix."""
    if uses_blas(loop) or all(_is_columns(v.args[0] if v.op == "matmul" else v) for v in loop.feeds.values()):
        return loop
    return _WithPlainFeeds(loop.cell, loop.switches)


def with_mask(loop: Loop) -> Loop:
    """Its nodes are `loop`'s, so that it can read that one's tape."""
    masked = copy.copy(loop)
    vars(masked).pop("backward", None)
    masked.live, masked.shown = LIVE, [if_live(node, LIVE) for node in loop.shown]
    masked.new_states = [graph.where(LIVE, *pair) for pair in zip(loop.new_states, loop.states, strict=True)]
    if uses_blas(loop):  # the operations outside it number its gradients as a loop with a mask does
        other = loop_of(loop.cell, loop.switches._replace(mask=True))
        leaves = {value: leaf for leaf, value in (loop.feeds | loop.vectors).items()}
        masked.feeds, masked.vectors = (
            {leaves[v]: v for v in each.values()} for each in (other.feeds, other.vectors)
        )
    return masked


class _WithPlainFeeds(Loop):
    """All other work on x stays in the loop, where it is native code."""

    def _hoist(self, roots: Sequence[Node]) -> list[Node]:
        plain = _plain_feeds(roots)
        # Nothing that depends on a rate leaves the loop.
        leaves = {
            value: graph.leaf(("rate", "feed", index), value.shape) for index, value in enumerate(plain)
        }
        hoisted = super()._hoist(graph.rewrite(roots, leaves))
        self.feeds = {leaf: value for value, leaf in leaves.items()}
        return hoisted


def _plain_feeds(roots: Sequence[Node]) -> list[Node]:
    found = {node for node in graph.walk(roots) if _is_columns(node.args[0] if node.op == "matmul" else node)}
    return [node for node in graph.walk(roots, found) if node in found]


def _is_columns(node: Node) -> bool:
    return step.kind_of(node.args[0] if node.op == "slice" else node) == "x"
