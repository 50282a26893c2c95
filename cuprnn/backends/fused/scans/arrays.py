"""What all the code of one pass has in common: its `Setting`, and its `Arrays`."""

from typing import NamedTuple

from cuprnn._compiler.graph import ROWS, SEQUENCES, Name, Node, Shape, kind_of
from cuprnn._compiler.scan import PER_SEQUENCE
from cuprnn.backends.fused.plan import Limits
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.scans.code import Module
from cuprnn.backends.fused.scans.statements import Home

_NARROW = ("x", "parameter", "learned", "given", "shown", "dshown", "dx", "dw")
_IN_WORKSPACE = ("fixed", "context", "feed", "kept", "sum")
_OWN = (*_IN_WORKSPACE, "taped", "traced", "temporary")


class Setting(NamedTuple):
    """
    Attributes:
        sizes: The named ones, in the order in which a kernel takes them.
        chains: The members and directions.
        size: About B.
        narrow_states: As in `Task`.
        same_bits: No product is fused into a sum, since the pass compares values that it computes twice.
    """

    limits: Limits
    precision: str
    sizes: tuple[str, ...]
    states: int
    directions: int
    chains: int
    size: int
    narrow_states: bool
    backward: bool
    same_bits: bool = False

    @property
    def itemsize(self) -> int:
        """Of the arithmetic, and so of all the scan's own arrays."""
        return 8 if self.precision == "float64" else 4

    @property
    def gemm_precision(self) -> str:
        """TF32 has all the digits of a half type."""
        return "tf32" if self.precision.endswith("16") else self.precision

    def source(self, file: str, module: Module, lists: dict[str, str], **macros: int) -> Source:
        header = module.header(lists, STATES=self.states, BACKWARD=self.backward, HAS_CHAINS=self.chains > 1)
        return Source.of(file, {"precision": self.precision, "same_bits": self.same_bits, **macros}, header)


class Arrays:
    """
    Attributes:
        workspace: The shape of each array that lies there, and how many of it there are for a row.
    """

    def __init__(self, setting: Setting) -> None:
        self.setting, self.workspace = setting, dict[Name, tuple[Shape, int]]()

    def home(self, name: Name, shape: Shape) -> Home:
        """Of an array that `Scan` names, as a launch that only reads it sees it."""
        kind = kind_of(name)
        is_per_sequence = shape[0] == SEQUENCES or (shape[0] == ROWS and kind in PER_SEQUENCE)
        row = "at.sequence" if is_per_sequence else "at.row" if shape[0] == ROWS else "0"
        if kind in _IN_WORKSPACE:
            self.workspace.setdefault(name, ((SEQUENCES, *shape[1:]) if is_per_sequence else shape, 1))
        elif kind in ("shown", "dshown"):
            row = f"at.row * Index({self.setting.directions})"
        return Home(name, row, self.is_wide(name), is_unchanging=True, is_aligned=kind in _OWN)

    def is_wide(self, name: Name) -> bool:
        if kind_of(name) in ("first", "last"):
            return name[1] != 0 and not self.setting.narrow_states
        return kind_of(name) not in _NARROW

    def is_dense_matrix(self, leaf: Node) -> bool:
        """Whether its rows follow each other in the type of the arithmetic, and hold just what is stored."""
        kind = kind_of(leaf.attribute)
        if kind in ("dx", "dw", "shown", "dshown", "live", "restart", "rate"):
            return False
        has_type = self.is_wide(leaf.attribute) or not self.setting.precision.endswith("16")
        return has_type and not (leaf.shape[0] == ROWS and kind in PER_SEQUENCE)
