"""Steps with tensors, against the reference. `core/test_tensors.py` has their options and precisions."""

import signal
import threading

import numpy as np
import pytest

import cuprnn
from cuprnn._compiler.options import Switches
from cuprnn._compiler.scan import Scan
from cuprnn._steps import step_of
from cuprnn.backends import jit
from cuprnn.backends.cpu import division, rewrites, runtime, scan, slices
from cuprnn.backends.cpu.native import scan_kernel
from cuprnn.backends.cpu.scan_plan import Backward, ScanPlan
from tests.cells.tensors import JUMPY, TENSOR_CELLS, Problem, RandomTensors
from tests.cells.zoo import DENSE, ZOO, Written
from tests.core.test_pitfalls import poisoned_memory
from tests.core.test_tensors import case_of
from tests.support import COMPILED_CPU, assert_close, assert_same_bits, check, random_case, run

slow = pytest.mark.slow
OPTIONS = {"lengths": [3, 4, 0], "mask": True, "reset": True, "zoneout": 0.2, "learned_state": True}


class Driven(cuprnn.Cell):
    """Its tensor has an axis for x, which is empty if x is."""

    def parameters(self, inputs, hidden):
        return {"F": (hidden, inputs, hidden), "b": (hidden,)}

    def step(self, w, x, h):
        return np.tanh(h + w["b"] + np.einsum("oih,bh,bi->bo", w["F"], h, x))


@pytest.fixture
def as_scan(fresh, monkeypatch):
    monkeypatch.setattr(rewrites, "_has_many_pieces", lambda spec: True)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "sampler" else slow) for name in TENSOR_CELLS]
)
def test_cells(name):
    settings = OPTIONS if name in JUMPY else {}
    problem = Problem(TENSOR_CELLS[name], "float64" if name in JUMPY else "float32", **settings)
    with poisoned_memory(COMPILED_CPU):
        problem.check(COMPILED_CPU)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 4))])
def test_random_steps(seed):
    """The sizes make whole vectors, rests, and parts that end within a vector."""
    cell = RandomTensors(seed, 3, sizes=(1, 3, 4, 8, 19, 32), most=1200, jumps=True)
    Problem(cell).check(COMPILED_CPU)


@pytest.mark.parametrize("settings", [{}, pytest.param(OPTIONS | {"bidirectional": True}, marks=slow)])
def test_a_look_up_in_a_sequences_own_table_adds_only_where_it_read(settings):
    class Shuffled(cuprnn.Cell):
        parameters, given = (lambda _, inputs, hidden: {"W": (hidden, inputs)}), (lambda *_: {"m": ("S", 3)})

        def step(self, w, x, h, *, m):
            order, a = np.arange(70) * 6 % 70, x @ w["W"].T
            read = np.take_along_axis(m, (h[:, :, None] > 0) * 2 + h[:, :3].argmax(1)[:, None, None], 1)
            return np.tanh(h[:, order] + a[:, order] * read.mean((1, 2))[:, None] + m[:, -1, :1])

    problem = Problem(Shuffled(), hidden_size=70, **settings)
    with poisoned_memory(COMPILED_CPU):
        problem.check(COMPILED_CPU)
    plan = ScanPlan(Scan(problem.step, Switches(training=True)), 8, Backward(False, (False,), frozenset()))
    assert "scatter" in {nest.combine for nest in plan.phases["body"]}


def test_a_parameter_with_an_empty_axis():
    Problem(Driven(), input_size=0).check(COMPILED_CPU)


@pytest.mark.parametrize(("parts", "team"), [(2, 2), pytest.param(1, 3, marks=slow)])
def test_shares_teams_and_long_phases(parts, team, fresh, monkeypatch):
    def divide(plan, bucket, task, *_):
        alone, threads = division.divide_scan(plan, bucket, task, 1, False), 2 * parts * team
        return alone._replace(group=2, is_cut=True, threads=threads, parts=parts, team=team)

    monkeypatch.setattr(scan, "divide_scan", divide)
    monkeypatch.setattr(division, "_TURN", 1)
    monkeypatch.setattr(scan_kernel, "_PRODUCT_AT_ONCE", 20_000)
    monkeypatch.setattr(scan_kernel, "LEAST_SHARED_WORK", 1)
    sizes = {"steps": 70, "size": 7, "lengths": [3, 70, 0, 1, 66, 5, 5], "hidden_size": 37, "named_size": 21}
    case = case_of("attention", bidirectional=True, **sizes)
    with poisoned_memory(COMPILED_CPU):
        assert_same_bits(check(case, COMPILED_CPU), run(case, COMPILED_CPU))


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="it signals the main thread")
@pytest.mark.parametrize("phase", ["before", "body"])
def test_ctrl_c_stops_any_phase_and_the_next_call_is_right(phase, monkeypatch):
    """One row has 10¹⁴ terms, and so would outlast the test run."""

    class Endless(cuprnn.Cell):
        parameters, given = (lambda *_: {}), (lambda *_: {"m": ("S",)})

        def step(self, w, x, h, *, m):
            a = x if phase == "before" else x + h
            return np.sin((a * m)[:, None] + m[:, :, None]).max(1).mean(1, keepdims=True)

    def interrupted(function):
        def call(*words):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            native(function)(*words)

        return call

    def infer(steps, size, backend="cpu"):
        x, m = np.ones((steps, 1, 1), "float32"), np.arange(size, dtype="float32")
        return cuprnn.infer(w, x, given={"m": m}, backend=backend)[0]

    w, native = cuprnn.init(Endless(), 1, 1), runtime.RUN
    monkeypatch.setattr(runtime, "RUN", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            infer(2, 10**7)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_close(infer(3, 5), infer(3, 5, "reference"), "float32")


@pytest.mark.parametrize(("hidden", "size", "way"), [(64, 64, "sequences"), (1024, 1, "units")])
def test_threads_take_sequences_unless_there_are_too_few(hidden, size, way, as_scan, monkeypatch):
    monkeypatch.setattr(runtime, "allowed_threads", lambda: 4)
    w, x = cuprnn.init("rnn_tanh", 8, hidden), np.zeros((200, size, 8), "float32")
    assert cuprnn.explain(w, x).how.endswith(f"scan in {jit.host().instructions} on 4 threads, over {way}")


def test_a_new_named_size_compiles_nothing(monkeypatch):
    check(case_of("attention", named_size=4), COMPILED_CPU)
    monkeypatch.setattr(jit, "Code", None)
    check(case_of("attention", named_size=35), COMPILED_CPU)


def test_code_does_not_grow_with_the_sizes():
    def lines(hidden):
        step = step_of(cuprnn.init(TENSOR_CELLS["fast_weights"], 5, hidden).spec, 0)
        return scan_kernel.Writer(ScanPlan(Scan(step, Switches()), 4, None), jit.host()).text.count("\n")

    assert lines(1024) < 1.1 * lines(128)


def test_an_ensemble_in_slices_shares_its_given_values(fresh, monkeypatch):
    monkeypatch.setattr(slices, "MOST_MEMBERS", 2)
    check(case_of("attention", ensemble=3), COMPILED_CPU)


@slow
@pytest.mark.parametrize("cell", ["lstm", ZOO["noisy"]], ids=str)
def test_steps_of_matrices(cell, as_scan):
    check(random_case(cell, hidden_size=21, size=3, steps=4, recurrent_dropout=0.3, **OPTIONS), COMPILED_CPU)


@slow
def test_long_sums_of_equal_terms_keep_their_digits(as_scan):
    """These gradients are sums that the loop carries."""

    def step(w, x, h):
        return w["b"] * h + x @ w["W"].T

    sizes = {"input_size": 1, "hidden_size": 4, "steps": 8000, "size": 2}
    case = random_case(Written(step, DENSE), precision="float32", **sizes)
    case.w["b_l0"] = np.full(4, 0.3)
    check(case.but(x=np.ones_like(case.x), dy=np.ones_like(case.dy)), COMPILED_CPU)
