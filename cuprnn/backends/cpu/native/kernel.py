"""A `Program` as the function `kernel(table, share)`.

The table has a row of 64-bit words for each share, which `Writer.slots` names. A share's work is a list of
spans, each one step of a group of sequences: its first row, first sequence, size and time.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from cuprnn.backends.cpu.native import ir, maps
from cuprnn.backends.cpu.native.gemm import GemmArguments
from cuprnn.backends.cpu.native.ir import INT, POINTER, Value
from cuprnn.backends.cpu.native.maps import Frame, Span
from cuprnn.backends.cpu.native.packing import PackArguments
from cuprnn.backends.cpu.native.target import LINE, Target
from cuprnn.backends.cpu.program import Program
from cuprnn.backends.cpu.schedule import Gemm, Operation

_SPAN_BYTES = 32


class Writer:
    """Attributes:
    text: The module.
    slots: The name of each word in a row of the table.
    """

    def __init__(self, program: Program, target: Target) -> None:
        self._program, self._itemsize, module = program, program.form.itemsize, ir.Module()
        self.slots: list[Hashable] = []
        self._f = module.function("run_share", POINTER)
        # With two registers at a time, one's latency hides the other's.
        vector = ir.real(self._itemsize).times(2 * target.vector_bytes // self._itemsize)
        self._frame = Frame(self._f, self._slot, vector)
        self._gemm_arguments = self._f.local(8 * len(GemmArguments._fields))
        self._pack_arguments = self._f.local(8 * len(PackArguments._fields))
        self._run(program.prologue, Span(0, self._f.value(0), 1, 0, 0))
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
        """A chunk is as many spans as it has room for."""
        f, program = self._f, self._program
        chunks = f.loop(0, self._slot("adds", INT))
        first, adds = chunks.values
        chunks.leave_unless(first < self._slot("span_count", INT))
        filling = f.loop(first, 0)
        last, rows = filling.values
        has_more = last < self._slot("span_count", INT)
        more = rows + self._span(has_more.choose(last, first), 0).size
        filling.leave_unless(has_more & (more <= self._slot("chunk_rows", INT)))
        filling.repeat(last + 1, more)

        whole = Span(None, None, rows, 0, 0)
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

    def _span(self, index: Value, position: Any) -> Span:
        address = self._slot("spans") + index * _SPAN_BYTES
        row, sequence, size, time = ((address + offset).load() for offset in range(0, _SPAN_BYTES, 8))
        return Span(row, sequence, size, time, position)

    def _each_span(self, first: Value, last: Value, operations: Sequence[Operation]) -> None:
        if operations:
            loop = self._f.loop(first, 0)
            index, position = loop.values
            span = self._span(index, position)
            self._run(operations, span)
            loop.repeat(index + 1, position + span.size, provided=index + 1 < last)

    def _run(self, operations: Sequence[Operation], span: Span) -> None:
        for operation in operations:
            if isinstance(operation, Gemm):
                self._product(operation, span)
            else:
                maps.write(self._frame, operation, span)

    def _gemm(self, **arguments: Any) -> None:
        threads = {"team": self._slot("team"), "shares": self._slot("gemm_shares", INT)}
        _write(self._gemm_arguments, GemmArguments(**arguments, **threads))
        self._f.call(self._slot("gemm"), self._gemm_arguments)

    def _panels(self, columns: int) -> int:
        return -(-columns // self._program.form.lanes)

    def _product(self, gemm: Gemm, span: Span) -> None:
        frame, index = self._frame, list(self._program.matrices).index(gemm.matrix)
        self._gemm(
            a=frame.address(gemm.operand, span),
            a_row=frame.stride(gemm.operand.buffer),
            a_k=self._itemsize,
            b=self._slot(("matrix", index)),
            unpacked=self._slot(("unpacked", index)),
            c=frame.address(gemm.product, span),
            c_row=frame.stride(gemm.product.buffer),
            rows=span.size,
            depth=gemm.matrix.shape[0],
            panels=self._panels(gemm.matrix.width),
            adds=0,
            backwards=(self._slot("first_step", INT) + span.time) & 1,
        )

    def _add_up_gradients(self, chunk: Span, adds: Value) -> None:
        frame, stride = self._frame, self._frame.stride(self._program.chunk)
        for index, (left, right, value) in enumerate(self._program.matrix_gradients):
            columns = self._program.form.padded(value.width)
            unpacked = PackArguments(
                frame.address(right, chunk), stride, self._itemsize, chunk.size, columns, 0
            )
            _write(self._pack_arguments, unpacked)
            self._gemm(
                a=frame.address(left, chunk),
                a_row=self._itemsize,
                a_k=stride,
                b=self._slot("panels"),
                unpacked=self._pack_arguments,
                c=self._slot(("dmatrix", index)),
                c_row=self._panels(columns) * LINE,
                rows=value.shape[0],
                depth=chunk.size,
                panels=self._panels(columns),
                adds=adds,
                backwards=0,
            )
        for place, width, column in self._program.vector_gradients:
            total, rows = self._slot("dvectors") + 8 * column, frame.address(place, chunk)
            self._f.call(self._slot("add_rows"), total, rows, stride, chunk.size, self._panels(width))


def _write(address: Value, words: Sequence[Any]) -> None:
    for index, word in enumerate(words):
        (address + 8 * index).store(word)
