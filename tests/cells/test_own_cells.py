"""Cells of one's own on every back end, against a plain loop over their `step` and its finite differences."""

import dataclasses

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import cuprnn
from cuprnn._compiler import graph
from cuprnn._compiler.operations import ELEMENTWISE
from cuprnn._compiler.options import takes_recurrent_dropout
from cuprnn._steps import step_of
from cuprnn.cells import CATALOGUE
from tests.cells.zoo import JUMPY, ZOO, RandomCell
from tests.oracle import PlainLoop, verify
from tests.support import (
    COMPILED_CPU,
    CPU,
    FUSED,
    GPU_REFERENCE,
    assert_close,
    assert_results_close,
    assert_same_bits,
    check,
    forward,
    infer,
    named,
    on,
    random_case,
    run,
    train,
)

CELLS = {name: cell() for name, cell in CATALOGUE.items()} | ZOO
SMALL = {"input_size": 5, "hidden_size": 6, "steps": 4, "size": 3}
LENGTHS = [3, 0, 4]

each_back_end = on(CPU, COMPILED_CPU, GPU_REFERENCE, FUSED)


def case_of(cell, **settings):
    case = random_case(cell, **SMALL | settings)
    if isinstance(cell, cuprnn.cells.AdaptiveLIF):  # so that some neurons fire
        case.x *= 10
    return case


def with_every_option(cell, **settings):
    options = {"mask": True, "reset": True, "dropout": 0.2, "zoneout": 0.2, "lengths": LENGTHS}
    case = case_of(cell, num_layers=2, learned_state=True, **options | settings)
    takes_it = all(takes_recurrent_dropout(step_of(case.w.spec, layer)) for layer in (0, 1))
    return case.but(recurrent_dropout=0.3 * takes_it)


@each_back_end
@pytest.mark.parametrize("name", CATALOGUE)
def test_the_catalogue(name, target):
    assert verify(case_of(CELLS[name], num_layers=2, lengths=LENGTHS), target)["y"].any()


@on(CPU, GPU_REFERENCE)
@pytest.mark.parametrize("name", ZOO)
def test_the_zoo(name, target):
    verify(case_of(CELLS[name]), target)


@on(CPU, GPU_REFERENCE)
@pytest.mark.parametrize("name", CELLS)
def test_every_option_at_once(name, target):
    verify(with_every_option(CELLS[name], steps=3, lengths=[3, 0, 2]), target)


@on(FUSED)
@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize("name", CELLS)
def test_on_the_gpu(name, precision, target):
    if precision == "float32" and name in (*JUMPY, "AdaptiveLIF"):
        pytest.skip("rounding may move a value across a jump")
    sizes = {"input_size": 19, "hidden_size": 40, "size": 11, "lengths": [4, 0, 1, 2, 3, 4, 4, 2, 1, 3, 4]}
    check(case_of(CELLS[name], precision=precision, **sizes), target)
    check(with_every_option(CELLS[name], precision=precision, bidirectional=True, **sizes), target)


@on(CPU, FUSED)
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ["MinGRU", "SRU", "SLiGRU", "SLSTM", "CoRNN", "LEM", "HighwayRNN"])
def test_precisions(name, precision, target):
    case = random_case(CELLS[name], precision=precision, lengths=[3, 7, 0, 1, 5])
    check(case, target)
    y, state, dw, dx, dstate = train(case.to(target))
    assert {array.dtype for array in (y, state[0], dw, dx, dstate[0])} == {case.w.dtype}
    assert all(array.dtype == "float32" for array in (*state[1:], *dstate[1:]))


@each_back_end
@pytest.mark.parametrize(
    "settings",
    [
        {"reverse": True, "reset": True, "batch_first": True},
        {"num_layers": 3, "bidirectional": True, "merge": ("mul", "concat", "mean"), "steps": 2},
        {"bidirectional": True, "output": "last", "lengths": LENGTHS},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_layouts(settings, target):
    verify(case_of(CELLS["SRU"], **settings), target)


@each_back_end
def test_the_learned_state_stands_in_for_what_is_not_passed(target):
    case = case_of(CELLS["CoRNN"], learned_state=True, reset=True)
    assert {"h0", "z0"} <= set(case.w)
    verify(case.but(state=None), target)


@each_back_end
def test_packed_input_equals_padded(target):
    case = case_of(CELLS["noisy"], lengths=LENGTHS)
    expected = run(case, CPU)
    for name in ("y", "dx"):
        expected[name] = cuprnn.pack_padded_sequence(expected[name], LENGTHS).data
    assert_results_close(run(case.packed(), target), expected, case)


@each_back_end
def test_truncate_scale_and_into(target):
    case = case_of(CELLS["LEM"])
    state = infer(case.but(x=case.x[:2]).to(CPU))[1]
    late = run(case.but(x=case.x[2:], dy=case.dy[2:], state=state), CPU)
    into = target.put(case.w.copy())
    results = run(case, target, truncate=2, scale=0.5, into=into)
    for name, view in case.w.items():
        assert_close(results[f"dw.{name}"], view + 0.5 * late[f"dw.{name}"], "float64", name)
    assert_close(results["dx"], np.concatenate([0 * late["dx"], late["dx"]]), "float64")


@each_back_end
@pytest.mark.parametrize("name", ["SLSTM", "stacked_input_products", "time_step_in_x"])
def test_nan_at_masked_steps_reaches_nothing(name, target):
    case = case_of(CELLS[name], mask=True, reset=True, learned_state=True)
    spoiled = np.where(case.options["mask"][..., None], case.x, np.nan)
    assert_same_bits(run(case.but(x=spoiled), target), run(case, target))


@on(CPU, GPU_REFERENCE)
def test_trace_gives_the_states_and_the_taps(target):
    case = case_of(CELLS["tapped"], lengths=LENGTHS, mask=True, num_layers=2, bidirectional=True, ensemble=2)
    moved = case.to(target)
    traced = cuprnn.trace(moved.w, moved.x, moved.state, **moved.options)
    assert traced._fields == ("h", "drive", "energy", "bias", "echo")
    for name, expected in PlainLoop(case, training=False).traced.items():
        assert_close(getattr(traced, name), expected, "float64", name)


def test_a_state_has_the_cells_names_and_any_tuple_will_do():
    case = case_of(CELLS["SLSTM"]).to(CPU)
    y, state, _ = forward(case)
    assert state._fields == ("h", "c", "n", "m")
    assert_same_bits(forward(case.but(state=tuple(case.state)))[0], y)
    with pytest.raises(ValueError, match=r"\(h, c, n, m\); got 5"):
        forward(case.but(state=(*state, state.h)))


@pytest.mark.parametrize("name", ["MinGRU", "SRU", "no_recurrence"])
def test_recurrent_dropout_needs_a_gemm_to_act_on(name):
    with pytest.raises(ValueError, match="reaches none"):
        forward(case_of(CELLS[name], recurrent_dropout=0.1).to(CPU))


@each_back_end
def test_noise_follows_the_seed_and_the_step(target):
    case = case_of(CELLS["LeakyRNN"], num_layers=2).to(target)
    y, final = infer(case)
    assert_close(
        y, PlainLoop(case_of(CELLS["LeakyRNN"], num_layers=2), training=False).outputs["y"], "float64"
    )
    assert not (infer(case.but(seed=2))[0] == y).any()
    assert not (infer(case.but(seed=None))[0] == infer(case.but(seed=None))[0]).any()
    state = case.state
    for t, x_t in enumerate(case.x):
        state = cuprnn.step(case.w, x_t, state, first_step=t, **case.options)[1]
    assert_results_close(named(state=state), named(state=final), case)


def test_normal_noise_is_normal_and_independent():
    w = cuprnn.init(ZOO["noise_alone"], 1, 40, dtype="float64", bidirectional=True)
    w.flat = 1
    y = cuprnn.infer(w, np.zeros((50, 50, 1)), seed=0)[0]
    error = 4 / np.sqrt(y.size)
    assert abs(y.mean()) < error
    assert abs(y.var() - 1) < error * np.sqrt(2)
    assert abs((y**4).mean() - 3) < error * np.sqrt(96)
    for axis, shift in ((0, 1), (1, 1), (2, 1), (2, 40)):
        assert abs((y * np.roll(y, shift, axis)).mean()) < error * np.sqrt(2)


def test_a_noise_level_changes_without_a_new_spec():
    case = case_of(CELLS["noisy"])
    quiet = run(case, CPU)
    case.w["level_l0"] = 3
    assert not np.allclose(run(case, CPU)["y"], quiet["y"])
    assert quiet["dw.level_l0"] == 0


@each_back_end
@pytest.mark.slow
def test_random_steps(target):
    @seed(0)
    @settings(
        max_examples=40 if target == CPU else 8,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        st.builds(RandomCell, st.integers(0, 10**6), st.integers(1, 12), jumps=st.booleans()), st.booleans()
    )
    def compare(cell, has_flags):
        verify(case_of(cell, steps=3, **{"mask": True, "reset": True} if has_flags else {}), target)

    compare()


@pytest.mark.slow
def test_random_steps_draw_on_every_operation():
    steps = [step_of(cuprnn.Spec(RandomCell(seed, 150, jumps=True), 5, 6), 0) for seed in range(10)]
    used = {node.op for step in steps for node in graph.walk(step.new_states)}
    assert used >= {*ELEMENTWISE, *graph.REDUCTIONS} - {
        "stop_gradient",
        "exact_divide",
        "to_float32",
        "to_float64",
    }


@pytest.mark.parametrize("name", CATALOGUE)
def test_a_step_runs_on_plain_arrays_of_any_type(name):
    cell, w = CELLS[name], cuprnn.init(CELLS[name], 5, 6, seed=0)
    states = [np.zeros((3, *np.atleast_1d(size)), "float32") for size in cell.state_sizes(5, 6)]
    new = cell.step(
        {kind: w[f"{kind}_l0"] for kind in cell.parameters(5, 6)}, np.ones((3, 5), "float32"), *states
    )
    new = new if isinstance(new, tuple) else (new,)
    assert [(part.shape, part.dtype) for part in new] == [(part.shape, part.dtype) for part in states]
    assert getattr(cuprnn.cells, name) is type(cell)
    assert type(cell).__module__ == "cuprnn.cells"


def test_the_projected_lstm_is_the_built_in_one():
    case = random_case(proj_size=9, bias="input")
    own = cuprnn.Weights.zeros(cuprnn.Spec(cuprnn.cells.ProjectedLSTM(9), 11, 24), dtype="float64")
    for name, kind in {"W": "weight_ih", "R": "weight_hh", "P": "weight_hr", "b": "bias_ih"}.items():
        own[f"{name}_l0"] = case.w[f"{kind}_l0"]
    assert_close(cuprnn.infer(own, case.x)[0], cuprnn.infer(case.w, case.x)[0], "float64")


def test_the_slstm_is_its_equations_without_the_stabiliser():
    case = case_of(CELLS["SLSTM"], steps=6)
    w, h, c, n = case.w, np.zeros((3, 6)), 0, 0
    w["b_l0"][:6] += 3  # from a first input gate above the forget gate, n never needs its floor
    for x_t in case.x:
        i, f, z, o = np.split(x_t @ w["W_l0"].T + h @ w["R_l0"].T + w["b_l0"], 4, axis=1)
        f = 1 / (1 + np.exp(-f))
        c, n = f * c + np.exp(i) * np.tanh(z), f * n + np.exp(i)
        h = c / n / (1 + np.exp(-o))
    assert_close(cuprnn.infer(w, case.x)[1].h[0], h, "float64")
    assert np.isfinite(cuprnn.infer(w.to(dtype="float32"), 1e4 * case.x.astype("float32"))[0]).all()


def test_connections_mask_the_leaky_rnn():
    connections = np.tri(6)
    results = verify(case_of(dataclasses.replace(CELLS["LeakyRNN"], connections=connections)), CPU)
    assert not results["dw.R_l0"][connections == 0].any()
