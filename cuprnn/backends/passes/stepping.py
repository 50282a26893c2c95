"""`Stepping`: the interpreter's Python loop over the steps, which time loops and scans share."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from cuprnn._arrays import Array, DType
from cuprnn._compiler import graph, options
from cuprnn._compiler.graph import Node
from cuprnn.backends.batch import RESTARTS, UNMASKED
from cuprnn.backends.interface import Task
from cuprnn.backends.passes.ir import shown_roles
from cuprnn.backends.passes.operands import Operands


def saved_row(task: Task) -> tuple[int, DType]:
    """The old states, side by side."""
    return sum(task.state_sizes), task.wide_dtype


class Stepping:
    """One layer and direction's steps, forward or backward as the pass is.

    Args:
        fixed: The leaves that are the same at every step. Those with rows have one for each sequence.

    Attributes:
        carried: The states or their gradients, for each sequence.
    """

    def __init__(self, own: Operands, direction: int, fixed: Mapping[Node, Array]) -> None:
        self._direction, self._sizes = direction, own.task.sizes
        self._backwards = (own.task.spec.reverse or direction > 0) != own.described.signature.backward
        self.carried = [own.xp.zeros((own.batch.size, width), own.dtype) for width in own.task.state_sizes]
        for index, carried in enumerate(self.carried):
            if (first := own.state("first", index, direction)) is not None:
                carried[...] = first.astype(own.dtype, copy=False)
        self._by_sequence = {leaf: array for leaf, array in fixed.items() if leaf.shape[0] == graph.ROWS}
        self._fixed, rates = dict(fixed), own.scalars.rates
        self._fixed[options.DROPOUT_SCALE] = own.xp.full((1, 1), 1 / (1 - rates.recurrent_dropout), own.dtype)
        self._fixed[options.ZONEOUT] = own.xp.full((1, 1), rates.zoneout, own.dtype)

    def forward(
        self,
        own: Operands,
        states: Sequence[Node],
        new_states: Sequence[Node],
        shown: Sequence[Node],
        by_row: dict[Node, Array],
    ) -> list[Array]:
        """It writes y, the outputs and the tape, and returns the flat rows of all that is shown."""
        widths = (math.prod(own.task.settled(node.shape[1:])) for node in shown)
        found = [own.xp.zeros((own.count, width), own.dtype) for width in widths]
        saved = self.saved(own) if "saved" in own else []
        self.run(own, states, [*new_states, *shown, *states[: len(saved)]], by_row, [*found, *saved])
        for role, values in zip(shown_roles(len(found) - 1), found, strict=True):
            if role in own:
                own.block(role, self._direction)[...] = values
        return found

    def run(
        self,
        own: Operands,
        carried: Sequence[Node],
        roots: list[Node],
        by_row: dict[Node, Array],
        targets: Sequence[Array],
        totals: Sequence[Array] = (),
    ) -> None:
        """The first `roots` are the new values of `carried`. The next fill the flat rows of `targets`.

        The rest are added to `totals`, which have their shapes, with B for the rows.
        """
        evaluator = own.evaluator(roots, [node for node in by_row if node.op != "input"])
        direction, stored = self._direction, len(carried) + len(targets)
        for leaf in evaluator.leaves:
            if leaf.op in graph.DRAWS:
                by_row[leaf] = own.noise.drawn(leaf, own.op.layer, direction)[own.rows]
            elif leaf in (options.LIVE, options.RESTART):
                by_row[leaf] = own.has_flag(UNMASKED if leaf is options.LIVE else RESTARTS, direction)
        by_row = {leaf: array.astype(own.dtype, copy=False) for leaf, array in by_row.items()}
        for rows in self._steps(own):
            count = rows.stop - rows.start
            now = {leaf: array[:count].copy() for leaf, array in zip(carried, self.carried, strict=True)}
            now |= {leaf: array[rows] for leaf, array in by_row.items()}
            now |= {leaf: array[:count] for leaf, array in self._by_sequence.items()}
            results = evaluator(self._fixed | now, count, self._sizes)
            places = [*(array[:count] for array in self.carried), *(array[rows] for array in targets)]
            for place, values in zip(places, results[:stored], strict=True):
                place[...] = values.astype(place.dtype, copy=False).reshape(place.shape)
            for total, values in zip(totals, results[stored:], strict=True):
                total[: len(values)] += values
        for index, values in enumerate(self.carried):
            own.write_last(index, values, direction)

    def saved(self, own: Operands) -> list[Array]:
        """The rows of each old state on the tape."""
        saved = own.read("saved", self._direction)
        edges = itertools.accumulate(own.task.state_sizes, initial=0)
        return [saved[:, start:stop] for start, stop in itertools.pairwise(edges)]

    def _steps(self, own: Operands) -> Iterator[slice]:
        """The rows of each, counted from the chunk's first."""
        edges = own.batch.offsets[own.steps.start : own.steps.stop + 1] - own.rows.start
        steps = list(itertools.starmap(slice, itertools.pairwise(edges.tolist())))
        return reversed(steps) if self._backwards else iter(steps)
