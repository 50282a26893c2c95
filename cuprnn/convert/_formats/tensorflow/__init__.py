"""TensorFlow's SavedModels and checkpoints. The weights of both are a bundle: an index and its shards."""

import json
from collections.abc import Callable

from cuprnn.convert._formats.keras.config import Config
from cuprnn.convert._formats.sniff import TABLE_END
from cuprnn.convert._formats.tensorflow import messages, objects, variables
from cuprnn.convert._formats.tensorflow.bundle import Bundle
from cuprnn.convert._found import Contents
from cuprnn.convert._guards import Damaged, within
from cuprnn.convert._paths import Location, inside, split
from cuprnn.convert._source import Source

_MODEL, _METADATA, _INDEX = "saved_model.pb", "keras_metadata.pb", "variables/variables.index"
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_NO_VARIABLES = (
    f"this SavedModel lacks {_INDEX}, and so its weights. Copy its whole folder. If it was pickled, save "
    "the model as .h5 or .keras instead: on Windows, Keras 2.6 to 2.10 leave the weights out of a pickle"
)


def read(source: Source) -> Contents:
    data, folder = source.read_all(), source.path.parent
    if data.startswith(b"\x08"):
        return _saved_model(source.path)
    if not data.endswith(TABLE_END):
        latest = _latest(data, folder)
        with within(latest.name):
            return _checkpoint(latest)
    if source.path.name == split(_INDEX)[-1] and (folder / ".." / _MODEL).is_file():
        return _saved_model(inside(folder / "..", _MODEL))
    return _checkpoint(source.path)


def _latest(state: bytes, folder: Location) -> Location:
    """The index that a folder's `checkpoint` file names. Its path is often one on the author's machine."""
    prefix = messages.parse_text("CheckpointState", state.decode("utf-8-sig")).model_checkpoint_path
    return inside(folder, "".join(split(prefix)[-1:]) + ".index")


def _checkpoint(index: Location) -> Contents:
    def graph_def() -> bytes:
        name = f"{index.name.removesuffix('.index')}.meta"
        with within(name):
            data = inside(index.parent, name).read_bytes() if (index.parent / name).is_file() else b""
            return bytes(messages.parse("MetaGraphDef", data).graph_def)

    return _contents(Bundle(index), {}, graph_def)._replace(format="TensorFlow checkpoint")


def _saved_model(model: Location) -> Contents:
    folder = model.parent
    graphs = messages.parse("SavedModel", model.read_bytes()).meta_graphs
    if not (folder / _INDEX).is_file():
        raise Damaged(_NO_VARIABLES)
    if (folder / _METADATA).is_file():
        with within(_METADATA):
            nodes = messages.parse("SavedMetadata", inside(folder, _METADATA).read_bytes()).nodes
        texts = {node.node_id: node.metadata for node in nodes}
    else:  # before TensorFlow 2.5
        texts = {n: node.user_object.metadata for n, node in enumerate(graphs[0].object_graph_def.nodes)}
    configs = {number: Config.parse(json.loads(text)) for number, text in texts.items() if text}
    with within(_INDEX):
        contents = _contents(Bundle(inside(folder, _INDEX)), configs, lambda: graphs[0].graph_def)
    return contents._replace(format="TensorFlow SavedModel")


def _contents(bundle: Bundle, configs: dict[int, Config], graph_def: Callable[[], bytes]) -> Contents:
    if _OBJECT_GRAPH not in bundle.entries:  # TensorFlow 1 saves variables by their names
        return variables.read(list(bundle.arrays.items()), graph_def)
    graph = messages.parse("TrackableObjectGraph", bundle.text(_OBJECT_GRAPH))
    return objects.read(graph.nodes, bundle.arrays, configs)
