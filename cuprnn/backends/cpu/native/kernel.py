"""A `Program` as the function `kernel(table, share)`.

The table has a row of 64-bit words for each share, which `Writer.slots` names. A share's work is a list of
spans, each one step of a group of sequences: its first row, first sequence, size and time.
"""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from cuprnn.backends.cpu.native import ir, maps
from cuprnn.backends.cpu.native.gemm import GemmArguments
from cuprnn.backends.cpu.native.ir import INT, POINTER, Value
from cuprnn.backends.cpu.native.maps import Frame, Span
from cuprnn.backends.cpu.native.packing import PackArguments
from cuprnn.backends.cpu.program import MatrixGradient, Program, VectorGradient
from cuprnn.backends.cpu.schedule import Gemm, Operation
from cuprnn.backends.target import LINE, Target

Item = TypeVar("Item")

_SPAN_BYTES = 32
_MOST_LINES = 8_000  # in a function. A longer one has a larger frame, and takes LLVM far longer


class Writer:
    """Attributes:
    text: The module.
    slots: The name of each word in a row of the table.
    """

    def __init__(self, program: Program, target: Target) -> None:
        self._program, self._itemsize, module = program, program.form.itemsize, ir.Module()
        self._slots: dict[Hashable, int] = {}
        self._matrices = {matrix: index for index, matrix in enumerate(program.matrices)}
        self._parts = itertools.count()
        # With two registers at a time, one's latency hides the other's.
        vector = ir.real(self._itemsize).times(2 * target.vector_bytes // self._itemsize)
        self._f = module.function("run_share", POINTER)
        self._frame = Frame(self._f, self._slot, vector)
        self._gemm_arguments = self._f.local(8 * len(GemmArguments._fields))
        self._pack_arguments = self._f.local(8 * len(PackArguments._fields))
        self._run(program.prologue, Span(0, self._f.value(0), 1, 0, 0))
        self._chunks()
        self.slots = list(self._slots)
        entry = module.function("kernel", POINTER, INT)
        table, share = entry.arguments
        entry.call(self._f, table + share * (8 * len(self.slots)))
        self.text = str(module)

    def _slot(self, name: Hashable, kind: ir.Type = POINTER) -> Value:
        return (self._f.arguments[0] + 8 * self._slots.setdefault(name, len(self._slots))).load(kind)

    def _write_each(self, items: Iterable[Item], write: Callable[[Item, Span], None], span: Span) -> None:
        """Once the kernel's function is long, the others go into short functions that it calls."""
        pending = collections.deque(items)
        while pending and len(self._f.lines) < _MOST_LINES:
            write(pending.popleft(), span)
        outer = caller, frame, *blocks = self._f, self._frame, self._gemm_arguments, self._pack_arguments
        while pending:
            part = caller.module.function(f"part{next(self._parts)}", *[POINTER] * 3, *[INT] * len(span))
            caller.call(part, caller.arguments[0], *blocks, *(each or 0 for each in span))
            self._f, self._frame = part, frame._replace(function=part)
            _, self._gemm_arguments, self._pack_arguments, *fields = part.arguments
            while pending and len(part.lines) < _MOST_LINES // 8:
                write(pending.popleft(), Span(*fields))
        self._f, self._frame, self._gemm_arguments, self._pack_arguments = outer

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
                # A chunk's time says whether sums have begun before it.
                self._write_each(
                    enumerate(program.matrix_gradients), self._add_matrix_gradient, whole._replace(time=adds)
                )
                self._write_each(program.vector_gradients, self._add_vector_gradient, whole)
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
        self._write_each(operations, self._operation, span)

    def _operation(self, operation: Operation, span: Span) -> None:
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
        frame, index = self._frame, self._matrices[gemm.matrix]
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

    def _add_vector_gradient(self, gradient: VectorGradient, chunk: Span) -> None:
        place, width, column = gradient
        total, rows = self._slot("dvectors") + 8 * column, self._frame.address(place, chunk)
        stride = self._frame.stride(self._program.chunk)
        self._f.call(self._slot("add_rows"), total, rows, stride, chunk.size, self._panels(width))

    def _add_matrix_gradient(self, numbered: tuple[int, MatrixGradient], chunk: Span) -> None:
        frame, stride = self._frame, self._frame.stride(self._program.chunk)
        index, (left, right, value) = numbered
        columns = self._program.form.padded(value.width)
        unpacked = PackArguments(frame.address(right, chunk), stride, self._itemsize, chunk.size, columns, 0)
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
            adds=chunk.time,
            backwards=0,
        )


def _write(address: Value, words: Sequence[Any]) -> None:
    for index, word in enumerate(words):
        (address + 8 * index).store(word)
