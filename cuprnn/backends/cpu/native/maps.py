"""A `Map` as vector code: a loop over the rows, and in it one over the columns."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from cuprnn._compiler import graph, step
from cuprnn._compiler.graph import Node
from cuprnn.backends.cpu.native import draws, functions
from cuprnn.backends.cpu.native.ir import INT, POINTER, WORD, Function, Type, Value, Word
from cuprnn.backends.cpu.schedule import Map, MemRef, Subview

_REDUCTIONS = {"sum": ("add", 0.0), "max": ("maximum", -math.inf)}


class RowBlock(NamedTuple):
    """Rows that lie together: one step of a group of sequences, or a chunk."""

    row: Word
    sequence: Word
    size: Word
    time: Word
    position: Word  # of its first row in the chunk


class Context(NamedTuple):
    """A kernel's function, and how it finds things."""

    function: Function
    argument: Callable[[Hashable, Type], Value]
    vector: Type  # what one round of a loop takes

    def stride(self, buffer: MemRef) -> int:
        itemsize = WORD.itemsize if buffer.flag else self.vector.itemsize
        return 0 if buffer.rows == "one" else buffer.width * itemsize

    def address(self, place: Subview, block: RowBlock) -> Value:
        """In the block's first row."""
        buffer, column = place
        first = {"batch": block.row, "chunk": block.position, "sequence": block.sequence}.get(buffer.rows, 0)
        return self.argument(buffer.name, POINTER) + (
            first * self.stride(buffer) + column * self.vector.itemsize
        )


def write(context: Context, loop: Map, block: RowBlock, first_row: Value, last_row: Value) -> None:
    """For some of the block's rows, and at least one."""
    places = [*loop.sources.values(), *(store.place for store in loop.stores)]
    firsts = {buffer: context.address(buffer[0], block) for buffer in dict.fromkeys(p.buffer for p in places)}
    rows = context.function.loop(first_row)
    (row,) = rows.values
    starts = {buffer: first + row * context.stride(buffer) for buffer, first in firsts.items()}
    _Row(context, loop, starts, block.sequence + row, block.time).write()
    rows.repeat(row + 1, provided=row + 1 < last_row)


class _Row:
    """Values with a single column are computed first, and once."""

    def __init__(
        self, context: Context, loop: Map, starts: dict[MemRef, Value], sequence: Value, time: Value
    ) -> None:
        self._context, self._f, self._loop, self._starts = context, context.function, loop, starts
        nodes = graph.walk([store.value for store in loop.stores], loop.sources)
        drawn = [node for node in nodes if node.op in graph.DRAWS and node not in loop.sources]
        purposes = dict.fromkeys(node.attribute.purpose for node in drawn)
        self._hashes = {purpose: self._hash(purpose, sequence, time) for purpose in purposes}
        # Noise is a long chain of operations, whose latency takes more registers at a time to hide.
        self._vector = context.vector.times(
            context.vector.lanes * (4 if any(n.op == "uniform" for n in drawn) else 1)
        )
        self._single: dict[Node, Value] = {}
        self._conditions: dict[Value, Value] = {}
        for node in nodes:
            if node.width == 1 and node.op != "constant":
                self._single[node] = self._compute(node, self._single, self._f.value(0), 1)

    def write(self) -> None:
        f, vector, width = self._f, self._vector, self._loop.width
        reductions = [(s.place, *_REDUCTIONS[s.reduction]) for s in self._loop.stores if s.reduction]
        whole, partial = width - width % vector.lanes, []
        if whole:
            columns = f.loop(0, *(f.value(neutral, vector) for _, _, neutral in reductions))
            offset, *totals = columns.values
            terms = zip(reductions, totals, self._store(offset, vector.lanes), strict=True)
            partial.append([functions.VECTORISED[op](total, term) for (_, op, _), total, term in terms])
            offset = offset + vector.lanes * vector.itemsize
            columns.repeat(offset, *partial[0], provided=offset < whole * vector.itemsize)
        if width > whole:
            partial.append(self._store(f.value(whole * vector.itemsize), width - whole))
        for (place, op, _), *vectors in zip(reductions, *partial, strict=True):
            self._address(place, 0).store(functions.folded(vectors, op))

    def _address(self, place: Subview, offset: Any) -> Value:
        return self._starts[place.buffer] + offset + place.column * self._context.vector.itemsize

    def _store(self, offset: Value, lanes: int) -> list[Value]:
        """Write so many columns from this byte on, and return what goes into each reduction."""
        values = {node: value.spread(lanes) for node, value in self._single.items()}
        terms, states = [], []
        for store in self._loop.stores:
            for node in graph.walk([store.value], values.keys() | self._loop.sources.keys()):
                if node not in values:
                    values[node] = self._compute(node, values, offset, lanes)
            if store.reduction:
                terms.append(values[store.value])
            elif store.place.buffer.rows == "sequence":  # others may yet read the old one
                states.append(store)
            else:
                self._address(store.place, offset).store(values[store.value])
        for store in states:
            self._address(store.place, offset).store(values[store.value])
        return terms

    def _compute(self, node: Node, values: dict[Node, Value], offset: Value, lanes: int) -> Value:
        kind = self._context.vector.times(lanes)
        if place := self._loop.sources.get(node):
            if flag := place.buffer.flag:
                return self._number((self._address(place, 0).load(WORD) & flag).differs(0), kind)
            return self._address(place, offset).load(kind)
        if node.op == "constant":
            return self._f.value(node.attribute, kind)
        if node.op in graph.DRAWS:
            return self._draw(node, offset, kind)
        args = [values.get(arg) or self._f.value(arg.attribute, kind) for arg in node.args]
        if node.op in functions.COMPARISONS:
            return self._number(functions.COMPARISONS[node.op](*args), kind)
        if node.op == "where":
            return (self._conditions.get(args[0]) or args[0].differs(0)).choose(args[1], args[2])
        if name := functions.IN_C_LIBRARY.get(node.op):
            return functions.with_c_library(
                node.op, self._context.argument(("function", name), POINTER), *args
            )
        return args[0] if node.op == "broadcast" else functions.VECTORISED[node.op](*args)

    def _number(self, condition: Value, kind: Type) -> Value:
        number = condition.choose(1, 0, kind)
        self._conditions[number] = condition
        return number

    def _hash(self, purpose: int, sequence: Value, time: Value) -> Value:
        argument = self._context.argument
        time = self._f.value(0) if purpose == step.RECURRENT_DROPOUT else argument("first_step", INT) + time
        caller = argument("callers", POINTER).entry(sequence, sequence)
        return draws.row_hash(argument(("stream", purpose), INT), time, caller)

    def _draw(self, node: Node, offset: Value, kind: Type) -> Value:
        purpose, first_column = node.attribute
        words = draws.words(self._hashes[purpose], offset // kind.itemsize + first_column, kind.lanes)
        if node.op == "uniform":
            return draws.uniform(words, kind)
        return self._number(draws.hits(words, self._context.argument(("threshold", purpose), INT)), kind)
