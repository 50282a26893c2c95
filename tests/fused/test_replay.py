"""Repeated calls are replayed from CUDA graphs, and nobody can tell but by the time."""

import threading

import pytest

import cuprnn
from cuprnn.backends.fused import replay
from tests.support import FUSED, assert_same_bits, named, random_case, train

pytestmark = pytest.mark.gpu

SETTINGS = [
    {"precision": "float16", "hidden_size": 256, "input_size": 64, "num_layers": 2},
    {"precision": "float32", "hidden_size": 600, "size": 40, "bidirectional": True},
    {"precision": "float32", "lengths": [3, 7, 0, 1, 5], "mask": True, "zoneout": 0.3},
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
