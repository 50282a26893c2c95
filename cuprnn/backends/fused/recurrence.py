"""A pass's time loops as steps of a script."""

import functools
import struct

from cuprnn.backends import noise
from cuprnn.backends.fused import norms
from cuprnn.backends.fused.gpu import Gpu
from cuprnn.backends.fused.layout import MOMENTS_BYTES, Arrays, Rows
from cuprnn.backends.fused.parameters import PLACES_FORMAT, places_of
from cuprnn.backends.fused.plan import Plan
from cuprnn.backends.fused.script import NOISE_KEY, NOWHERE, Arena, Kernel, Place, Script
from cuprnn.backends.fused.task import Task, Wanted
from cuprnn.backends.fused.tiling import Limits, Tiling
from cuprnn.backends.fused.variant import ceil_div
from cuprnn.backends.fused.waves import MOST_LAYERS, Order, Piece

# `Arguments` in arguments.cuh: up to the addresses, and the first of those.
_FIXED = struct.Struct(f"{PLACES_FORMAT}16q2I5f4x")
_GIVEN = [
    *map(Place, ("lengths", "offsets", "callers", "mask", "restart", "mask_copy", "restart_copy", "weights"))
]
_PARTIALS = 4  # among `scratch_sizes`
_HELPER_THREADS = 256
_HELPER_BLOCKS_PER_PROCESSOR = 8


class TimeLoops:
    """Adds them wave by wave.

    Args:
        ys: Each layer's y or, backward, its gradient.
        wanted: For backward.
    """

    def __init__(
        self,
        script: Script,
        gpu: Gpu,
        task: Task,
        order: Order,
        arrays: list[Arrays],
        ys: list[Rows],
        wanted: Wanted | None = None,
    ) -> None:
        self._script, self._task, self._arrays, self._ys, self._wanted = script, task, arrays, ys, wanted
        self._plan, self._span = order
        self._prepare, self._recur, self._finish = kernels_of(gpu, order.plan.tiling)
        self._strands = task.strands(order.plan.tiling.stacked)
        self._sizes = scratch_sizes(order.plan, task, gpu.limits)
        self._norm_blocks = norms.blocks_for(order.plan.tiling, task, gpu.limits)
        self._partial_rows = _partial_rows(order.plan, task, gpu.limits)
        self._norms = (
            norms.kernel_of(gpu, order.plan.tiling.variant, order.span > 0) if self._norm_blocks else None
        )
        self._most_blocks = _HELPER_BLOCKS_PER_PROCESSOR * gpu.limits.processors
        self._of_the_call = [*_GIVEN, *_state_places(task, wanted, script.scratch), NOISE_KEY]
        if order.span:
            self._scratch = list(map(script.scratch.take, self._sizes))
        else:
            with script.scratch.borrowing():  # a loop that runs at one go leaves nothing in it
                self._scratch = list(map(script.scratch.take, self._sizes))

    def add_wave(self, wave: int, pieces: list[Piece]) -> None:
        plan, stacked = self._plan, self._span > 0
        layer, first = (0, pieces[0].layer) if stacked else (pieces[0].layer, 0)
        end = first + len(pieces) if stacked else self._strands
        places = self._places(layer, self._scratch, pieces, first)
        for start in range(first, end, plan.side_by_side):
            launches = [
                (self._recur, min(plan.side_by_side, end - start) * plan.groups * plan.tiling.members)
            ]
            if start == first and not (stacked and wave):
                spare = self._task.most_spare_rows * self._arrays[0].tape.pitch
                blocks = ceil_div(max(*self._sizes, spare), 16 * _HELPER_THREADS)
                launches.insert(0, (self._prepare, min(blocks, self._most_blocks)))
            self._script.launch(launches, self._fixed(layer, self._strands, start, wave), places)
        if self._norms is not None:
            launches = [(self._norms, (end - first) * self._norm_blocks)]
            self._script.launch(launches, self._fixed(layer, self._strands, first, wave), places)
        if self._wanted is not None and self._wanted.dw_itemsize:
            for piece in pieces:
                if piece.is_last:
                    self._add_finish(piece)

    def _add_finish(self, piece: Piece) -> None:
        """It sees one layer, also in a stack."""
        assert self._finish is not None
        variant, directions, scratch = self._plan.tiling.variant, self._task.spec.directions, [*self._scratch]
        if self._span:
            scratch[_PARTIALS] = scratch[_PARTIALS].plus(
                piece.layer * self._sizes[_PARTIALS] // self._strands
            )
        copying = variant.borrows_y * min(ceil_div(self._task.rows, _HELPER_THREADS // 32), self._most_blocks)
        self._script.launch(
            [(self._finish, directions * variant.vectors * variant.pitch // 8 + copying)],
            self._fixed(piece.layer, directions),
            self._places(piece.layer, scratch, [piece]),
        )

    def _fixed(self, layer: int, strands: int, first_strand: int = 0, wave: int = 0) -> bytes:
        task, spec, wanted = self._task, self._task.spec, self._wanted
        dw_itemsize, accumulate, scale = wanted[-3:] if wanted else (0, False, 1.0)
        return _FIXED.pack(
            *places_of(spec, layer), strands, spec.reverse, task.sequences, task.steps, task.rows, layer,
            *(wanted or task).learned, dw_itemsize == 4, accumulate,
            self._plan.groups, first_strand, wave, self._span, self._norm_blocks, self._partial_rows,
            noise.threshold(task.recurrent_dropout), noise.threshold(task.zoneout),
            1 / (1 - task.recurrent_dropout), task.zoneout, spec.cell_clip or 0, spec.layer_norm_eps, scale,
        )  # fmt: skip

    def _places(self, layer: int, scratch: list[Place], pieces: list[Piece], first: int = 0) -> list[Place]:
        """The addresses in `Arguments`. `first` is the strand that the pieces start at."""
        task, strands = self._task, [NOWHERE] * 3 * first
        for piece in pieces:
            arrays, y = self._arrays[piece.layer], self._ys[piece.layer]
            for direction in range(task.spec.directions):
                strands += (
                    y.origin(piece).plus(direction * y.pitch // 2 * y.itemsize),
                    arrays.tape.origin(piece).plus(direction * task.rows * arrays.tape.pitch * y.itemsize),
                    arrays.moments.plus(direction * task.rows * MOMENTS_BYTES),
                )
        strands += [NOWHERE] * (3 * (MOST_LAYERS if self._span else 2) - len(strands))
        own = self._arrays[layer]
        return [*self._of_the_call, own.y.place, own.traced_c, *scratch, *strands]


def _state_places(task: Task, wanted: Wanted | None, scratch: Arena) -> list[Place]:
    """From `gradients` to `forward_h0` in `Arguments`."""
    if wanted is None:
        return [NOWHERE, *map(Place, ("h0", "c0", "h", "c", "narrow_c")), NOWHERE]
    last = [Place("dh0"), Place("dc0")]
    if not wanted.need_state:  # the loop writes it all the same
        spec = task.spec
        last = [
            scratch.take(4 * spec.num_layers * spec.directions * task.sequences * spec.hidden_size)
            for _ in last
        ]
    return [*map(Place, ("dw", "dh", "dc")), *last, NOWHERE, Place("h0")]


@functools.lru_cache(maxsize=256)
def kernels_of(gpu: Gpu, tiling: Tiling) -> tuple[Kernel, Kernel, Kernel | None]:
    """Those that run before the loop, as the loop, and after it."""
    kernel = functools.partial(gpu.kernel, tiling.variant.source, tiling.settings())
    return (
        kernel("prepare", _HELPER_THREADS),
        kernel("recur", tiling.block_threads, tiling.shared_bytes, tiling.cluster, tiling.route == "l2"),
        kernel("finish", _HELPER_THREADS, 4 * _HELPER_THREADS) if tiling.variant.backward else None,
    )


def scratch_sizes(plan: Plan, task: Task, limits: Limits) -> list[int]:
    """The bytes of the fragments, operand rings, total rings, parked states, partial gradients and flags."""
    tiling, variant, spec = plan.tiling, plan.tiling.variant, task.spec
    tiles, slots = ceil_div(task.sequences, tiling.rows), tiling.ring_slots * (tiling.route == "l2")
    per_strand = (
        tiling.members * tiling.chunks * tiling.chunk_bytes,
        tiles * slots * tiling.split * tiling.slice_bytes,
        variant.layer_norm * plan.groups * slots * tiling.rows * tiling.members * 16,
        tiling.interleaved * tiles * tiling.members * tiling.cell_threads * tiling.width * 8,
        variant.backward * _partial_rows(plan, task, limits) * variant.vectors * variant.pitch * 4,
    )
    flags = (variant.mask or variant.restart) * spec.directions * task.rows * 4
    return [*(task.strands(tiling.stacked) * size for size in per_strand), flags]


def _partial_rows(plan: Plan, task: Task, limits: Limits) -> int:
    """Of a strand's partial gradients: one for each block of the norms, and each row of each group."""
    return norms.blocks_for(plan.tiling, task, limits) + plan.groups * plan.tiling.rows
