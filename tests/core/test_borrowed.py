"""What is written to between forward and backward either does no harm or is noticed."""

from types import SimpleNamespace

import numpy as np
import pytest

import cuprnn
from cuprnn import backends
from cuprnn._core import choice
from cuprnn._errors import Unavailable
from tests.support import (
    COMPILED_CPU,
    CPU,
    CUDNN,
    FUSED,
    assert_results_close,
    assert_same_bits,
    everywhere,
    forward,
    host,
    named,
    on,
    random_case,
    run,
    widened,
)

SIZES = {"small": {}, "large": {"input_size": 301, "hidden_size": 64, "steps": 9, "size": 7}}


def gradients(tape, case, **options):
    return named(None, None, *cuprnn.backward(tape, case.dy, case.dstate, **options))


def assert_noticed(tape, case, name):
    """At once on the CPU. A GPU gives NaN, and the error at the next call."""
    with pytest.raises(cuprnn.Error, match=f"{name} was written to"):
        found = gradients(tape, case)
        assert case.w.device != "cpu" and all(np.isnan(each).all() for each in found.values())
        cuprnn.infer(case.w, case.x)
    assert np.isfinite(host(cuprnn.infer(case.w, case.x)[0])).all()


def swap_two_sequences(case):
    case.x[:, :2] = case.x[:, 1::-1].copy()


WRITES = {
    "an update": ("w", lambda case: case.w.flat.__imul__(case.w.dtype.type(0.5))),
    "one matrix": ("w", lambda case: case.w["weight_hh_l0"].fill(0)),
    "one bias": ("w", lambda case: case.w["bias_ih_l0"][3:4].fill(2)),
    "a refill": ("x", lambda case: case.x.fill(1)),
    "the first step": ("x", lambda case: case.x[0].fill(1)),
    "the last element": ("x", lambda case: case.x[-1, -1, -1:].fill(9)),
    "a shuffle": ("x", swap_two_sequences),
}


@on(COMPILED_CPU, FUSED)
@pytest.mark.parametrize(("size", "precision"), [("small", "float16"), ("large", "float32")])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_w_or_x_is_noticed(write, size, precision, target):
    case = random_case(precision=precision, **SIZES[size]).to(target)
    tape, (name, change) = forward(case)[2], WRITES[write]
    change(case)
    assert_noticed(tape, case, name)


def test_a_noticed_write_leaves_into_as_it_was():
    case = random_case().to(CPU)
    tape, total = forward(case)[2], case.w.copy()
    case.x.fill(1)
    with pytest.raises(cuprnn.Error, match="give forward a copy"):
        gradients(tape, case, into=total)
    assert_same_bits(total.flat, case.w.flat)


@everywhere
@pytest.mark.parametrize("steps", [1, 7])
@pytest.mark.parametrize("ragged", [False, True])
def test_y_the_states_and_the_flags_may_be_written_to(ragged, steps, target):
    options = {} if target is CUDNN else {"mask": True, "reset": True}
    options |= {"lengths": np.array([1, steps, 0, 1, steps])} if ragged else {}
    case = random_case(precision=target.precision, steps=steps, **options).to(target)
    expected = gradients(forward(case)[2], case)
    y, final, tape = forward(case)
    for array in (y, *final, *map(case.options.get, options), *case.state * (target is not CUDNN)):
        array.fill(1)
    assert_same_bits(gradients(tape, case), expected)


@on(CUDNN)
def test_cudnn_reads_the_initial_state_again(target):
    case = random_case(precision="float32").to(target)
    tape = forward(case)[2]
    case.state.c.fill(1)
    assert_noticed(tape, case, "the initial state, mask or reset")


@pytest.fixture
def failing_backward(target, monkeypatch):
    def fail(*_):
        raise Unavailable("it did not compile")

    def prepare(task, signature, bucket):
        if signature.backward:
            return SimpleNamespace(backend=target.backend, run=fail)
        return sound(task, signature, bucket)

    cuprnn.clear_cache()
    sound = backends.get(target.backend).prepare
    monkeypatch.setattr(backends.get(target.backend), "prepare", prepare)
    monkeypatch.setattr(choice, "_ruled_out", {})
    yield
    cuprnn.clear_cache()


@on(COMPILED_CPU, FUSED)
@pytest.mark.usefixtures("failing_backward")
@pytest.mark.filterwarnings("ignore:cuprnn is running the slow reference")
class TestWhereBackwardCannotRun:
    @pytest.mark.parametrize("options", [{}, {"mask": True, "reset": True, "zoneout": 0.2}], ids=str)
    @pytest.mark.parametrize("packed", [False, True])
    def test_another_back_end_takes_over(self, packed, options, target):
        case = random_case(precision="float32", num_layers=2, dropout=0.3, lengths=[3, 7, 1, 2, 5], **options)
        case = case.packed() if packed else case
        moved, expected = case.to(target).but(backend="auto"), run(widened(case), CPU)
        calls = [cuprnn.forward(moved.w, moved.x, moved.state, **moved.options) for _ in range(2)]
        for y, state, tape in calls:
            assert tape.backend == target.backend
            assert_results_close(named(y, state) | gradients(tape, moved), expected, case)
        assert cuprnn.forward(moved.w, moved.x, moved.state, **moved.options)[2].backend != target.backend

    def test_a_named_one_raises(self, target):
        case = random_case(precision="float32").to(target)
        with pytest.raises(cuprnn.Error, match="did not compile"):
            gradients(forward(case)[2], case)

    def test_a_write_to_the_flags_is_then_noticed(self, target):
        case = random_case(precision="float32", reset=True).to(target).but(backend="auto")
        tape = cuprnn.forward(case.w, case.x, case.state, **case.options)[2]
        case.options["reset"].fill(False)
        assert_noticed(tape, case, "the initial state, mask or reset")


@on(CPU, FUSED)
def test_a_reused_one_hot_buffer_is_noticed(target):
    case = random_case("gru", precision="float32", input_size=5_000, hidden_size=2, steps=5, size=4).to(
        target
    )
    for word in range(1000, 1010):
        case.x.fill(0)
        case.x[..., word] = 1
        tape = forward(case)[2]
        assert np.isfinite(gradients(tape, case, retain=True)["dx"]).all()
        case.x[..., word], case.x[..., word + 1] = 0, 1
        assert_noticed(tape, case, "x")
