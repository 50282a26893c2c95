"""What is checked before the HDF5 library reads a dataset or a heap."""

import io
import math
import struct
from typing import IO, Any

from cuprnn.convert._guards import Damaged, check_expansion, check_span

_BUILT_IN_FILTERS = {1, 2, 3, 32000}  # deflate, shuffle, checksum, lzf; others make HDF5 load plug-ins
_HEAP = b"GCOL\x01"
_HEAP_HEADER = struct.Struct("<H6xQ")  # an object's index and size; a heap's own size is in the same place


class CheckedStream(io.RawIOBase):
    """A file for `h5py.File` that checks each heap of strings as it is read.

    Heaps have no checksum, and HDF5 loops for ever, beyond Ctrl-C, over one with an object of size 0.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def seek(self, offset: int, whence: int = 0, /) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()

    def readinto(self, buffer: Any, /) -> int:
        start = self.tell()
        count: int = self._stream.readinto(buffer)  # type: ignore[attr-defined]
        if bytes(memoryview(buffer)[: len(_HEAP)]) == _HEAP:
            self._check_heap(start)
            self.seek(start + count)
        return count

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


def check_storage(dataset: Any, file_size: int, name: str) -> None:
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
