"""The graph: immutable nodes, each with two axes or more. Equal expressions are the same object.

A value with a row for each sequence is (ROWS, *axes), a vector is (1, width) and a scalar is (1, 1).
Element-wise operations broadcast between equally many axes, and comparisons give 0 or 1.

    leaf        attribute
    input       any hashable name
    constant    the number that fills it
    array       its float64 values as bytes
    iota        the axis along which it counts from 0
    size        the name of a size, whose value it is
    uniform     a `Draw`; the values lie in (0, 1)
    hits        a `Draw`; the values are 1 at its purpose's rate, else 0

The other operations are `operations.ELEMENTWISE`, and those that the functions below make.
"""

import itertools
import math
import threading
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar, final
from weakref import WeakValueDictionary

import numpy as np

from cuprnn._compiler.operations import ELEMENTWISE

Size: TypeAlias = Any
"""An int, or the name of a count that is known only at run time."""

Shape: TypeAlias = tuple[Size, ...]
Value: TypeAlias = "Node | float"

Name: TypeAlias = str | tuple[str | int, ...]
"""Of a buffer, or of its role in an operation: a kind such as "x", or one of a kind such as ("feed", 0)."""

ROWS, SEQUENCES = "rows", "sequences"
REDUCTIONS = ("sum", "max", "variance")
TENSOR_OPERATIONS = ("reshape", "permute", "flip", "prod", "contract", "take", "scatter", "iota", "size")
"""Those that a graph of matrices lacks."""
VIEWS = ("slice", "transpose", "broadcast", "reshape", "permute", "flip")
PRODUCTS = ("matmul", "contract")
DRAWS = ("uniform", "hits")


class Draw(NamedTuple):
    """Which random numbers a leaf holds. `backends/noise.py` defines them."""

    purpose: int
    first_column: int = 0


class _HasArgs(Protocol):
    @property
    def args(self) -> tuple[Self, ...]: ...


Vertex = TypeVar("Vertex", bound=_HasArgs)
"""A node, or a piece of one."""


@final
class Node:
    """Make one with this module's functions, which check shapes and simplify."""

    __slots__ = ("__weakref__", "args", "attribute", "op", "shape")
    op: str
    args: tuple["Node", ...]
    shape: Shape
    attribute: Any

    @property
    def width(self) -> int:
        """The elements of a row."""
        return self.shape[1] if len(self.shape) == 2 else math.prod(self.shape[1:])

    def __add__(self, other: Value) -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: Value) -> "Node":
        return apply("subtract", self, other)

    def __rsub__(self, other: Value) -> "Node":
        return apply("subtract", other, self)

    def __mul__(self, other: Value) -> "Node":
        return apply("multiply", self, other)

    def __truediv__(self, other: Value) -> "Node":
        return apply("divide", self, other)

    def __rtruediv__(self, other: Value) -> "Node":
        return apply("divide", other, self)

    def __neg__(self) -> "Node":
        return apply("negative", self)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return f"<{self.op} {self.shape}{'' if self.op == 'array' else f' {self.attribute}'}>"


_nodes: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()
_lock = threading.RLock()


def _node(op: str, args: tuple[Node, ...], shape: Shape, attribute: Any = None) -> Node:
    # Children go by id, so that a key keeps none of them alive. hex() tells −0 from 0, and equates NaNs.
    key = op, tuple(map(id, args)), shape, attribute.hex() if op == "constant" else attribute
    with _lock:
        node = _nodes.get(key)
        if node is None:
            node = Node()
            node.op, node.args, node.shape, node.attribute = op, args, shape, attribute
            _nodes[key] = node
    return node


def kind_of(name: Name) -> str:
    return name if isinstance(name, str) else str(name[0])


def leaf(name: Hashable, shape: Shape) -> Node:
    return _node("input", (), shape, name)


def constant(value: float, shape: Shape = (1, 1)) -> Node:
    return _node("constant", (), shape, float(value))


def array(values: np.ndarray) -> Node:
    """A constant with two axes or more."""
    values = np.asarray(values, np.float64)
    if (values == values.flat[0]).all():
        return constant(values.flat[0], values.shape)
    return _node("array", (), values.shape, values.tobytes())


def values_of(node: Node) -> np.ndarray:
    """Those of an `array`."""
    return np.frombuffer(node.attribute, np.float64).reshape(node.shape)


def draw(op: str, which: Draw, width: int) -> Node:
    return _node(op, (), (ROWS, width), which)


def iota(shape: Shape, axis: int) -> Node:
    """Each element's index along `axis`."""
    if shape[axis] == 1:
        return constant(0, shape)
    return broadcast(_node("iota", (), resized((1,) * len(shape), axis, shape[axis]), axis), shape)


def size(count: Size) -> Node:
    return _node("size", (), (1, 1), count) if isinstance(count, str) else constant(count)


def elements(shape: Shape) -> int:
    """Of one row, for estimates. Any other named size counts as 64."""
    return math.prod(64 if isinstance(each, str) else each for each in shape if each not in (ROWS, SEQUENCES))


def is_constant(node: Node, value: float) -> bool:
    return node.op == "constant" and node.attribute == value


def apply(op: str, *values: Value) -> Node:
    """An element-wise operation."""
    args = tuple(value if isinstance(value, Node) else constant(value) for value in values)
    rank = max(len(arg.shape) for arg in args)
    args = tuple(_lifted(arg, rank) for arg in args)
    shape = broadcast_shape([arg.shape for arg in args])
    if all(arg.op == "constant" for arg in args):
        with np.errstate(all="ignore"):
            return constant(ELEMENTWISE[op].compute(np, *(np.float64(a.attribute) for a in args)), shape)
    return broadcast(_simplified(op, args) or _node(op, args, shape), shape)


def _simplified(op: str, args: tuple[Node, ...]) -> Node | None:
    """Only rewrites that are exact, also for NaN and infinities."""
    first, last = args[0], args[-1]
    neutral = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1, "power": 1}.get(op)
    if neutral is not None and is_constant(last, neutral):
        return first
    if op in ("add", "multiply") and is_constant(first, op == "multiply"):
        return last
    if op == "power" and is_constant(last, 2):
        return first * first
    if op == "where":
        chosen = args[1]
        if first.op == "constant":
            return chosen if first.attribute else last
        if chosen is last or (last.op == "constant" and is_constant(chosen, last.attribute)):
            return chosen
        if chosen.op == "where" and chosen.args[0] is first:
            return where(first, chosen.args[1], last)
    return None


def _lifted(node: Node, rank: int) -> Node:
    """A scalar, or one number a row, goes with any number of axes."""
    return reshape(node, (node.shape[0], *[1] * (rank - 1))) if rank > 2 and node.shape[1:] == (1,) else node


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    sizes = [set(axis) - {1} or {1} for axis in zip(*shapes, strict=False)]
    if any(len(axis) > 1 for axis in sizes) or any(len(shape) > len(sizes) for shape in shapes):
        raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(axis.pop() for axis in sizes)


def where(condition: Value, yes: Value, no: Value) -> Node:
    return apply("where", condition, yes, no)


def is_finite(node: Node) -> Node:
    return apply("less", apply("abs", node), np.inf)


def broadcast(node: Node, shape: Shape) -> Node:
    node = _lifted(node, len(shape))
    if node.shape == shape:
        return node
    if broadcast_shape([node.shape, shape]) != shape:
        raise ValueError(f"shape {node.shape} does not broadcast to {shape}")
    if node.op == "constant":
        return constant(node.attribute, shape)
    return _node("broadcast", node.args if node.op == "broadcast" else (node,), shape)


def resized(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def cut(node: Node, start: int, stop: int, axis: int = 1) -> Node:
    """A "slice", whose attribute is (axis, start)."""
    if isinstance(node.shape[axis], str) or not 0 <= start < stop <= node.shape[axis]:
        raise ValueError(f"{start}:{stop} is no part of an axis of {node.shape[axis]}")
    shape = resized(node.shape, axis, stop - start)
    if shape == node.shape:
        return node
    if node.op == "constant":
        return constant(node.attribute, shape)
    if node.op in DRAWS:
        return draw(node.op, Draw(node.attribute.purpose, node.attribute.first_column + start), shape[1])
    if node.op == "slice" and node.attribute[0] == axis:
        return cut(node.args[0], node.attribute[1] + start, node.attribute[1] + stop, axis)
    if node.op == "transpose":
        return transpose(cut(node.args[0], start, stop, 1 - axis))
    if node.op == "concatenate" and node.attribute == axis:
        overlaps = (
            (part, max(start - first, 0), min(stop - first, part.shape[axis]))
            for first, part in parts_of(node)
        )
        return concatenate([cut(*overlap, axis) for overlap in overlaps if overlap[1] < overlap[2]], axis)
    return _node("slice", (node,), shape, (axis, start))


def split(node: Node, sizes: Iterable[int], axis: int) -> list[Node]:
    """Its neighbouring slices of these sizes."""
    edges = itertools.accumulate(sizes, initial=0)
    return [cut(node, start, stop, axis) for start, stop in itertools.pairwise(edges)]


def concatenate(parts: Iterable[Node], axis: int = 1) -> Node:
    """Its attribute is the axis."""
    joined: list[Node] = []
    for part in parts:
        for each in part.args if part.op == "concatenate" and part.attribute == axis else (part,):
            if joined and (whole := _rejoined(joined[-1], each, axis)):
                joined[-1] = whole
            else:
                joined.append(each)
    if len(joined) == 1:
        return joined[0]
    is_named = any(isinstance(part.shape[axis], str) for part in joined)
    if is_named or len({resized(part.shape, axis, 1) for part in joined}) > 1:
        raise ValueError(f"shapes {' and '.join(str(part.shape) for part in joined)} cannot be joined")
    size = sum(part.shape[axis] for part in joined)
    return _node("concatenate", tuple(joined), resized(joined[0].shape, axis, size), axis)


def _rejoined(left: Node, right: Node, axis: int) -> Node | None:
    """The slice that two neighbouring slices make."""
    if left.op == right.op == "transpose":
        whole = _rejoined(left.args[0], right.args[0], 1 - axis)
        return whole and transpose(whole)
    if left.op == right.op == "slice" and left.args == right.args and left.attribute[0] == axis:
        start = left.attribute[1]
        if right.attribute == (axis, start + left.shape[axis]):
            return cut(left.args[0], start, right.attribute[1] + right.shape[axis], axis)
    return None


def parts_of(joined: Node) -> list[tuple[int, Node]]:
    """Each part of a concatenation, after where it starts."""
    found, start = [], 0
    for part in joined.args:
        found.append((start, part))
        start += part.shape[joined.attribute]
    return found


def pad(node: Node, size: int, axis: int = 1) -> Node:
    """With zeros after it, up to `size`."""
    missing = size - node.shape[axis]
    return concatenate([node, constant(0, resized(node.shape, axis, missing))], axis) if missing else node


def transpose(node: Node) -> Node:
    if node.op == "transpose":
        return node.args[0]
    if node.op == "constant":
        return constant(node.attribute, node.shape[::-1])
    return _node("transpose", (node,), node.shape[::-1])


def reshape(node: Node, shape: Shape) -> Node:
    """A named size stays an axis of its own, so the sizes between two of them keep their product."""
    if len(shape) < 2 or runs_of(shape) != runs_of(node.shape):
        raise ValueError(f"shape {node.shape} cannot become {shape}")
    node = node.args[0] if node.op == "reshape" else node
    if node.shape == shape:
        return node
    if node.op in ("constant", "array"):
        return _node(node.op, (), shape, node.attribute)
    return _node("reshape", (node,), shape)


def runs_of(shape: Shape) -> list[Size]:
    """Its named sizes, with the product of the fixed ones before, between and after them."""
    runs: list[Size] = [1]
    for each in shape:
        runs[-1:] = [runs[-1], each, 1] if isinstance(each, str) else [runs[-1] * each]
    return runs


def permute(node: Node, axes: Sequence[int]) -> Node:
    """As `np.transpose`. Its attribute is `axes`."""
    if sorted(axes) != list(range(len(node.shape))) or (node.shape[0] == ROWS and axes[0]):
        raise ValueError(f"{tuple(axes)} is no order for the axes of {node.shape}")
    if node.op == "permute":
        return permute(node.args[0], [node.attribute[axis] for axis in axes])
    shape, moved = tuple(node.shape[axis] for axis in axes), [a for a in axes if node.shape[a] != 1]
    if node.op == "constant":
        return constant(node.attribute, shape)
    return reshape(node, shape) if moved == sorted(moved) else _node("permute", (node,), shape, tuple(axes))


def flip(node: Node, axis: int) -> Node:
    """Its attribute is the axis."""
    if node.op == "flip" and node.attribute == axis:
        return node.args[0]
    return (
        node if node.shape[axis] == 1 or node.op == "constant" else _node("flip", (node,), node.shape, axis)
    )


def take(table: Node, index: Node, axis: int) -> Node:
    """As `np.take_along_axis`. An index is clamped, and NaN counts as 0. Its attribute is the axis."""
    shape = broadcast_shape([resized(table.shape, axis, 1), index.shape])
    return broadcast(table, shape) if table.shape[axis] == 1 else _node("take", (table, index), shape, axis)


def scatter(values: Node, index: Node, axis: int, shape: Shape) -> Node:
    """The adjoint of `take` from a table of that shape: each value is added where it was taken."""
    return _node("scatter", (values, index), shape, axis)


def contract(left: Node, right: Node, axes: Iterable[int]) -> Node:
    """The sum of left · right over `axes`, which it keeps with size 1. They are its attribute."""
    whole = broadcast_shape([left.shape, right.shape])
    summed = tuple(sorted({axis for axis in axes if whole[axis] != 1}))
    shape = tuple(1 if axis in summed else each for axis, each in enumerate(whole))
    return _node("contract", (left, right), shape, summed) if summed else left * right


def operation(op: str, args: Sequence[Node], shape: Shape, attribute: Hashable = None) -> Node:
    """One that only a later stage knows. Nothing is checked or simplified."""
    return _node(op, tuple(args), shape, attribute)


def matmul(left: Node, right: Node) -> Node:
    if left.shape[1:] != right.shape[:1] or len(right.shape) > 2:
        raise ValueError(f"shapes {left.shape} and {right.shape} cannot be multiplied")
    return _node("matmul", (left, right), (left.shape[0], right.shape[1]))


def reduce(op: str, node: Node, axis: int = 1) -> Node:
    """One of `REDUCTIONS`, or "prod". It keeps the axis, which is its attribute. The variance is biased."""
    if node.shape[axis] == 1:
        return node - node if op == "variance" else node
    return _node(op, (node,), resized(node.shape, axis, 1), axis)


def mean(node: Node, axis: int = 1) -> Node:
    return reduce("sum", node, axis) * (1 / size(node.shape[axis]))


def rebuild(node: Node, args: Sequence[Node], shape: Shape | None = None) -> Node:
    """The same operation on other arguments. `shape` is for those that the arguments do not determine."""
    shape = shape or node.shape
    if tuple(args) == node.args and shape == node.shape:
        return node
    match node.op:
        case "slice":
            axis, start = node.attribute
            return cut(args[0], start, start + node.shape[axis], axis)
        case "concatenate":
            return concatenate(args, node.attribute)
        case "broadcast":
            return broadcast(args[0], shape)
        case "reshape":
            return reshape(args[0], shape)
        case "permute":
            return permute(args[0], node.attribute)
        case "flip":
            return flip(args[0], node.attribute)
        case "take":
            return take(args[0], args[1], node.attribute)
        case "scatter":
            return scatter(args[0], args[1], node.attribute, shape)
        case "contract":
            return contract(args[0], args[1], node.attribute)
        case "sum" | "max" | "prod" | "variance":
            return reduce(node.op, args[0], node.attribute)
        case "transpose":
            return transpose(*args)
        case "matmul":
            return matmul(*args)
    return (
        apply(node.op, *args)
        if node.op in ELEMENTWISE
        else _node(node.op, tuple(args), shape, node.attribute)
    )


def with_sizes(roots: Iterable[Node], sizes: Mapping[str, Size]) -> list[Node]:
    """The roots with other sizes in place of some named ones."""
    roots, new = list(roots), dict[Node, Node]()
    for node in walk(roots):
        shape = tuple(sizes.get(each, each) for each in node.shape)
        if node.op == "size":
            new[node] = size(sizes.get(node.attribute, node.attribute))
        else:
            new[node] = rebuild(node, [new[arg] for arg in node.args], shape)
    return [new[root] for root in roots]


def walk(roots: Iterable[Vertex], leaves: Container[Vertex] = ()) -> list[Vertex]:
    """The roots and all below them, arguments first. It does not look below `leaves`."""
    order: dict[Vertex, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, is_ready = pending.pop()
        if is_ready or node in leaves:
            order[node] = None
        elif node not in order:
            pending.append((node, True))
            pending.extend((arg, False) for arg in reversed(node.args))
    return list(order)


def below(roots: Node | Iterable[Node], through: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """The roots, and all that they reach by the nodes that `through` names."""
    pending = [roots] if isinstance(roots, Node) else list(roots)
    found = set(pending)
    while pending:
        further = set(through(pending.pop())) - found
        found |= further
        pending += further
    return found


def choices(node: Node) -> tuple[Node, ...]:
    """The arguments among whose elements it only chooses, but for their sign."""
    if node.op in (*VIEWS, "concatenate", "max", "maximum", "minimum", "negative"):
        return node.args
    return node.args[1:] if node.op == "where" else node.args[:1] if node.op == "take" else ()


def rewrite(
    roots: Iterable[Node],
    replacements: Mapping[Node, Node] = {},
    rule: Callable[[Node], Node] = lambda node: node,
) -> list[Node]:
    """The roots with some nodes replaced, and `rule` applied to every other, from the leaves up."""
    roots, new = list(roots), dict(replacements)
    for node in walk(roots, replacements):
        if node not in replacements:
            new[node] = rule(rebuild(node, [new[arg] for arg in node.args]))
    return [new[root] for root in roots]


def dependents(roots: Iterable[Vertex], is_source: Callable[[Vertex], bool]) -> set[Vertex]:
    """The nodes below `roots` that are a source or depend on one."""
    found: set[Vertex] = set()
    for node in walk(roots):
        if is_source(node) or not found.isdisjoint(node.args):
            found.add(node)
    return found
