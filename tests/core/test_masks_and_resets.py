"""What `mask`, `reset` and `learned_state` mean."""

import numpy as np
import pytest

import cuprnn
from tests.core.oracles import DEEP, LENGTHS, assert_equals_pieces_run_apart, assert_zero
from tests.support import (
    CPU,
    assert_close,
    assert_results_close,
    assert_same_bits,
    beyond_cudnn,
    named,
    random_case,
    run,
    train,
    widened,
)

directions = pytest.mark.parametrize(
    "direction", [{}, {"reverse": True}, DEEP], ids=["forward", "reverse", "both"]
)
gated = pytest.mark.parametrize("cell", ["lstm", "gru"])


@beyond_cudnn
@directions
@gated
def test_a_mask_equals_leaving_the_steps_out(cell, direction, target):
    case = random_case(cell, precision=target.precision, mask=True, lengths=LENGTHS, **direction)
    assert_equals_pieces_run_apart(case, target)


@beyond_cudnn
@directions
@gated
def test_a_reset_equals_running_the_pieces_apart(cell, direction, target):
    case = random_case(cell, precision=target.precision, reset=True, lengths=LENGTHS, **direction)
    case.options["reset"][0] = [True, False, True, True, False]
    assert_equals_pieces_run_apart(case, target)


@beyond_cudnn
@directions
def test_pieces_start_from_the_learned_state_even_at_a_masked_step(direction, target):
    case = random_case(precision=target.precision, mask=True, reset=True, learned_state=True, **direction)
    assert (case.options["reset"] & ~case.options["mask"]).any()
    assert_equals_pieces_run_apart(case, target)


@beyond_cudnn
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_nan_at_masked_steps_reaches_nothing(precision, target):
    case = random_case(precision=precision, mask=True, merge="mul", **DEEP)
    clean, masked = run(case, target), ~case.options["mask"]
    case.x[masked] = case.dy[masked] = np.nan
    assert_same_bits(run(case, target), clean)
    assert_zero(clean["y"][masked])
    assert_zero(clean["dx"][masked])


@beyond_cudnn
def test_a_reset_stops_nan(target):
    case = random_case(precision=target.precision, reset=np.arange(7)[:, None].repeat(5, axis=1) == 3)
    clean = run(case, target)
    case.x[1] = np.nan
    poisoned = run(case, target)
    assert np.isnan(poisoned["y"][1:3]).all()
    assert_same_bits(poisoned["y"][3:], clean["y"][3:])


@beyond_cudnn
def test_flags_follow_batch_first_and_serve_packed_input(target):
    case = random_case(precision=target.precision, mask=True, reset=True, lengths=LENGTHS, **DEEP)
    expected = run(widened(case), CPU)
    flags = {name: case.options[name].T for name in ("mask", "reset")}
    swapped = run(
        case.but(x=case.x.swapaxes(0, 1), dy=case.dy.swapaxes(0, 1), batch_first=True, **flags), target
    )
    packed = run(case.packed(), target)
    for name in ("y", "dx"):
        swapped[name] = swapped[name].swapaxes(0, 1)
        packed[name], _ = cuprnn.pad_packed_sequence(case.packed().x._replace(data=packed[name]))
    assert_results_close(swapped, expected, case)
    assert_results_close(packed, expected, case)


@beyond_cudnn
def test_flags_and_lengths_may_be_reused_before_backward(target):
    case = random_case(precision=target.precision, mask=True, reset=True, lengths=np.full(5, 7)).to(target)
    expected = named(*train(case))
    y, state, tape = cuprnn.forward(case.w, case.x, case.state, **case.options)
    for name in ("mask", "reset", "lengths"):
        case.options[name][...] = 0
    assert_same_bits(named(y, state, *cuprnn.backward(tape, case.dy, case.dstate)), expected)


@beyond_cudnn
@pytest.mark.parametrize("missing", ["h", "c", "hc"])
def test_the_learned_state_stands_in_for_a_missing_part(missing, target):
    case = random_case(precision=target.precision, learned_state=True, lengths=LENGTHS, **DEEP)
    learned = {part: case.w[f"{part}0"].repeat(5, axis=1) for part in missing}
    expected = run(case.but(state=case.state._replace(**learned)), target)
    results = run(case.but(state=case.state._replace(**dict.fromkeys(missing))), target)
    assert_close(results["y"], expected["y"], case.precision)
    for part in "hc":
        assert_zero(expected[f"dw.{part}0"])
        gradient = expected[f"d{part}"].sum(axis=1, keepdims=True) * (part in missing)
        assert_close(results[f"dw.{part}0"], gradient, case.precision)
