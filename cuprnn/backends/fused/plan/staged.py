"""How long a step of the staged loop takes."""

from cuprnn.backends.fused.plan import rates
from cuprnn.backends.fused.plan.workload import Limits

STAGED_ROWS = 32  # of a tile of its GEMM
_MULTIPLY_ADDS_PER_ELEMENT = 20


def staged_step_time(
    stages: int, multiply_adds: int, elements: int, rows: int, chains: int, precision: str, limits: Limits
) -> float:
    """On the high side. `multiply_adds` and `elements` are those of one row."""
    work = multiply_adds + _MULTIPLY_ADDS_PER_ELEMENT * elements
    sms = limits.sms if limits.cooperative else min(limits.sms, chains)
    fma = rates.STAGED_DOUBLE_FMA if precision == "float64" else rates.STAGED_FLOAT_FMA
    return rates.STAGED_BARRIER * stages + fma * max(rows, STAGED_ROWS * chains) * work / sms
