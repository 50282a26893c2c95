"""Whether the persistent loop should take over GEMMs: forward that of x, and backward those for dW and dR."""

import math

from cuprnn.backends.fused.plan import rates
from cuprnn.backends.fused.plan.cost import Plan
from cuprnn.backends.fused.plan.gemms import GemmProblem, library_time
from cuprnn.backends.fused.plan.workload import Limits

MOST_INPUTS = 512
# Tensor cores cut their sums off instead of rounding them, which shows after so many steps.
MOST_SUMMED_STEPS = 4096


def inside_if_faster(
    inside: Plan | None, outside: Plan, rows: int, steps: int, limits: Limits
) -> Plan | None:
    """`inside` if it should be the faster, with the input GEMM of a step's `rows` taken off its time."""
    if inside is None:
        return None
    workload, inputs = outside.tiling.workload, inside.tiling.workload.inputs
    gemm = GemmProblem(rows * steps, workload.staged_blocks * workload.pitch, inputs)
    time = inside.step_time - library_time([gemm], 1, workload.precision, limits) / steps
    return inside._replace(step_time=time) if time < outside.step_time else None


def summing_time(inside: Plan | None, outside: Plan | None, steps: int, chains: int) -> float:
    """What `inside` takes more over so many steps, with adding up its groups' sums."""
    if inside is None or outside is None or steps > MOST_SUMMED_STEPS:
        return math.inf
    adding = rates.WEIGHT_SUMS + rates.COPY_BYTE * chains * inside.groups * inside.tiling.workload.sum_bytes
    return steps * (inside.step_time - outside.step_time) + adding
