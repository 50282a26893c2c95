"""One edge to the parameters for all the steps of a loop.

Autograd adds up the steps' gradients with a launch for each edge. So a loop's calls add theirs into one
flat vector, and lead to one node, which splits that once.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cuprnn.torch import _private
from cuprnn.torch._parameters import FlatLayout


class Bundle:
    """The loop's graph keeps it alive. It holds no parameter's values, so it cannot be out of date.

    Attributes:
        handle: Stands for the flat vector in the graph.
        totals: Its gradient so far, for each backward that is under way.
    """

    __slots__ = ("__weakref__", "handle", "parameters", "stream", "totals")

    def __init__(self, layout: FlatLayout, parameters: Sequence[Tensor], stream: int) -> None:
        self.parameters, self.stream, self.totals = parameters, stream, dict[int, Tensor]()
        self.handle = _attach(layout, self.totals, *parameters)


def bundle_of(last: Bundle | None, layout: FlatLayout, parameters: Sequence[Tensor], stream: int) -> Bundle:
    """That of the step before, which passed the same guard, unless its node has recorded something else."""
    if last is not None and last.stream == stream and _are_the_same(parameters, last.parameters):
        return last
    return Bundle(layout, parameters, stream)


def no_bundle() -> Bundle | None:
    """Stands for a weak reference to one."""
    return None


def _are_the_same(new: Sequence[Tensor], old: Sequence[Tensor]) -> bool:
    """Those without a gradient do not count."""
    return all(map(operator.is_, new, old)) or all(
        a is b or not a.requires_grad for a, b in zip(new, old, strict=True)
    )


class Split(torch.autograd.Function):
    """Hands each parameter its part of the gradient."""

    @staticmethod
    def forward(ctx: Any, layout: FlatLayout, totals: dict[int, Tensor], *parameters: Tensor) -> Tensor:
        ctx.layout, ctx.totals = layout, totals
        ctx.set_materialize_grads(False)
        return parameters[0].new_empty_strided((layout.size,), (0,))

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, dw: Tensor | None) -> tuple[Any, ...]:
        if (total := ctx.totals.pop(_private.current_backward(), None)) is not None:
            dw = total if dw is None else dw + total
        return None, None, *([None] * len(ctx.layout.names) if dw is None else ctx.layout.split(dw))


_attach = _private.bare_apply(Split)
