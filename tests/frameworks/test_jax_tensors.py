"""Given values, several outputs, states with axes, nested parameters, no input and checkpoints."""

import functools

import numpy as np
import pytest

import cuprnn
from tests import support
from tests.cells.tensors import TENSOR_CELLS, MultiHeadAttention
from tests.core.tensor_cells import Attention
from tests.core.test_tensors import OPTIONS, RAGGED, case_of
from tests.frameworks import jax_support
from tests.frameworks.jax_support import check, enable_x64, jax, jnp, on_devices, ours
from tests.frameworks.tensor_cases import BACKENDS, CASES, Counter, each_checkpoint

device, passes, pytestmark = jax_support.device, jax_support.passes, jax_support.pytestmark
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def assert_trees_close(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        support.assert_close(np.asarray(one), np.asarray(other), "float32")


@pytest.mark.parametrize(("cell", "which", "device"), CASES, indirect=["device"])
def test_options(cell, which, device):
    check(case_of(cell, precision="float32", **OPTIONS[which]), device, BACKENDS[device])


@pytest.mark.slow
def test_the_compiled_cpu():
    check(case_of("attention", precision="float32", **RAGGED), "cpu", "cpu")


@pytest.mark.slow
@on_devices
@pytest.mark.parametrize("cell", ["attention"])
def test_a_half_type(cell, device):
    check(
        case_of(cell, precision="bfloat16", num_layers=2, hidden_size=16, **RAGGED), device, BACKENDS[device]
    )


@on_devices
@each_checkpoint
def test_checkpoints(cell, settings, device):
    check(
        case_of(cell, precision="float32", steps=10, num_layers=2, dropout=0.2, **settings),
        device,
        BACKENDS[device],
    )


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_checkpoints_on_two_streams(shares_gpu, device):
    test_checkpoints("lstm", {"checkpoint": 3}, device)


def test_checkpoints_keep_less_for_backward():
    params, x = ours.init(jax.random.key(0), "lstm", 2, 32), jnp.ones((400, 3, 2))

    def run(checkpoint):
        return lambda params: ours.apply(params, x, output="last", checkpoint=checkpoint)[0]

    def kept(checkpoint):
        residuals = jax.eval_shape(lambda: jax.vjp(run(checkpoint), params)[1])
        return sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(residuals))

    assert 8 * kept(True) < kept(None) and 4 * kept(True) < kept(1)
    assert_trees_close(run(True)(params), run(None)(params))
    with pytest.raises(ValueError, match="checkpoint"):
        run(0)(params)


def scanned(params, x, state, given, mask=None, reset=None, **options):
    def one(state, inputs):
        x_t, mask, reset, time = inputs
        flags = {"mask": mask, "reset": reset, "first_step": time}
        return ours.step(params, x_t, state, given=given, **flags, **options)[::-1]

    return jax.lax.scan(one, state, (x, mask, reset, jnp.arange(len(x))))[::-1]


def assert_steps_like_the_reference(case):
    options = dict(case.options)
    given, members = options.pop("given", None), case.w.spec.ensemble

    @quick_jit
    def both_ways(*arguments):
        def run(*arguments):
            ys, state = scanned(*arguments, **options)
            return tuple(y.swapaxes(0, 1) if members else y for y in ys), state

        results, pull_back = jax.vjp(run, *arguments)
        return *results, *pull_back((tuple(case.dy), case.dstate))

    with enable_x64():
        y, state, dw, *others = both_ways(ours.Params.from_weights(case.w), case.x, case.state, given)
    found = support.named(y, state, dw.to_weights(), *others)
    support.assert_results_close(found, support.run(case, support.CPU), case)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "settings"), [("attention", {"mask": True, "ensemble": 2}), ("generator", {"num_layers": 2})]
)
def test_steps_in_a_scan(cell, settings):
    assert_steps_like_the_reference(case_of(cell, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pointer", "conv_gru"])
def test_every_operation_in_a_step(name, monkeypatch):
    monkeypatch.setattr("cuprnn._compiler.matrices.MOST_PIECES", 0)
    cell = TENSOR_CELLS[name]
    step = cuprnn.Spec(cell, 5, 8)._steps[5]
    sizes = {"steps": 3, "size": 3, "input_size": 5, "hidden_size": 8}
    assert_steps_like_the_reference(
        support.random_case(cell, output=(*step.states, *dict(step.taps)), **sizes)
    )


def test_a_state_without_axes():
    params, x = ours.init(jax.random.key(0), Counter(), 1, 4), jnp.ones((3, 2, 1))
    y, state = ours.apply(params, x, ours.step(params, x[0])[1], backend="reference")
    assert state.count.shape == (1, 2) and (state.count == 4).all() and (y[-1] == 3).all()


def decoder():
    """Its arguments by name, and a function of them."""
    apply = functools.partial(ours.apply, backend="reference")
    rng, shapes = (
        np.random.default_rng(0),
        {"x": (3, 4, 3), "memory": (4, 5, 3), "bias": (5,), "sharpness": (4,)},
    )
    values = {name: jnp.asarray(rng.standard_normal(shape), "float32") for name, shape in shapes.items()}

    def run(values, function=apply):
        given = {name: values[name] for name in ("memory", "bias", "sharpness")}
        return function(values["w"], values["x"], None, given=given, output=("weights", "h"))

    return values | {"w": ours.init(jax.random.key(0), Attention(), 3, 4)}, run


def loss_of(results):
    return sum(jnp.sin(3 * each).sum() for each in jax.tree.leaves(results))


@pytest.mark.slow
@pytest.mark.parametrize("mapped", ["x memory bias", "w", "w sharpness"])
def test_vmap_is_like_a_loop(mapped):
    shared, run = decoder()
    own = {name: jax.tree.map(lambda a: jnp.stack([a, jnp.cos(a)]), shared[name]) for name in mapped.split()}

    def everything(values):
        values = shared | values
        of_w = jax.grad(lambda w: loss_of(run(values | {"w": w})))(values["w"])
        return run(values), of_w, jax.grad(lambda values: loss_of(run(values)))(values)

    expected = quick_jit(lambda own: jax.lax.map(everything, own))(own)
    assert_trees_close(quick_jit(jax.vmap(everything))(own), expected)
    together = quick_jit(jax.grad(lambda own: loss_of(jax.vmap(lambda values: run(shared | values))(own))))(
        own
    )
    assert_trees_close(together, {name: expected[2][name] for name in own})


def test_mapped_given_values_run_as_one_batch(passes):
    values, run = decoder()
    jax.block_until_ready(jax.vmap(lambda bias: run(values | {"bias": bias}))(jnp.ones((3, 5))))
    assert [each[:3] for each in passes] == [("infer", 12, 0)]


@pytest.mark.slow
def test_shards_have_their_own_given_values_and_share_the_others():
    (values, run), by = decoder(), jax.sharding.PartitionSpec
    specs = {"w": by(), "bias": by(), "x": by(None, "data"), "memory": by("data"), "sharpness": by("data")}
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",))
    split = jax.shard_map(run, mesh=mesh, in_specs=(specs,), out_specs=by(None, "data"))
    found, expected = (
        jax.jit(jax.value_and_grad(lambda v, f=f: loss_of(f(v))))(values) for f in (split, run)
    )
    assert_trees_close(found, expected)


@pytest.mark.slow
def test_a_number_serves_as_a_scalar_and_has_a_gradient():
    values, run = decoder()
    whole = quick_jit(jax.grad(lambda each: loss_of(run(values | {"sharpness": each}))))
    assert_trees_close(run(values | {"sharpness": 2}), run(values | {"sharpness": jnp.full(4, 2.0)}))
    assert_trees_close(whole(0.5), whole(jnp.full(4, 0.5)).sum())
    half = jax.tree.map(lambda each: each.astype("bfloat16"), values)
    assert jax.eval_shape(lambda each: run(half | {"sharpness": each}), 0.5)[0][0].dtype == "bfloat16"


@pytest.mark.parametrize("function", [ours.apply, ours.step])
def test_bad_given_values_and_outputs(function):
    values, run = decoder()
    values["x"] = values["x"][0] if function is ours.step else values["x"]
    with pytest.raises(ValueError, match="needs the given value 'memory'"):
        function(values["w"], values["x"])
    with pytest.raises(ValueError, match=r"has .* = 4, but"):
        run(values | {"bias": jnp.ones(4)}, function)
    with pytest.raises(TypeError, match=r"given\['bias'\] must be float32"):
        run(values | {"bias": jnp.ones(5, "int32")}, function)
    with pytest.raises(ValueError, match="output names 'weight'"):
        function(values["w"], values["x"], output=("weight",))


@pytest.mark.slow
def test_nested_parameters_by_dotted_names_or_in_nested_dicts():
    params, x = ours.init(jax.random.key(0), MultiHeadAttention(), 3, 4), jnp.ones((2, 2, 3))
    options = {
        "given": {"memory": jnp.ones((5, 3)), "share": 1.0},
        "spec": params.spec,
        "backend": "reference",
    }
    dotted = dict(params)
    nested = {name: each for name, each in dotted.items() if "." not in name}
    nested["core"] = {name.removeprefix("core."): each for name, each in dotted.items() if "." in name}
    flat, tree = map(quick_jit(jax.grad(lambda w: loss_of(ours.apply(w, x, **options)))), (params, nested))
    assert_trees_close(tree["core"]["weight_ih_l0"], flat["core.weight_ih_l0"])
