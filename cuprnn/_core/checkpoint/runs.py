"""`Runs`: the memory that the pieces take in turn, and their streams."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._cache import cached
from cuprnn._core.checkpoint.calls import Calls
from cuprnn.backends.batch import Batch
from cuprnn.backends.interface import Memory, Saved, Scalars, Signature, Storage
from cuprnn.backends.memory import memory_on


class Runs:
    """Within `Memory.call`.

    Args:
        tapes, workspaces: Bytes. With two of each, forward takes the first workspace, and a second stream.

    Attributes:
        ahead: By how many pieces forward may be ahead of backward.
    """

    def __init__(self, calls: Calls, tapes: Sequence[Array], workspaces: Sequence[Array]) -> None:
        memory = memory_on(calls.task.device)
        self._calls, self._tapes, self.ahead = calls, itertools.cycle(tapes), len(tapes) - 1
        self._for_backward = self._for_forward = _Reused(memory, workspaces[-1], memory.stream())
        self._is_pending = False
        if self.ahead:
            self._first = _arrays.cupy().cuda.get_current_stream()
            self._second = _stream_beside(calls.task.device, self._first.ptr)
            self._event = _arrays.cupy().cuda.Event(disable_timing=True)
            self._for_forward = _Reused(memory, workspaces[0], self._second.ptr)

    def forward(self, piece: Batch, buffers: Sequence[Array], scalars: Scalars) -> Saved:
        """It follows all earlier work. Its tape lasts for `ahead` more, and is ready after `wait`."""
        if self.ahead:
            self._event.record(self._first)
            self._second.wait_event(self._event)
            self._is_pending = True
        executable, tape = self._calls.on(self._calls.forward, piece), Saved("", [next(self._tapes)])
        return executable.run(self._for_forward.anew(), piece, buffers, scalars, tape)

    def backward(
        self, signature: Signature, piece: Batch, buffers: Sequence[Array], scalars: Scalars, saved: Saved
    ) -> None:
        self._calls.on(signature, piece).run(self._for_backward.anew(), piece, buffers, scalars, saved)

    def wait(self) -> None:
        """Have later work follow every forward. The host goes on."""
        if self._is_pending:  # a capture cannot wait for a stream that it has not taken along
            self._event.record(self._second)
            self._first.wait_event(self._event)
            self._is_pending = False


class _Reused:
    """A `Memory` that gives every piece the same workspace. A CUDA graph or XLA would keep each one's own."""

    def __init__(self, memory: Memory, workspace: Array, stream: int) -> None:
        self._memory, self._workspace, self._stream, self._is_free = memory, workspace, stream, True

    def anew(self) -> Memory:
        self._is_free = True
        return cast(Memory, self)

    def allocate(self, nbytes: int) -> Storage:
        if not self._is_free or nbytes > len(self._workspace):
            return self._memory.allocate(nbytes)
        self._is_free = False
        return self._workspace

    def stream(self) -> int:
        return self._stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._memory, name)


@cached(64)
def _stream_beside(device: str, stream: int) -> Any:
    """One for each of the caller's, since a capture takes it along."""
    return _arrays.cupy().cuda.Stream(non_blocking=True)
