"""A scan in the plainest way, which checks the compiled ones.

Each step computes the whole graph, or its whole gradient. It keeps only the old states on the tape.
"""

from typing import NamedTuple

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._cache import cached
from cuprnn._compiler import graph, step
from cuprnn._compiler.gradient import gradients, if_live, with_finite_matrices
from cuprnn._compiler.graph import Name, Node
from cuprnn._compiler.hazards import hazards_over_steps
from cuprnn._compiler.options import LIVE, Switches, with_options
from cuprnn._compiler.step import Step
from cuprnn._steps import step_of
from cuprnn.backends.passes.ir import shown_roles
from cuprnn.backends.passes.operands import Operands
from cuprnn.backends.passes.stepping import Stepping


class _Graph(NamedTuple):
    """A layer's step with its options.

    Attributes:
        given: Their leaves, by name.
        parameters: Their leaves, and last those of any learned states.
        dnew_states, dshown: The leaves of the results' gradients.
    """

    x: Node
    states: list[Node]
    given: dict[str, Node]
    parameters: list[Node]
    new_states: list[Node]
    shown: list[Node]
    dnew_states: list[Node]
    dshown: dict[Name, Node]


def forward(own: Operands, direction: int) -> list[Array]:
    """Returns the rows of what the step shows."""
    cell = _graph_of(step_of(own.task.spec, own.op.layer), own.task.switches_of(own.op.layer))
    stepping = Stepping(own, direction, _fixed(own, cell, direction))
    return stepping.forward(own, cell.states, cell.new_states, cell.shown, _inputs(own, cell))


def backward(own: Operands, direction: int) -> list[Array]:
    """Returns this direction's share of dx, or nothing if that is not wanted."""
    task, layer = own.task, own.op.layer
    key = step_of(task.spec, layer), task.switches_of(layer, own.described.signature.truncates)
    cell = _graph_of(*key)
    stepping = Stepping(own, direction, _fixed(own, cell, direction))
    dshown = {leaf: own.block(role, direction) for role, leaf in cell.dshown.items() if role in own}
    by_row = {leaf: rows.reshape(len(rows), *task.settled(leaf.shape[1:])) for leaf, rows in dshown.items()}
    by_row |= _inputs(own, cell) | dict(zip(cell.states, stepping.saved(own), strict=True))

    dx = [own.xp.zeros((own.count, cell.x.width), own.dtype)] if "dx" in own else []
    given = {name: leaf for name, leaf in cell.given.items() if ("dgiven", name) in own}
    parameters = cell.parameters if "dw" in own else []
    totals = {leaf: own.xp.zeros(_whole(own, leaf), "float64") for leaf in (*given.values(), *parameters)}
    targets = *cell.states, *[cell.x] * len(dx), *totals
    roots = _gradients(*key, tuple(dshown), targets)
    stepping.run(own, cell.dnew_states, roots, by_row, dx, list(totals.values()))

    for name, leaf in given.items():
        width = own.op.writes["dgiven", name].width
        own.write(("dgiven", name), totals[leaf].reshape(len(totals[leaf]), width), direction)
    for leaf in parameters:
        if step.kind_of(leaf) == "learned" and task.learned[index := leaf.attribute[1]]:
            dfirst = stepping.carried[index]
            dfirst = _arrays.keep_where(own.read("whole"), dfirst) if "whole" in own else dfirst
            totals[leaf] += _arrays.exact_sum(dfirst, 0)
        own.store_gradient(own.parameter(leaf, direction, "dw"), totals[leaf].astype(own.dtype, copy=False))
    return dx


def _inputs(own: Operands, cell: _Graph) -> dict[Node, Array]:
    return {cell.x: own.read("x") if "x" in own else own.xp.zeros((own.count, 0), own.dtype)}


def _fixed(own: Operands, cell: _Graph, direction: int) -> dict[Node, Array]:
    found = {leaf: own.parameter(leaf, direction) for leaf in cell.parameters}
    found |= {leaf: own.read(("given", name)).reshape(_whole(own, leaf)) for name, leaf in cell.given.items()}
    return {leaf: array.astype(own.dtype, copy=False) for leaf, array in found.items()}


def _whole(own: Operands, leaf: Node) -> tuple[int, ...]:
    """Its shape in this call, with a row for each sequence."""
    rows, *others = leaf.shape
    return own.task.settled((own.batch.size if rows == graph.ROWS else rows, *others))


@cached(128)
def _graph_of(cell: Step, switches: Switches) -> _Graph:
    roots, count = with_finite_matrices(cell.roots), len(cell.states)
    taps = tuple(zip(dict(cell.taps), roots[count:], strict=True))
    guarded = cell._replace(new_states=tuple(roots[:count]), taps=taps)
    new_states, shown = with_options(guarded, switches)
    parameters = [step.parameter(name, shape) for name, shape in cell.parameters]
    parameters += [
        step.learned(i, old.width) for i, old in enumerate(cell.old_states) if switches.learned_state
    ]
    given = {name: step.given(name, shape, name in switches.shared) for name, shape in cell.given}
    dnew_states = [graph.leaf(("dstate", i), state.shape) for i, state in enumerate(cell.old_states)]
    roles = zip(shown_roles(len(shown) - 1), shown, strict=True)
    dshown = {role: graph.leaf(("dshown", role), node.shape) for role, node in roles}
    x = step.x(cell.inputs)
    return _Graph(x, cell.old_states, given, parameters, new_states, shown, dnew_states, dshown)


@cached(128)
def _gradients(
    traced: Step, switches: Switches, present: tuple[Node, ...], targets: tuple[Node, ...]
) -> list[Node]:
    """`present` are those of `dshown` that are not zeros."""
    cell = _graph_of(traced, switches)
    seeds = dict(zip(cell.dnew_states, cell.new_states, strict=True))
    seeds |= zip(cell.dshown.values(), cell.shown, strict=True)
    dresults = [d if d in (*cell.dnew_states, *present) else graph.constant(0, d.shape) for d in seeds]

    def through(is_live: bool) -> list[tuple[Node, Node]]:
        nodes = graph.rewrite(seeds.values(), {LIVE: graph.constant(is_live, LIVE.shape)})
        return list(zip(nodes, dresults, strict=True))

    ran = through(True)
    results, count = [node for node, _ in ran], len(cell.states)
    hazards = hazards_over_steps(cell.states, results[:count], results[count:], [cell.x])
    if not switches.mask:
        return gradients(ran, targets, None, hazards)
    # A masked step may have computed NaN, which a gradient of zero does not remove.
    skipped = gradients([(node, graph.where(LIVE, 0, d)) for node, d in through(False)], targets)
    found = gradients(ran, targets, LIVE, hazards)
    return [if_live(own, LIVE) + other for own, other in zip(found, skipped, strict=True)]
