"""Weights from and to `torch.nn` modules."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from cuprnn import _arrays
from cuprnn._errors import Unsupported
from cuprnn.cells import Cell
from cuprnn.convert._assemble import Fields, from_named
from cuprnn.convert._guards import require
from cuprnn.convert._layouts import from_arrays, to_arrays
from cuprnn.convert._state_dict import Module
from cuprnn.spec import Spec, variant
from cuprnn.stack import refuse_stack
from cuprnn.weights import Weights

if TYPE_CHECKING:
    import torch


def from_torch(
    module: "torch.nn.Module | Mapping[str, torch.Tensor]", *, device: str | None = None, **spec: Any
) -> Weights:
    """A copy of the weights of a PyTorch layer, with weight norm and pruning applied.

    Args:
        module: `torch.nn.LSTM`, `GRU` or `RNN`, one of their cells, or the state dict of one.
        device: `None` is the module's.
        **spec: The fields of `Spec` that a state dict does not show, such as `cell="rnn_relu"`.

    Raises:
        Unsupported: The module has `zoneout`, which changes its results and is no part of the weights.
    """
    require("torch", "from_torch", "torch")
    import torch

    if not isinstance(module, Mapping | torch.nn.Module):
        raise TypeError(f"module must be a torch.nn layer or its state dict; got {type(module).__name__}")
    layer = None if isinstance(module, Mapping) else _only_layer(module)
    own = getattr(layer, "spec", None)  # a module of cuprnn.torch has one
    if isinstance(own, Spec) and (zoneout := getattr(layer, "zoneout", 0)):
        raise Unsupported(
            f"weights cannot express zoneout={zoneout}, which this module has. "
            f"Take module.to_weights(), and pass zoneout={zoneout} to each call"
        )
    if layer is None:
        stored = module if isinstance(module, Mapping) else module.state_dict()
        tensors, spec = dict(stored), spec if isinstance(spec.get("cell"), Cell) else _recorded(stored) | spec
    else:
        tensors = current_tensors(layer)
    if others := [name for name, tensor in tensors.items() if not isinstance(tensor, torch.Tensor)]:
        raise TypeError(f"{others[0]} must be a tensor; got {type(tensors[others[0]]).__name__}")
    arrays = {name: _on_host(tensor) for name, tensor in tensors.items()}
    if isinstance(own, Spec):
        suffix = "_l0" if isinstance(layer, torch.nn.RNNCellBase) else ""
        named = {name + suffix * (name not in ("h0", "c0")): array for name, array in arrays.items()}
        w = from_named(variant(own, **spec), named)
    elif isinstance(spec.get("cell"), Cell) or spec.get("ensemble"):  # the arrays do not show it
        w = from_named(Spec(**spec), arrays)
    else:
        w = from_arrays("torch", arrays, **_plain_cell(layer) | spec)
    if device is None:
        device = next((str(tensor.device) for tensor in tensors.values() if tensor.is_cuda), "cpu")
    return w if device == "cpu" else w.to(device)


def to_torch(w: Weights, **options: Any) -> "torch.nn.RNNBase":
    """A `torch.nn.LSTM`, `GRU` or `RNN` with a copy of the weights, in their type and on their device.

    Args:
        w: The weights.
        **options: What the module takes besides its sizes: `batch_first`, `dropout` and `device`.

    Raises:
        Unsupported: `torch.nn` cannot express `w.spec`. The message names the fields.
    """
    refuse_stack(w, "cuprnn.convert.to_torch")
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


def current_tensors(layer: "torch.nn.Module") -> "dict[str, torch.Tensor]":
    """A layer's state dict, with each weight that PyTorch computes in place of its pieces.

    Pruning and the older norms keep their result in an attribute, which is as old as the last call.
    """
    import torch
    from torch.nn.utils.prune import BasePruningMethod
    from torch.nn.utils.spectral_norm import SpectralNorm
    from torch.nn.utils.weight_norm import WeightNorm

    stored = {k: v for k, v in layer.state_dict().items() if not k.startswith("parametrizations.")}
    with torch.no_grad():
        stored |= {name: getattr(layer, name) for name in getattr(layer, "parametrizations", ())}
        found: Any = SimpleNamespace(**stored, training=False)
        # A later hook computes an earlier one's piece.
        for hook in reversed(layer._forward_pre_hooks.values()):
            if isinstance(hook, BasePruningMethod | SpectralNorm | WeightNorm):
                hook(found, ())
                name = hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name
                for piece in ("orig", "mask", "g", "u", "v"):
                    vars(found).pop(f"{name}_{piece}", None)
    del found.training
    for group, child in layer.named_children():  # an inner cell's parameters
        if group != "parametrizations":
            for name in child.state_dict():
                vars(found).pop(f"{group}.{name}", None)
            vars(found).update({f"{group}.{name}": each for name, each in current_tensors(child).items()})
    return vars(found)


def _only_layer(module: "torch.nn.Module") -> "torch.nn.Module | None":
    """The layer itself, which may lie in a wrapper such as `DataParallel`, or `None` if there is more."""
    from torch.nn import RNNBase, RNNCellBase

    layers = [each for each in module.modules() if isinstance(each, RNNBase | RNNCellBase)]
    return layers[0] if len(layers) == 1 and len(layers[0].state_dict()) == len(module.state_dict()) else None


def _recorded(state_dict: Mapping[str, object]) -> Fields:
    """What a module of `cuprnn.torch` has left in its state dict."""
    entries = getattr(state_dict, "_metadata", {}).values()
    modules = [Module.of_cuprnn(entry["cuprnn"]) for entry in entries if "cuprnn" in entry]
    if len(modules) == 1 and modules[0].refusal:
        raise Unsupported(f"the state dict does not hold the whole module: {modules[0].refusal}")
    return modules[0].fields if len(modules) == 1 else {}


def _plain_cell(layer: object) -> dict[str, str]:
    """A plain RNN's activation, from the attribute that its call reads."""
    name = getattr(layer, "mode", f"rnn_{getattr(layer, 'nonlinearity', None)}").lower()
    return {"cell": name} if name in ("rnn_tanh", "rnn_relu") else {}


def _on_host(tensor: "torch.Tensor") -> np.ndarray:
    import torch

    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy()).view(_arrays.as_dtype("bfloat16"))
    return np.asarray(tensor.numpy())
