"""What the PyTorch tests share. Importing it skips them where PyTorch is absent."""

import numpy as np
import pytest

import cuprnn
from tests import support

torch = pytest.importorskip("torch")
ours = pytest.importorskip("cuprnn.torch")

on_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def precision_on(device):
    """float32 on the GPU, where float64 would leave the fused kernels out."""
    return "float64" if device == "cpu" else "float32"


def twins(kind, device, *arguments, **keywords):
    """Our module on `device`, and torch.nn's with the same values in float64 on the CPU."""
    theirs = getattr(torch.nn, kind)(*arguments, **keywords).double()
    module = getattr(ours, kind)(*arguments, **keywords).to(device, getattr(torch, precision_on(device)))
    module.load_state_dict(theirs.state_dict())
    return module, theirs


def beside(module, values):
    """A leaf with these values that needs a gradient, on the module's device and in its dtype."""
    return values.detach().to(next(module.parameters()), copy=True).requires_grad_()


def leaves(value):
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        return [value.data]
    return [leaf for part in value for leaf in leaves(part)] if isinstance(value, tuple | list) else [value]


def loss_of(results):
    """A sum that weighs every element differently, and alike on every device."""
    return sum(
        (part * torch.arange(part.numel(), device=part.device).add(1.0).sin().to(part).view(part.shape)).sum()
        for part in leaves(results)
    )


def with_gradients(module, results, *inputs):
    """The results, then the gradients of `loss_of` them for the inputs and every parameter."""
    return [*leaves(results), *torch.autograd.grad(loss_of(results), [*inputs, *module.parameters()])]


def host(tensor):
    return tensor.detach().cpu().double().numpy()


def assert_all_close(actual, expected, precision):
    for index, (found, wanted) in enumerate(zip(leaves(actual), leaves(expected), strict=True)):
        support.assert_close(host(found), host(wanted), precision, f"tensor {index}")


def assert_all_equal(actual, expected):
    for found, wanted in zip(leaves(actual), leaves(expected), strict=True):
        support.assert_same_bits(host(found), host(wanted))


def run_case(case, device, backend):
    """`support.run` of a case, through a module."""

    def tensor(array):
        if array.dtype == np.bool_:
            return torch.tensor(array, device=device)
        return torch.tensor(support.host(array)).to(device, getattr(torch, array.dtype.name))

    options = {name: value for name, value in case.options.items() if name != "tf32"}
    per_call = {name: options.pop(name) for name in ("lengths", "seed") if name in options}
    per_call |= {name: tensor(options.pop(name)) for name in ("mask", "reset") if name in options}
    module = ours.RNNBase.from_weights(case.w, device=device, backend=backend, **options)
    x, *state = (tensor(part).requires_grad_() for part in (case.x, *case.state) if part is not None)
    results = leaves(module(x, tuple(state) if len(state) == 2 else state[0], **per_call))
    given = [tensor(part) for part in (case.dy, *case.dstate) if part is not None]
    torch.autograd.backward(results, given)

    def as_state(parts):
        return cuprnn.State(*map(host, parts))

    dw = {name: host(parameter.grad) for name, parameter in module.named_parameters()}
    dstate = as_state(part.grad for part in state)
    return support.named(host(results[0]), as_state(results[1:]), dw, host(x.grad), dstate)
