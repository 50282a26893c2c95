"""The few fields of TensorFlow's protobuf messages that are read. The library skips the rest."""

import functools

from google.protobuf import descriptor_pb2, message_factory, text_format
from google.protobuf.message import DecodeError, Message

from cuprnn.convert._guards import Damaged

_FIELDS: dict[
    str, dict[str, tuple[int, str | list[str]]]
] = {  # number and type; a list marks a repeated field
    "SavedModel": {"meta_graphs": (2, ["MetaGraphDef"])},
    "MetaGraphDef": {"graph_def": (2, "bytes"), "object_graph_def": (7, "SavedObjectGraph")},
    "GraphDef": {"node": (1, ["NodeDef"]), "library": (2, "FunctionDefLibrary")},
    "FunctionDefLibrary": {"function": (1, ["FunctionDef"])},
    "FunctionDef": {"signature": (1, "OpDef"), "node_def": (3, ["NodeDef"])},
    "OpDef": {"name": (1, "string"), "input_arg": (2, ["Named"])},
    "Named": {"name": (1, "string")},
    "NodeDef": {"name": (1, "string"), "op": (2, "string"), "input": (3, ["string"]), "attr": (5, ["Attr"])},
    "Attr": {"key": (1, "string"), "value": (2, "AttrValue")},
    "AttrValue": {"f": (4, "float"), "tensor": (8, "TensorProto"), "func": (10, "Named")},
    "TensorProto": {"float_val": (5, ["float"]), "double_val": (6, ["double"])},
    "SavedObjectGraph": {"nodes": (1, ["SavedObject"])},
    "SavedObject": {"user_object": (4, "SavedUserObject")},
    "SavedUserObject": {"metadata": (3, "string")},
    "SavedMetadata": {"nodes": (1, ["KerasObject"])},
    "KerasObject": {"node_id": (2, "int32"), "metadata": (5, "string")},
    "TrackableObjectGraph": {"nodes": (1, ["TrackableObject"])},
    "TrackableObject": {"children": (1, ["ObjectReference"]), "attributes": (2, ["SerializedTensor"])},
    "ObjectReference": {"node_id": (1, "int32"), "local_name": (2, "string")},
    "SerializedTensor": {"name": (1, "string"), "full_name": (2, "string"), "checkpoint_key": (3, "string")},
    "BundleHeaderProto": {"num_shards": (1, "int32"), "endianness": (2, "int32")},
    "BundleEntryProto": {
        "dtype": (1, "int32"),
        "shape": (2, "TensorShapeProto"),
        "shard_id": (3, "int32"),
        "offset": (4, "int64"),
        "size": (5, "int64"),
        "crc32c": (6, "fixed32"),
    },
    "TensorShapeProto": {"dim": (2, ["Dim"])},
    "Dim": {"size": (1, "int64")},
    "CheckpointState": {"model_checkpoint_path": (1, "string")},
}


def parse(name: str, data: bytes) -> Message:
    try:
        return _classes()[name].FromString(data)
    except DecodeError as error:
        raise Damaged(f"truncated or damaged: its {name} message does not parse") from error


def parse_text(name: str, text: str) -> Message:
    return text_format.Parse(text, _classes()[name](), allow_unknown_field=True)


@functools.cache
def _classes() -> dict[str, type[Message]]:
    file = descriptor_pb2.FileDescriptorProto(name="cuprnn/tensorflow.proto", syntax="proto3")
    for name, fields in _FIELDS.items():
        message = file.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            label, kind = ("REPEATED", kind[0]) if isinstance(kind, list) else ("OPTIONAL", kind)
            typed = {"type_name": f".{kind}"} if kind in _FIELDS else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=field, number=number, label=f"LABEL_{label}", **typed)
    return dict(message_factory.GetMessages([file]))
