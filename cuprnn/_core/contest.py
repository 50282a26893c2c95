"""Timing `fused` against `cudnn`, once, where the estimate cannot tell. The winner is kept on disk."""

import math
import threading
import time

from cuprnn import _arrays, backends
from cuprnn._errors import Error
from cuprnn._layout import layout_of
from cuprnn.backends import disk_cache
from cuprnn.backends.batch import full_batch, size_class
from cuprnn.backends.cudnn import library
from cuprnn.backends.fused.runtime import compiler
from cuprnn.backends.interface import Inputs, Memory, Outputs, Rates, Request, Task
from cuprnn.backends.memory import ArrayMemory

_CONTENDERS = ("fused", "cudnn")
_STEPS, _REPEATS = 32, 3

_winners: dict[tuple[Task, int], str] = {}  # never cleared: a backward may have to find its forward's
_lock = threading.Lock()


def winner(task: Task, size: int, favourite: str, memory: Memory) -> str:
    """`favourite` stands where no timing is possible."""
    key = task, size_class(size)
    if key not in _winners:
        with _lock:
            if key not in _winners:
                _winners[key] = memory.call(_stored_or_timed, *key) or favourite
    return _winners[key]


def _stored_or_timed(task: Task, size: int) -> str | None:
    cuda = _arrays.cupy().cuda
    libraries = library.version(), compiler.library().getVersion()
    subject = *libraries, task.spec, task.dtype, task.mode, task.tf32, size
    entry = disk_cache.timed_entry("auto", subject, "choice")
    if (stored := disk_cache.read(entry)) is not None:
        return stored.decode()
    stream = cuda.get_current_stream()
    if stream.ptr and stream.is_capturing():
        return None
    try:
        name = min(_CONTENDERS, key=lambda name: _seconds(name, task, size))
    except MemoryError:
        return None
    disk_cache.write(entry, name.encode())
    return name


def _seconds(name: str, task: Task, size: int) -> float:
    cupy, spec, backend, memory = _arrays.cupy(), task.spec, backends.get(name), ArrayMemory(task.device)
    members, batch, rates = (spec.ensemble,) * (spec.ensemble > 0), full_batch(_STEPS, size), Rates()
    flat = cupy.full(task.members * layout_of(spec).size, 1e-3, "float32").astype(task.dtype)
    x = cupy.ones((_STEPS, size, spec.input_size), task.dtype)
    y = cupy.empty((*members, _STEPS, size, spec.output_size), task.dtype)
    dtypes = [task.dtype, task.dtype if task.narrow_states else task.wide_dtype][: len(task.state_sizes)]
    leading = *members, spec.num_layers * spec.directions, size
    states = [cupy.zeros((*leading, w), dtype) for w, dtype in zip(task.state_sizes, dtypes, strict=True)]
    inputs = Inputs(flat, x, [None] * len(states), batch)
    request = Request(y, inputs.states, cupy.empty_like(flat), cupy.empty_like(x), None)
    tape = memory.allocate(backend.tape_bytes(task, size, _STEPS, batch.rows))
    stream, least = cupy.cuda.get_current_stream(), math.inf
    for _ in range(1 + _REPEATS):  # the first compiles
        stream.synchronize()
        start = time.perf_counter()
        try:
            saved = backend.forward(task, rates, memory, inputs, Outputs(y, states), tape)
            if task.mode == "train":
                backend.backward(task, rates, memory, inputs, saved, request)
        except Error:
            return math.inf
        stream.synchronize()
        least = min(least, time.perf_counter() - start)
    return least
