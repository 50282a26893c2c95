"""The modules among PyTorch's machinery: state dicts, copies, moves, wrappers and the compiler."""

import copy
import io
from pathlib import Path

import pytest

import cuprnn
from tests.frameworks.torch_support import (
    assert_all_close,
    assert_all_equal,
    beside,
    loss_of,
    on_devices,
    ours,
    precision_on,
    torch,
    twins,
    with_gradients,
)

POSITIONAL = [
    ("LSTM", (3, 8, 2, True, True, 0.1, True, 4)),
    ("GRU", (3, 8, 2, False, True, 0.1, True)),
    ("RNN", (3, 8, 11, "relu", True, False, 0.1, False)),
]


def in_one_buffer(module):
    return len({parameter.untyped_storage().data_ptr() for parameter in module.parameters()}) == 1


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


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
def test_a_copy_is_flat_and_independent(duplicate, device):
    module, x = ours.LSTM(3, 8, 2).to(device), torch.randn(4, 2, 3, device=device)
    expected, twin = module(x), duplicate(module)
    module.reset_parameters()
    assert in_one_buffer(module) and in_one_buffer(twin)
    assert_all_equal(twin(x), expected)
    assert not torch.equal(module(x)[0], expected[0])


@on_devices
def test_moving_keeps_the_parameters_and_one_buffer(device):
    module, theirs = twins("GRU", "cpu", 3, 8, 2)
    before, x = list(module.parameters()), torch.randn(4, 2, 3)
    torch.nn.Sequential(module).to(device, torch.float32)
    assert in_one_buffer(module) and all(a is b for a, b in zip(before, module.parameters(), strict=True))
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
        assert in_one_buffer(twin) and all(parameter.is_shared() for parameter in twin.parameters())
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
def test_parameters_that_leave_the_buffer_still_count(change, device):
    module, theirs = twins("RNN", device, 3, 8, 2)
    x = torch.randn(4, 2, 3)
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


@on_devices
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_masks(reentrant, device):
    from torch.utils.checkpoint import checkpoint

    module = ours.GRU(3, 8, 2, dropout=0.5, device=device)
    x = beside(module, torch.randn(4, 2, 3))

    def gradients(call):
        torch.manual_seed(1)
        module.zero_grad()
        loss_of(call(x)).backward()
        return [parameter.grad for parameter in module.parameters()]

    assert_all_equal(gradients(lambda x: checkpoint(module, x, use_reentrant=reentrant)), gradients(module))


@on_devices
def test_a_model_runs_under_torch_compile(device):
    before, lstm, after = torch.nn.Linear(3, 8), ours.LSTM(8, 16), torch.nn.Linear(16, 2)
    model = torch.nn.ModuleList([before, lstm, after]).to(device)

    def predict(x):
        y, (h, _) = lstm(before(x).tanh())
        return after(y + h).sigmoid()

    # Inductor needs a C++ compiler on the CPU, and adds nothing to what is tested there.
    compiled = torch.compile(predict, backend="inductor" if device == "cuda" else "aot_eager")
    for steps in (4, 6):
        x = torch.randn(steps, 2, 3, device=device)
        assert_all_close(with_gradients(model, compiled(x)), with_gradients(model, predict(x)), "float32")


@on_devices
def test_the_compiler_sees_nothing_of_forward_or_backward(device):
    module, x = ours.GRU(3, 8, device=device), torch.randn(4, 2, 3, device=device, requires_grad=True)

    def step(x):
        return torch.autograd.grad(module(x.sin())[0].sum(), x)

    torch.compiler.reset()
    with torch.autograd.set_multithreading_enabled(False):  # or the compiler would not watch backward
        for _ in range(2):
            assert_all_equal(torch.compile(step, backend="eager")(x), step(x))
    seen = {Path(code().co_filename) for code in torch._dynamo.convert_frame.input_codes.seen if code()}
    assert Path(__file__) in seen
    assert not [path for path in seen if path.is_relative_to(Path(ours.__file__).parents[1])]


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


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_tracing_is_refused_rather_than_frozen():
    with torch.no_grad(), pytest.raises(cuprnn.Unsupported, match="trace"):
        torch.jit.trace(ours.GRU(3, 8), torch.randn(4, 2, 3))
