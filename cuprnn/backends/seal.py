"""Noticing that an array was written to between forward and backward, without a copy or a wait.

A small array is compared whole. Of a large one a sample is: runs that are evenly spread, and the end, where
a model's vectors lie. A seal is of contiguous arrays: w, x and the given values, and then those that
backward reads only at times.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._cache import cached
from cuprnn._errors import Error
from cuprnn.backends.batch import Batch
from cuprnn.backends.interface import INPUTS, Signature, Task

Word = TypeVar("Word")  # an int, or an `Affine` in a command list

_SAMPLE_BYTES, _RUNS, _RUN_BYTES = 16 << 10, 96, 128
_TAIL_BYTES = _SAMPLE_BYTES - _RUNS * _RUN_BYTES
THREADS, SOURCE = 512, Path(__file__).with_suffix(".cu")
_FIRST_GIVEN = 2
_NAMES = "w", "x", "a given value", "the initial state, mask or reset"
_BYTE, _UNCHANGED, _ZEROS = np.dtype("uint8"), bytes(len(_NAMES)), bytes(_SAMPLE_BYTES)

_changed = memoryview(_UNCHANGED)  # a flag for each name; GPUs write to it, once `changed_at` has pinned it


class HostSeal:
    """`always` is as `always_read` gives it."""

    __slots__ = ("_always", "_arrays", "_samples")

    def __init__(self, arrays: Sequence[np.ndarray], always: int) -> None:
        self._arrays, self._samples, self._always = arrays, list(map(_sample, arrays)), always

    def check(self, the_rest: bool = False) -> None:
        """Those that backward always reads, or else `the_rest`."""
        for index in range(self._always, len(self._arrays)) if the_rest else range(self._always):
            if _sample(self._arrays[index]) != self._samples[index]:
                raise Error(_message(-1 if the_rest else min(index, _FIRST_GIVEN)))


def always_read(task: Task) -> int:
    """How many of a seal's arrays every backward reads."""
    return _FIRST_GIVEN + len(task.given)


def checksum_bytes(task: Task) -> int:
    """Of the buffer "seal"."""
    return 4 * THREADS * most_arrays(task)


def macros(task: Task) -> tuple[str, ...]:
    sizes = {"THREADS": THREADS, "RUNS": _RUNS, "RUN_BYTES": _RUN_BYTES, "SAMPLE_BYTES": _SAMPLE_BYTES}
    sizes |= {"MOST": most_arrays(task), "ALWAYS_READ": always_read(task)}
    return tuple(f"-D{name}={value}" for name, value in sizes.items())


def arguments(
    signature: Signature, task: Task, span_of: Callable[[str], tuple[Word, Word]], all_were_read: bool
) -> tuple[int, list[Word | int]]:
    """The blocks of seal.cu's launch, and the words of its struct. `span_of` gives an address and a size.

    Forward it takes the checksums, and backward it compares them. That answer comes too late to be raised at
    once. So the results become NaN, and `raise_if_broken` then raises.
    """
    names = [name for name in signature.buffers if not name.endswith("[exact]")]
    borrowed = [name for name in names if name.startswith(INPUTS)]
    results = [name for name in names if name.startswith(("dw", "dx", "dinitial", "dgiven"))]
    words: list[Word | int] = [span_of("seal")[0], changed_at() if signature.backward else 0]
    most = most_arrays(task)
    for own in (borrowed, results):
        words += [word for name in own for word in span_of(name)] + [0, 0] * (most - len(own))
    return len(borrowed) if all_were_read else always_read(task), words


def is_in_pass(backend: str, batch: Batch) -> bool:
    """`fused` takes and compares the checksums among its own launches, if it has any."""
    return backend == "fused" and batch.rows > 0


def launch(
    signature: Signature, task: Task, buffers: Sequence[Array], all_were_read: bool, stream: int
) -> None:
    """For a back end that leaves "seal" alone."""
    named = zip(signature.buffers, buffers, strict=True)
    spans = {name: (each.data.ptr, each.nbytes) for name, each in named}
    blocks, fields = arguments(signature, task, spans.__getitem__, all_were_read)
    words = np.array([0, *fields], np.uint64)  # the struct's address, and the struct
    words[0] = (start := words.ctypes.data) + 8
    function = _function(task)
    # CuPy's own launcher is slow to pass a struct.
    _arrays.cupy().cuda.driver.launchKernel(function.ptr, blocks, 1, 1, THREADS, 1, 1, 0, stream, start, 0)


def most_arrays(task: Task) -> int:
    """That the struct has room for, both borrowed ones and results."""
    return 4 + len(task.state_sizes) + len(task.given)


@cached()
def _function(task: Task) -> Any:
    return _compiled(macros(task), task.device)


@functools.cache
def _compiled(options: tuple[str, ...], device: str) -> Any:
    return _arrays.cupy().RawKernel(SOURCE.read_text("utf-8"), "cuprnn_seal", options).kernel


def raise_if_broken() -> None:
    """For the start of a call on a GPU."""
    if _changed != _UNCHANGED:
        index, _changed[:] = bytes(_changed).index(1), _UNCHANGED
        raise Error(f"an earlier backward gave gradients of NaN, because {_message(index)}")


def _message(index: int) -> str:
    return (
        f"{_NAMES[index]} was written to between forward and backward, and the gradient "
        "needs the old values. Write to it after the tape's last backward, or give forward a copy"
    )


def _sample(array: np.ndarray) -> bytes:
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


@functools.cache
def changed_at() -> int:
    global _changed
    pinned = _arrays.cupy().cuda.alloc_pinned_memory(len(_NAMES))
    _changed = memoryview(pinned).cast("B")[: len(_NAMES)]
    _changed[:] = _UNCHANGED
    return int(pinned.ptr)
