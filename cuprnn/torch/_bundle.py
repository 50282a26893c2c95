"""One edge to the parameters for all the steps of a loop.

Autograd adds up the steps' gradients with a launch for each edge. So a loop's calls lead to one node, which
takes the sum as a flat vector and splits it once.
"""

import operator
import weakref
from typing import Any

import torch
from torch import Tensor

from cuprnn.torch import _private
from cuprnn.torch._parameters import FlatLayout
from cuprnn.torch._storage import FlatBuffer

_needs_gradient = operator.attrgetter("requires_grad")


class Bundle:
    """The loop's graph keeps it alive. It holds no values, so it cannot be out of date.

    Attributes:
        handle: Stands for the flat vector in the graph.
    """

    __slots__ = ("__weakref__", "handle", "key", "parameters")

    def __init__(self, layout: FlatLayout, parameters: list[Tensor], key: tuple[Any, ...]) -> None:
        self.parameters, self.key, self.handle = parameters, key, _attach(layout, *parameters)


def bundle_of(buffer: FlatBuffer, parameters: list[Tensor], stream: int) -> Bundle:
    """That of the step before, unless anything that its node has recorded has changed."""
    first, found = parameters[0], buffer.bundle and buffer.bundle()
    key = stream, first.device, first.dtype, *map(_needs_gradient, parameters)
    if found is None or found.key != key or not _are_the_same(parameters, found.parameters):
        found = Bundle(buffer.layout, parameters, key)
        buffer.bundle = weakref.ref(found)
    return found


def _are_the_same(new: list[Tensor], old: list[Tensor]) -> bool:
    """Those without a gradient do not count."""
    return all(map(operator.is_, new, old)) or all(
        a is b or not a.requires_grad for a, b in zip(new, old, strict=True)
    )


class Split(torch.autograd.Function):
    """Hands each parameter its part of the gradient."""

    @staticmethod
    def forward(ctx: Any, layout: FlatLayout, *parameters: Tensor) -> Tensor:
        ctx.layout = layout
        ctx.set_materialize_grads(False)
        return parameters[0].new_empty_strided((layout.size,), (0,))

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, dw: Tensor | None) -> tuple[Any, ...]:
        return None, *([None] * len(ctx.layout.names) if dw is None else ctx.layout.split(dw))


_attach = _private.bare_apply(Split)
