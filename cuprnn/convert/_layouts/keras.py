"""Keras: the list that `get_weights()` gives. Per layer and direction, kernel, recurrent kernel and bias."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.convert._assemble import (
    Fields,
    Part,
    assemble,
    both_biases,
    cell_of,
    parts_of,
    refuse_unless,
    single_bias,
)
from cuprnn.convert._gates import reorder_gates, reordered
from cuprnn.spec import Spec
from cuprnn.weights import Weights

_HOLDS = ("num_layers", "bidirectional", "reverse", "merge", "reset_after", "activation", "gate_activation")


def from_arrays(*arrays: Any, **spec: Any) -> Weights:
    """Takes the list, or its arrays one by one. CuDNNLSTM and CuDNNGRU are known by their biases."""
    if len(arrays) == 1 and isinstance(arrays[0], list | tuple):
        arrays = tuple(arrays[0])
    listed = [_arrays.as_array(array, "each Keras array") for array in arrays]
    size = 3 if spec.get("bias") not in ("none", False) and _has_biases(listed) else 2
    cells = [listed[start : start + size] for start in range(0, max(len(listed), 1), size)]
    shown = fields_of([array.shape for array in cells[0]])
    if "reset_after" in shown and spec.get("reset_after", shown["reset_after"]) != shown["reset_after"]:
        raise ValueError(f"a GRU bias of shape {cells[0][2].shape} means reset_after={shown['reset_after']}")
    if "bidirectional" not in spec:
        spec["bidirectional"] = _is_bidirectional(cells, spec)
    layers = max(1, len(cells) // (2 if spec["bidirectional"] else 1))
    shown["num_layers"] = layers
    return assemble(Spec(**(shown | spec)), [part_of(cell) for cell in cells])


def to_arrays(w: Weights) -> list[np.ndarray]:
    """What `set_weights()` takes. Two biases are added together, except in a GRU that resets after."""
    spec, arrays = w.spec, []
    refuse_unless(spec, "Keras", _HOLDS)
    for part in parts_of(w):
        cell = [part["weight_ih"].T, part["weight_hh"].T]
        if spec.bias != "none":
            keeps_both = spec.cell == "gru" and spec.reset_after
            cell.append(np.stack(both_biases(part)) if keeps_both else single_bias(spec, part, "Keras"))
        arrays += [reorder_gates(array, "cuprnn", "keras", -1, cell=str(spec.cell)) for array in cell]
    return [np.ascontiguousarray(array) for array in arrays]


def fields_of(shapes: Sequence[Sequence[int]]) -> Fields:
    """The fields of `Spec` that the shapes of one cell's arrays show."""
    shapes = [tuple(shape) for shape in shapes]
    if len(shapes) not in (2, 3) or {len(shapes[0]), len(shapes[1])} != {2} or shapes[0][1] != shapes[1][1]:
        raise ValueError(
            f"a Keras cell has a kernel (I, G·H), a recurrent kernel (H, G·H) and maybe a bias; got {shapes}"
        )
    hidden_size, width = shapes[1]
    cell = cell_of(width, hidden_size)
    fields = {"cell": cell, "input_size": shapes[0][0], "hidden_size": hidden_size, "bias": "none"}
    if len(shapes) == 2:
        return fields
    biases: dict[tuple[int, ...], str] = {(width,): "input"}
    if cell != "rnn_tanh":
        biases[(2 * width,)] = "both"
    two_rows = cell == "gru" and shapes[2] == (2, width)
    if not two_rows and shapes[2] not in biases:
        raise ValueError(f"a bias of shape {shapes[2]} does not fit a recurrent kernel of shape {shapes[1]}")
    fields["bias"] = "both" if two_rows else biases[shapes[2]]
    return fields | ({"reset_after": fields["bias"] == "both"} if cell == "gru" else {})


def is_cudnn(shapes: Sequence[Sequence[int]]) -> bool:
    """Whether these are the arrays of a CuDNNLSTM or CuDNNGRU. Only the doubled bias tells."""
    return len(shapes) == 3 and tuple(shapes[2]) == (2 * shapes[1][1],)


def part_of(arrays: Sequence[Array]) -> Part:
    """One cell's arrays in PyTorch's shapes and gate order."""
    shapes = [array.shape for array in arrays]
    fields = fields_of(shapes)
    kernels = [_cudnn_rows(k, fields["hidden_size"]) if is_cudnn(shapes) else k.T for k in arrays[:2]]
    biases = [row for bias in arrays[2:] for row in bias.reshape(-1, shapes[1][1])]
    kinds = zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), kernels + biases, strict=False)
    return reordered(dict(kinds), "keras", "cuprnn", fields["cell"])


def _cudnn_rows(kernel: Array, hidden_size: int) -> Array:
    """Each gate's block of columns holds cuDNN's (H, ·) matrix, written into it row by row."""
    return kernel.reshape(len(kernel), -1, hidden_size).transpose(1, 0, 2).reshape(-1, len(kernel))


def fits(shapes: Sequence[Sequence[int]]) -> bool:
    """Whether arrays of these shapes can be one cell's."""
    try:
        fields_of(shapes)
    except ValueError:
        return False
    return True


def _has_biases(arrays: Sequence[Array]) -> bool:
    """A GRU's bias of two rows looks like the next kernel, so the count has a say too."""
    shapes = [array.shape for array in arrays]
    return len(shapes) > 2 and (len(shapes[2]) == 1 or (len(shapes) % 3 == 0 and fits(shapes[:3])))


def _is_bidirectional(cells: Sequence[Sequence[Array]], spec: Fields) -> bool:
    if len(cells) % 2 or spec.get("reverse"):
        return False
    if "num_layers" in spec:
        return bool(len(cells) == 2 * spec["num_layers"])
    widths, hidden_size = [len(cell[0]) for cell in cells], len(cells[0][1])
    if set(widths) == {hidden_size}:
        raise ValueError(
            f"with I = H, these {len(cells)} cells could be layers or directions; pass bidirectional"
        )
    return widths[0] == widths[1]
