"""A time loop as commands: states in, matrices packed, the kernel on every share, and results out."""

import itertools
from collections.abc import Hashable

import numpy as np

from cuprnn import _arrays
from cuprnn._compiler.graph import ROWS, Node
from cuprnn.backends.affine import Number
from cuprnn.backends.commands import Recorder
from cuprnn.backends.cpu import kernels, runtime
from cuprnn.backends.cpu.builder import (
    FIRST_STEP,
    TEAM,
    ZERO,
    B,
    Builder,
    Matrix,
    N,
    Run,
    T,
    Words,
    base_of,
    view_of,
)
from cuprnn.backends.cpu.division import Division, divide
from cuprnn.backends.cpu.gradients import Sums, add_up, in_float64
from cuprnn.backends.cpu.loop_nest import LoopNest
from cuprnn.backends.cpu.native.gemm import LEAST_DOT_DEPTH, MOST_DOT_ROWS
from cuprnn.backends.cpu.native.moves import ADD
from cuprnn.backends.cpu.native.packing import PackArguments
from cuprnn.backends.cpu.schedule import Gemm
from cuprnn.backends.passes.ir import Op, walk

Arguments = dict[Hashable, "Number | Words"]
"""A kernel's, by name. It takes those that it needs."""


def lower(b: Builder, op: Op) -> None:
    nest, task = kernels.nest_for(b.described, op.layer), b.task
    division = divide(kernels.cost_of(nest), b.bucket, task, b.allowed, b.repeats)
    b.threads, most = max(b.threads, division.threads), 0
    for first in range(0, task.members, division.members):
        if not b.repeats:  # these members work in the memory of those before
            most, b.scratch[-1] = most or b.scratch[-1], 0
        members = range(first, min(first + division.members, task.members))
        ends = itertools.product(members, range(task.spec.directions))
        loops = [_Loop(b, op, nest, division, *each) for each in ends]
        packing = [item for loop in loops for item in loop.packing]
        b.call(lambda: runtime.library_for(b.wide.itemsize).pack, packing, division.threads, once=True)
        _launch(b, nest, division, loops)
        for loop in loops:
            loop.finish()
    b.scratch[-1] = most or b.scratch[-1]


def _launch(b: Builder, nest: LoopNest, division: Division, loops: list["_Loop"]) -> None:
    """A long loop comes back to Python after each turn, for its signals."""
    shares, unfinished = [share for loop in loops for share in loop.shares], b.room(1, 1, np.dtype("int64"))
    threads = 1 if division.by_units else min(division.threads, len(shares))
    sums = [matrix for loop in loops for each in loop.sums for matrix in each.matrices]

    def record(recorder: Recorder) -> None:
        kernel = kernels.compiled(nest)
        recorder.kept.append(kernel)
        common = kernel.constants | {"unfinished": unfinished.address}
        items = [list(map((share | common).__getitem__, kernel.slots)) for share in shares]
        function, *arguments = b.recorded(recorder, kernel.address, items, threads)

        def in_turns(run: Run) -> None:
            flag, words = run.array(unfinished), list(map(run.number, arguments))
            with in_float64(list(map(run.array, sums)), division.turn * division.chunk_rows) as after_turn:
                while True:
                    flag.fill(0)
                    runtime.RUN(function)(*words)
                    if not flag.item():
                        return
                    after_turn()

        if division.is_long:
            recorder.python(in_turns)
        else:
            recorder.call(function, *arguments)

    b.commands.append(record)
    b.has_python |= division.is_long


class _Loop:
    """That of one member in one direction. Making it adds the commands that come before the kernel.

    Attributes:
        packing: The items for `pack`.
        shares, sums: One for each thread that takes some of the sequences.
    """

    def __init__(
        self, b: Builder, op: Op, nest: LoopNest, division: Division, member: int, direction: int
    ) -> None:
        self._b, self._op, self._nest, self._division = b, op, nest, division
        self._member, self._direction, self._where = member, direction, (member, op.layer, direction)
        self._buffers = {
            role: each for own in walk([op]) for role, each in (*own.reads.items(), *own.writes.items())
        }
        self._rows = self._row_matrices()
        self._states = [self._started(index) for index in range(len(b.task.state_sizes))]
        self._sources = self._parameters([*nest.vector_sources, *map(base_of, nest.matrices.values())])
        self.packing: list[Words] = []
        common = self._common() | self._matrices()
        bounds = (
            b.variables(division, 4 * division.parts, division.shares)
            if division.is_cut
            else [0, B, division.group, 1]
        )
        self.shares: list[Arguments] = []
        self.sums: list[Sums] = []
        for part in range(division.parts):
            first, stop, group, has_rows = bounds[4 * part : 4 * part + 4]
            # The kernel changes these three. A word that has a variable is written anew in each call.
            own: Arguments = {
                "sequence": first + ZERO,
                "done": ZERO,
                "adds": ZERO,
                "stop": stop,
                "group": group,
            }
            if nest.is_backward:
                self.sums.append(
                    Sums(b, nest, None if part else self._buffers.get("dw"), self._where, has_rows)
                )
                own |= self.sums[-1].arguments
            self.shares.append(common | own | self._scratch())

    def finish(self) -> None:
        b, op = self._b, self._op
        for index, state in enumerate(self._states):
            for last in filter(
                None, map(self._matrix, [("last", index), ("last", "exact")][: 1 if index else 2])
            ):
                if last != state:
                    b.move(state, last, callers=b.callers, to_positions=1)
        if "whole" in op.reads:
            b.python(self._cut_off)
        if b.task.mode == "trace":
            shown = [
                self._rows["y"],
                *(self._rows["shown", index] for index in range(len(self._nest.loop.shown) - 1)),
            ]
            b.python(
                lambda run: run.machine.traced[self._member].append(
                    [run.array(each).copy() for each in shown]
                )
            )
        if self._direction and "dx" in self._buffers:
            b.move(self._rows["dx"], self._matrix("dx"), combine=ADD)
        if "dw" in self._buffers or (self.sums and self._nest.uses_blas):
            add_up(b, self.sums, self._division.threads)
            self.sums[0].store(op)

    def _matrix(self, role: Hashable) -> Matrix | None:
        return self._b.matrix(self._buffers[role], *self._where) if role in self._buffers else None

    def _row_matrices(self) -> dict[Hashable, Matrix]:
        b, width = self._b, self._b.task.state_sizes[0]
        found = {
            role: b.matrix(each, *self._where)
            for role, each in self._buffers.items()
            if each.rows == ROWS and each.home != "chip"
        }
        if "y" not in found:
            found["y"] = b.room(N, b.task.spec.directions * width)
            b.move(None, found["y"].cut(1, self._direction * width, width))
        found["y"] = found["y"].cut(1, self._direction * width, width)
        if self._direction and "dx" in found:
            found["dx"] = b.room(N, self._buffers["dx"].width)
        return found | {
            ("shown", index): b.room(N, node.width) for index, node in enumerate(self._nest.loop.shown[1:])
        }

    def _started(self, index: int) -> Matrix:
        """A state or its gradient, which the kernel moves on in place."""
        b, first, state = self._b, self._matrix(("first", index)), self._matrix(("last", index))
        if not (state and state.dtype == b.wide and b.bucket.in_order):
            state = b.room(B, b.task.state_sizes[index])
        exact = None if index else self._matrix(("first", "exact"))
        b.move(first, state, callers=b.callers, from_positions=1, exact=exact.address if exact else 0)
        return state

    def _cut_off(self, run: Run) -> None:
        """A truncated gradient reaches the initial states only of sequences that lie within its window."""
        own = run.operands(self._op, self._member)
        for role in (role for role in self._op.writes if role[0] == "last"):  # type: ignore[index]
            own.write(role, _arrays.keep_where(own.read("whole"), own.read(role)))

    def _parameters(self, nodes: list[Node]) -> dict[Node, Matrix]:
        """What a cell does to its parameters, beyond what the kernel can, is left to NumPy."""
        b = self._b
        derived = {node: b.room(*node.shape) for node in dict.fromkeys(nodes) if node.op != "input"}

        def derive(run: Run) -> None:
            values = run.operands(self._op, self._member).evaluate(derived, self._direction)
            for room, value in zip(derived.values(), values, strict=True):
                run.array(room)[...] = value

        if derived:
            b.python(derive, once=True)
        return {
            node: derived.get(node) or b.parameter(self._buffers["w"], node, *self._where) for node in nodes
        }

    def _common(self) -> Arguments:
        b, division, nest = self._b, self._division, self._nest
        found: Arguments = {
            "dx": 0,
            **{role: each.address for role, each in self._rows.items()},
            **{("state", index): each.address for index, each in enumerate(self._states)},
            **{("source", i): self._sources[node].address for i, node in enumerate(nest.vector_sources)},
            "lengths": b.lengths, "offsets": b.offsets, "callers": b.callers, "steps": T, "size": B,
            "backwards": (b.task.spec.reverse or self._direction > 0) != nest.is_backward,
            "first_step": FIRST_STEP,
            "needs_dw": "dw" in self._buffers or nest.uses_blas,
            "team": TEAM,
            "gemm_shares": division.threads if division.by_units else 1,
            "chunk_rows": division.chunk_rows,
            "turn": division.turn if division.is_long else b.bucket.most_rows + 1,
        }
        if b.task.recurrent_dropout:
            found["dropout_scale"] = b.real(
                "dropout_scale", lambda scalars: 1 / (1 - scalars.rates.recurrent_dropout)
            )
        if b.task.zoneout:
            found["zoneout"] = b.real("zoneout", lambda scalars: scalars.rates.zoneout)
        for purpose in nest.purposes:
            found["threshold", purpose], found["stream", purpose] = b.draws(*self._where, purpose)
        return found

    def _scratch(self) -> Arguments:
        nest, rows = self._nest, self._division.chunk_rows
        widest = max((each.value.width for each in nest.matrix_gradients), default=0)
        shapes = {
            "vectors": (1, nest.vectors.width),
            "step": (self._division.group, nest.step.width),
            "chunk": (rows, nest.chunk.width),
            "panels": (rows, nest.layout.padded(widest)),
        }
        found: Arguments = {name: self._b.room(*shape).address for name, shape in shapes.items()}
        return found | {"spans": self._b.room(rows, 4, np.dtype("int64")).address}

    def _matrices(self) -> Arguments:
        """Each thread packs the panels that it would take of a GEMM."""
        layout, threads, found = self._nest.layout, self._division.threads, Arguments()
        for index, (name, value) in enumerate(self._nest.matrices.items()):
            matrix, (depth, width) = view_of(value, self._sources[base_of(value)]), value.shape
            room = found["matrix", index] = self._b.room(depth, layout.padded(width)).address
            whole = PackArguments(matrix.address, *matrix.strides, depth, width, room)
            found["unpacked", index] = 0 if self._pays_to_pack(name, matrix) else whole
            edges = [
                layout.padded(width) // layout.lanes * i // threads * layout.lanes for i in range(threads + 1)
            ]
            for start, stop in () if found["unpacked", index] else itertools.pairwise(edges):
                source, target = matrix.cut(1, start, 0).address, room + start * depth * layout.itemsize
                self.packing.append(
                    whole._replace(source=source, columns=min(stop, width) - start, target=target)
                )
        return found

    def _pays_to_pack(self, name: Node, matrix: Matrix) -> bool:
        """Otherwise a GEMM packs it in strips, or not at all."""
        nest, division, bucket = self._nest, self._division, self._b.bucket
        if self._b.repeats or division.parts > 1:
            return True
        if (
            bucket.most_rows <= MOST_DOT_ROWS
            and name.shape[0] >= LEAST_DOT_DEPTH
            and matrix.strides[0] == matrix.dtype.itemsize
        ):
            return False
        in_step, in_chunk = (
            sum(isinstance(each, Gemm) and each.matrix is name for each in body)
            for body in (nest.loop_body, nest.ahead + nest.behind)
        )
        return (
            in_step * bucket.steps * -(-bucket.size // division.group)
            + in_chunk * -(-bucket.most_rows // division.chunk_rows)
            > 1
        )
