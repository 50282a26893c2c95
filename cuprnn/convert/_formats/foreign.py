"""Files that people take for readable ones, each with what it is and what to do instead."""

import re

from cuprnn.convert._source import Source

DISTRIBUTED_CHECKPOINT = (
    "part of a torch.distributed.checkpoint folder, whose shards hold no names; join them with "
    "`python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt`"
)
ORBAX = "an Orbax checkpoint, which is not read; restore its tree with Orbax, and pass that to from_flax"
_BY_START = (
    (rb"\x0c\xdb(\x3a\x2a|\x20\xde)", f"part of {ORBAX}"),
    (rb"version https://git-lfs", "a Git LFS pointer, not the file itself; run `git lfs pull`"),
    (rb"(?i)\s*<(!doctype )?html", "a web page, not a model; the download probably failed"),
    (rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!", "a compressed file; unpack it first"),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4; unpack it first, with `lz4 -d`"),
    (rb"\x93NUMPY", "a single NumPy array; weights need an npz file with PyTorch's names"),
    (
        rb".{4}ORTM",
        "in ONNX Runtime's own format, which is not read; use the .onnx file that it was made from",
    ),
    (
        rb"\([dl]p\d+\n|[}\]]q[\x00\x01]|c(collections|copy_reg|keras[\w.]*|__builtin__)\n",
        "a pickle of protocol 0 or 1, which is not read; write it with protocol 2 or later",
    ),
    (
        rb"\x0a.{1,5}\x0a.{1,200}\x12.(Placeholder|Const|NoOp)",
        "a frozen TensorFlow graph, which is not read; use the checkpoint that it was made from",
    ),
)
# These start as ONNX does, but with a nested message where ONNX has its producer's name.
_NESTED_MESSAGE = re.compile(rb"\x08[\x01-\x20]\x12([\x80-\xff]{0,4}[\x00-\x7f])\x0a")


def is_core_ml(source: Source) -> bool:
    if not (match := _NESTED_MESSAGE.match(source.head)):
        return False
    end = match.end(1) + sum((byte & 0x7F) << 7 * place for place, byte in enumerate(match[1]))
    return end + 2 <= source.size and source.read(end, 2, "a field")[0] >= 0x80  # its fields start at 200


def foreign(head: bytes) -> str | None:
    return next((what for pattern, what in _BY_START if re.match(pattern, head, re.DOTALL)), None)
