"""Noticing that an array was written to between forward and backward, without a copy or a wait.

A small array is compared whole. Of a large one a sample is: runs that are evenly spread, and the end, where
a model's vectors lie. A seal is of contiguous arrays: w, x, and then those that backward reads only at times.
"""

import functools
import struct
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._errors import Error

_SAMPLE_BYTES, _RUNS, _RUN_BYTES = 16 << 10, 96, 128
_TAIL_BYTES = _SAMPLE_BYTES - _RUNS * _RUN_BYTES
_THREADS = 512
_ALWAYS_READ = 2
_NAMES = "w", "x", "the initial state, mask or reset"
_BYTE, _UNCHANGED, _ZEROS = np.dtype("uint8"), bytes(len(_NAMES)), bytes(_SAMPLE_BYTES)

_changed = memoryview(_UNCHANGED)  # a flag for each name; GPUs write to it, once `_changed_at` has pinned it


class HostSeal:
    __slots__ = ("_arrays", "_samples")

    def __init__(self, arrays: Sequence[Array], results: int, device: str, stream: int) -> None:
        self._arrays, self._samples = arrays, list(map(_sample, arrays))

    def check_before(self) -> None:
        self._check(range(_ALWAYS_READ))

    def check_after(self, results: Sequence[Array | None], all_were_read: bool, stream: int) -> None:
        if all_were_read:
            self._check(range(_ALWAYS_READ, len(self._arrays)))

    def _check(self, indices: range) -> None:
        for index in indices:
            if _sample(self._arrays[index]) != self._samples[index]:
                raise Error(_message(index))


class GpuSeal:
    """It works on a stream, so its answer comes too late to be raised at once."""

    __slots__ = ("_checksums", "_kernel", "_spans")

    def __init__(self, arrays: Sequence[Array | None], results: int, device: str, stream: int) -> None:
        arrays = [*arrays, *[None] * (results + 1 - len(arrays))]
        self._kernel, self._spans = kernel, spans = _kernel_of(len(arrays), device), _spans(arrays)
        self._checksums = kernel.allocate()
        kernel.launch(len(arrays), stream, self._checksums.ptr, 0, spans + spans)

    def check_before(self) -> None:
        """That would take a wait."""

    def check_after(self, results: Sequence[Array | None], all_were_read: bool, stream: int) -> None:
        """Where an array has changed, the results become NaN, and `raise_if_broken` then raises."""
        kernel, spans = self._kernel, self._spans + _spans(results)
        spans += [0] * (4 * kernel.arrays - len(spans))
        blocks = kernel.arrays if all_were_read else _ALWAYS_READ
        kernel.launch(blocks, stream, self._checksums.ptr, kernel.changed, spans)


class _Kernel:
    """For a seal of so many arrays; backward has no more results than that. `device` must be current.

    It calls the driver itself, since CuPy is slow to pass a struct.
    """

    def __init__(self, arrays: int, device: str) -> None:
        cupy, self.arrays, self.changed = _arrays.cupy(), arrays, _changed_at()
        macros = {"MOST": arrays, "THREADS": _THREADS, "RUNS": _RUNS, "RUN_BYTES": _RUN_BYTES}
        options = tuple(
            f"-D{name}={value}" for name, value in (macros | {"SAMPLE_BYTES": _SAMPLE_BYTES}).items()
        )
        source = Path(__file__).with_suffix(".cu").read_text("utf-8")
        self._function = cupy.RawKernel(source, "cuprnn_seal", options).kernel
        self.allocate = functools.partial(cupy.cuda.alloc, 4 * _THREADS * arrays)
        words = np.zeros(3 + 4 * arrays, np.uint64)  # the struct's address, and the struct
        self._parameters, words[0] = words.ctypes.data, words.ctypes.data + 8
        self._write = functools.partial(struct.Struct(f"{len(words) - 1}Q").pack_into, words.data, 8)
        self._launch, self._lock = cupy.cuda.driver.launchKernel, threading.Lock()

    def launch(self, blocks: int, stream: int, checksums: int, changed: int, spans: list[int]) -> None:
        with self._lock:
            self._write(checksums, changed, *spans)
            self._launch(self._function.ptr, blocks, 1, 1, _THREADS, 1, 1, 0, stream, self._parameters, 0)


_kernel_of = functools.cache(_Kernel)


def raise_if_broken() -> None:
    """For the start of a call on a GPU."""
    if _changed != _UNCHANGED:
        index, _changed[:] = bytes(_changed).index(1), _UNCHANGED
        raise Error(f"an earlier backward gave gradients of NaN, because {_message(index)}")


def _message(index: int) -> str:
    return (
        f"{_NAMES[min(index, _ALWAYS_READ)]} was written to between forward and backward, and the gradient "
        "needs the old values. Write to it after the tape's last backward, or give forward a copy"
    )


def _sample(array: np.ndarray | None) -> bytes:
    if array is None:
        return b""
    gap = array.nbytes - _SAMPLE_BYTES
    if gap <= 0:
        return array.tobytes()
    runs = np.ndarray((_RUNS, _RUN_BYTES), _BYTE, array, 0, (_RUN_BYTES + gap // _RUNS, 1))
    found = runs.tobytes() + np.ndarray(_TAIL_BYTES, _BYTE, array, array.nbytes - _TAIL_BYTES).tobytes()
    if found != _ZEROS:
        return found
    # Zeros say nothing of a sparse array, such as a one-hot x.
    words = np.ndarray(array.nbytes // 8, np.uint64, array)
    places = np.flatnonzero(words != 0)
    return places.tobytes() + words[places].tobytes()


def _spans(arrays: Sequence[Array | None]) -> list[int]:
    words: list[int] = []
    for array in arrays:
        words += (0, 0) if array is None else (array.data.ptr, array.nbytes)
    return words


@functools.cache
def _changed_at() -> int:
    global _changed
    pinned = _arrays.cupy().cuda.alloc_pinned_memory(len(_NAMES))
    _changed = memoryview(pinned).cast("B")[: len(_NAMES)]
    _changed[:] = _UNCHANGED
    return int(pinned.ptr)
