"""A `LoopNest` as the function `kernel(arguments)`, which does one turn of one thread's share.

The arguments are 64-bit words, which `Writer.slots` names. A share is the sequences from "sequence" to
"stop". They go through the steps group by group, and the kernel notes how far it has come.
The thread may lead a team, which divides each GEMM, and the rows of the loops between them.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from cuprnn.backends.cpu.loop_nest import LoopNest, MatrixGradient, VectorGradient
from cuprnn.backends.cpu.native import ir, maps
from cuprnn.backends.cpu.native.gemm import GemmArguments
from cuprnn.backends.cpu.native.ir import INT, POINTER, Value
from cuprnn.backends.cpu.native.library import RowsArguments
from cuprnn.backends.cpu.native.maps import Context, RowBlock
from cuprnn.backends.cpu.native.packing import PackArguments
from cuprnn.backends.cpu.native.sharing import Team
from cuprnn.backends.cpu.schedule import Gemm, Map, Operation
from cuprnn.backends.target import LINE, Target

Item = TypeVar("Item")

_BLOCK_BYTES = 32
_GEMM_BYTES = 8 * len(GemmArguments._fields)
_ROOM_BYTES = _GEMM_BYTES + 8 * len(PackArguments._fields)
_MOST_LINES = 8_000  # in a function. A longer one has a larger frame, and takes LLVM far longer


class Writer:
    """
    Attributes:
        text: The module.
        slots: The name of each argument.
    """

    def __init__(self, nest: LoopNest, target: Target) -> None:
        self._nest, self._itemsize, module = nest, nest.layout.itemsize, ir.Module()
        self._slots: dict[Hashable, int] = {}
        self._matrices = {matrix: index for index, matrix in enumerate(nest.matrices)}
        self._parts = itertools.count()
        # With two registers at a time, one's latency hides the other's.
        vector = ir.real(self._itemsize).times(2 * target.vector_bytes // self._itemsize)
        self._f = module.function("kernel", POINTER)
        self._context = Context(self._f, self._slot, vector)
        self._arguments = self._f.arguments[0]
        # For the arguments of whatever it calls, in lines that nothing else is written to.
        self._room = self._f.local(_ROOM_BYTES + 2 * LINE) + LINE
        self._run(nest.prologue, RowBlock(0, self._f.value(0), 1, 0, 0))
        self._chunks()
        self.slots = list(self._slots)
        self.text = str(module)

    def _word(self, name: Hashable) -> Value:
        return self._arguments + 8 * self._slots.setdefault(name, len(self._slots))

    def _slot(self, name: Hashable, kind: ir.Type = POINTER) -> Value:
        return self._word(name).load(kind)

    def _write_each(
        self, items: Iterable[Item], write: Callable[[Item, RowBlock], None], block: RowBlock
    ) -> None:
        """Once the kernel's function is long, the others go into short functions that it calls."""
        pending = collections.deque(items)
        while pending and len(self._f.lines) < _MOST_LINES:
            write(pending.popleft(), block)
        while pending:
            part = self._function(POINTER, POINTER, *[INT] * len(block))
            self._f.call(part, self._arguments, self._room, *(each or 0 for each in block))
            with self._writing(*part.arguments[:2]):
                while pending and len(part.lines) < _MOST_LINES // 8:
                    write(pending.popleft(), RowBlock(*part.arguments[2:]))

    def _function(self, *kinds: ir.Type) -> ir.Function:
        return self._f.module.function(f"part{next(self._parts)}", *kinds)

    @contextlib.contextmanager
    def _writing(self, arguments: Value, room: Value) -> Iterator[None]:
        """Into the function that has these values."""
        outer = self._f, self._context, self._arguments, self._room
        self._f, self._context = room.function, self._context._replace(function=room.function)
        self._arguments, self._room = arguments, room
        yield
        self._f, self._context, self._arguments, self._room = outer

    def _chunks(self) -> None:
        f, nest = self._f, self._nest
        chunks = f.loop(1)
        count, rows = self._next_chunk()
        with f.when(count.equals(0)):
            f.leave()
        whole = RowBlock(None, None, rows, 0, 0)
        self._each_block(count, nest.gather)
        self._run(nest.ahead, whole)
        self._each_block(count, nest.loop_body)
        if nest.scatter:
            with f.when(self._slot("dx", INT).differs(0)):
                self._run(nest.behind, whole)
                self._each_block(count, nest.scatter)
        if nest.matrix_gradients or nest.vector_gradients:
            with f.when(self._slot("needs_dw", INT).differs(0)):
                # A chunk's time says whether sums have begun before it.
                summed = whole._replace(time=self._slot("adds", INT))
                self._word("adds").store(1)
                self._write_each(enumerate(nest.matrix_gradients), self._add_matrix_gradient, summed)
                self._write_each(nest.vector_gradients, self._add_vector_gradient, whole)
        chunks.repeat(chunks.values[0] + 1, provided=chunks.values[0] < self._slot("turn", INT))
        self._slot("unfinished").store(1)

    def _next_chunk(self) -> tuple[Value, Value]:
        """List as many blocks as a chunk has room for. Returns their number, and that of their rows."""
        steps, size, stop, group = (self._slot(name, INT) for name in ("steps", "size", "stop", "group"))
        blocks = self._f.loop(0, 0, self._slot("sequence", INT), self._slot("done", INT))
        count, rows, sequence, done = blocks.values
        blocks.leave_unless(sequence < stop)
        length = self._slot("lengths").entry(sequence, steps)
        blocks.leave_unless(length > 0)
        time = self._slot("backwards", INT).differs(0).choose(length - 1 - done, done)
        start, end = (self._slot("offsets").entry(each, each * size) for each in (time, time + 1))
        own = ((end - start).at_most(stop) - sequence).at_most(group)
        blocks.leave_unless(rows + own <= self._slot("chunk_rows", INT))
        ir.write(self._slot("blocks") + count * _BLOCK_BYTES, (start + sequence, sequence, own, time))
        goes_on = done + 1 < length
        blocks.repeat(
            count + 1, rows + own, goes_on.choose(sequence, sequence + group), goes_on.choose(done + 1, 0)
        )
        self._word("sequence").store(sequence)
        self._word("done").store(done)
        return count, rows

    def _each_block(self, count: Value, operations: Sequence[Operation]) -> None:
        if operations:
            loop = self._f.loop(0, 0)
            index, position = loop.values
            address = self._slot("blocks") + index * _BLOCK_BYTES
            row, sequence, size, time = ((address + offset).load() for offset in range(0, _BLOCK_BYTES, 8))
            block = RowBlock(row, sequence, size, time, position)
            self._run(operations, block)
            loop.repeat(index + 1, position + block.size, provided=index + 1 < count)

    def _run(self, operations: Sequence[Operation], block: RowBlock) -> None:
        self._write_each(self._with_maps_in_functions(operations), self._operation, block)

    def _with_maps_in_functions(self, operations: Sequence[Operation]) -> Iterator[Gemm | ir.Function]:
        """Such a function is work for a team. Rows do not meet in it, so it may have several maps."""
        pending = collections.deque(operations)
        while pending:
            if isinstance(gemm := pending[0], Gemm):
                pending.popleft()
                yield gemm
                continue
            part = self._function(POINTER, INT, INT)
            room, first, last = part.arguments
            with self._writing(room.load(POINTER), room):
                block = ir.read(RowBlock, room + 8, ())
                while pending and isinstance(loop := pending[0], Map) and len(part.lines) < _MOST_LINES // 8:
                    maps.write(self._context, loop, block, first, last)
                    pending.popleft()
            yield part

    def _operation(self, operation: Gemm | ir.Function, block: RowBlock) -> None:
        if isinstance(operation, Gemm):
            self._product(operation, block)
        else:
            ir.write(self._room, [self._arguments, *(each or 0 for each in block)])
            self._team("map_threads").share(self._slot("share_out"), operation, self._room, block.size)

    def _team(self, threads: str = "threads") -> Team:
        return Team(self._slot("mailbox"), self._slot(threads, INT))

    def _gemm(self, **arguments: Any) -> None:
        mailbox, threads = self._team()
        ir.write(self._room, GemmArguments(**arguments, mailbox=mailbox, threads=threads))
        self._f.call(self._slot("gemm"), self._room)

    def _panels(self, columns: int) -> int:
        return -(-columns // self._nest.layout.lanes)

    def _product(self, gemm: Gemm, block: RowBlock) -> None:
        context, index = self._context, self._matrices[gemm.matrix]
        self._gemm(
            a=context.address(gemm.operand, block),
            a_row=context.stride(gemm.operand.buffer),
            a_k=self._itemsize,
            b=self._slot(("matrix", index)),
            unpacked=self._slot(("unpacked", index)),
            c=context.address(gemm.product, block),
            c_row=context.stride(gemm.product.buffer),
            rows=block.size,
            depth=gemm.matrix.shape[0],
            panels=self._panels(gemm.matrix.width),
            adds=0,
            backwards=(self._slot("first_step", INT) + block.time) & 1,
        )

    def _add_vector_gradient(self, gradient: VectorGradient, chunk: RowBlock) -> None:
        place, width, column = gradient
        total, rows = self._slot("dvectors") + 8 * column, self._context.address(place, chunk)
        stride = self._context.stride(self._nest.chunk)
        ir.write(self._room, RowsArguments(total, rows, stride, chunk.size))
        self._team().share(self._slot("share_out"), self._slot("add_rows"), self._room, self._panels(width))

    def _add_matrix_gradient(self, numbered: tuple[int, MatrixGradient], chunk: RowBlock) -> None:
        context, stride = self._context, self._context.stride(self._nest.chunk)
        index, (left, right, value) = numbered
        columns = self._nest.layout.padded(value.width)
        unpacked = PackArguments(
            context.address(right, chunk), stride, self._itemsize, chunk.size, columns, 0
        )
        ir.write(self._room + _GEMM_BYTES, unpacked)
        self._gemm(
            a=context.address(left, chunk),
            a_row=self._itemsize,
            a_k=stride,
            b=self._slot("panels"),
            unpacked=self._room + _GEMM_BYTES,
            c=self._slot(("dmatrix", index)),
            c_row=self._panels(columns) * LINE,
            rows=value.shape[0],
            depth=chunk.size,
            panels=self._panels(columns),
            adds=chunk.time | self._slot(("adds", index), INT),
            backwards=0,
        )
