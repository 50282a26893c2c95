"""The source text in a TorchScript archive, and the settings that it gives a module."""

import functools
import re

from cuprnn.convert._formats.named import Module
from cuprnn.convert._source import Archive

_CALL = re.compile(r"torch\.(lstm|gru|rnn_tanh|rnn_relu)(_cell)?\(")


class Code:
    def __init__(self, archive: Archive, root: str) -> None:
        self._archive, self._folder, self._files = archive, f"{root}/code/", set(archive.names)
        self.text = functools.cache(self._read)

    def _read(self, path: str) -> str:
        file = f"{self._folder}{path.replace('.', '/')}.py"
        return self._archive.read_metadata(file).decode(errors="replace") if file in self._files else ""

    def module(self, class_name: str) -> Module:
        """Scripting keeps a module's settings as constants. Tracing leaves only the calls."""
        path, _, name = class_name.rpartition(".")
        body = self.text(path).partition(f"class {name}(")[2].partition("\nclass ")[0]
        setting = re.search(r'(?:mode|nonlinearity) : Final\[str\] = "(?:RNN_)?(?i:(relu|tanh))"', body)
        cells = {f"rnn_{setting[1].lower()}"} if setting else {call[1] for call in _CALL.finditer(body)}
        if not cells and name == "RNNCell" and path.startswith("__torch__.torch.nn."):
            cells = {f"rnn_{function}" for function in re.findall(r"torch\.(relu|tanh)_?\(", body)}
        batch_first = "batch_first : Final[bool] = True" in body
        return Module({"cell": cells.pop()} if len(cells) == 1 else {}, batch_first)
