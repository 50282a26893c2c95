"""Which forward values to keep for backward: the cheapest set from which the needed ones can be computed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

Value = TypeVar("Value", bound=Hashable)

_UNCUTTABLE = 1 << 30


def cheapest_cut(
    needed: Iterable[Value], made_from: Mapping[Value, Sequence[Value]], cost: Callable[[Value], int]
) -> list[Value]:
    """A minimum vertex cut between `needed` and the values that are made from nothing, by maximum flow.

    Of equal cuts it takes the one nearest to `needed`, which leaves the least to compute again.
    """
    # Flow runs from the needed values down. A value is an edge from its top (0) to its bottom (1).
    room: dict[Hashable, dict[Hashable, int]] = defaultdict(lambda: defaultdict(int))
    for value in needed:
        room["needed"][value, 0] = _UNCUTTABLE
    for value, args in made_from.items():
        room[value, 0][value, 1] = cost(value)
        room[value, 1].update(dict.fromkeys([(arg, 0) for arg in args] if args else ["sources"], _UNCUTTABLE))
    while "sources" in (reached := _reach(room)):
        path, end = [], "sources"
        while end != "needed":
            path.append((reached[end], end))
            end = reached[end]  # type: ignore[assignment]
        flow = min(room[start][stop] for start, stop in path)
        for start, stop in path:
            room[start][stop] -= flow
            room[stop][start] += flow
    return [value for value in made_from if (value, 0) in reached and (value, 1) not in reached]


def _reach(room: Mapping[Hashable, Mapping[Hashable, int]]) -> dict[Hashable, Hashable]:
    """Every end that flow can still reach, with the one that it comes from."""
    reached: dict[Hashable, Hashable] = {"needed": None}
    queue: list[Hashable] = ["needed"]
    for start in queue:
        for stop, left in room[start].items():
            if left and stop not in reached:
                reached[stop] = start
                queue.append(stop)
    return reached
