"""Against the real Flax, linen and nnx: on files that it writes here, and on its live modules."""

import warnings

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import AssumptionWarning, FileError, from_arrays, from_flax, to_arrays, to_flax

jax = pytest.importorskip("jax")
linen, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
serialization = pytest.importorskip("flax.serialization")

X = np.random.default_rng(0).normal(0, 2, (2, 3, 4)).astype("float32")
CELLS = ("LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell")
UNDRAWN = dict.fromkeys(("kernel_init", "recurrent_kernel_init"), jax.nn.initializers.zeros)

pytestmark = pytest.mark.filterwarnings(
    "ignore::cuprnn.convert.AssumptionWarning", "ignore::DeprecationWarning"
)


@pytest.fixture(autouse=True)
def on_the_cpu():
    """On a GPU, JAX would multiply float32 in TF32."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def randomised(tree):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda leaf: rng.uniform(-0.6, 0.6, leaf.shape).astype(leaf.dtype), tree)


def variables_of(module):
    return randomised(jax.eval_shape(module.init, jax.random.key(0), X))


def nnx_rnn(kind, input_size=4, **settings):
    module = nnx.RNN(getattr(nnx, kind)(input_size, 5, rngs=nnx.Rngs(0), **UNDRAWN, **settings))
    nnx.update(module, randomised(nnx.state(module, nnx.Param)))
    return module


def assert_runs_as(w, expected):
    y = cuprnn.infer(w, X, batch_first=True)[0]
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-5, equal_nan=False)


def without_warnings():
    return warnings.catch_warnings(action="error", category=AssumptionWarning)


@pytest.fixture
def saved(tmp_path):
    def save(tree):
        (tmp_path / "model.bin").write_bytes(serialization.to_bytes(tree))
        return tmp_path / "model.bin"

    return save


@pytest.mark.slow
@pytest.mark.parametrize("kind", CELLS)
def test_linen_cells(saved, kind):
    module = linen.RNN(getattr(linen, kind)(5))
    variables = variables_of(module)
    y, named = module.apply(variables, X), {"cell": "rnn_tanh"} if kind == "SimpleCell" else {}
    with pytest.warns(AssumptionWarning, match="Flax stores only parameters"):
        assert_runs_as(cuprnn.load(path := saved(variables), **named), y)
    assert cuprnn.inspect(path)[0].wiring.axes == "BTI"
    with pytest.warns(AssumptionWarning, match="Flax stores only parameters"):
        assert_runs_as(from_flax(variables, **named), y)
    with without_warnings():
        assert_runs_as(from_flax(module, variables), y)
        assert_runs_as(from_flax(module.bind(variables)), y)
        assert_runs_as(from_arrays("flax", variables["params"]["cell"], **named), y)


@pytest.mark.parametrize("kind", CELLS)
def test_nnx_cells(saved, kind):
    module = nnx_rnn(kind)
    y, state = module(X), nnx.state(module, nnx.Param)
    pure = nnx.to_pure_dict(state)
    boxed = jax.tree.map(lambda leaf: {"value": leaf}, pure)
    named = {"cell": "rnn_tanh"} if kind == "SimpleCell" else {}
    for w in (
        cuprnn.load(saved(pure), **named),
        cuprnn.load(saved(boxed), **named),
        from_flax(state, **named),
        from_flax(nnx.state(module), **named),
    ):
        assert_runs_as(w, y)
    with without_warnings():
        assert_runs_as(from_flax(module), y)


def test_a_checkpoint_of_a_whole_model(saved):
    class Tagger(linen.Module):
        def setup(self):
            sides = [linen.RNN(linen.GRUCell(5, parent=None), parent=None) for _ in range(2)]
            self.encoder, self.head = linen.Bidirectional(*sides), linen.Dense(2)

        def __call__(self, x):
            return self.head(self.encoder(x))

    variables = variables_of(Tagger())
    path = saved({"step": 7, **variables, "opt_state": [{"mu": variables["params"]}], "loss": np.float32(2)})
    (info,) = cuprnn.inspect(path)
    assert (info.name, set(info.assumed)) == ("encoder", {"activation", "gate_activation"})
    arrays = cuprnn.convert.tensors(path, "params")
    assert list(arrays) == ["params/head/bias", "params/head/kernel"]
    y = cuprnn.infer(cuprnn.load(path), X, batch_first=True)[0]
    y = y @ arrays["params/head/kernel"] + arrays["params/head/bias"]
    np.testing.assert_allclose(y, Tagger().apply(variables, X), atol=1e-5, equal_nan=False)


def test_a_module_gives_what_a_tree_cannot():
    rnn = linen.RNN(linen.GRUCell(5, gate_fn=linen.hard_sigmoid, activation_fn=lambda x: x * (x > 0)))
    module = linen.Bidirectional(rnn, rnn, merge_fn=lambda a, b: a + b)
    variables = variables_of(module)
    with without_warnings():
        assert_runs_as(from_flax(module, variables), module.apply(variables, X))


@pytest.mark.slow
@pytest.mark.parametrize("api", ["linen", "nnx"])
@pytest.mark.parametrize(
    ("cell", "spec"),
    [
        ("lstm", {"num_layers": 2, "bidirectional": True, "merge": ["mul", "concat"]}),
        ("gru", {"bias": "input", "gate_activation": "hard_sigmoid_5", "activation": "softsign"}),
        ("rnn_relu", {"num_layers": 2, "reverse": True}),
    ],
)
def test_to_flax_computes_the_same_and_comes_back(random_weights, assert_same_function, api, cell, spec):
    w = random_weights(cell, 4, dtype="float32", **spec)
    made = to_flax(w, api) if api == "linen" else (to_flax(w, api),)
    assert_runs_as(w, made[0].apply(made[1], X) if api == "linen" else made[0](X))
    with without_warnings():
        assert_same_function(from_flax(*made), w, atol=1e-5)


def test_only_linen_holds_a_grus_recurrent_bias(random_weights):
    w = random_weights("gru", 4, dtype="float32")
    module, variables = to_flax(w)
    assert_runs_as(w, module.apply(variables, X))
    with pytest.raises(cuprnn.Unsupported, match=r"bias.*linen"):
        to_flax(w, "nnx")


@pytest.mark.slow
def test_what_either_side_lacks_is_refused_by_name(random_weights):
    for cell, spec in [("gru", {"reset_after": False}), ("lstm", {"peephole": True})]:
        with pytest.raises(cuprnn.Unsupported, match=next(iter(spec))):
            to_flax(random_weights(cell, **spec))
    with jax.enable_x64(False), pytest.raises(cuprnn.Unsupported, match="float64"):
        to_flax(random_weights("lstm"))
    with pytest.raises(cuprnn.Unsupported, match="residual"):
        from_flax(nnx_rnn("SimpleCell", residual=True))
    with pytest.raises(cuprnn.Unsupported, match="activation"):
        from_flax(nnx_rnn("SimpleCell", activation_fn=jax.nn.gelu))
    with pytest.raises(cuprnn.Unsupported, match="MGUCell"):
        from_flax(variables_of(linen.RNN(linen.MGUCell(2))))
    with pytest.raises(TypeError, match=r"from_flax\(module, variables\)"):
        from_flax(linen.RNN(linen.GRUCell(2)))


def test_layers_with_something_between_them_are_no_stack():
    model = nnx.Sequential(nnx_rnn("GRUCell"), jax.nn.relu, nnx_rnn("GRUCell", 5))
    for layer in (None, [0, 1]):
        with pytest.raises(ValueError, match="relu 'layers/1' between"):
            from_flax(model, layer=layer)
    model = linen.Sequential([linen.RNN(linen.GRUCell(3)), linen.Dense(3), linen.RNN(linen.GRUCell(3))])
    with pytest.raises(ValueError, match="'layers_1' between"):
        from_arrays("flax", variables_of(model))


def test_a_tree_that_holds_itself_is_refused():
    tree = {}
    tree["cell"] = tree
    for read in (from_flax, lambda tree: from_arrays("flax", tree)):
        with pytest.raises(ValueError, match="tree of parameters, values nest deeper"):
            read(tree)


def test_unlike_layers_and_flipped_time_in_a_sequential():
    cells = linen.GRUCell(4), linen.LSTMCell(2)
    model = linen.Sequential([linen.RNN(cell, reverse=True) for cell in cells])
    variables = variables_of(model)
    assert_runs_as(from_flax(model, variables), model.apply(variables, X))


@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_eleven_layers_keep_their_order(saved, random_weights, assert_same_function, api):
    w = random_weights("lstm", num_layers=11)
    tree = jax.tree.map(np.asarray, to_arrays(w, "flax", api=api))
    assert_same_function(from_arrays("flax", tree), w)
    assert_same_function(cuprnn.load(saved(tree), range(11)), w)


def test_bfloat16_in_chunks(saved, random_weights, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 16)
    w = random_weights("lstm", dtype="bfloat16", bias="recurrent")
    path = saved(to_arrays(w, "flax"))
    assert b"chunks" in path.read_bytes()
    assert cuprnn.load(path).flat.tobytes() == w.flat.tobytes()


def test_damaged_files(saved, random_weights, survives_mutation):
    tree = to_arrays(random_weights("gru", 2, 2, bidirectional=True, dtype="float16"), "flax")
    data = saved(tree).read_bytes()
    survives_mutation(data)
    path = saved(tree)
    for damaged, cause in [
        (data[:-1], "truncated"),
        (data.replace(b"float16", b"float64"), "but has 8 bytes"),
        (b"\x81\xa1a" * 200 + b"\x00", "limit of 100"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(FileError, match=rf"model\.bin.*{cause}"):
            cuprnn.load(path)
