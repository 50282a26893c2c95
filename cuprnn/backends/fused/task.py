"""`Task`: all that a pass's scripts depend on. Equal tasks share them."""

from typing import NamedTuple

from cuprnn._arrays import DType
from cuprnn.backends.fused.variant import Switches, Variant, variant_of
from cuprnn.spec import Spec


class Task(NamedTuple):
    device: str
    spec: Spec
    dtype: DType
    tf32: bool
    mode: str
    sequences: int
    steps: int
    rows: int
    masked: bool = False
    restarted: bool = False
    dropout: float = 0.0
    recurrent_dropout: float = 0.0
    zoneout: float = 0.0
    learned: tuple[bool, bool] = (False, False)  # whether h and c start from the learned state
    aligned: bool = True  # the caller's arrays start at multiples of 16 bytes

    @property
    def variant(self) -> Variant:
        switches = Switches(self.masked, self.restarted, self.recurrent_dropout > 0, self.zoneout > 0)
        return variant_of(self.spec, self.dtype, self.tf32, self.mode, switches)


class Wanted(NamedTuple):
    """What a backward pass has to do, beyond its forward's `Task`."""

    masked: bool
    learned: tuple[bool, bool]
    aligned: bool
    has_dy: bool
    need_x: bool
    dw_itemsize: int  # 0 if the weights' gradient is not wanted
    accumulate: bool
    scale: float
