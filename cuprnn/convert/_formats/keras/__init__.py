"""Keras 2 and 3: `.h5` with or without a configuration, `.keras` and `.weights.h5`."""

import io
import json
from typing import Any

from cuprnn._errors import Unsupported
from cuprnn.convert._formats.keras import by_path, legacy
from cuprnn.convert._formats.keras.hdf5 import Hdf5
from cuprnn.convert._found import Contents
from cuprnn.convert._guards import Damaged
from cuprnn.convert._paths import inside
from cuprnn.convert._source import Source

_WEIGHTS, _CONFIG, _METADATA = "model.weights.h5", "config.json", "metadata.json"
_OLD_WEIGHTS = "variables.h5"  # Keras 2.11's


def read(source: Source) -> Contents:
    if source.read(0, 2, "the start") == b"PK":
        return _read_archive(source)
    file = Hdf5(source.file, source.size, source)
    if legacy.recognises(file):
        return legacy.read(file)
    return by_path.read(file, *_unpacked_description(source))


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
    return by_path.read(Hdf5(io.BytesIO(data), len(data), source), config, metadata.get("keras_version"))


def _unpacked_description(source: Source) -> tuple[dict[str, Any], str | None]:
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
