"""The order in which a pass takes a stack: layer after layer, or all layers at once in waves.

A wave is one launch in which each layer takes `span` steps, one wave behind the layer that feeds it.
That pays where one layer leaves the GPU mostly waiting, and T is long. Like the planner, this is pure.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.plan import Plan
from cuprnn.backends.fused.task import Task
from cuprnn.backends.fused.tiling import Limits
from cuprnn.backends.fused.variant import Variant, ceil_div, padded

MOST_LAYERS = 8  # `Arguments::strand` has room for so many
_SPAN_MULTIPLE = 16  # of every ring's slots, so that a wave finds the rings as the last one left them
# µs on an H100, like the weights in cost.py.
_WAVE_TIME, _LINK_TIME, _MATRIX_BYTES = 14, 3, 50e3
_LEAST_GAIN = 1.15


class Piece(NamedTuple):
    """The steps that one layer takes in one wave. Without waves, they are all."""

    layer: int
    first_step: int
    steps: int
    first_row: int
    rows: int
    is_last: bool


class Order(NamedTuple):
    plan: Plan
    span: int = 0  # 0 if the layers run one after the other

    def waves(self, task: Task) -> list[list[Piece]]:
        """Each one's pieces, lowest layer first."""
        count, backward = task.spec.num_layers, self.plan.tiling.variant.backward
        layers = range(count)[:: -1 if backward else 1]
        if not self.span:
            return [[Piece(layer, 0, task.steps, 0, task.rows, True)] for layer in layers]
        waves: list[list[Piece]] = [[] for _ in range(ceil_div(task.steps, self.span) + count - 1)]
        for number, done in enumerate(range(0, task.steps, self.span)):
            steps = min(self.span, task.steps - done)
            first = task.steps - done - steps if task.spec.reverse != backward else done
            extent = first, steps, first * task.sequences, steps * task.sequences, done + steps == task.steps
            for layer in range(count):
                waves[number + layers[layer]].append(Piece(layer, *extent))
        return list(map(sorted, waves))


def layer_plan(task: Task, variant: Variant, limits: Limits) -> Plan | None:
    return planning.best_plan(variant, padded(task.sequences), task.spec.directions, limits)


def best_order(task: Task, variant: Variant, limits: Limits) -> Order:
    alone, spec = layer_plan(task, variant, limits), task.spec
    assert alone is not None
    is_dense = task.rows == task.steps * task.sequences
    if spec.bidirectional or not (1 < spec.num_layers <= MOST_LAYERS and is_dense) or task.mode == "trace":
        return Order(alone)
    together = planning.best_plan(variant, padded(task.sequences), spec.num_layers, limits)
    if together is None or not (span := best_span(task, alone, together)):
        return Order(alone)
    return Order(together._replace(tiling=replace(together.tiling, stacked=True)), span)


def best_span(task: Task, alone: Plan, together: Plan) -> int:
    """0 if waves do not pay. Short ones cost launches; with long ones, layers idle at both ends."""
    if together.tiling.streamed_chunks:
        return 0
    layers, step, extra = task.spec.num_layers, together.step_time, _wave_time(together)
    extra += (layers - 1) * _LINK_TIME * (task.dropout > 0)
    ideal = math.sqrt(extra * task.steps / ((layers - 1) * step))
    span = max(1, round(ideal / _SPAN_MULTIPLE)) * _SPAN_MULTIPLE
    in_waves = (task.steps + (layers - 1) * span) * step + (ceil_div(task.steps, span) + layers - 1) * extra
    return span if _LEAST_GAIN * in_waves < layers * (task.steps * alone.step_time + _wave_time(alone)) else 0


def _wave_time(plan: Plan) -> float:
    """What a wave takes beside its steps: launches, the products' ramps, and loading the matrix."""
    tiling = plan.tiling
    loads = 1 if tiling.interleaved else plan.visits
    return _WAVE_TIME + loads * tiling.chunks * tiling.chunk_bytes / _MATRIX_BYTES
