"""`Tiling`: one way to cut a layer's recurrence into blocks and warps, and what it asks of a GPU."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from cuprnn.backends.fused.variant import Settings, Variant, ceil_div, padded

CHUNK_WORDS = 16
REGISTERS, MAX_REGISTERS = 65536, 255  # of a processor and a thread, on every GPU from sm_80 on
_CAUTION = 25  # registers by which the estimates below are on the safe side


class Limits(NamedTuple):
    """What a GPU offers."""

    architecture: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that one block may have
    clusters: tuple[
        int, ...
    ] = ()  # how many of 2, 3, ... blocks fit at once, each block alone on a processor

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
        cell_warps: Further warps that only run the cell. With none, the same warps do both.
        stacked: What runs side by side is the layers of a stack, not one layer's directions.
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
    cell_warps: int = 0
    stacked: bool = False

    @property
    def threads(self) -> int:
        """That multiply."""
        return 32 * self.warps_m * self.warps_k

    @property
    def block_threads(self) -> int:
        return self.threads + 32 * self.cell_warps

    @property
    def cluster(self) -> int:
        return self.members if self.route == "cluster" else self.split

    @property
    def row_lanes(self) -> int:
        return row_lanes(self.variant, self.units, self.width)

    @property
    def cell_threads(self) -> int:
        return self.threads if self.variant.cell.products > 1 else padded(self.rows * self.row_lanes, 32)

    @property
    def stage_bytes(self) -> int:
        """The size of `Stage`, or a little more."""
        variant = self.variant
        blocks = variant.cell.gates
        if variant.backward:
            blocks = variant.slots + 1 - variant.layer_norm * variant.cell.gates
        per_unit = blocks * variant.itemsize + self.interleaved * (1 + variant.cell.has_c) * 4
        per_row = 4 * (1 + variant.mask + variant.restart + 4 * (variant.backward and variant.layer_norm))
        return self.cell_threads * (self.width * per_unit + per_row) + 112

    @property
    def own_sums(self) -> int:
        return self.units * (1 if self.variant.backward else self.variant.cell.gates)

    @property
    def own_words(self) -> int:
        return (
            self.units
            * (self.variant.cell.gates if self.variant.backward else 1)
            * self.variant.itemsize
            // 4
        )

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
        operand = (
            0 if self.route == "l2" else 2 * self.rows * (self.chunks * self.warps_k | 1) * CHUNK_WORDS * 4
        )
        partial_rows = self.warps_k * self.rows if self.split == 1 or self.warps_k > 1 else 1
        inbox_rows = 2 * self.split * self.rows if self.split > 1 else 1
        sums = 4 * (partial_rows * (self.warps_m * self.m_tiles * 16 + 4) + inbox_rows * (self.own_sums + 4))
        totals = 32 * self.members * self.rows if self.variant.layer_norm and self.route != "l2" else 0
        return (
            self.shared_chunks * self.chunk_bytes
            + self.stages * self.stage_bytes
            + operand
            + sums
            + totals
            + 144
        )

    def settings(self) -> Settings:
        own = {
            name: getattr(self, name) for name in (*self.__dataclass_fields__, "row_lanes", "shared_bytes")
        }
        del own["variant"]
        budget = {f"{role}_registers": count for role, count in registers_of(self)._asdict().items()}
        return self.variant.settings() | own | budget


class Registers(NamedTuple):
    """Per thread. Warps of two roles start alike, and then trade."""

    launch: int
    cell: int
    product: int


def registers_of(tiling: Tiling) -> Registers:
    launch = min(MAX_REGISTERS, REGISTERS // tiling.block_threads // 8 * 8)
    cell = padded(sum(_cell_registers(tiling)))
    if not tiling.cell_warps or (launch == MAX_REGISTERS and cell <= launch + _CAUTION):
        return Registers(launch, launch, launch)
    rest = launch * tiling.block_threads - cell * 32 * tiling.cell_warps
    return Registers(launch, cell, min(MAX_REGISTERS, rest // tiling.threads) // 8 * 8)


def working_registers(tiling: Tiling) -> int:
    """An estimate, on the safe side, of what a multiplying thread needs beside the matrix."""
    n_tiles, corrected = tiling.rows // 8, tiling.variant.precision == "float32"
    chains = 2 if corrected or tiling.m_tiles * n_tiles < 4 else 1
    operand = (
        4 * n_tiles * (tiling.window + 2 * (tiling.window < tiling.chunks) if tiling.route == "l2" else 2)
    )
    product = 4 * chains * tiling.m_tiles * n_tiles + operand + 8 + corrected * (4 + 2 * n_tiles)
    if tiling.cell_warps:
        return product + 20 + 4 * (tiling.split > 1) + 6 * tiling.interleaved
    lasting, passing = _cell_registers(tiling)
    if tiling.variant.cell.products > 1:
        return lasting + passing + product
    return lasting + max(product, passing + tiling.interleaved * operand)


def _cell_registers(tiling: Tiling) -> tuple[int, int]:
    """Those that the cell holds throughout, and those that it needs while it runs."""
    variant, cell = tiling.variant, tiling.variant.cell
    vectors = variant.vectors + variant.backward * (variant.vectors - cell.gates)
    vectors -= variant.backward * variant.layer_norm * 4 * cell.gates  # norms.cu sees to those
    switches = variant.mask + variant.restart + variant.recurrent_dropout + 3 * variant.zoneout
    bookkeeping = (
        38 + 3 * switches + 12 * variant.layer_norm + 6 * (tiling.route == "l2") + 8 * tiling.interleaved
    )
    passing = tiling.width * (cell.gates * (2 + variant.backward * variant.layer_norm) + 3)
    return bookkeeping + tiling.width * (vectors + 1 + cell.has_c), passing


def row_lanes(variant: Variant, units: int, width: int) -> int:
    """Threads for one sequence. The layer norm adds them up by halving."""
    return max(4, 1 << (units // width - 1).bit_length()) if variant.layer_norm else units // width
