"""NumPy's npz archives. Arrays of objects are pickles, and are passed over."""

import json
import math
import zipfile
from pathlib import Path

import numpy as np

from cuprnn.convert._formats import named, own
from cuprnn.convert._found import Contents, Stored
from cuprnn.convert._guards import array_from, check_span, checked_shape
from cuprnn.convert._layouts.torch import as_torch
from cuprnn.convert._source import Archive, Source
from cuprnn.weights import Weights


def read(source: Source) -> Contents:
    archive = source.zip
    members = {name[:-4]: _stored(archive, name) for name in archive.names if name.endswith(".npy")}
    arrays = {name: array for name, array in members.items() if not array.dtype.hasobject}
    metadata = json.loads(archive.comment) if archive.comment.startswith(b'{"format": "pt"') else {}
    return own.contents(metadata, arrays) if own.is_own(metadata) else named.contents(arrays)


def write(w: Weights, path: Path) -> None:
    w = as_torch(w.to(dtype="float32") if w.dtype.name == "bfloat16" else w)  # npy has no bfloat16
    with path.open("wb") as file:
        np.savez(file, **w)
    # A state dict cannot tell ReLU from tanh. The comment can, and adds no key.
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = json.dumps(own.metadata_for(w.spec)).encode()


def _stored(archive: Archive, name: str) -> Stored:
    npy = np.lib.format
    with archive.open(name) as stream:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(stream)[0] == 1 else npy.read_array_header_2_0
        )
        shape, by_column, dtype = read_header(stream)
        start = stream.tell()
    shape = checked_shape(shape, name)
    nbytes = math.prod(shape) * dtype.itemsize
    if not dtype.hasobject:
        check_span(start, nbytes, archive.size(name), name)

    def read_array() -> np.ndarray:
        data = memoryview(archive.read(name))[start : start + nbytes]
        return array_from(data, dtype, shape, name, "F" if by_column else "C")

    return Stored(shape, dtype, read_array)
