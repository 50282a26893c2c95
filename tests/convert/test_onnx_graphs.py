"""Where an ONNX node's weights come from, and graphs that are damaged or lead astray."""

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import FileError

onnx = pytest.importorskip("onnx")
reference = pytest.importorskip("onnx.reference")
parser = pytest.importorskip("onnx.parser")

RNG = np.random.default_rng(0)
ARRAYS = {
    "a": RNG.normal(size=(1, 4, 6)).astype("float32"),
    "R": RNG.normal(size=(1, 4, 4)).astype("float32"),
    "q": RNG.integers(-100, 100, (1, 4, 6), "int8"),
}
NODE = "y = RNN <hidden_size = 4> (x, W, R)"


def ints(name, *values):
    return f"{name} = Constant <value = int64[{len(values)}] {{{', '.join(map(str, values))}}}> ()"


def model_of(*lines, functions="", output="y", inputs=""):
    header = '<ir_version: 9, opset_import: ["" : 19, "own" : 1]>'
    body = "\n".join(lines)
    model = parser.parse_model(
        f"{header} g (float[T, B, I] x{inputs}) => (float[] {output}) {{{body}}} {functions}"
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in ARRAYS.items()
    )
    return model


@pytest.fixture
def saved(tmp_path):
    def save(model):
        (tmp_path / "inner").mkdir(exist_ok=True)
        (tmp_path / "inner" / "model.bin").write_bytes(model.SerializeToString())
        return tmp_path / "inner" / "model.bin"

    return save


DERIVATIONS = {
    "slice": [
        ints("s", -2),
        ints("e", -99),
        ints("axes", 2),
        ints("step", -2),
        "W = Slice(a, s, e, axes, step)",
    ],
    "split": ["p, r = Split <axis = 2, num_outputs = 2> (a)", "W = Concat <axis = -1> (r, p, r)"],
    "split by sizes": [ints("n", 1, 3, 2), "p, W, r = Split <axis = 2> (a, n)"],
    "gather": [ints("i", 3, -1, 0), "W = Gather <axis = 2> (a, i)"],
    "reshape": [ints("s", 0, -1, 4), "b = Reshape(a, s)", "W = Transpose <perm = [0, 2, 1]> (b)"],
    "squeeze": [ints("z", 0), "b = Squeeze(a, z)", "c = Flatten(b)", "W = Unsqueeze(c, z)"],
    "cast": ["b = Cast <to = 10> (a)", "c = CastLike(b, a)", "W = Identity(c)"],
    "arithmetic": [
        "k = Constant <value_float = 3.0> ()",
        "b = Div(a, k)",
        "c = Neg(b)",
        "d = Sub(c, k)",
        "W = Add(d, a)",
    ],
    "weight norm": [ints("n", 2), "b = ReduceL2(a, n)", "W = Mul(a, b)"],
    "repeats": [ints("n", 1, 1, 2), "b = Tile(a, n)", "s = Shape(b)", "W = Expand(b, s)"],
    "filled": ["s = Shape(a)", "W = ConstantOfShape <value = float[1] {0.5}> (s)"],
    "quantised": [
        "s = Constant <value_floats = [0.1, 0.2, 0.3, 0.4]> ()",
        "z = Constant <value = int8[4] {-100, 2, 3, 100}> ()",
        "W = DequantizeLinear(q, s, z)",
    ],
}


@pytest.mark.parametrize("name", DERIVATIONS)
def test_derived_weights_are_those_of_onnxs_own_evaluator(saved, name):
    (expected,) = reference.ReferenceEvaluator(model_of(*DERIVATIONS[name], output="W")).run(None, {})
    w = cuprnn.load(saved(model_of(*DERIVATIONS[name], NODE)))
    np.testing.assert_allclose(w["weight_ih_l0"], expected[0], rtol=1e-6, equal_nan=False)


def test_subgraphs_see_outer_names_and_their_own(saved):
    branches = [
        f"{side}_branch = b () => (float[] y) {{ W = {op}(a) {NODE} }}"
        for side, op in (("then", "Identity"), ("else", "Neg"))
    ]
    path = saved(model_of(f"out = If <{', '.join(branches)}> (flag)", output="out", inputs=", bool flag"))
    assert [info.name for info in cuprnn.inspect(path)] == ["y", "y#2"]
    for index, sign in enumerate((1, -1)):
        np.testing.assert_array_equal(cuprnn.load(path, index)["weight_ih_l0"], sign * ARRAYS["a"][0])
    np.testing.assert_equal(cuprnn.convert.tensors(path), {"q": ARRAYS["q"]})


def test_a_node_in_a_function_takes_each_calls_arguments(saved):
    function = """<domain: "own", opset_import: ["" : 19]> layer <way> (x, R, a) => (y) {
        y = RNN <hidden_size = 4, direction: string = @way> (x, R, a) }"""
    calls = ['t = own.layer <way = "reverse"> (x, a, R)', "y = own.layer (t, R, R)"]
    path = saved(model_of(*calls, functions=function))
    assert [(info.spec.input_size, info.spec.reverse) for info in cuprnn.inspect(path)] == [
        (6, True),
        (4, False),
    ]
    np.testing.assert_array_equal(cuprnn.load(path, 0)["weight_ih_l0"], ARRAYS["a"][0])


@pytest.mark.parametrize("depth", [1, 150])
def test_a_state_that_the_graph_computes_is_noted_and_keeps_its_arrays(saved, depth):
    chain = [f"v{n + 1} = Neg(v{n})" for n in range(depth)]
    path = saved(model_of("v0 = Add(q, x)", *chain, f"y = RNN <hidden_size = 4> (x, a, R, , , v{depth})"))
    (info,) = cuprnn.inspect(path)
    assert not info.spec.learned_state and "feeds the node its initial h" in info.notes[0]
    assert list(cuprnn.convert.tensors(path)) == ["q"]


def test_a_constant_state_with_unlike_rows_is_refused(saved):
    path = saved(model_of("h = Neg(R)", "y = RNN <hidden_size = 4> (x, a, R, , , h)"))
    with pytest.raises(cuprnn.Unsupported, match="row to row"):
        cuprnn.load(path)
    assert not cuprnn.load(path, learned_state=False).spec.learned_state


def test_a_cell_without_a_node_is_found_by_pytorchs_names(saved, random_weights):
    w, model = random_weights("lstm"), model_of("y = Identity(x)")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, f"16k/rnn.{n[:-3]}") for n, a in w.items())
    np.testing.assert_array_equal(cuprnn.load(saved(model), "16k/rnn").flat, w.flat)


def with_external_weights(**entries):
    model = model_of("W = Identity(a)", NODE)
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


def test_external_data(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(model_of("W = Identity(a)", NODE), path, save_as_external_data=True, size_threshold=0)
    assert len(list(tmp_path.iterdir())) == 2
    np.testing.assert_array_equal(cuprnn.load(path)["weight_hh_l0"], ARRAYS["R"][0])
    np.testing.assert_equal(cuprnn.convert.tensors(path), {"q": ARRAYS["q"]})


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "../outer.data"}, "outside its folder"),
        ({"location": "{folder}/outer.data"}, "outside its folder"),
        ({"location": "link.data"}, "outside its folder"),
        ({"location": "absent.data"}, "missing"),
        ({"location": "near.data", "offset": 4}, "needs 96 bytes"),
        ({"location": "near.data", "offset": -4}, "needs 96 bytes"),
        ({"location": "near.data", "length": 10**15}, "does not fit"),
    ],
)
def test_external_data_stays_in_its_folder_and_its_file(tmp_path, saved, entries, cause):
    path = saved(with_external_weights(**entries | {"location": entries["location"].format(folder=tmp_path)}))
    for data in (tmp_path / "outer.data", path.with_name("near.data")):
        data.write_bytes(ARRAYS["a"].tobytes())
    path.with_name("link.data").symlink_to(tmp_path / "outer.data")
    with pytest.raises(FileError, match=rf"model\.bin.*{cause}"):
        cuprnn.load(path)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["W = Identity(x)"], "depend on the input 'x'"),
        (["W = RandomNormalLike(a)"], "RandomNormalLike"),
        (["W = Identity(nothing)"], "nothing defines"),
        (["W = Neg(b)", "b = Neg(W)"], "limit of 100"),
        ([ints("s", 10**6, 10**6, 4), "W = ConstantOfShape(s)"], "limit"),
        ([ints("s", 10**9, 1, 1), "W = Tile(a, s)"], "limit"),
        ([ints("s", 10**9, 1, 1), "W = Expand(a, s)"], "limit"),
        (
            [
                "v0 = Neg(a)",
                *(f"v{n + 1} = Concat <axis = 0> (v{n}, v{n})" for n in range(60)),
                "W = Neg(v60)",
            ],
            "limit",
        ),
        (["W = Transpose(a)"], r"expected W \(D"),
    ],
)
def test_weights_that_cannot_be_had(saved, lines, cause):
    with pytest.raises(FileError, match=rf"model\.bin.*{cause}"):
        cuprnn.load(saved(model_of(*lines, NODE)))


def test_a_function_that_calls_itself(saved):
    function = '<domain: "own", opset_import: ["own" : 1]> again (x) => (y) { y = own.again(x) }'
    with pytest.raises(FileError, match="limit of 100"):
        cuprnn.inspect(saved(model_of("y = own.again(x)", functions=function)))


def test_no_truncated_file_passes_for_whole(saved):
    model = model_of("W = Identity(a)", NODE)
    del model.opset_import[1:]
    path, data = saved(model), model.SerializeToString()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(FileError, match=r"model\.bin"):
            cuprnn.load(path)


def test_mutated_files(tmp_path, survives_mutation, random_weights):
    w = random_weights("lstm", 2, 2, num_layers=2, learned_state=True, activation="identity", dtype="float16")
    cuprnn.save(w, tmp_path / "model.onnx")
    survives_mutation((tmp_path / "model.onnx").read_bytes(), count=40)
    survives_mutation(model_of(*DERIVATIONS["slice"], NODE).SerializeToString(), count=100)
