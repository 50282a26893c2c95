"""Runs the fused back end's own kernel sources and launch code on the CPU.

This finds index and protocol errors cheaply. It says nothing of a GPU's memory ordering or speed.
"""

import ctypes
import functools
import hashlib
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from cuprnn.backends.fused import compiler
from cuprnn.backends.fused.tiling import Limits
from tests.support import dtype_of

HEADER = Path(__file__).with_name("host_primitives.h")
SMALL_GPU = Limits(90, 8, 160_000, (4, 2, 2))
_FENCE = 256
_FAILURES = {1: "hangs", 2: "was launched wrongly", 3: "has a race in shared memory"}


class PoisonedNumpy:
    """NumPy, but fresh arrays hold NaN and lie between fences that show a stray write."""

    def __init__(self):
        self.fenced = []

    def __getattr__(self, name):
        return getattr(np, name)

    def empty(self, shape, dtype):
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self.fenced.append(np.full(nbytes + 2 * _FENCE, 0xFF, np.uint8))
        return self.fenced[-1][_FENCE : _FENCE + nbytes].view(dtype).reshape(shape)

    def assert_fences_stand(self):
        assert all((raw[:_FENCE] == 0xFF).all() and (raw[-_FENCE:] == 0xFF).all() for raw in self.fenced)


class HostGpu:
    """What `cuprnn.backends.fused.gpu.Gpu` offers, on NumPy arrays."""

    def __init__(self, folder, limits=SMALL_GPU):
        self.folder, self.limits, self.xp = folder, limits, PoisonedNumpy()
        self.empty, self.launched = self.xp.empty, []

    def allocate(self, nbytes):
        return SimpleNamespace(ptr=self.address(self.xp.empty(nbytes, np.uint8)))

    def address(self, array):
        return 0 if array is None else array.ctypes.data

    def addresses(self, arrays):
        return map(self.address, arrays)

    def run(self, script, addresses, stream):
        script.run(addresses, stream)

    def store_word(self, address, word, stream):
        ctypes.c_uint.from_address(address).value = word

    def enter(self):
        pass

    def stream(self):
        return 0

    def kernel(self, source, settings, name, threads, shared_bytes=0, cluster=1, cooperative=False):
        function = getattr(_compiled(self.folder, source, tuple(compiler.macros(settings))), name)
        assert shared_bytes <= self.limits.shared_bytes

        def launch(blocks, arguments, stream):
            per_processor = 1 if shared_bytes else 256 // threads
            assert not cooperative or blocks <= per_processor * self.limits.resident_blocks(cluster)
            status = function(blocks, threads, shared_bytes, cluster, cooperative, arguments, len(arguments))
            assert not status, f"{name} {_FAILURES[status]}"
            self.xp.assert_fences_stand()
            self.launched.append(name)

        return launch

    def product_step(self, product, workspace, nbytes):
        precision, (m, n, k), a, b, c, count, scale, accumulate, to_float32 = product
        dtype = dtype_of(precision)

        def step(addresses, stream):
            ctypes.memset(getattr(addresses, workspace.buffer) + workspace.offset, 0xFF, nbytes)
            for index in range(count):
                left, right = _view(addresses, a, index, m, k, dtype), _view(addresses, b, index, k, n, dtype)
                target = _view(addresses, c, index, m, n, np.dtype("float32") if to_float32 else dtype)
                result = scale * left.astype(float) @ right.astype(float)
                target[...] = result + target.astype(float) if accumulate else result

        return step


def _view(addresses, matrices, index, rows, columns, dtype):
    if matrices.transposed:
        return _view(addresses, matrices._replace(transposed=False), index, columns, rows, dtype).T
    buffer, offset = matrices.nth(index, dtype.itemsize).place
    nbytes = ((rows - 1) * matrices.pitch + columns) * dtype.itemsize
    memory = (ctypes.c_char * nbytes).from_address(getattr(addresses, buffer) + offset)
    return np.ndarray(
        (rows, columns), dtype, memory, strides=(matrices.pitch * dtype.itemsize, dtype.itemsize)
    )


@functools.cache
def _compiled(folder, source, macros):
    name = folder / hashlib.sha256(repr((source, macros)).encode()).hexdigest()
    code, library = name.with_suffix(".o"), name.with_suffix(".so")
    options = "-O0 -w -fno-gnu-unique -fno-strict-aliasing -x c++ -c"
    hooks = "-fsanitize=thread --param tsan-instrument-func-entry-exit=0"
    headers = [f"-I{compiler.KERNELS}", "-include", HEADER]
    _gcc(*options.split(), *hooks.split(), *headers, *macros, compiler.KERNELS / source, "-o", code)
    # Linked apart, or g++ would add the sanitizer's own library.
    _gcc("-shared", code, _race_finder(folder), "-o", library)
    return ctypes.CDLL(str(library))


@functools.cache
def _race_finder(folder):
    _gcc("-O3", "-shared", HEADER.with_name("races.cpp"), "-o", folder / "races.so")
    return folder / "races.so"


def _gcc(*arguments):
    done = subprocess.run(["g++", "-std=c++17", "-fPIC", *arguments], capture_output=True, text=True)
    assert not done.returncode, done.stderr
