"""The arguments of `cuprnn inspect`, `convert` and `run`."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from cuprnn._arrays import DTYPE_NAMES
from cuprnn.cli._targets import NEW_FILE, force_option

FILE = click.Path(path_type=Path, readable=False)  # the readers give better errors than click


def _parse_settings(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> dict[str, object]:
    settings: dict[str, Any] = {}
    for setting in given:
        name, equals, text = setting.partition("=")
        if not equals:
            raise click.BadParameter(f"expected FIELD=VALUE, such as reset_after=false; got {setting!r}")
        settings[name] = text.split(",") if "," in text else text
        with contextlib.suppress(ValueError):
            settings[name] = None if text == "None" else json.loads(text.lower())
    return settings


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Which layers to take, and how to call them."""
    options = [
        click.option("--layer", "layers", multiple=True, metavar="NAME|INDEX",
                     help="As `cuprnn inspect` lists it. Repeat it, or use commas, for several in turn."),
        click.option("--set", "overrides", multiple=True, metavar="FIELD=VALUE", callback=_parse_settings,
                     help="Replace a field of the spec, such as gate_activation=hard_sigmoid_5."),
        click.option("--batch-first/--time-first", default=None,
                     help="x and y are (B, T, ·), or (T, B, ·).  [default: the file's, else time first]"),
        click.option("--final-h/--all-steps", default=None,
                     help="What y holds.  [default: the file's, else all steps]"),
        click.option("--no-mask", is_flag=True, help="Leave out the model's masking."),
    ]  # fmt: skip
    for option in reversed(options):
        command = option(command)
    return command


@click.command("inspect")
@click.argument("file", type=FILE)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect_command(**options: Any) -> None:
    """List the recurrent layers in a model FILE or folder, and what lies around them."""
    from cuprnn.cli._reports import inspect_file

    inspect_file(**options)


@click.command("convert")
@click.argument("src", type=FILE)
@click.argument("target", metavar="DST", type=NEW_FILE)
@model_options
@click.option(
    "--format",
    type=click.Choice(["cuprnn", "safetensors", "npz", "onnx"]),
    help="safetensors and npz are PyTorch state dicts.  [default: npz or onnx if DST ends so, else cuprnn]",
)
@click.option("--dtype", type=click.Choice(DTYPE_NAMES), help="Cast the weights.  [default: the file's]")
@force_option
def convert_command(**options: Any) -> None:
    """Write the recurrent layers of SRC to DST, and check that both compute the same function."""
    from cuprnn.cli._reports import convert_file

    convert_file(**options)


@click.command("run")
@click.argument("file", type=FILE)
@click.option("--input", "x_path", type=FILE, required=True,
              help="x as npy, CSV or WAV; or an npz with x and any of h0, c0, lengths and mask.")  # fmt: skip
@model_options
@click.option("--output", "target", type=NEW_FILE, help="Write y here, as .npy, .npz, .csv or .tsv.")
@force_option
@click.option("--expect", type=FILE, help="Compare y with this file; exit with 1 if they differ.")
@click.option("--tolerance", type=click.FloatRange(0), default=1e-4, show_default=True, help="For --expect.")
@click.option("--columns", multiple=True, metavar="NAME|NUMBER",
              help="The input's columns or channels, from 1, as in 2-5,7.")  # fmt: skip
@click.option("--skip-lines", type=click.IntRange(0), metavar="N", help="Lines above the input's table.")
@click.option(
    "--decimal", type=click.Choice([".", ","]), help="The decimal mark, where a table leaves doubt."
)
@click.option("--device", default="cpu", show_default=True, help="cpu, cuda or cuda:N.")
def run_command(**options: Any) -> None:
    """Run the recurrent layers of a model FILE on an input, as the model calls them."""
    from cuprnn.cli._reports import run_file

    run_file(**options)
