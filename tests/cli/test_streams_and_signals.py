"""The command in a process of its own: closed or narrow streams, pipes and signals."""

import io
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import cuprnn

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX's streams and signals")

W = cuprnn.init("gru", 3, 4, seed=0)
KILLED_WHILE_WRITING = """
import os, sys
from cuprnn.cli import main
from cuprnn.convert._formats import own
own.write = lambda w, path, _: (path.write_bytes(b"half"), os.kill(os.getpid(), int(sys.argv[1])))
main(["convert", "model", "old", "--force"])
"""


@pytest.fixture
def python(tmp_path):
    cuprnn.save(W, tmp_path / "model")

    def run(*arguments, redirect="", input=b"", **environment):
        environment = os.environ | {"PYTHONPATH": str(Path(cuprnn.__file__).parents[1])} | environment
        command = ["sh", "-c", f'exec "$@" {redirect}', "sh", sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, input=input, capture_output=True)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("redirect", [">&-", ">&- 2>&-"])
def test_the_demo_runs_with_closed_streams(python, redirect):
    done = python("-m", "cuprnn", "demo", "--device", "cpu", "--steps", "1", redirect=redirect)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.slow
def test_a_name_that_the_terminal_cannot_show_is_escaped(python):
    for arguments in (["convert", "model", "模型"], ["inspect", "模型"]):
        done = python("-m", "cuprnn", *arguments, PYTHONIOENCODING="cp1252")
        assert done.returncode == 0 and rb"\u6a21\u578b" in done.stdout, done.stderr


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_run_reads_its_input_from_a_pipe(python, tmp_path, save):
    save(piped := io.BytesIO(), x := np.random.default_rng(0).standard_normal((5, 2, 3)).astype("float32"))
    arguments = "-m cuprnn run model --input /dev/stdin --output y.npy"
    assert python(*arguments.split(), input=piped.getvalue()).returncode == 0
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), cuprnn.infer(W, x)[0])


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_leaves_no_draft_and_the_old_file(python, tmp_path, name):
    number = getattr(signal, name)
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip(f"{name} is ignored here")
    (tmp_path / "old").write_bytes(b"old")
    assert python("-c", KILLED_WHILE_WRITING, str(int(number))).returncode == -number
    assert sorted(os.listdir(tmp_path)) == ["model", "old"] and (tmp_path / "old").read_bytes() == b"old"


def test_saving_leaves_the_handlers_as_they_were_and_works_on_any_thread(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    cuprnn.save(W, tmp_path / "a")
    assert signal.getsignal(signal.SIGTERM) == before
    (thread := threading.Thread(target=cuprnn.save, args=(W, tmp_path / "b"))).start()
    thread.join()
    np.testing.assert_array_equal(cuprnn.load(tmp_path / "b").flat, W.flat)
