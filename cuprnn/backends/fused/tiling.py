"""The ways to cut a layer's recurrence into blocks and warps, and what each asks of a GPU."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from cuprnn.backends.fused.variant import Settings, Variant, ceil_div, padded

CHUNK_WORDS = 16
_MAX_REGISTERS = 255


class Limits(NamedTuple):
    """What a GPU offers."""

    architecture: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that one block may have
    registers: int  # of one processor
    clusters: tuple[int, ...] = ()  # how many of 2, 3, ... blocks fit at once, each block alone on a processor

    def resident_blocks(self, cluster: int) -> int:
        if cluster == 1:
            return self.processors
        return cluster * self.clusters[cluster - 2] if cluster - 2 < len(self.clusters) else 0


@dataclass(frozen=True)
class Tiling:
    """A group of `members` blocks holds one direction's matrix, and takes `rows` sequences at a time.

    Attributes:
        variant: What is computed.
        route: How the operand reaches a block: it is the "block"'s own, or comes through the
            "cluster"'s shared memory, or through "l2".
        members: Blocks in a group.
        units: Hidden units that each of them runs the cell for.
        split: Blocks that share each sum, and add their parts within a cluster.
        rows: Sequences in a tile.
        warps_m, warps_k: A block's warps along the sums, and along the operand.
        width: Units that one thread runs the cell for.
        interleaved: A group takes several tiles in turn.
        register_chunks, shared_chunks: How much of a warp's matrix stays in registers and in shared
            memory. The rest is read from global memory at every step.
        window: How much of the operand a warp asks for at once.
        stages: How many visits ahead the inputs are copied into shared memory.
        ring_slots: Steps after which the ring in L2 comes round.
    """

    variant: Variant
    route: str
    members: int
    units: int
    split: int
    rows: int
    warps_m: int
    warps_k: int
    width: int
    interleaved: bool = False
    register_chunks: int = 0
    shared_chunks: int = 0
    window: int = 1
    stages: int = 1
    ring_slots: int = 8
    experiment: int = 0

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_k

    @property
    def cluster(self) -> int:
        return self.members if self.route == "cluster" else self.split

    @property
    def row_lanes(self) -> int:
        """Threads for one sequence. The layer norm adds them up by halving."""
        lanes = self.units // self.width
        return max(4, 1 << (lanes - 1).bit_length()) if self.variant.layer_norm else lanes

    @property
    def cell_threads(self) -> int:
        return self.threads if self.variant.cell.products > 1 else padded(self.rows * self.row_lanes, 32)

    @property
    def stage_bytes(self) -> int:
        """The size of `Stage`, or a little more."""
        variant = self.variant
        blocks = variant.slots + 1 if variant.backward else variant.cell.gates
        per_unit = blocks * variant.itemsize + self.interleaved * (1 + variant.cell.has_c) * 4
        per_row = 4 * (1 + variant.mask + variant.restart + 6 * (variant.backward and variant.layer_norm))
        return self.cell_threads * (self.width * per_unit + per_row) + 112

    @property
    def own_sums(self) -> int:
        return self.units * (1 if self.variant.backward else self.variant.cell.gates)

    @property
    def own_words(self) -> int:
        return self.units * (self.variant.cell.gates if self.variant.backward else 1) * self.variant.itemsize // 4

    @functools.cached_property
    def m_tiles(self) -> int:
        return ceil_div(self.split * self.own_sums, 16 * self.warps_m)

    @functools.cached_property
    def chunks(self) -> int:
        return ceil_div(self.members // self.split * self.own_words, CHUNK_WORDS * self.warps_k)

    @property
    def streamed_chunks(self) -> int:
        return self.chunks - self.register_chunks - self.shared_chunks

    @property
    def chunk_bytes(self) -> int:
        """Of the matrix, over all of a block's threads."""
        return self.m_tiles * 32 * self.threads

    @property
    def slice_bytes(self) -> int:
        """Of the operand that a block multiplies."""
        return self.rows * self.chunks * self.warps_k * CHUNK_WORDS * 4

    @property
    def shared_bytes(self) -> int:
        """The size of `Context::Shared`, or a little more."""
        operand = 0 if self.route == "l2" else 2 * self.rows * (self.chunks * self.warps_k | 1) * CHUNK_WORDS * 4
        partial_rows = self.warps_k * self.rows if self.split == 1 or self.warps_k > 1 else 1
        inbox_rows = 2 * self.split * self.rows if self.split > 1 else 1
        sums = 4 * (partial_rows * (self.warps_m * self.m_tiles * 16 + 4) + inbox_rows * (self.own_sums + 4))
        totals = 32 * self.members * self.rows if self.variant.layer_norm and self.route != "l2" else 0
        return self.shared_chunks * self.chunk_bytes + self.stages * self.stage_bytes + operand + sums + totals + 128

    @property
    def working_registers(self) -> int:
        """An estimate of what a thread needs beside the matrix, on the safe side."""
        variant, cell, n_tiles = self.variant, self.variant.cell, self.rows // 8
        vectors = variant.vectors + variant.backward * (variant.vectors - cell.gates)
        lasting = self.width * (vectors + 1 + cell.has_c)
        corrected = variant.precision == "float32"
        chains = 2 if corrected or self.m_tiles * n_tiles < 4 else 1
        operand = 4 * n_tiles * (self.window + 2 * (self.window < self.chunks) if self.route == "l2" else 2)
        product = 4 * chains * self.m_tiles * n_tiles + operand + 8 + corrected * (4 + 2 * n_tiles)
        cell_work = self.width * (cell.gates * (2 + 2 * variant.layer_norm) + 3)
        if cell.products > 1:
            product += cell_work
        switches = variant.mask + variant.restart + variant.recurrent_dropout + 2 * variant.zoneout
        bookkeeping = 38 + 3 * switches + 12 * variant.layer_norm + 6 * (self.route == "l2") + 8 * self.interleaved
        return int(bookkeeping + lasting + max(product, cell_work + self.interleaved * operand))

    def settings(self) -> Settings:
        own = {name: value for name, value in vars(self).items() if name in self.__dataclass_fields__}
        del own["variant"]
        return self.variant.settings() | own | {"row_lanes": self.row_lanes, "shared_bytes": self.shared_bytes}


def tilings(variant: Variant, limits: Limits) -> Iterator[Tiling]:
    """Every sensible tiling that the GPU can run."""
    for (route, members, units, split), rows, warps in itertools.product(
        _groups(variant.pitch, limits), (8, 16, 24, 32), (4, 8, 12, 16)
    ):
        for warps_m in (count for count in range(1, warps + 1) if warps % count == 0):
            bare = _with_width(Tiling(variant, route, members, units, split, rows, warps_m, warps // warps_m, 2))
            if bare is None or not _is_even(bare):
                continue
            for interleaved in (False, True) if route == "l2" else (False,):
                if fitted := with_matrix_placed(replace(bare, interleaved=interleaved), limits):
                    yield fitted


def with_matrix_placed(tiling: Tiling, limits: Limits) -> Tiling | None:
    """The tiling with its matrix in registers and shared memory, or as much of it as there is room for."""
    # Short visits need their inputs several ahead and a long ring; long ones need the memory.
    stages = 1 if tiling.interleaved else 4 if tiling.stage_bytes <= 6000 else 2
    ring_slots = 16 if tiling.rows == 8 and not tiling.interleaved else 8
    windows = [_window(tiling, vectors) for vectors in (12, 8)]
    placed = None
    for window, stages_left in dict.fromkeys((window, count) for count in (stages, 1) for window in windows):
        placed = _filled(replace(tiling, window=window, stages=stages_left, ring_slots=ring_slots), limits)
        if placed is not None and not placed.streamed_chunks:
            return placed
    if placed is None or tiling.route != "l2" or tiling.threads != 256:
        return None
    return replace(placed, register_chunks=0, window=min(placed.window, 4))


def _window(tiling: Tiling, vectors: int) -> int:
    """The chunks that fit in so many 16-byte registers, evened out over the operand."""
    if tiling.route != "l2":
        return 1
    return ceil_div(tiling.chunks, ceil_div(tiling.chunks, vectors // (tiling.rows // 8)))


def _filled(tiling: Tiling, limits: Limits) -> Tiling | None:
    registers = min(_MAX_REGISTERS, limits.registers // tiling.threads // 8 * 8) - tiling.working_registers
    shared_bytes = limits.shared_bytes - tiling.shared_bytes
    if registers < 0 or shared_bytes < 0:
        return None
    in_registers = min(tiling.chunks, registers // (8 * tiling.m_tiles))
    in_shared = min(tiling.chunks - in_registers, shared_bytes // tiling.chunk_bytes)
    return replace(tiling, register_chunks=in_registers, shared_chunks=in_shared)


def _groups(pitch: int, limits: Limits) -> Iterator[tuple[str, int, int, int]]:
    """Route, members, units and split."""
    fewest_units = {ceil_div(pitch, units): units for units in range(min(pitch, 256), 0, -8)}
    for members, units in fewest_units.items():
        if members <= limits.resident_blocks(members):
            yield "block", members, units, members
            if members > 1:
                yield "cluster", members, units, 1
        for split in (1, 2, 4, 8):
            if 2 * split <= padded(members, split) <= limits.resident_blocks(split):
                yield "l2", padded(members, split), units, split


def _with_width(tiling: Tiling) -> Tiling | None:
    """The tiling with the fewest units to a thread that its threads can cover."""
    for width in (2, 4, 8):
        wider = replace(tiling, width=width)
        if wider.rows * wider.row_lanes <= wider.threads and (wider.row_lanes <= 32 or not wider.variant.layer_norm):
            return wider
    return None


def _is_even(tiling: Tiling) -> bool:
    """Whether every warp has work, and no more than its accumulators can hold."""
    has_sums = (tiling.warps_m - 1) * tiling.m_tiles * 16 < tiling.split * tiling.own_sums
    words = tiling.members // tiling.split * tiling.own_words
    has_operand = (tiling.warps_k - 1) * tiling.chunks * CHUNK_WORDS < words or tiling.threads == 128
    return has_sums and has_operand and tiling.m_tiles * tiling.rows <= 192
