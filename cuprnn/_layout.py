"""Where each parameter lies in the flat vector of one model. An ensemble's members follow each other.

For a built-in cell the order is cuDNN's, so that it can take the vector without a copy: every matrix by
layer, then direction, then every bias likewise. What cuDNN does not know follows at the end. For any other
cell, what keeps the next one aligned comes first.
"""

import math
from typing import NamedTuple

from cuprnn._cache import cached
from cuprnn._steps import parameters_of, state_names, state_sizes
from cuprnn.cells import _built_in
from cuprnn.spec import Spec, is_built_in

Shape = tuple[int, ...]

_ALIGNMENT = 8  # elements: 16 bytes in the half types, which tensor cores load at once


class Slot(NamedTuple):
    offset: int
    shape: Shape

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape)


class Layout(NamedTuple):
    slots: dict[str, Slot]
    size: int


def key(kind: str, layer: int, direction: int) -> str:
    """PyTorch's name for a parameter. A lone reversed direction is direction 0, and has no suffix."""
    return f"{kind}_l{layer}_reverse" if direction else f"{kind}_l{layer}"


def learned_key(state: str) -> str:
    return f"{state}0"


@cached()
def layout_of(spec: Spec) -> Layout:
    parameters = [
        (_group(spec, kind, shape), key(kind, layer, direction), shape)
        for layer in range(spec.num_layers)
        for direction in range(spec.directions)
        for kind, shape in parameters_of(spec, layer).items()
    ]
    shapes = [(name, shape) for _, name, shape in sorted(parameters, key=lambda entry: entry[0])]
    if spec.learned_state:
        for state, width in zip(state_names(spec), state_sizes(spec), strict=True):
            shapes.append((learned_key(state), (spec.num_layers * spec.directions, 1, width)))
    slots, size = {}, 0
    for name, shape in shapes:
        if name in slots:
            raise ValueError(f"a learned state and a parameter would both be called {name}; rename one")
        slots[name] = Slot(size, shape)
        size = slots[name].end
    return Layout(slots, size)


def _group(spec: Spec, kind: str, shape: Shape) -> int:
    if is_built_in(spec):
        return next((index for index, kinds in enumerate(_built_in.GROUPS) if kind in kinds), 2)
    return (math.prod(shape) % _ALIGNMENT > 0) if len(shape) >= 2 else 2 + (math.prod(shape) % _ALIGNMENT > 0)
