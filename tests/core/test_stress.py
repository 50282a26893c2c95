"""What a week-long run meets: endless shapes, too little memory, huge arrays and a broken kernel cache."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cuprnn
from cuprnn.backends import disk_cache
from tests.support import (
    CPU,
    CUDNN,
    FUSED,
    assert_results_close,
    check,
    infer,
    named,
    on,
    on_gpu,
    random_case,
    run,
    train,
    widened,
)

pytestmark = [pytest.mark.stress, pytest.mark.gpu]
fast = on(CUDNN, FUSED)
MIB = 2**20


def footprint():
    """Bytes in the process's resident set, and in live arrays on the GPU."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE"), cuprnn.memory_info().used


def assert_flat(before):
    host_growth, device_growth = np.subtract(footprint(), before)
    assert host_growth < 16 * MIB
    assert device_growth < MIB


@fast
def test_memory_is_flat_over_10000_changing_calls(target):
    case, rng = random_case(precision="float16", steps=12, size=32), np.random.default_rng(0)
    moved = case.to(target)
    for index in range(10_000):
        if index == 3000:
            before, pooled = footprint(), cuprnn.memory_info().pooled
        steps, size = rng.integers(1, (13, 33))
        lengths = rng.integers(0, steps + 1, size) if index % 2 else None
        piece = moved.but(x=moved.x[:steps, :size], dy=moved.dy[:steps, :size], state=None, dstate=None)
        (infer if index % 7 else train)(piece.but(lengths=lengths))
    assert_flat(before)
    assert cuprnn.memory_info().pooled < pooled + 64 * MIB
    check(case, target)


@fast
def test_a_new_length_on_every_call_compiles_and_tunes_nothing(target, tmp_path, monkeypatch):
    moved = random_case(precision="float16", steps=2000, size=2).to(target)
    for steps in (*(2**power for power in range(11)), 2000):
        infer(moved.but(x=moved.x[:steps]))
    monkeypatch.setenv("CUPRNN_CACHE_DIR", str(tmp_path))  # anything new would be written here
    for steps in range(2000, 0, -1):
        if steps == 1500:
            before = footprint()
        infer(moved.but(x=moved.x[:steps]))
    assert_flat(before)
    assert not list(tmp_path.iterdir())


@on_gpu
def test_running_out_of_memory_gives_the_size_and_the_next_call_works(target):
    import cupy

    case = random_case(precision="float32")
    moved, pool = case.to(target), cupy.get_default_memory_pool()
    with pytest.raises(cuprnn.OutOfMemory, match=r"T = 1048576, B = 65536 .*[\d,]{13,} bytes"):
        train(moved.but(x=cupy.broadcast_to(moved.x[:1, :1], (2**20, 2**16, 11)), state=None))
    check(case, target)

    # Room for x but not for the tape, so that the failure comes from inside the back end.
    x = cupy.zeros((64, 2**14, 11), "float32")
    cuprnn.clear_cache()
    used = cuprnn.memory_info().used
    pool.set_limit(size=pool.total_bytes() + 128 * MIB)
    try:
        with pytest.raises(cuprnn.OutOfMemory, match=r"T = 64, B = 16384 .*bytes"):
            train(moved.but(x=x, state=None, dy=None, dstate=None))
        with pytest.raises(cuprnn.OutOfMemory, match=r"2\.0 GiB"):
            cuprnn.init("lstm", 8192, 8192, device="cuda")
    finally:
        pool.set_limit(size=0)
    assert cuprnn.memory_info().used < used + 64 * MIB
    check(case, target)


def test_offsets_past_two_to_the_31():
    import cupy

    if cupy.cuda.runtime.memGetInfo()[1] < 70 * 2**30:
        pytest.skip("needs a GPU with 70 GiB")
    # In turn, since parallel workers would not fit side by side.
    for backend, ragged in (("fused", False), ("fused", True), ("cudnn", False)):
        try:
            check_a_huge_batch(cupy, backend, ragged)
        finally:
            cuprnn.clear_cache()


def check_a_huge_batch(cupy, backend, ragged):
    """Only four sequences have a gradient, so the reference can give all of dw from them alone."""
    steps, size, chosen = 520, 2**15, [0, 1, 2**15 - 2, 2**15 - 1]
    case = random_case("rnn_tanh", precision="float16", input_size=8, hidden_size=128, steps=steps, size=4)
    case = case.but(state=None, dstate=None, lengths=[steps - ragged, steps, steps, steps])
    lengths = np.full(size, steps)
    lengths[chosen] = case.options["lengths"]

    def spread(few):
        whole = cupy.zeros((steps, size, few.shape[2]), few.dtype)
        for index, sequence in enumerate(chosen):
            whole[:, sequence] = cupy.asarray(few[:, index].copy())
        return whole

    def gather(whole):
        return np.stack([whole[:, sequence].copy().get() for sequence in chosen], axis=1)

    y, state, tape = cuprnn.forward(case.w.to("cuda"), spread(case.x), lengths=lengths, backend=backend)
    assert y.size > 2**31
    assert tape.backend == backend
    dw, dx, dstate = cuprnn.backward(tape, spread(case.dy))
    results = named(gather(y), (gather(state.h), None), dw, gather(dx), (gather(dstate.h), None))
    assert_results_close(results, run(widened(case), CPU), case)


@pytest.fixture
def start_process(pytestconfig, monkeypatch):
    """Starts a process that checks the fused back end, with this folder as its cache."""
    program = "from tests.support import *; check(random_case('rnn_tanh', precision='float16'), FUSED)"

    def start(folder):
        monkeypatch.setenv("CUPRNN_CACHE_DIR", str(folder))
        return subprocess.Popen([sys.executable, "-c", program], cwd=pytestconfig.rootpath)

    return start


def assert_sound(folder):
    entries = list(folder.iterdir())
    assert entries
    assert all(disk_cache.read(entry.name) and entry.suffix != ".partial" for entry in entries)
    return entries


def test_two_processes_fill_the_kernel_cache_at_once(start_process, tmp_path):
    processes = [start_process(tmp_path) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert_sound(tmp_path)


def test_a_damaged_kernel_cache_is_mended(start_process, tmp_path):
    assert start_process(tmp_path).wait() == 0
    for entry in assert_sound(tmp_path):
        entry.write_bytes(entry.read_bytes()[: entry.stat().st_size // 2])
    assert start_process(tmp_path).wait() == 0
    assert_sound(tmp_path)


def test_a_kernel_cache_that_cannot_be_written(start_process, tmp_path):
    read_only, blocked = tmp_path / "read-only", tmp_path / "file"
    read_only.mkdir(mode=0o555)
    blocked.touch()  # root may write anywhere, but not even root beneath a file
    processes = [start_process(folder) for folder in (read_only, blocked / "cache")]
    assert [process.wait() for process in processes] == [0, 0]
