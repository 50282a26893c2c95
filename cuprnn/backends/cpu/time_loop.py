"""A time loop as commands: states in, matrices packed, the kernel on every share, and results out."""

import itertools
import math
from collections.abc import Hashable

import numpy as np

from cuprnn import _arrays
from cuprnn._compiler.graph import ROWS, Name, Node, kind_of
from cuprnn.backends.affine import Number, evaluated
from cuprnn.backends.commands import Recorder
from cuprnn.backends.cpu import runtime
from cuprnn.backends.cpu.builder import CALL, Builder, Matrix, Run, Words, base_of, view_of
from cuprnn.backends.cpu.division import Division, divide
from cuprnn.backends.cpu.gradients import Sums, add_up, in_float64
from cuprnn.backends.cpu.loop_nest import LoopNest, nest_for
from cuprnn.backends.cpu.native.gemm import LEAST_DOT_DEPTH, MOST_DOT_ROWS
from cuprnn.backends.cpu.native.moves import ADD
from cuprnn.backends.cpu.native.packing import PackArguments
from cuprnn.backends.cpu.native.sharing import MAILBOX_BYTES
from cuprnn.backends.cpu.schedule import Gemm
from cuprnn.backends.passes.ir import Op, shown_roles, walk

Arguments = dict[Hashable, "Number | Words"]
"""A kernel's, by name. It takes those that it needs."""


def lower(b: Builder, op: Op) -> None:
    nest, task = nest_for(b.described, op.layer), b.task
    division = divide(nest, b.bucket, task, b.allowed, b.repeats)
    b.threads = max(b.threads, division.threads)
    most: Number = 0
    for first in range(0, task.members, division.members):
        if not b.repeats:  # these members work in the memory of those before
            most, b.scratch[-1] = most or b.scratch[-1], 0
        members = range(first, min(first + division.members, task.members))
        ends = itertools.product(members, range(task.spec.directions))
        loops = [_Loop(b, op, nest, division, *each, place) for place, each in enumerate(ends)]
        by_matrix = zip(*(loop.packing for loop in loops), strict=True)
        packing = [item for each in by_matrix for items in each for item in items]
        threads = min(division.threads, len(loops) * division.parts * division.team)
        b.call(lambda: b.library.pack, packing, threads, once=True)
        _launch(b, nest, division, loops)
        for loop in loops:
            loop.finish()
    b.scratch[-1] = most or b.scratch[-1]


def _launch(b: Builder, nest: LoopNest, division: Division, loops: list["_Loop"]) -> None:
    """A long loop comes back to Python after each turn, for its signals."""
    shares, unfinished = [share for loop in loops for share in loop.shares], b.room(1, 1, np.dtype("int64"))
    threads = min(division.threads, len(shares))
    sums = [matrix for loop in loops for each in loop.sums for matrix in each.matrices]

    def record(recorder: Recorder) -> None:
        kernel = runtime.kernel_for(nest)
        recorder.kept.append(kernel)
        common = kernel.constants | {"unfinished": unfinished.address}
        items = [list(map((share | common).__getitem__, kernel.slots)) for share in shares]
        arguments = b.recorded(recorder, kernel.address, items, threads, division.team)

        def in_turns(run: Run) -> None:
            flag, words = run.array(unfinished), [evaluated(each, run.values) for each in arguments]
            with in_float64(list(map(run.array, sums)), division.turn * division.chunk_rows) as after_turn:
                while True:
                    flag.fill(0)
                    runtime.RUN(b.library.run)(*words)
                    if not flag.item():
                        return
                    after_turn()

        if division.is_long:
            recorder.python(in_turns)
        else:
            recorder.call(b.library.run, *arguments)

    b.commands.append(record)
    b.has_python |= division.is_long


class _Loop:
    """That of one member in one direction. Making it adds the commands that come before the kernel.

    Args:
        place: Among the loops that run at once.

    Attributes:
        packing: For each matrix, an item for `pack` for each of the loop's threads.
        shares, sums: One for each thread that takes some of the sequences.
    """

    def __init__(
        self, b: Builder, op: Op, nest: LoopNest, division: Division, member: int, direction: int, place: int
    ) -> None:
        self._b, self._op, self._nest, self._division = b, op, nest, division
        self._member, self._direction, self._where = member, direction, (member, op.layer, direction)
        self._buffers = {
            role: it for each in walk([op]) for role, it in {**each.reads, **each.writes}.items()
        }
        self._rows = self._row_matrices()
        self._states = [self._started(index) for index in range(len(b.task.state_sizes))]
        self._sources = self._parameters([*nest.vector_sources, *map(base_of, nest.matrices.values())])
        self.packing: list[list[Words]] = []
        self.sums: list[Sums] = []
        common = self._common() | self._matrices()
        self.shares = [common | self._share(part, place) for part in range(division.parts)]

    def finish(self) -> None:
        b, op = self._b, self._op
        states: dict[int | str, Matrix] = dict([*enumerate(self._states), ("exact", self._states[0])])
        for index, state in states.items():
            if (last := self._matrix(("last", index))) and last != state:
                b.move(state, last, callers=b.callers, to_positions=1)
        if "whole" in op.reads:
            b.python(self._cut_off)
        if b.task.mode == "trace":
            b.python(self._trace)
        if self._direction and (dx := self._matrix("dx")):
            b.move(self._rows["dx"], dx, combine=ADD)
        if self.sums and ("dw" in self._buffers or self._nest.uses_blas):
            add_up(b, self.sums)
            self.sums[0].store(op)

    def _matrix(self, role: Name) -> Matrix | None:
        return self._b.matrix(self._buffers[role], *self._where) if role in self._buffers else None

    def _row_matrices(self) -> dict[Name, Matrix]:
        b, shown = self._b, self._nest.loop.shown
        stored = {role: it for role, it in self._buffers.items() if it.rows == ROWS and it.home != "chip"}
        found = {role: b.matrix(each, *self._where) for role, each in stored.items()}
        for role, node in zip(shown_roles(len(shown) - 1), shown, strict=True):
            both = found.get(role) or b.room(CALL.rows, b.task.spec.directions * node.width)
            found[role] = both.cut(1, self._direction * node.width, node.width)
            if role not in stored and self._nest.is_backward:
                b.move(None, found[role])
        if self._direction and "dx" in found:
            found["dx"] = b.room(CALL.rows, stored["dx"].width)
        return found

    def _started(self, index: int) -> Matrix:
        """A state or its gradient, which the kernel moves on in place."""
        b, first, state = self._b, self._matrix(("first", index)), self._matrix(("last", index))
        if not (state and state.dtype == b.wide and b.bucket.in_order):
            state = b.room(CALL.size, b.task.state_sizes[index])
        exact = None if index else self._matrix(("first", "exact"))
        b.move(first, state, callers=b.callers, from_positions=1, exact=exact.address if exact else 0)
        return state

    def _cut_off(self, run: Run) -> None:
        """A truncated gradient reaches the initial states only of sequences that lie within its window."""
        own = run.operands(self._op, self._member)
        for role in (role for role in self._op.writes if kind_of(role) == "last"):
            own.write(role, _arrays.keep_where(own.read("whole"), own.read(role)))

    def _trace(self, run: Run) -> None:
        roles = shown_roles(len(self._nest.loop.shown) - 1)
        run.machine.traced[self._member].append([run.array(self._rows[role]).copy() for role in roles])

    def _parameters(self, nodes: list[Node]) -> dict[Node, Matrix]:
        """What a cell does to its parameters, beyond what the kernel can, is left to NumPy."""
        b, w = self._b, self._buffers["w"]
        derived = {node: b.room(*node.shape) for node in dict.fromkeys(nodes) if node.op != "input"}

        def derive(run: Run) -> None:
            values = run.operands(self._op, self._member).evaluate(derived, self._direction)
            for room, value in zip(derived.values(), values, strict=True):
                run.array(room)[...] = value

        if derived:
            b.python(derive, once=True)
        return {node: derived.get(node) or b.parameter(w, node, *self._where) for node in nodes}

    def _common(self) -> Arguments:
        b, division, nest = self._b, self._division, self._nest
        found: Arguments = {
            "dx": 0,
            **{role: each.address for role, each in self._rows.items()},
            **{("state", index): each.address for index, each in enumerate(self._states)},
            **{("source", i): self._sources[node].address for i, node in enumerate(nest.vector_sources)},
            **dict(zip(("lengths", "offsets", "callers"), (b.lengths, b.offsets, b.callers), strict=True)),
            "backwards": (b.task.spec.reverse or self._direction > 0) != nest.is_backward,
            "needs_dw": "dw" in self._buffers or nest.uses_blas,
            "threads": division.team,
            "map_threads": division.team if division.shares_maps else 1,
            "chunk_rows": division.chunk_rows,
            "turn": division.turn if division.is_long else b.bucket.most_rows + 1,
        }
        found.update(CALL._asdict().items())
        if b.task.recurrent_dropout:
            found["dropout_scale"] = b.real("kept", lambda scalars: 1 / (1 - scalars.rates.recurrent_dropout))
        if b.task.zoneout:
            found["zoneout"] = b.real("zoneout", lambda scalars: scalars.rates.zoneout)
        for purpose in nest.purposes:
            found["threshold", purpose], found["stream", purpose] = b.draws(*self._where, purpose)
        return found

    def _share(self, part: int, place: int) -> Arguments:
        b, nest, division, rows = self._b, self._nest, self._division, self._division.chunk_rows
        bounds: list[Number] = [0, CALL.size, division.group, 1]
        if division.is_cut:
            bounds = b.variables(division, 4 * division.parts, division.shares)
        first, stop, group, has_rows = bounds[4 * part : 4 * part + 4]
        found: Arguments = {
            "mailbox": CALL.mailbox + (place * division.parts + part) * division.team * MAILBOX_BYTES,
            "stop": stop,
            "group": group,
            "blocks": b.room(rows, 4, np.dtype("int64")).address,
        }
        found |= {
            "sequence": first + CALL.zero,
            "done": CALL.zero,
            "adds": CALL.zero,
        }  # the kernel changes these
        widest = max((each.value.width for each in nest.matrix_gradients), default=0)
        found["panels"] = b.room(rows, nest.layout.padded(widest)).address
        for count, scratch in ((1, nest.vectors), (division.group, nest.step), (rows, nest.chunk)):
            found[scratch.name] = b.room(count, scratch.width).address
        if nest.is_backward:
            self.sums.append(Sums(b, nest, None if part else self._buffers.get("dw"), self._where, has_rows))
            found |= self.sums[-1].arguments
        return found

    def _matrices(self) -> Arguments:
        """Each thread packs the panels that it would take of a GEMM."""
        layout, threads, found = self._nest.layout, self._division.parts * self._division.team, Arguments()
        for index, (name, value) in enumerate(self._nest.matrices.items()):
            matrix, (depth, width) = view_of(value, self._sources[base_of(value)]), value.shape
            room = found["matrix", index] = self._b.room(depth, layout.padded(width)).address
            whole = PackArguments(matrix.address, *matrix.strides, depth, width, room)
            found["unpacked", index] = 0 if self._pays_to_pack(name, matrix) else whole
            edges = (-(-width // layout.lanes) * i // threads * layout.lanes for i in range(threads + 1))
            self.packing.append([])
            for start, stop in () if found["unpacked", index] else itertools.pairwise(edges):
                own = whole._replace(source=matrix.cut(1, start, 0).address, columns=min(stop, width) - start)
                self.packing[-1].append(own._replace(target=room + start * depth * layout.itemsize))
        return found

    def _pays_to_pack(self, name: Node, matrix: Matrix) -> bool:
        """Otherwise a GEMM packs it in strips, or not at all."""
        nest, division, bucket = self._nest, self._division, self._b.bucket
        steps = bucket.steps * math.ceil(bucket.size / division.group)
        chunks = math.ceil(bucket.most_rows / division.chunk_rows)
        uses = sum(steps for each in nest.loop_body if isinstance(each, Gemm) and each.matrix is name)
        uses += sum(chunks for each in (*nest.ahead, *nest.behind) if each.matrix is name)
        suits_dots = name.shape[0] >= LEAST_DOT_DEPTH and matrix.strides[0] == matrix.dtype.itemsize
        takes_dots = suits_dots and bucket.most_rows <= MOST_DOT_ROWS
        return self._b.repeats or division.parts > 1 or (uses > 1 and not takes_dots)
