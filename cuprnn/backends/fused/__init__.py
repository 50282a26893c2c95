"""The package's own kernels: each layer's time loop is one launch. `docs/kernels.md` explains them."""

import functools
from typing import Any

from cuprnn._arrays import DType
from cuprnn.backends import stack
from cuprnn.backends.fused import gpu as gpus
from cuprnn.backends.fused import layer
from cuprnn.backends.fused.plan import Plan, best_plan
from cuprnn.backends.fused.recurrence import plan_of, recurrence_for, scratch_sizes
from cuprnn.backends.fused.rival import cudnn_step_time
from cuprnn.backends.fused.support import weights_refusal
from cuprnn.backends.fused.variant import padded, variant_of
from cuprnn.backends.problem import Gradients, Outputs, Problem, Request
from cuprnn.spec import Spec

_MOST_ROWS = 2**31 - 1  # cuBLAS counts them in an int
_ALWAYS_FITS = 2048  # an H that needs no planning to know that


def refusal(problem: Problem) -> str | None:
    w = problem.w
    if reason := weights_refusal(w):
        return reason
    if problem.batch.rows > _MOST_ROWS:
        return f"it takes at most {_MOST_ROWS:,} steps over all sequences"
    if w.spec.hidden_size > _ALWAYS_FITS and w.device != "cpu" and problem.batch.rows and None in _plans(problem):
        return f"hidden_size = {w.spec.hidden_size} is more than this GPU's processors can share out"
    return None


def outruns_cudnn(problem: Problem) -> bool:
    w = problem.w
    return _outruns_cudnn(w.device, w.spec, w.dtype, problem.tf32, problem.mode, padded(problem.batch.size))


def memory(problem: Problem) -> int:
    spec, rows, itemsize = problem.w.spec, problem.batch.rows, problem.w.dtype.itemsize
    plans = [plan for plan in _plans(problem) if plan is not None]
    variant = plans[0].tiling.variant
    y = rows * spec.directions * variant.pitch * itemsize
    loop = max(sum(scratch_sizes(plan, problem.batch.size, spec.directions)) for plan in plans)
    scratch = layer.scratch_size(loop, variant.slots * y)
    if problem.mode != "train":
        return scratch + (variant.slots + min(spec.num_layers, 2)) * y
    dx = rows * padded(spec.input_size) * itemsize
    return int(scratch + spec.num_layers * (variant.slots + 1) * y + max(dx, y) + problem.w.flat.nbytes)


def forward(problem: Problem) -> Outputs:
    return stack.forward(problem, layer.forward)


def backward(problem: Problem, saved: Any, request: Request) -> Gradients:
    return stack.backward(problem, saved, request, layer.backward)


def cache_entries() -> int:
    return recurrence_for.cache_info().currsize


def clear_cache() -> None:
    recurrence_for.cache_clear()
    best_plan.cache_clear()
    _outruns_cudnn.cache_clear()


@functools.lru_cache(maxsize=256)
def _outruns_cudnn(device: str, spec: Spec, dtype: DType, tf32: bool, mode: str, sequences: int) -> bool:
    if not sequences:
        return True
    plans = [plan for plan in _plans_for(device, spec, dtype, tf32, mode, (), sequences) if plan is not None]
    return sum(plan.step_time - cudnn_step_time(plan, sequences, spec.directions) for plan in plans) < 0


def _plans(problem: Problem) -> list[Plan | None]:
    w, switches = problem.w, layer.switches_of(problem, (problem.mask, problem.restart))
    return _plans_for(w.device, w.spec, w.dtype, problem.tf32, problem.mode, switches, problem.batch.size)


def _plans_for(
    device: str, spec: Spec, dtype: DType, tf32: bool, mode: str, switches: tuple[bool, ...], sequences: int
) -> list[Plan | None]:
    """One for each pass."""
    modes = ("train", "backward") if mode == "train" else (mode,)
    variants = (variant_of(spec, dtype, tf32, each, switches) for each in modes)
    return [plan_of(gpus.named(device), variant, sequences, spec.directions) for variant in variants]
