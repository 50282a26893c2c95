"""Against ONNX Runtime: nodes built here are read."""

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import from_arrays, to_arrays

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

X = np.random.default_rng(0).normal(0, 2, (6, 3, 4)).astype("float32")
LENGTHS = np.array([2, 6, 5], "int32")
H = 5


def assert_agree(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def run_model(path, **inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, inputs)


def node_model(path, operator, given="WRB", **attributes):
    """One node with random arrays for the inputs in `given`. Returns the arrays."""
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    rows = {"LSTM": 4, "GRU": 3, "RNN": 1}[operator] * H
    shapes = {"W": (count, rows, 4), "R": (count, rows, H), "B": (count, 2 * rows), "P": (count, 3 * H)}
    rng = np.random.default_rng(1)
    arrays = {
        name: rng.uniform(-0.6, 0.6, shapes[name]).astype("float32") for name in given if name in shapes
    }
    arrays |= {
        name: rng.normal(size=(count, 1, H)).repeat(3, 1).astype("f") for name in "hc" if name in given
    }
    inputs = [
        "x",
        *(name if name in given else "" for name in ("WRB-hcP" if operator == "LSTM" else "WRB-h")),
    ]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(operator, inputs, ["y"], hidden_size=H, **attributes)],
        "graph",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, X.shape)],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    onnx.save(
        onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 14)]), path
    )
    return arrays


def node_output(path):
    return run_model(path, x=X)[0].transpose(0, 2, 1, 3).reshape(*X.shape[:2], -1)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("operator", "given", "attributes"),
    [
        ("LSTM", "WRB", {}),
        ("LSTM", "WR", {}),
        ("LSTM", "WRBP", {}),
        ("LSTM", "WRBhc", {}),
        ("LSTM", "WRBc", {}),
        ("LSTM", "WRBP", {"input_forget": 1}),
        ("LSTM", "WRB", {"activations": ["HardSigmoid", "Softsign", "Softsign"]}),
        ("GRU", "WRB", {}),
        ("GRU", "WRBh", {"linear_before_reset": 1}),
        ("GRU", "WRB", {"activations": ["HardSigmoid", "Relu"], "activation_alpha": [1 / 6]}),
        (
            "GRU",
            "WRB",
            {"activations": ["Sigmoid", "Affine"], "activation_alpha": [1.0], "activation_beta": [0.0]},
        ),
        ("RNN", "WRB", {}),
        ("RNN", "WRB", {"activations": ["Relu"]}),
    ],
)
def test_a_node_is_read_as_onnx_runtime_runs_it(tmp_path, operator, given, attributes, direction):
    count = 2 if direction == "bidirectional" else 1
    attributes = {
        name: value * count if isinstance(value, list) else value for name, value in attributes.items()
    }
    path = tmp_path / "node.onnx"
    node_model(path, operator, given, direction=direction, **attributes)
    (info,) = cuprnn.inspect(path)
    assert not info.assumed
    assert_agree(cuprnn.infer(cuprnn.load(path), X)[0], node_output(path))


def test_directions_with_unlike_activations_come_apart(tmp_path):
    path = tmp_path / "node.onnx"
    node_model(path, "RNN", direction="bidirectional", activations=["Relu", "Tanh"])
    ys = [cuprnn.infer(cuprnn.load(path, side), X)[0] for side in ("forward", "backward")]
    assert_agree(np.concatenate(ys, -1), node_output(path))


@pytest.mark.parametrize(
    ("attributes", "named"),
    [
        ({"clip": 1.0}, "clip"),
        ({"activations": ["Sigmoid", "Tanh", "Relu"]}, "relu to c"),
        ({"activations": ["Sigmoid", "Elu", "Elu"], "activation_alpha": [0.5, 0.5]}, "Elu"),
        ({"activations": ["HardSigmoid", "Tanh", "Tanh"], "activation_alpha": [0.3]}, r"HardSigmoid\(0.3"),
        ({"activations": ["Relu", "Tanh", "Tanh"], "input_forget": 1}, "input_forget"),
    ],
)
def test_what_a_spec_cannot_say_is_refused_by_name(tmp_path, attributes, named):
    node_model(tmp_path / "node.onnx", "LSTM", **attributes)
    with pytest.raises(cuprnn.Unsupported, match=named):
        cuprnn.load(tmp_path / "node.onnx")


def test_layout(tmp_path):
    path = tmp_path / "node.onnx"
    arrays = node_model(path, "LSTM", "WRBP", direction="bidirectional")
    w = from_arrays("onnx", *arrays.values())
    assert_agree(cuprnn.infer(w, X)[0], node_output(path))
    np.testing.assert_equal(to_arrays(w, "onnx"), [arrays])
    with pytest.raises(ValueError, match=r"expected W \(D"):
        from_arrays("onnx", arrays["W"][0], arrays["R"][0])
    with pytest.raises(ValueError, match="pass reset_after"):
        from_arrays("onnx", node_model(path, "GRU"))


@pytest.mark.parametrize("reset_after", [False, True])
def test_layout_keeps_where_a_gru_resets(random_weights, assert_same_function, reset_after):
    w = random_weights("gru", num_layers=2, reset_after=reset_after)
    assert_same_function(from_arrays("onnx", to_arrays(w, "onnx")), w)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("folding", "opset"), [(True, 17), (False, 17), (False, 9)])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_an_export_from_pytorch(tmp_path, kind, folding, opset):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = getattr(torch.nn, kind)(4, H, 2, bidirectional=True)
            self.h0 = torch.nn.Parameter(torch.randn(4, 1, H))

        def forward(self, x):
            return self.rnn(x, self.h0.repeat(1, x.shape[1], 1) if kind == "GRU" else None)[0]

    pytest.importorskip("torch.jit")
    model, x, path = Model(), torch.from_numpy(X), tmp_path / "export.onnx"
    settings = {"input_names": ["x"], "dynamic_axes": {"x": {0: "T", 1: "B"}}, "opset_version": opset}
    torch.onnx.export(model, (x,), path, dynamo=False, do_constant_folding=folding, **settings)
    assert_agree(cuprnn.infer(cuprnn.load(path, [0, 1]), X)[0], model(x).detach().numpy())
