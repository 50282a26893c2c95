"""A few random rows to run a step on, and whether two runs on them computed the same."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cuprnn._compiler import graph, step
from cuprnn._compiler.evaluate import Evaluator
from cuprnn._compiler.graph import Node
from cuprnn._compiler.step import Step

Leaves = Mapping[Node, np.ndarray]
Run = Callable[[Leaves], Sequence[np.ndarray]]

ROWS = 5


def leaves_for(cell: Step, scale: float, rng: "np.random.Generator") -> dict[Node, np.ndarray]:
    """Values for x, the states, the parameters and the noise. The first row is positive, for `log`."""
    leaves = {}
    for leaf in (step.x(cell.inputs), *cell.old_states):
        leaves[leaf] = scale * rng.uniform(-1, 1, (ROWS, leaf.width))
        leaves[leaf][0] = abs(leaves[leaf][0])
    for name, shape in cell.parameters:
        leaf = step.parameter(name, shape)
        rows, columns = leaf.shape
        # Values repeat in a large matrix, which is quicker than drawing them all.
        values = rng.uniform(-1, 1, min(rows * columns, 4093)) * (columns**-0.5 if rows > 1 else 1)
        leaves[leaf] = np.resize(values, leaf.shape)
    for node in graph.walk(cell.roots):
        if node.op == "uniform":
            purpose, first = node.attribute
            leaves[node] = noise(purpose, first + node.width)[:, first:]
    return leaves


def noise(purpose: int, width: int) -> np.ndarray:
    """A wider draw begins with the same columns."""
    return np.random.default_rng(purpose).random((width, ROWS)).T


def evaluated(cell: Step) -> Run:
    """The run of a trace."""
    evaluate = Evaluator(cell.roots, np, np.float64)
    return lambda leaves: evaluate(leaves, ROWS)


def agree(first: Step, second: Step) -> bool:
    """Whether two traces give the same values, as those of one cell from two releases or machines do."""
    if first == second:
        return True
    outlines = [
        (each.inputs, each.parameters, each.states, list(dict(each.taps)), [n.shape for n in each.roots])
        for each in (first, second)
    ]
    if outlines[0] != outlines[1]:
        return False
    for scale in (1e-3, 1, 1e3):
        with np.errstate(all="ignore"):
            one, other = (
                evaluated(each)(leaves_for(each, scale, np.random.default_rng(0))) for each in (first, second)
            )
        if not all(np.allclose(a, b, 1e-9, 1e-12, equal_nan=True) for a, b in zip(one, other, strict=True)):
            return False
    return True
