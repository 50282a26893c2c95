"""What the source text in a TorchScript archive says of its recurrent layers. It is searched, not run."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from cuprnn._layout import key
from cuprnn.convert._formats.named import Module
from cuprnn.convert._source import Archive

_CONSTANT = re.compile(r"CONSTANTS\.c(\d+)")
_CONSTANT_LIST = re.compile(r"\s*(\w+) = (\[CONSTANTS\..*\])")
_CALL = re.compile(r"torch\.(lstm|gru|rnn_tanh|rnn_relu)(_cell)?\((.*)")
# The arguments from the parameters on: biases, layers, dropout, training, bidirectional, batch_first.
_STACK_ARGUMENTS = re.compile(
    r", (\w+|\[[^][]*\]), (True|False), (\d{1,6}), [\d.e-]+, \w+, (True|False)(?:, (True|False))?\)"
)


class Frozen(NamedTuple):
    """A layer whose parameters `torch.jit.freeze` made nameless constants. `indices` names them again."""

    name: str
    module: Module
    indices: dict[str, int]


class Code:
    def __init__(self, archive: Archive, root: str) -> None:
        self._archive, self._folder = archive, f"{root}/code/"
        self._files = dict.fromkeys(
            n for n in archive.names if n.startswith(self._folder) and n.endswith(".py")
        )
        self._text = functools.cache(self._read)

    def _read(self, file: str) -> str:
        return self._archive.read_metadata(file).decode(errors="replace") if file in self._files else ""

    def module(self, class_name: str) -> Module:
        """Scripting keeps a module's settings as constants. Tracing leaves only the calls."""
        path, _, name = class_name.rpartition(".")
        text = self._text(f"{self._folder}{path.replace('.', '/')}.py")
        body = text.partition(f"class {name}(")[2].partition("\nclass ")[0]
        setting = re.search(r'(?:mode|nonlinearity) : Final\[str\] = "(?:RNN_)?(?i:(relu|tanh))"', body)
        cells = {f"rnn_{setting[1].lower()}"} if setting else {call[1] for call in _CALL.finditer(body)}
        if not cells and name == "RNNCell" and path.startswith("__torch__.torch.nn."):
            cells = {f"rnn_{function}" for function in re.findall(r"torch\.(relu|tanh)_?\(", body)}
        if not cells and name == "RNN" and path.startswith("__torch__.torch.nn."):  # its call was inlined
            cells = set(self._plain_cells)
        traced = _STACK_ARGUMENTS.search(body)
        batch_first = "batch_first : Final[bool] = True" in body or bool(traced and traced[5] == "True")
        return Module({"cell": cells.pop()} if len(cells) == 1 else {}, batch_first)

    @functools.cached_property
    def _plain_cells(self) -> set[str]:
        return {
            cell
            for file in self._files
            for cell in re.findall(r"torch\.(rnn_tanh|rnn_relu)\(", self._text(file))
        }

    def frozen_layers(self) -> Iterator[Frozen]:
        seen = set()
        for file in self._files:
            lists: dict[str, str] = {}
            for line in self._text(file).splitlines():
                if assignment := _CONSTANT_LIST.fullmatch(line):
                    lists[assignment[1]] = assignment[2]
                layer = _frozen(call, lists) if (call := _CALL.search(line)) else None
                if layer and layer.indices and (identity := tuple(layer.indices.values())) not in seen:
                    seen.add(identity)
                    yield layer


def _frozen(call: re.Match[str], lists: dict[str, str]) -> Frozen | None:
    cell, is_step, arguments = call.groups()
    name = cell.partition("_")[0]
    if is_step:  # the input and the state come first
        step = re.search(r"((?:, CONSTANTS\.c\d+){2})((?:, CONSTANTS\.c\d+){2}|(?:, None){2}|)\)", arguments)
        indices = _CONSTANT.findall(step[0]) if step else []
        return Frozen(name, Module({"cell": cell}), _named(indices, len(indices) == 4, 1, 1))
    if not (stack := _STACK_ARGUMENTS.search(arguments)):
        return None
    variable, has_biases, layers, bidirectional, batch_first = stack.groups()
    if attribute := re.fullmatch(r"self_(\w+?)__flat_weights\d*", variable):
        name = attribute[1]
    indices = _CONSTANT.findall(lists.get(variable, variable))
    named = _named(indices, has_biases == "True", int(layers), 2 if bidirectional == "True" else 1)
    return Frozen(name, Module({"cell": cell}, batch_first == "True"), named)


def _named(indices: list[str], has_biases: bool, layers: int, directions: int) -> dict[str, int]:
    kinds = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * has_biases]
    kinds += ["weight_hr"] * (len(indices) > len(kinds) * layers * directions)
    if len(indices) != len(kinds) * layers * directions:
        return {}
    names = [key(kind, layer, d) for layer in range(layers) for d in range(directions) for kind in kinds]
    return dict(zip(names, map(int, indices), strict=True))
