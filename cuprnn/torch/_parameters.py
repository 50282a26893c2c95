"""A module's parameters as views of one buffer, laid out as `Weights.flat` is."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cuprnn._layout import key, layout_of
from cuprnn.spec import Spec

_KINDS = (
    *("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"),
    *("weight_ch", "ln_ih", "ln_hh", "ln_c", "ln_c_bias"),
)


class FlatLayout:
    """Moves between the flat vector and a list of parameters in the order of `names`."""

    def __init__(self, spec: Spec) -> None:
        slots, self.size = layout_of(spec)
        self.names = list(slots)
        self.shapes = [slot.shape for slot in slots.values()]
        self._offsets = [slot.offset for slot in slots.values()]
        self._strides = [torch.empty(shape, device="meta").stride() for shape in self.shapes]

    def split(self, flat: Tensor) -> list[Tensor]:
        """A view of `flat`, which is contiguous, for each parameter."""
        start = flat.storage_offset()
        offsets = [start + offset for offset in self._offsets] if start else self._offsets
        return list(map(flat.as_strided, self.shapes, self._strides, offsets))

    def join(self, parameters: Sequence[Tensor]) -> Tensor:
        """A flat copy of the parameters, outside any graph."""
        first = parameters[0]
        for name, shape, parameter in zip(self.names, self.shapes, parameters, strict=True):
            if parameter.shape != shape:
                raise ValueError(f"{name} must have shape {shape}; got {tuple(parameter.shape)}")
            if parameter.device != first.device:
                raise TypeError(f"{name} is on {parameter.device}, but {self.names[0]} is on {first.device}")
        return torch.cat([parameter.detach().reshape(-1) for parameter in parameters])

    def flatten(
        self, flat: Tensor | None, views: Sequence[Tensor], parameters: Sequence[Any]
    ) -> tuple[Tensor | None, Sequence[Tensor]]:
        """The buffer that holds the parameters and its views, moving them to a new one unless `flat` does.

        `views` are those of `flat`, if they are known. There is no buffer if the parameters cannot share
        one: some are tied, computed, sharded or unlike the others.
        """
        if any(type(p) is not torch.nn.Parameter or p.is_meta for p in parameters):
            return None, ()
        if flat is not None and flat.device == parameters[0].device:
            views = views or self.split(flat)
            if are_views(parameters, views):
                return flat, views
        if len({(p.dtype, p.device) for p in parameters}) > 1:
            return None, ()
        if len({p.data_ptr() for p in parameters}) < len(parameters):
            return None, ()
        flat = self.join(parameters)
        if parameters[0].is_shared():
            flat.share_memory_()
        views = self.split(flat)
        for parameter, view in zip(parameters, views, strict=True):
            parameter.data = view
        return flat, views


def are_views(parameters: Sequence[Tensor], views: Sequence[Tensor]) -> bool:
    """Whether each parameter covers the same memory as its view, and in the same way."""
    return all(p.dtype == view.dtype and p.is_set_to(view) for p, view in zip(parameters, views, strict=True))


def names_by_direction(spec: Spec) -> list[list[str]]:
    """The parameters' names for each layer and direction, in the order that `torch.nn` registers them.

    Optimisers' state dicts and seeded initialisation go by that order.
    """
    slots = layout_of(spec).slots
    return [
        [key(kind, layer, direction) for kind in _KINDS if key(kind, layer, direction) in slots]
        for layer in range(spec.num_layers)
        for direction in range(spec.directions)
    ]
