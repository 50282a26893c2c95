"""One call of a module: cuprnn's forward and backward as a node of PyTorch's graph."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cuprnn import functional
from cuprnn._errors import Unsupported
from cuprnn.functional import Tape
from cuprnn.packing import PackedSequence
from cuprnn.spec import Spec
from cuprnn.torch._parameters import FlatLayout
from cuprnn.torch._tensors import call_on, to_array, to_tensor
from cuprnn.weights import Weights

Results = tuple[Tensor, Tensor, Tensor | None]


class Job(NamedTuple):
    """What a call needs besides the tensors that get a gradient."""

    spec: Spec
    layout: FlatLayout
    flat: Tensor  # the parameters' values, in x's dtype
    batch_sizes: Any  # of a packed x
    mask: Tensor | None
    reset: Tensor | None
    options: dict[str, Any]  # for the functional API
    draws_masks: bool

    def in_form(self, tensor: Tensor) -> Any:
        """x or dy as the functional API takes it."""
        array = to_array(tensor)
        return array if self.batch_sizes is None else PackedSequence(array, self.batch_sizes)


def run(job: Job, x: Tensor, h: Tensor | None, c: Tensor | None, parameters: list[Tensor]) -> Results:
    """y, h and c, attached to the graph if anything asks for a gradient."""
    inputs = x, h, c, *parameters
    tracked = torch.is_grad_enabled() and any(part is not None and part.requires_grad for part in inputs)
    # In forward mode the node refuses a tangent, which would otherwise be dropped in silence.
    if tracked or forward_ad._current_level >= 0:
        results: Results = Recurrence.apply(job, *inputs)
        return results
    return call_on(x.device, _forward, job, x, h, c, job.draws_masks)[0]


class Recurrence(torch.autograd.Function):
    """`(job, x, h, c, *parameters) -> y, h, c`. The parameters' values come through the job."""

    @staticmethod
    def forward(ctx: Any, job: Job, x: Tensor, h: Any, c: Any, *parameters: Tensor) -> Results:
        # A tape always draws zoneout's masks, whereas eval mode takes their expectation.
        taped = job.draws_masks or not job.options["zoneout"]
        results, ctx.tape = call_on(x.device, _forward, job, x, h, c, taped)
        ctx.job = job
        ctx.set_materialize_grads(False)
        # The tape borrows these. Saving them makes PyTorch refuse a backward after a write to one.
        ctx.save_for_backward(x, h, c, results[0], *parameters)
        return results

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, dy: Tensor | None, dh: Tensor | None, dc: Tensor | None) -> tuple[Any, ...]:
        x, h, c, _, *parameters = ctx.saved_tensors
        if ctx.tape is None:
            raise Unsupported("zoneout has no gradient in eval mode. Call train(), or set zoneout to 0")
        retain = torch._C._autograd._get_current_graph_task_keep_graph()
        arguments = ctx.job, ctx.tape, (dy, dh, dc), ctx.needs_input_grad[1:], parameters[0].dtype, retain
        gradients = call_on(x.device, _backward, *arguments)
        if not retain:
            ctx.job = None  # it may hold a copy of the weights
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


def _forward(job: Job, x: Tensor, h: Any, c: Any, taped: bool) -> tuple[Results, Tape | None]:
    w = Weights(job.spec, to_array(job.flat))
    state = None if h is None and c is None else (to_array(h), to_array(c))
    options = job.options | {"mask": to_array(job.mask), "reset": to_array(job.reset)}
    if taped:
        y, final, tape = functional.forward(w, job.in_form(x), state, **options)
    else:
        (y, final), tape = functional.infer(w, job.in_form(x), state, **options), None
    device = x.device
    return (_tensor_of(y, device), to_tensor(final.h, device), to_tensor(final.c, device)), tape


def _backward(
    job: Job, tape: Tape, given: tuple[Any, ...], wanted: tuple[bool, ...], master: torch.dtype, retain: bool
) -> list[Tensor | None]:
    """The gradients of x, h, c and each parameter. `master` is the parameters' own dtype."""
    (dy, dh, dc), device = given, job.flat.device
    parts = {"x": wanted[0], "state": wanted[1] or wanted[2], "w": any(wanted[3:])}
    total = None
    if parts["w"] and master == torch.float32 != job.flat.dtype:
        # Under autocast the sum over all steps could overflow a half type.
        total = torch.zeros_like(job.flat, dtype=master)
    if dy is not None:
        dy = to_array(dy) if job.options["output"] == "last" else job.in_form(dy)
    dw, dx, dstate = functional.backward(
        tape,
        dy,
        None if dh is None and dc is None else (to_array(dh), to_array(dc)),
        into=None if total is None else Weights(job.spec, to_array(total)),
        retain=retain,
        need=[part for part, needed in parts.items() if needed],
    )
    arrays = zip((dx, *(dstate or (None, None))), wanted, strict=False)
    gradients = [_tensor_of(array, device) if needed else None for array, needed in arrays]
    if dw is None:
        return gradients + [None] * len(job.layout.names)
    return gradients + job.layout.split(to_tensor(dw.flat, device) if total is None else total)


def _tensor_of(result: Any, device: torch.device) -> Any:
    return to_tensor(result.data if isinstance(result, PackedSequence) else result, device)
