"""`torch.export` archives: raw storages, and JSON that lays the named tensors over them."""

import json
import re
from collections.abc import Iterator

from cuprnn._errors import Unsupported
from cuprnn.convert._formats import named
from cuprnn.convert._formats.torch.records import Records
from cuprnn.convert._formats.torch.storages import Container, Storage
from cuprnn.convert._found import Contents, Stored, dtype_named
from cuprnn.convert._guards import Budget
from cuprnn.convert._source import Archive, Source

_TABLE = re.compile(
    r"(?P<root>[^/]*)/data/(?P<kind>weights|constants)/(?P<model>[^/]+)_(?P=kind)_config\.json"
)
_DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
}
_DTYPES |= {10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16"}
_DTYPES |= {28: "uint16", 34: "uint32", 35: "uint64"}


def read(source: Source) -> Contents:
    tables = [match for match in map(_TABLE.fullmatch, source.zip.names) if match]
    if not tables:
        raise Unsupported(
            "this torch.export archive has no table of its weights; save the model's state dict"
        )
    records, arrays = Records(source.size, Budget()), {}
    has_several = len({table["model"] for table in tables}) > 1
    for table in tables:
        for name, array in _tensors(source.zip, table, records):
            arrays[f"{table['model']}.{name}" if has_several else name] = array
    return named.contents(arrays)


def _tensors(archive: Archive, table: re.Match[str], records: Records) -> Iterator[tuple[str, Stored]]:
    folder, order = table[0].rpartition("/")[0], f"{table['root']}/byteorder"
    container = Container(
        None,
        lambda key: archive.size(f"{folder}/{key}"),
        lambda key, offset, nbytes: archive.read_part(f"{folder}/{key}", offset, nbytes),
        order in archive.names and archive.read_metadata(order) == b"big",
    )
    for name, entry in json.loads(archive.read_metadata(table[0]))["config"].items():
        meta = entry["tensor_meta"]
        if entry["use_pickle"] or meta["dtype"] not in _DTYPES:  # such as a quantised subclass of Tensor
            continue
        storage = Storage(entry["path_name"], dtype_named(_DTYPES[meta["dtype"]]), 0)
        shape, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
        yield name, records.view(storage, meta["storage_offset"]["as_int"], shape, strides, container, name)
