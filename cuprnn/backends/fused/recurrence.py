"""A layer's time loop as steps of a script."""

import functools
import struct
from typing import NamedTuple

from cuprnn._layout import key, layout_of
from cuprnn.backends import noise
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.gpu import Gpu
from cuprnn.backends.fused.script import NOWHERE, Buffer, Kernel, Place, Script
from cuprnn.backends.fused.task import Task, Wanted
from cuprnn.backends.fused.tiling import Tiling
from cuprnn.backends.fused.variant import Variant, ceil_div, padded
from cuprnn.spec import Spec

# In the order of `Parameter` in cell.cuh.
PARAMETERS = (
    "weight_hh",
    "bias_ih",
    "bias_hh",
    "weight_ch",
    "ln_ih",
    "ln_hh",
    "ln_c",
    "ln_c_bias",
    "h0",
    "c0",
)

_FIXED = struct.Struct(
    f"{2 * len(PARAMETERS)}q12q2I5f4x"
)  # `Arguments` in arguments.cuh, up to the addresses
_AS_GIVEN = [Place(buffer) for buffer in Buffer if buffer <= Buffer.FORWARD_Y]
_HELPER_THREADS = 256
_HELPER_BLOCKS_PER_PROCESSOR = 8


class Arrays(NamedTuple):
    """Where the loop's rows are. `Arguments` gives their shapes."""

    y: Place
    tape: Place
    moments: Place = NOWHERE
    traced_c: Place = NOWHERE


def plan_of(gpu: Gpu, variant: Variant, sequences: int, directions: int) -> planning.Plan | None:
    return planning.best_plan(variant, padded(sequences), directions, gpu.limits)


def add_time_loop(
    script: Script,
    gpu: Gpu,
    task: Task,
    plan: planning.Plan,
    layer: int,
    arrays: Arrays,
    wanted: Wanted | None = None,
) -> None:
    spec, variant, directions = task.spec, plan.tiling.variant, task.spec.directions
    prepare, recur, finish = kernels_of(gpu, plan.tiling)
    sizes = scratch_sizes(plan, task)
    with script.scratch.borrowing():
        places = [*_AS_GIVEN, *arrays, *map(script.scratch.take, sizes)]
    most_blocks = _HELPER_BLOCKS_PER_PROCESSOR * gpu.limits.processors
    dw_itemsize, accumulate, scale = wanted[-3:] if wanted else (0, False, 1.0)

    for first_direction in range(0, directions, plan.side_by_side):
        launches = [(recur, plan.side_by_side * plan.groups * plan.tiling.members)]
        if first_direction == 0:
            launches.insert(0, (prepare, min(ceil_div(max(sizes), 16 * _HELPER_THREADS), most_blocks)))
        if dw_itemsize and first_direction + plan.side_by_side == directions:
            assert finish is not None
            copying = variant.borrows_y * min(ceil_div(task.rows, _HELPER_THREADS // 32), most_blocks)
            launches.append((finish, directions * variant.vectors * variant.pitch // 8 + copying))
        fixed = _FIXED.pack(
            *parameter_offsets(spec, layer, 0), *parameter_offsets(spec, layer, 1),
            directions, spec.reverse, task.sequences, task.steps, task.rows,
            layer * directions * task.sequences * spec.hidden_size, *(wanted or task).learned,
            dw_itemsize == 4, accumulate, plan.groups, first_direction,
            noise.threshold(task.recurrent_dropout), noise.threshold(task.zoneout),
            1 / (1 - task.recurrent_dropout), task.zoneout, spec.cell_clip or 0, spec.layer_norm_eps, scale,
        )  # fmt: skip
        script.launch(launches, fixed, places)


@functools.lru_cache(maxsize=256)
def kernels_of(gpu: Gpu, tiling: Tiling) -> tuple[Kernel, Kernel, Kernel | None]:
    """Those that run before the loop, as the loop, and after it."""
    kernel = functools.partial(gpu.kernel, tiling.variant.source, tiling.settings())
    return (
        kernel("prepare", _HELPER_THREADS),
        kernel("recur", tiling.block_threads, tiling.shared_bytes, tiling.cluster, tiling.route == "l2"),
        kernel("finish", _HELPER_THREADS, 4 * _HELPER_THREADS) if tiling.variant.backward else None,
    )


def scratch_sizes(plan: planning.Plan, task: Task) -> list[int]:
    """The bytes of the fragments, operand rings, total rings, parked states, partial gradients and flags."""
    tiling, variant = plan.tiling, plan.tiling.variant
    tiles, slots = ceil_div(task.sequences, tiling.rows), tiling.ring_slots * (tiling.route == "l2")
    sizes = (
        tiling.members * tiling.chunks * tiling.chunk_bytes,
        tiles * slots * tiling.split * tiling.slice_bytes,
        variant.layer_norm * plan.groups * slots * tiling.rows * tiling.members * 16,
        tiling.interleaved * tiles * tiling.members * tiling.cell_threads * tiling.width * 8,
        variant.backward * plan.groups * tiling.rows * variant.vectors * variant.pitch * 4,
        (variant.mask or variant.restart) * task.rows * 4,
    )
    return [task.spec.directions * size for size in sizes]


@functools.lru_cache(maxsize=256)
def parameter_offsets(spec: Spec, layer: int, direction: int) -> tuple[int, ...]:
    """Where each of `PARAMETERS` lies in the flat vector, or -1."""
    slots = layout_of(spec).slots

    def offset(kind: str) -> int:
        if kind in slots:  # a learned state is one array for the whole stack
            return slots[kind].offset + (layer * spec.directions + direction) * spec.hidden_size
        slot = slots.get(key(kind, layer, direction))
        return -1 if slot is None else slot.offset

    return tuple(map(offset, PARAMETERS))
