"""`cuprnn.jax.apply` under `vmap` and on a mesh, against the same calls made one by one."""

import functools

import numpy as np
import pytest

import cuprnn
from tests import support
from tests.frameworks import jax_support
from tests.frameworks.jax_support import jax, jnp, loss, on_devices, ours, small

device, passes, pytestmark = jax_support.device, jax_support.passes, jax_support.pytestmark

P = jax.sharding.PartitionSpec
CALLS = 3
set_mesh = jax.set_mesh if hasattr(jax, "set_mesh") else jax.sharding.use_mesh


def arguments_of(case):
    """Those of `apply` that may be traced."""
    traced = {name: case.options[name] for name in ("lengths", "mask", "reset") if name in case.options}
    traced = jax.tree.map(np.asarray, traced, is_leaf=lambda value: isinstance(value, list))
    return {"params": ours.Params.from_weights(case.w), "x": case.x, "state": case.state, **traced}


def mapped_calls(mapped, cell="lstm", **settings):
    """Each call's arguments; the same with those in `mapped` stacked; and `vmap`'s axes."""
    drawn = [arguments_of(small(cell, data_seed=seed, **settings)[0]) for seed in range(CALLS)]
    for index, each in enumerate(drawn):
        each.update({"lengths": np.roll(each["lengths"], index)} if "lengths" in each else {})
    calls = [drawn[0] | {name: each[name] for name in mapped} for each in drawn]
    stacked = drawn[0] | {name: stack([each[name] for each in drawn]) for name in mapped}
    return calls, stacked, ({name: 0 if name in mapped else None for name in stacked},)


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def assert_trees_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        support.assert_close(*pair, "float32")


def run(arguments, **options):
    return ours.apply(**arguments, **options)


def with_gradients(function, arguments):
    """Its results, and the gradients of their sum of squares."""

    def squares(moved):
        results = function(arguments | moved)
        return sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(results)), results

    return jax.grad(squares, has_aux=True)({name: arguments[name] for name in ("params", "x", "state")})[::-1]


LENGTHS = [3, 7, 0, 1, 5]
WAYS = {  # what is mapped, the settings, and the batch and the ensemble that should run
    "x": (["x"], {"lengths": LENGTHS, "mask": True, "bidirectional": True}, (15, 0)),
    "flags": (["state", "lengths", "reset"], {"lengths": LENGTHS, "reset": True}, (15, 0)),
    "params": (["params"], {"lengths": LENGTHS, "reset": True, "num_layers": 2}, (5, 3)),
    "both": (["params", "x", "mask"], {"mask": True, "cell": cuprnn.cells.LEM()}, (5, 3)),
    "x-of-ensembles": (["x"], {"ensemble": 2, "shared": False, "mask": True}, (15, 2)),
    "ensembles": (["params", "x"], {"ensemble": 2, "mask": True}, (5, 6)),
    "ragged-members": (["params", "lengths"], {"lengths": LENGTHS}, (5, 0)),
}


@on_devices
@pytest.mark.parametrize(("mapped", "settings", "shape"), WAYS.values(), ids=list(WAYS))
def test_vmap_inside_and_outside_grad(mapped, settings, shape, device, passes):
    calls, stacked, axes = mapped_calls(mapped, **settings)
    own_gradients = jax.jit(functools.partial(with_gradients, run))
    results, gradients = stack(list(map(own_gradients, calls)))
    assert_trees_close(jax.jit(jax.vmap(own_gradients, axes))(stacked), (results, gradients))

    passes.clear()
    totals = {
        name: each if name in mapped else jax.tree.map(lambda leaf: leaf.sum(axis=0), each)
        for name, each in gradients.items()
    }
    assert_trees_close(
        jax.jit(functools.partial(with_gradients, jax.vmap(run, axes)))(stacked), (results, totals)
    )
    assert {(each.size, each.ensemble) for each in passes} == {shape}
    assert len(passes) == 2 * (CALLS if shape == (5, 0) else 1)


@on_devices
@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="an older XLA may not merge equal calls")
@pytest.mark.parametrize("mapped", ["x", "params"])
def test_each_calls_own_gradient_comes_from_one_pass_of_an_ensemble(mapped, device, passes):
    _, stacked, (axes,) = mapped_calls([mapped], "gru")
    both = jax.jit(jax.vmap(jax.value_and_grad(loss), (axes["params"], axes["x"])))
    jax.block_until_ready(both(stacked["params"], stacked["x"]))
    assert [each[:3] for each in passes] == [("train", 5, CALLS), ("dw", 5, CALLS)]


@on_devices
@pytest.mark.parametrize("mapped", ["x", "params", "seed"])
@pytest.mark.slow
def test_each_mapped_call_draws_the_masks_that_it_would_alone(mapped, device):
    calls, stacked, (axes,) = mapped_calls({mapped} - {"seed"}, num_layers=2)
    keys = jax.random.split(jax.random.key(0), CALLS)

    @jax.jit
    def noisy(arguments, key):
        return with_gradients(functools.partial(run, dropout=0.3, zoneout=0.2, seed=key), arguments)

    expected = stack([noisy(call, keys[index * (mapped == "seed")]) for index, call in enumerate(calls)])
    found = jax.vmap(noisy, (axes, 0 if mapped == "seed" else None))(
        stacked, keys if mapped == "seed" else keys[0]
    )
    assert_trees_close(found, expected)


def test_nested_vmaps_along_other_axes():
    _, stacked, _ = mapped_calls(["params", "x"], "gru")
    inner = jax.vmap(lambda params, x: ours.apply(params, x, output="last")[0], (None, 2))
    found = jax.vmap(inner, (0, None))(stacked["params"], np.moveaxis(stacked["x"], 0, 2))
    members = [cuprnn.Weights(stacked["params"].spec, flat) for flat in stacked["params"].flat]
    expected = [[cuprnn.infer(w, x, output="last")[0] for x in stacked["x"]] for w in members]
    support.assert_close(found, np.array(expected), "float32")


def test_a_jacobian_runs_forward_once(passes):
    case, params = small(size=1, hidden_size=3)
    jacobian = jax.jacrev(lambda x: ours.apply(params, x, output="last")[0][0])(case.x)
    jacobian.block_until_ready()
    assert [each.name for each in passes] == ["train", "dx", "dx", "dx"]
    for row, dy in zip(jacobian, np.eye(3, dtype="float32"), strict=True):
        tape = cuprnn.forward(case.w, case.x, output="last")[2]
        support.assert_close(row, cuprnn.backward(tape, dy[None])[1], "float32")


def test_the_residuals_of_mapped_calls_can_be_used_one_by_one():
    calls, stacked, _ = mapped_calls(["x"], "gru")
    params = stacked["params"]
    _, pull_backs = jax.vmap(lambda x: jax.vjp(lambda params: loss(params, x), params))(stacked["x"])
    (found,) = jax.lax.map(lambda pull_back: pull_back(np.float32(1)), pull_backs)
    assert_trees_close(found, stack([jax.grad(loss)(params, call["x"]) for call in calls]))


def test_vmap_over_no_calls():
    case, params = small()
    assert jax.vmap(jax.grad(loss), (None, 0))(params, case.x[None][:0]).flat.shape == (0, params.flat.size)


def mesh_of(kind):
    return jax.make_mesh(
        (2,), ("data",), axis_types=(getattr(jax.sharding.AxisType, kind),), devices=jax.devices("cpu")
    )


def on_two_devices():
    """Arguments, how to split them by sequence, and their results and gradients on one device."""
    arguments = arguments_of(small(size=6, lengths=[*LENGTHS, 2], reset=True, num_layers=2)[0])
    specs = dict.fromkeys(arguments, P(None, "data")) | {"params": P(), "lengths": P("data")}
    return arguments, specs, jax.jit(functools.partial(with_gradients, run))(arguments)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_splits_the_work_and_its_gradient(check_vma, passes):
    arguments, specs, expected = on_two_devices()
    split = jax.shard_map(
        run, mesh=mesh_of("Auto"), in_specs=(specs,), out_specs=P(None, "data"), check_vma=check_vma
    )
    jax.block_until_ready(expected)
    passes.clear()
    assert_trees_close(jax.jit(functools.partial(with_gradients, split))(arguments), expected)
    assert sorted(each[:2] for each in passes) == [("dw dx dstates", 3)] * 2 + [("train", 3)] * 2


def test_a_gradient_inside_shard_map_is_summed_over_the_devices():
    case, params = small(size=6)

    def gradient(params, x):
        by_sequence = jax.vmap(lambda params, x: loss(params, x[:, None]), (None, 1))
        return jax.grad(lambda params: jax.lax.psum(by_sequence(params, x).sum(), "data"))(params)

    split = jax.shard_map(gradient, mesh=mesh_of("Auto"), in_specs=(P(), P(None, "data")), out_specs=P())
    assert_trees_close(jax.jit(split)(params, case.x), jax.grad(loss)(params, case.x))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_input_under_plain_jit(kind):
    arguments, specs, expected = on_two_devices()
    mesh = mesh_of(kind)
    placed = {name: jax.device_put(arguments[name], jax.NamedSharding(mesh, specs[name])) for name in specs}
    with jax.default_device(None), set_mesh(mesh):
        found = jax.jit(functools.partial(with_gradients, run))(placed)
    assert_trees_close(found, expected)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_vmap_along_a_sharded_axis(kind):
    (case, params), mesh = small(size=6), mesh_of(kind)
    halves = jax.device_put(np.stack(np.split(case.x, 2, axis=1)), jax.NamedSharding(mesh, P("data")))
    expected, params = jax.grad(loss)(params, case.x), jax.tree.map(np.asarray, params)
    with jax.default_device(None), set_mesh(mesh):
        found = jax.jit(jax.grad(lambda *both: jax.vmap(loss, (None, 0))(*both).sum()))(params, halves)
    assert_trees_close(found, expected)


def test_shards_with_one_seed_draw_their_own_masks():
    case, params = small(size=3, num_layers=2)
    x, by_sequence = np.concatenate([case.x, case.x], 1), P(None, "data")

    def dropped(x):
        return ours.apply(params, x, dropout=0.5, seed=1)[0]

    first, second = np.split(
        jax.shard_map(dropped, mesh=mesh_of("Auto"), in_specs=by_sequence, out_specs=by_sequence)(x), 2, 1
    )
    assert np.isfinite([first, second]).all() and not np.allclose(first, second)
    whole = jax.shard_map(dropped, mesh=mesh_of("Auto"), in_specs=P(), out_specs=P())
    support.assert_same_bits(whole(x), dropped(x))
