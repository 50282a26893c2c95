"""Where a layer and direction's parameter leaves lie in one member's flat vector."""

from cuprnn._arrays import Array
from cuprnn._compiler.graph import Node
from cuprnn._layout import key, layout_of, learned_key
from cuprnn._steps import state_names
from cuprnn.spec import Spec


def slot_of(spec: Spec, leaf: Node, layer: int, direction: int) -> tuple[str, int]:
    """The name of the array that holds it, and how many elements come before it there."""
    kind, name = leaf.attribute
    if kind == "learned":  # one array serves the whole stack
        return learned_key(state_names(spec)[name]), (layer * spec.directions + direction) * leaf.width
    return key(name, layer, direction), 0


def offset_of(spec: Spec, leaf: Node, layer: int, direction: int) -> int:
    name, start = slot_of(spec, leaf, layer, direction)
    return layout_of(spec).slots[name].offset + start


def view_of(spec: Spec, flat: Array, leaf: Node, layer: int, direction: int) -> Array:
    start = offset_of(spec, leaf, layer, direction)
    return flat[start : start + leaf.shape[0] * leaf.width].reshape(leaf.shape)
