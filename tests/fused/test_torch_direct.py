"""The PyTorch modules straight on the scripts, on the host and on a GPU."""

import pytest

from tests import support
from tests.frameworks.torch_support import (
    assert_all_close,
    assert_all_equal,
    beside,
    loss_of,
    ours,
    run_case,
    torch,
    with_gradients,
)
from tests.support import CPU, assert_results_close, random_case, widened

_direct = pytest.importorskip("cuprnn.torch._direct")


@pytest.fixture
def device(target, monkeypatch):
    """Where to put a module. Every call on `fused` must then take the direct way."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if target.device == "cpu":
        monkeypatch.setattr(_direct, "is_current", lambda device: True)
        monkeypatch.setattr(_direct, "current_stream", lambda device: 0)
    calls, forward = [], _direct.DirectJob.forward
    monkeypatch.setattr(_direct.DirectJob, "forward", lambda *given: calls.append(1) or forward(*given))
    yield target.device
    assert calls


def twins(device, **keywords):
    module = ours.LSTM(8, 8, 2, device=device, backend="fused", **keywords)
    return module, ours.LSTM.from_weights(
        module.to_weights(), dtype=torch.float64, backend="reference", **keywords
    )


@pytest.mark.parametrize(
    ("cell", "precision", "settings"),
    [
        ("lstm", "float16", {"num_layers": 2, "bidirectional": True, "input_size": 8}),
        ("gru", "float32", {"mask": True, "reset": True, "batch_first": True, "learned_state": True}),
        ("lstm", "float32", {"num_layers": 2, "dropout": 0.3, "recurrent_dropout": 0.2, "zoneout": 0.2}),
    ],
)
def test_results_follow_the_reference(device, cell, precision, settings):
    case = random_case(cell, precision=precision, hidden_size=8, **settings)
    assert_results_close(run_case(case, device, "fused"), support.run(widened(case), CPU), case)


def test_no_state_a_second_backward_and_inference(device):
    module, exact = twins(device, batch_first=True)
    x = torch.randn(3, 5, 16)[..., ::2]
    expected = with_gradients(exact, exact(x.double()))
    results = module(x.to(device))
    first = torch.autograd.grad(loss_of(results), [*module.parameters()], retain_graph=True)
    assert_all_close(second := with_gradients(module, results), expected, "float32")
    assert_all_equal(first, second[3:])
    with torch.no_grad():
        assert_all_close(module(x.to(device)), expected[:3], "float32")


def test_flags_may_be_reused_before_backward(device):
    module, exact = twins(device)
    x, flags = torch.randn(5, 3, 8), {name: torch.rand(5, 3) < 0.5 for name in ("mask", "reset")}
    expected = with_gradients(exact, exact(x.double(), **flags))
    flags = {name: value.to(device) for name, value in flags.items()}
    results = module(x.to(device), **flags)
    for value in flags.values():
        value.logical_not_()
    assert_all_close(with_gradients(module, results), expected, "float32")


def test_autocast_gives_float32_gradients(device):
    module, exact = twins(device)
    x = torch.randn(5, 3, 8)
    with torch.autocast(device, torch.float16):
        found = with_gradients(module, module(x.to(device)))
    assert [part.dtype for part in found[:4]] == [torch.float16] * 2 + [torch.float32] * 2
    assert_all_close(found, with_gradients(exact, exact(x.double())), "float16")


def packed_pass(module, x, state, lengths, **keywords):
    """The results and gradients of a call on packed input."""
    x, *state = (beside(module, part) for part in (x, *state))
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    y, final = module(packed, state, **keywords)
    assert y.data.shape[0] == sum(lengths)
    return with_gradients(module, (y, final), x, *state)


@pytest.mark.parametrize("lengths", [[5, 3, 1], [2, 5, 4], [5, 5, 5]], ids=["sorted", "unsorted", "equal"])
@pytest.mark.parametrize("keywords", [{"batch_first": True}, {"dropout": 0.3, "zoneout": 0.2}], ids=str)
def test_packed_input_follows_the_reference(device, lengths, keywords):
    module, exact = twins(device, **keywords)
    x, state = torch.randn(5, 3, 8), torch.randn(2, 2, 3, 8)
    found, expected = (packed_pass(each, x, state, lengths, seed=3) for each in (module, exact))
    assert_all_close(found, expected, "float32")


def test_packed_batches_that_share_a_program_and_inference(device):
    module, exact = twins(device)
    for lengths in ([6, 6, 5], [4, 2, 1], [7, 3, 3]):
        x, state = torch.randn(7, 3, 8), torch.randn(2, 2, 3, 8)
        expected = packed_pass(exact, x, state, lengths)
        assert_all_close(packed_pass(module, x, state, lengths), expected, "float32")
        with torch.inference_mode():
            packed = torch.nn.utils.rnn.pack_padded_sequence(x.to(device), lengths)
            assert_all_close(module(packed, tuple(state.to(device))), expected[:3], "float32")


def test_packed_output_may_be_written_to(device):
    x = torch.nn.utils.rnn.pack_sequence([torch.randn(length, 8) for length in (4, 2, 1)])
    module, exact = twins(device)
    found, expected = (each(x.to(each.weight_ih_l0))[0].data.relu_() for each in (module, exact))
    assert_all_close(found, expected, "float32")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        found.sum().backward()
