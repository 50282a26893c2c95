"""One call of a module: cuprnn's forward and backward as a node of PyTorch's graph."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cuprnn._errors import Unsupported
from cuprnn.torch._compile import never_compiled
from cuprnn.torch._parameters import FlatLayout

Results = tuple[Tensor, Tensor, Tensor | None]


class Operands(NamedTuple):
    """What differs between two runs of a job."""

    flat: Tensor  # the parameters' values, in x's dtype
    x: Tensor
    h: Tensor | None
    c: Tensor | None
    mask: Tensor | None
    reset: Tensor | None
    seed: int


class Wishes(NamedTuple):
    """Which gradients a backward has to give."""

    x: bool
    h: bool
    c: bool
    dw_dtype: torch.dtype | None  # `None` if no parameter needs one
    retain: bool


class Job(Protocol):
    """The way to run a call with certain shapes and options."""

    def forward(self, operands: Operands) -> tuple[Results, Any]:
        """y, h and c, and a tape or `None`."""

    def backward(self, tape: Any, given: tuple[Any, ...], wishes: Wishes) -> list[Any]:
        """From the gradients of y, h and c, those of x, h, c and the flat parameters."""


def is_tracked(sources: tuple[Any, ...]) -> bool:
    """Whether a call has to be a node of the graph. Refuses one that cannot be. `sources` are unchecked."""
    if torch._C._is_tracing():
        raise Unsupported("a trace would record constants. Export with cuprnn.save(module.to_weights(), …)")
    # In forward mode the node refuses a tangent, which would otherwise be dropped in silence.
    tracked = forward_ad._current_level >= 0
    if torch.is_grad_enabled():
        for source in sources:
            if getattr(source, "requires_grad", False):
                tracked = True
                break
    if torch._C._are_functorch_transforms_active() and (tracked or any(map(_is_transformed, sources))):
        raise Unsupported(
            "torch.func's transforms cannot see into cuprnn's layers. Use torch.autograd.grad, and a loop"
        )
    return tracked


def _is_transformed(source: Any) -> bool:
    return isinstance(source, Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(source)


def run(job: Job, operands: Operands, layout: FlatLayout, parameters: list[Any], tracked: bool) -> Results:
    """y, h and c. The node is made after the launch, so that the GPU works meanwhile."""
    results, tape = job.forward(operands)
    if tracked:
        results = _attach((job, tape, layout, results), operands.x, operands.h, operands.c, *parameters)
    return results


class Recurrence(torch.autograd.Function):
    """Ties the results of a forward that has run to what they came from."""

    @staticmethod
    def forward(
        ctx: Any, done: tuple[Job, Any, FlatLayout, Results], x: Tensor, h: Any, c: Any, *parameters: Tensor
    ) -> Results:
        ctx.work, results = done[:3], done[3]
        ctx.set_materialize_grads(False)
        # The tape borrows these. Saving them makes PyTorch refuse a backward after a write to one.
        ctx.save_for_backward(x, h, c, results[0], *parameters)
        return results

    @staticmethod
    @never_compiled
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


# `Recurrence.apply` without its slow search for torch.func's tensors, which `is_tracked` has refused.
_attach = super(torch.autograd.Function, Recurrence).apply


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
