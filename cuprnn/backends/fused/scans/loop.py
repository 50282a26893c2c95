"""`TimeLoop`: what scan_blocks.cu and scan_grid.cu have in common."""

from collections.abc import Sequence
from typing import NamedTuple

from cuprnn._compiler import graph, step
from cuprnn._compiler.graph import Name, Node, Shape, kind_of
from cuprnn._compiler.operations import ELEMENTWISE
from cuprnn._compiler.scan import Program
from cuprnn.backends.fused.plan import padded
from cuprnn.backends.fused.runtime.launches import Kernel
from cuprnn.backends.fused.scans import mapping
from cuprnn.backends.fused.scans.arrays import Arrays, Setting
from cuprnn.backends.fused.scans.code import Module, listed
from cuprnn.backends.fused.scans.mapping import WARP, Lanes, Team
from cuprnn.backends.fused.scans.private import Private
from cuprnn.backends.fused.scans.statements import Home, Homes
from cuprnn.backends.nests.fusion import Nest, Target
from cuprnn.backends.nests.slices import Slicing

MOST_THREADS = 512

Cut = tuple[Nest, int | None]
"""A nest, and the axis of which a block takes a slice."""


class Level(NamedTuple):
    """Nests that do not wait for each other, as a team runs them. Its times are as in `Estimate`."""

    nests: Sequence[Cut]
    lanes: Sequence[Lanes]
    issue: float
    latency: float
    threads: int  # that have work


class TimeLoop:
    """It is planned when it is made, and only the one that is chosen is written.

    Attributes:
        program: With what this loop needs before and after it.
        blocks: Of each chain: for each sequence if it is `by_sequence`, and otherwise in all.
        time: The cycles of a step.
    """

    by_sequence: bool
    blocks: int
    time: float
    kernel: Kernel
    summary: str

    def __init__(self, program: Program, setting: Setting, slicing: Slicing) -> None:
        self.program, self.arrays, self._setting, self._slicing = program, Arrays(setting), setting, slicing
        self._module, self._private = Module(setting.sizes, slicing), Private(self.arrays, slicing)

    @property
    def buffers(self) -> list[Name]:
        return self._module.arguments.buffers

    def write(self) -> None:
        """Sets `kernel` and `summary`."""
        raise NotImplementedError

    def _planned(self, nests: Sequence[Cut], team: Team) -> Level:
        chosen, estimates = [], []
        for nest, axis in nests:
            ways = [(mapping.best_lanes(own, self._slicing, axis, team), own) for own in self._layouts(nest)]
            estimate, nest = min(ways, key=lambda way: way[0].time)
            chosen.append((nest, axis))
            estimates.append(estimate)
        return Level(
            chosen,
            *mapping.side_by_side(estimates, team.threads),
            sum(padded(each.threads, WARP) for each in estimates),
        )

    def _layouts(self, nest: Nest) -> list[Nest]:
        """With the fixed values that it reads laid out for it: its reduced axes last, or first."""
        kept = [axis for axis in range(len(nest.shape)) if axis not in nest.reduced]
        edge = {node for node in graph.walk(nest.terms) if node.op not in ELEMENTWISE}
        read = (
            node.args[0] if node.op == "broadcast" else node
            for node in graph.walk(nest.terms, edge)
            if node in edge
        )
        fixed = [
            node for node in read if {step.kind_of(each) for each in graph.walk([node])} - {None} == {"fixed"}
        ]
        found = {}
        for order in ([*kept, *nest.reduced], [*nest.reduced, *kept]):
            back = [order.index(axis) for axis in range(len(order))]
            moved = {node: graph.permute(self._as_array(graph.permute(node, order)), back) for node in fixed}
            terms = tuple(graph.rewrite(nest.terms, moved))
            found[terms] = nest._replace(terms=dict(zip(terms, nest.terms.values(), strict=True)))
        return [own for own in found.values() if len(own.terms) == len(nest.terms)] or [nest]

    def _as_array(self, value: Node) -> Node:
        """A value of the fixed arrays, as one more of them."""
        if value.op == "input" or (value.op == "reshape" and value.args[0].op == "input"):
            return value
        before = self.program.before
        (value,) = graph.rewrite(
            [value], {graph.leaf(name, each.shape): each for name, each in before.items()}
        )
        name = next((name for name, each in before.items() if each is value), ("fixed", "moved", len(before)))
        self.program = self.program._replace(before=before | {name: value})
        return graph.leaf(name, value.shape)

    def _written(self, level: Level, kind: str = "List") -> str:
        parts, private = [], self._private
        for (nest, axis), lanes in zip(level.nests, level.lanes, strict=True):
            if lanes.lanes > WARP:
                lanes = lanes._replace(
                    shares=private.take(MOST_THREADS // WARP * len(nest.terms) * lanes.wide)
                )
            parts.append(self._module.nest(nest, axis, lanes, private.home, private.home))
        return listed(parts, kind)

    def _ends(self) -> dict[str, str]:
        """The nests that start and end the states and the sums."""
        enter, leave, home = [], [], self._private.home

        def cleared(name: Name, shape: Shape) -> Home:
            return home(name, shape)._replace(adds=False, has_shares=False)

        for state in states_of(self.program):
            name, index = state.attribute, state.attribute[1]
            enter.append(self._copy(graph.leaf(("enter", index), state.shape), name, name, home, home))
            leave.append(self._copy(state, ("leave", index), name, home, home))
        for name, shape in self._private.written.items():
            if kind_of(name) == "sum":
                enter.append(self._copy(graph.constant(0, shape), name, name, home, cleared))
                leave.append(self._copy(graph.leaf(name, shape), name, name, home, self._private.outside))
        return {"Enter": listed(enter), "Leave": listed(leave)}

    def _copy(
        self, value: Node, target: Name, like: Name, reads: Homes, writes: Homes, lanes: Lanes | None = None
    ) -> str:
        """A nest that is cut as the array `like` is."""
        shape = value.shape
        nest = Nest(
            "map", shape, (), False, 0, {value: [Target(target, shape, shape, shape, (0,) * len(shape))]}
        )
        return self._module.nest(nest, self._private.axes.get(like), lanes or Lanes(), reads, writes)


def states_of(program: Program) -> list[Node]:
    """Their leaves."""
    return [
        graph.leaf(("state", name[1]), new.shape) for name, new in program.body.items() if name[0] == "new"
    ]
