"""Launching a layer's work outside its time loop: GEMMs, and the stages of outer.cu."""

import functools
import itertools
from typing import TYPE_CHECKING

from cuprnn._compiler.graph import ROWS
from cuprnn._compiler.stages import Store, View
from cuprnn.backends.fused.codegen.stores import PER_THREAD, RUN_TIME_SIZES, SHARED_BYTES, THREADS
from cuprnn.backends.fused.frame import Frame, Place, Span
from cuprnn.backends.fused.layer import Stage, Work
from cuprnn.backends.fused.layout import Placed
from cuprnn.backends.fused.plan import padded
from cuprnn.backends.fused.runtime import gpu as gpus
from cuprnn.backends.fused.runtime.cublas import Extent, Signature
from cuprnn.backends.fused.runtime.structs import struct

if TYPE_CHECKING:
    from cuprnn.backends.fused.program import Program

# cuBLAS does not split a batched GEMM along its depth, so beyond this each direction goes alone.
_DEEPEST_BATCHED = 4096
_BLOCKS_PER_SM = 16
_PER_TASK = {"map": PER_THREAD * THREADS, "rows": THREADS // 32, "columns": 8}  # as in stores.cuh


@functools.lru_cache(maxsize=1024)
def bucket(rows: int) -> int:
    """Rounded up to one of four sizes in each octave. A GEMM has one kernel for all rows of a bucket."""
    return padded(rows, max(16, 1 << rows.bit_length() >> 3))


def bound(program: "Program", placed: Placed, work: Work, wide_dw: bool) -> list["Gemm | Stores"]:
    return [Stores(program, placed, each) if isinstance(each, Stage) else Gemm(program, placed, each, wide_dw) for each in work]


class Gemm:
    """One GEMM for every member and direction."""

    def __init__(self, program: "Program", placed: Placed, store: Store, wide_dw: bool) -> None:
        (a, b), c = (store.sources[arg] for arg in store.node.args), store.target
        (m, k), n = store.node.args[0].shape, store.node.width
        if _is_transposed(c, n):
            a, b, c, m, n = b.transposed, a.transposed, c.transposed, n, m
        self._to_dw, self._to_dx = c.buffer[0] == "dw", c.buffer == "dx"  # type: ignore[index]
        transposed = _is_transposed(a, k), _is_transposed(b, n), False
        pitches = tuple(view.strides[each] for view, each in zip((a, b, c), transposed, strict=True))
        self.signature = Signature(program.precision, *transposed[:2], pitches, wide_dw if self._to_dw else c.wide)  # type: ignore[arg-type]
        self._gpu, self._shape = program.gpu, (m, n, k)
        self._bindings = [
            (own := placed.bindings[view.buffer])._replace(place=own.place.plus(Place(None, view.offset * size)))
            for view, size in zip((a, b, c), self.signature.itemsizes, strict=True)
        ]
        self._members, self._directions = program.task.members, program.task.spec.directions
        self._is_deep = k == ROWS and program.precision != "float32"
        self._shapes = functools.lru_cache(maxsize=64)(self._shapes_for)

    @functools.cached_property
    def _gemm(self) -> gpus.Gemm:
        return self._gpu.gemm(self.signature)

    def run(self, frame: Frame, span: Span) -> None:
        at, (of_a, of_b, of_c) = frame.at, self._bindings
        a, b, c = of_a.start(frame, span), of_b.start(frame, span), of_c.start(frame, span)
        if self._members == 1 == self._directions:
            self.launch(frame, span.rows, a, b, c, 1, (0, 0, 0))
            return
        steps = at(of_a.direction), at(of_b.direction), at(of_c.direction)
        if self._members == 1 and not self._to_dx and not (self._is_deep and span.rows > _DEEPEST_BATCHED):
            self.launch(frame, span.rows, a, b, c, 2, steps)
            return
        strides = (at(of_a.member), at(of_b.member), at(of_c.member)) if self._members > 1 else (0, 0, 0)
        self.launch(frame, span.rows, a, b, c, self._members, strides)
        if self._directions > 1:
            self.launch(frame, span.rows, a + steps[0], b + steps[1], c + steps[2], self._members, strides, self._to_dx)

    def starts(self, frame: Frame, span: Span) -> list[int]:
        return [binding.start(frame, span) for binding in self._bindings]

    def launch(
        self, frame: Frame, rows: int, a: int, b: int, c: int, count: int, strides: tuple[int, int, int], adds: bool = False
    ) -> None:
        extent = Extent(*self._shapes(rows), count, strides, frame.workspace_bytes)
        scale, adds = (frame.scale, frame.accumulate) if self._to_dw else (1, adds)
        self._gemm(extent, a, b, c, scale, adds, frame.workspace, frame.stream)

    def _shapes_for(self, rows: int) -> list[tuple[int, int, int]]:
        return [tuple(count if size == ROWS else size for size in self._shape) for count in (rows, bucket(rows))]  # type: ignore[misc]


def run_wave(frame: Frame, gemms: list[Gemm], spans: list[Span]) -> None:
    """The same GEMM of several layers. Those that are alike and evenly spaced make one batch."""
    starts = [gemm.starts(frame, span) for gemm, span in zip(gemms, spans, strict=True)]
    for _, alike in itertools.groupby(range(len(spans)), lambda i: (gemms[i].signature, spans[i].rows, spans[i].layer > 0)):
        own = list(alike)
        distances = {tuple([b - a for a, b in zip(starts[i], starts[i + 1], strict=True)]) for i in own[:-1]}
        if len(distances) == 1 and min(strides := distances.pop()) > 0:
            gemms[own[0]].launch(frame, spans[own[0]].rows, *starts[own[0]], len(own), strides)  # type: ignore[arg-type, call-arg]
        else:
            for i in own:
                gemms[i].launch(frame, spans[i].rows, *starts[i], 1, (0, 0, 0))  # type: ignore[call-arg]


class Stores:
    """One launch of outer.cu for every member and direction."""

    def __init__(self, program: "Program", placed: Placed, stage: Stage) -> None:
        self._gpu, self._source, self._number = program.gpu, placed.layer.source, stage.number
        self._kind = struct("outer.cu", BUFFERS=len(placed.layer.buffers))
        self._bindings = [(index, placed.bindings[placed.layer.buffers[index]]) for index in stage.buffers]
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

    def run(self, frame: Frame, span: Span) -> None:
        args, tasks = self._kind(), self._tasks
        frame.fill_table(args.buffers, self._bindings)
        args.sizes[:] = span.rows, frame.size, frame.partial_rows
        args.blocks = blocks = min(self._most, int(tasks[0] + tasks[1] * span.rows + tasks[2] * frame.size))
        args.stage, args.directions = self._number, 1 if self._in_turn else self._directions
        args.wide_gradients, args.accumulate, args.scale = frame.wide_dw, frame.accumulate, frame.scale
        for args.first_direction in range(self._directions if self._in_turn else 1):
            self._kernel(self._members * args.directions * blocks, args, frame.stream)

    @functools.cached_property
    def _kernel(self) -> gpus.Kernel:
        assert self._source is not None
        return self._gpu.kernel(self._source, "outer", THREADS, SHARED_BYTES)


def _is_transposed(view: View, columns: object) -> bool:
    return view.strides[1] != 1 or (isinstance(columns, int) and view.strides[0] < columns)
