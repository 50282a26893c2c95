"""Runs the fused back end's own kernel sources and launch code on the CPU.

This finds index and protocol errors cheaply. It says nothing of a GPU's memory ordering or speed.
"""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from cuprnn.backends.commands import address_of
from cuprnn.backends.fused.plan import Limits
from cuprnn.backends.fused.runtime import compiler
from cuprnn.backends.fused.runtime.gpu import Gpu
from cuprnn.backends.fused.runtime.launches import SCALE_64
from tests.support import dtype_of

HEADER = Path(__file__).with_name("host_primitives.h")
SMALL_GPU = Limits(90, 8, 160_000, (4, 2, 2))
_FENCE = 256
_FAILURES = {0: "has no blocks", 1: "hangs", 2: "was launched wrongly", 3: "has a race in shared memory"}


class HostGpu:
    """What `cuprnn.backends.fused.runtime.gpu.Gpu` offers, on NumPy arrays."""

    has_watchdog = has_fast_tf32 = False
    _record_kernels = Gpu._record_kernels

    def __init__(self, folder, limits=SMALL_GPU):
        self.folder, self.limits, self.launched, self._fenced, self._constants = folder, limits, [], [], []

    @property
    def architecture(self):
        return self.limits.architecture

    @property
    def has_wgmma(self):
        return self.architecture == 90

    def empty(self, shape, dtype):
        """Fresh arrays hold NaN, and lie between fences that show a stray write."""
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        raw = np.full(nbytes + 3 * _FENCE, 0xFF, np.uint8)
        raw = raw[-raw.ctypes.data % _FENCE :][: nbytes + 2 * _FENCE]
        self._fenced.append(raw)
        return raw[_FENCE : _FENCE + nbytes].view(dtype).reshape(shape)

    def refusal(self):
        return None

    def enter(self):
        pass

    def compile(self, needed, likely=tuple):
        likely()  # so that it is lowered for every case

    def record(self, launches, recorder, as_graphs=False):
        Gpu.record(self, launches, recorder)

    def clear(self, recorder, address, nbytes):
        recorder.call(address_of(ctypes.memset), address, 0, nbytes)

    def constant(self, values):
        self._constants.append(np.ascontiguousarray(values))
        return self._constants[-1].ctypes.data

    def function(self, kernel):
        source, name, threads, shared_bytes, cluster, cooperative, _ = kernel
        assert shared_bytes <= self.limits.shared_bytes

        def launch(blocks, arguments):
            per_sm = 1 if shared_bytes else 256 // threads
            assert not cooperative or blocks <= per_sm * self.limits.resident_blocks(cluster)
            function, size = getattr(_compiled(self.folder, source), name), ctypes.sizeof(arguments)
            status = function(
                blocks, threads, shared_bytes, cluster, cooperative, ctypes.byref(arguments), size
            )
            assert blocks > 0 and not status, f"{name} of {source.file} {_FAILURES[status]}"
            assert all((raw[:_FENCE] == 0xFF).all() and (raw[-_FENCE:] == 0xFF).all() for raw in self._fenced)
            self.launched.append(f"{Path(source.file).stem}.{name}")

        return SimpleNamespace(record=lambda recorder, *call: recorder.python(lambda _: launch(*call)))

    def gemm(self, form):
        dtype = dtype_of(form.precision)
        dtypes = dtype, dtype, np.dtype("float32") if form.itemsizes[2] > dtype.itemsize else dtype
        transposed = form.a_transposed, form.b_transposed, False

        def multiply(problem, words):
            m, n, k, a, b, c, *strides, workspace, scale = words
            assert all(size <= most for size, most in zip((m, n, k), problem.bucket, strict=True))
            assert not any(each % problem.alignment or each >> 63 for each in (a, b, c, *strides))
            ctypes.memset(workspace, 0xFF, problem.workspace_bytes)
            scale = np.uint64(scale).view(float) if problem.is_scaled else 1
            for index in range(problem.matrices):
                starts = [first + index * stride for first, stride in zip((a, b, c), strides, strict=True)]
                left, right, target = map(
                    _view, starts, [(m, k), (k, n), (m, n)], form.pitches, transposed, dtypes
                )
                with np.errstate(all="ignore"):
                    result = scale * left.astype(float) @ right.astype(float)
                    target[...] = result + target.astype(float) if problem.accumulate else result
            self.launched.append("gemm")

        def record(recorder, problem):
            scale = SCALE_64 if problem.is_scaled else 0
            values = *problem.shape, *problem.starts, *problem.strides, problem.workspace, scale
            words = (ctypes.c_uint64 * len(values)).from_address(recorder.array(*values))
            recorder.python(lambda _: multiply(problem, words))

        return SimpleNamespace(record=record)


def _view(address, shape, pitch, transposed, dtype):
    rows, columns = shape[::-1] if transposed else shape
    assert pitch >= columns
    memory = (ctypes.c_char * (((rows - 1) * pitch + columns) * dtype.itemsize)).from_address(address)
    matrix = np.ndarray((rows, columns), dtype, memory, strides=(pitch * dtype.itemsize, dtype.itemsize))
    return matrix.T if transposed else matrix


@functools.cache
def _compiled(folder, source):
    library = folder / f"{hashlib.sha256(repr(source).encode()).hexdigest()}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory() as name:
            own = Path(name)
            (own / compiler.GENERATED).write_text(source.generated)
            options = "-O0 -w -fno-gnu-unique -fno-strict-aliasing -x c++ -c"
            options += " -fsanitize=thread --param tsan-instrument-func-entry-exit=0"
            options += " -D_GLIBCXX_BITS_SPECFUN_H"  # spares parsing most of <math.h>
            headers = [f"-I{compiler.KERNELS}", f"-I{own}", "-include", HEADER]
            _gcc(
                own / "kernels.o", *options.split(), *headers, *source.macros, compiler.KERNELS / source.file
            )
            # Linked apart, or g++ would add the sanitizer's own library.
            _gcc(library, "-shared", own / "kernels.o", _race_finder(folder))
    return ctypes.CDLL(str(library))


def _race_finder(folder):
    if not (library := folder / "races.so").exists():
        _gcc(library, "-O3", "-shared", HEADER.with_name("races.cpp"))
    return library


def _gcc(output, *arguments):
    """Workers share the folder, so `output` appears whole or not at all."""
    partial = output.with_suffix(f".{os.getpid()}")
    command = ["g++", "-std=c++17", "-fPIC", *arguments, "-o", partial]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    partial.replace(output)
