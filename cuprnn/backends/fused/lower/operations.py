"""`Lowering`: which launches each kind of operation becomes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from cuprnn.backends.fused.lower import grouped, moves, outer, seal
from cuprnn.backends.fused.lower.persistent import PersistentLaunches
from cuprnn.backends.fused.lower.scan import ScanLaunches
from cuprnn.backends.fused.lower.scope import STEPS, WAVE, Extent, LoopLaunches, Scope, Site
from cuprnn.backends.fused.lower.tiled import TiledLaunches
from cuprnn.backends.fused.runtime.launches import Launch
from cuprnn.backends.fused.step import step_kernel_of
from cuprnn.backends.passes.ir import LOOPS, MOVES, SCANS, Op
from cuprnn.backends.passes.rewrites.wavefront import chunks_of

# Of the GEMMs that stand together around a time loop. dx comes last, so that the next layer finds it in L2.
_GEMMS = ("input_gemm", "recurrent_gemm", "dw_gemm", "dx_gemm", "dh_gemm")


class Lowering:
    """It takes a pass's operations in their order."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._is_backward = scope, scope.signature.backward
        self._derived: set[int] = set()

    def each(self, ops: Iterable[Op]) -> Iterator[tuple[list[Op], list[Launch]]]:
        """Operations with their launches. Of a wavefront, those are only what comes before its first wave."""
        scope = self._scope
        for _, together in itertools.groupby(ops, _sharing_launches):
            own = list(together)
            sites = [Site(scope, op, scope.whole) for op in own]
            if own[0].kind == "wavefront":
                yield own, [*self._derive(Site(scope, op, scope.whole) for op in own[0].inner)]
            else:
                yield own, [*self._derive(sites), *self._launches(sites, True)]
        if "seal" in scope.described.arguments:
            yield [Op("seal")], [seal.launch(scope)]

    def wave(self, op: Op, started: int, ending: int, last_rows: int, is_first: bool) -> list[Launch]:
        """Of a wavefront, for one of `waves`. `last_rows` is the most that the layer which ends can have."""
        scope, size = self._scope, self._scope.shape.size
        chunks, extents = chunks_of(scope.described, op.chunk, STEPS, WAVE, started, ending), {}
        for layer, (first, steps) in chunks.items():
            most_rows = steps * size if isinstance(steps, int) else last_rows
            extents[layer] = Extent(first, steps, first * size, steps * size, most_rows)
        if not scope.loops:
            loops = sorted((each for each in op.inner if each.kind in LOOPS), key=lambda each: each.layer)
            every = [Site(scope, each, scope.whole) for each in loops]
            plan = scope.planner.wave_plan(self._is_backward, scope.is_masked, size)
            scope.loops |= {site.number: PersistentLaunches(site, plan, every) for site in every}
        sites = [Site(scope, each, extents[each.layer]) for each in op.inner if each.layer in extents]
        stages = (list(own) for _, own in itertools.groupby(sites, lambda site: site.op.kind))
        scope.is_in_wave = True
        launches = [launch for own in stages for launch in self._launches(own, is_first)]
        scope.is_in_wave = False
        return launches

    def _launches(self, sites: list[Site], is_first: bool) -> Iterator[Launch]:
        scope, site, kind = self._scope, sites[0], sites[0].op.kind
        if kind in MOVES:
            yield from (launch for each in sites for launch in moves.move(each))
        elif kind in ("join", "truncate", "append", "detach"):
            yield from getattr(moves, kind)(site)
        elif kind == "one_launch":
            yield from self._step(site)
        elif kind in SCANS:
            yield from ScanLaunches(site).launches()
        elif kind in LOOPS:
            if site.number not in scope.loops:
                scope.loops[site.number] = self._loop(site)
            loops = [each for each in sites if each.op.kind in LOOPS]
            yield from scope.loops[site.number].launches(loops, is_first)
            yield from self._gemms([*sites[1:], *[site] * (self._is_backward and bool(site.op.inner))])
        else:
            yield from self._gemms(sites)

    def _derive(self, sites: Iterable[Site]) -> Iterator[Launch]:
        """What a layer needs of its parameters alone comes before its first operation. The tape keeps it."""
        schedule, trains = self._scope.schedule, self._scope.task.mode == "train"
        for site in sites if self._scope.planner.layers else ():
            if site.op.kind in ("learned", "input_gemm", "time_loop") and site.number not in self._derived:
                self._derived.add(site.number)
                yield from outer.launches([site], "derive")
                if not schedule.is_unpadded and (trains or site.number not in schedule.inside):
                    yield from outer.launches([site], "pads")

    def _loop(self, site: Site) -> LoopLaunches:
        planner, schedule, is_inside = self._scope.planner, self._scope.schedule, bool(site.op.inner)
        problem = site.number, self._is_backward, self._scope.is_masked, schedule.shape.size
        dense = not schedule.shape.ragged
        if not schedule.is_unpadded and (tiled := planner.tiled_plan(*problem, dense, is_inside)):
            return TiledLaunches(site, tiled)
        if is_inside:
            plan = planner.inside_plan(*problem, schedule.is_unpadded)
        else:
            plan = (planner.one_step_plan if schedule.shape.one_step else planner.plan)(*problem)
        assert plan is not None
        return PersistentLaunches(site, plan)

    def _gemms(self, sites: Sequence[Site]) -> Iterator[Launch]:
        """Those of grouped.cu share a launch. A time loop among them has summed the matrices' gradients."""
        scope, is_unpadded = self._scope, self._scope.schedule.is_unpadded
        by_kind = {kind: [site for site in sites if site.op.kind == kind] for kind in _GEMMS}
        jobs, later = list[grouped.Job](), list[grouped.Job]()
        summing = [site for site in sites if site.op.kind in LOOPS and site.op.inner]
        for site in summing:
            loop = scope.loops[site.number]
            assert isinstance(loop, PersistentLaunches)
            gemms = site.layer.gemms_for("dw_gemm")
            jobs += [grouped.job_of(site, gemm, loop.summed(gemm)) for gemm in gemms]
        for kind, own in by_kind.items() if is_unpadded else ():
            for site in own:
                found = [grouped.job_of(site, gemm) for gemm in site.layer.gemms_for(kind)]
                count = 1 if kind == "dh_gemm" else len(found)  # each of those adds to the one before
                jobs, later = jobs + found[:count], later + found[count:]
        for own_jobs in (jobs, *([job] for job in later)):
            yield from grouped.launches(scope, own_jobs)
        work = [("dw_rest", summing + by_kind["dw_gemm"] * is_unpadded)]
        if not is_unpadded:
            work += [("feed", by_kind["input_gemm"]), ("dw", by_kind["dw_gemm"]), ("dx", by_kind["dx_gemm"])]
        yield from (launch for name, own in work for launch in outer.launches(own, name))

    def _step(self, site: Site) -> list[Launch]:
        scope = self._scope
        inner = [Site(self._scope, op, site.extent) for op in site.op.inner if op.kind in LOOPS]
        x, y = Site(scope, site.op.inner[0], site.extent)["x"].address, inner[-1]["y"].address
        return step_kernel_of(scope.planner).launches(
            scope.shape.size, x, y, site.states, scope.noise,
            lambda number, name: inner[number][name].address, scope.alignment,
        )  # fmt: skip


def _sharing_launches(op: Op) -> object:
    """A key that neighbours have in common if they are lowered together."""
    is_gemm = op.kind in _GEMMS or op.kind == "time_loop_backward"
    return op.layer if is_gemm else id(op)
