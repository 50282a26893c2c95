"""A layer's work outside its time loop as launches: GEMMs in cuBLAS, and the stages of outer.cu."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import cast

from cuprnn._compiler.graph import ROWS, kind_of
from cuprnn._compiler.stages import Store, View
from cuprnn.backends.affine import Number, terms_of
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.codegen.stores import PER_THREAD, RUN_TIME_SIZES, SHARED_BYTES, THREADS, Stage
from cuprnn.backends.fused.layer import Work
from cuprnn.backends.fused.lower import float32_gemm, grouped
from cuprnn.backends.fused.lower.scope import SIZE, SIZES, Scope, Site, table_of
from cuprnn.backends.fused.plan import ceil_div
from cuprnn.backends.fused.runtime.launches import (
    SCALE_64,
    GemmForm,
    GemmLaunch,
    Kernel,
    KernelLaunch,
    Launch,
)
from cuprnn.backends.fused.runtime.structs import struct
from cuprnn.backends.fused.unpadded import Gemm, Spanned

# cuBLAS does not split a batched GEMM along its depth. Beyond this, a small batch goes one by one.
_DEEPEST_BATCHED = 4096
_BLOCKS_PER_SM = 16
_PER_TASK = {"map": PER_THREAD * THREADS, "rows": THREADS // 32, "columns": 8}  # as in outer.cu


def launches(sites: Sequence[Site], name: str) -> Iterator[Launch]:
    """The `Work` that a `Layer` has under that name. Several sites are a wave, whose work is GEMMs alone."""
    works: list[Work] = [getattr(site.layer, name) for site in sites]
    if len(sites) != 1:
        for stores in zip(*works, strict=True):
            yield from _wave(list(map(_Gemm, sites, cast(Sequence[Store], stores))))
        return
    for is_deep, items in itertools.groupby(works[0], _sums_rows):
        own = list(items)
        if is_deep and (jobs := _grouped_if_faster(sites[0], cast(list[Store], own))):
            yield from grouped.launches(sites[0].scope, jobs)
            continue
        for item in own:
            yield from (
                _stores(sites[0], item) if isinstance(item, Stage) else _Gemm(sites[0], item).launches()
            )


def _sums_rows(item: Stage | Store) -> bool:
    """Whether it is a GEMM over all rows. None of those reads another's result."""
    return not isinstance(item, Stage) and item.node.args[0].shape[1] == ROWS


def _grouped_if_faster(site: Site, stores: list[Store]) -> list[grouped.Job]:
    """A cell with many small matrices has as many gradients, of which none fills the GPU."""
    if site.layer.unpadded or len(stores) < 2:  # the schedule has chosen for those
        return []
    jobs, scope = [], site.scope
    for store in stores:
        a, b = (Spanned(store.sources[arg]) for arg in store.node.args)
        gemm = Gemm(a, b, Spanned(store.target), (store.node.shape[0], store.node.width, ROWS), 1)
        jobs.append(grouped.job_of(site, gemm))
    problems, precision = tuple(job.problem for job in jobs), scope.planner.precision
    own = planning.best_cut(problems, precision, scope.most_room, scope.limits).time
    return jobs if own < planning.deep_library_time(problems, precision, scope.limits) else []


class _Gemm:
    """One GEMM for every member and direction."""

    def __init__(self, site: Site, store: Store) -> None:
        (a, b), c = (store.sources[arg] for arg in store.node.args), store.target
        (m, k), n = store.node.args[0].shape, store.node.width
        a, b = (_as_bound(site, view) for view in (a, b))
        if _is_transposed(c, n):
            a, b, c, m, n = b.transposed, a.transposed, c.transposed, n, m
        self.site, self._shape = site, (m, n, k)
        self._to_dw, self._to_dx = kind_of(c.buffer) == "dw", c.buffer == "dx"
        transposed = _is_transposed(a, k), _is_transposed(b, n), False
        pitches = tuple(view.strides[each] for view, each in zip((a, b, c), transposed, strict=True))
        is_wide = site.scope.signature.wide_dw if self._to_dw else c.wide
        self.form = GemmForm(site.scope.planner.precision, *transposed[:2], pitches, is_wide)
        self._bindings = [site[view.buffer] for view in (a, b, c)]
        self.starts = tuple(
            own.start(site.extent) + view.offset * size
            for own, view, size in zip(self._bindings, (a, b, c), self.form.itemsizes, strict=True)
        )

    def launches(self) -> Iterator[Launch]:
        task, (_, directions, members) = self.site.scope.task, table_of(self._bindings)
        lie_apart = any(terms_of(stride).keys() - SIZES for stride in directions)
        if task.members == 1 and not (self._to_dx or lie_apart):
            yield from self.batch(self.starts, task.spec.directions, directions)
            return
        for direction in range(task.spec.directions):
            starts = [start + step * direction for start, step in zip(self.starts, directions, strict=True)]
            yield from self.batch(starts, task.members, members, adds=self._to_dx and direction > 0)

    def batch(
        self, starts: Sequence[Number], count: int, strides: Sequence[Number], adds: bool = False
    ) -> list[Launch]:
        scope, extent = self.site.scope, self.site.extent
        shape = tuple(extent.rows if size == ROWS else size for size in self._shape)
        most = tuple(extent.most_rows if size == ROWS else size for size in self._shape)
        adds = scope.signature.accumulate if self._to_dw else adds
        is_deep = self._shape[2] == ROWS
        return gemm_launches(
            scope, self.form, shape, most, starts, count, strides, is_deep, self._to_dw, adds
        )


def gemm_launches(
    scope: Scope, form: GemmForm, shape: tuple[Number, ...], most: tuple[int, ...], starts: Sequence[Number],
    count: int, strides: Sequence[Number], is_deep: bool, is_scaled: bool = False, adds: bool = False,
) -> list[Launch]:  # fmt: skip
    """For a batch, with the fields of `GemmLaunch`. `is_deep` if it adds up the rows."""
    strides = strides if count > 1 else (0, 0, 0)
    launch = GemmLaunch(
        form, shape, most, count, tuple(starts), tuple(strides), scope.alignment(*starts, *strides),
        is_scaled, adds, scope.room(scope.most_room), scope.most_room,
    )  # fmt: skip
    # Where forward runs beside backward's loop, its GEMMs keep to their half of the GPU.
    limits = scope.limits if scope.signature.backward else scope.planner.loop_limits[False]
    if own := float32_gemm.instead_of(launch, scope.planner.gpu, limits):
        return own
    tiles = ceil_div(most[0], 128) * ceil_div(most[1], 128)
    is_few = count == 2 or 2 < count <= scope.limits.sms // (4 * tiles)
    if not (is_deep and most[2] > _DEEPEST_BATCHED and is_few):
        return [launch]
    firsts = ([at + step * n for at, step in zip(starts, strides, strict=True)] for n in range(count))
    return [
        each
        for own in firsts
        for each in gemm_launches(scope, form, shape, most, own, 1, (), True, is_scaled, adds)
    ]


def _wave(gemms: list[_Gemm]) -> Iterator[Launch]:
    """The same GEMM of several layers. Those that are alike and evenly spaced make one batch."""

    def likeness(gemm: _Gemm) -> object:
        return gemm.form, gemm.site.extent.rows, gemm.site.number > 0

    for _, alike in itertools.groupby(gemms, likeness):
        own = list(alike)
        distances = {
            tuple(b - a for a, b in zip(lower.starts, upper.starts, strict=True))
            for lower, upper in itertools.pairwise(own)
        }
        if len(distances) == 1 and not any(terms_of(each).keys() - SIZES for each in next(iter(distances))):
            yield from own[0].batch(own[0].starts, len(own), distances.pop())
        else:
            yield from (launch for each in own for launch in each.batch(each.starts, 1, ()))


def _stores(site: Site, stage: Stage) -> Iterator[KernelLaunch]:
    """One launch for every member and direction, unless the directions add up."""
    scope, signature = site.scope, site.scope.signature
    members, count = scope.task.members, scope.task.spec.directions
    # Its tasks: a fixed number, and so many for each row, sequence and row of partial gradients.
    tasks = [0.0] * (1 + len(RUN_TIME_SIZES))
    for store in stage.stores:
        kind = "map" if store.kind == "map" else "rows" if store.node.attribute else "columns"
        sizes = store.node.shape
        which = next((1 + RUN_TIME_SIZES.index(size) for size in sizes if isinstance(size, str)), 0)
        fixed = math.prod(size for size in sizes if not isinstance(size, str))
        tasks[which] += (max(fixed, PER_THREAD) if kind == "map" else fixed) / _PER_TASK[kind]
        tasks[0] += 1
    most = max(1, _BLOCKS_PER_SM * scope.limits.sms // (members * count))
    blocks = min(most, int(tasks[0] + tasks[1] * site.extent.most_rows + tasks[2] * scope.shape.size))
    directions = 1 if stage.stores[0].target.buffer == "dx" else count
    fields = {
        "buffers": table_of([site[name] for name in stage.buffers]),
        "sizes": [site.extent.rows, SIZE, scope.loops[site.number].partial_rows if signature.backward else 0],
        "directions": directions,
        "blocks": blocks,
    }
    if signature.backward:
        fields |= {"wide_gradients": signature.wide_dw, "accumulate": signature.accumulate, "scale": SCALE_64}
    kernel = Kernel(stage.source, "outer", THREADS, SHARED_BYTES)
    kind_of_struct = struct("outer.cu", BUFFERS=len(stage.buffers))
    for first in range(0, count, directions):
        own = {**fields, "first_direction": first}
        yield KernelLaunch(kernel, members * directions * blocks, kind_of_struct, own)


def _as_bound(site: Site, view: View) -> View:
    """The rows of an x that lies in the slots of the layer below are as far apart as those."""
    if view.buffer != "x" or not site.scope.shape.y_shift:
        return view
    pitch = site["x"].row_bytes // site.scope.task.dtype.itemsize
    first, second = (1 if stride == 1 else pitch for stride in view.strides)
    return view._replace(strides=(first, second))


def _is_transposed(view: View, columns: object) -> bool:
    return view.strides[1] != 1 or (isinstance(columns, int) and view.strides[0] < columns)
