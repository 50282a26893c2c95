"""The few tilings that serve a layer at every batch size, and the best of them for one batch."""

from typing import Any

import numpy as np

from cuprnn._cache import cached
from cuprnn.backends.fused.plan.arithmetic import Table, padded
from cuprnn.backends.fused.plan.candidates import select, tables
from cuprnn.backends.fused.plan.cost import Cost, Plan, cost_of, spread
from cuprnn.backends.fused.plan.tiling import Tiling
from cuprnn.backends.fused.plan.workload import Limits, Workload

# Each further tiling is a kernel to compile. It must gain 3% at a common batch size, or 25% at any other.
_COMMON_SIZES = {8, 16, 24, 32, 64, 128, 192, 256, 384, 512, 640, 768, 1024}
_OTHER_SIZES = {padded(factor << power) for factor in (9, 10, 12, 14) for power in range(10)}
_SIZES: Any = np.array(sorted(_COMMON_SIZES | _OTHER_SIZES | {2048, 4096, 1 << 16}))[:, None]
_TOLERANCES = np.array([[1.03 if size in _COMMON_SIZES else 1.25] for size in _SIZES.flat])


@cached(4096)
def best_plan(workload: Workload, sequences: int, chains: int, limits: Limits) -> Plan | None:
    """The plan that should be fastest, or `None` if the GPU cannot hold this workload at any batch size."""
    plans = (
        spread(tiling, cost, max(1, sequences), chains, limits)
        for tiling, cost in _shortlist(workload, chains, limits)
    )
    return min(plans, key=lambda plan: plan.step_time, default=None)


def tilings_over_batches(workload: Workload, chains: int, limits: Limits) -> list[Tiling]:
    """All that `best_plan` chooses from, with those for small batches first."""
    return [tiling for tiling, _ in _shortlist(workload, chains, limits)]


@cached(256)
def _shortlist(workload: Workload, chains: int, limits: Limits) -> list[tuple[Tiling, Cost]]:
    finalists = _finalists(workload, limits)
    # Through L2, only an interleaved tiling takes more tiles than the GPU holds at once.
    serves_all = any(table.route != "l2" or table.interleaved for table, _ in finalists)
    if not (serves_all or (finalists and workload.inputs)):
        return []
    times: Any = np.hstack(
        [spread(table, cost, _SIZES, chains, limits).step_time for table, cost in finalists]
    )
    columns = [(table, cost, number) for table, cost in finalists for number in range(np.size(table.units))]
    least = times.min(axis=1, keepdims=True)
    slowdowns = np.divide(times, least, out=np.ones_like(times), where=least < np.inf)
    chosen = (columns[column] for column in _cover(slowdowns))
    return [(select(table, number), cost.select(number)) for table, cost, number in chosen]


def _cover(slowdowns: Table) -> list[int]:
    """Few columns, such that every row has one within its tolerance: a greedy set cover."""
    serves, merit = slowdowns <= _TOLERANCES, np.where(slowdowns <= _TOLERANCES, 1 / slowdowns, 0)
    chosen, unserved = [], np.ones(len(serves), bool)
    while unserved.any():
        # The size that the fewest tilings serve leaves the least choice, so it chooses first.
        hardest = np.where(unserved, serves.sum(axis=1), np.inf).argmin()
        chosen.append(int((serves[hardest] * merit[unserved].sum(axis=0)).argmax()))
        unserved &= ~serves[:, chosen[-1]]
    for column in chosen[::-1]:
        others = [other for other in chosen if other != column]
        if serves[:, others].any(axis=1).all():
            chosen = others
    return sorted(chosen, key=lambda column: serves[:, column].argmax())


@cached(64)
def _finalists(workload: Workload, limits: Limits) -> list[tuple[Tiling, Cost]]:
    """Tilings with the same group and tile spread alike, so only the fastest at some load can win."""
    found = []
    for table in tables(workload, limits):
        cost = cost_of(table)
        width = table.width * (not workload.gemms)
        sizes = table.tile_sequences, table.units, table.split_k, table.teams, width
        kinds: Any = np.ravel_multi_index(sizes, [np.max(size) + 1 for size in sizes])
        firsts, is_kept = np.diff(np.sort(kinds), prepend=-1) > 0, np.zeros(len(kinds), bool)
        iteration = cost.iteration + cost.contention * limits.sms
        for time in (cost.step_time(1, 0), cost.step_time(1, limits.sms), iteration):
            is_kept[np.lexsort((time, kinds))[firsts]] = True
        found.append((select(table, is_kept), cost.select(is_kept)))
    return found
