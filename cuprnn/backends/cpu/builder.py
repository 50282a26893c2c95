"""`Builder`: it collects a pass's commands, whose addresses and sizes are `Affine` in a call's variables."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cuprnn._arrays import DType
from cuprnn._cache import cached
from cuprnn._compiler.graph import ROWS, Node
from cuprnn._compiler.step import DROPOUT, RECURRENT_DROPOUT
from cuprnn.backends import noise
from cuprnn.backends.affine import Affine, Number, constant_of, evaluated, variable
from cuprnn.backends.batch import Batch, Bucket
from cuprnn.backends.commands import Recorder
from cuprnn.backends.cpu import division, runtime
from cuprnn.backends.cpu.native.moves import MoveArguments
from cuprnn.backends.interface import Scalars
from cuprnn.backends.memory import address_of
from cuprnn.backends.passes.interpreter import LazyDict, Machine
from cuprnn.backends.passes.ir import POSITIONS, SEQUENCES, Buffer, Op, Pass
from cuprnn.backends.passes.operands import Operands
from cuprnn.backends.target import LINE

Words: TypeAlias = Sequence["Number | Words"]
"""A routine's arguments. An inner sequence stands for its address."""

Compute: TypeAlias = Callable[[Batch, Scalars], Iterable[int]]


class Variables(NamedTuple):
    """Those that every call has, beside the addresses of its buffers."""

    workspace: Number
    mailbox: Number  # the calling thread's, which the helpers' follow
    first_step: Number
    tape: Number
    capacity: Number
    rows: Number
    steps: Number
    padded_steps: Number
    size: Number
    positions: Number
    zero: Number  # a word that has a variable is written anew in each call


CALL = Variables._make(map(variable, Variables._fields))
_COUNTS: dict[str | int, Number] = {ROWS: CALL.rows, POSITIONS: CALL.positions, SEQUENCES: CALL.size, 1: 1}
_MEMORY: Any = ctypes.c_char * sys.maxsize  # all of it, from some address on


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


class Commands(list[Callable[[Recorder], None]]):
    def record(self, recorder: Recorder) -> None:
        for command in self:
            command(recorder)


class Builder:
    """Nothing is compiled until the commands are recorded.

    Args:
        allowed: The most threads that it may use.
        repeats: The commands run again and again, on the same weights and workspace.

    Attributes:
        setup: With `repeats`, the commands that need to run only once.
        computed: Further variables: their names, and what gives their values in a call.
        scratch: The bytes that each operation needs for itself, from the variable of its index on.
        threads: The most that a command uses.
    """

    def __init__(self, described: Pass, bucket: Bucket, allowed: int, scales: bool, repeats: bool) -> None:
        self.described, self.task, self.bucket = described, described.task, bucket
        self.allowed, self.repeats, self.wide = allowed, repeats, described.task.wide_dtype
        self.commands, self.threads, self.has_python = Commands(), 1, False
        self.setup = Commands() if repeats else self.commands
        self.computed: dict[Hashable, tuple[list[Hashable], Compute]] = {}
        self.scratch: list[Number] = []
        self._most: dict[Hashable, int] = dict.fromkeys(("rows", "positions"), bucket.most_rows)
        self._most["size"] = bucket.size
        self.scale = self.real("scale", lambda scalars: scalars.scale) if scales else 0
        tables: list[Number] = [0, 0, 0] if bucket.dense else self.variables("tables", 3, _tables)
        self.lengths, self.offsets, self.callers = tables

    @functools.cached_property
    def library(self) -> runtime.Library:
        return runtime.library_for(self.wide.itemsize)

    def variables(self, name: Hashable, count: int, compute: Compute) -> list[Number]:
        names, _ = self.computed.setdefault(name, ([(name, index) for index in range(count)], compute))
        return list(map(variable, names))

    def real(self, name: str, compute: Callable[[Scalars], float]) -> Words:
        return self.variables(name, 1, lambda _, scalars: bits_of(compute(scalars), self.wide))

    def draws(self, member: int, layer: int, direction: int, purpose: int) -> list[Number]:
        """The threshold and the stream of these random numbers."""
        rate = {DROPOUT: "dropout", RECURRENT_DROPOUT: "recurrent_dropout"}.get(purpose, "zoneout")

        def compute(_: Batch, scalars: Scalars) -> tuple[int, int]:
            key = noise.member_key(scalars.seed, scalars.first_member + member)
            stream = noise.stream_of(key, layer, direction, purpose)
            return noise.threshold(getattr(scalars.rates, rate)), stream

        return self.variables((member, layer, direction, purpose), 2, compute)

    def matrix(self, buffer: Buffer, member: int, layer: int = 0, direction: int = 0) -> Matrix:
        copy = direction + layer * self.task.spec.directions
        rows, row = _COUNTS[buffer.rows], buffer.row_bytes
        before = (not buffer.shared) * member * buffer.copies + copy % buffer.copies
        shape, strides = (rows, buffer.blocks * buffer.width), (row, buffer.dtype.itemsize)
        return Matrix(variable(buffer) + rows * (before * row), buffer.dtype, shape, strides)

    def parameter(self, w: Buffer, leaf: Node, member: int, layer: int, direction: int) -> Matrix:
        """Of w, or of dw."""
        buffer, start = self.described.locate(w, leaf, layer, direction)
        whole, size = self.matrix(buffer, member).cut(1, start, 0), buffer.dtype.itemsize
        return whole._replace(shape=leaf.shape, strides=(leaf.width * size, size))

    def room(self, rows: Number, width: int, dtype: DType | None = None) -> Matrix:
        """Scratch memory for the current operation."""
        dtype = dtype or self.wide
        row = width * dtype.itemsize
        fixed = row * (self.bucket.size if rows == CALL.size else constant_of(rows))
        fixed += -fixed % LINE + LINE  # a sum may read a line too far
        start = self.reserve(CALL.capacity * (row * (rows == CALL.rows)) + fixed)
        return Matrix(start, dtype, (rows, width), (row, dtype.itemsize))

    def reserve(self, nbytes: Number) -> Number:
        """The address of so much of that, in whole lines."""
        start, self.scratch[-1] = self.scratch[-1], self.scratch[-1] + nbytes
        return variable(len(self.scratch) - 1) + start

    def call(
        self, routine: Callable[[], int], items: Sequence[Words], threads: int = 1, once: bool = False
    ) -> None:
        """A routine for each item. Thread i takes items i, i + threads and so on, in order."""

        def record(recorder: Recorder) -> None:
            recorder.call(self.library.run, *self.recorded(recorder, routine(), items, threads))

        if items:
            (self.setup if once else self.commands).append(record)

    def recorded(
        self, recorder: Recorder, routine: int, items: Sequence[Words], threads: int, stride: int = 1
    ) -> list[Number]:
        """The arguments of `Library.run` for such a call. Each thread may lead `stride` threads."""
        listed = _address_of(recorder, [routine, threads, len(items), *items])
        return [
            CALL.mailbox if stride * threads > 1 else 0,
            stride,
            threads,
            self.library.each,
            listed,
            threads,
        ]

    def move(
        self, source: Matrix | None, target: Matrix, once: bool = False, **options: "Number | Words"
    ) -> None:
        """Without a source, it writes zeros. The options are those of `MoveArguments`."""
        self.moves([(source, target, options)], once)

    def moves(
        self,
        items: Sequence[tuple[Matrix | None, Matrix, Mapping[str, "Number | Words"]]],
        once: bool = False,
    ) -> None:
        """Some of one shape and type. A thread takes the same rows of each, in order."""
        arguments = [_arguments_of(source, target)._replace(**options) for source, target, options in items]
        source, target, _ = items[0]

        def record(recorder: Recorder) -> None:
            size = len(items) * math.prod(evaluated(each, self._most) for each in target.shape)
            threads = min(self.threads, division.threads_to_move(size))
            routine = runtime.move_for((source or target).dtype, target.dtype)
            listed = _address_of(recorder, [routine, threads, len(items), *arguments])
            team = CALL.mailbox if threads > 1 else 0, 1, threads
            recorder.call(self.library.run, *team, self.library.every, listed, arguments[0].size)

        (self.setup if once else self.commands).append(record)

    def python(self, work: Callable[["Run"], None], once: bool = False) -> None:
        """Array code. Only the results show a NaN."""

        def quietly(run: Run) -> None:
            with np.errstate(all="ignore"):
                work(run)

        self.has_python = True
        (self.setup if once else self.commands).append(lambda recorder: recorder.python(quietly))


def _address_of(recorder: Recorder, words: Words) -> int:
    return recorder.array(
        *(each if isinstance(each, (int, Affine)) else _address_of(recorder, each) for each in words)
    )


def _arguments_of(source: Matrix | None, target: Matrix) -> MoveArguments:
    if source and target.strides[1] != target.dtype.itemsize:
        source, target = source.transposed, target.transposed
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
        b: Builder,
        values: dict[Hashable, int],
        known: dict[Hashable, Number],
        batch: Batch,
        scalars: Scalars,
    ) -> None:
        def array_of(buffer: Buffer) -> np.ndarray:
            members, rows = 1 if buffer.shared else b.task.members, evaluated(_COUNTS[buffer.rows], values)
            shape = members, buffer.copies, rows, buffer.blocks * buffer.width
            return np.ndarray(shape, buffer.dtype, _MEMORY.from_address(every[buffer]))

        every = LazyDict[Hashable, int](
            lambda name: values[name] if name in values else evaluated(known[name], values)
        )
        self.values, self.steps = every, range(batch.steps)
        self.machine = Machine(b.described, LazyDict(array_of), batch, scalars)

    def array(self, matrix: Matrix) -> np.ndarray:
        address, *shape = (evaluated(each, self.values) for each in (matrix.address, *matrix.shape))
        return np.ndarray(shape, matrix.dtype, _MEMORY.from_address(address), 0, matrix.strides)

    def operands(self, op: Op, member: int) -> Operands:
        return self.machine.operands(op, member, self.steps)


@cached(64)
def bits_of(value: float, dtype: DType) -> tuple[int]:
    """A word that starts with this number."""
    with np.errstate(all="ignore"):
        return (int.from_bytes(dtype.type(value).tobytes(), sys.byteorder),)


def _tables(batch: Batch, _: Scalars) -> Iterable[int]:
    return map(address_of, (batch.lengths, batch.offsets, batch.callers))
