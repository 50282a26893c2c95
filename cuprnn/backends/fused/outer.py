"""Recording a layer's work outside its time loop: GEMMs, and the stages of outer.cu."""

import functools
import itertools
from typing import TYPE_CHECKING, Any

from cuprnn._compiler.graph import ROWS
from cuprnn._compiler.stages import Store, View
from cuprnn.backends.fused.codegen.stores import PER_THREAD, RUN_TIME_SIZES, SHARED_BYTES, THREADS
from cuprnn.backends.fused.frame import Binding, Frame, Place, Span
from cuprnn.backends.fused.layer import Stage, Work
from cuprnn.backends.fused.layout import Placed
from cuprnn.backends.fused.runtime.cublas import Problem, Signature
from cuprnn.backends.fused.runtime.script import SCALE_64, Number
from cuprnn.backends.fused.runtime.structs import struct

if TYPE_CHECKING:
    from cuprnn.backends.fused.program import Program

# cuBLAS does not split a batched GEMM along its depth, so beyond this each direction goes alone.
_DEEPEST_BATCHED = 4096
_BLOCKS_PER_SM = 16
_PER_TASK = {"map": PER_THREAD * THREADS, "rows": THREADS // 32, "columns": 8}  # as in stores.cuh


def bound(program: "Program", placed: Placed, work: Work, wide_dw: bool) -> list["Gemm | Stores"]:
    return [
        Stores(program, placed, each) if isinstance(each, Stage) else Gemm(program, placed, each, wide_dw)
        for each in work
    ]


class Gemm:
    """One GEMM for every member and direction."""

    def __init__(self, program: "Program", placed: Placed, store: Store, wide_dw: bool) -> None:
        (a, b), c = (store.sources[arg] for arg in store.node.args), store.target
        (m, k), n = store.node.args[0].shape, store.node.width
        if _is_transposed(c, n):
            a, b, c, m, n = b.transposed, a.transposed, c.transposed, n, m
        self._to_dw, self._to_dx = c.buffer[0] == "dw", c.buffer == "dx"  # type: ignore[index]
        transposed = _is_transposed(a, k), _is_transposed(b, n), False
        pitches: Any = tuple(view.strides[each] for view, each in zip((a, b, c), transposed, strict=True))
        self.signature = Signature(
            program.precision, *transposed[:2], pitches, wide_dw if self._to_dw else c.wide
        )
        self._gpu, self._shape = program.gpu, (m, n, k)
        self._bindings = [
            (own := placed.bindings[view.buffer])._replace(
                place=own.place.plus(Place(None, view.offset * size))
            )
            for view, size in zip((a, b, c), self.signature.itemsizes, strict=True)
        ]
        self._members, self._directions = program.task.members, program.task.spec.directions
        self._is_deep = k == ROWS and program.precision != "float32"

    def record(self, frame: Frame, span: Span) -> None:
        starts = self.starts(frame, span)
        _, directions, members = map(tuple, frame.table(self._bindings))
        goes_alone = self._to_dx or (self._is_deep and span.most_rows > _DEEPEST_BATCHED)
        if self._members == 1 and not goes_alone:
            self.record_batch(frame, span, starts, self._directions, directions)
            return
        for direction in range(self._directions):
            own = [start + direction * step for start, step in zip(starts, directions, strict=True)]
            self.record_batch(frame, span, own, self._members, members, adds=self._to_dx and direction > 0)

    def starts(self, frame: Frame, span: Span) -> list[Number]:
        return [binding.start(frame, span) for binding in self._bindings]

    def record_batch(
        self, frame: Frame, span: Span, starts: Any, count: int, strides: Any, adds: bool = False
    ) -> None:
        shape, most = (
            tuple(rows if size == ROWS else size for size in self._shape)
            for rows in (span.rows, span.most_rows)
        )
        strides, adds = strides if count > 1 else (0, 0, 0), frame.accumulate if self._to_dw else adds
        room = frame.workspace, frame.workspace_bytes
        problem = Problem(shape, most, count, tuple(starts), strides, self._to_dw, adds, *room)  # type: ignore[arg-type]
        self._gpu.gemm(self.signature).record(frame.script, problem)


def record_wave(frame: Frame, gemms: list[Gemm], spans: list[Span]) -> None:
    """The same GEMM of several layers. Those that are alike and evenly spaced make one batch."""
    starts = [gemm.starts(frame, span) for gemm, span in zip(gemms, spans, strict=True)]
    for _, alike in itertools.groupby(
        range(len(spans)), lambda i: (gemms[i].signature, spans[i].rows, spans[i].layer > 0)
    ):
        own = list(alike)
        distances = {tuple(b - a for a, b in zip(starts[i], starts[i + 1], strict=True)) for i in own[:-1]}
        if len(distances) == 1:
            gemms[own[0]].record_batch(frame, spans[own[0]], starts[own[0]], len(own), distances.pop())
        else:
            for i in own:
                gemms[i].record_batch(frame, spans[i], starts[i], 1, ())


class Stores:
    """One launch of outer.cu for every member and direction."""

    def __init__(self, program: "Program", placed: Placed, stage: Stage) -> None:
        self._gpu, self._source, self._number = program.gpu, placed.layer.source, stage.number
        self._kind = struct("outer.cu", BUFFERS=len(placed.layer.buffers))
        self._bindings = [
            placed.bindings[name] if i in stage.buffers else Binding()
            for i, name in enumerate(placed.layer.buffers)
        ]
        self._members, self._directions = program.task.members, program.task.spec.directions
        self._in_turn = stage.stores[0].target.buffer == "dx"
        self._most = max(1, _BLOCKS_PER_SM * program.gpu.limits.sms // (self._members * self._directions))
        # Its tasks: a fixed number, and so many for each row, sequence and row of partial gradients.
        self._tasks = [0.0] * (1 + len(RUN_TIME_SIZES))
        for store in stage.stores:
            kind = "map" if store.kind == "map" else "rows" if store.node.attribute else "columns"
            sizes = store.node.shape
            fixed = [size for size in sizes if not isinstance(size, str)]
            which = next((1 + RUN_TIME_SIZES.index(size) for size in sizes if isinstance(size, str)), 0)
            self._tasks[which] += functools.reduce(int.__mul__, fixed, 1) / _PER_TASK[kind]
            self._tasks[0] += 1

    def record(self, frame: Frame, span: Span) -> None:
        assert self._source is not None
        tasks, directions = self._tasks, 1 if self._in_turn else self._directions
        blocks = min(self._most, int(tasks[0] + tasks[1] * span.most_rows + tasks[2] * frame.most_size))
        for first in range(0, self._directions, directions):
            arguments = frame.script.struct(
                self._kind, buffers=frame.table(self._bindings),
                sizes=[span.rows, frame.size, frame.partial_rows],
                stage=self._number, first_direction=first, directions=directions, blocks=blocks,
                wide_gradients=frame.wide_dw, accumulate=frame.accumulate, scale=SCALE_64,
            )  # fmt: skip
            kernel = self._gpu.kernel(self._source, "outer", THREADS, SHARED_BYTES)
            kernel.record(frame.script, self._members * directions * blocks, arguments)


def _is_transposed(view: View, columns: object) -> bool:
    return view.strides[1] != 1 or (isinstance(columns, int) and view.strides[0] < columns)
