"""Whether the persistent loop should take over GEMMs: forward that of x, and backward those for dW and dR."""

from cuprnn.backends.fused.plan import grouped
from cuprnn.backends.fused.plan.spread import Plan
from cuprnn.backends.fused.plan.workload import Limits

MOST_INPUTS = 512
# Tensor cores cut their sums off instead of rounding them, which shows after so many steps.
MOST_SUMMED_STEPS = 4096
_SUM_BYTES = 1.0e6  # written and added up in a µs


def fed_plan(inside: Plan | None, outside: Plan, rows: int, steps: int, limits: Limits) -> Plan | None:
    """`inside` if it should be the faster, with the input GEMM of a step's `rows` taken off its time."""
    if inside is None:
        return None
    workload, inputs = outside.tiling.workload, inside.tiling.workload.inputs
    gemm = grouped.Problem(rows * steps, workload.staged_blocks * workload.pitch, inputs, 1, 1, (16, 16))
    time = inside.step_time - grouped.library_time([gemm], 1, workload.precision, limits) / steps
    return inside._replace(step_time=time) if time < outside.step_time else None


def summing_plan(
    inside: Plan | None, outside: Plan, saved_time: float, steps: int, strands: int
) -> Plan | None:
    """`inside` if it should be the faster over so many steps. `saved_time` is that of the GEMMs."""
    if inside is None or steps > MOST_SUMMED_STEPS:
        return None
    adding = strands * inside.groups * inside.tiling.workload.sum_bytes / _SUM_BYTES
    return inside if steps * (inside.step_time - outside.step_time) + adding < saved_time else None
