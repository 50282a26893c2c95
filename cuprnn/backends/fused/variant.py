"""What a kernel computes: the cell, the precision and the compile-time switches."""

import functools
from typing import NamedTuple

from cuprnn._arrays import DType
from cuprnn.spec import Spec, activations_of

Settings = dict[str, int | str]
"""The `SET_` macros of one compilation."""


class Cell(NamedTuple):
    """A header in `kernels/cells`, and what the time loop must know of it."""

    header: str
    gates: int
    has_c: bool = False
    has_extra: bool = False  # it saves one more block of H for backward
    separate_gate: int = -1  # the gate whose input and recurrent shares are not simply added
    products: int = 1  # per step; a second one serves the last gate and takes the extra block


PLAIN = Cell("plain", 1)
LSTM = Cell("lstm", 4, has_c=True)
GRU = Cell("gru", 3, has_extra=True, separate_gate=2)
EARLY_RESET_GRU = Cell("early_reset_gru", 3, has_extra=True, products=2)


class RecurrentFactors(NamedTuple):
    """Some gates' rows of R's gradient: the product of two runs of slots in a spent tape."""

    first_gate: int
    gates: int
    gradient_slot: int
    operand_slot: int


class Variant(NamedTuple):
    """Everything about a kernel but its tiling. Neither T nor B is in it."""

    mode: str  # "infer", "train", "trace" or "backward"
    precision: str  # "float16", "bfloat16", "tf32" or "float32"
    cell: Cell
    hidden: int
    activation: str = "tanh"
    gate_activation: str = "sigmoid"
    peephole: bool = False
    cell_clip: bool = False
    layer_norm: bool = False
    learned_state: bool = False
    mask: bool = False
    restart: bool = False
    recurrent_dropout: bool = False
    zoneout: bool = False
    borrows_y: bool = False  # backward finds each old h in y, which saves a slot of the tape

    @property
    def backward(self) -> bool:
        return self.mode == "backward"

    @property
    def source(self) -> str:
        return "backward.cu" if self.backward else "forward.cu"

    @property
    def itemsize(self) -> int:
        return 2 if self.precision.endswith("16") else 4

    @property
    def pitch(self) -> int:
        """H, padded."""
        return padded(self.hidden)

    @property
    def slots(self) -> int:
        """Blocks of H in a row of the tape, which `arguments.cuh` lays out."""
        if self.mode in ("infer", "trace"):
            return self.cell.gates
        return self._plain_slots + 2 * self.cell.gates * self.layer_norm

    @property
    def vectors(self) -> int:
        """Blocks of H in the parameters that are not matrices, which `cell.cuh` numbers."""
        cell = self.cell
        norms = (2 * cell.gates + 2 * cell.has_c) * self.layer_norm
        fresh = (1 + cell.has_c) * self.learned_state
        return cell.gates + (cell.separate_gate >= 0) + 3 * self.peephole + norms + fresh

    def recurrent_factors(self) -> list[RecurrentFactors]:
        gates = self.cell.gates
        old_h, extra, last = gates, self._plain_slots - 1, gates - 1
        if self.layer_norm:
            return [RecurrentFactors(0, gates, self._plain_slots, old_h)]
        if self.cell.separate_gate == last:
            return [RecurrentFactors(0, last, 0, old_h), RecurrentFactors(last, 1, extra, old_h)]
        if self.cell.products > 1:
            return [RecurrentFactors(0, last, 0, old_h), RecurrentFactors(last, 1, last, extra)]
        return [RecurrentFactors(0, gates, 0, old_h)]

    def settings(self) -> Settings:
        settings = self._asdict() | self.cell._asdict() | {"slots": self.slots, "vectors": self.vectors}
        del settings["cell"]
        return settings | {"cell_header": f'"cells/{settings.pop("header")}.cuh"'}

    @property
    def _plain_slots(self) -> int:
        return self.cell.gates + (not self.borrows_y) + self.cell.has_c + self.cell.has_extra


class Switches(NamedTuple):
    """The options of a call that are compiled in."""

    mask: bool = False
    restart: bool = False
    recurrent_dropout: bool = False
    zoneout: bool = False


@functools.lru_cache(maxsize=256)
def variant_of(spec: Spec, dtype: DType, tf32: bool, mode: str, switches: Switches = Switches()) -> Variant:  # noqa: B008
    h_is_y = not (switches.mask or switches.restart or switches.recurrent_dropout or spec.learned_state)
    return Variant(
        mode,
        "tf32" if tf32 and dtype.itemsize == 4 else dtype.name,
        cell_of(spec),
        spec.hidden_size,
        *activations_of(spec),
        spec.peephole,
        spec.cell_clip is not None,
        spec.layer_norm,
        spec.learned_state,
        *switches,
        borrows_y=h_is_y
        and spec.cell == "lstm"
        and spec.hidden_size % 8 == 0
        and mode in ("train", "backward"),
    )


def cell_of(spec: Spec) -> Cell:
    return {"lstm": LSTM, "gru": GRU if spec.reset_after else EARLY_RESET_GRU}.get(spec.cell, PLAIN)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def padded(size: int, multiple: int = 8) -> int:
    return ceil_div(size, multiple) * multiple
