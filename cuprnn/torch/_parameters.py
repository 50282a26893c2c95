"""A module's parameters as one flat vector, laid out as `Weights.flat` is."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cuprnn._cache import cached
from cuprnn._compiler import graph, step
from cuprnn._compiler.operations import COMPARISONS
from cuprnn._layout import key, layout_of, learned_key
from cuprnn._steps import carries_h, given_of, parameters_of, state_names, state_shapes, state_sizes, step_of
from cuprnn.spec import Spec, cell_name, is_built_in
from cuprnn.torch import _private
from cuprnn.torch._errors import KindError, ShapeError
from cuprnn.torch._indices import takes_indices
from cuprnn.torch._memory import strides_of
from cuprnn.torch._settings import describe

_KINDS = (
    *("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"),
    *("weight_ch", "ln_ih", "ln_hh", "ln_c", "ln_c_bias"),
)


class FlatLayout:
    """Moves between the flat vector and a list of parameters in the order of `names`.

    It also holds what a call needs of the spec, as values that `torch.compile` can read.

    Attributes:
        members: (E,) for an ensemble, else ().
        learned: For each state, the place of its learned value among the parameters, or `None`.
        constants: The places of the parameters that no state's gradient reaches, each with the taps' that do.
        given_ranks: For each given value, how many axes it has in one sequence.
        takes_indices: Under autocast it runs in the parameters' type.
    """

    def __init__(self, spec: Spec) -> None:
        slots, member_size = layout_of(spec)
        self.spec, self.description, self.is_own = spec, describe(spec), not is_built_in(spec)
        self.members: tuple[int, ...] = (spec.ensemble,) * (spec.ensemble > 0)
        self.names, self.size = list(slots), member_size * (spec.ensemble or 1)
        self.buffer_names = [f"w.{name}" for name in slots]
        self.shapes = [(*self.members, *slot.shape) for slot in slots.values()]
        self.state_names, self.state_sizes = state_names(spec), state_sizes(spec)
        self.state_axes, self.cell_name = state_shapes(spec), cell_name(spec)
        self.given_ranks = {name: len(shape) for name, shape in given_of(spec).items()}
        self.input_size, self.directions = spec.input_size, spec.directions
        self.depth, self.last_merge = spec.num_layers * spec.directions, spec.layer_merge(spec.num_layers - 1)
        self.learned = [
            self.names.index(learned_key(name)) if spec.learned_state else None for name in self.state_names
        ]
        self._carries_h = carries_h(spec)
        self.takes_indices = self.is_own and any(
            takes_indices(step_of(spec, layer)) for layer in range(spec.num_layers)
        )
        constants = _constants(spec) if self.is_own else {}
        self.constants = [
            (index, constants[name]) for index, name in enumerate(self.names) if name in constants
        ]
        self._offsets = [slot.offset for slot in slots.values()]
        self._sizes = [slot.end - slot.offset for slot in slots.values()]
        self._strides = [(member_size,) * len(self.members) + strides_of(s.shape) for s in slots.values()]

    def state_shapes(self, size: Any) -> list[tuple[Any, ...]]:
        """Flat, as the operator has them."""
        return [(*self.members, self.depth, size, width) for width in self.state_sizes]

    def exact_dtypes(self, half: torch.dtype, zoneout: float) -> list[torch.dtype]:
        """Those in which the states lose nothing. h may be `half` where only GEMMs read it."""
        return [torch.float32 if self._carries_h or zoneout else half] + [torch.float32] * len(
            self.learned[1:]
        )

    def filled(
        self,
        states: Sequence[Tensor | None],
        parameters: Sequence[Tensor],
        size: Any,
        dtypes: Sequence[torch.dtype],
        x: Tensor,
    ) -> list[Tensor]:
        """The states of `size` sequences, with the learned one or zeros for any that is `None`."""
        found = []
        for state, place, shape, dtype in zip(
            states, self.learned, self.state_shapes(size), dtypes, strict=True
        ):
            if state is None:
                start = x.new_zeros((), dtype=dtype) if place is None else parameters[place]
                state = start.expand(shape).to(dtype)
            found.append(state)
        return found

    def views(self, flat: Tensor) -> list[Tensor]:
        """`split` in less time, for a plain, contiguous tensor outside any graph."""
        return [*map(_private.alias, itertools.repeat(flat), self.shapes, self._strides, self._offsets)]

    def split(self, flat: Tensor) -> list[Tensor]:
        parts = flat.reshape(*self.members, -1).split_with_sizes(self._sizes, -1)
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, parameters: Sequence[Tensor], like: Tensor) -> Tensor:
        """The parameters as one vector. `like` stands in where the cell has none."""
        self.check(parameters)
        return joined(parameters, self.members, like)

    def check(self, parameters: Sequence[Tensor]) -> None:
        for name, shape, parameter in zip(self.names, self.shapes, parameters, strict=True):
            if parameter.shape != shape:
                raise ShapeError(f"{name} must have shape {shape}; got {tuple(parameter.shape)}")
            if parameter.device != parameters[0].device:
                raise KindError(
                    f"{name} is on {parameter.device}, but {self.names[0]} is on {parameters[0].device}"
                )


class WholeLayout(FlatLayout):
    """The flat vector itself as the only parameter, with no learned state to take from it."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.names, self.buffer_names, self.shapes, self.members = ["weights"], ["w"], [(self.size,)], ()
        self._offsets, self._sizes, self._strides = [0], [self.size], [(1,)]
        self.learned = [None] * len(self.learned)


whole_layout = cached(64)(WholeLayout)


def joined(parameters: Sequence[Tensor], members: Sequence[int], like: Tensor) -> Tensor:
    if not parameters:
        return like.new_empty(0)
    parts = [parameter.reshape(*members, -1) for parameter in parameters]
    return (torch.cat(parts, -1) if len(parts) > 1 else parts[0]).reshape(-1)


def names_by_direction(spec: Spec) -> list[list[str]]:
    """The parameters' names for each layer and direction, in the order that `torch.nn` registers them.

    Optimisers' state dicts and seeded initialisation go by that order.
    """

    def kinds(layer: int) -> list[str]:
        own = list(parameters_of(spec, layer))
        return sorted(own, key=_KINDS.index) if is_built_in(spec) else own

    return [
        [key(kind, layer, direction) for kind in kinds(layer)]
        for layer in range(spec.num_layers)
        for direction in range(spec.directions)
    ]


def _constants(spec: Spec) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for layer in range(spec.num_layers):
        cell = step_of(spec, layer)
        stops = {node for node in graph.walk(cell.roots) if node.op in ("stop_gradient", *COMPARISONS)}
        reached = set(graph.walk(cell.new_states, stops))
        taps = {
            name: set(graph.walk([node], stops)) for name, node in cell.taps if layer == spec.num_layers - 1
        }
        for kind, shape in cell.parameters:
            if math.prod(shape) and (leaf := step.parameter(kind, shape)) not in reached:
                through = [name for name, nodes in taps.items() if leaf in nodes]
                found |= {key(kind, layer, direction): through for direction in range(spec.directions)}
    return found
