"""Awkward cells and sizes, against the reference."""

import tracemalloc

import numpy as np
import pytest

import cuprnn
from cuprnn.backends.cpu import division, gradients, loops, time_loop
from tests.cells.outputs import Tapped
from tests.cells.zoo import ZOO
from tests.support import (
    COMPILED_CPU,
    CPU,
    assert_close,
    assert_results_close,
    assert_same_bits,
    check,
    infer,
    named,
    random_case,
    run,
    widened,
)

RAGGED = [3, 7, 0, 1, 5]


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo(name):
    """21 columns are whole vectors and a rest."""
    options = {"lengths": RAGGED, "mask": True, "reset": True, "zoneout": 0.2, "learned_state": True}
    check(random_case(ZOO[name], hidden_size=21, bidirectional=True, **options), COMPILED_CPU)


@pytest.mark.parametrize(
    ("cell", "settings", "truncate"),
    [
        ("lstm", {"output": ("c", "gates"), "bidirectional": True, "merge": "mul", "num_layers": 2}, None),
        pytest.param(Tapped(), {"output": Tapped.taps, "zoneout": 0.2}, 3, marks=pytest.mark.slow),
    ],
)
def test_several_outputs_keep_the_time_loop(cell, settings, truncate):
    case = random_case(cell, hidden_size=21, lengths=RAGGED, **settings)
    check(case, COMPILED_CPU, truncate=truncate)
    assert "time_loop" in cuprnn.explain(case.w, case.x, **case.options, backend="cpu").passes


@pytest.mark.parametrize("name", ["tapped", "swapped_states", "noisy", "time_step_in_x"])
def test_a_trace_and_a_truncated_gradient(name):
    case = random_case(ZOO[name], lengths=RAGGED)
    traces = [
        cuprnn.trace(case.w, case.x, case.state, lengths=RAGGED, seed=1, backend=backend)
        for backend in ("cpu", "reference")
    ]
    for actual, expected in zip(*traces, strict=True):
        assert_close(actual, expected, "float64")
    assert_results_close(run(case, COMPILED_CPU, truncate=2), run(case, CPU, truncate=2), case)


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_every_tile_and_ways_to_group_the_sequences(precision):
    for size in (*range(1, 15), 25, 101):
        check(random_case("gru", precision=precision, hidden_size=37, size=size, steps=3), COMPILED_CPU)


@pytest.mark.parametrize(("steps", "size"), [(1, 1), (1, 7), (3, 1), (1, 9), (3, 100)])
def test_matrices_deeper_than_a_block_and_those_that_are_used_once(steps, size):
    sizes = {"input_size": 531, "hidden_size": 140, "steps": steps, "size": size}
    check(random_case("lstm", precision="float32", **sizes), COMPILED_CPU)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("size", [1, 4, 5, 100])
def test_a_matrix_that_lies_row_by_row_gives_the_bits_of_its_packed_copy(size, precision, fresh, monkeypatch):
    """Backward's do. Here they are deeper than a block and wider than a slab, and end within a panel."""
    case = random_case("gru", precision=precision, input_size=277, hidden_size=175, steps=1, size=size)
    unpacked = check(case, COMPILED_CPU)
    pays = time_loop._Loop._pays_to_pack
    monkeypatch.setattr(
        time_loop._Loop, "_pays_to_pack", lambda self, *rest: self._nest.is_backward or pays(self, *rest)
    )
    cuprnn.clear_cache()
    assert_same_bits(run(case, COMPILED_CPU), unpacked)


def test_a_sequence_does_not_depend_on_its_neighbours():
    case = random_case("lstm", precision="float32", input_size=531, hidden_size=140, size=9, steps=9).but(
        state=None
    )
    alone = infer(case.but(x=case.x[:, 4:5]).to(COMPILED_CPU))[0]
    assert_same_bits(alone, infer(case.to(COMPILED_CPU))[0][:, 4:5])


@pytest.mark.parametrize("reverse", [False, True])
def test_many_chunks_and_turns(reverse, divisions, monkeypatch):
    monkeypatch.setattr(division, "_TURN", 1)
    monkeypatch.setattr(gradients, "MOST_SUMMED_ROWS", 500)
    lengths = np.random.default_rng(0).integers(0, 61, 60)
    check(random_case("lstm", steps=60, size=60, lengths=lengths, mask=True, reverse=reverse), COMPILED_CPU)
    assert {(each.is_long, each.turn * each.chunk_rows < lengths.sum() / 3) for each in divisions} == {
        (True, True)
    }


def test_a_long_sum_of_equal_terms_keeps_its_digits():
    case = random_case("rnn_tanh", precision="float32", input_size=1, hidden_size=4, steps=1000, size=256)
    check(case.but(x=np.ones_like(case.x), dy=np.ones_like(case.dy)), COMPILED_CPU)


@pytest.mark.parametrize("cell", ["lstm", "gru", ZOO["stacked_input_products"]])
def test_large_input_matrices_go_to_blas(cell, fresh, monkeypatch):
    monkeypatch.setattr(loops, "_MOST_INPUT_WEIGHTS", 0)
    case = random_case(cell, num_layers=2, bidirectional=True, lengths=RAGGED, mask=True)
    check(case, COMPILED_CPU)
    explained = cuprnn.explain(case.w, case.x)
    assert "BLAS" in explained.how
    assert "|" not in explained.passes
    case = random_case(cell).but(state=None)
    assert_results_close(run(case, COMPILED_CPU, truncate=2), run(case, CPU, truncate=2), case)
    assert_streams(case)


@pytest.mark.parametrize(("inputs", "steps"), [(16, 70), (16, 1), (17, 1)])
def test_gradients_that_are_made_in_dw_itself(inputs, steps):
    """That takes widths of whole panels."""
    case = random_case(
        "lstm", precision="float32", input_size=inputs, hidden_size=32, num_layers=2, steps=steps
    )
    first = check(case, COMPILED_CPU)
    into = case.w.copy()
    tape = cuprnn.forward(case.w, case.x, case.state, backend="cpu")[2]
    cuprnn.backward(tape, case.dy, case.dstate, into=into, retain=True)
    halved = cuprnn.backward(tape, case.dy, case.dstate, scale=0.5, need="w")[0]
    for name in case.w:
        assert_close(into[name], case.w[name] + first[f"dw.{name}"], "float32")
        assert_close(halved[name], first[f"dw.{name}"] / 2, "float32")


def test_weights_that_change_in_place_take_effect():
    case = random_case("lstm", precision="float32")
    before = check(case, COMPILED_CPU)
    case.w.flat -= np.float32(0.05)
    assert not np.allclose(check(case, COMPILED_CPU)["y"], before["y"], atol=1e-3)


def test_arrays_that_are_read_only_or_unaligned():
    case = random_case("gru", precision="float32")
    x = np.frombuffer(b"\0" + case.x.tobytes(), "float32", offset=1).reshape(case.x.shape)
    case.w.flat.flags.writeable = False
    assert_results_close(run(case.but(x=x), COMPILED_CPU), run(widened(case), CPU), case)


@pytest.mark.parametrize(
    ("cell", "precision"), [("lstm", "float16"), ("gru", "bfloat16"), (ZOO["time_step_in_x"], "float32")]
)
def test_a_stream_in_other_types(cell, precision):
    assert_streams(random_case(cell, precision=precision, num_layers=2).but(state=None))


def assert_streams(case):
    stream = cuprnn.layers.Stream(case.w, batch_size=case.x.shape[1], backend="cpu")
    y = np.stack([stream(x) for x in case.x])
    assert_results_close(named(y, stream.state), named(*infer(widened(case).to(CPU))), case)


def test_a_stream_wider_than_a_turn(fresh, monkeypatch):
    monkeypatch.setattr(division, "_TURN", 1)
    case = random_case("gru", size=101, steps=2).but(state=None)
    assert_streams(case)


def test_a_long_sequence_leaves_nothing_of_its_size_behind():
    w, x = cuprnn.init("rnn_tanh", 1, 1), np.ones((1_000_000, 1, 1), "float32")
    cuprnn.infer(w, x[:2], backend="cpu")
    tracemalloc.start()
    try:
        y = cuprnn.infer(w, x, backend="cpu")[0]
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert y.nbytes <= held < 1.5 * y.nbytes
