"""Each path through the kernels, forced at a size where the planner would not choose it."""

from dataclasses import replace
from typing import NamedTuple

from cuprnn.backends.fused.plan import plans


class Family(NamedTuple):
    route: str
    members: int
    split: int = 1
    rows: int = 8
    warps: tuple[int, int] | None = None
    groups: int | None = None  # fewer than the tiles, which then interleave
    matrix: str = "registers"
    one_by_one: bool = False

    @property
    def needs(self):
        return ["cluster"] if self.route == "cluster" or self.split > 1 else []

    def plan(self, variant, sequences, directions, limits):
        roomy = limits._replace(processors=10_000, clusters=(1000,) * len(limits.clusters))
        fitting = [
            plan
            for plan in plans(variant, self.rows, directions, roomy)
            if (plan.tiling.route, plan.tiling.members, plan.tiling.split, plan.tiling.rows) == self[:4]
            and self.warps in (None, (plan.tiling.warps_m, plan.tiling.warps_k))
        ]
        plan = min(fitting, key=lambda plan: (plan.tiling.threads, plan.step_time))
        tiling = replace(plan.tiling, interleaved=True, stages=1, ring_slots=8) if self.groups else replace(plan.tiling, ring_slots=8)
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
}
