"""A time loop as commands: states in, matrices packed, the kernel on every share, and results out."""

import itertools
import math

import numpy as np

from cuprnn._compiler.graph import Node
from cuprnn.backends.affine import evaluated
from cuprnn.backends.commands import Recorder
from cuprnn.backends.cpu import runtime
from cuprnn.backends.cpu.builder import CALL, Builder, Matrix, Run, Words, base_of, view_of
from cuprnn.backends.cpu.division import Division, divide
from cuprnn.backends.cpu.gradients import Sums, add_up, in_float64
from cuprnn.backends.cpu.loop_nest import LoopNest, nest_for
from cuprnn.backends.cpu.native.gemm import LEAST_DOT_DEPTH, MOST_DOT_ROWS
from cuprnn.backends.cpu.native.packing import PackArguments
from cuprnn.backends.cpu.recurrence import Arguments, Recurrence, recorded, rounds
from cuprnn.backends.cpu.schedule import Gemm
from cuprnn.backends.passes.ir import Op


def lower(b: Builder, op: Op) -> None:
    nest = nest_for(b.described, op.layer)
    division = divide(nest, b.bucket, b.task, b.allowed, b.repeats)
    for ends in rounds(b, division):
        loops = [_Loop(b, op, nest, division, *each) for each in ends]
        by_matrix = zip(*(loop.packing for loop in loops), strict=True)
        packing = [item for each in by_matrix for items in each for item in items]
        threads = min(division.threads, len(loops) * division.parts * division.team)
        b.call(lambda: b.library.pack, packing, threads, once=True)
        sums = [matrix for loop in loops for each in loop.sums for matrix in each.matrices]
        shares = [share for loop in loops for share in loop.shares]
        _launch(b, nest, division, shares, sums)
        for loop in loops:
            loop.finish()


def _launch(
    b: Builder, nest: LoopNest, division: Division, shares: list[Arguments], sums: list[Matrix]
) -> None:
    """A long loop comes back to Python after each turn, for its signals, and to widen the `sums`."""
    unfinished = b.room(1, 1, np.dtype("int64"))
    turn = division.turn if division.is_long else b.bucket.most_rows + 1
    shares = [share | {"unfinished": unfinished.address, "turn": turn} for share in shares]

    def record(recorder: Recorder) -> None:
        arguments = recorded(b, recorder, runtime.kernel_for(nest), "kernel", shares, division.team)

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


class _Loop(Recurrence):
    """
    Attributes:
        packing: For each matrix, an item for `pack` for each of the loop's threads.
        shares, sums: One for each thread or team that takes some of the sequences.
    """

    def __init__(self, b: Builder, op: Op, nest: LoopNest, division: Division, *ends: int) -> None:
        super().__init__(b, op, division, [node.width for node in nest.loop.shown], *ends)
        self._nest = nest
        self._sources = self._parameters([*nest.vector_sources, *map(base_of, nest.matrices.values())])
        self.packing: list[list[Words]] = []
        self.sums: list[Sums] = []
        common = self._arguments() | self._matrices()
        self.shares = [common | self._share(part) for part in range(division.parts)]

    def finish(self) -> None:
        self.store_states()
        self.store_rows()
        if self.sums and ("dw" in self._buffers or self._nest.uses_blas):
            add_up(self._b, self.sums)
            self.sums[0].store(self._op)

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

    def _arguments(self) -> Arguments:
        division, nest = self._division, self._nest
        return {
            "dx": 0,
            **self._common(nest.purposes),
            **{("state", index): each.address for index, each in enumerate(self._states)},
            **{("source", i): self._sources[node].address for i, node in enumerate(nest.vector_sources)},
            "needs_dw": "dw" in self._buffers or nest.uses_blas,
            "map_threads": division.team if division.shares_maps else 1,
            "chunk_rows": division.chunk_rows,
        }

    def _share(self, part: int) -> Arguments:
        b, nest, division, rows = self._b, self._nest, self._division, self._division.chunk_rows
        found, has_rows = self._bounds(part)
        found["blocks"] = b.room(rows, 4, np.dtype("int64")).address
        found["adds"] = CALL.zero  # the kernel changes it
        widest = max((each.value.width for each in nest.matrix_gradients), default=0)
        found["panels"] = b.room(rows, nest.layout.padded(widest)).address
        for count, scratch in ((1, nest.vectors), (division.group, nest.step), (rows, nest.chunk)):
            found[scratch.name] = b.room(count, scratch.width).address
        if nest.is_backward:
            # Added to what dw holds already, each further chunk would be rounded at that size.
            is_apart = part or (b.described.signature.accumulate and b.bucket.most_rows > rows)
            self.sums.append(
                Sums(b, nest, None if is_apart else self._buffers.get("dw"), self._where, has_rows)
            )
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
        # Dot products add in another order, so the threads have no say in those.
        return self._b.repeats or (not takes_dots and (division.parts > 1 or uses > 1))
