"""safetensors files. The library checks the header against the file, and maps only what is asked for."""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import safetensors

from cuprnn._errors import Unsupported
from cuprnn.convert._clues import counting_order
from cuprnn.convert._formats import own
from cuprnn.convert._found import Contents, Stored, dtype_named
from cuprnn.convert._guards import array_from
from cuprnn.convert._source import Source
from cuprnn.convert._state_dict import layers_among

_DTYPES = {"BF16": "bfloat16", "BOOL": "bool", "C64": "complex64"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}


def read(source: Source) -> Contents:
    arrays = by_name(arrays_in(source))
    size = int.from_bytes(source.read(0, 8, "the header's size"), "little")
    metadata = json.loads(source.read(8, size, "the header")).get("__metadata__") or {}
    return own.contents(metadata, arrays) if own.is_own(metadata) else layers_among(arrays)


def arrays_in(source: Source) -> dict[str, Stored]:
    if not isinstance(source.path, Path):  # the library maps only files on disk
        return {
            name: _stored(name, entry["shape"], entry["dtype"], entry["data"])
            for name, entry in safetensors.deserialize(source.read_all())
        }
    file = source.keep(safetensors.safe_open(source.path, "numpy"))
    entries = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return {
        name: _stored(name, entry.get_shape(), entry.get_dtype(), functools.partial(file.get_tensor, name))
        for name, entry in entries.items()
    }


def by_name(arrays: Mapping[str, Stored]) -> dict[str, Stored]:
    # The format forgets the model's order.
    return {name: arrays[name] for name in sorted(arrays, key=counting_order)}


def _stored(name: str, shape: list[int], kind: str, data: bytes | Callable[[], np.ndarray]) -> Stored:
    if kind not in _DTYPES:
        return Stored(tuple(shape), np.dtype("void"), functools.partial(_refuse, name, kind))
    dtype = dtype_named(_DTYPES[kind])
    if callable(data):
        return Stored(tuple(shape), dtype, data)
    return Stored.of(array_from(data, dtype, shape, name))


def _refuse(name: str, kind: str) -> None:
    raise Unsupported(f"{name} has the type {kind}, which NumPy lacks; pass a prefix that leaves it out")
