"""`Script`: a pass's launches, worked out once. A call only supplies the addresses of its buffers.

A small layer takes less time on the GPU than Python would need to describe it afresh.
"""

import array
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cuprnn.backends.fused.variant import padded

Kernel = Callable[[int, bytes, int], None]
"""`(blocks, arguments, stream)` launches it."""

Step = Callable[["Addresses", int], None]
"""`(addresses, stream)`."""

_ALIGNMENT = 256


class Addresses(NamedTuple):
    """A call's buffers, of which `Problem` and `Request` give the shapes. 0 is none."""

    scratch: int = 0
    mask: int = 0
    restart: int = 0
    mask_copy: int = 0
    restart_copy: int = 0
    kept: int = 0  # by forward for backward
    weights: int = 0
    x: int = 0
    y: int = 0
    h0: int = 0
    c0: int = 0
    h: int = 0
    c: int = 0
    narrow_c: int = 0  # c once more, in a half type
    dw: int = 0
    dx: int = 0
    dy: int = 0
    dh0: int = 0
    dc0: int = 0
    dh: int = 0
    dc: int = 0
    lengths: int = 0
    offsets: int = 0
    callers: int = 0
    nothing: int = 0

    def of(self, places: Iterable["Place"]) -> list[int]:
        return [getattr(self, buffer) + offset for buffer, offset in places]


class Place(NamedTuple):
    buffer: str  # a field of `Addresses`
    offset: int = 0  # bytes

    def plus(self, nbytes: int) -> "Place":
        return self if self is NOWHERE or not nbytes else Place(self.buffer, self.offset + nbytes)


NOWHERE = Place("nothing")
NOISE_KEY = Place("scratch")  # in memory, so that a graph can follow a new one


class Arena:
    """Hands out parts of one buffer, whose size is known in the end."""

    def __init__(self, buffer: str) -> None:
        self._buffer, self._used, self.nbytes = buffer, 0, 0

    def take(self, nbytes: int) -> Place:
        place = Place(self._buffer, self._used)
        self._used += padded(nbytes, _ALIGNMENT)
        self.nbytes = max(self.nbytes, self._used)
        return place

    @contextlib.contextmanager
    def borrowing(self) -> Iterator[None]:
        """What is taken inside serves later steps again."""
        used = self._used
        yield
        self._used = used


class Script:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.scratch = Arena("scratch")
        self.scratch.take(4)  # NOISE_KEY
        # For replay.py, by addresses.
        self.sightings: dict[Addresses, int] = {}
        self.graphs: dict[Addresses, Any] = {}

    def launch(self, launches: Sequence[tuple[Kernel, int]], fixed: bytes, places: Sequence[Place]) -> None:
        """Add kernels, each with its blocks, whose `Arguments` are `fixed` and then these addresses."""

        def step(addresses: Addresses, stream: int) -> None:
            arguments = fixed + array.array("Q", addresses.of(places)).tobytes()
            for kernel, blocks in launches:
                kernel(blocks, arguments, stream)

        self.steps.append(step)

    def run(self, addresses: Addresses, stream: int) -> None:
        for step in self.steps:
            step(addresses, stream)
