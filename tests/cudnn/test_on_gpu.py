"""What is particular to this back end: its weights, algorithms, pieces, caches and handles."""

import threading

import numpy as np
import pytest

import cuprnn
from cuprnn.backends.cudnn import descriptors, library, tuning
from cuprnn.backends.cudnn.descriptors import Algorithm
from cuprnn.backends.cudnn.part import part_of
from cuprnn.backends.cudnn.plan import Plan
from tests import support
from tests.support import (
    CELLS,
    CPU,
    CUDNN,
    assert_close,
    assert_results_close,
    assert_same_bits,
    check,
    dtype_of,
    named,
    random_case,
    run,
    train,
    widened,
)

pytestmark = pytest.mark.gpu

LENGTHS = [3, 7, 0, 1, 5]
PERSISTENT = [Algorithm.PERSIST_STATIC, Algorithm.PERSIST_STATIC_SMALL_H]
STACKS = [
    {"num_layers": 2},
    {"num_layers": 2, "reverse": True, "dropout": 0.3},
    {"num_layers": 2, "bidirectional": True, "merge": ("mul", "concat")},
    {"num_layers": 2, "bidirectional": True, "proj_size": 7, "bias": "input", "learned_state": True},
    {"cell": "gru", "skip_input": True, "input_size": 24, "bias": "recurrent", "num_layers": 2},
]


@pytest.fixture(autouse=True)
def fresh_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPRNN_CACHE_DIR", str(tmp_path))
    cuprnn.clear_cache()
    yield
    cuprnn.clear_cache()


@pytest.fixture
def timings(monkeypatch):
    """The arguments of each timing of the algorithms."""
    seen, measure = [], tuning._measure
    monkeypatch.setattr(tuning, "_measure", lambda *arguments: seen.append(arguments) or measure(*arguments))
    return seen


def prefer(monkeypatch, algorithm):
    monkeypatch.setattr(tuning, "fastest", lambda *_: algorithm)


def algorithm_that_runs(case):
    return support.forward(case.to(CUDNN))[2]._open().saved.note[0, 0][0].plan.algorithm


@pytest.mark.parametrize("precision", ["float64", "float32", "float16", "bfloat16"])
def test_plain_weights_are_not_copied(precision):
    variants = [(cell, {}) for cell in CELLS] + [("lstm", {"proj_size": 8})]
    for cell, extra in variants:
        w = cuprnn.init(
            cell, 16, 24, num_layers=3, bidirectional=True, dtype=precision, device="cuda", **extra
        )
        assert part_of(w.spec, w.dtype, False, None, None).space.weights(w.flat, w.dtype) is w.flat, w.spec


@pytest.mark.parametrize("algorithm", list(Algorithm))
@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn_tanh"])
def test_each_algorithm_is_right(monkeypatch, algorithm, precision, cell):
    prefer(monkeypatch, algorithm)
    case = random_case(cell, precision=precision, input_size=128, hidden_size=128, size=8, num_layers=2)
    if algorithm_that_runs(case) is not algorithm:
        pytest.skip(f"cuDNN refuses {algorithm.name} for this on this GPU")
    check(case, CUDNN)


@pytest.mark.parametrize("algorithm", PERSISTENT)
@pytest.mark.parametrize("settings", [{"lengths": LENGTHS}, {"precision": "float64"}, {"proj_size": 8}])
def test_a_refused_algorithm_falls_back(monkeypatch, algorithm, settings):
    prefer(monkeypatch, algorithm)
    case = random_case(**{"precision": "float32"} | settings)
    check(case, CUDNN)
    assert algorithm_that_runs(case) is Algorithm.STANDARD


def test_timing_is_not_repeated_for_a_new_length_or_after_the_caches_are_cleared(timings):
    for steps in (7, 1, 30):
        support.forward(random_case(precision="float16", steps=steps).to(CUDNN))
    assert len(timings) == 1
    case = random_case(precision="float16")
    first = run(case, CUDNN)
    cuprnn.clear_cache()
    assert cuprnn.memory_info().cache_entries["cudnn"] == 0
    assert_same_bits(run(case, CUDNN), first)
    assert len(timings) == 1


def test_nothing_is_timed_under_graph_capture(timings, monkeypatch):
    import cupy

    case = random_case(precision="float32").to(CUDNN)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with monkeypatch.context() as patch:
            prefer(patch, Algorithm.STANDARD)
            expected = named(*support.train(case))
        cuprnn.clear_cache()
        stream.begin_capture()
        try:
            results = support.train(case)
        finally:
            graph = stream.end_capture()
        graph.launch(stream)
        support.assert_results_close(named(*results), expected, case)
    assert not timings


@pytest.mark.parametrize("settings", STACKS)
@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_sequences_cut_into_pieces_are_right(monkeypatch, settings, lengths):
    monkeypatch.setattr(descriptors, "MAX_STEPS", 3)
    check(random_case(lengths=lengths, **settings), CUDNN)


@pytest.mark.parametrize("settings", [each for each in STACKS if "bidirectional" not in each])
@pytest.mark.parametrize("most_steps", [2, 100])
def test_truncation_is_right_whole_and_in_pieces(monkeypatch, settings, most_steps):
    monkeypatch.setattr(descriptors, "MAX_STEPS", most_steps)
    check(random_case(lengths=LENGTHS, **settings), CUDNN, truncate=3)


def test_more_steps_than_one_call_takes_equal_two_calls():
    case = random_case("gru", steps=65_540, size=1, input_size=2, hidden_size=4, precision="float32").to(
        CUDNN
    )
    y, state = support.infer(case)
    y_first, middle = support.infer(case.but(x=case.x[:65_000]))
    y_last, end = support.infer(case.but(x=case.x[65_000:], state=middle))
    for actual, expected in ((y[:65_000], y_first), (y[65_000:], y_last), (state.h, end.h)):
        support.assert_close(actual, expected, "float32")


@pytest.mark.parametrize("settings", STACKS)
def test_every_backward_from_one_tape_gives_the_same_bits(settings):
    case = random_case(precision="float32", **settings).to(CUDNN)
    tape = support.forward(case)[2]
    first, *later = (
        named(None, None, *cuprnn.backward(tape, case.dy, case.dstate, retain=retain))
        for retain in (True, True, False)
    )
    for results in later:
        assert_same_bits(results, first)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_an_empty_sequence_keeps_every_bit_of_its_float32_c(precision):
    case = random_case(precision=precision, lengths=LENGTHS)
    results = check(case, CUDNN)
    assert_same_bits(results["c"][:, 2], case.state.c[:, 2])
    assert_same_bits(results["dc"][:, 2], case.dstate.c[:, 2])


@pytest.mark.parametrize("settings", STACKS[:4:3])
@pytest.mark.parametrize(
    ("precision", "into_dtype", "scale"),
    [
        ("float32", "float32", 1),
        ("float32", "float32", -0.5),
        ("float16", "float32", 0.25),
        ("float16", "float16", 1),
    ],
)
def test_into_receives_the_scaled_gradient(settings, precision, into_dtype, scale):
    case = random_case(precision=precision, **settings)
    gradient = support.train(support.widened(case).to(support.CPU))[2].flat
    into = case.w.to("cuda", into_dtype)
    support.train(case.to(CUDNN), into=into, scale=scale)
    support.assert_close(into.flat, support.host(case.w.flat) + scale * gradient, precision)


def test_arrays_at_odd_addresses_are_taken():
    import cupy

    def shifted(array):
        moved = cupy.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
        moved[...] = array
        return moved

    case = random_case(precision="float16", hidden_size=32).to(CUDNN)
    odd = case.mapped(shifted).but(w=cuprnn.Weights(case.w.spec, shifted(case.w.flat)))
    assert_same_bits(named(*support.train(odd)), named(*support.train(case)))


def test_float32_is_exact_unless_tf32_is_allowed():
    import cupy

    if int(cupy.cuda.Device().compute_capability) < 80:
        pytest.skip("this GPU has no TF32")
    case = random_case(precision="float32", input_size=256, hidden_size=256, size=64)
    exact = check(case, CUDNN)["y"]
    assert support.relative_error(run(case.but(tf32=True), CUDNN)["y"], exact) > support.TOLERANCES["float32"]


def test_the_estimate_of_memory_covers_what_cudnn_asks_for():
    case = random_case(precision="float16", steps=40, size=16, hidden_size=64, num_layers=2).to(CUDNN)
    net = part_of(case.w.spec, dtype_of("float16"), False, None, None).net
    plan = Plan(net, Algorithm.STANDARD, np.full(16, 40), train=True)
    explanation = cuprnn.explain(case.w, case.x, backend="cudnn")
    assert explanation.memory > plan.reserve_bytes + plan.work_bytes
    assert explanation.memory > explanation.inference_memory > 0


def test_each_thread_has_a_handle_that_a_later_thread_reuses():
    own, handles = library.handle(), []
    for _ in range(2):
        thread = threading.Thread(target=lambda: handles.append(library.handle()))
        thread.start()
        thread.join()
    assert handles[0] == handles[1] != own


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_layers": 2, "bidirectional": True, "merge": "mul", "dropout": 0.3, "lengths": [3, 7, 0, 1, 5]},
        {"ensemble": 2, "learned_state": True, "proj_size": 8, "output": "last"},
    ],
    ids=["plain", "layer by layer", "ensemble"],
)
def test_under_auto_the_half_types_are_right_in_tf32(settings, precision, auto_takes_cudnn):
    case = random_case(precision=precision, **settings)
    moved = case.to(CUDNN).but(backend="auto")
    y, state, tape = cuprnn.forward(moved.w, moved.x, moved.state, **moved.options)
    assert tape.backend == "cudnn" and y.dtype == state.h.dtype == case.w.dtype
    results = named(y, state, *cuprnn.backward(tape, moved.dy, moved.dstate))
    assert_results_close(results, run(widened(case), CPU), case)


def test_under_auto_a_float32_into_takes_what_float16_cannot_hold(auto_takes_cudnn):
    case = random_case(precision="float16", steps=50, size=64)
    case.dy[...] = 2000
    moved, into = case.to(CUDNN), cuprnn.Weights.zeros(case.w.spec, device="cuda")
    cuprnn.backward(cuprnn.forward(moved.w, moved.x, moved.state)[2], moved.dy, moved.dstate, into=into)
    expected = train(widened(case).to(CPU))[2].flat
    assert abs(expected).max() > 65_504
    assert_close(into.flat, expected, "float16")
