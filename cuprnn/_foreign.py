"""Running CuPy on a stream that a framework owns."""

import functools
from typing import Any, NamedTuple

from cuprnn import _arrays


class _Handle(NamedTuple):
    pointer: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


def stream_on(index: int, pointer: int) -> Any:
    """Make GPU `index` current, and return the stream at `pointer` for use in a `with` block."""
    # Also where it is current already: a framework's worker thread may have no context bound yet.
    _arrays.cupy().cuda.runtime.setDevice(index)
    return _wrapped(index, pointer)


# Never evicted: CuPy's finaliser may destroy the stream. Frameworks reuse a small, fixed set.
@functools.cache
def _wrapped(index: int, pointer: int) -> Any:
    streams = _arrays.cupy().cuda.Stream
    return streams.from_external(_Handle(pointer)) if pointer else streams.null
