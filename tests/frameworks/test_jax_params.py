"""`Params` and dicts of arrays: their first values, and their way through JAX's libraries."""

import pickle

import numpy as np
import pytest

import cuprnn
from tests import support
from tests.frameworks import jax_support
from tests.frameworks.jax_support import jax, loss, on_devices, ours, small

device, pytestmark = jax_support.device, jax_support.pytestmark


class Orthogonal(cuprnn.Cell):
    states = ("h",)

    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs), "R": (hidden, hidden), "gain": ()}

    def initialize(self, w, rng):
        w["R"][...] = np.linalg.qr(rng.standard_normal(w["R"].shape))[0]

    def step(self, w, x, h):
        return np.tanh(x @ w["W"].T + w["gain"] * h @ w["R"].T)


@pytest.mark.slow
def test_init_draws_as_cuprnns_does():
    spec = {"layer_norm": True, "learned_state": True, "peephole": True, "ensemble": 2}
    params = jax.jit(lambda key: ours.init(key, "lstm", 3, 16, **spec))(jax.random.key(0))
    w = cuprnn.init("lstm", 3, 16, **spec)
    assert params.spec == w.spec
    for name in w:
        assert np.array_equal(params[name], params.to_weights()[name])
        if name.startswith(("weight", "bias")):
            assert 0.2 < abs(params[name]).max() <= 0.25 and not np.array_equal(*params[name])
        else:
            assert np.array_equal(params[name], w[name])


def test_a_key_gives_the_weights_and_masks_of_release_0_1():
    params = ours.init(jax.random.key(7), "lstm", 2, 3, num_layers=2, layer_norm=True, learned_state=True)
    released = [0.2010217, 0.22572662, -0.2187451, -0.24150102, 1]
    support.assert_close(params.flat[::53], np.array(released), "float32")

    def last(key):
        x = np.linspace(-1, 1, 16, dtype="float32").reshape(4, 2, 2)
        return ours.apply(params, x, dropout=0.5, recurrent_dropout=0.5, zoneout=0.3, seed=key)[0][-1, 1]

    released = [[-0.20849697, 0.39214805, 0.62034643], [0.20009319, 0.24039035, -0.33801797]]
    support.assert_close(
        jax.vmap(last)(jax.random.split(jax.random.key(8), 2)), np.array(released), "float32"
    )


@on_devices
@pytest.mark.slow
def test_a_cells_own_first_values_under_jit_and_vmap(device):
    def init(key):
        return ours.init(key, Orthogonal(), 3, 8)

    keys = jax.random.split(jax.random.key(0), 2)
    first, second = np.asarray(jax.jit(jax.vmap(init))(keys)["R_l0"])
    support.assert_close(first @ first.T, np.eye(8), "float32")
    assert np.array_equal(second, init(keys[1])["R_l0"]) and not np.array_equal(first, second)


@pytest.mark.parametrize("settings", [{"bidirectional": True}, {"cell": Orthogonal(), "ensemble": 2}])
def test_a_dict_of_arrays_has_the_same_results_and_gradients(settings):
    case, params = small(learned_state=True, **settings)
    value, gradients = jax.value_and_grad(loss)(dict(params), case.x, spec=params.spec)
    expected_value, expected = jax.value_and_grad(loss)(params, case.x)
    assert value == expected_value
    support.assert_same_bits(gradients, dict(expected))


def test_a_dict_that_does_not_fit_is_refused():
    case, params = small()
    arrays, matrix = dict(params), params["weight_ih_l0"]
    for error, message, given in [
        (ValueError, "lacks weight_hh_l0, .* and has kernel", {"weight_ih_l0": matrix, "kernel": matrix}),
        (ValueError, "weight_ih_l0 must have shape .* transpose", arrays | {"weight_ih_l0": matrix.T}),
        (TypeError, "float16 and float32", arrays | {"weight_ih_l0": matrix.astype("float16")}),
    ]:
        with pytest.raises(error, match=message):
            ours.apply(given, case.x, spec=params.spec)
    with pytest.raises(TypeError, match="needs spec="):
        ours.apply(arrays, case.x)


def saved_and_blank():
    """Parameters with an optimiser's state, and the same tree with zeros."""
    params = ours.init(jax.random.key(0), Orthogonal(), 3, 4, dtype="bfloat16")
    tree = {"rnn": params, "optimiser": pytest.importorskip("optax").adam(0.1).init(params)}
    return tree, jax.tree.map(jax.numpy.zeros_like, tree)


def assert_restored(found, tree):
    assert jax.tree.structure(found) == jax.tree.structure(tree) and found["rnn"].flat.dtype == "bfloat16"
    support.assert_same_bits(found["rnn"].flat, tree["rnn"].flat)


def test_through_flax_serialization():
    serialization, (tree, blank) = pytest.importorskip("flax.serialization"), saved_and_blank()
    assert_restored(serialization.from_bytes(blank, serialization.to_bytes(tree)), tree)


def test_through_orbax(tmp_path):
    orbax, (tree, blank) = pytest.importorskip("orbax.checkpoint"), saved_and_blank()
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", tree)
        checkpointer.wait_until_finished()
        assert_restored(checkpointer.restore(tmp_path / "saved", blank), tree)


def test_a_state_dict_from_orbax_does_not_load_as_another_function(tmp_path):
    orbax, serialization = map(pytest.importorskip, ("orbax.checkpoint", "flax.serialization"))
    saved, other = (ours.init(jax.random.key(0), cell, 4, 4) for cell in ("rnn_tanh", "rnn_relu"))
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", serialization.to_state_dict(saved))
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "saved", serialization.to_state_dict(other))
    support.assert_same_bits(serialization.from_state_dict(saved, state).flat, saved.flat)
    with pytest.raises(ValueError, match=r"was saved for .*rnn_tanh"):
        serialization.from_state_dict(other, state)


def test_through_pickle():
    tree, _ = saved_and_blank()
    assert_restored(pickle.loads(pickle.dumps(tree)), tree)


@pytest.mark.parametrize(
    "other", [{"bidirectional": True, "merge": "sum"}, {"num_layers": 2, "activation": "relu"}], ids=str
)
def test_flaxs_bytes_do_not_load_as_another_function(other):
    serialization = pytest.importorskip("flax.serialization")
    saved, target = (ours.init(jax.random.key(0), "gru", 4, 4, **each) for each in ({"num_layers": 2}, other))
    assert saved.flat.shape == target.flat.shape
    with pytest.raises(ValueError, match=r"rnn was saved for .*num_layers=2"):
        serialization.from_bytes({"rnn": target}, serialization.to_bytes({"rnn": saved}))


def test_flaxs_bytes_of_release_0_1_open():
    serialization = pytest.importorskip("flax.serialization")
    released = bytes.fromhex("81a4666c6174c71d01939104a7666c6f61743332c4100000803f000000400000404000008040")
    found = serialization.from_bytes(ours.init(jax.random.key(0), "rnn_tanh", 1, 1), released)
    assert found.flat.tolist() == [1, 2, 3, 4]


def test_flax_s_state_dict_holds_only_arrays():
    serialization = pytest.importorskip("flax.serialization")
    params = ours.init(jax.random.key(0), "gru", 3, 4)
    state = jax.device_put(serialization.to_state_dict(params))
    assert np.array_equal(serialization.from_state_dict(params, state).flat, params.flat)
