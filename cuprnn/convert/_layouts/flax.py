"""Flax: a tree of parameters, nested as by `RNN`, `Bidirectional` and `Sequential` in linen or nnx."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cuprnn._arguments import check_choice
from cuprnn._errors import Unsupported
from cuprnn.convert._assemble import Part, both_biases, parts_of, refuse_unless, single_bias, summed
from cuprnn.convert._combine import joined_weights, stacked_spec
from cuprnn.convert._flax_tree import GATE_NAMES, SIDES, find_layers, live_leaves
from cuprnn.convert._pick import pick, refuse_skipped
from cuprnn.spec import Spec
from cuprnn.stack import parts_in
from cuprnn.weights import Weights

APIS = ("linen", "nnx")
_HOLDS = ("num_layers", "bidirectional", "reverse", "merge", "activation", "gate_activation")


def from_arrays(tree: object, /, **spec: Any) -> Weights:
    """Every cell in the tree, as one stack. Activations are Flax's defaults unless given."""
    if not isinstance(tree, Mapping):
        raise TypeError(f"the flax layout is a tree of parameters; got {type(tree).__name__}")
    contents = find_layers(live_leaves(tree))
    refuse_skipped(contents)
    parts = parts_in(pick(contents, range(len(contents.layers)), spec).weights)
    return joined_weights(stacked_spec([part.spec for part in parts]), parts)


def to_arrays(w: Weights, api: str = "linen") -> dict[Any, Any]:
    """The parameters of the module that `to_flax` builds. One cell's lie under `"cell"`."""
    check_choice("api", api, APIS)
    spec = w.spec
    refuse_unless(spec, "Flax", _HOLDS)
    cell = _linen_cell if api == "linen" else _nnx_cell
    layers: list[dict[str, Any]] = [{"cell": cell(spec, part)} for part in parts_of(w)]
    if spec.bidirectional:
        layers = [dict(zip(SIDES, layers[i : i + 2], strict=True)) for i in range(0, len(layers), 2)]
    if spec.num_layers == 1:
        return layers[0]
    if api == "nnx":
        return {"layers": dict(enumerate(layers))}
    return {f"layers_{index}": layer for index, layer in enumerate(layers)}


def _linen_cell(spec: Spec, part: Part) -> dict[str, dict[str, np.ndarray]]:
    bias_ih, bias_hh = both_biases(part)
    biased = "h" if spec.cell == "lstm" else "i"
    gates, cell = GATE_NAMES[spec.num_gates], {}
    for index, gate in enumerate(gates):
        rows = slice(index * spec.hidden_size, (index + 1) * spec.hidden_size)
        for side in "ih":
            cell[side + gate] = {"kernel": part[f"weight_{side}h"][rows].T.copy()}
        if gate == "n":  # the reset gate multiplies the recurrent bias, so the two stay apart
            cell["in"]["bias"], cell["hn"]["bias"] = bias_ih[rows].copy(), bias_hh[rows].copy()
        else:
            cell[biased + gate]["bias"] = summed(bias_ih[rows], bias_hh[rows])
    return cell


def _nnx_cell(spec: Spec, part: Part) -> dict[str, dict[str, np.ndarray]]:
    cell = {f"dense_{side}": {"kernel": part[f"weight_{side}h"].T.copy()} for side in "ih"}
    try:
        cell["dense_h" if spec.cell == "lstm" else "dense_i"]["bias"] = single_bias(spec, part, "Flax nnx")
    except Unsupported as error:
        raise Unsupported(f"{error}. Flax linen has one") from None
    return cell
