"""Weights from and to Keras layers."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from cuprnn._errors import Unsupported
from cuprnn.convert._formats.keras.calls import wired
from cuprnn.convert._formats.keras.config import Config
from cuprnn.convert._formats.keras.describe import MERGES, Cell, configured, hard_sigmoid_of, sides_of
from cuprnn.convert._found import Contents, Stored
from cuprnn.convert._guards import require
from cuprnn.convert._layouts import to_arrays
from cuprnn.convert._pick import pick
from cuprnn.convert._select import Choice
from cuprnn.spec import Spec, activations_of
from cuprnn.stack import Stack
from cuprnn.weights import Weights

if TYPE_CHECKING:
    from keras import KerasTensor, Layer


_CLASSES = {4: "LSTM", 3: "GRU", 1: "SimpleRNN"}


def from_keras(
    model: "Layer", layer: Choice = None, *, device: str = "cpu", **overrides: Any
) -> Weights | Stack:
    """A copy of the weights of a layer of Keras 2 or 3.

    Args:
        model: `LSTM`, `GRU`, `SimpleRNN`, `RNN` or `Bidirectional`, or a model that holds such layers.
        layer: As in `load`.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`.
        **overrides: Fields of `Spec` that replace what the layer says.

    Raises:
        Unsupported: The layer does something that `Spec` cannot express.
    """
    if not hasattr(model, "get_weights"):
        raise TypeError(f"model must be a Keras layer or model; got {type(model).__name__}")
    layers, skipped, version = [], {}, None
    for name, live, config in _recurrent_layers(model, ()):
        if not config.is_standard:
            skipped[name] = config.refusal
            continue
        if not (weights := [Stored.of(array) for array in live.get_weights()]):
            raise ValueError(f"layer {name!r} has no weights yet; call it on an input, or build it, first")
        arrays = iter(weights)
        cells = [Cell(list(itertools.islice(arrays, cell.array_count))) for cell in config.all_cells()]
        version = sys.modules[type(live).__module__.partition(".")[0]].__version__
        layers += configured(name, config, sides_of(config, cells), version)
    contents = wired(Contents(layers, {}, skipped), Config.parse(_entry(model)), version)
    return pick(contents, layer, overrides).weights.to(device)


def to_keras(w: Weights, **options: Any) -> "Layer":
    """A built Keras 3 layer with a copy of the weights, or a `Sequential` of them for a stack.

    It takes x as (B, T, I). For `reverse=True` it returns y flipped in time, as `go_backwards` does.

    Args:
        w: The weights.
        **options: What the top layer takes besides its function, such as `return_sequences=False`.

    Raises:
        Unsupported: Keras cannot express `w.spec`. The message names the fields.
    """
    arrays, spec = to_arrays(w, "keras"), w.spec
    keras = require("keras", "to_keras", "keras")
    top = spec.num_layers - 1
    layers = [_layer(keras, spec, n, w.dtype.name, options if n == top else {}) for n in range(top + 1)]
    model = keras.Sequential(layers) if top else layers[0]
    model.build((None, None, spec.input_size))
    model.set_weights(arrays)
    if model.get_weights()[0].dtype.itemsize < w.dtype.itemsize:
        raise Unsupported(
            f"Keras cannot express dtype={w.dtype.name!r} as its back end is set up; use w.to()"
        )
    return model


def _layer(keras: ModuleType, spec: Spec, index: int, dtype: str, options: dict[str, Any]) -> "Layer":
    activation, gate = (_activation(keras, name) for name in activations_of(spec))
    settings = {"activation": activation, "use_bias": spec.bias != "none", "dtype": dtype}
    settings |= {"recurrent_activation": gate} if spec.num_gates > 1 else {}
    settings |= {"reset_after": spec.reset_after} if spec.cell == "gru" else {}
    settings |= {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}  # no QR in half types
    # The bottom layer flips time for those above it too.
    settings |= {"go_backwards": spec.reverse and index == 0}
    kind = getattr(keras.layers, _CLASSES[spec.num_gates])
    layer = kind(spec.hidden_size, **settings, **({"return_sequences": True} | options))
    if not spec.bidirectional:
        return layer
    mode = next(mode for mode, merge in MERGES.items() if merge == spec.layer_merge(index))
    return keras.layers.Bidirectional(layer, merge_mode=mode, dtype=dtype, name=options.get("name"))


def _activation(keras: ModuleType, name: str) -> object:
    if not name.startswith("hard_sigmoid"):
        return "linear" if name == "identity" else name
    if name == hard_sigmoid_of(keras.__version__):
        return "hard_sigmoid"

    def hard_sigmoid_5(x: "KerasTensor") -> "KerasTensor":
        return keras.ops.clip(x / 5 + 0.5, 0, 1)

    return keras.saving.register_keras_serializable("cuprnn")(hard_sigmoid_5)


def _recurrent_layers(live: "Layer", above: tuple[str, ...]) -> Iterator[tuple[str, "Layer", Config]]:
    """The recurrent layers at or below `live`, named as in a file."""
    if hasattr(live, "go_backwards") or hasattr(live, "forward_layer"):
        yield "/".join(above or [live.name]), live, Config.parse(_entry(live))
        return
    for inner in getattr(live, "layers", [live.layer] if hasattr(live, "layer") else []):
        yield from _recurrent_layers(inner, (*above, inner.name))


def _entry(live: "Layer") -> dict[str, object]:
    """The layer as a file describes it. One of the user's may lack `get_config`, but needs only a name."""
    kind, config = type(live).__name__, {"name": live.name}
    if kind == "Sequential":
        config["layers"] = list(map(_entry, live.layers))
    else:
        with contextlib.suppress(NotImplementedError, TypeError):
            config |= live.get_config()
    return {"class_name": kind, "module": type(live).__module__, "config": config}
