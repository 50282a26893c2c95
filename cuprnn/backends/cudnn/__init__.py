"""cuDNN 9's recurrent layers, on CuPy's arrays, streams and memory.

From the library up: `library` and `descriptors` bind it; a `plan` makes its calls; `tuning` picks the
algorithm; `call` mends what one call gets wrong; `pieces` cuts time; a `part` adds the weights. A whole
stack is one part where cuDNN can run it so, and otherwise it goes layer by layer.
"""

import functools
from typing import Any

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn._errors import Unsupported
from cuprnn.backends import stack
from cuprnn.backends.cudnn import batch_cache, call, library, pieces, tuning
from cuprnn.backends.cudnn.descriptors import MAX_ELEMENTS, Algorithm
from cuprnn.backends.cudnn.part import Part, part_of
from cuprnn.backends.cudnn.plan import Plan, StatePair, clear, rnn_descriptor
from cuprnn.backends.problem import Gradients, Outputs, Problem, Request
from cuprnn.spec import Spec

_FIRST_WITH_BFLOAT16 = (9, 13)

TAKES_LEARNED_STATE = False


def refusal(problem: Problem) -> str | None:
    w = problem.w
    if problem.mode == "trace":
        return "cuDNN does not give out the gates and states of each step"
    if problem.mask is not None:
        return "cuDNN has no mask, only lengths"
    if problem.restart is not None:
        return "cuDNN has no reset within a sequence"
    if problem.recurrent_dropout or problem.zoneout:
        return f"cuDNN has no {'zoneout' if problem.zoneout else 'recurrent_dropout'}"
    reason, most_sequences = _limits(w.spec, w.dtype, w.device)
    if reason is None and problem.batch.size > most_sequences:
        return f"cuDNN's 32-bit sizes allow at most {most_sequences:,} sequences of this width in a batch"
    return reason


def memory(problem: Problem) -> int:
    w, batch, train = problem.w, problem.batch, problem.mode == "train"
    whole = _whole(problem)
    parts = (
        [whole] if whole else [part for layer in range(w.spec.num_layers) for part in _parts(problem, layer)]
    )
    kept = passing = 0
    for part in parts:
        for piece, _ in pieces.divide(part.net, batch):
            plan = Plan(part.net, Algorithm.STANDARD, call.live_lengths(piece), train)
            width = part.net.output_size + train * part.net.input_size
            kept += plan.reserve_bytes + piece.rows * width * w.dtype.itemsize
            passing = max(passing, plan.work_bytes + (not part.space.shared) * plan.weight_bytes)
    return int(kept + passing + train * w.flat.nbytes)


def forward(problem: Problem) -> Outputs:
    whole = _whole(problem)
    if whole is None:
        return stack.forward(problem, _layer_forward)
    y, (h, c), saved = whole.forward(problem, problem.x)
    return Outputs(y, h, c, saved if problem.mode == "train" else None)


def backward(problem: Problem, saved: Any, request: Request) -> Gradients:
    if problem.w.spec.learned_state and request.dw is not None and not request.accumulate:
        clear(request.dw.flat)  # no net holds the learned state, whose gradient the core adds
    whole = _whole(problem)
    if whole is None:
        return stack.backward(problem, saved, request, _layer_backward)
    dx, (dh0, dc0) = whole.backward(problem, saved, request, request.dy)
    return Gradients(dx, dh0, dc0)


def cache_entries() -> int:
    return batch_cache.count() + sum(cache.cache_info().currsize for cache in _caches())


def clear_cache() -> None:
    batch_cache.clear()
    for cache in _caches():
        cache.cache_clear()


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
    if dtype.name != "bfloat16":
        return None
    if version < _FIRST_WITH_BFLOAT16:
        return f"bfloat16 needs cuDNN 9.13 or later, and this is {version[0]}.{version[1]}"
    if device != "cpu" and int(_arrays.cupy().cuda.Device(int(device[5:])).compute_capability) < 80:
        return "bfloat16 needs a GPU of compute capability 8.0 or more"
    return None


def _whole(problem: Problem) -> Part | None:
    """The stack as one part, unless something that cuDNN lacks happens between its layers."""
    w, spec = problem.w, problem.w.spec
    if spec.merge != "concat" or (problem.dropout and spec.num_layers > 1):
        return None
    part = part_of(spec, w.dtype, problem.tf32, None, None)
    return part if _can_run(part, problem) else None


def _parts(problem: Problem, layer: int) -> list[Part]:
    """A layer as one part, or each direction alone where time has to be cut."""
    of_layer = functools.partial(part_of, problem.w.spec, problem.w.dtype, problem.tf32, layer)
    return [of_layer(None)] if _can_run(of_layer(None), problem) else [of_layer(0), of_layer(1)]


def _can_run(part: Part, problem: Problem) -> bool:
    return part.net.directions == 1 or problem.batch.steps <= part.net.most_steps(problem.batch.size)


def _layer_forward(problem: Problem, layer: int, x: Array, h: Array, c: Array | None) -> tuple[Array, Any]:
    ys, saved = [], []
    for part in _parts(problem, layer):
        y, end, kept = part.forward(problem, x)
        _store_share(part, end, h, c)
        ys.append(y)
        saved.append(kept)
    return ys[0] if len(ys) == 1 else _arrays.cupy().concatenate(ys, axis=1), saved


def _layer_backward(
    problem: Problem,
    layer: int,
    saved: Any,
    request: Request,
    dy: Array | None,
    dh0: Array,
    dc0: Array | None,
) -> Array:
    total = None
    for index, (part, kept) in enumerate(zip(_parts(problem, layer), saved, strict=True)):
        columns = slice(index * part.net.output_size, (index + 1) * part.net.output_size)
        own_dy = None if dy is None else _arrays.cupy().ascontiguousarray(dy[:, columns])
        dx, dstart = part.backward(problem, kept, request, own_dy)
        _store_share(part, dstart, dh0, dc0)
        total = dx if total is None else total + dx
    return total


def _store_share(part: Part, share: StatePair, h: Array, c: Array | None) -> None:
    h[part.states] = share[0]
    if c is not None:
        c[part.states] = share[1]
