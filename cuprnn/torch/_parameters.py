"""A module's parameters as one flat vector, laid out as `Weights.flat` is."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cuprnn._layout import key, layout_of, learned_key
from cuprnn.spec import Spec, is_built_in, parameters_of, state_names, state_sizes
from cuprnn.torch._errors import KindError, ShapeError
from cuprnn.torch._memory import dense
from cuprnn.torch._settings import describe

_KINDS = (
    *("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"),
    *("weight_ch", "ln_ih", "ln_hh", "ln_c", "ln_c_bias"),
)
_dtype_of = operator.attrgetter("dtype")


class FlatLayout:
    """Moves between the flat vector and a list of parameters in the order of `names`.

    It also holds what a call needs of the spec, as values that `torch.compile` can read.

    Attributes:
        members: (E,) for an ensemble, else ().
        learned: For each state, the place of its learned value among the parameters, or `None`.
    """

    def __init__(self, spec: Spec) -> None:
        slots, member_size = layout_of(spec)
        self.spec, self.description, self.is_own = spec, describe(spec), not is_built_in(spec)
        self.members: tuple[int, ...] = (spec.ensemble,) * (spec.ensemble > 0)
        self.names, self.size = list(slots), member_size * (spec.ensemble or 1)
        self.shapes = [(*self.members, *slot.shape) for slot in slots.values()]
        self.state_names, self.state_sizes = state_names(spec), state_sizes(spec)
        self.input_size, self.directions = spec.input_size, spec.directions
        self.depth, self.last_merge = spec.num_layers * spec.directions, spec.layer_merge(spec.num_layers - 1)
        self.learned = [
            self.names.index(learned_key(name)) if spec.learned_state else None for name in self.state_names
        ]
        self._offsets = [slot.offset for slot in slots.values()]
        self._sizes = [slot.end - slot.offset for slot in slots.values()]
        self._strides = [(member_size,) * len(self.members) + _strides(s.shape) for s in slots.values()]

    def views(self, flat: Tensor) -> list[Tensor]:
        """`split` in less time, for a plain, contiguous tensor outside any graph."""
        start = flat.storage_offset()
        offsets = [start + offset for offset in self._offsets] if start else self._offsets
        return list(map(flat.as_strided, self.shapes, self._strides, offsets))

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
        self.names, self.shapes, self.members = ["weights"], [(self.size,)], ()
        self._offsets, self._sizes, self._strides = [0], [self.size], [(1,)]
        self.learned = [None] * len(self.learned)


class FlatBuffer:
    """The vector that a module's parameters are views of, so that a call needs no copy of them.

    There is none if some are tied, computed, sharded or unlike the others. Nor has an ensemble one: its views
    would have gaps, which fused optimisers refuse.
    """

    def __init__(self, layout: FlatLayout) -> None:
        self.layout = layout
        self.bundle: Any = None  # a weak reference, for `_bundle`
        self._held: tuple[Tensor, list[Tensor], list[torch.dtype]] | None = None

    def weights(self, parameters: Sequence[Tensor], x: Tensor) -> Tensor:
        """Their values now, as the operator takes them beside x."""
        flat = self._flat_under(parameters)
        if flat is None:
            with torch.no_grad():
                flat = dense(self.layout.join(parameters, x))
        return flat if flat.dtype is x.dtype and flat.device == x.device else flat.to(x)

    def gather(self, parameters: Sequence[Any]) -> None:
        """Make the parameters views of one vector, unless they are or cannot be."""
        if any(type(p) is not torch.nn.Parameter or p.is_meta for p in parameters):
            self._held = None
            return
        if self._flat_under(parameters) is not None:
            return
        self._held = None
        if self.layout.members or len({(p.dtype, p.device) for p in parameters}) != 1:
            return
        if len({p.data_ptr() for p in parameters}) < len(parameters):
            return
        first = parameters[0].data
        room = first.untyped_storage().nbytes() // first.element_size() - first.storage_offset()
        if room >= self.layout.size:  # they may lie in order already, as when another process shares them
            self._hold(first.as_strided((self.layout.size,), (1,)))
        if self._flat_under(parameters) is None:
            flat = self.layout.join([p.data for p in parameters], first).contiguous()
            self._hold(flat.share_memory_() if first.is_shared() else flat)
            for parameter, view in zip(parameters, self.layout.views(flat), strict=True):
                parameter.data = view

    def _hold(self, flat: Tensor) -> None:
        views = self.layout.views(flat)
        self._held = flat, views, [flat.dtype] * len(views)

    def _flat_under(self, parameters: Sequence[Tensor]) -> Tensor | None:
        if self._held is None:
            return None
        flat, views, dtypes = self._held
        if [*map(_dtype_of, parameters)] != dtypes or parameters[0].device != flat.device:
            return None
        return flat if all(map(Tensor.is_set_to, parameters, views)) else None


def joined(parameters: Sequence[Tensor], members: Sequence[int], like: Tensor) -> Tensor:
    if not parameters:
        return like.new_empty(0)
    parts = [parameter.reshape(*members, -1) for parameter in parameters]
    return (torch.cat(parts, -1) if len(parts) > 1 else parts[0]).flatten()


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


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, size * strides[0])
    return tuple(strides[: len(shape)])
