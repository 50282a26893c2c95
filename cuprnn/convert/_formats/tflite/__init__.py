"""TensorFlow Lite: its fused recurrent operators, and cells written as a loop or step by step."""

from cuprnn.convert._formats.graphs.unrolled import read_unrolled
from cuprnn.convert._formats.graphs.wiring import wired
from cuprnn.convert._formats.tflite.graph import Graph
from cuprnn.convert._formats.tflite.model import Model
from cuprnn.convert._found import Contents
from cuprnn.convert._source import Source

_ABSENCE = (
    "It has no recurrent operator, and no loop or row of steps that runs a cell. A layer that is converted "
    "for one step from zeros loses its recurrent weights. Load the model that it was made from"
)
_IN_INTEGERS = "It is quantised, and computes in integers. Load the model that it was made from"


def read(source: Source) -> Contents:
    model = Model(source.read_all())
    graph = Graph(model)
    skipped = graph.skipped | read_unrolled(graph.terms, graph.has_loops)
    layers = wired(graph.terms, graph.outputs)
    absence = _IN_INTEGERS if graph.has_integer_products else _ABSENCE
    return Contents(layers, model.unclaimed(), skipped, absence)
