"""Deeplearning4j: the arrays of `paramTable()`, such as `0_W` (I, 4H), `0_RW` (H, 4H) and `0_b` (1, 4H).

Its "IFOG" is candidate, forget, output, input. A GravesLSTM's peepholes are three more columns of RW.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from cuprnn._arrays import Array
from cuprnn.convert._assemble import Part, parts_of, refuse_unless, single_bias
from cuprnn.convert._gates import reordered
from cuprnn.convert._layouts._tables import Table, agreed, joined, matrix, stack_of, vector
from cuprnn.spec import Spec
from cuprnn.weights import Weights

ONE_WAY, BIDIRECTIONAL, GRAVES_BIDIRECTIONAL = ("{}",), ("f{}", "b{}"), ("{}F", "{}B")
"""How each kind of layer names a parameter, by direction."""
LAYER_NORM_EPS = 1e-24
"""SimpleRnn's layer norm has no epsilon and turns 0/0 into 0, as this one does."""
ACTIVATIONS = {name: name for name in ("tanh", "sigmoid", "relu", "softsign", "identity", "softplus", "mish")}
ACTIVATIONS |= {"elu": "elu", "selu": "selu", "relu6": "relu6", "swish": "silu"}
ACTIVATIONS |= {"hardsigmoid": "hard_sigmoid_5", "hardtanh": "hard_tanh"}
"""By the name of the class, in lower case."""

_TARGET = "Deeplearning4j"
_HOLDS = ("num_layers", "bidirectional", "merge", "peephole", "activation", "gate_activation", "layer_norm")
_PEEPHOLE_COLUMNS = "foi"


def from_arrays(table: Mapping[str, Array], /, **spec: Any) -> Weights:
    """The parameters of one layer, or of several under the prefixes `0_`, `1_` and so on."""
    if not isinstance(table, Mapping):
        raise TypeError(f"the dl4j layout is a mapping from names to arrays; got {type(table).__name__}")
    layers = _by_layer(table)
    namings = [_naming(layer) for layer in layers]
    parts = [_part(layer, name) for layer, names in zip(layers, namings, strict=True) for name in names]
    shown = {
        "bidirectional": agreed("bidirectional", [len(names) == 2 for names in namings]),
        "merge": ["sum" if names == GRAVES_BIDIRECTIONAL else "concat" for names in namings],
        "layer_norm_eps": LAYER_NORM_EPS,
    }
    return stack_of(parts, shown, spec)


def _by_layer(table: Table) -> list[Table]:
    layers: dict[str, dict[str, Array]] = {}
    for name, array in table.items():
        prefix, _, parameter = str(name).rpartition("_")
        layers.setdefault(prefix, {})[parameter] = array
    numbered = all(re.fullmatch("[0-9]+", prefix) for prefix in layers)
    return [layers[prefix] for prefix in (sorted(layers, key=int) if numbered else layers)] or [{}]


def _naming(layer: Table) -> tuple[str, ...]:
    for names in (ONE_WAY, BIDIRECTIONAL, GRAVES_BIDIRECTIONAL):
        known = {name.format(kind) for name in names for kind in ("W", "RW", "b", "g")}
        if names[0].format("RW") in layer and known >= set(layer):
            return names
    raise ValueError(f"a recurrent layer has W, RW and b, or fW, bW or WF, WB and so on; got {list(layer)}")


def _part(layer: Table, name: str) -> Part:
    recurrent = matrix(layer, name.format("RW")).T
    size = recurrent.shape[1]
    if len(recurrent) not in (size, 4 * size, 4 * size + 3):
        raise ValueError(f"RW must be (H, 4H), (H, 4H + 3) or (H, H); got shape {recurrent.T.shape}")
    part = {"weight_ih": matrix(layer, name.format("W")).T, "weight_hh": recurrent[: 4 * size]}
    if name.format("b") in layer:
        part["bias_ih"] = vector(layer[name.format("b")], "b")
    if len(recurrent) > size:
        part = reordered(part, "dl4j", "cuprnn", "lstm")
    if len(recurrent) > 4 * size:
        part["weight_ch"] = joined([recurrent[4 * size + _PEEPHOLE_COLUMNS.index(gate)] for gate in "ifo"])
    if name.format("g") in layer:
        gains = vector(layer[name.format("g")], "g")
        part |= {"ln_ih": gains[:size], "ln_hh": gains[size:]}
    return part


def to_arrays(w: Weights) -> dict[str, np.ndarray]:
    """For LSTM, GravesLSTM or SimpleRnn layers, each inside `Bidirectional` if `w` is."""
    spec = w.spec
    refuse_unless(
        spec,
        _TARGET,
        _HOLDS,
        cell=spec.cell == "gru",
        activation=spec.activation not in (None, *ACTIVATIONS.values()),
        gate_activation=spec.gate_activation not in (None, *ACTIVATIONS.values()),
        layer_norm=spec.layer_norm and spec.cell == "lstm",
        layer_norm_eps=spec.layer_norm and spec.layer_norm_eps != LAYER_NORM_EPS,
    )
    names, table = BIDIRECTIONAL if spec.bidirectional else ONE_WAY, {}
    for index, part in enumerate(parts_of(w)):
        layer, direction = divmod(index, spec.directions)
        for kind, array in _parameters(spec, part).items():
            table[f"{layer}_{names[direction].format(kind)}"] = array
    return table


def _parameters(spec: Spec, part: Part) -> dict[str, np.ndarray]:
    rows = {"W": part["weight_ih"], "RW": part["weight_hh"], "b": single_bias(spec, part, _TARGET)[:, None]}
    rows = reordered(rows, "cuprnn", "dl4j", str(spec.cell))
    if spec.peephole:
        peepholes = dict(zip("ifo", np.split(part["weight_ch"], 3), strict=True))
        rows["RW"] = np.vstack([rows["RW"], *(peepholes[gate] for gate in _PEEPHOLE_COLUMNS)])
    if spec.layer_norm:
        rows["g"] = np.concatenate([part["ln_ih"], part["ln_hh"]])[:, None]
    return {kind: array.T.copy() for kind, array in rows.items()}
