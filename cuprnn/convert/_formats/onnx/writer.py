"""Weights as an ONNX model that runs: one node per layer, from `x` to `y`, `h` and `c`."""

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import cuprnn
from cuprnn._errors import Unsupported, format_bytes
from cuprnn.convert._assemble import refuse_unless
from cuprnn.convert._formats.onnx.activations import attributes_for
from cuprnn.convert._guards import require
from cuprnn.convert._layouts.onnx import HOLDS, nodes_of
from cuprnn.spec import Spec, activations_of
from cuprnn.weights import Weights

MERGES_KEY = "cuprnn.merge"
"""The entry in the model's metadata that says how each layer joins its directions."""
STACK_NAME = "rnn"

_OPSET, _IR_VERSION = 15, 8
_MAX_BYTES = (2 << 30) - (1 << 20)  # protobuf's limit, less room for the graph
_OPERATORS = {4: "LSTM", 3: "GRU", 1: "RNN"}
_MERGES = {"sum": "Add", "mul": "Mul", "mean": "Mean"}


def write(w: Weights, path: Path) -> None:
    """The inputs `lengths`, `h0` and `c0` are optional, so that feeding `x` is enough."""
    check_spec(w.spec)
    _check_options(getattr(w, "module_options", {}))
    if w.dtype.name == "bfloat16":  # this operator set has no recurrent node for it; widening is exact
        w = w.to(dtype="float32")
    if w.flat.nbytes > _MAX_BYTES:
        raise Unsupported(
            f"one ONNX file holds under 2 GiB; these weights take {format_bytes(w.flat.nbytes)}"
        )
    graph, spec = _Graph(), w.spec
    lengths, initial = _declare_inputs(graph, w)
    y, finals = "x", []
    for layer, arrays in enumerate(nodes_of(w)):
        stored = {key: graph.constant(array, f"{STACK_NAME}/{layer}/{key}") for key, array in arrays.items()}
        rows = [graph.integers(n * spec.directions) for n in (layer, layer + 1)]
        states = [graph.add("Expand", graph.add("Slice", state, *rows), shape) for state, shape in initial]
        inputs = [y, stored["W"], stored["R"], stored.get("B", ""), lengths, *states]
        outputs = [f"{STACK_NAME}/{layer}/{name}" for name in "yhc"[: 1 + len(states)]]
        inputs += [stored["P"]] if spec.peephole else []
        graph.node(operator_of(spec), inputs, outputs, f"{STACK_NAME}/{layer}", **attributes_of(spec))
        y = _merged(graph, outputs[0], spec, layer)
        finals.append(outputs[1:])
    graph.node("Identity", [y], ["y"])
    graph.declare(graph.outputs, "y", w.dtype, ["T", "B", spec.output_size])
    for name, pieces in zip("hc", zip(*finals, strict=True), strict=False):
        graph.node("Concat", list(pieces), [name], axis=0)
        graph.declare(
            graph.outputs, name, w.dtype, [spec.num_layers * spec.directions, "B", spec.hidden_size]
        )
    path.write_bytes(graph.serialised([spec.layer_merge(layer) for layer in range(spec.num_layers)]))


def check_spec(spec: Spec) -> None:
    refuse_unless(spec, "ONNX", (*HOLDS, "learned_state"))


def _check_options(options: dict[str, Any]) -> None:
    """Those of the PyTorch module that the weights came from, where they are not the defaults."""
    if "zoneout" in options:
        raise Unsupported(
            f"ONNX cannot express zoneout={options['zoneout']}, which these weights' module has"
        )
    if options:
        warnings.warn(
            f"these weights' module has {', '.join(f'{name}={value!r}' for name, value in options.items())}, "
            "but this file takes x as (T, B, I) and gives y for every step. "
            "torch.onnx.export writes a model that follows the module",
            stacklevel=5,
        )


def _declare_inputs(graph: "_Graph", w: Weights) -> tuple[str, list[tuple[str, str]]]:
    """The name of B lengths, and of each initial state with the shape that one layer's part must take."""
    spec = w.spec
    graph.declare(graph.inputs, "x", w.dtype, ["T", "B", spec.input_size])
    sizes = graph.add("Shape", "x")
    steps, batch = (graph.add("Gather", sizes, graph.integers(axis)) for axis in (0, 1))
    endless = np.array([np.iinfo(np.int32).max], np.int32)
    lengths = graph.optional("lengths", graph.constant(endless), endless.dtype, [None])
    capped = graph.add("Min", lengths, graph.add("Cast", steps, to=graph.onnx.TensorProto.INT32))
    shape = graph.add("Concat", graph.integers(1), batch, graph.integers(1), axis=0)
    count, states = spec.num_layers * spec.directions, []
    for name in ["h0", "c0"] if spec.cell == "lstm" else ["h0"]:
        start = w[name] if spec.learned_state else np.zeros((count, 1, spec.hidden_size), w.dtype)
        default = graph.constant(start, f"{STACK_NAME}/{name}")
        states.append((graph.optional(name, default, w.dtype, [count, None, spec.hidden_size]), shape))
    return graph.add("Expand", capped, batch), states


def operator_of(spec: Spec) -> str:
    return _OPERATORS[spec.num_gates]


def attributes_of(spec: Spec) -> dict[str, Any]:
    direction = "bidirectional" if spec.bidirectional else "reverse" if spec.reverse else "forward"
    attributes = {"hidden_size": spec.hidden_size, "direction": direction}
    if spec.cell == "gru":
        attributes["linear_before_reset"] = int(spec.reset_after)
    if spec.activation or spec.gate_activation or spec.cell == "rnn_relu":
        activation, gate = activations_of(spec)
        names = {4: [gate, activation, activation], 3: [gate, activation], 1: [activation]}[spec.num_gates]
        attributes |= attributes_for(names * spec.directions)
    return attributes


def _merged(graph: "_Graph", y: str, spec: Spec, layer: int) -> str:
    """From a node's (T, D, B, H) to the next layer's input."""
    merge = spec.layer_merge(layer)
    if merge == "concat":
        shape = graph.integers(0, 0, spec.directions * spec.hidden_size)
        return graph.add("Reshape", graph.add("Transpose", y, perm=[0, 2, 1, 3]), shape)
    sides = [graph.add("Gather", y, graph.constant(np.array(side, np.int64)), axis=1) for side in (0, 1)]
    return graph.add(_MERGES[merge], *sides)


class _Graph:
    """A graph under construction. Values that need no name are numbered."""

    def __init__(self) -> None:
        self.onnx = require("onnx", "writing an ONNX file")
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self._nodes: list[Any] = []
        self._initializers: list[Any] = []

    def node(self, operator: str, inputs: list[str], outputs: list[str], name: str = "", **rest: Any) -> None:
        self._nodes.append(self.onnx.helper.make_node(operator, inputs, outputs, name, **rest))

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{operator}_{len(self._nodes)}"
        self.node(operator, list(inputs), [output], **attributes)
        return output

    def constant(self, array: np.ndarray, name: str = "") -> str:
        if not name:
            return self.add("Constant", value=self.onnx.numpy_helper.from_array(array))
        self._initializers.append(self.onnx.numpy_helper.from_array(array, name))
        return name

    def optional(self, name: str, default: str, dtype: np.dtype, shape: list[Any]) -> str:
        """Declare an input that may be left out, and return the name of its value, or else of `default`'s.

        ONNX Runtime warns of an initializer that serves as a default.
        """
        helper = self.onnx.helper
        kind = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)
        self.inputs.append(helper.make_value_info(name, helper.make_optional_type_proto(kind)))

        def branch(operator: str, source: str, result: str) -> Any:
            node = helper.make_node(operator, [source], [result])
            return helper.make_graph([node], result, [], [helper.make_value_info(result, kind)])

        given = branch("OptionalGetElement", name, f"{name}/given")
        absent = branch("Identity", default, f"{name}/absent")
        return self.add("If", self.add("OptionalHasElement", name), then_branch=given, else_branch=absent)

    def integers(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))

    def declare(self, among: list[Any], name: str, dtype: np.dtype, shape: list[Any]) -> None:
        helper = self.onnx.helper
        among.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape))

    def serialised(self, merges: list[str]) -> bytes:
        helper = self.onnx.helper
        model = helper.make_model(
            helper.make_graph(self._nodes, STACK_NAME, self.inputs, self.outputs, self._initializers),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="cuprnn",
            producer_version=cuprnn.__version__,
        )
        helper.set_model_props(model, {MERGES_KEY: json.dumps(merges)})
        return bytes(model.SerializeToString())
