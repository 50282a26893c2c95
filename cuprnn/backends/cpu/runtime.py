"""What runs native code: the shared routines, the helper threads, and scratch memory."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator

import numpy as np

from cuprnn.backends.cpu.native import jit, library, sharing
from cuprnn.backends.cpu.native.target import LINE

MOST_THREADS = 64
_MOST_KEPT_BYTES = 64 << 20
_ADDRESS, _COUNT = ctypes.c_void_p, ctypes.c_int64


class Library:
    """`native.library` and `native.sharing`, loaded. Calls let go of the GIL."""

    def __init__(self, itemsize: int) -> None:
        code = jit.Code(library.text(jit.host(), itemsize))
        self.gemm, self.pack, self.add_rows = map(code.address, ("gemm", "pack", "add_rows"))
        self.run = ctypes.CFUNCTYPE(None, _ADDRESS, _ADDRESS, _ADDRESS, _COUNT)(code.address("run"))
        self.serve = ctypes.CFUNCTYPE(None, _ADDRESS, _COUNT)(code.address("serve"))
        code.keep_for_ever()


library_for = functools.cache(Library)


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def aligned(nbytes: int) -> np.ndarray:
    """Bytes that start on a cache line."""
    whole = np.empty(nbytes + LINE, np.uint8)
    return whole[-address_of(whole) % LINE :][:nbytes]


def allowed_threads() -> int:
    """`OMP_NUM_THREADS`, but no more than there are cores to run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, MOST_THREADS, (asked.isdecimal() and int(asked)) or cores)


class _Team:
    """Helpers sleep on a lock. Once woken they wait for work in native code, for a fraction of a millisecond."""

    def __init__(self) -> None:
        self._mailboxes = aligned(MOST_THREADS * sharing.MAILBOX_BYTES).view(np.int64)
        self._mailboxes[:] = 0
        self._mailboxes[sharing.YIELD_OFFSET // 8] = jit.c_function("sched_yield")
        self._alarms: list[threading.Lock] = []
        self.address, self.in_use = address_of(self._mailboxes), threading.Lock()

    def wake(self, helpers: int, routines: Library) -> None:
        with contextlib.suppress(RuntimeError):  # without a new thread, the leader does its share
            while len(self._alarms) < helpers:
                alarm = threading.Lock()
                arguments = routines, alarm, len(self._alarms) + 1
                threading.Thread(target=self._serve, args=arguments, name="cuprnn", daemon=True).start()
                self._alarms.append(alarm)
        for alarm in self._alarms[:helpers]:
            if alarm.locked():
                alarm.release()

    def _serve(self, routines: Library, alarm: threading.Lock, helper: int) -> None:
        while alarm.acquire():
            routines.serve(self.address, helper)


_team = functools.cache(_Team)
if hasattr(os, "register_at_fork"):  # threads do not survive it
    os.register_at_fork(after_in_child=_team.cache_clear)


class Threads:
    """A context that lends the process's helpers to one call. While another call has them, it works alone.

    Attributes:
        team: For `native.sharing`. It is 0 without helpers.
    """

    def __init__(self, routines: Library, count: int) -> None:
        self._routines, self._helpers, self.team = routines, count - 1, 0

    def __enter__(self) -> "Threads":
        if self._helpers:
            self._lent = _team()
            if self._lent.in_use.acquire(blocking=False):
                self.team = self._lent.address
        return self

    def __exit__(self, *_: object) -> None:
        if self.team:
            self._lent.in_use.release()

    def wake(self) -> None:
        if self.team:
            self._lent.wake(self._helpers, self._routines)

    def run(self, work: int, arguments: int, shares: int) -> None:
        self.wake()
        self._routines.run(self.team, work, arguments, shares)


_spare: list[np.ndarray] = []


@contextlib.contextmanager
def scratch(nbytes: int) -> Iterator[np.ndarray]:
    """At least so many bytes. They are kept for the next call, since new pages cost more than a small pass."""
    try:
        memory = _spare.pop()
    except IndexError:
        memory = None
    if memory is None or len(memory) < nbytes:
        memory = aligned(nbytes)
    yield memory
    if len(memory) <= _MOST_KEPT_BYTES and not _spare:
        _spare.append(memory)


def free_scratch() -> None:
    _spare.clear()
