"""Where the parameters lie: calls read them in place, and nobody else's memory is moved or saved."""

import copy
import io
import multiprocessing.reduction
import pickle

import numpy as np
import pytest

from tests.frameworks.torch_support import (
    assert_all_close,
    assert_all_equal,
    beside,
    loss_of,
    on_devices,
    ours,
    precision_on,
    saved_and_loaded,
    torch,
    twins,
)

pytest.importorskip("torch.multiprocessing")
utils = torch.nn.utils


def replaced(module):
    module(module.bias_hh_l0.new_ones(1, 3))
    module.bias_hh_l0 = torch.nn.Parameter(module.bias_hh_l0.detach() * 2)
    module.flatten_parameters()
    return module


def in_one_storage(module):
    """As `torch.nn` keeps a layer on a GPU."""
    through_a_vector(module)
    return module


WAYS = {
    "accelerated from one storage": lambda device: ours.accelerate(
        in_one_storage(torch.nn.GRU(3, 8, 2).to(device))
    ),
    "new": lambda device: ours.GRU(3, 8, 2, device=device),
    "moved": lambda device: ours.GRU(3, 8, 2, dtype=torch.float64).to(device, torch.float32),
    "copied": lambda device: copy.deepcopy(ours.GRU(3, 8, 2, device=device)),
    "loaded": lambda device: saved_and_loaded(ours.GRU(3, 8, 2), map_location=device),
    "unpickled": lambda device: pickle.loads(pickle.dumps(ours.GRU(3, 8, 2, device=device))),
    "accelerated": lambda device: ours.accelerate(torch.nn.GRU(3, 8, 2, device=device)),
    "replaced": lambda device: replaced(ours.GRU(3, 8, 2, device=device)),
    "frozen": lambda device: replaced(ours.GRU(3, 8, 2, device=device).requires_grad_(False)),
}


@on_devices
@pytest.mark.parametrize("make", WAYS.values(), ids=list(WAYS))
def test_a_call_reads_the_parameters_in_place(make, device, monkeypatch):
    module, x = make(device), torch.randn(4, 2, 3, device=device)
    monkeypatch.setattr("cuprnn.torch._eager.EagerCall.weights", None)  # which would copy them
    theirs = torch.nn.GRU(3, 8, 2)
    theirs.load_state_dict(module.state_dict())
    assert_all_close(module(x), theirs(x.cpu()), "float32")
    with torch.autocast(device, torch.bfloat16):
        assert_all_close(module(x), theirs.double()(x.cpu().double()), "bfloat16")


@on_devices
@pytest.mark.parametrize("way", WAYS)
def test_saving_one_parameter_writes_no_other(way, device):
    module, file = WAYS[way](device), io.BytesIO()
    torch.save([module.state_dict()["bias_ih_l0"], module.weight_ih_l0], file)
    values = {name: each.detach().cpu().numpy().tobytes() for name, each in module.named_parameters()}
    assert {name for name in values if values[name] in file.getvalue()} == {"bias_ih_l0", "weight_ih_l0"}


def test_safetensors_saves_a_model(tmp_path):
    safetensors, module, other = pytest.importorskip("safetensors.torch"), ours.LSTM(3, 8), ours.LSTM(3, 8)
    safetensors.save_model(module, tmp_path / "m.safetensors")
    safetensors.load_model(other, tmp_path / "m.safetensors")
    assert_all_equal(list(other.parameters()), list(module.parameters()))


def through_state_dict(module):
    return module.state_dict()["weight_hh_l0"]


def through_a_vector(module):
    vector = utils.parameters_to_vector(module.parameters()).detach()
    utils.vector_to_parameters(vector, module.parameters())
    return vector


def through_numpy(module):
    array = module.weight_hh_l0.detach().numpy().copy()
    module.weight_hh_l0.data = torch.from_numpy(array)
    return array


def through_dlpack(module):
    return np.from_dlpack(module.weight_hh_l0.requires_grad_(False))


@pytest.mark.parametrize("see", [through_state_dict, through_a_vector, through_numpy, through_dlpack])
def test_memory_that_others_see_stays_where_it_is(see):
    module, x = torch.nn.GRU(3, 8, 2), torch.randn(4, 2, 3)
    seen = see(module)
    places = [each.data_ptr() for each in module.parameters()]
    ours.accelerate(module).float().flatten_parameters()
    before, twin = module(x)[0], copy.copy(module)
    assert [each.data_ptr() for each in twin.parameters()] == places
    if see is not through_dlpack:  # which may be read-only
        seen *= 2
        found = module(x)
        assert not torch.equal(found[0], before)
        assert_all_close(found, ours.restore(module)(x), "float32")


@pytest.mark.parametrize("nn", [torch.nn, ours], ids=["accelerated", "own"])
def test_shared_memory_stays_shared(nn):
    module, x = nn.GRU(3, 8, 2), torch.randn(4, 2, 3)
    module(x)
    places = [each.data_ptr() for each in module.share_memory().parameters()]
    ours.accelerate(module).flatten_parameters()
    assert [each.data_ptr() for each in module.parameters()] == places
    torch.nn.init.zeros_(module.weight_ih_l0)
    assert_all_equal(module(x), module(-x))


def test_accelerate_keeps_one_storage_that_is_shared_or_tied():
    shared, tied = in_one_storage(torch.nn.GRU(3, 8)).share_memory(), in_one_storage(torch.nn.GRU(8, 8))
    tied.weight_ih_l0.data = tied.weight_hh_l0.data
    for module in (shared, tied):
        places = [each.data_ptr() for each in module.parameters()]
        assert [each.data_ptr() for each in ours.accelerate(module).parameters()] == places


def test_a_module_that_is_sent_to_a_process_shares_its_parameters():
    module, x = ours.GRU(3, 8, 2), torch.randn(4, 2, 3)
    module(x)
    received = pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(module))
    torch.nn.init.zeros_(received.weight_ih_l0)
    assert_all_equal(module(x), received(-x))


def test_a_vector_that_is_saved_with_the_module_still_holds_its_parameters():
    module = ours.GRU(3, 8, 2)
    module, vector = saved_and_loaded((module, through_a_vector(module)))
    vector.zero_()
    assert not module(torch.randn(4, 2, 3))[0].any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_an_optimiser_that_is_copied_with_the_module_trains_the_copy(duplicate):
    module, x = ours.GRU(3, 8), torch.randn(4, 2, 3)
    held = torch.optim.SGD(module.parameters(), 0.1), module
    for optimiser, each in (duplicate(held), held):
        before = each.weight_hh_l0.detach().clone()
        loss_of(each(x)).backward()
        optimiser.step()
        assert not each.weight_hh_l0.equal(before)


def test_a_call_in_inference_mode_leaves_the_parameters_trainable():
    module = ours.GRU(3, 8)
    with torch.inference_mode():
        module.flatten_parameters()
        module(torch.randn(4, 2, 3))
    module(torch.randn(4, 2, 3))[0].sum().backward()
    assert module.bias_hh_l0.grad.any()


@on_devices
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("way", ["in place", "strided", "hooks"])
def test_backward_uses_the_weights_that_forward_read(way, order, device):
    x = torch.randn(4, 2, 3)

    def gradients(layer, changes):
        given, parameters = beside(layer, x), list(layer.parameters())
        if way == "strided":
            layer.weight_hh_l0.data = layer.weight_hh_l0.data.T.contiguous().T
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda each: each, lambda each: each)
        with hooks if way == "hooks" else torch.enable_grad():
            loss = loss_of(layer(given))
        for each in parameters * changes:
            each.data = torch.randn_like(each)
        if order == 2:
            loss = torch.autograd.grad(loss, given, create_graph=True)[0].square().sum()
        return torch.autograd.grad(loss, [given, *parameters])

    module, theirs = twins("GRU", device, 3, 8, 2)
    assert_all_close(gradients(module, True), gradients(theirs, False), precision_on(device))


@on_devices
def test_parameters_whose_storage_is_freed_between_the_passes(device):
    """As FSDP keeps them."""
    (module, theirs), x = twins("GRU", device, 3, 8), torch.randn(4, 2, 3)
    vector = through_a_vector(module)
    values, storage = vector.clone(), vector.untyped_storage()
    expected = torch.autograd.grad(loss_of(theirs(x.double())), list(theirs.parameters()))
    for _ in range(2):
        loss = loss_of(module(beside(module, x)))
        storage.resize_(0)
        others = [torch.full_like(values, torch.nan) for _ in range(4)]
        storage.resize_(values.nbytes)
        vector.copy_(values)
        assert_all_close(torch.autograd.grad(loss, list(module.parameters())), expected, precision_on(device))
        del others


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"proj_size": 4, "bidirectional": True}], ids=str)
def test_accelerate_moves_no_parameter_of_a_cuda_module(options):
    module = torch.nn.LSTM(3, 8, 2, device="cuda", **options)
    seen = module.state_dict()
    ours.accelerate(module)
    assert all(each.data_ptr() == seen[name].data_ptr() for name, each in module.named_parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["moved", "accelerated"])
def test_cuda_parameters_are_the_allocators_own(way):
    """`record_stream` and other processes need that."""
    module = WAYS[way]("cuda")
    assert all(each.untyped_storage().resizable() for each in module.parameters())
