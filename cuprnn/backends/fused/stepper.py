"""One step of inference: a `Stream`'s whole stack in one launch, or a call with T = 1 layer by layer."""

import functools
from typing import Any

from cuprnn._compiler import graph, step
from cuprnn._compiler.loop import Loop
from cuprnn._compiler.pieces import Misaligned
from cuprnn._compiler.stages import View
from cuprnn.backends import parameters
from cuprnn.backends.fused.codegen import scalar
from cuprnn.backends.fused.codegen.blocks import Blocks
from cuprnn.backends.fused.codegen.cell import CellCode
from cuprnn.backends.fused.loops.interface import Storage
from cuprnn.backends.fused.plan import ceil_div, padded
from cuprnn.backends.fused.program import Program
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.structs import struct
from cuprnn.backends.interface import Memory, Rates
from cuprnn.backends.legacy import Inputs
from cuprnn.backends.memory import memory_on

_THREADS, _WIDTH, _MOST_ARGUMENT_WORDS = 128, 2, 400
# Each sequence reads the weights for itself. Past this many reads, GEMMs are faster.
_MOST_STREAM_READS, _MOST_CALL_READS = 1 << 26, 1 << 23
# step_mma.cu's tile. Each band of sequences reads the weights, and past this many bytes GEMMs are faster.
_TILE_SEQUENCES, _TILE_UNITS, _MOST_TILE_BYTES = 16, 8, 1 << 27


class _Layer:
    """Raises `Misaligned` if the kernel cannot run it."""

    def __init__(self, loop: Loop, precision: str) -> None:
        storage = Storage(loop, precision)
        derive, x = storage.lowering(storage.known, "derived"), step.x(loop.cell.inputs)
        self.blocks = blocks = Blocks(loop, storage.is_half, False)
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
        if derive.stages or storage.constants:
            raise Misaligned("it reads matrices only as they lie among the weights")
        if self.code.workload(precision, False).reductions:
            raise Misaligned("it has no layer norm, nor any other row reduction")


class StepKernel:
    """Attributes:
    obstacle: Why it cannot run the task, or `None`.
    """

    def __init__(self, program: Program) -> None:
        self._program, self._task = program, program.task
        self.obstacle: str | None = None
        try:
            self._build()
        except Misaligned as error:
            self.obstacle = str(error)

    def serves_call(self, size: int) -> bool:
        """Layer by layer and out of place it needs no barrier, unless the cell does."""
        if self.obstacle or self._has_barrier:
            return False
        tile_bytes = ceil_div(size, _TILE_SEQUENCES) * self._program.weights_bytes
        return self._reads(size) <= _MOST_CALL_READS or (self._has_mma and tile_bytes <= _MOST_TILE_BYTES)

    def stream_refusal(self, size: int) -> str | None:
        if self.obstacle is None and not self._program.gpu.limits.cooperative:
            return "it needs cooperative launch"
        if self.obstacle is None and (
            self._reads(size) > _MOST_STREAM_READS or self._blocks(1) > self._resident
        ):
            return "it is for small batches and layers"
        return self.obstacle

    def call(
        self, rates: Rates, memory: Memory, inputs: Inputs, y: int, final: list[int], exact: tuple[int, int]
    ) -> None:
        self._program.gpu.enter()
        args, stream = self._arguments(rates, memory, inputs, final), memory.stream()
        if any(exact):
            args.states.exact_first, args.states.exact_last = exact
        args.x, args.y, size = memory.address(inputs.x), y, inputs.batch.size
        if self._reads(size) <= _MOST_CALL_READS:
            kernel, blocks = self._plain_kernel, self._blocks(size)
        else:
            kernel = self._mma_kernel
            blocks = ceil_div(size, _TILE_SEQUENCES) * ceil_div(self._hidden, _TILE_UNITS)
            args.is_aligned &= not (args.x | args.weights | args.states.first[0] | final[0]) & 15
        for layer in range(self._task.spec.num_layers):
            args.first_layer, args.end_layer = layer, layer + 1
            kernel.launch(blocks, args, stream)

    def bound(self, rates: Rates, inputs: Inputs) -> Any:
        """A `Stepper` that moves `inputs.states` on in place."""
        gpu, size, layers = self._program.gpu, inputs.batch.size, self._task.spec.num_layers
        memory = memory_on(self._task.device)
        gpu.enter()
        args = self._arguments(rates, memory, inputs, list(map(memory.address, inputs.states)))
        if inputs.exact_h is not None:
            args.states.exact_first = args.states.exact_last = memory.address(inputs.exact_h)
        spare = padded(layers * size * self._task.state_sizes[0] * self._task.dtype.itemsize, 256)
        own = memory.allocate(256 + spare + 2 * size * self._operand_bytes)
        memory.array(own).fill(0)
        args.arrivals, args.spare, args.operands = (
            memory.address(own) + start for start in (0, 256, 256 + spare)
        )
        args.in_place, args.end_layer, own_noise = True, layers, args.noise
        kernel, blocks = (
            gpu.kernel(self.source, "step", _THREADS, 0, 1, True),
            min(self._blocks(size), self._resident),
        )

        def run(x: int, y: int, time: int, stream: int, _held: Any = own) -> None:
            gpu.enter()
            args.x, args.y, own_noise.first_step = x, y, time
            kernel.launch(blocks, args, stream)

        return run

    @functools.cached_property
    def _plain_kernel(self) -> Any:
        return self._program.gpu.kernel(self.source, "step", _THREADS)

    @functools.cached_property
    def _mma_kernel(self) -> Any:
        return self._program.gpu.kernel(self.mma_source, "step", _THREADS, self._shared_bytes)

    def _arguments(self, rates: Rates, memory: Memory, inputs: Inputs, final: list[int]) -> Any:
        args, address, seed = self._kind.from_buffer_copy(self._fixed), memory.address, inputs.seed
        states, args.weights, args.sequences = args.states, address(inputs.weights), inputs.batch.size
        states.first[:], states.last[:] = (
            [0 if state is None else address(state) for state in inputs.states],
            final,
        )
        if self._needs_noise:
            words = (0, seed) if isinstance(seed, int) else (address(seed), 0)
            args.noise = (*words, inputs.first_step, 0, 0, 0, 1, 1, rates.zoneout)
        return args

    def _build(self) -> None:
        task, spec, precision = self._task, self._task.spec, self._program.precision
        if task.mode != "infer" or task.mask or task.reset or any(task.learned):
            raise Misaligned("it only infers, without options")
        if precision == "float64" or spec.ensemble or spec.bidirectional:
            raise Misaligned("it has no float64, no ensembles and one direction")
        loops = [task.loop(layer) for layer in range(spec.num_layers)]
        made = {loop: _Layer(loop, precision) for loop in dict.fromkeys(loops)}
        layers = [made[loop] for loop in loops]
        first, code = layers[0], layers[0].code
        if len({layer.code.header for layer in layers}) > 1 or len(set(layers[1:])) > 1:
            raise Misaligned("its layers must do the same in their loops")
        sizes = {
            "SOURCES": max(1, len(code.sources)),
            "FEEDS": max(1, *(len(layer.feeds) for layer in layers)),
        }
        if len(layers) * sum(sizes.values()) > _MOST_ARGUMENT_WORDS:
            raise Misaligned("it has room for fewer layers")
        phases, is_h = code.phases, code.operand_is_h
        self._has_barrier = len(phases.operands) > is_h
        self._hidden, self._needs_noise = first.blocks.hidden, task.zoneout or loops[0].cell.draws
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
        self._shared_bytes, limits = 4 * sums * _THREADS // 32, self._program.gpu.limits
        self._has_mma = (
            limits.has_mma and precision != "float32" and self._shared_bytes <= limits.shared_bytes
        )
        self._kind = struct("step.cuh", STATES=len(task.state_sizes), MOST_LAYERS=len(layers), **sizes)
        args = self._kind(layers=len(layers))
        args.states.all_narrow = task.narrow_states
        for number, (layer, loop) in enumerate(zip(layers, loops, strict=True)):
            offsets = {
                p.attribute: parameters.offset_of(spec, p, number, 0) * task.dtype.itemsize
                for p in loop.parameters
            }
            args.sources[number][: len(code.sources)] = [offsets[name] for name in layer.code.sources]
            args.feed_offsets[number][: len(layer.feeds)] = [
                offsets[view.buffer] if view else 0 for view in layer.feed_views
            ]
        args.is_aligned = not any(at % 16 for own in (*args.sources, *args.feed_offsets) for at in own)
        self._fixed = bytes(args)

    def _reads(self, size: int) -> int:
        return size * self._program.weights_bytes // self._task.dtype.itemsize

    def _blocks(self, size: int) -> int:
        return ceil_div(size * ceil_div(self._hidden, _WIDTH), _THREADS // 32)

    @property
    def _resident(self) -> int:
        """Two fit on an SM even if every thread takes all the registers it may."""
        return 2 * self._program.gpu.limits.sms


step_kernel_of = functools.lru_cache(maxsize=256)(StepKernel)
