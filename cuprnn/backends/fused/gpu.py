"""`Gpu`: all that the fused back end asks of a device."""

import functools
import threading
from collections.abc import Iterable

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.backends.fused import compiler, cublas, driver, replay
from cuprnn.backends.fused.script import Kernel, Place, Step
from cuprnn.backends.fused.tiling import Limits
from cuprnn.backends.fused.variant import Settings

_LARGEST_CLUSTER = 16


class Gpu:
    """One GPU, which must be current whenever this is used."""

    def __init__(self, device: str) -> None:
        self.xp = cupy = _arrays.cupy()
        self.empty, self.allocate, self._current_stream = (
            cupy.ndarray,
            cupy.cuda.alloc,
            cupy.cuda.get_current_stream,
        )
        self.run, self.store_word = replay.Replayer().run, driver.store_word
        self._device = cupy.cuda.Device(int(device.removeprefix("cuda:")))
        self.architecture = int(self._device.compute_capability)
        self._modules: dict[tuple[str, ...], driver.Module] = {}
        self._thread = threading.local()

    @functools.cached_property
    def limits(self) -> Limits:
        attributes = self._device.attributes
        shared_bytes = attributes["MaxSharedMemoryPerBlockOptin"]
        probe = self._module("repitch.cu", {"precision": "float32"})
        clusters = tuple(
            # Any kernel will do: with all the shared memory, each block has a processor to itself.
            driver.Kernel(probe, "repitch", 256, shared_bytes, size, False).resident_clusters()
            for size in range(2, _LARGEST_CLUSTER + 1)
            if self.architecture >= 90
        )
        return Limits(self.architecture, attributes["MultiProcessorCount"], shared_bytes, clusters)

    def kernel(
        self,
        source: str,
        settings: Settings,
        name: str,
        threads: int,
        shared_bytes: int = 0,
        cluster: int = 1,
        cooperative: bool = False,
    ) -> Kernel:
        return driver.Kernel(
            self._module(source, settings), name, threads, shared_bytes, cluster, cooperative
        ).launch

    def product_step(self, product: cublas.Product, workspace: Place, nbytes: int) -> Step:
        return cublas.product_step(self._own_handle, product, workspace, nbytes)

    def enter(self) -> None:
        """The driver needs a context, which a new thread has only once it has set its device."""
        if not hasattr(self._thread, "entered"):
            self.xp.cuda.runtime.setDevice(self._device.id)
            self._thread.entered = True

    def stream(self) -> int:
        """The current stream, ready to be launched on."""
        self.enter()
        pointer: int = self._current_stream().ptr
        return pointer

    @staticmethod
    def address(array: Array | None) -> int:
        return 0 if array is None else array.data.ptr

    @staticmethod
    def addresses(arrays: Iterable[Array | None]) -> list[int]:
        return [0 if array is None else array.data.ptr for array in arrays]

    def _module(self, source: str, settings: Settings) -> driver.Module:
        key = source, *compiler.macros(settings)
        self.enter()
        if key not in self._modules:
            self._modules[key] = driver.Module(compiler.machine_code(source, settings, self.architecture))
        return self._modules[key]

    def _own_handle(self) -> cublas.Handle:
        handle: cublas.Handle | None = getattr(self._thread, "handle", None)
        if handle is None:
            handle = self._thread.handle = cublas.Handle()
        return handle


@functools.cache
def named(device: str) -> Gpu:
    return Gpu(device)
