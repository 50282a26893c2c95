"""TensorFlow.js layers models: Keras's configuration, and a manifest of weights that run through shards."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cuprnn._errors import Unsupported
from cuprnn.convert._formats.keras import by_name, by_path
from cuprnn.convert._formats.keras.by_name import Weight
from cuprnn.convert._formats.keras.config import Config
from cuprnn.convert._found import Contents, Stored
from cuprnn.convert._guards import Damaged, array_from, check_expansion, checked_shape
from cuprnn.convert._paths import Location, inside, read_span

_TYPES = ("float32", "int32", "bool", "complex64", "uint8", "uint16", "float16")


def read(model: Mapping[str, Any], folder: Location) -> Contents:
    topology = model.get("modelTopology") or {}
    if model.get("format") == "graph-model" or "node" in topology:
        raise Unsupported(
            "this is a TensorFlow.js graph model, which has operators but no layers; use the Keras model or "
            "SavedModel that it was made from, or convert that with --output_format tfjs_layers_model"
        )
    weights = [weight for group in model["weightsManifest"] for weight in _weights(group, folder)]
    config, version = topology.get("model_config", topology), topology.get("keras_version")
    if version and version.startswith("tfjs"):  # its own layers compute as Keras 2's do
        version = "2.4"
    if any(weight.scope[-1:] == ("vars",) for weight in weights):  # converted from a `.keras` file
        arrays = {weight.path: weight.array for weight in weights}
        tree = by_path.Tree(arrays, {path: rank for rank, path in enumerate(arrays)})
        return by_path.read(tree, Config.parse(config), version)
    return by_name.flat(weights, Config.parse(config), version)


def _weights(group: Mapping[str, Any], folder: Location) -> Iterator[Weight]:
    shards = [inside(folder, name) for name in group["paths"]]
    sizes = [shard.stat().st_size for shard in shards]
    check_expansion(sum(sizes), max(sizes, default=0) * len({shard.name for shard in shards}), "its shards")
    pieces, start = list(zip(shards, sizes, strict=True)), 0
    for entry in group["weights"]:
        name, shape = entry["name"], checked_shape(entry["shape"], entry["name"])
        stored = entry.get("quantization", entry)["dtype"]
        if stored not in _TYPES or entry["dtype"] not in _TYPES:
            raise Unsupported(f"the weight {name!r} has the type {stored}, which is not read")
        span = range(start, start + math.prod(shape) * np.dtype(stored).itemsize)
        read_array = functools.partial(_values, entry, stored, pieces, span)
        yield Weight.named(name, Stored(shape, np.dtype(entry["dtype"]), read_array))
        start = span.stop
    if start != sum(sizes):
        raise Damaged(
            f"truncated or damaged: its manifest calls for {start:,} bytes, but there are {sum(sizes):,} in "
            f"{', '.join(group['paths'][:3])}. Download the shards again"
        )


def _values(
    entry: Mapping[str, Any], stored: str, shards: Sequence[tuple[Location, int]], span: range
) -> np.ndarray:
    pieces, offset = [], 0
    for shard, size in shards:
        start, stop = max(span.start - offset, 0), min(span.stop - offset, size)
        if start < stop:
            pieces.append(read_span(shard, start, stop - start, entry["name"]))
        offset += size
    array = array_from(b"".join(pieces), np.dtype(stored).newbyteorder("<"), entry["shape"], entry["name"])
    if "quantization" in entry and stored != "float16":
        array = array * float(entry["quantization"]["scale"]) + float(entry["quantization"]["min"])
        array = array.round() if entry["dtype"] == "int32" else array
    with np.errstate(over="raise"):
        return np.asarray(array, entry["dtype"])
