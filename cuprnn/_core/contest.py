"""Timing `fused` against `cudnn`, once, where the estimate cannot tell. The winner is kept on disk."""

import math
import threading
import time
from typing import cast

from cuprnn import _arrays, backends
from cuprnn._errors import Error
from cuprnn._layout import layout_of
from cuprnn.backends import disk_cache
from cuprnn.backends.batch import full_batch, size_class
from cuprnn.backends.cudnn import library
from cuprnn.backends.fused.runtime import compiler
from cuprnn.backends.interface import Memory, Saved, Scalars, Signature, Task, state_buffers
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
    batch, levels = full_batch(_STEPS, size), task.members * task.levels
    w = cupy.full(task.members * layout_of(spec).size, 1e-3, "float32").astype(task.dtype)
    x = cupy.ones((batch.rows, spec.input_size), task.dtype)
    y = cupy.empty((task.members * batch.rows, spec.output_size), task.dtype)
    states = [cupy.zeros((levels * size, width), dtype) for width, dtype in task.states]
    task = task._replace(learned=(True,) * len(task.learned))
    passes = {Signature(("w", "x", "y", *state_buffers("final", states))): [w, x, y, *states]}
    if task.mode == "train":
        backward = Signature(("w", "x", "dy", "dw", "dx"), backward=True)
        passes[backward] = [w, x, y, *map(cupy.empty_like, (w, x))]
    executables = [backend.prepare(task, signature, batch.bucket) for signature in passes]
    stream, least = cupy.cuda.get_current_stream(), math.inf
    for _ in range(1 + _REPEATS):  # the first compiles
        stream.synchronize()
        start, saved = time.perf_counter(), cast(Saved | None, None)
        try:
            for executable, buffers in zip(executables, passes.values(), strict=True):
                saved = executable.run(memory, batch, buffers, Scalars(), saved)
        except Error:
            return math.inf
        stream.synchronize()
        least = min(least, time.perf_counter() - start)
    return least
