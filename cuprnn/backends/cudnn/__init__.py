"""cuDNN 9's recurrent layers, on CuPy's arrays, streams and memory.

From the library up: `library` and `descriptors` bind it; a `plan` makes its calls; `tuning` picks the
algorithm; `call` mends what one call gets wrong; `pieces` cuts time; a `part` adds the weights. A whole
stack is one part where cuDNN can run it so, and otherwise it goes layer by layer.
"""

import dataclasses
import functools
from typing import Any

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn._errors import Unsupported
from cuprnn.backends import stack
from cuprnn.backends.batch import Batch
from cuprnn.backends.cudnn import batch_cache, call, library, pieces, tuning
from cuprnn.backends.cudnn.descriptors import MAX_ELEMENTS, Algorithm
from cuprnn.backends.cudnn.part import Part, part_of
from cuprnn.backends.cudnn.plan import Plan, StatePair, clear, rnn_descriptor
from cuprnn.backends.interface import Task
from cuprnn.backends.problem import Cotangents, Gradients, Problem, Results
from cuprnn.backends.rows import RowBackend
from cuprnn.spec import Spec, is_built_in

_FIRST_WITH_BFLOAT16 = (9, 13)
_FIRST_WITHOUT_VOLTA = (9, 11)


class Cudnn(RowBackend):
    name = "cudnn"

    def refusal(self, task: Task, size: int, steps: int) -> str | None:
        if not is_built_in(task.spec):
            return "cuDNN has only the built-in cells"
        if task.mode == "trace":
            return "cuDNN does not give out the gates and states of each step"
        if task.mask:
            return "cuDNN has no mask, only lengths"
        if task.reset:
            return "cuDNN has no reset within a sequence"
        if task.recurrent_dropout or task.zoneout:
            return f"cuDNN has no {'zoneout' if task.zoneout else 'recurrent_dropout'}"
        reason, most_sequences = _limits(task.spec, _computed(task).dtype, task.device)
        if reason is None and size > most_sequences:
            return f"cuDNN's 32-bit sizes allow at most {most_sequences:,} sequences of this width in a batch"
        return reason

    def describe(self, task: Task, batch: Batch) -> str:
        return (
            "cuDNN's RNN API"
            + " in TF32" * (_computed(task) is not task)
            + ", one member after the other" * (task.members > 1)
        )

    def working_bytes(self, task: Task, batch: Batch) -> int:
        task = _computed(task)
        whole, train, layers = _whole(task, batch), task.mode == "train", range(task.spec.num_layers)
        kept = passing = 0
        for part in [whole] if whole else [part for layer in layers for part in _parts(task, batch, layer)]:
            for piece, _ in pieces.divide(part.net, batch):
                plan = Plan(part.net, Algorithm.STANDARD, call.live_lengths(piece), train)
                width = part.net.output_size + train * part.net.input_size
                kept += plan.reserve_bytes + piece.rows * width * task.dtype.itemsize
                passing = max(passing, plan.work_bytes + (not part.space.shared) * plan.weight_bytes)
        return int(kept * (task.members if train else 1) + passing)

    def run_forward(self, problem: Problem) -> Results:
        problem = _widened(problem)
        whole = _whole(problem.task, problem.batch)
        if whole is None:
            return stack.forward(problem, _layer_forward)
        y, end, saved = whole.forward(problem, problem.x)
        return Results(y, _as_list(end), saved)

    def run_backward(self, problem: Problem, saved: Any, cotangents: Cotangents) -> Gradients:
        problem = _widened(problem)
        if cotangents.dy is not None:
            cotangents.dy = cotangents.dy.astype(problem.task.dtype, copy=False)
        # Only cuDNN knows the size of its reserve space, so a tape of a fixed size has no room for it.
        if saved is None:
            saved, cotangents.retain = self.run_forward(problem).saved, False
        if problem.w.spec.learned_state and cotangents.dw is not None and not cotangents.accumulate:
            clear(cotangents.dw.flat)  # no net holds the learned state, whose gradient is added later
        whole = _whole(problem.task, problem.batch)
        if whole is None:
            return stack.backward(problem, saved, cotangents, _layer_backward)
        dx, dstart = whole.backward(problem, saved, cotangents, cotangents.dy)
        return Gradients(dx, _as_list(dstart))

    def cache_entries(self) -> int:
        return batch_cache.count() + sum(cache.cache_info().currsize for cache in _caches())

    def clear_cache(self) -> None:
        batch_cache.clear()
        for cache in _caches():
            cache.cache_clear()


BACKEND = Cudnn()


def _computed(task: Task) -> Task:
    """In a half type cuDNN rounds the states at every step, which stops slow units, and dw too."""
    return task if task.dtype.itemsize > 2 or task.rounds_steps else _in_tf32(task)


@functools.lru_cache(maxsize=256)
def _in_tf32(task: Task) -> Task:
    return task._replace(dtype=task.wide_dtype, tf32=True, narrow_states=False)


def _widened(problem: Problem) -> Problem:
    task = _computed(problem.task)
    if task is problem.task:
        return problem
    w, x = problem.w._like(problem.w.flat.astype(task.dtype)), problem.x.astype(task.dtype)
    states = [None if state is None else state.astype(task.dtype, copy=False) for state in problem.states]
    return dataclasses.replace(problem, task=task, w=w, x=x, states=states)


def _caches() -> list[Any]:
    return [_limits, part_of, rnn_descriptor, tuning.costs]


@functools.lru_cache(maxsize=256)
def _limits(spec: Spec, dtype: DType, device: str) -> tuple[str | None, int]:
    """Why cuDNN cannot run these weights at all, and the largest B that it can."""
    widest = max(spec.input_size, spec.directions * spec.hidden_size * max(spec.num_gates, spec.num_layers))
    return _unknown_variant(spec) or _unfit_installation(dtype, device), MAX_ELEMENTS // widest


def _unknown_variant(spec: Spec) -> str | None:
    if not spec.reset_after:
        return "cuDNN's GRU has no reset_after=False"
    if spec.cell_clip:
        return "cuDNN's clipping is not known to match cell_clip"
    variants = ("activation", "gate_activation", "peephole", "layer_norm")
    lacking = [f"{name}={getattr(spec, name)!r}" for name in variants if getattr(spec, name)]
    return f"cuDNN has no {' and no '.join(lacking)}" if lacking else None


def _unfit_installation(dtype: DType, device: str) -> str | None:
    try:
        version = library.version()
    except Unsupported as error:
        return str(error)
    architecture = (
        None if device == "cpu" else int(_arrays.cupy().cuda.Device(int(device[5:])).compute_capability)
    )
    return unfit_card(dtype, version, architecture)


def unfit_card(dtype: DType, version: tuple[int, ...], architecture: int | None) -> str | None:
    named = f"{version[0]}.{version[1]}"
    if architecture is not None and architecture < 75 and version >= _FIRST_WITHOUT_VOLTA:
        return f"cuDNN {named} needs compute capability 7.5 or more; 9.10 is the last for this GPU"
    if dtype.name != "bfloat16":
        return None
    if version < _FIRST_WITH_BFLOAT16:
        return f"bfloat16 needs cuDNN 9.13 or later, and this is {named}"
    if architecture is not None and architecture < 80:
        return "bfloat16 needs a GPU of compute capability 8.0 or more"
    return None


def _whole(task: Task, batch: Batch) -> Part | None:
    """The stack as one part, unless something that cuDNN lacks happens between its layers."""
    if task.spec.merge != "concat" or task.dropout:
        return None
    part = part_of(task.spec, task.dtype, task.tf32, None, None)
    return part if _can_run(part, batch) else None


def _parts(task: Task, batch: Batch, layer: int) -> list[Part]:
    """A layer as one part, or each direction alone where time has to be cut."""
    of_layer = functools.partial(part_of, task.spec, task.dtype, task.tf32, layer)
    return [of_layer(None)] if _can_run(of_layer(None), batch) else [of_layer(0), of_layer(1)]


def _can_run(part: Part, batch: Batch) -> bool:
    return part.net.directions == 1 or batch.steps <= part.net.most_steps(batch.size)


def _layer_forward(problem: Problem, layer: int, x: Array, states: list[Array]) -> tuple[Array, Any]:
    ys, saved = [], []
    for part in _parts(problem.task, problem.batch, layer):
        y, end, kept = part.forward(problem, x)
        _store_share(part, end, states)
        ys.append(y)
        saved.append(kept if problem.task.mode == "train" else None)
    return ys[0] if len(ys) == 1 else _arrays.cupy().concatenate(ys, axis=1), saved


def _layer_backward(
    problem: Problem, layer: int, saved: Any, cotangents: Cotangents, dy: Array | None, dstates: list[Array]
) -> Array:
    total = None
    for index, (part, kept) in enumerate(zip(_parts(problem.task, problem.batch, layer), saved, strict=True)):
        columns = slice(index * part.net.output_size, (index + 1) * part.net.output_size)
        own_dy = None if dy is None else _arrays.cupy().ascontiguousarray(dy[:, columns])
        dx, dstart = part.backward(problem, kept, cotangents, own_dy)
        _store_share(part, dstart, dstates)
        total = dx if total is None else total + dx
    return total


def _store_share(part: Part, share: StatePair, states: list[Array]) -> None:
    for state, own in zip(states, _as_list(share), strict=True):
        state[part.states] = own


def _as_list(pair: StatePair) -> list[Array]:
    return [part for part in pair if part is not None]
