"""Which thread takes which element of a nest. Times are in cycles."""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, SEQUENCES, Name, Shape, kind_of
from cuprnn.backends.affine import Number, constant_of, terms_of, variable
from cuprnn.backends.fused.plan import ceil_div, rates
from cuprnn.backends.nests import indices
from cuprnn.backends.nests.fusion import Nest, instructions_of
from cuprnn.backends.nests.indices import Counter, Position, Quotient, Remainder
from cuprnn.backends.nests.scalars import Place

WARP = 32
AT_ONCE, _MOST_AT_ONCE = 320, 8  # about so many instructions, of so many elements, are in flight in a thread


class Lanes(NamedTuple):
    """As `kernels/scan/nests.cuh` describes them.

    Attributes:
        are_neighbours: A result's lanes are. Otherwise those of neighbouring results are.
        is_even: No lane runs out of values.
        shares: Where in shared memory a result's warps meet.
    """

    lanes: int = 1
    are_neighbours: bool = True
    rounds: int = 1
    unrolled: int = 1
    is_even: bool = True
    first_thread: int = 0
    shares: int = 0


class Team(NamedTuple):
    """The threads that run a nest.

    Attributes:
        rows, steps, sequences: The rows of all, of one sequence, and the sequences.
        is_on_chip: Whether an array lies in shared memory.
        latency: Of any other load.
        keeps_fixed: It has the registers to keep a few values that are the same at every step.
    """

    threads: int
    sms: int = 1
    rows: int = 1
    steps: int = 1
    sequences: int = 1
    is_on_chip: Callable[[Name], bool] = lambda name: False
    latency: float = rates.SCAN_L2_LATENCY
    keeps_fixed: bool = False


class Estimate(NamedTuple):
    """`issue` is how long a nest keeps an SM busy, and `latency` how long it takes on an idle one."""

    lanes: Lanes
    threads: int
    issue: float
    latency: float


def counters_of(shape: Shape, reduced: Sequence[int]) -> tuple[Position, list[Counter], list[Counter]]:
    """A position, and the counters of its kept and reduced axes. Fixed axes in a row share one."""
    position: list[Number] = [0] * len(shape)
    found: list[list[Counter]] = [[], []]
    for is_reduced, counters in enumerate(found):
        axes = [
            a
            for a, size in enumerate(shape)
            if (a in reduced) == is_reduced and size not in (1, ROWS, SEQUENCES)
        ]
        for _, group in itertools.groupby(axes, lambda axis: axis if isinstance(shape[axis], str) else None):
            own = list(group)
            sizes = [shape[axis] for axis in own]
            counters.append(Counter(f"{'ik'[is_reduced]}{own[0]}", math.prod(sizes) if own[1:] else sizes[0]))
            flat = variable(counters[-1])
            for axis, index in zip(own, indices.unflattened(flat, sizes) if own[1:] else [flat], strict=True):
                position[axis] = index
    return tuple(position), found[0], found[1]


def best_lanes(nest: Nest, shape: Shape, team: Team) -> Estimate:
    """`shape` is the part of the nest's that the team takes."""
    position, kept, reduced = counters_of(shape, nest.reduced)
    element = nest.element(position)
    scalars = graph.walk(value for value, _ in element)
    loads = [each.attribute for each in scalars if each.op == "load"]
    weight = len(element) + sum(instructions_of(each.op) for each in scalars) + 2 * len(loads)
    stores = sum(len(places) for _, places in element)
    count, depth = (graph.elements(tuple(each.size for each in own)) for own in (kept, reduced))
    rows = {ROWS: team.rows, SEQUENCES: team.sequences}.get(shape[0], 1)
    is_across = rows > 1 and 0 in nest.reduced
    if is_across:
        count, depth = (
            (count * team.sequences, depth * team.steps) if nest.by_sequence else (count, depth * rows)
        )
    else:
        count *= rows
    has_fixed_count, has_fixed_depth = (
        all(isinstance(each.size, int) for each in own) for own in (kept, reduced)
    )
    wait = max(
        (rates.SCAN_CHIP_LATENCY if team.is_on_chip(p.array) else team.latency for p in loads), default=0
    )

    def estimate(lanes: int, are_neighbours: bool) -> Estimate:
        trips, rounds = ceil_div(depth, lanes), ceil_div(count * lanes, team.threads)
        at_once = max(1, min(_MOST_AT_ONCE * (1 + (weight < 12)), AT_ONCE // weight))
        unrolled = ceil_div(trips, ceil_div(trips, at_once))
        together = (
            1
            if is_across or lanes > WARP
            else ceil_div(rounds, ceil_div(rounds, max(1, at_once // unrolled)))
        )
        is_even = has_fixed_depth and not is_across and depth % (lanes * unrolled) == 0
        is_kept = (
            team.keeps_fixed and (unrolled, together) == (trips, rounds) and count * lanes >= team.threads
        )
        repeated = (
            place for place in loads if not (is_kept and kind_of(place.array) in ("fixed", "context"))
        )
        memory = sum(_transactions(place, kept, reduced, lanes, are_neighbours, team) for place in repeated)
        joining = len(element) * math.log2(lanes)
        per_warp = trips * max(weight / 4, memory) + joining + stores + 2
        batches = ceil_div(rounds, together)
        latency = batches * (ceil_div(trips, unrolled) * wait + rates.SCAN_SHUFFLE_LATENCY * math.log2(lanes))
        latency += rounds * trips * weight * rates.SCAN_INSTRUCTION_LATENCY + rates.SCAN_BLOCK_BARRIER * 2 * (
            lanes > WARP
        )
        own = Lanes(lanes, are_neighbours, together, unrolled, is_even)
        return Estimate(own, count * lanes, ceil_div(count * lanes, WARP * team.sms) * per_warp, latency)

    most = team.threads // count if team.sms == 1 and team.rows == 1 and has_fixed_count else 0
    widths = [1 << n for n in range(11) if n == 0 or (1 << n < 2 * depth and 1 << n <= max(WARP, most))]
    found = (estimate(n, own) for n in widths for own in (True, False) if own or 1 < n < WARP)
    return min(found, key=lambda each: each.issue + each.latency)


def _transactions(
    place: Place,
    kept: Sequence[Counter],
    reduced: Sequence[Counter],
    lanes: int,
    are_neighbours: bool,
    team: Team,
) -> float:
    """The cycles for which one warp's load keeps the SM's memory busy."""
    sizes = [graph.elements((size,)) for size in place.shape]
    offset, per_warp, addresses = indices.flattened(place.position, sizes), max(1, WARP // lanes), set()
    for thread in range(WARP):
        flat = divmod(thread, lanes) if are_neighbours else divmod(thread, per_warp)[::-1]
        values: dict[Hashable, int] = {}
        for counters, index in zip((kept, reduced), flat, strict=True):
            for each in reversed(counters):
                index, values[each] = divmod(index, graph.elements((each.size,)))
        addresses.add(_evaluated(offset, values))
    if team.is_on_chip(place.array):
        return max(collections.Counter(address % WARP for address in addresses).values())
    return len({address // WARP for address in addresses})


def _evaluated(number: Number, values: dict[Hashable, int]) -> int:
    total = constant_of(number)
    for atom, factor in terms_of(number).items():
        if isinstance(atom, Quotient | Remainder):
            total += (
                factor * divmod(_evaluated(atom.number, values), atom.divisor)[isinstance(atom, Remainder)]
            )
        else:
            total += factor * values.get(atom, 0)
    return total


def side_by_side(estimates: Sequence[Estimate], threads: int) -> tuple[list[Lanes], float, float]:
    """A level's nests, each starting where the one before ends. With their issue time and latency."""
    lanes, first, busy = [], 0, [0.0] * WARP
    for each in estimates:
        first = 0 if each.lanes.lanes > WARP else first
        lanes.append(each.lanes._replace(first_thread=first))
        for part in range(
            first * WARP // threads, ceil_div((first + min(each.threads, threads)) * WARP, threads)
        ):
            busy[part % WARP] += each.latency
        first = (first + ceil_div(each.threads, WARP) * WARP) % threads
    return lanes, sum(each.issue for each in estimates), max(busy)
