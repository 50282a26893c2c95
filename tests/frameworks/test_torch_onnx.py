"""ONNX models from `torch.onnx.export` and from `cuprnn.save`, run by ONNX Runtime."""

import pytest

import cuprnn
from tests.frameworks.torch_support import assert_all_close, leaves, on_devices, ours, torch

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


def export(model, inputs, axes, path, dynamo):
    """`axes` are the names of each input's axes that may change."""
    if dynamo:
        pytest.importorskip("onnxscript")
        pytest.importorskip("torch.onnx.ops")
        dynamic = torch.export.Dim.DYNAMIC
        sizes = {"dynamic_shapes": [dict.fromkeys(each, dynamic) for each in axes.values()]}
    else:
        pytest.importorskip("torch.jit")
        sizes = {"dynamic_axes": axes}
    torch.onnx.export(model.eval(), inputs, path, input_names=list(axes), dynamo=dynamo, **sizes)


def run(path, **inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return list(map(torch.from_numpy, session.run(None, {name: x.numpy() for name, x in inputs.items()})))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = ours.LSTM(3, 8, 2, dropout=0.5, bidirectional=True, batch_first=True, peephole=True)
        variant = {"reset_after": False, "gate_activation": "hard_sigmoid_5", "learned_state": True}
        self.gru = ours.GRU(16, 6, bias="input", bidirectional=True, merge="sum", output="last", **variant)
        self.rnn, self.cell = (
            ours.RNN(16, 4, 1, "relu", False, reverse=True),
            ours.GRUCell(6, 5, reset_after=False),
        )
        torch.nn.init.normal_(self.gru.h0)

    def forward(self, x, h, lengths):
        y, state = self.lstm(x, (h, -h), lengths=lengths)
        last, _ = self.gru(y.transpose(0, 1))
        return y, *state, self.cell(last), *self.rnn(y.transpose(0, 1))


@on_devices
@exporters
@pytest.mark.slow
def test_an_export_has_standard_nodes_and_runs_at_other_sizes(dynamo, device, tmp_path):
    model, path = Model(), str(tmp_path / "model.onnx")
    axes = {"x": {0: "B", 1: "T"}, "h": {1: "B"}, "lengths": {0: "B"}}
    example = torch.randn(2, 5, 3, device=device), torch.randn(4, 2, 8, device=device), torch.tensor([5, 3])
    export(model.to(device), example, axes, path, dynamo)
    nodes = onnx.load(path).graph.node
    assert {node.domain for node in nodes} == {""}
    assert [sum(node.op_type == kind for node in nodes) for kind in ("LSTM", "GRU", "RNN")] == [2, 2, 1]
    inputs = {"x": torch.randn(3, 7, 3), "h": torch.randn(4, 3, 8), "lengths": torch.tensor([4, 7, 0])}
    assert_all_close(run(path, **inputs), leaves(model.cpu()(**inputs)), "float32")


def test_a_layer_on_its_own_has_only_the_inputs_that_it_was_given(tmp_path):
    module, path, x = ours.LSTM(3, 8), str(tmp_path / "model.onnx"), torch.randn(7, 3, 3)
    export(module, (torch.randn(5, 2, 3),), {"x": {0: "T", 1: "B"}}, path, dynamo=False)
    assert_all_close(run(path, x=x), module(x), "float32")


class Masked(ours.GRU):
    def forward(self, input):
        return super().forward(input, mask=input[..., 0] > 0)


@pytest.mark.parametrize(
    ("name", "make", "dynamo"),
    [
        ("proj_size=4", lambda: ours.LSTM(3, 8, proj_size=4), True),
        ("zoneout=0.1", lambda: ours.GRU(3, 8, zoneout=0.1), False),
        ("the cell MGU", lambda: ours.Recurrent(cuprnn.cells.MGU(), 3, 8), False),
        ("mask", lambda: Masked(3, 8), False),
    ],
)
def test_what_onnx_lacks_is_refused_by_name(name, make, dynamo, tmp_path):
    with pytest.raises((cuprnn.Unsupported, RuntimeError), match=f"ONNX cannot express {name}"):
        export(make(), (torch.randn(5, 2, 3),), {"input": {0: "T"}}, str(tmp_path / "model.onnx"), dynamo)


@pytest.mark.parametrize("learned", [False, True])
def test_a_saved_model_opens_without_a_warning(learned, tmp_path, capfd):
    module, path, x = ours.GRU(3, 8, learned_state=learned), tmp_path / "m.onnx", torch.randn(5, 2, 3)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    cuprnn.save(module.to_weights(), path)
    h, lengths = torch.randn(1, 2, 8), torch.tensor([2, 5], dtype=torch.int32)
    assert_all_close(run(path, x=x), module(x), "float32")
    assert_all_close(run(path, x=x, h0=h, lengths=lengths), module(x, h, lengths=lengths), "float32")
    assert not capfd.readouterr().err


def test_saving_weights_as_a_model_drops_no_option_of_the_module_unnoticed(tmp_path):
    module, x = ours.GRU(3, 8, batch_first=True, output="last"), torch.randn(5, 2, 3)
    cuprnn.save(module.to_weights(), tmp_path / "m.onnx")
    assert_all_close(run(tmp_path / "m.onnx", x=x), module(x), "float32")
    with pytest.raises(cuprnn.Unsupported, match=r"zoneout=0\.2"):
        cuprnn.save(ours.GRU(3, 8, zoneout=0.2).to_weights(), tmp_path / "m.onnx")
