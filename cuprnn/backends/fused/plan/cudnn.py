"""An estimate of cuDNN's cost, for `auto`.

cuDNN can only win where a step is one large GEMM, which its library runs nearer the GPU's peak than a
persistent loop does. So only that regime is modelled.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cuprnn.backends.fused.plan.spread import Plan
from cuprnn.backends.fused.plan.tiled_cost import TiledPlan
from cuprnn.backends.fused.plan.workload import H100, Limits


class _Rates(NamedTuple):
    """What one SM does in a µs: operations of a large GEMM, and its share of the bytes from DRAM."""

    half: float
    tf32: float
    float32: float  # on the plain cores, as cuDNN does it
    large_float32: float  # our GEMMs outside the loop: cuBLAS's, but for our own kernel on sm_80 and sm_90
    dram: float


# The H100's are measured. The others are those, scaled by the ratios of the data sheets.
_RATES = {
    80: _Rates(half=2.0e6, tf32=1.0e6, float32=0.15e6, large_float32=0.33e6, dram=14e3),
    90: _Rates(half=4.5e6, tf32=2.3e6, float32=0.34e6, large_float32=0.76e6, dram=19e3),
    100: _Rates(half=9.0e6, tf32=4.5e6, float32=0.34e6, large_float32=0.34e6, dram=40e3),
}
_GEFORCE = _Rates(half=1.1e6, tf32=0.55e6, float32=0.43e6, large_float32=0.43e6, dram=7e3)

_FIXED_TIME, _LAUNCH_BOUND_TIME = 5, 25  # µs of a cuDNN step
# The weights in cost.py are fitted to smaller layers, and flatter ours here by about this much.
_OPTIMISM = 1.3
_DOUBT, _DOUBT_ELSEWHERE = 1.15, 2.5


def cudnn_ratio(
    plans: Sequence[Plan | TiledPlan], sequences: int, directions: int, limits: Limits, members: int = 1
) -> float:
    """The time of cuDNN's step over ours, given our plan for each pass. Above 1, ours is faster."""
    rates = _Rates(*(limits.sms * rate for rate in _rates_of(limits.architecture)))
    times = (_step_times(plan, sequences, directions, members, rates) for plan in plans)
    theirs, ours = zip(*times, strict=True)
    return float(sum(theirs) / sum(ours))


def is_certain(ratio: float, limits: Limits) -> bool:
    """Whether `auto` may go by the ratio without timing both. On another card, no win is certain."""
    if (limits.architecture, limits.sms) == (H100.architecture, H100.sms):  # the estimates are fitted on it
        return not 1 / _DOUBT < ratio < _DOUBT
    return ratio <= 1 / _DOUBT_ELSEWHERE


def _rates_of(architecture: int) -> _Rates:
    return _RATES.get(100 if architecture // 10 == 10 else architecture, _GEFORCE)


def _step_times(
    plan: Plan | TiledPlan, sequences: int, directions: int, members: int, rates: _Rates
) -> tuple[float, float]:
    """µs for a step of one pass: cuDNN's, and ours."""
    workload = plan.product.workload if isinstance(plan, TiledPlan) else plan.tiling.workload
    matrix = workload.matrix_blocks * workload.hidden**2
    operations, matrix_time = 2 * sequences * matrix, matrix * workload.itemsize / rates.dram
    # Under `auto`, cuDNN computes the half types in TF32.
    their_matrix_time = 4 * matrix / rates.dram
    gates_time = 16 * sequences * workload.gates * workload.hidden / rates.dram

    their_rate, our_rate = rates.tf32, rates.half if workload.itemsize == 2 else rates.tf32
    outside = operations * (1 / their_rate - 1 / our_rate)  # the GEMMs outside the loop are as large again
    if workload.precision == "float32":
        their_rate, our_rate = rates.float32, rates.tf32 / 2  # our loop makes it of two MMAs
        outside = operations * (1 / rates.float32 - 1 / rates.large_float32)
    theirs = _FIXED_TIME + directions * (
        max(operations / their_rate, their_matrix_time) + gates_time + outside
    )
    theirs = members * max(_LAUNCH_BOUND_TIME, theirs)
    if isinstance(plan, TiledPlan):
        return theirs, plan.step_time

    # The weights are an H100's, but no card beats its own tensor cores, or its DRAM for a streamed matrix.
    mma_time = _OPTIMISM * members * directions * workload.gemms * operations / our_rate
    streamed = plan.tiling.streamed_chunks / max(1, plan.tiling.chunks)
    streaming = plan.visits * plan.side_by_side * matrix_time * streamed
    return theirs, max(_OPTIMISM * plan.step_time, mma_time, streaming)
