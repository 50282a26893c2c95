"""Contenders under PyTorch: `torch.nn`, and this package's modules that replace it."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

from cuprnn import Unsupported, Weights, _arrays
from cuprnn._arrays import Array
from cuprnn.diagnostics.bench.harness import Runner, waiter
from cuprnn.diagnostics.bench.workload import Results, Workload

if TYPE_CHECKING:
    import torch

Tensor: TypeAlias = "torch.Tensor"
Layer: TypeAlias = "torch.nn.RNNBase"
Returned: TypeAlias = tuple[Tensor, Tensor, Sequence[Tensor] | None]
"""y, the final h, and the gradients of x and then of each parameter, in the order of the flat vector."""


def torch_for(device: str) -> ModuleType:
    """`torch`, if it is there and can use the device."""
    try:
        import torch
    except ImportError as error:
        raise Unsupported("PyTorch is not installed") from error
    if device != "cpu" and not torch.cuda.is_available():
        raise Unsupported("this PyTorch cannot use the GPU")
    return torch


def tensor(array: Array) -> Tensor:
    """The same memory as a tensor."""
    import torch

    if array.dtype.name == "bfloat16":  # DLPack does not carry NumPy's
        return torch.from_dlpack(array.view("int16")).view(torch.bfloat16)
    return torch.from_dlpack(array)


def x_and_dy(workload: Workload) -> tuple[Tensor, "Tensor | None"]:
    """As rows where the batch is ragged. In training, x asks for its gradient."""
    arranged = workload.rows if workload.shape.ragged else lambda padded: padded
    x = tensor(arranged(workload.x)).requires_grad_(workload.train)
    return x, tensor(arranged(workload.dy)) if workload.train else None


def h_of(state: "Tensor | tuple[Tensor, ...]") -> Tensor:
    return state[0] if isinstance(state, tuple) else state


def results_of(returned: Returned) -> Results:
    import torch

    y, h, gradients = returned
    found = {"y": y, "h": h}
    if gradients is not None:
        found |= {"dx": gradients[0], "dw": torch.cat([part.reshape(-1) for part in gradients[1:]])}
    return {
        name: _arrays.as_array(value.detach().float().contiguous(), name) for name, value in found.items()
    }


def runner(
    workload: Workload,
    run: Callable[[], Any],
    results: Callable[[Any], Results] = results_of,
    threads: bool = True,
) -> Runner:
    """It runs with autograd and the TF32 switches set for the workload. `threads` are those of backward."""
    import torch

    @contextlib.contextmanager
    def switched() -> Iterator[None]:
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        before = cudnn.allow_tf32, matmul.allow_tf32
        cudnn.allow_tf32 = matmul.allow_tf32 = workload.tf32
        try:
            with torch.set_grad_enabled(workload.train), torch.autograd.set_multithreading_enabled(threads):
                yield
        finally:
            cudnn.allow_tf32, matmul.allow_tf32 = before

    held = None if workload.device == "cpu" else 0  # PyTorch keeps no count of its memory on the host
    return workload.runner(run, results, held)._replace(around=switched)


def module(package: str, workload: Workload, threads: bool = True, state: bool = False) -> Runner:
    """The layer from `"torch.nn"` or `"cuprnn.torch"`. With `state`, an LSTM is passed its zero state."""
    shape, train = workload.shape, workload.train
    torch = torch_for(workload.device)
    layer, (x, dy) = layer_of(package, workload.w).train(train), x_and_dy(workload)
    inputs = [x, *(getattr(layer, name) for name in workload.w)]
    start = (x.new_zeros(shape.layers, shape.batch, shape.hidden),) * 2 if state else None
    if shape.ragged:
        x = torch.nn.utils.rnn.PackedSequence(x, torch.tensor(workload.packed(workload.x).batch_sizes))

    def run() -> Returned:
        y, final = layer(x, start)
        y = y.data if shape.ragged else y
        return y, h_of(final), torch.autograd.grad(y, inputs, dy) if train else None

    return runner(workload, run, threads=threads)


def inline(workload: Workload) -> Runner:
    """Our module without the hand-over to autograd's thread, which a model pays once for all its layers."""
    if not workload.train:
        raise Unsupported("it differs from cuprnn.torch in training only")
    return module("cuprnn.torch", workload, threads=False)


def stepped(workload: Workload) -> Runner:
    """`torch.nn`'s layer, one step to a call."""
    torch = torch_for(workload.device)
    layer, wait = layer_of("torch.nn", workload.w).eval(), waiter(workload.device)
    steps = tensor(workload.x).split(1)

    def run() -> tuple[list[Tensor], Any]:
        ys, state = [], None
        for x_t in steps:
            y_t, state = layer(x_t, state)
            ys.append(y_t)
            if workload.mode == "awaited":
                wait()
        return ys, state

    return runner(workload, run, lambda ran: results_of((torch.cat(ran[0]), h_of(ran[1]), None)))


def layer_of(package: str, w: Weights) -> Layer:
    """The package's module with a copy of these weights."""
    spec, like = w.spec, tensor(w.flat)
    kind, _, nonlinearity = str(spec.cell).partition("_")
    layer = getattr(importlib.import_module(package), kind.upper())(
        spec.input_size,
        spec.hidden_size,
        spec.num_layers,
        bidirectional=spec.bidirectional,
        device=like.device,
        dtype=like.dtype,
        **({"nonlinearity": nonlinearity} if nonlinearity else {}),
    )
    layer.load_state_dict({name: tensor(view) for name, view in w.items()})
    layer.flatten_parameters()
    return layer
