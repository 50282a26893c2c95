"""A `Step` as plain data that JSON can hold, and back.

What is read is not trusted. The graph is built anew by the functions that check shapes, from known operations
and bounded numbers. No text gets into it but names, which are identifiers.

A node is a list: its operation, and then as in `_arguments`. It names other nodes by their place before it.
In a shape, 0 is the batch's axis, and −1, −2, ... are the named sizes in the order in which `given` has them.
"""

import base64
import hashlib
import itertools
import json
import math
import zlib
from typing import Any, NamedTuple

import numpy as np

from cuprnn import _limits
from cuprnn._compiler import graph, step
from cuprnn._compiler.graph import ROWS, Draw, Node
from cuprnn._compiler.operations import ELEMENTWISE
from cuprnn._compiler.step import Step
from cuprnn._compiler.tracer import declarations
from cuprnn._errors import TraceError


class Limits(NamedTuple):
    """What a trace may ask of whoever opens it."""

    nodes: float = _limits.OPERATIONS
    links: float = 100_000  # parts that are joined or searched, in all
    size: float = _limits.WIDTH  # of an axis
    elements: float = 1 << 28  # of a value
    constants: float = 1 << 24  # elements of all constant arrays
    name: float = 200


NO_LIMITS = Limits(*[math.inf] * len(Limits._fields))
_MOST_DRAWS = 1 << 16


def to_data(cell: Step) -> dict[str, object]:
    nodes = graph.walk(cell.roots)
    places = {node: place for place, node in enumerate(nodes)}
    data: dict[str, object] = {
        "inputs": cell.inputs,
        "parameters": [[name, list(shape)] for name, shape in cell.parameters],
        "states": [
            [name, new.width, places[new]] for name, new in zip(cell.states, cell.new_states, strict=True)
        ],
        "taps": [[name, places[node]] for name, node in cell.taps],
        "nodes": [_arguments(node, [places[arg] for arg in node.args], cell) for node in nodes],
    }
    if cell.given or cell.shapes:
        data["given"] = [[name, list(shape)] for name, shape in cell.declared_given.items()]
        data["shapes"] = list(map(list, cell.state_shapes))
    return data | {"checksum": _digest(data)}


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]


def _named_sizes(count: int) -> list[str]:
    return [ROWS, *map(step.size_name, range(count))]


def _arguments(node: Node, args: list[int], cell: Step) -> list[object]:
    names = _named_sizes(len(cell.size_names))
    shape = [-names.index(size) if isinstance(size, str) else size for size in node.shape]
    match node.op, node.attribute:
        case "input", ("parameter", name):
            return ["parameter", [own for own, _ in cell.parameters].index(name)]
        case "input", ("given", name):
            return ["given", list(dict(cell.given)).index(name)]
        case "input", _:
            return list(node.attribute)
        case "constant", value:
            return ["constant", value.hex(), *shape]  # JSON has no infinity
        case "array", _:
            packed = zlib.compress(graph.values_of(node).astype("<f8").tobytes(), 1)
            return ["array", base64.b64encode(packed).decode(), *shape]
        case "uniform", (purpose, first_column):
            return ["uniform", purpose - step.FIRST_NOISE, first_column, node.width]
        case "slice", (axis, start):
            return ["slice", *args, axis, start, start + node.shape[axis]]
        case "broadcast" | "reshape", _:
            return [node.op, *args, *shape]
        case "iota", axis:
            return ["iota", axis, *shape]
        case "size", name:
            return ["size", -names.index(name)]
        case "permute" | "contract", axes:
            return [node.op, *args, *axes]
    return [node.op, *args, *([] if node.attribute is None else [node.attribute])]


def from_data(data: Any, limits: Limits) -> Step:
    """Raises ValueError for anything that the tracer could not have made, or that passes the limits."""
    try:
        content = {key: data[key] for key in ("inputs", "parameters", "states", "taps", "nodes")}
        content |= {key: data[key] for key in ("given", "shapes") if key in data}
        # The first files had no checksum, and nothing else beside these.
        if len(data) > 5 and data["checksum"] != _digest(content):
            raise ValueError("its trace does not match its checksum")
        return _Reader(content, limits).step
    except (TraceError, TypeError, KeyError, OverflowError, RecursionError, zlib.error) as error:
        raise ValueError(f"{type(error).__name__}: {error!s:.200}") from error


def _integer(value: object, least: int, most: float) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"a number must be an integer from {least} to {most}; got {value!r:.40}")
    return value


class _Reader:
    def __init__(self, data: Any, limits: Limits) -> None:
        self._constants = self._links = 0
        self._nodes: list[Node] = []
        lists = [data.get(key, []) for key in ("parameters", "states", "taps", "nodes", "given")]
        if any(type(each) is not list or len(each) > limits.nodes for each in lists):
            raise ValueError(f"a trace is made of lists of at most {limits.nodes:,} entries")
        parameters, states, taps, nodes, given = lists
        self._parameters = declarations.check_parameters(dict(parameters))
        self._given, size_names = declarations.check_given(dict(given))
        self._named = _named_sizes(len(size_names))
        # A file has to hold its parameters, so values may be as large as those.
        shapes = [step.parameter(*each).shape for each in self._parameters if 0 not in each[1]]
        self._limits = limits._replace(
            size=max([limits.size, *map(max, shapes)]),
            elements=max([limits.elements, *map(math.prod, shapes)]),
        )
        self._inputs = _integer(data["inputs"], 0, self._limits.size)
        self._widths = [self._size(width) for _, width, _ in states]
        for leaf in itertools.starmap(step.given, self._given):
            self._checked(leaf)
        for entry in nodes:
            self._nodes.append(self._checked(self._node(entry)))

        names = declarations.check_states([name for name, _, _ in states])
        shapes = list(declarations.check_state_shapes(names, data.get("shapes", self._widths)))
        new_states = tuple(self._earlier(place) for _, _, place in states)
        tapped = tuple((name, self._earlier(place)) for name, place in taps)
        for name, _ in tapped:
            declarations.check_name("a tap", name)
        shown = [*names, *(name for name, _ in tapped)]
        if len(set(shown)) < len(shown) or len(self._parameters + self._given) < len(parameters + given):
            raise ValueError("a name is there twice")
        if any(
            len(name) > limits.name for name in (*shown, *size_names, *dict(self._parameters + self._given))
        ):
            raise ValueError(f"a name is longer than {limits.name} characters")
        if any(
            not new.shape == (ROWS, width) == (ROWS, math.prod(shape))
            for new, width, shape in zip(new_states, self._widths, shapes, strict=True)
        ):
            raise ValueError("a new state has another shape than the old one")
        if any(node.shape[0] != ROWS for _, node in tapped):
            raise ValueError("a tap has no row for each sequence")
        own = tuple(shapes) if any(len(shape) != 1 for shape in shapes) else ()
        self.step = Step(
            self._inputs, self._parameters, names, new_states, tapped, self._given, own, size_names
        )

    def _node(self, entry: object) -> Node:
        match entry:
            case ["x"]:
                return step.x(self._inputs)
            case ["state", index]:
                index = _integer(index, 0, len(self._widths) - 1)
                return step.state(index, self._widths[index])
            case ["parameter", index]:
                return step.parameter(*self._parameters[_integer(index, 0, len(self._parameters) - 1)])
            case ["given", index]:
                return step.given(*self._given[_integer(index, 0, len(self._given) - 1)])
            case ["constant", str(value), *shape]:
                return graph.constant(float.fromhex(value), self._shape(shape))
            case ["array", str(text), *shape]:
                return self._array(text, tuple(map(self._size, self._shape(shape))))
            case ["iota", axis, *shape]:
                return graph.iota(own := self._shape(shape), _axis(axis, graph.constant(0, own)))
            case ["size", number]:
                return graph.size(self._named[-_integer(number, 1 - len(self._named), -1)])
            case ["uniform", index, first_column, width]:
                purpose = step.FIRST_NOISE + _integer(index, 0, _MOST_DRAWS)
                which = Draw(purpose, _integer(first_column, 0, self._limits.size))
                return graph.draw("uniform", which, self._size(width))
            case ["slice", place, axis, start, stop]:
                node = self._earlier(place)
                self._count_links(len((node.args[0] if node.op == "transpose" else node).args))
                return graph.cut(node, _integer(start, 0, math.inf), self._size(stop), _axis(axis, node))
            case ["broadcast", place, *shape]:
                return graph.broadcast(self._earlier(place), self._shape(shape))
            case ["reshape", place, *shape]:
                return graph.reshape(self._earlier(place), self._shape(shape))
            case ["permute", place, *axes]:
                return graph.permute(self._earlier(place), [_integer(axis, 0, len(axes)) for axis in axes])
            case ["flip", place, axis]:
                return graph.flip(node := self._earlier(place), _axis(axis, node))
            case ["take", table, index, axis]:
                nodes = self._earlier(table), self._earlier(index)
                return graph.take(*nodes, _axis(axis, *nodes))
            case ["contract", left, right, *axes]:
                nodes = self._earlier(left), self._earlier(right)
                return graph.contract(*nodes, [_axis(axis, *nodes) for axis in axes])
            case ["concatenate", *places, axis] if places:
                parts = [self._earlier(place) for place in places]
                self._count_links(sum(max(1, len(part.args)) for part in parts))
                return graph.concatenate(parts, _axis(axis, *parts))
            case ["transpose", place]:
                return graph.transpose(_matrix(self._earlier(place)))
            case ["matmul", left, right]:
                return graph.matmul(self._earlier(left), _matrix(self._earlier(right)))
            case [str(op), place, axis] if op in (*graph.REDUCTIONS, "prod"):
                node = self._earlier(place)
                if op == "variance":  # its gradient needs the number
                    self._size(node.shape[_axis(axis, node)])
                return graph.reduce(op, node, _axis(axis, node))
            case [str(op), *places] if op in ELEMENTWISE:
                if len(places) == ELEMENTWISE[op].arity:
                    return graph.apply(op, *map(self._earlier, places))
        raise ValueError(f"{entry!r:.80} is no operation that cuprnn knows")

    def _checked(self, node: Node) -> Node:
        if ROWS in node.shape[1:]:
            raise ValueError("an operation works across the batch")
        if (
            math.prod(self._size(size) for size in node.shape if not isinstance(size, str))
            > self._limits.elements
        ):
            raise ValueError(f"a value of {node.shape} has more than {self._limits.elements:,} elements")
        return node

    def _count_links(self, count: int) -> None:
        """Joining a concatenation with itself doubles it, so a short list could ask for any length."""
        self._links += count
        if self._links > self._limits.links:
            raise ValueError(f"its concatenations have more than {self._limits.links:,} parts")

    def _array(self, text: str, shape: graph.Shape) -> Node:
        self._constants += (count := math.prod(shape))
        if self._constants > self._limits.constants:
            raise ValueError(f"its constant arrays have more than {self._limits.constants:,} elements")
        raw = zlib.decompressobj().decompress(base64.b64decode(text, validate=True), 8 * count + 1)
        return graph.array(np.frombuffer(raw, "<f8").reshape(shape))

    def _earlier(self, place: object) -> Node:
        return self._nodes[_integer(place, 0, len(self._nodes) - 1)]

    def _size(self, size: object) -> int:
        return _integer(size, 1, self._limits.size)

    def _shape(self, sizes: list[object]) -> graph.Shape:
        _integer(len(sizes), 2, _limits.VALUE_AXES)
        numbers = (_integer(size, 1 - len(self._named), self._limits.size) for size in sizes)
        return tuple(number if number > 0 else self._named[-number] for number in numbers)


def _axis(axis: object, *nodes: Node) -> int:
    checked = _integer(axis, 0, min(len(node.shape) for node in nodes) - 1)
    if any(node.shape[checked] == ROWS for node in nodes):
        raise ValueError("an operation works across the batch")
    return checked


def _matrix(node: Node) -> Node:
    _axis(0, node)
    if len(node.shape) > 2:
        raise ValueError(f"a value of {node.shape} is no matrix")
    return node
