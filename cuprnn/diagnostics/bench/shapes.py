"""The sizes that are timed, and the least time that each could take."""

import json
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from cuprnn.cells import CATALOGUE, Cell
from cuprnn.spec import GATE_LETTERS, Spec

# Tensor cores take TF32 at half their best rate, and float32's accuracy as three products.
_SHARE_OF_RATE = {"float16": 1, "bfloat16": 1, "tf32": 1 / 2, "float32": 1 / 3}
PRECISIONS = tuple(_SHARE_OF_RATE)


def shrunk(size: int) -> int:
    return max(4, 2 * round(size**0.4 / 2))


class Shape(NamedTuple):
    """`cell` is the name of a built-in cell, of a class in `cuprnn.cells`, or of a research recurrence."""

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

    def spec(self, cell: str | Cell | None = None, **fields: Any) -> Spec:
        cell = cell or (self.cell if self.cell in GATE_LETTERS else CATALOGUE[self.cell]())
        return Spec(cell, self.input, self.hidden, self.layers, bidirectional=self.directions == 2, **fields)

    def stretched(self, factor: float) -> "Shape":
        return self._replace(steps=max(round(self.steps * factor), 1))

    def shrunk(self) -> "Shape":
        """Small enough to try a GPU's suite on the CPU."""
        sizes = {name: shrunk(getattr(self, name)) for name in ("input", "hidden", "batch", "steps")}
        return self._replace(name=f"{self.name} (shrunk)", **sizes)  # type: ignore[arg-type]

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


def _by_name(*shapes: Shape) -> dict[str, Shape]:
    return {shape.name: shape for shape in shapes}


# Where a persistent loop gains least or most: very large or small batches, layers and lengths.
EXTREMES = _by_name(
    Shape("basecaller", "lstm", 2, 1, 384, 384, 2048, 200, source="Bonito's layers, a large batch"),
    Shape("wide-batch", "lstm", 1, 1, 1024, 1024, 1024, 64, source="a large batch and layer"),
    Shape("game-agent", "lstm", 1, 1, 1024, 512, 4096, 24, source="a policy for 4,096 simulators"),
    Shape("big-lm", "lstm", 1, 1, 2048, 2048, 128, 100, source="a 2,048-unit language model"),
    Shape("world-model", "gru", 1, 1, 1024, 4096, 16, 64, source="a state as wide as Dreamer's"),
    Shape("band-split", "gru", 1, 2, 16, 16, 8000, 33, source="a GRU across frequency bands"),
    Shape("sensor", "lstm", 1, 1, 3, 32, 2048, 128, source="a small time-series model"),
    Shape("amplifier", "lstm", 1, 1, 1, 40, 1, 44100, source="a second of guitar sound"),
    Shape("one-step", "lstm", 2, 1, 512, 512, 64, 1, source="one step of a decoder"),
    Shape("sentences", "lstm", 2, 2, 100, 100, 16, 40, True, source="a tagger on short sentences"),
)

# Models that live on the CPU.
CPU_SHAPES = _by_name(
    Shape("voice-activity", "lstm", 1, 1, 128, 128, 1, 300, source="Silero VAD's layer"),
    Shape("amplifier", "lstm", 1, 1, 1, 40, 1, 4096, source="a guitar amplifier model"),
    Shape("denoiser", "gru", 3, 1, 384, 384, 1, 100, source="RNNoise's layers"),
    Shape("bands", "gru", 1, 2, 16, 16, 64, 33, source="a GRU across frequency bands"),
    Shape("forecast", "lstm", 2, 1, 7, 64, 64, 96, source="a small time-series model"),
    Shape("tagger", "lstm", 1, 2, 100, 200, 16, 40, source="a BiLSTM tagger"),
    Shape("characters", "lstm", 2, 1, 64, 256, 32, 50, source="a character model"),
    Shape("policy", "gru", 1, 1, 512, 512, 32, 32, source="Sample Factory's policy core"),
)

# A short, a wide and a long problem, on which own cells and JAX are timed.
CELL_SHAPES = _by_name(
    *(
        Shape(f"{steps}x{batch}x{hidden}", "gru", 1, 1, hidden, hidden, batch, steps)
        for steps, batch, hidden in ((32, 32, 512), (128, 256, 128), (512, 32, 256))
    )
)
