"""Layers that overlap in waves, and what lies between layers, on the host and on a GPU."""

import numpy as np
import pytest

import cuprnn
from cuprnn.backends.batch import full_batch
from cuprnn.backends.fused.loops.persistent import MOST_LAYERS
from cuprnn.backends.fused.planner import Planner
from tests.fused.conftest import working_bytes
from tests.fused.families import FAMILIES, OVERLAPPING_FAMILIES
from tests.fused.test_kernels import EVERY_OPTION, RAGGED
from tests.support import CPU, assert_results_close, check, forward, named, random_case, run, widened

# Two whole waves and a short one.
STACK = {"hidden_size": 48, "num_layers": 3, "steps": 35, "size": 3}

CASES = [
    ("block-specialised", "lstm", "float16", {"input_size": 16}),
    ("cluster", "gru", "float32", {"reverse": True, "hidden_size": 43, "dropout": 0.2, **EVERY_OPTION}),
    (
        "scatter-specialised",
        "lstm",
        "float32",
        {"dropout": 0.3, "num_layers": 2, "steps": 32, "learned_state": True},
    ),
    pytest.param("l2", "rnn_tanh", "tf32", {"reverse": True, "input_size": 48}, marks=pytest.mark.sample),
    ("l2", "lstm", "float16", {"num_layers": 1}),
    ("l2-specialised", "gru", "float32", {"layer_norm": True, "num_layers": 2}),
    ("block", "rnn_tanh", "float32", {"layer_norm": True, "reverse": True, "num_layers": 2}),
    ("interleaved-specialised", "lstm", "bfloat16", {"num_layers": 2, "size": 17, "steps": 19}),
    ("teams-l2", "gru", "bfloat16", {"hidden_size": 64, "num_layers": 2, "size": 17, "steps": 19}),
    ("piped", "gru", "float16", {"hidden_size": 64, "num_layers": 2, "size": 17, "steps": 19}),
    ("interleaved", "gru", "float32", {"num_layers": 2, "size": 17, "steps": 17, "reset_after": False}),
]


@pytest.fixture
def in_waves(monkeypatch):
    """Makes every pass run in waves of 16 steps, and checks that some did."""
    asked = []
    monkeypatch.setattr(Planner, "chunk", lambda planner, *_: asked.append(planner.may_overlap) or 16)
    yield
    assert asked and all(asked)


@pytest.mark.parametrize(("family", "cell", "precision", "settings"), CASES)
def test_waves_agree_with_the_reference(target, force, in_waves, family, cell, precision, settings):
    force((FAMILIES | OVERLAPPING_FAMILIES)[family])
    check(random_case(cell, precision=precision, **STACK | settings), target)


@pytest.mark.parametrize("backward_chunk", [0, 16])
@pytest.mark.parametrize(("cell", "precision"), [("lstm", "bfloat16"), ("gru", "float32")])
def test_a_lower_layers_h_is_taped_once(target, force, monkeypatch, cell, precision, backward_chunk):
    force(FAMILIES["block"])
    monkeypatch.setattr(Planner, "chunk", lambda _, backward, *__: backward_chunk if backward else 16)
    case = random_case(cell, precision=precision, **STACK)
    check(case, target)
    assert_results_close(
        run(case, target, retain=True, truncate=20), run(widened(case), CPU, truncate=20), case
    )
    once = forward(case.to(target))[2].nbytes
    monkeypatch.setattr(Planner, "tapes_h_once", lambda *_: False)
    cuprnn.clear_cache()
    assert forward(case.to(target))[2].nbytes - once > case.dy.nbytes


def test_every_way_to_call_backward(target, force, in_waves):
    force(FAMILIES["block"])
    case = random_case("gru", precision="float32", learned_state=True, **STACK | {"num_layers": 2}).but(
        state=None
    )
    start = cuprnn.Weights(case.w.spec, np.ones_like(case.w.flat))
    options = {"scale": 0.5, "truncate": 20}
    expected = run(widened(case), CPU, into=start.to(dtype="float64"), **options)
    assert_results_close(run(case, target, into=target.put(start), **options), expected, case)
    plain = random_case(precision="float32", **STACK | {"num_layers": 2})
    assert_results_close(run(plain, target, need=["w"]), run(widened(plain), CPU, need=["w"]), plain)
    case = case.but(dy=None)
    assert_results_close(run(case, target, need=["state"]), run(widened(case), CPU, need=["state"]), case)


@pytest.mark.parametrize(
    ("hidden_size", "merge", "dropout"),
    [(8, ("mul", "concat", "mean"), 0), (5, ("concat", "sum", "mul"), 0.3)],
)
def test_merges_dropout_and_padding_between_layers(target, hidden_size, merge, dropout):
    settings = {"hidden_size": hidden_size, "num_layers": 3, "bidirectional": True, "merge": merge}
    check(random_case(precision="float32", dropout=dropout, **settings | RAGGED), target)


def test_the_tape_has_its_own_flags(target):
    case = random_case("gru", precision="float32", hidden_size=8, mask=True, reset=True)
    expected, case = run(widened(case), CPU, truncate=4), case.to(target)
    y, state, tape = cuprnn.forward(case.w, case.x, case.state, **case.options)
    case.options["mask"][...], case.options["reset"][...] = False, True
    assert_results_close(
        named(y, state, *cuprnn.backward(tape, case.dy, case.dstate, truncate=4)), expected, case
    )


def test_only_long_stacks_that_leave_room_overlap(planner_on):
    def chunk(steps=1000, sequences=32, hidden=256, layers=3, **fields):
        planner = planner_on(cuprnn.Spec("lstm", 8, hidden, layers, **fields), "float16")
        return planner.chunk(False, False, sequences, steps)

    assert chunk() > 0
    for change in (
        {"steps": 20},
        {"layers": 1},
        {"layers": MOST_LAYERS + 1},
        {"bidirectional": True},
        {"hidden": 1024, "sequences": 256},
    ):
        assert chunk(**change) == 0, change


def test_inference_holds_the_gates_of_a_chunk_only(planner_on):
    task = planner_on(cuprnn.Spec("lstm", 8, 768), "float16", mode="infer").task
    short, long = (working_bytes(task, full_batch(steps, 16)) for steps in (20_000, 40_000))
    assert (long - short) / (20_000 * 16) < 2 * (768 + 64)  # bytes for each row: at most a copy of y and x


@pytest.mark.parametrize("reverse", [False, True])
def test_one_recording_serves_several_numbers_of_waves(target, force, in_waves, reverse):
    force(FAMILIES["block"])
    for steps in (48, 33, 40, 9):
        check(
            random_case(
                "rnn_tanh", precision="float32", reverse=reverse, **STACK | {"steps": steps, "size": 1}
            ),
            target,
        )
