"""ONNX: every LSTM, GRU and RNN node is a layer, wherever it lies, and so is a loop that runs a cell."""

import collections
import contextlib
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from cuprnn.convert._combine import join_stack, respecified
from cuprnn.convert._formats import named
from cuprnn.convert._formats.graphs import cells
from cuprnn.convert._formats.graphs.wiring import wired
from cuprnn.convert._formats.onnx.graph import Model, NotConstant
from cuprnn.convert._formats.onnx.node import CELLS, Invalid, layers_of
from cuprnn.convert._formats.onnx.terms import Terms
from cuprnn.convert._formats.onnx.writer import MERGES_KEY, STACK_NAME, write
from cuprnn.convert._found import Contents, Found, Stored
from cuprnn.convert._guards import Damaged, require
from cuprnn.convert._source import Source

__all__ = ["read", "write"]

_QUANTISED = ("DynamicQuantizeLSTM", "DynamicQuantizeGRU")
_ABSENCE = (
    "It has no LSTM, GRU or RNN node, and no loop that runs a cell. If the model is recurrent, its cell is "
    "unrolled or its own: load the model that was exported"
)
_RENAMED = "its biases have PyTorch's names, but its matrices were renamed; use the model that was exported"


def read(source: Source) -> Contents:
    proto = require("onnx", "reading an ONNX file").ModelProto()
    proto.ParseFromString(source.read_all())
    if not proto.HasField("graph") or (proto.ir_version >= 3 and not proto.opset_import):
        raise Damaged("truncated or damaged: the ONNX model lacks its graph or its list of operator sets")
    model = Model(proto, source)
    terms = Terms(model, tuple(CELLS))
    skipped = _read_nodes(model, terms)
    has_nodes = any(run.layers for run in terms.runs.values())
    # A cell exported as Gemm and Sigmoid nodes may keep PyTorch's names. So may what a node left behind.
    live = {scope.prefix + name for scope, node in model.nodes for name in node.input}
    unused = {} if skipped else _unused_arrays(model)
    searched = {name: array for name, array in unused.items() if name in live or not has_nodes}
    by_name = named.contents(searched)
    skipped |= _renamed(by_name.tensors) | dict(by_name.skipped)
    if not by_name.layers:
        skipped |= _read_loops(model, terms)
    layers = [*_as_written(proto, wired(list(terms.runs.values()), terms.named)), *by_name.layers]
    if not layers and not skipped:
        with contextlib.suppress(NotConstant):
            layers, skipped = cells.read_steps(terms.named)
    others = _unused_arrays(model)
    tensors = {name: a.read for name, a in others.items() if name not in searched or name in by_name.tensors}
    return Contents(layers, tensors, skipped, _ABSENCE)


def _read_nodes(model: Model, terms: Terms) -> dict[str, str]:
    """Give each recurrent node's run its layers. Returns why others have none."""
    skipped = {}
    for position, (scope, node) in enumerate(model.nodes):
        name = scope.name_of(node)
        if node.op_type in _QUANTISED:
            skipped[name] = "it is quantised, and rounds its activations too; use the model from before that"
        elif node.op_type in CELLS and node.domain in ("", "ai.onnx"):
            run = terms.runs[position]
            try:
                run.layers = layers_of(name, node, scope)
            except NotConstant as error:
                skipped[name] = f"its weights depend on {error}"
            except Invalid as error:
                skipped[name] = str(error)
            run.x, run.axis = terms.of(scope, node.input[0]), scope.attributes(node).get("layout", 0)
            run.direction_axes, run.states = (run.axis + 1, run.axis), (1, 2)  # the outputs are Y, Y_h, Y_c
    return skipped


def _read_loops(model: Model, terms: Terms) -> dict[str, str]:
    """Give each loop's run its layers. Returns why others that look like cells have none."""
    skipped = {}
    for position in model.bodies:
        run, (carried, counters) = terms.runs[position], terms.loop(position, *model.nodes[position])
        with contextlib.suppress(NotConstant):
            cells.read_loop(run, carried, counters)
        if not run.layers and cells.looks_like_a_cell(carried):
            skipped[run.name] = cells.UNKNOWN_LOOP
    return skipped


def _renamed(names: Iterable[str]) -> dict[str, str]:
    """Cells whose matrices lost their names, as they do when an optimiser transposes or quantises them."""
    matches = (re.fullmatch(r"(?:(.*)\.)?bias_hh(_l0)?", name) for name in names)
    return {match[1] or "the model": _RENAMED for match in matches if match}


def _unused_arrays(model: Model) -> dict[str, Stored]:
    """Subgraphs may each have an array of one name. Those that come again get `#2`, `#3` and so on."""
    arrays, seen = {}, collections.Counter[str]()
    for scope in model.scopes:
        for name, array in scope.unused_arrays():
            seen[name] += 1
            arrays[name if seen[name] == 1 else f"{name}#{seen[name]}"] = array
    return arrays


def _as_written(proto: Any, layers: Sequence[Found]) -> Sequence[Found]:
    """The nodes of a model that `write` made, as the one stack that they were."""
    recorded = [entry.value for entry in proto.metadata_props if entry.key == MERGES_KEY]
    merges = json.loads(recorded[0]) if recorded else []
    if not merges or [layer.info.name for layer in layers] != [
        f"{STACK_NAME}/{n}" for n in range(len(merges))
    ]:
        return layers
    pairs = zip(layers, merges, strict=True)
    return join_stack(STACK_NAME, [respecified(layer, merge=merge) for layer, merge in pairs])
