"""`cuprnn.jax.step` in a `scan`, against the reference on whole sequences."""

import functools

import numpy as np
import pytest

import cuprnn
from tests import support
from tests.core.test_slow_units import expected_y, slow
from tests.frameworks import jax_support
from tests.frameworks.jax_support import enable_x64, jax, jnp, on_devices, ours, small
from tests.frameworks.variants import HAZARDS, hazardous_case

device, pytestmark = jax_support.device, jax_support.pytestmark


def scanned(case, params, x, state):
    """y and the final state."""
    flags = {
        name: jnp.moveaxis(case.options[name], -2, 0) for name in ("mask", "reset") if name in case.options
    }
    static = {name: value for name, value in case.options.items() if name not in flags}

    def one(state, each):
        return ours.step(params, state=state, **each, **static)[::-1]

    steps = {"x_t": jnp.moveaxis(x, -3, 0), "first_step": jnp.arange(x.shape[-3]), **flags}
    state, ys = jax.lax.scan(one, state, steps)
    return jnp.moveaxis(ys, 0, -3), state


def check(case):
    @jax.jit
    def both_ways(params, x, state):
        if case.w.dtype.itemsize == 2 and case.w.spec.cell == "gru":
            state = state._replace(h=state.h.astype("float32"))
        results, pull_back = jax.vjp(functools.partial(scanned, case), params, x, state)
        return *results, *pull_back(jax_support.in_types_of(results, (case.dy, case.dstate)))

    y, state, dw, dx, dstate = both_ways(ours.Params.from_weights(case.w), case.x, case.state)
    expected = support.run(support.widened(case), support.CPU)
    support.assert_results_close(support.named(y, state, dw.to_weights(), dx, dstate), expected, case)


@on_devices
@pytest.mark.parametrize(
    ("precision", "settings"),
    [
        ("float32", {"num_layers": 2, "mask": True, "reset": True, "learned_state": True, "proj_size": 8}),
        ("bfloat16", {"cell": "lstm"}),
        ("float16", {"cell": "gru", "reset_after": False}),
        ("tf32", {"cell": "gru", "ensemble": 2, "shared": False, "reset": True}),
        ("float32", {"cell": cuprnn.cells.LeakyRNN(), "num_layers": 2, "ensemble": 2, "mask": True}),
    ],
)
@pytest.mark.slow
def test_results_and_gradients_follow_the_reference(precision, settings, device):
    check(support.random_case(precision=precision, **settings))


@pytest.mark.parametrize("name", ["SLSTM", "AdaptiveLIF", "SRU"])
@pytest.mark.slow
def test_own_cells(name):
    with enable_x64(True):
        check(support.random_case(cuprnn.cells.CATALOGUE[name](), seed=(1 << 40) + 3, hidden_size=11))


def test_the_slope_at_a_kink_is_that_of_apply():
    case = support.random_case("rnn_relu", precision="float32", bias=False, steps=1)
    params, x = ours.Params.from_weights(case.w), np.zeros_like(case.x)
    assert not jax.grad(lambda x: ours.step(params, x)[0].sum())(x[0]).any()
    assert not jax.grad(lambda x: ours.apply(params, x)[0].sum())(x).any()


@pytest.mark.parametrize("traced", [True, False])
def test_the_flat_vector_is_cut_before_the_scan(traced):
    case, params = small()
    program = jax.make_jaxpr(lambda given, x: scanned(case, given if traced else params, x, case.state))
    (scan,) = (each for each in program(params, case.x).eqns if each.primitive.name == "scan")
    shapes = [each.aval.shape for each in scan.invars]
    assert params["weight_hh_l0"].shape in shapes and params.flat.shape not in shapes


@pytest.mark.slow
def test_inside_other_transformations():
    case, params = small("gru", size=2)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("data",))
    by_sequence = jax.sharding.PartitionSpec(None, "data")

    def total(params):
        run = jax.checkpoint(lambda x, state: scanned(case, params, x, state)[0])
        split = jax.shard_map(run, mesh=mesh, in_specs=by_sequence, out_specs=by_sequence)
        branch = jax.lax.cond(params.flat[0] < 9, run, lambda *_: case.dy, case.x, case.state)
        return ((split(case.x, case.state) + branch) * case.dy).sum() / 2

    expected = cuprnn.backward(cuprnn.forward(case.w, case.x, case.state)[2], case.dy)[0].flat
    with jax.checking_leaks():
        found = jax.jit(jax.vmap(jax.grad(total)))(jax.tree.map(lambda flat: flat[None], params))
    support.assert_close(found.flat[0], expected, "float32")


@pytest.mark.slow
def test_a_masked_step_may_hold_nan():
    case = support.random_case("gru", precision="float32", mask=True)
    check(case.but(x=np.where(case.options["mask"][..., None], case.x, np.nan)))


def test_a_dict_no_state_and_zoneout_as_in_cuprnn_step():
    case, params = small(learned_state=True, num_layers=2)
    found = ours.step(dict(params), case.x[0], spec=params.spec, zoneout=0.3)
    expected = cuprnn.step(case.w, case.x[0], zoneout=0.3)
    support.assert_results_close(support.named(*found), support.named(*expected), case)


@pytest.mark.slow
def test_a_gradient_of_a_gradient():
    case = support.random_case("gru", steps=2, size=2, hidden_size=3)

    def slope(x):
        return cuprnn.backward(cuprnn.forward(case.w, x, case.state)[2], case.dy)[1]

    with enable_x64(True):
        params = ours.Params.from_weights(case.w)
        gradient = jax.grad(lambda x: (scanned(case, params, x, case.state)[0] * case.dy).sum())
        _, found = jax.jvp(gradient, (case.x,), (np.ones_like(case.x),))
    support.assert_close(found, (slope(case.x + 1e-5) - slope(case.x - 1e-5)) / 2e-5, "float32")


def test_bad_arguments():
    case, params = small()
    for error, message, arguments in [
        (ValueError, "use apply", {"x_t": case.x}),
        (ValueError, "forward in time", {"params": small(bidirectional=True)[1]}),
        (ValueError, "needs a seed", {"params": small(cuprnn.cells.LeakyRNN())[1]}),
        (ValueError, r"reset must be \(B,\)", {"reset": np.ones(4, bool)}),
        (TypeError, "mask must be bool", {"mask": np.ones(5)}),
        (ValueError, "state.h must be", {"state": case.state.h[:, :2]}),
        (TypeError, "needs spec=", {"params": dict(params)}),
    ]:
        with pytest.raises(error, match=message):
            ours.step(**{"params": params, "x_t": case.x[0]} | arguments)


class Walk(cuprnn.Cell):
    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs)}

    def step(self, w, x, h):
        return h + x @ w["W"].T + cuprnn.cells.normal(h)


@pytest.mark.slow
def test_a_loop_draws_new_noise_at_each_step_or_is_refused():
    params, key, times = ours.init(jax.random.key(0), Walk(), 2, 64), jax.random.key(1), jnp.arange(100)
    x, start = jnp.zeros((8, 2)), jnp.zeros((1, 8, 64))

    def spread(options, each=times):
        def one(h, own):
            return ours.step(params, x, h, **options(own))[1].h, None

        return jax.lax.scan(one, start, each)[0].std()

    assert 9 < spread(lambda time: {"seed": 0, "first_step": time}) < 11
    assert 9 < spread(lambda own: {"seed": own}, jax.random.split(key, 100)) < 11
    assert 9 < jax.jit(lambda key: spread(lambda time: {"seed": jax.random.fold_in(key, time)}))(key) < 11
    for mistake in [
        lambda: spread(lambda _: {"seed": 0}),
        lambda: spread(lambda _: {"seed": key}),
        lambda: jax.jit(lambda key: spread(lambda _: {"seed": key}))(key),
        lambda: ours.step(params, x, start, seed=0),
    ]:
        with pytest.raises(ValueError, match="the step's number as first_step"):
            mistake()


@pytest.mark.parametrize("name", HAZARDS)
@pytest.mark.slow
def test_no_nan_comes_from_what_is_left_out(name):
    check(hazardous_case(name))


@pytest.mark.slow
def test_no_nan_comes_into_a_gradient_of_a_gradient():
    case = hazardous_case("masked log")
    params = ours.Params.from_weights(case.w)
    gradient = jax.grad(lambda params: (scanned(case, params, case.x, case.state)[0] * case.dy).sum())
    second = jax.jit(jax.grad(lambda params: jnp.square(gradient(params).flat).sum()))
    assert jnp.isfinite(second(params).flat).all()


def test_a_slow_unit_moves_in_a_half_type():
    w, x, *_ = slow("gru", "bfloat16")
    params, expected = ours.Params.from_weights(w), cuprnn.infer(w.to(dtype="float64"), support.host(x))[0]
    state = ours.step(params, x[0])[1]
    state, _ = jax.lax.scan(lambda state, x_t: ours.step(params, x_t, state)[::-1], state, x[1:-1])
    y, state = ours.apply(params, x[-1:], state)
    assert (y.dtype, state.h.dtype) == (w.dtype, "float32")
    support.assert_close(y[-1], expected[-1], "bfloat16")


def stepped(params, x_t, h, **options):
    return ours.step(params, x_t, h, **options)[1].h


def applied(params, x_t, h, **options):
    return ours.apply(params, x_t[None], h, **options)[1].h


@pytest.mark.parametrize("call", [stepped, applied])
@pytest.mark.parametrize("kind", ["gru", "rnn_tanh with zoneout"])
def test_a_half_h_is_never_rounded_between_calls(kind, call):
    w, x, start, options = slow(kind, "bfloat16")
    one, h = jax.jit(functools.partial(call, ours.Params.from_weights(w), **options)), start
    for x_t in x:
        h = one(x_t, h)
    support.assert_close(h[0], expected_y(w, x, start, options)[-1], "bfloat16")
    with pytest.raises(TypeError, match="carry"):
        jax.lax.scan(lambda h, x_t: (one(x_t, h), None), start, x)


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="an older JAX refuses in its own words")
@pytest.mark.parametrize("call", [stepped, applied])
def test_a_loop_that_carries_a_half_h_is_told_the_repair(call):
    w, x, start, _ = slow("gru", "bfloat16")
    one = functools.partial(call, ours.Params.from_weights(w), x[0])
    for mistake in [
        lambda: jax.lax.scan(lambda state, _: (cuprnn.State(one(state)), None), cuprnn.State(start), x),
        lambda: jax.lax.scan(lambda h, _: (one(h).astype(h.dtype), None), start, x),
        lambda: jax.lax.fori_loop(0, 2, lambda _, h: one(h), start),
        lambda: jax.lax.while_loop(lambda h: h.sum() < 0, one, start),
    ]:
        with pytest.raises(TypeError, match=r"Start the loop from h.astype\('float32'\)"):
            mistake()
    _, each_alone = jax.lax.scan(lambda count, h: (count + 1, one(h)), 0, start[None])
    support.assert_close(each_alone[0], one(start), "float32")
