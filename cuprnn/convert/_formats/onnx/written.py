"""Knowing a model that `writer` made, and taking its weights back by their names.

Its metadata is that of cuprnn's own format, with a checksum of the graph. Once a tool has changed the graph,
the metadata no longer describes it, and it is read like any other.
"""

import hashlib
import re

import numpy as np
from onnx import GraphProto, ModelProto

from cuprnn._layout import key
from cuprnn.convert._formats import own
from cuprnn.convert._formats.onnx import tensor
from cuprnn.convert._found import Contents, Stored
from cuprnn.convert._layouts.onnx import directions_of
from cuprnn.convert._source import Source

STEM = "rnn"

_CHECKSUM_KEY = "cuprnn_graph_sha256"
_NAME = re.compile(rf"(?P<part>(?:\d+\.)?){STEM}/(?:(?P<layer>\d+)/(?P<input>\w)|(?P<name>\w+)/value)")


def initializer_name(part: str, parameter: str) -> str:
    """For what is not a node's input, as `1.rnn/0/W` is. The end keeps it from passing for PyTorch's."""
    return f"{part}{STEM}/{parameter}/value"


def checksum_entry(graph: GraphProto) -> dict[str, str]:
    """Shapes that a tool has inferred do not count."""
    digest = hashlib.sha256()
    for item in (*graph.input, *graph.node, *graph.initializer):
        digest.update(item.SerializeToString(deterministic=True))
    return {_CHECKSUM_KEY: digest.hexdigest()}


def contents(model: ModelProto, source: Source) -> Contents | None:
    """`None` for any other model."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if _CHECKSUM_KEY not in metadata or not checksum_entry(model.graph).items() <= metadata.items():
        return None
    arrays, nodes = {}, dict[tuple[str, int], dict[str, np.ndarray]]()
    for proto in model.graph.initializer:
        name = _NAME.fullmatch(proto.name)
        if name is None or proto.data_location == proto.EXTERNAL:
            return None
        array = tensor.read(proto, source)
        if name["layer"]:
            nodes.setdefault((name["part"], int(name["layer"])), {})[name["input"]] = array
        else:
            arrays[name["part"] + name["name"]] = array
    for (part, layer), node in nodes.items():
        for direction, side in enumerate(directions_of(node)):
            arrays |= {part + key(kind, layer, direction): array for kind, array in side.items()}
    found = own.contents(metadata, {name: Stored.of(array) for name, array in arrays.items()})
    return found if found.is_stack else found._replace(layers=[found.layers[0].amended(name=STEM)])
