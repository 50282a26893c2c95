"""`Script`: a layer's launches, worked out once. A call only supplies the addresses of its buffers.

A small layer takes less time on the GPU than Python would need to describe it afresh.
"""

import contextlib
import enum
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cuprnn.backends.fused.variant import padded

Kernel = Callable[[int, bytes, int], None]
"""`(blocks, arguments, stream)` launches it."""

Step = Callable[[Sequence[int], int], None]
"""`(addresses, stream)`. There is an address for each `Buffer`; 0 is none."""

_ALIGNMENT = 256


class Buffer(enum.IntEnum):
    """Those from `NOISE_KEY` to `FORWARD_Y` go to the time loop as they are, in this order."""

    NOISE_KEY = 0
    LENGTHS = 1
    OFFSETS = 2
    CALLERS = 3
    MASK = 4
    RESTART = 5
    WEIGHTS = 6
    GRADIENTS = 7
    FIRST_H = 8
    FIRST_C = 9
    LAST_H = 10
    LAST_C = 11
    FORWARD_H0 = 12
    FORWARD_Y = 13
    X = 14
    Y = 15  # backward: dy
    DX = 16
    KEPT = 17  # from forward for backward
    SCRATCH = 18
    NOTHING = 19


class Place(NamedTuple):
    buffer: int
    offset: int = 0  # bytes

    def plus(self, nbytes: int) -> "Place":
        return Place(self.buffer, self.offset + nbytes)


NOWHERE = Place(Buffer.NOTHING)


class Arena:
    """Hands out parts of one buffer, whose size is known in the end."""

    def __init__(self, buffer: Buffer) -> None:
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
        self.scratch = Arena(Buffer.SCRATCH)
        self.scratch.take(4)  # the noise key, which is in memory so that a graph can follow a new one
        # For replay.py, by addresses.
        self.sightings: dict[tuple[int, ...], int] = {}
        self.graphs: dict[tuple[int, ...], Any] = {}

    def launch(self, launches: Sequence[tuple[Kernel, int]], fixed: bytes, places: Sequence[Place]) -> None:
        """Add kernels, each with its blocks, whose `Arguments` are `fixed` and then these addresses."""
        pack = struct.Struct(f"{len(fixed)}s{len(places)}P").pack
        plain = [(int(buffer), offset) for buffer, offset in places]

        def step(addresses: Sequence[int], stream: int) -> None:
            arguments = pack(fixed, *[addresses[buffer] + offset for buffer, offset in plain])
            for kernel, blocks in launches:
                kernel(blocks, arguments, stream)

        self.steps.append(step)

    def run(self, addresses: Sequence[int], stream: int) -> None:
        for step in self.steps:
            step(addresses, stream)
