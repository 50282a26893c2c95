"""The launch of the staged time loop."""

from collections.abc import Sequence

from cuprnn._compiler.graph import Name, kind_of
from cuprnn.backends.fused.codegen.stores import SHARED_BYTES, THREADS
from cuprnn.backends.fused.loops.staged import Staged
from cuprnn.backends.fused.lower.scope import Binding, Site, table_of
from cuprnn.backends.fused.plan import STAGED_ROWS, ceil_div, padded
from cuprnn.backends.fused.runtime.launches import Clear, Kernel, KernelLaunch, Launch
from cuprnn.backends.fused.runtime.structs import struct
from cuprnn.backends.passes.place import CAPACITY

_ELEMENTS_PER_BLOCK = 512  # a tile of its GEMM


class StagedLaunches:
    """The `LoopLaunches` of one layer."""

    def __init__(self, site: Site) -> None:
        scope, task, time_loop = site.scope, site.scope.task, site.layer.time_loop
        assert isinstance(time_loop, Staged)
        backward = scope.signature.backward
        limits = scope.limits
        size = scope.shape.size
        self._scope = scope
        self._code = time_loop.codes[backward, scope.is_masked]
        self._chains = scope.planner.chains
        useful = ceil_div(padded(size, STAGED_ROWS) * time_loop.widest, _ELEMENTS_PER_BLOCK)
        self._blocks = max(1, min(useful, limits.sms // self._chains)) if limits.cooperative else 1
        self.partial_rows = size
        partial_bytes = size * time_loop.partial_width * site.layer.arrays.itemsize(True) if backward else 0
        self._arrivals = padded(self._chains * partial_bytes, 256)
        self._cleared = self._arrivals + padded(8 * self._chains, 256)
        start = scope.scratch(f"partials_l{site.number}", self._cleared)
        self.partials = Binding(start, partial_bytes, task.spec.directions * partial_bytes)

    def describe(self) -> str:
        obstacle = self._scope.planner.obstacle
        return f"stage by stage in one kernel, and not in the persistent loop, since {obstacle}"

    def launches(self, sites: Sequence[Site], is_first: bool) -> list[Launch]:
        (site,), scope, task = sites, self._scope, self._scope.task
        found: list[Launch] = [Clear(self.partials.address, self._cleared)]

        def bound(name: Name) -> Binding:
            if name == "y" and "y" not in site.roles:  # there is no dy, but this loop reads one
                pitch = padded(task.state_sizes[0]) * task.dtype.itemsize
                member = CAPACITY * (task.spec.directions * pitch)
                zeros = scope.scratch(f"dy_l{site.number}", member * task.members)
                found.append(Clear(zeros, member * task.members))
                return Binding(zeros, pitch, member)
            if kind_of(name) in ("old", "new"):
                return site["state", name[1]]
            return self.partials if kind_of(name) == "dvector" else site[name]

        fields = {
            "batch": scope.batch,
            "noise": scope.noise,
            "states": site.states,
            "buffers": table_of(list(map(bound, self._code.buffers))),
            "directions": task.spec.directions,
            "reversed": task.spec.reverse,
            "layer": site.number,
            "blocks": self._blocks,
            "arrivals": self.partials.address + self._arrivals,
        }
        kernel = Kernel(self._code.source, "time_loop", THREADS, SHARED_BYTES, 1, self._blocks > 1)
        arguments = struct("staged.cu", STATES=len(task.states), BUFFERS=len(self._code.buffers))
        return [*found, KernelLaunch(kernel, self._chains * self._blocks, arguments, fields)]
