"""One step of inference: a `Stream`'s whole stack in one launch, or a call with T = 1 layer by layer."""

from collections.abc import Callable
from typing import Any

from cuprnn._cache import cached
from cuprnn._compiler import graph, step
from cuprnn._compiler.graph import Name
from cuprnn._compiler.loop import Loop
from cuprnn._compiler.pieces import Misaligned
from cuprnn._compiler.stages import View
from cuprnn.backends.affine import Number
from cuprnn.backends.fused.codegen import scalar
from cuprnn.backends.fused.codegen.blocks import Blocks
from cuprnn.backends.fused.codegen.cell import CellCode
from cuprnn.backends.fused.loops.interface import Arrays
from cuprnn.backends.fused.plan import ceil_div, padded
from cuprnn.backends.fused.planner import Planner
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.launches import Kernel, KernelLaunch, Launch
from cuprnn.backends.fused.runtime.structs import struct

Fields = tuple[Any, ...]
Address = Callable[[int, Name], Number]
"""Of a layer's parameter."""

_THREADS, _WIDTH, _MOST_ARGUMENT_WORDS = 128, 2, 400
# Each sequence reads the weights for itself. Past this many reads, GEMMs are faster.
_MOST_STREAM_READS, _MOST_CALL_READS = 1 << 26, 1 << 23
# step_mma.cu's tile. Each row tile reads the weights, and past this many bytes GEMMs are faster.
_TILE_SEQUENCES, _TILE_UNITS, _MOST_TILE_BYTES = 16, 8, 1 << 27


class _Layer:
    """Raises `Misaligned` if the kernel cannot run it."""

    def __init__(self, loop: Loop, precision: str) -> None:
        arrays = Arrays(loop, precision)
        derive, x = arrays.lowering(arrays.known, "derived"), step.x(loop.cell.inputs)
        self.blocks = blocks = Blocks(loop, arrays.is_half, False)
        self.code = CellCode(blocks, False, derive)
        self.feeds: list[list[int]] = []  # the fields of a `MatrixBlock`
        self.feed_views: list[View | None] = []
        for leaf, value in loop.feeds.items():
            for start, stop in blocks.cutter.spans(leaf):
                part = graph.cut(value, start, stop)
                if value.op == "matmul" and value.args[0] is x:
                    view = derive.factor(value.args[1]).moved(1, start)
                    self.feeds.append([0, view.offset, *view.strides, x.width, stop - start])
                elif part is x or (part.op == "slice" and part.args[0] is x):
                    view = None
                    self.feeds.append([0, 0 if part is x else part.attribute[1], 0, 0, 0, stop - start])
                else:
                    raise Misaligned("it takes x only as it is, or times a matrix")
                self.feed_views.append(view)
        if derive.stages or arrays.constants:
            raise Misaligned("it reads matrices only as they lie among the weights")
        if self.code.workload(precision, False).reductions:
            raise Misaligned("it has no layer norm, nor any other row reduction")


class StepKernel:
    """
    Attributes:
        obstacle: Why it cannot run the task, or `None`.
    """

    def __init__(self, planner: Planner) -> None:
        self._planner, self._task = planner, planner.task
        self.obstacle: str | None = None
        try:
            self._build()
        except Misaligned as error:
            self.obstacle = str(error)

    def serves_call(self, size: int) -> bool:
        """Layer by layer and out of place it needs no barrier, unless the cell does."""
        if self.obstacle or self._has_barrier:
            return False
        tile_bytes = ceil_div(size, _TILE_SEQUENCES) * self._planner.weights_bytes
        return self._reads(size) <= _MOST_CALL_READS or (self._has_mma and tile_bytes <= _MOST_TILE_BYTES)

    def stream_refusal(self, size: int) -> str | None:
        if self.obstacle:
            return self.obstacle
        if not self._planner.gpu.limits.cooperative:
            return "it needs cooperative launch"
        if self._reads(size) > _MOST_STREAM_READS or self._blocks(1) > self._resident:
            return "it is for small batches and layers"
        return None

    def launches(
        self,
        size: int,
        x: Number,
        y: Number,
        states: Fields,
        noise: Fields,
        address: Address,
        alignment: Callable[..., int],
    ) -> list[Launch]:
        """For a call that it serves. `states` and `noise` are the fields of the structs of those names."""
        fields = self._fields(size, x, y, states, noise, address)
        kernel, blocks = Kernel(self.source, "step", _THREADS), self._blocks(size)
        if self._reads(size) > _MOST_CALL_READS:
            kernel = Kernel(self.mma_source, "step", _THREADS, self._shared_bytes)
            blocks = ceil_div(size, _TILE_SEQUENCES) * ceil_div(self._hidden, _TILE_UNITS)
            matrices = (each for name in ("sources", "feed_offsets") for own in fields[name] for each in own)
            fields["is_aligned"] = alignment(x, states[0][0], states[1][0], *matrices) == 16
        layers = ({"first_layer": number, "end_layer": number + 1} for number in range(len(self._layers)))
        return [KernelLaunch(kernel, blocks, self._kind, fields | own) for own in layers]

    def stream_bytes(self, size: int) -> int:
        """What `in_place` needs, as zeros."""
        return 256 + self._spare_bytes(size) + 2 * size * self._operand_bytes

    def in_place(
        self, size: int, x: Number, y: Number, states: Fields, noise: Fields, address: Address, own: int
    ) -> KernelLaunch:
        """All layers in one launch, which moves the states on where they lie."""
        fields = self._fields(size, x, y, states, noise, address)
        fields |= {"in_place": True, "end_layer": len(self._layers)}
        fields |= {"arrivals": own, "spare": own + 256, "operands": own + 256 + self._spare_bytes(size)}
        kernel = Kernel(self.source, "step", _THREADS, cooperative=True)
        return KernelLaunch(kernel, min(self._blocks(size), self._resident), self._kind, fields)

    def _fields(
        self, size: int, x: Number, y: Number, states: Fields, noise: Fields, address: Address
    ) -> dict[str, Any]:
        """The weights' home is at address 0."""
        layers = list(enumerate(self._layers))
        return {
            "x": x,
            "y": y,
            "states": states,
            "noise": noise,
            "sequences": size,
            "layers": len(layers),
            "sources": [[address(number, name) for name in own.code.sources] for number, own in layers],
            "feed_offsets": [
                [address(number, view.buffer) if view else 0 for view in own.feed_views]
                for number, own in layers
            ],
        }

    def _spare_bytes(self, size: int) -> int:
        return padded(len(self._layers) * size * self._task.state_sizes[0] * self._task.dtype.itemsize, 256)

    def _build(self) -> None:
        task, spec, precision = self._task, self._task.spec, self._planner.precision
        if task.needs_scan or task.outputs:
            raise Misaligned("it takes only matrices, and gives only y")
        if task.mode != "infer" or task.mask or task.reset or any(task.learned):
            raise Misaligned("it only infers, without options")
        if precision == "float64" or spec.ensemble or spec.bidirectional:
            raise Misaligned("it has no float64, no ensembles and one direction")
        loops = [task.loop(layer) for layer in range(spec.num_layers)]
        made = {loop: _Layer(loop, precision) for loop in dict.fromkeys(loops)}
        layers = self._layers = [made[loop] for loop in loops]
        first, code = layers[0], layers[0].code
        if len({layer.code.header for layer in layers}) > 1 or len(set(layers[1:])) > 1:
            raise Misaligned("its layers must do the same in their loops")
        most_feeds = max(len(layer.feeds) for layer in layers)
        sizes = {"SOURCES": max(1, len(code.sources)), "FEEDS": max(1, most_feeds)}
        if len(layers) * sum(sizes.values()) > _MOST_ARGUMENT_WORDS:
            raise Misaligned("it has room for fewer layers")
        phases, is_h = code.phases, code.operand_is_h
        self._has_barrier = len(phases.operands) > is_h
        self._hidden = first.blocks.hidden
        self._operand_bytes = max(1, phases.operand_blocks) * padded(self._hidden) * task.dtype.itemsize
        header = [
            *scalar.constants(INPUTS=spec.input_size, FEEDS=sizes["FEEDS"], OPERAND_IS_H=is_h),
            *scalar.table("MatrixBlock", "first_feed", first.feeds),
            *scalar.table("MatrixBlock", "later_feed", layers[-1].feeds if len(layers) > 1 else []),
            code.header,
        ]
        settings: dict[str, int | str] = {
            "precision": "float32" if task.tf32 else precision,
            "width": _WIDTH,
            "most_layers": len(layers),
        }
        self.source = Source.of("step.cu", settings, "\n".join(header))
        self.mma_source = Source.of("step_mma.cu", settings | {"precision": precision}, self.source.generated)
        sums = (sizes["FEEDS"] + max(1, phases.accumulator_blocks)) * _TILE_SEQUENCES * _TILE_UNITS
        self._shared_bytes, limits = 4 * sums * _THREADS // 32, self._planner.gpu.limits
        fits = self._shared_bytes <= limits.shared_bytes
        self._has_mma = limits.has_mma and precision != "float32" and fits
        self._kind = struct("step.cuh", STATES=len(task.state_sizes), MOST_LAYERS=len(layers), **sizes)

    def _reads(self, size: int) -> int:
        return size * self._planner.weights_bytes // self._task.dtype.itemsize

    def _blocks(self, size: int) -> int:
        return ceil_div(size * ceil_div(self._hidden, _WIDTH), _THREADS // 32)

    @property
    def _resident(self) -> int:
        """Two fit on an SM even if every thread takes all the registers it may."""
        return 2 * self._planner.gpu.limits.sms


step_kernel_of = cached()(StepKernel)
