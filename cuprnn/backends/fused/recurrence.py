"""`Recurrence`: a planned and compiled time loop, and the arguments that it is launched with."""

import functools
import struct
from typing import NamedTuple

from cuprnn._arrays import Array, DType
from cuprnn._layout import key, layout_of
from cuprnn.backends import noise
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.gpu import Gpu
from cuprnn.backends.fused.variant import Variant, ceil_div, padded, variant_of
from cuprnn.backends.problem import Problem, Request
from cuprnn.spec import Spec

# In the order of `Parameter` in cell.cuh.
PARAMETERS = ("weight_hh", "bias_ih", "bias_hh", "weight_ch", "ln_ih", "ln_hh", "ln_c", "ln_c_bias", "h0", "c0")

# The parts of `Arguments` in arguments.cuh.
_LAYER = struct.Struct(f"{2 * len(PARAMETERS)}q2q2f")
_CALL = struct.Struct("3q5P3I3f10P2q")
_SCRATCH = struct.Struct("q6Pq")
_NO_NOISE = 0, 0, 0, 1.0, 0.0
_HELPER_THREADS = 256
_ALIGNMENT = 256


class Buffers(NamedTuple):
    """The addresses that differ from pass to pass; 0 is none. `Arguments` gives their shapes."""

    tape: int
    moments: int
    y: int
    traced_c: int
    first_h: int
    first_c: int
    last_h: int
    last_c: int


class Recurrence:
    """One pass, forward or backward, over any layer of `spec` for a batch of `sequences`."""

    def __init__(self, gpu: Gpu, spec: Spec, plan: planning.Plan, sequences: int) -> None:
        self.gpu, self.spec, self.plan = gpu, spec, plan
        tiling = plan.tiling
        self.variant = variant = tiling.variant
        self._layers = [_layer_arguments(spec, layer) for layer in range(spec.num_layers)]

        sizes = scratch_sizes(plan, sequences, spec.directions)
        self._scratch_offsets = [sum(sizes[:part]) for part in range(len(sizes) + 1)]
        self._flag_bytes = 4 * spec.directions * (variant.mask or variant.restart)
        self._prepare_blocks = min(ceil_div(max(sizes[:3]), 16 * _HELPER_THREADS), 16 * gpu.limits.processors)
        if self._flag_bytes:
            self._prepare_blocks = max(self._prepare_blocks, gpu.limits.processors)
        self._blocks = plan.side_by_side * plan.groups * tiling.members
        self._gather_blocks = spec.directions * variant.vectors * variant.pitch // 8

        kernel = functools.partial(gpu.kernel, variant.source, tiling.settings())
        self._prepare = kernel("prepare", _HELPER_THREADS)
        self._recur = kernel("recur", tiling.threads, tiling.shared_bytes, tiling.cluster, tiling.route == "l2")
        if variant.backward:
            self._gather = kernel("gather_gradients", _HELPER_THREADS, 4 * _HELPER_THREADS)

    def scratch_bytes(self, rows: int) -> int:
        return self._scratch_offsets[-1] + rows * self._flag_bytes

    def run(
        self,
        problem: Problem,
        layer: int,
        flags: tuple[Array | None, Array | None],
        buffers: Buffers,
        scratch: int,
        stream: int,
        request: Request | None = None,
    ) -> None:
        """Launch the pass. `flags` are the mask and the restarts, and `scratch` has `scratch_bytes`."""
        batch, address = problem.batch, self.gpu.address
        lengths = offsets = callers = 0
        if batch.ragged:
            lengths, offsets = (address(batch.table(name, problem.w.device)) for name in ("lengths", "offsets"))
        randomness = _NO_NOISE
        if problem.recurrent_dropout or problem.zoneout:
            randomness = _noise_arguments(problem, layer)
            if batch.order is not None:
                callers = address(batch.table("callers", problem.w.device))
        scale, gradients = 1.0, (0, False, False)
        if request is not None and request.dw is not None:
            scale, dw = request.scale, request.dw.flat
            gradients = address(dw), dw.itemsize == 4, request.accumulate
        shared = self._layers[layer] + _CALL.pack(
            batch.size, batch.steps, batch.rows, lengths, offsets, callers, address(flags[0]), address(flags[1]),
            *randomness, scale, address(problem.w.flat), *buffers, *gradients,
        )  # fmt: skip
        parts = [scratch + offset for offset in self._scratch_offsets]
        for first_direction in range(0, self.spec.directions, self.plan.side_by_side):
            arguments = shared + _SCRATCH.pack(self.plan.groups, *parts, first_direction)
            if first_direction == 0:
                self._prepare(self._prepare_blocks, arguments, stream)
            self._recur(self._blocks, arguments, stream)
        if gradients[0]:
            self._gather(self._gather_blocks, arguments, stream)


@functools.lru_cache(maxsize=256)
def recurrence_for(
    gpu: Gpu, spec: Spec, dtype: DType, tf32: bool, mode: str, switches: tuple[bool, ...], sequences: int
) -> Recurrence:
    plan = plan_of(gpu, variant_of(spec, dtype, tf32, mode, switches), sequences, spec.directions)
    assert plan is not None
    return Recurrence(gpu, spec, plan, sequences)


def plan_of(gpu: Gpu, variant: Variant, sequences: int, directions: int) -> planning.Plan | None:
    return planning.best_plan(variant, padded(sequences), directions, gpu.limits)


def scratch_sizes(plan: planning.Plan, sequences: int, directions: int) -> list[int]:
    """The bytes of the fragments, operand rings, total rings, parked states and partial gradients."""
    tiling, variant = plan.tiling, plan.tiling.variant
    tiles, slots = ceil_div(sequences, tiling.rows), tiling.ring_slots * (tiling.route == "l2")
    sizes = (
        tiling.members * tiling.chunks * tiling.chunk_bytes,
        tiles * slots * tiling.split * tiling.slice_bytes,
        variant.layer_norm * plan.groups * slots * tiling.rows * tiling.members * 16,
        tiling.interleaved * tiles * tiling.members * tiling.cell_threads * tiling.width * 8,
        variant.backward * plan.groups * tiling.rows * variant.vectors * variant.pitch * 4,
    )
    return [padded(directions * size, _ALIGNMENT) for size in sizes]


def parameter_offsets(spec: Spec, layer: int, direction: int) -> list[int]:
    """Where each of `PARAMETERS` lies in the flat vector, or -1."""
    slots = layout_of(spec).slots

    def offset(kind: str) -> int:
        if kind in slots:  # a learned state is one array for the whole stack
            return slots[kind].offset + (layer * spec.directions + direction) * spec.hidden_size
        slot = slots.get(key(kind, layer, direction))
        return -1 if slot is None else slot.offset

    return [offset(kind) for kind in PARAMETERS]


def _layer_arguments(spec: Spec, layer: int) -> bytes:
    offsets = parameter_offsets(spec, layer, 0) + parameter_offsets(spec, layer, 1)
    return _LAYER.pack(*offsets, spec.directions, spec.reverse, spec.cell_clip or 0, spec.layer_norm_eps)


def _noise_arguments(problem: Problem, layer: int) -> tuple[int, int, int, float, float]:
    dropout, zoneout = problem.recurrent_dropout, problem.zoneout
    thresholds = noise.threshold(dropout), noise.threshold(zoneout)
    return noise.layer_key(problem.seed, layer), *thresholds, 1 / (1 - dropout), zoneout
