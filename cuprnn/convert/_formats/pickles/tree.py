"""From a pickled checkpoint or model to its arrays, under the dotted names of a state dict."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cuprnn.convert._formats.pickles.records import Records
from cuprnn.convert._formats.pickles.storages import Container
from cuprnn.convert._formats.pickles.unpickle import Inert, as_key
from cuprnn.convert._found import Contents, Found, Stored
from cuprnn.convert._guards import Budget, check_depth
from cuprnn.convert._state_dict import Module

_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_SECOND_NAMES = ("_flat", "_flat_weights", "_all_weights", "_flat_weight_refs")  # of an RNN's parameters
_CELL_OF_MODE = {"LSTM": "lstm", "GRU": "gru", "RNN_TANH": "rnn_tanh", "RNN_RELU": "rnn_relu"}
_PACKED_CELL = ".rnn.CellParamsBase"
_LETTERS_PER_VALUE = 32


class Tree:
    """The arrays and the objects that a walk has met, by name and in the file's order.

    `model_in` gives the contents of a value that is a whole model in another format.
    """

    def __init__(
        self, records: Records, budget: Budget, model_in: Callable[[Any], Contents | None] = lambda _: None
    ) -> None:
        self.models: dict[str, Contents] = {}
        self.arrays: dict[str, Stored] = {}
        self.objects: dict[str, Inert] = {}
        self.records, self._budget, self._model_in = records, budget, model_in
        self._visited: set[int] = set()

    def walk(self, value: object, container: Container, name: str = "", depth: int = 0) -> None:
        check_depth(depth)
        if array := self.records.array(value, container, name):
            self.arrays[unused(name or "tensor", self.arrays)] = array
        elif id(value) not in self._visited:
            self._visited.add(id(value))
            if model := self._model_in(value):
                self.models[unused(name, self.models)] = model
                return
            if isinstance(value, Inert):
                self.objects[name] = value
            for part, child in children(value):
                if isinstance(child, Inert | dict | list | tuple | bytes):
                    self._budget.spend(1 + (len(name) + len(part)) // _LETTERS_PER_VALUE)
                    self.walk(
                        child, container, f"{name}.{part}" if name and part else name or part, depth + 1
                    )


def unused(name: str, taken: dict[str, Any]) -> str:
    return f"{name}#{len(taken)}" if name in taken else name


def dotted_name(layer: Found) -> str:
    """The layer's module, with what its own name leaves out."""
    return (*layer.aliases, layer.name)[0]


def children(value: object) -> Iterable[tuple[str, object]]:
    """What a value holds. A child without a name stands in its parent's place."""
    match value:
        case dict():
            return value.items()
        case list() | tuple():
            return ((str(index), child) for index, child in enumerate(value))
        case Inert(name="collections.OrderedDict", args=(list() as pairs,)):  # from Python 2
            return ((as_key(key, index), child) for index, (key, child) in enumerate(pairs))
        case Inert(name=name, args=(inner, *_)) if name.startswith("torch.jit._pickle."):
            return [("", inner)]
        case Inert(name="torch.ScriptObject", state=(state, str() as kind)):
            return children(Inert(kind, state=state))
        case Inert(name=name, state=(weight, bias, *_)) if name.endswith(".LinearPackedParamsBase"):
            return [("weight", weight), ("bias", bias)]
        case Inert(name=name, state=(*_, [ih, hh] | Inert(args=([ih, hh], *_)))) if name.endswith(
            _PACKED_CELL
        ):
            return [("_packed_weight_ih", ih), ("_packed_weight_hh", hh)]
        case Inert(name="torch.fx.graph_module.reduce_graph_module", args=(dict() as state, *_)):
            return children(Inert("", state=state))
        case Inert(state={"_parameters": _} as state):
            tables = [("", state.get(table)) for table in _MODULE_TABLES]
            return tables + [(k, v) for k, v in state.items() if k not in (*_MODULE_TABLES, *_SECOND_NAMES)]
        case Inert(state=dict() as state):
            return [*value.items.items(), *((k, v) for k, v in state.items() if k not in _SECOND_NAMES)]
        case Inert():
            return [*value.items.items(), ("", value.args), ("", value.state)]
    return ()


def modules_among(objects: Mapping[str, Inert]) -> dict[str, Module]:
    """Pickled modules, and those of `cuprnn.torch` that a state dict has among its metadata."""
    modules = {name: pickled_module(value) for name, value in objects.items()}
    for name, value in objects.items():
        metadata = value.state.get("_metadata") if isinstance(value.state, dict) else None
        for path, entry in children(metadata):
            if isinstance(entry, dict) and isinstance(settings := entry.get("cuprnn"), dict):
                modules[".".join(filter(None, (name, path)))] = Module.of_cuprnn(settings)
    return modules


def pickled_module(module: Inert) -> Module:
    """`torch.save(model)` keeps each module's settings among its attributes."""
    attributes = module.state if isinstance(module.state, dict) else {}
    batch_first = attributes.get("batch_first") is True
    match attributes:
        case {"spec": {"cell": str(), "reset_after": bool()}} | {"spec": Inert(), "_flat_weights_names": _}:
            return Module.of_cuprnn(attributes)
        case {"mode": str() as mode} if mode in _CELL_OF_MODE:
            fields = {key: attributes[key] is True for key in ["bidirectional"] if key in attributes}
            return Module({"cell": _CELL_OF_MODE[mode], **fields}, batch_first)
        case {"nonlinearity": "tanh" | "relu" as function} if module.name.endswith(".rnn.RNNCell"):
            return Module({"cell": f"rnn_{function}"})
    return Module()
