"""Choosing a tiling: a pure function of the problem and the GPU's limits."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from cuprnn.backends.fused.candidates import tilings
from cuprnn.backends.fused.cost import visit_time
from cuprnn.backends.fused.tiling import Limits, Tiling
from cuprnn.backends.fused.variant import Variant, ceil_div


class Plan(NamedTuple):
    tiling: Tiling
    groups: int  # for each strand, which is a direction or a layer
    side_by_side: int  # strands in one launch
    visits: int  # that one step of the whole batch takes, one after the other
    busy_blocks: int

    @property
    def step_time(self) -> float:
        """An estimate in µs, for all strands."""
        return max(bound.linear_time for bound in self.bounds())

    @property
    def linear_time(self) -> float:
        alone, crowding = visit_time(self.tiling)
        return self.visits * (alone + crowding * self.busy_blocks)

    def bounds(self) -> list["Plan"]:
        """However well interleaved tiles overlap, a step takes as long as it would for one tile alone."""
        if not self.tiling.interleaved:
            return [self]
        return [self, self._replace(tiling=replace(self.tiling, interleaved=False, stages=2), visits=1)]


@functools.lru_cache(maxsize=512)
def best_plan(variant: Variant, sequences: int, strands: int, limits: Limits) -> Plan | None:
    """The plan that should be fastest, or `None` if the layer is too wide for any."""
    best, least = None, math.inf
    for alone, tiling in _ranked_tilings(variant, limits):
        if alone >= least:
            break
        plan = plan_for(tiling, sequences, strands, limits)
        if plan is not None and plan.visits * alone < least and (time := plan.step_time) < least:
            best, least = plan, time
    return best


def plans(variant: Variant, sequences: int, strands: int, limits: Limits) -> list[Plan]:
    """All that could run."""
    found = (plan_for(tiling, sequences, strands, limits) for _, tiling in _ranked_tilings(variant, limits))
    return [plan for plan in found if plan is not None]


def plan_for(tiling: Tiling, sequences: int, strands: int, limits: Limits) -> Plan | None:
    """How to spread the batch over the GPU with this tiling, if it suits the batch at all."""
    tiles = ceil_div(sequences, tiling.rows)
    if tiling.rows - 8 >= sequences:
        return None
    room = limits.resident_blocks(tiling.cluster) // tiling.members
    if tiling.route != "l2":
        # These groups wait for nobody outside their cluster, so the GPU may run them in waves.
        groups, side_by_side, turns = tiles, strands, ceil_div(tiles * strands, room)
        running = min(room, tiles * strands)
    else:
        side_by_side = min(strands, room)
        groups = min(tiles, room // side_by_side)
        if tiling.interleaved != (groups < tiles):
            return None
        turns = ceil_div(tiles, groups)
        groups = ceil_div(tiles, turns)
        turns, running = turns * ceil_div(strands, side_by_side), groups * side_by_side
    return Plan(tiling, groups, side_by_side, turns, running * tiling.members)


@functools.lru_cache(maxsize=16)
def _ranked_tilings(variant: Variant, limits: Limits) -> list[tuple[float, Tiling]]:
    """Each with the time of one visit on an idle GPU, which no plan with it can beat."""
    return sorted(
        ((visit_time(tiling)[0], tiling) for tiling in tilings(variant, limits)), key=lambda each: each[0]
    )
