"""An HDF5 file as a table of paths. Links and storage that lead to other files are never followed."""

import functools
import math
from typing import IO, Any

import ml_dtypes
import numpy as np

from cuprnn.convert._found import Stored
from cuprnn.convert._guards import Budget, Damaged, check_depth, check_expansion, check_span, require
from cuprnn.convert._source import Source

Path = tuple[str, ...]

_MAX_OBJECTS = 200_000
_BUILT_IN_FILTERS = {1, 2, 3, 32000}  # deflate, shuffle, checksum, lzf; others make HDF5 load plug-ins


class Hdf5:
    """Every group and numeric array, by path. Backslashes, which Keras writes on Windows, separate too."""

    def __init__(self, stream: IO[bytes], size: int, owner: Source) -> None:
        self._h5py = require("h5py", "reading a Keras file")
        self._size, self._budget = size, Budget(_MAX_OBJECTS)
        self._seen: set[Any] = set()
        self.groups: dict[Path, Any] = {}
        self.arrays: dict[Path, Stored] = {}
        self.offsets: dict[Path, int] = {}
        self._visit(owner.keep(self._h5py.File(stream, "r")), ())
        check_expansion(
            sum(math.prod(a.shape) * a.dtype.itemsize for a in self.arrays.values()), size, "its arrays"
        )

    def _visit(self, group: Any, path: Path) -> None:
        check_depth(len(path))
        if group.id in self._seen:
            return
        self._seen.add(group.id)
        self.groups[path] = group
        for name in group:
            self._budget.spend()
            if not isinstance(group.get(name, getlink=True), self._h5py.HardLink):
                raise Damaged(f"{'/'.join((*path, name))} is a link, which is not followed")
            child, inner = group[name], path + split(name)
            if isinstance(child, self._h5py.Group):
                self._visit(child, inner)
            elif isinstance(child, self._h5py.Dataset) and child.shape is not None:
                self._add(child, inner)

    def _add(self, dataset: Any, path: Path) -> None:
        if dataset.dtype == np.dtype("V2"):  # HDF5 has no bfloat16, so Keras stores two opaque bytes
            dtype = np.dtype(ml_dtypes.bfloat16)
        elif dataset.dtype.kind in "biufc":
            dtype = dataset.dtype.newbyteorder("=")
        else:
            return
        read = functools.partial(self._read, dataset, dtype, "/".join(path))
        self.arrays[path], self.offsets[path] = (
            Stored(dataset.shape, dtype, read),
            dataset.id.get_offset() or 0,
        )

    def _read(self, dataset: Any, dtype: np.dtype, name: str) -> np.ndarray:
        storage = dataset.id.get_create_plist()
        if storage.get_external_count() or dataset.is_virtual:
            raise Damaged(f"{name} is stored in another file, which is not read")
        filters = {storage.get_filter(index)[0] for index in range(storage.get_nfilters())}
        if plug_ins := filters - _BUILT_IN_FILTERS:
            raise Damaged(f"{name} needs HDF5's plug-in number {min(plug_ins)}, which is not loaded")
        if not filters:
            check_span(0, dataset.nbytes, min(dataset.id.get_storage_size(), self._size), name)
        check_expansion(math.prod(dataset.chunks or ()) * dtype.itemsize, self._size, name)
        array = np.asarray(dataset[()])
        return array.view(dtype) if array.dtype.kind == "V" else array.astype(dtype, copy=False)

    def text(self, path: Path, attribute: str) -> str | None:
        """A group's attribute that is one string."""
        value = self.groups[path].attrs.get(attribute) if path in self.groups else None
        return None if value is None else _decoded(value)

    def texts(self, path: Path, attribute: str) -> list[str]:
        """A group's attribute that is a list of strings. Keras splits a long one into numbered pieces."""
        attributes = self.groups[path].attrs
        if attribute in attributes:
            return [_decoded(value) for value in attributes[attribute]]
        pieces = (f"{attribute}{index}" for index in range(len(attributes)))
        return [_decoded(value) for piece in pieces if piece in attributes for value in attributes[piece]]


def split(name: str) -> Path:
    return tuple(filter(None, name.replace("\\", "/").split("/")))


def _decoded(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
