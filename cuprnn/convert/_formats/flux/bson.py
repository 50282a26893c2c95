"""BSON.jl's files. Structs are stored without field names, so those of Flux's layers are supplied here."""

import re
from typing import Any

import bson

from cuprnn.convert._formats.flux.tree import Julia, Struct, kind_of, numbered
from cuprnn.convert._found import Stored, dtype_named
from cuprnn.convert._guards import Budget, Damaged, array_from, check_depth
from cuprnn.convert._layouts.flux import CANDIDATE
from cuprnn.convert._source import Source

_NUMBER = re.compile("Bool|BFloat16|Float(16|32|64)|U?Int(8|16|32|64)")  # NumPy's names, in lower case
_FIELDS = {  # by type and number of fields, which together tell the versions of Flux apart
    ("RNNCell", 4): ("σ", "Wi", "Wh", "bias"),
    ("RNNCell", 5): ("σ", "Wi", "Wh", "b", "state0"),
    ("LSTMCell", 3): ("Wi", "Wh", "bias"),
    ("LSTMCell", 4): ("Wi", "Wh", "b", "state0"),
    ("LSTMCell", 5): ("Wi", "Wh", "b", "h", "c"),
    ("GRUCell", 3): ("Wi", "Wh", "b"),
    ("GRUCell", 4): ("Wi", "Wh", "b", "state0"),
    ("GRUv3Cell", 4): ("Wi", "Wh", "b", CANDIDATE),
    ("GRUv3Cell", 5): ("Wi", "Wh", "b", CANDIDATE, "state0"),
    ("Recur", 2): ("cell", "state"),
    ("Recur", 3): ("cell", "init", "state"),
    **{(wrapper, 1): ("cell",) for wrapper in ("RNN", "LSTM", "GRU", "GRUv3", "Recurrence")},
    ("Chain", 1): ("layers",),
    ("Dense", 3): ("weight", "bias", "σ"),
    ("Embedding", 1): ("weight",),
}


def parse(source: Source) -> Julia:
    data = source.read_all()
    if (size := int.from_bytes(data[:4], "little")) != len(data):
        raise Damaged(f"truncated or damaged: a BSON document of {size:,} bytes in a file of {len(data):,}")
    try:
        document: dict[str, Any] = bson.decode(
            data, bson.CodecOptions(unicode_decode_error_handler="replace")
        )
    except bson.InvalidBSON as error:
        raise Damaged(f"damaged BSON, or nested too deep ({error})") from None
    return _Reader(document.pop("_backrefs", [])).value(document, 0)


class _Reader:
    def __init__(self, shared: list[Any]) -> None:
        self._shared, self._budget = shared, Budget()
        self._done: dict[int, Julia] = {}

    def value(self, raw: object, depth: int) -> Julia:
        check_depth(depth)
        self._budget.spend()
        raw = self._resolved(raw)
        if not isinstance(raw, dict | list):
            return None
        if id(raw) not in self._done:
            self._done[id(raw)] = None  # what a value that holds itself finds there
            self._done[id(raw)] = self._converted(raw, depth)
        return self._done[id(raw)]

    def _converted(self, raw: dict[str, Any] | list[Any], depth: int) -> Julia:
        kind = ""
        if isinstance(raw, list):
            fields = numbered(raw)
        elif "tag" not in raw or "data" not in raw:
            fields = {} if raw.get("tag") in ("datatype", "unionall", "jl_anonymous") else raw
        elif isinstance(data := self._resolved(raw["data"]), bytes):
            return self._array(raw, data) if raw["tag"] == "array" else None
        elif raw["tag"] == "struct":
            kind = self._type_name(raw["type"])
            if kind.endswith(".TrackedArray"):  # before Flux 0.10: tracker, data, gradient
                return self.value(data[1], depth + 1)
            fields = self._named(kind, raw["type"], data)
        else:
            fields = numbered(data) if isinstance(data, list) else {}
        return Struct(kind_of(kind), {name: self.value(field, depth + 1) for name, field in fields.items()})

    def _named(self, kind: str, datatype: object, data: list[Any]) -> dict[str, object]:
        if kind == "Core.NamedTuple":
            keys = self._resolved(self._resolved(self._resolved(datatype)["params"])[0])["data"]
        elif kind.endswith(("Base.Dict", ".OrderedDict")) and len(data) == 2:
            keys, values = map(self._resolved, data)
            if not isinstance(keys, list) or not isinstance(values, list):  # numbers are packed as arrays
                return {"keys": keys, "values": values}
            data = values
        else:
            keys = _FIELDS.get((kind.rpartition(".")[2], len(data)), ())
        names: list[Any] = [key.get("name") if isinstance(key, dict) else key for key in self._resolved(keys)]
        if all(isinstance(name, str) for name in names) and len(set(names)) == len(data):
            return dict(zip(names, data, strict=True))
        return numbered(data)

    def _array(self, raw: dict[str, Any], data: bytes) -> Stored | None:
        element = self._type_name(raw["type"]).rpartition(".")[2]
        if not _NUMBER.fullmatch(element):
            return None
        shape = self._resolved(raw["size"])
        return Stored.of(array_from(data, dtype_named(element.lower()), shape, "an array", order="F"))

    def _type_name(self, datatype: object) -> str:
        path = self._resolved(self._resolved(datatype).get("name"))
        return ".".join(path).removeprefix("Main.") if isinstance(path, list) else "closure"

    def _resolved(self, raw: object) -> Any:
        if not isinstance(raw, dict) or raw.get("tag") != "backref":
            return raw
        if not isinstance(raw.get("ref"), int) or not 1 <= raw["ref"] <= len(self._shared):
            raise Damaged(f"it refers to shared value {raw.get('ref')!r}, but has {len(self._shared)}")
        return self._shared[raw["ref"] - 1]
