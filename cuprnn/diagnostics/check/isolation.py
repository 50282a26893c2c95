"""Call functions in a child process, so that an abort or a hang in a CUDA library is only a result."""

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

_CUDA_LIBRARY = re.compile(
    r"/\S.*/lib(?:cuda|cudart|cublas\w*|cudnn\w*|nvrtc[\w-]*)\.so[.\d]*$", re.MULTILINE
)
_SHOWN_LINES = 3
_SHOWN_CHARACTERS = 500


class Reply(NamedTuple):
    value: Any = None
    error: str | None = None
    libraries: Sequence[str] = ()  # the CUDA libraries in the child's memory after the call
    output: str = ""  # what the call printed, which is all that an abort leaves

    def summary(self) -> str:
        """The error and the last lines printed, on one line."""
        words = " ".join([self.error or "", *self.output.strip().splitlines()[-_SHOWN_LINES:]]).split()
        text = " ".join(word for word in words if word.strip("=-"))
        return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


class Child:
    """One process serves calls until one fails. The next gets a new one, as CUDA's errors are sticky."""

    def __init__(self, timeout: float = 180) -> None:
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Reply:
        """`function(*arguments)` for an importable function. Arguments and result are pickled."""
        process = self._process or self._start()
        assert process.stdin is not None and process.stdout is not None
        printed_before = self._log.seek(0, os.SEEK_END)
        watchdog = threading.Timer(self._timeout, process.kill)
        watchdog.start()
        try:
            with contextlib.suppress(OSError):  # a child that has died is reported below
                process.stdin.write(pickle.dumps((function, arguments)))
                process.stdin.flush()
            reply: Reply = pickle.load(process.stdout)
        except EOFError:
            reply = Reply(error=self._death(process, watchdog))
        finally:
            watchdog.cancel()
        self._log.seek(printed_before)
        reply = reply._replace(output=self._log.read().decode(errors="replace"))
        if reply.error is not None:
            self._stop()
        return reply

    def _start(self) -> "subprocess.Popen[bytes]":
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed in _stop)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # the very modules of this process
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
        return self._process

    def _stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(OSError), self._process, self._log:  # a request may be left unsent
                self._process.kill()
            self._process = None

    def _death(self, process: "subprocess.Popen[bytes]", watchdog: threading.Timer) -> str:
        status = process.wait()
        if watchdog.finished.wait(0.1):
            return f"no answer in {self._timeout:g} s."
        reason = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"the process died ({reason})."


def serve() -> None:
    """The child's side."""
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # whatever a library prints must not mix with the replies
    while requests.peek():
        value = error = None
        try:
            function, arguments = pickle.load(requests)  # this imports the function, which may fail
            value = function(*arguments)
        except Exception as failure:
            error = f"{type(failure).__name__}: {failure}"
        sys.stdout.flush()
        replies.write(pickle.dumps(Reply(value, error, _loaded_libraries())))


def _loaded_libraries() -> list[str]:
    maps = Path("/proc/self/maps")
    return sorted(set(_CUDA_LIBRARY.findall(maps.read_text(errors="replace")))) if maps.exists() else []
