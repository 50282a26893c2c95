"""The `.h5` layout of Keras 2, which Keras 3 still writes: one group per layer, listed in attributes."""

import json
from collections.abc import Iterator

from cuprnn._errors import Unsupported
from cuprnn.convert._formats.keras import by_name
from cuprnn.convert._formats.keras.by_name import Weight
from cuprnn.convert._formats.keras.config import Config
from cuprnn.convert._formats.keras.hdf5 import Hdf5, Path
from cuprnn.convert._found import Contents
from cuprnn.convert._guards import Damaged
from cuprnn.convert._paths import split

_OWN_WEIGHTS = "top_level_model_weights"


def recognises(file: Hdf5) -> bool:
    root = file.groups[_root(file)]
    return "layer_names" in root.attrs or "layer_names0" in root.attrs


def read(file: Hdf5) -> Contents:
    root = _root(file)
    version = file.text(root, "keras_version") or file.text((), "keras_version")
    if version and version.startswith("1."):
        raise Unsupported(f"Keras {version} wrote it; only files of Keras 2 and 3 are read")
    model = Config.parse(json.loads(file.text((), "model_config") or "{}"))
    names = file.texts(root, "layer_names") + [_OWN_WEIGHTS] * ((*root, _OWN_WEIGHTS) in file.groups)
    return by_name.grouped({name: list(_weights(file, root + split(name))) for name in names}, model, version)


def _root(file: Hdf5) -> Path:
    return ("model_weights",) if ("model_weights",) in file.groups else ()


def _weights(file: Hdf5, group: Path) -> Iterator[Weight]:
    """A layer's weights in Keras's order, which is not the alphabetical one of HDF5."""
    if group not in file.groups:
        raise Damaged(f"it lists the layer {'/'.join(group)!r}, which is missing")
    for name in file.texts(group, "weight_names"):
        path = split(name)
        if group + path in file.arrays:
            yield Weight.named(name, file.arrays[group + path], group)
        elif name not in file.groups[group]:
            raise Damaged(f"it lists the weight {name!r}, which is missing")
