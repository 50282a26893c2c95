"""`Launch`: a kernel's arguments and scratch memory, for one layer on one batch.

Python is slow beside a small layer, so all that can be worked out once is. Each word of the arguments is a
fixed offset from a base, and a call only looks up the few bases.
"""

import collections
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from cuprnn._compiler import step
from cuprnn._compiler.graph import Node
from cuprnn.backends import noise, parameters
from cuprnn.backends.batch import Batch
from cuprnn.backends.cpu import sources
from cuprnn.backends.cpu.division import divide
from cuprnn.backends.cpu.kernels import Kernel
from cuprnn.backends.cpu.native.gemm import LEAST_DOT_DEPTH, MOST_DOT_ROWS
from cuprnn.backends.cpu.native.library import AddArguments
from cuprnn.backends.cpu.native.packing import PackArguments
from cuprnn.backends.cpu.program import Backward
from cuprnn.backends.cpu.runtime import Scratch, Threads, address_of
from cuprnn.backends.cpu.schedule import Gemm
from cuprnn.backends.interface import Task
from cuprnn.backends.outer import evaluator_of
from cuprnn.backends.problem import Problem
from cuprnn.backends.target import LINE

Bases = dict[Hashable, Any]
"""Arrays and ints. What each direction has for itself is under (its name, the direction)."""

_SHARED = ("x", "live", "rates", "team", "needs_dw", "first_step", "callers")


class Word(NamedTuple):
    base: Hashable
    offset: int = 0


def _number(value: int) -> Word:
    return Word(None, value)


class Launch:
    """Args:
        threads: The most that it may use.
        into_dw: Whether a matrix's gradient may be made right in dw.
        repeats: Whether it will be `run` again and again, each time whole, on the same packed weights.

    Attributes:
        nbytes: Of scratch memory.
        places: For each share, where each of its arguments points.
    """

    def __init__(
        self, kernel: Kernel, task: Task, layer: int, batch: Batch, threads: int, into_dw: bool, repeats: bool
    ) -> None:
        self.kernel, self._task, self._layer, self._batch = kernel, task, layer, batch
        self._program, self._itemsize, spec = kernel.program, kernel.program.form.itemsize, task.spec
        is_backward = isinstance(kernel.program, Backward)
        backwards = (is_backward, not is_backward) if spec.bidirectional else (spec.reverse != is_backward,)
        self.division = divide(kernel.cost, batch, backwards, threads, repeats)
        self._length = max(share.length for share in self.division.shares)
        self._first_spans = [
            share.spans(0, self._length if repeats else self.division.turn) for share in self.division.shares
        ]
        self._derived: dict[Node, None] = {}

        # Scratch starts with the words: the kernel's table, what `pack` takes, and what `add_up` does.
        self._table_size = len(self.division.shares) * len(kernel.slots)
        packing = len(PackArguments._fields) * spec.directions * len(self._program.matrices)
        additions = (len(self.division.shares) - spec.directions) * len(self._program.matrix_gradients)
        self._additions_at = 8 * (self._table_size + 2 + packing) if additions else None
        self.nbytes = 0
        self._room(8 * (self._table_size + 4 + packing + len(AddArguments._fields) * additions))
        packs, self._packs_first, common = self._packing(repeats)
        self.places, fresh = [], set(range(spec.directions))
        for share, spans in zip(self.division.shares, self._first_spans, strict=True):
            direction = share.direction
            own = self._own(direction, into_dw and direction in fresh)
            own |= {"spans": _number(address_of(spans)), "span_count": _number(len(spans))}
            self.places.append(self._common(direction) | common[direction] | own)
            fresh.discard(direction)
        words = (
            [
                places.get(name) or Word(name if name in _SHARED else (name, share.direction))
                for places, share in zip(self.places, self.division.shares, strict=True)
                for name in kernel.slots
            ]
            + packs
            + (self._additions(additions) if additions else [])
        )
        self._bases = list(dict.fromkeys(word.base for word in words))
        self._has_rates = bool(kernel.purposes) or "rates" in self._bases
        self._base_of = np.array([self._bases.index(word.base) for word in words])
        self._offsets = np.array([word.offset for word in words], np.int64)

    @property
    def is_plain(self) -> bool:
        """Whether it needs nothing but x, y, the states and the weights."""
        return not (self._program.uses_blas or self._derived or self._has_rates)

    def bases_of(self, problem: Problem) -> Bases:
        """All but the arrays that a layer takes and gives."""
        bases: Bases = {
            "weights": problem.w.flat,
            "live": problem.mask,
            "first_step": int(problem.first_step),
        }
        if problem.restart is not None:
            bases["restart"] = np.ascontiguousarray(problem.restart)
        if self._derived:
            self._derive(problem, bases)
        if self._has_rates:
            self._add_noise(problem, bases)
        return bases

    def start(self, bases: Bases, memory: Scratch, threads: Threads) -> None:
        """Write the arguments, and pack the weights as they are now. `bases` must outlive the runs."""
        bases[None], bases["scratch"], bases["team"] = 0, memory.address, threads.team
        values = [
            each if isinstance(each, int) else address_of(each)
            for each in map(bases.__getitem__, self._bases)
        ]
        np.add(np.array(values, np.int64)[self._base_of], self._offsets, memory.words[: len(self._offsets)])
        if self._packs_first:
            threads.run(
                self.kernel.library.pack, memory.address + 8 * self._table_size, self.division.threads
            )

    def run_through(self, bases: Bases) -> None:
        with (
            Scratch.of(self.nbytes) as memory,
            Threads(self.kernel.library, self.division.threads) as threads,
        ):
            self.start(bases, memory, threads)
            for _ in self.turns(memory, threads):
                pass

    def turns(self, memory: Scratch, threads: Threads) -> Iterator[bool]:
        """Run the kernel a few hundredths of a second at a time. Each turn says whether another follows."""
        turn = self.division.turn
        for done in range(0, self._length, turn):
            if done:
                tables = [share.spans(done, turn) for share in self.division.shares]
                self.column(memory, "spans")[:] = list(map(address_of, tables))
                self.column(memory, "span_count")[:] = list(map(len, tables))
                self.column(memory, "adds")[:] = 1
            self.run(memory, threads)
            yield done + turn < self._length

    def run(self, memory: Scratch, threads: Threads) -> None:
        threads.run(self.kernel.address, memory.address, len(self.places), self.division.by_units)

    def add_up(self, memory: Scratch, threads: Threads) -> None:
        """Add the matrices' gradients of each direction's later shares to those of its first."""
        if self._additions_at:
            threads.run(
                self.kernel.library.add_up, memory.address + self._additions_at, self.division.threads
            )

    def column(self, memory: Scratch, name: Hashable) -> np.ndarray:
        """That argument of every share, to be written."""
        slots = self.kernel.slots
        return (
            memory.words[slots.index(name) : self._table_size : len(slots)] if name in slots else np.empty(0)
        )

    def _room(self, nbytes: int) -> Word:
        place = Word("scratch", self.nbytes)
        self.nbytes += nbytes + -nbytes % LINE + LINE  # a sum may read a line too far
        return place

    def _room_for_panels(self, matrix: Node) -> Word:
        return self._room(matrix.shape[0] * self._program.form.padded(matrix.width) * self._itemsize)

    def _source(self, node: Node, direction: int, base: str = "weights") -> Word:
        if node.op == "input":
            return Word(
                base, parameters.offset_of(self._task.spec, node, self._layer, direction) * self._itemsize
            )
        self._derived[node] = None
        return Word((node, direction))

    def _packing(self, repeats: bool) -> tuple[list[Word], int, list[dict[Hashable, Word]]]:
        """The arguments of `pack`, how many matrices it takes, and each direction's places for them.

        The others are left to their GEMMs.
        """
        program, division, directions = self._program, self.division, self._task.spec.directions
        late = set() if repeats or len(division.shares) > directions else self._hardly_used()
        entries = sorted(
            (matrix in late, direction, index)
            for direction in range(directions)
            for index, matrix in enumerate(program.matrices)
        )
        first = sum(not is_late for is_late, _, _ in entries)
        words, values = [_number(division.threads), _number(first)], list(program.matrices.values())
        places: list[dict[Hashable, Word]] = [{} for _ in range(directions)]
        for is_late, direction, index in entries:
            matrix, view = values[index], sources.view_of(values[index])
            assert isinstance(view.buffer, Node)
            base, offset = self._source(view.buffer, direction)
            target = places[direction]["matrix", index] = self._room_for_panels(matrix)
            entry = Word("scratch", 8 * (self._table_size + len(words)))
            places[direction]["unpacked", index] = entry if is_late else _number(0)
            numbers = (*(stride * self._itemsize for stride in view.strides), *matrix.shape)
            words += [Word(base, offset + view.offset * self._itemsize), *map(_number, numbers), target]
        return words, first, places

    def _additions(self, count: int) -> list[Word]:
        """The arguments of `add_up`."""
        words, form = [_number(self.division.threads), _number(count)], self._program.form
        for index, (_, _, value) in enumerate(self._program.matrix_gradients):
            lines, targets = value.shape[0] * form.padded(value.width) // form.lanes, dict[int, Word]()
            for share, places in zip(self.division.shares, self.places, strict=True):
                own = places["dmatrix", index]
                if (target := targets.setdefault(share.direction, own)) is not own:
                    words += AddArguments(target, own, _number(lines))
        return words

    def _hardly_used(self) -> set[Node]:
        """The matrices for which a packed copy does not pay. A GEMM packs them in strips, or not at all."""
        program, rows = self._program, self._batch.rows
        uses: collections.Counter[Node] = collections.Counter()
        for gemm in (*program.ahead, *program.behind):
            uses[gemm.matrix] += -(-rows // self.division.chunk_rows)
        for each in program.loop_body:
            if isinstance(each, Gemm):
                uses[each.matrix] += self._length
        return {
            matrix
            for matrix, value in program.matrices.items()
            if uses[matrix] == 1
            or (
                rows <= MOST_DOT_ROWS
                and value.shape[0] >= LEAST_DOT_DEPTH
                and sources.view_of(value).strides[0] == 1
            )
        }

    def _common(self, direction: int) -> dict[Hashable, Word]:
        division, widths = self.division, self._task.state_sizes
        numbers = {"gemm_shares": division.gemm_shares, "chunk_rows": division.chunk_rows}
        found = {
            name: _number(value) for name, value in (self.kernel.constants | numbers | {"adds": 0}).items()
        }
        found |= {name: Word(name, direction * widths[0] * self._itemsize) for name in ("y", "dy")}
        found["restart"] = Word("restart", direction * self._batch.rows)
        for index, width in enumerate(widths):
            found["state", index] = Word(
                ("state", index), direction * self._batch.size * width * self._itemsize
            )
        for index, node in enumerate(self._program.vector_sources):
            found["source", index] = self._source(node, direction)
        return found

    def _own(self, direction: int, into_dw: bool) -> dict[Hashable, Word]:
        program, division = self._program, self.division
        widest = max((each.value.width for each in program.matrix_gradients), default=0)
        found: dict[Hashable, Word] = {
            "vectors": self._room(program.vectors.width * self._itemsize),
            "step": self._room(division.group * program.step.width * self._itemsize),
            "chunk": self._room(division.chunk_rows * program.chunk.width * self._itemsize),
            "panels": self._room(division.chunk_rows * program.form.padded(widest) * self._itemsize),
            "dvectors": self._room(8 * program.dvectors_width),
        }
        for index, (_, _, value) in enumerate(program.matrix_gradients):
            is_direct = into_dw and value in program.whole_gradients
            found["dmatrix", index] = (
                self._source(value, direction, "dw") if is_direct else self._room_for_panels(value)
            )
        return found

    def _derive(self, problem: Problem, bases: Bases) -> None:
        evaluator = evaluator_of(tuple(self._derived), "cpu", self._task.wide_dtype)
        for direction in range(self._task.spec.directions):
            views = parameter_views(problem.w, evaluator.leaves, self._layer, direction)
            for node, value in zip(self._derived, evaluator(views), strict=True):
                bases[node, direction] = np.ascontiguousarray(value)

    def _add_noise(self, problem: Problem, bases: Bases) -> None:
        rates = problem.rates
        bases["rates"] = np.array([1 / (1 - rates.recurrent_dropout), rates.zoneout], self._task.wide_dtype)
        bases["callers"] = problem.batch.callers
        for purpose in self.kernel.purposes:
            rate = rates.recurrent_dropout if purpose == step.RECURRENT_DROPOUT else rates.zoneout
            for direction in range(self._task.spec.directions):
                stream = noise.stream_of(problem.key, self._layer, direction, purpose)
                bases[("stream", purpose), direction] = np.asarray(stream).item()
                bases[("threshold", purpose), direction] = noise.threshold(rate)


launch_of = functools.lru_cache(maxsize=64)(Launch)


def parameter_views(w: Any, leaves: list[Node], layer: int, direction: int) -> dict[Node, np.ndarray]:
    return {leaf: parameters.view_of(w.spec, w.flat, leaf, layer, direction) for leaf in leaves}
