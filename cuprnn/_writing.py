"""How every file for a user is written: whole or not at all, and open to no one whom the old one kept out."""

import contextlib
import errno
import os
import secrets
import shutil
import signal
import stat
import threading
from collections.abc import Iterator
from pathlib import Path


def check_target(path: str | os.PathLike[str], overwrite: bool = True) -> None:
    """Raise now what `replacing` would. Pass the name as given: `Path` turns the folder `new/` into `new`."""
    name, target = os.fspath(path), Path(os.path.realpath(path))
    if os.path.basename(name) in ("", ".", "..") or target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "is a folder; name a file in it", name)
    if os.path.exists(name):
        if not target.is_file():
            raise ValueError(f"{name}: is not a regular file")
        if not overwrite:
            raise FileExistsError(errno.EEXIST, "exists; pass --force to overwrite it", name)
        if not os.access(target, os.W_OK):  # a rename would not ask
            raise PermissionError(errno.EACCES, "is read-only; name another file, or allow writing", name)
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "its folder does not exist", name)
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(errno.EACCES, "its folder is read-only", name)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], overwrite: bool = True) -> Iterator[Path]:
    """An empty draft beside `path`, which takes its place, on disk, if the block ends without an error."""
    check_target(path, overwrite)
    target = Path(os.path.realpath(path))  # a link stays a link
    draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")
    try:
        with _removed_if_killed(draft):
            draft.touch(0o600 if target.exists() else 0o666, exist_ok=False)
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            check_target(path, overwrite)  # the work may have been long
            if target.exists():
                _copy_access(target, draft)
            draft.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(draft)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _copy_access(old: Path, draft: Path) -> None:
    """The owner, the group, the mode and any access list."""
    status = old.stat()
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(draft, -1, status.st_gid)
    if draft.stat().st_gid == status.st_gid:
        shutil.copystat(old, draft)
        os.utime(draft)
    else:  # another group gets no more than everyone had
        draft.chmod(stat.S_IMODE(status.st_mode) & (~0o070 | (status.st_mode & 0o007) << 3))
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(draft, status.st_uid, -1)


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
