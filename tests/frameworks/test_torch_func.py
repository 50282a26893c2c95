"""`torch.func`, forward mode and gradients of gradients."""

import copy

import pytest

from cuprnn._core.prepared import PreparedCall
from tests import support
from tests.cells.zoo import ZOO
from tests.frameworks.torch_support import (
    Played,
    assert_all_close,
    assert_all_equal,
    assert_as_the_reference,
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
from tests.frameworks.variants import BEYOND_BUILT_IN, HAZARDS, VARIANTS, hazardous_case

func, rnn, forward_ad = torch.func, torch.nn.utils.rnn, torch.autograd.forward_ad
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

ALL = VARIANTS | BEYOND_BUILT_IN


def over(*names):
    return pytest.mark.parametrize("settings", [ALL[name] for name in names], ids=names)


@pytest.fixture
def launches(monkeypatch):
    """The ensemble's size and B of each forward pass of the operator."""
    found, forward = [], PreparedCall.forward

    def counted(self, memory, batch, *rest):
        found.append((self.task.spec.ensemble, batch.size))
        return forward(self, memory, batch, *rest)

    monkeypatch.setattr(PreparedCall, "forward", counted)
    return found


def values_of(module):
    return {name: parameter.detach() for name, parameter in module.named_parameters()}


def stacked(results):
    return [torch.stack(parts) for parts in zip(*map(leaves, results), strict=True)]


@over(*ALL)
def test_forward_mode_runs_the_same_function(settings, launches):
    case = support.random_case(steps=7, **settings)
    played = Played(case, "cpu")
    with forward_ad.dual_level():
        results = played(*played.inputs)
    assert not launches
    assert_as_the_reference(played.named(results), case)


@pytest.mark.parametrize("name", ZOO)
def test_forward_mode_knows_every_operation_of_a_cell(name):
    case = support.random_case(ZOO[name], steps=3, size=2, input_size=6, hidden_size=6)
    played = Played(case, "cpu")
    with forward_ad.dual_level():
        results = played(*played.inputs)
    assert_as_the_reference(played.named(results), case)


@on_devices
@pytest.mark.parametrize("packed", [False, True])
def test_tangents_and_a_gradient_penalty_are_those_of_torch_nn(packed, device):
    layers, (x, tangent) = twins("LSTM", device, 3, 8, 2, bidirectional=True), torch.randn(2, 4, 3, 3)

    def run(layer):
        given = beside(layer, x)
        form = rnn.pack_padded_sequence(given, [2, 4, 1], enforce_sorted=False) if packed else given

        def results(data):
            return leaves(layer(form._replace(data=data) if packed else data))

        data = form.data if packed else form
        along = beside(layer, tangent).flatten()[: data.numel()].view(data.shape)
        (dx,) = torch.autograd.grad(loss_of(results(data)), given, create_graph=True)
        with forward_ad.dual_level():
            slopes = [forward_ad.unpack_dual(each)[1] for each in results(forward_ad.make_dual(data, along))]
        return slopes, with_gradients(layer, dx.square(), given)

    assert_all_close(*map(run, layers), precision_on(device))


@pytest.mark.parametrize(
    "settings",
    [
        ALL["flags"],
        {"cell": "rnn_tanh", "num_layers": 2, "dropout": 0.3, "zoneout": 0.2, "bias": False, "ensemble": 2},
        {"cell": ZOO["delay_line"], "lengths": [3, 1], "output": "last"},
    ],
    ids=["flags", "noise", "own"],
)
def test_derivatives_of_every_kind_match_finite_differences(settings):
    played = Played(support.random_case(**settings, steps=3, size=2, input_size=2, hidden_size=3), "cpu")
    names, parameters = zip(*played.module.named_parameters(), strict=True)
    states = [] if played.module.spec.learned_state else played.inputs[1:]

    def run(x, *rest):
        given = dict(zip(names, rest, strict=False))
        return tuple(played(x, *rest[len(names) :] or [None], parameters=given))

    inputs = played.inputs[0], *parameters, *states
    assert torch.autograd.gradcheck(
        run, inputs, fast_mode=True, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True, check_fwd_over_rev=True)


@on_devices
@over("deep", "flags", "noise", "own", "apart")
def test_func_gives_the_gradients_of_autograd_in_one_launch(settings, device, launches):
    played = Played(support.random_case(precision=precision_on(device), **settings), device)
    found = func.grad(lambda w, given: loss_of(played(*given, parameters=w)), (0, 1))(
        values_of(played.module), played.inputs
    )
    assert len(launches) == 1
    sources = [*played.module.parameters(), *played.inputs]
    expected = torch.autograd.grad(loss_of(played(*played.inputs)), sources)
    assert_all_close([*found[0].values(), *found[1]], expected, precision_on(device))


@on_devices
def test_jacobians_and_hessians_are_those_of_torch_nn(device):
    (module, theirs), x = twins("GRU", device, 2, 4, 2), torch.randn(3, 2, 2)
    functional, given = torch.autograd.functional, beside(module, x)

    def last(layer):
        return lambda x: layer(x)[1]

    def loss(layer):
        return lambda x: loss_of(layer(x))

    jacobians = [func.jacrev(last(module))(given), func.jacfwd(last(module))(given)]
    jacobians.append(functional.jacobian(last(module), given, vectorize=True))
    h, basis = module(given)[1], torch.eye(16).view(16, 2, 2, 4).to(given)
    rows = torch.vmap(lambda dh: torch.autograd.grad(h, given, dh, retain_graph=True)[0])(basis)
    jacobians.append(rows.view(jacobians[0].shape))
    assert_all_close(jacobians, [functional.jacobian(last(theirs), x.double())] * 4, precision_on(device))
    hessians = [func.hessian(loss(module))(given), func.jacrev(func.grad(loss(module)))(given)]
    hessians.append(functional.hessian(loss(module), given, vectorize=True))
    assert_all_close(hessians, [functional.hessian(loss(theirs), x.double())] * 3, precision_on(device))


@on_devices
def test_vmap_over_inputs_is_one_wider_batch(device, launches):
    module = ours.LSTM(3, 8, 2, bidirectional=True, learned_state=True, device=device)
    x, lengths = beside(module, torch.randn(5, 4, 2, 3)), torch.tensor([[5, 2], [0, 3], [1, 1], [4, 5]])
    reset = torch.rand(5, 2, device=device) < 0.3

    def run(x, lengths):
        return module(x, lengths=lengths, reset=reset)

    found = with_gradients(module, func.vmap(run, (1, 0))(x, lengths), x)
    assert launches == [(0, 8)]
    expected = stacked(map(run, x.unbind(1), lengths))
    assert_all_close(found, with_gradients(module, expected, x), "float32")


@on_devices
@pytest.mark.parametrize("members", [0, 2])
@pytest.mark.parametrize("own_x", [False, True])
def test_vmap_over_stacked_modules_is_one_ensemble(own_x, members, device, launches):
    modules = [ours.GRU(3, 8, 2, ensemble=members, device=device) for _ in range(3)]
    parameters, _ = func.stack_module_state(modules)
    base, x = copy.deepcopy(modules[0]).to("meta"), beside(modules[0], torch.randn(3, 5, 2, 3))
    given, axes = x if own_x else x[0], (0, 0 if own_x else None)

    def run(w, x):
        return func.functional_call(base, w, x)

    results = func.vmap(run, axes)(parameters, given)
    found = torch.autograd.grad(loss_of(results), [x, *parameters.values()])
    each = func.vmap(func.grad(lambda w, x: loss_of(run(w, x))), axes)(parameters, given)
    assert launches == [(3 * (members or 1), 2)] * 2
    slopes = func.vmap(func.grad(lambda w, x: loss_of(run(w, x)), 1), axes)(parameters, given)

    inputs = x if own_x else [x[0]] * 3
    expected = stacked(module(each) for module, each in zip(modules, inputs, strict=True))
    dx, *dw = torch.autograd.grad(loss_of(expected), [x, *(p for each in modules for p in each.parameters())])
    assert_all_close([results, found], [expected, dx, stacked([dw[:8], dw[8:16], dw[16:]])], "float32")
    alone = [
        with_gradients(module, module(own), own)[2:] for module, own in zip(modules, inputs, strict=True)
    ]
    assert_all_close([slopes, *each.values()], stacked(alone), "float32")


@on_devices
@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_per_sample_gradients(dropout, device):
    module, x = ours.LSTM(3, 8, 2, dropout=dropout, device=device), torch.randn(4, 5, 3, device=device)
    lengths = torch.tensor([[5], [2], [0], [3]])

    def loss(w, x, length):
        return loss_of(func.functional_call(module, w, x, {"seed": 3, "lengths": length}))

    found = func.vmap(func.grad(loss), (None, 0, 0))(values_of(module), x, lengths)
    w = dict(module.named_parameters())
    expected = [
        torch.autograd.grad(loss(w, *each), list(w.values())) for each in zip(x, lengths, strict=True)
    ]
    assert_all_close(list(found.values()), stacked(expected), "float32")


def test_vmap_follows_its_rule_for_randomness():
    module, x = ours.GRU(3, 8, 2, dropout=0.5), torch.randn(4, 2, 3).expand(2, -1, -1, -1)
    assert_all_equal(*func.vmap(module, randomness="same")(x)[0])
    assert not torch.equal(*func.vmap(module, randomness="different")(x)[0])
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(module)(x)


@pytest.mark.parametrize("name", HAZARDS)
def test_no_nan_comes_from_what_is_left_out(name):
    case = hazardous_case(name)
    played = Played(case, "cpu", "reference")
    with torch.autograd.forward_ad.dual_level():  # which takes the plain operations
        results = played(*played.inputs)
    assert_as_the_reference(played.named(results), case)

    parameters = list(played.module.parameters())
    slopes = torch.autograd.grad(played(*played.inputs)[0].sum(), parameters, create_graph=True)
    second = torch.autograd.grad(sum(each.square().sum() for each in slopes), parameters)
    assert all(each.isfinite().all() and each.any() for each in second)
