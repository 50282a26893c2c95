"""Ctrl-C during a native call."""

import signal
import subprocess
import sys

import pytest

from cuprnn.backends.interruptible import interruptibly

# The call stands for a compiler: it hears no signal, and C's `exit` has a handler that must not run under it.
PROGRAM = """
import ctypes, os, signal, sys
from cuprnn.backends.interruptible import interruptibly

libc = ctypes.CDLL(None)
libc.on_exit(libc.abort, None)
signal.signal(signal.SIGINT, signal.default_int_handler)

def compile_for_ever():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    os.kill(os.getpid(), signal.SIGINT)
    libc.sleep(600)

try:
    interruptibly(compile_for_ever)
except KeyboardInterrupt:
    print("heard")
    {leave}
"""


def test_it_gives_what_the_call_returns_or_raises():
    assert interruptibly(lambda: 3) == 3
    with pytest.raises(ZeroDivisionError):
        interruptibly(lambda: 1 / 0)


@pytest.mark.skipif(sys.platform != "linux", reason="it uses glibc's on_exit")
@pytest.mark.parametrize(("leave", "status"), [("sys.exit(3)", 3), ("raise", -signal.SIGINT)])
def test_the_process_hears_ctrl_c_and_exits(leave, status, pytestconfig):
    command = [sys.executable, "-c", PROGRAM.format(leave=leave)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=pytestconfig.rootpath)
    assert (done.stdout, done.returncode) == ("heard\n", status)
