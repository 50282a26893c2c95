"""A tensor bundle: an index, which is a LevelDB table, and the shards that hold the values."""

import functools
import io
import math
from collections.abc import Iterator

import google_crc32c
import numpy as np
from google.protobuf.message import Message

from cuprnn._errors import Unsupported
from cuprnn.convert._formats.sniff import TABLE_END
from cuprnn.convert._formats.tensorflow import messages
from cuprnn.convert._found import Stored, dtype_named
from cuprnn.convert._guards import (
    MAX_METADATA,
    Budget,
    Damaged,
    array_from,
    check_expansion,
    check_span,
    checked_shape,
)
from cuprnn.convert._paths import Location, inside, read_span

_DTYPES = {1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 8: "complex64"}
_DTYPES |= {9: "int64", 10: "bool", 14: "bfloat16", 17: "uint16", 18: "complex128", 19: "float16"}
_DTYPES |= {22: "uint32", 23: "uint64"}
_FOOTER, _TRAILER, _CHECKSUM = 48, 5, 4  # sizes in bytes
_MASK = 0xA282EAD8


class Bundle:
    """`arrays` are the entries that hold numbers."""

    def __init__(self, index: Location) -> None:
        self._index, self._sizes, self._made = index, dict[int, int](), 0
        table = dict(_table(index.read_bytes()))
        if b"" not in table:
            raise Damaged("its table has no header")
        self._header = messages.parse("BundleHeaderProto", table.pop(b""))
        if self._header.endianness:
            raise Unsupported("it was written on a big-endian machine; save the model as .h5 or .keras")
        if self._header.num_shards == 0 or any(key.startswith(b"\0") for key in table):
            # Keys of slices start with a zero. The oldest checkpoints have no count of shards.
            raise Unsupported(
                "its variables are stored in slices, as partitioned ones and TensorFlow's first checkpoint "
                "format are; restore them and save them whole"
            )
        self.entries = {key.decode(): messages.parse("BundleEntryProto", v) for key, v in table.items()}
        self.arrays = {key: self._stored(key, e) for key, e in self.entries.items() if e.dtype in _DTYPES}

    def text(self, key: str) -> bytes:
        """An entry that is one string: its length, a checksum of that, and its bytes."""
        stream = io.BytesIO(self._bytes(key))
        length, data = _varint(stream), stream.read()
        check_span(_CHECKSUM, length, len(data), key)
        _verify(length.to_bytes(4, "little") + data, self.entries[key].crc32c, key)
        return data[_CHECKSUM:]

    def _stored(self, key: str, entry: Message) -> Stored:
        shape = checked_shape([d.size for d in entry.shape.dim], key)
        dtype = dtype_named(_DTYPES[entry.dtype])
        check_span(0, math.prod(shape) * dtype.itemsize, entry.size, key)
        check_span(entry.offset, entry.size, self._shard_size(entry.shard_id), f"{key} in its shard")
        return Stored(shape, dtype, functools.partial(self._array, key, shape, dtype))

    def _array(self, key: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        data = self._bytes(key)
        _verify(data, self.entries[key].crc32c, key)
        return array_from(data, dtype, shape, key)

    def _bytes(self, key: str) -> bytes:
        entry = self.entries[key]
        data = read_span(self._shard(entry.shard_id), entry.offset, entry.size, key)
        self._made += len(data)
        check_expansion(self._made, sum(self._sizes.values()) or len(data), "its variables")
        return data

    def _shard(self, number: int) -> Location:
        prefix = self._index.name.removesuffix(".index")
        return inside(self._index.parent, f"{prefix}.data-{number:05}-of-{self._header.num_shards:05}")

    def _shard_size(self, number: int) -> int:
        if number not in self._sizes:
            self._sizes[number] = self._shard(number).stat().st_size
        return self._sizes[number]


def _table(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The footer gives the place of a block that lists the other blocks."""
    if len(data) < _FOOTER or not data.endswith(TABLE_END):
        raise Damaged("truncated or damaged: the index lacks its end")
    footer, budget = io.BytesIO(data[-_FOOTER:]), Budget(MAX_METADATA)
    _varint(footer), _varint(footer)  # the place of a block that is always empty
    for _, handle in _block(data, footer, budget):
        yield from _block(data, io.BytesIO(handle), budget)


def _block(data: bytes, handle: io.BytesIO, budget: Budget) -> Iterator[tuple[bytes, bytes]]:
    """Each key is stored as what it adds to the start of the key before it."""
    offset, size = _varint(handle), _varint(handle)
    check_span(offset, size + _TRAILER, len(data), "a block of the index")
    budget.spend(size)
    block, checksum = data[offset : offset + size + 1], data[offset + size + 1 : offset + size + _TRAILER]
    _verify(block, int.from_bytes(checksum, "little"), "a block of the index")
    if block[-1]:
        raise Unsupported("its index is compressed; restore the checkpoint in TensorFlow and save it again")
    end = size - 4 * (int.from_bytes(block[-5:-1], "little") + 1)  # a list of offsets follows the entries
    stream, key = io.BytesIO(block), b""
    while stream.tell() < end:
        shared, added, length = _varint(stream), _varint(stream), _varint(stream)
        key = key[:shared] + stream.read(added)
        budget.spend(len(key))
        yield key, stream.read(length)


def _varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 63, 7):
        (byte,) = stream.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise Damaged("a number in the index is too long")


def _verify(data: bytes, masked: int, what: str) -> None:
    crc = google_crc32c.value(data)
    if ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF != masked:
        raise Damaged(f"damaged: the checksum of {what} is wrong")
