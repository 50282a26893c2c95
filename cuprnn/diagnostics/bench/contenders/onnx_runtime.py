"""ONNX Runtime at its best: a bare model of one node a layer, whose weights it may pack beforehand."""

from typing import Any

import numpy as np

from cuprnn._errors import Unsupported
from cuprnn.diagnostics.bench.harness import Runner
from cuprnn.diagnostics.bench.workload import Workload


def whole(threads: int, workload: Workload) -> Runner:
    """Inference."""
    session, feed = _session(workload, threads, stateful=False), {"x": workload.x}
    return workload.runner(lambda: session.run(["y"], feed), lambda outputs: {"y": outputs[0]}, None)


def stepped(threads: int, workload: Workload) -> Runner:
    """One step to a call, with the state fed back."""
    session, shape = _session(workload, threads, stateful=True), workload.shape
    names, steps = [each.name for each in session.get_inputs()], list(workload.x[:, None])

    def run() -> list[np.ndarray]:
        ys, state = [], [np.zeros((1, shape.batch, shape.hidden), np.float32)] * (len(names) - 1)
        for x_t in steps:
            y_t, *state = session.run(None, dict(zip(names, (x_t, *state), strict=True)))
            ys.append(y_t)
        return ys

    return workload.runner(run, lambda ys: {"y": np.concatenate(ys)}, None)


def _session(workload: Workload, threads: int, stateful: bool) -> Any:
    try:
        import onnx
        import onnxruntime
    except ImportError as error:
        raise Unsupported("it needs the packages onnx and onnxruntime") from error
    if workload.w.dtype != np.float32 or workload.shape.ragged:
        raise Unsupported("its model is written for float32 and equal lengths")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    model = _model(onnx, workload, stateful).SerializeToString()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _model(onnx: Any, workload: Workload, stateful: bool) -> Any:
    from cuprnn.convert._layouts.onnx import nodes_of

    helper, shape = onnx.helper, workload.shape
    kind, _, nonlinearity = shape.cell.partition("_")
    attributes: dict[str, Any] = {
        "hidden_size": shape.hidden,
        "direction": "bidirectional" if shape.directions == 2 else "forward",
    }
    attributes |= {"linear_before_reset": 1} if kind == "gru" else {}
    attributes |= {"activations": [nonlinearity.title()] * shape.directions} if nonlinearity else {}
    nodes, inputs, outputs, x = [], ["x"], ["y"], "x"
    constants = {"merged": np.array([0, -1, shape.directions * shape.hidden], np.int64)}
    for layer, arrays in enumerate(nodes_of(workload.w)):
        stored = {f"{key}{layer}": arrays[key] for key in "WRB"}
        old = [f"{state}{layer}" for state in ("hc" if kind == "lstm" else "h") if stateful]
        new, y = [f"new_{name}" for name in old], f"y{layer}"
        nodes.append(helper.make_node(kind.upper(), [x, *stored, "", *old], [y, *new], **attributes))
        if shape.directions == 2:
            nodes.append(helper.make_node("Transpose", [y], [y := f"{y}t"], perm=[0, 2, 1, 3]))
        x = "y" if layer == shape.layers - 1 else f"x{layer + 1}"
        nodes.append(helper.make_node("Reshape", [y, "merged"], [x]))
        constants, inputs, outputs = constants | stored, inputs + old, outputs + new
    declared = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * 3) for name in names]
        for names in (inputs, outputs)
    )
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, shape.name, *declared, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=7)
