"""The files of Keras 2 and 3: `.h5` with or without a configuration, `.keras` and `.weights.h5`."""

import contextlib
import functools
import io
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import IO

import h5py
import numpy as np

from cuprnn._errors import Unsupported
from cuprnn.convert._formats.hdf5_storage import CheckedStream, check_storage
from cuprnn.convert._formats.keras import by_name, by_path
from cuprnn.convert._formats.keras.by_name import Weight
from cuprnn.convert._formats.keras.config import NO_WEIGHTS, Config
from cuprnn.convert._found import Contents, Stored, dtype_named
from cuprnn.convert._guards import MAX_METADATA, Budget, Damaged, blaming, check_depth, check_expansion
from cuprnn.convert._paths import Location, Parts, inside, split
from cuprnn.convert._source import Source

_WEIGHTS, _CONFIG, _METADATA = "model.weights.h5", "config.json", "metadata.json"
_OLD_WEIGHTS = "variables.h5"  # Keras 2.11's
_OWN_WEIGHTS = "top_level_model_weights"
_ROLES = ("model", "weight", "weights", "config", "architecture", "arch", "structure")
_MOST_CONFIGURATIONS = 4
_MAX_OBJECTS = 200_000


class Hdf5:
    """A file's groups and numeric arrays. Links and storage that lead to other files are never followed."""

    def __init__(self, stream: IO[bytes], size: int, owner: Source) -> None:
        self.groups: dict[Parts, h5py.Group] = {}
        self.arrays: dict[Parts, Stored] = {}
        self.offsets: dict[Parts, int] = {}
        self._size, self._budget = size, Budget(_MAX_OBJECTS)
        self._seen: set[h5py.h5g.GroupID] = set()
        self._stream = CheckedStream(stream, size)
        self._visit(owner.keep(h5py.File(self._stream, "r")), ())
        nbytes = sum(math.prod(array.shape) * array.dtype.itemsize for array in self.arrays.values())
        check_expansion(nbytes, size, "its arrays")

    def _visit(self, group: h5py.Group, path: Parts) -> None:
        check_depth(len(path))
        if group.id in self._seen:
            return
        self._seen.add(group.id)
        self.groups[path] = group
        for name in group:
            self._budget.spend()
            if not isinstance(group.get(name, getlink=True), h5py.HardLink):
                raise Damaged(f"{'/'.join((*path, name))} is a link, which is not followed")
            child, inner = group[name], path + split(name)
            if isinstance(child, h5py.Group):
                self._visit(child, inner)
            elif isinstance(child, h5py.Dataset) and child.shape is not None:
                self._add(child, inner)
            # Headers are laid down in the order of writing; the values of small arrays fill gaps.
            self.offsets[inner] = group.id.links.get_info(name.encode()).u

    def _add(self, dataset: h5py.Dataset, path: Parts) -> None:
        if dataset.dtype == np.dtype("V2"):  # HDF5 has no bfloat16, so Keras stores two opaque bytes
            dtype = dtype_named("bfloat16")
        elif dataset.dtype.kind in "biufc":
            dtype = dataset.dtype.newbyteorder("=")
        else:
            return
        read = functools.partial(self._read, dataset, dtype, "/".join(path))
        self.arrays[path] = Stored(dataset.shape, dtype, read)

    def _read(self, dataset: h5py.Dataset, dtype: np.dtype, name: str) -> np.ndarray:
        check_storage(dataset, self._size, name)
        with self._stream.reading_values():
            array = np.asarray(dataset[()])
        return array.view(dtype) if array.dtype.kind == "V" else array.astype(dtype, copy=False)

    def text(self, path: Parts, attribute: str) -> str | None:
        return next(iter(self.texts(path, attribute)), None) if path in self.groups else None

    def texts(self, path: Parts, attribute: str) -> list[str]:
        """A group's attribute that is a list of strings. Keras splits a long one into numbered pieces."""
        attributes = self.groups[path].attrs
        pieces = (
            [attribute] if attribute in attributes else [f"{attribute}{n}" for n in range(len(attributes))]
        )
        return [text for piece in pieces if piece in attributes for text in self._strings(attributes, piece)]

    def _strings(self, attributes: h5py.AttributeManager, name: str) -> list[str]:
        stored = attributes.get_id(name)
        if stored.shape is None or 0 in stored.shape:
            return []
        if stored.get_type().get_class() != h5py.h5t.STRING:  # the library crashes on a damaged type
            raise Damaged(f"its attribute {name!r} is not text")
        values = np.asarray(attributes[name], object).ravel()
        return [value.decode() if isinstance(value, bytes) else str(value) for value in values]


def read(source: Source) -> Contents:
    if source.is_zip:
        return _read_archive(source)
    file = Hdf5(source.file, source.size, source)
    saved = json.loads(file.text((), "model_config") or "{}")
    contents = _read(file, *((saved, None) if saved else _unpacked_description(source)))
    is_guessed = not saved and any(layer.assumed for layer in contents.layers)
    return (_with_configuration_beside(file, source.path) if is_guessed else None) or contents


def _read(file: Hdf5, model: Mapping[str, object], version: str | None) -> Contents:
    root = ("model_weights",) if ("model_weights",) in file.groups else ()
    if "layer_names" in file.groups[root].attrs or "layer_names0" in file.groups[root].attrs:
        return _read_by_name(file, root, Config.parse(model))
    return _read_by_path(file, model, version)


def _with_configuration_beside(file: Hdf5, path: Location) -> Contents | None:
    """What `to_json` wrote under the same name, as `model.json` is for `model_weights.h5`, if it fits."""
    names, readings = [], []
    with contextlib.suppress(PermissionError):
        names = sorted(each.name for each in path.parent.iterdir() if each.name.lower().endswith(".json"))
    for name in [name for name in names if _subject(name) == _subject(path.name)][:_MOST_CONFIGURATIONS]:
        with contextlib.suppress(Damaged), blaming("JSON"):  # it may be any other JSON
            if (beside := inside(path.parent, name)).stat().st_size > MAX_METADATA:
                continue
            model = json.loads(beside.read_bytes())
            contents = _read(file, model, model.get("keras_version"))
            is_described = not any(layer.assumed for layer in contents.layers)
            if is_described and NO_WEIGHTS not in contents.skipped.values():
                layers = [layer.adding(f"its configuration is {name}") for layer in contents.layers]
                readings.append(contents._replace(layers=layers))
    return readings[0] if len(readings) == 1 else None


def _subject(name: str) -> list[str]:
    """The words of a file's name that tell its model from others."""
    return [
        word for word in re.findall(r"[^\W\d_]+|\d+", name.lower().rpartition(".")[0]) if word not in _ROLES
    ]


def _read_archive(source: Source) -> Contents:
    archive = source.zip
    weights = next((name for name in (_WEIGHTS, _OLD_WEIGHTS) if name in archive.names), None)
    if weights is None:
        held = next(name for name in archive.names if name.startswith("model.weights."))
        raise Unsupported(f"its weights are in {held}; only {_WEIGHTS} is read")
    config, metadata = (
        json.loads(archive.read_metadata(name) if name in archive.names else "{}")
        for name in (_CONFIG, _METADATA)
    )
    data = archive.read(weights)
    return _read_by_path(Hdf5(io.BytesIO(data), len(data), source), config, metadata.get("keras_version"))


def _unpacked_description(source: Source) -> tuple[dict[str, object], str | None]:
    """The configuration and version beside the weights of a model saved with `zipped=False`."""
    if source.path.name != _WEIGHTS:
        return {}, None
    try:
        config, metadata = (
            json.loads(inside(source.path.parent, n).read_bytes()) for n in (_CONFIG, _METADATA)
        )
        return config, metadata["keras_version"]
    except (Damaged, KeyError, TypeError):
        return {}, None


def _read_by_path(file: Hdf5, model: Mapping[str, object], version: str | None) -> Contents:
    tree = by_path.Tree(file.arrays, file.offsets, lambda path: file.text(path, "name"))
    return by_path.read(tree, Config.parse(model), version)


def _read_by_name(file: Hdf5, root: Parts, model: Config) -> Contents:
    """The layout of Keras 2, which Keras 3 still writes to `.h5`: a group per layer, listed in attributes."""
    version = file.text(root, "keras_version") or file.text((), "keras_version")
    if version and version.startswith("1."):
        raise Unsupported(f"Keras {version} wrote it; only files of Keras 2 and 3 are read")
    names = file.texts(root, "layer_names") + [_OWN_WEIGHTS] * ((*root, _OWN_WEIGHTS) in file.groups)
    return by_name.grouped({name: list(_weights(file, root + split(name))) for name in names}, model, version)


def _weights(file: Hdf5, group: Parts) -> Iterator[Weight]:
    """A layer's weights in Keras's order, which is not the alphabetical one of HDF5."""
    if group not in file.groups:
        raise Damaged(f"it lists the layer {'/'.join(group)!r}, which is missing")
    for name in file.texts(group, "weight_names"):
        path = split(name)
        if group + path in file.arrays:
            yield Weight.named(name, file.arrays[group + path], group)
        elif name not in file.groups[group]:
            raise Damaged(f"it lists the weight {name!r}, which is missing")
