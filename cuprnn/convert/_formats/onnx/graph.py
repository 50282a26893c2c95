"""The nodes of an ONNX model, through subgraphs and functions, and the values that are constant."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, TensorShapeProto
from onnx.helper import get_attribute_value

from cuprnn.convert._formats.graphs.terms import NotConstant
from cuprnn.convert._formats.onnx import operators, tensor
from cuprnn.convert._formats.onnx.tensor import Attributes
from cuprnn.convert._found import Stored
from cuprnn.convert._guards import MAX_DEPTH, Budget, Damaged, Expansion, check_depth
from cuprnn.convert._source import Source

_MAX_NODES = 1_000_000
_KEEP_ZEROS = {  # the result holds only values of the first input
    *("Identity", "Slice", "Split", "Gather", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Expand", "Tile", "Cast", "CastLike"),
}


class Model:
    """Every node in the order of the file, each with the scope in which its inputs are named."""

    def __init__(self, proto: ModelProto, source: Source) -> None:
        self.source = source
        self.nodes: list[tuple[Scope, NodeProto]] = []
        self.scopes: list[Scope] = []
        self.bodies: dict[int, Scope] = {}  # of the loops, by their position among the nodes
        self.inner: dict[int, list[Scope]] = collections.defaultdict(list)  # the subgraphs of each node
        self.results: dict[tuple[Scope, str], tuple[Scope, str]] = {}  # of functions, by the caller's names
        self._functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
        self._budget, self._external = Budget(_MAX_NODES), set[str]()
        self.expansion = Expansion(source.size)  # a few nodes can double a value without end
        self._visit(Scope(self, proto.graph), 0)

    def _visit(self, scope: "Scope", depth: int) -> None:
        check_depth(depth)
        self._budget.spend(1 + len(scope.body.node))
        self.scopes.append(scope)
        for node in scope.body.node:
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                self._visit(inner := Scope(self, function, scope, call=node), depth + 1)
                pairs = zip(node.output, function.output, strict=False)
                self.results |= {(scope, outer): (inner, name) for outer, name in pairs}
                continue
            position = len(self.nodes)
            self.nodes.append((scope, node))
            for attribute in node.attribute:
                for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    self.inner[position].append(inner := Scope(self, graph, scope))
                    if node.op_type == "If":
                        side = attribute.name.replace("_", " ")
                        inner.branches += (f"the {side} of {scope.name_of(node)!r}",)
                    elif node.op_type in ("Loop", "Scan"):
                        self.bodies[position] = inner
                        inner.bind_unchanged(node)
                    self._visit(inner, depth + 1)

    def read(self, proto: TensorProto) -> np.ndarray:
        path = tensor.external_file(proto, self.source)
        if path is not None and path.name not in self._external:
            self._external.add(path.name)
            self.expansion.stored += path.stat().st_size
        self.expansion.spend(tensor.nbytes_of(proto), "its constants")
        return tensor.read(proto, self.source)


class Scope:
    """A graph, a subgraph, or one call of a function, and the names that it defines."""

    def __init__(
        self, model: Model, body: Any, outer: "Scope | None" = None, call: NodeProto | None = None
    ) -> None:
        self.body, self._model, self._outer = body, model, outer
        self.prefix: str = outer.prefix if outer else ""
        self.branches: tuple[str, ...] = outer.branches if outer else ()
        self._passed: Attributes = outer._passed if outer else {}
        self._makers = {name: node for node in body.node for name in node.output}
        self.defaults = _defaults(self._makers)
        self._makers |= self.defaults
        self._tensors = {} if call else {t.name: t for t in body.initializer}
        self._inputs = set() if call else {value.name for value in body.input}
        self._arguments: dict[str, str] = {}
        if outer and call:
            self.prefix += f"{call.name or call.op_type}/"
            self._arguments = dict.fromkeys(body.input, "") | dict(zip(body.input, call.input, strict=False))
            self._passed = {a.name: get_attribute_value(a) for a in body.attribute_proto} | outer.attributes(
                call
            )
        self._values: dict[tuple[str, bool], np.ndarray] = {}
        self._zeros: dict[str, bool] = {}
        self._used: set[str] = set()

    def bind_unchanged(self, loop: NodeProto) -> None:
        """In a loop's body, an input that no step changes stands for the value that the loop is given."""
        copies = {node.output[0]: node.input[0] for node in self.body.node if node.op_type == "Identity"}
        for value, result, given in zip(
            self.body.input[2:], self.body.output[1:], loop.input[2:], strict=False
        ):
            if loop.op_type == "Loop" and copies.get(result.name, result.name) == value.name:
                self._inputs.discard(value.name)
                self._arguments[value.name] = given

    def stores(self, name: str) -> bool:
        return name in self._tensors

    def origin(self, name: str) -> "tuple[Scope, str] | None":
        """The outer scope and the name there, for a name that this one does not define."""
        if name in self._tensors or name in self._makers or name in self._inputs or self._outer is None:
            return None
        return self._outer, self._arguments.get(name, name)

    def name_of(self, node: NodeProto) -> str:
        return self.prefix + str(node.name or next(filter(None, node.output), node.op_type))

    @functools.cached_property
    def _declarations(self) -> dict[str, TensorShapeProto]:
        values = [
            v for v in (*self.body.input, *self.body.value_info, *self.body.output) if not isinstance(v, str)
        ]
        return {v.name: v.type.tensor_type.shape for v in values if v.type.tensor_type.HasField("shape")}

    def declared_shape(self, name: str) -> list[int] | None:
        """The shape that the file states for a value, with 0 for each size that it leaves open."""
        if name in self._tensors:
            return list(self._tensors[name].dims)
        if name in self._declarations:
            return [max(axis.dim_value, 0) for axis in self._declarations[name].dim]
        outer = self.origin(name)
        return outer[0].declared_shape(outer[1]) if outer else None

    def declared_width(self, name: str) -> int:
        """The stated size of a value's third axis, or 0. One layer's slice of a state often has none."""
        node = self._makers.get(name)
        if self.declared_shape(name) is None and node is not None and node.op_type == "Slice":
            with contextlib.suppress(NotConstant):
                axes = self._value(node.input[3], 0, False) if len(node.input) > 3 else None
                name = node.input[0] if axes is not None and axes.tolist() == [0] else name
        shape = self.declared_shape(name) or []
        return shape[2] if len(shape) == 3 else 0

    def is_zero(self, name: str, depth: int = 0) -> bool:
        """Whether a value is surely all zeros, even if its shape is known only when the model runs."""
        if name not in self._zeros:
            self._zeros[name] = bool(name) and depth <= MAX_DEPTH and self._is_zero(name, depth)
        return self._zeros[name]

    def _is_zero(self, name: str, depth: int) -> bool:
        if outer := self.origin(name):
            return outer[0].is_zero(outer[1], depth + 1)
        node = self._makers.get(name)
        if name in self._tensors or (node is not None and node.op_type == "Constant"):
            try:
                return not np.any(np.asarray(self._value(name, depth, False)))
            except NotConstant:
                return False
        if node is None or node.domain not in ("", "ai.onnx"):
            return False
        if node.op_type == "ConstantOfShape":
            return not self.attributes(node)["value"].any()
        sources = node.input if node.op_type == "Concat" else node.input[: node.op_type in _KEEP_ZEROS]
        return bool(sources) and all(self.is_zero(source, depth + 1) for source in sources)

    def attributes(self, node: NodeProto) -> dict[str, Any]:
        own = {a.name: get_attribute_value(a) for a in node.attribute if not a.ref_attr_name}
        passed = [a for a in node.attribute if a.ref_attr_name in self._passed]
        own |= {a.name: self._passed[a.ref_attr_name] for a in passed}
        if node.op_type == "ConstantOfShape":
            own["value"] = (
                self._model.read(own["value"]).reshape(()) if "value" in own else np.zeros((), "float32")
            )
        return own

    def peek(self, name: str) -> np.ndarray:
        """The constant of this name, which still counts as unused."""
        return np.asarray(self._value(name, 0, False))

    def take(self, name: str, *, one_row: bool = False) -> np.ndarray | None:
        """The constant of this name, or `None` for the empty name of an input that is left out.

        With `one_row`, a constant that is only repeated to the size of the batch counts as it is.
        """
        value = self._value(name, 0, one_row)
        self._mark_used(name, one_row)
        return value

    def _mark_used(self, name: str, one_row: bool) -> None:
        if outer := self.origin(name):
            outer[0]._mark_used(outer[1], one_row)
        elif name not in self._used and (name, one_row) in self._values:
            self._used.add(name)
            for position, source in enumerate(self._makers[name].input if name in self._makers else ()):
                self._mark_used(source, one_row and position == 0)

    def _value(self, name: str, depth: int, one_row: bool) -> np.ndarray | None:
        if not name:
            return None
        if depth > MAX_DEPTH:
            raise NotConstant(f"a chain of nodes longer than the limit of {MAX_DEPTH}")
        if outer := self.origin(name):
            return outer[0]._value(outer[1], depth + 1, one_row)
        if (name, one_row) not in self._values:
            self._values[name, one_row] = self._compute(name, depth, one_row)
        return self._values[name, one_row]

    def _compute(self, name: str, depth: int, one_row: bool) -> np.ndarray:
        if name in self._tensors:
            return self._model.read(self._tensors[name])
        if (node := self._makers.get(name)) is None:
            if name in self._inputs:
                raise NotConstant(f"the input {name!r}")
            raise Damaged(f"nothing defines the value {name!r}")
        attributes = self.attributes(node)
        if node.op_type == "Constant":
            if "sparse_value" in attributes:
                raise NotConstant(f"the sparse constant {name!r}")
            (value,) = attributes.values()
            if "value" in attributes:
                return self._model.read(value)
            return np.array(value, "float32" if attributes.keys() & {"value_float", "value_floats"} else None)
        if node.domain not in ("", "ai.onnx") or node.op_type not in operators.OPERATORS:
            raise NotConstant(f"a {node.op_type} node, which is not evaluated")
        inputs: list[np.ndarray | None] = []
        for source in node.input:
            try:
                inputs.append(self._value(source, depth + 1, one_row and not inputs))
            except NotConstant:
                if one_row and inputs and inputs[0] is not None and node.op_type in ("Expand", "Tile"):
                    return inputs[0]
                if node.op_type == "Shape":  # exporters take the hidden size from the state's shape
                    stated = self.declared_shape(source) or []
                    sizes = stated[attributes.get("start") : attributes.get("end")]
                    if sizes and all(sizes):
                        return np.array(sizes, np.int64)
                raise
        call = operators.Call(inputs, attributes, list(node.output).index(name), len(node.output))
        return operators.evaluate(node.op_type, call, self._model.expansion)

    def unused_arrays(self) -> Iterator[tuple[str, Stored]]:
        """The stored arrays that no recurrent node took. Constant nodes count unless they hold indices."""
        nodes = [(name, node) for name, node in self._makers.items() if node.op_type == "Constant"]
        constants = {name: a.t for name, node in nodes for a in node.attribute if a.HasField("t")}
        for name, proto in (constants | self._tensors).items():
            dtype = None if name in self._used else tensor.dtype_for(proto.data_type)
            if dtype is not None and (name in self._tensors or (proto.dims and dtype.kind not in "bi")):
                read = functools.partial(self._model.read, proto)
                yield self.prefix + name, Stored(tuple(proto.dims), dtype, read)


def _defaults(makers: Mapping[str, NodeProto]) -> dict[str, NodeProto]:
    """An `If` that gives an optional input its default stands for that default, as an initializer does."""
    found = {}
    for name, node in makers.items():
        condition = makers.get(node.input[0]) if node.op_type == "If" and node.input else None
        if condition is not None and condition.op_type == "OptionalHasElement":
            absent = [each for side in node.attribute if side.name == "else_branch" for each in side.g.node]
            if len(node.output) == 1 and [each.op_type for each in absent] == ["Identity"]:
                found[name] = NodeProto(op_type="Identity", input=absent[0].input, output=[name])
    return found
