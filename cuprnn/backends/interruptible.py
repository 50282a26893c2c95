"""A long native call, such as a compiler's, that Ctrl-C need not wait for.

Python hears a signal only between its own instructions. So the call runs in a thread, and is left to finish
there if the caller is interrupted.
"""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

Result = TypeVar("Result")

_STACK_BYTES = 1 << 26  # compilers recurse, and a thread's stack may be as small as 128 KiB
_POLL_SECONDS = 0.1  # on Windows no signal ends a wait

_unfinished: set[Future[Any]] = set()


def interruptibly(call: Callable[[], Result]) -> Result:
    """What `call` returns or raises. It must release the GIL, and take and free its own locks and handles."""
    return side_by_side([call])[0]


def side_by_side(calls: Iterable[Callable[[], Result]]) -> list[Result]:
    """`interruptibly` for several calls, each in its own thread."""
    outcomes = list(map(_begun, calls))
    while wait(outcomes, _POLL_SECONDS).not_done:
        pass
    return [outcome.result() for outcome in outcomes]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _begun(call: Callable[[], Result]) -> Future[Result]:
    outcome: Future[Result] = Future()

    def run() -> None:
        _unfinished.add(outcome)
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)
        _unfinished.discard(outcome)

    try:
        _start(threading.Thread(target=run, name="cuprnn-compiler", daemon=True))
    except RuntimeError:  # Python is exiting, or the system allows no more threads
        outcome.set_result(call())
    return outcome


def _start(thread: threading.Thread) -> None:
    usual = threading.stack_size(_STACK_BYTES)
    try:
        thread.start()
    finally:
        # Another caller may be at the same point, and will then put the usual size back.
        if usual != _STACK_BYTES:
            threading.stack_size(usual)


@atexit.register
def _skip_destructors() -> None:
    """C's `exit` would destroy a compiler's static objects under a call that still uses them."""
    if sys.platform == "linux" and not all(each.done() for each in list(_unfinished)):
        libc = ctypes.CDLL(None)
        if hasattr(libc, "on_exit"):
            libc.fflush(None)
            libc.on_exit(libc._exit, None)  # it runs first, and is given the status
