"""An HDF5 file as a table of paths. Links and storage that lead to other files are never followed."""

import functools
import math
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from cuprnn.convert._formats.hdf5_storage import CheckedStream, check_storage
from cuprnn.convert._found import Stored, dtype_named
from cuprnn.convert._guards import Budget, Damaged, check_depth, check_expansion, require
from cuprnn.convert._paths import split
from cuprnn.convert._source import Source

Path = tuple[str, ...]

_MAX_OBJECTS = 200_000


class Table:
    """Groups and arrays by path, and where in the file each lies."""

    def __init__(self, arrays: Mapping[Path, Stored]) -> None:
        self.groups: dict[Path, Any] = {}
        self.arrays = dict(arrays)
        self.offsets = {path: rank for rank, path in enumerate(arrays)}

    def text(self, path: Path, attribute: str) -> str | None:
        """A group's attribute that is one string."""
        return None


class Hdf5(Table):
    """Every group and numeric array of a file."""

    def __init__(self, stream: IO[bytes], size: int, owner: Source) -> None:
        super().__init__({})
        self._h5py = require("h5py", "reading a Keras file")
        self._size, self._budget = size, Budget(_MAX_OBJECTS)
        self._seen: set[Any] = set()
        self._stream = CheckedStream(stream, size)
        self._visit(owner.keep(self._h5py.File(self._stream, "r")), ())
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
            # Headers are laid down in the order of writing; the values of small arrays fill gaps.
            self.offsets[inner] = group.id.links.get_info(name.encode()).u

    def _add(self, dataset: Any, path: Path) -> None:
        if dataset.dtype == np.dtype("V2"):  # HDF5 has no bfloat16, so Keras stores two opaque bytes
            dtype = dtype_named("bfloat16")
        elif dataset.dtype.kind in "biufc":
            dtype = dataset.dtype.newbyteorder("=")
        else:
            return
        read = functools.partial(self._read, dataset, dtype, "/".join(path))
        self.arrays[path] = Stored(dataset.shape, dtype, read)

    def _read(self, dataset: Any, dtype: np.dtype, name: str) -> np.ndarray:
        check_storage(dataset, self._size, name)
        with self._stream.reading_values():
            array = np.asarray(dataset[()])
        return array.view(dtype) if array.dtype.kind == "V" else array.astype(dtype, copy=False)

    def text(self, path: Path, attribute: str) -> str | None:
        return next(iter(self.texts(path, attribute)), None) if path in self.groups else None

    def texts(self, path: Path, attribute: str) -> list[str]:
        """A group's attribute that is a list of strings. Keras splits a long one into numbered pieces."""
        attributes = self.groups[path].attrs
        pieces = (
            [attribute] if attribute in attributes else [f"{attribute}{n}" for n in range(len(attributes))]
        )
        return [text for piece in pieces if piece in attributes for text in self._strings(attributes, piece)]

    def _strings(self, attributes: Any, name: str) -> list[str]:
        stored = attributes.get_id(name)
        if stored.shape is None or 0 in stored.shape:
            return []
        if stored.get_type().get_class() != self._h5py.h5t.STRING:  # the library crashes on a damaged type
            raise Damaged(f"its attribute {name!r} is not text")
        values = np.asarray(attributes[name], object).ravel()
        return [value.decode() if isinstance(value, bytes) else str(value) for value in values]
