import pickle

import numpy as np
import pytest

import cuprnn
from cuprnn.layers import Stream
from tests import support
from tests.support import CELLS, CPU, CUDNN, FUSED, GPU_REFERENCE, assert_close, host, random_case

STEPPER = support.Target("stepper", "cuda")
everywhere = support.on(CPU, GPU_REFERENCE, CUDNN, FUSED, STEPPER)
on_both_devices = support.on(CPU, STEPPER)


def stream_of(case, target, **options):
    size = case.x.shape[1]
    stream = Stream(target.put(case.w), size, state=target.put(case.state), backend=target.backend, **options)
    assert stream.backend == target.backend
    return stream


def feed(stream, x):
    results = [stream(x_t) for x_t in x]  # read only afterwards, so that a reused buffer would show
    return np.stack([host(y_t) for y_t in results])


def exact(case, **options):
    wide = support.widened(case)
    return cuprnn.infer(wide.w, wide.x, wide.state, **options)


def assert_steps_equal_the_whole(case, target, **options):
    stream = stream_of(case, target, **options)
    results = support.named(feed(stream, target.put(case.x)), stream.state)
    support.assert_results_close(results, support.named(*exact(case, **options)), case)


@everywhere
@pytest.mark.parametrize("cell", CELLS)
def test_steps_equal_the_whole_sequence(cell, target):
    assert_steps_equal_the_whole(random_case(cell, precision=target.precision, num_layers=3), target)


@on_both_devices
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_types(precision, target):
    assert_steps_equal_the_whole(random_case(precision=precision, num_layers=2, size=1), target)


@support.on_both_devices
def test_variants_and_zoneout(target):
    case = random_case(precision=target.precision, num_layers=2, proj_size=7, peephole=True, layer_norm=True)
    assert_steps_equal_the_whole(case, target, zoneout=0.3)


@on_both_devices
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("form", ["indices", "negative", "flags", "device flags", "one", "none", "all"])
def test_reset_restarts_just_those_rows(form, learned, target):
    case = random_case(precision=target.precision, num_layers=2, learned_state=learned)
    flags = np.array([False, True, False, False, True])
    rows, restarted = {
        "indices": ([4, 1], flags),
        "negative": ([1, -1], flags),
        "flags": (flags.tolist(), flags),
        "device flags": (target.put(flags), flags),
        "one": (np.int64(1), [False, True, False, False, False]),
        "none": ([], False),
        "all": (None, True),
    }[form]
    reset = np.zeros((7, 5), bool)
    reset[3] = restarted
    stream, x = stream_of(case, target), target.put(case.x)
    feed(stream, x[:3])
    stream.reset(rows)
    assert_close(feed(stream, x[3:]), exact(case, reset=reset)[0][3:], target.precision)


@on_both_devices
def test_reset_clears_nan(target):
    case = random_case(precision=target.precision).but(state=None)
    stream = stream_of(case, target)
    stream(target.put(case.x[0] * np.nan))
    stream.reset(range(5))
    assert_close(feed(stream, target.put(case.x)), exact(case)[0], target.precision)


@on_both_devices
def test_the_stream_shares_nothing_with_its_caller(target):
    case = random_case(precision=target.precision)
    expected, w, state = exact(case)[0], target.put(case.w), target.put(case.state)
    stream = Stream(w, 5, state=state, backend=target.backend)
    for array in (w.flat, *state, *stream.state):
        array.fill(0)
    assert_close(feed(stream, target.put(case.x)), expected, target.precision)


@on_both_devices
def test_a_saved_state_or_a_pickle_goes_on_from_there(target):
    case = random_case(precision=target.precision, num_layers=2)
    stream, x = stream_of(case, target), target.put(case.x)
    feed(stream, x[:3])
    saved, twin = stream.state, pickle.loads(pickle.dumps(stream))
    rest = feed(stream, x[3:])
    stream.state = saved
    support.assert_same_bits(feed(stream, x[3:]), rest)
    support.assert_same_bits(feed(twin, x[3:]), rest)


@on_both_devices
def test_strided_input(target):
    case = random_case(precision=target.precision)
    strided = target.put(np.repeat(case.x, 2, axis=2))[:, :, ::2]
    assert_close(feed(stream_of(case, target), strided), exact(case)[0], target.precision)


@on_both_devices
def test_refused_input_leaves_the_state_alone(target):
    case = random_case(precision=target.precision, size=1)
    stream, x = stream_of(case, target), target.put(case.x)
    with pytest.raises(ValueError, match=r"\(1, 11\).*x_t\[None\]"):
        stream(x[0, 0])
    with pytest.raises(TypeError, match="astype"):
        stream(x[0].astype(np.float16))
    with pytest.raises(ValueError, match="below batch_size = 1"):
        stream.reset(1)
    with pytest.raises(ValueError, match="flags"):
        stream.reset([True, False])
    with pytest.raises(TypeError, match="integers"):
        stream.reset([0.5])
    with pytest.raises(ValueError, match=r"state\.c"):
        stream.state = (stream.state.h * 0, stream.state.c[..., 1:])
    assert_close(feed(stream, x), exact(case)[0], target.precision)


@pytest.mark.gpu
def test_auto_takes_the_stepper_where_it_can():
    w = cuprnn.init("lstm", 192, 160, num_layers=3, device="cuda")
    assert Stream(w).backend == "stepper"
    assert Stream(cuprnn.init("lstm", 192, 160, layer_norm=True, device="cuda")).backend == "fused"
    with pytest.raises(TypeError, match="is on cpu"):
        Stream(w)(np.zeros((1, 192), np.float32))


@pytest.mark.parametrize(
    ("spec", "options", "error", "message"),
    [
        ({"bidirectional": True}, {}, ValueError, "forward in time"),
        ({"reverse": True}, {}, ValueError, "forward in time"),
        ({}, {"batch_size": 0}, ValueError, "batch_size"),
        ({}, {"backend": "stepper"}, cuprnn.Unsupported, "needs a GPU"),
        ({}, {"backend": "cudnn"}, cuprnn.Unsupported, "needs a GPU"),
    ],
)
def test_bad_arguments_are_refused_at_once(spec, options, error, message):
    with pytest.raises(error, match=message):
        Stream(cuprnn.init("gru", 4, 5, **spec), **options)


def rows_after_reset(rows, size, **spec):
    stream = Stream(cuprnn.init("gru", 4, 5, **spec), size, state=np.ones(5, "float32"))
    stream.reset(rows)
    return stream.state.h[..., 0, :, 0].tolist()


@pytest.mark.parametrize(
    ("rows", "kept"),
    [
        ([0, 1, 0], [1, 0, 1]),
        (np.zeros(3, "uint8"), [1, 1, 1]),
        ([1, 1], [0, 0]),
        ([1], [0]),
        ([0, 1], [0, 0, 1]),
        ([0, 1, 2], [0, 0, 0]),
        (range(2), [0, 0]),
        (0, [0]),
    ],
)
def test_a_zero_or_one_for_each_row_is_flags_and_other_integers_are_indices(rows, kept):
    assert rows_after_reset(rows, len(kept)) == kept


def test_an_ensemble_takes_integer_flags_for_each_member():
    assert rows_after_reset([[0, 1], [0, 0]], 2, ensemble=2) == [[1, 0], [1, 1]]
    assert rows_after_reset([[0], [1]], 1, ensemble=2) == [[1], [0]]


@pytest.mark.parametrize("rows", [[0], [0, 1], [1, 0]])
def test_integers_with_two_readings_are_refused(rows):
    with pytest.raises(ValueError, match="indices or flags"):
        rows_after_reset(rows, len(rows))


@pytest.mark.parametrize("name", ["zoneout", "seed", "backend", "batch_size", "weights"])
def test_what_a_stream_was_made_with_cannot_be_set(name):
    with pytest.raises(AttributeError, match="make a new one"):
        setattr(Stream(cuprnn.init("gru", 4, 5)), name, 0)


def test_a_stream_notices_a_changed_setting_of_its_cell():
    class Leaky(cuprnn.Cell):
        rate = 0.5

        def parameters(self, inputs, hidden):
            return {"W": (hidden, inputs)}

        def step(self, w, x, h):
            return self.rate * h + x @ w["W"].T

    cell, x_t = Leaky(), np.ones((1, 4), "float32")
    stream = Stream(cuprnn.init(cell, 4, 5))
    stream(x_t)
    with pytest.raises((cuprnn.Error, AttributeError, ValueError), match="rate"):
        cell.rate = 0.9
        stream(x_t)


@support.on(CPU, support.COMPILED_CPU, STEPPER)
def test_a_half_state_goes_on_exactly_wherever_it_is_carried(target):
    w = cuprnn.Stack([cuprnn.init("gru", 8, 8, seed=seed) for seed in range(2)]).to(target.device, "bfloat16")
    x = target.put(np.random.default_rng(0).standard_normal((40, 2, 8)).astype(w.dtype))
    stream, other = Stream(w, 2, backend=target.backend), Stream(w, 2, backend=target.backend)
    feed(stream, x[:10])
    other.state = stream.state
    twin, expected = pickle.loads(pickle.dumps(stream)), feed(stream, x[10:])
    for each in (other, twin):
        support.assert_same_bits(feed(each, x[10:]), expected)

    layer = cuprnn.layers.Layer.from_weights(w, stateful=True).eval()
    expected = cuprnn.infer(w, x[10:], layer(x[:10])[1])[0]
    for each in (pickle.loads(pickle.dumps(layer)), layer):
        support.assert_same_bits(each(x[10:])[0], expected)
