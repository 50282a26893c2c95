"""A `Program` as the function `kernel(table, share)`.

The table has a row of 64-bit words for each share, which `Writer.slots` names. A share's work is a list of
spans, each one step of a group of sequences: its first row, first sequence, count and time.
"""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from cuprnn._compiler import graph, step
from cuprnn._compiler.graph import Node
from cuprnn.backends import noise
from cuprnn.backends.cpu.native import functions, ir
from cuprnn.backends.cpu.native.ir import BYTE, INT, POINTER, WORD, Value
from cuprnn.backends.cpu.native.library import GemmArguments
from cuprnn.backends.cpu.native.target import LINE, Target
from cuprnn.backends.cpu.program import Program
from cuprnn.backends.cpu.schedule import Buffer, Gemm, Map, Operation, Place

SPAN_BYTES = 32
_REDUCTIONS = {"sum": ("add", 0.0), "max": ("maximum", -math.inf)}


class _Span(NamedTuple):
    row: Any
    sequence: Any
    count: Any
    time: Any
    position: Any  # of its first row in the chunk


class Writer:
    """Attributes:
    text: The module.
    slots: The name of each word in a row of the table.
    """

    def __init__(self, program: Program, target: Target) -> None:
        self._program, self._real = program, ir.real(program.form.itemsize)
        self._lanes = min(2 * target.vector_bytes, LINE) // program.form.itemsize
        self.slots: list[Hashable] = []
        module = ir.Module()
        self._f = module.function("run_share", POINTER)
        self._gemm_arguments = self._f.local(8 * len(GemmArguments._fields))
        self._chunks()
        entry = module.function("kernel", POINTER, INT)
        table, share = entry.arguments
        entry.call(self._f, table + share * (8 * len(self.slots)))
        self.text = str(module)

    def _slot(self, name: Hashable, kind: ir.Type = POINTER) -> Value:
        if name not in self.slots:
            self.slots.append(name)
        return (self._f.arguments[0] + 8 * self.slots.index(name)).load(kind)

    def _chunks(self) -> None:
        f, program = self._f, self._program
        chunks = f.loop(0, self._slot("adds", INT))
        first, adds = chunks.values
        chunks.leave_unless(first < self._slot("span_count", INT))
        filling = f.loop(first, 0)
        last, rows = filling.values
        has_more = last < self._slot("span_count", INT)
        more = rows + self._span(has_more.choose(last, first), 0).count
        filling.leave_unless(has_more & (more <= self._slot("chunk_rows", INT)))
        filling.repeat(last + 1, more)

        whole = _Span(None, None, rows, 0, f.value(0))
        self._each_span(first, last, program.gather)
        self._run(program.ahead, whole)
        self._each_span(first, last, program.loop_body)
        if program.scatter:
            with f.when(self._slot("dx", INT).differs(0)):
                self._run(program.behind, whole)
                self._each_span(first, last, program.scatter)
        if program.matrix_gradients or program.vector_gradients:
            with f.when(self._slot("needs_dw", INT).differs(0)):
                self._add_up_gradients(whole, adds)
        chunks.repeat(last, 1)

    def _span(self, index: Value, position: Any) -> _Span:
        address = self._slot("spans") + index * SPAN_BYTES
        row, sequence, count, time = ((address + offset).load() for offset in range(0, SPAN_BYTES, 8))
        return _Span(row, sequence, count, time, position)

    def _each_span(self, first: Value, last: Value, operations: Sequence[Operation]) -> None:
        if operations:
            loop = self._f.loop(first, 0)
            index, position = loop.values
            span = self._span(index, position)
            self._run(operations, span)
            loop.repeat(index + 1, position + span.count, provided=index + 1 < last)

    def _run(self, operations: Sequence[Operation], span: _Span) -> None:
        for operation in operations:
            if isinstance(operation, Gemm):
                self._product(operation, span)
            else:
                self._map(operation, span)

    def _stride(self, buffer: Buffer) -> int:
        return 0 if buffer.rows == "one" else buffer.width * (1 if buffer.is_bool else self._real.itemsize)

    def _address(self, place: Place, span: _Span) -> Value:
        """In the span's first row."""
        buffer, column = place
        first = {"batch": span.row, "chunk": span.position, "sequence": span.sequence}.get(buffer.rows, 0)
        return self._slot(buffer.name) + (first * self._stride(buffer) + column * self._real.itemsize)

    def _gemm(self, **arguments: Any) -> None:
        threads = {"team": self._slot("team"), "shares": self._slot("gemm_shares", INT)}
        for index, value in enumerate(GemmArguments(**arguments, **threads)):
            (self._gemm_arguments + 8 * index).store(value)
        self._f.call(self._slot("gemm"), self._gemm_arguments)

    def _panels(self, columns: int) -> int:
        return -(-columns // self._program.form.lanes)

    def _product(self, gemm: Gemm, span: _Span) -> None:
        depth, columns = gemm.matrix.shape
        self._gemm(
            a=self._address(gemm.operand, span),
            a_row=self._stride(gemm.operand.buffer),
            a_k=self._real.itemsize,
            b=self._slot(("matrix", list(self._program.matrices).index(gemm.matrix))),
            b_k=LINE,
            b_panel=depth * LINE,
            c=self._address(gemm.product, span),
            c_row=self._stride(gemm.product.buffer),
            rows=span.count,
            depth=depth,
            panels=self._panels(columns),
            adds=0,
            backwards=span.time & 1,
        )

    def _add_up_gradients(self, chunk: _Span, adds: Value) -> None:
        stride = self._stride(self._program.chunk)
        for index, (left, right, value) in enumerate(self._program.matrix_gradients):
            self._gemm(
                a=self._address(left, chunk),
                a_row=self._real.itemsize,
                a_k=stride,
                b=self._address(right, chunk),
                b_k=stride,
                b_panel=LINE,
                c=self._slot(("dmatrix", index)),
                c_row=self._panels(value.width) * LINE,
                rows=value.shape[0],
                depth=chunk.count,
                panels=self._panels(value.width),
                adds=adds,
                backwards=0,
            )
        done = 0
        for place, width in self._program.vector_gradients:
            total, rows = self._slot("dvectors") + 8 * done, self._address(place, chunk)
            self._f.call(self._slot("add_rows"), total, rows, stride, chunk.count, self._panels(width))
            done += self._program.form.padded(width)

    def _map(self, loop: Map, span: _Span) -> None:
        f, lanes = self._f, self._lanes
        places = [*loop.sources.values(), *(store.place for store in loop.stores)]
        firsts = {
            buffer: self._address(buffer[0], span) for buffer in dict.fromkeys(p.buffer for p in places)
        }
        reductions = [store for store in loop.stores if store.reduction]
        with self._each_row(span) as row:
            starts = {buffer: first + row * self._stride(buffer) for buffer, first in firsts.items()}
            values = _Row(self, loop, starts, span.sequence + row, span.time)
            partial: list[list[Value]] = [[] for _ in reductions]
            if whole := loop.width - loop.width % lanes:
                kinds = [_REDUCTIONS[str(store.reduction)] for store in reductions]
                columns = f.loop(0, *(f.value(neutral, self._real.times(lanes)) for _, neutral in kinds))
                offset, *totals = columns.values
                terms = values.store(offset, lanes)
                for index, (op, _) in enumerate(kinds):
                    totals[index] = functions.VECTORISED[op](totals[index], terms[index])
                    partial[index].append(totals[index])
                offset = offset + lanes * self._real.itemsize
                columns.repeat(offset, *totals, provided=offset < whole * self._real.itemsize)
            if loop.width > whole:
                terms = values.store(f.value(whole * self._real.itemsize), loop.width - whole)
                for vectors, term in zip(partial, terms, strict=True):
                    vectors.append(term)
            for store, vectors in zip(reductions, partial, strict=True):
                total = _folded(vectors, _REDUCTIONS[str(store.reduction)][0])
                values.address(store.place, 0).store(total)

    @contextlib.contextmanager
    def _each_row(self, span: _Span) -> Iterator[Value]:
        loop = self._f.loop(0)
        (row,) = loop.values
        yield row
        loop.repeat(row + 1, provided=row + 1 < span.count)


class _Row:
    """The values of a `Map` in one row. Those with a single column are computed first, and once."""

    def __init__(
        self, writer: Writer, loop: Map, starts: dict[Buffer, Value], sequence: Value, time: Value
    ) -> None:
        self._writer, self._loop, self._starts = writer, loop, starts
        self._f, self._real = writer._f, writer._real
        nodes = graph.walk([store.value for store in loop.stores], loop.sources)
        draws = [node for node in nodes if node.op in graph.DRAWS and node not in loop.sources]
        purposes = dict.fromkeys(node.attribute.purpose for node in draws)
        self._hashes = {purpose: self._hash(purpose, sequence, time) for purpose in purposes}
        self._single: dict[Node, Value] = {}
        self._conditions: dict[Value, Value] = {}
        for node in nodes:
            if node.width == 1 and node.op != "constant":
                self._single[node] = self._compute(node, self._single, self._f.value(0), 1)

    def address(self, place: Place, offset: Any) -> Value:
        return self._starts[place.buffer] + offset + place.column * self._real.itemsize

    def store(self, offset: Value, lanes: int) -> list[Value]:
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
                self.address(store.place, offset).store(values[store.value])
        for store in states:
            self.address(store.place, offset).store(values[store.value])
        return terms

    def _compute(self, node: Node, values: dict[Node, Value], offset: Value, lanes: int) -> Value:
        kind = self._real.times(lanes)
        if place := self._loop.sources.get(node):
            if place.buffer.is_bool:
                return self._number(self.address(place, 0).load(BYTE).differs(0), kind)
            return self.address(place, offset).load(kind)
        if node.op == "constant":
            return self._f.value(node.attribute, kind)
        if node.op in graph.DRAWS:
            return self._draw(node, offset, kind)
        args = [values.get(arg) or self._f.value(arg.attribute, kind) for arg in node.args]
        if node.op in functions.COMPARISONS:
            return self._number(functions.COMPARISONS[node.op](*args), kind)
        if node.op == "where":
            return (self._conditions.get(args[0]) or args[0].differs(0)).choose(*args[1:])
        if node.op == "narrow":
            return functions.ROUNDINGS[self._writer._program.form.narrow](args[0])
        if node.op == "power" and node.args[1].op == "constant":
            if found := functions.constant_power(args[0], node.args[1].attribute):
                return found
        if node.op in functions.IN_C_LIBRARY:
            return functions.by_lanes(
                self._writer._slot(("function", functions.IN_C_LIBRARY[node.op])), *args
            )
        return args[0] if node.op == "broadcast" else functions.VECTORISED[node.op](*args)

    def _number(self, condition: Value, kind: ir.Type) -> Value:
        number = condition.choose(1, 0, kind)
        self._conditions[number] = condition
        return number

    def _word(self, name: Hashable) -> Value:
        return self._writer._slot(name, INT).cast("trunc", WORD)

    def _hash(self, purpose: int, sequence: Value, time: Value) -> Value:
        """The part of `noise.words` that a row shares."""
        stream = self._word(("stream", purpose))
        if purpose != step.RECURRENT_DROPOUT:
            stream = stream ^ time.cast("trunc", WORD) + self._word("first_step")
        caller = (self._writer._slot("callers") + sequence * 8).load().cast("trunc", WORD)
        return noise.mix(noise.mix(stream) + caller)

    def _draw(self, node: Node, offset: Value, kind: ir.Type) -> Value:
        purpose, first_column = node.attribute
        column = (offset // kind.itemsize).cast("trunc", WORD) + first_column
        first = (self._hashes[purpose] + column * noise.GOLDEN).spread(kind.lanes)
        words = noise.mix(first + [lane * noise.GOLDEN for lane in range(kind.lanes)])
        if node.op == "uniform":
            return ((words >> 9).cast("sitofp", kind) + 0.5) * 2.0**-23
        sign = 1 << 31  # the comparison is signed
        return self._number(
            words ^ sign < (self._word(("threshold", purpose)) ^ sign).spread(kind.lanes), kind
        )


def _folded(vectors: list[Value], op: str) -> Value:
    """All their lanes as one."""
    combine, singles = functions.VECTORISED[op], []
    for vector in vectors:
        while (lanes := vector.type.lanes) > 1:
            singles += [vector.shuffled([lanes - 1])] if lanes % 2 else []
            half = lanes // 2
            vector = combine(vector.shuffled(range(half)), vector.shuffled(range(half, 2 * half)))
        singles.append(vector)
    while len(singles) > 1:
        singles.append(combine(singles.pop(), singles.pop()))
    return singles[0]
