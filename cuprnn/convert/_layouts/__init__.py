"""How each framework arranges its arrays. One module per layout, with `from_arrays` and `to_arrays`."""

import importlib
from types import ModuleType
from typing import Any

from cuprnn._arguments import check_choice
from cuprnn.convert._select import PLAIN_CELLS, check_fields, repair
from cuprnn.weights import Weights

LAYOUTS = ("cudnn", "torch", "keras", "onnx", "flax", "dl4j", "cudnn.torch", "torch-rnn", "flux", "tmva")
_KNOW_THE_CELL = ("cudnn.torch", "torch-rnn", "tmva")


def from_arrays(layout: str, /, *arrays: Any, **spec: Any) -> Weights:
    """Weights from arrays as another framework holds them, on the device of the arrays.

    Args:
        layout: `"cudnn"`, `"torch"`, `"keras"`, `"onnx"`, `"flax"`, `"dl4j"`, `"cudnn.torch"`,
            `"torch-rnn"`, `"flux"` or `"tmva"`.
        *arrays: What `to_arrays` gives for that layout.
        **spec: The fields of `Spec` that the arrays do not show. A plain RNN needs its `cell` or
            `activation`, where its framework offers a choice.
    """
    check_fields(spec)
    w: Weights = _module(layout).from_arrays(*arrays, **spec)
    if w.spec.cell in PLAIN_CELLS and layout not in _KNOW_THE_CELL and not {"cell", "activation"} & set(spec):
        raise ValueError(f"a plain RNN's arrays do not show its activation. {repair(w.spec, 'cell')}")
    return w


def to_arrays(w: Weights, layout: str, **options: Any) -> Any:
    """NumPy copies of the weights, arranged as another framework holds them.

    Raises:
        Unsupported: The layout cannot express `w.spec`. The message names the fields.
    """
    if not isinstance(w, Weights):
        raise TypeError(f"w must be cuprnn.Weights, such as one of a Stack's parts; got {type(w).__name__}")
    return _module(layout).to_arrays(w, **options)


def _module(layout: str) -> ModuleType:
    check_choice("layout", layout, LAYOUTS)
    return importlib.import_module(f"{__name__}.{layout.replace('.', '_').replace('-', '_')}")
