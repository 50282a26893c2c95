"""Weights from and to other frameworks: their files, their arrays and their live objects."""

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
