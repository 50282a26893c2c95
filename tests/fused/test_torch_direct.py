"""The PyTorch modules straight on the scripts, on the host and on a GPU."""

import contextlib
import copy
import pickle
from unittest import mock

import pytest

import cuprnn
from tests import support
from tests.frameworks.torch_support import (
    assert_all_close,
    assert_all_equal,
    beside,
    leaves,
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


def test_a_repeated_call_skips_the_checks_and_takes_new_values(device):
    module, exact = twins(device, dropout=0.3)
    with mock.patch.object(_direct, "job_for", wraps=_direct.job_for) as choices:
        for seed in range(3):
            x, state = torch.randn(5 * 3 * 8 + 1), torch.randn(2, 2, 3, 8)
            flags = {name: torch.rand(5, 3) < 0.5 for name in ("mask", "reset")}
            found = []
            for each, where in ((module, device), (exact, "cpu")):
                with torch.no_grad():
                    each.weight_hh_l0.mul_(1.5)
                values, *own = (beside(each, part) for part in (x, *state))
                rows = values[seed % 2 :][:120].view(5, 3, 8)  # the second start is not aligned
                results = each(rows, own, seed=seed, **{name: part.to(where) for name, part in flags.items()})
                found.append(with_gradients(each, results, values, *own))
            assert_all_close(*found, "float32")
    assert choices.call_count == 1 + 3, "one for the module, and three for its twin on the reference"


def test_repeated_calls_draw_new_masks_and_each_keeps_its_own(device):
    module, exact = twins(device, dropout=0.5)
    x, found = torch.randn(5, 3, 8), []
    for each in (module, exact):
        torch.manual_seed(0)
        found.append(with_gradients(each, [each(beside(each, x))[0] for _ in range(3)]))
    assert_all_close(*found, "float32")
    assert not torch.equal(found[0][1], found[0][2])


def setting(name, value):
    return lambda module, call, contexts: setattr(module, name, value)


def argument(name, make):
    return lambda module, call, contexts: call.update({name: make(call["input"])})


def context(make):
    return lambda module, call, contexts: contexts.enter_context(make(call["input"].device.type))


CHANGES = {
    "eval": setting("training", False),
    "dropout": setting("dropout", 0.6),
    "zoneout": setting("zoneout", 0.2),
    "batch_first": setting("batch_first", True),
    "output": setting("output", "last"),
    "backend": setting("backend", "reference"),
    "frozen": lambda module, *_: module.requires_grad_(False),
    "tied": lambda module, *_: setattr(module, "weight_hh_l1", module.weight_hh_l0),
    "half": lambda module, call, _: call.update(input=call["input"].to(module.half().weight_ih_l0)),
    "cleared": lambda *_: cuprnn.clear_cache(),
    "steps": argument("input", lambda x: x[:2]),
    "unbatched": argument("input", lambda x: x[0]),
    "strides": argument("input", lambda x: x.transpose(0, 1)),
    "state": argument("hx", lambda x: (x[:2], x[1:])),
    "only_c": argument("hx", lambda x: (None, x[1:])),
    "mask": argument("mask", lambda x: x[..., 0] > 0),
    "reset": argument("reset", lambda x: x[..., 0] > 0),
    "lengths": argument("lengths", lambda x: [3, 1, 2]),
    "no_grad": context(lambda device: torch.no_grad()),
    "autocast": context(lambda device: torch.autocast(device, torch.float16)),
    "tf32": context(lambda device: torch.backends.cudnn.flags(enabled=True, allow_tf32=True)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_call_gives_what_a_new_module_would(device, change):
    module, _ = twins(device, dropout=0.3)
    call = {"input": torch.randn(3, 3, 8, device=device), "seed": 1}
    module(**call)
    with contextlib.ExitStack() as contexts:
        CHANGES[change](module, call, contexts)
        expected = leaves(copy.deepcopy(module)(**call))
        for found in (leaves(module(**call)) for _ in range(2)):
            assert_all_equal(found, expected)
            assert [(a.dtype, a.requires_grad) for a in found] == [
                (a.dtype, a.requires_grad) for a in expected
            ]


def test_a_repeated_call_under_autocast_casts_the_new_weights(device):
    module, exact = twins(device)
    x = torch.randn(5, 3, 8).half()
    for _ in range(2):
        for each in (module, exact):
            each.weight_ih_l0.data.neg_()
        with torch.autocast(device, torch.float16):
            found = with_gradients(module, module(x.to(device)))
        assert_all_close(found, with_gradients(exact, exact(x.double())), "float16")


def test_results_do_not_depend_on_what_new_buffers_hold(device):
    module, x = twins(device)[0], torch.randn(5, 3, 8, device=device)
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, [5, 3, 2])
    expected = [with_gradients(module, module(each)) for each in (x, packed)]
    torch.use_deterministic_algorithms(True)  # which fills them with NaN
    try:
        assert_all_equal([with_gradients(module, module(each)) for each in (x, packed)], expected)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_bad_call_after_a_good_one_raises(device):
    module, x = twins(device)[0], torch.randn(2, 3, 8, device=device)
    expected = module(x, (x, x))
    for error, arguments, keywords in [
        (TypeError, (x.double(), (x, x)), {}),
        (TypeError, (x.to("meta"), (x, x)), {}),
        (TypeError, (x, (x, x.tolist())), {}),
        (ValueError, (x[..., :4], (x, x)), {}),
        (ValueError, (x, (x[:, :2], x)), {}),
        (TypeError, (x, (x, x)), {"seed": 0.5}),
    ]:
        with pytest.raises(error):
            module(*arguments, **keywords)
    assert_all_equal(pickle.loads(pickle.dumps(module))(x, (x, x)), expected)
