"""A file's format, from its content. Extensions say nothing: `.tar`, `.bin` and `.jit` are often zips."""

import re

from cuprnn.convert._formats.foreign import foreign, foreign_protobuf
from cuprnn.convert._guards import Damaged
from cuprnn.convert._source import Source

_HEAD = 1024
_HDF5 = b"\x89HDF\r\n\x1a\n"
_BSON_START = rb".{4}[\x01-\x12][^\x00-\x1f]{1,200}\x00"

# The surest signs come first.
_SIGNATURES = (
    ("flux", rb"HDF5-based Julia Data Format|Julia data file \(HDF5\)"),
    ("keras", rb"(.{512})?" + re.escape(_HDF5)),
    ("safetensors", rb'.{4}\x00{4}\{\s*["}]'),
    ("npz", rb"\x93NUMPY.{4,6}\{'descr': '\|O'"),
    ("torch", rb"\x80[\x02-\x05]"),
    ("torch7", rb"[\x03\x04]\x00\x00\x00\x01\x00\x00\x00|[34]\r?\n1\r?\n"),
    ("tmva", rb"(\xef\xbb\xbf)?\s*(<\?xml|<!--|<!DOCTYPE MethodSetup|<MethodSetup)"),
    ("onnx", rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]"),
    ("flax", rb"([\x81-\x8f]|\xde..|\xdf....)([\xa1-\xbf][ -~]|\xd9.[ -~]|[\x00-\x7f][\x81-\x8f\xc7-\xc9])"),
)


def sniff(source: Source) -> str:
    """The name of the module that reads this file."""
    if source.size == 0:
        raise Damaged("the file is empty")
    head = source.read(0, min(source.size, _HEAD), "the start")
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _sniff_zip(source.zip.names)
    if int.from_bytes(head[:4], "little") == source.size and re.match(_BSON_START, head, re.DOTALL):
        return "flux"  # a BSON file opens with its size, which can look like any other signature
    for module, pattern in _SIGNATURES:
        if re.match(pattern, head, re.DOTALL):
            if module == "onnx" and (what := foreign_protobuf(source, head)):
                raise Damaged(f"this is {what}")
            return module
    if what := foreign(source, head):
        raise Damaged(f"this is {what}")
    if re.match(_BSON_START, head, re.DOTALL):
        return "flux"
    raise Damaged(
        f"unknown format (it starts with {head[:8].hex(' ')}); cuprnn reads PyTorch, safetensors, npz, "
        "Keras, ONNX, Flax, Deeplearning4j, Torch7, Flux and TMVA files"
    )


def _sniff_zip(names: list[str]) -> str:
    if any(re.fullmatch(r"[^/]*/(data\.pkl|archive_format)", name) for name in names):
        return "torch"
    if "coefficients.bin" in names or "configuration.json" in names:
        return "dl4j"
    if any(name.startswith("model.weights.") for name in names):
        return "keras"
    if any(name.endswith(".npy") for name in names):
        return "npz"
    if any(name.endswith("/.data/extern_modules") for name in names):
        raise Damaged("this is a torch.package archive, which is not read; save the model's state dict")
    listed = ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
    raise Damaged(f"unknown format: a zip archive that holds {listed or 'nothing'}")
