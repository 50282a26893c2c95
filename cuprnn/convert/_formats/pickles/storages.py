"""The two containers, zip and legacy: each gives pickled values and the bytes of their storages."""

import io
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from cuprnn._arrays import DType
from cuprnn.convert._formats.pickles.unpickle import Inert, unpickle
from cuprnn.convert._found import dtype_named
from cuprnn.convert._guards import Budget, Damaged, check_span
from cuprnn.convert._source import Archive

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8
_STORAGE_TYPES = {"Double": "f8", "Float": "f4", "Half": "f2", "BFloat16": "bfloat16", "Bool": "?"}
_STORAGE_TYPES |= {"Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1", "Untyped": "u1"}
_STORAGE_TYPES |= {"ComplexDouble": "c16", "ComplexFloat": "c8"}
_STORAGE_TYPES |= {"QInt32": "i4", "QInt8": "i1", "QUInt8": "u1", "QUInt4x2": "u1", "QUInt2x4": "u1"}


class Container(NamedTuple):
    """A pickled value. `size(key)` and `read(key, offset, nbytes)` reach the storages that it refers to."""

    value: Any
    size: Callable[[str], int]
    read: Callable[[str, int, int], bytes]
    big_endian: bool = False


class Storage(NamedTuple):
    """`offset` counts elements. It is not zero only in old files, where storages could be views."""

    key: str
    dtype: DType
    offset: int


def storage_of(reference: object) -> Storage:
    match reference:
        case Inert(args=("storage", Inert(name=cls), str() | int() as key, _, _, *view)):
            kind = cls.rpartition(".")[2].removesuffix("Storage")
            if kind not in _STORAGE_TYPES:
                raise Damaged(f"it has a storage of the unknown type {cls}")
            offset = view[0][1] if view and view[0] is not None else 0
            return Storage(str(key), dtype_named(_STORAGE_TYPES[kind]), offset)
    raise Damaged("a tensor refers to something that is no storage")


def from_zip(archive: Archive, root: str, record: str, budget: Budget) -> Container:
    """`record` is `data` or `constants`: a pickle, and a folder of storages with the same name."""
    data = archive.read_metadata(f"{root}/{record}.pkl")
    return in_zip(archive, f"{root}/{record}", unpickle(io.BytesIO(data), len(data), budget).value)


def in_zip(archive: Archive, folder: str, value: object = None) -> Container:
    """Each storage is a file in `folder`."""
    order = f"{folder.partition('/')[0]}/byteorder"
    return Container(
        value,
        lambda key: archive.size(f"{folder}/{key}"),
        lambda key, offset, nbytes: archive.read_part(f"{folder}/{key}", offset, nbytes),
        order in archive.names and archive.read_metadata(order) == b"big",
    )


def from_stream(stream: IO[bytes], end: int, budget: Budget) -> Container:
    """A legacy file: five pickles, then each storage after its length. Or else just one plain pickle."""
    stream.seek(0)
    value, spans = unpickle(stream, end, budget).value, {}
    if isinstance(value, int) and value == _LEGACY_MAGIC:
        _version, _system, (value, references), (keys, _) = (unpickle(stream, end, budget) for _ in range(4))
        storages = [storage_of(one) for one in references if one.args[:1] == ("storage",)]
        spans = _spans(stream, end, keys, {storage.key: storage.dtype.itemsize for storage in storages})

    def size(key: str) -> int:
        if key not in spans:
            raise Damaged(f"it lacks the storage {key!r}")
        return len(spans[key])

    def read(key: str, offset: int, nbytes: int) -> bytes:
        stream.seek(spans[key].start + offset)
        return stream.read(nbytes)

    return Container(value, size, read)


def _spans(stream: IO[bytes], end: int, keys: list[Any], itemsizes: dict[str, int]) -> dict[str, range]:
    spans, start = {}, stream.tell()
    for key in keys:
        if not isinstance(key, str | int) or str(key) not in itemsizes:
            raise Damaged("it lists a storage that no tensor uses")
        stream.seek(start)
        nbytes = int.from_bytes(stream.read(_COUNT_BYTES), "little") * itemsizes[str(key)]
        check_span(start, _COUNT_BYTES + nbytes, end, f"storage {key}")
        spans[str(key)] = range(start + _COUNT_BYTES, start + _COUNT_BYTES + nbytes)
        start += _COUNT_BYTES + nbytes
    return spans
