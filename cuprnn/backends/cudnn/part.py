"""`Part`: the layers and directions of a stack that cuDNN runs as one net."""

import functools
from typing import NamedTuple

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn.backends.cudnn import pieces
from cuprnn.backends.cudnn.descriptors import Net
from cuprnn.backends.cudnn.plan import StatePair
from cuprnn.backends.cudnn.weight_space import WeightSpace, blocks_of
from cuprnn.backends.problem import Cotangents, Problem
from cuprnn.spec import Spec


class Saved(NamedTuple):
    x: Array
    calls: pieces.Saved


class Part:
    """All of a stack, one layer of it, or one direction of a layer. `None` means all.

    Attributes:
        states: Its share of a state's first axis.
    """

    def __init__(
        self, spec: Spec, dtype: DType, tf32: bool, layer: int | None, direction: int | None
    ) -> None:
        layers = range(spec.num_layers) if layer is None else [layer]
        directions = range(spec.directions) if direction is None else [direction]
        sizes = spec.layer_input_size(layers[0]), spec.hidden_size, spec.state_size
        self.net = Net(
            str(spec.cell), *sizes, len(layers), len(directions), dtype, tf32 and dtype == "float32"
        )
        self._spec, self._members = spec, [(each, way) for each in layers for way in directions]
        first = layers[0] * spec.directions + directions[0]
        self.states, self._whole = slice(first, first + len(self._members)), layer is None
        self._flipped = spec.reverse or direction == 1  # a lone direction of cuDNN's runs forward

    @functools.cached_property
    def space(self) -> WeightSpace:
        return WeightSpace(self._spec, self._members, *blocks_of(self.net))

    def forward(self, problem: Problem, x: Array) -> tuple[Array, StatePair, Saved]:
        """y, this part's share of the final state, and what `backward` needs."""
        x, start = self._oriented(problem, x), self._share(problem.states)
        weights = self.space.weights(problem.w.flat)
        y, end, calls = pieces.forward(
            self.net, weights, problem.batch, x, start, problem.task.mode == "train"
        )
        return self._oriented(problem, y), end, Saved(x, calls)

    def backward(
        self, problem: Problem, saved: Saved, request: Cotangents, dy: Array | None
    ) -> tuple[Array, StatePair]:
        """dx and this part's share of the initial state's gradient. It fills its share of `request.dw`."""
        batch, net, weights = problem.batch, self.net, self.space.weights(problem.w.flat)
        if dy is None:
            dy = _arrays.cupy().zeros((batch.rows, net.output_size), net.dtype)
        else:
            dy = self._oriented(problem, dy)
        dend, dweights = self._share(request.dstates), self.space.gradient_buffer(request, weights)
        if request.truncate is None:
            dx, dstart = pieces.backward(weights, batch, saved.calls, dy, dend, dweights, request.retain)
        else:
            start, steps = self._share(problem.states), request.truncate
            dx, dstart = pieces.truncated_backward(
                net, weights, batch, saved.x, start, dy, dend, dweights, steps
            )
        self.space.store_gradient(request, dweights)
        return self._oriented(problem, dx), dstart

    def _oriented(self, problem: Problem, rows: Array) -> Array:
        return pieces.flip(problem.batch, rows) if self._flipped else rows

    def _share(self, states: list[Array | None]) -> StatePair:
        h, c = (*states, None)[:2]
        if self._whole:
            return h, c
        return None if h is None else h[self.states], None if c is None else c[self.states]


part_of = functools.lru_cache(maxsize=256)(Part)
