"""Choosing layers from a file, overriding what they say, and joining them into one stack."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from cuprnn._errors import Unsupported
from cuprnn.convert._found import Found, LayerInfo
from cuprnn.spec import Spec, cell_name, is_built_in, variant
from cuprnn.weights import shapes_of

Choice: TypeAlias = str | int | Sequence[str | int] | None

PLAIN_CELLS = ("rnn_tanh", "rnn_relu")
_LISTED = 20


def choose(layers: Sequence[LayerInfo], layer: Choice) -> list[int]:
    """The indices that `layer` stands for."""
    wanted = list(layer) if isinstance(layer, list | tuple | range) else [layer]
    if not wanted:
        raise ValueError(f"layer is an empty list; it takes {candidates(layers)}")
    return [_index_of(layers, one) for one in wanted]


def _index_of(layers: Sequence[LayerInfo], layer: object) -> int:
    if isinstance(layer, str):
        matches = _named(layers, layer)
        if len(matches) > 1:
            raise ValueError(f"layer {layer!r} is ambiguous; pass {candidates(layers, matches)}")
        if matches:
            return matches[0]
    elif isinstance(layer, bool) or not isinstance(layer, int | np.integer):
        raise TypeError(f"layer must be a name, an index or a list of them; got {layer!r}")
    elif -len(layers) <= layer < len(layers):
        return int(layer) % len(layers)
    nearest = difflib.get_close_matches(str(layer), [info.name for info in layers], n=1)
    hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
    raise ValueError(f"there is no layer {layer!r}{hint}; pass {candidates(layers)}")


def _named(layers: Sequence[LayerInfo], name: str) -> list[int]:
    """The layers with this name, else with this alias, else with a name that ends so."""
    endings = (f".{name}", f"/{name}")
    return (
        [index for index, info in enumerate(layers) if info.name == name]
        or [index for index, info in enumerate(layers) if name in info.aliases]
        or [
            index
            for index, info in enumerate(layers)
            if any(known.endswith(endings) for known in (info.name, *info.aliases))
        ]
    )


def candidates(layers: Sequence[LayerInfo], indices: Sequence[int] | None = None) -> str:
    indices = range(len(layers)) if indices is None else indices
    listed = ", ".join(f"{index}: {layers[index].name!r}" for index in indices[:_LISTED])
    more = f" and {len(indices) - _LISTED} more that `inspect` lists" if len(indices) > _LISTED else ""
    return f"an index or a name among {listed}{more}"


def check_fields(overrides: Mapping[str, object]) -> None:
    fields = [field.name for field in dataclasses.fields(Spec)]
    if unknown := [name for name in overrides if name not in fields]:
        raise TypeError(f"{unknown[0]!r} is not a field of Spec; those are {', '.join(fields)}")


def is_open(info: LayerInfo, field: str) -> bool:
    """Whether the file leaves this field to the caller."""
    return not _synonyms(info.spec, {field}).isdisjoint({*info.assumed, *info.unsupported})


def _synonyms(spec: Spec, fields: set[str]) -> set[str]:
    """A plain RNN's cell and its activation are two ways to say the same thing."""
    both = {"cell", "activation"}
    return fields | both if spec.cell in PLAIN_CELLS and fields & both else fields


def has_default(spec: Spec, field: str) -> bool:
    """Whether `load` may go on with an assumed field. Most doubts leave no answer that is usually right."""
    if field in ("activation", "gate_activation"):
        return spec.cell not in PLAIN_CELLS
    # Going backwards is the same layer on flipped x, which is wiring. A reader sets it where a name says so.
    return field == "reverse" and not spec.reverse


def repair(spec: Spec, field: str) -> str:
    """What to pass for a field that the file leaves open."""
    if spec.cell in PLAIN_CELLS and field in ("cell", "activation"):
        return "Pass cell='rnn_tanh' or cell='rnn_relu', or another activation"
    return f"Pass {field}={getattr(spec, field)!r} if that is right, or else its value"


def overridden(info: Found, overrides: Mapping[str, object]) -> Found:
    """The layer as the caller says it is. An override gives the same arrays another meaning."""
    settled = _synonyms(info.spec, set(overrides))
    usual = {"cell": "rnn_tanh", "activation": None} if settled > overrides.keys() else {}
    if reasons := [f"{name}: {why}" for name, why in info.unsupported.items() if name not in settled]:
        raise Unsupported(f"layer {info.name!r} cannot be expressed ({'; '.join(reasons)})")
    if not is_built_in(info.spec) and isinstance(overrides.get("cell"), str):
        raise ValueError(
            f"cell={overrides['cell']!r} would replace the {cell_name(info.spec)} that layer {info.name!r} "
            "was saved with. Leave cell out"
        )
    spec = variant(info.spec, **usual | dict(overrides))
    if spec.num_layers != info.spec.num_layers or _shapes(spec) != _shapes(info.spec):
        given = ", ".join(f"{name}={value!r}" for name, value in overrides.items())
        raise ValueError(f"{given} does not fit the arrays of layer {info.name!r}, which is {info.spec}")
    if is_built_in(info.spec) and not is_built_in(spec) and not is_open(info, "cell"):
        raise ValueError(
            f"cell={spec.cell!r} would replace the {info.spec.cell} of layer {info.name!r}. To give its "
            "weights another function, write cuprnn.Weights(dataclasses.replace(w.spec, cell=cell), w.flat)"
        )
    assumed = {name: why for name, why in info.assumed.items() if name not in settled}
    for field, why in assumed.items():
        if not has_default(info.spec, field):
            raise Unsupported(
                f"the {field} of layer {info.name!r} is not known: {why}. {repair(info.spec, field)}"
            )
    return info.amended(spec=spec, assumed=assumed, unsupported={})


def _shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
    return shapes_of(variant(spec, learned_state=False) if spec.learned_state else spec)
