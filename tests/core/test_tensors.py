"""Given values, several outputs, states with axes and cells without input, with every option of a call.

Each back end is held against the reference, and that against a plain loop and finite differences.
"""

import itertools

import numpy as np
import pytest

import cuprnn
from cuprnn.layers import Stream
from tests import oracle
from tests.core.tensor_cells import Attention, Emptied, FastWeights, Generator
from tests.oracle.plain_loop import PlainLoop
from tests.support import (
    COMPILED_CPU,
    CPU,
    FUSED,
    GPU_REFERENCE,
    TOLERANCES,
    assert_close,
    assert_results_close,
    assert_same_bits,
    check,
    host,
    infer,
    named,
    on,
    random_case,
    run,
    widened,
)

TARGETS = (CPU, COMPILED_CPU, GPU_REFERENCE, FUSED)
each_target = on(*TARGETS)

CELLS = {
    "attention": (Attention(), {"output": ("weights", "h"), "without_batch": ("sharpness",)}),
    "fast_weights": (FastWeights(), {"output": ("h", "A", "keys")}),
    "generator": (Generator(), {"output": ("sample", "energy", "mean"), "input_size": 0}),
    "lstm": ("lstm", {"output": ("c", "gates", "h")}),
}
RAGGED = {"lengths": [3, 4, 0, 1]}
OPTIONS = {
    "plain": {},
    "everything": RAGGED
    | {"num_layers": 2, "bidirectional": True, "learned_state": True, "mask": True, "reset": True}
    | {"dropout": 0.3, "zoneout": 0.2, "batch_first": True, "first_step": 5},
    "only_y": {"output": "all", "without_batch": ()},
    "last": RAGGED | {"output": "last", "bidirectional": True},
    "shared": RAGGED | {"without_batch": ("memory", "bias"), "mask": True},
    "deep": {"num_layers": 3, "dropout": 0.3},
    "reverse": RAGGED | {"reverse": True, "reset": True},
    "sum": {"bidirectional": True, "merge": "sum"},
    "mul": RAGGED | {"bidirectional": True, "merge": "mul", "num_layers": 2},
    "ensemble": RAGGED | {"ensemble": 2, "learned_state": True, "reset": True},
    "own_x": {"ensemble": 2, "shared": False, "mask": True, "bidirectional": True},
    "one_step": {"steps": 1, "size": 1, "named_size": 1},
    "larger": {"steps": 9, "size": 19, "hidden_size": 37, "named_size": 21},
}


def param(target, *names, is_quick=False):
    marks = pytest.mark.gpu if target.device != "cpu" else () if is_quick else pytest.mark.slow
    return pytest.param(target, *names, id="-".join((*names, target.backend, target.device)), marks=marks)


def cases():
    """The cells share the options, since most cases compile. On the host, attention takes them all."""
    for target, (number, cell), (index, which) in itertools.product(
        TARGETS, enumerate(CELLS), enumerate(OPTIONS)
    ):
        takes_all = cell == "attention" and target != FUSED
        if takes_all or which == "everything" or index % len(CELLS) == number:
            yield param(target, cell, which, is_quick=(cell, which) == ("attention", "plain"))


each_target_and_cell = pytest.mark.parametrize(
    ("target", "cell"),
    [param(target, cell) for target in TARGETS for cell in CELLS if target != FUSED or cell == "attention"],
)


def case_of(cell, target=CPU, **settings):
    kind, own = CELLS[cell]
    small = {"steps": 4, "size": 4, "input_size": 3, "hidden_size": 5, "precision": target.precision}
    case = random_case(kind, **small | own | settings)
    return case.but(state=None) if case.w.spec.learned_state else case


def assert_like_reference(case, target, **backward_options):
    results = run(case, target, **backward_options)
    assert_results_close(results, run(widened(case), CPU, **backward_options), case)
    return results


@pytest.mark.parametrize(("target", "cell", "which"), list(cases()))
def test_options(target, cell, which):
    check(case_of(cell, target, **OPTIONS[which]), target)


@each_target_and_cell
@pytest.mark.parametrize("precision", TOLERANCES)
def test_precisions(target, cell, precision):
    case = case_of(cell, precision=precision, num_layers=2, hidden_size=16, **RAGGED)
    check(case, target)
    y, _, tape = cuprnn.forward((own := case.to(target)).w, own.x, **own.options)
    _, dx, _, *dgiven = cuprnn.backward(tape, y)
    assert {each.dtype for each in (*y, dx, *(dgiven[0].values() if dgiven else ()))} == {case.w.dtype}


@each_target_and_cell
def test_recurrent_dropout(target, cell):
    case = case_of(cell, target, recurrent_dropout=0.4)
    results = check(case, target) if cell != "attention" else assert_like_reference(case, target)
    assert not np.allclose(results["y.0"], run(case.but(recurrent_dropout=0.0), target)["y.0"])


@each_target_and_cell
@pytest.mark.parametrize("settings", [{}, {"ensemble": 2, "bidirectional": True, "mask": True}])
def test_packed_is_like_padded(target, cell, settings):
    case = case_of(cell, target, **RAGGED, **settings)
    padded, packed = run(widened(case), CPU), run(case.packed(), target)
    ys = [padded[f"y.{index}"] for index in range(len(case.dy))]
    expected = case.but(x=padded["dx"], dy=ys).packed()
    assert_results_close(packed, padded | named(expected.dy, dx=expected.x), case)


@each_target_and_cell
@pytest.mark.parametrize("settings", [{}, RAGGED | {"mask": True, "learned_state": True, "num_layers": 2}])
def test_truncation(target, cell, settings):
    case = case_of(cell, target, **settings)
    results = assert_like_reference(case, target, truncate=2)
    if not settings:  # the last steps on their own
        start = infer(case.but(x=case.x[:2]).to(target))[1]
        rest = case.but(x=case.x[2:], dy=[each[2:] for each in case.dy], first_step=2).to(target)
        dw, _, _, *dgiven = cuprnn.backward(
            cuprnn.forward(rest.w, rest.x, start, **rest.options)[2], rest.dy, rest.dstate
        )
        expected = named(None, None, dw, None, None, *dgiven)
        assert_results_close({name: results[name] for name in expected}, expected, case)


@each_target_and_cell
def test_checkpoints(target, cell):
    case = case_of(cell, target, steps=5, num_layers=2, mask=True, lengths=[3, 5, 0, 1])
    assert_results_close(run(case.but(checkpoint=2), target), run(widened(case), CPU), case)


@each_target_and_cell
def test_a_gradient_of_none_is_zeros(target, cell):
    case = case_of(cell, target, bidirectional=True)
    zeros = [np.zeros_like(each) for each in case.dy]
    for index in range(len(zeros) + 1):
        dy = [each if own == index else None for own, each in enumerate(case.dy)]
        full = [zero if each is None else each for each, zero in zip(dy, zeros, strict=True)]
        results = run(case.but(dy=dy if index < len(zeros) else None), target)
        assert_results_close(results, run(widened(case.but(dy=full)), CPU), case)


@pytest.mark.slow
@each_target
@pytest.mark.parametrize("need", [("w",), ("x",), ("state", "given"), ("given",)])
def test_need_leaves_the_others_out(target, need):
    case = case_of("attention", target, num_layers=2)
    results, everything = run(case, target, need=need), run(widened(case), CPU)
    kept = ("y", "state", *(f"d{each}" for each in need), *["dgiven"] * ("x" in need))
    assert_results_close(results, {k: v for k, v in everything.items() if k.startswith(kept)}, case)


@each_target_and_cell
def test_into_adds_a_scaled_gradient_and_the_tape_may_serve_twice(target, cell):
    case = case_of(cell, target, learned_state=True)
    own, expected = case.to(target), run(widened(case), CPU)
    tape, into = cuprnn.forward(own.w, own.x, **own.options)[2], own.w.copy()
    for retain in (True, False):
        found = named(
            None, None, *cuprnn.backward(tape, own.dy, own.dstate, into=into, scale=0.25, retain=retain)
        )
    expected |= {f"dw.{name}": host(value) + expected[f"dw.{name}"] / 2 for name, value in case.w.items()}
    assert_results_close(found, {name: expected[name] for name in found}, case)


@each_target
def test_a_named_size_may_change_from_call_to_call(target):
    for size in (4, 1, 9, 4):
        assert_like_reference(case_of("attention", target, named_size=size), target)


@pytest.mark.slow
@each_target
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_number_and_strided_arrays_serve_as_given_values(target, precision):
    case = case_of("attention", precision=precision)
    case.options["given"]["sharpness"][...] = 0.75
    case = case.to(target)
    given = case.options["given"]
    other = {
        "sharpness": 0.75,
        "bias": given["bias"].T.copy().T,
        "memory": given["memory"][::-1].copy()[::-1],
    }
    for _ in range(2):  # the second time behind the guard
        assert_same_bits(run(case.but(given=other), target), run(case, target))


@each_target
def test_nan_in_the_given_values_of_a_sequence_that_never_runs_reaches_nothing(target):
    case = case_of("attention", target, mask=True, **RAGGED)
    case.options["mask"][:, 0] = False
    expected = run(widened(case), CPU)
    case.options["given"]["memory"][[0, 2]] = np.nan
    assert_results_close(run(case, target), expected, case)


@pytest.mark.slow
@each_target
def test_a_zero_wins_over_the_infinite_slope_of_the_next_step(target):
    case = random_case(Emptied(), precision=target.precision, input_size=3, hidden_size=5)
    check(case.but(state=case.state._replace(c=abs(case.state.c) + 1)), target)


@each_target_and_cell
@pytest.mark.parametrize("empty", [{"steps": 0}, {"size": 0}, {"lengths": [0] * 4}])
def test_without_a_step_the_state_passes_through(target, cell, empty):
    case = case_of(cell, target, bidirectional=True, **empty)
    results = run(case, target)
    passed = named(None, case.state, None, None, case.dstate)
    assert_same_bits({name: results.pop(name) for name in passed}, passed)
    assert [results[f"y.{index}"].shape for index in range(len(case.dy))] == [dy.shape for dy in case.dy]
    assert not any(each.any() for each in results.values())


@each_target_and_cell
def test_trace(target, cell):
    case = case_of(cell, target, num_layers=2, bidirectional=True, mask=True, **RAGGED)
    own = case.to(target)
    del own.options["output"]
    traced = cuprnn.trace(own.w, own.x, own.state, **own.options)._asdict()
    expected = PlainLoop(widened(case), training=False).traced
    assert traced.keys() == expected.keys()
    for name, values in traced.items():
        assert_close(values, expected[name], case.precision, name)


@each_target_and_cell
@pytest.mark.parametrize("settings", [{}, {"ensemble": 2, "num_layers": 2, "learned_state": True}])
def test_step_and_stream_are_like_infer(target, cell, settings):
    case = case_of(cell, target, **settings)
    own, expected = case.to(target), named(*infer(widened(case).to(CPU)))
    state, stream = own.state, Stream(own.w, 4, state=own.state, **own.options)
    stepped, streamed = [], [stream(x_t) for x_t in own.x]
    for time, x_t in enumerate(own.x):
        y_t, state = cuprnn.step(own.w, x_t, state, first_step=time, **own.options)
        stepped.append(y_t)
    assert stream.backend == target.backend
    for steps, final in ((stepped, state), (streamed, stream.state)):
        ys = [np.stack([*map(host, each)], bool(settings) * 1) for each in zip(*steps, strict=True)]
        assert_results_close(named(ys, final), expected, case)


@each_target_and_cell
def test_explain_names_the_back_end_and_every_buffer(target, cell):
    own = case_of(cell, target).to(target)
    explanation = cuprnn.explain(own.w, own.x, **own.options)
    assert explanation.backend == target.backend and explanation.memory > explanation.inference_memory > 0
    assert "doutput[0]" in explanation.passes
    assert all(f"dgiven.{name}" in explanation.passes for name in own.options.get("given", ()))


def test_the_oracle_notices_a_wrong_gradient_of_a_given_value(monkeypatch):
    monkeypatch.setattr("cuprnn._core.backward.summed", lambda shares, shape, _: shares[0].reshape(shape))
    with pytest.raises(AssertionError, match="dgiven"):
        oracle.verify(case_of("attention", num_layers=2), CPU)
