"""`ScanPlan`: the nests that a scan's kernel runs for one layer in one pass."""

import math
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from cuprnn._cache import cached
from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, Name, Node, Shape, Size, kind_of
from cuprnn._compiler.hoisting import Stores
from cuprnn._compiler.scan import PER_SEQUENCE, Scan
from cuprnn.backends.nests.fusion import Costs, Nest, Target, nests_of
from cuprnn.backends.nests.gemms import as_gemm
from cuprnn.backends.passes.ir import Op, Pass
from cuprnn.backends.target import LINE

Phase = Literal["fixed", "before", "body", "after"]

SHARES = "shares"
"""A named size: the threads, each of which adds up some rows of a small matrix's gradient."""
PITCHED = ("shown", "dshown")
"""The arrays whose pitch comes at run time. All others are dense."""
CHUNK = 256
"""The rows of a matrix's gradient that are added at a time."""

_LEAST_COLUMNS = 4  # of a GEMM. With fewer, its panels would be nearly empty
_MOST_SEARCHED = 64  # look-ups in a sequence's own table, among which each place then searches for itself
_MOST_SHARED_SUMS = 1 << 18
_IN_LOOP, _OUTSIDE = Costs(0, 4), Costs(0, 24)  # outside, an array has all rows, and so leaves the cache


class Backward(NamedTuple):
    """The arguments of `Scan.backward`, and the roles that its operation writes."""

    masked: bool
    learned: tuple[bool, ...]
    roles: frozenset[Name]


class ScanPlan:
    """A nest may also be a "pack" of a matrix whose depth is the `reduced` axis, or a "scatter".

    Attributes:
        phases: In their order. "fixed" depends only on the parameters, and "body" is one step.
        arrays: The shape of each that a nest writes.
        purposes: Of its random numbers.
        sums: Those that the body adds to. What comes after it reads their totals.
        private: Those of the body of which each share has its own, with a row for each sequence of a group.
    """

    def __init__(self, scan: Scan, itemsize: int, backward: Backward | None) -> None:
        self.scan, self.itemsize = scan, itemsize
        before, body, after = scan.backward(*backward[:2]) if backward else scan.forward
        after = {name: v for name, v in after.items() if backward and {name, name[0]} & backward.roles}
        # What is only a copy of an array is read from there.
        self._copies = {n: v.attribute for n, v in before.items() if v.op == "input" and n not in scan.tape}
        before = {name: value for name, value in before.items() if name not in self._copies}
        fixed = {name: before.pop(name) for name in list(before) if kind_of(name) == "fixed"}
        self._packed: dict[tuple[Node, int], Node] = {}
        parts: dict[Phase, Stores] = {"fixed": fixed, "before": before, "body": body, "after": after}
        self.phases = {phase: self._nests(phase, stores) for phase, stores in parts.items()}
        self.phases["fixed"] += [nest for nest in self.phases["body"] if nest.shape[0] != ROWS]
        self.phases["body"] = [nest for nest in self.phases["body"] if nest.shape[0] == ROWS]
        self.arrays = {t.array: t.shape for nests in self.phases.values() for n in nests for t in n.writes}
        terms = (term for nests in self.phases.values() for nest in nests for term in nest.terms)
        self.purposes = sorted(
            {node.attribute.purpose for node in graph.walk(terms) if node.op in graph.DRAWS}
        )
        self.sums = [name for name in body if kind_of(name) == "sum"]
        self.private = {state.attribute: state.shape for state in scan.states}
        for target in (target for nest in self.phases["body"] for target in nest.writes):
            if kind_of(target.array) in ("new", "temporary"):
                self.private[target.array] = target.shape

    def _nests(self, phase: Phase, stores: Stores) -> list[Nest]:
        def renamed(name: Name) -> Name:
            return (*name, phase) if kind_of(name) == "temporary" else self._copies.get(name, name)

        def rule(node: Node) -> Node:
            return graph.leaf(renamed(node.attribute), node.shape) if node.op == "input" else node

        roots, found = graph.rewrite(stores.values(), rule=self._with_gemm), list[Nest]()
        costs = _IN_LOOP if phase == "body" else _OUTSIDE
        for nest in nests_of(dict(zip(stores, roots, strict=True)), costs, _is_plain):
            targets = (
                [each._replace(array=renamed(each.array)) for each in own] for own in nest.terms.values()
            )
            terms: dict[Node, list[Target]] = {}
            for term, own in zip(graph.rewrite(nest.terms, rule=rule), targets, strict=True):
                terms.setdefault(term, []).extend(own)
            nest = nest._replace(terms=terms)
            found += self._with_operands(nest) if nest.combine == "gemm" else [nest]
        return found

    def _with_gemm(self, node: Node) -> Node:
        """It makes whole panels. A table's gradient is a GEMM with a one-hot matrix, given by indices."""
        if node.op == "scatter" and (node.shape[0] != ROWS or _is_long(node.args[0].shape[node.attribute])):
            return graph.operation("gemm", node.args, node.shape, node.attribute)
        forms = [each for each in (as_gemm(node), as_gemm(node, 1)) if each]
        gemm = view = min(forms, key=lambda form: len(graph.walk([form], node.args)), default=node)
        while forms and gemm.op != "gemm":
            gemm = gemm.args[0]
        *others, columns = gemm.shape
        if not forms or columns < _LEAST_COLUMNS:
            return node
        if is_shared := gemm.attribute == "tn" and graph.elements(gemm.shape) <= _MOST_SHARED_SUMS:
            others[0] = SHARES
        product = graph.operation("gemm", gemm.args, (*others, self._padded(columns)), gemm.attribute)
        product = graph.cut(product, 0, columns, len(others))
        return graph.rewrite([view], {gemm: graph.reduce("sum", product, 0) if is_shared else product})[0]

    def _with_operands(self, nest: Nest) -> Iterator[Nest]:
        """A GEMM's right side is packed first, or its second target is room for a chunk of that."""
        ((gemm, targets),) = nest.terms.items()
        (left, right), form, number = gemm.args, gemm.attribute, len(self._packed)
        if isinstance(form, int):
            table = graph.reshape(graph.leaf(targets[0].array, targets[0].shape), gemm.shape)
            total = graph.take(table, right, form) + left
            yield nest._replace(combine="map", terms={graph.constant(0, gemm.shape): targets})
            yield nest._replace(combine="scatter", shape=total.shape, terms={total: []})
        elif form == "tn":
            room = self._packed[gemm, 0] = graph.leaf(
                ("packed", number), (gemm.shape[0], CHUNK, gemm.shape[-1])
            )
            yield nest._replace(terms={gemm: [*targets, _whole(room)]})
        else:
            axis = 3 if form == "nt" else 2
            if (right, axis) not in self._packed:
                shape = 1, right.shape[1], right.shape[axis], gemm.shape[-1]
                room = self._packed[right, axis] = graph.leaf(("packed", number), shape)
                yield nest._replace(
                    combine="pack", shape=right.shape, reduced=(axis,), terms={right: [_whole(room)]}
                )
            yield nest._replace(terms={graph.rebuild(gemm, [left, self._packed[right, axis]]): targets})

    def _padded(self, columns: int) -> int:
        return columns + -columns % (LINE // self.itemsize)


def plan_for(described: Pass, op: Op) -> ScanPlan:
    task, backward = described.task, None
    if described.signature.backward:
        roles = frozenset(role for role in op.writes if kind_of(role) != "last")
        backward = Backward(task.mask or described.signature.truncates, task.learned, roles)
    return _plan(task.scan(op.layer), task.wide_dtype.itemsize, backward)


def elements(shape: Shape, sizes: Mapping[str, int]) -> int:
    """In one row. A size that is not in `sizes` counts as 1."""
    return math.prod(sizes.get(size, 1) if isinstance(size, str) else size for size in shape)


def domain_of(nest: Nest) -> Shape:
    """A GEMM's has an element for each multiply-add."""
    if nest.combine != "gemm":
        return nest.shape
    return *next(iter(nest.terms)).args[0].shape, nest.shape[-1]


_plan = cached(128)(ScanPlan)


def _is_long(size: Size) -> bool:
    return isinstance(size, str) or size > _MOST_SEARCHED


def _is_plain(leaf: Node) -> bool:
    kind = kind_of(leaf.attribute)
    return kind not in (*PITCHED, "live", "restart") and not (kind in PER_SEQUENCE and leaf.shape[0] == ROWS)


def _whole(leaf: Node) -> Target:
    return Target(leaf.attribute, leaf.shape, leaf.shape, leaf.shape, (0,) * len(leaf.shape))
