import copy
import pickle

import numpy as np
import pytest

import cuprnn
from cuprnn.layers import GRU, LSTM, RNN, Layer
from tests import support
from tests.support import CELLS, assert_close, assert_same_bits, everywhere, named, random_case

RNG = np.random.default_rng(0)
X, DY = RNG.standard_normal((6, 3, 4), np.float32), RNG.standard_normal((6, 3, 5), np.float32)


def layer_of(case, **options):
    return Layer.from_weights(case.w, backend=case.options["backend"], **options)


@pytest.mark.parametrize(
    ("layer", "cell"),
    [
        (LSTM(4, 5, 2, seed=3), "lstm"),
        (GRU(4, 5, 2, seed=3), "gru"),
        (RNN(4, 5, 2, seed=3), "rnn_tanh"),
        (RNN(4, 5, 2, "relu", seed=3), "rnn_relu"),
    ],
)
def test_a_layer_starts_with_the_weights_of_init(layer, cell):
    w = cuprnn.init(cell, 4, 5, num_layers=2, seed=3)
    assert layer.spec == w.spec
    assert_same_bits(layer.weights.flat, w.flat)
    assert layer.training
    assert cell in repr(layer)


@everywhere
@pytest.mark.parametrize("cell", CELLS)
def test_forward_and_backward_are_the_functional_ones(cell, target):
    lengths = [3, 7, 0, 1, 5]
    case = random_case(cell, precision=target.precision, num_layers=2, bidirectional=True, lengths=lengths)
    placed = case.to(target)
    layer = layer_of(placed)
    y, state = layer(placed.x, placed.state, lengths=lengths)
    dx, dstate = layer.backward(placed.dy, placed.dstate)
    expected = support.run(support.widened(case), support.CPU)
    support.assert_results_close(named(y, state, layer.grad, dx, dstate), expected, case)


@everywhere
def test_gradients_add_up_until_zero_grad(target):
    case = random_case(precision=target.precision).to(target)
    layer, once = layer_of(case), support.host(support.train(case)[2].flat)
    grad = layer.grad
    for scale in (1.0, 0.5):
        layer(case.x, case.state)
        layer.backward(case.dy, case.dstate, scale=scale)
    assert_close(grad.flat, 1.5 * once, target.precision)
    layer.zero_grad()
    assert layer.grad is grad
    assert not grad.flat.any()


@everywhere
def test_a_stateful_layer_runs_pieces_as_the_whole(target):
    case = random_case(precision=target.precision, num_layers=2).to(target)
    whole, final = cuprnn.infer(case.w, case.x, backend=target.backend)
    layer = layer_of(case, stateful=True)
    assert_close(layer(case.x[:3])[0], whole[:3], target.precision)
    assert_close(layer(case.x[3:])[0], whole[3:], target.precision)
    assert_close(layer.state.c, final.c, target.precision)
    layer.reset_state()
    assert layer.state is None
    assert_close(layer(case.x)[0], whole, target.precision)


def test_only_a_stateful_layer_carries_and_a_passed_state_wins():
    plain, stateful = GRU(4, 5, seed=0), GRU(4, 5, seed=0, stateful=True)
    first, h = plain(X)[0], np.ones(5, np.float32)
    assert_same_bits(plain(X)[0], first)
    stateful(X)
    assert_same_bits(stateful(X, h)[0], plain(X, h)[0])


@pytest.mark.parametrize("form", ["padded", "batch_first", "packed"])
def test_a_carried_state_is_not_broadcast_to_another_batch(form):
    def shaped(x):
        if form == "packed":
            return cuprnn.pack_sequence(list(x.swapaxes(0, 1)))
        return x.swapaxes(0, 1) if form == "batch_first" else x

    layer = LSTM(4, 5, stateful=True, batch_first=form == "batch_first")
    layer(shaped(X[:, :1]))
    layer(shaped(X[:2, :1]))
    with pytest.raises(ValueError, match=r"B = 3.*reset_state"):
        layer(shaped(X))


def test_dropout_acts_in_training_only_and_follows_the_seed():
    layer, twin = (LSTM(4, 5, 2, seed=1, dropout=0.5, recurrent_dropout=0.5) for _ in range(2))
    first, second = layer(X)[0], layer(X)[0]
    assert not np.array_equal(first, second)
    assert_same_bits(twin(X)[0], first)
    assert_same_bits(twin(X)[0], second)
    masked = cuprnn.forward(layer.weights, X, dropout=0.5, recurrent_dropout=0.5, seed=9)[0]
    assert_same_bits(layer(X, seed=9)[0], masked)
    assert_same_bits(layer.eval()(X)[0], cuprnn.infer(layer.weights, X)[0])
    assert layer.train().training


def test_every_option_reaches_the_call():
    flags = {"mask": RNG.random((3, 6)) < 0.7, "reset": RNG.random((3, 6)) < 0.3, "seed": 2}
    options = {"batch_first": True, "output": "last", "zoneout": 0.3}
    layer, x = GRU(4, 5, **options), X.swapaxes(0, 1)
    y, _, tape = cuprnn.forward(layer.weights, x, **options, **flags)
    assert_same_bits(layer(x, **flags)[0], y)
    assert_same_bits(layer.backward(DY[0], truncate=2)[0], cuprnn.backward(tape, DY[0], truncate=2)[1])
    with pytest.raises(cuprnn.Unsupported, match="cudnn"):
        GRU(4, 5, backend="cudnn")(X)


def test_backward_works_in_evaluation_mode_without_dropout():
    layer = LSTM(4, 5, 2, dropout=0.5).eval()
    dw, dx, _ = cuprnn.backward(cuprnn.forward(layer.weights, X)[2], DY)
    layer(X)
    assert_same_bits(layer.backward(DY)[0], dx)
    assert_close(layer.grad.flat, dw.flat, "float32")


def test_zoneout_has_no_gradient_in_evaluation_mode():
    layer = LSTM(4, 5, zoneout=0.2).eval()
    layer(X)
    with pytest.raises(cuprnn.Unsupported, match=r"train\(\)"):
        layer.backward(DY)


def test_frozen_weights_get_no_gradient():
    layer = LSTM(4, 5)
    layer(X)
    dx, dstate = layer.backward(DY, need="x")
    assert dx.any()
    assert dstate is None
    assert not layer.grad.flat.any()


def test_a_call_serves_one_backward_unless_retained_or_refused():
    layer = GRU(4, 5)
    with pytest.raises(cuprnn.Error, match="no call"):
        layer.backward(DY)
    layer(X)
    with pytest.raises(ValueError, match="dy must have y's shape"):
        layer.backward(DY[1:])
    assert_same_bits(layer.backward(DY, retain=True)[0], layer.backward(DY)[0])
    with pytest.raises(cuprnn.Error, match="retain=True"):
        layer.backward(DY)


@everywhere
def test_compute_dtype_keeps_float32_weights_and_gradient(target):
    case = random_case(precision="float16")
    placed = case.to(target)
    layer = Layer.from_weights(placed.w.to(dtype="float32"), compute_dtype="float16", backend=target.backend)
    y, state = layer(placed.x, placed.state)
    dx, dstate = layer.backward(placed.dy, placed.dstate)
    assert (y.dtype, layer.weights.dtype, layer.grad.dtype) == (np.float16, np.float32, np.float32)
    expected = support.run(support.widened(case), support.CPU)
    support.assert_results_close(named(y, state, layer.grad, dx, dstate), expected, case)


@support.on_both_devices
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_goes_on_exactly_as_the_original(duplicate, target):
    layer = LSTM(4, 5, 2, seed=0, dropout=0.5, stateful=True, device=target.device, backend=target.backend)
    x = target.put(X)
    layer(x)
    layer.backward(target.put(DY), retain=True)
    twin = duplicate(layer)
    assert type(twin) is LSTM
    assert_same_bits(named(*twin(x), twin.grad), named(*layer(x), layer.grad))
    twin.weights.flat = 0
    assert layer.weights.flat.any()


def test_a_pickle_names_no_private_module():
    layer = LSTM(4, 5, stateful=True)
    layer(X)
    modules = {line for line in pickle.dumps(layer, protocol=0).split(b"\n") if b"cuprnn" in line}
    assert modules
    assert not [line for line in modules if b"._" in line]


@support.on_both_devices
def test_to_takes_the_gradient_and_the_state_along(target):
    layer = LSTM(4, 5, seed=0, stateful=True, backend="reference")
    layer(X)
    layer.backward(DY)
    moved = copy.deepcopy(layer)
    assert moved.to(target.device, "float64") is moved
    y = moved(target.put(X.astype(np.float64)))[0]
    assert (y.dtype, moved.grad.dtype, moved.grad.device) == (np.float64, np.float64, moved.weights.device)
    assert_close(y, layer(X)[0], "float32")
    assert_same_bits(moved.grad.flat, layer.grad.flat)


def test_weights_change_in_place():
    layer = RNN(4, 5, nonlinearity="relu", layer_norm=True, seed=0)
    flat, other = layer.weights.flat, cuprnn.init("rnn_relu", 4, 5, layer_norm=True, seed=7)
    layer.reset_parameters(seed=7)
    assert_same_bits(flat, other.flat)
    other.flat += 1
    layer.weights = other
    assert_same_bits(flat, other.flat)
    with pytest.raises(ValueError, match="spec"):
        layer.weights = cuprnn.init("rnn_tanh", 4, 5, layer_norm=True)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Layer(4, 5), TypeError, "use LSTM, GRU or RNN"),
        (lambda: LSTM(4, 5, dropuot=0.1), TypeError, "dropuot"),
        (lambda: LSTM(4, 5, 2, dropout=1), ValueError, "dropout"),
        (lambda: LSTM(4, 5, backend="fast"), ValueError, "backend"),
        (lambda: LSTM(4, 5, bidirectional=True, stateful=True), ValueError, "one direction"),
        (lambda: LSTM(4, 5, compute_dtype="float64"), ValueError, "compute_dtype"),
        (lambda: LSTM(4, 5, compute_dtype="float16").to(dtype="float64"), ValueError, "compute_dtype"),
        (lambda: RNN(4, 5, nonlinearity="gelu"), ValueError, "nonlinearity"),
        (lambda: RNN(4, 5, nonlinearity="relu", activation="tanh"), ValueError, "only one"),
        (lambda: LSTM.from_weights(cuprnn.init("gru", 4, 5)), ValueError, "GRU.from_weights"),
        (lambda: LSTM.from_weights({}), TypeError, "Weights"),
    ],
)
def test_bad_arguments_are_refused_at_once(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(
    "option",
    [{"batch_first": True}, {"dropout": 0.9}, {"zoneout": 0.5}, {"output": "last"}, {"stateful": True}],
    ids=str,
)
def test_an_option_that_is_assigned_takes_effect(option):
    ((name, value),) = option.items()
    layer, built = LSTM(4, 5, 2, seed=0), LSTM(4, 5, 2, seed=0, **option)
    setattr(layer, name, value)
    layer = pickle.loads(pickle.dumps(layer))
    assert getattr(layer, name) == value
    for _ in range(2):
        assert_same_bits(named(*layer(X)), named(*built(X)))


def test_the_carried_state_follows_the_options():
    layer = LSTM(4, 5, stateful=True)
    layer(X)
    layer.compute_dtype = "float16"
    assert layer(X.astype("float16"))[0].dtype == "float16"
    layer.stateful = False
    assert layer.state is None


def test_what_cannot_take_effect_says_so():
    layer = LSTM(4, 5, bidirectional=True)
    for name, value in (("dropout", 1.5), ("stateful", True)):
        with pytest.raises(ValueError, match=name):
            setattr(layer, name, value)
        assert not getattr(layer, name)
    fixed = {"num_layers": 2, "cell_clip": 0.1, "bias": np.ones(2), "nonlinearity": "relu"}
    for name, value in (fixed | {"dtype": "float64", "device": "cuda"}).items():
        with pytest.raises(AttributeError, match=f"{name}="):
            setattr(layer, name, value)
        assert not hasattr(layer, name)
    layer.hidden_size, layer.dtype = 5, "float32"  # as a subclass might


def test_a_seed_that_is_assigned_fixes_the_masks():
    layer = LSTM(4, 5, 2, seed=0, dropout=0.5)
    first = layer(X)[0]
    layer.seed = 0
    assert_same_bits(layer(X)[0], first)


@support.on_both_devices
@pytest.mark.parametrize("training", [True, False])
def test_the_returned_state_is_not_the_carried_one(training, target):
    layer, x = LSTM(4, 5, stateful=True, device=target.device).train(training), target.put(X)
    for part in layer(x[:3])[1]:
        part.fill(9)
    assert_close(layer(x[3:])[0], cuprnn.infer(layer.weights, x)[0][3:], "float32")


def test_a_training_call_waits_while_others_evaluate():
    layer = LSTM(4, 5)
    dx, other = (cuprnn.backward(cuprnn.forward(layer.weights, x)[2], DY)[1] for x in (X, -X))
    layer(X)
    layer.eval()(-X)
    with pytest.raises(cuprnn.Error, match=r"train\(\).*forget\(\)"):
        layer.backward(DY)
    assert_same_bits(layer.train().backward(DY, retain=True)[0], dx)
    layer.forget()
    layer.eval()(X)
    layer.backward(DY, retain=True)
    layer(-X)
    assert_same_bits(layer.backward(DY)[0], other)


@support.on_both_devices
@pytest.mark.parametrize("written", ["x", "weights", "mask"])
def test_backward_in_evaluation_mode_notices_a_write(written, target):
    layer = LSTM(4, 5, device=target.device, batch_first=True).eval()
    x, mask, dy = map(target.put, (X.copy(), np.ones((6, 3), bool), DY))
    layer(x, mask=mask)
    assert layer.backward(dy)[0].any()
    layer(x, mask=mask)
    {"x": x, "weights": layer.weights.flat, "mask": mask}[written][0] = 0
    with pytest.raises(cuprnn.Error, match="was written to"):
        layer.backward(dy)
