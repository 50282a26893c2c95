"""The ways in which recurrent layers under autograd have failed their users."""

import functools
import gc
import itertools
import operator
import weakref

import pytest

import cuprnn
from tests.frameworks.torch_support import (
    assert_all_close,
    assert_all_equal,
    beside,
    leaves,
    loss_of,
    on_devices,
    ours,
    precision_on,
    torch,
    twins,
    with_gradients,
)

rnn, checkpoint = torch.nn.utils.rnn, pytest.importorskip("torch.utils.checkpoint").checkpoint


@on_devices
@pytest.mark.parametrize("frozen", ["", "weight_hh", ("weight", "bias")], ids=["none", "some", "all"])
def test_backward_in_eval_mode_and_with_frozen_weights(frozen, device):
    x = torch.randn(4, 2, 3)

    def gradients(layer):
        for name, parameter in layer.eval().named_parameters():
            parameter.requires_grad_(not (frozen and name.startswith(frozen)))
        given = beside(layer, x)
        loss_of(layer(given)).backward()
        return [given.grad, *(p.grad for p in layer.parameters() if p.grad is not None)]

    assert_all_close(*map(gradients, twins("LSTM", device, 3, 8, 2, dropout=0.5)), precision_on(device))


@on_devices
@pytest.mark.parametrize(
    "way", ["plain", "twice", "partly", "failed", "frozen", "replaced", "penalty", "checkpoint"]
)
def test_a_loop_over_steps_gives_the_gradients_of_torch_nn(way, device):
    x = torch.randn(5, 1, 2, 3)

    def gradients(layer):
        given, state, ys = beside(layer, x), None, []
        earlier = layer(given[0], layer(given[1])[1])  # a loop that never sees its backward
        wrap = functools.partial(checkpoint, use_reentrant=False) if way == "checkpoint" else operator.call
        parameters = list(layer.parameters())
        layer.bias_hh_l0.requires_grad_(way != "frozen")
        for time, each in enumerate(given):
            if way == "replaced" and time == 3:
                layer.weight_ih_l1 = torch.nn.Parameter(layer.weight_ih_l1.detach() * 2)
                parameters.append(layer.weight_ih_l1)
            y, state = wrap(layer, each, state)
            ys.append(y)
        loss = loss_of(ys)
        if way == "twice":
            loss.backward(retain_graph=True)
        if way == "partly":
            torch.autograd.grad(loss, given, retain_graph=True)
        if way == "failed":
            with ys[2].register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
                torch.autograd.grad(loss, parameters, retain_graph=True)
        if way == "penalty":
            loss = sum(
                each.square().sum() for each in torch.autograd.grad(loss, parameters, create_graph=True)
            )
        loss.backward()
        return earlier, given.grad, [each.grad for each in parameters if each.grad is not None]

    assert_all_close(*map(gradients, twins("LSTM", device, 3, 8, 2)), precision_on(device))


def test_the_steps_of_one_loop_share_their_edge_to_the_parameters():
    module, x = ours.GRU(3, 8), torch.randn(1, 2, 3)

    def loop():
        second = module(x, module(x)[1])[1]
        third = module(x, second)[1]
        third.sum().backward()
        return [each.grad_fn.next_functions[-1][0] for each in (second, third)]

    (first, again), (later, _) = loop(), loop()
    assert first is again and first is not later


def test_zoneout_in_eval_mode_has_no_gradient_and_says_so():
    y, _ = ours.GRU(3, 8, zoneout=0.2).eval()(torch.randn(4, 2, 3))
    with pytest.raises(cuprnn.Unsupported, match="eval mode"):
        y.sum().backward()


@on_devices
def test_two_backward_passes_are_equal_or_refused(device):
    module = ours.LSTM(3, 8, 2, dropout=0.3, device=device)
    loss, parameters = loss_of(module(torch.randn(4, 2, 3, device=device))), list(module.parameters())
    first = torch.autograd.grad(loss, parameters, retain_graph=True)
    assert_all_equal(torch.autograd.grad(loss, parameters), first)
    y, _ = module(torch.randn(4, 2, 3, device=device))
    y.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()


@on_devices
def test_every_subset_of_the_results_may_feed_the_loss(device):
    x, layers = torch.randn(4, 2, 3), twins("LSTM", device, 3, 8, 2)
    for chosen in list(itertools.product([False, True], repeat=3))[1:]:
        found, expected = (
            with_gradients(layer, list(itertools.compress(leaves(layer(beside(layer, x))), chosen)))
            for layer in layers
        )
        assert_all_close(found, expected, precision_on(device))


@on_devices
@pytest.mark.parametrize("written", ["x", "h", "weight"])
def test_a_write_between_forward_and_backward_is_refused(written, device):
    module = ours.GRU(3, 8, device=device)
    x, h = torch.randn(4, 2, 3, device=device), torch.randn(1, 2, 8, device=device)
    y, _ = module(x, h)
    with torch.no_grad():
        {"x": x, "h": h, "weight": module.weight_hh_l0}[written].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@on_devices
@pytest.mark.parametrize("packed", [False, True])
def test_the_output_and_the_flags_may_be_written_to_before_backward(packed, device):
    module, x = ours.LSTM(3, 8, 2, device=device), torch.randn(4, 2, 3, device=device)
    given = rnn.pack_padded_sequence(x, [4, 2]) if packed else x
    flags = {"mask": x[..., 0] > -0.5, "reset": x[..., 1] > 0}
    expected = with_gradients(module, leaves(module(given, **flags))[0].relu())
    y = leaves(module(given, **flags))[0].relu_()
    for each in flags.values():
        each.logical_not_()
    assert_all_equal(with_gradients(module, y), expected)


@on_devices
def test_gradients_without_storage_or_with_a_lazy_sign(device):
    module, x = ours.LSTM(3, 60, device=device), torch.randn(4, 2, 3, device=device)
    for result in range(3):
        found = torch.autograd.grad(leaves(module(x))[result].sgn().sum(), list(module.parameters()))
        assert not any(each.any() for each in found)
    dy = torch.randn(4, 2, 60, device=device)
    lazily, plainly = (
        torch.autograd.grad(module(negated(x))[0], list(module.parameters()), negated(dy))
        for negated in (torch._neg_view, torch.neg)
    )
    assert_all_equal(lazily, plainly)


@on_devices
@pytest.mark.parametrize(("steps", "size"), [(1, 1), (1, 3), (5, 1), (5, 3)])
def test_sliced_transposed_and_expanded_tensors(steps, size, device):
    x, h, c = torch.randn(size + 1, steps, 7), torch.randn(8, size, 2), torch.randn(2, 1, 9)

    def run(layer):
        a, b, d = inputs = [beside(layer, values) for values in (x, h, c)]
        y, final = layer(a[1:, :, 1::2].transpose(0, 1), (b.transpose(0, 2), d[..., 1:].expand(2, size, 8)))
        return y, final, torch.autograd.grad(y.sum() + final[1].sum(), inputs)

    assert_all_close(*map(run, twins("LSTM", device, 3, 8, 2)), precision_on(device))


@on_devices
@pytest.mark.parametrize(("steps", "size"), [(0, 2), (4, 0)])
def test_empty_input(steps, size, device):
    module = ours.GRU(3, 8, device=device)
    x, h = beside(module, torch.randn(steps, size, 3)), beside(module, torch.randn(1, size, 8))
    y, final = module(x, h)
    (y.sum() + final.sum()).backward()
    assert y.shape == (steps, size, 8) and x.grad.shape == x.shape
    assert torch.equal(final, h) and torch.equal(h.grad, torch.ones_like(h))
    assert not any(parameter.grad.any() for parameter in module.parameters())


def test_a_cell_takes_the_odd_arguments_that_torch_nn_takes():
    assert ours.RNNCell(3, 8, "tanh").bias is True
    with pytest.raises(ValueError, match="write nonlinearity='relu'"):
        ours.RNNCell(3, 8, "relu")
    assert ours.RNNCell(3, 0, nonlinearity="relu")(torch.randn(2, 3)).shape == (2, 0)


@on_devices
def test_nan_in_the_padding_reaches_nothing(device):
    module, x = ours.GRU(3, 8, bidirectional=True, device=device), torch.randn(3, 3, 3)
    padding = torch.arange(3)[:, None] >= torch.tensor([3, 0, 2])
    x = beside(module, x.masked_fill(padding[..., None], torch.nan))
    y, _ = module(x, lengths=[3, 0, 2])
    y.backward(torch.ones(y.shape).masked_fill(padding[..., None], torch.nan).to(device))
    assert not y.cpu()[padding].any() and not x.grad.cpu()[padding].any()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


@on_devices
def test_a_dropped_graph_is_freed_without_the_collector(device):
    module = ours.LSTM(3, 8, device=device)
    gc.disable()
    try:
        y, state = module(torch.randn(4, 2, 3, device=device))
        node, output = weakref.ref(y.grad_fn), weakref.ref(y)
        del y, state
        assert node() is None and output() is None
    finally:
        gc.enable()


def test_a_list_of_states_may_be_reused_before_backward():
    x = torch.randn(3, 1, 2, 3)

    def gradients(layer):
        state = [beside(layer, torch.ones(1, 2, 8)) for _ in range(2)]
        for each in beside(layer, x):
            state[:] = layer(each, state)[1]
        return with_gradients(layer, state)

    assert_all_close(*map(gradients, twins("LSTM", "cpu", 3, 8)), "float64")


def test_dropout_with_one_layer_warns_once():
    with pytest.warns(UserWarning, match="num_layers=1") as caught:
        ours.LSTM(3, 8, dropout=0.5)(torch.randn(4, 2, 3))
    assert [warning.filename for warning in caught] == [__file__]


@on_devices
def test_bad_calls_raise_and_leave_the_module_usable(device):
    module = ours.LSTM(3, 8, device=device)
    x, h = torch.randn(4, 2, 3, device=device), torch.randn(1, 2, 8, device=device)
    packed, expected = rnn.pack_padded_sequence(x, [2, 4], enforce_sorted=False), module(x)
    elsewhere = h.to("meta" if device == "cpu" else "cpu")
    for error, message, arguments, options in [
        (ValueError, "input_size = 3", [x[..., :2]], {}),
        (ValueError, "3 axes", [x[None]], {}),
        (TypeError, "must be torch.float32", [x.double()], {}),
        (TypeError, "must be a tensor", [[x]], {}),
        (TypeError, "pair", [x, h], {}),
        (ValueError, "layers", [x, (h.repeat(2, 1, 1), h)], {}),
        (ValueError, "layers", [packed, (h.repeat(1, 2, 1), h)], {}),
        (ValueError, "unbatched", [x[:, 0], (h, h)], {}),
        (TypeError, "the module is on", [x, (h, elsewhere)], {}),
        (ValueError, "lengths", [x], {"lengths": [5, 1]}),
        (ValueError, "sorted_indices", [packed._replace(sorted_indices=packed[2][:1]), (h, h)], {}),
        (ValueError, "carries its own", [packed], {"lengths": [2, 4]}),
        (ValueError, "mask must be", [x], {"mask": x[:, 0] > 0}),
        (TypeError, "seed", [x], {"seed": 0.5}),
        (TypeError, "seed", [x], {"seed": torch.ones(())}),
        (ValueError, "first_step", [x], {"first_step": -1}),
        (TypeError, "torch.bool", [x], {"mask": x[..., 0]}),
        (ValueError, "never rise", [rnn.PackedSequence(x[:3, 0], torch.tensor([1, 2]))], {}),
    ]:
        with pytest.raises(error, match=message):
            module(*arguments, **options)
    assert_all_equal(module(x), expected)


@pytest.mark.parametrize(
    ("usual", "mistake"),
    [
        (ValueError, lambda nn: nn.GRU(3, 8)(torch.ones(4, 2, 5))),
        (ValueError, lambda nn: nn.GRU(3, 8)(torch.ones(1, 4, 2, 3))),
        (ValueError, lambda nn: nn.GRU(3, 8)(torch.ones(4, 2, 3), torch.ones(1, 3, 8))),
        (ValueError, lambda nn: nn.GRU(3, 8)(torch.ones(4, 3), torch.ones(1, 1, 8))),
        (TypeError, lambda nn: nn.GRU(3, 8)(torch.ones(4, 2, 3).double())),
        (TypeError, lambda nn: nn.GRU(3, 8)(torch.ones(4, 2, 3), torch.ones(1, 2, 8).double())),
        (TypeError, lambda nn: nn.LSTM(3, 8)(torch.ones(4, 2, 3), [torch.ones(1, 2, 8)] * 3)),
        (TypeError, lambda nn: nn.GRU(3, 8, 2, dropout=True)),
        (ValueError, lambda nn: nn.GRU(3, 8, 2, dropout=-1)),
        (ValueError, lambda nn: nn.GRU(3, 8, proj_size=2)),
    ],
)
def test_an_error_is_also_of_the_class_that_torch_nn_raises(usual, mistake):
    with pytest.raises((ValueError, RuntimeError)) as theirs:
        mistake(torch.nn)
    with pytest.raises(theirs.type) as caught:
        mistake(ours)
    assert isinstance(caught.value, usual)


def test_bad_constructions_raise():
    for error, message, keywords in [
        (ValueError, "Unknown nonlinearity", {"nonlinearity": "gelu"}),
        (ValueError, "only supported for LSTM", {"proj_size": 2}),
        (ValueError, "num_layers must be greater than zero", {"num_layers": 0}),
        (ValueError, "dropout", {"dropout": 1.5}),
        (TypeError, "dtype", {"dtype": torch.complex64}),
        (TypeError, "layernorm", {"layernorm": True}),
    ]:
        with pytest.raises(error, match=message):
            ours.RNN(3, 8, **keywords)
    with pytest.raises(cuprnn.OutOfMemory, match="TiB"):
        ours.LSTM(7040, 1_126_400, bidirectional=True)
    with pytest.raises(cuprnn.Unsupported, match="needs a GPU"):
        ours.RNN(3, 8, backend="fused")(torch.randn(4, 2, 3))


def test_weights_do_not_run_without_their_module_s_zoneout():
    module, x = ours.GRU(3, 8, zoneout=0.2).eval(), torch.randn(4, 2, 3)
    w, expected = module.to_weights(), module(x)[0].detach()
    for run in (
        lambda **options: cuprnn.infer(w, x.numpy(), **options)[0][0],
        lambda **options: cuprnn.layers.Stream(w, 2, **options)(x[0].numpy()),
        lambda **options: cuprnn.layers.GRU.from_weights(w, **options).eval()(x.numpy())[0][0],
    ):
        with pytest.raises(ValueError, match=r"Pass zoneout=0\.2"):
            run()
        torch.testing.assert_close(torch.from_numpy(run(zoneout=0.2)), expected[0])
