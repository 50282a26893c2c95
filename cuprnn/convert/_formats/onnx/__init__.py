"""ONNX: every LSTM, GRU and RNN node is a layer, wherever it lies, and so is a cell made of plain nodes."""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Sequence

import numpy as np
from onnx import ModelProto

from cuprnn.convert._combine import join_stack
from cuprnn.convert._formats.graphs import cells
from cuprnn.convert._formats.graphs.terms import NotConstant, Refused, Run
from cuprnn.convert._formats.graphs.unrolled import read_unrolled
from cuprnn.convert._formats.graphs.wiring import runs_among, wired
from cuprnn.convert._formats.onnx import node as nodes
from cuprnn.convert._formats.onnx import written
from cuprnn.convert._formats.onnx.graph import Model
from cuprnn.convert._formats.onnx.terms import Terms
from cuprnn.convert._found import Contents, Found, Stored, distinct
from cuprnn.convert._guards import Damaged
from cuprnn.convert._source import Source
from cuprnn.convert._state_dict import layers_among
from cuprnn.convert._wiring import gap, joined
from cuprnn.spec import variant

_MERGES_KEY, _STACK_NAME = "cuprnn.merge", "rnn"
_ABSENCE = (
    "It has no LSTM, GRU or RNN node, no loop that runs a cell, and no steps of one. If the model is "
    "recurrent, its cell is its own: load the model that was exported"
)
_RENAMED = "its biases have PyTorch's names, but its matrices were renamed; use the model that was exported"


def read(source: Source) -> Contents:
    proto = ModelProto()
    proto.ParseFromString(source.read_all())
    if not proto.HasField("graph") or (proto.ir_version >= 3 and not proto.opset_import):
        raise Damaged("truncated or damaged: the ONNX model lacks its graph or its list of operator sets")
    if found := written.contents(proto, source):
        return found
    model = Model(proto, source)
    terms = Terms(model, tuple(nodes.CELLS))
    skipped = _read_nodes(model, terms)
    has_nodes = any(run.layers for run in terms.runs.values())
    # A cell exported as Gemm and Sigmoid nodes may keep PyTorch's names. So may what a node left behind.
    live = {scope.prefix + name for scope, node in model.nodes for name in node.input}
    unused = {} if skipped else _unused_arrays(model)
    searched = {name: array for name, array in unused.items() if name in live or not has_nodes}
    by_name = layers_among(searched)
    unknown = _read_loops(model, terms)
    with contextlib.suppress(NotConstant):
        unknown |= read_unrolled(terms.made, has_loops=bool(model.bodies))
    unfollowed = _lend_names(by_name.layers, runs_among(terms.made))
    layers = _as_written(proto, wired(terms.made, terms.outputs(model.scopes[0]), unfollowed))
    skipped |= dict(by_name.skipped) | ({} if unfollowed else unknown)
    others = _unused_arrays(model)
    skipped |= _renamed(name for name in others if name in by_name.tensors)
    tensors = {name: a.read for name, a in others.items() if name not in searched or name in by_name.tensors}
    return Contents(layers, tensors, skipped, _ABSENCE)


def _read_nodes(model: Model, terms: Terms) -> dict[str, str]:
    """Give each recurrent node's run its layers. Returns why others have none."""
    skipped = {}
    for position, (scope, node) in enumerate(model.nodes):
        name = scope.name_of(node)
        if node.op_type in nodes.CELLS and node.domain in ("", "ai.onnx", "com.microsoft"):
            try:
                nodes.read(terms.runs[position], node, scope, functools.partial(terms.of, scope))
            except NotConstant as error:
                skipped[name] = f"its weights depend on {error}"
            except Refused as error:
                skipped[name] = str(error)
    return skipped


def _read_loops(model: Model, terms: Terms) -> dict[str, str]:
    """Give each loop's run its layers. Returns why others that look like cells have none."""
    skipped = {}
    for position in model.bodies:
        run, (carried, counters, scanned) = terms.runs[position], terms.loop(position)
        with contextlib.suppress(NotConstant):
            cells.read_loop(run, carried, counters, scanned)
            run.bounds = terms.bounds(position)
        if not run.layers and cells.looks_like_a_cell(carried):
            skipped[run.name] = cells.UNKNOWN_LOOP
    return skipped


def _lend_names(layers: Iterable[Found], runs: Iterable[Run]) -> list[Found]:
    """A run whose arrays have PyTorch's names is that layer. Returns the layers that no run has."""
    by_weights = {_fingerprint(layer): layer for layer in layers}
    left = dict(by_weights)
    for run in runs if by_weights else ():
        if layer := by_weights.get(key := _fingerprint(run.layers[0])):
            left.pop(key, None)
            own = run.layers[0]
            if layer.spec == variant(own.spec, bias=layer.spec.bias):  # the graph shows only the biases' sum
                own = layer.amended(assumed={}, notes=own.notes)
            run.name, run.layers[0] = layer.name, own.amended(name=layer.name, aliases=layer.aliases)
    return list(left.values())


def _fingerprint(layer: Found) -> tuple[int, bytes]:
    w = layer.read()
    return w.spec.num_layers, np.concatenate([w["weight_ih_l0"], w["weight_hh_l0"]], 1).tobytes()


def _renamed(names: Iterable[str]) -> dict[str, str]:
    """Cells whose matrices lost their names, as they do when an optimiser transposes or quantises them."""
    matches = (re.fullmatch(r"(?:(.*)\.)?bias_hh(_l0)?", name) for name in names)
    return {match[1] or "the model": _RENAMED for match in matches if match}


def _unused_arrays(model: Model) -> dict[str, Stored]:
    """Subgraphs may each have an array of one name."""
    pairs = [pair for scope in model.scopes for pair in scope.unused_arrays()]
    return dict(zip(distinct(name for name, _ in pairs), (array for _, array in pairs), strict=True))


def _as_written(proto: ModelProto, layers: Sequence[Found]) -> Sequence[Found]:
    """The nodes of a model that cuprnn 0.1 wrote, as the one stack that they were."""
    recorded = [entry.value for entry in proto.metadata_props if entry.key == _MERGES_KEY]
    names = [f"{_STACK_NAME}/{n}" for n in range(len(json.loads(recorded[0])) if recorded else 0)]
    wirings = [layer.wiring for layer in layers]
    is_chain = not any(gap(names, wirings, n - 1, n) for n in range(1, min(len(names), len(layers))))
    if not names or [layer.name for layer in layers] != names or not is_chain:
        return layers
    stack = join_stack(_STACK_NAME, layers)
    return [stack[0].rewired(**vars(joined(wirings)))] if len(stack) == 1 else layers
