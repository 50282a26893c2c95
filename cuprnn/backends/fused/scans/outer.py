"""The levels of a scan before and after its time loop: GEMMs for cuBLAS, and stages of scan_outer.cu."""

import functools
import itertools
from typing import NamedTuple, cast

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, SEQUENCES, Name, Node, Shape, kind_of
from cuprnn._compiler.hoisting import Stores
from cuprnn._compiler.scan import terms_of
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.scans import mapping
from cuprnn.backends.fused.scans.arrays import Arrays
from cuprnn.backends.fused.scans.code import Module, listed
from cuprnn.backends.fused.scans.statements import Home
from cuprnn.backends.nests import gemms, slices
from cuprnn.backends.nests.fusion import Costs, Nest, nests_of

THREADS = 256
_WHOLE = slices.whole([])
_COSTS = Costs(barrier=0, element=100)
LEAST_GEMM = 256  # multiply-adds for a row. A nest takes fewer, since it needs no copies of its factors
_STEPS = 256  # the code serves every T, and is laid out for this


class Stage(NamedTuple):
    """One launch.

    Attributes:
        threads: The threads that it can use for each row, for each sequence, and besides.
    """

    number: int
    buffers: list[Name]
    threads: list[int]
    writes_dx: bool


class Gemm(NamedTuple):
    node: Node
    buffers: list[Name]  # of its two sides and its result


class Outer:
    """One module for all of a pass's graphs outside the loop."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._stages = arrays, list[str]()
        self._module = Module(arrays.setting.sizes, _WHOLE)

    def work(self, part: str, stores: Stores) -> list[Stage | Gemm]:
        """`part` keeps its temporary arrays apart from the other's."""
        stores = dict(zip(stores, graph.rewrite(stores.values(), rule=_as_gemm), strict=True))
        homes, work = functools.partial(self._home, part), list[Stage | Gemm]()
        for _, level in itertools.groupby(
            nests_of(stores, _COSTS, self._arrays.is_dense_matrix), lambda n: n.level
        ):
            nests = list(level)
            for nest in (nest for nest in nests if nest.combine == "gemm"):
                arrays = [*((leaf.attribute, leaf.shape) for leaf in nest.factors), nest.writes[0][:2]]
                work.append(
                    Gemm(next(iter(nest.terms)), [cast(Name, homes(*each).buffer) for each in arrays])
                )
            # The directions add to dx in turn, which must not repeat the other stores.
            for to_dx in (False, True):
                others = (_storing(nest, to_dx, self._arrays) for nest in nests if nest.combine != "gemm")
                own = [nest for nest in others if nest]
                work += [self._stage(own, homes, to_dx)] if own else []
        return work

    @property
    def most_buffers(self) -> int:
        return self._module.most_buffers

    def source(self) -> Source | None:
        lists = {"Stages": listed(self._stages)}
        return (
            self._arrays.setting.source("scan_outer.cu", self._module, lists, threads=THREADS)
            if self._stages
            else None
        )

    def _stage(self, nests: list[Nest], homes: functools.partial[Home], writes_dx: bool) -> Stage:
        sms, size, threads = self._arrays.setting.limits.sms, self._arrays.setting.size, [0, 0, 0]
        team = mapping.Team(2 * sms * THREADS, sms, _STEPS * size, _STEPS, size)
        estimates = [mapping.best_lanes(nest, _WHOLE, None, team) for nest in nests]
        self._module.new_arguments()
        parts = []
        for nest, lanes in zip(nests, mapping.side_by_side(estimates, team.threads)[0], strict=True):
            parts.append(self._module.nest(nest, None, lanes, homes, homes))
            which = {ROWS: 0, SEQUENCES: 1}.get(nest.kept[0], 2)
            threads[which] += -(-graph.elements(nest.kept) * lanes.lanes // (lanes.rounds * lanes.wide))
        self._stages.append(listed(parts))
        return Stage(len(self._stages) - 1, self._module.arguments.buffers, threads, writes_dx)

    def _home(self, part: str, name: Name, shape: Shape) -> Home:
        home = self._arrays.home(name, shape)
        if kind_of(name) != "temporary":
            return home
        self._arrays.workspace[part, *name] = shape, 1
        return home._replace(buffer=(part, *name))


def _as_gemm(node: Node) -> Node:
    if node.op == "contract" and terms_of(node) < LEAST_GEMM:
        return node
    return gemms.as_gemm(node) or gemms.as_scatter(node) or node


def _storing(nest: Nest, to_dx: bool, arrays: Arrays) -> Nest | None:
    """The part of a nest that stores to a dx which two directions share, or the rest."""
    is_shared = arrays.setting.directions > 1
    terms = {
        term: own
        for term, targets in nest.terms.items()
        if (own := [each for each in targets if (is_shared and kind_of(each.array) == "dx") == to_dx])
    }
    return nest._replace(terms=terms) if terms else None
