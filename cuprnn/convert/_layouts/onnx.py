"""ONNX: for each layer, the inputs `W`, `R`, `B` and `P` of an LSTM, GRU or RNN node."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.convert._assemble import Fields, Part, assemble, both_biases, cell_of, parts_of, refuse_unless
from cuprnn.convert._gates import reordered
from cuprnn.spec import Spec
from cuprnn.weights import Weights

HOLDS = (
    *("num_layers", "bidirectional", "reverse", "merge"),
    *("reset_after", "activation", "gate_activation", "peephole"),
)
_INPUTS = ("W", "R", "B", "P")
_RESET = "linear_before_reset"


def from_arrays(*arrays: Any, **spec: Any) -> Weights:
    """Takes one node's `W, R, B, P` (the last two may be left out), or one mapping of them per layer."""
    if len(arrays) == 1 and isinstance(arrays[0], list | tuple):
        arrays = tuple(arrays[0])
    is_mappings = bool(arrays) and all(isinstance(layer, Mapping) for layer in arrays)
    if not is_mappings and len(arrays) > len(_INPUTS):
        raise ValueError(f"an ONNX node has the arrays W, R, B and P; got {len(arrays)} arrays")
    layers = arrays if is_mappings else [dict(zip(_INPUTS, arrays, strict=False))]
    nodes = [_inputs_of(layer) for layer in layers]
    shown = fields_of(nodes[0])
    shown["num_layers"] = len(nodes)
    if shown["cell"] == "gru" and "reset_after" not in spec:
        resets = {None if _RESET not in layer else bool(layer[_RESET]) for layer in layers}
        if resets not in ({True}, {False}):
            raise ValueError(
                f"a GRU's arrays do not show where it resets; pass reset_after=True if the node has "
                f"{_RESET}=1, as PyTorch's exports do, else reset_after=False"
            )
        shown["reset_after"] = resets.pop()
    return assemble(Spec(**(shown | spec)), [part for node in nodes for part in directions_of(node)])


def to_arrays(w: Weights) -> list[dict[str, np.ndarray]]:
    """One mapping per layer. A GRU's also holds the attribute `linear_before_reset`."""
    spec = w.spec
    refuse_unless(spec, "ONNX's weights", HOLDS)
    reset = {_RESET: np.array(int(spec.reset_after))} if spec.cell == "gru" else {}
    return [node | reset for node in nodes_of(w)]


def nodes_of(w: Weights) -> list[dict[str, np.ndarray]]:
    """The arrays of each layer's node."""
    parts, count = [_direction_arrays(w.spec, part) for part in parts_of(w)], w.spec.directions
    layers = [parts[start : start + count] for start in range(0, len(parts), count)]
    return [{name: np.stack([side[name] for side in sides]) for name in sides[0]} for sides in layers]


def fields_of(node: Mapping[str, Array]) -> Fields:
    """The fields of `Spec` that one node's arrays show."""
    shapes = {name: tuple(array.shape) for name, array in node.items()}
    if len(shapes.get("W", ())) == len(shapes.get("R", ())) == 3:
        count, rows, hidden_size = shapes["R"]
        cell, input_size = cell_of(rows, hidden_size), shapes["W"][2]
        fitting = {"W": (count, rows, input_size), "R": shapes["R"], "B": (count, 2 * rows)}
        if count in (1, 2) and shapes.items() <= (fitting | {"P": (count, 3 * hidden_size)}).items():
            sizes = {"cell": cell, "input_size": input_size, "hidden_size": hidden_size}
            return sizes | {"bidirectional": count == 2, "bias": "B" in node, "peephole": "P" in node}
    raise ValueError(f"expected W (D, G·H, I), R (D, G·H, H), B (D, 2·G·H) and P (D, 3·H); got {shapes}")


def directions_of(node: Mapping[str, Array]) -> list[Part]:
    """One node's arrays in PyTorch's shapes and gate order."""
    cell, parts = fields_of(node)["cell"], []
    for direction in range(len(node["R"])):
        rows = {"weight_ih": node["W"][direction], "weight_hh": node["R"][direction]}
        if "B" in node:
            rows["bias_ih"], rows["bias_hh"] = node["B"][direction].reshape(2, -1)
        parts.append(reordered(rows, "onnx", "cuprnn", cell))
        if "P" in node:
            parts[-1]["weight_ch"] = _swap_peepholes(node["P"][direction])
    return parts


def _direction_arrays(spec: Spec, part: Part) -> dict[str, np.ndarray]:
    rows = {kind: array for kind, array in part.items() if kind.endswith(("_ih", "_hh"))}
    rows = reordered(rows, "cuprnn", "onnx", str(spec.cell))
    arrays = {"W": rows["weight_ih"], "R": rows["weight_hh"]}
    if spec.bias != "none":
        arrays["B"] = np.concatenate(both_biases(rows))
    if spec.peephole:
        arrays["P"] = _swap_peepholes(part["weight_ch"])
    return arrays


def _swap_peepholes(vector: Array) -> Array:
    """Between i f o and ONNX's i o f."""
    return vector.reshape(3, -1)[[0, 2, 1]].reshape(-1)


def _inputs_of(layer: Mapping[str, object]) -> dict[str, Array]:
    if unknown := [name for name in layer if name not in (*_INPUTS, _RESET)]:
        raise ValueError(f"an ONNX node has the arrays W, R, B and P; got {unknown[0]!r}")
    return {name: _arrays.as_array(layer[name], name) for name in _INPUTS if layer.get(name) is not None}
