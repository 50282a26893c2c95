"""ONNX: every LSTM, GRU and RNN node is a layer, wherever it lies and however its weights are derived."""

import collections
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from cuprnn.convert._combine import join_stack, respecified
from cuprnn.convert._formats import named
from cuprnn.convert._formats.onnx.graph import Model, NotConstant
from cuprnn.convert._formats.onnx.loops import looks_like_a_cell
from cuprnn.convert._formats.onnx.node import CELLS, Invalid, layers_of
from cuprnn.convert._formats.onnx.writer import MERGES_KEY, STACK_NAME, write
from cuprnn.convert._found import Contents, Found, Stored
from cuprnn.convert._guards import Damaged, require
from cuprnn.convert._source import Source

__all__ = ["read", "write"]

_QUANTISED = ("DynamicQuantizeLSTM", "DynamicQuantizeGRU")
_LOOP = "it looks like a cell written out as a loop of plain nodes; use the model that was exported"
_RENAMED = "its biases have PyTorch's names, but its matrices were renamed; use the model that was exported"


def read(source: Source) -> Contents:
    proto = require("onnx", "reading an ONNX file").ModelProto()
    proto.ParseFromString(source.read_all())
    if not proto.HasField("graph") or (proto.ir_version >= 3 and not proto.opset_import):
        raise Damaged("truncated or damaged: the ONNX model lacks its graph or its list of operator sets")
    model = Model(proto, source)
    layers, skipped, loops = [], {}, {}
    for scope, node in model.nodes:
        name = scope.name_of(node)
        if node.op_type in _QUANTISED:
            skipped[name] = "it is quantised, and rounds its activations too; use the model from before that"
        elif node.op_type in CELLS and node.domain in ("", "ai.onnx"):
            try:
                layers += layers_of(name, node, scope)
            except NotConstant as error:
                skipped[name] = f"its weights depend on {error}"
            except Invalid as error:
                skipped[name] = str(error)
        elif looks_like_a_cell(node):
            loops[name] = _LOOP
    others = _unused_arrays(model)
    # A cell exported as Gemm and Sigmoid nodes may keep PyTorch's names. So may what a node left behind.
    live = {scope.prefix + name for scope, node in model.nodes for name in node.input}
    searched = {} if skipped else {name: a for name, a in others.items() if name in live or not layers}
    cells = named.contents(searched)
    skipped |= _renamed(cells.tensors) | dict(cells.skipped) | ({} if cells.layers else loops)
    tensors = {name: a.read for name, a in others.items() if name not in searched or name in cells.tensors}
    return Contents([*_as_written(proto, layers), *cells.layers], tensors, skipped)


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
