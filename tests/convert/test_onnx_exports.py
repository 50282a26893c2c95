"""The shapes that exporters give a graph around its recurrent nodes, and cells that have no such node."""

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import FileError, tensors

onnx = pytest.importorskip("onnx")
parser = pytest.importorskip("onnx.parser")

pytestmark = pytest.mark.filterwarnings("error::cuprnn.convert.AssumptionWarning")

RNG = np.random.default_rng(0)
W, R = RNG.normal(size=(1, 16, 6)).astype("float32"), RNG.normal(size=(1, 16, 4)).astype("float32")
CONSTANTS = {"W": W, "R": R, "zero": np.float32(0), "one": np.float32(1)}
CONSTANTS |= {f"n{n}": np.array([n], "int64") for n in range(7)}
SIZES = "b = Shape <start = 1, end = 2> (x) s = Concat <axis = 0> (n1, b, n4)"
NODE = "y = LSTM <hidden_size = 4> (x, W, R)"
NODE_WITH_STATE = "y = LSTM <hidden_size = 4> (x, W, R, , , h, c)"


@pytest.fixture
def graph(tmp_path):
    def write(*lines, arrays=None, shapes=None):
        model = parser.parse_model(
            '<ir_version: 9, opset_import: ["" : 19]> '
            f"g (float[T, B, 6] x, bool flag) => (float[] y) {{ {' '.join(lines)} }}"
        )
        for name, array in (CONSTANTS | (arrays or {})).items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        for name, shape in (shapes or {}).items():
            model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, 1, shape))
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


@pytest.mark.parametrize(
    ("state", "is_fed"),
    [
        ("c = ConstantOfShape(s)", False),
        ("z = ConstantOfShape <value = float[1] {0}> (s) c = Slice(z, n0, n1, n0)", False),
        ("z = Expand(zero, s) c = Slice(z, n0, n1, n0)", False),
        ("z = Expand(zero, s) u = Cast <to = 1> (z) c = Concat <axis = 0> (u, z)", False),
        ("c = ConstantOfShape <value = float[1] {1}> (s)", True),
        ("z = Expand(one, s) c = Slice(z, n0, n1, n0)", True),
        ("z = ConstantOfShape(s) c = Concat <axis = 0> (z, x)", True),
        ("z = ConstantOfShape(s) c = Sigmoid(z)", True),
    ],
)
def test_zeros_of_the_batchs_size_are_no_state_to_pass(graph, state, is_fed):
    (info,) = cuprnn.inspect(graph(SIZES, "h = ConstantOfShape(s)", state, NODE_WITH_STATE))
    note = "the graph feeds the node its initial c; pass a state unless that is zero"
    assert info.notes == (note,) * is_fed and not info.spec.learned_state


def test_weights_cut_by_a_size_that_the_file_states(graph):
    lines = SIZES, "h = Expand(zero, s) n = Shape <start = 2> (h) V = Slice(W, n0, n, n2)"
    lines += ("y = LSTM <hidden_size = 4> (x, V, R)",)
    w = cuprnn.load(graph(*lines, shapes={"h": [1, "B", 4]}))
    np.testing.assert_array_equal(cuprnn.convert.to_arrays(w, "onnx")[0]["W"], W[:, :, :4])
    for shapes in ({}, {"h": [1, "B", "H"]}, {"h": [1, "B", -1]}):
        with pytest.raises(FileError, match="depend on the input 'x'"):
            cuprnn.load(graph(*lines, shapes=shapes))


@pytest.mark.parametrize(
    ("state", "shapes"),
    [
        ("c = Identity(wide)", {}),
        ("c = Expand(zero, t)", {"c": [1, "B", 6]}),
        ("z = Expand(zero, t) c = Slice(z, n0, n1, n0)", {"z": [1, "B", 6]}),
    ],
)
def test_pytorchs_export_of_a_projection_is_refused(graph, state, shapes):
    lines = SIZES, "t = Concat <axis = 0> (n1, b, n6) h = Expand(zero, s)", state, NODE_WITH_STATE
    with pytest.raises(FileError, match=r"c is 6 wide.*proj_size"):
        cuprnn.load(graph(*lines, arrays={"wide": np.zeros((1, 2, 6), "float32")}, shapes=shapes))


def test_a_node_says_in_which_branch_it_runs(graph):
    def branches(output, then):
        sides = (
            f"then_branch = t () => (float[] y) {{ {then} }}, else_branch = e () => (float[] y) {{ {NODE} }}"
        )
        return f"{output} = If <{sides}> (flag)"

    assert [info.notes for info in cuprnn.inspect(graph(branches("outer", branches("inner", NODE))))] == [
        ("the node runs only in the then branch of 'inner', within the then branch of 'outer'",),
        ("the node runs only in the else branch of 'inner', within the then branch of 'outer'",),
        ("the node runs only in the else branch of 'outer'",),
    ]


def loop(step):
    body = f"b (int64 i, bool go, float[] h) => (bool go, float[] new) {{ {step} }}"
    return f"steps = Loop <body = {body}> (n4, flag, x)"


def test_a_cell_written_as_a_loop_is_named(graph):
    cell = loop("m = Mul(h, one) p = MatMul(m, R) new = Tanh(p)")
    with pytest.raises(FileError, match=r"'steps' cannot be read.*loop of plain nodes"):
        cuprnn.load(graph(cell))
    with pytest.raises(ValueError, match="'steps' cannot be read"):
        cuprnn.load(graph(cell, NODE))
    for other in ("new = MatMul(h, R)", "p = MatMul(W, R) new = Tanh(p)"):
        with pytest.warns(UserWarning, match="no loop that runs a cell"):
            assert cuprnn.inspect(graph(loop(other))) == []


def test_a_cell_beside_a_node_is_a_layer_unless_nothing_uses_it(graph, random_weights):
    w = random_weights("gru")
    arrays = {name[:-3]: array for name, array in w.items()}
    assert cuprnn.load(graph(NODE, arrays=arrays)).spec.cell == "lstm"
    assert arrays.keys() <= tensors(graph(NODE, arrays=arrays)).keys()
    path = graph(NODE, "a = Gemm(x, weight_ih, bias_ih) b = Gemm(x, weight_hh, bias_hh)", arrays=arrays)
    assert [info.spec.cell for info in cuprnn.inspect(path)] == ["lstm", "gru"]
    np.testing.assert_array_equal(cuprnn.load(path, 1).flat, w.flat)
    assert not arrays.keys() & tensors(path).keys()


def test_a_cell_whose_matrices_were_renamed_is_named(graph):
    with pytest.raises(FileError, match=r"'rnn' cannot be read.*renamed"):
        cuprnn.inspect(graph("y = Identity(x)", arrays={"rnn.bias_hh_l0": np.zeros(4)}))


def test_one_reason_is_given_once(graph):
    path = graph(*(f"q{n} = LSTM(x, x, R)" for n in range(30)))
    with pytest.raises(FileError, match=r"'q0', .*'q7' and 22 more cannot be read as layers") as caught:
        cuprnn.load(path)
    assert str(caught.value).count("its weights depend on") == 1
