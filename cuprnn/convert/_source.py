"""An open file, and the zip archive in it, with every read checked against what is there."""

import contextlib
import functools
import os
import struct
import zipfile
from collections.abc import Callable
from typing import IO, TypeVar

from cuprnn._errors import format_bytes
from cuprnn.convert._found import Contents
from cuprnn.convert._guards import MAX_METADATA, Damaged, Expansion, check_expansion, check_span
from cuprnn.convert._paths import Location

_T = TypeVar("_T")
ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")
_HEAD = 1024
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ALWAYS_VERIFIED = 16 << 20
_MAX_WRAPPERS = 6


class Source:
    """The file being read. It stays open until the caller has taken the arrays it wants."""

    def __init__(
        self,
        path: Location,
        cleanup: contextlib.ExitStack,
        reader: Callable[["Source"], Contents],
        outer: "Source | None" = None,
    ) -> None:
        self.path, self._cleanup, self._reader = path, cleanup, reader
        self.file: IO[bytes] = self.keep(path.open("rb"))
        self.head = self.file.read(_HEAD)
        self.is_zip = self.head.startswith(ZIP_STARTS)
        self.size: int = self.file.seek(0, os.SEEK_END)
        self.file.seek(0)
        # All levels share one limit on what is unpacked, so that they cannot multiply it.
        self.expansion: Expansion = outer.expansion if outer else Expansion(self.size)
        self._depth: int = outer._depth + 1 if outer else 0

    def contents(self) -> Contents:
        """What it holds, whatever its format."""
        return self._reader(self)

    def nested(self, path: Location) -> "Source":
        """A file that this one holds or refers to."""
        if self._depth == _MAX_WRAPPERS:
            raise Damaged(f"files nest deeper than the limit of {_MAX_WRAPPERS} levels")
        return Source(path, self._cleanup, self._reader, self)

    def keep(self, resource: contextlib.AbstractContextManager[_T]) -> _T:
        """Enter `resource`, and leave it when the file is closed."""
        return self._cleanup.enter_context(resource)

    def read(self, offset: int, nbytes: int, what: str) -> bytes:
        check_span(offset, nbytes, self.size, what)
        self.file.seek(offset)
        return self.file.read(nbytes)

    def read_all(self) -> bytes:
        return self.read(0, self.size, "the file")

    @functools.cached_property
    def zip(self) -> "Archive":
        return Archive(self)


class Archive:
    """A zip file whose members are read into memory, never extracted."""

    def __init__(self, source: Source) -> None:
        self._source = source
        try:
            self._zip = source.keep(zipfile.ZipFile(source.file))
        except zipfile.BadZipFile as error:
            raise Damaged(f"truncated or damaged zip archive ({error})") from error
        self.names = self._zip.namelist()
        self.comment = self._zip.comment
        self.start = min((member.header_offset for member in self._zip.infolist()), default=0)
        self._verified: set[str] = set()

    def size(self, name: str) -> int:
        """The member's size once decompressed, checked against the file and the limit on expansion."""
        try:
            member = self._zip.getinfo(name)
        except KeyError:
            raise Damaged(f"the archive lacks {name!r}") from None
        check_span(member.header_offset, member.compress_size, self._source.size, name)
        if member.compress_type == zipfile.ZIP_STORED:
            check_span(0, member.file_size, member.compress_size, name)
        elif member.compress_type != zipfile.ZIP_DEFLATED:  # zipfile bounds the output of no other method
            raise Damaged(f"{name} is compressed by method {member.compress_type}; only deflate is read")
        check_expansion(member.file_size, min(member.compress_size, self._source.expansion.stored), name)
        return member.file_size

    def open(self, name: str) -> IO[bytes]:
        """The member as a seekable stream, which the caller closes."""
        self.size(name)
        return self._zip.open(name)

    def read(self, name: str) -> bytes:
        """The whole member, with its checksum verified."""
        return self.read_part(name, 0, self.size(name))

    def read_metadata(self, name: str) -> bytes:
        """A member that holds structure rather than weights, and so has a fixed limit."""
        if self.size(name) > MAX_METADATA:
            raise Damaged(f"{name} is larger than the limit of {format_bytes(MAX_METADATA)}")
        return self.read(name)

    def read_part(self, name: str, offset: int, nbytes: int) -> bytes:
        """Some of a member. A small part of a large one costs only that part, so its checksum is not used."""
        size = self.size(name)
        check_span(offset, nbytes, size, name)
        member = self._zip.getinfo(name)
        # PyTorch can be told to leave the checksums at zero.
        verify = member.CRC != 0 and name not in self._verified and size <= max(2 * nbytes, _ALWAYS_VERIFIED)
        if verify:
            with self._zip.open(name) as stream:
                data = stream.read(size)[offset : offset + nbytes]  # the size bounds what is inflated
            self._verified.add(name)
        elif member.compress_type == zipfile.ZIP_STORED:
            data = self._source.read(self._start(member) + offset, nbytes, name)
        else:
            with self._zip.open(name) as stream:
                stream.seek(offset)
                data = stream.read(nbytes)
        check_span(0, nbytes, len(data), name)
        return data

    def _start(self, member: zipfile.ZipInfo) -> int:
        header = self._source.read(member.header_offset, _LOCAL_HEADER.size, member.filename)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        if magic != b"PK\x03\x04":
            raise Damaged(f"the zip header of {member.filename} is damaged")
        return int(member.header_offset + _LOCAL_HEADER.size + name_length + extra_length)
