"""Row values as a sequence of loops over columns and GEMMs, and the memory between them."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cuprnn._compiler import graph
from cuprnn._compiler.cuts import Pieces, cut_up
from cuprnn._compiler.graph import ROWS, Node
from cuprnn._compiler.stages import without_variance

# LLVM's time grows with the square of a loop's length, so a long one is cut into short ones.
_LONGEST, _SHORT = 384, 128


@dataclass(eq=False)
class MemRef:
    """A matrix whose address a kernel is given under `name`.

    Attributes:
        rows: Whether it has a row for each row of the batch, of a chunk, of one step in a group, for each
            sequence, or just one.
        flag: If it is a bit of the rows' flags, which.
    """

    name: Hashable
    rows: Literal["batch", "chunk", "step", "sequence", "one"]
    width: int
    flag: int = 0

    def __getitem__(self, column: int) -> "Subview":
        return Subview(self, column)

    def extend(self, width: int, lanes: int) -> "Subview":
        """Room for more columns, in whole panels of so many lanes."""
        place = self[self.width]
        self.width += width + -width % lanes
        return place


class Subview(NamedTuple):
    buffer: MemRef
    column: int

    def moved(self, columns: int) -> "Subview":
        return self.buffer[self.column + columns]


class Store(NamedTuple):
    value: Node
    place: Subview
    reduction: str | None = None  # "sum" or "max" over the columns


class Map(NamedTuple):
    """One loop over the columns of every row. It reads `sources`, and computes what else it stores."""

    width: int
    stores: list[Store]
    sources: dict[Node, Subview]


class Gemm(NamedTuple):
    operand: Subview
    matrix: Node
    product: Subview


Operation = Map | Gemm


def schedule(
    outputs: Sequence[tuple[Node, Subview]], inputs: Mapping[Node, Subview], scratch: MemRef, lanes: int
) -> list[Operation]:
    """What writes the outputs. Those in a buffer by sequence may overwrite inputs. `scratch` grows."""
    return _Scheduler(outputs, inputs, scratch, lanes).operations


@dataclass
class _AtHand:
    """What a loop need not compute. Only inputs are sliced, so a slice is in memory too."""

    places: Mapping[Node, Subview]
    computed: Mapping[Node, Map]

    def __contains__(self, node: object) -> bool:
        return node in self.places or node in self.computed or (isinstance(node, Node) and node.op == "slice")


class _Scheduler:
    """A stage runs its maps and then its GEMMs. Its products and reductions are there for the next stage."""

    def __init__(
        self,
        outputs: Sequence[tuple[Node, Subview]],
        inputs: Mapping[Node, Subview],
        scratch: MemRef,
        lanes: int,
    ) -> None:
        self._places, self._room = dict(inputs), functools.partial(scratch.extend, lanes=lanes)
        self._stages: dict[Node, int] = {}  # the first that has each node
        self._computed: dict[Node, Map] = {}  # the loop that does, where it is not in memory yet
        self._at_hand = _AtHand(self._places, self._computed)
        self._stores: dict[tuple[int, int], dict[Store, None]] = defaultdict(dict)  # by stage and width
        self._gemms: dict[int, list[Gemm]] = defaultdict(list)
        roots = without_variance(node for node, _ in outputs)
        places = [place for _, place in outputs]
        self._kept = {root: p for root, p in zip(roots, places, strict=True) if not _is_carried(p)}
        for pieces, place in zip(cut_up(roots, self._through_memory), places, strict=True):
            self._store(pieces, place)
        self._delay_copies()
        self.operations: list[Operation] = []
        widths = defaultdict(list)
        for stage, width in self._stores:
            widths[stage].append(width)
        for stage in sorted({*self._gemms, *widths}):
            for width in widths[stage]:
                for loop in self._short_loops(width, list(self._stores[stage, width])):
                    self._append(loop)
            self.operations += self._gemms[stage]
        self._protect_inputs()

    def _through_memory(self, node: Node, pieces: Pieces) -> Node:
        if node.op == "matmul":
            operand, matrix = node.args
            place, stage = self._place_of(pieces[0][1]), self._stage_of(pieces[0][1])
            if place is None or len(pieces) > 1 or place.buffer.rows == "one" or place.buffer.flag:
                place = self._kept.get(operand) or self._room(operand.width)
                stage = self._store(pieces, place)
            product = self._result(node.width, stage)
            self._gemms[stage].append(Gemm(place, matrix, self._places[product]))
            return product
        parts = []
        for _, piece in pieces:
            stage = self._stage_of(piece)
            parts.append(self._result(1, stage))
            self._stores[stage, piece.width][Store(piece, self._places[parts[-1]], node.op)] = None
        return functools.reduce(
            functools.partial(graph.apply, "add" if node.op == "sum" else "maximum"), parts
        )

    def _result(self, width: int, stage: int) -> Node:
        leaf = graph.leaf(("result", len(self._stages)), (ROWS, width))
        self._places[leaf], self._stages[leaf] = self._room(width), stage + 1
        return leaf

    def _store(self, pieces: Pieces, place: Subview) -> int:
        """Returns the last stage that writes."""
        stages = [self._stage_of(piece) for _, piece in pieces]
        for (start, piece), stage in zip(pieces, stages, strict=True):
            self._stores[stage, piece.width][Store(piece, place.moved(start))] = None
        return max(stages)

    def _stage_of(self, piece: Node) -> int:
        for node in graph.walk([piece], self._stages):
            self._stages.setdefault(node, max((self._stages.get(arg, 0) for arg in node.args), default=0))
        return self._stages[piece]

    def _place_of(self, node: Node) -> Subview | None:
        if node.op == "slice":
            return self._places[node.args[0]].moved(node.attribute[1])
        return self._places.get(node)

    def _delay_copies(self) -> None:
        """A copy that no GEMM waits for joins the last loop of its width."""
        operands = {gemm.operand.buffer for gemms in self._gemms.values() for gemm in gemms}
        last = {width: self._stores[stage, width] for stage, width in sorted(self._stores)}
        for (_, width), stores in self._stores.items():
            for store in list(stores):
                if self._place_of(store.value) and not store.reduction and store.place.buffer not in operands:
                    last[width][store] = stores.pop(store)

    def _below(self, stores: Sequence[Store]) -> list[Node]:
        """The stores' values, down to what is in memory or was computed by an earlier loop."""
        return graph.walk([store.value for store in stores], self._at_hand)

    def _short_loops(self, width: int, stores: list[Store]) -> Iterator[Map]:
        work = [node for node in self._below(stores) if node not in self._at_hand and _is_work(node)]
        if len(work) + len(stores) <= _LONGEST:
            yield from [Map(width, stores, {})] if stores else ()
            return
        by_value: dict[Node, list[Store]] = defaultdict(list)
        for store in stores:
            by_value[store.value].append(store)
        # A single column never depends on a wider value but through memory.
        for start, own in itertools.product(range(0, len(work), _SHORT), sorted({1, width})):
            nodes = [node for node in work[start : start + _SHORT] if node.width == own]
            used, kept = {arg for node in nodes for arg in node.args}, []
            for node in nodes:
                kept += by_value.pop(node, []) or ([] if node in used else [Store(node, self._room(own))])
            yield from [Map(own, kept, {})] if kept else ()
        copies = [store for each in by_value.values() for store in each]
        for start in range(0, len(copies), _SHORT):
            yield Map(width, copies[start : start + _SHORT], {})

    def _append(self, loop: Map) -> None:
        """Give the loop its sources. What an earlier loop computed, that one stores."""
        for node in self._below(loop.stores):
            if node in self._computed and node not in self._places:
                earlier = self._computed[node].stores
                stored = (s.place for s in earlier if s.value is node and not s.reduction)
                place = next((each for each in stored if not _is_carried(each)), None)
                self._places[node] = place or self._room(node.width)
                earlier.extend([] if place else [Store(node, self._places[node])])
            if place := self._places.get(node) or self._place_of(node):
                loop.sources[node] = place
            elif node.width == loop.width and _is_work(node):
                self._computed[node] = loop
        self.operations.append(loop)

    def _protect_inputs(self) -> None:
        """A state that is still to be read gets its new value from a copy, at the end."""
        copies = []
        reads = [
            (index, read)
            for index, operation in enumerate(self.operations)
            for read in _reads(operation)
            if _is_carried(read[0])
        ]
        for index, loop in enumerate(self.operations):
            for number, store in enumerate(loop.stores if isinstance(loop, Map) else ()):
                written = store.place, store.value.width
                later = (read for at, read in reads if at > index or (at == index and read != written))
                if _is_carried(store.place) and any(_overlap(written, read) for read in later):
                    leaf = self._result(store.value.width, 0)
                    loop.stores[number] = store._replace(place=self._places[leaf])  # type: ignore[union-attr]
                    copies.append(Map(leaf.width, [Store(leaf, store.place)], {leaf: self._places[leaf]}))
        self.operations += copies


def _is_work(node: Node) -> bool:
    return node.op not in ("constant", "broadcast")


def _is_carried(place: Subview) -> bool:
    return place.buffer.rows == "sequence"


def _reads(operation: Operation) -> list[tuple[Subview, int]]:
    if isinstance(operation, Gemm):
        return [(operation.operand, operation.matrix.shape[0])]
    return [(place, node.width) for node, place in operation.sources.items()]


def _overlap(first: tuple[Subview, int], second: tuple[Subview, int]) -> bool:
    (a, a_width), (b, b_width) = first, second
    return a.buffer is b.buffer and a.column < b.column + b_width and b.column < a.column + a_width
