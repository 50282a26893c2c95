"""An estimate of cuDNN's speed, for `auto`.

cuDNN can only win where a step is one large matrix product, which its library runs nearer the
GPU's peak than a resident time loop does. So only that regime is modelled.
"""

from cuprnn.backends.fused.plan import Plan

# Per µs on an H100, like the weights in cost.py.
_OPERATIONS = {"float16": 600e6, "bfloat16": 600e6, "tf32": 300e6, "float32": 45e6}
_OUR_FLOAT32_OPERATIONS = 100e6
_BYTES = 2.5e6
_FIXED_TIME, _LAUNCH_BOUND_TIME = 5, 25
# The weights in cost.py are fitted to smaller layers, and flatter ours here by about this much.
_OPTIMISM = 1.3


def lead_over_cudnn(plan: Plan, sequences: int, directions: int) -> float:
    """µs that a step of one pass saves against cuDNN's."""
    variant = plan.tiling.variant
    sums = variant.cell.gates * variant.hidden
    operations, matrix_time = (
        2 * sequences * sums * variant.hidden,
        sums * variant.hidden * variant.itemsize / _BYTES,
    )
    step = (
        max(operations / _OPERATIONS[variant.precision], matrix_time)
        + 4 * sequences * sums * variant.itemsize / _BYTES
    )
    if (
        variant.precision == "float32"
    ):  # the products outside the loop are as large again, and ours are quicker
        step += operations * (1 / _OPERATIONS["float32"] - 1 / _OUR_FLOAT32_OPERATIONS)
    # Each visit reads the streamed part of the matrix again.
    streaming = (
        plan.visits * plan.side_by_side * matrix_time * plan.tiling.streamed_chunks / plan.tiling.chunks
    )
    return max(_LAUNCH_BOUND_TIME, _FIXED_TIME + directions * step) - max(
        _OPTIMISM * plan.step_time, streaming
    )
