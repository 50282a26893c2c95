"""All that lies above cuDNN's three calls, against the reference. No GPU is needed."""

import numpy as np
import pytest

import cuprnn
from cuprnn import _arrays, _cache
from cuprnn.backends.batch import full_batch
from cuprnn.backends.cudnn import BACKEND, call, descriptors, tuning
from cuprnn.backends.cudnn.descriptors import Algorithm
from cuprnn.backends.interface import Saved, Scalars, Signature
from cuprnn.backends.memory import memory_on
from tests import support
from tests.cudnn import stand_in
from tests.support import CPU, Target, assert_results_close, assert_same_bits, check, named, run, widened

STAND_IN = Target("cudnn", "cpu")
LENGTHS = [3, 7, 0, 1, 5]
ONE_WAY = [
    {},
    {"reverse": True, "dropout": 0.3, "learned_state": True},
    {"cell": "gru", "skip_input": True, "input_size": 6, "bias": "recurrent", "ensemble": 2},
]
STACKS = [
    *ONE_WAY,
    {"bidirectional": True, "proj_size": 3, "bias": "input", "learned_state": True},
    {"bidirectional": True, "merge": ("mul", "concat"), "ensemble": 2, "shared": False},
    {"cell": "rnn_tanh", "bidirectional": True, "merge": ("concat", "mean"), "output": "last"},
]


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    _cache.clear()
    own = stand_in.install(monkeypatch)
    monkeypatch.setattr(memory_on("cpu"), "empty", _arrays.cupy().empty)
    yield own
    _cache.clear()


def case_of(**settings):
    """Where the state is learned, only c is given."""
    case = support.random_case(**{"num_layers": 2, "input_size": 3, "hidden_size": 6} | settings)
    return case.but(state=cuprnn.State(None, case.state.c)) if settings.get("learned_state") else case


def calls(plans, name):
    return [each for each in plans.log if each.name == name]


@pytest.mark.parametrize("settings", STACKS)
@pytest.mark.parametrize(("lengths", "most_steps"), [(None, 100), (LENGTHS, 100), (LENGTHS, 3)])
def test_stacks_are_right_whole_and_in_pieces(monkeypatch, plans, settings, lengths, most_steps):
    monkeypatch.setattr(descriptors, "MAX_STEPS", most_steps)
    check(case_of(lengths=lengths, **settings), STAND_IN)
    assert calls(plans, "backward_weights")


def test_packed_sequences_are_right():
    check(case_of(lengths=[3, 7, 2, 1, 5], bidirectional=True).packed(), STAND_IN)


@pytest.mark.parametrize("settings", ONE_WAY)
@pytest.mark.parametrize("most_steps", [2, 100])
def test_truncation_is_right(monkeypatch, settings, most_steps):
    monkeypatch.setattr(descriptors, "MAX_STEPS", most_steps)
    check(case_of(lengths=LENGTHS, **settings), STAND_IN, truncate=3)


@pytest.mark.parametrize("settings", STACKS[:2])
@pytest.mark.parametrize("need", [("w",), ("x",), ("state",)])
def test_only_some_gradients_are_given_and_needed(settings, need):
    check(case_of(**settings).but(dy=None), STAND_IN, need=need)


@pytest.mark.parametrize("settings", [{}, *({"lengths": LENGTHS} | STACKS[n] for n in (1, 4))])
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("backend", ["cudnn", "auto"])
def test_the_half_types_are_right_and_under_auto_in_tf32(plans, settings, precision, backend):
    case = case_of(precision=precision, **settings)
    y, state, tape = cuprnn.forward(case.w, case.x, case.state, **case.options, backend=backend)
    results = named(y, state, *cuprnn.backward(tape, case.dy, case.dstate))
    assert_results_close(results, run(widened(case), CPU), case)
    expected = ("float32", True) if backend == "auto" else (precision, False)
    assert {(each.plan.net.dtype.name, each.plan.net.tf32) for each in plans.log} == {expected}


@pytest.mark.parametrize("settings", STACKS[:2])
@pytest.mark.parametrize(("precision", "scale"), [("float32", 1), ("float32", -0.5), ("float16", 1)])
def test_into_receives_the_scaled_gradient(settings, precision, scale):
    case = case_of(precision=precision, **settings)
    gradient, into = support.train(widened(case).to(CPU))[2].flat, case.w.to(dtype="float32").copy()
    support.train(case.to(STAND_IN), into=into, scale=scale)
    support.assert_close(into.flat, support.host(case.w.flat) + scale * gradient, precision)


@pytest.mark.parametrize("settings", [STACKS[0], STACKS[4]])
def test_a_retained_tape_serves_again_although_y_has_changed(settings):
    case = case_of(**settings).to(STAND_IN)
    y, _, tape = support.forward(case)
    first = named(None, None, *cuprnn.backward(tape, case.dy, case.dstate, retain=True))
    y[...] = np.nan
    assert_same_bits(named(None, None, *cuprnn.backward(tape, case.dy, case.dstate)), first)


@pytest.mark.parametrize("settings", STACKS)
@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_with_only_the_tape_forward_runs_again(plans, settings, lengths):
    case = case_of(lengths=lengths, **settings).to(STAND_IN)
    y, state, tape = support.forward(case)
    record, once = tape._open(), len(plans.log)
    record.saved = Saved("", record.saved.buffers[:1])
    assert_results_close(named(y, state, *cuprnn.backward(tape, case.dy, case.dstate)), run(case, CPU), case)
    assert len(calls(plans, "forward")) == 2 * once


@pytest.mark.parametrize("apart", [False, True])
def test_float32_parameters_serve_a_half_task_also_one_by_one(apart):
    case = case_of(precision="float16").to(STAND_IN).but(state=None)
    wide, (y, state) = case.w.to(dtype="float32"), support.infer(case)
    parameters = {f"w.{name}": wide[name] for name in wide} if apart else {"w": wide.flat}
    results = dict(zip(("y", "final[0]", "final[1]"), map(np.zeros_like, (y, *state)), strict=True))
    buffers, batch = {**parameters, "x": case.x, **results}, full_batch(*y.shape[:2])
    signature = Signature(tuple(buffers), wide_w=True)
    executable = BACKEND.prepare(support.task_of(case, "infer"), signature, batch.bucket)
    executable.run(memory_on("cpu"), batch, list(buffers.values()), Scalars(), None)
    assert_same_bits(named(results["y"], list(results.values())[1:]), named(y, state))


def test_a_plain_stack_is_one_call_in_the_callers_buffers(plans):
    case = case_of().to(STAND_IN)
    _, _, dw, dx, _ = support.train(case)
    y, _ = support.infer(case)
    for each, result in zip(plans.log[1:], (dx, dw.flat, y), strict=True):
        assert np.shares_memory(each.result, result)
    assert support.forward(case)[2]._open().saved.buffers[0].nbytes == 0


@pytest.mark.parametrize("refused", ["forward", "backward_data", "backward_weights"])
def test_a_refused_algorithm_falls_back_for_good(monkeypatch, plans, refused):
    monkeypatch.setattr(tuning, "fastest", lambda *_: Algorithm.PERSIST_STATIC)
    plans.refuses, case = refused, case_of()
    check(case, STAND_IN)
    plans.log.clear()
    support.train(case.to(STAND_IN))
    assert [each.plan.algorithm for each in plans.log] == [Algorithm.STANDARD] * 3


def test_a_plan_made_under_capture_is_kept_but_not_cached(monkeypatch, plans):
    monkeypatch.setattr(call, "_in_graphs", set())
    for is_capturing in (True, False, True):
        _arrays.cupy().is_capturing = is_capturing
        support.infer(case_of().to(STAND_IN))
    first, second, third = (each.plan for each in plans.log)
    assert first is not second is third and call._in_graphs == {first, second}


def test_the_caches_stay_bounded_as_lengths_change(monkeypatch, plans):
    monkeypatch.setattr(plans, "forward", lambda *_: None)
    w, x, counts = cuprnn.init("gru", 1, 1), np.zeros((31, 2, 1), "float32"), []
    for first in range(17, 32):
        for second in range(1, 31):
            cuprnn.infer(w, x, lengths=[first, second], backend="cudnn")
        counts.append(_cache.count("cuprnn.backends.cudnn"))
    assert counts[0] < counts[-2] == counts[-1]
