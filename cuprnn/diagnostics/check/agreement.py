"""Probes that run one cell forward and backward, and compare it with the float64 reference."""

from typing import Any

import numpy as np

import cuprnn
from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.diagnostics.check.components import Finding

_BOUNDS = {"float32": 1e-5, "float16": 3e-3, "float64": 1e-9}
_DIFFERENCE_STEP, _DIFFERENCE_BOUND = 1e-7, 1e-6
_LENGTHS = [4, 9, 1, 7, 9]


class WrongResult(Exception):
    """A back end ran, and its numbers are off."""


def on_cpu(cell: str) -> Finding:
    """What `auto` takes against the reference, and the reference's gradient against a finite difference."""
    w, x, dy = _problem(cell, "float64")
    direction = np.random.default_rng(1).standard_normal(w.flat.size)

    def loss(step: float) -> float:
        moved = cuprnn.Weights(w.spec, w.flat + step * direction)
        return float((cuprnn.infer(moved, x, lengths=_LENGTHS, backend="reference")[0] * dy).sum())

    slope = (loss(_DIFFERENCE_STEP) - loss(-_DIFFERENCE_STEP)) / (2 * _DIFFERENCE_STEP)
    dw = _results("reference", w, x, dy)["dw"]
    require_close({"slope": dw @ direction}, {"slope": np.float64(slope)}, _DIFFERENCE_BOUND)
    chosen = cuprnn.forward(w.to(dtype="float32"), x.astype("float32"), lengths=_LENGTHS)[2].backend
    return Finding(f"{_compare(chosen, cell, 'float32', 'cpu').detail}, backend {chosen}")


def on_gpu(backend: str, cell: str, dtype: str) -> Finding:
    return _compare(backend, cell, dtype, "cuda")


def at_size(steps: int, size: int, hidden: int) -> Finding:
    """Inference on `fused`, at sizes that take other kernels than `on_gpu` does."""
    w = cuprnn.init("lstm", hidden, hidden, dtype="float16", seed=0)
    x = np.random.default_rng(0).standard_normal((steps, size, hidden)).astype("float16")
    expected = cuprnn.infer(w.to(dtype="float64"), x.astype("float64"), backend="reference")[0]
    y = cuprnn.infer(w.to("cuda"), _arrays.to_device(x, _arrays.as_device("cuda")), backend="fused")[0]
    error = require_close({"y": _arrays.to_host(y).astype("float64")}, {"y": expected}, _BOUNDS["float16"])
    return Finding(f"error {error:.1e}")


def require_close(actual: dict[str, Array], expected: dict[str, Array], bound: float) -> float:
    """The largest relative L2 error, which must be within `bound`."""
    errors = []
    for name, exact in expected.items():
        errors.append(float(np.linalg.norm(actual[name] - exact) / np.linalg.norm(exact)))
        if not errors[-1] <= bound:  # written so that NaN fails
            raise WrongResult(f"{name} has a relative error of {errors[-1]:.1e}, and {bound:.0e} is allowed")
    return max(errors)


def _compare(backend: str, cell: str, dtype: str, device: str) -> Finding:
    w, x, dy = _problem(cell, dtype)
    expected = _results("reference", w.to(dtype="float64"), x.astype("float64"), dy.astype("float64"))
    w = w.to(device)
    actual = _results(backend, w, _arrays.to_device(x, w.device), _arrays.to_device(dy, w.device))
    return Finding(f"error {require_close(actual, expected, _BOUNDS[dtype]):.1e}")


def _problem(cell: str, dtype: str) -> tuple[cuprnn.Weights, Array, Array]:
    w = cuprnn.init(cell, 11, 24, num_layers=2, bidirectional=True, dtype=dtype, seed=0)
    rng, leading = np.random.default_rng(0), (max(_LENGTHS), len(_LENGTHS))
    x, dy = (rng.standard_normal((*leading, width)) for width in (w.spec.input_size, w.spec.output_size))
    return w, x.astype(dtype), dy.astype(dtype)


def _results(backend: str, w: cuprnn.Weights, x: Array, dy: Array) -> dict[str, Any]:
    y, state, tape = cuprnn.forward(w, x, lengths=_LENGTHS, backend=backend)
    dw, dx, dstate = cuprnn.backward(tape, dy)
    found = {"y": y, "h": state.h, "c": state.c, "dw": dw.flat, "dx": dx, "dh": dstate.h, "dc": dstate.c}
    return {name: _arrays.to_host(a).astype("float64") for name, a in found.items() if a is not None}
