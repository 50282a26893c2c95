"""Stores as loop nests. Reductions go through memory, and whatever else is cheaper so than computed again."""

import collections
import graphlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from cuprnn._cache import cached
from cuprnn._compiler import graph
from cuprnn._compiler.graph import Name, Node, Shape
from cuprnn._compiler.hoisting import REDUCTIONS, Stores
from cuprnn._compiler.operations import COMPARISONS, ELEMENTWISE
from cuprnn.backends.nests import indices
from cuprnn.backends.nests.indices import Position
from cuprnn.backends.nests.scalars import Place, Scalar, Scalars

Key = TypeVar("Key", bound=Hashable)

_LIGHT = (
    "stop_gradient",
    "add",
    "subtract",
    "multiply",
    "negative",
    "abs",
    "maximum",
    "minimum",
    "where",
    *COMPARISONS,
)
_HEAVY, _HEAVIEST = 10, 200  # instructions: of any other operation, and the most that an estimate counts
_MOST_COPIES, _MOST_HEIGHT = 12, 100  # of a value's code, and of the operations above one another in a nest


class Costs(NamedTuple):
    """Of a value that goes through memory, in instructions: once, and for each element."""

    barrier: int
    element: int


class Target(NamedTuple):
    """A box of shape `part` from `start`, in an array with `shape` that is reshaped to `view`."""

    array: Name
    shape: Shape
    view: Shape
    part: Shape
    start: tuple[int, ...]

    def place(self, position: Position, shape: Shape) -> Place:
        """Of an element of a value with that shape, which fills the box."""
        own = indices.reshaped(position, shape, self.part)
        moved = [index + first for index, first in zip(own, self.start, strict=True)]
        return Place(self.array, self.shape, indices.reshaped(moved, self.view, self.shape))


@cached(4096)
def _inputs_of(*terms: Node) -> tuple[Node, ...]:
    return tuple(node for node in graph.walk(terms) if node.op == "input")


class Nest(NamedTuple):
    """Loops over `shape`. Each of `terms` is combined over the `reduced` axes, and goes to its targets.

    Attributes:
        combine: "map", "sum", "max" or "prod". Or "gemm", whose one term is that node, with two `factors`.
        by_sequence: The rows are reduced for each sequence apart.
        level: It reads only what lower levels store.
    """

    combine: str
    shape: Shape
    reduced: tuple[int, ...]
    by_sequence: bool
    level: int
    terms: dict[Node, list[Target]]

    @property
    def kept(self) -> Shape:
        """The shape of a result."""
        shape = tuple(1 if axis in self.reduced else size for axis, size in enumerate(self.shape))
        return graph.resized(shape, 0, graph.SEQUENCES) if self.by_sequence else shape

    @property
    def reads(self) -> list[Node]:
        return list(_inputs_of(*self.terms))

    @property
    def writes(self) -> list[Target]:
        return [target for targets in self.terms.values() for target in targets]

    @property
    def arrays(self) -> dict[Name, Shape]:
        """All that it reads or writes."""
        return {leaf.attribute: leaf.shape for leaf in self.reads} | dict(each[:2] for each in self.writes)

    @property
    def factors(self) -> list[Node]:
        """The leaves that a GEMM reads."""
        return [_unshaped(arg) for term in self.terms for arg in term.args]

    def element(self, position: Position, scalars: Scalars | None = None) -> list[tuple[Scalar, list[Place]]]:
        """Each term at a position in `shape`, and where its result goes. Several may share `scalars`."""
        scalars, kept = scalars or Scalars(), self.kept
        own = tuple(0 if size == 1 else index for index, size in zip(position, kept, strict=True))
        return [
            (scalars.at(term, position), [target.place(own, kept) for target in targets])
            for term, targets in self.terms.items()
        ]


def nests_of(stores: Stores, costs: Costs, is_plain: Callable[[Node], bool]) -> list[Nest]:
    """In the order of their levels. They may also write and read arrays ("temporary", i).

    Args:
        stores: An input that has the name of one of them reads that.
        is_plain: Whether a leaf's array serves as well as a temporary one, also as a side of a GEMM.
    """
    stores = {name: value for name, value in stores.items() if 0 not in value.shape}
    roots = _with_reduce(graph.rewrite(stores.values(), rule=_without_empty))
    stores = dict(zip(stores, roots, strict=True))
    wanted = _through_memory(stores, costs, is_plain)
    homes = {_unshaped(value): graph.leaf(name, value.shape) for name, value in reversed(stores.items())}
    values, new = Stores(), dict[Node, Node]()
    for node in graph.walk(stores.values()):
        new[node] = graph.rebuild(node, [new[arg] for arg in node.args])
        if node in wanted:
            is_stored = node in homes and is_plain(homes[node])
            leaf = homes[node] if is_stored else graph.leaf(("temporary", len(values)), node.shape)
            values[leaf.attribute] = graph.reshape(new[node], leaf.shape)
            new[node] = graph.reshape(leaf, node.shape)
    return _grouped({name: new[value] for name, value in stores.items()} | values, stores)


def instructions_of(op: str) -> int:
    """About, for one element."""
    return 1 if op in _LIGHT else _HEAVY if op in ELEMENTWISE or op in graph.DRAWS else 0


def _through_memory(stores: Stores, costs: Costs, is_plain: Callable[[Node], bool]) -> set[Node]:
    nodes = graph.walk(stores.values())
    found = {node for node in nodes if node.op in ("reduce", "gemm")}
    factors = (_unshaped(arg) for node in nodes if node.op == "gemm" for arg in node.args)
    found |= {node for node in factors if node.op != "input" or not is_plain(node)}
    weights, heights, depths = dict[Node, int](), dict[Node, int](), dict[Node, int]()
    for node in nodes:
        inline = {arg for arg in node.args if arg not in found}
        weights[node] = min(instructions_of(node.op) + sum(weights[arg] for arg in inline), _HEAVIEST)
        heights[node] = 1 + max((heights[arg] for arg in inline), default=0)
        depths[node] = (node.op in ("reduce", "gemm")) + max((depths[arg] for arg in node.args), default=0)
        if heights[node] > _MOST_HEIGHT:
            found.add(node)

    # From the top down, each node learns of every copy of its code, and how many elements that computes.
    copies: dict[Node, dict[Hashable, float]] = collections.defaultdict(dict)
    for name, value in stores.items():
        _hand_down(_unshaped(value), copies, None, name)
    for node in reversed(nodes):
        size, uses = graph.elements(node.shape), copies.pop(node, {})
        saved = weights[node] * (sum(uses.values()) - size) - costs.element * size
        if node.op in (*ELEMENTWISE, *graph.DRAWS) and (saved > costs.barrier or len(uses) > _MOST_COPIES):
            found.add(node)
        if node.op == "reduce":
            uses = {(node.args[0].shape, node.attribute, depths[node]): graph.elements(node.args[0].shape)}
        elif node in found and node.op == "concatenate":
            _hand_down(node, copies, depths[node], "")
            continue
        elif node in found:
            uses = {(node.shape, depths[node]): size}
        for index, arg in enumerate(node.args if node.op != "gemm" else ()):
            moves = node.op in ("slice", "permute", "flip", "take", "concatenate")
            share = graph.elements(arg.shape) / size if node.op == "concatenate" else 1
            copies[arg] |= {
                ((key, node, index) if moves else key): count * share for key, count in uses.items()
            }
    return found


def _hand_down(value: Node, copies: dict[Node, dict[Hashable, float]], depth: int | None, name: Name) -> None:
    """Parts of one shape and depth will share a nest."""
    for part, _ in _parts(name, value):
        copies[part][part.shape, depth] = graph.elements(part.shape)


def merged(nests: Iterable[tuple[Nest, Key]]) -> list[tuple[Nest, Key]]:
    """Those with the same level, loops and key become one, so that they share what they compute."""
    found: dict[Hashable, tuple[Nest, Key]] = {}
    for nest, key in nests:
        likeness = *nest[:-1], key, nest.combine == "gemm" and tuple(nest.terms)
        terms = found.setdefault(likeness, (nest._replace(terms={}), key))[0].terms
        for term, targets in nest.terms.items():
            terms[term] = [*terms.get(term, ()), *targets]
    return sorted(found.values(), key=lambda each: each[0].level)


def _grouped(values: Stores, wanted: Stores) -> list[Nest]:
    parts = {name: list(_parts(name, value)) for name, value in values.items()}
    inputs = {name: _arrays_read(value, values) for name, value in values.items()}
    # Sums over the steps are long, and so wait for each other in order to share what they compute.
    totals = [name for name, value in values.items() if _is_total(_unshaped(value))]
    summed = set[Name]().union(*(inputs[name] for name in totals))
    inputs |= dict.fromkeys(totals, summed)
    ready: dict[Name, int] = {}  # the first level that can read each array
    whole: dict[Name, Node] = {}  # the value of each that is one map or reduction

    def level_of(node: Node) -> int:
        return max(
            (ready[each] for each in (summed if _is_total(node) else _arrays_read(node, values))), default=0
        )

    def earliest(node: Node) -> Node:
        """A copy of an array is written together with that. So is a map of it, element by element."""
        if node.op == "input":
            return whole.get(node.attribute, node)
        level, nodes = level_of(node), graph.walk([node])
        latest = {
            each: whole.get(each.attribute)
            for each in nodes
            if each.op == "input" and ready.get(each.attribute) == level
        }
        if not latest or not all(value and _is_in_step(node, leaf, value) for leaf, value in latest.items()):
            return node
        (both,) = graph.rewrite(
            [node], {leaf: graph.reshape(value, leaf.shape) for leaf, value in latest.items() if value}
        )
        return both if len(graph.walk([both])) < _MOST_HEIGHT else node

    joined: set[Node] = set()
    for name in graphlib.TopologicalSorter(inputs).static_order():
        nodes = [node for node, _ in parts[name]]
        parts[name] = [(earliest(node), target) for node, target in parts[name]]
        joined.update(new for old, (new, _) in zip(nodes, parts[name], strict=True) if new is not old)
        ready[name] = 1 + max(level_of(node) for node, _ in parts[name])
        if len(parts[name]) == 1 and parts[name][0][0].op != "gemm":
            whole[name] = parts[name][0][0]
    read: set[Name] = set()
    for name in reversed(ready):
        if name in read or name in wanted:
            read.update(*(_arrays_read(node, values) for node, _ in parts[name]))
    stores = [each for name in parts if name in read or name in wanted for each in parts[name]]

    # A map that nothing reads waits for the last level, to share its values with the others there,
    # unless it has joined one.
    needed = joined | {node for node, target in stores if target.array in read}
    last, nests = max((level_of(node) for node, _ in stores), default=0), []
    for node, target in stores:
        level = level_of(node)
        if node.op == "reduce":
            (combine, reduced, by_sequence), term = node.attribute, node.args[0]
            nest = Nest(combine, term.shape, reduced, by_sequence, level, {term: [target]})
        elif node.op == "gemm":
            nest = Nest("gemm", node.shape, (), False, level, {node: [target]})
        else:
            sizes = [size for size in node.shape[1:] if size != 1] or [1]
            term = graph.reshape(node, (node.shape[0], *sizes))
            nest = Nest("map", term.shape, (), False, level if node in needed else last, {term: [target]})
        nests.append((nest, None))
    return [nest for nest, _ in merged(nests)]


def _is_total(node: Node) -> bool:
    return node.op == "reduce" and node.attribute[2]


def _is_in_step(node: Node, leaf: Node, value: Node) -> bool:
    """Whether each element of a map needs only its own of a leaf, which a map computes as `value`."""
    if value.op == "reduce" or len({tuple(graph.runs_of(each.shape)) for each in (node, leaf, value)}) > 1:
        return False
    return all(
        each.op in (*ELEMENTWISE, "reshape", "input")
        for each in graph.dependents([node], lambda n: n is leaf)
    )


def _arrays_read(value: Node, values: Stores) -> set[Name]:
    return {node.attribute for node in graph.walk([value]) if node.op == "input" and node.attribute in values}


def _without_empty(node: Node) -> Node:
    """A parameter has an axis of 0 where x has no columns. No loop is left for a sum over that."""
    is_of_nothing = node.op in (*REDUCTIONS, "gemm") and any(0 in arg.shape for arg in node.args)
    return graph.constant(node.op == "prod", node.shape) if is_of_nothing else node


def _with_reduce(roots: Sequence[Node]) -> list[Node]:
    """Every reduction as "reduce", whose attribute is a nest's `combine`, `reduced` and `by_sequence`."""
    nodes, new = graph.walk(roots), dict[Node, Node]()
    users = collections.Counter([*roots, *(arg for node in nodes for arg in node.args)])
    for node in nodes:
        args = [new[arg] for arg in node.args]
        if node.op not in REDUCTIONS or node.op == "scatter":
            new[node] = (
                _scattered(graph.rebuild(node, args)) if node.op == "scatter" else graph.rebuild(node, args)
            )
            continue
        term = args[0] * args[1] if node.op == "contract" else args[0]
        combine = node.op if node.op in ("max", "prod") else "sum"
        axes = set(node.attribute) if node.op == "contract" else {node.attribute or 0}
        if term.op == "reduce" and users[node.args[0]] == 1 and term.attribute[::2] == (combine, False):
            term, axes = term.args[0], axes | set(term.attribute[1])
        new[node] = graph.operation(
            "reduce", [term], node.shape, (combine, tuple(sorted(axes)), node.op == "total")
        )
    return [new[root] for root in roots]


def _scattered(node: Node) -> Node:
    """Each element of the table adds up the values whose index is its own."""
    (values, index), axis, size = node.args, node.attribute, node.shape[node.attribute]
    clamped = graph.apply(
        "minimum",
        graph.apply("floor", graph.where(graph.apply("less", 0, index), index, 0)),
        graph.size(size) - 1,
    )
    values, clamped = (
        graph.reshape(n, (*n.shape[: axis + 1], 1, *n.shape[axis + 1 :])) for n in (values, clamped)
    )
    own = graph.iota(graph.resized((1,) * len(values.shape), axis + 1, size), axis + 1)
    term = graph.where(graph.apply("equal", clamped, own), values, 0)
    shape = (*node.shape[:axis], 1, *node.shape[axis:])
    axes = tuple(each for each, count in enumerate(shape) if count == 1 != term.shape[each])
    return graph.reshape(
        graph.operation("reduce", [term], shape, ("sum", axes, False)) if axes else term, node.shape
    )


def _unshaped(node: Node) -> Node:
    return node.args[0] if node.op == "reshape" else node


def _parts(name: Name, value: Node) -> Iterator[tuple[Node, Target]]:
    """A concatenation is stored part by part, so that no element has to choose."""
    whole = _unshaped(value)
    pending = [(whole, (0,) * len(whole.shape))]
    while pending:
        node, start = pending.pop()
        if node.op == "concatenate":
            parts = reversed(graph.parts_of(node))
            pending += [
                (part, graph.resized(start, node.attribute, start[node.attribute] + at)) for at, part in parts
            ]
        else:
            yield _unshaped(node), Target(name, value.shape, whole.shape, node.shape, start)
