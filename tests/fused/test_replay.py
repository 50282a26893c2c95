"""Repeated calls are replayed from CUDA graphs, and nobody can tell but by the time."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cuprnn
from cuprnn.backends.fused import replay
from cuprnn.backends.fused.program import backward_for
from tests.support import FUSED, assert_same_bits, forward, infer, named, random_case, train

pytestmark = pytest.mark.gpu

SETTINGS = [
    {"precision": "float16", "hidden_size": 256, "input_size": 64, "num_layers": 2},
    {"precision": "float32", "hidden_size": 600, "size": 40, "bidirectional": True},
    {"precision": "float32", "lengths": [3, 7, 0, 1, 5], "mask": True, "zoneout": 0.3},
    {"precision": "bfloat16", "hidden_size": 128, "num_layers": 3, "steps": 400, "dropout": 0.2},  # in waves
]


@pytest.fixture
def captures(monkeypatch):
    """What each capture gave."""
    made, capture = [], replay._capture
    monkeypatch.setattr(replay, "_capture", lambda *arguments: made.append(capture(*arguments)) or made[-1])
    monkeypatch.delenv("CUPRNN_GRAPHS", raising=False)
    cuprnn.clear_cache()
    return made


def results_of_a_loop(settings):
    case, results = random_case(**settings).to(FUSED), []
    for turn in range(10):
        case.x[...] *= -0.9
        case.w.flat *= 0.95
        results.append(named(*train(case.but(seed=turn))))
    return results


@pytest.mark.parametrize("settings", SETTINGS)
def test_replays_follow_new_inputs_weights_and_seeds(captures, monkeypatch, settings):
    with monkeypatch.context() as patch:
        patch.setenv("CUPRNN_GRAPHS", "0")
        expected = results_of_a_loop(settings)
    assert not captures
    monkeypatch.setattr(replay, "_may_capture", lambda: True)  # the test runner may have threads
    for actual, launched_one_by_one in zip(results_of_a_loop(settings), expected, strict=True):
        assert_same_bits(actual, launched_one_by_one)
    assert len(captures) >= 2
    assert None not in captures


def test_a_backward_on_another_thread_is_captured_by_the_one_that_may(captures, monkeypatch):
    own = threading.get_ident()
    monkeypatch.setattr(replay, "_may_capture", lambda: threading.get_ident() == own)
    case, results = random_case(**SETTINGS[0]).to(FUSED), []
    with ThreadPoolExecutor(1) as other:
        for _ in range(10):
            y, state, tape = forward(case)
            tape_program = tape._record.saved.program
            results.append(named(y, state, *other.submit(cuprnn.backward, tape, case.dy).result()))
            del y, state
    script = backward_for(tape_program, False, (False, False), True, True, True, True, 2, False, 1.0)
    assert script.graphs
    assert None not in captures
    assert_same_bits(results[-1], results[0])


def test_a_loop_that_moves_to_other_arrays_is_replayed_again(captures, monkeypatch):
    monkeypatch.setattr(replay, "_may_capture", lambda: True)
    case = random_case(**SETTINGS[0]).to(FUSED)
    expected = named(*infer(case))
    moved = [case.but(x=case.x.copy()) for _ in range(2 * replay._MOST_GRAPHS)]
    for each in moved:
        for _ in range(8 * replay._SIGHTINGS_TO_DISPLACE):  # the pool may rotate its blocks
            infer(each)
        assert captures
        assert None not in captures
        assert_same_bits(named(*infer(each)), expected)
        captures.clear()  # or it would keep the displaced graphs alive


def test_nothing_is_captured_beside_a_working_thread(captures):
    done = threading.Event()
    worker = threading.Thread(target=done.wait, daemon=False)
    worker.start()
    try:
        results_of_a_loop(SETTINGS[0])
    finally:
        done.set()
        worker.join()
    assert not captures
