"""Calls at the edges of what the guard and the prepared calls serve."""

import gc
import weakref

import numpy as np
import pytest

import cuprnn
from cuprnn._core.operator import operator_for
from cuprnn.backends.batch import full_batch
from cuprnn.backends.cpu import slices
from cuprnn.backends.interface import Signature
from cuprnn.backends.memory import memory_on
from tests.fused.conftest import HOST, host_gpu  # noqa: F401
from tests.support import (
    COMPILED_CPU,
    CPU,
    assert_close,
    assert_same_bits,
    check,
    named,
    on,
    random_case,
    run,
    train,
)

on_the_host = on(CPU, COMPILED_CPU)


class Bare(cuprnn.Cell):
    states = ("h",)

    def parameters(self, inputs, hidden):
        return {}

    def step(self, w, x, h):
        return np.tanh(x + h)


class Renamed(Bare):
    states = ("g",)


@on_the_host
def test_a_read_only_into_is_refused_and_the_tape_survives(target):
    case = random_case().to(target)
    flat = np.zeros_like(case.w.flat)
    flat.flags.writeable = False
    _, _, tape = cuprnn.forward(case.w, case.x, **case.options)
    with pytest.raises(ValueError, match="into is read-only"):
        cuprnn.backward(tape, case.dy, into=cuprnn.Weights(case.w.spec, flat))
    assert not flat.any() and cuprnn.backward(tape, case.dy)[0].flat.any()


@on_the_host
def test_no_cache_keeps_a_callers_array(target):
    case = random_case(lengths=[3, 7, 0, 1, 5], mask=True, num_layers=2, dropout=0.2).to(target)
    packed = case.packed()
    results = [train(each) for each in (case, packed, case)]
    arrays = case.w.flat, case.x, case.dy, *case.state, case.options["mask"], packed.x.data, results[0][0]
    alive = list(map(weakref.ref, arrays))
    del case, packed, results, arrays
    gc.collect()
    assert not any(each() is not None for each in alive)


@on_the_host
def test_cells_that_differ_only_in_their_states_names_share_no_call(target):
    x = np.ones((2, 1, 3), "float32")
    for cell in (Bare(), Renamed(), Bare()):
        assert cuprnn.infer(cuprnn.init(cell, 3, 3), x, backend=target.backend)[1]._fields == cell.states


@on_the_host
def test_a_tape_outlives_clear_cache(target):
    case = random_case(lengths=[3, 7, 0, 1, 5], num_layers=2, dropout=0.2).to(target)
    y, state, tape = cuprnn.forward(case.w, case.x, case.state, **case.options)
    cuprnn.clear_cache()
    assert_same_bits(named(y, state, *cuprnn.backward(tape, case.dy, case.dstate)), run(case, target))


@pytest.mark.parametrize(
    "settings",
    [
        {"lengths": [3, 7, 0, 1, 5], "dropout": 0.3, "zoneout": 0.2, "mask": True, "learned_state": True},
        {"shared": False, "reset": True, "recurrent_dropout": 0.3, "bidirectional": True},
        {"precision": "float16"},
    ],
)
def test_the_cpu_takes_a_large_ensemble_in_slices(monkeypatch, settings):
    counts, run_slices = [], slices.InSlices._run
    monkeypatch.setattr(slices, "MOST_MEMBERS", 3)
    monkeypatch.setattr(slices.InSlices, "_run", lambda *call: counts.append(1) or run_slices(*call))
    case = random_case("gru", ensemble=7, num_layers=2, hidden_size=5, **{"precision": "float32"} | settings)
    cuprnn.clear_cache()
    check(case, COMPILED_CPU)
    found, wanted = (cuprnn.trace(case.w, case.x, backend=name).gates for name in ("cpu", "reference"))
    cuprnn.clear_cache()
    assert_close(found, wanted, case.precision)
    assert len(counts) == 4


@pytest.mark.slow
@pytest.mark.usefixtures("host_gpu")
def test_fused_takes_a_truncation_that_no_word_holds():
    case = random_case("rnn_tanh", precision="float32", hidden_size=8)
    assert_same_bits(run(case, HOST, truncate=2**70, scale=2.0), run(case, HOST, scale=2.0))


@pytest.mark.slow
@pytest.mark.usefixtures("host_gpu")
def test_fused_takes_a_call_whose_only_rows_are_x():
    """There is no w, dy, dw or dx."""
    spec, memory, batch = cuprnn.Spec(Bare(), 8, 8), memory_on("cpu"), full_batch(3, 2)
    x, ones, found = np.full((3, 2, 8), 0.1, "float32"), np.ones((1, 2, 8), "float32"), {}
    for backend in ("fused", "reference"):
        operator = operator_for(spec, x.dtype, "cpu", "train", backend=backend)
        y, final, found[backend] = np.empty_like(x), np.empty_like(ones), np.empty_like(ones)
        forward = operator.prepare(Signature(("x", "y", "final[0]")))
        backward = operator.prepare(Signature(("x", "dfinal[0]", "dinitial[0]"), backward=True))
        saved = forward.forward(memory, batch, [x, y, final], operator.scalars)
        backward.backward(memory, batch, [x, ones, found[backend]], operator.scalars, saved)
    assert_close(found["fused"], found["reference"], "float32")
