"""The tiled time loop, for steps that are large GEMMs. It has the persistent loop's cell and tape."""

import functools
import itertools
from typing import TYPE_CHECKING

from cuprnn.backends.fused.codegen import tiled as codegen
from cuprnn.backends.fused.frame import Binding, Frame, Span
from cuprnn.backends.fused.loops.persistent import PREPARE_THREADS, Persistent, prepare_blocks
from cuprnn.backends.fused.plan import LINE, Product, TiledPlan, padded
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.script import Number
from cuprnn.backends.fused.runtime.structs import struct

if TYPE_CHECKING:
    from cuprnn.backends.fused.layer import Layer
    from cuprnn.backends.fused.layout import Placed
    from cuprnn.backends.fused.program import Program


@functools.lru_cache(maxsize=256)
def products_of(layer: "Layer", backward: bool, masked: bool, may_take_x: bool) -> tuple[Product, ...]:
    """The ways in which this loop can compute a step, if any."""
    time_loop = layer.time_loop
    assert isinstance(time_loop, Persistent)
    workload, code = time_loop.workload(backward, masked), time_loop.codes[backward]
    if (
        workload.gemms != 1
        or workload.reductions
        or code.blocks.scalars
        or workload.precision not in codegen.MMA_TYPES
    ):
        return ()
    blocks = code.blocks
    written = len(blocks.gradient_slots) if backward else 1 + len(blocks.saved) + len(blocks.operand_slots)
    plain = Product(workload, 0, workload.accumulator_blocks, bool(codegen.operand_slots(code)), written)
    feeds = layer.feeds_inside if may_take_x and not backward else None
    return (
        (plain, plain._replace(inputs=padded(feeds.depth), blocks=len(feeds.columns))) if feeds else (plain,)
    )


class TiledLaunch:
    """A `Launch` of one layer."""

    def __init__(
        self, program: "Program", placed: "Placed", plan: TiledPlan, size: int, masked: bool, dense: bool
    ) -> None:
        self.plan, (product, tile, _) = plan, plan
        time_loop, workload, limits = placed.layer.time_loop, product.workload, program.gpu.limits
        assert isinstance(time_loop, Persistent)
        self._program, self._placed, self._code = program, placed, time_loop.codes[workload.backward]
        self._feeds = placed.layer.feeds_inside if product.inputs else None
        self.sources = [self._source(masked, dense and not masked)]

        directions, self._bands = program.task.spec.directions, tile.bands(size)
        tiles = directions * self._bands * tile.column_tiles(product)
        self._blocks = min(limits.resident_blocks(tile.cluster), 2 * tiles)  # two steps can overlap
        vectors = len(time_loop.blocks.gradient_vectors) if workload.backward else 0
        self.partial_rows = self._bands * 4 * tile.team_groups
        self.partial_bytes = self.partial_rows * vectors * workload.pitch * 4
        scratch = self._scratch()
        sizes = (padded(directions * each, 256) for each in (self.partial_bytes, *scratch.values()))
        *starts, self.scratch_bytes = itertools.accumulate(sizes)
        self._starts = dict(zip(scratch, starts, strict=True))
        self._prepare_blocks = prepare_blocks(scratch["matrix"], limits)

    def record(self, frame: Frame, spans: list[Span], wave: Number, is_first: bool) -> None:
        task, placed, tile, at = self._program.task, self._placed, self.plan.tile, frame.at
        directions, names = range(task.spec.directions), self._code.sources
        own = ("y", "slots", "spent", "derived", self._feeds and self._feeds.matrix.buffer)
        bindings = [placed.bindings.get(name, Binding()) for name in own]
        counts = {
            "STATES": len(task.state_sizes),
            "DIRECTIONS": len(directions),
            "SOURCES": max(1, len(names)),
        }
        arguments = frame.script.struct(
            struct("tiled/tiles.cuh", **counts),
            batch=frame.batch,
            noise=frame.noise,
            states=frame.states,
            reversed=task.spec.reverse,
            layer=placed.number,
            bands=self._bands,
            cached=tile.cached_sixteenths(self.plan.product, self._bands, len(directions)),
            weights=frame.bases["weights"],
            x=at(placed.bindings["x"].place),
            flags=frame.flags,
            partials=frame.scratch,
            strands=[tuple(at(each.place) + d * at(each.direction) for each in bindings) for d in directions],
            sources=[[placed.offset_from_home(name, d) for name in names] for d in directions],
            **{name: frame.scratch + start for name, start in self._starts.items()},
        )
        gpu, (source,) = self._program.gpu, self.sources
        gpu.kernel(source, "prepare", PREPARE_THREADS).record(frame.script, self._prepare_blocks, arguments)
        time_loop = gpu.kernel(source, "time_loop", tile.threads, gpu.limits.shared_bytes, tile.cluster, True)
        time_loop.record(frame.script, self._blocks, arguments)

    def _source(self, masked: bool, dense: bool) -> Source:
        (product, tile, _), task, precision = self.plan, self._program.task, self._program.precision
        slots = codegen.operand_slots(self._code) if product.on_tape else []
        header = codegen.header(self._code, precision, tile.units, self._feeds, slots, dense)
        own = {"mask": masked, "restart": task.reset, "dense": dense, "directions": task.spec.directions}
        settings = tile.settings(product, self._program.gpu.limits) | own
        return Source.of("tiled.cu", {**settings, "precision": precision}, header)

    def _scratch(self) -> dict[str, int]:
        """Each direction's bytes of these fields of the arguments."""
        product, tile, _ = self.plan
        rows, units = self._bands * tile.rows, tile.column_tiles(product) * tile.units
        return {
            "maps": 128,
            "counters": self._bands * 128,
            "vectors": product.workload.held * units * 4,
            "matrix": tile.matrix_bytes(product),
            "operands": 0 if product.on_tape else 2 * rows * product.operand_chunks * LINE,
            "parked": rows * product.workload.carried * units * 4,
        }
