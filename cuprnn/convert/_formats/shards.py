"""A model hub's sharded checkpoint: an index that says which file holds each array of one state dict."""

import json

from cuprnn.convert._formats import safetensors, torch
from cuprnn.convert._formats.entry import beside
from cuprnn.convert._formats.sniff import sniff
from cuprnn.convert._found import Contents, Stored
from cuprnn.convert._guards import Budget, Damaged, within
from cuprnn.convert._source import Source
from cuprnn.convert._state_dict import layers_among

_MAX_SHARDS = 500
_READERS = {"safetensors": safetensors.arrays_in, "torch": torch.arrays_in}


def read(source: Source) -> Contents:
    places: dict[str, str] = json.loads(source.read_all())["weight_map"]
    files = dict.fromkeys(places.values())
    Budget(_MAX_SHARDS).spend(len(files))
    shards = {name: _arrays(source.nested(beside(source.path.parent, name))) for name in files}
    for name, file in places.items():
        if name not in shards[file]:
            raise Damaged(f"it places {name!r} in {file}, which lacks it")
    return layers_among(safetensors.by_name({name: shards[file][name] for name, file in places.items()}))


def _arrays(shard: Source) -> dict[str, Stored]:
    with within(shard.path.name):
        if (format := sniff(shard)) not in _READERS:
            raise Damaged("a shard must be a safetensors or a PyTorch file")
        return _READERS[format](shard)
