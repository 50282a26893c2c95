"""cudnn.torch: the fields of a `cudnn.RNN`, whose `weight` is cuDNN's flat buffer with both biases."""

from collections.abc import Mapping
from typing import Any

from cuprnn._arguments import check_choice
from cuprnn._arrays import Array
from cuprnn.convert._assemble import Fields, refuse_unless, with_spec
from cuprnn.convert._layouts import cudnn
from cuprnn.convert._layouts._tables import Table, entry
from cuprnn.spec import variant
from cuprnn.weights import Weights

MODES = {"CUDNN_LSTM": "lstm", "CUDNN_GRU": "gru", "CUDNN_RNN_TANH": "rnn_tanh", "CUDNN_RNN_RELU": "rnn_relu"}
_SIZES = {"inputSize": "input_size", "hiddenSize": "hidden_size", "numLayers": "num_layers"}
_SWITCHES = {  # the field of Spec, and the module's words for False and True
    "bidirectional": ("bidirectional", ("CUDNN_UNIDIRECTIONAL", "CUDNN_BIDIRECTIONAL")),
    "inputMode": ("skip_input", ("CUDNN_LINEAR_INPUT", "CUDNN_SKIP_INPUT")),
}


def from_arrays(module: Table | Array, /, **spec: Any) -> Weights:
    """The module's fields, or its `weight` alone with the spec given in full."""
    if not isinstance(module, Mapping):
        return cudnn.from_arrays(module, **spec)
    return cudnn.from_arrays(entry(module, "weight"), **fields_of(module) | spec)


def fields_of(module: Table) -> Fields:
    """The fields of `Spec` that the module states. Its class says nothing: users change these freely."""
    check_choice("mode", entry(module, "mode"), tuple(MODES))
    fields: Fields = {"cell": MODES[module["mode"]]}
    for name, field in _SIZES.items():
        size = entry(module, name)
        fields[field] = int(size) if isinstance(size, float) and size.is_integer() else size  # Lua's numbers
    for name, (field, words) in _SWITCHES.items():
        word = module.get(name, words[False])
        check_choice(name, word, words)
        fields[field] = word == words[True]
    return fields


def to_arrays(w: Weights) -> dict[str, Any]:
    refuse_unless(w.spec, "cudnn.torch", ("num_layers", "bidirectional", "skip_input"))
    spec = variant(w.spec, bias="both")
    return {
        "weight": with_spec(w.to("cpu"), spec).flat,
        "mode": next(mode for mode, cell in MODES.items() if cell == spec.cell),
        "numDirections": spec.directions,
        **{name: getattr(spec, field) for name, field in _SIZES.items()},
        **{name: words[getattr(spec, field)] for name, (field, words) in _SWITCHES.items()},
    }
