"""Faults that other RNN libraries have shipped, on every back end.

Those about streams and graphs are in test_streams.py, the long ones in test_stress.py, and those about
bad arguments in test_errors.py. test_noise.py has the seed and zoneout's backward.
"""

import contextlib
import itertools

import numpy as np
import pytest

import cuprnn
from cuprnn._core.prepared import PreparedCall
from cuprnn.backends.cpu import runtime
from cuprnn.backends.interface import Saved
from cuprnn.backends.memory import memory_on
from tests.core.oracles import DEEP, LENGTHS, assert_equals_pieces_run_apart, assert_zero, filled
from tests.support import (
    COMPILED_CPU,
    CPU,
    CUDNN,
    FUSED,
    assert_close,
    assert_results_close,
    assert_same_bits,
    beyond_cudnn,
    check,
    everywhere,
    forward,
    infer,
    named,
    on,
    on_gpu,
    random_case,
    run,
    train,
    widened,
)

gated = pytest.mark.parametrize("cell", ["lstm", "gru"])


@everywhere
@gated
@pytest.mark.parametrize("lengths", [[3, 0, 2], [0, 0]], ids=str)
def test_length_zero_passes_the_state_and_its_gradient_through(lengths, cell, target):
    case = random_case(cell, precision=target.precision, steps=3, size=len(lengths), lengths=lengths, **DEEP)
    results = check(case, target)
    assert_zero(results["y"][:, 1])
    assert_zero(results["dx"][:, 1])
    for name, given in named(state=case.state, dstate=case.dstate).items():
        assert_same_bits(results[name][:, 1], given[:, 1])


@everywhere
@pytest.mark.parametrize(("steps", "size"), [(0, 3), (3, 0), (0, 0)])
@pytest.mark.parametrize("with_lengths", [False, True])
def test_empty_input_gives_empty_results_and_a_zero_weight_gradient(steps, size, with_lengths, target):
    lengths = [0] * size if with_lengths else None
    case = random_case(precision=target.precision, steps=steps, size=size, lengths=lengths, **DEEP)
    with poisoned_memory(target):
        results = run(case, target)
    assert (results["y"].shape, results["dx"].shape) == ((steps, size, 48), (steps, size, 11))
    for name, given in named(state=case.state, dstate=case.dstate).items():
        assert_same_bits(results[name], given)
    for name in case.w:
        assert_zero(results[f"dw.{name}"])
    assert infer(case.but(output="last").to(target))[0].shape == (size, 48)
    if target is not CUDNN:
        moved = case.to(target)
        assert cuprnn.trace(moved.w, moved.x, backend=target.backend).gates.shape == (4, steps, size, 96)


@everywhere
@gated
@pytest.mark.parametrize("lengths", [[2, 5, 1, 4, 3], [4, 5, 4, 1, 1, 1, 1, 1]], ids=str)
def test_each_row_is_as_if_run_alone(lengths, cell, target):
    case = random_case(cell, precision=target.precision, steps=6, size=len(lengths), lengths=lengths, **DEEP)
    assert_equals_pieces_run_apart(case, target)


@contextlib.contextmanager
def poisoned_memory(target):
    """Every fresh buffer is all one bits, which is NaN in each float type."""
    if target.device == "cpu":

        def poisoning(make):
            def poisoned(*arguments):
                array = make(*arguments)
                array.ravel("K").view(np.uint8).fill(0xFF)
                return array

            return poisoned

        with pytest.MonkeyPatch.context() as patch:
            for owner, name in ((np, "empty"), (np, "empty_like"), (memory_on("cpu"), "empty")):
                patch.setattr(owner, name, poisoning(getattr(owner, name)))
            patch.setattr(runtime, "_spare", list)
            yield
        return
    import cupy

    def allocate(size):
        buffer = cupy.get_default_memory_pool().malloc(size)
        if size:
            buffer.memset_async(0xFF, size, cupy.cuda.get_current_stream())
        return buffer

    with cupy.cuda.using_allocator(allocate):
        yield


@everywhere
def test_the_poison_reaches_what_a_back_end_leaves_unwritten(target, monkeypatch):
    case = random_case(precision=target.precision).to(target)
    monkeypatch.setattr(PreparedCall, "forward", lambda *_: Saved(target.backend, ()))
    with poisoned_memory(target):
        assert all(np.isnan(each).all() for each in named(*infer(case)).values())
        assert target.device != "cpu" or (runtime.borrow(64).words == -1).all()


@everywhere
@pytest.mark.parametrize("precision", ["float32", "float16"])
@gated
def test_nan_in_fresh_memory_and_in_padding_reaches_nothing(cell, precision, target):
    case = random_case(cell, precision=precision, steps=8, lengths=LENGTHS, **DEEP)
    expected, padding = run(widened(case), CPU), np.arange(8)[:, None] >= LENGTHS
    case.x[padding] = case.dy[padding] = np.nan
    with poisoned_memory(target):
        results = run(case, target)
    assert_results_close(results, expected, case)
    assert_zero(results["y"][padding])
    assert_zero(results["dx"][padding])


@everywhere
def test_nan_in_one_sequence_stays_in_it(target):
    case = random_case(precision=target.precision, lengths=LENGTHS, **DEEP)
    clean = run(case, target)
    case.x[1, 0] = np.nan
    results = run(case, target)
    assert np.isnan(results["y"][:3, 0]).all()
    for name in ("y", "h", "c", "dx", "dh", "dc"):
        assert_same_bits(results[name][:, 1:], clean[name][:, 1:])


@beyond_cudnn
@pytest.mark.parametrize("direction", [{}, DEEP], ids=["forward", "both"])
def test_the_state_is_carried_over_a_gap_in_the_mask(direction, target):
    mask = np.array([[0, 1, 1], [1, 0, 1]], bool).T
    case = random_case(precision=target.precision, steps=3, size=2, mask=mask, **direction)
    assert_equals_pieces_run_apart(case, target)


def transposed(array):
    return array.T.copy().T


def sliced(array):
    return array.repeat(2, axis=-1)[..., ::2]


def flipped(array):
    return array[::-1].copy()[::-1]


def misaligned(array):
    """Contiguous, one element past an aligned address."""
    view = array.ravel().repeat(2)[1 : array.size + 1].reshape(array.shape)
    view[...] = array
    return view


@everywhere
@pytest.mark.parametrize(("steps", "size"), [(1, 1), (1, 5), (7, 1), (7, 5)])
@pytest.mark.parametrize("view", [transposed, sliced, flipped, misaligned])
def test_any_strides_and_axes_of_size_one(view, steps, size, target):
    case = random_case(precision="float16", steps=steps, size=size, input_size=16, **DEEP)
    for lengths in (None, np.arange(size) % steps + 1):
        moved = case.but(lengths=lengths).to(target).mapped(view)
        moved.w = cuprnn.Weights(case.w.spec, misaligned(moved.w.flat)) if view is misaligned else moved.w
        assert_results_close(named(*train(moved)), run(widened(case.but(lengths=lengths)), CPU), case)


@on(CPU, CUDNN, FUSED)
@pytest.mark.slow
def test_65536_steps(target):
    """A ReLU layer that counts its steps, so that every result is known."""
    steps, eye = 65_536, np.eye(24)
    case = random_case("rnn_relu", precision="float32", input_size=24, steps=1, size=2)
    ones = np.ones((steps, 2, 24), "float32")
    w = filled(case.w, weight_ih_l0=eye, weight_hh_l0=eye)
    results = run(case.but(w=w, x=ones, state=None, dy=None, dstate=ones[:1]), target)
    assert_close(results["y"], ones.cumsum(axis=0), "float32")
    assert_close(results["h"], steps * ones[:1], "float32")
    assert_close(results["dx"], ones, "float32")
    assert_close(results["dh"], ones[:1], "float32")
    assert_close(results["dw.bias_hh_l0"], np.full(24, 2 * steps), "float32")


@everywhere
@gated
def test_a_second_backward_is_equal_or_refused(cell, target):
    case = random_case(cell, precision=target.precision, dropout=0.3, **DEEP).to(target)
    tape = forward(case)[2]
    first = named(None, None, *cuprnn.backward(tape, case.dy, case.dstate, retain=True))
    cuprnn.backward(tape, case.dy * 3, retain=True)
    assert_same_bits(named(None, None, *cuprnn.backward(tape, case.dy, case.dstate)), first)
    with pytest.raises(cuprnn.Error, match="retain=True"):
        cuprnn.backward(tape, case.dy)


@everywhere
@pytest.mark.parametrize("given", list(itertools.product([False, True], repeat=3)), ids=str)
def test_a_missing_gradient_is_zeros(given, target):
    case = random_case(precision=target.precision, lengths=LENGTHS, **DEEP)
    gradients = list(zip((case.dy, *case.dstate), given, strict=True))
    dy, *dstate = (gradient * kept for gradient, kept in gradients)
    expected = run(widened(case.but(dy=dy, dstate=tuple(dstate))), CPU)
    dy, *dstate = (gradient if kept else None for gradient, kept in gradients)
    assert_results_close(run(case.but(dy=dy, dstate=tuple(dstate)), target), expected, case)


@everywhere
def test_the_middle_of_three_bidirectional_layers(target):
    """Against three single layers, chained by hand."""
    case = random_case(precision=target.precision, num_layers=3, bidirectional=True)
    exact, results = widened(case), run(case, target)
    x, dy, tapes = exact.x, exact.dy, []
    for layer in range(3):
        w = cuprnn.init("lstm", x.shape[2], 24, bidirectional=True, dtype="float64")
        for name in w:
            w[name] = exact.w[name.replace("_l0", f"_l{layer}")]
        x, _, tape = cuprnn.forward(w, x, [part[2 * layer :][:2] for part in exact.state])
        tapes.append(tape)
    for layer in (2, 1, 0):
        dw, dy, _ = cuprnn.backward(tapes[layer], dy, [part[2 * layer :][:2] for part in exact.dstate])
        for name in dw:
            assert_close(results[f"dw.{name.replace('_l0', f'_l{layer}')}"], dw[name], case.precision, name)


def test_backward_with_frozen_weights_and_read_only_arrays():
    case = random_case(**DEEP).to(CPU)
    expected = run(case, CPU)
    for array in (case.w.flat, case.x, case.dy, *case.state, *case.dstate):
        array.flags.writeable = False
    results = named(*train(case, need=("x", "state")))
    assert_same_bits(results, {name: value for name, value in expected.items() if name[:2] != "dw"})


@everywhere
def test_dropout_with_one_layer_warns_and_does_nothing(target):
    case = random_case(precision=target.precision).to(target)
    with pytest.warns(UserWarning, match="num_layers=1") as caught:
        y = cuprnn.forward(case.w, case.x, case.state, dropout=0.5, **case.options)[0]
    assert caught[0].filename == __file__
    assert_same_bits(y, forward(case)[0])


@on_gpu
def test_arrays_on_a_gpu_that_is_not_the_current_one(target):
    import cupy

    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs a second GPU")
    case = random_case(precision="float32", lengths=LENGTHS, dropout=0.3, **DEEP)
    with cupy.cuda.Device(1):
        moved = case.to(target)
    with cupy.cuda.Device(0):
        y, state, dw, dx, dstate = train(moved)
        assert cupy.cuda.runtime.getDevice() == 0
    assert {array.device.id for array in (y, *state, dw.flat, dx, *dstate)} == {1}
    with cupy.cuda.Device(1):
        assert_results_close(named(y, state, dw, dx, dstate), run(widened(case), CPU), case)


@on_gpu
def test_backward_finds_its_own_workspace(target):
    """A wide input makes the weight gradient the larger job, and no cache is left from forward."""
    case = random_case(precision="float32", input_size=2000, steps=30, size=16)
    moved = case.to(target)
    y, state, tape = forward(moved)
    cuprnn.clear_cache()
    results = named(y, state, *cuprnn.backward(tape, moved.dy, moved.dstate))
    assert_results_close(results, run(widened(case), CPU), case)


@on(CUDNN, FUSED)
def test_ragged_or_float64_input_after_a_shape_that_suits_a_persistent_kernel(target):
    case = random_case(precision="float32", steps=100, size=8, input_size=64, hidden_size=64)
    check(case, target)
    check(case.but(lengths=np.arange(8) * 13 + 9), target)
    exact = widened(case)
    moved = exact.to(target)
    assert_close(cuprnn.infer(moved.w, moved.x, moved.state)[0], infer(exact.to(CPU))[0], "float64")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_weights_that_cannot_fit_are_refused_with_their_size(device):
    # In a hundred layers, since some hosts have the 402 GiB that one takes.
    num_layers, size = (100, r"110\.\d TiB") if device == "cpu" else (1, r"401\.8 GiB")
    with pytest.raises(cuprnn.OutOfMemory, match=size):
        cuprnn.init("lstm", 7040, 112_640, bidirectional=True, num_layers=num_layers, device=device)


@on(CPU, COMPILED_CPU)
def test_a_bias_gradient_over_many_equal_rows_keeps_its_digits(target):
    case = random_case("rnn_tanh", precision="float32", input_size=1, hidden_size=4, steps=1000, size=256)
    case = case.mapped(np.ones_like)
    results, exact = run(case, target), run(widened(case), CPU)
    for name in ("dw.bias_ih_l0", "dw.bias_hh_l0"):
        assert_close(results[name], exact[name], "float32", name)
