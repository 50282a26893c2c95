"""What a reader finds in a file: recurrent layers and other arrays, neither read until asked for."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from cuprnn._arrays import Array, DType
from cuprnn.convert._wiring import Wiring
from cuprnn.spec import Spec
from cuprnn.weights import Weights


@dataclass(frozen=True)
class LayerInfo:
    """A recurrent layer in a file.

    Attributes:
        name: What `load` takes as `layer`.
        spec: The function that the layer computes.
        dtype: The type of its weights in the file.
        assumed: The fields of `spec` that the file does not settle, each with the reason.
        unsupported: What the layer does that a `Spec` cannot say, each with the reason. `load`
            refuses such a layer, unless the key is a field of `Spec` and is overridden.
        notes: How the original layer was called, where that differs from cuprnn's way.
        aliases: Other names that `load` takes for it.
        wiring: What feeds it and what lies around it, as far as the file shows.
    """

    name: str
    spec: Spec
    dtype: DType
    _: KW_ONLY
    assumed: Mapping[str, str] = field(default_factory=dict)
    unsupported: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    wiring: Wiring = field(default_factory=Wiring)


class Stored(NamedTuple):
    """An array that is described now and read later."""

    shape: tuple[int, ...]
    dtype: DType
    read: Callable[[], Array]

    @classmethod
    def of(cls, array: Array) -> "Stored":
        return cls(array.shape, array.dtype, lambda: array)


def dtype_named(name: str) -> DType:
    """NumPy's type of that name. ml_dtypes adds the newer floats, but is slow to import."""
    if name.startswith(("bfloat", "float8")):
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


class Found(NamedTuple):
    """A layer, and the call that reads its weights: on the CPU, with `info.spec` as their spec."""

    info: LayerInfo
    read: Callable[[], Weights]


class Contents(NamedTuple):
    """The recurrent layers in the model's order, and the arrays that belong to none of them.

    `skipped` says, by name, why something that looks recurrent is not among the layers.
    `absence` gives a cause and a next step, should there be no layer at all. `format` is what people call
    the file, where the reader knows better than its own name. `is_stack` says that the layers were saved as a
    `Stack`, and stay one even if they are alike.
    """

    layers: Sequence[Found]
    tensors: Mapping[str, Callable[[], np.ndarray]]
    skipped: Mapping[str, str] = MappingProxyType({})
    absence: str = ""
    format: str = ""
    is_stack: bool = False
