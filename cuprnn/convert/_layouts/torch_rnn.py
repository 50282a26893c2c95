"""torch-rnn: per layer, `weight` (I + H, 4H) with the input's rows first, and `bias`. Gates i f o g."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuprnn.convert._assemble import Part, parts_of, refuse_unless, single_bias
from cuprnn.convert._gates import reordered
from cuprnn.convert._layouts._tables import Table, as_tables, entry, matrix, stack_of, vector
from cuprnn.weights import Weights

_TARGET = "torch-rnn"


def from_arrays(layers: Table | Sequence[Table], /, **spec: Any) -> Weights:
    """The fields of each `nn.LSTM`, or of each `nn.VanillaRNN` if `cell="rnn_tanh"` is given."""
    cell = "lstm" if spec.get("cell", "lstm") == "lstm" else "rnn_tanh"  # the shapes fit both
    return stack_of([_part(layer, cell) for layer in as_tables(layers, _TARGET)], {}, spec)


def sizes_of(cell: str, shape: Sequence[int]) -> tuple[int, int]:
    """I and H, from the shape of `weight`."""
    gates = 4 if cell == "lstm" else 1
    if len(shape) != 2 or shape[1] % gates or not 0 < shape[1] // gates < shape[0]:
        raise ValueError(
            f"weight must be (I + H, 4H) for an LSTM, or (I + H, H) with cell='rnn_tanh'; got {tuple(shape)}"
        )
    return shape[0] - shape[1] // gates, shape[1] // gates


def _part(layer: Table, cell: str) -> Part:
    weight, bias = matrix(layer, "weight"), vector(entry(layer, "bias"), "bias")
    input_size, _ = sizes_of(cell, weight.shape)
    part = {"weight_ih": weight[:input_size].T, "weight_hh": weight[input_size:].T, "bias_ih": bias}
    return reordered(part, _TARGET, "cuprnn", cell)


def to_arrays(w: Weights) -> list[dict[str, np.ndarray]]:
    spec = w.spec
    refuse_unless(spec, _TARGET, ("num_layers",), cell=spec.cell not in ("lstm", "rnn_tanh"))
    parts = [reordered(part, "cuprnn", _TARGET, str(spec.cell)) for part in parts_of(w)]
    return [
        {"weight": np.vstack([p["weight_ih"].T, p["weight_hh"].T]), "bias": single_bias(spec, p, _TARGET)}
        for p in parts
    ]
