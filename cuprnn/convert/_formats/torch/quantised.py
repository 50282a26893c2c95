"""Layers that `quantize_dynamic` packed, under the names that their parameters had before."""

import re
from collections.abc import Collection, Mapping

from cuprnn._layout import key
from cuprnn.convert._formats.pickles.tree import Tree, dotted_name
from cuprnn.convert._formats.quantisation import ROUNDS_INPUTS
from cuprnn.convert._found import Contents, Stored
from cuprnn.convert._state_dict import Module, layers_among

PARTS = [f"_packed_weight_{side}.{role}" for side in ("ih", "hh") for role in ("weight", "bias")]
_PACKED = re.compile(
    r"(?P<prefix>|.*?\.)(?:_all_weight_values\.(?P<entry>\d{1,6})\.param\.)?"
    r"_packed_weight_(?P<side>ih|hh)\.(?P<role>weight|bias)"
)
_READINGS = {1: "as_two_layers.", 2: "as_bidirectional."}


def contents(tree: Tree, modules: Mapping[str, Module], wrappers: Collection[str] = ()) -> Contents:
    """The layers among a tree's arrays, packed or not."""
    arrays = unpacked(tree.arrays, modules)
    found = layers_among(arrays, modules, wrappers)
    rounding = {name.rpartition(".")[0] for name, array in arrays.items() if array in tree.records.quantised}
    layers = [each.adding(ROUNDS_INPUTS) if dotted_name(each) in rounding else each for each in found.layers]
    return found._replace(layers=layers)


def unpacked(arrays: Mapping[str, Stored], modules: Mapping[str, Module]) -> dict[str, Stored]:
    renamed = {}
    for name, array in arrays.items():
        if not (match := _PACKED.fullmatch(name)):
            renamed[name] = array
            continue
        prefix, kind = match["prefix"], f"{match['role']}_{match['side']}"
        if match["entry"] is None:
            names = [prefix + kind]
        else:
            counts = _directions(arrays, prefix, modules.get(prefix[:-1], Module()))
            names = [
                prefix + _READINGS[count] * (len(counts) > 1) + key(kind, *divmod(int(match["entry"]), count))
                for count in counts
            ]
        renamed |= dict.fromkeys(names, array)
    return renamed


def _directions(arrays: Mapping[str, Stored], prefix: str, module: Module) -> list[int]:
    """A state dict only numbers the layers and directions. Two as wide as their input may be either."""

    def width(entry: int, side: str = "ih") -> tuple[int, ...]:
        array = arrays.get(f"{prefix}_all_weight_values.{entry}.param._packed_weight_{side}.weight")
        return array.shape[1:] if array else ()

    if "bidirectional" in module.fields:
        return [1 + module.fields["bidirectional"]]
    if any(width(entry) not in ((), width(0, "hh")) for entry in (1, 2)):
        return [2]
    return [1, 2] if width(1) == width(0) and not width(2) else [1]
