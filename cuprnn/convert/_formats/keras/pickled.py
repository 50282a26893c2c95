"""Keras models among the values of a pickle. Most are a whole file of another format, held as bytes."""

import io
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from cuprnn.convert._formats.keras import by_name
from cuprnn.convert._formats.keras.by_name import Weight
from cuprnn.convert._formats.keras.calls import wired
from cuprnn.convert._formats.keras.config import Config
from cuprnn.convert._formats.keras.describe import Cell, configured, sides_of
from cuprnn.convert._formats.pickles.records import Records
from cuprnn.convert._formats.pickles.storages import Container
from cuprnn.convert._formats.pickles.unpickle import Inert, unpickle
from cuprnn.convert._found import Contents, Stored
from cuprnn.convert._guards import Budget, Damaged, within
from cuprnn.convert._paths import Member
from cuprnn.convert._source import Source

# A `.keras` zip from Keras 2.11 on, a SavedModel in a tar archive from 2.6 to 2.10, or people's own `.h5`.
_MODEL_FILE = re.compile(
    rb"PK\x03\x04.{26}(metadata\.json|config\.json|variables\.h5|model\.weights\.h5)|.{257}ustar|\x89HDF\r\n",
    re.DOTALL,
)
_MODEL_JSON = re.compile(r'\s*\{\s*("module": "[\w.]+", )?"class_name"')


class Finder:
    def __init__(self, source: Source, records: Records, container: Container) -> None:
        self._source, self._records, self._container = source, records, container
        self._budget = Budget()

    def model_in(self, value: object) -> Contents | None:
        """What a value holds, if it is a Keras model."""
        match value:
            case Inert(state={"model_config": config, "model_weights": {"layer_names": _} as weights}):
                return self._of_keras_2_2(json.loads(_as_bytes(config)), weights)
            case Inert(args=(first, *_)) if data := self._model_file(first):
                return self._read(data)
            case Inert(args=parts) | [*parts] if model := self._of_config_and_weights(parts):
                return model
            case dict() if model := self._of_config_and_weights(list(value.values())):
                return model
        data = self._model_file(value)
        return self._read(data) if data else None

    def _model_file(self, value: object) -> bytes | None:
        match value:
            case bytes():
                return value if _MODEL_FILE.match(value) else None
            case Inert(name="_io.BytesIO", state=(data, *_)):
                return self._model_file(_as_bytes(data))
            case Inert(name="_codecs.encode"):
                return self._model_file(_as_bytes(value))
            case Inert(name=name) if name.startswith("numpy") and (array := self._array(value)):
                return self._model_file(array.read().tobytes()) if array.dtype == "uint8" else None
        return None

    def _read(self, data: bytes) -> Contents:
        self._source.expansion.spend(len(data), "its models")
        with within("its Keras model"):
            return self._source.nested(Member.holding(data)).contents()

    def _array(self, value: object) -> Stored | None:
        return self._records.array(value, self._container, "a Keras weight")

    def _of_keras_2_2(self, config: Mapping[str, Any], saved: Mapping[str, Any]) -> Contents:
        """Keras 2.2 and 2.3 keep the layout of an `.h5` file in dictionaries, each array a pickle itself."""
        groups: dict[str, list[Weight]] = {}
        for layer in map(_as_text, saved["layer_names"]):
            groups[layer] = []
            for name in map(_as_text, saved[layer]["weight_names"]):
                data = _as_bytes(saved[layer][name])
                array = self._array(unpickle(io.BytesIO(data), len(data), self._budget).value)
                if array is None:
                    raise Damaged(f"the weight {name!r} is no array")
                groups[layer].append(Weight.named(name, array))
        return by_name.grouped(groups, Config.parse(config), _as_text(saved["keras_version"]))

    def _of_config_and_weights(self, parts: Sequence[object]) -> Contents | None:
        """A model's configuration beside its `get_weights()`, as people pickled what Keras would not."""
        lists = [part for part in parts if isinstance(part, list) and part]
        models = list(filter(None, map(_model_config, parts))) if lists else []
        for values in lists if len(models) == 1 else ():
            self._budget.spend(len(values))
            arrays = list(itertools.takewhile(bool, map(self._array, values)))
            if len(arrays) == len(values):
                return _in_order(*models[0], list(filter(None, arrays)))
        return None


def beside(plain: Contents, models: Mapping[str, Contents]) -> Contents:
    """The models' contents, and the pickle's other arrays. One model's place is left out of its names."""
    layers, tensors, skipped = list(plain.layers), dict(plain.tensors), dict(plain.skipped)
    for place, model in models.items():
        prefix, start = f"{place}/" if len(models) > 1 else "", len(layers)
        for found in model.layers:
            aliases = (*found.aliases, f"{place}/{found.name}") if place else found.aliases
            wiring = found.wiring.shifted(start)
            layers.append(found.amended(name=prefix + found.name, aliases=aliases, wiring=wiring))
        tensors |= {prefix + name: read for name, read in model.tensors.items()}
        skipped |= {prefix + name: why for name, why in model.skipped.items()}
    return Contents(layers, tensors, skipped, format="pickled Keras")


def _as_bytes(value: object) -> bytes:
    """Protocol 2 has no bytes: Python 3 writes a call that encodes text, and Python 2 wrote the text."""
    match value:
        case Inert(name="_codecs.encode", args=(str() as text, _)) | (str() as text):
            return text.encode("latin-1", "replace")
    return value if isinstance(value, bytes) else b""


def _as_text(value: object) -> str:
    return _as_bytes(value).decode()


def _model_config(value: Any) -> tuple[Config, str | None] | None:
    """What `to_json`, `serialize` or `get_config` gives, and Keras's version if that is there."""
    if isinstance(value, str) and _MODEL_JSON.match(value):
        value = json.loads(value)
    match value:
        case {"class_name": str(), "config": {"layers": list()} | list()}:
            return Config.parse(value), value.get("keras_version")
        case {"layers": [{"class_name": str(), "config": dict()}, *_]}:
            return Config("Model", value), None
    return None


def _in_order(model: Config, version: str | None, arrays: list[Stored]) -> Contents:
    """The weights have no names, so each cell takes the next arrays of its shapes."""
    layers, skipped, rest, start = [], {}, dict(enumerate(arrays)), 0
    for name, layer in model.listed():
        cells = []
        for config in layer.all_cells():
            size, units = config.array_count, config.settings.get("units")
            for at in range(start, len(arrays) - size + 1):
                cell = Cell(arrays[at : at + size])
                if cell.is_whole and cell.shapes[1][0] == units:
                    cells.append(cell)
                    start = at + size
                    break
        if layer.is_standard and len(cells) == len(layer.all_cells()):
            layers += configured(name, layer, sides_of(layer, cells), version)
            rest = {at: array for at, array in rest.items() if not any(array in c.arrays for c in cells)}
        else:
            skipped[name] = layer.refusal
    return wired(
        Contents(layers, {f"weights.{at}": array.read for at, array in rest.items()}, skipped), model, version
    )
