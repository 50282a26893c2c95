"""What the PyTorch tests share. Importing it skips them where PyTorch is absent."""

import io

import numpy as np
import pytest

from cuprnn._core.state import as_state
from tests import support
from tests.frameworks.tensor_cases import without_dstate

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


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **options)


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


class Played:
    """A case of `support.random_case` as a module and tensors. A call runs the module on given tensors."""

    def __init__(self, case, device, backend="auto"):
        def tensor(array):
            if array.dtype == np.bool_:
                return torch.tensor(array, device=device)
            return torch.tensor(support.host(array)).to(device, getattr(torch, array.dtype.name))

        options = {name: value for name, value in case.options.items() if name != "tf32"}
        self.options = {
            name: options.pop(name) for name in ("lengths", "seed", "first_step") if name in options
        }
        self.options |= {name: tensor(options.pop(name)) for name in ("mask", "reset") if name in options}
        given = options.pop("given", {})
        self.given = {name: tensor(value).requires_grad_() for name, value in given.items()}
        self.options |= {"given": self.given} if given else {}
        self.module = ours.RNNBase.from_weights(case.w, device=device, backend=backend, **options)
        self.inputs = [
            tensor(part).requires_grad_() for part in (case.x, *(case.state or ())) if part is not None
        ]
        self.dy = case.dy if isinstance(case.dy, list | tuple) else [case.dy]
        self.cotangents = [tensor(part) for part in (*self.dy, *case.dstate) if part is not None]

    def __call__(self, x, *state, parameters=None):
        arguments = x, state if len(state) > 1 else state[0] if state else None
        if parameters is None:
            return leaves(self.module(*arguments, **self.options))
        return leaves(torch.func.functional_call(self.module, parameters, arguments, self.options))

    def named(self, results, again=False):
        """`support.named` of the results, and of the gradients that the case's cotangents give."""
        parameters, spec = dict(self.module.named_parameters()), self.module.spec
        loss = sum(
            (result * cotangent).sum() for result, cotangent in zip(results, self.cotangents, strict=True)
        )
        sources = [*self.inputs, *parameters.values(), *self.given.values()]
        found = map(host, torch.autograd.grad(loss, sources, materialize_grads=True, create_graph=again))
        ys, final = ([*map(host, part)] for part in (results[: len(self.dy)], results[len(self.dy) :]))
        dx, *dstate = (next(found) for _ in self.inputs)
        dw, dgiven = ({name: next(found) for name in names} for names in (parameters, self.given))
        y = ys[0] if isinstance(self.module.output, str) else ys
        return support.named(y, as_state(spec, final), dw, dx, dstate and as_state(spec, dstate), dgiven)


def run_case(case, device, backend):
    """`support.run` of a case, through a module."""
    played = Played(case, device, backend)
    return played.named(played(*played.inputs))


def assert_as_the_reference(found, case):
    expected = support.run(support.widened(case), support.CPU)
    expected = without_dstate(expected) if case.state is None else expected
    support.assert_results_close(found, expected, case)


def slow_gru(make):
    """Its h moves 0.2% of the way to tanh(3) at each step."""
    module = make()
    for name, parameter in module.named_parameters():
        parameter.data.copy_(torch.tensor([0, 6.25, 3]) if name.startswith("bias_ih") else torch.zeros(()))
    return module


def slow_lstm(make):
    """Its c moves 0.2% of the way to tanh(3) at each step."""
    module = make()
    for name, parameter in module.named_parameters():
        values = torch.tensor([-6.25, 6.25, 3, 3]) if name.startswith("bias_ih") else torch.zeros(())
        parameter.data.copy_(values)
    return module
