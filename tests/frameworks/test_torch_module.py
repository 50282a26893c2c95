"""The modules among PyTorch's machinery: state dicts, copies, moves and wrappers."""

import copy

import pytest

import cuprnn
from tests.frameworks.torch_support import (
    assert_all_close,
    assert_all_equal,
    beside,
    on_devices,
    ours,
    precision_on,
    saved_and_loaded,
    torch,
    twins,
    with_gradients,
)

POSITIONAL = [
    ("LSTM", (3, 8, 2, True, True, 0.1, True, 4)),
    ("GRU", (3, 8, 2, False, True, 0.1, True)),
    ("RNN", (3, 8, 11, "relu", True, False, 0.1, False)),
]


@pytest.mark.parametrize(("kind", "arguments"), POSITIONAL)
def test_the_same_arguments_and_seed_give_the_same_module(kind, arguments):
    module = getattr(ours, kind)(*arguments)
    torch.manual_seed(0)
    theirs = getattr(torch.nn, kind)(*arguments)
    assert list(module.state_dict()) == list(theirs.state_dict())
    assert_all_equal(list(module.parameters()), list(theirs.parameters()))
    assert_all_equal(module.all_weights, theirs.all_weights)
    for name in [*theirs.__constants__, *["nonlinearity"] * (kind == "RNN")]:
        assert getattr(module, name) == getattr(theirs, name)
    assert repr(eval(repr(module), vars(ours))) == repr(module)
    assert isinstance(module, type(theirs)) and module._all_weights == theirs._all_weights
    assert module._flat_weights_names == theirs._flat_weights_names
    assert_all_equal(module._flat_weights, theirs._flat_weights)


def test_the_list_of_flat_weights_follows_the_attributes():
    module = ours.GRU(3, 8)
    module.weight_hh_l0 = replaced = torch.nn.Parameter(torch.ones(24, 8))
    module._flat_weights = [getattr(module, name) for name in module._flat_weights_names]
    assert module._flat_weights[1] is replaced
    with pytest.raises(ValueError, match="set weight_ih_l0 instead"):
        module._flat_weights = [each * 2 for each in module._flat_weights]
    module._flat_weights[1] = replaced
    with pytest.raises(ValueError, match="set the weight's attribute"):
        module._flat_weights[1] = replaced * 2
    del module.bias_hh_l0
    assert module.double()._flat_weights[3] is None


def test_integers_serve_as_flags():
    module = ours.LSTM(3, 8, 1, 0, 1, 0, 1)
    assert module.bias is False and module.batch_first is True and module.bidirectional is True


def test_an_own_cell_is_registered_initialised_and_saved():
    class Leaky(cuprnn.Cell):
        states = ("h", "trace")

        def parameters(self, inputs, hidden):
            return {"rate": (), "W": (hidden, inputs)}

        def initialize(self, w, rng):
            w["rate"][...] = rng.uniform(2, 3)

        def step(self, w, x, h, trace):
            return x @ w["W"].T + h / w["rate"], trace + h

    module, x = ours.Recurrent(Leaky(), 3, 8, 2, learned_state=True), torch.randn(4, 2, 3)
    assert list(module.state_dict()) == ["rate_l0", "W_l0", "rate_l1", "W_l1", "h0", "trace0"]
    assert 2 < module.rate_l0 != module.rate_l1 > 2 and not module.trace0.any()
    y, state = module(x)
    assert state._fields == ("h", "trace")
    assert_all_equal(saved_and_loaded(module)(x), (y, state))
    assert_all_equal(module(x, state.h), module(x, (state.h, torch.zeros_like(state.trace))))
    with pytest.raises(ValueError, match=r"Recurrent\.from_weights"):
        ours.GRU.from_weights(module.to_weights())


@on_devices
def test_an_ensemble_trains_as_its_members_do(device):
    together, x = ours.GRU(3, 8, ensemble=3, device=device), torch.randn(4, 2, 3, device=device)
    alone = ours.GRU.from_weights(together.to_weights().member(1), device=device)
    for module in (together, alone):
        optimiser = torch.optim.SGD(module.parameters(), 0.1, fused=True)
        module(x)[0].square().sum().backward()
        optimiser.step()
    assert_all_close([each[1] for each in together(x[:, 0])], alone(x[:, 0]), "float32")


def test_extra_parameters_start_as_in_init():
    module = ours.LSTM(3, 8, layer_norm=True, peephole=True, learned_state=True)
    w = cuprnn.init("lstm", 3, 8, layer_norm=True, peephole=True, learned_state=True)
    assert set(module.state_dict()) == set(w)
    for name, value in module.state_dict().items():
        if name.startswith(("weight", "bias")):
            assert 0.5 * 8**-0.5 < value.abs().max() <= 8**-0.5
        else:
            assert_all_equal(value, torch.from_numpy(w[name]))


@on_devices
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_independent(duplicate, device):
    module, x = ours.LSTM(3, 8, 2).to(device), torch.randn(4, 2, 3, device=device)
    expected, twin = module(x), duplicate(module)
    module.reset_parameters()
    assert_all_equal(twin(x), expected)
    assert not torch.equal(module(x)[0], expected[0])


@on_devices
def test_moving_keeps_the_parameters(device):
    module, theirs = twins("GRU", "cpu", 3, 8, 2)
    before, x = list(module.parameters()), torch.randn(4, 2, 3)
    torch.nn.Sequential(module).to(device, torch.float32)
    assert all(a is b for a, b in zip(before, module.parameters(), strict=True))
    assert_all_close(module(x.to(device)), theirs(x.double()), "float32")


def test_a_module_made_on_the_meta_device_and_one_in_shared_memory():
    module, x = ours.GRU(3, 8), torch.randn(4, 2, 3)
    late = ours.GRU(3, 8, device="meta").to_empty(device="cpu")
    late.load_state_dict(module.state_dict())
    assigned = ours.GRU(3, 8, device="meta")
    assigned.load_state_dict(copy.deepcopy(module.state_dict()), assign=True)
    for twin in (late, assigned):
        assert_all_equal(twin(x), module(x))
        twin.share_memory()
        assert all(parameter.is_shared() for parameter in twin.parameters())
        assert_all_equal(twin(x), module(x))


def tie(layer):
    layer.weight_hh_l1 = layer.weight_hh_l0


def replace(layer):
    layer.weight_hh_l0 = torch.nn.Parameter(layer.weight_hh_l0.detach() * 2)


def transpose(layer):
    layer.weight_hh_l0.data = layer.weight_hh_l0.data.T


def normalise(layer):
    torch.nn.utils.parametrizations.weight_norm(layer, "weight_hh_l0")


@on_devices
@pytest.mark.parametrize("change", [tie, replace, transpose, normalise])
def test_parameters_in_other_forms_still_count(change, device):
    module, theirs = twins("RNN", device, 3, 8, 2)
    x = torch.randn(4, 2, 3)
    module(beside(module, x))
    change(module), change(theirs)
    expected = with_gradients(theirs, theirs(x.double()))
    for _ in range(2):
        assert_all_close(with_gradients(module, module(beside(module, x))), expected, precision_on(device))
        module.flatten_parameters()


@on_devices
def test_parameters_read_as_another_dtype_count_as_that(device):
    module, twin = (ours.GRU(3, 8, device=device, dtype=dtype) for dtype in (torch.float16, torch.bfloat16))
    for parameter in module.parameters():
        parameter.data = parameter.data.view(torch.bfloat16)
    twin.load_state_dict(module.state_dict())
    x = torch.randn(4, 2, 3).to(device, torch.bfloat16)
    for _ in range(2):
        assert_all_equal(module(x), twin(x))
        module.flatten_parameters()


def test_functional_call_uses_the_given_parameters():
    module, other, x = ours.LSTM(3, 8), ours.LSTM(3, 8), torch.randn(4, 2, 3)
    results = torch.func.functional_call(module, dict(other.named_parameters()), x)
    assert_all_equal(with_gradients(other, results), with_gradients(other, other(x)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_weights_go_in_and_out_as_copies(dtype):
    w = cuprnn.init("gru", 3, 8, num_layers=2, reset_after=False, dtype=dtype)
    module = ours.GRU.from_weights(w, batch_first=True)
    back = module.to_weights()
    module.reset_parameters()
    assert (back.spec, back.dtype, back.flat.tobytes()) == (w.spec, w.dtype, w.flat.tobytes())
    assert module.to_weights().flat.tobytes() != w.flat.tobytes() and module.batch_first
    with pytest.raises(ValueError, match=r"GRU\.from_weights"):
        ours.LSTM.from_weights(w)
