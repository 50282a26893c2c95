"""A call under `torch.onnx.export`: one standard LSTM, GRU or RNN node for each layer."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cuprnn._errors import Unsupported
from cuprnn._layout import key, layout_of
from cuprnn.spec import Spec
from cuprnn.torch import _private
from cuprnn.torch._unrolled import merged


@torch.compiler.assume_constant_result  # Dynamo itself would always answer no
def is_exporting() -> bool:
    return torch.onnx.is_in_onnx_export()


def run(
    spec: Spec,
    options: tuple[Any, ...],
    parameters: list[Tensor],
    x: Tensor,
    states: list[Tensor],
    lengths: Tensor | None,
    **others: Tensor | None,
) -> list[Tensor]:
    """y and the final states. `others` are the arguments that ONNX lacks."""
    from cuprnn.convert._formats.onnx import writer  # slow to import, and rarely needed

    writer.check_spec(spec)
    rates = dict(zip(("dropout", "recurrent_dropout", "zoneout"), options[1:4], strict=True))
    lacking = [f"{name}={rate}" for name, rate in rates.items() if rate]
    lacking += [name for name, value in others.items() if value is not None]
    if not isinstance(output := options[5], str):
        raise Unsupported(f"ONNX's layers give only h at every step, not output={output}. Set it to 'all'")
    if lacking:
        raise Unsupported(
            f"ONNX cannot express {', '.join(lacking)}. It takes a padded batch with lengths=, "
            "and dropout is off after eval()"
        )
    named = {name: each.to(x.dtype) for name, each in zip(layout_of(spec).slots, parameters, strict=True)}
    initial, finals = [state.to(x.dtype) for state in states], []
    lengths = None if lengths is None else lengths.to(x.device, torch.int32)
    for layer in range(spec.num_layers):
        sides = [_node_weights(spec, named, layer, direction) for direction in range(spec.directions)]
        stored = {name: torch.cat([side[name][None] for side in sides]) for name in sides[0]}
        own = [state[layer * spec.directions : (layer + 1) * spec.directions] for state in initial]
        inputs = [x, stored["W"], stored["R"], stored.get("B"), lengths, *own]
        inputs += [stored["P"]] if spec.peephole else []
        shapes = [(x.shape[0], *own[0].shape), *(state.shape for state in own)]
        y, *final = _node(writer.operator_of(spec), writer.attributes_of(spec), inputs, shapes)
        both = y.transpose(1, 2).reshape(x.shape[0], x.shape[1], spec.directions * spec.hidden_size)
        x = merged(both, spec.layer_merge(layer))
        finals.append(final)
    found = [torch.cat(parts) for parts in zip(*finals, strict=True)]
    if lengths is not None:  # ONNX Runtime gives an empty sequence zeros
        found = [torch.where(lengths[:, None] > 0, *pair) for pair in zip(found, initial, strict=True)]
    return [x, *found]


def _node_weights(spec: Spec, named: dict[str, Tensor], layer: int, direction: int) -> dict[str, Tensor]:
    """One direction's share of a node's inputs, in operations that the exporters fold into constants."""
    from cuprnn.convert._gates import reorder_gates

    gates = reorder_gates(np.arange(spec.num_gates), "cuprnn", "onnx", cell=str(spec.cell)).tolist()

    def ordered(kind: str, order: list[int] = gates) -> Tensor:
        size, whole = spec.hidden_size, named.get(key(kind, layer, direction))
        if whole is None:  # new zeros would be folded on the CPU, and could not join weights on a GPU
            other = named[key("bias_hh" if kind == "bias_ih" else "bias_ih", layer, direction)]
            return other - other
        return torch.cat([whole[gate * size : (gate + 1) * size] for gate in order])

    found = {"W": ordered("weight_ih"), "R": ordered("weight_hh")}
    if spec.bias != "none":
        found["B"] = torch.cat([ordered("bias_ih"), ordered("bias_hh")])
    if spec.peephole:
        found["P"] = ordered("weight_ch", [0, 2, 1])  # from i f o to i o f
    return found


def _node(operator: str, attributes: dict[str, Any], inputs: list[Any], shapes: list[Any]) -> Any:
    if _private.is_tracing():
        return _TracedNode.apply(operator, attributes, *inputs)
    if not hasattr(torch.onnx, "ops"):
        raise Unsupported("this PyTorch exports cuprnn's layers to ONNX only with dynamo=False")
    dtypes = [inputs[0].dtype] * len(shapes)
    found = torch.onnx.ops.symbolic_multi_out(operator, inputs, attributes, dtypes=dtypes, shapes=shapes)
    return [each.to(inputs[0].device) for each in found]  # it takes them to be on the CPU


class _TracedNode(torch.autograd.Function):
    """A node for the exporter that traces. Only the shapes of its results count."""

    @staticmethod
    def forward(ctx: Any, operator: str, attributes: Any, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        states = rest[4 : 6 if operator == "LSTM" else 5]
        return x.new_zeros(x.shape[0], *states[0].shape), *map(torch.zeros_like, states)

    @staticmethod
    def symbolic(graph: Any, operator: str, attributes: dict[str, Any], *inputs: Any) -> Any:
        def absent() -> Any:
            return graph.op("prim::Constant").setType(torch.OptionalType.ofTensor())

        def letter(value: Any) -> str:
            return {int: "i", float: "f", str: "s"}[type(value[0] if isinstance(value, list) else value)]

        typed = {f"{name}_{letter(value)}": value for name, value in attributes.items()}
        given = [absent() if each is None else each for each in inputs]
        return graph.op(operator, *given, outputs=3 if operator == "LSTM" else 2, **typed)
