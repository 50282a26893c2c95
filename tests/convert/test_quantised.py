"""What `quantize_dynamic` makes, in PyTorch and in ONNX Runtime."""

import io

import numpy as np
import pytest

import cuprnn

torch = pytest.importorskip("torch")
quantization = pytest.importorskip("torch.ao.quantization")
nn = torch.nn

pytest_plugins = ["tests.convert.model_file"]
pytestmark = [
    pytest.mark.filterwarnings("ignore"),  # PyTorch deprecates its quantisation
    pytest.mark.filterwarnings("error::cuprnn.convert.AssumptionWarning"),
]

X = torch.randn(6, 2, 3, generator=torch.Generator().manual_seed(0))
SCHEMES = {"default": 0.02, "per_channel": 0.02, "float16": 1e-6}  # PyTorch rounds x and h to 8 bits too
WRITERS = {
    "state dict": lambda model, file: torch.save(model.state_dict(), file),
    "whole": torch.save,
    "script": lambda model, file: torch.jit.save(torch.jit.script(model), file),
    "trace": lambda model, file: torch.jit.save(torch.jit.trace(model, X), file),
    "frozen": lambda model, file: torch.jit.save(torch.jit.freeze(torch.jit.script(model)), file),
}


class Model(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)[0]


def quantised(build, scheme="default", writer="state dict"):
    torch.manual_seed(0)
    if writer not in ("state dict", "whole"):
        pytest.importorskip("torch.jit")
    setting = getattr(quantization, f"{scheme}_dynamic_qconfig")
    model = quantization.quantize_dynamic(Model(build()).eval().requires_grad_(False), {"rnn": setting})
    WRITERS[writer](model, file := io.BytesIO())
    return model, file.getvalue()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("build", "writer"),
    [
        *((lambda: nn.LSTM(3, 4, 2, bidirectional=True), writer) for writer in WRITERS),
        *((lambda: nn.GRU(3, 3, 2), writer) for writer in list(WRITERS)[1:]),
        (lambda: nn.GRU(3, 4, 2), "state dict"),
        (lambda: nn.GRU(3, 3, 3), "state dict"),
        (lambda: nn.GRU(3, 3, 2, bidirectional=True), "state dict"),
    ],
)
def test_layers(as_file, build, writer, scheme):
    model, data = quantised(build, scheme, writer)
    w = cuprnn.load(path := as_file(data))
    np.testing.assert_allclose(cuprnn.infer(w, X.numpy())[0], model(X), rtol=0, atol=SCHEMES[scheme])
    for name, matrix in model.rnn.get_weight().items():
        np.testing.assert_allclose(w[name], matrix.dequantize(), rtol=1e-6, equal_nan=False)
    assert any("dequantised" in note for note in cuprnn.inspect(path)[0].notes) == (scheme != "float16")
    assert not cuprnn.convert.tensors(path)


@pytest.mark.parametrize("writer", ["state dict", "whole", "script"])
@pytest.mark.parametrize("build", [lambda: nn.LSTMCell(3, 4), lambda: nn.RNNCell(3, 4, nonlinearity="relu")])
def test_cells(as_file, build, writer):
    model, data = quantised(build, writer=writer)
    is_plain = "RNN" in type(model.rnn).__name__
    w = cuprnn.load(as_file(data), **{"cell": "rnn_relu"} if is_plain and writer == "state dict" else {})
    expected = model.rnn(X[0]) if is_plain else model.rnn(X[0])[0]
    np.testing.assert_allclose(cuprnn.infer(w, X.numpy())[0][0], expected.detach(), rtol=0, atol=0.02)


@pytest.mark.parametrize(
    ("name", "fields"), [("as_two_layers", {"num_layers": 2}), ("as_bidirectional", {"bidirectional": True})]
)
def test_a_state_dict_that_fits_two_models_offers_both(as_file, name, fields):
    model, data = quantised(lambda: nn.GRU(3, 3, **fields), "float16")
    with pytest.raises(ValueError, match=name):
        cuprnn.load(as_file(data))
    y, _ = cuprnn.infer(cuprnn.load(as_file(data), name), X.numpy())
    np.testing.assert_allclose(y, model(X), rtol=0, atol=1e-6, equal_nan=False)


def test_mutated_pickles(survives_mutation):
    model, _ = quantised(lambda: nn.GRU(3, 4), "per_channel")
    torch.save(model.state_dict(), file := io.BytesIO(), _use_new_zipfile_serialization=False)
    survives_mutation(file.getvalue(), count=100)


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 4)

    def forward(self, x):
        hs = [torch.zeros(2, 4)]
        for x_t in x:
            hs.append(self.cell(x_t, hs[-1]))
        return torch.stack(hs[1:])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"per_channel": True}, {"weight_type": "QUInt8"}], ids=str)
@pytest.mark.parametrize("build", [lambda: Model(nn.LSTM(3, 4, 2, bidirectional=True)), Unrolled])
def test_onnx_runtime(tmp_path, survives_mutation, build, options):
    pytest.importorskip("torch.jit")
    runtime, tools = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxruntime.quantization")
    torch.manual_seed(0)
    torch.onnx.export(build().eval(), (X,), tmp_path / "float.onnx", dynamo=False, input_names=["x"])
    options = {key: getattr(tools.QuantType, str(value), value) for key, value in options.items()}
    # With all 8 bits, ONNX Runtime's own sums overflow on some processors.
    tools.quantize_dynamic(
        tmp_path / "float.onnx", path := tmp_path / "model.onnx", reduce_range=True, **options
    )
    assert all("dequantised" in info.notes[-1] for info in cuprnn.inspect(path))
    y, _ = cuprnn.infer(cuprnn.load(path), X.numpy())
    for model in (path, tmp_path / "float.onnx"):
        (expected,) = runtime.InferenceSession(model).run(None, {"x": X.numpy()})
        np.testing.assert_allclose(y, expected, rtol=0, atol=0.02, equal_nan=False)
    if not options:
        survives_mutation(path.read_bytes(), count=15)
