"""`Builder`: it collects a pass's commands, whose addresses and sizes are `Affine` in a call's variables."""

import ctypes
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from cuprnn._arrays import DType
from cuprnn._cache import cached
from cuprnn._compiler.graph import ROWS, Node
from cuprnn._compiler.step import DROPOUT, RECURRENT_DROPOUT
from cuprnn.backends import noise
from cuprnn.backends.affine import Number, evaluated, substituted, variable
from cuprnn.backends.batch import Batch, Bucket
from cuprnn.backends.commands import Recorder
from cuprnn.backends.cpu import runtime
from cuprnn.backends.cpu.native.moves import MoveArguments
from cuprnn.backends.interface import Scalars
from cuprnn.backends.memory import address_of
from cuprnn.backends.passes.interpreter import LazyArrays, Machine
from cuprnn.backends.passes.ir import POSITIONS, SEQUENCES, Buffer, Op, Pass
from cuprnn.backends.passes.operands import Operands
from cuprnn.backends.passes.place import CAPACITY
from cuprnn.backends.target import LINE

Words: TypeAlias = Sequence["Number | Words"]
"""A routine's arguments. An inner sequence stands for its address."""

VARIABLES = "tape", "capacity", "rows", "steps", "padded_steps", "size", "positions", "first_step", "zero"
N, T, PADDED_T, B, ALL_POSITIONS, FIRST_STEP, ZERO = map(variable, VARIABLES[2:])
TEAM = variable("team")
"""The helper threads, or null."""

_COUNTS: dict[str | int, Number] = {ROWS: N, POSITIONS: ALL_POSITIONS, SEQUENCES: B, 1: 1}


class Matrix(NamedTuple):
    """Strides are in bytes."""

    address: Number
    dtype: DType
    shape: tuple[Number, Number]
    strides: tuple[int, int]

    @property
    def transposed(self) -> "Matrix":
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1])

    def cut(self, axis: int, start: int, count: int) -> "Matrix":
        shape = (self.shape[0], count) if axis else (count, self.shape[1])
        return self._replace(address=self.address + start * self.strides[axis], shape=shape)


def base_of(node: Node) -> Node:
    """What it is a slice or a transpose of. Native code reads those in place."""
    return base_of(node.args[0]) if node.op in ("slice", "transpose") else node


def view_of(node: Node, base: Matrix) -> Matrix:
    if node.op == "slice":
        axis, start = node.attribute
        return view_of(node.args[0], base).cut(axis, start, node.shape[axis])
    return view_of(node.args[0], base).transposed if node.op == "transpose" else base


class Builder:
    """Nothing is compiled until the commands are recorded.

    Args:
        allowed: The most threads that it may use.
        repeats: The commands run again and again, on the same weights and workspace.

    Attributes:
        setup: With `repeats`, the commands that need to run only once.
        computed: Further variables: what gives their values in a call, and their names.
        scratch: The bytes that each operation needs for itself, from the variable of its index on.
        threads: The most that a command uses.
    """

    def __init__(self, described: Pass, bucket: Bucket, allowed: int, scales: bool, repeats: bool) -> None:
        self.described, self.task, self.bucket = described, described.task, bucket
        self.allowed, self.repeats, self.wide = allowed, repeats, described.task.wide_dtype
        self.commands: list[Callable[[Recorder], None]] = []
        self.setup = [] if repeats else self.commands
        self.computed: dict[Hashable, tuple[Callable[[Batch, Scalars], Iterable[int]], list[Hashable]]] = {}
        self.scratch: list[Number] = []
        self.threads, self.has_python = 1, False
        self.scale = self.real("scale", lambda scalars: scalars.scale) if scales else 0
        self.lengths, self.offsets, self.callers = (
            (0, 0, 0) if bucket.dense else self.variables("tables", 3, _tables)
        )

    def variables(
        self, name: Hashable, count: int, compute: Callable[[Batch, Scalars], Iterable[int]]
    ) -> list[Number]:
        _, names = self.computed.setdefault(name, (compute, [(name, index) for index in range(count)]))
        return list(map(variable, names))

    def real(self, name: str, compute: Callable[[Scalars], float]) -> Words:
        return self.variables(name, 1, lambda _, scalars: self.constant(compute(scalars)))

    def constant(self, value: float) -> tuple[int]:
        """A word that starts with this number, in the type of the arithmetic."""
        return _bits(value, self.wide)

    def draws(self, member: int, layer: int, direction: int, purpose: int) -> list[Number]:
        """The threshold and the stream of these random numbers."""
        rate = {DROPOUT: "dropout", RECURRENT_DROPOUT: "recurrent_dropout"}.get(purpose, "zoneout")

        def compute(_: Batch, scalars: Scalars) -> tuple[int, int]:
            stream = noise.stream_of(noise.member_key(scalars.seed, member), layer, direction, purpose)
            return noise.threshold(getattr(scalars.rates, rate)), stream

        return self.variables((member, layer, direction, purpose), 2, compute)

    def matrix(self, buffer: Buffer, member: int, layer: int = 0, direction: int = 0) -> Matrix:
        copy = direction + layer * self.task.spec.directions * (buffer.rows == SEQUENCES)
        index, rows = (
            (not buffer.shared) * member * buffer.copies + copy % buffer.copies,
            _COUNTS[buffer.rows],
        )
        address, strides = (
            variable(buffer) + rows * (index * buffer.row_bytes),
            (buffer.row_bytes, buffer.dtype.itemsize),
        )
        return Matrix(address, buffer.dtype, (rows, buffer.blocks * buffer.width), strides)

    def parameter(self, w: Buffer, leaf: Node, member: int, layer: int, direction: int) -> Matrix:
        """Of w, or of dw."""
        buffer, start = self.described.locate(w, leaf, layer, direction)
        whole, size = self.matrix(buffer, member).cut(1, start, 0), buffer.dtype.itemsize
        return whole._replace(shape=leaf.shape, strides=(leaf.width * size, size))

    def room(self, rows: Number, width: int, dtype: DType | None = None) -> Matrix:
        """Scratch memory for the current operation."""
        dtype, start = dtype or self.wide, self.scratch[-1]
        row = width * dtype.itemsize
        most = row * (self.bucket.size if rows == B else rows if isinstance(rows, int) else 0)
        self.scratch[-1] += (
            CAPACITY * (row * (rows == N)) + most + -most % LINE + LINE
        )  # a sum may read a line too far
        return Matrix(variable(len(self.scratch) - 1) + start, dtype, (rows, width), (row, dtype.itemsize))

    def call(
        self, routine: Callable[[], int], items: Sequence[Words], threads: int = 1, once: bool = False
    ) -> None:
        """A routine for each item. Thread i takes items i, i + threads and so on, in order."""

        def record(recorder: Recorder) -> None:
            recorder.call(*self.recorded(recorder, routine(), items, threads))

        if items:
            (self.setup if once else self.commands).append(record)

    def recorded(self, recorder: Recorder, routine: int, items: Sequence[Words], threads: int) -> Words:
        """The function and the arguments of such a call."""

        def address(words: Words) -> int:
            return recorder.array(*(address(each) if isinstance(each, Sequence) else each for each in words))

        library, team = runtime.library_for(self.wide.itemsize), TEAM if threads > 1 else 0
        return library.run, team, library.each, address([routine, threads, len(items), *items]), threads

    def move(
        self, source: Matrix | None, target: Matrix, once: bool = False, **options: "Number | Words"
    ) -> None:
        """Without a source, it writes zeros. The options are those of `MoveArguments`."""
        if source and target.strides[1] != target.dtype.itemsize:
            source, target = source.transposed, target.transposed
        routine = functools.partial(runtime.move_for, (source or target).dtype, target.dtype)
        self.call(routine, [arguments_of(source, target)._replace(**options)], once=once)

    def python(self, work: Callable[["Run"], None], once: bool = False) -> None:
        self.has_python = True
        (self.setup if once else self.commands).append(
            lambda recorder: recorder.python(lambda run: run.array_code(work))
        )


def arguments_of(source: Matrix | None, target: Matrix) -> MoveArguments:
    start, strides = (source.address, source.strides) if source else (0, (0, target.dtype.itemsize))
    return MoveArguments(start, *strides, target.address, target.strides[0], *target.shape[::-1])


class Run:
    """What a Python command knows of the call that it is part of.

    Args:
        values: Of the variables.
        known: The others, in terms of those.
    """

    def __init__(
        self,
        builder: Builder,
        values: dict[Hashable, int],
        known: dict[Hashable, Number],
        batch: Batch,
        scalars: Scalars,
        threads: runtime.Threads,
    ) -> None:
        def number(number: Number) -> int:
            return evaluated(substituted(number, known), values)

        def array_of(buffer: Buffer) -> np.ndarray:
            first, members = builder.matrix(buffer, 0), 1 if buffer.shared else builder.task.members
            whole = first._replace(shape=(first.shape[0] * (members * buffer.copies), first.shape[1]))
            return _array(whole, number).reshape(
                members, buffer.copies, number(first.shape[0]), first.shape[1]
            )

        self.number, self.batch, self._threads = number, batch, threads
        self.machine = Machine(builder.described, LazyArrays(array_of), batch, scalars)

    def array(self, matrix: Matrix) -> np.ndarray:
        return _array(matrix, self.number)

    def operands(self, op: Op, member: int) -> Operands:
        return self.machine.operands(op, member, range(self.batch.steps))

    def array_code(self, work: Callable[["Run"], None]) -> None:
        """The helpers leave their cores to BLAS meanwhile. Only the results show a NaN."""
        self._threads.release()
        with np.errstate(all="ignore"):
            work(self)
        self._threads.wake()


def _array(matrix: Matrix, number: Callable[[Number], int]) -> np.ndarray:
    return np.ndarray(
        tuple(map(number, matrix.shape)),
        matrix.dtype,
        _Memory.from_address(number(matrix.address)),
        0,
        matrix.strides,
    )


_Memory = ctypes.c_char * sys.maxsize  # all of it, from some address on


@cached(64)
def _bits(value: float, dtype: DType) -> tuple[int]:
    with np.errstate(all="ignore"):
        return (int.from_bytes(dtype.type(value).tobytes(), sys.byteorder),)


def _tables(batch: Batch, _: Scalars) -> Iterable[int]:
    return map(address_of, (batch.lengths, batch.offsets, batch.callers))
