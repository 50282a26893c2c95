"""Files that people take for readable ones, each with what it is and what to do instead."""

import re

from cuprnn.convert._source import Source

_TENSORFLOW = "which is not read; save the model as .h5 or .keras"
_BY_START = (
    (rb"version https://git-lfs", "a Git LFS pointer, not the file itself; run `git lfs pull`"),
    (rb"(?i)\s*<(!doctype )?html", "a web page, not a model; the download probably failed"),
    (rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf", "a compressed file; unpack it first"),
    (rb".{257}ustar", "a tar archive; unpack it first"),
    (rb"\x93NUMPY", "a single NumPy array; weights need an npz file with PyTorch's names"),
    (rb".{4}TFL3", "a TensorFlow Lite model, which is not read; use the model that it was made from"),
    (
        rb".{4}ORTM",
        "in ONNX Runtime's own format, which is not read; use the .onnx file that it was made from",
    ),
    (
        rb"\([dl]p\d+\n|[}\]]q[\x00\x01]|c(collections|copy_reg)\n",
        "a pickle of protocol 0 or 1, which is not read; write it with protocol 2 or later",
    ),
)
_TABLE_END = bytes.fromhex("57fb808b247547db")
# These start as ONNX does, but with a nested message where ONNX has its producer's name.
_OTHER_PROTOBUF = re.compile(rb"\x08([\x01-\x20])\x12([\x80-\xff]{0,4}[\x00-\x7f])\x0a")


def foreign_protobuf(source: Source, head: bytes) -> str | None:
    if not (match := _OTHER_PROTOBUF.match(head)):
        return None
    length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(match[2]))
    end = match.end(2) + length
    if end + 2 <= source.size and source.read(end, 2, "a field")[0] >= 0x80:  # Core ML's fields start at 200
        return "a Core ML model, which is not read; use the model that it was made from"
    return f"a TensorFlow SavedModel, {_TENSORFLOW}" if match[1] == b"\x01" else None


def foreign(source: Source, head: bytes) -> str | None:
    for pattern, what in _BY_START:
        if re.match(pattern, head, re.DOTALL):
            return what
    if source.size >= 8 and source.read(source.size - 8, 8, "the end") == _TABLE_END:
        return f"the index of a TensorFlow checkpoint, {_TENSORFLOW}"
    return None
