"""The `cuprnn` command: arguments and printing only.

Each command imports what it works with when it runs, so that `--help` stays quick.
"""

import io
import os
import sys
from typing import Any

import click

import cuprnn
from cuprnn.cli._bench import bench_command
from cuprnn.cli._check import check_command
from cuprnn.cli._demo import demo_command
from cuprnn.cli._models import convert_command, inspect_command, run_command

__all__ = ["main"]


class _Commands(click.Group):
    """Shows an error that the user can repair as one line, with exit status 1."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        for name in ("stdout", "stderr"):
            stream = getattr(sys, name)
            if stream is None:  # closed by the caller, as with >&-
                setattr(sys, name, open(os.devnull, "w", errors="ignore"))  # noqa: SIM115
            elif isinstance(stream, io.TextIOWrapper):  # a name may have letters that the terminal lacks
                stream.reconfigure(errors="backslashreplace")
        return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when the reader, such as `head`, has gone
        except (cuprnn.Error, ValueError, TypeError, OSError, MemoryError) as error:
            raise click.ClickException(_one_line(error)) from error


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return " ".join(line.strip() for line in str(error).splitlines()) or type(error).__name__


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(cuprnn.__version__, prog_name="cuprnn", message="%(prog)s %(version)s")
def main() -> None:
    """Recurrent layers for NumPy and CuPy."""


main.add_command(check_command)
main.add_command(demo_command)
main.add_command(bench_command)
main.add_command(inspect_command)
main.add_command(convert_command)
main.add_command(run_command)
