"""Where the kernels find a layer's parameters in the flat vector."""

import functools
from typing import NamedTuple

from cuprnn._layout import key, layout_of
from cuprnn.spec import Spec

# In the order of `Parameter` in cell.cuh.
KINDS = ("weight_hh", "bias_ih", "bias_hh", "weight_ch", "ln_ih", "ln_hh", "ln_c", "ln_c_bias", "h0", "c0")
PLACES_FORMAT = f"{2 * len(KINDS)}q"


class Matrices(NamedTuple):
    inputs: int  # the width of the layer's input
    weight_ih: int | None  # the first direction's offset; `None` with `skip_input`
    weight_hh: int
    stride: int  # from one direction to the next


@functools.lru_cache(maxsize=256)
def matrices_of(spec: Spec, layer: int) -> Matrices:
    slots = layout_of(spec).slots
    first, second = slots.get(key("weight_ih", layer, 0)), slots[key("weight_hh", layer, 0)]
    stride = second.end - (first or second).offset
    return Matrices(
        spec.layer_input_size(layer), None if first is None else first.offset, second.offset, stride
    )


@functools.lru_cache(maxsize=256)
def places_of(spec: Spec, layer: int) -> tuple[int, ...]:
    """`Places` in cell.cuh, from `layer` on: over its directions if it has two, else over the layers."""
    following = (layer, 1) if spec.bidirectional else (min(layer + 1, spec.num_layers - 1), 0)
    first, second = _offsets(spec, layer, 0), _offsets(spec, *following)
    return *first, *(end - start for start, end in zip(first, second, strict=True))


def _offsets(spec: Spec, layer: int, direction: int) -> list[int]:
    slots = layout_of(spec).slots

    def offset(kind: str) -> int:
        if kind in slots:  # a learned state is one array for the whole stack
            return slots[kind].offset + (layer * spec.directions + direction) * spec.hidden_size
        slot = slots.get(key(kind, layer, direction))
        return -1 if slot is None else slot.offset

    return list(map(offset, KINDS))
