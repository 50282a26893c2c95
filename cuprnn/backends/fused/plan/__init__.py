"""How a time loop is laid out on a GPU. All of it is a pure function of numbers, and needs no GPU.

workload.py    what is asked, and what the GPU offers
tiling.py      one way to cut the loop into blocks and warps, and the resources that it takes
candidates.py  the tilings that a GPU can run, as tables
cost.py        the time of one visit to a tile
spread.py      a batch spread over the GPU with one tiling
choice.py      the few tilings that serve every batch size, and the best of them for one
wavefront.py   whether the layers of a stack should overlap
tiled.py       the tiles of the tiled loop, and `tiled_cost.py`, whether it is faster than the persistent one
inside.py      whether the persistent loop should take over the GEMMs around it
grouped.py     the tiles of our own GEMMs, and their time beside cuBLAS's
cudnn.py       whether cuDNN would be faster
"""

from cuprnn.backends.fused.plan.arithmetic import ceil_div, padded
from cuprnn.backends.fused.plan.choice import best_plan, tilings_over_batches
from cuprnn.backends.fused.plan.cudnn import cudnn_ratio, is_certain
from cuprnn.backends.fused.plan.float32_gemm import FLOAT32_DEPTH, FLOAT32_TILE, best_split
from cuprnn.backends.fused.plan.grouped import (
    LAUNCH_TIME,
    Cut,
    GemmProblem,
    best_cut,
    copy_time,
    library_time,
)
from cuprnn.backends.fused.plan.inside import MOST_INPUTS, fed_plan, summing_time
from cuprnn.backends.fused.plan.spread import Plan
from cuprnn.backends.fused.plan.staged import STAGED_ROWS, staged_step_time
from cuprnn.backends.fused.plan.tiled import LINE, Product, Tile
from cuprnn.backends.fused.plan.tiled_cost import TiledPlan, best_tiled_plan
from cuprnn.backends.fused.plan.tiling import Tiling
from cuprnn.backends.fused.plan.wavefront import wave_plan, wavefront_span
from cuprnn.backends.fused.plan.workload import H100, Limits, Workload

__all__ = [
    "FLOAT32_DEPTH",
    "FLOAT32_TILE",
    "H100",
    "LAUNCH_TIME",
    "LINE",
    "MOST_INPUTS",
    "STAGED_ROWS",
    "Cut",
    "GemmProblem",
    "Limits",
    "Plan",
    "Product",
    "Tile",
    "TiledPlan",
    "Tiling",
    "Workload",
    "best_cut",
    "best_plan",
    "best_split",
    "best_tiled_plan",
    "ceil_div",
    "copy_time",
    "cudnn_ratio",
    "fed_plan",
    "is_certain",
    "library_time",
    "padded",
    "staged_step_time",
    "summing_time",
    "tilings_over_batches",
    "wave_plan",
    "wavefront_span",
]
