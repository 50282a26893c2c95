"""Weights from and to other frameworks: their files, their arrays and their live objects.

A reader turns a file into `Contents`: its layers, each a `Found` that describes itself at once and reads its
weights when asked. `load` picks among those, applies the caller's fields, and joins them.

| files | job |
|---|---|
| `_load.py`, `_save.py`, `_proof.py`, `_run/` | the public functions, and what the commands add |
| `_select.py`, `_pick.py` | the caller's choice of layers and fields; the model that they make |
| `_formats/`, `_live/` | each format's reader or writer; each framework's live objects |
| `_layouts/`, `_gates.py` | how each framework arranges its arrays |
| `_state_dict.py`, `_reparametrised.py`, `_flax_tree.py` | the layers among PyTorch's and Flax's names |
| `_network.py`, `_clues.py` | how a model calls its layers: from its calls, or from weights alone |
| `_found.py`, `_wiring.py`, `_combine.py`, `_assemble.py` | describing, joining and filling layers |
| `_source.py`, `_paths.py`, `_guards.py` | reading a file that may be damaged |
"""

import importlib
from typing import TYPE_CHECKING, Any

from cuprnn.convert._found import LayerInfo
from cuprnn.convert._gates import reorder_gates
from cuprnn.convert._guards import FileError
from cuprnn.convert._layouts import from_arrays, to_arrays
from cuprnn.convert._load import AssumptionWarning, inspect, load, tensors
from cuprnn.convert._save import save
from cuprnn.convert._wiring import Wiring

if TYPE_CHECKING:
    from cuprnn.convert._live.flax import from_flax, to_flax
    from cuprnn.convert._live.keras import from_keras, to_keras
    from cuprnn.convert._live.torch import from_torch, to_torch

__all__ = [
    "AssumptionWarning",
    "FileError",
    "LayerInfo",
    "Wiring",
    "from_arrays",
    "from_flax",
    "from_keras",
    "from_torch",
    "inspect",
    "load",
    "reorder_gates",
    "save",
    "tensors",
    "to_arrays",
    "to_flax",
    "to_keras",
    "to_torch",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}._live.{name.partition('_')[2]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
