"""What the package holds on to, and letting it go."""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from cuprnn import _arrays, _cache, backends
from cuprnn._errors import OutOfMemory, format_bytes
from cuprnn.backends import seal
from cuprnn.backends.batch import Batch

Result = TypeVar("Result")

_graph_buffers: list[Any] = []
_held_for_graphs: list[object] = []
_in_flight: collections.deque[tuple[Any, object]] = collections.deque()  # an event, and what waits for it


class MemoryInfo(NamedTuple):
    """Memory on the current GPU, and the size of the caches.

    Attributes:
        used: Bytes of live arrays in CuPy's pool: results, tapes and the program's own.
        pooled: Bytes that the pool keeps for reuse.
        graphs: Bytes of `used` that are set aside because a captured CUDA graph works in them.
        cache_entries: Plans, kernels and descriptors that are cached, by back end.
    """

    used: int
    pooled: int
    graphs: int
    cache_entries: dict[str, int]


def memory_info() -> MemoryInfo:
    """What is held now. All zeros in a program that has not used a GPU."""
    entries = {name: _cache.count(f"cuprnn.backends.{name}") for name in backends.NAMES}
    pool = _pool()
    used, pooled = (0, 0) if pool is None else (pool.used_bytes(), pool.free_bytes())
    return MemoryInfo(used, pooled, sum(buffer.mem.size for buffer in _graph_buffers), entries)


def clear_cache(*, graphs: bool = False) -> None:
    """Empty every cache in memory, and hand the pool's free memory back to the driver.

    Loaded kernels and `auto`'s timed choices stay.

    Args:
        graphs: Also free the buffers of captured CUDA graphs, which must not be replayed afterwards.
    """
    _cache.clear()
    if graphs:
        _graph_buffers.clear()
        _held_for_graphs.clear()
    _release_finished()
    if (pool := _pool()) is not None:
        pool.free_all_blocks()


def run_on(device: str, batch: Batch, work: Callable[..., Result], *arguments: Any) -> Result:
    """Call `work` with `device` current, safely under graph capture, and with a clear error for memory."""
    try:
        if device == "cpu":
            return work(*arguments)
        seal.raise_if_broken()
        index, cuda = _gpu_of(device)
        if cuda.runtime.getDevice() != index:
            with cuda.Device(index):
                return run_on(device, batch, work, *arguments)
        stream = cuda.get_current_stream()
        if stream.ptr and stream.is_capturing():  # the default stream cannot be captured
            with _kept_for_graph():
                return work(*arguments)
        if _in_flight:
            _release_finished()
        return work(*arguments)
    except OutOfMemory:
        raise
    except MemoryError as error:
        cause = str(error)
    # Raised out here so that no traceback keeps the failed call's buffers alive.
    held = "" if device == "cpu" else f", and {format_bytes(memory_info().used)} is in use"
    raise OutOfMemory(
        f"{device} ran out of memory for T = {batch.steps}, B = {batch.size} ({cause}){held}. "
        "Use a smaller batch, shorter pieces or checkpoint=True; cuprnn.explain gives the need beforehand"
    )


@functools.cache
def _gpu_of(device: str) -> tuple[int, Any]:
    return int(device.removeprefix("cuda:")), _arrays.cupy().cuda


@contextlib.contextmanager
def _kept_for_graph() -> Iterator[None]:
    """A replay writes to the same addresses, so nothing may go back to the pool."""
    cuda = _arrays.cupy().cuda
    allocate = cuda.get_allocator()

    def allocate_and_keep(size: int) -> Any:
        buffer = allocate(size)
        _graph_buffers.append(buffer)
        return buffer

    with cuda.using_allocator(allocate_and_keep):
        yield


def keep_for_graph(array: _arrays.Array) -> None:
    """For an array that a capture writes to, and that its owner may drop."""
    _graph_buffers.append(array.data)


def hold_until_done(held: object) -> None:
    """Keep arrays of another stream's pool alive until the work on the current one has finished with them."""
    stream = _arrays.cupy().cuda.get_current_stream()
    if stream.ptr and stream.is_capturing():
        _held_for_graphs.append(held)
        return
    _release_finished()
    _in_flight.append((stream.record(), held))


def _release_finished() -> None:
    with contextlib.suppress(IndexError):
        while _in_flight[0][0].done:
            oldest = _in_flight.popleft()
            if not oldest[0].done:  # another thread took the one that was seen
                _in_flight.appendleft(oldest)


def _pool() -> Any:
    """CuPy's pool, or `None` without CuPy or a driver."""
    if "cupy" not in sys.modules:
        return None
    try:
        _arrays.cupy().cuda.runtime.getDevice()
    except RuntimeError:
        return None
    return _arrays.cupy().get_default_memory_pool()
