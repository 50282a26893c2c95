"""What dropout, recurrent dropout, zoneout and their seed mean."""

import numpy as np
import pytest

import cuprnn
from cuprnn.backends import noise
from tests.core.oracles import DEEP, filled
from tests.support import (
    CPU,
    assert_close,
    assert_same_bits,
    beyond_cudnn,
    everywhere,
    forward,
    host,
    infer,
    named,
    random_case,
    run,
)

EYE = np.eye(24)
RATE = 0.25


def transparent(target, parameters, **settings):
    """A ReLU layer on positive values with only these parameters, so that y shows the masks."""
    case = random_case("rnn_relu", precision=target.precision, input_size=24, size=200, **settings)
    case = case.mapped(lambda a: 1 + abs(a))
    return case.but(w=filled(case.w, **parameters))


def assert_independent_draws(hits):
    """The share of hits, and of hits in both of two neighbours along each axis, within five deviations."""
    assert abs(hits.mean() - RATE) < 5 * np.sqrt(RATE * (1 - RATE) / hits.size)
    for axis in range(hits.ndim):
        moved = np.moveaxis(hits, axis, 0)
        both = moved[:-1:2] & moved[1::2]
        assert abs(both.mean() - RATE**2) < 5 * RATE / np.sqrt(both.size)


@everywhere
def test_dropout_zeroes_and_rescales_between_layers_only(target):
    case = transparent(target, {"weight_ih_l0": EYE, "weight_ih_l1": EYE}, num_layers=2, dropout=RATE)
    results = run(case, target)
    dropped = results["y"] == 0
    assert_independent_draws(dropped)
    assert_close(results["y"], ~dropped * case.x / (1 - RATE), case.precision)
    assert_close(results["h"][0], case.x[-1], case.precision)


@beyond_cudnn
def test_recurrent_dropout_keeps_one_mask_for_each_sequence(target):
    case = transparent(target, {"weight_hh_l0": EYE, "weight_ih_l0": EYE}, recurrent_dropout=RATE)
    y = run(case, target)["y"]
    dropped = y[0] < case.x[0] + 0.5
    assert_independent_draws(dropped)
    previous = np.concatenate([case.state.h, y[:-1]])
    assert_close(y, case.x + ~dropped * previous / (1 - RATE), case.precision)


@beyond_cudnn
def test_recurrent_dropout_spares_the_h_that_a_gru_carries(target):
    case = random_case("gru", precision=target.precision)
    case.w["weight_hh_l0"] = 0
    assert_close(run(case.but(recurrent_dropout=0.5), target)["y"], run(case, target)["y"], case.precision)


@beyond_cudnn
def test_zoneout_keeps_old_units_with_a_new_mask_at_each_step(target):
    case = transparent(target, {"weight_ih_l0": EYE}, zoneout=RATE)
    results = run(case.but(dstate=None), target)
    previous = np.concatenate([case.state.h, results["y"][:-1]])
    stayed = results["y"] == previous
    assert_independent_draws(stayed)
    assert_close(results["y"], np.where(stayed, previous, case.x), case.precision)
    carried = 0
    for t in reversed(range(len(stayed))):
        total = carried + case.dy[t]
        assert_close(results["dx"][t], ~stayed[t] * total, case.precision)
        carried = stayed[t] * total
    assert_close(results["dh"][0], carried, case.precision)


@beyond_cudnn
def test_zoneout_treats_h_and_c_apart_and_infer_takes_the_expectation(target):
    case = random_case(precision=target.precision, steps=1, size=200)
    new, drawn = run(case, target), run(case.but(zoneout=RATE), target)
    expectation = named(*infer(case.but(zoneout=RATE).to(target)))
    stayed = {part: drawn[part] == old for part, old in zip("hc", case.state, strict=True)}
    assert_independent_draws(np.concatenate(list(stayed.values())))
    for part, old in zip("hc", case.state, strict=True):
        assert_close(drawn[part], np.where(stayed[part], old, new[part]), case.precision)
        assert_close(expectation[part], RATE * host(old) + (1 - RATE) * new[part], case.precision)


@beyond_cudnn
@pytest.mark.parametrize("option", ["dropout", "recurrent_dropout", "zoneout"])
def test_a_sequences_masks_do_not_depend_on_the_rest_of_the_batch(option, target):
    case = random_case(precision=target.precision, **DEEP, **{option: 0.4})
    among_longer = run(case.but(lengths=[7, 4, 6, 7, 5]), target)["y"][:4, 1]
    fewer = case.mapped(lambda a: a[:, :2]).but(lengths=[0, 4])
    assert_close(run(fewer, target)["y"][:4, 1], among_longer, case.precision)


@beyond_cudnn
@pytest.mark.parametrize("option", ["dropout", "recurrent_dropout", "zoneout"])
def test_every_bit_of_the_seed_counts_and_the_tape_records_it(option, target):
    case = random_case(precision=target.precision, **DEEP, **{option: 0.4}).to(target)
    draws = [forward(case.but(seed=seed)) for seed in (None, None, 0, 1, 2**32, 2**64 - 1)]
    assert len({host(y).tobytes() for y, _, _ in draws}) == len(draws)
    y, _, tape = draws[0]
    assert_same_bits(forward(case.but(seed=tape.seed))[0], y)


def test_layers_and_directions_draw_their_own_masks():
    matrices = {f"weight_hh_l{layer}{suffix}": EYE for layer in "01" for suffix in ("", "_reverse")}
    case = transparent(CPU, matrices, recurrent_dropout=RATE, **DEEP)
    dropped = run(case, CPU)["h"] == 0
    assert_independent_draws(dropped)
    assert_independent_draws(dropped[[0, 2, 1, 3]])


def test_infer_takes_no_dropout():
    case = random_case(num_layers=2)
    with pytest.raises(TypeError, match="dropout"):
        cuprnn.infer(case.w, case.x, dropout=0.5)


def test_the_hash_is_murmur3s_finaliser():
    # MurmurHash3 of no bytes is the finaliser of its seed; these are its published test vectors.
    seeds, hashes = [0, 1, 0xFFFFFFFF], [0, 0x514E28B7, 0x81F16F39]
    assert [noise.mix(seed) for seed in seeds] == hashes
    assert noise.mix(np.array(seeds, np.uint32)).tolist() == hashes


@beyond_cudnn
def test_with_first_step_the_pieces_of_a_run_draw_what_the_whole_would(target):
    rates = {"dropout": 0.3, "recurrent_dropout": 0.3, "zoneout": 0.3}
    case = random_case(precision=target.precision, num_layers=2, **rates).to(target)
    state, ys = case.state, []
    for start, stop in ((0, 1), (1, 2), (2, 7)):
        y, state, _ = forward(case.but(x=case.x[start:stop], state=state, first_step=start))
        ys.append(host(y))
    assert_close(np.concatenate(ys), forward(case)[0], target.precision)
