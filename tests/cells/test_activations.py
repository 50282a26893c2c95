"""The named activations, against PyTorch's values and slopes."""

import numpy as np
import pytest

import cuprnn
from cuprnn.spec import ACTIVATIONS
from tests.support import beyond_cudnn, check, host, random_case

# Zero is where an untrained cell rests. The others lie between the kinks.
POINTS = np.array([0, *np.linspace(-9.05, 9.05, 58), -40, 40, -1e30, 1e30])
SMOOTH_AT_ZERO = set(ACTIVATIONS) - {"relu", "relu6", "selu", "leaky_relu"}


def of_torch(name):
    torch = pytest.importorskip("torch")
    f = torch.nn.functional
    return {
        "identity": lambda a: a * 1,
        "hard_sigmoid_5": lambda a: (a / 5 + 0.5).clamp(0, 1),
        "hard_sigmoid_6": lambda a: f.relu6(a + 3) / 6,
        "hard_silu": f.hardswish,
        "leaky_relu": lambda a: f.leaky_relu(a, 0.2),
        "softplus": lambda a: -f.logsigmoid(-a),
        "exponential": torch.exp,
        "squareplus": lambda a: torch.exp(torch.asinh(a / 2)),
        "sparse_plus": lambda a: torch.where(a >= 1, a, f.relu(a + 1) ** 2 / 4),
        "sparse_sigmoid": lambda a: (f.hardtanh(a) + 1) / 2,
    }.get(name) or getattr(f, name.replace("_", ""))


def value_and_slope(name, points, target=None):
    """Of one step of a plain RNN whose only weights are the identity."""
    size, put = 16, target.put if target else np.asarray
    w = cuprnn.Weights.zeros(cuprnn.Spec("rnn_tanh", size, size, activation=name), dtype=points.dtype)
    w["weight_ih_l0"] = np.eye(size)
    x = put(np.repeat(points, size).reshape(1, -1, size))
    w, backend = (w.to(target.device), target.backend) if target else (w, "reference")
    y, _, tape = cuprnn.forward(w, x, backend=backend)
    dx = cuprnn.backward(tape, put(np.ones(y.shape, points.dtype)))[1]
    return host(y)[0, :, 0], host(dx)[0, :, 0]


def expected(name, points):
    function = of_torch(name)
    a = pytest.importorskip("torch").tensor(points, requires_grad=True)
    function(a).sum().backward()
    return function(a).detach().numpy(), a.grad.numpy()


def assert_as_torch(name, dtype, tolerance, target=None):
    points = POINTS[: -1 if name == "exponential" else None].astype(dtype)
    (y, slope), (right, right_slope) = (
        value_and_slope(name, points, target),
        expected(name, points.astype(float)),
    )
    np.testing.assert_allclose(y, right, rtol=tolerance, atol=tolerance, equal_nan=False)
    start = 0 if name in SMOOTH_AT_ZERO else 1
    np.testing.assert_allclose(slope[start:], right_slope[start:], tolerance, tolerance, equal_nan=False)
    assert np.isfinite(slope[0])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_values_and_slopes_in_float64(name):
    assert_as_torch(name, "float64", 1e-12)


@beyond_cudnn
@pytest.mark.parametrize("name", ACTIVATIONS[7:])
def test_values_and_slopes_in_float32(name, target):
    assert_as_torch(name, "float32", 1e-5, target)


@beyond_cudnn
@pytest.mark.parametrize(
    ("cell", "name", "gate"), [("lstm", "gelu", "sparse_sigmoid"), ("gru", "selu", None)]
)
def test_in_a_gated_cell(cell, name, gate, target):
    check(random_case(cell, precision="float32", activation=name, gate_activation=gate), target)
