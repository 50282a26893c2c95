"""`accelerate` and `restore`."""

import copy
import pickle

import pytest

import cuprnn
from tests.frameworks.torch_support import (
    assert_all_close,
    assert_all_equal,
    loss_of,
    on_devices,
    ours,
    torch,
    with_gradients,
)

nn = torch.nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.LSTM(3, 8, 2, proj_size=4), nn.GRU(4, 4, bidirectional=True)])
        self.layers.append(nn.RNN(8, 6, nonlinearity="relu", bias=False, batch_first=True))
        self.cell = nn.RNNCell(6, 5, nonlinearity="relu")

    def forward(self, x):
        for layer in self.layers:
            layer.flatten_parameters()
            x = layer(x)[0]
        return self.cell(x[-1])


@on_devices
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_training_goes_on_through_both_changes(device):
    model, x, calls = Model().to(device), torch.randn(5, 2, 3, device=device), []
    twin = copy.deepcopy(model)
    optimisers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (model, twin)]
    hook = model.layers[0].register_forward_hook(lambda module, *_: calls.append(type(module)))
    for change in (ours.accelerate, ours.restore, ours.accelerate):
        assert change(model) is model and list(model.state_dict()) == list(twin.state_dict())
        for each, optimiser in zip((model, twin), optimisers, strict=True):
            optimiser.zero_grad()
            loss_of(each(x)).backward()
            optimiser.step()
        assert_all_close(list(model.parameters()), list(twin.parameters()), "float32")
    assert calls == [ours.LSTM, nn.LSTM, ours.LSTM]
    assert [type(each) for each in (*model.layers, model.cell)] == [
        ours.LSTM,
        ours.GRU,
        ours.RNN,
        ours.RNNCell,
    ]
    hook.remove()
    assert_all_equal(pickle.loads(pickle.dumps(model))(x), model(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_restored_module_is_torch_nns_own():
    pytest.importorskip("torch.jit")
    x = torch.randn(5, 2, 3)
    for module in (ours.RNN(3, 8, 2, "relu"), ours.Recurrent("rnn_relu", 3, 8, 2)):
        expected = module(x)
        with pytest.raises(cuprnn.Unsupported, match="restore"):
            torch.jit.script(nn.Sequential(module))
        assert vars(ours.restore(module)).keys() == vars(nn.RNN(3, 8)).keys()
        assert_all_close(torch.jit.script(nn.Sequential(module))(x), expected, "float32")


def test_a_parametrised_layer_keeps_its_parametrisation():
    layer, x = nn.utils.parametrizations.weight_norm(nn.GRU(3, 8), "weight_hh_l0"), torch.randn(5, 2, 3)
    expected = with_gradients(layer, layer(x))
    for change in (ours.accelerate, ours.restore):
        assert isinstance(change(layer), ours.GRU) == (change is ours.accelerate)
        assert_all_close(with_gradients(layer, layer(x)), expected, "float32")


def test_what_may_not_stay_exact_is_left_and_named():
    class Doubled(nn.GRU):
        def forward(self, x):
            return 2 * super().forward(x)[0]

    model = nn.ModuleDict({"own": Doubled(3, 8), "tagged": nn.GRU(3, 8), "plain": nn.GRU(3, 8)})
    model.tagged.output = "logits"
    with pytest.warns(UserWarning, match=r"own \(Doubled is a subclass\); tagged \(.* output\)"):
        ours.accelerate(model)
    assert [type(each) for each in model.values()] == [Doubled, nn.GRU, ours.GRU]


@pytest.mark.parametrize("option", [{"layer_norm": True}, {"zoneout": 0.1}, {"bias": "input"}], ids=str)
def test_restore_refuses_what_torch_nn_lacks_and_changes_nothing(option):
    model = nn.ModuleList([ours.GRU(3, 8), ours.GRU(3, 8, **option)])
    with pytest.raises(cuprnn.Unsupported, match=f"1 cannot .* lacks {next(iter(option))}="):
        ours.restore(model)
    assert [type(each) for each in model] == [ours.GRU] * 2
