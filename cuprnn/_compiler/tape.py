"""Which forward values to keep for backward: the cheapest set from which the needed ones can be computed."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Generic

from cuprnn._cache import cached
from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, Node, Vertex
from cuprnn._compiler.loop import Loop
from cuprnn._compiler.operations import COMPARISONS

_End = tuple[Vertex, int]

_CHEAP = (
    *("add", "subtract", "multiply", "negative", "abs", "sign", "maximum", "minimum", "where", *COMPARISONS),
    *("stop_gradient", "slice", "concatenate", "broadcast", "constant", "input", *graph.DRAWS),
)


def cheapest(
    forward: Iterable[Vertex],
    backward: Sequence[Vertex],
    is_source: Callable[[Vertex], bool],
    cost: Callable[[Vertex], int],
) -> list[Vertex]:
    """What to keep of the values below `forward`, to compute `backward`. No source is computed again.

    That is a minimum vertex cut between the sources and what backward reads. Of equal cuts it takes the one
    nearest to backward, which leaves the least to compute again.
    """
    values = graph.walk(forward)
    lost = graph.dependents(values, is_source)
    flow = _Flow[Vertex]()
    for value in values:
        if value in lost:
            flow.add(value, cost(value), [] if is_source(value) else [a for a in value.args if a in lost])
    for value in graph.walk(backward, set(values)):
        if value in lost:
            flow.fill_from(value)
    return [value for value in values if flow.is_cut(value)]


@cached(128)
def taped(loop: Loop) -> tuple[Node, ...]:
    """For a back end that computes only cheap operations again. Feeds and states are gone by then."""

    def is_source(node: Node) -> bool:
        return node in loop.feeds or node in loop.states or (node.op not in _CHEAP and node.shape[0] == ROWS)

    forward, backward = [*loop.new_states, *loop.shown], [node for group in loop.backward for node in group]
    return tuple(cheapest(forward, backward, is_source, lambda node: node.width))


class _Flow(Generic[Vertex]):
    """A maximum flow down to the sources. A value is an edge from its top (0) to its bottom (1)."""

    def __init__(self) -> None:
        self._room: dict[_End[Vertex], dict[_End[Vertex], float]] = defaultdict(dict)
        self._outlets: set[_End[Vertex]] = set()
        self._full: set[_End[Vertex]] = set()  # ends that flow reaches, and cannot go on from

    def add(self, value: Vertex, cost: int, args: Sequence[Vertex]) -> None:
        self._room[value, 0][value, 1] = cost
        self._room[value, 1] |= {(arg, 0): math.inf for arg in args}
        if not args:
            self._outlets.add((value, 1))

    def fill_from(self, value: Vertex) -> None:
        while path := self._path_from((value, 0)):
            amount = min(self._room[start][stop] for start, stop in path)
            for start, stop in path:
                self._room[start][stop] -= amount
                self._room[stop][start] = self._room[stop].get(start, 0) + amount

    def is_cut(self, value: Vertex) -> bool:
        return (value, 0) in self._full and (value, 1) not in self._full

    def _path_from(self, first: _End[Vertex]) -> list[tuple[_End[Vertex], _End[Vertex]]]:
        """The edges of a shortest one with room. An end that has none never gets one, and is marked full."""
        came_from, queue = {first: first}, [first]
        for end in queue:
            if end in self._outlets:
                path = []
                while end != first:
                    path.append((came_from[end], end))
                    end = came_from[end]
                return path
            for stop, left in self._room[end].items():
                if left and stop not in came_from and stop not in self._full:
                    came_from[stop] = end
                    queue.append(stop)
        self._full.update(queue)
        return []
