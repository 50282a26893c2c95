"""What a time loop tells the rest of its layer."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from cuprnn._compiler import graph
from cuprnn._compiler.graph import Name, Node, Shape, Size
from cuprnn._compiler.loop import Loop
from cuprnn._compiler.stages import Lowering, View
from cuprnn.backends.fused.plan import padded

Life = Literal["tape", "derived", "temporary", "gradient"]
"""Written forward and read backward; the same, of the parameters alone; within a pass; from the backward
loop."""


class Array(NamedTuple):
    """Each member and direction has one. `rows` is a run-time size, or 1 for a matrix of fixed size."""

    rows: Size
    row_bytes: int
    life: Life


class Arrays:
    """A layer's buffers, by name.

    Attributes:
        known: Where the parameters and the cell's constant arrays lie.
        arithmetic: The precision, for code that has no use for TF32.
    """

    def __init__(self, loop: Loop, precision: str) -> None:
        self.precision, self.arithmetic = precision, "float32" if precision == "tf32" else precision
        self.is_half = precision.endswith("16")
        self.wide_dtype = np.dtype("float64" if precision == "float64" else "float32")
        self.by_name: dict[Name, Array] = {}
        values = graph.walk([*loop.feeds.values(), *loop.vectors.values(), *loop.matrices.values()])
        self.constants: dict[Name, Node] = {
            ("constant", i): node for i, node in enumerate(n for n in values if n.op == "array")
        }
        self.known = {leaf: View(leaf.attribute, 0, (leaf.width, 1), wide=False) for leaf in loop.parameters}
        self.known |= {node: View(name, 0, (node.width, 1)) for name, node in self.constants.items()}
        self._numbers = itertools.count()

    def itemsize(self, wide: bool) -> int:
        return 2 if self.is_half and not wide else self.wide_dtype.itemsize

    def add(self, life: Life, shape: Shape, wide: bool, name: Name | None = None) -> View:
        """Room for a matrix. A run-time size becomes its rows."""
        name = name or (life, next(self._numbers))
        if isinstance(shape[1], str):
            return self.add(life, shape[::-1], wide, name).transposed
        rows, pitch = shape[0], padded(shape[1])
        row_bytes = pitch * self.itemsize(wide)
        self.by_name[name] = (
            Array(rows, row_bytes, life) if isinstance(rows, str) else Array(1, rows * row_bytes, life)
        )
        return View(name, 0, (pitch, 1), wide)

    def lowering(self, known: Mapping[Node, View], life: Life) -> Lowering:
        return Lowering(known, lambda shape, wide: self.add(life, shape, wide), narrow_factors=self.is_half)


class Run(NamedTuple):
    """Some spans of a value's columns, which lie `pitch` apart in memory."""

    spans: list[tuple[int, int]]
    pitch: int
    view: View

    @property
    def sizes(self) -> list[int]:
        """What each span takes, with its padding."""
        return [self.pitch] * (len(self.spans) - 1) + [padded(self.spans[-1][1] - self.spans[-1][0])]

    @property
    def width(self) -> int:
        return sum(self.sizes)

    @property
    def is_dense(self) -> bool:
        return self.width == self.spans[-1][1] - self.spans[0][0]


class GradientViews(NamedTuple):
    """Where the backward loop leaves the fields of `loop.Backward`. The gradients' padding is zeros.

    Attributes:
        dvectors: The parts of each, side by side, with their widths. `None` is zeros.
        products: For each, its matrix, and the runs of its operand and of its gradient.
    """

    dfeeds: list[Run]
    dvectors: Sequence[Sequence[tuple[View | None, int]]]
    products: list[tuple[Node, list[Run], list[Run]]]
