"""TensorFlow Lite: its fused recurrent operators, and cells written as a loop or as one step."""

from cuprnn.convert._formats.graphs import cells
from cuprnn.convert._formats.graphs.wiring import wired
from cuprnn.convert._formats.tflite.graph import Graph
from cuprnn.convert._formats.tflite.model import Model
from cuprnn.convert._found import Contents
from cuprnn.convert._source import Source

_ABSENCE = (
    "It has no recurrent operator, and no loop that runs a cell. If the model is recurrent, it was unrolled: "
    "load the Keras model that it was made from, or convert that again without unroll=True"
)


def read(source: Source) -> Contents:
    model = Model(source.read_all())
    graph = Graph(model)
    layers, skipped = wired(graph.runs, graph.named), graph.skipped
    if not graph.has_loops:  # before a loop, Keras runs one step only to learn its shapes
        stepped, unrolled = cells.read_steps(graph.named)
        layers, skipped = layers + stepped, skipped | unrolled
    return Contents(layers, model.unclaimed(), skipped, _ABSENCE)
