"""An estimate of cuDNN's speed, for `auto`.

cuDNN can only win where a step is one large matrix product, which its library runs nearer the
GPU's peak than a resident time loop does. So only that regime is modelled.
"""

from cuprnn.backends.fused.plan import Plan

# Per µs on an H100, like the weights in cost.py.
_OPERATIONS = {"float16": 600e6, "bfloat16": 600e6, "tf32": 300e6, "float32": 45e6}
_OUR_FLOAT32_OPERATIONS = 90e6
_BYTES = 2.5e6
_LAUNCH_TIME = 7


def cudnn_step_time(plan: Plan, sequences: int, directions: int) -> float:
    """µs that compare with `plan.step_time`."""
    variant = plan.tiling.variant
    sums = variant.cell.gates * variant.hidden
    operations = 2 * sequences * sums * variant.hidden
    product = max(operations / _OPERATIONS[variant.precision], sums * variant.hidden * variant.itemsize / _BYTES)
    cell = 4 * sequences * sums * variant.itemsize / _BYTES
    # The products outside the loop are about as large again, and in float32 ours are quicker.
    outside = operations * (1 / _OPERATIONS["float32"] - 1 / _OUR_FLOAT32_OPERATIONS) * (variant.precision == "float32")
    return _LAUNCH_TIME + directions * (product + cell + outside)
