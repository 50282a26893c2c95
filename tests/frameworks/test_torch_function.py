"""A module's function stays the same wherever it goes, and no setting is ignored."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest

import cuprnn
from cuprnn import convert
from tests import support
from tests.frameworks.torch_support import (
    assert_all_close,
    host,
    leaves,
    on_devices,
    ours,
    slow_gru,
    slow_lstm,
    torch,
)

prune, utils = pytest.importorskip("torch.nn.utils.prune"), torch.nn.utils
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Leaky(cuprnn.Cell):
    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs), "R": (hidden, hidden), "level": (), "bar": (), "spare": ()}

    def step(self, w, x, h):
        a = x @ w["W"].T + h @ w["R"].T + cuprnn.cells.stop_gradient(w["level"])
        return h + 0.002 * (np.where(a > w["bar"], np.tanh(a), 1) - h)


COMPUTED = {
    "pruned": lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
    "weight_norm": lambda layer, name: utils.weight_norm(layer, name, dim=1),
    "spectral_norm": utils.spectral_norm,
    "both": lambda layer, name: prune.l1_unstructured(utils.weight_norm(layer, name), f"{name}_v", 2),
    "parametrized": utils.parametrizations.weight_norm,
}


@pytest.mark.parametrize("compute", COMPUTED.values(), ids=list(COMPUTED))
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: ours.GRU(3, 8), "weight_hh_l0"),
        (lambda: ours.Recurrent(Leaky(), 3, 8), "W_l0"),
        (lambda: torch.nn.RNN(3, 8), "weight_hh_l0"),
    ],
    ids=["ours", "own cell", "theirs"],
)
def test_computed_weights_are_copied_as_they_are_now(make, name, compute):
    module, x = make().eval(), torch.randn(4, 2, 3)
    compute(module, name)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    copies = [convert.from_torch(torch.nn.Sequential(module))]
    copies += [module.to_weights()] if isinstance(module, ours.RNNBase) else []
    module(x)  # one hook reads what the next left
    for w in copies:
        support.assert_close(cuprnn.infer(w, x.numpy())[0], host(module(x)[0]), "float32")


def test_a_weight_that_only_a_call_can_compute_is_refused():
    module = ours.GRU(3, 8)
    module.raw = module.weight_hh_l0
    del module.weight_hh_l0
    module.weight_hh_l0 = module.raw * 2
    with pytest.raises(cuprnn.Unsupported, match="weight_hh_l0 seems to be computed"):
        module.to_weights()


def test_from_torch_takes_a_cell_module_and_the_activation_that_runs():
    cell, layer = ours.LSTMCell(3, 8, cell_clip=0.1, learned_state=True), torch.nn.RNN(3, 8)
    w = convert.from_torch(cell)
    assert w.spec == cell.spec and np.array_equal(w.flat, cell.to_weights().flat)
    with pytest.raises(ValueError, match="cell='rnn_tanh'"):
        convert.from_torch(layer.state_dict())
    layer.nonlinearity = "relu"  # which `torch.nn.RNN` ignores
    assert convert.from_torch(layer).spec.cell == "rnn_tanh"
    assert convert.from_torch(torch.nn.RNNCell(3, 8, nonlinearity="relu")).spec.cell == "rnn_relu"


def test_zoneout_is_not_dropped_on_the_way_out(tmp_path):
    module = ours.LSTM(3, 8, zoneout=0.3)
    with pytest.raises(cuprnn.Unsupported, match=r"pass zoneout=0\.3"):
        convert.from_torch(torch.nn.Sequential(module))
    w = module.to_weights().to(dtype="float64").copy()
    assert ours.LSTM.from_weights(w).zoneout == 0.3 and ours.LSTM.from_weights(w, zoneout=0).zoneout == 0
    pytest.importorskip("onnx")
    with pytest.raises(cuprnn.Unsupported, match=r"zoneout=0\.3"):
        cuprnn.save(w, tmp_path / "m.onnx")


@pytest.mark.parametrize(
    "make", [ours.RNN, ours.RNNCell, lambda *sizes: ours.accelerate(torch.nn.LSTM(*sizes))]
)
def test_what_is_read_once_cannot_be_set(make):
    module = make(3, 8)
    changes = {"cell_clip": 0.1, "num_layers": 2, "hidden_size": 4, "bias": False, "reverse": True}
    for name, value in (changes | {"nonlinearity": "relu", "spec": cuprnn.Spec("gru", 3, 8)}).items():
        with pytest.raises(AttributeError, match=f"{name} is fixed .* Make a new one with {name}="):
            setattr(module, name, value)
    module.hidden_size, module.bias, module.layer_norm = 8, True, torch.nn.LayerNorm(8)
    assert module.spec == make(3, 8).spec


def test_a_parameter_that_no_gradient_reaches_is_left_alone():
    module, x = ours.Recurrent(Leaky(), 3, 8, 2, bidirectional=True), torch.randn(4, 2, 3)
    trained = {name for name, _ in module.named_parameters() if name[0] in "WR"}
    before = {name: each.clone() for name, each in module.named_parameters()}
    module(x)[0].sum().backward()
    torch.optim.AdamW(module.parameters(), weight_decay=0.5).step()
    assert {name for name, each in module.named_parameters() if not each.equal(before[name])} == trained


def test_the_tape_is_sized_on_the_gpu_of_the_tensors(monkeypatch):
    from cuprnn.torch import _library

    current = ["cuda:0"]

    @contextlib.contextmanager
    def on_device(device):
        current.append(device)
        yield
        current.pop()

    class Second:
        device = "cuda:1"
        has_state = ()

        def tape_bytes(self, steps, size, *_):
            return steps * size * {"cuda:0": 4, "cuda:1": 6}[current[-1]]

    Second.operator = Second()
    monkeypatch.setattr("cuprnn._arrays.on_device", on_device)
    assert _library._tape_terms(Second(), False, False) == (0, 0, 0, 6)


@pytest.mark.slow
def test_nothing_needs_torchscript():
    """PyTorch itself still does, so it is hidden from cuprnn's code alone."""
    code = """if True:
        import sys, types, torch, torch._dynamo
        def hiding(module, name):
            class Hiding(types.ModuleType):
                def __getattribute__(self, asked):
                    if asked == name and sys._getframe(1).f_globals["__name__"].startswith("cuprnn"):
                        raise AttributeError(name)
                    return super().__getattribute__(asked)
            module.__class__ = Hiding
        hiding(torch, "jit"), hiding(torch._C, "_is_tracing")
        import cuprnn.torch
        module, x = cuprnn.torch.GRU(3, 8), torch.nn.utils.rnn.pack_sequence([torch.ones(2, 3)])
        module(x)[1].sum().backward()
        torch.func.grad(lambda x: module(x)[1].sum())(x.data)
    """
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@on_devices
@pytest.mark.parametrize(
    "make",
    [
        lambda: slow_gru(lambda: ours.GRU(1, 1, batch_first=True)),
        lambda: slow_gru(lambda: ours.GRUCell(1, 1)),
        lambda: ours.RNN(1, 1, zoneout=0.998).eval(),
        lambda: ours.Recurrent(Leaky(), 1, 1),
    ],
    ids=["gru", "cell", "zoneout", "own"],
)
def test_a_carried_h_keeps_small_updates_under_autocast(make, device):
    module, x = make().to(device), torch.ones(1, 1, device=device)

    def last(half):
        h = None
        with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=half):
            for _ in range(400):
                found = module(x, h)
                y, h = found if isinstance(found, tuple) else (None, found)
        assert y is None or (y.dtype == torch.bfloat16) == half
        return h

    assert_all_close(last(True), last(False), "bfloat16")


@pytest.mark.parametrize("compiled", [False, True])
def test_a_whole_sequence_on_the_cpu_keeps_them_too(compiled):
    module, x = slow_gru(lambda: ours.Recurrent("gru", 1, 1)), torch.ones(1000, 2, 1)
    run = torch.compile(module, backend="aot_eager", fullgraph=True) if compiled else module
    with torch.autocast("cpu", torch.bfloat16):
        y, h = run(x.bfloat16())
    assert y.dtype == torch.bfloat16
    assert_all_close(h, module(x)[1], "bfloat16")


@on_devices
@pytest.mark.parametrize("steps", [1, 4])
def test_a_float32_h_has_its_gradient_under_autocast(steps, device):
    module = ours.GRU(3, 8, 2).to(device)
    x, h = torch.randn(steps, 5, 3, device=device), torch.randn(2, 5, 8, device=device, requires_grad=True)

    def gradients(half):
        with torch.autocast(device, torch.bfloat16, enabled=half):
            y, last = module(x, module(x, h)[1])
        assert last.dtype == torch.float32
        return torch.autograd.grad(y.float().sum() + last.sum(), [h, *module.parameters()])

    for found, expected in zip(gradients(True), gradients(False), strict=True):
        support.assert_close(host(found), host(expected), "bfloat16")


@on_devices
def test_the_gradient_of_a_slow_unit_fades_through_single_steps_under_autocast(device):
    cell, x = slow_gru(lambda: ours.GRUCell(1, 1)).to(device), torch.ones(2, 1, device=device)

    def gradient(half):
        h = first = torch.zeros(2, 1, device=device, requires_grad=True)
        with torch.autocast(device, torch.bfloat16, enabled=half):
            for _ in range(60):
                h = cell(x, h)
        return torch.autograd.grad(h.sum(), first)

    assert_all_close(gradient(True), gradient(False), "bfloat16")


SLOW_UNITS = {
    "gru": lambda: slow_gru(lambda: ours.GRU(1, 1)),
    "gru cell": lambda: slow_gru(lambda: ours.GRUCell(1, 1)),
    "lstm": lambda: slow_lstm(lambda: ours.LSTM(1, 1)),
    "lstm cell": lambda: slow_lstm(lambda: ours.LSTMCell(1, 1)),
}


def stepped(module, state, steps, between=lambda part: part):
    x = next(module.parameters()).new_ones(1, 1)
    for _ in range(steps):
        state = module(x, state)[1] if isinstance(module, ours.RNNBase) else module(x, state)
        state = tuple(map(between, state)) if isinstance(state, tuple) else between(state)
    return state


@on_devices
@pytest.mark.parametrize("make", SLOW_UNITS.values(), ids=list(SLOW_UNITS))
def test_a_slow_unit_of_a_half_module_moves_when_it_is_stepped(make, device):
    expected = stepped(make(), None, 600, torch.Tensor.detach)
    found = stepped(make().to(device, torch.bfloat16), None, 600, torch.Tensor.detach)
    assert {part.dtype for part in leaves(found)} == {torch.bfloat16}
    assert_all_close(found, expected, "bfloat16")


@on_devices
@pytest.mark.parametrize("name", ["gru", "lstm"])
def test_a_half_state_may_be_written_to_and_its_gradient_fades(name, device):
    def results(dtype):
        module = SLOW_UNITS[name]().to(device, dtype)
        with torch.no_grad():
            first = stepped(module, None, 100)
            parts = [part.fill_(-1).requires_grad_() for part in leaves(first)]
        last = leaves(stepped(module, first, 100))[-1]
        return last, torch.autograd.grad(last.sum(), parts[-1])

    assert_all_close(results(torch.bfloat16), results(torch.float32), "bfloat16")
