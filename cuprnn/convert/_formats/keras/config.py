"""The JSON in which Keras describes its layers, read as data: no class is ever looked up."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from cuprnn.convert._guards import Budget, check_depth

NO_WEIGHTS = "the file holds no weights for it"
_MAX_LAYERS = 200_000
_CELLS = {"LSTM": "lstm", "PeepholeLSTM": "lstm", "GRU": "gru", "SimpleRNN": "rnn_tanh"}
_CELLS |= {"CuDNNLSTM": "lstm", "CuDNNGRU": "gru", "Addons>PeepholeLSTM": "lstm"}


class Config(NamedTuple):
    """One layer, cell or model."""

    kind: str
    settings: Mapping[str, Any]

    @classmethod
    def parse(cls, entry: Mapping[str, Any]) -> "Config":
        settings = entry.get("config") or {}
        if isinstance(settings, list):  # a Sequential before Keras 2.2.3
            settings = {"name": entry.get("name", ""), "layers": settings}
        kind = entry.get("class_name", "")
        is_users_own = not (entry.get("module") or "keras").startswith(("keras", "tf_keras", "tensorflow"))
        return cls(f"custom>{kind}" if is_users_own else kind, settings)

    @property
    def name(self) -> str:
        return str(self.settings.get("name", ""))

    @property
    def group(self) -> str:
        """The class's name as Keras spells it in paths."""
        words = r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])"
        return re.sub(words, "_", re.sub(r"\W", "", self.kind.rpartition(">")[2])).lower()

    @property
    def cell(self) -> str | None:
        """The cell of `Spec`, if this is one of Keras's own recurrent layers or cells."""
        return _CELLS.get(self.kind.removesuffix("Cell"))

    def child(self, key: str) -> "Config | None":
        entry = self.settings.get(key)
        return Config.parse(entry) if isinstance(entry, Mapping) and "class_name" in entry else None

    def children(self, key: str = "layers") -> list["Config"]:
        entries = self.settings.get(key)
        entries = entries if isinstance(entries, list) else []
        return [Config.parse(entry) for entry in entries if isinstance(entry, Mapping)]

    def sides(self) -> list["Config"]:
        """The layer for each direction of a `Bidirectional`; otherwise this layer alone."""
        forward = self.child("layer")
        if self.kind != "Bidirectional" or forward is None:
            return [self]
        flipped = {**forward.settings, "go_backwards": not forward.settings.get("go_backwards")}
        return [forward, self.child("backward_layer") or Config(forward.kind, flipped)]

    def cells(self) -> list["Config"]:
        """The cells that one direction runs, from the bottom up."""
        cell = self.child("cell") if self.kind == "RNN" else None
        if cell is None:
            return [self]
        return cell.children("cells") if cell.kind == "StackedRNNCells" else [cell]

    def all_cells(self) -> list["Config"]:
        """Those of both directions, in the order of the weights."""
        return [cell for side in self.sides() for cell in side.cells()]

    @property
    def array_count(self) -> int:
        """Of a cell."""
        return 2 + bool(self.settings.get("use_bias", True))

    @property
    def refusal(self) -> str:
        """Why a recurrent layer was not read."""
        return NO_WEIGHTS if self.is_standard else "its cell is not Keras's own LSTM, GRU or SimpleRNN"

    @property
    def is_recurrent(self) -> bool:
        """Whether it runs a cell over time, be that cell Keras's or the user's."""
        return self.kind == "Bidirectional" or self.cell is not None or "go_backwards" in self.settings

    @property
    def is_model(self) -> bool:
        """Whether it records how its layers are called, as a subclass with a `call` of its own does not."""
        has_layers = isinstance(self.settings.get("layers"), list)
        return has_layers and ("input_layers" in self.settings or self.kind in ("Sequential", "Model"))

    @property
    def is_standard(self) -> bool:
        """Whether every cell in it is one of Keras's own."""
        return all(cell.cell for cell in self.all_cells())

    def recurrent_layers(
        self, above: tuple[str, ...] = (), budget: Budget | None = None
    ) -> Iterator[tuple[tuple[str, ...], "Config"]]:
        """The recurrent layers at or below this one, each with the names of the layers around it."""
        check_depth(len(above))
        budget = budget or Budget(_MAX_LAYERS)
        budget.spend()
        if self.is_recurrent:
            yield above, self
            return
        for inner in filter(None, [*self.children(), self.child("layer")]):
            yield from inner.recurrent_layers((*above, self.name), budget)

    def listed(self) -> list[tuple[str, "Config"]]:
        """A model's recurrent layers, under the names that `inspect` gives them."""
        return [("/".join((*above[1:], layer.name)), layer) for above, layer in self.recurrent_layers()]
