"""The binding: the calls of cuDNN 9 that recurrent layers need, and its handles.

CuPy 14 has no cuDNN, and CuPy 13 binds RNN calls that cuDNN 9 dropped.
"""

import ctypes
import functools
import threading
import weakref
from collections import defaultdict
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint32, c_ulonglong, c_void_p
from typing import Any

from cuprnn import _arrays
from cuprnn._errors import Error, Unsupported

_OUT, _INTS, _SIZE_OUT = POINTER(c_void_p), POINTER(c_int), POINTER(c_size_t)
_BUFFER = c_size_t, c_void_p
_KINDS = ("RNN", "RNNData", "Tensor", "Dropout")

# The arguments of each call that returns a status. Enumerations are ints.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cudnnCreate": (_OUT,),
    "cudnnSetStream": (c_void_p, c_void_p),
    **{f"cudnnCreate{kind}Descriptor": (_OUT,) for kind in _KINDS},
    **{f"cudnnDestroy{kind}Descriptor": (c_void_p,) for kind in _KINDS},
    "cudnnSetDropoutDescriptor": (c_void_p, c_void_p, c_float, c_void_p, c_size_t, c_ulonglong),
    "cudnnSetTensorNdDescriptor": (c_void_p, c_int, c_int, _INTS, _INTS),
    "cudnnGetTensorNdDescriptor": (c_void_p, c_int, _INTS, _INTS, _INTS, _INTS),
    "cudnnSetRNNDescriptor_v8": (c_void_p, *[c_int] * 12, c_void_p, c_uint32),
    "cudnnSetRNNDataDescriptor": (c_void_p, *[c_int] * 5, c_void_p, c_void_p),
    "cudnnGetRNNWeightSpaceSize": (c_void_p, c_void_p, _SIZE_OUT),
    "cudnnGetRNNWeightParams": (c_void_p, c_void_p, c_int, *_BUFFER, c_int, *(c_void_p, _OUT) * 2),
    "cudnnGetRNNTempSpaceSizes": (c_void_p, c_void_p, c_int, c_void_p, _SIZE_OUT, _SIZE_OUT),
    "cudnnRNNForward": (c_void_p, c_void_p, c_int, *[c_void_p] * 11, *_BUFFER * 3),
    "cudnnRNNBackwardData_v8": (*[c_void_p] * 16, *_BUFFER * 3),
    "cudnnRNNBackwardWeights_v8": (c_void_p, c_void_p, c_int, *[c_void_p] * 7, *_BUFFER * 3),
}


class CudnnError(Error):
    """A cuDNN call failed."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.refused = status // 1000 in (2, 3)  # BAD_PARAM and NOT_SUPPORTED: nothing has run


@functools.cache
def load() -> ctypes.CDLL:
    """The library, with every call typed and raising `CudnnError` when it fails."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        library = ctypes.CDLL(load_nvidia_dynamic_lib("cudnn").abs_path or "libcudnn.so.9")
        calls = {name: getattr(library, name) for name in SIGNATURES}
    except (ImportError, OSError, RuntimeError, ValueError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
        raise Unsupported(f"cuDNN 9 did not load ({cause}); `cuprnn check` gives the repair") from error
    for name, call in calls.items():
        call.argtypes, call.restype, call.errcheck = SIGNATURES[name], c_int, _raise_on_failure
    library.cudnnGetVersion.argtypes, library.cudnnGetVersion.restype = (), c_size_t
    library.cudnnGetErrorString.argtypes, library.cudnnGetErrorString.restype = (c_int,), c_char_p
    library.cudnnGetLastErrorString.argtypes = c_char_p, c_size_t
    library.cudnnGetLastErrorString.restype = None
    return library


def version() -> tuple[int, int, int]:
    number = load().cudnnGetVersion()
    return number // 10000, number // 100 % 100, number % 100


def _raise_on_failure(status: int, call: Any, arguments: Any) -> int:
    if status:
        detail = ctypes.create_string_buffer(512)
        load().cudnnGetLastErrorString(detail, len(detail))
        message = f"{call.__name__} gave {load().cudnnGetErrorString(status).decode()}"
        cause = detail.value.decode(errors="replace")
        raise CudnnError(f"{message} ({cause})" if cause else message, status)
    return status


_idle_handles: dict[int, list[int]] = defaultdict(list)


class _Lease:
    """A thread's use of a handle, which passes to a later thread when this one ends.

    Destroying it instead would wait for the GPU, and pull it from under captured graphs.
    """

    def __init__(self, device: int) -> None:
        idle = _idle_handles[device]
        try:
            self.handle = idle.pop()
        except IndexError:
            created = c_void_p()
            load().cudnnCreate(created)
            self.handle = created.value or 0
        weakref.finalize(self, idle.append, self.handle)


_thread = threading.local()


def handle() -> int:
    """This thread's handle for the current GPU, set to the current stream."""
    cuda = _arrays.cupy().cuda
    device, leases = cuda.runtime.getDevice(), vars(_thread).setdefault("leases", {})
    if device not in leases:
        leases[device] = _Lease(device)
    found = leases[device].handle
    load().cudnnSetStream(found, cuda.get_current_stream().ptr)
    return found
