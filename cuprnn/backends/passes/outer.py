"""What a time loop takes and gives beside its states, and the graphs that lead from there to dx and dw."""

from typing import NamedTuple

from cuprnn._cache import cached
from cuprnn._compiler import graph, step
from cuprnn._compiler.graph import ROWS, Node
from cuprnn._compiler.loop import Loop

Leaves = dict[tuple[str, int], Node]
"""By their roles in an operation."""


class OuterGradients(NamedTuple):
    """In x, the parameters and `leaves`. A leaf with one row stands for the sum of its buffer's rows."""

    leaves: Leaves
    dx: Node
    dparameters: tuple[Node, ...]  # of `Loop.parameters`


def feeds(loop: Loop) -> Leaves:
    return {("feed", index): leaf for index, leaf in enumerate(loop.feeds)}


@cached()
def gradients(loop: Loop) -> Leaves:
    """In the order of `loop.Backward`, after the states'."""
    shapes = {
        "dfeed": [feed.shape for feed in loop.feeds],
        "dvector": [vector.shape for vector in loop.vectors],
        "operand": [(ROWS, product.args[0].width) for product in loop.products],
        "dproduct": [product.shape for product in loop.products],
    }
    return {
        (name, index): graph.leaf((name, index), shape)
        for name in shapes
        for index, shape in enumerate(shapes[name])
    }


@cached()
def outer_gradients(loop: Loop, learned: tuple[bool, ...]) -> OuterGradients:
    """`learned` is as in `Task`."""
    leaves = dict(gradients(loop))
    seeds = [(value, leaves["dfeed", index]) for index, value in enumerate(loop.feeds.values())]
    seeds += [(value, leaves["dvector", index]) for index, value in enumerate(loop.vectors.values())]
    for index, product in enumerate(loop.products):
        dmatrix = graph.matmul(graph.transpose(leaves["operand", index]), leaves["dproduct", index])
        seeds.append((loop.matrices[product.args[1]], dmatrix))
    for index in (index for index, starts in enumerate(learned) if starts):
        state = step.learned(index, loop.states[index].width)
        leaves["last", index] = graph.leaf(("last", index), state.shape)
        seeds.append((state, leaves["last", index]))
    dx, *dparameters = loop.outer_gradients(seeds).values()
    return OuterGradients(leaves, dx, tuple(dparameters))
