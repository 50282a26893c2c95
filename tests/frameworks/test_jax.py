"""`cuprnn.jax` against the reference, under JAX's transformations."""

import functools

import numpy as np
import pytest

import cuprnn
from tests import support
from tests.frameworks.variants import over_variants

jax = pytest.importorskip("jax")
jnp = jax.numpy
ours = pytest.importorskip("cuprnn.jax")

pytestmark = pytest.mark.filterwarnings("ignore:.*slow reference back end")
on_devices = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(autouse=True)
def device(request):
    """JAX's default device: the CPU unless a test names another."""
    name = getattr(request, "param", "cpu")
    with jax.default_device(jax.devices(name)[0]):
        yield name


def run_case(case, device, backend="auto"):
    """`support.run` of a case, under `jit` with everything traced that may be."""
    static = dict(case.options)
    traced = {name: static.pop(name) for name in ("lengths", "mask", "reset", "seed") if name in static}

    @jax.jit
    def both_ways(params, x, state, cotangents, traced):
        function = functools.partial(ours.apply, backend=backend, **static, **traced)
        results, pull_back = jax.vjp(function, params, x, state)
        return *results, *pull_back(cotangents)

    arguments = ours.Params.from_weights(case.w), case.x, case.state, (case.dy, case.dstate), traced
    y, state, dw, dx, dstate = both_ways(*jax.device_put(arguments, jax.devices(device)[0]))
    assert y.devices() == {jax.devices(device)[0]} and y.dtype == dw.flat.dtype == case.w.dtype
    return support.named(y, state, dw.to_weights(), dx, dstate)


def check(case, device, backend="auto"):
    expected = support.run(support.widened(case), support.CPU)
    support.assert_results_close(run_case(case, device, backend), expected, case)


def small(cell="lstm", **settings):
    case = support.random_case(cell, precision="float32", **settings)
    return case, ours.Params.from_weights(case.w)


def loss(params, x, **options):
    return jnp.square(ours.apply(params, x, **options)[0]).sum()


@on_devices
@over_variants
def test_results_and_gradients_follow_the_reference(settings, device):
    check(support.random_case(precision="float32", **settings), device)


@support.everywhere
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float32"])
def test_each_back_end_and_dtype(precision, target):
    check(support.random_case(precision=precision, num_layers=2), target.device, target.backend)


def test_float64_needs_jaxs_switch():
    case = support.random_case("gru", num_layers=2, dropout=0.3, seed=(1 << 40) + 5)
    with jax.enable_x64(True):
        check(case, "cpu")
    with jax.enable_x64(False), pytest.raises(TypeError, match="jax_enable_x64"):
        ours.Params.from_weights(case.w)


@on_devices
def test_grad_outside_jit_and_without_a_state(device):
    case, params = small()
    y, _, tape = cuprnn.forward(case.w, case.x)
    support.assert_close(jax.grad(loss)(params, case.x).flat, cuprnn.backward(tape, 2 * y)[0].flat, "float32")


def test_a_broadcast_state_and_a_half_c_get_gradients_of_their_own_form():
    case = support.random_case(precision="bfloat16")
    check(case.but(state=cuprnn.State(case.state.h[0, 0], case.state.c[:, :1].astype(case.w.dtype))), "cpu")


@on_devices
def test_vmap_gives_each_member_its_own_gradient(device):
    case, params = small("gru")
    xs = np.stack([case.x, -case.x, case.x / 2])
    together = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(params, xs)
    for flat, x in zip(together.flat, xs, strict=True):
        support.assert_close(flat, jax.grad(loss)(params, x).flat, "float32")


@on_devices
def test_pieces_in_a_rematerialised_scan_equal_the_whole(device):
    case, params = small(steps=6)

    def in_pieces(params):
        piece = jax.checkpoint(lambda state, x: ours.apply(params, x, state)[::-1])
        _, ys = jax.lax.scan(piece, case.state, case.x.reshape(3, 2, *case.x.shape[1:]))
        return jnp.square(ys).sum()

    whole = jax.grad(loss)(params, case.x, state=case.state)
    support.assert_close(jax.jit(jax.grad(in_pieces))(params).flat, whole.flat, "float32")


@pytest.mark.parametrize(("steps", "size"), [(0, 2), (3, 0)])
def test_empty_input(steps, size):
    check(small(steps=steps, size=size)[0], "cpu")


def test_a_key_or_an_integer_fixes_the_masks():
    case, params = small(num_layers=2)
    keys = jax.random.key(0), jax.random.PRNGKey(0), jax.random.key(1), (1 << 63) + 7
    typed, raw, other, large = (ours.apply(params, case.x, dropout=0.5, seed=key)[0] for key in keys)
    assert np.array_equal(typed, raw) and not np.array_equal(typed, other)
    support.assert_same_bits(large, cuprnn.forward(case.w, case.x, dropout=0.5, seed=keys[-1])[0])


def test_zoneout_without_a_seed_is_its_expectation_and_has_no_gradient():
    case, params = small()
    expected, _ = cuprnn.infer(case.w, case.x, zoneout=0.3)
    support.assert_same_bits(ours.apply(params, case.x, zoneout=0.3)[0], expected)
    with pytest.raises(cuprnn.Unsupported, match="seed"):
        jax.grad(loss)(params, case.x, zoneout=0.3)


def test_init_draws_as_cuprnns_does():
    spec = {"layer_norm": True, "learned_state": True, "peephole": True}
    params = jax.jit(lambda key: ours.init(key, "lstm", 3, 16, **spec))(jax.random.key(0))
    w = cuprnn.init("lstm", 3, 16, **spec)
    assert params.spec == w.spec
    for name in w:
        if name.startswith(("weight", "bias")):
            assert params[name].shape == w[name].shape and 0.2 < abs(params[name]).max() <= 0.25
        else:
            assert np.array_equal(params[name], w[name])


def test_bad_arguments_raise_while_tracing():
    case, params = small(num_layers=2)
    for error, message, options in [
        (ValueError, "state.h must be", {"state": case.state.h[:1]}),
        (TypeError, "must be float32", {"state": case.state.h.astype("float16")}),
        (ValueError, "0..7", {"lengths": [8, 1, 1, 1, 1]}),
        (ValueError, "one entry for each", {"lengths": jnp.ones(4, int)}),
        (ValueError, "mask must be", {"mask": np.ones((5, 7), bool)}),
        (ValueError, "needs a seed", {"dropout": 0.5}),
        (ValueError, "seed must be", {"dropout": 0.5, "seed": -1}),
        (ValueError, "output", {"output": "first"}),
    ]:
        with pytest.raises(error, match=message):
            jax.eval_shape(functools.partial(loss, **options), params, case.x)
    with pytest.raises(TypeError, match="from_weights"):
        ours.apply(case.w, case.x)


def test_traced_lengths_are_checked_when_the_call_runs():
    case, params = small()
    with pytest.raises(Exception, match=r"lengths must lie in 0\.\.T"):
        jax.jit(loss)(params, case.x, lengths=np.array([8, 1, 1, 1, 1])).block_until_ready()


def test_a_gradient_of_a_gradient_raises():
    case, params = small()
    with pytest.raises(ValueError, match="JVP"):
        jax.grad(lambda x: jax.grad(loss, 1)(params, x).sum())(case.x)
