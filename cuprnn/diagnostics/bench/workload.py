"""`Workload`: random data for a shape, and how far a result is from the exact one."""

import functools
import math
from typing import Any

import numpy as np

import cuprnn
from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.backends.batch import Batch
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.spec import GATE_LETTERS

Results = dict[str, Array]
"""Any of y and dx as rows (N, ·), the final h, and dw as one vector."""

TOLERANCES = {"float32": 1e-5, "tf32": 3e-3, "float16": 3e-3, "bfloat16": 2e-2}
# Rounding carries some units across a kink, where the slope jumps.
KINKED_GRADIENT_TOLERANCES = {"float32": 3e-3, "tf32": 6e-2, "float16": 6e-2, "bfloat16": 1.5e-1}

_FLAG_SHARES = {"mask": 0.9, "reset": 0.05}
_MOST_GATES_AT_ONCE = 1 << 29  # bounds the memory of the float64 run


class Workload:
    """Every contender gets the same weights and rows, which are packed where the batch is ragged.

    Args:
        backward: Whether gradients will be checked.
        variant: Fields of `Spec` and options. `mask=True` and `reset=True` draw those.
    """

    def __init__(self, shape: Shape, precision: str, device: str, backward: bool, **variant: Any) -> None:
        self.shape, self.precision, self.device = shape, precision, device
        self.xp = np if device == "cpu" else _arrays.cupy()
        self.dtype = _arrays.as_dtype("float32" if precision == "tf32" else precision)
        self.batch = Batch(shape.lengths, None, shape.steps)
        self._backward, self._plain, self._random = backward, not variant, self.xp.random.RandomState(0)
        fields = {
            name: variant.pop(name) for name in list(variant) if name in cuprnn.Spec.__dataclass_fields__
        }
        spec = cuprnn.Spec(
            cell_named(shape.cell),
            shape.input,
            shape.hidden,
            shape.layers,
            bidirectional=shape.directions == 2,
            **fields,
        )
        self.w = self._draw_weights(spec)
        self.x = self._draw_rows(spec.input_size)
        self.dy = self._draw_rows(spec.output_size) if backward else None
        for name in _FLAG_SHARES.keys() & variant.keys():
            variant[name] = self._random.random_sample((shape.steps, shape.batch)) < _FLAG_SHARES[name]
        self.options: dict[str, Any] = {"tf32": precision == "tf32", "seed": 0, **variant}

    def argument(self, rows: Array) -> Any:
        """x or dy in the form that the public calls take."""
        if self.batch.ragged:
            return cuprnn.PackedSequence(rows, self.batch.batch_sizes, None, None)
        return self.batch.pad(rows)

    def errors(self, results: Results) -> dict[str, float]:
        """The relative L2 error of each result. It is infinite where that holds a NaN."""
        return {name: relative_error(found, self.exact[name]) for name, found in results.items()}

    def tolerance(self, name: str) -> float:
        spec = self.w.spec
        kinked = spec.cell == "rnn_relu" or spec.cell_clip or "hard" in (spec.gate_activation or "")
        return (KINKED_GRADIENT_TOLERANCES if kinked and name[0] == "d" else TOLERANCES)[self.precision]

    @functools.cached_property
    def exact(self) -> Results:
        """The results in float64, kept as float32. On a GPU cuDNN gives them, being far quicker."""
        xp, batch, w = self.xp, self.batch, self.w.to(dtype="float64")
        x = batch.pad(self.x)
        dy = batch.pad(self.dy) if self._backward else None
        backend, at_once = "reference", batch.size
        if self._plain and self.device != "cpu" and _cudnn_runs(w):
            gates = (
                batch.steps * w.spec.num_layers * w.spec.directions * w.spec.num_gates * w.spec.hidden_size
            )
            backend, at_once = "cudnn", max(_MOST_GATES_AT_ONCE // gates, 1)
        dw = cuprnn.Weights.zeros(w.spec, dtype="float64", device=self.device)
        ys, hs, dxs = [], [], []
        for first in range(0, batch.size, at_once):
            some = slice(first, first + at_once)
            options: dict[str, Any] = self.options | {"lengths": batch.lengths[some], "backend": backend}
            y, state, tape = cuprnn.forward(w, _widened(x[:, some]), **options)
            ys.append(y.astype(np.float32))
            hs.append(state.h.astype(np.float32))
            if dy is not None:
                dxs.append(cuprnn.backward(tape, _widened(dy[:, some]), into=dw)[1].astype(np.float32))
            del y, tape
        exact = {"y": batch.pack(xp.concatenate(ys, axis=1)), "h": xp.concatenate(hs, axis=1)}
        if dy is not None:
            exact |= {"dx": batch.pack(xp.concatenate(dxs, axis=1)), "dw": dw.flat.astype(np.float32)}
        return exact

    def _draw_weights(self, spec: cuprnn.Spec) -> cuprnn.Weights:
        """Like `cuprnn.init`, but drawn on the device."""
        w = cuprnn.Weights.zeros(spec, device=self.device)
        w.flat = self._random.uniform(-1, 1, w.flat.size) * spec.hidden_size**-0.5
        for name, view in w.items():
            if name.startswith("ln_") and not name.startswith("ln_c_bias"):
                view += 1
        return w.to(dtype=self.dtype)

    def _draw_rows(self, width: int) -> Array:
        drawn = self._random.standard_normal((self.batch.rows, width)).astype(np.float32)
        return drawn.astype(self.dtype, copy=False)


def cell_named(name: str) -> str | cuprnn.Cell:
    return name if name in GATE_LETTERS else cuprnn.cells.CATALOGUE[name]()


def in_float64(w: cuprnn.Weights, x: Array, dy: Array | None, **options: Any) -> Results:
    """The reference's y, dx and dw for padded arrays, computed on the host and kept there."""
    x, w = _widened(_arrays.to_host(x)), w.to("cpu").to(dtype="float64")
    options.update(backend="reference", tf32=False)
    y, _, tape = cuprnn.forward(w, x, **options)
    if dy is None:
        return {"y": y}
    dw, dx, _ = cuprnn.backward(tape, _widened(_arrays.to_host(dy)))
    return {"y": y, "dx": dx, "dw": dw.flat}


def relative_error(found: Array, exact: Array) -> float:
    if found.size != exact.size:
        return math.inf
    xp, exact = _arrays.namespace(exact), exact.ravel()
    distance = float(xp.linalg.norm(found.astype(np.float32, copy=False).ravel() - exact))
    error = distance and distance / (float(xp.linalg.norm(exact)) or math.nan)
    return error if math.isfinite(error) else math.inf


def _widened(array: Array) -> Array:
    return array.astype(np.float32, copy=False).astype(np.float64)


def _cudnn_runs(w: cuprnn.Weights) -> bool:
    x = _arrays.cupy().zeros((1, 1, w.spec.input_size), w.dtype)
    try:
        cuprnn.explain(w, x, backend="cudnn")
    except cuprnn.Unsupported:
        return False
    return True
