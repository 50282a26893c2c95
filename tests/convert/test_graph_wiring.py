"""What ONNX, TorchScript, `torch.export` and pickled models record of the way between their layers."""

import numpy as np
import pytest

import cuprnn
from tests.convert.torch_writers import exported

torch = pytest.importorskip("torch")
nn = torch.nn

pytestmark = [
    pytest.mark.filterwarnings("ignore"),  # PyTorch deprecates some of what people's files were made with
    pytest.mark.filterwarnings("error::cuprnn.convert.AssumptionWarning"),
]

X = torch.randn(2, 7, 4, generator=torch.Generator().manual_seed(0))
WRITERS = {
    "script": lambda model, path: torch.jit.script(model).save(path),
    "trace": lambda model, path: torch.jit.trace(model, X, check_trace=False).save(path),
    "frozen": lambda model, path: torch.jit.freeze(torch.jit.script(model)).save(path),
    "export": lambda model, path: torch.export.save(torch.export.export(model, (X,)), path),
    "onnx": lambda model, path: torch.onnx.export(
        model, (X,), path, dynamo=False, input_names=["x"], dynamic_axes={"x": [0, 1]}
    ),
}


@pytest.fixture(scope="session")
def newer_archives():
    """It skips where `torch.export` writes the older form."""
    exported(nn.Identity())


@pytest.fixture(params=WRITERS)
def written(request, tmp_path):
    pytest.importorskip("torch.jit")
    if request.param == "export":
        request.getfixturevalue("newer_archives")

    def write(kind):
        torch.manual_seed(0)
        model, path = kind().eval().requires_grad_(False), tmp_path / "model.pt2"
        WRITERS[request.param](model, str(path))
        return model, path

    write.format = request.param
    return write


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.upper = nn.GRU(6, 6, 2, batch_first=True)
        self.lower = nn.LSTM(4, 3, batch_first=True, bidirectional=True)
        self.drop, self.dense, self.h0 = nn.Dropout(), nn.Linear(6, 6), nn.Parameter(torch.randn(2, 1, 6))


class Restored(Two):
    def forward(self, x):
        batch, steps, _ = x.shape
        y = self.drop(self.lower(x)[0]).transpose(0, 1).permute(1, 0, 2).reshape(-1, 6)
        return self.upper(y.view(batch, steps, -1), self.h0.expand(-1, batch, -1).contiguous())[1][-1]


def test_a_layout_that_is_restored_a_stored_state_and_the_final_h(written):
    model, path = written(Restored)
    y, _ = cuprnn.infer(cuprnn.load(path), X.numpy(), batch_first=True)
    np.testing.assert_allclose(y[:, -1], model(X), rtol=0, atol=1e-6, equal_nan=False)
    wirings = [info.wiring for info in cuprnn.inspect(path)]
    assert {(each.axes, each.before, each.after, each.state) for each in wirings} == {("BTI", (), (), None)}
    assert sum(each.last_only for each in wirings) == 1


class Dense(Two):
    def forward(self, x):
        return self.upper(self.dense(self.lower(x)[0]))[0]


class DualPath(Two):
    def forward(self, x):
        return self.upper(self.lower(x)[0].transpose(0, 1))[0]


class Scrambled(Two):
    def forward(self, x):
        return self.upper(self.lower(x)[0].transpose(0, 1).reshape(x.size(0), x.size(1), 6))[0]


class InPlace(Two):
    def forward(self, x):
        y, _ = self.lower(x)
        y[:, 0].relu_()
        return self.upper(y)[0]


class Handover(Two):
    def forward(self, x):
        y, (h, c) = self.lower(x)
        return self.upper(y, torch.cat([h, c], 2))[0]


class Unused(Two):
    def forward(self, x):
        y, _ = self.lower(x)
        self.upper(y)
        return y


def test_a_layer_that_reaches_no_output_is_not_stacked(written):
    _, path = written(Unused)
    if len(cuprnn.inspect(path)) == 1:  # the exporter has dropped it
        assert cuprnn.load(path).spec.cell == "lstm"
    else:
        with pytest.raises(ValueError, match=r"leads to no output|cannot follow"):
            cuprnn.load(path)


CAUSES = {
    Dense: "linear|matmul",
    DualPath: "transpose",
    Scrambled: "reshape",
    InPlace: "relu",
    Handover: "state",
}


@pytest.mark.parametrize("kind", CAUSES)
def test_what_lies_between_is_named(written, kind):
    _, path = written(kind)
    names = sorted(
        (info.name for info in cuprnn.inspect(path)),
        key=lambda name: "lstm" not in name.lower() and "lower" not in name,
    )
    with pytest.raises(ValueError, match=f"(?i)do not form one stack.*({CAUSES[kind]})"):
        cuprnn.load(path, names)


class Packed(Two):
    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, (x[:, :, 0] < 9).sum(1), batch_first=True)
        y, _ = nn.utils.rnn.pad_packed_sequence(self.upper(self.lower(packed)[0])[0], batch_first=True)
        return self.dense(y)


def test_lengths_and_a_head(written):
    if written.format == "export":
        pytest.skip("torch.export takes no packed sequence")
    layers = cuprnn.inspect(path := written(Packed)[1])
    assert all(info.wiring.mask.is_lengths for info in layers)
    assert {other.kind.lower() for info in layers for other in info.wiring.after} in (
        {"linear"},
        {"matmul", "add"},
    )
    assert cuprnn.load(path).spec.num_layers == 3


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LSTMCell(4, 5), nn.GRUCell(5, 5)

    def forward(self, x):
        h, c, g, ys = x.new_zeros(2, 5), x.new_zeros(2, 5), x.new_zeros(2, 5), []
        for t in range(7):
            h, c = self.first(x[:, t], (h, c))
            g = self.second(h, g)
            ys.append(g)
        return torch.stack(ys, 1)


def test_cells_in_a_loop_are_one_model_only_where_their_steps_are_followed(written):
    model, path = written(Cells)
    if written.format == "onnx":
        y, _ = cuprnn.infer(cuprnn.load(path), X.numpy(), batch_first=True)
        np.testing.assert_allclose(y, model(X), rtol=0, atol=1e-6, equal_nan=False)
    else:
        with pytest.raises(ValueError, match="cannot follow"):
            cuprnn.load(path, [0, 1])


def test_a_state_that_the_caller_may_pass(tmp_path):
    pytest.importorskip("torch.jit").script(nn.LSTM(4, 5, batch_first=True)).save(
        path := tmp_path / "model.pt"
    )
    (info,) = cuprnn.inspect(path)
    assert (info.wiring.axes, info.wiring.before, info.wiring.state.is_input) == ("BTI", (), True)


def test_a_pickled_sequential(tmp_path):
    path, first, second = tmp_path / "model.pt", nn.GRU(4, 5), nn.GRU(5, 5)
    torch.save({"model": nn.Sequential(nn.Linear(3, 4), nn.Sequential(first, nn.Dropout()), second)}, path)
    assert [str(other) for other in cuprnn.inspect(path)[0].wiring.before] == ["Linear 'model.0'"]
    y, _ = cuprnn.infer(cuprnn.load(path), X.numpy())
    np.testing.assert_allclose(y, second(first(X)[0])[0].detach(), rtol=0, atol=1e-6, equal_nan=False)
    torch.save(nn.Sequential(first, nn.ReLU(), second), path)
    with pytest.raises(ValueError, match="ReLU '1' between"):
        cuprnn.load(path, [0, 1])
