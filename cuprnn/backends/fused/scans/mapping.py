"""Which thread takes which element of a nest. Times are in cycles."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, SEQUENCES, Name, kind_of
from cuprnn._compiler.scan import PER_SEQUENCE
from cuprnn.backends.affine import Number, constant_of, terms_of
from cuprnn.backends.fused.plan import ceil_div, rates
from cuprnn.backends.fused.scans.elements import FOUR, Patch, in_fours, patch_of
from cuprnn.backends.nests import indices
from cuprnn.backends.nests.fusion import Nest, instructions_of
from cuprnn.backends.nests.indices import Counter, Quotient, Remainder
from cuprnn.backends.nests.scalars import Place, Scalar
from cuprnn.backends.nests.slices import Slicing

WARP = 32
_MOST_INSTRUCTIONS, _MOST_LOADED = 600, 64  # of the patches that a thread has in flight
_LANES_IN_WARP = [(1, True), (WARP, True), *itertools.product((2, 4, 8, 16), (True, False))]


class Lanes(NamedTuple):
    """As `kernels/scan/nests.cuh` describes them.

    Attributes:
        wide, deep: The neighbours in a `Patch`.
        are_neighbours: A result's lanes are. Otherwise those of neighbouring results are.
        is_even: No lane runs out of values.
        shares: Where in shared memory a result's warps meet.
    """

    wide: int = 1
    deep: int = 1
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
        latency: Of a load that is not from shared memory.
    """

    threads: int
    sms: int = 1
    rows: int = 1
    steps: int = 1
    sequences: int = 1
    is_on_chip: Callable[[Name], bool] = lambda name: False
    latency: float = rates.SCAN_L2_LATENCY


class Estimate(NamedTuple):
    """`issue` is how long a nest keeps an SM busy, and `latency` how long it takes on an idle one."""

    lanes: Lanes
    threads: int
    issue: float
    latency: float

    @property
    def time(self) -> float:
        return self.issue + self.latency


def best_lanes(nest: Nest, slicing: Slicing, axis: int | None, team: Team) -> Estimate:
    """`axis` is the one of which the team takes a slice."""
    found: list[Estimate] = []
    for wide, deep in itertools.product((1, FOUR), repeat=2):
        if patch := patch_of(nest, slicing, axis, wide, deep):
            work = _Work(nest, patch, team)
            if work.loaded <= _MOST_LOADED or not found:
                found += work.estimates(Lanes(wide, deep))
    return min(found, key=lambda each: each.time)


def side_by_side(estimates: Sequence[Estimate], threads: int) -> tuple[list[Lanes], float, float]:
    """A level's nests, each starting where the one before ends. With their issue time and latency."""
    lanes, first, busy = [], 0, np.zeros(threads // WARP)
    for each in estimates:
        first, warps = 0 if each.lanes.lanes > WARP else first, ceil_div(each.threads, WARP)
        lanes.append(each.lanes._replace(first_thread=first * WARP))
        busy[(first + np.arange(min(warps, len(busy)))) % len(busy)] += each.latency
        first = (first + warps) % len(busy)
    return lanes, sum(each.issue for each in estimates), float(busy.max())


class _Work:
    """A nest in patches of one size."""

    def __init__(self, nest: Nest, patch: Patch, team: Team) -> None:
        self._patch, self._team, shares = patch, team, _shares_of(patch.roots)
        loaded = {each.attribute: share for each, share in shares.items() if each.op == "load"}
        self._loads = [(group, loaded[group[0]]) for group in in_fours(loaded)]
        self._stores = [
            (group, 1.0) for term in patch.places for places in term for group in in_fours(places)
        ]
        self.loaded = math.ceil(sum(loaded.values()))
        self._results = sum(map(len, patch.values))
        self._weight = len(patch.roots) * bool(nest.reduced) + 2
        work = sum(share * instructions_of(each.op) for each, share in shares.items())
        self._weight += math.ceil(work + 2 * sum(share for _, share in self._loads))
        self._count, self._depth = (graph.elements(tuple(c.size for c in own)) for own in patch[:2])
        rows = {ROWS: team.rows, SEQUENCES: team.sequences}.get(nest.shape[0], 1)
        self._sums_rows = nest.shape[0] in (ROWS, SEQUENCES) and 0 in nest.reduced
        self._count *= team.sequences if nest.by_sequence else 1 if self._sums_rows else rows
        self._depth *= team.steps if nest.by_sequence else rows if self._sums_rows else 1

    def estimates(self, patch: Lanes) -> Iterator[Estimate]:
        team, count, depth = self._team, self._count, self._depth
        is_fixed = all(isinstance(each.size, int) for each in self._patch.kept)
        is_known = not self._sums_rows and all(isinstance(each.size, int) for each in self._patch.reduced)
        most = team.threads // count if team.sms == team.rows == 1 and is_fixed else 0
        ways = [*_LANES_IN_WARP, *((1 << n, True) for n in range(6, most.bit_length()))]
        ways = [way for way in ways if way[0] < 2 * depth]
        loading, storing = (self._transactions(groups, ways) for groups in (self._loads, self._stores))
        is_far = any(not team.is_on_chip(group[0].array) for group, _ in self._loads)
        wait = team.latency if is_far else rates.SCAN_CHIP_LATENCY
        at_once = max(1, min(4 * FOUR, _MOST_LOADED // (self.loaded + 1), _MOST_INSTRUCTIONS // self._weight))

        for (lanes, are_neighbours), loads, stores in zip(ways, loading, storing, strict=True):
            trips, rounds = ceil_div(depth, lanes), ceil_div(count * lanes, team.threads)
            unrolled = ceil_div(trips, ceil_div(trips, at_once))
            most = 1 if self._sums_rows or lanes > WARP else max(1, min(FOUR, at_once // unrolled))
            together, levels = ceil_div(rounds, ceil_div(rounds, most)), math.log2(lanes)
            is_even = lanes * unrolled == 1 or (is_known and depth % (lanes * unrolled) == 0)
            own = patch._replace(lanes=lanes, are_neighbours=are_neighbours, is_even=is_even)

            ending = 2 * self._results * levels + 3 * len(self._stores) + rates.SCAN_NEST_INSTRUCTIONS
            instructions = trips * self._weight + ending
            memory = trips * loads + stores + self._results * levels
            busy = max(instructions / 4, memory) + memory / 8
            waiting = ceil_div(trips, unrolled) * wait + rates.SCAN_SHUFFLE_LATENCY * levels
            latency = (
                ceil_div(rounds, together) * waiting + rounds * instructions * rates.SCAN_INSTRUCTION_LATENCY
            )
            latency += 2 * rates.SCAN_BLOCK_BARRIER * (lanes > WARP)
            issue = ceil_div(count * lanes, WARP * team.sms) * busy
            yield Estimate(own._replace(rounds=together, unrolled=unrolled), count * lanes, issue, latency)

    def _transactions(
        self, groups: Sequence[tuple[list[Place], float]], ways: Sequence[tuple[int, bool]]
    ) -> np.ndarray:
        """For each way, the cycles for which a warp's accesses keep the SM's memory busy."""
        threads, total = np.arange(WARP), np.zeros(len(ways))
        flat = [divmod(threads, n) if is_near else divmod(threads, WARP // n)[::-1] for n, is_near in ways]
        rows, values = [], dict[Hashable, np.ndarray]()
        for side, counters in enumerate(self._patch[:2]):
            rows.append(_decoded(np.array([each[side] for each in flat]), counters, values))
        for (place, *others), share in groups:
            has_rows, sizes = place.shape[0] in (ROWS, SEQUENCES), [graph.elements((n,)) for n in place.shape]
            is_per_sequence = place.shape[0] == ROWS and kind_of(place.array) in PER_SEQUENCE
            is_summed = self._sums_rows and has_rows and not is_per_sequence
            if self._sums_rows and not (is_summed or self._patch.reduced):
                continue  # it is read once for all rows
            row = (rows[0] + rows[1] * WARP * is_summed) * has_rows
            offsets = _evaluated(indices.flattened(place.position, sizes), values) + row * math.prod(sizes)
            is_on_chip = self._team.is_on_chip(place.array)
            count = _conflicts(offsets, 1 + len(others)) if is_on_chip else _distinct(offsets // WARP)
            total += share * np.maximum(count, 2 if others else 1)
        return total


def _shares_of(roots: Sequence[Scalar]) -> dict[Scalar, float]:
    """About how often each is computed: a branch is taken half of the time."""
    shares = dict.fromkeys(graph.walk(roots), 0.0) | dict.fromkeys(roots, 1.0)
    for scalar in reversed(shares):
        for arg in scalar.args:
            shares[arg] = max(shares[arg], shares[scalar] / (2 if scalar.op == "choose" else 1))
    return shares


def _decoded(flat: np.ndarray, counters: Sequence[Counter], values: dict[Hashable, np.ndarray]) -> np.ndarray:
    """Gives each counter its values. What is left over counts rows."""
    for each in reversed(counters):
        flat, values[each] = divmod(flat, graph.elements((each.size,)))
    return flat


def _evaluated(number: Number, values: Mapping[Hashable, np.ndarray]) -> np.ndarray:
    total = np.asarray(constant_of(number))
    for atom, factor in terms_of(number).items():
        if isinstance(atom, Quotient | Remainder):
            parts = divmod(_evaluated(atom.number, values), atom.divisor)
            total = total + factor * parts[isinstance(atom, Remainder)]
        elif atom in values:
            total = total + factor * values[atom]
    return total


def _distinct(values: np.ndarray) -> np.ndarray:
    """In each row."""
    return 1 + np.count_nonzero(np.diff(np.sort(values)), axis=1)


def _conflicts(offsets: np.ndarray, width: int) -> np.ndarray:
    """In each row, the most different words that one bank of shared memory is asked for."""
    ordered = np.sort(offsets // width)
    is_new = np.diff(ordered, prepend=ordered[:, :1] - 1) > 0
    banks = ordered[:, :, None] % (WARP // width) == np.arange(WARP // width)
    return (banks & is_new[:, :, None]).sum(1).max(1)
