"""The options of `backward`, and the life of a tape."""

import itertools
import weakref

import numpy as np
import pytest

import cuprnn
from tests.core.oracles import DEEP, LENGTHS, assert_zero
from tests.support import (
    CPU,
    assert_close,
    assert_results_close,
    assert_same_bits,
    beyond_cudnn,
    check,
    everywhere,
    forward,
    host,
    map_arrays,
    named,
    random_case,
    run,
    train,
    widened,
)


@everywhere
def test_into_adds_the_scaled_gradient(target):
    case = random_case(precision=target.precision, lengths=LENGTHS, **DEEP)
    expected = run(case, target)
    into = target.put(case.w)
    y, state, dw, dx, dstate = train(case.to(target), into=into, scale=-0.5)
    assert dw is into
    expected |= {f"dw.{name}": host(view) - 0.5 * expected[f"dw.{name}"] for name, view in case.w.items()}
    assert_results_close(named(y, state, dw, dx, dstate), expected, case)


@beyond_cudnn
def test_into_and_scale_reach_every_kind_of_parameter(target):
    settings = {"learned_state": True, "reset": True, "peephole": True, "layer_norm": True}
    case = random_case(precision=target.precision, **settings)
    case = case.but(state=case.state._replace(c=None))
    plain = run(case, target)
    scaled, added = run(case, target, scale=3), run(case, target, scale=3, into=target.put(case.w))
    for name, view in case.w.items():
        assert_close(scaled[f"dw.{name}"], 3 * plain[f"dw.{name}"], case.precision, name)
        assert_close(added[f"dw.{name}"], view + 3 * plain[f"dw.{name}"], case.precision, name)


@everywhere
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_float32_into_keeps_what_a_half_type_would_lose(precision, target):
    case = random_case(precision=precision, num_layers=2)
    into = cuprnn.Weights.zeros(case.w.spec, device=target.device)
    into.flat = 1
    train(case.to(target), into=into, scale=2**-12)
    assert_close((host(into.flat) - 1) * 2**12, train(widened(case).to(CPU))[2].flat, precision)


@everywhere
def test_what_is_not_needed_comes_back_none(target):
    case = random_case(precision=target.precision, lengths=LENGTHS, **DEEP)
    everything, parts = run(case, target), ("w", "x", "state")
    for wanted in itertools.product([False, True], repeat=3):
        gradients = train(case.to(target), need=tuple(itertools.compress(parts, wanted)))[2:]
        assert tuple(gradient is not None for gradient in gradients) == wanted
        results = named(None, None, *gradients)
        assert_results_close(results, {name: everything[name] for name in results}, case)


def assert_truncates(case, target, steps):
    """Against each sequence alone: its early steps by `infer`, and the last ones with a tape."""
    results, exact = run(case, target, truncate=steps), widened(case)
    expected = {name: value * (name[0] != "d") for name, value in run(exact, CPU).items()}
    for b, length in enumerate(case.options["lengths"]):
        ran = np.flatnonzero(case.options.get("mask", np.ones((7, 5)))[:length, b])
        early, late = (ran[steps:], ran[:steps]) if case.w.spec.reverse else (ran[:-steps], ran[-steps:])
        alone = exact.mapped(lambda a, b=b: a[:, b, None])
        _, state = cuprnn.infer(alone.w, alone.x[early], alone.state)
        _, _, tape = cuprnn.forward(alone.w, alone.x[late], state)
        dw, dx, dstate = cuprnn.backward(tape, alone.dy[late], alone.dstate)
        expected["dx"][late, b] = dx[:, 0]
        for name in dw:
            expected[f"dw.{name}"] += dw[name]
        if not len(early):
            expected["dh"][:, b], expected["dc"][:, b] = dstate.h[:, 0], dstate.c[:, 0]
    assert_results_close(results, expected, case)


@everywhere
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("lengths", [[7] * 5, LENGTHS], ids=["full", "ragged"])
def test_truncate_takes_each_sequences_last_steps(lengths, reverse, target):
    case = random_case(precision=target.precision, num_layers=2, reverse=reverse, lengths=lengths)
    for steps in (1, 3, 7, 100):
        assert_truncates(case, target, steps)


@beyond_cudnn
def test_truncate_does_not_count_masked_steps(target):
    assert_truncates(random_case(precision=target.precision, mask=True, lengths=LENGTHS), target, 3)


@everywhere
def test_truncate_in_bfloat16_and_with_dropout(target):
    check(random_case(precision="bfloat16", num_layers=2, dropout=0.3, lengths=LENGTHS), target, truncate=3)


@everywhere
def test_the_last_output_is_the_top_layers_final_h(target):
    case = random_case(precision=target.precision, output="last", lengths=LENGTHS, **DEEP)
    dh = case.dstate.h.copy()
    dh[2:] += np.stack(np.split(case.dy, 2, axis=1))
    expected = run(widened(case.but(output="all", dy=None, dstate=case.dstate._replace(h=dh))), CPU)
    expected["y"] = np.hstack(expected["h"][2:])
    assert_results_close(run(case, target), expected, case)
    expected["dx"] = cuprnn.pack_padded_sequence(expected["dx"], LENGTHS).data
    assert_results_close(run(case.packed(), target), expected, case)


@everywhere
def test_chained_pieces_give_the_gradient_of_the_whole(target):
    case = random_case(precision=target.precision, num_layers=2)
    moved = case.to(target)
    first_y, middle, first = forward(moved.but(x=moved.x[:3]))
    second_y, state, second = forward(moved.but(x=moved.x[3:], state=middle))
    dw, second_dx, dmiddle = cuprnn.backward(second, moved.dy[3:], moved.dstate)
    dw, first_dx, dstate = cuprnn.backward(first, moved.dy[:3], dmiddle, into=dw)
    y, dx = (np.concatenate([host(a), host(b)]) for a, b in ((first_y, second_y), (first_dx, second_dx)))
    assert_results_close(named(y, state, dw, dx, dstate), run(widened(case), CPU), case)


@everywhere
def test_no_call_writes_to_its_arguments_or_to_earlier_results(target):
    case = random_case(precision=target.precision, dropout=0.3, **DEEP).to(target)
    arguments = case.dy, case.state, case.w, case.x, case.dstate
    before, results = named(*arguments), train(case)
    first = named(*results)
    train(case.mapped(lambda a: a * 2))
    assert_same_bits(named(*arguments), before)
    assert_same_bits(named(*results), first)


@everywhere
def test_the_final_state_may_be_written_before_backward(target):
    case = random_case(precision=target.precision, merge="mul", output="last", **DEEP).to(target)
    _, state, tape = forward(case)
    map_arrays(lambda part: part.fill(0), state)
    gradients = named(None, None, *cuprnn.backward(tape, case.dy, case.dstate))
    assert_same_bits(gradients, named(None, None, *train(case)[2:]))


@everywhere
def test_no_gradient_in_gives_none_out(target):
    results = run(random_case(precision=target.precision, **DEEP).but(dy=None, dstate=None), target)
    for name in results.keys() - {"y", "h", "c"}:
        assert_zero(results[name])


@everywhere
def test_a_tape_tells_its_size_and_lets_go_when_spent(target):
    case = random_case(precision=target.precision, steps=50).to(target)
    y, _, tape = forward(case)
    assert tape.nbytes >= y.nbytes
    assert tape.nbytes > 2 * forward(case.but(x=case.x[:5]))[2].nbytes
    cuprnn.backward(tape, case.dy)
    assert tape.nbytes == 0
    assert "spent" in repr(tape)
    weights = weakref.ref(case.w)
    del case
    assert weights() is None


def test_a_refused_backward_does_not_spend_the_tape():
    case = random_case().to(CPU)
    y, state, tape = forward(case)
    with pytest.raises(ValueError, match="dy"):
        cuprnn.backward(tape, case.dy[1:])
    assert_same_bits(named(y, state, *cuprnn.backward(tape, case.dy, case.dstate)), run(case, CPU))


@everywhere
@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("learned", [False, True])
def test_the_gradient_of_a_shared_state_is_accurate_in_a_large_batch(learned, steps, target):
    """Equal rows make a float32 sum drift the most."""
    sizes = {"input_size": 2, "hidden_size": 4, "size": 1, "steps": steps}
    one = random_case("gru", precision="float32", learned_state=learned, **sizes)
    many = one.mapped(lambda array: array.repeat(65_536, axis=1)).but(state=None if learned else one.state)
    name = "dw.h0" if learned else "dh"
    expected = run(widened(one.but(state=many.state)), CPU)[name]
    assert_close(run(many, target)[name], 65_536 * expected, "float32")
