"""A warm call skips the checks, and nothing that they or its way depend on gets past its guard."""

import contextlib
import copy

import pytest

from tests.frameworks.torch_support import (
    assert_all_close,
    assert_all_equal,
    leaves,
    on_devices,
    ours,
    torch,
    with_gradients,
)

rnn = torch.nn.utils.rnn


def packed(x):
    return rnn.pack_padded_sequence(x, [1, len(x), 2], enforce_sorted=False)


CALLS = {
    "plain": ({}, lambda module, x, h: module(x)),
    "state": ({}, lambda module, x, h: module(x, (h, h))),
    "one state for all": ({}, lambda module, x, h: module(x, (h[:, :1], None))),
    "batch_first": ({"batch_first": True}, lambda module, x, h: module(x.transpose(0, 1), (h, h))),
    "unbatched": ({}, lambda module, x, h: module(x[:, 0], (h[:, 0], h[:, 1]))),
    "lengths": ({"output": "last"}, lambda module, x, h: module(x, lengths=[1, len(x), 2])),
    "packed": ({"dropout": 0.5}, lambda module, x, h: module(packed(x), (h, h), seed=len(x))),
    "flags": ({}, lambda module, x, h: module(x[:2], reset=x[:2, :, 0] > 0)),
}


@on_devices
@pytest.mark.parametrize("half", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize(("options", "call"), CALLS.values(), ids=list(CALLS))
def test_other_lengths_pass_the_guard_and_give_what_a_first_call_gives(
    options, call, half, device, monkeypatch
):
    module = ours.LSTM(4, 8, 2, device=device, **options)
    x, h = torch.randn(5, 3, 4, device=device), torch.randn(2, 3, 8, device=device, requires_grad=True)

    def results(module, x):
        with torch.autocast(device, torch.bfloat16, enabled=half):
            return with_gradients(module, call(module, x.requires_grad_(), h), x)

    results(module, -x[:3])
    expected = results(copy.deepcopy(module), x.clone())
    monkeypatch.setattr("cuprnn.torch._call.checked", None)
    assert_all_equal(results(module, x.clone()), expected)


def test_a_warm_module_refuses_what_a_new_one_does():
    module, x, h = ours.GRU(4, 8), torch.randn(5, 3, 4), torch.randn(1, 3, 8)
    mask = x[..., 0] > 0
    for arguments, options in [([x], {}), ([x, h], {}), ([x], {"mask": mask}), ([packed(x), h], {})]:
        module(*arguments, **options)
    narrower = packed(x)._replace(batch_sizes=torch.tensor([2, 2, 2, 2]))
    for message, arguments, options in [
        ("input_size", [x[..., :3]], {}),
        ("must be torch.float32", [x, h.double()], {}),
        ("must be a tensor", [x, (h,)], {}),
        ("Expected hidden size", [x[:, :2], h], {}),
        ("mask must be", [x[:4]], {"mask": mask}),
        ("sorted_indices", [narrower, h], {}),
        ("carries its own", [packed(x), h], {"lengths": [1, 5, 2]}),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            module(*arguments, **options)
    module.bias_hh_l0.data = torch.zeros(3)
    with pytest.raises(ValueError, match="bias_hh_l0 must have shape"):
        module(x)


@contextlib.contextmanager
def frozen(module):
    yield module.requires_grad_(False)
    module.requires_grad_(True)


@on_devices
def test_a_warm_module_follows_each_mode(device):
    module, x = ours.GRU(4, 8, device=device), torch.randn(5, 3, 4, device=device)
    for mode in [
        lambda module: torch.no_grad(),
        lambda module: torch.enable_grad(),
        lambda module: torch.inference_mode(),
        lambda module: torch.autocast(device, torch.bfloat16),
        lambda module: torch.autocast(device, torch.float16),
        frozen,
    ] * 2:
        new = copy.deepcopy(module)
        with mode(module), mode(new):
            found, expected = module(x), new(x)
        assert_all_equal(found, expected)
        kinds = [[(each.dtype, each.requires_grad) for each in leaves(side)] for side in (found, expected)]
        assert kinds[0] == kinds[1]
    assert_all_equal(module(torch._neg_view(-x)), module(x))


def test_a_warm_module_is_seen_by_whatever_intercepts_operations():
    module, x = ours.GRU(4, 8), torch.randn(5, 3, 4)
    expected = module(x)[0], torch.func.jvp(lambda x: module(x)[0], (x,), (x,))[1]
    with torch.autograd.forward_ad.dual_level():
        found = torch.autograd.forward_ad.unpack_dual(module(torch.autograd.forward_ad.make_dual(x, x))[0])
    assert_all_close(tuple(found), expected, "float32")
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x: module(x)[0])(x)
    assert_all_close(graph(-x), module(-x)[0], "float32")
