"""What a reader finds in a file: recurrent layers and other arrays, neither read until asked for."""

import collections
import dataclasses
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from cuprnn._arrays import Array, DType
from cuprnn.convert._assemble import with_spec
from cuprnn.convert._wiring import Wiring
from cuprnn.spec import Spec, variant
from cuprnn.weights import Weights

_NOTHING: Mapping[str, str] = MappingProxyType({})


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


@dataclass(frozen=True)
class Found(LayerInfo):
    """A layer, with the call that reads its weights. Changing its description leaves that call alone."""

    read: Callable[[], Weights]

    def weights(self) -> Weights:
        return with_spec(self.read(), self.spec)

    def info(self) -> LayerInfo:
        """What `inspect` gives, which outlives the open file."""
        return LayerInfo(**{name: value for name, value in vars(self).items() if name != "read"})

    def amended(self, **changes: Any) -> "Found":
        return dataclasses.replace(self, **changes)

    def adding(
        self, *notes: str, assumed: Mapping[str, str] = _NOTHING, unsupported: Mapping[str, str] = _NOTHING
    ) -> "Found":
        return self.amended(
            notes=(*self.notes, *notes),
            assumed={**self.assumed, **assumed},
            unsupported={**self.unsupported, **unsupported},
        )

    def respecified(self, **fields: object) -> "Found":
        """With these fields of `Spec`, which are then no longer assumed."""
        assumed = {name: why for name, why in self.assumed.items() if name not in fields}
        return self.amended(spec=variant(self.spec, **fields), assumed=assumed)

    def rewired(self, **fields: Any) -> "Found":
        """With these fields of `Wiring`."""
        return self.amended(wiring=dataclasses.replace(self.wiring, **fields))


class Contents(NamedTuple):
    """The recurrent layers in the model's order, and the arrays that belong to none of them.

    `skipped` says, by name, why something that looks recurrent is not among the layers.
    `absence` gives a cause and a next step, should there be no layer at all. `format` is what people call
    the file, where the reader knows better than its own name. `is_stack` says that the layers were saved as a
    `Stack`, and stay one even if they are alike.
    """

    layers: Sequence[Found]
    tensors: Mapping[str, Callable[[], np.ndarray]]
    skipped: Mapping[str, str] = _NOTHING
    absence: str = ""
    format: str = ""
    is_stack: bool = False


def distinct(names: Iterable[str]) -> Iterator[str]:
    """A name that comes again gets `#2`, `#3` and so on."""
    seen = collections.Counter[str]()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}"
