"""The msgpack files of `flax.serialization`: nested maps with arrays as an extension type."""

from typing import Any

import msgpack
import numpy as np

from cuprnn.convert._flax_tree import find_layers, leaves_of
from cuprnn.convert._found import Contents, Stored, dtype_named
from cuprnn.convert._guards import Damaged, array_from, checked_shape
from cuprnn.convert._source import Source

_ARRAY, _SCALAR = 1, 3
_CHUNKED = "__msgpack_chunked_array__"


def read(source: Source) -> Contents:
    tree = msgpack.unpackb(source.read_all(), ext_hook=_extension, object_hook=_map, strict_map_key=False)
    return find_layers(leaves_of(tree))


def _extension(code: int, data: bytes) -> Stored | None:
    if code not in (_ARRAY, _SCALAR):
        return None
    shape, name, values = msgpack.unpackb(data, raw=True)
    if not name.replace(b"_", b"").isalnum():  # NumPy would parse anything else as a structure
        raise Damaged(f"an array has the unknown type {name!r}")
    return Stored.of(array_from(values, dtype_named(name.decode()), shape, "an array"))


def _map(entries: dict[Any, Any]) -> Stored | dict[object, object]:
    """An array past 1 GiB is written as a map of flat chunks."""
    if _CHUNKED not in entries:
        return entries
    shape, chunks = checked_shape(list(entries["shape"].values()), "an array"), entries["chunks"].values()
    dtype = next(iter(chunks)).dtype
    return Stored(shape, dtype, lambda: np.concatenate([chunk.read() for chunk in chunks]).reshape(shape))
