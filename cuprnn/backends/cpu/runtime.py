"""What runs native code: the routines and kernels loaded, the helper threads, and the workspace."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Hashable

import numpy as np

from cuprnn._arrays import DType
from cuprnn._cache import cached
from cuprnn.backends import jit
from cuprnn.backends.cpu.loop_nest import LoopNest
from cuprnn.backends.cpu.native import kernel, library, moves, sharing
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


class Kernel:
    """
    Attributes:
        slots: The names of its arguments.
        constants: Those that are the same in every call.
    """

    def __init__(self, nest: LoopNest) -> None:
        routines, writer = library_for(nest.layout.itemsize), kernel.Writer(nest, jit.host())
        self._code, self.slots = jit.Code(writer.text), writer.slots
        self.address = self._code.address("kernel")
        functions = [name for name in self.slots if isinstance(name, tuple) and name[0] == "function"]
        self.constants: dict[Hashable, int] = {"gemm": routines.gemm, "add_rows": routines.add_rows}
        self.constants |= {name: jit.c_function(name[1]) for name in functions}


library_for, kernel_for = functools.cache(Library), cached()(Kernel)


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


class Team:
    """Helpers sleep on a lock. Once woken, they spin in native code until no work has come for a while.

    Attributes:
        in_use: Held by the one call that has them.
    """

    def __init__(self) -> None:
        self._mailboxes = Workspace(MOST_THREADS * sharing.MAILBOX_BYTES).words
        self._mailboxes[:] = 0
        self._mailboxes[sharing.YIELD_OFFSET // 8] = jit.c_function("sched_yield")
        self._wanted = self._mailboxes[sharing.WANTED_OFFSET // 8 :].data
        self._alarms: list[threading.Lock] = []
        self._address, self.in_use = address_of(self._mailboxes), threading.Lock()

    def wake(self, helpers: int, routines: Library) -> int:
        """Returns the mailboxes' address. They stay awake until `rest`, since only Python can wake them."""
        self._wanted[0] = helpers
        with contextlib.suppress(RuntimeError):  # without a new thread, the leader does its share
            while len(self._alarms) < helpers:
                alarm = threading.Lock()
                arguments = routines, alarm, len(self._alarms) + 1
                threading.Thread(target=self._serve, args=arguments, name="cuprnn", daemon=True).start()
                self._alarms.append(alarm)
        for alarm in self._alarms[:helpers]:
            if alarm.locked():
                alarm.release()
        return self._address

    def rest(self) -> None:
        self._wanted[0] = 0

    def _serve(self, routines: Library, alarm: threading.Lock, helper: int) -> None:
        while alarm.acquire():
            routines.serve(self._address, helper)


team = functools.cache(Team)
if hasattr(os, "register_at_fork"):  # threads do not survive it
    os.register_at_fork(after_in_child=team.cache_clear)


class Workspace:
    """Memory that starts on a cache line."""

    def __init__(self, nbytes: int, alignment: int = LINE) -> None:
        whole = np.empty((nbytes + alignment) // 8 + 1, np.int64)
        self.words = whole[-address_of(whole) % alignment // 8 :]
        self.address, self.nbytes = address_of(self.words), nbytes


def borrow(nbytes: int) -> Workspace:
    """At least so many bytes."""
    try:
        if (found := _spare().pop()).nbytes >= nbytes:
            return found
    except IndexError:
        pass
    # In huge pages, which NumPy asks for at this size, a matrix spreads evenly over the caches.
    return Workspace(nbytes + -nbytes % _HUGE_PAGE, _HUGE_PAGE)


def give_back(workspace: Workspace) -> None:
    """One is kept for the next call: new pages cost more than a small pass."""
    shares, spare = workspace.nbytes // _KEPT_BYTES_PER_THREAD, _spare()
    if not spare and (shares < 4 or shares < allowed_threads()):
        spare.append(workspace)


_spare: Callable[[], list[Workspace]] = cached(1)(list)
