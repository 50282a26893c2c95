"""`PrefixWorkload`: a long problem that is checked on its first few steps."""

import functools
import math
from typing import Any

import numpy as np

import cuprnn
from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._compiler import graph
from cuprnn._steps import step_of
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.diagnostics.bench.workload import (
    KINKED_GRADIENT_TOLERANCES,
    TOLERANCES,
    Results,
    Workload,
    in_float64,
    relative_error,
)

CHECKED_STEPS = 4
_KINKS = {"maximum", "minimum", "where", "abs", "max"}


class PrefixWorkload(Workload):
    """For own cells and ensembles, which only the slow reference can check. One direction, and equal lengths.

    dy is zero after the first steps, so the call that is timed has the gradients of a short one. The rest of
    y must be finite.
    """

    def __init__(self, shape: Shape, precision: str, device: str, backward: bool, **variant: Any) -> None:
        if shape.directions == 2 or shape.ragged:
            raise cuprnn.Unsupported("this suite takes one direction and equal lengths")
        super().__init__(shape, precision, device, False, **variant)
        self._steps = min(shape.steps, CHECKED_STEPS)
        if backward:
            members, width = (self.w.spec.ensemble,) * bool(self.w.spec.ensemble), self.w.spec.output_size
            dy = self.xp.zeros((*members, shape.steps, shape.batch, width), np.float32)
            first = self._first(dy)
            first[...] = self._random.standard_normal(first.shape)
            self.dy = dy.astype(self.dtype).reshape(*members, -1, width)

    def argument(self, rows: Array) -> Any:
        return rows.reshape(*rows.shape[:-2], self.shape.steps, self.shape.batch, rows.shape[-1])

    def errors(self, results: Results) -> dict[str, float]:
        """The final state is not checked, since it comes after those steps."""
        return {name: self._error(name, found) for name, found in results.items() if name != "h"}

    def tolerance(self, name: str) -> float:
        operations = {node.op for node in graph.walk(step_of(self.w.spec, 0).new_states)}
        # A spike is a jump, which rounding moves in y as well.
        is_loose = "stop_gradient" in operations or (name != "y" and operations & _KINKS)
        return (KINKED_GRADIENT_TOLERANCES if is_loose else TOLERANCES)[self.precision]

    @functools.cached_property
    def exact(self) -> Results:
        x, dy = (None if rows is None else self._first(self.argument(rows)) for rows in (self.x, self.dy))
        flags = {
            name: _arrays.to_host(self.options[name][: self._steps])
            for name in self.options.keys() & {"reset"}
        }
        return in_float64(self.w, x, dy, **self.options | flags)

    def _error(self, name: str, found: Array) -> float:
        exact, found = self.exact[name], found.astype(np.float32, copy=False)
        if not _arrays.namespace(found).isfinite(found).all():
            return math.inf
        if name != "dw":
            found = self._first(found.reshape(-1, self.shape.steps, *exact.shape[-2:]))
        return relative_error(_arrays.to_host(found), exact)

    def _first(self, padded: Array) -> Array:
        return padded[..., : self._steps, :, :]

    def _draw_weights(self, spec: cuprnn.Spec) -> cuprnn.Weights:
        """By `init`, since a cell may have first values of its own."""
        sizes = spec.input_size, spec.hidden_size
        layout = {"num_layers": spec.num_layers, "ensemble": spec.ensemble}
        return cuprnn.init(spec.cell, *sizes, dtype=self.dtype, device=self.device, seed=0, **layout)
