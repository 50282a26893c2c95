"""Where a layer and direction's parameter leaves lie in one member's flat vector."""

from cuprnn._arrays import Array
from cuprnn._compiler.graph import Node
from cuprnn._layout import key, layout_of
from cuprnn._steps import state_names
from cuprnn.spec import Spec


def offset_of(spec: Spec, leaf: Node, layer: int, direction: int) -> int:
    kind, name = leaf.attribute
    slots = layout_of(spec).slots
    if kind == "learned":  # one array serves the whole stack
        return (
            slots[f"{state_names(spec)[name]}0"].offset + (layer * spec.directions + direction) * leaf.width
        )
    return slots[key(name, layer, direction)].offset


def view_of(spec: Spec, flat: Array, leaf: Node, layer: int, direction: int) -> Array:
    start = offset_of(spec, leaf, layer, direction)
    return flat[start : start + leaf.shape[0] * leaf.width].reshape(leaf.shape)
