"""The launches of a scan: its levels before the time loop, the loop, and its levels after."""

from collections.abc import Iterator

import numpy as np

from cuprnn._compiler.graph import ROWS, SEQUENCES, Name, Shape, kind_of
from cuprnn.backends.fused.lower import outer
from cuprnn.backends.fused.lower.scope import ROW_COUNT, SIZE, Binding, Site, table_of
from cuprnn.backends.fused.plan import ceil_div, padded
from cuprnn.backends.fused.runtime.launches import SCALE_64, Clear, GemmForm, Kernel, KernelLaunch, Launch
from cuprnn.backends.fused.runtime.structs import struct
from cuprnn.backends.fused.scans.outer import THREADS, Gemm, Stage
from cuprnn.backends.nests import gemms
from cuprnn.backends.passes import place
from cuprnn.backends.passes.ir import Buffer

_BLOCKS_PER_SM = 16


class ScanLaunches:
    """Of one layer's `scan` or `scan_backward`."""

    def __init__(self, site: Site) -> None:
        scope, task = site.scope, site.scope.task
        self._site, self._scope, self._planner = site, scope, scope.planner
        gradients: list[Name] = ["dx", "dw", *(("dgiven", each.name) for each in task.given)]
        unwanted = frozenset(each for each in gradients if each not in site.roles)
        self._code = scope.planner.scan_pass(
            site.number, scope.signature.backward, scope.is_masked, scope.shape.size, unwanted
        )
        self._loop, self._setting = self._code.loop, self._code.loop.arrays.setting
        self._taped = scope.planner.scan_tape(site.number)[0]
        scope.summary = (
            f"a scan with {self._loop.summary}; not the persistent loop, since {self._planner.obstacle}"
        )
        self._bindings: dict[Name, Binding] = {}

    def launches(self) -> Iterator[Launch]:
        loop, chains = self._loop, self._planner.chains
        yield from self._outside(self._code.before)
        fields = self._fields(loop.buffers)
        if loop.kernel.cooperative:
            fields["arrivals"] = self._scope.scratch(
                f"arrivals_l{self._site.number}", padded(8 * chains, 256)
            )
            yield Clear(fields["arrivals"], 8 * chains)  # type: ignore[arg-type]
        blocks = chains * loop.blocks * (self._scope.shape.size if loop.by_sequence else 1)
        yield KernelLaunch(loop.kernel, blocks, self._struct(len(loop.buffers)), fields)
        yield from self._outside(self._code.after)

    def _outside(self, work: list[Stage | Gemm]) -> Iterator[Launch]:
        for each in work:
            yield from self._stage(each) if isinstance(each, Stage) else self._gemm(each)

    def _stage(self, stage: Stage) -> Iterator[Launch]:
        scope, code, members = self._scope, self._code, self._scope.task.members
        per_row, per_sequence, others = stage.threads
        threads = per_row * scope.shape.most_rows + per_sequence * scope.shape.size + others
        blocks = max(
            1, min(ceil_div(threads, THREADS), _BLOCKS_PER_SM * scope.limits.sms // self._planner.chains)
        )
        count = self._setting.directions
        directions = 1 if stage.writes_dx else count
        fields = self._fields(stage.buffers) | {
            "stage": stage.number,
            "blocks": blocks,
            "directions": directions,
        }
        if scope.signature.backward:
            signature = scope.signature
            fields |= {
                "wide_gradients": signature.wide_dw,
                "accumulate": signature.accumulate,
                "scale": SCALE_64,
            }
        assert code.source is not None
        for first in range(0, count, directions):
            own = fields | {"first_direction": first}
            yield KernelLaunch(
                Kernel(code.source, "outer", THREADS),
                members * directions * blocks,
                self._struct(code.outer_buffers),
                own,
            )

    def _gemm(self, gemm: Gemm) -> Iterator[Launch]:
        """One batch takes the groups, or the members if those are more."""
        scope, task, form, itemsize = (
            self._scope,
            self._scope.task,
            gemm.node.attribute,
            self._setting.itemsize,
        )
        starred, groups, inner, n = gemms.sizes_of(gemm.node)
        rows, most_rows = {ROWS: (ROW_COUNT, scope.shape.most_rows), SEQUENCES: (SIZE, scope.shape.size)}.get(
            starred[0], (1, 1)
        )
        height = self._width(tuple(starred))
        shape, most = (
            (inner, n, each * height) if form == "tn" else (each * height, n, inner)
            for each in (rows, most_rows)
        )
        if form == "tn":
            pitches, steps = (groups * inner, groups * n, n), (inner, n, inner * n)
        else:
            pitches, steps = (groups * inner, inner if form == "nt" else n, groups * n), (inner, inner * n, n)
        own = GemmForm(self._setting.gemm_precision, form == "tn", form == "nt", pitches, False)
        starts, of_direction, of_member = table_of(list(map(self._binding, gemm.buffers)))
        batches = [
            (task.spec.directions, of_direction),
            (task.members, of_member),
            (groups, [n * itemsize for n in steps]),
        ]
        (count, strides), *others = sorted(batches[1:], key=lambda each: -each[0]) + batches[:1]
        for index in np.ndindex(*(each[0] for each in others)):
            moved = [
                sum((own[side] * i for i, (_, own) in zip(index, others, strict=True)), at)
                for side, at in enumerate(starts)
            ]
            yield from outer.gemm_launches(
                scope, own, shape, most, moved, count, strides, is_deep=form == "tn"
            )

    def _fields(self, buffers: list[Name]) -> dict[str, object]:
        scope, task = self._scope, self._scope.task
        return {
            "batch": scope.batch,
            "noise": scope.noise,
            "states": self._site.states if buffers is self._loop.buffers else (),
            "buffers": table_of(list(map(self._binding, buffers))),
            "sizes": [task.sizes[name] for name in self._setting.sizes],
            "rows": ROW_COUNT,
            "chains": self._planner.chains,
            "directions": task.spec.directions,
            "reversed": task.spec.reverse,
            "layer": self._site.number,
        }

    def _struct(self, buffers: int) -> type:
        sizes = {
            "STATES": self._setting.states,
            "BUFFERS": max(1, buffers),
            "SIZES": max(1, len(self._setting.sizes)),
        }
        return struct("scan/io.cuh", **sizes)

    def _binding(self, name: Name) -> Binding:
        return self._bindings.get(name) or self._bindings.setdefault(name, self._bound(name))

    def _bound(self, name: Name) -> Binding:
        site, scope, kind, task = self._site, self._scope, kind_of(name), self._scope.task
        if name in self._loop.arrays.workspace:
            shape, count = self._loop.arrays.workspace[name]
            rows = shape[0] if shape[0] in (ROWS, SEQUENCES) else 1
            label, width = (
                f"{' '.join(map(str, name))}_l{site.number}",
                padded(self._width(shape) * count, 4 if rows != ROWS else 1),
            )
            return scope.bind(Buffer(label, rows, width, task.wide_dtype, copies=task.spec.directions))
        if kind == "taped":
            saved = site.bound("saved")
            return saved._replace(
                address=saved.address + place.CAPACITY * (self._taped[name] * self._setting.itemsize)
            )
        if kind == "array":
            values = np.frombuffer(name[1], np.float64).astype(task.wide_dtype)  # type: ignore[arg-type]
            return Binding(self._planner.gpu.constant(values))
        if kind in ("shown", "dshown"):
            found = site.bound(("output", int(name[1]) - 1) if name[1] else "y")
            return found._replace(direction=found.row_bytes // task.spec.directions)
        return site[kind if kind in ("x", "dx") else name]

    def _width(self, shape: Shape) -> int:
        return self._planner.width_of(shape)
