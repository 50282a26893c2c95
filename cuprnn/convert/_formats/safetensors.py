"""safetensors files. The library checks the header against the file, and maps only what is asked for."""

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from cuprnn._errors import Unsupported
from cuprnn.convert._formats import named, own
from cuprnn.convert._found import Contents, Stored, dtype_named
from cuprnn.convert._layouts.torch import as_torch
from cuprnn.convert._source import Source
from cuprnn.weights import Weights

_DTYPES = {"BF16": "bfloat16", "BOOL": "bool", "C64": "complex64"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}


def read(source: Source) -> Contents:
    if not isinstance(source.path, Path):  # the library maps only files on disk
        raise Unsupported("a safetensors file is read only from disk; unpack it first")
    file = source.keep(safetensors.safe_open(source.path, "numpy"))
    arrays = {name: _stored(file, name) for name in sorted(file.keys(), key=_counting_order)}
    metadata = file.metadata() or {}
    return own.contents(metadata, arrays) if own.is_own(metadata) else named.contents(arrays)


def write(w: Weights, path: Path) -> None:
    own.write(as_torch(w), path)


def _stored(file: Any, name: str) -> Stored:
    entry = file.get_slice(name)
    shape, kind = tuple(entry.get_shape()), entry.get_dtype()
    if kind not in _DTYPES:
        return Stored(shape, np.dtype("void"), functools.partial(_refuse, name, kind))
    return Stored(shape, dtype_named(_DTYPES[kind]), functools.partial(file.get_tensor, name))


def _refuse(name: str, kind: str) -> None:
    raise Unsupported(f"{name} has the type {kind}, which NumPy lacks; pass a prefix that leaves it out")


def _counting_order(name: str) -> list[tuple[int, str]]:
    """The format forgets the model's order. The nearest thing puts `rnn.2` before `rnn.10`."""
    return [(len(piece) if piece.isdecimal() else 0, piece) for piece in re.split(r"(\d+)", name)]
