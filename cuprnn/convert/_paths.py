"""Where a model's files lie: on disk, or inside an archive that is never extracted."""

import collections
import functools
import io
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from typing import IO, TypeAlias

from cuprnn.convert._guards import Damaged, check_depth, check_span

Parts: TypeAlias = tuple[str, ...]


def split(name: str) -> Parts:
    """The steps of a path in a file. Backslashes, which are written on Windows, separate too."""
    return tuple(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))


class _Listing:
    def __init__(self, files: Mapping[str, Callable[[], bytes]]) -> None:
        self.files = {split(name): functools.cache(read) for name, read in files.items()}
        self.folders: dict[Parts, set[str]] = collections.defaultdict(set, {(): set()})
        for parts in self.files:
            check_depth(len(parts))
            for depth, name in enumerate(parts):
                self.folders[parts[:depth]].add(name)


class Member:
    """A file or folder in an archive, with those methods of `Path` that readers use."""

    def __init__(self, listing: _Listing, parts: Parts) -> None:
        self._listing, self._parts = listing, parts
        self.name = parts[-1] if parts else ""

    @classmethod
    def root(cls, files: Mapping[str, Callable[[], bytes]]) -> "Member":
        return cls(_Listing(files), ())

    @classmethod
    def holding(cls, data: bytes) -> "Member":
        """A file with nothing beside it."""
        return cls.root({"content": lambda: data}) / "content"

    @property
    def parent(self) -> "Member":
        return Member(self._listing, self._parts[:-1])

    def __truediv__(self, name: str) -> "Member":
        return self.parent if name == ".." else Member(self._listing, self._parts + split(name))

    def is_dir(self) -> bool:
        return self._parts in self._listing.folders

    def is_file(self) -> bool:
        return self._parts in self._listing.files and not self.is_dir()

    def iterdir(self) -> Iterator["Member"]:
        return (self / name for name in self._listing.folders[self._parts])

    def read_bytes(self) -> bytes:
        return self._listing.files[self._parts]()

    def open(self, mode: str) -> IO[bytes]:
        return io.BytesIO(self.read_bytes())

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=len(self.read_bytes()))


Location: TypeAlias = Path | Member


def inside(folder: Location, name: str) -> Location:
    """The file that a model refers to as `name`. It must lie in `folder` or below."""
    relative = posixpath.normpath(name.replace("\\", "/"))
    if os.path.isabs(name) or PureWindowsPath(name).anchor or ".." in split(relative):
        raise Damaged(f"it refers to {name!r}, which is outside its folder")
    target = folder / relative
    if isinstance(target, Path) and not target.resolve().is_relative_to(os.path.realpath(str(folder))):
        raise Damaged(f"it refers to {name!r}, which is a link to a place outside its folder; copy the file")
    if not target.is_file():
        raise Damaged(f"it refers to {name!r}, which is missing")
    return target


def read_span(path: Location, offset: int, nbytes: int, what: str) -> bytes:
    check_span(offset, nbytes, path.stat().st_size, f"{what} in {path.name}")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(nbytes)
