"""The most memory that a piece of code holds at once."""

import contextlib
import gc
import sys
import tracemalloc
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType

from cuprnn import _arrays


@dataclass
class Peak:
    nbytes: int = 0


@contextlib.contextmanager
def watched(device: str) -> Iterator[Peak]:
    """On the host NumPy's arrays are seen, and PyTorch's are not. On a GPU both pools' peaks are summed."""
    with contextlib.ExitStack() as context:
        if gc.isenabled():  # an earlier contender's buffers, if collected now, would be taken off this peak
            gc.disable()
            context.callback(gc.enable)
        peak = Peak()
        with _on_host(peak) if device == "cpu" else _on_gpu(peak):
            yield peak


def make_room(device: str) -> None:
    """Keep one pool's idle memory from starving the other. Freeing is slow, so only when it is short."""
    if device == "cpu":
        return
    cupy = _arrays.cupy()
    free, total = cupy.cuda.runtime.memGetInfo()
    if free < total // 2:
        cupy.get_default_memory_pool().free_all_blocks()
        if torch_cuda := _torch_cuda():
            torch_cuda.empty_cache()


@contextlib.contextmanager
def _on_host(peak: Peak) -> Iterator[None]:
    traced = tracemalloc.is_tracing()
    tracemalloc.start()
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    try:
        yield
        peak.nbytes = tracemalloc.get_traced_memory()[1] - before
    finally:
        if not traced:
            tracemalloc.stop()


@contextlib.contextmanager
def _on_gpu(peak: Peak) -> Iterator[None]:
    live: dict[int, int] = {}

    class Watch(_arrays.cupy().cuda.MemoryHook):  # type: ignore[misc]
        name = "cuprnn-bench"

        def malloc_postprocess(self, *, mem_ptr: int, mem_size: int, **_: object) -> None:
            live[mem_ptr] = mem_size
            peak.nbytes = max(peak.nbytes, sum(live.values()))

        def free_postprocess(self, *, mem_ptr: int, **_: object) -> None:
            live.pop(mem_ptr, None)

    if torch_cuda := _torch_cuda():
        torch_cuda.reset_peak_memory_stats()
        before = torch_cuda.memory_allocated()
    with Watch():
        yield
    if torch_cuda:
        peak.nbytes += torch_cuda.max_memory_allocated() - before


def _torch_cuda() -> ModuleType | None:
    torch = sys.modules.get("torch")
    return torch.cuda if torch is not None and torch.cuda.is_initialized() else None
