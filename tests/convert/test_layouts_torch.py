"""The torch and cudnn layouts, and live modules against PyTorch itself."""

import numpy as np
import pytest

import cuprnn
from cuprnn import convert
from tests.support import CELLS, assert_close, host, on_both_devices

BEYOND_BOTH = [
    {"reverse": True},
    {"peephole": True},
    {"learned_state": True},
    {"layer_norm": True},
    {"gate_activation": "hard_sigmoid_6"},
    {"merge": "sum", "bidirectional": True},
]


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


def assert_agrees(torch, module, w):
    x = np.random.default_rng(0).standard_normal((6, 2, w.spec.input_size))
    with torch.no_grad():
        assert_close(cuprnn.infer(w, x)[0], module(torch.from_numpy(x))[0].numpy(), "float64")


def test_cudnn_buffer_has_every_matrix_before_every_bias():
    spec = {"cell": "gru", "input_size": 2, "hidden_size": 3, "num_layers": 2, "bidirectional": True}
    flat = np.arange(324.0)
    w = convert.from_arrays("cudnn", flat, **spec)
    starts = {"weight_hh_l0": 18, "weight_ih_l0_reverse": 45, "weight_ih_l1": 90, "bias_ih_l0": 252}
    assert {name: w[name].flat[0] for name in starts} == starts
    assert w["weight_ih_l0"][1].tolist() == [2, 3] and w["bias_hh_l1_reverse"][-1] == 323
    back = convert.to_arrays(w, "cudnn")
    np.testing.assert_array_equal(back, flat)
    assert not np.shares_memory(w.flat, flat) and not np.shares_memory(w.flat, back)


def test_cudnn_buffer_must_fit():
    with pytest.raises(ValueError, match="vector of 63 values"):
        convert.from_arrays("cudnn", np.zeros(64), cell="gru", input_size=2, hidden_size=3)
    with pytest.raises(TypeError, match="pass input_size, hidden_size"):
        convert.from_arrays("cudnn", np.zeros(63), cell="gru")


@on_both_devices
def test_weights_stay_on_the_device_of_the_arrays(target, random_weights):
    w = target.put(random_weights("lstm", proj_size=2, bidirectional=True))
    for copy in convert.from_arrays("torch", dict(w)), convert.from_arrays("cudnn", w.flat, **vars(w.spec)):
        assert (copy.device, copy.spec) == (w.device, w.spec)
        np.testing.assert_array_equal(convert.to_arrays(copy, "cudnn"), host(w.flat))


@pytest.mark.parametrize("layout", ["torch", "cudnn"])
@pytest.mark.parametrize("spec", BEYOND_BOTH, ids=lambda spec: next(iter(spec)))
def test_what_a_layout_lacks_is_refused_by_name(layout, spec, random_weights):
    with pytest.raises(cuprnn.Unsupported, match=next(iter(spec))):
        convert.to_arrays(random_weights("lstm", **spec), layout)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bias_hh_l1": None}, "bias_hh_l1 is missing"),
        ({"weight_ih_l0": None}, "weight_ih_l0 is missing"),
        ({"weight_hh_l0": np.zeros((5, 20))}, "transposed"),
        ({"head.weight": np.zeros(2)}, "no place for head.weight"),
        ({"other.weight_hh_l0": np.zeros((5, 5))}, "arrays of one layer"),
    ],
)
def test_a_wrong_state_dict_is_refused(change, message, random_weights):
    arrays = dict(random_weights("lstm", num_layers=2)) | change
    with pytest.raises(ValueError, match=message):
        convert.from_arrays("torch", {name: a for name, a in arrays.items() if a is not None})


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("bias", ["both", "input", "recurrent", "none"])
def test_round_trip_through_a_module(torch, cell, bias, random_weights, assert_same_function):
    w = random_weights(cell, num_layers=2, bidirectional=True, bias=bias, proj_size=2 * (cell == "lstm"))
    generator = torch.get_rng_state()
    module = convert.to_torch(w)
    assert torch.equal(generator, torch.get_rng_state())
    assert_agrees(torch, module, w)
    assert_same_function(convert.from_torch(module), w)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_module_keeps_every_bit(torch, dtype, random_weights):
    w = random_weights("gru", dtype=dtype)
    module = convert.to_torch(w, batch_first=True)
    assert module.batch_first and module.weight_hh_l0.dtype == getattr(torch, dtype)
    assert convert.from_torch(module).flat.tobytes() == w.flat.tobytes()


def test_from_a_cell(torch):
    cell, x = torch.nn.RNNCell(3, 4, nonlinearity="relu").double(), torch.randn(2, 3).double()
    assert_close(cuprnn.step(convert.from_torch(cell), x.numpy())[0], cell(x).detach().numpy(), "float64")


def test_from_a_module_with_any_parametrisation(torch):
    module = torch.nn.GRU(3, 4).double()
    torch.nn.utils.parametrizations.orthogonal(module, "weight_hh_l0")
    assert_agrees(torch, module, convert.from_torch(module))


def test_from_something_else(torch):
    with pytest.raises(ValueError, match="arrays of one layer"):
        convert.from_torch(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="got str"):
        convert.from_torch("model.pt")


@pytest.mark.gpu
def test_modules_on_the_gpu(torch, random_weights):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    w = random_weights("lstm", num_layers=2, bidirectional=True).to("cuda")
    module = convert.to_torch(w)
    back = convert.from_torch(module)
    assert module.weight_hh_l0.is_cuda and back.device == w.device
    np.testing.assert_array_equal(host(back.flat), host(w.flat))
    assert_agrees(torch, module.cpu(), w.to("cpu"))
