"""Each turns a pass into one with the same results. A back end applies those that suit it, in this order."""

from cuprnn.backends.passes.rewrites.callers_y import in_callers_y
from cuprnn.backends.passes.rewrites.copies import without_copies
from cuprnn.backends.passes.rewrites.dx_over_x import dx_over_x
from cuprnn.backends.passes.rewrites.inside import gemms_inside
from cuprnn.backends.passes.rewrites.one_launch import as_one_launch
from cuprnn.backends.passes.rewrites.one_step import recurrent_gemm_outside
from cuprnn.backends.passes.rewrites.padding import with_padding
from cuprnn.backends.passes.rewrites.wavefront import as_wavefront

__all__ = [  # noqa: RUF022
    "with_padding",
    "without_copies",
    "gemms_inside",
    "in_callers_y",
    "dx_over_x",
    "recurrent_gemm_outside",
    "as_wavefront",
    "as_one_launch",
]
