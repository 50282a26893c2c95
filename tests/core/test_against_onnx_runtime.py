"""Peepholes, activations and the early reset against ONNX Runtime, with random weights."""

import numpy as np
import pytest

from tests.core.oracles import VARIANTS, each
from tests.support import CPU, assert_results_close, beyond_cudnn, infer, named, random_case

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

# ONNX's name, and its alpha and beta where it takes them.
ACTIVATIONS = {
    "tanh": ("Tanh",),
    "sigmoid": ("Sigmoid",),
    "relu": ("Relu",),
    "softsign": ("Softsign",),
    "identity": ("Affine", 1.0, 0.0),
    "hard_sigmoid_5": ("HardSigmoid", 1 / 5, 0.5),
    "hard_sigmoid_6": ("HardSigmoid", 1 / 6, 0.5),
}
IN_ONNX = {"peephole", "reset_after", "activation", "gate_activation"}


def onnx_results(case):
    """The node is built here, not by `cuprnn.convert`, so that the two cannot share a mistake."""
    w, spec = case.w, case.w.spec
    operator, order = {"lstm": ("LSTM", "iofg"), "gru": ("GRU", "zrn")}.get(spec.cell, ("RNN", "h"))

    def stacked(*kinds, order=order):
        return np.stack([
            np.concatenate([w.gate(f"{kind}_l0{suffix}", gate) for kind in kinds for gate in order])
            for suffix in ("", "_reverse")
        ])  # fmt: skip

    feeds = {"x": case.x, "w": stacked("weight_ih"), "r": stacked("weight_hh")}
    feeds |= {"b": stacked("bias_ih", "bias_hh"), "lengths": np.array(case.options["lengths"], np.int32)}
    feeds |= {name: part for name, part in zip(("h0", "c0"), case.state, strict=True) if part is not None}
    if spec.peephole:
        feeds["p"] = stacked("weight_ch", order="iof")

    act, gate = ACTIVATIONS[spec.activation or "tanh"], ACTIVATIONS[spec.gate_activation or "sigmoid"]
    functions = 2 * {"LSTM": [gate, act, act], "GRU": [gate, act], "RNN": [act]}[operator]
    attributes = {"activations": [function[0] for function in functions]}
    if parameters := [function[1:] for function in functions if function[1:]]:
        attributes["activation_alpha"], attributes["activation_beta"] = zip(*parameters, strict=True)
    if operator == "GRU":
        attributes["linear_before_reset"] = int(spec.reset_after)

    helper, outputs = onnx.helper, ["y", "h", "c"][: 3 if operator == "LSTM" else 2]
    node = helper.make_node(
        operator, feeds, outputs, hidden_size=spec.hidden_size, direction="bidirectional", **attributes
    )
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in feeds.items()
    ]
    graph = helper.make_graph([node], "rnn", inputs, [onnx.ValueInfoProto(name=name) for name in outputs])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    results = dict(zip(outputs, session.run(outputs, feeds), strict=True))
    return results | {"y": np.concatenate(results["y"].swapaxes(0, 1), axis=-1)}


def assert_agrees(cell, settings, target):
    case = random_case(cell, precision="float32", bidirectional=True, lengths=[3, 7, 2, 1, 5], **settings)
    assert_results_close(named(*infer(case.to(target))), onnx_results(case), case)


@beyond_cudnn
@each([(cell, settings) for cell, settings in VARIANTS if IN_ONNX.issuperset(settings)])
def test_variants(cell, settings, target):
    assert_agrees(cell, settings, target)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_in_each_place(name):
    assert_agrees("lstm", {"activation": name, "peephole": True}, CPU)
    assert_agrees("gru", {"activation": name, "reset_after": False}, CPU)
    assert_agrees("lstm", {"gate_activation": name}, CPU)
