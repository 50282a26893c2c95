"""Recurrent layers for NumPy and CuPy, tied to no framework."""

import importlib
from typing import TYPE_CHECKING, Any

from cuprnn import cells, packing
from cuprnn._core.caches import MemoryInfo, clear_cache, memory_info
from cuprnn._errors import Error, OutOfMemory, TraceError, Unsupported
from cuprnn._public import claim_classes as _claim_classes
from cuprnn.cells import Cell
from cuprnn.functional import Explanation, State, Tape, Trace, backward, explain, forward, infer, step, trace
from cuprnn.packing import (
    PackedSequence,
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
    pad_sequence,
    unpad_sequence,
)
from cuprnn.spec import Spec
from cuprnn.stack import Stack
from cuprnn.weights import Weights, init

if TYPE_CHECKING:
    from cuprnn import convert, layers
    from cuprnn.convert import inspect, load, save

__version__ = "0.2.0"

__all__ = [
    "Cell",
    "Error",
    "Explanation",
    "MemoryInfo",
    "OutOfMemory",
    "PackedSequence",
    "Spec",
    "Stack",
    "State",
    "Tape",
    "Trace",
    "TraceError",
    "Unsupported",
    "Weights",
    "backward",
    "cells",
    "clear_cache",
    "convert",
    "explain",
    "forward",
    "infer",
    "init",
    "inspect",
    "layers",
    "load",
    "memory_info",
    "pack_padded_sequence",
    "pack_sequence",
    "packing",
    "pad_packed_sequence",
    "pad_sequence",
    "save",
    "step",
    "trace",
    "unpad_sequence",
]
_claim_classes(__name__)


def __getattr__(name: str) -> Any:
    """Load the larger parts on first use, to keep `import cuprnn` quick."""
    if name in ("convert", "layers", "torch", "jax"):
        return importlib.import_module(f"cuprnn.{name}")
    if name in ("inspect", "load", "save"):
        return getattr(importlib.import_module("cuprnn.convert"), name)
    raise AttributeError(f"module 'cuprnn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
