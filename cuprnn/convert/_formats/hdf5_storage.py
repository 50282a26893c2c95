"""What is checked before the HDF5 library reads a dataset, a heap or a string."""

import contextlib
import io
import math
import re
import struct
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

import h5py

from cuprnn.convert._guards import Damaged, check_expansion, check_span

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


_BUILT_IN_FILTERS = {1, 2, 3, 32000}  # deflate, shuffle, checksum, lzf; others make HDF5 load plug-ins
_HEAP = b"GCOL\x01"
_HEAP_HEADER = struct.Struct("<H6xQ")  # an object's index and size; a heap's own size is in the same place
# An attribute whose type has a variable length: its version, then the sizes of its name, type and shape.
_ATTRIBUTE = re.compile(
    rb"([\x01-\x03])[\x00-\x03](.\x00.\x00.\x00)[\x00\x01]?[ -~]+\x00+[\x19\x29\x39]", re.S
)
_LONGEST_ATTRIBUTE_HEADER = 1024
_STRING = struct.Struct("<I12x")  # its length, and its place in a heap


class CheckedStream(io.RawIOBase):
    """A file for `h5py.File` that checks strings and their heaps as they are read.

    Neither has a checksum. HDF5 loops for ever, beyond Ctrl-C, over a heap with an object of size 0, and it
    allocates whatever length a string attribute claims.
    """

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self._size, self._expects_headers = stream, size, True

    @contextlib.contextmanager
    def reading_values(self) -> Iterator[None]:
        """Spares an array's values the search for attributes."""
        self._expects_headers = False
        try:
            yield
        finally:
            self._expects_headers = True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        start = self.tell()
        count: int = self._stream.readinto(buffer)  # type: ignore[attr-defined]
        if bytes(memoryview(buffer)[: len(_HEAP)]) == _HEAP:
            self._check_heap(start)
        elif self._expects_headers:
            self._check_attributes(start, count)
        self.seek(start + count)
        return count

    def _check_attributes(self, start: int, count: int) -> None:
        self.seek(start)
        block = self._stream.read(count + _LONGEST_ATTRIBUTE_HEADER)
        for match in _ATTRIBUTE.finditer(block):
            if match.start() >= count:
                return
            version, sizes = match[1][0], struct.unpack("<3H", match[2])
            name, kind, shape = (-(-size // 8) * 8 if version == 1 else size for size in sizes)
            at = match.end(2) + (version == 3) + name + kind
            if at + shape <= len(block) and shape >= 4 and at - kind == match.end() - 1:
                self._check_strings(block[at : at + shape], start + at + shape)

    def _check_strings(self, dataspace: bytes, position: int) -> None:
        version, rank, _, kind = dataspace[:4]
        sizes = dataspace[8 if version == 1 else 4 :]
        count = math.prod(int.from_bytes(sizes[8 * axis :][:8], "little") for axis in range(rank))
        nbytes = 0 if version == 2 and kind == 2 else count * _STRING.size  # 2 is a shape with no values
        check_span(position, nbytes, self._size, "an HDF5 attribute")
        self.seek(position)
        lengths = (length for (length,) in _STRING.iter_unpack(self._stream.read(nbytes)))
        check_span(0, sum(lengths), self._size, f"the text of the HDF5 attribute at offset {position:,}")

    def _check_heap(self, start: int) -> None:
        position, end = start + _HEAP_HEADER.size, start + self._header(start)[1]
        while position + _HEAP_HEADER.size <= end:
            index, size = self._header(position)
            step = _HEAP_HEADER.size + -(-size // 8) * 8 if index else size  # 0 is the free space
            if not 0 < step <= end - position:
                raise Damaged(f"the HDF5 heap at offset {start:,} is damaged")
            position += step

    def _header(self, position: int) -> tuple[int, int]:
        self.seek(position)
        data = self._stream.read(_HEAP_HEADER.size)
        if len(data) < _HEAP_HEADER.size:
            raise Damaged("truncated or damaged: an HDF5 heap runs past the end of the file")
        index, size = _HEAP_HEADER.unpack(data)
        return index, size


def check_storage(dataset: h5py.Dataset, file_size: int, name: str) -> None:
    """The dataset's values must be in this file, and reading them must load no code."""
    storage = dataset.id.get_create_plist()
    if storage.get_external_count() or dataset.is_virtual:
        raise Damaged(f"{name} is stored in another file, which is not read")
    filters = {storage.get_filter(index)[0] for index in range(storage.get_nfilters())}
    if plug_ins := filters - _BUILT_IN_FILTERS:
        raise Damaged(f"{name} needs HDF5's plug-in number {min(plug_ins)}, which is not loaded")
    width = dataset.id.get_type().get_size()
    if not filters:
        check_span(0, dataset.size * width, min(dataset.id.get_storage_size(), file_size), name)
    check_expansion(math.prod(dataset.chunks or ()) * width, file_size, name)
