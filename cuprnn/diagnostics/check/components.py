"""A probe for each part of the installation. Each returns what it found, or raises.

The driver is asked directly, so that a machine without CuPy still learns which one to install.
"""

import ctypes
import importlib.metadata
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cuprnn
from cuprnn._errors import format_bytes
from cuprnn.backends import jit

_CUPY_PACKAGES = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


class Finding(NamedTuple):
    detail: str
    paths: Sequence[str] = ()
    facts: dict[str, int] | None = None  # fields of `Machine`


def package() -> Finding:
    return Finding(f"{cuprnn.__version__}, on Python {platform.python_version()}", [_folder(cuprnn)])


def numpy() -> Finding:
    return Finding(np.__version__, [_folder(np)])


def driver() -> Finding:
    version = ctypes.c_int()
    _call_driver("cuDriverGetVersion", ctypes.byref(version))
    about = Path("/proc/driver/nvidia/version")
    release = re.search(r"\b\d{3}\.[\d.]+", about.read_text()) if about.exists() else None
    detail = f"{f'{release[0]}, ' if release else ''}for CUDA {_cuda_version(version.value)}"
    return Finding(detail, facts={"driver_cuda": version.value // 1000})


def devices() -> Finding:
    count = ctypes.c_int()
    _call_driver("cuInit", 0)
    _call_driver("cuDeviceGetCount", ctypes.byref(count))
    if not count.value:
        raise RuntimeError("CUDA_ERROR_NO_DEVICE")
    found = [_device(index) for index in range(count.value)]
    return Finding("; ".join(detail for detail, _ in found), facts={"capability": found[0][1]})


def cupy() -> Finding:
    installed = [name for name in _CUPY_PACKAGES if any(importlib.metadata.distributions(name=name))]
    if len(installed) > 1:
        raise RuntimeError(f"multiple CuPy packages are installed: {', '.join(installed)}")
    import cupy

    if int(cupy.__version__.partition(".")[0]) < 14:
        raise RuntimeError(f"CuPy {cupy.__version__} is too old: cuprnn needs 14 or later")
    runtime = cupy.cuda.runtime.runtimeGetVersion()
    detail = f"{cupy.__version__}, for CUDA {_cuda_version(runtime)}"
    return Finding(detail, [_folder(cupy)], {"cupy_cuda": runtime // 1000})


def nvrtc() -> Finding:
    import cupy

    version = ".".join(map(str, cupy.cuda.nvrtc.getVersion()))
    return Finding(version, [_library("nvrtc")[1]])


def cublas() -> Finding:
    library, path = _library("cublas")
    return Finding(".".join(map(str, _version(library.cublasGetProperty))), [path])


def cudnn() -> Finding:
    library, path = _library("cudnn")
    version = ".".join(map(str, _version(library.cudnnGetProperty)))
    if int(version.partition(".")[0]) < 9:
        raise RuntimeError(f"cuDNN {version} is too old: cuprnn needs 9 or later")
    # These load the parts that the RNN calls live in, which is where a mixed installation shows.
    for check in (library.cudnnGraphVersionCheck, library.cudnnOpsVersionCheck, library.cudnnAdvVersionCheck):
        if status := check():
            library.cudnnGetErrorString.restype = ctypes.c_char_p
            raise RuntimeError(library.cudnnGetErrorString(status).decode())
    return Finding(f"{version}, for CUDA {_cuda_version(library.cudnnGetCudartVersion())}", [path])


def bindings() -> Finding:
    from cuda.bindings import driver

    return Finding(importlib.metadata.version("cuda-bindings"), [_folder(driver)])


def llvmlite() -> Finding:
    import llvmlite

    jit.check()
    return Finding(llvmlite.__version__, [_folder(llvmlite)])


def launch() -> Finding:
    """CuPy alone, so that a fault of the installation is not taken for one of a back end."""
    import cupy

    matrix = cupy.arange(4, dtype="float16").reshape(2, 2).astype("float32")  # float16 needs CUDA's headers
    if (matrix @ matrix).tolist() != [[2, 3], [6, 11]]:
        raise RuntimeError("CuPy computed a wrong matrix product")
    return Finding(f"CuPy compiles and runs kernels on cuda:{matrix.device.id}")


def _folder(module: Any) -> str:
    return os.path.dirname(module.__file__)


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _call_driver(name: str, *arguments: Any) -> None:
    library = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    if status := getattr(library, name)(*arguments):
        error = ctypes.c_char_p()
        library.cuGetErrorName(status, ctypes.byref(error))
        raise RuntimeError(f"{name}: {error.value.decode() if error.value else f'error {status}'}")


def _device(index: int) -> tuple[str, int]:
    """A description, and the compute capability as in `sm_90`."""
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    _call_driver("cuDeviceGet", ctypes.byref(device), index)
    _call_driver("cuDeviceGetName", name, len(name), device)
    _call_driver("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    for part, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
        _call_driver("cuDeviceGetAttribute", ctypes.byref(part), attribute, device)
    capability = 10 * major.value + minor.value
    return f"cuda:{index} {name.value.decode()}, sm_{capability}, {format_bytes(memory.value)}", capability


def _library(name: str) -> tuple[ctypes.CDLL, str]:
    """The copy that the back ends would load, and its path."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    path = str(load_nvidia_dynamic_lib(name).abs_path)
    return ctypes.CDLL(path), os.path.realpath(path)


def _version(get_property: Any) -> list[int]:
    parts = [ctypes.c_int() for _ in ("major", "minor", "patch")]
    for index, part in enumerate(parts):
        get_property(index, ctypes.byref(part))
    return [part.value for part in parts]
