"""One edge to the parameters for all the steps of a loop.

Autograd adds up the steps' gradients with a launch for each edge. So a loop's calls lead to one node, which
takes the sum as a flat vector and splits it once.
"""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cuprnn.torch import _private
from cuprnn.torch._parameters import FlatLayout


class Bundle:
    """The loop's graph keeps it alive. It holds no values, so it cannot be out of date.

    Attributes:
        handle: Stands for the flat vector in the graph.
    """

    __slots__ = ("__weakref__", "handle", "parameters", "stream")

    def __init__(self, layout: FlatLayout, parameters: Sequence[Tensor], stream: int) -> None:
        self.parameters, self.stream, self.handle = parameters, stream, _attach(layout, *parameters)


class Bundles:
    """Those of the calls that pass one guard, and so agree in the parameters' forms."""

    def __init__(self, layout: FlatLayout) -> None:
        self._layout = layout
        self._last: weakref.ref[Bundle] | None = None

    def find(self, parameters: Sequence[Tensor], stream: int) -> Bundle:
        """That of the step before, unless anything that its node has recorded has changed."""
        found = self._last() if self._last else None
        if found is None or found.stream != stream or not _are_the_same(parameters, found.parameters):
            found = Bundle(self._layout, parameters, stream)
            self._last = weakref.ref(found)
        return found

    def forget(self) -> None:
        self._last = None


def _are_the_same(new: Sequence[Tensor], old: Sequence[Tensor]) -> bool:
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
