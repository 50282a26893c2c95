"""`cuprnn convert`."""

from pathlib import Path
from typing import Any

import click

from cuprnn._arrays import DTYPE_NAMES
from cuprnn.cli._models import FILE, habits, model_options, read, summary
from cuprnn.cli._targets import NEW_FILE, checked_target, force_option
from cuprnn.stack import parts_in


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
def convert_command(
    src: Path, target: str, format: str | None, dtype: str | None, force: bool, **choices: Any
) -> None:
    """Write the recurrent layers of SRC to DST, and check that both compute the same function."""
    from cuprnn.convert._guards import one_line
    from cuprnn.convert._proof import TOLERANCE, save_proven
    from cuprnn.convert._save import format_for

    dst = checked_target(target, force, src)
    format = format_for(dst, format)
    model, rest = read(src, **choices)
    copy, gap = save_proven(model, dst, format, dtype, force)
    parts = "; ".join(summary(part.spec, part.dtype.name) for part in parts_in(copy.weights))
    click.echo(one_line(f"Wrote {dst} ({format}): {parts}"))
    for topic, how in habits(copy.wiring).items():
        click.echo(f"  {topic}: {one_line(how)}")
    if rest:
        click.echo("\n  ".join(["This is not the whole model. Left out:", *rest]))
    if gap > TOLERANCE:
        rounding = f"Rounding the weights from {model.weights.dtype.name} to {dtype}"
        click.echo(f"{rounding} moves y by up to {gap:.2g} on random input. Read back, nothing else differs")
    else:
        claim = "it computes the same function" + " as the chosen layers" * bool(rest)
        click.echo(f"Read back, {claim}: the largest difference on random input is {gap:.2g}")
