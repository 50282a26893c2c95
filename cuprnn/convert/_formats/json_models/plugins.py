"""The JSON of audio plug-ins: GuitarML, RTNeural and Neural Amp Modeler. All compute in float32."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from cuprnn.convert._assemble import Part, assemble
from cuprnn.convert._clues import module_of
from cuprnn.convert._formats.keras.describe import Cell, guessed
from cuprnn.convert._found import Contents, Found, Stored
from cuprnn.convert._guards import Damaged, check_depth
from cuprnn.convert._layouts.keras import fits
from cuprnn.convert._network import in_sequence
from cuprnn.convert._state_dict import layers_among
from cuprnn.convert._wiring import Other, Wiring
from cuprnn.spec import Spec

_DTYPE = np.dtype("float32")
_SKIP = Other("", "a sum with the model's input")
_SMART_AMP_PRO = "SmartAmpPro leaves out the recurrent kernel; use the .h5 file that its training wrote"
_UNKNOWN_TYPE = "it has a cell's arrays, but RTNeural's file does not say which layer; use the Keras model"


def state_dict(model: Mapping[str, Any]) -> Contents:
    """PyTorch's arrays as nested lists: GuitarML's under `state_dict`, RTNeural's at the top."""
    contents = layers_among(dict(_arrays(model.get("state_dict", model), "", 0)))
    match model:
        case {"model_data": dict() as settings}:
            if len(contents.layers) == 1:  # its one model is a recurrent module, and then the rest
                rest = [Other(name, "") for name in dict.fromkeys(map(module_of, contents.tensors))]
                members: list[Found | Other] = [
                    *contents.layers,
                    *rest,
                    *[_SKIP] * bool(settings.get("skip")),
                ]
                contents = contents._replace(layers=in_sequence(members))
            return contents._replace(format="GuitarML")
        case {"lstm": {"kernel:0": _}, "conv1d_stride": _}:
            return contents._replace(skipped={"lstm": _SMART_AMP_PRO}, format="GuitarML")
    return contents


def rtneural(model: Mapping[str, Any]) -> Contents:
    layers, tensors, skipped = list[Found | Other](), dict[str, Callable[[], np.ndarray]](), {}
    for index, layer in enumerate(model["layers"]):
        if not isinstance(layer.get("type"), str):
            raise Damaged(f"layer {index} has no type")
        kind = layer["type"].lower()
        name = f"{kind}_{index}"
        arrays = [Stored.of(_array(values, name)) for values in layer.get("weights") or []]
        if kind in ("lstm", "gru"):
            layers.append(_rtneural_layer(name, kind, Cell(arrays), layer.get("activation")))
            continue
        layers.append(Other(name, kind))
        if fits([array.shape for array in arrays[:3]]):
            skipped[name] = _UNKNOWN_TYPE
        tensors |= {f"{name}/{position}": array.read for position, array in enumerate(arrays)}
    return Contents(in_sequence(layers + [_SKIP] * bool(model.get("in_skip"))), tensors, skipped)


def neural_amp_modeler(model: Mapping[str, object]) -> Contents:
    """One model, or those that it contains."""
    layers, tensors = [], dict[str, Callable[[], np.ndarray]]()
    for prefix, inner in _amp_models(model, "", 0):
        vector = _array(inner["weights"], f"{prefix}weights")
        if inner["architecture"].upper() in ("LSTM", "CATLSTM"):
            layer, arrays = _amp_lstm(f"{prefix}lstm", inner["config"], vector)
            layers.append(layer)
        else:
            arrays = {"weights": vector} if vector.size else {}
        tensors |= {prefix + name: Stored.of(array).read for name, array in arrays.items()}
    absence = (
        f"Its architecture is {model['architecture']}, which is not recurrent; use a capture made as an LSTM"
    )
    return Contents(layers, tensors, absence=absence)


def _array(values: object, name: str) -> np.ndarray:
    try:
        array = np.array(values)
    except ValueError:
        raise Damaged(f"the rows of {name} differ in length") from None
    if array.dtype.kind not in "fiu":
        raise Damaged(f"{name} holds something other than numbers")
    with np.errstate(over="raise"):
        return array.astype(_DTYPE)


def _arrays(tree: Mapping[str, object], prefix: str, depth: int) -> Iterator[tuple[str, Stored]]:
    check_depth(depth)
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _arrays(value, f"{prefix}{key}.", depth + 1)
        elif isinstance(value, list):
            try:
                yield prefix + key, Stored.of(_array(value, prefix + key))
            except Damaged:
                if "weight" in key or "bias" in key:  # other lists are labels and the like
                    raise


def _rtneural_layer(name: str, kind: str, cell: Cell, activation: str | None) -> Found:
    found = guessed(name, [[cell]], None)[0] if cell.is_whole else None
    if found is None or found.spec.cell != kind:
        raise Damaged(f"the arrays of layer {name!r}, {cell.shapes}, are not those of Keras's {kind.upper()}")
    activation = (activation or "tanh").lower()
    doubt = f"the file says {activation!r}, but RTNeural runs every recurrent layer with tanh. Pass either"
    return found.amended(assumed={}, unsupported={} if activation == "tanh" else {"activation": doubt})


def _amp_models(value: Any, prefix: str, depth: int) -> Iterator[tuple[str, Mapping[str, Any]]]:
    check_depth(depth)
    match value:
        case {"architecture": str(), "weights": list()}:
            yield prefix, value
            yield from _amp_models(value.get("config"), prefix, depth + 1)
        case dict() | list():
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _amp_models(inner, f"{prefix}{key}.", depth + 1)


def _amp_lstm(
    name: str, config: Mapping[str, Any], vector: np.ndarray
) -> tuple[Found, dict[str, np.ndarray]]:
    """Per layer, both matrices side by side, one bias, h0 and c0. The head's weight and bias follow."""
    sizes = [config.get("input_size", 1), config["hidden_size"], config.get("num_layers", 1)]
    sizes.append(config.get("out_channels", 1))
    if not all(isinstance(n, int | float) and n >= 1 and n % 1 == 0 for n in sizes):
        raise Damaged(f"the sizes in its configuration must be whole numbers above 0; got {sizes}")
    inputs, size, depth, outputs = map(int, sizes)
    needed = 4 * size * (inputs - size) + depth * size * (8 * size + 6) + outputs * (size + 1)
    if vector.shape != (needed,):
        raise Damaged(f"it has {vector.size:,} weights where its configuration calls for {needed:,}")
    spec = Spec("lstm", inputs, size, depth, bias="input", learned_state=True)
    shapes: list[tuple[int, ...]] = []
    for layer in range(depth):
        shapes += [(4 * size, spec.layer_input_size(layer) + size), (4 * size,), (size,), (size,)]
    shapes += [(outputs, size), (outputs,)]
    pieces = np.split(vector, list(itertools.accumulate(map(math.prod, shapes))))
    *arrays, weight, bias = (piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=False))
    parts: list[Part] = [
        {"weight_ih": matrix[:, :-size], "weight_hh": matrix[:, -size:], "bias_ih": b, "h0": h, "c0": c}
        for matrix, b, h, c in zip(*(arrays[start::4] for start in range(4)), strict=True)
    ]
    found = Found(
        name,
        spec,
        _DTYPE,
        lambda: assemble(spec, parts),
        wiring=Wiring(sources=(), after=(Other("head", "Linear"),)),
    )
    return found, {"head.weight": weight, "head.bias": bias}
