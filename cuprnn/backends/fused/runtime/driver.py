"""Loading and launching kernels through the CUDA driver.

CuPy's own launcher cannot combine clusters with a cooperative launch, and quietly shrinks a
cooperative grid that does not fit.
"""

import ctypes
import functools
from typing import Any

from cuprnn._errors import Error, Unavailable
from cuprnn.backends.affine import Number
from cuprnn.backends.commands import Recorder
from cuprnn.backends.fused.runtime.launches import STREAM, Kernel

_VERSION = 12000  # of the calls whose addresses are taken
# Unlike other errors, these leave the context usable.
_REFUSALS = (
    *(
        "INVALID_IMAGE",
        "NO_BINARY_FOR_GPU",
        "INVALID_PTX",
        "UNSUPPORTED_PTX_VERSION",
        "LAUNCH_OUT_OF_RESOURCES",
    ),
    *("COOPERATIVE_LAUNCH_TOO_LARGE", "NOT_SUPPORTED", "INVALID_CLUSTER_SIZE"),
)


def load(cubin: bytes) -> object:
    """A module on the current GPU. It is never unloaded, since a captured graph may still use it."""
    return _result(bindings().cuModuleLoadData(cubin), "loading a kernel")


class Function:
    """A `Kernel` of a loaded module."""

    def __init__(self, module: object, kernel: Kernel) -> None:
        cuda, name = bindings(), kernel.name
        self._kernel, self._handle = kernel, _result(cuda.cuModuleGetFunction(module, name.encode()), name)
        settings = {
            "MAX_DYNAMIC_SHARED_SIZE_BYTES": kernel.shared_bytes,
            "NON_PORTABLE_CLUSTER_SIZE_ALLOWED": kernel.cluster > 1,
        }
        for setting, value in settings.items():
            if value:
                attribute = getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{setting}")
                _result(cuda.cuFuncSetAttribute(self._handle, attribute, int(value)), name)

    def record(self, recorder: Recorder, blocks: int, arguments: ctypes.Structure) -> None:
        """`arguments` are from `recorder.struct`."""
        recorder.kept.append(config := launch_config(self._kernel, blocks))
        recorder.fill(ctypes.c_uint64, config.hStream.getPtr(), STREAM)
        call = config.getPtr(), int(self._handle), recorder.array(ctypes.addressof(arguments)), 0
        action = f"launching {self._kernel.name} with {blocks} blocks"
        recorder.call(_address("cuLaunchKernelEx"), *call, fail=lambda status, _: _result([status], action))

    def resident_clusters(self) -> int:
        """How many of its clusters the GPU can hold at once."""
        config = launch_config(self._kernel, self._kernel.cluster)
        refused, count = bindings().cuOccupancyMaxActiveClusters(self._handle, config)
        return 0 if refused else int(count)


def launch_config(kernel: Kernel, blocks: int) -> Any:
    cuda = bindings()
    config, cooperative, cluster = cuda.CUlaunchConfig(), cuda.CUlaunchAttribute(), cuda.CUlaunchAttribute()
    config.gridDimX, config.blockDimX, config.sharedMemBytes = blocks, kernel.threads, kernel.shared_bytes
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    cooperative.id, cooperative.value.cooperative = (
        cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
        1,
    )
    cluster.id, size = (
        cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
        cluster.value.clusterDim,
    )
    size.x, size.y, size.z = kernel.cluster, 1, 1
    attributes = [cooperative] * kernel.cooperative + [cluster] * (kernel.cluster > 1)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def record_clearing(recorder: Recorder, address: Number, nbytes: Number) -> None:
    call = _address("cuMemsetD8Async"), address, 0, nbytes, STREAM
    recorder.call(*call, fail=lambda status, _: _result([status], "clearing memory"))


def bindings() -> Any:
    from cuda.bindings import driver

    return driver


@functools.cache
def _address(name: str) -> int:
    legacy_stream = bindings().CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    return int(_result(bindings().cuGetProcAddress(name.encode(), _VERSION, legacy_stream), name))


def _result(returned: Any, action: str) -> Any:
    """The bindings give a status, and then the results."""
    status, *results = returned
    if not status:
        return results[0] if results else None
    name = bindings().CUresult(status).name
    cause = name.removeprefix("CUDA_ERROR_")
    kind = MemoryError if cause == "OUT_OF_MEMORY" else Unavailable if cause in _REFUSALS else Error
    raise kind(f"{action}: the CUDA driver reports {name} ({int(status)})")
