"""What the fields of `Spec` mean, each said another way: by other weights, or by the equations."""

from dataclasses import replace

import numpy as np
import pytest

import cuprnn
from tests.core.oracles import LENGTHS, assert_zero
from tests.support import (
    CPU,
    assert_close,
    assert_results_close,
    beyond_cudnn,
    everywhere,
    host,
    infer,
    named,
    random_case,
    run,
    widened,
)

MERGES = {
    "concat": lambda a, b: np.concatenate([a, b], axis=-1),
    "sum": np.add,
    "mul": np.multiply,
    "mean": lambda a, b: (a + b) / 2,
}


def respecified(w, **changes):
    """Weights of another spec, with the parameters that it shares with `w` and zeros for the rest."""
    other = cuprnn.Weights.zeros(replace(w.spec, **changes), dtype=w.dtype)
    for name in set(w) & set(other):
        other[name] = w[name]
    return other


def assert_shared_results_close(actual, expected, case):
    assert_results_close(actual, {name: expected[name] for name in actual}, case)


@everywhere
def test_reverse_equals_forward_on_flipped_sequences(target):
    def flipped(padded):
        return cuprnn.pad_sequence([seq[::-1] for seq in cuprnn.unpad_sequence(padded, LENGTHS)])[0]

    case = random_case(precision=target.precision, reverse=True, num_layers=2, lengths=LENGTHS)
    plain = case.but(w=respecified(case.w, reverse=False), x=flipped(case.x), dy=flipped(case.dy))
    expected = run(widened(plain), CPU)
    expected |= {name: flipped(expected[name]) for name in ("y", "dx")}
    assert_results_close(run(case, target), expected, case)


@everywhere
@pytest.mark.parametrize("merge", [("sum", "concat"), ("mul", "mean"), ("concat", "mul")], ids="-".join)
def test_each_layer_merges_two_lone_directions(merge, target):
    case = random_case("gru", precision=target.precision, num_layers=2, bidirectional=True, merge=merge)
    x = host(case.x)
    for layer, how in enumerate(merge):
        outputs = []
        for direction, suffix in enumerate(("", "_reverse")):
            lone = cuprnn.init("gru", x.shape[2], 24, reverse=bool(direction), dtype="float64")
            for name in lone:
                lone[name] = case.w[name.replace("_l0", f"_l{layer}{suffix}")]
            outputs.append(cuprnn.infer(lone, x, host(case.state.h[2 * layer + direction]))[0])
        x = MERGES[how](*outputs)
    assert_close(infer(case.to(target))[0], x, case.precision)
    last = MERGES[merge[-1]](outputs[0][-1], outputs[1][0])
    assert_close(infer(case.but(output="last").to(target))[0], last, case.precision)


@everywhere
@pytest.mark.parametrize("bias", ["input", "recurrent", "none"])
def test_a_missing_bias_is_zero(bias, target):
    case = random_case("gru", precision=target.precision, bias=bias, num_layers=2)
    both = case.but(w=respecified(case.w, bias="both"))
    assert_shared_results_close(run(case, target), run(widened(both), CPU), case)


@everywhere
def test_skip_input_equals_an_identity_for_each_gate(target):
    case = random_case(precision=target.precision, skip_input=True, input_size=24, num_layers=2)
    w = respecified(case.w, skip_input=False)
    w["weight_ih_l0"] = np.tile(np.eye(24), (4, 1))
    assert_shared_results_close(run(case, target), run(widened(case.but(w=w)), CPU), case)


def sigmoid(a):
    return 1 / (1 + np.exp(-a))


def by_the_equations(case):
    """h, c and the gates at each step of one layer."""
    spec, w = case.w.spec, {name.removesuffix("_l0"): host(view) for name, view in case.w.items()}

    def normal(a, gain):
        if not spec.layer_norm:
            return a
        return (
            (a - a.mean(1, keepdims=True)) / np.sqrt(a.var(1, keepdims=True) + spec.layer_norm_eps) * w[gain]
        )

    h, c = (None if part is None else host(part[0]) for part in case.state)
    for x in host(case.x):
        a = normal(x @ w["weight_ih"].T, "ln_ih") + w["bias_ih"]
        b = normal(h @ w["weight_hh"].T, "ln_hh") + w["bias_hh"]
        if spec.cell == "lstm":
            i, f, g, o = np.split(a + b, 4, axis=1)
            gates = i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
            c = np.clip(f * c + i * g, -(spec.cell_clip or np.inf), spec.cell_clip or np.inf)
            h = o * np.tanh(normal(c, "ln_c") + w.get("ln_c_bias", 0))
        elif spec.cell == "gru":
            r, z, _ = np.split(sigmoid(a + b), 3, axis=1)
            n = np.tanh(a + np.tile(r, 3) * b)[:, -spec.hidden_size :]
            gates, h = (r, z, n), (1 - z) * n + z * h
        else:
            gates = (h := np.tanh(a + b),)
        yield h, c, np.hstack(gates)


def traced(case, target):
    moved = case.to(target)
    options = {name: value for name, value in moved.options.items() if name != "seed"}
    return cuprnn.trace(moved.w, moved.x, moved.state, **options)


@beyond_cudnn
@pytest.mark.parametrize(
    ("cell", "settings"),
    [
        ("lstm", {}),
        ("gru", {}),
        ("lstm", {"cell_clip": 0.4}),
        ("lstm", {"layer_norm": True}),
        ("gru", {"layer_norm": True}),
        ("rnn_tanh", {"layer_norm": True, "layer_norm_eps": 0.1}),
    ],
    ids=str,
)
def test_infer_and_trace_follow_the_equations(cell, settings, target):
    case = random_case(cell, precision=target.precision, **settings)
    h, c, gates = (np.array(steps) for steps in zip(*by_the_equations(case), strict=True))
    trace = traced(case, target)
    assert_close(infer(case.to(target))[0], h, case.precision)
    assert_close(trace.h, h[None], case.precision)
    assert_close(trace.gates, gates[None], case.precision)
    if cell == "lstm":
        assert_close(trace.c, c[None], case.precision)
    else:
        assert trace.c is None


@beyond_cudnn
def test_no_gradient_passes_a_clamped_unit(target):
    case = random_case(precision=target.precision, cell_clip=0.4, steps=1)
    results = run(case, target)
    clamped = abs(results["c"]) > 0.4 - 1e-6
    assert_zero(results["dc"][clamped])
    assert results["dc"][~clamped].all()


@beyond_cudnn
def test_a_trace_holds_every_layer_and_is_zero_at_padding_and_masked_steps(target):
    case = random_case(
        precision=target.precision, num_layers=2, bidirectional=True, mask=True, lengths=LENGTHS
    )
    trace = [host(field) for field in traced(case, target)]
    ran = case.options["mask"] & (np.arange(7)[:, None] < LENGTHS)
    results = named(*infer(widened(case).to(CPU)))
    assert_close(np.concatenate(trace[0][2:], axis=-1), results["y"], case.precision)
    for field in trace:
        assert_zero(field[:, ~ran])
    first, *_, last = np.flatnonzero(ran[:, 1])
    for field, part in zip(trace, "hc", strict=False):
        assert_close(field[range(4), [last, first] * 2, 1], results[part][:, 1], case.precision)
