"""A file's format, from its content. Extensions say nothing: `.tar`, `.bin` and `.jit` are often zips."""

import re

from cuprnn.convert._formats.entry import MAIN_FILES, SHARD_INDEX
from cuprnn.convert._formats.foreign import DISTRIBUTED_CHECKPOINT, foreign, is_core_ml
from cuprnn.convert._guards import Damaged
from cuprnn.convert._paths import split
from cuprnn.convert._source import Source

TABLE_END = bytes.fromhex("57fb808b247547db")
"""The last bytes of a TensorFlow checkpoint's index."""
_HDF5 = b"\x89HDF\r\n\x1a\n"
_BSON_START = rb".{4}[\x01-\x12][^\x00-\x1f]{1,200}\x00"
_INDEX_START = rb"\x00\x00.\x08.\x1a"
_BOM = rb"(\xef\xbb\xbf|\xff\xfe|(\x00\x00)?\xfe\xff)?"

# The surest signs come first.
_SIGNATURES = (
    ("flux", rb"HDF5-based Julia Data Format|Julia data file \(HDF5\)"),
    ("keras_hdf5", rb"(.{512})?" + re.escape(_HDF5)),
    ("safetensors", rb'.{4}\x00{4}\{\s*["}]'),
    ("tflite", rb".{4}TFL3"),
    ("archives", rb".{257}ustar(\x0000|  \x00)"),
    ("npz", rb"\x93NUMPY.{4,6}\{'descr': '\|O'"),
    ("torch", rb"\x80[\x02-\x05]"),
    ("torch7", rb"[\x03\x04]\x00\x00\x00\x01\x00\x00\x00|[34]\r?\n1\r?\n"),
    ("tmva", rb"(\xef\xbb\xbf)?\s*(<\?xml|<!--|<!DOCTYPE MethodSetup|<MethodSetup)"),
    ("json_models", _BOM + rb'[\s\x00]*\{[\s\x00]*["}]'),
    ("tensorflow", rb"\x08\x01\x12[\x80-\xff]{0,4}[\x00-\x7f]\x0a"),
    ("tensorflow", rb"(\xef\xbb\xbf)?\s*model_checkpoint_path:"),
    ("compressed", rb"\x1f\x8b\x08|\x78[\x01\x5e\x9c\xda]|BZh\d|\xfd7zXZ|\x5d\x00\x00"),
    ("onnx", rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]"),
    ("flax", rb"([\x81-\x8f]|\xde..|\xdf....)([\xa1-\xbf][ -~]|\xd9.[ -~]|[\x00-\x7f][\x81-\x8f\xc7-\xc9])"),
)


def sniff(source: Source) -> str:
    """The name of the module that reads this file."""
    if source.size == 0:
        raise Damaged("the file is empty")
    head = source.head
    if re.fullmatch(SHARD_INDEX, source.path.name) and head.lstrip().startswith(b"{"):
        return "shards"
    if source.is_zip:
        return _sniff_zip(source)
    if int.from_bytes(head[:4], "little") == source.size and re.match(_BSON_START, head, re.DOTALL):
        return "flux"  # a BSON file opens with its size, which can look like any other signature
    if source.size >= len(TABLE_END) and source.read(source.size - 8, 8, "the end") == TABLE_END:
        return "tensorflow"
    for module, pattern in _SIGNATURES:
        if re.match(pattern, head, re.DOTALL):
            if module in ("onnx", "tensorflow") and is_core_ml(source):
                raise Damaged(
                    "this is a Core ML model, which is not read; use the model that it was made from"
                )
            return module
    if what := foreign(head):
        raise Damaged(f"this is {what}")
    if re.match(_INDEX_START, head, re.DOTALL):
        raise Damaged("truncated or damaged: the index of a TensorFlow checkpoint lacks its end")
    if re.match(_BSON_START, head, re.DOTALL):
        return "flux"
    raise Damaged(
        f"unknown format (it starts with {head[:8].hex(' ')}); cuprnn reads PyTorch, safetensors, npz, "
        "Keras, TensorFlow, TensorFlow.js, TensorFlow Lite, ONNX, Flax, Deeplearning4j, Torch7, Flux and "
        "TMVA files, and the JSON of audio plug-ins"
    )


def _sniff_zip(source: Source) -> str:
    names = source.zip.names
    if any(re.fullmatch(r"[^/]*/(data\.pkl|archive_format)", name) for name in names):
        # A shard is one archive after another, of which zipfile sees the last.
        if source.zip.start > 0 or source.path.name.endswith(".distcp"):
            raise Damaged(f"this is {DISTRIBUTED_CHECKPOINT}")
        return "torch"
    if "coefficients.bin" in names or "configuration.json" in names:
        return "dl4j"
    if any(name.startswith("model.weights.") or name == "variables.h5" for name in names):
        return "keras_hdf5"
    if any(name.endswith("/.data/extern_modules") for name in names):
        raise Damaged("this is a torch.package archive, which is not read; save the model's state dict")
    has_model = any(re.fullmatch("|".join(MAIN_FILES), part) for name in names for part in split(name)[-1:])
    return "npz" if not has_model and any(name.endswith(".npy") for name in names) else "archives"
