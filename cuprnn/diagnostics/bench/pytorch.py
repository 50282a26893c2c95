"""Contenders under PyTorch: `torch.nn`, and this package's modules that replace it."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._errors import Unsupported
from cuprnn.diagnostics.bench.measure import Runner, waiter
from cuprnn.diagnostics.bench.workload import Results, Workload
from cuprnn.weights import Weights


def torch_for(device: str) -> Any:
    """`torch`, if it is there and can use the device."""
    try:
        import torch
    except ImportError as error:
        raise Unsupported("PyTorch is not installed") from error
    if device != "cpu" and not torch.cuda.is_available():
        raise Unsupported("this PyTorch cannot use the GPU")
    return torch


@contextlib.contextmanager
def session(workload: Workload, train: bool) -> Iterator[Any]:
    """Yields `torch`, with autograd and its TF32 switches set for the workload."""
    torch = torch_for(workload.device)
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, matmul.allow_tf32
    cudnn.allow_tf32 = matmul.allow_tf32 = workload.options["tf32"]
    try:
        with torch.set_grad_enabled(train):
            yield torch
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = before


def tensor(array: Array) -> Any:
    """The same memory as a tensor."""
    import torch

    if array.dtype.name == "bfloat16":  # DLPack does not carry NumPy's
        return torch.from_dlpack(array.view("int16")).view(torch.bfloat16)
    return torch.from_dlpack(array)


def results_of(y: Any, h: Any, gradients: Any = None) -> Results:
    """`gradients` are those of x and then of each parameter, in the order of the flat vector."""
    import torch

    found = {"y": y, "h": h}
    if gradients is not None:
        found |= {"dx": gradients[0], "dw": torch.cat([part.reshape(-1) for part in gradients[1:]])}
    return {
        name: _arrays.as_array(value.detach().float().contiguous(), name) for name, value in found.items()
    }


def runner(workload: Workload, run: Callable[[], tuple[Any, ...]]) -> Runner:
    """`run` returns the arguments of `results_of`. PyTorch keeps no count of its memory on the host."""
    return Runner(run, lambda returned: results_of(*returned), None if workload.device == "cpu" else 0)


@contextlib.contextmanager
def module(package: str, workload: Workload, mode: str) -> Iterator[Runner]:
    """The layer from `package`: `"torch.nn"` or `"cuprnn.torch"`."""
    train, batch = mode == "train", workload.batch
    with session(workload, train) as torch:
        layer = layer_of(package, workload.w).train(train)
        rows = tensor(workload.x if batch.ragged else batch.pad(workload.x)).requires_grad_(train)
        x = torch.nn.utils.rnn.PackedSequence(rows, torch.tensor(batch.batch_sizes)) if batch.ragged else rows
        inputs = [rows, *(getattr(layer, name) for name in workload.w)]
        dy = tensor(workload.dy if batch.ragged else batch.pad(workload.dy)) if train else None

        def run() -> tuple[Any, ...]:
            y, state = layer(x)
            y = y.data if batch.ragged else y
            h = state[0] if isinstance(state, tuple) else state
            return y, h, torch.autograd.grad(y, inputs, dy) if train else None

        yield runner(workload, run)


@contextlib.contextmanager
def inline(workload: Workload, mode: str) -> Iterator[Runner]:
    """Our module without the hand-over to autograd's thread, which a model pays once for all its layers."""
    if mode != "train":
        raise Unsupported("it differs from cuprnn.torch in training only")
    with module("cuprnn.torch", workload, mode) as ready:
        import torch

        with torch.autograd.set_multithreading_enabled(False):
            yield ready


@contextlib.contextmanager
def stepped(workload: Workload, mode: str) -> Iterator[Runner]:
    """`torch.nn`'s layer, one step to a call."""
    with session(workload, train=False) as torch:
        layer, wait = layer_of("torch.nn", workload.w).eval(), waiter(workload.device)
        steps = tensor(workload.batch.pad(workload.x)).split(1)

        def run() -> tuple[Any, ...]:
            ys, state = [], None
            for x_t in steps:
                y_t, state = layer(x_t, state)
                ys.append(y_t)
                if mode == "awaited":
                    wait()
            return ys, state[0] if isinstance(state, tuple) else state

        yield runner(workload, run)._replace(results=lambda ran: results_of(torch.cat(ran[0]), ran[1]))


def layer_of(package: str, w: Weights) -> Any:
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
