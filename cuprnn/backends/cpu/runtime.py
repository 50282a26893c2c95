"""What runs native code: the routines and kernels loaded, the helper threads, and the workspace."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import numpy as np

from cuprnn._arrays import DType
from cuprnn._cache import cached
from cuprnn.backends import commands, jit
from cuprnn.backends.cpu.loop_nest import LoopNest
from cuprnn.backends.cpu.native import kernel, library, moves, scan_kernel, sharing
from cuprnn.backends.cpu.scan_plan import ScanPlan
from cuprnn.backends.interruptible import interruptibly, usable_cores
from cuprnn.backends.memory import address_of
from cuprnn.backends.target import LINE

MOST_THREADS = 64
_KEPT_BYTES_PER_THREAD = 16 << 20
_HUGE_PAGE = 2 << 20
_FIRST_PROCESS = os.getpid()
_FORKED = 0x40  # Linux's flag for a process that has run no program of its own
_ADDRESS, _COUNT = ctypes.c_void_p, ctypes.c_int64
RUN = ctypes.CFUNCTYPE(None, _ADDRESS, _COUNT, _COUNT, _ADDRESS, _ADDRESS, _COUNT)
"""The type of `Library.run`."""


class Library:
    """`native.library`, loaded. Calls let go of the GIL."""

    def __init__(self, itemsize: int) -> None:
        code = jit.Code(library.text(jit.host(), itemsize))
        self.gemm, self.pack, self.add_rows = map(code.address, ("gemm", "pack", "add_rows"))
        names = "run", "share_out", "each", "every"
        self.run, self.share_out, self.each, self.every = map(code.address, names)
        self.serve = ctypes.CFUNCTYPE(None, _ADDRESS)(code.address("serve"))
        code.keep_for_ever()


class Kernel:
    """
    Attributes:
        slots: The names of its arguments.
        constants: Those that are the same in every call.
    """

    def __init__(self, writer: kernel.Writer | scan_kernel.Writer, itemsize: int) -> None:
        routines, self._code, self.slots = library_for(itemsize), jit.Code(writer.text), writer.slots
        self.address = self._code.address
        shared = "gemm", "pack", "add_rows", "share_out"
        self.constants: dict[Hashable, int] = {name: getattr(routines, name) for name in shared}
        named = [name for name in self.slots if isinstance(name, tuple)]
        self.constants |= {name: jit.c_function(name[1]) for name in named if name[0] == "function"}
        with np.errstate(all="ignore"):
            self._arrays = {n: np.frombuffer(n[1]).astype(f"f{itemsize}") for n in named if n[0] == "array"}
        self.constants |= {name: address_of(array) for name, array in self._arrays.items()}


library_for = functools.cache(Library)


@cached()
def kernel_for(nest: LoopNest) -> Kernel:
    return Kernel(kernel.Writer(nest, jit.host()), nest.layout.itemsize)


@cached()
def scan_kernel_for(plan: ScanPlan) -> Kernel:
    return Kernel(scan_kernel.Writer(plan, jit.host()), plan.itemsize)


@functools.cache
def move_for(source: DType, target: DType) -> int:
    """The address of `native.moves` for these types."""
    code = jit.Code(moves.text(source, target))
    address = code.address("move")
    code.keep_for_ever()
    return address


def run_until_stopped(routines: Library, words: Sequence[int], stopped: ctypes.c_int64) -> None:
    """`Library.run` in a thread. Ctrl-C sets `stopped`, and waits until no native code uses the buffers."""
    running = threading.Lock()

    def run() -> None:
        with running:
            if not stopped.value:
                RUN(routines.run)(*words)

    try:
        interruptibly(run)
    except BaseException:
        stopped.value = 1
        while running.locked():
            with contextlib.suppress(KeyboardInterrupt):
                time.sleep(0.001)
        raise


def allowed_threads() -> int:
    """`OMP_NUM_THREADS`, but no more than there are cores to run on."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked == "1":
        return 1
    cores = usable_cores()
    return min(cores, MOST_THREADS, (asked.isdecimal() and int(asked)) or cores)


class Pool:
    """The threads' mailboxes. A helper spins for a while after its work, and then sleeps until it gets more.

    It sleeps on one of CPython's plain locks, which every platform has, and which need no GIL.

    Attributes:
        address: That of the caller's mailbox. Work that is posted where there is no helper comes back.
        in_use: Held by the one call that has the helpers.
    """

    def __init__(self) -> None:
        memory = Workspace(MOST_THREADS * sharing.MAILBOX_BYTES, sharing.MAILBOX_BYTES)
        self._boxes = memory.words[: memory.nbytes // 8].reshape(MOST_THREADS, -1)
        self._boxes[:] = 0
        self.address, self.in_use, self._threads = memory.address, threading.Lock(), 1
        self._fill(slice(None), sched_yield=jit.c_function("sched_yield"))

    def grow(self, threads: int, routines: Library) -> None:
        with contextlib.suppress(RuntimeError):  # without a new thread, a leader does its share
            while self._threads < threads:
                arguments = routines, self._threads
                threading.Thread(target=self._serve, args=arguments, name="cuprnn", daemon=True).start()
                self._threads += 1

    def _serve(self, routines: Library, index: int) -> None:
        names = (f"PyThread_{each}_lock" for each in ("allocate", "acquire", "release"))
        allocate, acquire, release = (commands.address_of(ctypes.pythonapi[name]) for name in names)
        alarm = ctypes.PYFUNCTYPE(_ADDRESS)(allocate)()
        ctypes.PYFUNCTYPE(ctypes.c_int, _ADDRESS, ctypes.c_int)(acquire)(alarm, 1)
        self._fill(index, alarm=alarm, acquire=acquire, release=release)
        routines.serve(self.address + index * sharing.MAILBOX_BYTES)

    def _fill(self, boxes: int | slice, **fields: int) -> None:
        """Word by word, since a leader may be writing the others."""
        for name, word in fields.items():
            self._boxes[boxes, sharing.Mailbox._fields.index(name)] = word


class _OpenMpPool(Pool):
    """Its helpers are the threads of the OpenMP runtime that this library is linked to."""

    def __init__(self, linked: ctypes.CDLL) -> None:
        super().__init__()
        parallel, number = map(commands.address_of, (linked.GOMP_parallel, linked.omp_get_thread_num))
        self._fill(0, parallel=parallel, thread_number=number)
        self._threads = MOST_THREADS


def helpers_for(buffer: object) -> tuple[Pool, int]:
    """Those of a call that has such a buffer, and the most threads that it may use."""
    torch, allowed = sys.modules.get("torch"), allowed_threads()
    if torch and isinstance(buffer, getattr(torch, "Tensor", ())):
        allowed = min(allowed, theirs := torch.get_num_threads())
        # PyTorch's threads spin for milliseconds after their work, and would keep ours off the cores.
        if allowed > 1 and allowed + theirs - 1 > usable_cores():
            return _pool_of(torch._C.__file__), allowed
    return pool(), allowed


@functools.cache
def _pool_of(library: str) -> Pool:
    """After a fork, OpenMP would wait for the parent's threads. Linux tells of one before this import."""
    with contextlib.suppress(OSError, AttributeError):  # not every build has GNU's OpenMP
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if os.getpid() == _FIRST_PROCESS and not flags & _FORKED:
            return _OpenMpPool(ctypes.CDLL(library))
    return pool()


pool = functools.cache(Pool)
if hasattr(os, "register_at_fork"):  # threads do not survive it
    os.register_at_fork(after_in_child=pool.cache_clear)
    os.register_at_fork(after_in_child=_pool_of.cache_clear)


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
