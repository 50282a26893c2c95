"""`cuprnn run`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from cuprnn._arrays import as_device
from cuprnn.cli._models import FILE, habits, model_options, read
from cuprnn.cli._targets import NEW_FILE, checked_target, force_option

if TYPE_CHECKING:
    from cuprnn.convert._run.call import FileCall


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
def run_command(
    file: Path,
    x_path: Path,
    target: str | None,
    force: bool,
    expect: Path | None,
    tolerance: float,
    columns: tuple[str, ...],
    skip_lines: int | None,
    decimal: str | None,
    device: str,
    **choices: Any,
) -> None:
    """Run the recurrent layers of a model FILE on an input, as the model calls them."""
    from cuprnn.convert._guards import one_line
    from cuprnn.convert._run import arrays, table
    from cuprnn.convert._run.call import FileCall, spelled

    output = None if target is None else checked_target(target, force, file, x_path, expect)
    device = as_device(device)
    (w, _, wiring), rest = read(file, **choices)
    if rest:
        click.echo(
            "\n  ".join(["This is not the whole model: x and y are the chosen layers' own. Not run:", *rest])
        )
    options = table.Options(columns, decimal, skip_lines)
    given, where = arrays.given(x_path, w.spec.input_size, options)
    try:
        call = FileCall(w if device == "cpu" else w.to(device), wiring, given)
    except ValueError as error:
        raise click.ClickException(one_line(f"{x_path}: {error}")) from None
    if output:
        arrays.format_for(output, call.y_shape, call.y_axes)
    expected = arrays.expected(expect, call.y_shape, call.y_axes, decimal) if expect else None
    others = [name for name in given if name not in ("x", "y")]
    details = [where, f"with {', '.join(others)}" * bool(others)]
    if wiring.mask and wiring.mask.value is not None and "mask" not in given:
        details.append(f"with a mask {habits(wiring)['mask']}")
    click.echo(
        one_line(", ".join([f"x: {spelled(call.x_axes)} = {given['x'].shape}", *filter(None, details)]))
    )
    y = call.run()
    span = f", from {y.min():.4g} to {y.max():.4g}" if y.size else ""
    kind = f", {habits(wiring)['output']}" if "output" in habits(wiring) else ""
    click.echo(f"y: {spelled(call.y_axes)} = {y.shape}{kind}, {y.dtype.name}{span}")
    if output:
        click.echo(f"Wrote {output} ({arrays.write(output, y, call.y_axes, force)})")
    if expected is not None:
        click.echo(_verdict(call, y, expected, str(expect), tolerance))


def _verdict(call: "FileCall", y: np.ndarray, expected: np.ndarray, name: str, tolerance: float) -> str:
    """A mismatch is raised."""
    from cuprnn.convert._guards import one_line
    from cuprnn.convert._run.call import difference
    from cuprnn.convert._run.suspects import suspect
    from cuprnn.convert._wiring import listing

    gap = difference(y, expected)
    if gap <= tolerance:
        return f"y matches {name}: the largest difference is {gap:.2g}"
    problem = f"the largest difference is {gap:.2g}" if math.isfinite(gap) else "there is NaN or infinity"
    problem = problem if y.squeeze().shape == expected.squeeze().shape else f"that has shape {expected.shape}"
    around = listing([*call.wiring.before, *call.wiring.after])
    if cause := suspect(call, expected, tolerance):
        verdict = f"What fits: {cause}"
    else:
        verdict = "None of the usual suspects fits" + f", but {around} did not run" * bool(around)
    raise click.ClickException(one_line(f"y does not match {name}: {problem}. {verdict}"))
