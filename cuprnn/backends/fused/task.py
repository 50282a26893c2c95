"""`Task`: all that a pass's scripts depend on. Equal tasks share them."""

from typing import NamedTuple

from cuprnn._arrays import DType
from cuprnn.backends.batch import Batch
from cuprnn.backends.fused.variant import Switches, Variant, padded, variant_of
from cuprnn.spec import Spec

_MOST_ROOMY_ROWS, _MOST_ROOMY_WORK = 1 << 16, 1e11  # beyond these the GPU's time hides the host's


class Task(NamedTuple):
    device: str
    spec: Spec
    dtype: DType
    tf32: bool
    mode: str
    sequences: int
    steps: int  # 0 if it is roomy
    rows: int
    masked: bool = False
    restarted: bool = False
    dropout: float = 0.0
    recurrent_dropout: float = 0.0
    zoneout: float = 0.0
    learned: tuple[bool, bool] = (False, False)  # whether h and c start from the learned state
    aligned: bool = True  # the caller's arrays start at multiples of 16 bytes

    @property
    def is_roomy(self) -> bool:
        """Whether it serves ragged batches of any length, and of somewhat fewer rows."""
        return not self.steps

    @property
    def most_spare_rows(self) -> int:
        return _row_multiple(self.rows) * self.is_roomy

    @property
    def variant(self) -> Variant:
        switches = Switches(self.masked, self.restarted, self.recurrent_dropout > 0, self.zoneout > 0)
        return variant_of(self.spec, self.dtype, self.tf32, self.mode, switches)

    def strands(self, stacked: bool) -> int:
        """How many time loops run side by side: the layers of a stack, or a layer's directions."""
        return self.spec.num_layers if stacked else self.spec.directions


class Wanted(NamedTuple):
    """What a backward pass has to do, beyond its forward's `Task`."""

    masked: bool
    learned: tuple[bool, bool]
    aligned: bool
    has_dy: bool
    need_x: bool
    need_state: bool
    dw_itemsize: int  # 0 if the weights' gradient is not wanted
    accumulate: bool
    scale: float


def extent_of(batch: Batch, parameters: int) -> tuple[int, int]:
    """A task's steps and rows.

    Each new count of rows costs the host a new program, and cuBLAS a search for each product. So a
    small ragged batch gets up to an eighth more rows, which hold zeros, and shares its program with others.
    """
    rows = batch.rows
    if not batch.ragged or rows > _MOST_ROOMY_ROWS or rows * parameters > _MOST_ROOMY_WORK:
        return batch.steps, rows
    return 0, padded(rows, _row_multiple(rows))


def _row_multiple(rows: int) -> int:
    return max(32, 1 << rows.bit_length() >> 4)
