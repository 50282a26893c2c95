"""TensorFlow Lite: its fused recurrent operators, and cells written as a loop or step by step."""

from cuprnn.convert._formats.graphs.unrolled import read_unrolled
from cuprnn.convert._formats.graphs.wiring import wired
from cuprnn.convert._formats.tflite.graph import Graph
from cuprnn.convert._formats.tflite.model import Model
from cuprnn.convert._found import Contents
from cuprnn.convert._source import Source

_ABSENCE = (
    "It has no recurrent operator, and no loop or row of steps that runs a cell. A layer that is converted "
    "for one step from zeros loses its recurrent weights: load the Keras model that it was made from"
)


def read(source: Source) -> Contents:
    model = Model(source.read_all())
    graph = Graph(model)
    # Before a loop, Keras runs one step only to learn its shapes.
    skipped = graph.skipped | read_unrolled(graph.terms, takes_one_step=not graph.has_loops)
    return Contents(wired(graph.terms, graph.outputs), model.unclaimed(), skipped, _ABSENCE)
