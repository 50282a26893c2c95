"""NumPy's npz archives, and dictionaries of arrays that `save` or `savez` pickled as one object."""

import functools
import io
import json
import math
from collections.abc import Callable, Iterable
from typing import IO

import numpy as np

from cuprnn.convert._formats import own
from cuprnn.convert._formats.pickles.records import Records
from cuprnn.convert._formats.pickles.storages import from_stream
from cuprnn.convert._formats.pickles.tree import Tree
from cuprnn.convert._formats.pickles.unpickle import Inert
from cuprnn.convert._found import Contents, Stored
from cuprnn.convert._guards import Budget, array_from, check_span, checked_shape
from cuprnn.convert._source import Source
from cuprnn.convert._state_dict import groups_in, layers_among


def read(source: Source) -> Contents:
    if not source.is_zip:
        return layers_among(_unpickled([("", source.read_all())], source.size))
    archive = source.zip
    members = arrays_in(source)
    arrays = {name: array for name, array in members.items() if not array.dtype.hasobject}
    metadata = json.loads(archive.comment) if archive.comment.startswith(b'{"format": "pt"') else {}
    if own.is_own(metadata):
        return own.contents(metadata, arrays)
    boxes = [name for name, array in members.items() if array.dtype.hasobject and array.shape in ((), (1,))]
    if not boxes or groups_in(arrays):  # beside plain weights, an object is only their configuration
        return layers_among(arrays)
    pickles = ((name, archive.read(f"{name}.npy")) for name in boxes)
    return layers_among(arrays | _unpickled(pickles, source.size), wrappers=boxes)


def arrays_in(source: Source) -> dict[str, Stored]:
    """The arrays of an npz file, or the nameless one of an npy file. Any other file has none."""
    if source.head.startswith(np.lib.format.MAGIC_PREFIX):
        source.file.seek(0)
        return {"": _stored(source.file, source.size, source.read_all, "the array")}
    arrays = {}
    for name in source.zip.names if source.is_zip else ():
        if name.endswith(".npy"):
            with source.zip.open(name) as stream:
                read_all = functools.partial(source.zip.read, name)
                arrays[name[:-4]] = _stored(stream, source.zip.size(name), read_all, name)
    return arrays


def _unpickled(files: Iterable[tuple[str, bytes]], file_size: int) -> dict[str, Stored]:
    """The arrays within npy files of objects, which are pickles and are read as data."""
    budget = Budget()
    tree, containers = Tree(Records(file_size, budget), Budget()), []
    for name, data in files:
        stream = io.BytesIO(data)
        _header(stream)
        pickled = stream.read()
        containers.append(from_stream(io.BytesIO(pickled), len(pickled), budget))  # kept: the walk goes by id
        match containers[-1].value:
            case Inert(state=(_, _, _, _, list() as objects)):
                tree.walk(objects[0] if len(objects) == 1 else objects, containers[-1], name)
    return tree.arrays


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream)[0] == 1 else npy.read_array_header_2_0
    return read_header(stream)


def _stored(stream: IO[bytes], size: int, read_all: Callable[[], bytes], name: str) -> Stored:
    shape, by_column, dtype = _header(stream)
    start = stream.tell()
    shape = checked_shape(shape, name)
    nbytes = math.prod(shape) * dtype.itemsize
    if not dtype.hasobject:
        check_span(start, nbytes, size, name)

    def read_array() -> np.ndarray:
        data = memoryview(read_all())[start : start + nbytes]
        return array_from(data, dtype, shape, name, "F" if by_column else "C")

    return Stored(shape, dtype, read_array)
