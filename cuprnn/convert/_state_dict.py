"""The spec that the shapes of one layer's arrays imply, under PyTorch's names."""

import re
from collections.abc import Mapping
from typing import Any

from cuprnn._layout import key
from cuprnn.convert._assemble import cell_of, check_shapes
from cuprnn.spec import Spec, cell_name

Shapes = Mapping[str, tuple[int, ...]]

_BIAS = {(True, True): "both", (True, False): "input", (False, True): "recurrent", (False, False): "none"}


def default_name(spec: Spec) -> str:
    """What a layer is called where the file gives it no name."""
    return spec.cell.partition("_")[0] if isinstance(spec.cell, str) else cell_name(spec)


def spec_of(shapes: Shapes, **given: Any) -> Spec:
    """The spec with exactly these arrays. A plain RNN counts as tanh, and a merge that narrows as a sum."""
    rows, state_size = _matrix(shapes, "weight_hh_l0")
    proj_size, hidden_size = _matrix(shapes, "weight_hr_l0") if "weight_hr_l0" in shapes else (0, state_size)
    num_layers = sum(bool(re.fullmatch(r"weight_hh_l\d+", name)) for name in shapes)
    fields: dict[str, Any] = {
        "cell": cell_of(rows, hidden_size),
        "input_size": hidden_size if given.get("skip_input") else _matrix(shapes, "weight_ih_l0")[1],
        "hidden_size": hidden_size,
        "num_layers": num_layers,
        "bidirectional": "weight_hh_l0_reverse" in shapes,
        "bias": _BIAS["bias_ih_l0" in shapes, "bias_hh_l0" in shapes],
        "proj_size": proj_size,
        "learned_state": "h0" in shapes,
        "peephole": "weight_ch_l0" in shapes,
        "layer_norm": "ln_hh_l0" in shapes,
    }
    if "merge" not in given and "num_layers" not in given:
        widths = [_matrix(shapes, key("weight_ih", layer, 0))[1] for layer in range(1, num_layers)]
        merges = ["sum" if width == state_size else "concat" for width in widths]
        fields["merge"] = [*merges, *(merges[-1:] or ["concat"])]
    spec = Spec(**fields | given)
    check_shapes(spec, shapes)
    return spec


def _matrix(shapes: Shapes, name: str) -> tuple[int, ...]:
    if name not in shapes:
        raise ValueError(f"{name} is missing")
    if len(shapes[name]) != 2:
        raise ValueError(f"{name} must be a matrix; got shape {shapes[name]}")
    return shapes[name]
