"""ROOT TMVA: per layer, one matrix per gate under the tags of its weights file.

The tags of the weights are misnamed. In the file's order they hold every gate's input matrix and then
every gate's recurrent matrix, whatever they say. The tags of the biases are right.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuprnn.convert._assemble import Part, parts_of, refuse_unless, single_bias
from cuprnn.convert._layouts._tables import Table, agreed, as_tables, entry, joined, matrix, stack_of, vector
from cuprnn.spec import Spec
from cuprnn.weights import Weights

TAGS = {  # in the file's order: two weights and a bias, once per gate
    "lstm": (
        *("InputWeights", "InputStateWeights", "InputBiases"),
        *("ForgetWeights", "ForgetStateWeights", "ForgetBiases"),
        *("CandidateWeights", "CandidateStateWeights", "CandidateBiases"),
        *("OuputWeights", "OutputStateWeights", "OutputBiases"),  # sic
    ),
    "gru": (
        *("ResetWeights", "ResetStateWeights", "ResetBiases"),
        *("UpdateWeights", "UpdateStateWeights", "UpdateBiases"),
        *("CandidateWeights", "CandidateStateWeights", "CandidateBiases"),
    ),
    "rnn_tanh": ("InputWeights", "StateWeights", "Biases"),
}


def tags_by_kind(cell: str) -> dict[str, Sequence[str]]:
    """The tags that hold the blocks of each parameter, in cuprnn's order of gates."""
    biases = TAGS[cell][2::3]
    weights = [tag for tag in TAGS[cell] if tag not in biases]
    return {"weight_ih": weights[: len(biases)], "weight_hh": weights[len(biases) :], "bias_ih": biases}


def from_arrays(layers: Table | Sequence[Table], /, **spec: Any) -> Weights:
    """Each layer's matrices by tag. A GRU resets early, as in TMVA, unless it has `ResetGateAfter`."""
    tables = as_tables(layers, "tmva")
    cell = agreed("cell", [_cell_of(layer) for layer in tables])
    late = [cell != "gru" or bool(int(layer.get("ResetGateAfter", 0))) for layer in tables]
    return stack_of(
        [_part(layer, cell) for layer in tables], {"reset_after": agreed("reset_after", late)}, spec
    )


def _cell_of(layer: Table) -> str:
    return "lstm" if "ForgetWeights" in layer else "gru" if "ResetWeights" in layer else "rnn_tanh"


def _part(layer: Table, cell: str) -> Part:
    part = {}
    for kind, tags in tags_by_kind(cell).items():
        blocks = [vector(entry(layer, tag), tag) if kind == "bias_ih" else matrix(layer, tag) for tag in tags]
        if len({block.shape for block in blocks}) > 1:
            raise ValueError(
                f"{', '.join(tags)} hold the blocks of {kind}, despite their names, and need one shape; "
                f"got {[block.shape for block in blocks]}"
            )
        part[kind] = joined(blocks)
    return part


def to_arrays(w: Weights) -> list[dict[str, Any]]:
    refuse_unless(w.spec, "TMVA", ("num_layers", "reset_after"), cell=w.spec.cell not in TAGS)
    return [_layer(w.spec, part) for part in parts_of(w)]


def _layer(spec: Spec, part: Part) -> dict[str, object]:
    part = part | {"bias_ih": single_bias(spec, part, "TMVA")[:, None]}
    blocks: dict[str, np.ndarray] = {}
    for kind, tags in tags_by_kind(str(spec.cell)).items():
        blocks |= zip(tags, np.split(part[kind], len(tags)), strict=True)
    attributes = {"ResetGateAfter": int(spec.reset_after)} if spec.cell == "gru" else {}
    return attributes | {tag: blocks[tag].copy() for tag in TAGS[str(spec.cell)]}
