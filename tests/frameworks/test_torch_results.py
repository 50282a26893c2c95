"""What the modules compute: against torch.nn, and against the reference for what that lacks."""

import pytest

import cuprnn
from tests import support
from tests.frameworks.torch_support import (
    Played,
    assert_all_close,
    assert_all_equal,
    assert_as_the_reference,
    beside,
    host,
    leaves,
    on_devices,
    ours,
    precision_on,
    run_case,
    torch,
    twins,
    with_gradients,
)
from tests.frameworks.variants import BEYOND_BUILT_IN, over_variants

rnn = torch.nn.utils.rnn
pytestmark = pytest.mark.filterwarnings("ignore:.*slow reference back end")

MODULES = {
    "lstm": ("LSTM", {}),
    "lstm-deep": ("LSTM", {"num_layers": 3, "bidirectional": True, "batch_first": True}),
    "lstm-projected": ("LSTM", {"num_layers": 2, "proj_size": 8, "bias": False}),
    "gru": ("GRU", {"num_layers": 2, "bidirectional": True}),
    "rnn": ("RNN", {"batch_first": True}),
    "relu": ("RNN", {"num_layers": 2, "nonlinearity": "relu"}),
}


@on_devices
@pytest.mark.parametrize("form", ["batched", "unbatched", "packed", "sorted"])
@pytest.mark.parametrize(("kind", "keywords"), MODULES.values(), ids=list(MODULES))
def test_results_and_gradients_are_those_of_torch_nn(kind, keywords, form, device):
    module, theirs = twins(kind, device, 5, 16, **keywords)
    x = torch.randn(6, 5) if form == "unbatched" else torch.randn(6, 6, 5)
    state = [torch.randn(part.shape) for part in leaves(theirs(x.double())[1])]

    def run(layer):
        given, *parts = inputs = [beside(layer, values) for values in (x, *state)]
        if form == "packed":
            given = rnn.pack_padded_sequence(given, [4, 5, 4, 1, 6, 1], enforce_sorted=False)
        elif form == "sorted":
            given = rnn.pack_padded_sequence(given, [6, 5, 4, 4, 1, 1])
        y, final = layer(given, tuple(parts) if kind == "LSTM" else parts[0])
        assert type(y) is (rnn.PackedSequence if form in ("packed", "sorted") else torch.Tensor)
        assert type(final) is (tuple if kind == "LSTM" else torch.Tensor)
        y = rnn.pad_packed_sequence(y)[0] if isinstance(y, rnn.PackedSequence) else y
        with torch.no_grad():
            inferred = layer(given)
        return with_gradients(layer, (y, final), *inputs), inferred

    assert_all_close(run(module), run(theirs), precision_on(device))


@on_devices
@over_variants
def test_extra_fields_and_options_follow_the_reference(settings, device):
    case = support.random_case(precision=precision_on(device), **settings)
    assert_as_the_reference(run_case(case, device, "auto"), case)


@on_devices
@pytest.mark.parametrize("settings", BEYOND_BUILT_IN.values(), ids=list(BEYOND_BUILT_IN))
def test_own_cells_and_ensembles_follow_the_reference(settings, device):
    case = support.random_case(precision=precision_on(device), **settings)
    assert_as_the_reference(run_case(case, device, "auto"), case)


@on_devices
def test_a_packed_ensemble_is_the_padded_one(device):
    case = support.random_case(precision=precision_on(device), ensemble=2, lengths=[3, 7, 2, 1, 5])
    played = Played(case, device)
    x, *state = played.inputs
    y, *final = played(x, *state)
    packed = rnn.pack_padded_sequence(x, played.options.pop("lengths"), enforce_sorted=False)
    rows = [rnn.pack_padded_sequence(each, [3, 7, 2, 1, 5], enforce_sorted=False).data for each in y]
    assert_all_close(played(packed, *state), [torch.stack(rows), *final], case.precision)


@on_devices
def test_steps_with_one_seed_continue_each_other(device):
    module = ours.LSTM(5, 16, 2, dropout=0.3, recurrent_dropout=0.2, zoneout=0.2, device=device)
    x, state, ys = torch.randn(3, 4, 5, device=device), None, []
    for time in range(3):
        y, state = module(x[time, None], state, seed=torch.tensor(7, device=device), first_step=time)
        ys.append(y)
    expected = with_gradients(module, module(x, seed=7))
    assert_all_close(with_gradients(module, (torch.cat(ys), state)), expected, "float32")


@on_devices
def test_a_dropout_of_one_is_that_of_torch_nn(device):
    x, layers = torch.randn(4, 2, 3), twins("LSTM", device, 3, 8, 3, dropout=1, bidirectional=True)
    for training in (True, False):
        found, expected = (with_gradients(each, each.train(training)(beside(each, x))) for each in layers)
        assert_all_close(found, expected, precision_on(device))


@on_devices
@pytest.mark.parametrize(("shape", "is_stock"), [((4, 5), True), ((4, 5), False), ((5,), False)])
@pytest.mark.parametrize(
    ("kind", "arguments"), [("LSTMCell", ()), ("GRUCell", (False,)), ("RNNCell", (True, "relu"))]
)
def test_the_cells_are_those_of_torch_nn(kind, arguments, shape, is_stock, device):
    module, theirs = twins(kind, device, 5, 16, *arguments)
    module.backend = "auto" if is_stock else "cpu" if device == "cpu" else "fused"
    x = torch.randn(3, *shape)

    def run(cell):
        given, state = beside(cell, x), None
        for each in given:
            state = cell(each, state)
        return with_gradients(cell, state, given)

    assert isinstance(module, type(theirs)) and repr(module) == repr(theirs)
    assert_all_close(run(module), run(theirs), precision_on(device))


@on_devices
@pytest.mark.parametrize("shape", [(1, 5), (4, 5), (5,)])
def test_a_cell_has_gradients_of_gradients(shape, device):
    (module, theirs), x = twins("LSTMCell", device, 5, 16), torch.randn(shape)
    module.backend = "cpu" if device == "cpu" else "fused"

    def run(cell):
        given = beside(cell, x)
        (slope,) = torch.autograd.grad(cell(given, cell(given))[0].square().sum(), given, create_graph=True)
        return with_gradients(cell, slope, given)

    assert_all_close(run(module), run(theirs), precision_on(device))


@on_devices
def test_a_cell_takes_the_fields_of_a_layer(device):
    cell, x = ours.LSTMCell(5, 16, layer_norm=True, proj_size=8, device=device), torch.randn(2, 4, 5)
    _, expected = cuprnn.infer(cell.to_weights(), x.numpy())
    found = cell(x[1].to(device), cell(x[0].to(device)))
    assert_all_close(found, [torch.from_numpy(part[0]) for part in expected], "float32")
    with pytest.raises(TypeError, match="bidirectional"):
        ours.GRUCell(5, 16, bidirectional=True)


@support.everywhere
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float32"])
def test_each_back_end_and_dtype(precision, target):
    case = support.random_case(precision=precision, num_layers=2, lengths=[3, 7, 2, 1, 5])
    assert_as_the_reference(run_case(case, target.device, target.backend), case)


@on_devices
def test_results_do_not_depend_on_what_new_buffers_hold(device, monkeypatch):
    module, x = ours.LSTM(8, 16, 2, device=device), torch.randn(5, 3, 8, device=device)
    forms = x, rnn.pack_padded_sequence(x, [5, 3, 2])
    expected = [with_gradients(module, module(each)) for each in forms]

    def poisoned(*form):
        tensor = torch.empty_strided(*form[:2], dtype=form[2], device=device)
        tensor.untyped_storage().fill_(255)  # NaN in every type
        return tensor

    for memory in ("HostMemory", "GpuMemory"):
        monkeypatch.setattr(f"cuprnn.torch._memory.{memory}.empty", staticmethod(poisoned))
    assert_all_close([with_gradients(module, module(each)) for each in forms], expected, "float32")


@on_devices
def test_changed_options_and_weights_count_at_once(device):
    module, x = ours.LSTM(8, 16, 2, device=device), torch.randn(3, 3, 8, device=device)
    with torch.autocast(device, torch.float16):
        before = module(x, seed=1)[0]
        module.weight_ih_l0.data.neg_()
        options = {"dropout": 0.5, "zoneout": 0.2, "batch_first": True, "output": "last"}
        for name, value in [("backend", "auto"), *options.items()]:
            setattr(module, name, value)
            found = module(x, seed=1)[0]
            assert not torch.equal(found, before)
            before = found
        assert_all_equal(
            found, ours.LSTM.from_weights(module.to_weights(), device=device, **options)(x, seed=1)[0]
        )


@on_devices
def test_options_on_packed_input_are_in_the_callers_order(device):
    module = ours.LSTM(5, 16, output="last", batch_first=True, device=device)
    x, lengths = torch.randn(4, 6, 5, device=device), [2, 6, 1, 4]
    flags = {"mask": torch.rand(4, 6, device=device) < 0.7, "reset": torch.rand(4, 6, device=device) < 0.3}
    packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    padded = module(x, lengths=torch.tensor(lengths, device=device), **flags)
    assert_all_close(module(packed, **flags), padded, "float32")


@pytest.mark.parametrize("batch_first", [False, True])
def test_options_on_unbatched_input(batch_first):
    module = ours.GRU(5, 16, output="last", batch_first=batch_first)
    x, mask = torch.randn(4, 5), torch.tensor([True, False, True, True])
    y, h = module(x, mask=mask)
    assert (y.shape, h.shape) == ((16,), (1, 16))
    assert_all_close((y, h), module(x[mask]), "float32")


@on_devices
def test_a_learned_state_stands_in_for_a_missing_one(device):
    module = ours.LSTM(5, 16, learned_state=True, device=device)
    torch.nn.init.normal_(module.h0), torch.nn.init.normal_(module.c0)
    x = torch.randn(4, 3, 5, device=device)
    explicit = module(x, (module.h0, module.c0))
    assert_all_close(with_gradients(module, module(x)), with_gradients(module, explicit), "float32")


@on_devices
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_autocast_runs_in_the_half_type_with_float32_gradients(precision, device):
    module, theirs = twins("LSTM", device, 8, 32, num_layers=2)
    module, dtype, x = module.float(), getattr(torch, precision), torch.randn(6, 4, 8)
    given, exact = beside(module, x), beside(theirs, x)
    with torch.autocast(device, dtype=dtype):
        y, state = module(given[:3])
        rest, (h, c) = module(given[3:], state)
    found = with_gradients(module, (torch.cat([y, rest]), h, c), given)
    assert [part.dtype for part in found] == [dtype, dtype] + [torch.float32] * (len(found) - 2)
    assert_all_close(found, with_gradients(theirs, theirs(exact), exact), precision)


@support.beyond_cudnn
def test_a_gradient_under_autocast_may_exceed_the_half_range(target):
    device = target.device
    module = ours.RNN(8, 16, device=device, backend=target.backend)
    with torch.autocast(device, dtype=torch.float16):
        y, _ = module(torch.zeros(1, 256, 8, device=device))
    y.backward(torch.full_like(y, 1000.0))
    gradient = module.bias_ih_l0.grad
    assert gradient.isfinite().all() and gradient.min() > torch.finfo(torch.float16).max


@on_devices
def test_a_half_module_returns_its_own_dtype(device):
    module = ours.LSTM(8, 16, device=device, dtype=torch.bfloat16)
    x = torch.randn(3, 2, 8, device=device, dtype=torch.bfloat16)
    results = with_gradients(module, module(x, module(x)[1]))
    assert {part.dtype for part in results} == {torch.bfloat16}


@on_devices
def test_the_loss_curve_is_that_of_torch_nn(device):
    x = torch.randn(20, 16, 8, device=device)
    target = x.cumsum(0)[..., :1] / 4

    def curve(layer):
        torch.manual_seed(1)
        lstm, head = layer(8, 32, num_layers=2).to(device), torch.nn.Linear(32, 1).to(device)
        optimiser, losses = torch.optim.SGD([*lstm.parameters(), *head.parameters()], 0.1, momentum=0.9), []
        for _ in range(40):
            optimiser.zero_grad()
            losses.append((head(lstm(x)[0]) - target).square().mean())
            losses[-1].backward()
            optimiser.step()
        return host(torch.stack(losses))

    found, expected = curve(ours.LSTM), curve(torch.nn.LSTM)
    assert expected[-1] < 0.7 * expected[0]
    # Each update feeds its rounding to the next, so the bound is wider than one pass's.
    assert found == pytest.approx(expected, rel=1e-3)


@on_devices
@pytest.mark.parametrize("option", ["dropout", "recurrent_dropout", "zoneout"])
def test_masks_follow_torchs_seed_and_the_mode(option, device):
    module, x = ours.GRU(5, 16, 2, device=device, **{option: 0.4}), torch.randn(6, 3, 5, device=device)
    torch.manual_seed(3)
    first, second = module(x), module(x)
    torch.manual_seed(3)
    with torch.no_grad():
        assert_all_equal(module(x), first)
    assert not torch.equal(first[0], second[0])
    module.eval()
    w, zoneout = module.to_weights(), module.zoneout
    expected, _ = cuprnn.infer(w, x.cpu().numpy(), zoneout=zoneout)
    support.assert_close(host(module(x)[0]), expected, "float32")
