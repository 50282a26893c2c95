"""The sizes that are timed, and the least time that each could take."""

import json
from importlib import resources
from typing import NamedTuple

import numpy as np

from cuprnn.spec import GATE_LETTERS

# Tensor cores take TF32 at half their best rate, and float32's accuracy as three products.
_SHARE_OF_RATE = {"float16": 1, "bfloat16": 1, "tf32": 1 / 2, "float32": 1 / 3}
PRECISIONS = tuple(_SHARE_OF_RATE)


class Shape(NamedTuple):
    name: str
    cell: str = "lstm"
    layers: int = 1
    directions: int = 1
    input: int = 64
    hidden: int = 64
    batch: int = 16
    steps: int = 32
    ragged: bool = False
    source: str = ""

    @property
    def lengths(self) -> np.ndarray:
        """In a ragged batch they fall evenly from T to T/2."""
        shortest = max(self.steps // 2, 1) if self.ragged else self.steps
        return np.linspace(self.steps, shortest, self.batch).round().astype(np.int64)

    def stretched(self, factor: float) -> "Shape":
        return self._replace(steps=max(round(self.steps * factor), 1))

    def operations(self, train: bool) -> int:
        """Multiplications and additions in the matrix products. Backward has twice those of forward."""
        inputs = self.input + (self.layers - 1) * self.directions * self.hidden
        columns = inputs + self.layers * self.hidden
        weights = self.directions * len(GATE_LETTERS[self.cell]) * self.hidden * columns
        return 2 * weights * int(self.lengths.sum()) * (3 if train else 1)


class Floor(NamedTuple):
    """What a GPU can do at best. The defaults are an H100's.

    Attributes:
        tflops: The rate of large float16 products.
        step_us: Microseconds for the quickest possible step.
    """

    tflops: float = 798.0
    step_us: float = 0.39

    def seconds(self, shape: Shape, precision: str, train: bool) -> float:
        arithmetic = shape.operations(train) / (self.tflops * 1e12 * _SHARE_OF_RATE[precision])
        return max(arithmetic, (2 if train else 1) * shape.steps * self.step_us * 1e-6)


def shipped() -> dict[str, Shape]:
    """Sixteen layers of real models, by name."""
    text = (resources.files(__package__) / "shapes.json").read_text(encoding="utf-8")
    return {fields["name"]: Shape(**fields) for fields in json.loads(text)}
