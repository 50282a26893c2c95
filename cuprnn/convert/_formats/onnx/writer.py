"""Weights as an ONNX model that runs: a recurrent node for each layer, or a Scan where no node will do."""

import dataclasses
from pathlib import Path

import numpy as np
from onnx import helper

import cuprnn
from cuprnn import _arrays
from cuprnn._errors import Unsupported, format_bytes
from cuprnn._layout import key, learned_key
from cuprnn._steps import state_names, state_sizes, step_of
from cuprnn.convert._assemble import map_parts, refuse_unless, refuse_unless_separable, with_both_biases
from cuprnn.convert._formats import own
from cuprnn.convert._formats.onnx.activations import FUNCTIONS, attributes_for
from cuprnn.convert._formats.onnx.builder import Builder
from cuprnn.convert._formats.onnx.scan import scan
from cuprnn.convert._formats.onnx.steps import Gaps, Steps
from cuprnn.convert._formats.onnx.written import STEM, checksum_entry, initializer_name
from cuprnn.convert._layouts.onnx import HOLDS, nodes_of
from cuprnn.convert._wiring import Mask, Wiring
from cuprnn.spec import Spec, activations_of
from cuprnn.stack import Stack, parts_in
from cuprnn.weights import Weights

_OPSET, _IR_VERSION = 15, 8
_MAX_BYTES = (2 << 30) - (1 << 20)  # protobuf's limit, less room for the graph
_OPERATORS = {4: "LSTM", 3: "GRU", 1: "RNN"}
_MERGES = {"sum": "Add", "mul": "Mul", "mean": "Mean"}
_ACTIVATIONS = ("activation", "gate_activation")


def write(w: Weights | Stack, path: Path, called: Wiring) -> None:
    """The inputs `lengths`, `h0` and `c0` are optional, so that feeding `x` is enough."""
    w, called = _storable(w), dataclasses.replace(called, axes=called.axes or "TBI")
    graph = _graph_of(w, called)
    model = helper.make_model(
        graph.proto,
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="cuprnn",
        producer_version=cuprnn.__version__,
    )
    helper.set_model_props(model, own.metadata_for(w, called) | checksum_entry(model.graph))
    path.write_bytes(model.SerializeToString())


def check_spec(spec: Spec) -> None:
    """Refuse what ONNX's LSTM, GRU and RNN nodes cannot express."""
    lacking = {name for name in _ACTIVATIONS if getattr(spec, name) not in (None, *FUNCTIONS)}
    refuse_unless(spec, "ONNX", {*HOLDS, "learned_state"} - lacking)


def operator_of(spec: Spec) -> str:
    return _OPERATORS[spec.num_gates]


def attributes_of(spec: Spec) -> dict[str, object]:
    direction = "bidirectional" if spec.bidirectional else "reverse" if spec.reverse else "forward"
    attributes = {"hidden_size": spec.hidden_size, "direction": direction}
    if spec.cell == "gru":
        attributes["linear_before_reset"] = int(spec.reset_after)
    if spec.activation or spec.gate_activation or spec.cell == "rnn_relu":
        activation, gate = activations_of(spec)
        names = {4: [gate, activation, activation], 3: [gate, activation], 1: [activation]}[spec.num_gates]
        attributes |= attributes_for(names * spec.directions)
    return attributes


def _fits_a_node(spec: Spec) -> bool:
    try:
        check_spec(spec)
    except Unsupported:
        return False
    return True


def _storable(w: Weights | Stack) -> Weights | Stack:
    """The same function with both biases or neither, as a node has them."""
    for part in parts_in(w):
        refuse_unless_separable(part.spec, "ONNX")
    w = map_parts(with_both_biases, w)
    if w.dtype.name == "bfloat16":  # this operator set has no recurrent node for it; widening is exact
        w = w.to(dtype="float32")
    if w.flat.nbytes > _MAX_BYTES:
        raise Unsupported(
            f"one ONNX file holds under 2 GiB; these weights take {format_bytes(w.flat.nbytes)}"
        )
    return w


def _graph_of(w: Weights | Stack, called: Wiring) -> Builder:
    """Between x and y, time comes first."""
    graph, top = Builder(), parts_in(w)[-1].spec

    def shape(width: int) -> list[int | str]:
        return [width if axis == "I" else axis for axis in called.axes]

    x = graph.arranged(graph.input("x", w.dtype, shape(w.spec.input_size)), called.axes, "TBI")
    time, batch = (graph.add("Gather", graph.add("Shape", x), graph.integers(axis)) for axis in (0, 1))
    endless = np.array([np.iinfo(np.int32).max], np.int32)
    lengths = graph.optional("lengths", graph.constant(endless), endless.dtype, [None])
    steps = padded = Steps(
        graph, time, graph.add("Expand", graph.add("Min", lengths, graph.cast(time, "int32")), batch)
    )
    mask = called.mask if called.mask and not called.mask.is_lengths else None
    masked = (mask.parts or len(parts_in(w))) if mask else 0
    gives_y = not called.last_only or bool(mask and mask.parts)  # whether the top masked part does
    if mask:
        _check_mask(mask, gives_y and parts_in(w)[masked - 1].spec.bidirectional)
        gaps = Gaps(graph, steps, _flags_of(graph, mask, x, called.axes, _arrays.accumulator(w.dtype)))
        x, steps = gaps.close(x), gaps.closed
    parts = []
    for index, part in enumerate(parts_in(w)):
        prefix = f"{index}." if isinstance(w, Stack) else ""
        parts.append(_Part(graph, part, prefix, steps if index < masked else padded, batch))
        x = parts[-1].run(x)
        if mask and index == masked - 1 and gives_y:
            x = gaps.open(x, mask.skipped == "repeated", part.spec.reverse, w.dtype)
    if called.last_only:
        graph.output("y", parts[-1].last_h(), w.dtype, ["B", top.output_size])
    else:
        if called.flips_y:
            x = graph.add("Slice", x, *map(graph.integers, (-1, np.iinfo(np.int64).min, 0, -1)))
        graph.output("y", graph.arranged(x, "TBI", called.axes), w.dtype, shape(top.output_size))
    for each in parts:
        each.declare_final_states()
    return graph


def _check_mask(mask: Mask, gives_both_directions: bool) -> None:
    if mask.skipped == "reset" or (mask.skipped == "repeated" and gives_both_directions):
        raise Unsupported(
            f"ONNX cannot express the steps that {mask.origin} skips, where y is {mask.skipped}. "
            "cuprnn.save(cuprnn.load(source), path) writes the layers without the mask"
        )


def _flags_of(graph: Builder, mask: Mask, x: str, axes: str, dtype: np.dtype) -> str:
    """(T, B, 1) bool. Where x does not show the mask, it is an input."""
    if mask.value is None:
        axes = axes.replace("I", "")
        return graph.unsqueezed(graph.arranged(graph.input("mask", "bool", list(axes)), axes, "TB"), 2)
    differs = graph.add("Not", graph.add("Equal", graph.cast(x, dtype), graph.scalar(mask.value, dtype)))
    return graph.cast(graph.add("ReduceMax", graph.cast(differs, "int32"), axes=[2]), "bool")


class _Part:
    """The layers of one spec. Until it is merged, a layer's y is (T, D, B, ·), and a state is (D, B, ·)."""

    def __init__(self, graph: Builder, w: Weights, prefix: str, steps: Steps, batch: str) -> None:
        self._graph, self._w, self._prefix, self._steps, self._batch = graph, w, prefix, steps, batch
        self._count = w.spec.num_layers * w.spec.directions
        self._widths = dict(zip(state_names(w.spec), state_sizes(w.spec), strict=True))
        self._finals: list[list[str]] = []  # by layer

    def run(self, x: str) -> str:
        graph, spec = self._graph, self._w.spec
        initial = [self._initial_state(learned_key(name), width) for name, width in self._widths.items()]
        shape = graph.add("Concat", graph.integers(1), self._batch, graph.integers(1), axis=0)
        nodes = nodes_of(self._w) if _fits_a_node(spec) else []
        for layer in range(spec.num_layers):
            rows = layer * spec.directions, (layer + 1) * spec.directions
            states = [graph.add("Expand", graph.cut(state, *rows), shape) for state in initial]
            y, *final = self._node(layer, x, states, nodes[layer]) if nodes else self._scans(layer, x, states)
            x = self._merged(y, layer)
            self._finals.append(final)
        return x

    def last_h(self) -> str:
        both = self._graph.unsqueezed(self._finals[-1][0], 0)
        return self._graph.add("Squeeze", self._merged(both, len(self._finals) - 1), self._graph.integers(0))

    def declare_final_states(self) -> None:
        for (name, width), pieces in zip(self._widths.items(), zip(*self._finals, strict=True), strict=True):
            whole = self._graph.add("Concat", *pieces, axis=0)
            self._graph.output(self._prefix + name, whole, self._w.dtype, [self._count, "B", width])

    def _stored(self, name: str) -> str:
        return self._graph.constant(self._w[name], initializer_name(self._prefix, name))

    def _initial_state(self, name: str, width: int) -> str:
        graph, w = self._graph, self._w
        if w.spec.learned_state:
            default = self._stored(name)
        else:
            default = graph.constant(np.zeros((self._count, 1, width), w.dtype))
        return graph.optional(self._prefix + name, default, w.dtype, [self._count, None, width])

    def _node(self, layer: int, x: str, states: list[str], arrays: dict[str, np.ndarray]) -> list[str]:
        graph, spec, lengths = self._graph, self._w.spec, self._steps.lengths
        name = f"{self._prefix}{STEM}/{layer}"
        stored = {letter: graph.constant(array, f"{name}/{letter}") for letter, array in arrays.items()}
        inputs = [x, stored["W"], stored["R"], stored.get("B", ""), lengths, *states]
        inputs += [stored["P"]] if spec.peephole else []
        y, *finals = outputs = [f"{name}/{result}" for result in ("y", *self._widths)]
        graph.node(operator_of(spec), inputs, outputs, name, **attributes_of(spec))
        has_steps = graph.cast(graph.unsqueezed(lengths, 1), "bool")  # else ONNX Runtime gives zeros
        return [y, *(graph.add("Where", has_steps, *pair) for pair in zip(finals, states, strict=True))]

    def _scans(self, layer: int, x: str, states: list[str]) -> list[str]:
        graph, w, spec, sides = self._graph, self._w, self._w.spec, []
        wide, cell = _arrays.accumulator(w.dtype), step_of(spec, layer)
        for side in range(spec.directions):
            stored = {kind: self._stored(key(kind, layer, side)) for kind, _ in cell.parameters}
            own = [graph.add("Gather", state, graph.scalar(side)) for state in states]
            results = scan(graph, cell, stored, x, own, self._steps.flags, spec.reverse or side == 1, wide)
            sides.append([graph.unsqueezed(result, -3) for result in results])
        return [graph.cast(graph.add("Concat", *both, axis=-3), w.dtype) for both in zip(*sides, strict=True)]

    def _merged(self, y: str, layer: int) -> str:
        graph, spec = self._graph, self._w.spec
        if (merge := spec.layer_merge(layer)) == "concat":
            shape = graph.integers(0, 0, spec.directions * spec.state_size)
            return graph.add("Reshape", graph.arranged(y, "TDBH", "TBDH"), shape)
        sides = [graph.add("Gather", y, graph.scalar(side), axis=1) for side in (0, 1)]
        return graph.add(_MERGES[merge], *sides)
