"""How long a step of the staged loop takes."""

from cuprnn.backends.fused.plan.workload import Limits

STAGED_ROWS = 32  # of a tile of its GEMM
# Multiply-adds of an SM in a µs, at 1.2 GHz: a GeForce's two a cycle, and half of what shared memory feeds.
_DOUBLE_RATE, _FLOAT_RATE = 2_400, 12_000
_MULTIPLY_ADDS_PER_ELEMENT, _STAGE_MICROSECONDS = 20, 10


def staged_step_time(
    stages: int, multiply_adds: int, elements: int, rows: int, strands: int, precision: str, limits: Limits
) -> float:
    """On the high side. `multiply_adds` and `elements` are those of one row."""
    work = multiply_adds + _MULTIPLY_ADDS_PER_ELEMENT * elements
    sms = limits.sms if limits.cooperative else min(limits.sms, strands)
    rate = sms * (_DOUBLE_RATE if precision == "float64" else _FLOAT_RATE)
    return stages * _STAGE_MICROSECONDS + max(rows, STAGED_ROWS * strands) * work / rate
