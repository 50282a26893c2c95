"""`Gpu`: all that the fused back end asks of a device."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from cuprnn import _arrays
from cuprnn.backends.fused.plan import Limits
from cuprnn.backends.fused.runtime import compiler, cublas, driver, float32_gemm
from cuprnn.backends.fused.runtime.compiler import Source

_LARGEST_CLUSTER = 16


class Gpu:
    """One GPU, which must be current whenever this is used.

    Attributes:
        has_watchdog: It drives a display, and so kills a kernel that runs for seconds.
    """

    def __init__(self, device: str) -> None:
        self._device = _arrays.cupy().cuda.Device(int(device.removeprefix("cuda:")))
        self._attributes = self._device.attributes
        self.architecture = int(self._device.compute_capability)
        self.has_watchdog = bool(self._attributes.get("KernelExecTimeout"))
        self.record_clearing = driver.record_clearing
        self._modules: dict[Source, driver.Module] = {}
        self._constants: dict[bytes, Any] = {}
        self._thread = threading.local()
        self.kernel = functools.cache(self._kernel)
        self.gemm = functools.cache(self._gemm)

    def refusal(self) -> str | None:
        return compiler.refusal(self.architecture)

    @functools.cached_property
    def has_wgmma(self) -> bool:
        return self.architecture == 90 and compiler.writes_tensor_maps()

    @functools.cached_property
    def limits(self) -> Limits:
        attributes = self._attributes
        shared_bytes = attributes["MaxSharedMemoryPerBlockOptin"]
        clusters = tuple(
            # With all the shared memory, each block has an SM to itself.
            driver.Kernel(
                self._module(Source("probe.cu")), "probe", 256, shared_bytes, size, False
            ).resident_clusters()
            for size in range(2, _LARGEST_CLUSTER + 1)
            if self.architecture >= 90
        )
        sms, cooperative = attributes["MultiProcessorCount"], bool(attributes["CooperativeLaunch"])
        return Limits(self.architecture, sms, shared_bytes, clusters, cooperative)

    def enter(self) -> None:
        """The driver needs a context, which a new thread has only once it has set its device."""
        if not hasattr(self._thread, "entered"):
            _arrays.cupy().cuda.runtime.setDevice(self._device.id)
            self._thread.entered = True

    def compile(self, needed: Iterable[Source], likely: Callable[[], Iterable[Source]] = tuple) -> None:
        """Compile side by side. Meanwhile, idle cores take some that are `likely` to follow."""
        sources = self._missing(needed)
        if not sources:
            return
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        sources += [s for s in self._missing(likely()) if s not in sources][: max(0, cores - len(sources))]
        cubins = compiler.machine_codes(sources, self.architecture)
        self.enter()
        for source, cubin in zip(sources, cubins, strict=True):
            self._modules.setdefault(source, driver.Module(cubin))

    def constant(self, values: np.ndarray) -> int:
        """The address of a copy on the GPU. It stays, since a captured graph may read it."""
        raw, cuda = values.tobytes(), _arrays.cupy().cuda
        if raw not in self._constants:
            memory, stream = cuda.MemoryPointer(cuda.Memory(len(raw)), 0), cuda.Stream(non_blocking=True)
            memory.copy_from_host_async(np.frombuffer(raw, np.uint8).ctypes.data, len(raw), stream)
            stream.synchronize()
            self._constants.setdefault(raw, memory)
        return int(self._constants[raw].ptr)

    def gemm_source(self, signature: cublas.Signature) -> Source | None:
        return float32_gemm.source_for(signature, self.architecture)

    def _kernel(
        self,
        source: Source,
        name: str,
        threads: int,
        shared_bytes: int = 0,
        cluster: int = 1,
        cooperative: bool = False,
    ) -> driver.Kernel:
        return driver.Kernel(self._module(source), name, threads, shared_bytes, cluster, cooperative)

    def _gemm(self, signature: cublas.Signature) -> cublas.Gemm | float32_gemm.Float32Gemm:
        library, source = cublas.Gemm(self._handle, signature), self.gemm_source(signature)
        return library if source is None else float32_gemm.Float32Gemm(self, source, signature, library)

    @functools.cached_property
    def _handle(self) -> ctypes.c_void_p:
        self.enter()
        return cublas.new_handle()

    def _missing(self, sources: Iterable[Source]) -> list[Source]:
        fresh = (source for source in dict.fromkeys(sources) if source not in self._modules)
        return [source for source in fresh if compiler.cached(source, self.architecture) is None]

    def _module(self, source: Source) -> driver.Module:
        if source not in self._modules:
            self.enter()
            self._modules[source] = driver.Module(*compiler.machine_codes([source], self.architecture))
        return self._modules[source]


@functools.cache
def named(device: str) -> Gpu:
    return Gpu(device)
