"""`given=` and `output=` above the back ends: refusals, the seal, stacks, layers and streams."""

import functools
import pickle

import numpy as np
import pytest

import cuprnn
from cuprnn._errors import Unavailable
from cuprnn.layers import LSTM, Recurrent, Stream
from tests.core.tensor_cells import Attention, FastWeights, Generator
from tests.support import (
    CPU,
    FUSED,
    GPU_REFERENCE,
    assert_close,
    assert_results_close,
    assert_same_bits,
    host,
    named,
    on,
    on_both_devices,
    random_case,
    run,
)

SMALL = {"steps": 3, "size": 2, "input_size": 3, "hidden_size": 5}


@pytest.fixture(scope="module")
def traced_case():
    return random_case(Attention(), **SMALL, output=("h", "weights"), backend="reference")


@pytest.fixture
def case(traced_case):
    return traced_case.mapped(np.copy)


def zeros(*shape):
    return np.zeros(shape)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"bias": None}, ValueError, "Attention needs the given value 'bias'. Pass given={'memory': ..."),
        (
            {"memroy": 1.0},
            ValueError,
            "given has 'memroy', but Attention takes 'memory', 'bias', 'sharpness'",
        ),
        ({"memory": zeros(2, 4, 2)}, ValueError, r"\['memory'\] must be \(B = 2, S, 3\), or \(S, 3\) if all"),
        ({"memory": zeros(4, 2, 3)}, ValueError, r"share it; got \(4, 2, 3\)$"),
        ({"memory": zeros(1, 4, 3)}, ValueError, "for one that all share, leave out the axis"),
        ({"memory": 0.5}, ValueError, r"\['memory'\] must be .* got \(\)"),
        ({"bias": zeros(5)}, ValueError, r"given\['bias'\] has S = 5, but given\['memory'\] has S = 4"),
        ({"memory": zeros(2, 0, 3), "bias": zeros(0)}, ValueError, "S = 0, and a size must be at least 1"),
        ({"bias": np.zeros(4, "float32")}, TypeError, r"given\['bias'\] must be float64; got float32"),
        ({"bias": [0.0] * 4}, TypeError, r"given\['bias'\] must be a NumPy or CuPy array; got list"),
        ({"sharpness": "1"}, TypeError, "must be a NumPy or CuPy array; got str"),
        ({"sharpness": np.complex64(1)}, TypeError, "must be a NumPy or CuPy array; got complex64"),
    ],
)
def test_a_bad_given_value_is_refused_by_every_call(case, changes, error, message):
    w, x, good = case.w, case.x, case.options["given"]
    cuprnn.infer(w, x, given=good, backend="reference")
    whole = cuprnn.forward, cuprnn.infer, cuprnn.trace, cuprnn.explain
    for call in (
        *(functools.partial(each, w, x, backend="reference") for each in whole),
        functools.partial(cuprnn.step, w, x[0]),
        functools.partial(Stream, w, 2),
        functools.partial(Recurrent.from_weights(w), x),
    ):
        with pytest.raises(error, match=message):
            call(given=good | changes)


def test_given_must_be_a_dict_that_the_cell_takes(case):
    with pytest.raises(ValueError, match="Attention needs the given value 'memory'"):
        cuprnn.infer(case.w, case.x)
    with pytest.raises(TypeError, match="given must be a dict of names and arrays; got list"):
        cuprnn.infer(case.w, case.x, given=[case.x])
    with pytest.raises(ValueError, match="given has 'memory', but gru takes none"):
        cuprnn.infer(cuprnn.init("gru", 3, 5, dtype="float64"), case.x, given=case.options["given"])


@pytest.mark.parametrize(
    ("precision", "number", "message"),
    [("float16", 1e5, "would be inf in float16"), ("bfloat16", 257, "bfloat16 would round to 256")],
)
def test_a_number_that_the_type_cannot_hold_is_refused(precision, number, message):
    case = random_case(Attention(), **SMALL, precision=precision)
    given = case.options["given"]
    cuprnn.infer(case.w, case.x, given=given | {"sharpness": type(number)(1)}, backend="reference")
    with pytest.raises(ValueError, match=message):  # although the guard has met that class before
        cuprnn.infer(case.w, case.x, given=given | {"sharpness": number}, backend="reference")


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (("h", "z"), "output names 'z', but Attention has the states 'h', 'c' and the taps 'weights'"),
        ("c", r"output must be 'all', 'last' or a tuple of names; got 'c'. Write \('c',\)"),
        ((), r"got \(\)"),
        (("c", "c"), "names 'c' twice"),
        ((0,), "output names 0"),
        ((["h"],), r"output names \['h'\]"),
    ],
)
def test_an_unknown_output_is_refused(case, output, message):
    given = case.options["given"]
    for call in (
        lambda: cuprnn.forward(case.w, case.x, given=given, output=output),
        lambda: cuprnn.infer(cuprnn.Stack([case.w]), case.x, given=given, output=output),
        lambda: Stream(case.w, 2, given=given, output=output),
        lambda: Recurrent.from_weights(case.w, output=output),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_dy_must_mirror_the_outputs_and_a_refusal_keeps_the_tape(case):
    y, _, tape = cuprnn.forward(case.w, case.x, **case.options)
    expected = named(None, None, *cuprnn.backward(tape, y, retain=True))
    for dy, error, message in [
        (y[0], TypeError, r"a gradient, or None, for each of output=\('h', 'weights'\); got ndarray"),
        (y[:1], ValueError, "got 1 items"),
        ((*y, None), ValueError, "got 3 items"),
        (y[::-1], ValueError, r"dy\[0\] must have y\[0\]'s shape, \(3, 2, 5\); got \(3, 2, 4\)"),
        ((None, y[1].astype("float32")), TypeError, r"dy\[1\] must be float64"),
    ]:
        with pytest.raises(error, match=message):
            cuprnn.backward(tape, dy)
    assert_same_bits(named(None, None, *cuprnn.backward(tape, [each.T.copy().T for each in y])), expected)


def test_the_order_of_the_names_in_given_does_not_matter(case):
    expected = run(case, CPU)
    for _ in range(2):
        assert_same_bits(run(case.but(given=dict(reversed(case.options["given"].items()))), CPU), expected)


@pytest.mark.slow
def test_another_back_end_takes_over_a_backward_that_fails(case, monkeypatch):
    def fail(*arguments):
        raise Unavailable("it did not compile")

    monkeypatch.setattr("cuprnn._core.choice._ruled_out", {})
    _, _, tape = cuprnn.forward(case.w, case.x, case.state, **case.options | {"backend": "auto"})
    assert tape.backend == "cpu"
    monkeypatch.setattr("cuprnn.backends.cpu.executable.Executable.run", fail)
    found, expected = named(None, None, *cuprnn.backward(tape, case.dy, case.dstate)), run(case, CPU)
    cuprnn.clear_cache()
    assert_same_bits(found, {name: each for name, each in expected.items() if name[0] == "d"})


def test_a_state_with_axes_may_serve_the_whole_batch():
    case = random_case(FastWeights(), **SMALL)
    h, fast = case.state.h, case.state.A[0, 0]
    whole = run(case.but(state=(h, np.broadcast_to(fast, case.state.A.shape))), CPU)
    whole["dstate.A"] = whole["dstate.A"].sum((0, 1))
    assert_results_close(run(case.but(state=(h, fast)), CPU), whole, case)
    with pytest.raises(
        ValueError, match=r"state.A must be \(layers·directions, B, \*shape\) = \(1, 2, 2, 3, 5\)"
    ):
        cuprnn.infer(case.w, case.x, (h, case.state.A.reshape(1, 2, -1)))


def test_writing_to_a_given_value_before_backward_is_noticed(case):
    y, _, tape = cuprnn.forward(case.w, case.x, case.state, **case.options)
    case.options["given"]["bias"][1, 2] += 1
    with pytest.raises(cuprnn.Error, match="a given value was written to between forward and backward"):
        cuprnn.backward(tape, y)


@on(GPU_REFERENCE, FUSED)
@pytest.mark.parametrize("name", ["memory", "bias", "sharpness"])
def test_on_a_gpu_that_gives_nan_and_the_next_call_raises(target, name):
    case = random_case(Attention(), **SMALL, precision="float32").to(target)
    y, _, tape = cuprnn.forward(case.w, case.x, case.state, **case.options)
    case.options["given"][name] += 1
    assert all(np.isnan(each).all() for each in named(None, None, *cuprnn.backward(tape, y)).values())
    with pytest.raises(cuprnn.Error, match="NaN, because a given value was written to"):
        cuprnn.infer(case.w, case.x, **case.options)


@pytest.mark.parametrize("need", [("w", "x", "state"), ("w",)])
def test_the_parts_of_a_stack_take_the_values_that_they_name(need):
    case = random_case(Attention(), **SMALL | {"input_size": 5}, backend="reference")
    parts = [case.w, cuprnn.init("gru", 5, 5, dtype="float64", seed=1), case.w]
    given, output, x, tapes = case.options["given"], ("weights", "c"), case.x, []
    for part, own, shown in zip(parts, (given, None, given), ("all", "all", output), strict=True):
        x, _, tape = cuprnn.forward(part, x, given=own, output=shown, backend="reference")
        tapes.append(tape)
    _, dx, _, top = cuprnn.backward(tapes[2], x)
    _, dx, _, bottom = cuprnn.backward(tapes[0], cuprnn.backward(tapes[1], dx)[1])

    stack = cuprnn.Stack(parts)
    y, _, tape = cuprnn.forward(stack, case.x, given=given, output=output, backend="reference")
    _, found, _, dgiven = cuprnn.backward(tape, y, need=need)
    assert_same_bits(named(y), named(x))
    expected = named(dx=dx, dgiven={name: top[name] + bottom[name] for name in given}) if "x" in need else {}
    assert_same_bits(named(dx=found, dgiven=dgiven), expected)
    stream = Stream(stack, 2, given=given, output=output, backend="reference")
    assert_results_close(named(stream(case.x[0])), named([each[0] for each in y]), case)
    with pytest.raises(ValueError, match="given has 'other', but the Stack takes 'memory'"):
        cuprnn.infer(stack, case.x, given=given | {"other": 1.0})


def test_a_stack_checks_the_given_values_of_all_parts_before_it_runs_one(case, monkeypatch):
    stack = cuprnn.Stack([cuprnn.init("gru", 3, 3, dtype="float64"), case.w])
    monkeypatch.delattr("cuprnn._core.record.Record.forward")
    with pytest.raises(ValueError, match=r"has S = 5, .* \(in part 1 of the Stack\)"):
        cuprnn.infer(stack, case.x, given=case.options["given"] | {"bias": zeros(5)})


@pytest.mark.parametrize("training", [True, False])
def test_a_layer_is_like_the_functions(case, training):
    layer = Recurrent.from_weights(case.w, output=["h", "weights"], backend="reference").train(training)
    given = dict(case.options["given"])
    y, state = layer(case.x, case.state, given=given)
    given.clear()
    assert_same_bits(named(y, state, layer.grad, *layer.backward(case.dy, case.dstate)), run(case, CPU))
    assert pickle.loads(pickle.dumps(layer)).output == ("h", "weights")


def test_a_built_in_layer_shows_its_other_states():
    layer, x = LSTM(3, 5, output=("c",), seed=0, backend="reference"), np.ones((4, 2, 3), "float32")
    (c,), state = layer(x)
    assert_same_bits(c[-1], state.c[0])
    assert len(layer.backward((c,))) == 2


@on_both_devices
def test_a_stream_keeps_its_state_when_it_gets_other_given_values(target):
    settings = SMALL | {"precision": target.precision, "output": ("weights", "h")}
    first = random_case(Attention(), **settings).to(target)
    stream, state = Stream(first.w, 2, **first.options), None
    for seed, size in enumerate((4, 4, 6)):
        own = random_case(Attention(), **settings, named_size=size, data_seed=seed).to(target)
        stream.given = given = own.options["given"]
        y_t, state = cuprnn.step(first.w, own.x[0], state, **own.options)
        given["bias"].fill(np.nan)  # the stream has a copy
        with pytest.raises(ValueError, match="must be"):
            stream.given = given | {"memory": given["bias"]}
        stream = pickle.loads(pickle.dumps(stream)) if seed else stream
        assert_results_close(named(stream(own.x[0]), stream.state), named(y_t, state), first)
        assert stream.given["bias"].shape == (2, size)


@pytest.mark.parametrize("ensemble", [0, 2])
def test_a_stream_restarts_and_skips_rows_of_a_state_with_axes(ensemble):
    case = random_case(FastWeights(), **SMALL, learned_state=True, ensemble=ensemble, num_layers=2)
    options = {"output": ("keys", "A"), "backend": "reference"}
    stream, flags = Stream(case.w, 2, state=case.state, **options), np.array([False, True])
    stream.reset(flags)
    found = stream(np.ma.masked_array(case.x[0], np.tile(~flags[:, None], 3)))
    expected = cuprnn.step(case.w, case.x[0], case.state, reset=flags, mask=flags, **options)
    assert_results_close(named(found, stream.state), named(*expected), case)


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_built_in_cell_without_input_is_one_whose_input_is_zeros(cell, tmp_path):
    case = random_case(cell, **SMALL | {"input_size": 0}, num_layers=2)
    other = cuprnn.init(cell, 1, 5, num_layers=2, dtype="float64")
    for name in case.w.keys() - {"weight_ih_l0"}:
        other[name] = case.w[name]
    results, expected = run(case, CPU), run(case.but(w=other, x=zeros(3, 2, 1)), CPU)
    expected |= {name: expected[name][..., :0] for name in ("dx", "dw.weight_ih_l0")}
    assert_results_close(results, expected, case)
    with pytest.raises(cuprnn.Unsupported, match="ONNX cannot express input_size=0"):
        cuprnn.save(case.w, tmp_path / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("cell", [Attention(), FastWeights(), Generator()])
def test_only_cuprnns_own_format_takes_such_a_cell(cell, tmp_path):
    case = random_case(cell, **SMALL | {"input_size": 0 if isinstance(cell, Generator) else 3})
    cuprnn.save(case.w, tmp_path / "model.safetensors")
    assert_same_bits(run(case.but(w=cuprnn.load(tmp_path / "model.safetensors")), CPU), run(case, CPU))
    with pytest.raises(cuprnn.Unsupported, match="cannot express the cell"):
        cuprnn.convert.to_torch(case.w)


@pytest.mark.slow
def test_the_command_converts_and_runs_a_cell_with_given_values(case, tmp_path):
    from click.testing import CliRunner

    from cuprnn.cli import main

    def command(*words):
        return CliRunner().invoke(main, [str(tmp_path / each) if "." in each else each for each in words])

    given = case.options["given"]
    cuprnn.save(case.w, tmp_path / "a.safetensors")
    assert "the same function" in command("convert", "a.safetensors", "b.safetensors").output
    np.savez(tmp_path / "x.npz", x=case.x)
    assert "Give an npz with x and given.memory" in command("run", "b.safetensors", "--input", "x.npz").output
    np.savez(tmp_path / "x.npz", x=case.x, **{f"given.{name}": value for name, value in given.items()})
    command("run", "b.safetensors", "--input", "x.npz", "--output", "y.npy")
    expected = cuprnn.infer(case.w, case.x, given=given, backend="reference")[0]
    assert_close(np.load(tmp_path / "y.npy"), expected, "float64")


@on(FUSED)
def test_a_cuda_graph_holds_a_call_with_a_given_number(target):
    import cupy

    case = random_case(Attention(), **SMALL, precision="float32").to(target)
    options = {"given": case.options["given"] | {"sharpness": 0.5}, "backend": "fused"}
    expected, stream = host(cuprnn.infer(case.w, case.x, **options)[0]), cupy.cuda.Stream()
    with stream:
        stream.begin_capture()
        y = cuprnn.infer(case.w, case.x, **options)[0]
        stream.end_capture().launch()
        stream.synchronize()
    assert_close(y, expected, "float32")
