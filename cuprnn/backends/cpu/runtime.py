"""What runs native code: the shared routines, the helper threads, and the workspace."""

import contextlib
import ctypes
import functools
import os
import threading

import numpy as np

from cuprnn._arrays import DType
from cuprnn._cache import cached
from cuprnn.backends import jit
from cuprnn.backends.cpu.native import library, moves, sharing
from cuprnn.backends.memory import address_of
from cuprnn.backends.target import LINE

MOST_THREADS = 64
_KEPT_BYTES_PER_THREAD = 16 << 20
_HUGE_PAGE = 2 << 20
_ADDRESS, _COUNT = ctypes.c_void_p, ctypes.c_int64
RUN = ctypes.CFUNCTYPE(None, _ADDRESS, _ADDRESS, _ADDRESS, _COUNT)
"""The type of `Library.run`."""


class Library:
    """`native.library`, loaded. Calls let go of the GIL."""

    def __init__(self, itemsize: int) -> None:
        code = jit.Code(library.text(jit.host(), itemsize))
        names = "gemm", "pack", "add_rows", "each", "run"
        self.gemm, self.pack, self.add_rows, self.each, self.run = map(code.address, names)
        self.serve = ctypes.CFUNCTYPE(None, _ADDRESS, _COUNT)(code.address("serve"))
        code.keep_for_ever()


library_for = functools.cache(Library)


@functools.cache
def move_for(source: DType, target: DType) -> int:
    """The address of `native.moves` for these types."""
    code = jit.Code(moves.text(source, target))
    address = code.address("move")
    code.keep_for_ever()
    return address


def allowed_threads() -> int:
    """`OMP_NUM_THREADS`, but no more than there are cores to run on."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked == "1":
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MOST_THREADS, (asked.isdecimal() and int(asked)) or cores)


class _Team:
    """Helpers sleep on a lock. Once woken, they spin in native code until no work has come for a while."""

    def __init__(self) -> None:
        self._mailboxes = Workspace(MOST_THREADS * sharing.MAILBOX_BYTES).words
        self._mailboxes[:] = 0
        self._mailboxes[sharing.YIELD_OFFSET // 8] = jit.c_function("sched_yield")
        self.wanted = self._mailboxes[sharing.WANTED_OFFSET // 8 :].data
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
        try:
            self.wake()
        except BaseException:  # Ctrl-C, while a thread starts
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self.team:
            self.release()
            self._lent.in_use.release()

    def wake(self) -> None:
        """They stay awake, since one that fell asleep could be woken only from Python."""
        if self.team:
            self._lent.wanted[0] = self._helpers
            self._lent.wake(self._helpers, self._routines)

    def release(self) -> None:
        """Let them fall asleep."""
        if self.team:
            self._lent.wanted[0] = 0


class Workspace:
    """Memory that starts on a cache line.

    One that has served as a context is kept for the next call: new pages cost more than a small pass.
    """

    def __init__(self, nbytes: int, alignment: int = LINE) -> None:
        whole = np.empty((nbytes + alignment) // 8 + 1, np.int64)
        self.words = whole[-address_of(whole) % alignment // 8 :]
        self.address, self._nbytes = address_of(self.words), nbytes

    @classmethod
    def of(cls, nbytes: int) -> "Workspace":
        """At least so many bytes."""
        try:
            if (memory := _spare().pop())._nbytes >= nbytes:
                return memory
            del memory
        except IndexError:
            pass
        # In huge pages, which NumPy asks for at this size, a matrix spreads evenly over the caches.
        return cls(nbytes + -nbytes % _HUGE_PAGE, _HUGE_PAGE)

    def __enter__(self) -> "Workspace":
        return self

    def __exit__(self, *_: object) -> None:
        shares, spare = self._nbytes // _KEPT_BYTES_PER_THREAD, _spare()
        if not spare and (shares < 4 or shares < allowed_threads()):
            spare.append(self)


@cached(1)
def _spare() -> list[Workspace]:
    return []
