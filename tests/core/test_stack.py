"""A `Stack` against its parts called one after the other, and against finite differences."""

import copy
import pickle

import numpy as np
import pytest

import cuprnn
from cuprnn import Stack
from cuprnn.layers import LSTM, Layer, Stream
from tests import support
from tests.support import assert_close, assert_same_bits, everywhere, host

RNG = np.random.default_rng(0)
X, LENGTHS = RNG.standard_normal((6, 3, 4)), [6, 0, 4]
MASK, RESET = RNG.random((6, 3)) < 0.8, RNG.random((6, 3)) < 0.2
RATES = {"dropout": 0.3, "recurrent_dropout": 0.2, "zoneout": 0.1}
OPTIONS = {
    "plain": {},
    "lengths": {"lengths": LENGTHS},
    "flags": {"mask": MASK, "reset": RESET},
    "batch_first": {"batch_first": True, "lengths": LENGTHS, "mask": MASK.T},
    "packed": {"mask": MASK},
    "last": {"output": "last", "lengths": LENGTHS},
}


class Noise(cuprnn.Cell):
    """Adds a draw to x, so that y shows every draw."""

    def parameters(self, inputs, hidden):
        return {"gain": (hidden,)}

    def initialize(self, w, generator):
        w["gain"][...] = 1

    def step(self, w, x, h):
        return w["gain"] * x + cuprnn.cells.normal(h)


def init(cell, inputs, hidden, **spec):
    return cuprnn.init(cell, inputs, hidden, dtype="float64", seed=hidden, **spec)


def mixed(**spec):
    return Stack([
        init("lstm", 4, 5, bidirectional=True, **spec),
        init(cuprnn.cells.MGU(), 10, 3, reverse=True, **spec),
        init("gru", 3, 2, num_layers=2, learned_state=True, **spec),
    ])  # fmt: skip


def causal(**spec):
    return Stack([init("gru", 4, 5, bias="input", **spec), init("lstm", 5, 8, num_layers=2, **spec)])


def x_for(form, x=X):
    if form == "packed":
        return cuprnn.pack_padded_sequence(x, LENGTHS)
    return x.swapaxes(0, 1) if form == "batch_first" else x


def arrays(value):
    """Every array in a result, on the host, as one vector."""
    if isinstance(value, Stack | cuprnn.Weights):
        return host(value.flat)
    if isinstance(value, cuprnn.PackedSequence):
        return arrays(value.data)
    if isinstance(value, tuple | list):
        return np.concatenate([arrays(item) for item in value if item is not None])
    return host(value).ravel()


def cosine(value):
    if type(value) is tuple:
        return tuple(map(cosine, value))
    return support.map_arrays(np.cos, value)


def placed(target, w, x=X):
    return w.to(target.device, target.precision), target.put(x.astype(target.precision))


@pytest.mark.parametrize("form", OPTIONS)
@pytest.mark.parametrize("ensemble", [0, 2])
def test_a_stack_is_its_parts_in_turn(form, ensemble):
    w, x, options = mixed(ensemble=ensemble), x_for(form), OPTIONS[form]
    state = cuprnn.infer(w, X)[1]
    y, finals, tapes = x, [], []
    for part, given in zip(w.parts, state, strict=True):
        own = options if part is w.parts[-1] else options | {"output": "all"}
        y, final, tape = cuprnn.forward(part.copy(), y, given, **own)
        finals, tapes = [*finals, final], [*tapes, tape]
    dx, dws, dstates = cosine(y), [], []
    for tape, final in zip(tapes[::-1], finals[::-1], strict=True):
        dw, dx, dstate = cuprnn.backward(tape, dx, cosine(final))
        dws, dstates = [dw, *dws], [dstate, *dstates]

    *results, tape = cuprnn.forward(w, x, state, **options)
    gradients = cuprnn.backward(tape, *map(cosine, results))
    assert_close(arrays(results), arrays([y, finals]), "float64")
    assert_close(arrays(gradients), arrays([dws, dx, dstates]), "float64")
    assert_close(arrays(cuprnn.infer(w, x, state, **options)), arrays(results), "float64")
    assert gradients[0].spec == w.spec


@pytest.mark.parametrize("form", OPTIONS)
@pytest.mark.parametrize("ensemble", [0, 2])
def test_gradients_with_random_masks_match_finite_differences(form, ensemble):
    w, options = mixed(ensemble=ensemble), OPTIONS[form] | RATES | {"seed": 5}
    along_w, along_x = RNG.standard_normal(w.flat.shape), RNG.standard_normal(X.shape)

    def loss(distance):
        moved = w.copy()
        moved.flat += distance * along_w
        return np.sin(arrays(cuprnn.forward(moved, x_for(form, X + distance * along_x), **options)[:2])).sum()

    *results, tape = cuprnn.forward(w, x_for(form), **options)
    dw, dx, _ = cuprnn.backward(tape, *map(cosine, results))
    slope = dw.flat @ along_w + arrays(dx) @ arrays(x_for(form, along_x))
    assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-6)


@everywhere
@pytest.mark.parametrize("half", [False, True])
def test_back_ends_and_devices_agree(half, target):
    def run(w, x, backend):
        y, state, tape = cuprnn.forward(w, x, lengths=LENGTHS, dropout=0.3, seed=3, backend=backend)
        assert tape.backend == backend
        return [y, state, *cuprnn.backward(tape, y)]

    w = Stack([init("gru", 4, 5), init("rnn_tanh", 5, 3), init("lstm", 3, 8, bidirectional=True)])
    assert w.parts[0].flat.size % 2  # so the next part's vector is not aligned
    precision = "float16" if half else target.precision
    w, x = w.to(dtype=precision), X.astype(precision)
    expected = run(w.to(dtype="float64"), x.astype("float64"), "reference")
    for found, wanted in zip(run(w.to(target.device), target.put(x), target.backend), expected, strict=True):
        assert_close(arrays(found), arrays(wanted), precision)


@pytest.mark.parametrize("form", ["lengths", "batch_first", "packed"])
def test_dropout_acts_between_parts_alike_for_every_form_of_x(form):
    w = Stack([init("rnn_relu", 4, 4, bias="none") for _ in range(3)])
    for index in range(3):
        w[f"{index}.weight_ih_l0"], w[f"{index}.weight_hh_l0"] = np.eye(4), 0
    options = {"dropout": 0.5, "seed": 1}
    y = cuprnn.forward(w, np.ones((500, 3, 4)), **options)[0]
    assert set(y.ravel()) == {0, 4}
    assert (y > 0).mean() == pytest.approx(0.25, abs=0.02)
    assert_same_bits(cuprnn.forward(w, np.ones((9, 3, 4)), first_step=7, **options)[0], y[7:16])

    own = {} if form == "packed" else {"lengths": LENGTHS, "batch_first": form == "batch_first"}
    expected = y[:6] * (np.arange(6)[:, None] < LENGTHS)[..., None]
    found = cuprnn.forward(w, x_for(form, np.ones((6, 3, 4))), **own, **options)[0]
    assert_same_bits(arrays(found), arrays(x_for(form, expected)))


def test_parts_draw_independently_from_one_seed():
    w, x = Stack([init(Noise(), 8, 8)] * 2), np.zeros((200, 3, 8))
    y, _, tape = cuprnn.forward(w, x)
    assert y.var() == pytest.approx(2, rel=0.1)  # the same draws twice would give 4
    assert_same_bits(cuprnn.infer(w, x, seed=tape.seed)[0], y)
    stream = Stream(w, 3, seed=tape.seed)
    stream(x[0])
    assert_close(pickle.loads(pickle.dumps(stream))(x[1]), y[1], "float64")


def test_one_part_draws_as_plain_weights():
    w = init("lstm", 4, 5, num_layers=2)
    assert_same_bits(*(cuprnn.forward(each, X, seed=2, **RATES)[0] for each in (w, Stack([w]))))


def test_the_options_of_backward_act_as_on_one_spec():
    whole = init("lstm", 4, 4, num_layers=2)
    w = Stack([init("lstm", 4, 4)] * 2)
    for name in w:
        w[name] = whole[f"{name[2:-1]}{name[0]}"]
    found = []
    for each in (w, whole):
        y, _, tape = cuprnn.forward(each, X, mask=MASK)
        total = each.copy()
        assert cuprnn.backward(tape, y, retain=True, need="x")[::2] == (None, None)
        assert cuprnn.backward(tape, y, retain=True, need=["w"])[1:] == (None, None)
        dw, dx, _ = cuprnn.backward(tape, y, into=total, scale=0.5, truncate=3)
        assert dw is total
        assert tape.nbytes == 0
        with pytest.raises(cuprnn.Error, match="spent"):
            cuprnn.backward(tape, y)
        found.append([dx, [total[name if each is w else f"{name[2:-1]}{name[0]}"] for name in w]])
    assert_close(*map(arrays, found), "float64")


def test_a_refused_backward_writes_nothing_and_keeps_the_tape():
    w = causal()
    y, state, tape = cuprnn.forward(w, X)
    total = Stack.zeros(w.spec, dtype="float64")
    with pytest.raises(ValueError, match=r"dstate\.h must be.*part 0"):
        cuprnn.backward(tape, y, (state[1].h, None), into=total)
    with pytest.raises(TypeError, match=r"Stack\.zeros"):
        cuprnn.backward(tape, y, into=w.parts[0])
    with pytest.raises(ValueError, match="w itself"):
        cuprnn.backward(tape, y, into=w)
    assert not total.flat.any()
    assert cuprnn.backward(tape, y, into=total)[0].flat.any()


@support.on(support.CPU, support.COMPILED_CPU, support.FUSED, support.Target("stepper", "cuda"))
@pytest.mark.parametrize("ensemble", [0, 2])
def test_steps_and_a_stream_equal_the_whole(ensemble, target):
    if ensemble and target.backend == "stepper":
        pytest.skip("the stepper runs no ensembles")
    reset = np.arange(18).reshape(6, 3) == 10
    whole, final = cuprnn.infer(causal(ensemble=ensemble), X, reset=reset)
    w, x = placed(target, causal(ensemble=ensemble))
    stream, state = Stream(w, 3, backend=target.backend), None
    assert stream.backend == target.backend
    for t in range(6):
        stream.reset(reset[t])
        y_t, state = cuprnn.step(w, x[t], state, reset=target.put(reset[t]))
        for found in (y_t, stream(x[t])):
            assert_close(found, whole[..., t, :, :], target.precision)
    for found in (state, stream.state, Stream(w, 3, state=state).state):
        assert_close(arrays(found), arrays(final), target.precision)


def test_every_part_skips_the_masked_steps_of_a_masked_array():
    w, x = causal(), np.ma.masked_invalid(np.where(MASK[..., None], X, np.nan))
    expected, stream, state = cuprnn.infer(w, X, mask=MASK), Stream(w, 3), None
    assert_close(arrays(cuprnn.infer(w, x)), arrays(expected), "float64")
    assert_close(arrays([list(map(stream, x)), stream.state]), arrays(expected), "float64")
    for x_t in x:
        state = cuprnn.step(w, x_t, state)[1]
    assert_close(arrays(state), arrays(expected[1]), "float64")


def test_trace_and_explain_cover_each_part():
    w = mixed()
    traces, (y, state) = cuprnn.trace(w, X), cuprnn.infer(w, X)
    assert_close(traces[2].h[-1], y, "float64")
    assert_close(traces[0].c[0, -1], state[0].c[0], "float64")
    alone = [cuprnn.explain(part, np.zeros((6, 3, part.spec.input_size))) for part in w.parts]
    together = cuprnn.explain(w, X, dropout=0.1)
    assert together.backend == cuprnn.forward(w, X)[2].backend
    assert together.memory >= sum(each.memory for each in alone)
    assert "needs a GPU" in together.rejected["fused"]


def test_a_layer_trains_a_stack_and_carries_its_state():
    w = causal()
    layer, (y, _, tape) = Layer.from_weights(w, stateful=True), cuprnn.forward(w, X[:3])
    layer(X[:3])
    layer.backward(y)
    assert_close(layer.grad.flat, cuprnn.backward(tape, y)[0].flat, "float64")
    twin = pickle.loads(pickle.dumps(layer)).to(dtype="float32")
    assert_close(twin(X[3:].astype("float32"))[0], cuprnn.infer(w, X)[0][3:], "float32")
    twin.compute_dtype = "float16"
    twin.backward(twin(X.astype("float16"))[0])
    assert twin.grad.dtype == "float32"

    alike = LSTM.from_weights(Stack([init("lstm", 4, 4)] * 2))
    alike.reset_parameters(seed=0)
    assert not np.array_equal(*(part.flat for part in alike.weights.parts))
    with pytest.raises(ValueError, match=r"Recurrent\.from_weights"):
        LSTM.from_weights(w)


def test_names_and_parts_are_views_of_one_vector():
    first, second = init("gru", 4, 5), init("lstm", 5, 3)
    w = Stack([Stack([first]), second])
    assert list(w) == [f"0.{name}" for name in first] + [f"1.{name}" for name in second]
    assert (w.spec, w.spec.input_size, w.spec.output_size) == ((first.spec, second.spec), 4, 3)
    w.flat -= np.concatenate([first.flat, second.flat])
    w.gate("1.bias_ih_l0", "f")[:] = 1
    w["0.bias_hh_l0"] = 2
    assert (w.parts[0].flat.sum(), w.parts[1].flat.sum(), w.flat.sum()) == (30, 3, 33)
    assert first.flat.all()
    assert repr(second.spec) in repr(w)
    with pytest.raises(KeyError, match=r"0\.bias_hh_l0"):
        w["bias_hh_l0"]


@pytest.mark.parametrize(
    "duplicate", [Stack.copy, Stack.to, copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))]
)
def test_a_copy_is_whole_and_independent(duplicate):
    w = mixed()
    twin = duplicate(w)
    assert_same_bits(cuprnn.infer(twin, X)[0], cuprnn.infer(w, X)[0])
    twin.flat = 0
    assert w.flat.any()
    assert not twin.parts[1].flat.any()
    assert pickle.loads(pickle.dumps(twin.spec)) == w.spec


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_an_optimiser_that_is_copied_along_still_holds_the_weights(duplicate):
    w = causal()
    twin, held = duplicate((w, w.flat))
    held[...] = 0
    assert not twin.parts[1].flat.any()


def _truncated(w):
    return cuprnn.backward(cuprnn.forward(w, X)[2], None, truncate=2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Stack([]), ValueError, "at least one"),
        (lambda: Stack(init("gru", 4, 5)), TypeError, r"Stack\(\[w0, w1\]\)"),
        (lambda: Stack([LSTM(4, 5)]), TypeError, "each part must be"),
        (lambda: Stack([init("gru", 4, 5)] * 2), ValueError, "gives 5 features, but part 1 takes 4"),
        (lambda: Stack([init("gru", 4, 4, ensemble=2), init("gru", 4, 4)]), ValueError, "ensemble"),
        (lambda: Stack([init("gru", 4, 4), cuprnn.init("gru", 4, 4)]), TypeError, r"\.to\("),
        (lambda: cuprnn.infer(causal(), X, cuprnn.State(None, None)), ValueError, "each of its 2 parts"),
        (lambda: cuprnn.infer(causal(), X, (None, np.zeros(3))), ValueError, "in part 1"),
        (lambda: cuprnn.forward(causal(), X, dropout=1.0), ValueError, "dropout"),
        (lambda: cuprnn.step(mixed(), X[0]), ValueError, "forward in time"),
        (lambda: Stream(mixed()), ValueError, "forward in time"),
        (lambda: _truncated(mixed()), ValueError, "one direction"),
        (lambda: _truncated(Stack([causal(), init("gru", 8, 2, reverse=True)])), ValueError, "one direction"),
        (lambda: cuprnn.Weights.zeros(causal().spec), (AttributeError, TypeError), r"Stack\.zeros"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
