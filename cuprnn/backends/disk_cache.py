"""Small files that outlive a process: compiled kernels and timed choices.

The cache only ever saves time. A damaged entry is a miss, and a folder that cannot be written is skipped.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path

from cuprnn import _arrays

_DIGEST_BYTES = hashlib.sha256().digest_size
_NO_FOLDER = OSError, RuntimeError  # the second is for a user without a home


def folder() -> Path:
    """`CUPRNN_CACHE_DIR`, or else `cuprnn` in the user's cache folder."""
    if chosen := os.environ.get("CUPRNN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    import platformdirs  # here, to keep `import cuprnn` quick

    return platformdirs.user_cache_path("cuprnn", appauthor=False).expanduser()  # older ones may leave a ~


def entry(kind: str, subject: object, suffix: str) -> str:
    """The name for what depends on all that the `repr` of `subject` shows."""
    return f"{kind}-{hashlib.sha256(repr(subject).encode()).hexdigest()[:32]}.{suffix}"


def read(name: str) -> bytes | None:
    """What was written under `name`, or `None` if it is missing or damaged."""
    try:
        stored = (folder() / name).read_bytes()
    except _NO_FOLDER:
        return None
    digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return data if digest == hashlib.sha256(data).digest() else None


def write(name: str, data: bytes) -> None:
    """Store `data` under `name`. Another process sees all of it or none."""
    with contextlib.suppress(*_NO_FOLDER):
        folder().mkdir(parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(dir=folder(), suffix=".partial")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(hashlib.sha256(data).digest() + data)
            os.replace(partial, folder() / name)
        finally:
            Path(partial).unlink(missing_ok=True)


def timed_entry(kind: str, subject: object, suffix: str) -> str:
    """`entry` for what was timed on the current GPU, which an upgrade of cuprnn or of CUDA outdates."""
    runtime = _arrays.cupy().cuda.runtime
    gpu = runtime.getDeviceProperties(runtime.getDevice())
    versions = _digest_of_back_ends(), runtime.driverGetVersion(), runtime.runtimeGetVersion()
    return entry(kind, (gpu["name"], gpu["multiProcessorCount"], *versions, subject), suffix)


@functools.cache
def _digest_of_back_ends() -> str:
    """A version number would miss an upgrade from one commit to another."""
    files = sorted(
        path for path in Path(__file__).parent.rglob("*.*") if path.suffix in (".py", ".cu", ".cuh")
    )
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
