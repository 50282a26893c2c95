"""The files that a command writes. Each is checked before the work starts."""

import os
from pathlib import Path

import click

from cuprnn._writing import check_target

NEW_FILE = click.Path(readable=False)  # as text, since a Path forgets a final slash
force_option = click.option("--force", is_flag=True, help="Overwrite a file that exists.")


def checked_target(name: str, force: bool, *inputs: Path | None) -> Path:
    """Not even `force` lets a command write over one of its `inputs`."""
    if os.path.exists(name) and any(path and path.exists() and path.samefile(name) for path in inputs):
        raise click.ClickException(f"{name} is also an input; name another file to write")
    check_target(name, overwrite=force)
    return Path(name)
