"""Weights from and to `torch.nn` modules."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cuprnn import _arrays
from cuprnn.cells import Cell
from cuprnn.convert._assemble import from_named
from cuprnn.convert._guards import require
from cuprnn.convert._layouts import to_arrays
from cuprnn.convert._layouts.torch import from_arrays
from cuprnn.spec import Spec
from cuprnn.weights import Weights


def from_torch(module: Any, *, device: str | None = None, **spec: Any) -> Weights:
    """A copy of the weights of a PyTorch layer, with weight norm and pruning applied.

    Args:
        module: `torch.nn.LSTM`, `GRU` or `RNN`, one of their cells, or the state dict of one.
        device: `None` is the module's.
        **spec: The fields of `Spec` that a state dict does not show, such as `cell="rnn_relu"`.
    """
    torch = require("torch", "from_torch", "torch")
    if isinstance(module, Mapping):
        tensors = dict(module)
    elif isinstance(module, torch.nn.Module):
        tensors, spec = _parameters(torch, module), _settings(module) | spec
    else:
        raise TypeError(f"module must be a torch.nn layer or its state dict; got {type(module).__name__}")
    if others := [name for name, tensor in tensors.items() if not isinstance(tensor, torch.Tensor)]:
        raise TypeError(f"{others[0]} must be a tensor; got {type(tensors[others[0]]).__name__}")
    arrays = {name: _on_host(torch, tensor) for name, tensor in tensors.items()}
    is_beyond_torch = isinstance(spec.get("cell"), Cell) or spec.get("ensemble")  # the arrays do not show it
    w = from_named(Spec(**spec), arrays) if is_beyond_torch else from_arrays(arrays, **spec)
    if device is None:
        device = next((str(tensor.device) for tensor in tensors.values() if tensor.is_cuda), "cpu")
    return w if device == "cpu" else w.to(device)


def to_torch(w: Weights, **options: Any) -> Any:
    """A `torch.nn.LSTM`, `GRU` or `RNN` with a copy of the weights, in their type and on their device.

    Args:
        w: The weights.
        **options: What the module takes besides its sizes: `batch_first`, `dropout` and `device`.

    Raises:
        Unsupported: `torch.nn` cannot express `w.spec`. The message names the fields.
    """
    arrays = to_arrays(w, "torch")
    torch, spec = require("torch", "to_torch", "torch"), w.spec
    device = options.pop("device", w.device)
    kind, _, nonlinearity = str(spec.cell).partition("_")
    extra = {"nonlinearity": nonlinearity} if nonlinearity else {}
    module = getattr(torch.nn, kind.upper())(
        spec.input_size,
        spec.hidden_size,
        spec.num_layers,
        bias=spec.bias != "none",
        bidirectional=spec.bidirectional,
        dtype=getattr(torch, w.dtype.name),
        device="meta",  # draws nothing from the caller's random generator
        **extra,
        **({"proj_size": spec.proj_size} if spec.proj_size else {}),
        **options,
    ).to_empty(device=device)
    wide = _arrays.accumulator(w.dtype)  # PyTorch takes no bfloat16 from NumPy
    module.load_state_dict({name: torch.from_numpy(array.astype(wide)) for name, array in arrays.items()})
    return module


def _parameters(torch: Any, module: Any) -> dict[str, Any]:
    """The state dict, with whatever `torch.nn.utils.parametrize` computes in place of its pieces."""
    tensors = {k: v for k, v in module.state_dict().items() if not k.startswith("parametrizations.")}
    with torch.no_grad():
        return tensors | {name: getattr(module, name) for name in getattr(module, "parametrizations", ())}


def _settings(module: Any) -> dict[str, Any]:
    """From the layer itself, which may lie in a wrapper such as `DataParallel`."""
    for layer in module.modules():
        if isinstance(getattr(layer, "spec", None), Spec):  # one of cuprnn.torch
            return dict(vars(layer.spec))
        if getattr(layer, "mode", None) == "RNN_RELU" or getattr(layer, "nonlinearity", None) == "relu":
            return {"cell": "rnn_relu"}
    return {}


def _on_host(torch: Any, tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy()).view(_arrays.as_dtype("bfloat16"))
    return np.asarray(tensor.numpy())
