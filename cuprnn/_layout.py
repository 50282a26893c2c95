"""Where each parameter lies in the flat vector.

The order is cuDNN's, so that it can take the vector without a copy: every matrix by layer, then
direction, then every bias likewise. What cuDNN does not know follows at the end.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from cuprnn.spec import Spec

Shape = tuple[int, ...]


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


@functools.lru_cache(maxsize=256)
def layout_of(spec: Spec) -> Layout:
    slots, size = {}, 0
    for name, shape in _parameters(spec):
        slots[name] = Slot(size, shape)
        size = slots[name].end
    return Layout(slots, size)


def _parameters(spec: Spec) -> Iterator[tuple[str, Shape]]:
    for group in (_matrices, _biases, _extras):
        for layer in range(spec.num_layers):
            for direction in range(spec.directions):
                for kind, shape in group(spec, layer):
                    yield key(kind, layer, direction), shape
    if spec.learned_state:
        yield "h0", (spec.num_layers * spec.directions, 1, spec.state_size)
        if spec.cell == "lstm":
            yield "c0", (spec.num_layers * spec.directions, 1, spec.hidden_size)


def _matrices(spec: Spec, layer: int) -> Iterator[tuple[str, Shape]]:
    rows = spec.num_gates * spec.hidden_size
    if layer or not spec.skip_input:
        yield "weight_ih", (rows, spec.layer_input_size(layer))
    yield "weight_hh", (rows, spec.state_size)
    if spec.proj_size:
        yield "weight_hr", (spec.proj_size, spec.hidden_size)


def _biases(spec: Spec, layer: int) -> Iterator[tuple[str, Shape]]:
    if spec.bias in ("both", "input"):
        yield "bias_ih", (spec.num_gates * spec.hidden_size,)
    if spec.bias in ("both", "recurrent"):
        yield "bias_hh", (spec.num_gates * spec.hidden_size,)


def _extras(spec: Spec, layer: int) -> Iterator[tuple[str, Shape]]:
    if spec.peephole:
        yield "weight_ch", (3 * spec.hidden_size,)
    if spec.layer_norm:
        yield "ln_ih", (spec.num_gates * spec.hidden_size,)
        yield "ln_hh", (spec.num_gates * spec.hidden_size,)
        if spec.cell == "lstm":
            yield "ln_c", (spec.hidden_size,)
            yield "ln_c_bias", (spec.hidden_size,)
