"""`Program`: a task's layers, and how each batch size is to run. It is keyed on no shape."""

import functools
from typing import Any

from cuprnn._compiler.pieces import Misaligned
from cuprnn._layout import layout_of
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused import rows
from cuprnn.backends.fused.layer import Layer, is_plain_gemm, layer_of
from cuprnn.backends.fused.loops.persistent import MOST_LAYERS, Persistent
from cuprnn.backends.fused.loops.tiled import products_of
from cuprnn.backends.fused.plan import Plan, padded, tiled_cost
from cuprnn.backends.fused.runtime import gpu as gpus
from cuprnn.backends.interface import Task
from cuprnn.spec import is_built_in


class Program:
    """Attributes:
    obstacle: What keeps the task out of the persistent loop, or `None` if it runs there.
    weights_bytes: Of one member.
    has_plain_x, has_plain_y: The layers can work on the caller's rows, without a copy.
    passes: Those that have run, by their form.
    """

    def __init__(self, task: Task) -> None:
        self.task, self.gpu = task, gpus.named(task.device)
        self.precision = "tf32" if task.tf32 else task.dtype.name
        self.weights_bytes = layout_of(task.spec).size * task.dtype.itemsize
        self.rows_source = rows.source_of(self.precision)
        self.passes: dict[tuple[Any, ...], Any] = {}
        # Masked rows become zeros in a copy, or their NaN would reach dW.
        self.has_plain_x = not task.mask and task.spec.input_size % 8 == 0
        self.has_plain_y = task.spec.output_size == task.spec.directions * padded(task.state_sizes[0])
        self.plan = functools.lru_cache(maxsize=1024)(self._plan)
        self.obstacle = self._obstacle()
        self.layers = self._layers(persistent=self.obstacle is None)
        self.may_overlap = self._may_overlap()
        self.tiled_plan = functools.lru_cache(maxsize=1024)(self._tiled_plan)
        self.span = functools.lru_cache(maxsize=1024)(self._span)

    def _plan(self, layer: int, backward: bool, masked: bool, size: int, strands: int = 0) -> Plan | None:
        """For the persistent loop. `strands` is for a wavefront."""
        strands = strands or self.task.members * self.task.spec.directions
        return planning.best_plan(self.workload(layer, backward, masked), size, strands, self.gpu.limits)

    def _tiled_plan(
        self, layer: int, backward: bool, masked: bool, size: int, dense: bool, may_take_x: bool = True
    ) -> tiled_cost.TiledPlan | None:
        """For the tiled loop, where that should be the faster."""
        if self.obstacle or self.task.members > 1 or self.task.mode == "trace" or not self.gpu.has_wgmma:
            return None
        products = products_of(self.layers[layer], backward, masked, may_take_x)
        rival = self.plan(layer, backward, masked, size)
        if not (products and rival):
            return None
        sizes = padded(size), self.task.spec.directions
        return tiled_cost.best_plan(products, *sizes, dense, self.gpu.limits, rival)

    def feeds_inside(self, size: int, dense: bool) -> tuple[int, ...]:
        """The layers whose forward loop multiplies x itself."""
        plans = (
            self.tiled_plan(number, False, self.task.mask, size, dense) for number in range(len(self.layers))
        )
        return tuple(number for number, plan in enumerate(plans) if plan and plan.product.inputs)

    def workload(self, layer: int, backward: bool, masked: bool) -> planning.Workload:
        time_loop = self.layers[layer].time_loop
        assert isinstance(time_loop, Persistent)
        return time_loop.workload(backward, masked)

    def _span(self, backward: bool, masked: bool, size: int, steps: int) -> int:
        """The steps of a wave, for a dense batch. 0 if the layers should run one after the other."""
        if not self.may_overlap or steps < 32 or self.tiled_plan(-1, backward, masked, size, True):
            return 0
        layers = self.task.spec.num_layers
        alone, together = self.plan(0, backward, masked, size), self.plan(0, backward, masked, size, layers)
        if not (alone and together):
            return 0
        step_bytes = size * self.layers[0].storage.arrays["slots"].row_bytes * (self.task.mode == "infer")
        return planning.wavefront_span(alone, together, layers, steps, self.task.dropout, step_bytes)

    def _layers(self, persistent: bool) -> list[Layer]:
        task = self.task
        options = task.mask, task.learned, task.narrow_states, not is_built_in(task.spec)
        loops = (task.loop(layer, mask=True) for layer in range(task.spec.num_layers))
        return [layer_of(loop, self.precision, persistent, *options) for loop in loops]

    def _obstacle(self) -> str | None:
        if self.precision == "float64":
            return "the persistent loop has no float64"
        if not self.gpu.limits.has_mma:
            return "the persistent loop needs compute capability 8.0"
        try:
            self.layers = self._layers(persistent=True)
        except Misaligned as error:
            return str(error)
        # Truncation gives backward a mask.
        passes = [
            (False, self.task.mask),
            *[(True, self.task.mask), (True, True)] * (self.task.mode == "train"),
        ]
        firsts = {layer: number for number, layer in enumerate(self.layers)}.values()
        if all(self.plan(number, *each, size=1) for number in firsts for each in passes):
            return None
        return "a step needs more registers or shared memory than this GPU's SMs can share out"

    def _may_overlap(self) -> bool:
        spec, layers = self.task.spec, self.layers
        if self.obstacle or spec.bidirectional or self.task.members > 1 or self.task.mode == "trace":
            return False
        headers = {tuple(code.header for code in layer.time_loop.codes) for layer in layers}  # type: ignore[attr-defined]
        counts = {(len(layer.feed), len(layer.dx)) for layer in layers}
        is_plain = all(
            is_plain_gemm(layer.feed, "x") and is_plain_gemm(layer.dx, "spent") for layer in layers
        )
        return len(layers) <= MOST_LAYERS and len(headers) == len(counts) == 1 and is_plain


program_of = functools.lru_cache(maxsize=256)(Program)
