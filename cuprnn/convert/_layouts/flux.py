"""Flux.jl: per layer, the fields of its cell in Julia's shapes: `Wi` (G·H, I), `Wh` (G·H, H) and a bias.

Flux 0.12 to 0.14 call the bias `b` and have a trainable `state0`. From 0.15 there is no `state0`, and
only the GRUs keep the name `b`. GRUv3 resets early, and has its candidate's recurrent matrix apart.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuprnn._arguments import check_choice
from cuprnn._arrays import Array
from cuprnn.convert._assemble import STATES, Part, parts_of, refuse_unless, single_bias
from cuprnn.convert._layouts._tables import Table, agreed, as_tables, joined, matrix, stack_of, vector
from cuprnn.spec import Spec
from cuprnn.weights import Weights

_HOLDS = ("num_layers", "learned_state", "reset_after", "activation")
CANDIDATE = "Wh_h\N{COMBINING TILDE}"
ACTIVATIONS = {name: name for name in ("tanh", "relu", "softsign", "identity", "sigmoid", "softplus", "mish")}
ACTIVATIONS |= {"elu": "elu", "celu": "elu", "selu": "selu", "relu6": "relu6", "swish": "silu"}
ACTIVATIONS |= {"tanh_fast": "tanh", "σ": "sigmoid", "sigmoid_fast": "sigmoid", "hardtanh": "hard_tanh"}
ACTIVATIONS |= {"hardσ": "hard_sigmoid_6", "hardsigmoid": "hard_sigmoid_6", "hardswish": "hard_silu"}
"""A plain RNN's, by NNlib's names."""


def from_arrays(cells: Table | Sequence[Table], /, **spec: Any) -> Weights:
    """The fields of each cell, of any version of Flux. A plain RNN counts as tanh unless told otherwise."""
    tables = as_tables(cells, "flux")
    reset_after = agreed("reset_after", [CANDIDATE not in cell for cell in tables])
    return stack_of([_part(cell) for cell in tables], {"reset_after": reset_after}, spec)


def bias_of(cell: Table) -> Array | None:
    """`None` where the cell has no bias, which Flux writes as `false`."""
    bias = cell.get("b", cell.get("bias"))
    return bias if getattr(bias, "shape", ()) else None


def states_of(cell: Table) -> list[Array]:
    """`state0`, which is a pair in an LSTM, or the `h` and `c` that came before it."""
    if "state0" not in cell:
        return [cell[name] for name in ("h", "c") if name in cell]
    return list(cell["state0"]) if type(cell["state0"]) in (list, tuple) else [cell["state0"]]


def _part(cell: Table) -> Part:
    part = {"weight_ih": matrix(cell, "Wi"), "weight_hh": matrix(cell, "Wh")}
    if CANDIDATE in cell:  # from 0.15 on, Wh has a third block that nothing uses
        candidate = matrix(cell, CANDIDATE)
        part["weight_hh"] = joined([part["weight_hh"][: 2 * len(candidate)], candidate])
    if bias_of(cell) is not None:
        part["bias_ih"] = vector(bias_of(cell), "the bias")
    return part | {
        name: vector(state, "state0") for name, state in zip(STATES, states_of(cell), strict=False)
    }


def to_arrays(w: Weights, version: str | None = None) -> list[dict[str, Any]]:
    """`version` is `"0.14"` or `"0.16"`. By default it is 0.16, unless the weights have a learned state."""
    spec = w.spec
    version = version or ("0.14" if spec.learned_state else "0.16")
    check_choice("version", version, ("0.14", "0.16"))
    refuse_unless(spec, "Flux", _HOLDS)
    refuse_unless(
        spec,
        f"Flux {version}",
        _HOLDS,
        activation=spec.activation not in (None, *(ACTIVATIONS.values() if spec.num_gates == 1 else ())),
        learned_state=spec.learned_state and version == "0.16",
    )
    return [_cell(spec, part, has_state=version == "0.14") for part in parts_of(w)]


def _cell(spec: Spec, part: Part, has_state: bool) -> dict[str, object]:
    size, recurrent = spec.hidden_size, part["weight_hh"]
    cell: dict[str, Any] = {"Wi": part["weight_ih"].copy(), "Wh": recurrent.copy()}
    bias = single_bias(spec, part, "Flux") if spec.bias != "none" or has_state else False
    cell["b" if has_state or spec.cell == "gru" else "bias"] = bias
    if not spec.reset_after:
        cell[CANDIDATE] = recurrent[2 * size :].copy()
        if has_state:
            cell["Wh"] = recurrent[: 2 * size].copy()
    if has_state:
        h, c = (part.get(name, np.zeros(size, recurrent.dtype))[:, None].copy() for name in STATES)
        cell["state0"] = (h, c) if spec.cell == "lstm" else h
    return cell
