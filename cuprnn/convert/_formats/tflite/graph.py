"""A model's operators as terms, with the recurrent ones and the loops among them as runs."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from cuprnn.convert._formats.graphs import cells
from cuprnn.convert._formats.graphs.terms import (
    ENDLESS,
    NotConstant,
    Refused,
    Run,
    Term,
    clamped,
    literal,
    pieces,
    sliced,
    squeezed,
)
from cuprnn.convert._formats.tflite import fused
from cuprnn.convert._formats.tflite.model import Model, Operator, Tensor
from cuprnn.convert._guards import check_depth
from cuprnn.convert._wiring import Other

_UNARY = {"LOGISTIC": "sigmoid", "TANH": "tanh", "RELU": "relu", "LOGICAL_NOT": "not", "SHAPE": "shape"}
_UNARY |= dict.fromkeys(
    ("LEAKY_RELU", "PRELU", "ELU", "GELU", "HARD_SWISH", "ABS", "NEG", "EXP", "LOG"), "each"
)
_UNARY |= dict.fromkeys(("TILE", "BROADCAST_TO"), "repeat")
_BINARY = {"ADD": "add", "SUB": "sub", "MUL": "mul", "DIV": "div", "MINIMUM": "min", "MAXIMUM": "max"}
_UNCHANGED = ("DEQUANTIZE", "FlexTensorListStack", "FlexTensorListFromTensor")
_BOUNDS = {"RELU6": (0, 6), "RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}
_FUSED_ACTIVATIONS = {1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6", 4: "TANH"}
_VARIABLES = "its weights are variables, not constants; load the Keras model that it was made from"


class Graph:
    """`terms` has each term that an operator makes, in order. `outputs` are the model's."""

    def __init__(self, model: Model) -> None:
        self.terms: dict[Term, None] = {}
        self.outputs: list[Term] = []
        self.skipped: dict[str, str] = {}
        self.has_loops = self.has_integer_products = False
        self._model, self._visited = model, set[int]()
        for index, subgraph in enumerate(model.subgraphs):
            if index not in self._visited:
                self.outputs += self._visit(index, [Term("input") for _ in model.ends(subgraph)[0]], 0)

    def _visit(self, index: int, given: Sequence[Term], depth: int) -> list[Term]:
        """The outputs of a subgraph that is given these inputs."""
        check_depth(depth)
        self._visited.add(index)
        subgraph = self._model.subgraphs[index]
        tensors, (inputs, outputs) = self._model.tensors(subgraph), self._model.ends(subgraph)
        terms = [Term("constant", detail=t.constant) if t.constant else Term("other") for t in tensors]
        for term, tensor in zip(terms, tensors, strict=True):
            term.label = None if term.constant else Other(tensor.name, "the variable")
        for number, term in zip(inputs, given, strict=True):
            terms[number] = term
            _describe(term, Other(tensors[number].name, "the input"), tensors[number], term.op == "input")
        for operator in self._model.operators(subgraph):
            args = [terms[number] if number >= 0 else None for number in operator.inputs]
            name = tensors[operator.outputs[0]].name if operator.outputs else ""
            made = self._made_by(operator, name or operator.kind.lower(), args, tensors, depth)
            for number, term in zip(operator.outputs, made, strict=False):
                terms[number] = term
                _describe(term, Other(name, operator.kind), tensors[number], term not in args)
                self.terms[term] = None
        return [terms[number] for number in outputs]

    def _made_by(
        self, operator: Operator, name: str, args: list[Any], tensors: Sequence[Tensor], depth: int
    ) -> list[Term]:
        if operator.kind in (*fused.OPERATORS, "WHILE"):
            run = Run(name)
            try:
                if operator.kind == "WHILE":
                    self._loop(run, operator, args, depth)
                else:
                    fused.read(run, operator, args, tensors[operator.inputs[0]].is_float)
            except Refused as error:
                self.skipped[name] = str(error)
            return [
                Term("output", *filter(None, args), detail=(run, index))
                for index in range(len(operator.outputs))
            ]
        # A cast or a product that gives integers rounds, and so is not what its name says.
        is_float = bool(operator.outputs) and tensors[operator.outputs[0]].is_float
        self.has_integer_products |= operator.kind == "FULLY_CONNECTED" and not is_float
        with contextlib.suppress(NotConstant):
            if made := _translated(operator, args, is_float):
                return made
        return [Term("other", *filter(None, args)) for _ in operator.outputs]

    def _loop(self, run: Run, operator: Operator, args: list[Term], depth: int) -> None:
        self.has_loops = True
        index = operator.options.BodySubgraphIndex()
        body = self._model.subgraphs[index]
        inputs, outputs = self._model.ends(body)
        # What no step changes is, within the body, the very term that the loop is given.
        states = [arg if a == b else Term("state") for arg, a, b in zip(args, inputs, outputs, strict=True)]
        rows = zip(states, args, self._visit(index, states, depth + 1), strict=True)
        carried = {state: cells.Carried(a, b, n) for n, (state, a, b) in enumerate(rows) if state is not a}
        cells.read_loop(run, carried)
        if not run.layers and cells.looks_like_a_cell(carried):
            kinds = {inner.kind for inner in self._model.operators(body)}
            causes = {"QUANTIZE": fused.QUANTISED, "READ_VARIABLE": _VARIABLES}
            raise Refused(next((causes[kind] for kind in causes if kind in kinds), cells.UNKNOWN_LOOP))


def _describe(term: Term, label: Other, tensor: Tensor, is_new: bool) -> None:
    if is_new and term.label is None:
        term.label, term.shape = label, tensor.shape


def _activated(kind: str, x: Term) -> Term:
    return clamped(x, *map(literal, _BOUNDS[kind])) if kind in _BOUNDS else Term(_UNARY.get(kind, "other"), x)


def _translated(operator: Operator, args: list[Any], is_float: bool) -> list[Term]:
    """Empty for an operator that no term stands for."""
    kind, options, count = operator.kind, operator.options, len(operator.outputs)
    match kind, args:
        case _, [x, *_] if kind in _UNCHANGED or (kind == "CAST" and is_float):
            return [x]
        case "RESHAPE", [x, *_]:
            return [Term("reshape", *filter(None, args))]
        case "SQUEEZE", [x]:
            return [squeezed(x, [options.SqueezeDims(at) for at in range(options.SqueezeDimsLength())[:8]])]
        case ("DYNAMIC_UPDATE_SLICE", [x, step, _]) | ("FlexTensorListSetItem", [x, _, step]):
            return [Term("update", x, step)]
        case "CAST", [x]:
            return [Term("cast", x)]
        case _, [x, *_] if kind in _UNARY or kind in _BOUNDS:
            return [_activated(kind, x)]
        case _, [a, b] if kind in _BINARY:
            return [_with_activation(Term(_BINARY[kind], a, b), operator)]
        case "FULLY_CONNECTED", [x, weights, *bias] if is_float:
            terms = [Term("matmul", x, Term("transpose", weights)), *filter(None, bias)]
            return [_with_activation(functools.reduce(functools.partial(Term, "add"), terms), operator)]
        case "BATCH_MATMUL", [x, weights] if is_float and not options.AdjX():
            return [Term("matmul", x, Term("transpose", weights) if options.AdjY() else weights)]
        case "FULLY_CONNECTED" | "BATCH_MATMUL", [x, *_]:
            return [Term("matmul", x, Term("other"))]
        case "SELECT" | "SELECT_V2", [_, _, _]:
            return [Term("select", *args)]
        case "SPLIT", [axis, x]:
            return pieces(x, axis.integers()[0], count)
        case "SPLIT_V", [x, sizes, axis]:
            return pieces(x, axis.integers()[0], count, sizes.integers())
        case "UNPACK", [x]:
            axis = options.Axis() if options else 0
            return [squeezed(piece, [axis]) for piece in pieces(x, axis, count)]
        case "PACK", _:
            axis = options.Axis() if options else 0
            parts = [Term("unsqueeze", x, detail=(axis,)) for x in args]
            return parts if len(parts) == 1 else [Term("concat", *parts, detail=axis)]
        case "EXPAND_DIMS", [x, axis]:
            return [Term("unsqueeze", x, detail=tuple(axis.integers()))]
        case "STRIDED_SLICE", [x, starts, stops, strides]:
            cuts = list(zip(starts.integers(), stops.integers(), strides.integers(), strict=True))
            if options and not (options.EllipsisMask() or options.NewAxisMask() or options.Offset()):
                return [_strided(x, cuts, options)]
        case "SLICE", [x, starts, sizes]:
            for axis, (start, size) in enumerate(zip(starts.integers(), sizes.integers(), strict=True)):
                x = sliced(x, axis, start, ENDLESS if size < 0 else start + size)
            return [x]
        case "GATHER", [x, index]:
            return [Term("gather", x, index, detail=options.Axis() if options else 0)]
        case "FlexTensorListGetItem", [x, index, _]:
            return [Term("gather", x, index, detail=0)]
        case "TRANSPOSE", [x, order]:
            return [Term("transpose", x, detail=order.integers())]
        case "REVERSE_V2", [x, axes]:
            return [functools.reduce(lambda term, axis: Term("flip", term, detail=axis), axes.integers(), x)]
        case "REVERSE_SEQUENCE", [_, _]:
            return [Term("flip", *args, detail=options.SeqDim())]
        case "CONCATENATION", _:
            axis = options.Axis() if options else 0
            return [_with_activation(Term("concat", *args, detail=axis), operator)]
        case "FILL", [_, value]:
            return [Term("repeat", value)]
    return []


def _with_activation(x: Term, operator: Operator) -> Term:
    code = operator.option("FusedActivationFunction")
    return _activated(_FUSED_ACTIVATIONS.get(code, ""), x) if code else x


def _strided(x: Term, cuts: Sequence[tuple[int, ...]], options: Any) -> Term:
    dropped = tuple(axis for axis in range(len(cuts)) if options.ShrinkAxisMask() >> axis & 1)
    for axis, (start, stop, stride) in enumerate(cuts):
        if options.BeginMask() >> axis & 1:
            start = 0 if stride > 0 else -1
        if options.EndMask() >> axis & 1:
            stop = ENDLESS if stride > 0 else -ENDLESS
        if axis in dropped:
            stop, stride = start + 1 or ENDLESS, 1
        x = sliced(x, axis, start, stop, stride)
    return Term("squeeze", x, detail=dropped) if dropped else x
