"""Torch7: `.t7` files that hold the recurrent modules of cudnn.torch or of torch-rnn."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from cuprnn._layout import layout_of
from cuprnn.convert._assemble import weights_dtype
from cuprnn.convert._formats.torch7.serial import Table, Tensor, parse
from cuprnn.convert._found import Contents, Found
from cuprnn.convert._guards import MAX_METADATA, Budget, Damaged, check_expansion
from cuprnn.convert._layouts import cudnn_torch, torch_rnn
from cuprnn.convert._network import Network, unknown
from cuprnn.convert._source import Source
from cuprnn.convert._wiring import Mask, Other, Wiring
from cuprnn.spec import Spec
from cuprnn.weights import Weights

# Element-Research's SeqLSTM is torch-rnn's LSTM under another name. Its nn.LSTM is not, and has no weight.
_TORCH_RNN = {"nn.LSTM": "lstm", "nn.SeqLSTM": "lstm", "nn.VanillaRNN": "rnn_tanh"}
_OTHER_RECURRENT = re.compile(r"nn\.\w*(LSTMP?|GRU|Recurrent)")
_SCRATCH = re.compile(r"grad[A-Z_].*|_?output|_input|f(grad)?[iI]nput")
_SEQUENTIAL = "nn.Sequential"


def read(source: Source) -> Contents:
    layers, skipped, names = dict[Table, Found](), {}, dict[Table, str]()
    tensors: dict[Tensor, str] = {}
    for name, value in _walk(parse(source)):
        if isinstance(value, Tensor):
            tensors.setdefault(value, name)
            continue
        names[value] = name
        if _is_cudnn(value):
            layers[value] = _cudnn_layer(name or value.kind, value.fields)
        elif _is_torch_rnn(value):
            layers[value] = _torch_rnn_layer(name or value.kind, value)
        elif _OTHER_RECURRENT.fullmatch(value.kind):
            skipped[name or value.kind] = f"this {value.kind} is from neither cudnn.torch nor torch-rnn"
    total = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)

    def read_tensor(tensor: Tensor) -> np.ndarray:
        check_expansion(total, source.size, "its tensors")  # views may overlap without bound
        return tensor.read()

    arrays = {name or "tensor": partial(read_tensor, tensor) for tensor, name in tensors.items()}
    return Contents(_wired(layers, names), arrays, skipped)


def _wired(layers: Mapping[Table, Found], names: Mapping[Table, str]) -> list[Found]:
    """Only `nn.Sequential` is followed. To the modules around it, any other container is one module."""
    network, followed = Network(layers), set[Table]()
    for root in names:
        x, waiting = unknown(), [root] if root.kind == _SEQUENTIAL and root not in followed else []
        while waiting:
            module = waiting.pop()
            if module.kind == _SEQUENTIAL and module not in followed:
                followed.add(module)
                waiting += reversed(_modules(module))
            elif module in layers:
                x = network.recurrent(module, x)
            elif not _does_nothing(module):
                x = network.other(Other(names.get(module, ""), module.kind), [x])
    return network.wired()


def _modules(container: Table) -> list[Table]:
    listed = container.fields.get("modules")
    members = _children(listed) if isinstance(listed, Table) else []
    return [each for _, each in members if isinstance(each, Table)]


def _does_nothing(module: Table) -> bool:
    for _ in range(2):  # Element-Research's wrappers apply a module to each step
        if module.kind in ("nn.Sequencer", "nn.Recursor") and len(inner := _modules(module)) == 1:
            module = inner[0]
    if module.kind == "nn.Dropout":  # its first version scales at inference
        return bool(module.fields.get("v2")) and not module.fields.get("stochastic_inference")
    return module.kind in ("nn.Identity", "nn.Contiguous", "nn.Copy")


def _is_cudnn(table: Table) -> bool:
    return table.fields.get("mode") in cudnn_torch.MODES and "hiddenSize" in table.fields


def _is_torch_rnn(table: Table) -> bool:
    return table.kind in _TORCH_RNN and "weight" in table.fields and "weightO" not in table.fields


def _walk(root: object) -> Iterator[tuple[str, Table | Tensor]]:
    """Each table once, and the tensors outside recurrent modules, under their paths in the model's order."""
    stack, seen, letters = [("", root)], set(), Budget(MAX_METADATA)
    while stack:
        name, value = stack.pop()
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, Table) and value not in seen:
            seen.add(value)
            yield name, value
            if not _is_cudnn(value) and not _is_torch_rnn(value):
                for label, child in reversed(_children(value)):
                    letters.spend(len(name) + len(label))
                    stack.append((f"{name}.{label}" if name else label, child))


def _children(table: Table) -> list[tuple[str, Table | Tensor]]:
    """Lua writes a table in no set order. Containers come first here: they hold modules in the order run."""
    ranked = []
    for key, value in table.fields.items():
        if not isinstance(value, Table | Tensor):
            continue
        if isinstance(key, float):
            ranked.append(((1, key, ""), f"{key:.15g}", value))
        elif not isinstance(key, str):
            ranked.append(((4, 0.0, ""), f"key{len(ranked)}", value))
        elif not _SCRATCH.fullmatch(key):
            is_container = isinstance(value, Table) and "modules" in value.fields
            ranked.append(((0 if key == "modules" else 2 if is_container else 3, 0.0, key), key, value))
    return [(label, value) for _, label, value in sorted(ranked, key=lambda entry: entry[0])]


def _tensor(name: str, fields: dict[Any, Any], key: str) -> Tensor:
    if not isinstance(tensor := fields.get(key), Tensor):
        raise Damaged(f"the module {name} has no {key}")
    return tensor


def _notes(stateful: object) -> tuple[str, ...]:
    return ("the state is carried from one call to the next",) * bool(stateful)


def _cudnn_layer(name: str, fields: dict[Any, Any]) -> Found:
    weight, spec = _tensor(name, fields, "weight"), Spec(**cudnn_torch.fields_of(fields))
    if fields.get("numDirections", spec.directions) != spec.directions:
        raise Damaged(f"numDirections and bidirectional disagree in the module {name}")
    if (size := math.prod(weight.shape)) != layout_of(spec).size:
        raise Damaged(f"the module {name} has {size:,} weights, but {spec} needs {layout_of(spec).size:,}")
    notes = _notes(fields.get("rememberStates"))
    wiring = Wiring(axes="BTI" if fields.get("batchFirst") else "TBI")
    return Found(
        name,
        spec,
        weights_dtype(weight.dtype),
        lambda: cudnn_torch.from_arrays(weight.read().reshape(-1), **vars(spec)),
        notes=notes,
        wiring=wiring,
    )


def _torch_rnn_layer(name: str, module: Table) -> Found:
    fields, cell = module.fields, _TORCH_RNN[module.kind]
    weight, bias = _tensor(name, fields, "weight"), _tensor(name, fields, "bias")
    spec = Spec(cell, *torch_rnn.sizes_of(cell, weight.shape), bias="input")

    def read_weights() -> Weights:
        return torch_rnn.from_arrays({"weight": weight.read(), "bias": bias.read()}, cell=cell)

    batch_first = module.kind != "nn.SeqLSTM" or fields.get("batchfirst")
    mask = Mask("maskzero", 0.0, skipped="reset") if fields.get("maskzero") else None
    wiring = Wiring(axes="BTI" if batch_first else "TBI", mask=mask)
    dtype, notes = weights_dtype(weight.dtype, bias.dtype), _notes(fields.get("remember_states"))
    return Found(name, spec, dtype, read_weights, notes=notes, wiring=wiring)
