"""Loading and launching kernels through the CUDA driver.

CuPy's own launcher cannot combine clusters with a cooperative launch, and quietly shrinks a
cooperative grid that does not fit.
"""

import ctypes
import functools
import struct
import sys
from ctypes import byref, c_char_p, c_int, c_ubyte, c_uint, c_uint64, c_void_p

from cuprnn._errors import Error, Unavailable
from cuprnn.backends.fused.runtime.script import STREAM, Number, Script

_MAX_DYNAMIC_SHARED, _NON_PORTABLE_CLUSTERS = 8, 14  # CUfunction_attribute
_COOPERATIVE, _CLUSTER_SIZE = 2, 4  # CUlaunchAttributeID
_OUT_OF_MEMORY = 2
# A bad image or PTX, no code for this GPU, too few resources, too large a cooperative grid, no support, or a
# bad cluster size. Unlike other errors, these leave the context usable.
_REFUSALS = (200, 209, 218, 222, 701, 720, 801, 912)
_ATTRIBUTE = struct.Struct("I4x3I52x")  # CUlaunchAttribute


class _Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        *(("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint)),
        *(("stream", c_uint64), ("attributes", c_uint64), ("attribute_count", c_uint)),
    )


class _Parameter(ctypes.Structure):
    _fields_ = (("address", c_uint64),)


class Module:
    """A cubin on the current GPU. It is never unloaded, since a captured graph may still use it."""

    def __init__(self, cubin: bytes) -> None:
        self.handle = c_void_p()
        _check(_cuda().cuModuleLoadData(byref(self.handle), cubin), "loading a kernel")


class Kernel:
    """A kernel whose one parameter is a struct.

    Args:
        cooperative: Its blocks wait for each other, so they start all together or the launch fails.
    """

    def __init__(
        self, module: Module, name: str, threads: int, shared_bytes: int, cluster: int, cooperative: bool
    ) -> None:
        cuda, self._function = _cuda(), c_void_p()
        self._name, self._threads, self._shared_bytes, self._cluster = name, threads, shared_bytes, cluster
        _check(cuda.cuModuleGetFunction(byref(self._function), module.handle, name.encode()), name)
        if shared_bytes:
            _check(cuda.cuFuncSetAttribute(self._function, _MAX_DYNAMIC_SHARED, shared_bytes), name)
        attributes = [_ATTRIBUTE.pack(_COOPERATIVE, 1, 0, 0)] if cooperative else []
        if cluster > 1:
            _check(cuda.cuFuncSetAttribute(self._function, _NON_PORTABLE_CLUSTERS, 1), name)
            attributes.append(_ATTRIBUTE.pack(_CLUSTER_SIZE, cluster, 1, 1))
        self._attribute_bytes = ctypes.create_string_buffer(b"".join(attributes))
        self._attributes = ctypes.addressof(self._attribute_bytes), len(attributes)
        self._launch = cuda.cuLaunchKernelEx

    def launch(self, blocks: int, arguments: ctypes.Structure, stream: int) -> None:
        config, parameter = self._config(blocks, stream), _Parameter(ctypes.addressof(arguments))
        if status := self._launch(byref(config), self._function, byref(parameter), None):
            self._fail(blocks, status)

    def record(self, script: Script, blocks: int, arguments: ctypes.Structure) -> None:
        """`arguments` are from `script.struct`."""
        shape = {"grid": (blocks, 1, 1), "block": (self._threads, 1, 1), "shared_bytes": self._shared_bytes}
        attributes = dict(zip(("attributes", "attribute_count"), self._attributes, strict=True))
        config = script.struct(_Config, stream=STREAM, **shape, **attributes)
        parameter = script.struct(_Parameter, address=ctypes.addressof(arguments))
        call = byref(config), self._function, byref(parameter), None
        script.add(self._launch, call, functools.partial(self._fail, blocks))

    def resident_clusters(self) -> int:
        """How many of its clusters the GPU can hold at once."""
        count, config = c_int(), self._config(self._cluster, 0)
        refused = _cuda().cuOccupancyMaxActiveClusters(byref(count), self._function, byref(config))
        return 0 if refused else count.value

    def _config(self, blocks: int, stream: int) -> _Config:
        return _Config((blocks, 1, 1), (self._threads, 1, 1), self._shared_bytes, stream, *self._attributes)

    def _fail(self, blocks: int, status: int) -> None:
        _check(status, f"launching {self._name} with {blocks} blocks")


def record_clearing(script: Script, address: Number, nbytes: Number) -> None:
    call = script.word(address), c_ubyte(0), script.word(nbytes), script.word(STREAM)
    script.add(_cuda().cuMemsetD8Async, call, functools.partial(_check, action="clearing memory"))


@functools.cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _check(status: int, action: str) -> None:
    if status:
        name = c_char_p()
        _cuda().cuGetErrorName(status, byref(name))
        kind = MemoryError if status == _OUT_OF_MEMORY else Unavailable if status in _REFUSALS else Error
        raise kind(f"{action}: the CUDA driver reports {(name.value or b'error').decode()} ({status})")
