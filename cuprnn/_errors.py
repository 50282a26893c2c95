"""The package's own errors. Bad arguments raise plain ValueError and TypeError instead."""

import contextvars


class Error(Exception):
    """Base of every error that cuprnn defines."""


class Unsupported(Error):
    """The chosen back end, device or file format cannot express what was asked."""


class Unavailable(Error):
    """A back end cannot compile or launch on this machine. `auto` goes on with another."""


class TraceError(Error):
    """A cell cannot be traced. The message gives the line, and what to write instead."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        refusals.get([]).append(self)


refusals: contextvars.ContextVar[list[TraceError]] = contextvars.ContextVar("refusals")
"""Those of the step that is being traced. If it catches one, it goes another way than it does on arrays."""


class OutOfMemory(Error, MemoryError):
    """An allocation cannot fit. The message gives the size."""


def format_bytes(count: float) -> str:
    """A size for people to read, such as `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
