"""One call of a module: cuprnn's forward and backward as a node of PyTorch's graph."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cuprnn._errors import Unsupported
from cuprnn.torch._parameters import FlatLayout

Results = tuple[Tensor, Tensor, Tensor | None]


class Wishes(NamedTuple):
    """Which gradients a backward has to give."""

    x: bool
    h: bool
    c: bool
    dw_dtype: torch.dtype | None  # `None` if no parameter needs one
    retain: bool


class Job(Protocol):
    """What a call needs besides the tensors that get a gradient, and the way to run it."""

    def forward(self, x: Tensor, h: Any, c: Any, taped: bool) -> tuple[Results, Any]:
        """y, h and c, and a tape or `None`."""

    def backward(self, tape: Any, given: tuple[Any, ...], wishes: Wishes) -> list[Any]:
        """From the gradients of y, h and c, those of x, h, c and the flat parameters."""


class Done(NamedTuple):
    """A forward that has run, outside the graph."""

    job: Job
    tape: Any
    layout: FlatLayout
    results: Results


def is_tracked(inputs: tuple[Tensor | None, ...]) -> bool:
    """Whether a call has to be a node of the graph."""
    if torch._C._are_functorch_transforms_active():
        _refuse_transformed([part for part in inputs if part is not None])
    # In forward mode the node refuses a tangent, which would otherwise be dropped in silence.
    if forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and any(part is not None and part.requires_grad for part in inputs)


def _refuse_transformed(inputs: list[Tensor]) -> None:
    if any(map(torch._C._functorch.is_functorch_wrapped_tensor, inputs)):
        raise Unsupported(
            "torch.func's transforms cannot see into cuprnn's layers. Use torch.autograd.grad, and a loop"
        )


class Recurrence(torch.autograd.Function):
    """`(done, x, h, c, *parameters) -> y, h, c` ties the results to what they came from."""

    @staticmethod
    def forward(ctx: Any, done: Done, x: Tensor, h: Any, c: Any, *parameters: Tensor) -> Results:
        job, tape, layout, results = done
        ctx.work = job, tape, layout
        ctx.set_materialize_grads(False)
        # The tape borrows these. Saving them makes PyTorch refuse a backward after a write to one.
        ctx.save_for_backward(x, h, c, results[0], *parameters)
        return results

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, dy: Tensor | None, dh: Tensor | None, dc: Tensor | None) -> tuple[Any, ...]:
        x, h, c, _, *parameters = ctx.saved_tensors
        (job, tape, layout), (_, need_x, need_h, need_c, *need_w) = ctx.work, ctx.needs_input_grad
        if tape is None:
            raise Unsupported("zoneout has no gradient in eval mode. Call train(), or set zoneout to 0")
        retain = torch._C._autograd._get_current_graph_task_keep_graph()
        # Under autocast the sum over all steps could overflow a half type.
        dw_dtype = torch.float32 if parameters[0].dtype == torch.float32 else x.dtype
        wishes = Wishes(need_x, need_h, need_c, dw_dtype if any(need_w) else None, retain)
        *gradients, dw = job.backward(tape, (dy, dh, dc), wishes)
        if not retain:
            ctx.work = None  # it may hold a copy of the weights
        gradients += [None] * len(parameters) if dw is None else layout.split(dw)
        if torch.is_grad_enabled():
            gradients = FirstOrderOnly.apply(gradients, x, h, c, dy, dh, dc, *parameters)
        return None, *gradients


class FirstOrderOnly(torch.autograd.Function):
    """Ties gradients to all that they depend on, so that differentiating them raises.

    `once_differentiable` looks at dy alone: with a constant dy it would silently drop the term.
    """

    @staticmethod
    def forward(ctx: Any, gradients: list[Any], *sources: Any) -> tuple[Any, ...]:
        return tuple(None if gradient is None else gradient.detach() for gradient in gradients)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise Unsupported(
            "cuprnn's layers have no gradient of a gradient. For one, use torch.nn's layer "
            "under torch.backends.cudnn.flags(enabled=False)"
        )
