"""The package's own kernels: a time loop is one launch. `docs/kernels.md` explains them."""

import functools

from cuprnn._arrays import DType
from cuprnn.backends.fused import gpu as gpus
from cuprnn.backends.fused import passes
from cuprnn.backends.fused.layout import lay_out_backward, lay_out_forward
from cuprnn.backends.fused.passes import backward, forward
from cuprnn.backends.fused.plan import Plan
from cuprnn.backends.fused.products import workspace_bytes
from cuprnn.backends.fused.program import backward_for, program_for
from cuprnn.backends.fused.recurrence import kernels_of, scratch_sizes
from cuprnn.backends.fused.rival import lead_over_cudnn
from cuprnn.backends.fused.script import Arena
from cuprnn.backends.fused.support import kind_refusal
from cuprnn.backends.fused.task import Task, Wanted
from cuprnn.backends.fused.variant import Variant
from cuprnn.backends.fused.waves import best_order, layer_plan
from cuprnn.backends.problem import Problem
from cuprnn.spec import Spec

__all__ = ["backward", "cache_entries", "clear_cache", "forward", "memory", "outruns_cudnn", "refusal"]

TAKES_LEARNED_STATE = True

MOST_ROWS = 2**31 - 1  # cuBLAS counts them in an int
_ALWAYS_FITS = 1024  # an H that needs no planning to know that


def refusal(problem: Problem) -> str | None:
    if problem.batch.rows > MOST_ROWS:
        return f"it takes at most {MOST_ROWS:,} steps over all sequences"
    return layers_refusal(problem.w.device, problem.w.spec, problem.w.dtype)


def outruns_cudnn(problem: Problem) -> bool:
    w = problem.w
    return layers_outrun_cudnn(w.device, w.spec, w.dtype, problem.tf32, problem.mode, problem.batch.size)


def memory(problem: Problem) -> int:
    task = Task(*passes.task_fields(problem))
    limits, itemsize = gpus.named(task.device).limits, task.dtype.itemsize
    orders = [best_order(task, variant, limits) for variant in _variants(task)]
    scratches, kept = [Arena("scratch") for _ in orders], Arena("kept")
    arrays = lay_out_forward(task, orders[0].span, scratches[0], kept)
    results = task.rows * task.spec.output_size * itemsize
    if task.mode == "train":
        wanted = Wanted(task.masked, task.learned, True, True, True, True, itemsize, False, 1.0)
        lay_out_backward(task, wanted, arrays, orders[1].span, scratches[1])
        results += problem.x.nbytes + problem.w.flat.nbytes
    rows = task.rows if task.mode == "train" else orders[0].span * task.sequences or task.rows
    working = max(
        workspace_bytes(task.variant, task.spec.directions * rows),
        *(sum(scratch_sizes(order.plan, task, limits)) for order in orders),
    )
    return int(kept.nbytes + max(scratch.nbytes for scratch in scratches) + working + results)


def cache_entries() -> int:
    return kernels_of.cache_info().currsize


def clear_cache() -> None:
    for cached in (program_for, backward_for, kernels_of, layers_refusal, layers_outrun_cudnn):
        cached.cache_clear()


@functools.lru_cache(maxsize=256)
def layers_refusal(device: str, spec: Spec, dtype: DType) -> str | None:
    if reason := kind_refusal(device, spec, dtype):
        return reason
    if spec.hidden_size <= _ALWAYS_FITS or device == "cpu":
        return None
    with_every_option = Task(device, spec, dtype, False, "train", 1, 1, 1, True, True, 0, 0.5, 0.5)
    if None in _plans(with_every_option):
        return f"hidden_size = {spec.hidden_size} is more than this GPU's processors can share out"
    return None


@functools.lru_cache(maxsize=256)
def layers_outrun_cudnn(device: str, spec: Spec, dtype: DType, tf32: bool, mode: str, sequences: int) -> bool:
    plans = [
        plan for plan in _plans(Task(device, spec, dtype, tf32, mode, sequences, 1, 1)) if plan is not None
    ]
    return sum(lead_over_cudnn(plan, sequences, spec.directions) for plan in plans) > 0


def _plans(task: Task) -> list[Plan | None]:
    return [layer_plan(task, variant, gpus.named(task.device).limits) for variant in _variants(task)]


def _variants(task: Task) -> list[Variant]:
    """One for each pass."""
    return [task.variant, *[task.variant._replace(mode="backward")] * (task.mode == "train")]
