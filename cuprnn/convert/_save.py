"""`save`: every writer behind one door, and never half a file."""

import contextlib
import errno
import importlib
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

from cuprnn.convert._formats import PathLike, as_path
from cuprnn.spec import check_choice
from cuprnn.weights import Weights

WRITERS = {"cuprnn": "own", "safetensors": "safetensors", "npz": "npz", "onnx": "onnx"}  # format: module
_BY_SUFFIX = {".npz": "npz", ".onnx": "onnx"}
_ONLY_READ = (".pt", ".pth", ".jit", ".h5", ".hdf5", ".keras", ".msgpack", ".t7", ".bson", ".jld2", ".xml")


def save(w: Weights, path: PathLike, format: str | None = None) -> None:
    """Write weights to a file. If anything fails, a file already at `path` stays as it was.

    Args:
        w: Weights on any device.
        path: The file.
        format: `"cuprnn"`: safetensors under PyTorch's names, with the spec and a format version in its
            metadata. It holds every spec. `"safetensors"` or `"npz"`: a state dict that `torch.nn`
            takes. `"onnx"`: a runnable model. `None` is `"npz"` or `"onnx"` if `path` ends so, and
            otherwise `"cuprnn"`.

    Raises:
        Unsupported: The format cannot express `w.spec`. The message names the fields.
    """
    if not isinstance(w, Weights):
        raise TypeError(f"w must be cuprnn.Weights; got {type(w).__name__}. The call is save(w, path)")
    path = as_target(path)
    format = format_for(path, format)
    with replacing(path) as draft:
        write(w, draft, format)


def as_target(path: PathLike) -> Path:
    """The file to write. `Path` would turn the folder `new/` into the file `new`."""
    target = as_path(path)
    if os.path.basename(path) in ("", ".", ".."):
        raise IsADirectoryError(errno.EISDIR, "is a folder; name a file in it", os.fspath(path))
    return target


def format_for(path: Path, format: str | None) -> str:
    if format is not None:
        check_choice("format", format, tuple(WRITERS))
        return format
    if path.suffix.lower() in _ONLY_READ:
        raise ValueError(
            f"{path}: {path.suffix} files are read but not written. End the name in .safetensors or .npz "
            "(a state dict for PyTorch) or .onnx, or name the format"
        )
    return _BY_SUFFIX.get(path.suffix.lower(), "cuprnn")


def write(w: Weights, path: Path, format: str) -> None:
    writer = importlib.import_module(f"cuprnn.convert._formats.{WRITERS[format]}")
    writer.write(w if w.device == "cpu" else w.to("cpu"), path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty draft beside `path`, which takes its place, on disk, if the block ends without an error."""
    target = Path(os.path.realpath(path))  # a link stays a link
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "is a folder; name a file in it", str(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"{path}: is not a regular file")
    draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")
    try:
        with _removed_if_killed(draft):
            draft.touch(exist_ok=False)
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(draft)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def _removed_if_killed(draft: Path) -> Iterator[None]:
    """These signals end Python without running `finally`. A program's own handlers are left alone."""

    def remove_and_end(number: int, frame: object) -> None:
        with contextlib.suppress(OSError):
            draft.unlink()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    fatal = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    may_handle = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as handlers:
        for number in fatal:
            if may_handle and signal.getsignal(number) == signal.SIG_DFL:
                handlers.callback(signal.signal, number, signal.signal(number, remove_and_end))
        yield
