"""Each path through the kernels, forced at a size where the planner would not choose it."""

from dataclasses import replace
from typing import NamedTuple

from cuprnn.backends.fused.candidates import with_matrix_placed
from cuprnn.backends.fused.plan import plans
from cuprnn.backends.fused.tiling import Limits

H100 = Limits(90, 132, 232_448, (66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7))
A100 = Limits(80, 108, 166_912)
RTX_4090 = Limits(89, 128, 101_376)


class Family(NamedTuple):
    route: str
    members: int
    split: int = 1
    rows: int = 8
    warps: tuple[int, int] | None = None
    groups: int | None = None  # fewer than the tiles, which then interleave
    matrix: str = "registers"
    one_by_one: bool = False
    cell_warps: int = 0
    trades_registers: bool = False

    def suits(self, architecture):
        clusters = self.route == "cluster" or self.split > 1
        return architecture == 90 if self.trades_registers else architecture >= 90 or not clusters

    def plan(self, variant, sequences, directions, limits):
        roomy = limits._replace(processors=10_000, clusters=(1000,) * len(limits.clusters))
        fitting = [
            plan
            for plan in plans(variant, self.rows, directions, roomy)
            if (plan.tiling.route, plan.tiling.members, plan.tiling.split, plan.tiling.rows) == self[:4]
            and plan.tiling.cell_warps == self.cell_warps
            and self.warps in (None, (plan.tiling.warps_m, plan.tiling.warps_k))
        ]
        plan = min(fitting, key=lambda plan: (plan.tiling.threads, plan.step_time))
        tiling = replace(plan.tiling, interleaved=self.groups is not None)
        if self.trades_registers:
            tiling = replace(tiling, warps_k=2 * tiling.warps_k)
        tiling = replace(
            with_matrix_placed(replace(tiling, register_chunks=0, shared_chunks=0), limits), ring_slots=8
        )
        if self.matrix != "registers":
            in_shared = tiling.chunks if self.matrix == "shared" else tiling.chunks // 2
            tiling = replace(tiling, register_chunks=0, shared_chunks=in_shared, window=1)
        groups = self.groups or -(-sequences // self.rows)
        return plan._replace(tiling=tiling, groups=groups, side_by_side=1 if self.one_by_one else directions)


# For 41 ≤ H ≤ 48.
FAMILIES = {
    "block": Family("block", 1),
    "block-tall": Family("block", 1, rows=16, matrix="shared"),
    "cluster": Family("cluster", 3),
    "cluster-tall": Family("cluster", 2, rows=16),
    "scatter": Family("block", 3, split=3),
    "scatter-deep": Family("block", 2, split=2, warps=(2, 2)),
    "l2": Family("l2", 3, rows=16, one_by_one=True),
    "l2-split": Family("l2", 4, split=2, rows=16),
    "interleaved": Family("l2", 2, groups=2),
    "interleaved-split": Family("l2", 4, split=2, groups=1),
    "streamed": Family("l2", 2, groups=1, matrix="streamed", warps=(2, 2)),
    "block-apart": Family("block", 1, cell_warps=4),
    "cluster-apart": Family("cluster", 3, cell_warps=4),
    "scatter-apart": Family("block", 2, split=2, cell_warps=4),
    "l2-apart": Family("l2", 2, cell_warps=4),
    "interleaved-apart": Family("l2", 2, groups=2, cell_warps=4),
    "interleaved-split-apart": Family("l2", 4, split=2, groups=1, warps=(2, 2), cell_warps=4),
    "trading": Family("l2", 2, groups=1, cell_warps=4, trades_registers=True),
}
