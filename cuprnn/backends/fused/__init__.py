"""The package's own kernels: each layer's time loop is one launch. `docs/kernels.md` explains them."""

import functools

from cuprnn._arrays import DType
from cuprnn.backends.fused import gpu as gpus
from cuprnn.backends.fused import passes
from cuprnn.backends.fused.passes import backward, forward
from cuprnn.backends.fused.plan import Plan
from cuprnn.backends.fused.products import workspace_bytes
from cuprnn.backends.fused.recurrence import kernels_of, plan_of, scratch_sizes
from cuprnn.backends.fused.rival import lead_over_cudnn
from cuprnn.backends.fused.support import weights_refusal
from cuprnn.backends.fused.task import Task
from cuprnn.backends.fused.variant import padded
from cuprnn.backends.problem import Problem
from cuprnn.spec import Spec

__all__ = ["backward", "cache_entries", "clear_cache", "forward", "memory", "outruns_cudnn", "refusal"]

TAKES_LEARNED_STATE = True

_MOST_ROWS = 2**31 - 1  # cuBLAS counts them in an int
_ALWAYS_FITS = 1024  # an H that needs no planning to know that


def refusal(problem: Problem) -> str | None:
    w = problem.w
    if reason := weights_refusal(w):
        return reason
    if problem.batch.rows > _MOST_ROWS:
        return f"it takes at most {_MOST_ROWS:,} steps over all sequences"
    if w.spec.hidden_size > _ALWAYS_FITS and w.device != "cpu" and not _fits(w.device, w.spec, w.dtype):
        return f"hidden_size = {w.spec.hidden_size} is more than this GPU's processors can share out"
    return None


def outruns_cudnn(problem: Problem) -> bool:
    w = problem.w
    return _outruns_cudnn(w.device, w.spec, w.dtype, problem.tf32, problem.mode, problem.batch.size)


def memory(problem: Problem) -> int:
    task = Task(*passes.task_fields(problem))
    spec, variant = task.spec, task.variant
    y = task.rows * spec.directions * variant.pitch * variant.itemsize
    loops = (sum(scratch_sizes(plan, task)) for plan in _plans(task) if plan is not None)
    scratch = max(workspace_bytes(variant.slots * y), *loops)
    if task.mode != "train":
        return scratch + (variant.slots + min(spec.num_layers, 2)) * y
    dx = task.rows * padded(spec.input_size) * variant.itemsize
    return int(scratch + spec.num_layers * (variant.slots + 1) * y + max(dx, y) + problem.w.flat.nbytes)


def cache_entries() -> int:
    return kernels_of.cache_info().currsize


def clear_cache() -> None:
    for cached in (passes.forward_for, passes.backward_scripts, kernels_of, _outruns_cudnn):
        cached.cache_clear()


@functools.lru_cache(maxsize=64)
def _fits(device: str, spec: Spec, dtype: DType) -> bool:
    """With every option, which takes the most room."""
    return None not in _plans(Task(device, spec, dtype, False, "train", 1, 1, 1, True, True, 0.5, 0.5))


@functools.lru_cache(maxsize=256)
def _outruns_cudnn(device: str, spec: Spec, dtype: DType, tf32: bool, mode: str, sequences: int) -> bool:
    plans = [
        plan for plan in _plans(Task(device, spec, dtype, tf32, mode, sequences, 1, 1)) if plan is not None
    ]
    return sum(lead_over_cudnn(plan, sequences, spec.directions) for plan in plans) > 0


def _plans(task: Task) -> list[Plan | None]:
    """One for each pass."""
    variants = [
        task.variant._replace(mode=mode) for mode in [task.mode, "backward"][: 1 + (task.mode == "train")]
    ]
    return [
        plan_of(gpus.named(task.device), variant, task.sequences, task.spec.directions)
        for variant in variants
    ]
