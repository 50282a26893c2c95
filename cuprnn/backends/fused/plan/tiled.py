"""`Tile`: how the tiled loop cuts a step, and the room that this takes. `tiles.cuh` has the same sizes."""

import itertools
from typing import NamedTuple

from cuprnn.backends.fused.plan.arithmetic import ceil_div, padded
from cuprnn.backends.fused.plan.workload import Limits, Workload

LINE = 128  # bytes of the GEMM's depth in a chunk
# Of a matrix that is read at every step and is too large for L2, so much is kept there. More is slower.
CACHED_BYTES = 16 << 20
_MOST_UNITS, _LEAST_STAGES, _MOST_STAGES = 64, 3, 12
_SPARE_BYTES = 1280  # for the barriers, and to align the stages
_REGISTERS = {"launch_registers": 168, "fetch_registers": 40, "team_registers": 232}
# Teams, team groups, stack and the most columns: those that win somewhere. Each has two warpgroups.
_SHAPES = [
    *((1, 2, 1, n) for n in (64, 128, 256)),
    *((2, 1, 1, n) for n in (32, 64, 128, 256)),
    (2, 1, 2, 128),
]
_CLUSTERS = (2, 1), (1, 2)


class Product(NamedTuple):
    """The GEMM of one step.

    Attributes:
        inputs: The columns of x, if it is multiplied in the loop, or 0.
        blocks: Of sums. With x they may be more than the workload's.
        on_tape: The operand is read from the tape, and needs no buffer of its own.
        written: Blocks that a step stores.
    """

    workload: Workload
    inputs: int
    blocks: int
    on_tape: bool
    written: int

    @property
    def moved(self) -> int:
        """Blocks that a step reads or writes in global memory."""
        return self.written + (0 if self.inputs else self.workload.staged_blocks)

    @property
    def operand_chunks(self) -> int:
        block_bytes = padded(self.workload.pitch * self.workload.itemsize, LINE if self.on_tape else 1)
        return ceil_div(self.workload.operand_blocks * block_bytes, LINE)

    @property
    def chunks(self) -> int:
        return ceil_div(self.inputs * self.workload.itemsize, LINE) + self.operand_chunks


class Tile(NamedTuple):
    """Attributes:
    teams: Those of a block, which take turns.
    team_groups, stack: A team's warpgroups, and the MMAs of 64 rows that each has.
    units: Hidden units, each with all its blocks of sums.
    width: Neighbouring units of a thread.
    down, across: A cluster's tiles along the sequences and the units.
    ahead: A thread's pieces whose inputs are on their way.
    """

    teams: int
    team_groups: int
    stack: int
    units: int
    width: int
    down: int = 1
    across: int = 1
    ahead: int = 2

    @property
    def rows(self) -> int:
        return 64 * self.team_groups * self.stack

    @property
    def threads(self) -> int:
        return 128 * (self.teams * self.team_groups + 1)

    @property
    def cluster(self) -> int:
        return self.down * self.across

    def bands(self, sequences: int) -> int:
        return padded(ceil_div(sequences, self.rows), self.down)

    def column_tiles(self, product: Product) -> int:
        return padded(ceil_div(product.workload.pitch, self.units), self.across)

    def matrix_bytes(self, product: Product) -> int:
        return self.column_tiles(product) * self.units * product.blocks * product.chunks * LINE

    def cached_sixteenths(self, product: Product, bands: int, directions: int) -> int:
        """How much of the matrix is to stay in L2. Where clusters share it, that is left to the cache."""
        fitting = int(16 * CACHED_BYTES / (directions * self.matrix_bytes(product)))
        return 16 if bands > self.down else min(16, fitting)

    def stages(self, product: Product, limits: Limits) -> int:
        vectors = 0 if product.workload.backward else product.workload.held
        vector_bytes = 16 * self.teams * self.team_groups * max(4, vectors * self.units)
        room = limits.shared_bytes - _SPARE_BYTES - vector_bytes
        return min(_MOST_STAGES, room // (LINE * (self.rows + self.units * product.blocks)))

    def settings(self, product: Product, limits: Limits) -> dict[str, int]:
        return (
            self._asdict()
            | _REGISTERS
            | {"stages": self.stages(product, limits), "shared_bytes": limits.shared_bytes}
        )


def tiles_for(product: Product, limits: Limits) -> list[Tile]:
    """Each of `_SHAPES` that fits, with as many units as its columns allow."""
    workload, found = product.workload, []
    for (teams, team_groups, stack, columns), (down, across) in itertools.product(_SHAPES, _CLUSTERS):
        most = min(columns // product.blocks, _MOST_UNITS // stack, padded(workload.pitch, 32))
        width = 8 if workload.itemsize == 2 and most >= 32 else 4  # 16 bytes at a time, if they fill a strip
        units = most - most % (4 * width)
        spare = _REGISTERS["team_registers"] - stack * units * product.blocks // 2 - width * workload.passing
        piece = width * (
            workload.carried + (not product.inputs) * workload.staged_blocks * workload.itemsize / 4
        )
        tile = Tile(
            teams,
            team_groups,
            stack,
            units,
            width,
            down,
            across,
            max(1, min(16 // width, int(spare // piece))),
        )
        if units and tile.stages(product, limits) >= _LEAST_STAGES and limits.resident_blocks(tile.cluster):
            found.append(tile)
    return list(dict.fromkeys(found))
