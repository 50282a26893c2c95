"""`Gpu`: all that the fused back end asks of a device."""

import functools
import threading
from typing import Any

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.backends.fused import compiler, driver
from cuprnn.backends.fused.cublas import Blas
from cuprnn.backends.fused.tiling import Limits
from cuprnn.backends.fused.variant import Settings

_LARGEST_CLUSTER = 16


class Gpu:
    """One GPU, which must be current whenever this is used."""

    def __init__(self, device: str) -> None:
        self.xp = cupy = _arrays.cupy()
        self.allocate = cupy.cuda.alloc
        self._device = cupy.cuda.Device(int(device.removeprefix("cuda:")))
        self.architecture = int(self._device.compute_capability)
        self._modules: dict[tuple[str, ...], driver.Module] = {}
        self._thread = threading.local()

    @functools.cached_property
    def limits(self) -> Limits:
        attributes = self._device.attributes
        shared_bytes = attributes["MaxSharedMemoryPerBlockOptin"]
        clusters = tuple(
            # Any kernel will do: with all the shared memory, each block has a processor to itself.
            self.kernel("repitch.cu", {"precision": "float32"}, "repitch", 256, shared_bytes, size).resident_clusters()
            for size in range(2, _LARGEST_CLUSTER + 1)
            if self.architecture >= 90
        )
        processors, registers = attributes["MultiProcessorCount"], attributes["MaxRegistersPerMultiprocessor"]
        return Limits(self.architecture, processors, shared_bytes, registers, clusters)

    def kernel(
        self,
        source: str,
        settings: Settings,
        name: str,
        threads: int,
        shared_bytes: int = 0,
        cluster: int = 1,
        cooperative: bool = False,
    ) -> driver.Kernel:
        key = source, *compiler.macros(settings)
        self._enter()
        if key not in self._modules:
            self._modules[key] = driver.Module(compiler.machine_code(source, settings, self.architecture))
        return driver.Kernel(self._modules[key], name, threads, shared_bytes, cluster, cooperative)

    def stream(self) -> int:
        """The current stream, ready to be launched on."""
        if not hasattr(self._thread, "entered"):
            self._enter()
        return int(self.xp.cuda.get_current_stream().ptr)

    def blas(self, stream: int, workspace: int, nbytes: int) -> Blas:
        blas: Blas | None = getattr(self._thread, "blas", None)
        if blas is None:
            blas = self._thread.blas = Blas()
        blas.work_in(stream, workspace, nbytes)
        return blas

    @staticmethod
    def address(array: Array | None) -> Any:
        return 0 if array is None else array.data.ptr

    def _enter(self) -> None:
        """The driver needs a context, which a new thread has only once it has set its device."""
        self.xp.cuda.runtime.setDevice(self._device.id)
        self._thread.entered = True


@functools.cache
def named(device: str) -> Gpu:
    return Gpu(device)
