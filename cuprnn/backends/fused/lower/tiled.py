"""The tiled time loop's launches, for steps that are large GEMMs. It has the persistent loop's tape."""

from collections.abc import Sequence

from cuprnn.backends.fused.codegen import tiled as codegen
from cuprnn.backends.fused.lower.persistent import PREPARE_THREADS, prepare_blocks
from cuprnn.backends.fused.lower.scope import Binding, Site
from cuprnn.backends.fused.plan import LINE, TiledPlan
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.launches import Kernel, KernelLaunch, Launch
from cuprnn.backends.fused.runtime.structs import struct


class TiledLaunches:
    """The `LoopLaunches` of one layer."""

    def __init__(self, site: Site, plan: TiledPlan) -> None:
        self.plan, (product, tile, _), scope = plan, plan, site.scope
        time_loop, workload = site.layer.persistent, product.workload
        self._scope, self._code = scope, time_loop.codes[workload.backward]
        self._feeds = site.layer.feeds_inside if product.inputs else None
        self._row_tiles, directions = tile.row_tiles(scope.shape.size), scope.task.spec.directions
        self.partial_rows = self._row_tiles * 4 * tile.team_groups
        vectors = len(time_loop.blocks.gradient_vectors) if workload.backward else 0
        partial_bytes = self.partial_rows * vectors * workload.pitch * 4
        rows, units = self._row_tiles * tile.rows, tile.column_tiles(product) * tile.units
        sizes = {
            "partials": partial_bytes,
            "maps": 128,
            "counters": self._row_tiles * 128,
            "vectors": workload.held * units * 4,
            "matrix": tile.matrix_bytes(product),
            "operands": 0 if product.on_tape else 2 * rows * product.operand_chunks * LINE,
            "parked": rows * workload.carried * units * 4,
        }
        self._scratch = {
            name: scope.scratch(f"{name}_l{site.number}", directions * each) for name, each in sizes.items()
        }
        self.partials = Binding(self._scratch["partials"], partial_bytes)

    def describe(self) -> str:
        return "the tiled loop on wgmma" + ", with the input GEMM inside it" * bool(self._feeds)

    def launches(self, sites: Sequence[Site], is_first: bool) -> list[Launch]:
        (site,) = sites
        product, tile, _ = self.plan
        scope = self._scope
        limits = self._scope.limits
        directions, names = range(scope.task.spec.directions), self._code.sources
        own = ["y", "slots", "dslots", "derived", *([self._feeds.matrix.buffer] if self._feeds else [])]
        fields = self._scratch | {
            "batch": scope.batch,
            "noise": scope.noise,
            "states": site.states,
            "reversed": scope.task.spec.reverse,
            "layer": site.number,
            "row_tiles": self._row_tiles,
            "cached": tile.cached_sixteenths(product, self._row_tiles, len(directions)),
            "x": site["x"].address if self._feeds else 0,
            "flags": site["flags"].address,
            "chains": [
                tuple(site[name].address + site[name].direction * d for name in own) for d in directions
            ],
            "sources": [[site.source(name, d) for name in names] for d in directions],
        }
        counts = {"STATES": len(scope.task.states), "SOURCES": max(1, len(names))}
        source, arguments = self._source(), struct("tiled/tiles.cuh", DIRECTIONS=len(directions), **counts)
        tiles = len(directions) * self._row_tiles * tile.column_tiles(product)
        blocks = min(limits.resident_blocks(tile.cluster), 2 * tiles)  # two steps can overlap
        prepare = Kernel(source, "prepare", PREPARE_THREADS)
        time_loop = Kernel(source, "time_loop", tile.threads, limits.shared_bytes, tile.cluster, True)
        return [
            KernelLaunch(prepare, prepare_blocks(tile.matrix_bytes(product), limits), arguments, fields),
            KernelLaunch(time_loop, blocks, arguments, fields),
        ]

    def _source(self) -> Source:
        (product, tile, _), scope, precision = self.plan, self._scope, self._scope.planner.precision
        slots = codegen.operand_slots(self._code) if product.on_tape else []
        dense = not (scope.shape.ragged or scope.is_masked)
        header = codegen.header(self._code, precision, tile.units, self._feeds, slots, dense)
        own = {"mask": scope.is_masked, "restart": scope.task.reset, "dense": dense}
        settings = tile.settings(product, scope.limits) | own | {"directions": scope.task.spec.directions}
        return Source.of("tiled.cu", {**settings, "precision": precision}, header)
