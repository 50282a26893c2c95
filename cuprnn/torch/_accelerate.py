"""Turning a model's `torch.nn` layers into cuprnn's and back. Their class changes, and their objects stay."""

import collections
import itertools
import warnings
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from cuprnn._errors import Unsupported
from cuprnn.spec import Spec
from cuprnn.torch import _private
from cuprnn.torch._base import OWN_OPTIONS, RNNBase
from cuprnn.torch._cells import GRUCell, LSTMCell, RNNCell
from cuprnn.torch._layers import GRU, LSTM, RNN, Recurrent
from cuprnn.torch._memory import FLOAT_DTYPES
from cuprnn.torch._module import DERIVED, SPEC_FIELDS, FlatModule

Model = TypeVar("Model", bound=torch.nn.Module)

_OURS: dict[type, type[Any]] = {
    getattr(torch.nn, ours.__name__): ours for ours in (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell)
}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}
_ADDED = ("spec", *DERIVED, *OWN_OPTIONS)


def accelerate(model: Model) -> Model:
    """Turn the model's `torch.nn` recurrent layers and cells into cuprnn's, in place, and return it.

    The modules and their `Parameter` objects stay, so optimisers, hooks and state dicts go on. A subclass is
    left alone and named in a warning, since its own code may rely on `torch.nn`'s.
    """
    left = []
    for name, module in _modules(model):
        if isinstance(module, FlatModule) or not issubclass(type(module), tuple(_OURS)):
            continue
        if reason := _obstacle(module):
            left.append(f"{name} ({reason})")
            continue
        spec = _spec_of(module)
        _change_class(module, _OURS[_class_of(module)])
        for replaced in ("_flat_weights", "nonlinearity") if isinstance(module, RNNBase) else ():
            vars(module).pop(replaced, None)
        vars(module).update(OWN_OPTIONS if isinstance(module, RNNBase) else {"backend": "auto"})
        module._take_spec(spec)
        _separate(list(module.parameters(recurse=False)))
    if left:
        warnings.warn(f"accelerate left these as they are: {'; '.join(left)}", stacklevel=2)
    return model


def restore(model: Model) -> Model:
    """Turn the model's cuprnn layers and cells into `torch.nn`'s, in place, and return it.

    Raises:
        Unsupported: One has an option that `torch.nn` lacks. Nothing has been changed.
    """
    found = [(name, module) for name, module in _modules(model) if isinstance(module, FlatModule)]
    for name, module in found:
        if lacking := _lacking(module):
            raise Unsupported(f"{name} cannot become a module of torch.nn, which lacks {', '.join(lacking)}")
    for _, module in found:
        kind, _, nonlinearity = str(module.spec.cell).partition("_")
        _change_class(module, _THEIRS.get(_class_of(module)) or getattr(torch.nn, kind.upper()))
        for added in _ADDED:
            vars(module).pop(added, None)
        if nonlinearity:
            vars(module)["nonlinearity"] = nonlinearity
        if isinstance(module, torch.nn.RNNBase):
            module._init_flat_weights()
    return model


def _modules(model: Any) -> list[tuple[str, Any]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    return [(name or type(module).__name__, module) for name, module in model.named_modules()]


def _class_of(module: torch.nn.Module) -> type:
    return parametrize.type_before_parametrizations(module)


def _change_class(module: torch.nn.Module, new: type) -> None:
    if parametrize.is_parametrized(module):  # its properties lie in a class that PyTorch made for it
        new = type(f"Parametrized{new.__name__}", (new,), dict(vars(type(module))))
    module.__class__ = new


def _separate(parameters: list[torch.nn.Parameter]) -> None:
    """On a GPU `torch.nn` keeps a layer in one storage, all of which is saved with any one parameter.

    Memory that something else sees has to stay where it is.
    """
    by_storage = collections.defaultdict(list)
    for parameter in parameters:
        if type(parameter) is torch.nn.Parameter and not parameter.is_meta:
            by_storage[parameter.untyped_storage()].append(parameter)
    for storage, together in by_storage.items():
        is_private = storage.resizable() and not _private.is_sent(storage)
        if is_private and 1 < len(together) == _private.holders_of(storage) and _lie_apart(together):
            for parameter in together:
                with torch.inference_mode(parameter.is_inference()):
                    parameter.data = parameter.data.clone()


def _lie_apart(tensors: list[torch.nn.Parameter]) -> bool:
    """Those that overlap are tied to each other."""
    spans = sorted((each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors)
    in_order = all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
    return in_order and all(each.is_contiguous() for each in tensors)


def _obstacle(module: Any) -> str | None:
    if _class_of(module) not in _OURS:
        return f"{_class_of(module).__name__} is a subclass"
    if not (module.input_size and module.hidden_size):
        return "it has a size of 0"
    if "forward" in vars(module):
        return "its forward was replaced"
    if taken := [name for name in _ADDED if hasattr(module, name)]:
        return f"it has an attribute {taken[0]}"
    if others := {parameter.dtype for parameter in module.parameters(recurse=False)} - FLOAT_DTYPES.keys():
        return f"it is {others.pop()}"
    return None


def _spec_of(module: Any) -> Spec:
    sizes, bias = (module.input_size, module.hidden_size), bool(module.bias)
    if isinstance(module, torch.nn.RNNBase):
        fields: dict[str, Any] = {"bidirectional": bool(module.bidirectional), "proj_size": module.proj_size}
        return Spec(module.mode.lower(), *sizes, module.num_layers, bias=bias, **fields)
    if isinstance(module, torch.nn.RNNCell):
        return Spec(f"rnn_{module.nonlinearity}", *sizes, bias=bias)
    return Spec("lstm" if isinstance(module, torch.nn.LSTMCell) else "gru", *sizes, bias=bias)


def _lacking(module: Any) -> list[str]:
    spec, plain = module.spec, Spec("lstm", 1, 1)
    if _class_of(module) not in (*_THEIRS, Recurrent, RNNBase):
        return [f"the subclass {_class_of(module).__name__}"]
    if module._layout.is_own:
        return [f"the cell {spec.cell!r}"]
    shared = ("bidirectional", "proj_size") if isinstance(module, RNNBase) else ()
    fields = {name: getattr(spec, name) for name in SPEC_FIELDS if name not in shared}
    changed = {name: value for name, value in fields.items() if value != getattr(plain, name)}
    if changed.get("bias") == "none":
        del changed["bias"]
    for name, default in OWN_OPTIONS.items():
        if name != "backend" and getattr(module, name, default) != default:
            changed[name] = getattr(module, name)
    return [f"{name}={value!r}" for name, value in changed.items()]
