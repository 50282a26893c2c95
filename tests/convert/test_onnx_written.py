"""Models that are written here: ONNX Runtime runs them as cuprnn does, and `load` gives them back."""

import numpy as np
import pytest

import cuprnn
from cuprnn.convert._save import write
from cuprnn.convert._wiring import Mask, Wiring
from cuprnn.spec import ACTIVATIONS
from cuprnn.stack import parts_in

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

X = np.random.default_rng(0).normal(0, 1, (6, 4, 4)).astype("float32")
LENGTHS = np.array([2, 6, 0, 5], "int32")
MASK = np.array([[0, 0, 1, 1, 0, 1], [1, 0, 1, 0, 0, 0], [0] * 6, [1] * 6], bool).T
BOTH = {"num_layers": 2, "bidirectional": True}

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def drawn(random_weights):
    return lambda cell, inputs=4, hidden=5, **spec: random_weights(
        cell, inputs, hidden, dtype="float32", **spec
    )


def assert_agree(actual, expected, tolerance=2e-5):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def run_model(path, **inputs):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs), strict=True))


def infer(w, x, state=None, **options):
    return cuprnn.infer(w, x, state, backend="reference", **options)


def by_name(w, state, suffix=""):
    states = {f"{n}.": own for n, own in enumerate(state)} if isinstance(w, cuprnn.Stack) else {"": state}
    return {
        f"{prefix}{name}{suffix}": part
        for prefix, own in states.items()
        for name, part in own._asdict().items()
        if part is not None
    }


def assert_runs_and_comes_back(w, path):
    cuprnn.save(w, path)
    y, state = infer(w, X)
    padded = np.where(np.arange(6)[:, None, None] < LENGTHS[:, None], X, np.nan)
    runs = [
        (run_model(path, x=X), y, state),
        (
            run_model(path, x=padded, lengths=LENGTHS, **by_name(w, state, "0")),
            *infer(w, X, state, lengths=LENGTHS),
        ),
    ]
    for found, y, final in runs:
        expected = {"y": y, **by_name(w, final)}
        assert list(found) == list(expected)
        for name in expected:
            assert_agree(found[name], expected[name])
    back = cuprnn.load(path)
    assert (type(back), len(parts_in(back))) == (type(w), len(parts_in(w)))
    assert_agree(infer(back, X)[0], runs[0][1], 1e-6)
    assert not cuprnn.convert.tensors(path)


@pytest.mark.parametrize(
    ("cell", "spec"),
    [
        ("lstm", {}),
        ("lstm", {"num_layers": 4, "bidirectional": True, "merge": ["sum", "concat", "mul", "mean"]}),
        ("lstm", {"peephole": True, "learned_state": True, **BOTH}),
        ("lstm", {"activation": "identity", "gate_activation": "hard_sigmoid_6", "bidirectional": True}),
        ("gru", {"num_layers": 2, "reverse": True, "bias": "recurrent", "learned_state": True}),
        ("gru", {"reset_after": False, "activation": "softsign", "gate_activation": "hard_sigmoid_5"}),
        ("rnn_relu", {"bias": "none", **BOTH}),
        ("rnn_tanh", {"activation": "sigmoid", "bias": "input"}),
    ],
)
def test_each_layer_is_one_recurrent_node(path, drawn, cell, spec):
    w = drawn(cell, **spec)
    assert_runs_and_comes_back(w, path)
    operators = [node.op_type for node in onnx.load(path).graph.node]
    assert operators.count(cell.partition("_")[0].upper()) == w.spec.num_layers


@pytest.mark.parametrize(
    ("cell", "spec"),
    [
        ("lstm", {"proj_size": 3}),
        ("lstm", {"proj_size": 1, "reverse": True, "bias": "none"}),
        (
            "lstm",
            {"proj_size": 2, "peephole": True, "learned_state": True, "merge": ["mul", "concat"], **BOTH},
        ),
        ("lstm", {"cell_clip": 0.3, "layer_norm": True, "bias": "input"}),
        ("gru", {"layer_norm": True, "layer_norm_eps": 0.1, "gate_activation": "hard_sigmoid_6"}),
        ("gru", {"hidden": 4, "skip_input": True, "reset_after": False, "bias": "none", **BOTH}),
        ("rnn_relu", {"hidden": 4, "skip_input": True}),
    ],
)
def test_what_no_node_expresses_runs_in_a_scan(path, drawn, cell, spec):
    assert_runs_and_comes_back(drawn(cell, **spec), path)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("spec", [{}, {"proj_size": 2}], ids=["plain", "projected"])
def test_every_activation(path, drawn, activation, spec):
    w = drawn("lstm", activation=activation, **spec)
    if activation == "exponential":
        w.gate("bias_ih_l0", "i")[:] = -4  # or c overflows
    assert_runs_and_comes_back(w, path)


def test_a_stack_has_states_for_each_part(path, drawn):
    parts = [
        drawn("lstm", **BOTH),
        drawn("lstm", 10, proj_size=3),
        drawn("gru", 3, 2, reverse=True, learned_state=True),
    ]
    assert_runs_and_comes_back(cuprnn.Stack(parts), path)
    assert_runs_and_comes_back(cuprnn.Stack([drawn("gru", 4, 4)] * 2), path)


def test_a_batch_of_empty_sequences_keeps_its_state(path, drawn):
    w = cuprnn.Stack([drawn("lstm"), drawn("lstm", 5, proj_size=2)])
    cuprnn.save(w, path)
    state = infer(w, X)[1]
    found = run_model(path, x=X, lengths=0 * LENGTHS, **by_name(w, state, "0"))
    assert not found["y"].any()
    for name, given in by_name(w, state).items():
        assert_agree(found[name], given, 0)


@pytest.mark.parametrize("spec", [{}, {"proj_size": 2, "cell_clip": 1e5}], ids=["node", "scan"])
@pytest.mark.parametrize(("dtype", "stored"), [("float16",) * 2, ("bfloat16", "float32"), ("float64",) * 2])
def test_no_type_loses_bits(path, random_weights, dtype, stored, spec):
    w = random_weights("lstm", 4, dtype=dtype, **spec)
    cuprnn.save(w, path)
    assert cuprnn.load(path).flat.tobytes() == w.to(dtype=stored).flat.tobytes()
    if spec or stored != "float64":  # ONNX Runtime has no LSTM for it
        y = infer(w.to(dtype="float32"), X.astype(stored).astype("float32"))[0]
        assert_agree(run_model(path, x=X.astype(stored))["y"], y, 3e-3)


@pytest.mark.parametrize("axes", ["TBI", "BTI", "BIT"])
@pytest.mark.parametrize("ending", [{}, {"last_only": True}, {"flips_y": True}], ids=str)
def test_it_is_called_as_its_source_was(path, drawn, axes, ending):
    w, order = drawn("gru", merge="sum", **BOTH), ["TBI".index(axis) for axis in axes]
    write(w, path, "onnx", Wiring(axes=axes, **ending))
    y = infer(w, X[:, :3], lengths=LENGTHS[:3], output="last" if "last_only" in ending else "all")[0]
    expected = y if "last_only" in ending else y[:: -1 if ending else 1].transpose(order)
    assert_agree(run_model(path, x=X[:, :3].transpose(order), lengths=LENGTHS[:3])["y"], expected)
    assert cuprnn.inspect(path)[0].wiring == Wiring(axes=axes, **ending)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("skipped", ["zeros", "repeated"])
@pytest.mark.parametrize("value", [0.1, None])
def test_it_skips_the_steps_that_its_source_did(path, drawn, value, skipped, reverse):
    w = cuprnn.Stack([drawn("lstm", proj_size=2, bidirectional=True), drawn("gru", 4, 3, reverse=reverse)])
    called = Wiring(axes="BTI", mask=Mask("Masking", value, skipped=skipped))
    write(w, path, "onnx", called)
    x = np.where(MASK[..., None], X, np.float32(0.1))
    x[0, 1, 0] = 0.1  # one such feature hides no step
    for lengths in (np.full(4, 6, "int32"), np.array([4, 2, 3, 5], "int32")):
        y, state = infer(w, x, mask=MASK, lengths=lengths)
        for row, length in enumerate(lengths if skipped == "repeated" else ()):
            before = 0
            for t in range(length)[:: -1 if reverse else 1]:
                before = y[t, row] = y[t, row] if MASK[t, row] else before
        found = run_model(path, x=x.swapaxes(0, 1), lengths=lengths, **({} if value else {"mask": MASK.T}))
        assert_agree(found["y"], y.swapaxes(0, 1))
        assert_agree(found["0.c"], state[0].c)
    assert cuprnn.inspect(path)[0].wiring.mask == called.mask


@pytest.mark.parametrize(
    ("cell", "spec", "called", "named"),
    [
        ("gru", {"ensemble": 2}, Wiring(), "ensemble"),
        (cuprnn.cells.MGU(), {}, Wiring(), "MGU"),
        ("gru", {}, Wiring(mask=Mask("MaskZero", 0.0, skipped="reset")), "MaskZero"),
        ("gru", BOTH, Wiring(mask=Mask("Masking", 0.0, skipped="repeated")), "Masking"),
    ],
)
def test_what_it_cannot_express_is_refused_by_name(path, cell, spec, called, named):
    with pytest.raises(cuprnn.Unsupported, match=named):
        write(cuprnn.init(cell, 4, 5, **spec), path, "onnx", called)
    assert not path.exists()


def test_a_graph_that_was_changed_is_not_taken_for_what_was_written(path, drawn):
    cuprnn.save(drawn("gru"), path)
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    (node,) = (node for node in model.graph.node if node.op_type == "GRU")
    next(each for each in node.attribute if each.name == "linear_before_reset").i = 0
    onnx.save(model, path)
    assert_agree(infer(cuprnn.load(path), X)[0], run_model(path, x=X)["y"])


@pytest.mark.parametrize(
    "spec",
    [{"activation": "mish", "reverse": True}, {"cell_clip": 0.1}, {"proj_size": 2}, {"layer_norm": True}],
    ids=str,
)
def test_without_its_metadata_a_scan_is_read_right_or_refused(path, drawn, spec):
    w = drawn("lstm", **spec)
    cuprnn.save(w, path)
    model = onnx.load(path)
    del model.metadata_props[:]
    onnx.save(model, path)
    try:
        back = cuprnn.load(path)
    except cuprnn.Error as error:
        assert "loop of plain nodes" in str(error)
    else:
        assert_agree(infer(back, X)[0], infer(w, X)[0])


def test_mutations(path, drawn, survives_mutation):
    cuprnn.save(cuprnn.Stack([drawn("gru"), drawn("lstm", 5, proj_size=2)]), path)
    survives_mutation(path.read_bytes(), count=12)
