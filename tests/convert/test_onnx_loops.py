"""Graphs in the manner of tf2onnx, against ONNX Runtime: loops, flips of time and merged directions."""

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import FileError, tensors
from tests.convert.equations import draw, keras_arrays

onnx = pytest.importorskip("onnx")
parser = pytest.importorskip("onnx.parser")
runtime = pytest.importorskip("onnxruntime")

pytestmark = pytest.mark.filterwarnings("error::cuprnn.convert.AssumptionWarning")

X = np.random.default_rng(0).standard_normal((2, 6, 3)).astype("float32")
ARRAYS = {f"n{n}": np.array([n]) for n in range(3)} | {"last": np.array([-1]), "far": np.array([-(2**62)])}
ARRAYS |= {"steps": np.array(6), "first": np.array(0), "next": np.array(1), "go": np.array(True)}
NUMBERS = {"zero": 0, "one": 1, "fifth": 0.2, "half": 0.5, "two": 2, "three": 3, "six": 6}
ARRAYS |= {name: np.float32(n) for name, n in NUMBERS.items()}
ARRAYS |= {"lengths": np.array([6, 6]), "shape": np.array([2, 5]), "backwards": np.arange(6)[::-1].copy()}
ARRAYS |= draw(0, "float32", W=(2, 20, 3), R=(2, 20, 5), V=(1, 20, 5), learned=5)
ARRAYS |= {"W1": ARRAYS["W"][:1], "R1": ARRAYS["R"][:1]}

STEPS = {  # gates, the shape of the biases, and a step from xk = x·K and the state to `new`
    "gru": (
        3,
        [2],
        """b0, b1 = Split <axis = 0> (b) a = Add(xk, b0) p = MatMul(h, k) q = Add(p, b1)
        xz, xr, xn = Split <axis = -1> (a) hz, hr, hn = Split <axis = -1> (q)
        az = Add(xz, hz) ar = Add(xr, hr) z = GATE(az) r = GATE(ar) late = Mul(r, hn) an = Add(xn, late)
        n = ACT(an) rest = Sub(one, z) old = Mul(z, h) fresh = Mul(rest, n) new = Add(old, fresh)""",
    ),
    "gru that resets before": (
        3,
        [],
        """a = Add(xk, b) xz, xr, xn = Split <axis = 1> (a) kz, kr, kn = Split <axis = 1> (k)
        hz = MatMul(h, kz) hr = MatMul(h, kr) az = Add(xz, hz) ar = Add(hr, xr) z = GATE(az) r = GATE(ar)
        rh = Mul(h, r) hn = MatMul(rh, kn) an = Add(xn, hn)
        n = ACT(an) rest = Sub(one, z) old = Mul(h, z) fresh = Mul(n, rest) new = Add(fresh, old)""",
    ),
    "lstm": (
        4,
        [],
        """p = Gemm(h, k, b) a = Add(xk, p) ai, af, ag, ao = Split <axis = 1> (a)
        i = GATE(ai) f = GATE(af) o = GATE(ao) g = ACT(ag) old = Mul(f, c) fresh = Mul(i, g)
        cell = Add(old, fresh) out = ACT(cell) new = Mul(o, out)""",
    ),
    "rnn": (1, [], "p = MatMul(h, k) a = Add(xk, b) s = Add(a, p) new = ACT(s)"),
}
GATES = {
    "sigmoid": "{y} = Sigmoid({a})",
    "hard_sigmoid_5": "{y}1 = Mul({a}, fifth) {y}2 = Add({y}1, half) "
    "{y}3 = Min({y}2, one) {y} = Max({y}3, zero)",
    "hard_sigmoid_6": "{y}1 = Add({a}, three) {y}2 = Clip({y}1, zero, six) {y} = Div({y}2, six)",
}


def loop(cell, x="t", y="u", gate="sigmoid", act="Tanh", start="zeros", edit=("", "")):
    """A loop from `x` to `y`, and its arrays."""
    count, biases, step = STEPS[cell]
    for name in "zrifo":
        step = step.replace(f"{name} = GATE(a{name})", GATES[gate].format(y=name, a=f"a{name}"))
    step = f"xt = Gather({x}, at) xk = MatMul(xt, kernel) {step.replace('ACT', act)} later = Add(at, next)"
    step += " again = Identity(on) emitted = Identity(new) same = Identity(kernel) k2 = Identity(k)"
    step += "" if cell == "lstm" else " cell = Identity(c)"
    inputs = "int64 trip, bool on, int64 at, float[2, 5] h, float[2, 5] c, float[] kernel, float[] k"
    outputs = "bool again, int64 later, float[] new, float[] cell, float[] same, float[] k2, float[] emitted"
    body = f"body ({inputs}) => ({outputs}) {{ b = Identity({y}_b) {step.replace(*edit)} }}"
    results = ", ".join(f"{y}_{n}" for n in range(5))
    node = f"{results}, {y} = Loop <body = {body}> (steps, go, first, {start}, zeros, {y}_K, {y}_k)"
    arrays = keras_arrays(count, ord(y), biases=biases)
    return node, dict(zip((f"{y}_K", f"{y}_k", f"{y}_b"), arrays, strict=True))


@pytest.fixture
def graph(tmp_path):
    """Write a model that turns x into `t`, time first, and gives `u`."""

    def write(*parts):
        parts = [(part, {}) if isinstance(part, str) else part for part in parts]
        model = parser.parse_model(
            '<ir_version: 9, opset_import: ["" : 17]> g (float[2, 6, 3] x) => (float[] y) { '
            "t = Transpose <perm = [1, 0, 2]> (x) zeros = Expand(zero, shape) "
            f"{' '.join(text for text, _ in parts)} y = Identity(u) }}"
        )
        for name, array in (ARRAYS | {name: a for _, own in parts for name, a in own.items()}).items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


def assert_runs_as_onnx_runtime(path, time=slice(None)):
    """The layers in turn give the graph's output. Returns their specs."""
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    (expected,) = runtime.InferenceSession(path, options).run(None, {"x": X})
    y, specs = X.swapaxes(0, 1), [info.spec for info in cuprnn.inspect(path)]
    for index in range(len(specs)):
        y, _ = cuprnn.infer(cuprnn.load(path, index), y)
    np.testing.assert_allclose(y[time], expected, rtol=0, atol=2e-6, equal_nan=False)
    return specs


@pytest.mark.parametrize(("gate", "act"), list(zip(GATES, ("Tanh", "Softsign", "Relu"), strict=True)))
@pytest.mark.parametrize("cell", STEPS)
def test_a_loop_that_runs_a_cell(graph, cell, gate, act):
    (spec,) = assert_runs_as_onnx_runtime(path := graph(loop(cell, gate=gate, act=act)))
    assert cell == "rnn" or (spec.gate_activation or "sigmoid") == gate
    assert not {"u_K", "u_k", "u_b"} & tensors(path).keys()


def test_a_loop_whose_arrays_have_pytorchs_names_keeps_their_name(graph):
    arrays = {f"cell.{name[:-3]}": array for name, array in cuprnn.init("rnn_tanh", 3, 5, bias=False).items()}
    text, own = loop("rnn")
    turned = 'u_K = Transpose("cell.weight_ih") u_k = Transpose("cell.weight_hh")'
    path = graph((turned, arrays), (text, {"u_b": 0 * own["u_b"]}))
    assert [info.name for info in cuprnn.inspect(path)] == ["cell"]


@pytest.mark.parametrize(
    ("count", "condition", "is_short"),
    [
        ("Identity(steps)", "Less(later, steps)", False),
        ("Sub(steps, next)", "Identity(on)", True),
        ("Identity(steps)", "Less(later, next)", True),
        ("Identity(steps)", "Greater(top, half)", True),
    ],
)
def test_a_loop_that_may_stop_early_is_no_plain_layer(graph, count, condition, is_short):
    edit = "again = Identity(on)", f"top = ReduceMax <keepdims = 0> (new) again = {condition}"
    text, arrays = loop("rnn", edit=edit)
    (info,) = cuprnn.inspect(graph(f"count = {count}", (text.replace("(steps, go", "(count, go"), arrays)))
    assert ["stop before" in other.kind for other in info.wiring.before] == [True] * is_short


def test_a_loops_first_state(graph):
    (spec,) = assert_runs_as_onnx_runtime(graph("h0 = Expand(learned, shape)", loop("gru", start="h0")))
    assert spec.learned_state
    (info,) = cuprnn.inspect(graph("h0 = ReduceMax(x)", loop("gru", start="h0")))
    assert "feeds the cell its initial h" in info.notes[0]


@pytest.mark.parametrize(
    ("cell", "edit"),
    [
        ("gru", ("Sub(one, z)", "Sub(one, r)")),
        ("gru", ("Sub(one, z)", "Sub(half, z)")),
        ("gru", ("Mul(z, h)", "Mul(z, c)")),
        ("gru", ("r = Sigmoid", "r = Tanh")),
        ("gru", ("Tanh", "Elu")),
        ("gru", ("Add(at, next)", "Add(at, steps)")),
        ("gru", ("Gather(t, at)", "Gather(t, first)")),
        ("gru", ("same = Identity", "same = Neg")),
        ("lstm", ("Mul(f, c)", "Mul(f, h)")),
        ("lstm", ("out = Tanh", "out = Relu")),
        ("rnn", ("new = Tanh(s)", "v = Tanh(s) new = Add(v, h)")),
    ],
)
def test_any_other_loop_is_refused_as_a_loop(graph, cell, edit):
    with pytest.raises(FileError, match="it is a loop of plain nodes"):
        cuprnn.load(graph(loop(cell, edit=edit)))


FLIPS = {
    "ReverseSequence": "{} = ReverseSequence <batch_axis = 1, time_axis = 0> ({}, lengths)",
    "Slice": "{} = Slice({}, last, far, n0, last)",
    "Gather": "{} = Gather({}, backwards)",
    "batch first": "{0}1 = Transpose <perm = [1, 0, 2]> ({1}) {0}2 = Slice({0}1, last, far, n1, last) "
    "{0}3 = Mul({0}2, one) {0} = Transpose <perm = [1, 0, 2]> ({0}3)",
}
FLIP = FLIPS["ReverseSequence"].format


def node(x, y, weights="W1", direction="forward"):
    attributes = f'hidden_size = 5, direction = "{direction}"'
    return f"{y}4 = LSTM <{attributes}> ({x}, {weights}, R1) {y} = Squeeze({y}4, n1)"


@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.parametrize("flip", FLIPS)
def test_a_flip_of_time_before_a_node_turns_it_round(graph, flip, direction):
    path = graph(FLIPS[flip].format("back", "t"), node("back", "u", direction=direction))
    (spec,) = assert_runs_as_onnx_runtime(path, slice(None, None, -1))
    assert spec.reverse == (direction == "forward")


@pytest.mark.parametrize("axis", ["n1", "n2"])
def test_a_flip_of_another_axis_does_not(graph, axis):
    assert not cuprnn.load(graph(f"back = Slice(t, last, far, {axis}, last)", node("back", "u"))).spec.reverse


def test_the_layer_above_a_flipped_one(graph):
    below = FLIP("back", "t"), node("back", "v")
    still = assert_runs_as_onnx_runtime(graph(*below, node("v", "u", "V")), slice(None, None, -1))
    again = assert_runs_as_onnx_runtime(graph(*below, FLIP("w", "v"), node("w", "u", "V")))
    assert [spec.reverse for spec in still + again] == [True, True, True, False]


MERGES = {
    "concat": "u = Concat <axis = 2> (v, w)",
    "sum": "u = Add(w, v)",
    "mul": "u = Mul(v, w)",
    "mean": "total = Add(v, w) u = Div(total, two)",
}
BOTH_WAYS = (
    'both = LSTM <hidden_size = 5, direction = "bidirectional"> ({}, W, R) v4 = Slice(both, n0, n1, n1) '
    "w4 = Slice(both, n1, n2, n1) v = Squeeze(v4, n1) w = Squeeze(w4, n1)"
)


@pytest.mark.parametrize("merge", MERGES)
def test_two_directions_that_the_graph_merges_are_one_layer(graph, merge):
    loops = FLIP("back", "t"), loop("gru", "back", "m"), FLIP("w", "m"), loop("gru", y="v")
    for sides in (loops, [BOTH_WAYS.format("t")]):
        (spec,) = assert_runs_as_onnx_runtime(graph(*sides, MERGES[merge]))
        assert (spec.bidirectional, spec.merge) == (True, merge)


@pytest.mark.parametrize(
    "backward",
    [
        (FLIP("back", "t"), loop("gru", "back", "w")),
        ("other = Neg(t)", FLIP("back", "other"), loop("gru", "back", "m"), FLIP("w", "m")),
    ],
    ids=["not flipped back", "another input"],
)
def test_directions_that_make_no_bidirectional_layer_stay_apart(graph, backward):
    layers = cuprnn.inspect(graph(loop("gru", y="v"), *backward, MERGES["concat"]))
    assert [info.spec.reverse for info in layers] == [False, True]


def test_a_flip_before_both_directions_is_refused(graph):
    with pytest.raises(cuprnn.Unsupported, match="flip x yourself"):
        cuprnn.load(graph(FLIP("back", "t"), BOTH_WAYS.format("back"), MERGES["concat"]))


def test_a_flip_of_a_padded_batch(graph):
    def padded(flip):
        node = "y4 = LSTM <hidden_size = 5> (back, W1, R1, , short) u = Squeeze(y4, n1)"
        return graph(
            (flip.format("back", "t").replace("lengths", "short"), {"short": np.array([6, 3])}), node
        )

    (info,) = cuprnn.inspect(padded(FLIPS["ReverseSequence"]))
    assert info.spec.reverse and info.wiring.mask.is_lengths and not info.unsupported
    with pytest.raises(cuprnn.Unsupported, match="with its padding"):
        cuprnn.load(padded(FLIPS["Slice"]))


def test_a_step_whose_state_is_computed_is_named(graph):
    arrays = dict(zip(("K", "k", "b"), keras_arrays(3, biases=[2]), strict=True))
    step = STEPS["gru"][2].replace("GATE", "Sigmoid").replace("ACT", "Tanh")
    with pytest.raises(FileError, match="it is unrolled"):
        cuprnn.load(
            graph(("xt = Gather(t, first) xk = MatMul(xt, K) h = Tanh(zeros)", arrays), step, "u = Neg(new)")
        )


def test_mutated_files(graph, survives_mutation):
    path = graph(FLIP("back", "t"), loop("gru", "back", gate="hard_sigmoid_5"))
    survives_mutation(path.read_bytes(), count=50)
